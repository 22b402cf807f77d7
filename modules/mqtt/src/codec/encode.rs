//! The packets that a server sends.

use super::properties::*;
use super::{AckKind, Fault, Reason, Version};
use bytes::BufMut;
use messaging_core::bus::Qos;

pub const PING_RESPONSE: [u8; 2] = [0xd0, 0];
/// Longer causes are left out of packets; the log has them.
const MAX_REASON_STRING: usize = 512;

/// What a client said about the packets it takes.
#[derive(Clone, Copy, Debug)]
pub struct Dialect {
    pub version: Version,
    pub max_packet_size: u32,
    pub wants_problem_information: bool,
}

/// The properties of a CONNACK that accepts.
pub struct Welcome<'a> {
    pub session_present: bool,
    pub session_expiry: Option<u32>,
    pub keep_alive: Option<u16>,
    pub assigned_client_id: Option<&'a str>,
    pub receive_maximum: u16,
    pub max_packet_size: u32,
    pub topic_alias_maximum: u16,
}

#[derive(Clone, Copy)]
pub struct Publish<'a> {
    pub topic: &'a str,
    pub qos: Qos,
    pub retain: bool,
    pub duplicate: bool,
    pub packet_id: u16,
    pub topic_alias: Option<u16>,
    pub expiry_interval: Option<u32>,
    pub identifiers: &'a [u32],
    /// The other properties, in wire form.
    pub properties: &'a [u8],
    pub payload: &'a [u8],
}

#[inline]
fn variable_size(value: usize) -> usize {
    1 + usize::from(value >= 1 << 7) + usize::from(value >= 1 << 14) + usize::from(value >= 1 << 21)
}

#[inline]
fn put_variable(out: &mut Vec<u8>, mut value: usize) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

#[inline]
fn put_string(out: &mut Vec<u8>, text: &str) {
    out.extend_from_slice(&(text.len() as u16).to_be_bytes());
    out.extend_from_slice(text.as_bytes());
}

fn put_packet(out: &mut Vec<u8>, first_byte: u8, head: &[u8], properties: Option<&[u8]>, tail: &[u8]) {
    let properties_size = properties.map_or(0, |block| variable_size(block.len()) + block.len());
    out.push(first_byte);
    put_variable(out, head.len() + properties_size + tail.len());
    out.put_slice(head);
    if let Some(block) = properties {
        put_variable(out, block.len());
        out.put_slice(block);
    }
    out.put_slice(tail);
}

impl Publish<'_> {
    /// The lengths of the properties and of all after the fixed header.
    #[inline]
    fn lengths(&self, version: Version) -> (usize, usize) {
        let plain = 2 + self.topic.len() + if self.qos == Qos::AtMostOnce { 0 } else { 2 } + self.payload.len();
        if version != Version::V5 {
            return (0, plain);
        }
        let identifiers: usize = self.identifiers.iter().map(|&id| 1 + variable_size(id as usize)).sum();
        let own = self.topic_alias.map_or(0, |_| 3) + self.expiry_interval.map_or(0, |_| 5) + identifiers;
        let properties = own + self.properties.len();
        (properties, plain + variable_size(properties) + properties)
    }

    #[inline]
    pub fn size(&self, version: Version) -> usize {
        let (_, remaining) = self.lengths(version);
        1 + variable_size(remaining) + remaining
    }

    #[inline]
    pub fn encode(&self, version: Version, out: &mut Vec<u8>) {
        let (properties, remaining) = self.lengths(version);
        out.reserve(5 + remaining);
        out.push(0x30 | u8::from(self.duplicate) << 3 | (self.qos as u8) << 1 | u8::from(self.retain));
        put_variable(out, remaining);
        put_string(out, self.topic);
        if self.qos != Qos::AtMostOnce {
            out.extend_from_slice(&self.packet_id.to_be_bytes());
        }
        if version == Version::V5 {
            put_variable(out, properties);
            if properties > 0 {
                self.put_properties(out);
            }
        }
        out.extend_from_slice(self.payload);
    }

    fn put_properties(&self, out: &mut Vec<u8>) {
        if let Some(alias) = self.topic_alias {
            out.put_u8(TOPIC_ALIAS);
            out.put_u16(alias);
        }
        if let Some(seconds) = self.expiry_interval {
            out.put_u8(MESSAGE_EXPIRY);
            out.put_u32(seconds);
        }
        for &identifier in self.identifiers {
            out.put_u8(SUBSCRIPTION_IDENTIFIER);
            put_variable(out, identifier as usize);
        }
        out.put_slice(self.properties);
    }
}

/// An acknowledgement that says yes, which is the same in every version.
#[inline]
pub fn ack(out: &mut Vec<u8>, kind: AckKind, packet_id: u16) {
    let [high, low] = packet_id.to_be_bytes();
    out.extend_from_slice(&[kind as u8, 2, high, low]);
}

impl Dialect {
    /// For a client that has not said what it takes.
    pub fn of(version: Version) -> Self {
        Dialect { version, max_packet_size: super::MAX_PACKET_SIZE, wants_problem_information: true }
    }

