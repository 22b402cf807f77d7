//! The packets that a connected client sends.

use super::properties::{self, *};
use super::reader::{self, Reader};
use super::{Fault, Reason, Version};
use compact_str::CompactString;
use messaging_core::bus::{Options, Qos};
use messaging_core::topic;
use std::num::NonZeroU32;

const MAX_FILTERS: usize = 100_000;

/// One whole packet.
#[derive(Clone, Copy)]
pub struct Frame<'a> {
    pub first_byte: u8,
    pub body: &'a [u8],
    /// With the fixed header.
    pub size: usize,
}

impl<'a> Frame<'a> {
    /// The first packet of `input`, if all of it has arrived. One that is too large is refused by its header.
    #[inline]
    pub fn split(input: &'a [u8], max_size: usize) -> Result<Option<Self>, Fault> {
        let Some((&first_byte, rest)) = input.split_first() else { return Ok(None) };
        let Some((length, length_bytes)) = reader::variable(rest)? else { return Ok(None) };
        let size = 1 + length_bytes + length as usize;
        if size > max_size {
            let cause = format!("a packet of {size} bytes is over `mqtt.max_packet_size`, {max_size} bytes");
            return Err(Fault::new(Reason::PACKET_TOO_LARGE, cause));
        }
        Ok(input.get(1 + length_bytes..size).map(|body| Frame { first_byte, body, size }))
    }

    /// Whether it is SUBSCRIBE or UNSUBSCRIBE.
    pub fn changes_subscriptions(&self) -> bool {
        matches!(self.first_byte >> 4, 8 | 10)
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Publish<'a> {
    /// Empty where an alias stands for it. The bus checks what is in it.
    pub topic: &'a str,
    pub qos: Qos,
    pub retain: bool,
    /// 0 at QoS 0.
    pub packet_id: u16,
    pub topic_alias: Option<u16>,
    pub expiry_interval: Option<u32>,
    /// All of them, the two above too.
    pub properties: &'a [u8],
    pub payload: &'a [u8],
}

/// The value of each is its packet's first byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(clippy::enum_variant_names, reason = "the specification's names")]
pub enum AckKind {
    PubAck = 0x40,
    PubRec = 0x50,
    PubRel = 0x62,
    PubComp = 0x70,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SubscribeOptions {
    pub delivery: Options,
    /// 0: send retained messages. 1: only to a new subscription. 2: never.
    pub retain_handling: u8,
}

impl SubscribeOptions {
    pub fn from_byte(byte: u8, identifier: Option<NonZeroU32>) -> Option<Self> {
        let qos = Qos::from_number(byte & 3)?;
        let delivery = Options { qos, no_local: byte & 4 != 0, retain_as_published: byte & 8 != 0, identifier };
        (byte >> 4 < 3).then_some(SubscribeOptions { delivery, retain_handling: byte >> 4 })
    }

