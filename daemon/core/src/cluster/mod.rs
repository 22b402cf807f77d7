//! Several nodes as one daemon.
//!
//! What is stored reaches the other nodes through PostgreSQL, as the news of each commit: see
//! [`crate::store::Unit::tell`]. What is live goes over NATS, on a [`link`] to each of them.

mod channel;
mod link;
mod live;
mod members;
mod memos;
mod nats;
mod stream;

pub use channel::Channel;
pub(crate) use members::{Members, NodeView, Settings};

use crate::bus::{Budget, Bus};
use crate::config::ClusterConfig;
use crate::store::Store;
use arc_swap::ArcSwap;
use link::Link;
use parking_lot::{Mutex, RwLock};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use tokio::sync::{Notify, watch};

/// The nodes, as this one last heard. A node has a new and higher id each time it joins, and nothing that it does under
/// an earlier one is committed.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Roster {
    pub own: i64,
    /// By id, their names. Empty while this node is out of touch with PostgreSQL.
    pub nodes: BTreeMap<i64, String>,
}

impl Roster {
    /// This node's id, while it is the oldest and so does the work that only one may do.
    pub fn lead(&self) -> Option<i64> {
        self.nodes.keys().next().copied().filter(|&oldest| oldest == self.own)
    }
}

/// A handle to the other nodes.
#[derive(Clone)]
pub struct Cluster(Arc<Shared>);

struct Shared {
    name: String,
    timeout: Duration,
    store: Store,
    budget: Arc<Budget>,
    roster: watch::Sender<Roster>,
    /// What the subjects of this cluster start with, so that several can share NATS.
    prefix: Mutex<String>,
    settings: Mutex<Settings>,
    links: ArcSwap<BTreeMap<i64, Arc<Link>>>,
    channels: RwLock<Vec<(&'static str, Arc<dyn channel::Erased>)>>,
    /// What this node advertises, by channel and key.
    adverts: Mutex<BTreeMap<Vec<u8>, Vec<u8>>>,
    has_output: Arc<Notify>,
    /// Why NATS is not connected.
    nats_problem: Mutex<Option<String>>,
    sent: AtomicU64,
    dropped: AtomicU64,
}

impl Cluster {
    pub(crate) fn new(
        config: &ClusterConfig,
        settings: Settings,
        store: Store,
        bus: &Bus,
        budget: Arc<Budget>,
    ) -> Self {
        let (roster, prefix, links, channels, adverts, has_output, sent, dropped) = Default::default();
        let cluster = Cluster(Arc::new(Shared {
            name: config.node.clone(),
            timeout: config.timeout.0,
            store,
            budget,
            roster,
            prefix,
            settings: settings.into(),
            links,
            channels,
            adverts,
            has_output,
            nats_problem: Mutex::new(Some("it is connecting".into())),
            sent,
            dropped,
        }));
        live::join(&cluster, bus);
        cluster
    }

    pub fn node_name(&self) -> &str {
        &self.0.name
    }

    pub fn roster(&self) -> watch::Receiver<Roster> {
        self.0.roster.subscribe()
    }

    /// As [`Roster::lead`]. A node that was paused may have been replaced without knowing, and has none.
    pub fn lead(&self) -> Option<i64> {
        self.0.roster.borrow().lead().filter(|_| self.0.store.silence() < self.0.timeout)
    }

    /// The name of the node that leads.
    pub fn leader(&self) -> Option<String> {
        self.0.roster.borrow().nodes.values().next().cloned()
    }

    /// Runs `work` whenever this node leads, and drops it when it no longer does.
    pub async fn while_leading<F: Future<Output = ()>>(&self, work: impl Fn() -> F) {
        let mut roster = self.roster();
        while let Ok(lead) = roster.wait_for(|roster| roster.lead().is_some()).await.map(|roster| roster.lead()) {
            let deposed = async { roster.wait_for(|roster| roster.lead() != lead).await.is_ok() };
            tokio::select! {
                () = work() => return,
                _ = deposed => (),
            }
        }
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.0.timeout
    }

    /// Live messages and signals for other nodes: how many were sent, and how many found no room or no way.
    pub(crate) fn traffic(&self) -> (u64, u64) {
        (self.0.sent.load(Ordering::Relaxed), self.0.dropped.load(Ordering::Relaxed))
    }

    /// Tells the others that there is news in PostgreSQL, so that they need not wait for their next look.
    pub(crate) fn ring(&self) {
        self.0.links.load().values().for_each(|link| link.ring());
    }

    /// Until it has joined again, it leads nothing. Its links stay, since live traffic needs no database.
    pub(crate) fn handle_lost_session(&self) {
        self.0.roster.send_modify(|roster| roster.nodes.clear());
    }

    fn set_roster(&self, roster: Roster) {
        let old = self.0.links.load_full();
        let link_to = |&node: &i64| match old.get(&node).filter(|link| link.own == roster.own) {
            Some(link) => (node, link.clone()),
            None => (node, Arc::new(Link::new(self, roster.own, node))),
        };
        let new = Arc::new(BTreeMap::from_iter(roster.nodes.keys().filter(|&&node| node != roster.own).map(link_to)));
        for link in old.values().filter(|link| link.own != roster.own || !new.contains_key(&link.node)) {
            link.close(self);
        }
        self.0.links.store(new.clone());
        new.values().for_each(|link| link.watch(self, Instant::now()));
        self.0.roster.send_replace(roster);
        self.0.has_output.notify_one();
    }
}
