//! The bus across nodes. Each advertises its filters, and stands in the others' routes as one subscriber to them.

use super::link::Link;
use super::{Channel, Cluster};
use crate::auth::Principal;
use crate::bus::{self, Bus, Matched, Message, Options, Subscriber};
use std::sync::Arc;

struct Filters {
    cluster: Cluster,
    bus: Bus,
}

impl Channel for Filters {
    const NAME: &'static str = "bus";
    type Key = String;
    type Value = ();
    type Signal = ();
    type Answer = ();

    fn handle_advert(&self, node: i64, filter: String, value: Option<()>) {
        let (key, link) = (bus::key_of_node(node), self.cluster.0.links.load().get(&node).cloned());
        match value.and(link) {
            Some(link) => {
                self.bus.subscribe(&filter, key, Options::default(), Arc::new(Forwarder(self.cluster.clone(), link)))
            }
            None => self.bus.unsubscribe(&filter, key),
        }
    }

    fn handle_signal(&self, _node: i64, (): ()) {}
}

struct Forwarder(Cluster, Arc<Link>);

impl Subscriber for Forwarder {
    fn principal(&self) -> Option<&Principal> {
        None
    }

    fn deliver(&self, messages: &[Message<'_>], _matched: &Matched) {
        self.0.count(messages.len(), self.1.forward(messages));
    }
}

pub(super) fn join(cluster: &Cluster, bus: &Bus) {
    cluster.open(Filters { cluster: cluster.clone(), bus: bus.clone() });
    let cluster = cluster.clone();
    bus.routes_mut()
        .spread(move |filter, is_used| cluster.advertise::<Filters>(&filter.into(), is_used.then_some(&())));
}

impl Cluster {
    /// Waits until the nodes in reach know this one's subscriptions and other adverts, and it theirs.
    pub async fn settle(&self) {
        self.ask::<Filters>(&()).await;
    }
}
