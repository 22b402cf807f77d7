//! Reading and checking the properties of MQTT 5, section 2.2.2.

use super::Fault;
use super::reader::Reader;
pub use messaging_core::bus::properties::{
    CONTENT_TYPE, CORRELATION_DATA, PAYLOAD_FORMAT, RESPONSE_TOPIC, USER_PROPERTY,
};
use messaging_core::topic;

pub const MESSAGE_EXPIRY: u8 = 0x02;
pub const SUBSCRIPTION_IDENTIFIER: u8 = 0x0b;
pub const SESSION_EXPIRY: u8 = 0x11;
pub const ASSIGNED_CLIENT_IDENTIFIER: u8 = 0x12;
pub const SERVER_KEEP_ALIVE: u8 = 0x13;
pub const AUTHENTICATION_METHOD: u8 = 0x15;
pub const AUTHENTICATION_DATA: u8 = 0x16;
pub const REQUEST_PROBLEM_INFORMATION: u8 = 0x17;
pub const WILL_DELAY: u8 = 0x18;
pub const REQUEST_RESPONSE_INFORMATION: u8 = 0x19;
pub const SERVER_REFERENCE: u8 = 0x1c;
pub const REASON_STRING: u8 = 0x1f;
pub const RECEIVE_MAXIMUM: u8 = 0x21;
pub const TOPIC_ALIAS_MAXIMUM: u8 = 0x22;
pub const TOPIC_ALIAS: u8 = 0x23;
pub const MAXIMUM_PACKET_SIZE: u8 = 0x27;

/// A set of property identifiers. Every packet may have user properties.
pub const fn set(mut ids: &[u8]) -> u64 {
    let mut bits = 1 << USER_PROPERTY;
    while let [id, rest @ ..] = ids {
        bits |= 1 << *id;
        ids = rest;
    }
    bits
}

/// Those that a subscriber gets as they were sent.
pub const TRAVELLING: u64 = set(&[PAYLOAD_FORMAT, CONTENT_TYPE, RESPONSE_TOPIC, CORRELATION_DATA]);

/// Checks a block of properties, gives each identifier to `found` with its value if that is a number, and
/// returns the block without its length.
#[inline]
pub fn read<'a>(reader: &mut Reader<'a>, allowed: u64, mut found: impl FnMut(u8, u32)) -> Result<&'a [u8], Fault> {
    let length = reader.variable("property length")?;
    let block = reader.take(length as usize, "properties")?;
    let (mut rest, mut seen) = (Reader(block), 0u64);
    while !rest.is_empty() {
        let id = rest.byte("properties")?;
        let bit = 1u64.checked_shl(id.into()).unwrap_or(0);
        if allowed & bit == 0 {
            return Err(Fault::malformed(format!("the property {id:#04x} does not belong in this packet")));
        }
        if seen & bit != 0 && id != USER_PROPERTY {
            return Err(Fault::protocol(format!("the property {id:#04x} is there twice")));
        }
        seen |= bit;
        found(id, value(&mut rest, id)?);
    }
    Ok(block)
}

fn value(reader: &mut Reader<'_>, id: u8) -> Result<u32, Fault> {
    let what = "properties";
    let number = match id {
        PAYLOAD_FORMAT | REQUEST_PROBLEM_INFORMATION | REQUEST_RESPONSE_INFORMATION => reader.byte(what)?.into(),
        RECEIVE_MAXIMUM | TOPIC_ALIAS_MAXIMUM | TOPIC_ALIAS => reader.two_bytes(what)?.into(),
        MESSAGE_EXPIRY | SESSION_EXPIRY | WILL_DELAY | MAXIMUM_PACKET_SIZE => reader.four_bytes(what)?,
        SUBSCRIPTION_IDENTIFIER => reader.variable(what)?,
        CORRELATION_DATA | AUTHENTICATION_DATA => reader.binary(what).map(|_| 0)?,
        USER_PROPERTY => reader.string("user property").and_then(|_| reader.string("user property")).map(|_| 0)?,
        // [MQTT-3.3.2-14]
        RESPONSE_TOPIC => match topic::check_name(reader.string("response topic")?) {
            Ok(()) => 0,
            Err(refusal) => return Err(Fault::protocol(format!("bad response topic: {refusal}"))),
        },
        _ => reader.string("text of a property").map(|_| 0)?,
    };
    match (id, number) {
        (PAYLOAD_FORMAT | REQUEST_PROBLEM_INFORMATION | REQUEST_RESPONSE_INFORMATION, 2..)
        | (RECEIVE_MAXIMUM | MAXIMUM_PACKET_SIZE | SUBSCRIPTION_IDENTIFIER, 0) => {
            Err(Fault::protocol(format!("the property {id:#04x} cannot be {number}")))
        }
        _ => Ok(number),
    }
}

/// A checked block without the properties that concern one hop only.
pub fn travelling_properties(block: &[u8]) -> Vec<u8> {
    let (mut rest, mut kept) = (Reader(block), Vec::new());
    while let start @ [id, tail @ ..] = rest.0 {
        rest.0 = tail;
        if value(&mut rest, *id).is_ok() && TRAVELLING & (1 << id) != 0 {
            kept.extend_from_slice(&start[..start.len() - rest.0.len()]);
        }
    }
    kept
}
