//! A message on the bus: borrowed on the live way, owned on the stored way.

use crate::StoreError;
use crate::auth::Principal;
use crate::clock::Millis;
use bytes::{Buf, BufMut};
use compact_str::CompactString;
use std::sync::Arc;

/// A chain of messages that cause each other ends after this many steps.
pub const MAX_HOPS: u8 = 8;

/// How hard delivery is tried, with MQTT's three levels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Qos {
    #[default]
    AtMostOnce = 0,
    AtLeastOnce = 1,
    ExactlyOnce = 2,
}

impl Qos {
    pub fn from_number(number: u8) -> Option<Self> {
        [Qos::AtMostOnce, Qos::AtLeastOnce, Qos::ExactlyOnce].get(usize::from(number)).copied()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Message<'a> {
    /// 0 unless it has been through the writer.
    pub id: i64,
    pub topic: &'a str,
    pub payload: &'a [u8],
    /// Checked MQTT 5 properties in wire form, only those that travel with a message. See [`super::properties`].
    pub properties: &'a [u8],
    pub qos: Qos,
    pub retain: bool,
    pub expires_at: Option<Millis>,
}

impl<'a> Message<'a> {
    pub fn new(topic: &'a str, payload: &'a [u8], qos: Qos) -> Self {
        Message { topic, payload, qos, ..Message::default() }
    }
}

/// A message that owns its bytes, with who sent it.
#[derive(Clone, Debug)]
pub struct Envelope {
    id: i64,
    topic: CompactString,
    /// The properties, then the payload.
    body: Box<[u8]>,
    properties_length: u32,
    qos: Qos,
    retain: bool,
    hops: u8,
    expires_at: Option<Millis>,
    sender: Option<Arc<Principal>>,
}

const RETAIN_FLAG: u8 = 4;
const EXPIRES_FLAG: u8 = 8;

impl Envelope {
    /// A message without a sender is the daemon's own, and needs no rights.
    pub fn new(message: Message<'_>, sender: Option<Arc<Principal>>) -> Self {
        Envelope {
            id: 0,
            topic: message.topic.into(),
            body: [message.properties, message.payload].concat().into(),
            properties_length: message.properties.len() as u32,
            qos: message.qos,
            retain: message.retain,
            hops: 0,
            expires_at: message.expires_at,
            sender,
        }
    }

    pub fn view(&self) -> Message<'_> {
        let (properties, payload) = self.body.split_at(self.properties_length as usize);
        let Envelope { id, qos, retain, expires_at, .. } = *self;
        Message { id, topic: &self.topic, payload, properties, qos, retain, expires_at }
    }

    /// The id that the writer gave it; 0 before that.
    pub fn id(&self) -> i64 {
        self.id
    }

    pub fn topic(&self) -> &str {
        &self.topic
    }

    pub fn sender(&self) -> Option<&Principal> {
        self.sender.as_deref()
    }

    pub fn hops(&self) -> u8 {
        self.hops
    }

    pub fn is_expired(&self, now: Millis) -> bool {
        self.expires_at.is_some_and(|time| time <= now)
    }

    /// About how much memory it takes.
    pub fn size(&self) -> usize {
        size_of::<Self>() + self.topic.len() + self.body.len()
    }

    pub fn with_id(self, id: i64) -> Self {
        Envelope { id, ..self }
    }

    pub fn with_hops(self, hops: u8) -> Self {
        Envelope { hops, ..self }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.view().encode(&mut bytes);
        bytes
    }

    /// As [`Message::decode`].
    pub fn decode(input: &mut &[u8]) -> Result<Self, StoreError> {
        Ok(Envelope::new(Message::decode(input)?, None))
    }
}

impl<'a> Message<'a> {
    /// Appends the stored form, which leaves out the id.
    #[inline]
    pub fn encode(&self, out: &mut Vec<u8>) {
        let flag = |set: bool, flag: u8| if set { flag } else { 0 };
        out.reserve(19 + self.topic.len() + self.properties.len() + self.payload.len());
        out.put_u8(self.qos as u8 | flag(self.retain, RETAIN_FLAG) | flag(self.expires_at.is_some(), EXPIRES_FLAG));
        if let Some(time) = self.expires_at {
            out.put_i64(time);
        }
        out.put_u16(self.topic.len() as u16);
        out.put_u32(self.properties.len() as u32);
        out.put_u32(self.payload.len() as u32);
        [self.topic.as_bytes(), self.properties, self.payload].into_iter().for_each(|part| out.put_slice(part));
    }

    /// Takes one message in stored form off the front of `input`.
    #[inline]
    pub fn decode(input: &mut &'a [u8]) -> Result<Self, StoreError> {
        let damaged = || StoreError::new("a stored message is damaged");
        let flags = input.try_get_u8()?;
        let expires_at = if flags & EXPIRES_FLAG != 0 { Some(input.try_get_i64()?) } else { None };
        let lengths = [input.try_get_u16()?.into(), input.try_get_u32()?, input.try_get_u32()?];
        let [topic, properties, payload] = lengths.map(|length| input.split_off(..length as usize).ok_or_else(damaged));
        Ok(Message {
            id: 0,
            topic: str::from_utf8(topic?).map_err(|_| damaged())?,
            properties: properties?,
            payload: payload?,
            qos: Qos::from_number(flags & 3).ok_or_else(damaged)?,
            retain: flags & RETAIN_FLAG != 0,
            expires_at,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_form_is_fixed_and_a_cut_one_is_an_error() {
        let plain = Message::new("a/b", b"hi", Qos::ExactlyOnce);
        let message = Message { properties: &[1, 1], retain: true, expires_at: Some(258), ..plain };
        let stored = b"\x0e\0\0\0\0\0\0\x01\x02\0\x03\0\0\0\x02\0\0\0\x02a/b\x01\x01hi";
        assert_eq!(Envelope::new(message, None).to_bytes(), stored);
        assert_eq!(Envelope::decode(&mut &stored[..]).unwrap().view(), message);
        for length in 0..stored.len() {
            assert!(Envelope::decode(&mut &stored[..length]).is_err());
        }
    }
}
