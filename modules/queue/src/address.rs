//! What a job, a mail or a post is addressed to.

use messaging_core::{Refusal, auth, topic};
use std::sync::Arc;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Queue,
    /// A queue's dead-letter list. It is not on the bus, and has its queue's rights.
    Dead,
    Mailbox,
    Posts,
}

impl Kind {
    pub const fn prefix(self) -> &'static str {
        match self {
            Kind::Queue => "$queue",
            Kind::Dead => "$dead",
            Kind::Mailbox => "$mailbox",
            Kind::Posts => "$posts",
        }
    }

    pub fn noun(self) -> &'static str {
        match self {
            Kind::Queue | Kind::Dead => "queue",
            Kind::Mailbox => "mailbox",
            Kind::Posts => "topic",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address {
    pub kind: Kind,
    /// The topic whose rights apply.
    topic: Arc<str>,
}

impl Address {
    pub fn new(kind: Kind, name: &str) -> Result<Self, Refusal> {
        auth::check_name(name, if kind == Kind::Mailbox { "receiver" } else { kind.noun() })?;
        Ok(Address::unchecked(kind, name))
    }

    /// Where a queue's dead jobs are announced.
    pub fn death_topic(&self) -> String {
        format!("$events/queue/{}/dead", self.name())
    }

    /// For a bound in a listing, which need not be a valid name.
    pub fn unchecked(kind: Kind, name: &str) -> Self {
        let prefix = if kind == Kind::Dead { Kind::Queue } else { kind }.prefix();
        Address { kind, topic: format!("{prefix}/{name}").into() }
    }

    /// Reads a topic, or what [`Address::stored`] wrote.
    pub fn parse(text: &str) -> Result<Self, Refusal> {
        let (prefix, name) = topic::split_level(text);
        let kind =
            [Kind::Queue, Kind::Dead, Kind::Mailbox, Kind::Posts].into_iter().find(|kind| kind.prefix() == prefix);
        Address::new(
            kind.ok_or_else(|| Refusal::invalid(format!("{text:?} names no queue")))?,
            name.unwrap_or_default(),
        )
    }

    pub fn stored(&self) -> String {
        format!("{}/{}", self.kind.prefix(), self.name())
    }

    pub fn topic(&self) -> &str {
        &self.topic
    }

    pub fn name(&self) -> &str {
        topic::split_level(&self.topic).1.unwrap_or_default()
    }

    pub fn dead_letters(&self) -> Self {
        Address { kind: Kind::Dead, topic: self.topic.clone() }
    }

    pub fn missing(&self) -> Refusal {
        let noun = if self.kind == Kind::Mailbox { "user" } else { self.kind.noun() };
        Refusal::not_found(format!("there is no {noun} {:?}", self.name()))
    }
}

impl std::fmt::Display for Address {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "the {} {:?}", self.kind.noun(), self.name())
    }
}
