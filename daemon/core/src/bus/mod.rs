//! The bus: who gets a message, and which way it takes.

mod allowance;
mod courier;
mod filter_map;
mod log_feed;
mod message;
mod owner;
pub mod properties;
mod room;
mod routes;
mod timeline;

pub use allowance::{Allowance, Budget};
pub use courier::{Courier, Way};
pub use filter_map::{Entry, FilterMap, Matched, Matches, Options};
pub use log_feed::{Log, LogFeed};
pub use message::{Envelope, MAX_HOPS, Message, Qos};
pub use owner::{Ask, Feed, Owner, Served, Setback};
pub use room::Reservation;
pub use routes::{Interest, Routes, Subscriber};
pub use timeline::{Timeline, TimelineEntry, TimelineReader};

use crate::auth::Principal;
use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicUsize, Ordering};

/// Statistics. Only the daemon publishes there.
pub const STATISTICS_PREFIX: &str = "$SYS";
/// What happens in the daemon. Only the daemon publishes there.
pub const EVENTS_PREFIX: &str = "$events";

/// Keys below this are other nodes'. Those from here up to 0 get only what is published on this node.
const FIRST_LOCAL_KEY: i64 = -(1 << 62);

pub(crate) fn key_of_node(node: i64) -> i64 {
    FIRST_LOCAL_KEY - node
}

/// A handle to the bus.
#[derive(Clone, Default)]
pub struct Bus(Arc<Shared>);

#[derive(Default)]
struct Shared {
    routes: RwLock<Routes>,
    last_key: AtomicI64,
    reserved_bytes: AtomicUsize,
}

impl Bus {
    /// The routing table, to publish with. Hold it for all that one read brought, never across a wait,
    /// and do not ask for it again while holding it.
    pub fn routes(&self) -> RwLockReadGuard<'_, Routes> {
        self.0.routes.read()
    }

    pub(crate) fn routes_mut(&self) -> RwLockWriteGuard<'_, Routes> {
        self.0.routes.write()
    }

    /// Says which messages on plain topics a module's keeper wants, in place of what it said before. They take the
    /// stored way, past every [`crate::store::Keeper::keep`].
    pub fn set_interest(&self, module: &'static str, interest: Option<Arc<dyn Interest>>) {
        let interests = &mut self.routes_mut().interests;
        interests.retain(|(name, _)| *name != module);
        interests.extend(interest.map(|interest| (module, interest)));
    }

    /// A key for a new subscriber. In a cluster, one with the negative of its key is not sent other nodes' live messages.
    pub fn new_key(&self) -> i64 {
        self.0.last_key.fetch_add(1, Ordering::Relaxed) + 1
    }

    /// Adds or replaces a live subscription. The filter must have passed [`Routes::check_subscribe`].
    pub fn subscribe(&self, filter: &str, key: i64, options: Options, subscriber: Arc<dyn Subscriber>) {
        let mut routes = self.routes_mut();
        routes.live.insert(filter, Entry { key, options, value: subscriber });
        routes.list(filter, key, true);
    }

    pub fn unsubscribe(&self, filter: &str, key: i64) {
        let mut routes = self.routes_mut();
        routes.live.remove(filter, key);
        routes.list(filter, key, false);
    }

    /// Hands one message to its live subscribers on this node, with no check of the sender's rights and nothing stored.
    pub fn deliver(&self, sender: Option<&Principal>, message: Message<'_>) {
        Courier::within_node(&self.routes(), sender).deliver_now(message);
    }
}
