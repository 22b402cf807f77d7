//! Serves the web console's files. The console itself uses only the public API.

use axum::extract::Path;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use messaging_core::http::Problem;
use messaging_core::{Module, Refusal, Setup};
use std::sync::Arc;
use utoipa_axum::router::OpenApiRouter;

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      manifest-src 'self'; worker-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

#[derive(rust_embed::Embed)]
#[folder = "console/public"]
struct Files;

pub struct Console;

#[derive(Debug, serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {}

impl Module for Console {
    const NAME: &'static str = "console";
    type Config = Config;

    fn build(_config: Config, _setup: &mut Setup) -> Arc<Self> {
        Arc::new(Console)
    }

    fn routes(self: Arc<Self>) -> OpenApiRouter {
        OpenApiRouter::new()
            .route("/", get(async |headers: HeaderMap| file("index.html", &headers)))
            .route("/console/{*name}", get(async |Path(name): Path<String>, headers: HeaderMap| file(&name, &headers)))
    }
}

fn file(name: &str, request: &HeaderMap) -> Result<Response, Problem> {
    let file = Files::get(name).ok_or_else(|| Refusal::not_found(format!("the console has no file {name:?}")))?;
    let media_type = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("js") => "text/javascript; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        Some("json") => "application/json",
        _ => "text/plain; charset=utf-8",
    };
    let tag = format!("\"{}\"", hex::encode(&file.metadata.sha256_hash()[..12]));
    let headers = [
        (header::CONTENT_TYPE, media_type),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-cache"),
        (header::ETAG, &tag),
    ];
    Ok(match request.get(header::IF_NONE_MATCH).is_some_and(|known| known.as_bytes().ends_with(tag.as_bytes())) {
        true => (StatusCode::NOT_MODIFIED, headers).into_response(),
        false => (headers, file.data).into_response(),
    })
}
