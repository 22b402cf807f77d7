//! `GET /metrics`.

use super::status::Running;
use super::{Caller, Problem};
use crate::auth::Action;
use crate::metrics::{MEDIA_TYPE, Metrics};
use crate::retained;
use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use std::sync::Arc;

/// Who may subscribe to it may read the metrics.
const TOPIC: &str = "$SYS/metrics";

/// Show metrics for Prometheus
#[utoipa::path(get, path = "/metrics", tag = "daemon", responses((status = OK, body = String, content_type = "application/openmetrics-text")))]
pub(super) async fn metrics(
    State(running): State<Arc<Running>>,
    caller: Result<Caller, Problem>,
) -> Result<impl IntoResponse, Problem> {
    let (context, mut metrics) = (&running.context, Metrics::default());
    if !context.config().http.public_metrics {
        caller?.principal.check(Action::Subscribe, TOPIC)?;
    }
    metrics.prefix = "process".into();
    metrics.gauge("start_time_seconds", "When the daemon started", running.started_at / 1000);
    let pages =
        std::fs::read_to_string("/proc/self/statm").ok().and_then(|text| text.split(' ').nth(1)?.parse::<usize>().ok());
    pages
        .inspect(|pages| metrics.gauge("resident_memory_bytes", "Resident memory", pages * rustix::param::page_size()));

    metrics.prefix = "messaging".into();
    metrics.gauge("ready", "Whether stored writes are taken", u8::from(context.problem().is_none()));
    metrics.gauge("users", "Users", context.auth.user_count());
    metrics.counter("commits", "Commits of the writer", context.store.commits());
    metrics.counter(
        "failed_commits",
        "Failed commits that the store has recovered from",
        *context.store.recoveries().borrow(),
    );
    if let Some(cluster) = &context.cluster {
        let ((nodes, in_reach), (sent, dropped)) = (cluster.reach(), cluster.traffic());
        metrics.gauge("cluster_nodes", "Nodes in the cluster", nodes);
        metrics.gauge("cluster_nodes_in_reach", "Those that live messages get to from this one", in_reach);
        metrics.counter("cluster_sent_messages", "Live messages sent to other nodes", sent);
        metrics.counter("cluster_dropped_messages", "Those dropped for a node out of reach or too far behind", dropped);
    }
    context
        .store
        .size()
        .inspect(|&bytes| metrics.gauge("database_bytes", "The size of the database with its log", bytes));
    context.store.free_bytes().inspect(|&bytes| metrics.gauge("disk_free_bytes", "Free space on its disk", bytes));
    context
        .tls
        .expires_at()
        .inspect(|time| metrics.gauge("certificate_expiry_seconds", "When the TLS certificate ends", time / 1000));
    retained::count(&context.store)
        .await
        .ok()
        .inspect(|&count| metrics.gauge("retained_messages", "Retained messages", count));
    for module in &running.modules {
        metrics.prefix = format!("messaging_{}", module.name());
        module.metrics(&mut metrics).await;
    }
    Ok(([(header::CONTENT_TYPE, MEDIA_TYPE)], metrics.to_text()))
}
