//! A job. Mail and posts are stored as jobs too.

use crate::sqs::SqsDetails;
use bytes::{Buf, BufMut};
use messaging_core::auth::Principal;
use messaging_core::bus::properties::{self, Property};
use messaging_core::bus::{Envelope, Message, Qos};
use messaging_core::clock::Millis;
use messaging_core::{Refusal, StoreError};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::str::FromStr;

const MAX_KEY_BYTES: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    Ready = 0,
    /// Not to be taken now: behind others of its group, dead, or a post.
    Parked = 1,
    Delayed = 2,
    Leased = 3,
}

impl State {
    pub fn from_number(number: i64) -> Self {
        [State::Ready, State::Parked, State::Delayed, State::Leased][(number & 3) as usize]
    }
}

/// What a change of state needs to know of a job.
#[derive(Clone, Debug)]
pub struct Head {
    /// Its place in its queue.
    pub position: i64,
    pub id: i64,
    pub state: State,
    pub attempts: i64,
    pub lease: i64,
    pub group: Option<String>,
    /// The queue that it died in.
    pub source: Option<String>,
    /// Of its content as stored.
    pub size: i64,
    /// The first position and the length of the run that it shared a row with when it was read.
    pub run: Option<(i64, usize)>,
}

impl Head {
    /// The state in which it waits to be taken. Its group's turn makes a parked one ready.
    pub fn waiting_state(&self) -> State {
        if self.group.is_some() { State::Parked } else { State::Ready }
    }

    pub fn receipt(&self) -> Receipt {
        Receipt { position: self.position, lease: self.lease }
    }
}

#[derive(Clone)]
pub struct Job {
    pub head: Head,
    pub due_at: Option<Millis>,
    pub created_at: Millis,
    pub first_taken_at: Option<Millis>,
    /// Why it died.
    pub error: Option<String>,
    pub content: Content,
}

impl Job {
    pub fn is_expired(&self, lifetime: Option<Millis>, now: Millis) -> bool {
        self.content.message.is_expired(now) || lifetime.is_some_and(|lifetime| self.created_at + lifetime <= now)
    }
}

/// What never changes about a job.
#[derive(Clone)]
pub struct Content {
    /// 0 for the daemon and for clients without a login.
    pub sender: i64,
    pub details: Details,
    /// Its topic is empty, unless the job was made of a message on the bus.
    pub message: Envelope,
}

/// Stored as JSON, if anything is set.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Details {
    /// The body was given as a JSON value other than a string.
    pub is_json: bool,
    pub sqs: Option<Box<SqsDetails>>,
}

impl Content {
    pub fn new(sender: Option<&Principal>, message: Message<'_>) -> Self {
        let sender = sender.map_or(0, |sender| sender.user.id);
        Content { sender, details: Details::default(), message: Envelope::new(message, None) }
    }

    pub fn of_body(sender: &Principal, body: &[u8]) -> Self {
        Content::new(Some(sender), Message::new("", body, Qos::AtLeastOnce))
    }

    pub fn body(&self) -> &[u8] {
        self.message.view().payload
    }

    /// The topic of the message that it was made of.
    pub fn topic(&self) -> Option<&str> {
        Some(self.message.topic()).filter(|topic| !topic.is_empty())
    }

    /// Its attributes that are text: MQTT's user properties, and SQS's strings and numbers.
    pub fn attributes(&self) -> impl Iterator<Item = (&str, &str)> {
        let own = properties::decode(self.message.view().properties).filter_map(|property| match property {
            Property::User(name, value) => Some((name, value)),
            _ => None,
        });
        own.chain(self.details.sqs.iter().flat_map(|sqs| sqs.text_attributes()))
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let details = Some(&self.details).filter(|details| **details != Details::default());
        let details = details.and_then(|details| serde_json::to_vec(details).ok()).unwrap_or_default();
        let mut bytes = Vec::with_capacity(self.message.size() + details.len());
        bytes.put_i64(self.sender);
        bytes.put_u32(details.len() as u32);
        bytes.put_slice(&details);
        self.message.view().encode(&mut bytes);
        bytes
    }

    pub fn from_bytes(mut input: &[u8]) -> Result<Self, StoreError> {
        let (sender, length) = (input.try_get_i64()?, input.try_get_u32()?);
        let details = match input.split_off(..length as usize).ok_or_else(|| StoreError::new("a job is damaged"))? {
            [] => Details::default(),
            json => serde_json::from_slice(json).map_err(StoreError::new)?,
        };
        Ok(Content { sender, details, message: Envelope::decode(&mut input)? })
    }
}

pub struct NewJob {
    pub content: Content,
    /// The queue's own if `None`.
    pub delay: Option<Millis>,
    pub group: Option<String>,
    /// A second job with this key, within the queue's window, is not added.
    pub key: Option<String>,
}

impl From<Content> for NewJob {
    fn from(content: Content) -> Self {
        NewJob { content, delay: None, group: None, key: None }
    }
}

/// Checks a group or an idempotency key.
pub fn check_key(name: &str, text: Option<&str>) -> Result<(), Refusal> {
    match text {
        Some(text) if !(1..=MAX_KEY_BYTES).contains(&text.len()) || text.contains(char::is_control) => {
            Err(Refusal::invalid(format!("`{name}` must be 1 to {MAX_KEY_BYTES} bytes without control characters")))
        }
        _ => Ok(()),
    }
}

/// Proof of one lease on one job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Receipt {
    pub position: i64,
    pub lease: i64,
}

impl fmt::Display for Receipt {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}-{}", self.position, self.lease)
    }
}

impl FromStr for Receipt {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self, Refusal> {
        let number = |text: &str| text.parse().ok().filter(|&number: &i64| number > 0);
        let receipt = text.split_once('-').and_then(|(position, lease)| Some((number(position)?, number(lease)?)));
        let invalid = || Refusal::invalid(format!("{:?} is not a receipt", text.chars().take(64).collect::<String>()));
        receipt.map(|(position, lease)| Receipt { position, lease }).ok_or_else(invalid)
    }
}
