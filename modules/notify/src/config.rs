//! The `[notify]` table as it is written. [`crate::rulebook`] checks and compiles it.

use crate::ntfy;
use crate::record::Priority;
use crate::rulebook::Rulebook;
use messaging_core::config::{Networks, Secret, Span, one_of};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::PathBuf;

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub(crate) lifetime: Span,
    pub(crate) allowed_networks: Networks,
    pub(crate) ntfy: ntfy::Config,
    pub(crate) notifiers: BTreeMap<String, NotifierTable>,
    pub(crate) rules: BTreeMap<String, RuleTable>,
    #[serde(skip)]
    pub(crate) book: Rulebook,
}

impl Default for Config {
    fn default() -> Self {
        let (allowed_networks, ntfy, notifiers, rules, book) = Default::default();
        Config { lifetime: Span::from_secs(90 * 24 * 3600), allowed_networks, ntfy, notifiers, rules, book }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    #[default]
    Inbox,
    Email,
    Webhook,
    Slack,
    Ntfy,
    Publish,
    WebPush,
}

const KINDS: &[(&str, Kind)] = &[
    ("inbox", Kind::Inbox),
    ("email", Kind::Email),
    ("webhook", Kind::Webhook),
    ("slack", Kind::Slack),
    ("ntfy", Kind::Ntfy),
    ("publish", Kind::Publish),
    ("webpush", Kind::WebPush),
];

impl Kind {
    pub fn name(self) -> &'static str {
        KINDS.iter().find(|(_, kind)| *kind == self).map_or("", |(name, _)| name)
    }
}

impl<'de> Deserialize<'de> for Kind {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        one_of(deserializer, KINDS)
    }
}

/// The keys of every type together, since serde loses the line of a mistake inside a tagged enum.
#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NotifierTable {
    #[serde(rename = "type")]
    pub kind: Kind,
    pub url: Option<Secret>,
    pub url_file: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
    pub from: Option<String>,
    pub to: Option<String>,
    pub user: Option<String>,
    pub password: Option<Secret>,
    pub password_file: Option<PathBuf>,
    pub secret: Option<Secret>,
    pub secret_file: Option<PathBuf>,
    pub headers: Option<BTreeMap<String, Secret>>,
    pub topic: Option<String>,
    pub retain: Option<bool>,
    pub max_attempts: Option<NonZeroU32>,
    pub backoff: Option<Span>,
    pub max_backoff: Option<Span>,
    #[serde(default)]
    pub templates: TemplateTable,
}

impl NotifierTable {
    /// A key that is set although its type has no use for it.
    pub fn stray_key(&self) -> Option<&'static str> {
        use Kind::{Email, Ntfy, Publish, Slack, WebPush, Webhook};
        let keys: [(_, _, &[Kind]); 10] = [
            ("url", self.url.is_some() || self.url_file.is_some(), &[Email, Webhook, Slack]),
            ("ca_file", self.ca_file.is_some(), &[Email, Webhook, Slack]),
            ("from", self.from.is_some(), &[Email, WebPush]),
            ("to", self.to.is_some(), &[Email]),
            ("user", self.user.is_some(), &[Email]),
            ("password", self.password.is_some() || self.password_file.is_some(), &[Email]),
            ("secret", self.secret.is_some() || self.secret_file.is_some(), &[Webhook]),
            ("headers", self.headers.is_some(), &[Webhook, Slack]),
            ("topic", self.topic.is_some(), &[Ntfy, Publish]),
            ("retain", self.retain.is_some(), &[Publish]),
        ];
        keys.into_iter().find(|(_, is_set, kinds)| *is_set && !kinds.contains(&self.kind)).map(|(key, ..)| key)
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TemplateTable {
    #[serde(alias = "subject")]
    pub title: Option<String>,
    #[serde(alias = "text")]
    pub body: Option<String>,
    pub html: Option<String>,
    pub json: Option<Value>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RuleTable {
    pub on: String,
    pub description: Option<String>,
    pub when: Option<String>,
    #[serde(default)]
    pub to: Vec<String>,
    pub actor: Option<String>,
    #[serde(default)]
    pub keys: Vec<String>,
    pub title: Option<String>,
    pub body: Option<String>,
    pub url: Option<String>,
    #[serde(default)]
    pub priority: Priority,
    #[serde(default)]
    pub tags: Vec<String>,
    #[serde(default)]
    pub active: Vec<String>,
    #[serde(default)]
    pub disabled: Vec<String>,
    pub per: Option<String>,
    pub cooldown: Option<Span>,
    pub delay: Option<Span>,
    pub silent_for: Option<Span>,
    pub digest: Option<Span>,
    pub digest_title: Option<String>,
    pub digest_body: Option<String>,
    #[serde(default)]
    pub templates: BTreeMap<String, TemplateTable>,
}
