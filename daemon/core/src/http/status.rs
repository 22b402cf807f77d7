//! Health, readiness and the status report.

use super::{Admin, Problem};
use crate::clock::{self, Millis};
use crate::cluster::NodeView;
use crate::module::Built;
use crate::{Context, retained};
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use futures_util::future::OptionFuture;
use serde::Serialize;
use std::collections::BTreeMap;
use std::sync::Arc;
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

pub(super) struct Running {
    pub context: Arc<Context>,
    pub modules: Vec<Arc<dyn Built>>,
    pub started_at: Millis,
}

pub(super) fn routes(context: &Arc<Context>, modules: &[Arc<dyn Built>]) -> OpenApiRouter {
    let running = Running { context: context.clone(), modules: modules.into(), started_at: clock::now() };
    OpenApiRouter::new()
        .routes(routes!(health))
        .routes(routes!(ready))
        .routes(routes!(status))
        .routes(routes!(super::metrics::metrics))
        .with_state(Arc::new(running))
}

#[derive(Serialize, ToSchema)]
struct Health {
    status: &'static str,
}

/// Check that the daemon answers
#[utoipa::path(get, path = "/healthz", tag = "daemon", security(()), responses((status = OK, body = Health)))]
async fn health() -> Json<Health> {
    Json(Health { status: "ok" })
}

/// Check that the daemon takes stored writes
#[utoipa::path(get, path = "/readyz", tag = "daemon", security(()), responses((status = OK, body = Health)))]
async fn ready(State(running): State<Arc<Running>>) -> Result<Json<Health>, Problem> {
    let detail = "stored writes are being refused; `messagingd status` says why";
    match running.context.problem() {
        None => Ok(health().await),
        Some(_) => Err(Problem::new(StatusCode::SERVICE_UNAVAILABLE, "not_ready", detail)),
    }
}

#[derive(Serialize, ToSchema)]
struct Status {
    version: &'static str,
    #[schema(format = DateTime)]
    started_at: String,
    /// Why stored writes are being refused; null if they are not.
    problem: Option<String>,
    /// What else needs an admin.
    warnings: Vec<String>,
    data_dir: String,
    database_bytes: Option<u64>,
    free_bytes: Option<u64>,
    commits: u64,
    users: usize,
    /// Null while the store cannot be read.
    retained_messages: Option<i64>,
    listeners: BTreeMap<String, Vec<String>>,
    /// Only in a cluster.
    #[serde(skip_serializing_if = "Option::is_none")]
    nodes: Option<Vec<NodeView>>,
    #[schema(value_type = BTreeMap<String, Object>)]
    modules: BTreeMap<&'static str, serde_json::Value>,
}

/// Show the daemon's state
#[utoipa::path(get, path = "/api/v1/status", tag = "daemon", responses((status = OK, body = Status)))]
async fn status(State(running): State<Arc<Running>>, _: Admin) -> Json<Status> {
    let (context, mut listeners, mut modules) = (&running.context, BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
    for port in &context.ports {
        listeners.entry(port.name.to_owned()).or_default().push(port.address.to_string());
    }
    let (mut warnings, reserve) = (context.tls.warnings(), context.config().store.reserve.0);
    warnings.extend(context.reload_warning.lock().clone());
    let low = context.store.free_bytes().filter(|free| (reserve..reserve.saturating_mul(4)).contains(free));
    warnings.extend(low.map(|free| {
        format!(
            "the disk has {} MiB free; at `store.reserve`, {} MiB, nothing new is stored",
            free >> 20,
            reserve >> 20
        )
    }));
    let (nodes, of_nodes) = OptionFuture::from(context.cluster.as_ref().map(|cluster| cluster.report())).await.unzip();
    warnings.extend(of_nodes.into_iter().flatten());
    for module in &running.modules {
        let mut status = module.status().await;
        let own = status.as_object_mut().and_then(|fields| fields.shift_remove("warnings")).unwrap_or_default();
        warnings.extend(
            own.as_array()
                .into_iter()
                .flatten()
                .filter_map(|text| Some(format!("{}: {}", module.name(), text.as_str()?))),
        );
        modules.extend(status.as_object().is_some_and(|fields| !fields.is_empty()).then_some((module.name(), status)));
    }
    Json(Status {
        version: env!("CARGO_PKG_VERSION"),
        started_at: clock::rfc3339(running.started_at),
        problem: context.problem(),
        warnings,
        database_bytes: context.store.size(),
        data_dir: context.config().data_dir.display().to_string(),
        free_bytes: context.store.free_bytes(),
        commits: context.store.commits(),
        users: context.auth.user_count(),
        retained_messages: retained::count(&context.store).await.ok(),
        listeners,
        nodes,
        modules,
    })
}
