//! Taking over another server's users and retained messages. What exists here already is left as it is.

use super::{Admin, JsonBody, Problem};
use crate::auth::{Accounts, ImportedUser};
use crate::bus::{Envelope, Message, Qos};
use crate::{Context, Error, retained, topic};
use axum::Json;
use axum::extract::State;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

const MAX_ITEMS: usize = 1000;

pub(super) fn routes() -> OpenApiRouter<Arc<Context>> {
    OpenApiRouter::new().routes(routes!(import_users)).routes(routes!(import_retained))
}

#[derive(Serialize, ToSchema)]
struct Imported {
    added: bool,
    /// Why it was not, unless it was here already just so.
    reason: Option<String>,
}

impl From<Result<bool, crate::Refusal>> for Imported {
    fn from(outcome: Result<bool, crate::Refusal>) -> Self {
        Imported { added: outcome == Ok(true), reason: outcome.err().map(|refusal| refusal.reason) }
    }
}

fn check_count(count: usize) -> Result<(), Problem> {
    if count <= MAX_ITEMS { Ok(()) } else { Err(Problem::invalid(format!("a request has at most {MAX_ITEMS} items"))) }
}

/// Add users with the password hashes and tokens of another server
///
/// Their roles need not be configured yet, and grant nothing until they are.
#[utoipa::path(post, path = "/api/v1/import/users", tag = "users", request_body = Vec<ImportedUser>, responses((status = OK, body = Vec<Imported>)))]
async fn import_users(
    State(context): State<Arc<Context>>,
    _: Admin,
    body: JsonBody<Vec<ImportedUser>>,
) -> Result<Json<Vec<Imported>>, Problem> {
    check_count(body.value.len())?;
    let outcomes = context.store.write_with(|accounts: &mut Accounts, unit| {
        Box::pin(async move {
            let mut outcomes = Vec::new();
            for user in body.value {
                outcomes.push(Error::split(accounts.import(unit, user).await)?.into());
            }
            Ok(outcomes)
        })
    });
    Ok(Json(outcomes.await?))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct ImportedMessage {
    topic: String,
    payload_base64: String,
    #[serde(default)]
    qos: u8,
}

/// Set retained values where a topic has none, without publishing them
#[utoipa::path(post, path = "/api/v1/import/retained", tag = "bus", request_body = Vec<ImportedMessage>, responses((status = OK, body = Vec<Imported>)))]
async fn import_retained(
    State(context): State<Arc<Context>>,
    _: Admin,
    body: JsonBody<Vec<ImportedMessage>>,
) -> Result<Json<Vec<Imported>>, Problem> {
    check_count(body.value.len())?;
    let read = |it: &ImportedMessage| {
        topic::check_name(&it.topic).and_then(|()| topic::check_storable(&it.topic, "a retained topic"))?;
        let payload = STANDARD
            .decode(&it.payload_base64)
            .ok()
            .filter(|payload| !payload.is_empty() && topic::is_plain(&it.topic));
        let (payload, qos) = payload
            .zip(Qos::from_number(it.qos))
            .ok_or_else(|| crate::Refusal::invalid("it needs a plain topic, a payload and a QoS up to 2"))?;
        Ok(Envelope::new(Message { retain: true, ..Message::new(&it.topic, &payload, qos) }, None))
    };
    let messages = Vec::from_iter(body.value.iter().map(read));
    let outcomes = context.store.write(body.raw.len(), |writer| {
        Box::pin(async move {
            writer.unit.check_room()?;
            let mut added = retained::add_missing(writer, messages.iter().flatten()).await?;
            Ok(messages
                .into_iter()
                .map(|message| message.map(|message| added.remove(message.topic())).into())
                .collect())
        })
    });
    Ok(Json(outcomes.await?))
}
