//! What an admin does with a stream.

use super::{Report, checkpoint, source};
use crate::Relay;
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use messaging_core::Refusal;
use messaging_core::http::{Admin, Problem};
use std::sync::Arc;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

pub fn routes() -> OpenApiRouter<Arc<Relay>> {
    OpenApiRouter::new().routes(routes!(relay_status)).routes(routes!(skip_gap)).routes(routes!(reset_stream))
}

/// Show the stream's position, gap and counts
#[utoipa::path(get, path = "/api/v1/relay", tag = "relay", responses((status = OK, body = Report)))]
async fn relay_status(State(relay): State<Arc<Relay>>, _: Admin) -> Json<Report> {
    Json(relay.stream.report())
}

/// Give up on the missing events, and go on with the first that waits
#[utoipa::path(post, path = "/api/v1/relay/skip", tag = "relay", responses((status = NO_CONTENT)))]
async fn skip_gap(State(relay): State<Arc<Relay>>, _: Admin) -> Result<StatusCode, Problem> {
    relay.stream.report().missing.ok_or_else(|| Refusal::conflict("no event is missing"))?;
    relay.stream.skip.notify_one();
    Ok(StatusCode::NO_CONTENT)
}

/// Forget the checkpoint, so that the next source starts at 1 with an empty graph
#[utoipa::path(post, path = "/api/v1/relay/reset", tag = "relay", responses((status = NO_CONTENT)))]
async fn reset_stream(State(relay): State<Arc<Relay>>, _: Admin) -> Result<StatusCode, Problem> {
    let mut engine =
        relay.stream.engine.try_lock().map_err(|_| Refusal::conflict("a source is connected; close it first"))?;
    *engine = None;
    checkpoint::clear(&relay.context.store).await?;
    source::loaded(&relay, &mut engine).await?;
    relay.stream.report.lock().last_problem = None;
    Ok(StatusCode::NO_CONTENT)
}
