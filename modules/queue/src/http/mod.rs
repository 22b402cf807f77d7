//! The module's HTTP routes.

mod credentials;
mod jobs;
mod queues;
mod topics;
mod views;

use crate::QueueService;
use axum::extract::State;
use messaging_core::http::wait_time;
use std::sync::Arc;
use utoipa_axum::router::OpenApiRouter;

type Service = State<Arc<QueueService>>;
type Routes = OpenApiRouter<Arc<QueueService>>;

/// The most jobs or receipts in one request.
const MAX_BATCH: usize = 1000;

pub fn routes() -> Routes {
    let parts =
        [queues::routes(), jobs::queue::routes(), jobs::mailbox::routes(), topics::routes(), credentials::routes()];
    parts.into_iter().fold(Routes::new(), Routes::merge)
}

fn check_batch(name: &str, count: usize) -> Result<usize, messaging_core::Refusal> {
    match count {
        1..=MAX_BATCH => Ok(count),
        _ => Err(messaging_core::Refusal::invalid(format!("{name} must be from 1 to {MAX_BATCH}, not {count}"))),
    }
}
