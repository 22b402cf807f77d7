//! As much of ntfy's accounts as clients need to log in.

use super::error::NtfyError;
use super::request::Call;
use super::sql;
use axum::Json;
use axum::response::{IntoResponse, Response};
use messaging_core::http::parse_json;
use messaging_core::{auth, clock};
use serde_json::{Value, json};

/// There is no limit on messages, but clients want a number.
const MESSAGES: u32 = 1_000_000_000;

pub async fn show(call: &Call) -> Result<Response, NtfyError> {
    let (config, principal) = (call.service.config.load_full(), call.caller.as_ref().map(|caller| &caller.principal));
    let (name, role, id) = match principal.filter(|principal| !principal.is_anonymous()) {
        Some(it) => (it.user.name.as_str(), if it.is_admin() { "admin" } else { "user" }, it.user.id),
        None => ("*", "anonymous", auth::ANONYMOUS_ID),
    };
    let (used, config) = (sql::bytes_of_files(&mut call.service.context.store.read().await?, id).await?, &config.ntfy);
    let account = json!({
        "username": name,
        "role": role,
        "limits": {
            "basis": "tier", "messages": MESSAGES, "messages_expiry_duration": config.cache_duration.seconds(),
            "emails": 0, "calls": 0, "reservations": 0,
            "attachment_total_size": config.max_attachments_per_user.0, "attachment_file_size": config.max_attachment_size.0,
            "attachment_expiry_duration": config.attachment_lifetime.seconds(), "attachment_bandwidth": i64::MAX >> 11,
        },
        "stats": {
            "messages": 0, "messages_remaining": MESSAGES, "emails": 0, "emails_remaining": 0, "calls": 0, "calls_remaining": 0,
            "reservations": 0, "reservations_remaining": 0,
            "attachment_total_size": used, "attachment_total_size_remaining": config.max_attachments_per_user.0.saturating_sub(used),
        },
    });
    Ok(Json(account).into_response())
}

pub async fn create_token(call: &mut Call) -> Result<Response, NtfyError> {
    let caller =
        call.caller.as_ref().filter(|caller| !caller.principal.is_anonymous()).ok_or_else(NtfyError::unauthorized)?;
    let (name, origin) = (caller.principal.user.name.to_string(), caller.peer.address.ip());
    caller.check_manages_account(&name)?;
    let fields: Value = parse_json(&call.read_body().await?)?;
    let label = fields["label"].as_str().filter(|label| !label.is_empty()).map(String::from);
    let token = auth::create_token(&call.service.context.store, name, label.clone()).await?;
    let mut answer = json!({"token": token, "last_access": clock::now() / 1000, "last_origin": origin});
    label.into_iter().for_each(|label| answer["label"] = label.into());
    Ok(Json(answer).into_response())
}
