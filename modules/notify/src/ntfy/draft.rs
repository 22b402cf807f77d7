//! From fields and a body to a message, in the same way for HTTP and for the bus.

use super::error::NtfyError;
use super::message::{Attachment, Event, Message, random_word};
use super::request::{self, Fields, parse_flag, parse_priority};
use super::{Config, actions, alerts, is_name, schedule};
use crate::web::is_web_url;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use jiff::tz::TimeZone;
use messaging_core::clock::{self, Millis};

/// A body of this size or more is a file.
const MESSAGE_BYTES: usize = 4096;
/// Of all a message's fields together.
const MAX_FIELD_BYTES: usize = 32 << 10;
const MIN_DELAY: Millis = 10_000;
const MAX_DELAY: Millis = 3 * 24 * 3_600_000;

pub struct Draft {
    pub message: Message,
    pub is_cached: bool,
    pub due_at: Option<Millis>,
    /// Its key and content.
    pub file: Option<(String, Vec<u8>)>,
}

/// Text that stays a message, and does not become a file.
pub fn fitted(text: String) -> String {
    if text.len() < MESSAGE_BYTES {
        text
    } else {
        format!("{}…", &text[..text.floor_char_boundary(MESSAGE_BYTES - 4)])
    }
}

pub fn checked_sequence_id(id: &str) -> Result<String, NtfyError> {
    if is_name(id) { Ok(id.into()) } else { Err(NtfyError::invalid(40049, "sequence ID invalid")) }
}

fn due_at(fields: &Fields, is_cached: bool) -> Result<Option<Millis>, NtfyError> {
    let (Some(text), now) = (fields.get(&["delay", "at", "in"]), clock::now()) else { return Ok(None) };
    let invalid = |code, cause| Err(NtfyError::new(code, format!("invalid delay parameter: {cause}")));
    match schedule::parse(text, now, &TimeZone::system()) {
        _ if !is_cached => Err(NtfyError::new(40002, "cannot disable cache for delayed message")),
        None => invalid(40004, "unable to parse delay"),
        Some(time) if time / 1000 < (now + MIN_DELAY) / 1000 => invalid(40005, "too small, the least is 10 seconds"),
        Some(time) if time > now + MAX_DELAY => invalid(40006, "too large, the most is 3 days"),
        time => Ok(time),
    }
}

impl Draft {
    pub fn of_event(event: Event, topic: &str, sequence_id: String) -> Self {
        let message = Message { event, topic: topic.into(), sequence_id, ..Message::default() };
        Draft { message, is_cached: true, due_at: None, file: None }
    }

