//! Extractors whose rejections are problems that name the cause.

use super::{Connection, Problem};
use crate::{Refusal, RefusalKind};
use axum::body::HttpBody;
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::StatusCode;
use axum::http::request::Parts;
use futures_util::StreamExt;
use serde::de::{Deserialize, DeserializeOwned, Deserializer};
use std::time::Duration;
use tokio::time::{Instant, timeout_at};

/// The longest silence in the middle of a body, and how far it may fall behind the slowest pace.
const BODY_TIMEOUT: Duration = Duration::from_secs(60);
const TIME_PER_BYTE: Duration = Duration::from_millis(1);
const MAX_WAIT_SECONDS: f64 = 300.0;

pub struct Path<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned + Send> FromRequestParts<S> for Path<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Problem> {
        let path = axum::extract::Path::from_request_parts(parts, state).await;
        path.map(|path| Path(path.0)).map_err(|rejection| Problem::invalid(rejection.body_text()))
    }
}

pub struct Query<T>(pub T);

impl<S: Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _state: &S) -> Result<Self, Problem> {
        let query = axum::extract::Query::try_from_uri(&parts.uri);
        query.map(|query| Query(query.0)).map_err(|rejection| Problem::invalid(rejection.body_text()))
    }
}

/// The raw body, up to `http.max_body_size`.
pub struct Body(pub Vec<u8>);

impl<S: Sync> FromRequest<S> for Body {
    type Rejection = Problem;

    async fn from_request(request: Request, _state: &S) -> Result<Self, Problem> {
        let limit = Connection::of(request.extensions())?.context.config().http.max_body_size.0;
        let check = |size: u64| match size > limit {
            true => Err(Refusal::new(
                RefusalKind::TooLarge,
                format!("the body is over `http.max_body_size`, {limit} bytes"),
            )),
            false => Ok(()),
        };
        check(request.body().size_hint().lower())?;
        let (mut chunks, mut body) = (request.into_body().into_data_stream(), Vec::new());
        let stalled = |_| Problem::new(StatusCode::REQUEST_TIMEOUT, "timeout", "the body arrives too slowly");
        let start = Instant::now();
        let deadline = |size: usize| Instant::now().min(start + TIME_PER_BYTE.mul_f64(size as f64)) + BODY_TIMEOUT;
        while let Some(chunk) = timeout_at(deadline(body.len()), chunks.next()).await.map_err(stalled)? {
            body.extend_from_slice(&chunk.map_err(|error| Problem::invalid(format!("cannot read the body: {error}")))?);
            check(body.len() as u64)?;
        }
        Ok(Body(body))
    }
}

/// A JSON body whatever its content type says, since `curl -d` says otherwise. No body reads as `{}`.
pub struct JsonBody<T> {
    pub value: T,
    pub raw: Vec<u8>,
}

impl<S: Sync, T: DeserializeOwned> FromRequest<S> for JsonBody<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, state: &S) -> Result<Self, Problem> {
        let Body(raw) = Body::from_request(request, state).await?;
        Ok(JsonBody { value: parse_json(&raw)?, raw })
    }
}

/// Reads a body as [`JsonBody`] does, into a type that may borrow from it.
pub fn parse_json<'a, T: Deserialize<'a>>(body: &'a [u8]) -> Result<T, Problem> {
    let text = match body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body).trim_ascii_end() {
        [] => b"{}",
        text => text,
    };
    serde_json::from_slice(text).map_err(|error| {
        // Tracking the field's path slows parsing, so only a body that has failed is read with it.
        let tracked = serde_path_to_error::deserialize::<_, T>(&mut serde_json::Deserializer::from_slice(text));
        let cause = tracked.err().map_or_else(|| error.to_string(), |error| error.to_string());
        Problem::invalid(format!("bad JSON in the body: {cause}"))
    })
}

/// For `deserialize_with`, on a field where null differs from leaving it out.
pub fn present<'de, D: Deserializer<'de>, T: Deserialize<'de>>(deserializer: D) -> Result<Option<T>, D::Error> {
    T::deserialize(deserializer).map(Some)
}

/// The seconds of a long poll's `wait`.
pub fn wait_time(seconds: Option<f64>) -> Result<Duration, Refusal> {
    match seconds.unwrap_or_default() {
        seconds @ 0.0..=MAX_WAIT_SECONDS => Ok(Duration::from_secs_f64(seconds)),
        seconds => {
            Err(Refusal::invalid(format!("`wait` is {seconds}, and must be from 0 to {MAX_WAIT_SECONDS} seconds")))
        }
    }
}
