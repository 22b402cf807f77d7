//! A stream across the nodes of a cluster. The source's node runs the engine, and sends the others their clients' lines.

use super::client::{Client, Pace};
use super::{Report, checkpoint};
use crate::Relay;
use messaging_core::cluster::{Channel, Cluster};
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// A client as the engine sees it.
#[derive(Clone)]
pub enum Receiver {
    Here(Arc<Client>),
    Elsewhere(Arc<Distant>),
}

pub struct Distant {
    cluster: Cluster,
    node: i64,
    key: i64,
    has_lost_lines: AtomicBool,
}

impl Receiver {
    /// Returns false when this has cut it off.
    pub fn send(&self, lines: Vec<u8>) -> bool {
        match self {
            Receiver::Here(client) => client.send(lines),
            Receiver::Elsewhere(client) => {
                let lines = Some(lines).filter(|_| !client.has_lost_lines.load(Ordering::Relaxed));
                let is_sent = client.cluster.signal::<Streams>(Some(client.node), &Signal::Lines(client.key, lines));
                is_sent || client.has_lost_lines.swap(true, Ordering::Relaxed)
            }
        }
    }

    /// The pace of other nodes' clients is asked for as a whole.
    pub fn pace(&self) -> Pace {
        match self {
            Receiver::Here(client) => client.pace(),
            Receiver::Elsewhere(_) => Pace::Stuck,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub enum Signal {
    /// For the client with this key. `None` cuts it off, since lines for it were lost.
    Lines(i64, Option<Vec<u8>>),
    /// Take in the clients that wait, and say how they read.
    Muster,
    Skip,
    Report,
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    Done,
    Pace(Pace),
    /// In JSON.
    Report(String),
}

#[derive(Serialize, Deserialize)]
pub enum Advert {
    /// A client's key. The value is its user.
    Client(i64),
    /// A node that was out of reach while events went by. The value is a new one each time.
    Missed(i64),
}

pub struct Streams(pub Arc<Relay>);

impl Channel for Streams {
    const NAME: &'static str = "relay";
    type Key = Advert;
    type Value = u64;
    type Signal = Signal;
    type Answer = Answer;

    fn handle_advert(&self, node: i64, advert: Advert, value: Option<u64>) {
        let (lobby, Some(cluster)) = (&self.0.stream.lobby, self.0.context.cluster.clone()) else { return };
        match advert {
            Advert::Client(key) => {
                let client =
                    Receiver::Elsewhere(Arc::new(Distant { cluster, node, key, has_lost_lines: false.into() }));
                lobby.set_distant((node, key), value.map(|user| (user, client)));
            }
            Advert::Missed(own) if value.is_some() && own == cluster.roster().borrow().own => lobby.cut_off_all(),
            Advert::Missed(_) => (),
        }
    }

    fn handle_signal(&self, _node: i64, signal: Signal) -> Answer {
        let stream = &self.0.stream;
        match signal {
            Signal::Lines(key, lines) => match (stream.lobby.client(key), lines) {
                (Some(client), Some(lines)) => stream.report.lock().slow_clients += u64::from(!client.send(lines)),
                (Some(client), None) => client.cut_off(),
                (None, _) => (),
            },
            Signal::Muster => return Answer::Pace(stream.lobby.muster(&self.0)),
            Signal::Skip => stream.skip_gap(),
            Signal::Report => return Answer::Report(serde_json::json!(stream.report()).to_string()),
        }
        Answer::Done
    }
}

impl Relay {
    pub(super) async fn ask_others(&self, signal: Signal) -> Vec<Answer> {
        match &self.context.cluster {
            Some(cluster) => cluster.ask::<Streams>(&signal).await,
            None => Vec::new(),
        }
    }

    /// Has the other nodes tell of every client that has connected so far. Returns how each one's clients read.
    pub(super) async fn muster(&self) -> Vec<Pace> {
        if let Some(cluster) = &self.context.cluster {
            for node in cluster.out_of_reach() {
                cluster.advertise::<Streams>(&Advert::Missed(node), Some(&self.context.bus.new_key().unsigned_abs()));
            }
        }
        let answers = self.ask_others(Signal::Muster).await.into_iter();
        answers.filter_map(|answer| if let Answer::Pace(pace) = answer { Some(pace) } else { None }).collect()
    }

    /// The others go on without a node that has lost its place, so its clients may have missed events.
    pub(super) async fn follow_membership(self: Arc<Self>, cluster: Cluster) {
        let (auth, mut roster) = (&self.context.auth, cluster.roster());
        let (mut changes, mut own) = (auth.changes(), roster.borrow().own);
        loop {
            tokio::select! {
                _ = roster.changed() => (),
                _ = changes.changed() => (),
            }
            let now = roster.borrow().own;
            if std::mem::replace(&mut own, now) != now || auth.is_cut_off() {
                self.stream.lobby.cut_off_all();
            }
        }
    }

    /// The stream as the node that has or last had the source knows it, with the counts of all nodes.
    pub(crate) async fn report(&self) -> Report {
        let mut report = self.stream.report();
        for answer in self.ask_others(Signal::Report).await {
            if let Answer::Report(json) = answer
                && let Ok(other) = serde_json::from_str(&json)
            {
                report = report.merged_with(other);
            }
        }
        // The source's node may be gone.
        if self.context.cluster.is_some()
            && self.stream.resumes
            && report.source.is_none()
            && let Ok(next) = checkpoint::position(&self.context.store).await
        {
            (report.next_sequence, report.resend_from, report.checkpoint) = (next, next, next);
        }
        report
    }
}

impl Report {
    fn merged_with(self, other: Report) -> Report {
        let rank = |report: &Report| (report.source.is_some(), report.changed_at.map(|time| time.0));
        let (mut report, other) = if rank(&other) > rank(&self) { (other, self) } else { (self, other) };
        report.clients += other.clients;
        report.slow_clients += other.slow_clients;
        report.deliveries += other.deliveries;
        report.counts.events += other.counts.events;
        report.counts.repeated_events += other.counts.repeated_events;
        report.counts.malformed_lines += other.counts.malformed_lines;
        report.counts.skipped_events = report.counts.skipped_events.saturating_add(other.counts.skipped_events);
        report
    }
}
