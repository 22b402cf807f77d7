//! What turns an event into a notification.

use crate::notifiers::Templates;
use crate::record::{Content, Facts, Recipients, Record};
use messaging_core::auth::{Auth, Principal};
use messaging_core::bus::Envelope;
use messaging_core::clock::Millis;
use messaging_core::{Context, Refusal, topic};
use minijinja::Value;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};

/// A larger payload is given to the rule, but is not kept for its notifiers' templates.
const MAX_KEPT_PAYLOAD_BYTES: usize = 256 << 10;

/// Why a part of an event could not be evaluated.
pub type Fault = String;

pub struct Event<'a> {
    pub facts: &'a Facts,
    pub variables: Value,
    pub auth: &'a Auth,
}

impl Event<'_> {
    pub fn payload_field(&self, name: &str) -> Option<String> {
        Some(self.variables.get_attr("payload").ok()?.get_attr(name).ok()?.as_str()?.into())
    }
}

/// A method fails if the event is of no use without its part. What can be done without is added to `faults`.
pub trait Resolver: Send + Sync {
    fn policy(&self) -> &Policy;

    /// The names that it gives to the levels of a topic that its filter matches.
    fn wildcards(&self, topic: &str) -> BTreeMap<String, String>;

    fn accepts(&self, event: &Event<'_>) -> Result<bool, Fault>;

    /// What its timers go by.
    fn key(&self, event: &Event<'_>) -> Result<String, Fault>;

    fn recipients(&self, event: &Event<'_>, faults: &mut Vec<Fault>) -> Recipients;

    fn content(&self, event: &Event<'_>, faults: &mut Vec<Fault>) -> Result<Content, Fault>;

    /// The text of a digest, whose variables have `events`.
    fn digest(&self, digest: &Record, variables: &Value) -> Content;

    /// Refuses a key under which there is nothing that the user may read.
    fn check_subscribe(&self, user: &Principal, key: &str) -> Result<(), Refusal>;

    /// Whether any of its events could be for this user.
    fn may_concern(&self, auth: &Auth, user: &Principal) -> bool;
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Offer {
    Active,
    Offered,
    Disabled,
}

/// What happens to the events that a resolver accepts.
pub struct Policy {
    pub name: String,
    pub description: Option<String>,
    pub filter: String,
    pub has_subscribers: bool,
    pub active: BTreeSet<String>,
    pub disabled: BTreeSet<String>,
    pub cooldown: Option<Millis>,
    pub delay: Option<Millis>,
    /// During a delay, an event that is not accepted calls it off, and one that is adds nothing.
    pub is_delay_conditional: bool,
    pub silent_for: Option<Millis>,
    pub digest: Option<Millis>,
    /// By notifier.
    pub templates: BTreeMap<String, Templates>,
}

impl Policy {
    pub fn has_timers(&self) -> bool {
        self.cooldown.or(self.delay).or(self.silent_for).or(self.digest).is_some()
    }

    pub fn offer(&self, notifier: &str) -> Offer {
        match (self.disabled.contains(notifier), self.active.contains(notifier)) {
            (true, _) => Offer::Disabled,
            (_, true) => Offer::Active,
            _ => Offer::Offered,
        }
    }
}

pub enum Verdict {
    Accepted(Box<Record>),
    /// With its key, if that matters and can be told.
    Declined(Option<String>),
    Faulty(Fault),
}

pub fn evaluate(resolver: &dyn Resolver, context: &Context, message: &Envelope, now: Millis) -> Verdict {
    let (policy, view) = (resolver.policy(), message.view());
    let sender = message.sender().filter(|sender| !sender.is_anonymous());
    let mut facts = Facts {
        id: view.id,
        rule: policy.name.clone(),
        topic: view.topic.into(),
        wildcards: resolver.wildcards(view.topic),
        payload: Some(String::from_utf8_lossy(view.payload).into_owned()),
        sender: sender.map(|sender| sender.user.name.to_string()),
        time: now,
        hops: message.hops(),
    };
    let variables = facts.variables(&context.public_url());
    let is_json = variables["payload"].as_str() != facts.payload.as_deref();
    facts.payload.take_if(|payload| payload.len() > MAX_KEPT_PAYLOAD_BYTES);
    let event = Event { facts: &facts, variables: variables.into(), auth: &context.auth };
    let is_ntfy = topic::split_level(view.topic).0 == crate::ntfy::PREFIX;
    let resolve = || {
        // Clearing a retained value or a phone's notification says that the thing is gone, not that it has happened.
        if view.retain && view.payload.is_empty() {
            return Ok(Verdict::Declined(resolver.key(&event).ok()));
        }
        if (is_ntfy && event.payload_field("event").as_deref() != Some("message")) || !resolver.accepts(&event)? {
            return Ok(Verdict::Declined(policy.is_delay_conditional.then(|| resolver.key(&event)).transpose()?));
        }
        let mut faults = Vec::new();
        let (content, mut recipients) =
            (resolver.content(&event, &mut faults)?, resolver.recipients(&event, &mut faults));
        // On other topics the sender is a device or a script, often with the very login of the one who is to be told.
        let is_personal = !topic::is_plain(view.topic) && !is_ntfy;
        recipients.actor = recipients.actor.or(sender.filter(|_| is_personal).map(|sender| sender.user.id));
        let key = resolver.key(&event).unwrap_or_else(|fault| {
            faults.push(fault);
            view.topic.into()
        });
        Ok(Verdict::Accepted(Box::new(Record {
            facts: facts.clone(),
            recipients,
            content,
            key,
            faults,
            events: Vec::new(),
        })))
    };
    resolve().unwrap_or_else(|fault: Fault| {
        Verdict::Faulty(if is_json { fault } else { format!("{fault} (the payload is not JSON)") })
    })
}
