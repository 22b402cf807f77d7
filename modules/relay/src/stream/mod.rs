//! The follower protocol: one source of numbered events, and clients who only read.

mod checkpoint;
mod client;
mod elsewhere;
pub mod engine;
mod graph;
mod http;
pub mod line;
mod lobby;
mod outlets;
mod sequencer;
mod source;
#[cfg(test)]
mod tests;

pub use checkpoint::Checkpoints;
pub use elsewhere::Streams;
pub use http::routes;

use crate::{Config, Relay, SOURCE};
use engine::Engine;
use lobby::Lobby;
use messaging_core::bus::Owner;
use messaging_core::clock::Time;
use messaging_core::cluster::Cluster;
use messaging_core::listen::Listener;
use messaging_core::metrics::Metrics;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::sync::Arc;
use tokio::sync::Notify;

pub const PREFIX: &str = "$relay";

/// What goes to `$relay/ID` is live only, as for a client on the socket.
pub struct Deliveries;

impl Owner for Deliveries {}

/// Counts since the daemon started.
#[derive(Clone, Copy, Default, Serialize, Deserialize, utoipa::ToSchema)]
#[schema(as = RelayCounts)]
pub struct Counts {
    pub events: u64,
    pub repeated_events: u64,
    pub malformed_lines: u64,
    pub skipped_events: u64,
}

#[derive(Clone, Default, Serialize, Deserialize, utoipa::ToSchema)]
#[schema(as = RelayStatus)]
pub struct Report {
    /// The address of the source that is connected.
    source: Option<String>,
    /// The number of the first event that has not been delivered.
    next_sequence: u64,
    /// Where a source that connects now has to start.
    resend_from: u64,
    /// Where it would have to start after a crash.
    checkpoint: u64,
    /// The number that later events wait for.
    missing: Option<u64>,
    missing_since: Option<Time>,
    waiting_events: usize,
    edges: usize,
    clients: usize,
    slow_clients: u64,
    deliveries: u64,
    #[serde(flatten)]
    counts: Counts,
    /// Why the last source's stream ended, unless it just closed.
    last_problem: Option<String>,
    /// When a source last closed, or the stream was reset.
    changed_at: Option<Time>,
}

pub struct Shared {
    resumes: bool,
    /// The source that is connected holds it. `None` until the checkpoint is loaded.
    engine: tokio::sync::Mutex<Option<Engine>>,
    lobby: Lobby,
    report: Mutex<Report>,
    /// The admin gives up on the missing event.
    skip: Notify,
}

impl Report {
    pub fn into_status(self) -> Value {
        let gap =
            self.missing.zip(self.missing_since).filter(|(_, since)| messaging_core::clock::now() - since.0 >= 1000);
        let gap = gap.map(|(number, since)| {
            format!("the event {number} has been missing since {since}, with {} behind it", self.waiting_events)
        });
        let mut status = json!(self);
        status["warnings"] = gap.into_iter().chain(self.last_problem.filter(|_| self.source.is_none())).collect();
        status
    }
}

impl Shared {
    pub fn new(config: &Config, cluster: Option<Cluster>) -> Self {
        let report = Report { next_sequence: 1, resend_from: 1, checkpoint: 1, ..Report::default() };
        Shared {
            resumes: config.resumes,
            engine: None.into(),
            lobby: Lobby::new(cluster),
            report: report.into(),
            skip: Notify::new(),
        }
    }

    fn report(&self) -> Report {
        Report { clients: self.lobby.count(), ..self.report.lock().clone() }
    }

    fn skip_gap(&self) {
        if self.report.lock().missing.is_some() {
            self.skip.notify_one();
        }
    }

    pub fn metrics(&self, metrics: &mut Metrics) {
        let report = self.report();
        metrics.gauge("source_connected", "Whether a source is connected", u8::from(report.source.is_some()));
        metrics.gauge("clients", "Clients of the follower protocol", report.clients);
        metrics.gauge("waiting_events", "Events behind a gap", report.waiting_events);
        metrics.gauge("edges", "Edges of the stream's graph", report.edges);
        metrics.counter("events", "Events that had their turn", report.counts.events);
        metrics.counter("deliveries", "Events handed to clients", report.deliveries);
        metrics.counter("repeated_events", "Events whose number had come before", report.counts.repeated_events);
        metrics.counter("malformed_lines", "Lines that were no event", report.counts.malformed_lines);
        metrics.counter("skipped_events", "Numbers that were given up on", report.counts.skipped_events);
        metrics.counter("slow_clients", "Clients disconnected for reading too slowly", report.slow_clients);
    }
}

pub fn start(relay: &Arc<Relay>, listeners: Vec<Listener>) {
    let (sources, clients) = listeners.into_iter().partition(|listener| listener.port.name == SOURCE);
    lobby::open(relay, clients);
    for listener in sources {
        let shared = relay.clone();
        listener.serve(&relay.context, move |stream, peer| {
            drop(shared.context.tasks.spawn(source::serve(shared.clone(), stream, peer)))
        });
    }
    if relay.stream.resumes {
        let shared = relay.clone();
        relay.context.spawn_until_stop(async move {
            drop(source::loaded(&shared, &mut *shared.stream.engine.lock().await).await)
        });
    }
}
