//! The ntfy API, on a listener of its own. Its topics are `$ntfy/NAME` on the bus.

mod account;
pub mod actions;
mod alerts;
mod cache;
mod draft;
mod error;
mod keeper;
mod message;
mod publish;
pub mod request;
pub mod schedule;
mod sql;
mod subscribe;
mod upstream;

pub use cache::Caches;
pub use draft::fitted;
pub use keeper::Topics;

use crate::Notifications;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use error::NtfyError;
use message::Event;
use messaging_core::config::{Addresses, Review, Secret, Size, Span, WebAddress};
use messaging_core::topic;
use request::Call;
use serde::Deserialize;
use serde_json::json;
use std::path::PathBuf;
use std::sync::Arc;

pub const PREFIX: &str = "$ntfy";
pub const LISTENER: &str = "notify.ntfy";
/// Names that ntfy keeps for its own pages.
const RESERVED: [&str; 10] =
    ["docs", "static", "file", "app", "metrics", "account", "settings", "signup", "login", "v1"];

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub listen: Addresses,
    base_url: Option<WebAddress>,
    cache_duration: Span,
    max_attachment_size: Size,
    max_attachments_per_user: Size,
    attachment_lifetime: Span,
    upstream: Option<WebAddress>,
    upstream_token: Option<Secret>,
    upstream_token_file: Option<PathBuf>,
}

impl Default for Config {
    fn default() -> Self {
        Config {
            listen: Addresses::default(),
            base_url: None,
            cache_duration: Span::from_secs(12 * 3600),
            max_attachment_size: Size::mib(15),
            max_attachments_per_user: Size::mib(1024),
            attachment_lifetime: Span::from_secs(3 * 3600),
            upstream: None,
            upstream_token: None,
            upstream_token_file: None,
        }
    }
}

impl Config {
    pub fn prepare(&mut self, review: &Review<'_>) -> anyhow::Result<()> {
        self.upstream_token =
            review.secret(&["ntfy", "upstream_token"], &self.upstream_token, &self.upstream_token_file)?.map(Secret);
        match self.upstream.is_some() && self.base_url.is_none() {
            true => Err(review
                .error(&["ntfy", "upstream"], "it needs `ntfy.base_url`: the server's address as the phone has it")),
            false => Ok(()),
        }
    }
}

pub fn topic_of(name: &str) -> String {
    [PREFIX, "/", name].concat()
}

/// A topic or a sequence id.
fn is_name(text: &str) -> bool {
    (1..=64).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_'))
}

fn check_name(name: &str) -> Result<&str, NtfyError> {
    match name {
        _ if !is_name(name) => {
            Err(NtfyError::invalid(40009, "topic invalid; an ntfy topic is 1 to 64 of A-Z, a-z, 0-9, - and _"))
        }
        _ if RESERVED.contains(&name) => Err(NtfyError::invalid(40010, "topic name is not allowed")),
        _ => Ok(name),
    }
}

/// The ntfy topic that a topic of the bus stands for.
pub fn name_in(topic: &str) -> Result<&str, NtfyError> {
    check_name(topic::split_level(topic).1.unwrap_or_default())
}

pub fn router(service: Arc<Notifications>) -> Router {
    let handle = async |State(service): State<Arc<Notifications>>, request: Request| {
        route(&service, request).await.into_response()
    };
    Router::new().fallback(handle).with_state(service)
}

async fn route(service: &Arc<Notifications>, request: Request) -> Result<Response, NtfyError> {
    let (method, uri) = (request.method().clone(), request.uri().clone());
    let path = percent_encoding::percent_decode_str(uri.path()).decode_utf8_lossy();
    let segments = Vec::from_iter(path.split('/').skip(1));
    let are_names = |list: &str| list.split(',').all(is_name);
    match (method.as_str(), &segments[..]) {
        ("GET", ["v1", "health"]) => {
            return Ok(Json(json!({"healthy": service.context.store.problem().is_none()})).into_response());
        }
        ("GET" | "HEAD", ["file", key]) => return publish::file(service, key).await,
        _ => (),
    }
    let mut call = Call::new(service.clone(), request).await?;
    match (method.as_str(), &segments[..]) {
        ("GET", ["v1", "account"]) => account::show(&call).await,
        ("POST", ["v1", "account", "token"]) => account::create_token(&mut call).await,
        ("POST" | "PUT", [""]) => publish::json(call).await,
        ("POST" | "PUT", [name]) | ("GET", [name, "publish" | "send" | "trigger"]) if is_name(name) => {
            publish::text(call, name, None).await
        }
        ("POST" | "PUT", [name, id]) if is_name(name) && is_name(id) => publish::text(call, name, Some(id)).await,
        ("PUT", [name, id, "clear" | "read"]) if is_name(name) => {
            publish::change(call, name, id, Event::MessageClear).await
        }
        ("DELETE", [name, id]) if is_name(name) => publish::change(call, name, id, Event::MessageDelete).await,
        ("GET", [names, "auth"]) if are_names(names) => {
            call.readable(names).map(|_| Json(json!({"success": true})).into_response())
        }
        ("GET", [names, format @ ("json" | "sse" | "raw" | "ws")]) if are_names(names) => {
            subscribe::serve(call, names, format).await
        }
        ("GET", [name]) if is_name(name) && call.fields.is_set(request::UNIFIED_PUSH) => {
            Ok(Json(json!({"unifiedpush": {"version": 1}})).into_response())
        }
        ("GET" | "HEAD", [name]) if name.is_empty() || is_name(name) => {
            Ok("This is an ntfy server. Add its address in an ntfy app.\n".into_response())
        }
        _ => Err(NtfyError::not_found()),
    }
}
