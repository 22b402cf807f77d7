//! Server-sent events.

use super::{Caller, Problem};
use crate::Context;

use async_trait::async_trait;
use axum::body::Body;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use serde::Serialize;
use std::convert::Infallible;
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

/// Well under the minute after which proxies close a silent connection.
const KEEPALIVE: Duration = Duration::from_secs(15);

/// Events that go out in one write.
#[derive(Default)]
pub struct Events(Vec<u8>);

impl Events {
    /// Adds an event. One without a name is what `EventSource.onmessage` gets.
    pub fn push(&mut self, name: Option<&'static str>, id: Option<i64>, data: &impl Serialize) {
        // Writing to a vector cannot fail, and JSON holds no line break.
        let _ = name.map(|name| writeln!(self.0, "event: {name}"));
        let _ = id.map(|id| writeln!(self.0, "id: {id}"));
        self.0.extend_from_slice(b"data: ");
        let _ = serde_json::to_writer(&mut self.0, data);
        self.0.extend_from_slice(b"\n\n");
    }

    /// As [`Events::push`], for JSON that is encoded already and has no line break.
    pub fn push_json(&mut self, id: Option<i64>, json: &str) {
        let _ = id.map(|id| writeln!(self.0, "id: {id}"));
        [b"data: ", json.as_bytes(), b"\n\n"].iter().for_each(|part| self.0.extend_from_slice(part));
    }

    /// Gives the client the id to resume after, should it lose the stream before the first event.
    pub fn mark(&mut self, id: i64) {
        let _ = writeln!(self.0, "id: {id}\n");
    }

    pub fn bytes(&self) -> usize {
        self.0.len()
    }
}

#[async_trait]
pub trait Source: Send + 'static {
    /// Waits for more events. An error ends the stream, with an `error` event that gives this reason.
    async fn next(&mut self) -> Result<Events, String>;
}

/// The id of the last event that a client which reconnects has had.
pub fn last_event_id(headers: &HeaderMap) -> Result<Option<i64>, Problem> {
    let Some(value) = headers.get("last-event-id").filter(|value| !value.is_empty()) else { return Ok(None) };
    let id = value.to_str().ok().and_then(|text| text.parse().ok());
    id.map(Some).ok_or_else(|| Problem::invalid("`Last-Event-ID` is not the id of an event"))
}

#[derive(serde::Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Resume {
    /// The position to go on after; 0 for all that is stored.
    pub after: Option<i64>,
}

impl Resume {
    /// A client that reconnects repeats its URL, so the header comes first.
    pub fn position(&self, headers: &HeaderMap) -> Result<Option<i64>, Problem> {
        Ok(last_event_id(headers)?.or(self.after))
    }
}

/// Streams until the source ends, the caller's login is revoked or the daemon stops.
pub fn respond(context: Arc<Context>, caller: Caller, source: impl Source) -> Response {
    let batches = stream::unfold(source, async |mut source| Some((source.next().await, source)));
    let ended = async move {
        let cause = context.stopping.run_until_cancelled(caller.logged_out(&context)).await;
        Err(cause.map_or_else(|| "the daemon is stopping".to_owned(), |cause| cause.to_string()))
    };
    let headers = [
        (header::CONTENT_TYPE, "text/event-stream"),
        (header::CACHE_CONTROL, "no-store"),
        // Without it, nginx holds events back.
        (header::HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    let chunks = stream::iter([b": open\n\n".to_vec()]).chain(frame(stream::select(stream::once(ended), batches)));
    (headers, Body::from_stream(chunks.map(Ok::<_, Infallible>))).into_response()
}

fn frame(batches: impl Stream<Item = Result<Events, String>>) -> impl Stream<Item = Vec<u8>> {
    stream::unfold(Some(Box::pin(batches)), async |batches| {
        let mut batches = batches?;
        match tokio::time::timeout(KEEPALIVE, batches.next()).await {
            Ok(None) => None,
            Err(_) => Some((b": keepalive\n\n".to_vec(), Some(batches))),
            Ok(Some(Ok(events))) => Some((events.0, Some(batches))),
            Ok(Some(Err(reason))) => {
                let mut last = Events::default();
                last.push(Some("error"), None, &serde_json::json!({"detail": reason}));
                Some((last.0, None))
            }
        }
    })
}
