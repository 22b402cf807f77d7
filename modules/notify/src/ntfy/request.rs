//! Who calls, and the fields that come in JSON, headers and the query together.

use super::error::NtfyError;
use crate::Notifications;
use axum::body::Body as RawBody;
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::request::Parts;
use axum::http::{HeaderValue, header};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use messaging_core::auth::Action;
use messaging_core::http::{Body, Caller, Connection, OpenBody};
use parking_lot::Mutex;
use std::sync::Arc;

/// A field's names. In a header, the first may also start with `x-`.
pub type Names = &'static [&'static str];

pub const MESSAGE: Names = &["message", "m"];
pub const TITLE: Names = &["title", "t"];
pub const PRIORITY: Names = &["priority", "prio", "p"];
pub const TAGS: Names = &["tags", "tag", "ta"];
pub const UNIFIED_PUSH: Names = &["unifiedpush", "up"];
const MAX_TOPICS: usize = 1000;

pub fn parse_flag(text: &str) -> Option<bool> {
    let is = |words: [&str; 3]| words.iter().any(|word| word.eq_ignore_ascii_case(text));
    if is(["1", "yes", "true"]) { Some(true) } else { is(["0", "no", "false"]).then_some(false) }
}

pub fn parse_priority(text: &str) -> Result<u8, NtfyError> {
    match text.trim().to_lowercase().as_str() {
        "1" | "min" => Ok(1),
        "2" | "low" => Ok(2),
        "3" | "default" => Ok(3),
        "4" | "high" => Ok(4),
        "5" | "max" | "urgent" => Ok(5),
        _ => Err(NtfyError::new(40007, "invalid priority parameter")),
    }
}

/// Names in lower case and values, the one that counts first.
#[derive(Default)]
pub struct Fields(Vec<(String, String)>);

impl Fields {
    pub fn push(&mut self, name: &str, value: &str) {
        let name = name.to_ascii_lowercase();
        if !value.trim().is_empty() {
            self.0.push((name.strip_prefix("x-").map(String::from).unwrap_or(name), value.trim().into()));
        }
    }

    pub fn put_first(&mut self, mut first: Fields) {
        first.0.append(&mut self.0);
        *self = first;
    }

    fn of(parts: &Parts) -> Self {
        let mut fields = Fields::default();
        for (name, value) in &parts.headers {
            let text = String::from_utf8_lossy(value.as_bytes());
            // RFC 9218: browsers and CDNs add it to every request.
            let is_transport_priority = name == "priority" && (text.starts_with("u=") || text == "i");
            let decoded = text.contains("=?").then(|| decode_words(&text)).flatten();
            if !is_transport_priority && name != header::AUTHORIZATION {
                fields.push(name.as_str(), decoded.as_deref().unwrap_or(&text));
            }
        }
        form_urlencoded::parse(parts.uri.query().unwrap_or_default().as_bytes())
            .for_each(|(name, value)| fields.push(&name, &value));
        fields
    }

    pub fn get(&self, names: Names) -> Option<&str> {
        self.0.iter().find(|(name, _)| names.contains(&name.as_str())).map(|(_, value)| value.as_str())
    }

    pub fn text(&self, names: Names) -> String {
        self.get(names).unwrap_or_default().into()
    }

    pub fn list(&self, names: Names) -> Vec<String> {
        self.get(names)
            .unwrap_or_default()
            .split(',')
            .map(str::trim)
            .filter(|item| !item.is_empty())
            .map(String::from)
            .collect()
    }

    pub fn is_set(&self, names: Names) -> bool {
        self.get(names).and_then(parse_flag) == Some(true)
    }
}

/// RFC 2047. Clients put a whole text in one word, however long.
fn decode_words(text: &str) -> Option<String> {
    rfc2047_decoder::Decoder::new()
        .too_long_encoded_word_strategy(rfc2047_decoder::RecoverStrategy::Decode)
        .decode(text)
        .ok()
}

pub struct Call {
    pub service: Arc<Notifications>,
    /// `None` without a login, where one is needed.
    pub caller: Option<Caller>,
    pub fields: Fields,
    pub parts: Parts,
    /// In a lock only so that a call can be shared.
    body: Mutex<RawBody>,
}

impl Call {
    pub async fn new(service: Arc<Notifications>, request: Request) -> Result<Self, NtfyError> {
        let (mut parts, body) = request.into_parts();
        let fields = Fields::of(&parts);
        if let Some(encoded) = fields.get(&["auth", "authorization"]) {
            let value = URL_SAFE_NO_PAD
                .decode(encoded.trim_end_matches('='))
                .ok()
                .and_then(|bytes| HeaderValue::try_from(bytes).ok());
            parts.headers.insert(header::AUTHORIZATION, value.ok_or_else(NtfyError::unauthorized)?);
        }
        let caller = match Caller::from_request_parts(&mut parts, &()).await {
            Err(_) if !parts.headers.contains_key(header::AUTHORIZATION) => None,
            caller => Some(caller?),
        };
        Ok(Call { service, caller, fields, parts, body: Mutex::new(body) })
    }

    pub fn allowed(&self, action: Action, name: &str) -> Result<&Caller, NtfyError> {
        let topic = super::topic_of(super::check_name(name)?);
        self.caller.as_ref().filter(|caller| caller.principal.may(action, &topic)).ok_or_else(NtfyError::forbidden)
    }

    /// The topics of a list, if the caller may read them all.
    pub fn readable(&self, list: &str) -> Result<Vec<String>, NtfyError> {
        let mut names = Vec::from_iter(list.split(',').map(String::from));
        names.sort_unstable();
        names.dedup();
        if names.len() > MAX_TOPICS {
            return Err(NtfyError::new(
                42903,
                format!("limit reached: a subscription has at most {MAX_TOPICS} topics"),
            ));
        }
        names.iter().try_for_each(|name| self.allowed(Action::Subscribe, name).map(drop))?;
        Ok(names)
    }

    pub async fn read_body(&mut self) -> Result<Vec<u8>, NtfyError> {
        let mut request = Request::new(std::mem::take(self.body.get_mut()));
        self.parts
            .extensions
            .get::<Connection>()
            .cloned()
            .map(|connection| request.extensions_mut().insert(connection));
        Ok(match self.caller {
            Some(_) => Body::from_request(request, &()).await?.0,
            None => OpenBody::from_request(request, &()).await?.0,
        })
    }

    /// The server's address as this caller knows it.
    pub fn base_url(&self) -> Option<String> {
        let host = self.parts.headers.get(header::HOST)?.to_str().ok()?;
        let is_secure = self.caller.as_ref()?.peer.is_secure || self.fields.get(&["forwarded-proto"]) == Some("https");
        Some(format!("{}://{host}", if is_secure { "https" } else { "http" }))
    }
}
