//! The module's HTTP routes.

mod hooks;
mod live;
mod messages;
mod rooms;

use crate::Chat;
use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use jiff::tz::TimeZone;
use messaging_core::{Refusal, clock};
use serde::Deserialize;
use std::sync::Arc;
use utoipa_axum::router::OpenApiRouter;

type Service = State<Arc<Chat>>;
type Routes = OpenApiRouter<Arc<Chat>>;

pub fn routes() -> Routes {
    [rooms::routes(), messages::routes(), live::routes(), hooks::routes()]
        .into_iter()
        .fold(Routes::new(), Routes::merge)
}

#[derive(Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Query)]
struct Zone {
    /// A time zone such as Europe/Berlin. Messages then also have `local_date` and `local_time`.
    tz: Option<String>,
}

impl Zone {
    fn get(&self) -> Result<Option<TimeZone>, Refusal> {
        self.tz.as_deref().map(clock::time_zone).transpose()
    }
}

/// Events are JSON already.
fn respond(json: String) -> Response {
    ([(header::CONTENT_TYPE, "application/json"), (header::CACHE_CONTROL, "no-store")], json).into_response()
}
