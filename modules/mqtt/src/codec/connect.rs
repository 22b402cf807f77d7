//! The CONNECT packet.

use super::properties::{self, *};
use super::reader::Reader;
use super::{Fault, MAX_PACKET_SIZE, Reason, Version};
use messaging_core::bus::{Envelope, Message, Qos};
use messaging_core::clock::{self, Millis};
use messaging_core::{auth::Principal, topic};
use std::sync::Arc;

/// Mosquitto sets this bit of the protocol level on its bridges.
const BRIDGE_BIT: u8 = 0x80;

#[derive(Clone, Debug)]
pub struct Will {
    pub message: Envelope,
    /// Seconds between the loss of the connection and publishing.
    pub delay: u32,
    /// The message's expiry interval, which starts when it is published.
    pub lifetime: Option<u32>,
}

impl Will {
    pub fn publish_as(&self, sender: Arc<Principal>, now: Millis) -> Envelope {
        let expires_at = self.lifetime.map(|seconds| clock::after_seconds(now, seconds));
        Envelope::new(Message { expires_at, ..self.message.view() }, Some(sender))
    }
}

#[derive(Debug)]
pub struct Connect<'a> {
    pub version: Version,
    /// The client is another broker, which must not get its own messages back.
    pub is_bridge: bool,
    pub clean_start: bool,
    pub keep_alive: u16,
    pub client_id: &'a str,
    pub will: Option<Will>,
    pub user: Option<&'a str>,
    pub password: Option<&'a [u8]>,
    /// Seconds. MQTT 3 asks for no time or for ever.
    pub session_expiry: u32,
    pub receive_maximum: Option<u16>,
    pub max_packet_size: u32,
    pub topic_alias_maximum: u16,
    pub wants_problem_information: bool,
}

impl<'a> Connect<'a> {
    /// Reads the protocol's name and level, which decide how a fault in the rest is answered.
    pub fn version(body: &[u8]) -> Result<Version, Fault> {
        Ok(read_protocol(&mut Reader(body))?.0)
    }

    pub fn decode(body: &'a [u8]) -> Result<Self, Fault> {
        let mut reader = Reader(body);
        let (version, is_bridge) = read_protocol(&mut reader)?;
        let flags = reader.byte("flags")?;
        let flag = |bit: u8| flags & (1 << bit) != 0;
        let (clean_start, has_will, has_password, has_user) = (flag(1), flag(2), flag(6), flag(7));
        // [MQTT-3.1.2-3], [MQTT-3.1.2-11], [MQTT-3.1.2-13], and [MQTT-3.1.2-22] of 3.1.1
        if flag(0) {
            return Err(Fault::malformed("the reserved flag of CONNECT is set"));
        } else if !has_will && flags & 0b11_1000 != 0 {
            return Err(Fault::malformed("CONNECT has a will's QoS or retain flag but no will"));
        } else if has_password && !has_user && version != Version::V5 {
            return Err(Fault::malformed("CONNECT has a password but no user name"));
        }
        let mut connect = Connect {
            version,
            is_bridge,
            clean_start,
            keep_alive: reader.two_bytes("keep alive")?,
            client_id: "",
            will: None,
            user: None,
            password: None,
            session_expiry: if clean_start || version == Version::V5 { 0 } else { u32::MAX },
            receive_maximum: None,
            max_packet_size: MAX_PACKET_SIZE,
            topic_alias_maximum: 0,
            wants_problem_information: true,
        };
        if version == Version::V5 {
            connect.read_properties(&mut reader)?;
        }
        connect.client_id = reader.string("client identifier")?;
        connect.will = has_will.then(|| read_will(&mut reader, version, flags)).transpose()?;
        connect.user = has_user.then(|| reader.string("user name")).transpose()?;
        connect.password = has_password.then(|| reader.binary("password")).transpose()?;
        reader.finish()?;
        Ok(connect)
    }

    fn read_properties(&mut self, reader: &mut Reader<'_>) -> Result<(), Fault> {
        const ALLOWED: u64 = set(&[
            SESSION_EXPIRY,
            RECEIVE_MAXIMUM,
            MAXIMUM_PACKET_SIZE,
            TOPIC_ALIAS_MAXIMUM,
            REQUEST_RESPONSE_INFORMATION,
            REQUEST_PROBLEM_INFORMATION,
            AUTHENTICATION_METHOD,
            AUTHENTICATION_DATA,
        ]);
        let (mut has_method, mut has_data) = (false, false);
        properties::read(reader, ALLOWED, |id, value| match id {
            SESSION_EXPIRY => self.session_expiry = value,
            RECEIVE_MAXIMUM => self.receive_maximum = Some(value as u16),
            MAXIMUM_PACKET_SIZE => self.max_packet_size = value.min(MAX_PACKET_SIZE),
            TOPIC_ALIAS_MAXIMUM => self.topic_alias_maximum = value as u16,
            REQUEST_PROBLEM_INFORMATION => self.wants_problem_information = value == 1,
            AUTHENTICATION_METHOD => has_method = true,
            AUTHENTICATION_DATA => has_data = true,
            _ => (),
        })?;
        match (has_method, has_data) {
            // [MQTT-4.12.0-1]
            (true, _) => Err(Fault::new(Reason::BAD_AUTHENTICATION_METHOD, "log in with a password or a token")),
            (false, true) => Err(Fault::protocol("CONNECT has authentication data but no method")),
            (false, false) => Ok(()),
        }
    }
}

fn read_protocol(reader: &mut Reader<'_>) -> Result<(Version, bool), Fault> {
    let (name, level) = (reader.binary("protocol name")?, reader.byte("protocol level")?);
    let version = match (name, level & !BRIDGE_BIT) {
        (b"MQIsdp", 3) => Version::V31,
        (b"MQTT", 4) => Version::V311,
        (b"MQTT", 5) => Version::V5,
        // [MQTT-3.1.2-2]
        (b"MQTT" | b"MQIsdp", _) => {
            return Err(Fault::new(
                Reason::UNSUPPORTED_PROTOCOL_VERSION,
                format!("the protocol level {level} is unknown"),
            ));
        }
        _ => return Err(Fault::malformed("the protocol name is not MQTT")),
    };
    Ok((version, level & BRIDGE_BIT != 0))
}

fn read_will(reader: &mut Reader<'_>, version: Version, flags: u8) -> Result<Will, Fault> {
    let qos = Qos::from_number((flags >> 3) & 3).ok_or_else(|| Fault::malformed("the will's QoS is 3"))?;
    let (mut delay, mut lifetime, mut block) = (0, None, &[][..]);
    if version == Version::V5 {
        block = properties::read(reader, TRAVELLING | set(&[WILL_DELAY, MESSAGE_EXPIRY]), |id, value| match id {
            WILL_DELAY => delay = value,
            MESSAGE_EXPIRY => lifetime = Some(value),
            _ => (),
        })?;
    }
    let (topic, payload) = (reader.string("will topic")?, reader.binary("will payload")?);
    topic::check_name(topic).map_err(|cause| Fault::new(Reason::TOPIC_NAME_INVALID, format!("bad will: {cause}")))?;
    let properties = &travelling_properties(block);
    let message = Message { id: 0, topic, payload, properties, qos, retain: flags & 0x20 != 0, expires_at: None };
    Ok(Will { message: Envelope::new(message, None), delay, lifetime })
}
