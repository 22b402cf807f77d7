//! An accepted event as it is stored: with all that is needed to deliver it, whatever becomes of its rule.

use messaging_core::StoreError;
use messaging_core::bus::MAX_HOPS;
use messaging_core::clock::{Millis, Time};
use messaging_core::config::one_of;
use minijinja::Value;
use minijinja::value::Serde;
use serde::{Deserialize, Deserializer, Serialize};
use std::collections::BTreeMap;

/// Rules are evaluated inside the writer, which this many hold up for about 50 ms.
const MAX_PAYLOAD_VALUES: usize = 200_000;
/// What every template is given, besides its rule's wildcards.
pub const EVENT_VARIABLES: &[&str] = &["payload", "topic", "rule", "time", "sender", "public_url"];
/// What a notifier's templates are given too.
pub const CONTENT_VARIABLES: &[&str] = &["title", "body", "url", "priority", "tags", "events"];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Priority {
    Min = 1,
    Low,
    #[default]
    Default,
    High,
    Urgent,
}

impl<'de> Deserialize<'de> for Priority {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        use Priority::{Default, High, Low, Min, Urgent};
        let words =
            [("min", Min), ("low", Low), ("default", Default), ("normal", Default), ("high", High), ("urgent", Urgent)];
        one_of(deserializer, &words)
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Facts {
    /// The id of the message, or 0 in a trial.
    pub id: i64,
    pub rule: String,
    pub topic: String,
    pub wildcards: BTreeMap<String, String>,
    /// As it came. `None` if it was too large to keep.
    pub payload: Option<String>,
    pub sender: Option<String>,
    pub time: Millis,
    pub hops: u8,
}

/// JSON if it is that, and else text.
pub fn parse_payload(text: &str) -> serde_json::Value {
    if messaging_core::json::has_more_values(text.as_bytes(), MAX_PAYLOAD_VALUES, None) {
        return text.into();
    }
    serde_json::from_str(text.trim_start_matches('\u{feff}')).unwrap_or_else(|_| text.into())
}

impl Facts {
    pub fn variables(&self, public_url: &str) -> BTreeMap<String, Value> {
        let own = [
            ("payload", Serde(self.payload.as_deref().map(parse_payload)).into()),
            ("topic", self.topic.as_str().into()),
            ("rule", self.rule.as_str().into()),
            ("time", Time(self.time).to_string().into()),
            ("sender", self.sender.as_deref().into()),
            ("public_url", Value::from_safe_string(public_url.into())),
        ];
        let wildcards = self.wildcards.iter().map(|(name, level)| (name.clone(), level.as_str().into()));
        own.into_iter().map(|(name, value)| (name.to_owned(), value)).chain(wildcards).collect()
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Recipients {
    /// Ids, in order.
    pub users: Vec<i64>,
    pub roles: Vec<String>,
    /// Their subscribers are recipients.
    pub keys: Vec<String>,
    pub audience: bool,

    pub actor: Option<i64>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Content {
    pub title: String,
    pub body: String,
    pub url: Option<String>,
    pub priority: Priority,
    pub tags: Vec<String>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    pub facts: Facts,
    pub recipients: Recipients,
    pub content: Content,
    /// What its rule's timers go by.
    pub key: String,
    /// What could not be evaluated, and was left out.
    pub faults: Vec<String>,
    /// For a digest, what it lists.
    pub events: Vec<Record>,
}

impl Record {
    pub fn variables(&self, public_url: &str) -> BTreeMap<String, Value> {
        let (mut variables, content) = (self.facts.variables(public_url), &self.content);
        let own = [
            ("title", content.title.as_str().into()),
            ("body", content.body.as_str().into()),
            ("url", content.url.as_deref().into()),
            ("priority", Serde(content.priority).into()),
            ("tags", Serde(&content.tags).into()),
            ("events", self.events.iter().map(|event| Value::from(event.variables(public_url))).collect()),
        ];
        variables.extend(own.map(|(name, value)| (name.to_owned(), value)));
        variables
    }

    /// What goes to each recipient uses half of a chain's hops, or a loop would grow with the eighth power of them.
    pub fn hops_to_person(&self) -> u8 {
        self.facts.hops + MAX_HOPS / 2
    }

    pub fn from_json(json: &str) -> Result<Self, StoreError> {
        serde_json::from_str(json).map_err(StoreError::new)
    }
}

pub fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("it has only strings for keys")
}