    pub fn is_v5(self) -> bool {
        self.version == Version::V5
    }

    /// The cause as a Reason String, unless that would make a packet of `other_bytes` too large. [MQTT-3.4.2-2]
    fn explanation(self, fault: Option<&Fault>, other_bytes: usize) -> Vec<u8> {
        let room = (self.max_packet_size as usize).saturating_sub(other_bytes + 10).min(MAX_REASON_STRING);
        let mut block = Vec::new();
        if let Some(cause) = fault.map(Fault::cause).filter(|cause| cause.len() <= room) {
            block.push(REASON_STRING);
            put_string(&mut block, &cause.replace(char::is_control, " "));
        }
        block
    }

    pub fn welcome(self, out: &mut Vec<u8>, welcome: &Welcome<'_>) {
        let mut block = Vec::new();
        let two_bytes = [
            (RECEIVE_MAXIMUM, Some(welcome.receive_maximum)),
            (TOPIC_ALIAS_MAXIMUM, Some(welcome.topic_alias_maximum)),
            (SERVER_KEEP_ALIVE, welcome.keep_alive),
        ];
        for (id, value) in two_bytes.into_iter().filter_map(|(id, value)| Some((id, value?))) {
            block.put_u8(id);
            block.put_u16(value);
        }
        let four_bytes =
            [(MAXIMUM_PACKET_SIZE, Some(welcome.max_packet_size)), (SESSION_EXPIRY, welcome.session_expiry)];
        for (id, value) in four_bytes.into_iter().filter_map(|(id, value)| Some((id, value?))) {
            block.put_u8(id);
            block.put_u32(value);
        }
        if let Some(client_id) = welcome.assigned_client_id {
            block.put_u8(ASSIGNED_CLIENT_IDENTIFIER);
            put_string(&mut block, client_id);
        }
        let present = welcome.session_present && self.version != Version::V31;
        put_packet(out, 0x20, &[present.into(), 0], self.is_v5().then_some(&block), &[]);
    }

    /// A CONNACK that refuses. For a malformed packet MQTT 3 has none, and just closes. [MQTT-3.1.4-1]
    pub fn refuse_connection(self, out: &mut Vec<u8>, fault: &Fault) {
        let code = match fault.reason() {
            reason if self.is_v5() => {
                return put_packet(out, 0x20, &[0, reason.0], Some(&self.explanation(Some(fault), 2)), &[]);
            }
            Reason::MALFORMED_PACKET
            | Reason::PROTOCOL_ERROR
            | Reason::TOPIC_NAME_INVALID
            | Reason::PACKET_TOO_LARGE => return,
            Reason::UNSUPPORTED_PROTOCOL_VERSION => 1,
            Reason::CLIENT_IDENTIFIER_NOT_VALID => 2,
            Reason::BAD_USER_NAME_OR_PASSWORD => 4,
            Reason::NOT_AUTHORIZED | Reason::CONNECTION_RATE_EXCEEDED => 5,
            _ => 3,
        };
        put_packet(out, 0x20, &[0, code], None, &[]);
    }

    /// An acknowledgement that says no. MQTT 3 cannot, and says yes.
    pub fn negative_ack(self, out: &mut Vec<u8>, kind: AckKind, packet_id: u16, fault: &Fault) {
        if !self.is_v5() {
            return ack(out, kind, packet_id);
        }
        let [high, low] = packet_id.to_be_bytes();
        // [MQTT-3.1.2-29]
        let block = self.explanation(Some(fault).filter(|_| self.wants_problem_information), 3);
        put_packet(out, kind as u8, &[high, low, fault.reason().0], Some(&block), &[]);
    }

    pub fn subscribe_ack(self, out: &mut Vec<u8>, packet_id: u16, results: &[Result<Qos, Fault>]) {
        let code = |result: &Result<Qos, Fault>| match result {
            Ok(qos) => *qos as u8,
            Err(fault) if self.is_v5() => fault.reason().0,
            Err(_) => 0x80,
        };
        let fault = results.iter().find_map(|result| result.as_ref().err()).filter(|_| self.wants_problem_information);
        let (block, codes) = (self.explanation(fault, 2 + results.len()), Vec::from_iter(results.iter().map(code)));
        put_packet(out, 0x90, &packet_id.to_be_bytes(), self.is_v5().then_some(&block), &codes);
    }

    pub fn unsubscribe_ack(self, out: &mut Vec<u8>, packet_id: u16, existed: &[bool]) {
        let code = |&existed: &bool| if existed { Reason::SUCCESS.0 } else { Reason::NO_SUBSCRIPTION_EXISTED.0 };
        let codes = Vec::from_iter(existed.iter().map(code).filter(|_| self.is_v5()));
        put_packet(out, 0xb0, &packet_id.to_be_bytes(), self.is_v5().then_some(&[]), &codes);
    }

    /// In MQTT 3 a server just closes.
    pub fn disconnect(self, out: &mut Vec<u8>, fault: &Fault) {
        if self.is_v5() {
            put_packet(out, 0xe0, &[fault.reason().0], Some(&self.explanation(Some(fault), 1)), &[]);
        }
    }
}
