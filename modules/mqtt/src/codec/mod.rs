//! The wire format of MQTT 3.1, 3.1.1 and 5.0, as a server reads and writes it. Decoding only slices.

mod connect;
mod decode;
pub mod encode;
mod properties;
mod reader;
#[cfg(test)]
mod tests;

pub use connect::{Connect, Will};
pub use decode::{AckKind, Frame, Packet, Publish, Subscribe, SubscribeOptions, Unsubscribe};
pub use properties::travelling_properties;

use messaging_core::{Refusal, RefusalKind};
use std::borrow::Cow;

/// The largest packet that the protocol can express.
pub const MAX_PACKET_SIZE: u32 = 268_435_455 + 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    V31,
    V311,
    V5,
}

impl Version {
    pub fn name(self) -> &'static str {
        match self {
            Version::V31 => "3.1",
            Version::V311 => "3.1.1",
            Version::V5 => "5.0",
        }
    }
}

/// A reason code of MQTT 5.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reason(pub u8);

impl Reason {
    pub const SUCCESS: Self = Reason(0x00);
    pub const NO_SUBSCRIPTION_EXISTED: Self = Reason(0x11);
    pub const UNSPECIFIED_ERROR: Self = Reason(0x80);
    pub const MALFORMED_PACKET: Self = Reason(0x81);
    pub const PROTOCOL_ERROR: Self = Reason(0x82);
    pub const IMPLEMENTATION_SPECIFIC_ERROR: Self = Reason(0x83);
    pub const UNSUPPORTED_PROTOCOL_VERSION: Self = Reason(0x84);
    pub const CLIENT_IDENTIFIER_NOT_VALID: Self = Reason(0x85);
    pub const BAD_USER_NAME_OR_PASSWORD: Self = Reason(0x86);
    pub const NOT_AUTHORIZED: Self = Reason(0x87);
    pub const SERVER_UNAVAILABLE: Self = Reason(0x88);
    pub const SERVER_SHUTTING_DOWN: Self = Reason(0x8b);
    pub const BAD_AUTHENTICATION_METHOD: Self = Reason(0x8c);
    pub const KEEP_ALIVE_TIMEOUT: Self = Reason(0x8d);
    pub const SESSION_TAKEN_OVER: Self = Reason(0x8e);
    pub const TOPIC_FILTER_INVALID: Self = Reason(0x8f);
    pub const TOPIC_NAME_INVALID: Self = Reason(0x90);
    pub const PACKET_IDENTIFIER_NOT_FOUND: Self = Reason(0x92);
    pub const RECEIVE_MAXIMUM_EXCEEDED: Self = Reason(0x93);
    pub const TOPIC_ALIAS_INVALID: Self = Reason(0x94);
    pub const PACKET_TOO_LARGE: Self = Reason(0x95);
    pub const QUOTA_EXCEEDED: Self = Reason(0x97);
    pub const ADMINISTRATIVE_ACTION: Self = Reason(0x98);
    pub const SHARED_SUBSCRIPTIONS_NOT_SUPPORTED: Self = Reason(0x9e);
    pub const CONNECTION_RATE_EXCEEDED: Self = Reason(0x9f);

    pub fn is_error(self) -> bool {
        self.0 >= 0x80
    }
}

/// Something that went wrong, with its code on the wire and the cause in plain words.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault(Box<(Reason, Cow<'static, str>)>);

impl Fault {
    #[cold]
    pub fn new(reason: Reason, cause: impl Into<Cow<'static, str>>) -> Self {
        Fault(Box::new((reason, cause.into())))
    }

    pub fn malformed(cause: impl Into<Cow<'static, str>>) -> Self {
        Fault::new(Reason::MALFORMED_PACKET, cause)
    }

    pub fn protocol(cause: impl Into<Cow<'static, str>>) -> Self {
        Fault::new(Reason::PROTOCOL_ERROR, cause)
    }

    pub fn reason(&self) -> Reason {
        self.0.0
    }

    pub fn cause(&self) -> &str {
        &self.0.1
    }
}

impl From<Refusal> for Fault {
    /// Only codes that are valid in CONNACK, PUBACK, SUBACK and DISCONNECT alike.
    fn from(refusal: Refusal) -> Self {
        let reason = match refusal.kind {
            RefusalKind::Forbidden => Reason::NOT_AUTHORIZED,
            RefusalKind::Full | RefusalKind::DiskFull | RefusalKind::TooLarge => Reason::QUOTA_EXCEEDED,
            RefusalKind::Invalid | RefusalKind::NotFound | RefusalKind::Conflict => {
                Reason::IMPLEMENTATION_SPECIFIC_ERROR
            }
        };
        Fault::new(reason, refusal.reason)
    }
}

impl From<messaging_core::Error> for Fault {
    fn from(error: messaging_core::Error) -> Self {
        match error {
            messaging_core::Error::Refused(refusal) => refusal.into(),
            failure => Fault::new(Reason::UNSPECIFIED_ERROR, failure.to_string()),
        }
    }
}
