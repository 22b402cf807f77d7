//! Webhooks: signed as Standard Webhooks says, or in the form that Slack takes.

use super::letter::joined;
use super::{Addressee, Failure, Letter, Notifier, Parcel, Reading, Sent};
use crate::config::Kind;
use crate::record::{Record, parse_payload};
use crate::template::{Escape, Template, escape_for_slack};
use crate::web::{Post, Web, is_web_url};
use async_trait::async_trait;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hmac::Mac;
use messaging_core::clock::{self, Time};
use messaging_core::config::{Config, Port};
use messaging_core::http::HOPS_HEADER;
use reqwest::Url;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use serde_json::{Value, json};

const AT_ONCE: usize = 16;
const MIN_SECRET_BYTES: usize = 16;

pub struct Webhook {
    url: Template,
    /// The URL up to its first template, if that holds the whole host.
    fixed_start: Option<Url>,
    secret: Option<Vec<u8>>,
    headers: HeaderMap,
    is_slack: bool,
    web: Web,
}

impl Webhook {
    pub(super) fn new(reading: &Reading<'_>) -> anyhow::Result<Self> {
        let (table, source) = (reading.table, reading.url()?);
        let (start, is_whole) = source.split_once('{').map_or((source.as_str(), true), |(start, _)| (start, false));
        let has_host = is_whole || start.split_once("://").is_some_and(|(_, rest)| rest.contains(['/', '?']));
        if has_host && !is_web_url(start) {
            return Err(reading.error("url", "it must be an http or https URL"));
        }
        let secret =
            reading.review.secret(&["notifiers", reading.name, "secret"], &table.secret, &table.secret_file)?;
        let secret = secret.map(|text| {
            let bytes = STANDARD.decode(text.strip_prefix("whsec_").unwrap_or(&text)).ok().filter(|it| it.len() >= MIN_SECRET_BYTES);
            let advice = format!("it must be whsec_ and at least {MIN_SECRET_BYTES} bytes in Base64; try: echo whsec_$(openssl rand -base64 32)");
            bytes.ok_or_else(|| reading.error("secret", advice))
        });
        let header = |(name, value): (&String, &messaging_core::config::Secret)| {
            let pair = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(&value.0).ok());
            pair.ok_or_else(|| reading.error("headers", format!("{name:?} is no valid header")))
        };
        let webhook = Webhook {
            url: reading.template("url", &source, Escape::Url)?,
            fixed_start: Url::parse(start).ok().filter(|_| has_host),
            secret: secret.transpose()?,
            headers: table.headers.iter().flatten().map(header).collect::<anyhow::Result<_>>()?,
            is_slack: table.kind == Kind::Slack,
            web: Web::new(reading.allowed_networks.clone(), reading.authorities()?),
        };
        if !has_host && !webhook.headers.is_empty() {
            return Err(reading.error("headers", "they would go to whatever host a user or an event names in `url`"));
        }
        Ok(webhook)
    }
}

fn describe(record: &Record) -> Value {
    let (facts, content) = (&record.facts, &record.content);
    let mut event = json!({
        "type": facts.rule, "timestamp": Time(facts.time), "rule": facts.rule, "topic": facts.topic,
        "title": content.title, "body": content.body, "url": content.url, "priority": content.priority, "tags": content.tags,
        "payload": facts.payload.as_deref().map(parse_payload),
    });
    if !record.events.is_empty() {
        event["events"] = record.events.iter().map(describe).collect();
    }
    event
}

#[async_trait]
impl Notifier for Webhook {
    fn addressee(&self) -> Addressee {
        Addressee::of(&self.url)
    }

    fn check_address(&self, address: &str) -> Result<(), String> {
        let trial = self.url.render_leniently(&minijinja::context! { address })?;
        match Url::parse(&trial) {
            _ if self.fixed_start.is_some() => Ok(()),
            Ok(url) if is_web_url(&trial) => self.web.check(&url),
            _ => Err("it gives no http or https URL".into()),
        }
    }

    fn at_once(&self) -> usize {
        AT_ONCE
    }

    fn output(&self, config: &Config, ports: &[Port]) -> Option<String> {
        let url = self.fixed_start.as_ref()?;
        let is_local = matches!(url.host_str()?, "localhost" | "127.0.0.1" | "[::1]");
        let listener =
            ports.iter().find(|port| is_local && Some(port.address.socket.port()) == url.port_or_known_default());
        let is_public =
            config.public_url.as_ref().is_some_and(|public| public.origin == url.origin().ascii_serialization());
        let path = percent_encoding::percent_decode_str(url.path()).decode_utf8_lossy();
        let topic = match listener.map(|port| port.name) {
            Some(crate::ntfy::LISTENER) => crate::ntfy::topic_of(path.trim_start_matches('/')),
            _ if is_public || listener.is_some() => path.split_once("/api/v1/publish/")?.1.to_owned(),
            _ => return None,
        };
        Some(if topic.is_empty() || topic.ends_with('/') { topic + "#" } else { topic })
    }

    fn compose(&self, letter: &Letter<'_>, parcel: &mut Parcel) -> Result<(), String> {
        parcel.to = self.url.render(letter.variables()).map_err(|cause| format!("`url`: {cause}"))?;
        if !is_web_url(&parcel.to) {
            return Err("`url` gives no http or https URL".into());
        }
        if parcel.json.is_some() {
            return Ok(());
        }
        if self.is_slack {
            let (title, url) = (format!("*{}*", parcel.title), letter.record.content.url.as_deref());
            let text = if parcel.has_own_body {
                parcel.body.clone()
            } else {
                joined(&[Some(&title), Some(&parcel.body), url], "\n")
            };
            parcel.json = Some(json!({"text": escape_for_slack(&text)}));
        } else {
            let mut event = describe(letter.record);
            let user = letter.user.as_ref().map(|user| user.name.as_str());
            (event["title"], event["body"]) = (json!(parcel.title), json!(parcel.body));
            (event["id"], event["user"]) = (json!(letter.id()), json!(user));
            // A host that the admin did not choose gets the notification, not the message behind it.
            if self.fixed_start.is_none() {
                event
                    .as_object_mut()
                    .into_iter()
                    .for_each(|event| event.retain(|name, _| !["payload", "events"].contains(&name.as_str())));
            }
            parcel.json = Some(event);
        }
        Ok(())
    }

    async fn send(&self, letter: &Letter<'_>, parcel: Parcel) -> Result<Sent, Failure> {
        let (id, time, body) = (letter.id(), clock::now() / 1000, parcel.json.unwrap_or_default().to_string());
        let signature = self.secret.as_ref().map(|secret| {
            let code =
                crate::service::hmac(secret).chain_update(format!("{id}.{time}.")).chain_update(&body).finalize();
            ("webhook-signature", format!("v1,{}", STANDARD.encode(code.into_bytes())))
        });
        let hops = letter.hops().to_string();
        let own = [
            ("content-type", "application/json".into()),
            ("webhook-id", id),
            ("webhook-timestamp", time.to_string()),
            (HOPS_HEADER, hops),
        ];
        let headers = own
            .into_iter()
            .chain(signature)
            .filter_map(|(name, value)| Some((HeaderName::from_static(name), value.try_into().ok()?)));
        let url = Url::parse(&parcel.to).map_err(Failure::lasting)?;
        let is_trusted = self.fixed_start.as_ref().is_some_and(|start| start.origin() == url.origin());
        let post =
            Post { url, is_trusted, headers: headers.collect(), credentials: self.headers.clone(), body: body.into() };
        self.web.post(post).await.map(|()| Sent::Done)
    }
}
