//! `POST /publish`.

use super::{Body, Caller, Path, Problem, Query};
use crate::bus::properties::Property;
use crate::bus::{Courier, Envelope, Message, Qos, Way};
use crate::{Context, clock};
use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, header};
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

/// What clients send when their user named no type.
const UNSAID_TYPES: [&str; 2] = ["application/x-www-form-urlencoded", "application/octet-stream"];

pub(super) fn routes() -> OpenApiRouter<Arc<Context>> {
    OpenApiRouter::new().routes(routes!(publish)).routes(routes!(publish_by_query))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Options {
    /// The topic, where the path has none.
    topic: Option<String>,
    /// Keep it as the topic's last value. An empty body clears that value.
    retain: Option<bool>,
    /// The QoS that subscribers get it with at most. 1 by default.
    #[param(minimum = 1, maximum = 2)]
    qos: Option<u8>,
    /// Seconds after which it is no longer delivered.
    ttl: Option<u32>,
}

#[derive(Serialize, Deserialize, ToSchema)]
struct Published {
    /// Null if the message was only delivered live.
    id: Option<i64>,
    topic: String,
}

/// Publish a message
///
/// Answers once the message is on disk for everybody who keeps it.
#[utoipa::path(post, path = "/api/v1/publish/{*topic}", tag = "bus",
    params(("topic" = String, Path, description = "It may contain slashes."), Options),
    request_body(content = String, content_type = "*/*", description = "The payload, as it is."),
    responses((status = OK, body = Published)))]
async fn publish(
    context: State<Arc<Context>>,
    caller: Caller,
    Path(topic): Path<String>,
    Query(mut options): Query<Options>,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<Published>, Problem> {
    if options.topic.replace(topic).is_some() {
        return Err(Problem::invalid("the topic is in both the path and the query"));
    }
    publish_by_query(context, caller, Query(options), headers, body).await
}

/// Publish a message, with its topic in the query
///
/// For topics with the levels `.` or `..`, which clients remove from a path.
#[utoipa::path(post, path = "/api/v1/publish", tag = "bus", params(Options),
    request_body(content = String, content_type = "*/*", description = "The payload, as it is."),
    responses((status = OK, body = Published)))]
async fn publish_by_query(
    State(context): State<Arc<Context>>,
    caller: Caller,
    Query(options): Query<Options>,
    headers: HeaderMap,
    Body(payload): Body,
) -> Result<Json<Published>, Problem> {
    let topic = options.topic.ok_or_else(|| Problem::invalid("name a topic, as in /api/v1/publish/sensors/door"))?;
    let qos = Qos::from_number(options.qos.unwrap_or(1)).filter(|&qos| qos > Qos::AtMostOnce);
    let mut properties = Vec::new();
    let content_type = headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
    if let Some(content_type) = content_type.filter(|name| !UNSAID_TYPES.contains(name)) {
        Property::ContentType(content_type).encode(&mut properties)?;
    }
    let message = Message {
        id: 0,
        topic: &topic,
        payload: &payload,
        properties: &properties,
        qos: qos.ok_or_else(|| Problem::invalid("`qos` must be 1 or 2"))?,
        retain: options.retain.unwrap_or_default(),
        expires_at: options.ttl.map(|seconds| clock::after_seconds(clock::now(), seconds)),
    };
    let key = caller.idempotency_key(&payload);
    {
        let routes = context.bus.routes();
        let mut courier = Courier::new(&routes, Some(&caller.principal));
        if courier.way(&message)? == Way::Live && key.is_none() {
            courier.deliver_now(message);
            return Ok(Json(Published { id: None, topic }));
        }
    }
    let message = Envelope::new(message, Some(caller.principal));
    drop(payload);
    let stored = context.store.write_once(key, message.size(), |writer| Box::pin(writer.publish(message)));
    Ok(Json(Published { id: Some(stored.await?), topic }))
}
