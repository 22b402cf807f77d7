//! Incoming webhooks in the form of Slack's.

use super::{Routes, Service};
use crate::keeper::{self, Hook, Rooms};
use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use messaging_core::Error;
use messaging_core::auth::{self, Action};
use messaging_core::http::{Caller, JsonBody, List, OpenBody, Path, Problem, parse_json};
use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;
use utoipa_axum::routes;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(add_webhook, list_webhooks))
        .routes(routes!(delete_webhook))
        .routes(routes!(post_by_webhook))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewWebhook {
    /// Its messages carry this as `webhook`.
    name: Option<String>,
}

/// Create an incoming webhook
///
/// It posts as the caller. Its URL is shown this once.
#[utoipa::path(post, path = "/api/v1/chat/rooms/{room}/webhooks", tag = "chat", params(("room" = String, Path)),
    request_body = NewWebhook, responses((status = CREATED, body = Hook)))]
async fn add_webhook(
    State(chat): Service,
    caller: Caller,
    Path(room): Path<String>,
    headers: HeaderMap,
    body: JsonBody<NewWebhook>,
) -> Result<(StatusCode, Json<Hook>), Problem> {
    let (name, secret) = (body.value.name.unwrap_or_else(|| "webhook".into()), hex::encode(auth::random_bytes::<24>()));
    let host = headers.get(header::HOST).and_then(|host| host.to_str().ok()).unwrap_or("localhost");
    let base = chat.context.config().public_url.as_ref().map_or_else(|| format!("http://{host}"), ToString::to_string);
    let (url, label) = (format!("{base}/api/v1/chat/hooks/{secret}"), name.clone());
    let (key, who) = (caller.idempotency_key(&body.raw), caller.principal);
    let (made, was_made) = tokio::sync::oneshot::channel();
    let id = chat.context.store.write_once_with(key, 0, |rooms: &mut Rooms, unit| {
        Box::pin(async move { rooms.add_hook(unit, &who, &room, &label, &secret).await.inspect(|_| _ = made.send(())) })
    });
    let id = id.await?;
    // The secret is stored nowhere, so a repeated request cannot be told it again.
    Ok((StatusCode::CREATED, Json(Hook { id, name, url: was_made.await.ok().map(|()| url) })))
}

/// List a room's webhooks
#[utoipa::path(get, path = "/api/v1/chat/rooms/{room}/webhooks", tag = "chat", params(("room" = String, Path)),
    responses((status = OK, body = List<Hook>)))]
async fn list_webhooks(
    State(chat): Service,
    caller: Caller,
    Path(name): Path<String>,
) -> Result<Json<List<Hook>>, Problem> {
    let room = chat.room(&caller.principal, Action::Manage, &name)?.record().id;
    let hooks = async { keeper::hooks(&mut chat.context.store.read().await?, room).await };
    Ok(Json(List::whole(hooks.await.map_err(Error::from)?)))
}

/// Delete a webhook
#[utoipa::path(delete, path = "/api/v1/chat/rooms/{room}/webhooks/{id}", tag = "chat",
    params(("room" = String, Path), ("id" = i64, Path)), responses((status = NO_CONTENT)))]
async fn delete_webhook(
    State(chat): Service,
    caller: Caller,
    Path((room, id)): Path<(String, i64)>,
) -> Result<StatusCode, Problem> {
    chat.context
        .store
        .write_once_with(None, 0, move |rooms: &mut Rooms, unit| {
            Box::pin(async move { rooms.delete_hook(unit, &caller.principal, &room, id).await })
        })
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Post as Slack's incoming webhooks do
///
/// The body is JSON, or a form with that JSON as `payload`. It needs no login, and answers `ok`.
#[utoipa::path(post, path = "/api/v1/chat/hooks/{secret}", tag = "chat", params(("secret" = String, Path)), request_body = Value,
    responses((status = OK, body = String, content_type = "text/plain")))]
async fn post_by_webhook(
    State(chat): Service,
    Path(secret): Path<String>,
    OpenBody(body): OpenBody,
) -> Result<&'static str, Problem> {
    let field = form_urlencoded::parse(&body)
        .find(|(name, _)| name == "payload")
        .filter(|_| !body.trim_ascii_start().starts_with(b"{"));
    let text = text_of(&parse_json(field.as_ref().map_or(&body, |(_, json)| json.as_bytes()))?);
    chat.context
        .store
        .write_once_with(None, text.len(), |rooms: &mut Rooms, unit| {
            Box::pin(async move { rooms.post_by_hook(unit, &secret, text).await })
        })
        .await?;
    Ok("ok")
}

/// What a Slack message says, in lines. With blocks, its `text` is only their stand-in.
fn text_of(message: &Value) -> String {
    let mut lines = Vec::new();
    gather(&message["blocks"], &mut lines);
    if lines.is_empty() {
        gather(&message["text"], &mut lines);
    }
    for attachment in message["attachments"].as_array().into_iter().flatten() {
        let before = lines.len();
        gather(attachment, &mut lines);
        if lines.len() == before {
            gather(&attachment["fallback"], &mut lines);
        }
    }
    // These three are all that Slack has senders escape.
    lines.join("\n").replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&")
}

fn gather(value: &Value, lines: &mut Vec<String>) {
    match value {
        Value::String(text) if !text.trim().is_empty() => lines.push(text.clone()),
        Value::Number(number) => lines.push(number.to_string()),
        Value::Array(parts) => parts.iter().for_each(|part| gather(part, lines)),
        // Its elements are the pieces of one line.
        Value::Object(_) if value["type"] == "rich_text_section" => {
            let pieces = value["elements"].as_array().into_iter().flatten();
            lines.push(pieces.filter_map(|piece| piece["text"].as_str().or(piece["url"].as_str())).collect());
        }
        Value::Object(_) => {
            for key in ["pretext", "title", "title_link", "text", "value", "fields", "elements", "blocks", "footer"] {
                gather(&value[key], lines);
            }
        }
        _ => (),
    }
}
