//! What an admin does with a stream.

use super::elsewhere::Signal;
use super::engine::Engine;
use super::{Report, checkpoint, source};
use crate::Relay;
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use messaging_core::Refusal;
use messaging_core::clock::{self, Time};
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
    Json(relay.report().await)
}

/// Give up on the missing events, and go on with the first that waits
#[utoipa::path(post, path = "/api/v1/relay/skip", tag = "relay", responses((status = NO_CONTENT)))]
async fn skip_gap(State(relay): State<Arc<Relay>>, _: Admin) -> Result<StatusCode, Problem> {
    relay.report().await.missing.ok_or_else(|| Refusal::conflict("no event is missing"))?;
    relay.stream.skip_gap();
    relay.ask_others(Signal::Skip).await;
    Ok(StatusCode::NO_CONTENT)
}

/// Forget the checkpoint, so that the next source starts at 1 with an empty graph
#[utoipa::path(post, path = "/api/v1/relay/reset", tag = "relay", responses((status = NO_CONTENT)))]
async fn reset_stream(State(relay): State<Arc<Relay>>, _: Admin) -> Result<StatusCode, Problem> {
    let reset = async |engine: &mut Option<Engine>, _| {
        *engine = None;
        checkpoint::clear(&relay.context.store).await?;
        source::loaded(&relay, engine).await?;
        let report = &mut *relay.stream.report.lock();
        (report.last_problem, report.changed_at) = (None, Some(Time(clock::now())));
        Ok(())
    };
    source::in_turn(&relay, reset).await?.ok_or_else(|| Refusal::conflict("a source is connected; close it first"))?;
    Ok(StatusCode::NO_CONTENT)
}
