//! The notifiers that stay inside the daemon: the inbox, a bus publish, and an ntfy topic.

use super::letter::joined;
use super::{Addressee, Failure, Letter, Notifier, Parcel, Reading, Sent};
use crate::config::Kind;
use crate::ntfy;
use crate::template::{Escape, Template};
use async_trait::async_trait;
use messaging_core::bus::properties::Property;
use messaging_core::bus::{Envelope, Message, Qos};
use messaging_core::config::{Config, Port};
use messaging_core::topic;

/// They share commits, and keep their order.
const AT_ONCE: usize = 128;

pub struct Inbox;

#[async_trait]
impl Notifier for Inbox {
    fn addressee(&self) -> Addressee {
        Addressee::Person
    }

    fn at_once(&self) -> usize {
        AT_ONCE
    }

    fn output(&self, _config: &Config, _ports: &[Port]) -> Option<String> {
        Some(crate::inbox::topic_of("+"))
    }

    fn compose(&self, letter: &Letter<'_>, parcel: &mut Parcel) -> Result<(), String> {
        parcel.to = letter.user.as_ref().map(|user| crate::inbox::topic_of(&user.name)).unwrap_or_default();
        Ok(())
    }

    async fn send(&self, letter: &Letter<'_>, _parcel: Parcel) -> Result<Sent, Failure> {
        Ok(Sent::ToInbox { hops: letter.hops() })
    }
}

pub struct Publisher {
    topic: Template,
    filter: String,
    is_ntfy: bool,
    retain: bool,
}

/// A filter for the topics that a template gives.
fn filter_of(template: &str) -> String {
    Vec::from_iter(template.split('/').map(|level| if level.contains(['{', '}']) { "+" } else { level })).join("/")
}

impl Publisher {
    pub(super) fn new(reading: &Reading<'_>) -> anyhow::Result<Self> {
        let (table, is_ntfy) = (reading.table, reading.table.kind == Kind::Ntfy);
        let source = reading.required("topic", table.topic.as_ref())?;
        let source = if is_ntfy { ntfy::topic_of(source) } else { source.clone() };
        let (filter, retain) = (filter_of(&source), table.retain.unwrap_or_default());
        let sample = filter_of(&source.replace('+', "#")).replace('+', "x");
        let template = reading.template("topic", &source, Escape::Topic)?;
        let checked = match topic::split_level(&filter) {
            // Or an event could choose a `$` prefix.
            ("+", _) => Err("its first level must be plain text, not a template".into()),
            _ if retain && !topic::is_plain(&filter) => Err("a message under a $ prefix cannot be retained".into()),
            (ntfy::PREFIX, _) => ntfy::name_in(&sample).map(drop).map_err(|error| error.to_string()),
            _ => topic::check_name(&sample).map_err(|refusal| refusal.reason),
        };
        checked.map_err(|cause| reading.error("topic", cause))?;
        if template.uses("address") {
            return Err(reading.error("topic", "a user cannot choose a topic; name them with {{ user }}"));
        }
        Ok(Publisher { topic: template, filter, is_ntfy, retain })
    }
}

#[async_trait]
impl Notifier for Publisher {
    fn addressee(&self) -> Addressee {
        Addressee::of(&self.topic)
    }

    fn at_once(&self) -> usize {
        AT_ONCE
    }

    fn output(&self, _config: &Config, _ports: &[Port]) -> Option<String> {
        Some(self.filter.clone())
    }

    fn compose(&self, letter: &Letter<'_>, parcel: &mut Parcel) -> Result<(), String> {
        parcel.to = self.topic.render(letter.variables()).map_err(|cause| format!("`topic`: {cause}"))?;
        if self.is_ntfy {
            ntfy::name_in(&parcel.to).map_err(|error| error.to_string())?;
        } else if !parcel.has_own_body {
            parcel.body =
                joined(&[Some(&parcel.title), Some(&parcel.body), letter.record.content.url.as_deref()], "\n");
        }
        Ok(())
    }

    async fn send(&self, letter: &Letter<'_>, parcel: Parcel) -> Result<Sent, Failure> {
        let (content, mut properties) = (&letter.record.content, Vec::new());
        let (payload, fields) = match (self.is_ntfy, parcel.json) {
            (true, _) => {
                // ntfy has no message without text.
                let (title, text) = if parcel.body.trim().is_empty() {
                    (String::new(), parcel.title)
                } else {
                    (parcel.title, parcel.body)
                };
                let (priority, click) = ((content.priority as u8).to_string(), content.url.clone().unwrap_or_default());
                (
                    ntfy::fitted(text),
                    vec![("title", title), ("priority", priority), ("tags", content.tags.join(",")), ("click", click)],
                )
            }
            (false, Some(json)) => {
                Property::ContentType("application/json").encode(&mut properties).map_err(Failure::lasting)?;
                (json.to_string(), Vec::new())
            }
            (false, None) => (parcel.body, Vec::new()),
        };
        fields
            .iter()
            .try_for_each(|(name, value)| Property::User(name, value).encode(&mut properties))
            .map_err(Failure::lasting)?;
        let message = Message {
            properties: &properties,
            retain: self.retain,
            ..Message::new(&parcel.to, payload.as_bytes(), Qos::AtLeastOnce)
        };
        Ok(Sent::Publish(Envelope::new(message, None).with_hops(letter.hops())))
    }
}
