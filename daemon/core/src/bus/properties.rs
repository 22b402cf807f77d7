//! The properties that travel with a message, for protocols other than MQTT.
//!
//! They stay in MQTT 5's wire form, so that the broker forwards them without looking.

use crate::Refusal;
use bytes::{Buf, BufMut};

pub const PAYLOAD_FORMAT: u8 = 0x01;
pub const CONTENT_TYPE: u8 = 0x03;
pub const RESPONSE_TOPIC: u8 = 0x08;
pub const CORRELATION_DATA: u8 = 0x09;
pub const USER_PROPERTY: u8 = 0x26;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Property<'a> {
    PayloadIsText(bool),
    ContentType(&'a str),
    ResponseTopic(&'a str),
    CorrelationData(&'a [u8]),
    User(&'a str, &'a str),
}

impl Property<'_> {
    /// Appends the property, unless MQTT could not carry it.
    pub fn encode(self, out: &mut Vec<u8>) -> Result<(), Refusal> {
        let (id, fields): (u8, &[&[u8]]) = match self {
            Property::PayloadIsText(text) => {
                out.put_slice(&[PAYLOAD_FORMAT, text.into()]);
                return Ok(());
            }
            Property::ContentType(text) => (CONTENT_TYPE, &[text.as_bytes()]),
            Property::ResponseTopic(text) => (RESPONSE_TOPIC, &[text.as_bytes()]),
            Property::CorrelationData(data) => (CORRELATION_DATA, &[data]),
            Property::User(name, value) => (USER_PROPERTY, &[name.as_bytes(), value.as_bytes()]),
        };
        if fields.iter().any(|field| field.len() > 65_535 || (id != CORRELATION_DATA && field.contains(&0))) {
            return Err(Refusal::invalid("a property must be at most 65535 bytes long and contain no NUL character"));
        }
        out.put_u8(id);
        for field in fields {
            out.put_u16(field.len() as u16);
            out.put_slice(field);
        }
        Ok(())
    }
}

pub fn decode(mut input: &[u8]) -> impl Iterator<Item = Property<'_>> {
    fn binary<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
        let length = input.try_get_u16().ok()?;
        input.split_off(..usize::from(length))
    }
    fn text<'a>(input: &mut &'a [u8]) -> Option<&'a str> {
        str::from_utf8(binary(input)?).ok()
    }
    std::iter::from_fn(move || {
        Some(match input.try_get_u8().ok()? {
            PAYLOAD_FORMAT => Property::PayloadIsText(input.try_get_u8().ok()? == 1),
            CONTENT_TYPE => Property::ContentType(text(&mut input)?),
            RESPONSE_TOPIC => Property::ResponseTopic(text(&mut input)?),
            CORRELATION_DATA => Property::CorrelationData(binary(&mut input)?),
            USER_PROPERTY => Property::User(text(&mut input)?, text(&mut input)?),
            _ => return None,
        })
    })
}
