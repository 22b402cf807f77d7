//! Publishing over HTTP, and fetching an attachment.

use super::draft::{Draft, checked_sequence_id};
use super::error::NtfyError;
use super::message::Event;
use super::request::{Call, Fields};
use super::{Topics, sql};
use crate::Notifications;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use messaging_core::auth::Action;
use messaging_core::http::parse_json;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Map, Value};

async fn post(call: &Call, draft: Draft, body: &[u8]) -> Result<Response, NtfyError> {
    let caller = call.allowed(Action::Publish, &draft.message.topic)?;
    let (who, size) =
        (caller.principal.clone(), draft.message.message.len() + draft.file.as_ref().map_or(0, |file| file.1.len()));
    let posted =
        call.service.context.store.write_once_with(caller.idempotency_key(body), size, |topics: &mut Topics, unit| {
            Box::pin(async move { topics.post(unit, Some(&who), draft).await })
        });
    Ok(([(header::CONTENT_TYPE, "application/json")], posted.await? + "\n").into_response())
}

async fn post_body(call: Call, name: &str, body: Vec<u8>) -> Result<Response, NtfyError> {
    let digest = if call.parts.headers.contains_key("idempotency-key") {
        messaging_core::store::digest(&[name.as_bytes(), &body])
    } else {
        Vec::new()
    };
    let draft = Draft::new(&call.service.config.load().ntfy, name, &call.fields, body, || call.base_url())?;
    post(&call, draft, &digest).await
}

pub async fn text(mut call: Call, name: &str, sequence_id: Option<&str>) -> Result<Response, NtfyError> {
    call.allowed(Action::Publish, name)?;
    let mut first = Fields::default();
    first.push("sid", sequence_id.unwrap_or_default());
    call.fields.put_first(first);
    let body = call.read_body().await?;
    post_body(call, name, body).await
}

pub async fn json(mut call: Call) -> Result<Response, NtfyError> {
    call.caller.as_ref().ok_or_else(NtfyError::forbidden)?;
    let invalid = || NtfyError::invalid(40024, "request body must be valid JSON");
    let body = call.read_body().await?;
    let object: Map<String, Value> = parse_json(&body).ok().filter(|_| !body.is_empty()).ok_or_else(invalid)?;
    let (mut first, mut topic, mut text) = (Fields::default(), "", "triggered");
    for (name, value) in &object {
        match (name.to_lowercase().as_str(), value) {
            (_, Value::Null) | ("markdown", Value::Bool(false)) => (),
            ("topic", Value::String(value)) => topic = value,
            ("message", Value::String(value)) => text = if value.is_empty() { text } else { value },
            ("priority", Value::Number(number)) => {
                first.push(name, &Some(number.to_string()).filter(|text| text != "0").unwrap_or_default())
            }
            ("tags", Value::Array(tags)) => first
                .push(name, &tags.iter().map(Value::as_str).collect::<Option<Vec<_>>>().ok_or_else(invalid)?.join(",")),
            ("actions", Value::Array(_)) | ("markdown", Value::Bool(true)) => first.push(name, &value.to_string()),
            ("topic" | "message" | "priority" | "tags" | "actions" | "markdown", _) => return Err(invalid()),
            (
                "title" | "click" | "icon" | "attach" | "filename" | "email" | "call" | "cache" | "delay"
                | "sequence_id",
                _,
            ) => {
                first.push(name, value.as_str().ok_or_else(invalid)?);
            }
            _ => (),
        }
    }
    call.allowed(Action::Publish, topic)?;
    call.fields.put_first(first);
    post_body(call, topic, text.into()).await
}

/// Tells the apps to clear or delete a notification.
pub async fn change(call: Call, name: &str, sequence_id: &str, event: Event) -> Result<Response, NtfyError> {
    post(&call, Draft::of_event(event, name, checked_sequence_id(sequence_id)?), b"").await
}

/// Whoever has the URL may fetch it. Nothing in it runs in a browser.
pub async fn file(service: &Notifications, name: &str) -> Result<Response, NtfyError> {
    let key = name.split('.').next().filter(|key| super::is_name(key)).ok_or_else(NtfyError::not_found)?;
    let found = sql::file(&mut service.context.store.read().await?, key).await?;
    let (name, media_type, content) = found.ok_or_else(NtfyError::not_found)?;
    let headers = [
        (header::CONTENT_TYPE, media_type),
        (
            header::CONTENT_DISPOSITION,
            format!("attachment; filename*=UTF-8''{}", utf8_percent_encode(&name, NON_ALPHANUMERIC)),
        ),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff".into()),
        (header::CONTENT_SECURITY_POLICY, "default-src 'none'; sandbox".into()),
    ];
    Ok((headers, content).into_response())
}