    /// `base_url` is asked for only if the body is a file.
    pub fn new(
        config: &Config,
        topic: &str,
        fields: &Fields,
        body: Vec<u8>,
        base_url: impl FnOnce() -> Option<String>,
    ) -> Result<Self, NtfyError> {
        let url = |names, code, what: &str| match fields.get(names) {
            Some(url) if !is_web_url(url) => Err(NtfyError::invalid(code, &format!("{what} URL is invalid"))),
            url => Ok(url.unwrap_or_default().to_owned()),
        };
        let (attach, icon) = (url(&["attach", "a"], 40013, "attachment")?, url(&["icon"], 40021, "icon")?);
        if fields.get(&["email", "e-mail", "mail", "e"]).is_some() {
            return Err(NtfyError::new(
                40001,
                "e-mail notifications are not enabled; a notification rule can send mail",
            ));
        }
        if fields.get(&["call"]).is_some() {
            return Err(NtfyError::invalid(40032, "calling is disabled"));
        }
        let is_markdown = fields.is_set(&["markdown", "md"])
            || fields.text(&["content-type", "content_type"]).eq_ignore_ascii_case("text/markdown");
        let actions = fields.get(&["actions", "action"]).map(actions::parse).transpose();
        let message = Message {
            topic: topic.into(),
            sequence_id: fields
                .get(&["sequence-id", "sequence_id", "sid"])
                .map(checked_sequence_id)
                .transpose()?
                .unwrap_or_default(),
            title: fields.text(request::TITLE),
            message: fields.text(request::MESSAGE).replace("\\n", "\n"),
            priority: fields.get(request::PRIORITY).map(parse_priority).transpose()?.unwrap_or_default(),
            tags: fields.list(request::TAGS),
            click: fields.text(&["click"]),
            icon,
            actions: actions
                .map_err(|cause| NtfyError::invalid(40018, &format!("actions invalid; {cause}")))?
                .unwrap_or_default(),
            content_type: if is_markdown { "text/markdown".into() } else { String::new() },
            ..Message::default()
        };
        if let Some(id) = fields.get(&["poll-id"]) {
            let message = Message {
                event: Event::PollRequest,
                topic: topic.into(),
                message: "New message".into(),
                poll_id: id.into(),
                ..Message::default()
            };
            return Draft { message, is_cached: false, due_at: None, file: None }.checked();
        }
        let is_cached = fields.get(&["cache"]).is_none_or(|text| parse_flag(text) == Some(true));
        let mut draft = Draft { message, is_cached, due_at: due_at(fields, is_cached)?, file: None };
        let (message, file_name) = (&mut draft.message, fields.get(&["filename", "file", "f"]));
        if fields.is_set(request::UNIFIED_PUSH) || fields.get(&["content-encoding"]) == Some("aes128gcm") {
            if body.len() > MESSAGE_BYTES {
                return Err(NtfyError::new(41303, format!("a UnifiedPush message has at most {MESSAGE_BYTES} bytes")));
            }
            (message.message, message.encoding) = match String::from_utf8(body) {
                Ok(text) => (text, String::new()),
                Err(error) => (STANDARD.encode(error.as_bytes()), "base64".into()),
            };
        } else if !attach.is_empty() {
            let last_segment = attach
                .split(['?', '#'])
                .next()
                .and_then(|url| url.splitn(4, '/').nth(3)?.rsplit('/').find(|name| !name.is_empty()));
            let last_segment = last_segment.map(|name| percent_encoding::percent_decode_str(name).decode_utf8_lossy());
            let name = file_name.or(last_segment.as_deref()).unwrap_or("attachment").into();
            message.set_text(
                str::from_utf8(&body).map_err(|_| NtfyError::invalid(40011, "message must be UTF-8 encoded"))?,
            );
            message.attachment = Some(Attachment { name, url: attach, ..Attachment::default() });
        } else if let Some(name) =
            fields.get(&["template", "tpl"]).filter(|name| file_name.is_none() && parse_flag(name) != Some(false))
        {
            let (title, text) = alerts::render(name, &body)?;
            message.title = title.trim().into();
            message.set_text(&text);
        } else if let Some(text) =
            str::from_utf8(&body).ok().filter(|text| file_name.is_none() && text.len() < MESSAGE_BYTES)
        {
            message.set_text(text);
        } else {
            draft.attach(
                config,
                file_name,
                body,
                config.base_url.as_ref().map(ToString::to_string).or_else(base_url),
            )?;
        }
        draft.checked()
    }

    fn attach(
        &mut self,
        config: &Config,
        name: Option<&str>,
        content: Vec<u8>,
        base_url: Option<String>,
    ) -> Result<(), NtfyError> {
        let base_url = base_url
            .ok_or_else(|| NtfyError::invalid(40014, "attachments not allowed without `notify.ntfy.listen`"))?;
        let limit = config.max_attachment_size.bytes();
        if content.len() > limit {
            return Err(NtfyError::new(
                41301,
                format!("attachment too large: `notify.ntfy.max_attachment_size` is {limit} bytes"),
            ));
        }
        let (media_type, extension) = match (str::from_utf8(&content), infer::get(&content)) {
            (_, Some(kind)) if kind.matcher_type() != infer::MatcherType::Text => (kind.mime_type(), kind.extension()),
            (Ok(_), _) => ("text/plain; charset=utf-8", "txt"),
            _ => ("application/octet-stream", "bin"),
        };
        let key = random_word::<32>();
        self.message.attachment = Some(Attachment {
            name: name.map_or_else(|| format!("attachment.{extension}"), |name| name.replace('\0', "")),
            media_type: media_type.into(),
            size: content.len(),
            expires: clock::after(self.due_at.unwrap_or_else(clock::now), config.attachment_lifetime.0) / 1000,
            url: format!("{base_url}/file/{key}.{extension}"),
        });
        self.file = Some((key, content));
        Ok(())
    }

    fn checked(mut self) -> Result<Self, NtfyError> {
        let message = &mut self.message;
        if message.message.is_empty() {
            message.message = message
                .attachment
                .as_ref()
                .map_or("triggered".into(), |file| format!("You received a file: {}", file.name));
        }
        match crate::record::to_json(message).len() > MAX_FIELD_BYTES {
            true => {
                Err(NtfyError::new(41303, format!("a message's fields have at most {MAX_FIELD_BYTES} bytes together")))
            }
            false => Ok(self),
        }
    }
}

impl Message {
    /// An empty body leaves the text that a field gave.
    fn set_text(&mut self, text: &str) {
        if !text.is_empty() {
            self.message = text.trim().into();
        }
    }
}
