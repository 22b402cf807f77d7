//! Feeds for accounts.
//!
//! An event is one row, however many it is for. A timeline is put together when it is read, from the events addressed
//! to its user and the statuses of those whom they followed at the time. Only those who are online are pushed to.

mod http;
mod keeper;
mod live;
mod sql;
mod timeline;

pub use http::routes;
pub use keeper::Feeds;
pub use live::push;
pub use timeline::Timelines;

use messaging_core::metrics::Metrics;
use std::sync::atomic::{AtomicU64, Ordering};
use tokio::sync::watch;

pub const PREFIX: &str = "$feed";

fn topic_of(user: &str) -> String {
    [PREFIX, "/", user].concat()
}

#[derive(Default)]
pub struct Shared {
    /// The id of the latest event that is committed.
    pub latest: watch::Sender<i64>,
    events: AtomicU64,
}

impl Shared {
    pub fn metrics(&self, metrics: &mut Metrics) {
        metrics.counter("feed_events", "Events added to feeds", self.events.load(Ordering::Relaxed));
    }
}