    pub fn to_byte(self) -> u8 {
        let Options { qos, no_local, retain_as_published, .. } = self.delivery;
        qos as u8 | u8::from(no_local) << 2 | u8::from(retain_as_published) << 3 | self.retain_handling << 4
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Subscribe {
    pub packet_id: u16,
    pub filters: Vec<(CompactString, SubscribeOptions)>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Unsubscribe {
    pub packet_id: u16,
    pub filters: Vec<CompactString>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Packet<'a> {
    Publish(Publish<'a>),
    Ack { kind: AckKind, packet_id: u16, reason: Reason },
    Subscribe(Subscribe),
    Unsubscribe(Unsubscribe),
    PingRequest,
    Disconnect { reason: Reason, session_expiry: Option<u32> },
}

impl<'a> Packet<'a> {
    #[inline]
    pub fn decode(frame: Frame<'a>, version: Version) -> Result<Self, Fault> {
        let (reader, v5) = (Reader(frame.body), version == Version::V5);
        // MQTT 3.1 sets DUP on any packet that it sends again.
        let repeated = version == Version::V31 && matches!(frame.first_byte, 0x6a | 0x8a | 0xaa);
        match if repeated { frame.first_byte & !8 } else { frame.first_byte } {
            flags @ 0x30..=0x3f => publish(reader, flags, v5).map(Packet::Publish),
            0x40 => ack(reader, AckKind::PubAck, v5),
            0x50 => ack(reader, AckKind::PubRec, v5),
            0x62 => ack(reader, AckKind::PubRel, v5),
            0x70 => ack(reader, AckKind::PubComp, v5),
            0x82 => subscribe(reader, v5).map(Packet::Subscribe),
            0xa2 => unsubscribe(reader, v5).map(Packet::Unsubscribe),
            0xc0 => reader.finish().map(|()| Packet::PingRequest),
            0xe0 => disconnect(reader, v5),
            other => Err(unexpected(other, v5)),
        }
    }
}

fn unexpected(first_byte: u8, v5: bool) -> Fault {
    match first_byte {
        // [MQTT-3.1.0-2]
        0x10 => Fault::protocol("a second CONNECT"),
        0x20 | 0x90 | 0xb0 | 0xd0 => {
            Fault::protocol(format!("only a server sends packets of type {}", first_byte >> 4))
        }
        0xf0 if v5 => Fault::protocol("AUTH without an authentication method"),
        // [MQTT-2.1.3-1]
        _ => Fault::malformed(format!("a packet starts with {first_byte:#04x}, a reserved type or reserved flags")),
    }
}

#[inline]
fn publish(mut reader: Reader<'_>, flags: u8, v5: bool) -> Result<Publish<'_>, Fault> {
    // [MQTT-3.3.1-4], [MQTT-3.3.1-2]
    let qos = Qos::from_number((flags >> 1) & 3).ok_or_else(|| Fault::malformed("PUBLISH has QoS 3"))?;
    if qos == Qos::AtMostOnce && flags & 8 != 0 {
        return Err(Fault::malformed("PUBLISH at QoS 0 has the DUP flag"));
    }
    let topic = reader.utf8("topic")?;
    let packet_id = if qos == Qos::AtMostOnce { 0 } else { reader.packet_id()? };
    let (mut topic_alias, mut expiry_interval, mut has_identifier, mut block) = (None, None, false, &[][..]);
    if v5 {
        const ALLOWED: u64 = TRAVELLING | set(&[MESSAGE_EXPIRY, TOPIC_ALIAS, SUBSCRIPTION_IDENTIFIER]);
        block = properties::read(&mut reader, ALLOWED, |id, value| match id {
            TOPIC_ALIAS => topic_alias = Some(value as u16),
            MESSAGE_EXPIRY => expiry_interval = Some(value),
            SUBSCRIPTION_IDENTIFIER => has_identifier = true,
            _ => (),
        })?;
    }
    // [MQTT-3.3.4-6]
    if has_identifier {
        return Err(Fault::protocol("a client's PUBLISH has a subscription identifier"));
    }
    if topic.is_empty() && topic_alias.is_none() {
        return Err(Fault::protocol("PUBLISH has an empty topic"));
    }
    let retain = flags & 1 != 0;
    Ok(Publish { topic, qos, retain, packet_id, topic_alias, expiry_interval, properties: block, payload: reader.0 })
}

#[inline]
fn ack(mut reader: Reader<'_>, kind: AckKind, v5: bool) -> Result<Packet<'static>, Fault> {
    let (packet_id, mut reason) = (reader.packet_id()?, Reason::SUCCESS);
    if v5 && !reader.is_empty() {
        let valid: &[u8] = match kind {
            AckKind::PubAck | AckKind::PubRec => &[0x00, 0x10, 0x80, 0x83, 0x87, 0x90, 0x91, 0x97, 0x99],
            AckKind::PubRel | AckKind::PubComp => &[0x00, 0x92],
        };
        reason = read_reason(&mut reader, valid)?;
        if !reader.is_empty() {
            properties::read(&mut reader, set(&[REASON_STRING]), |_, _| ())?;
        }
    }
    reader.finish().map(|()| Packet::Ack { kind, packet_id, reason })
}

fn read_reason(reader: &mut Reader<'_>, valid: &[u8]) -> Result<Reason, Fault> {
    match reader.byte("reason code")? {
        code if valid.contains(&code) => Ok(Reason(code)),
        code => Err(Fault::protocol(format!("the reason code {code:#04x} does not belong in this packet"))),
    }
}

fn subscribe(mut reader: Reader<'_>, v5: bool) -> Result<Subscribe, Fault> {
    let (packet_id, mut identifier, mut filters) = (reader.packet_id()?, None, Vec::new());
    if v5 {
        properties::read(&mut reader, set(&[SUBSCRIPTION_IDENTIFIER]), |_, value| {
            identifier = identifier.or(NonZeroU32::new(value));
        })?;
    }
    while !reader.is_empty() {
        let (filter, byte) = (read_filter(&mut reader, filters.len())?, reader.byte("subscription options")?);
        // [MQTT-3.8.3-5]
        if byte & if v5 { 0xc0 } else { 0xfc } != 0 {
            return Err(Fault::malformed("SUBSCRIBE sets reserved option bits"));
        }
        let options = SubscribeOptions::from_byte(byte, identifier);
        let options = options.ok_or_else(|| Fault::protocol("SUBSCRIBE asks for QoS 3 or retain handling 3"))?;
        // [MQTT-3.8.3-4]
        if options.delivery.no_local && crate::filter::is_shared(&filter) {
            return Err(Fault::protocol("a shared subscription cannot have No Local"));
        }
        filters.push((filter, options));
    }
    // [MQTT-3.8.3-2]
    if filters.is_empty() {
        Err(Fault::protocol("SUBSCRIBE has no filter"))
    } else {
        Ok(Subscribe { packet_id, filters })
    }
}

fn unsubscribe(mut reader: Reader<'_>, v5: bool) -> Result<Unsubscribe, Fault> {
    let (packet_id, mut filters) = (reader.packet_id()?, Vec::new());
    if v5 {
        properties::read(&mut reader, set(&[]), |_, _| ())?;
    }
    while !reader.is_empty() {
        filters.push(read_filter(&mut reader, filters.len())?);
    }
    // [MQTT-3.10.3-2]
    if filters.is_empty() {
        Err(Fault::protocol("UNSUBSCRIBE has no filter"))
    } else {
        Ok(Unsubscribe { packet_id, filters })
    }
}

fn read_filter(reader: &mut Reader<'_>, before: usize) -> Result<CompactString, Fault> {
    if before == MAX_FILTERS {
        return Err(Fault::new(Reason::QUOTA_EXCEEDED, format!("a packet has at most {MAX_FILTERS} filters")));
    }
    let filter = reader.string("filter")?;
    let checked = topic::check_filter(filter).and_then(|()| crate::filter::check_share(filter));
    checked.map(|()| filter.into()).map_err(|refusal| Fault::new(Reason::TOPIC_FILTER_INVALID, refusal.reason))
}

fn disconnect(mut reader: Reader<'_>, v5: bool) -> Result<Packet<'static>, Fault> {
    let (mut reason, mut session_expiry) = (Reason::SUCCESS, None);
    if v5 && !reader.is_empty() {
        let valid = [0x00, 0x04, 0x80, 0x81, 0x82, 0x83, 0x90, 0x93, 0x94, 0x95, 0x96, 0x97, 0x98, 0x99];
        reason = read_reason(&mut reader, &valid)?;
        if !reader.is_empty() {
            properties::read(&mut reader, set(&[SESSION_EXPIRY, REASON_STRING, SERVER_REFERENCE]), |id, value| {
                session_expiry = session_expiry.or((id == SESSION_EXPIRY).then_some(value));
            })?;
        }
    }
    reader.finish().map(|()| Packet::Disconnect { reason, session_expiry })
}
