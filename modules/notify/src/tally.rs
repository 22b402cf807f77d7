//! What each rule has seen.

use crate::Notifications;
use foldhash::HashMap;
use messaging_core::clock::{Millis, Time};
use messaging_core::cluster::Channel;
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// A rule's faults are logged at most this often.
const FAULT_LOG_INTERVAL: Millis = 60_000;

/// What a rule has seen since the start.
#[derive(Clone, Default, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Tally {
    pub accepted: u64,
    pub declined: u64,
    pub faults: u64,
    pub last_fault: Option<LastFault>,
    #[serde(skip)]
    logged_at: Millis,
}

#[derive(Clone, Serialize, Deserialize, utoipa::ToSchema)]
pub struct LastFault {
    time: Time,
    topic: String,
    cause: String,
}

impl Tally {
    pub fn add_fault(&mut self, rule: &str, topic: &str, cause: &str, now: Millis) {
        self.faults += 1;
        self.last_fault = Some(LastFault { time: Time(now), topic: topic.into(), cause: cause.into() });
        if now - self.logged_at >= FAULT_LOG_INTERVAL {
            self.logged_at = now;
            tracing::warn!(?rule, ?topic, ?cause, count = self.faults, "a rule could not handle an event");
        }
    }
}

/// Tells the other nodes of a cluster.
pub struct Tallies(pub Arc<Notifications>);

impl Channel for Tallies {
    const NAME: &'static str = "notify";
    type Key = ();
    type Value = ();
    type Signal = ();
    type Answer = Vec<(String, Tally)>;

    fn handle_advert(&self, _node: i64, (): (), _: Option<()>) {}

    fn handle_signal(&self, _node: i64, (): ()) -> Self::Answer {
        self.0.tallies.lock().clone().into_iter().collect()
    }
}

impl Notifications {
    pub(crate) async fn tallies_of_all_nodes(&self) -> HashMap<String, Tally> {
        let mut tallies = self.tallies.lock().clone();
        let Some(cluster) = &self.context.cluster else { return tallies };
        for (rule, other) in cluster.ask::<Tallies>(&()).await.into_iter().flatten() {
            let tally = tallies.entry(rule).or_default();
            tally.accepted += other.accepted;
            tally.declined += other.declined;
            tally.faults += other.faults;
            tally.last_fault =
                tally.last_fault.take().into_iter().chain(other.last_fault).max_by_key(|fault| fault.time.0);
        }
        tallies
    }
}
