//! Bridges to other brokers.
//!
//! Each message that crosses a bridge gets a user property with that bridge's mark, and no bridge carries a message
//! that has its own. So a message ends, however the brokers are connected.

mod config;
mod link;
mod outbox;
mod properties;

pub use config::Config;

use messaging_core::bus::{Entry, FilterMap, Options};
use messaging_core::metrics::Metrics;
use messaging_core::{Context, Setup};
use parking_lot::Mutex;
use serde_json::{Value, json};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering};
use std::time::{Duration, Instant};
use tokio::sync::Notify;

const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

pub struct Bridge {
    name: String,
    config: Config,
    /// Why it is not connected.
    problem: Mutex<Option<String>>,
    /// The filters that the remote broker has refused.
    refused_filters: Mutex<Vec<String>>,
    queued: AtomicI64,
    dropped: AtomicU64,
    has_more: Notify,
    /// The remote broker has refused one of the messages up to this id without saying which, so they go one by one.
    suspects_through: AtomicI64,
}

impl Bridge {
    pub fn new(name: String, config: Config) -> Arc<Self> {
        let (refused_filters, queued, dropped, has_more, suspects_through) = Default::default();
        Arc::new(Bridge {
            name,
            config,
            problem: Mutex::new(Some("it is connecting".into())),
            refused_filters,
            queued,
            dropped,
            has_more,
            suspects_through,
        })
    }

    pub async fn run_on_one_node(self: Arc<Self>, context: Arc<Context>) {
        match &context.cluster {
            Some(cluster) => cluster.while_leading(|| self.run(&context)).await,
            None => self.run(&context).await,
        }
    }

    async fn run(self: &Arc<Self>, context: &Context) {
        let mut pause = FIRST_PAUSE;
        loop {
            let (start, dropped) = (Instant::now(), self.dropped.load(Ordering::Relaxed));
            let Err(cause) = link::carry(self, context).await;
            let cause = format!("{cause:#}");
            if self.problem.lock().replace(cause.clone()).as_ref() != Some(&cause) {
                tracing::warn!(bridge = ?self.name, ?cause, "a bridge is not connected, and keeps trying");
            }
            let has_moved_on = self.dropped.load(Ordering::Relaxed) > dropped;
            pause = if start.elapsed() > LONGEST_PAUSE || has_moved_on { FIRST_PAUSE } else { pause };
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }

    fn count(&self, change: i64) {
        self.queued.fetch_add(change, Ordering::Relaxed);
        if change > 0 {
            self.has_more.notify_one();
        }
    }

    /// Logs the first few, and then ever more rarely.
    fn note_drop(&self, topic: &str, cause: &str) {
        let count = self.dropped.fetch_add(1, Ordering::Relaxed) + 1;
        if count <= 10 || count.is_power_of_two() {
            tracing::warn!(bridge = ?self.name, ?topic, count, "a message cannot cross a bridge, and is dropped: {cause}");
        }
    }
}

pub fn join(bridges: &[Arc<Bridge>], setup: &mut Setup) {
    let mut filters = FilterMap::default();
    for (key, bridge) in (0..).zip(bridges) {
        for filter in bridge.config.outbound_filters() {
            filters.insert(&filter, Entry { key, options: Options::default(), value: bridge.clone() });
        }
    }
    let filters = Arc::new(filters);
    setup.context.bus.set_interest("mqtt.bridges", (!bridges.is_empty()).then(|| filters.clone() as _));
    setup.add_keeper(outbox::Outbox::new(bridges.into(), filters));
}

pub fn add_status(context: &Context, bridges: &[Arc<Bridge>], status: &mut Value) {
    let (mut views, mut warnings) = (Vec::new(), Vec::new());
    let runner = context.cluster.as_ref().filter(|cluster| cluster.lead().is_none()).map(|cluster| cluster.leader());
    for bridge in bridges {
        let (name, problem, queued) =
            (&bridge.name, bridge.problem.lock().clone(), bridge.queued.load(Ordering::Relaxed));
        if let Some(node) = &runner {
            views.push(json!({"name": name, "node": node, "queued": queued}));
            continue;
        }
        views.push(json!({"name": name, "connected": problem.is_none(), "queued": queued, "dropped": bridge.dropped.load(Ordering::Relaxed)}));
        warnings.extend(
            problem
                .map(|cause| format!("the bridge {name:?} is not connected, with {queued} messages waiting: {cause}")),
        );
        warnings.extend(
            bridge
                .refused_filters
                .lock()
                .iter()
                .map(|filter| format!("the bridge {name:?} may not subscribe to {filter:?}")),
        );
    }
    (status["bridges"], status["warnings"]) = (views.into(), warnings.into());
}

pub fn add_metrics(bridges: &[Arc<Bridge>], metrics: &mut Metrics) {
    let all = || bridges.iter();
    metrics.gauges(
        "bridge_connected",
        "Whether a bridge is connected",
        "bridge",
        all().map(|it| (&it.name, it.problem.lock().is_none().into())),
    );
    metrics.gauges(
        "bridge_queued_messages",
        "Messages that wait for a bridge",
        "bridge",
        all().map(|it| (&it.name, it.queued.load(Ordering::Relaxed))),
    );
    metrics.counters(
        "bridge_dropped_messages",
        "Messages that could not cross a bridge",
        "bridge",
        all().map(|it| (&it.name, it.dropped.load(Ordering::Relaxed))),
    );
}
