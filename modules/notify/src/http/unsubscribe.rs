//! The link in a mail. Opening it only asks, since mail scanners open every link (RFC 8058).

use super::{Routes, Service};
use crate::Notifications;
use axum::extract::State;
use axum::http::header;
use axum::response::{Html, IntoResponse, Response};
use messaging_core::Refusal;
use messaging_core::http::{Path, Problem};
use minijinja::HtmlEscape;
use utoipa_axum::routes;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(ask_to_unsubscribe, unsubscribe_by_link))
}

fn page(content: &str) -> Response {
    let head = r#"<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta name="color-scheme" content="light dark"><title>Unsubscribe</title>
<body style="font: 1.1rem system-ui; max-width: 32rem; margin: 4rem auto; padding: 0 1rem">"#;
    let policy = "default-src 'none'; style-src 'unsafe-inline'; form-action 'self'; frame-ancestors 'none'";
    ([(header::CONTENT_SECURITY_POLICY, policy), (header::CACHE_CONTROL, "no-store")], Html(format!("{head}{content}")))
        .into_response()
}

/// The user, the rule and the notifier, and these two as HTML.
fn read(service: &Notifications, token: &str) -> Result<((i64, String, String), String), Refusal> {
    let claim = service
        .read_unsubscribe_token(token)
        .ok_or_else(|| Refusal::not_found("this link is not valid; it may be cut short"))?;
    let description = service.config.load().book.resolver(&claim.1).ok().and_then(|it| it.policy().description.clone());
    let subject =
        format!("<b>{}</b> by {}", HtmlEscape(description.as_ref().unwrap_or(&claim.1)), HtmlEscape(&claim.2));
    Ok((claim, subject))
}

/// Show the page behind an unsubscribe link
#[utoipa::path(get, path = "/api/v1/notify/unsubscribe/{token}", tag = "notify", security(()), params(("token" = String, Path)),
    responses((status = OK, body = String, content_type = "text/html")))]
async fn ask_to_unsubscribe(State(service): Service, Path(token): Path<String>) -> Result<Response, Problem> {
    let (_, subject) = read(&service, &token)?;
    Ok(page(&format!(
        r#"<form method="post"><p>Stop getting {subject}?</p><button style="font: inherit">Unsubscribe</button></form>"#
    )))
}

/// Switch off the notifier and rule of an unsubscribe link
#[utoipa::path(post, path = "/api/v1/notify/unsubscribe/{token}", tag = "notify", security(()), params(("token" = String, Path)),
    responses((status = OK, body = String, content_type = "text/html")))]
async fn unsubscribe_by_link(State(service): Service, Path(token): Path<String>) -> Result<Response, Problem> {
    let ((user_id, rule, notifier), subject) = read(&service, &token)?;
    service
        .change_preferences(user_id, |preferences| {
            _ = preferences.choices.entry(rule).or_default().insert(notifier, false)
        })
        .await?;
    Ok(page(&format!("<p>You no longer get {subject}.</p>")))
}
