//! Extractors whose rejections are problems that name the cause.

use super::{Connection, Problem};
use crate::transfer::OWN_BYTES;
use crate::{Refusal, RefusalKind, json};
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::request::Parts;
use serde::de::{Deserialize, DeserializeOwned, Deserializer};
use std::time::Duration;

const MAX_JSON_VALUES: usize = 1_000_000;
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
        let (parts, body) = request.into_parts();
        let connection = Connection::of(&parts.extensions)?;
        let limit = ("`http.max_body_size`", connection.context.config().http.max_body_size.bytes());
        connection.read_body(body, limit).await.map(Body)
    }
}

/// The raw body of a request that needs no login.
pub struct OpenBody(pub Vec<u8>);

impl<S: Sync> FromRequest<S> for OpenBody {
    type Rejection = Problem;

    async fn from_request(request: Request, _state: &S) -> Result<Self, Problem> {
        let (parts, body) = request.into_parts();
        Connection::of(&parts.extensions)?.read_body(body, ("the limit without a login", OWN_BYTES)).await.map(OpenBody)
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
    parse_json_around(body, None)
}

/// As [`parse_json`]. `T` keeps the values of the key `opaque` as text, so their parts count against no limit.
pub fn parse_json_around<'a, T: Deserialize<'a>>(body: &'a [u8], opaque: Option<&str>) -> Result<T, Problem> {
    check_json_size(body, opaque)?;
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

pub fn check_json_size(body: &[u8], opaque: Option<&str>) -> Result<(), Refusal> {
    if json::has_more_values(body, MAX_JSON_VALUES, opaque) {
        return Err(Refusal::new(RefusalKind::TooLarge, format!("the body has over {MAX_JSON_VALUES} JSON values")));
    }
    Ok(())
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
