//! A message's typed attributes, and their checksum.

use super::error::{Name, Result};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use md5::{Digest, Md5};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

pub const MAX_ATTRIBUTES: usize = 10;

pub type MessageAttributes = BTreeMap<String, Attribute>;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Attribute {
    data_type: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub string_value: Option<String>,
    /// In Base64.
    #[serde(skip_serializing_if = "Option::is_none")]
    binary_value: Option<String>,
}

/// What a job keeps for SQS receivers.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SqsDetails {
    pub attributes: MessageAttributes,
    pub deduplication_id: Option<String>,
    /// A group id that does not order.
    pub tenant: Option<String>,
    pub trace_header: Option<String>,
}

impl SqsDetails {
    pub fn text_attributes(&self) -> impl Iterator<Item = (&str, &str)> {
        self.attributes.iter().filter_map(|(name, attribute)| Some((name.as_str(), attribute.string_value.as_deref()?)))
    }
}

impl Attribute {
    pub fn text(value: &str) -> Self {
        Attribute { data_type: "String".into(), string_value: Some(value.into()), binary_value: None }
    }

    /// The byte that stands for how it travels, and its value.
    fn value(&self) -> Option<(u8, Vec<u8>)> {
        match (self.data_type.split('.').next()?, &self.string_value, &self.binary_value) {
            ("String" | "Number", Some(text), None) => Some((1, text.clone().into())),
            ("Binary", None, Some(encoded)) => Some((2, STANDARD.decode(encoded).ok()?)),
            _ => None,
        }
    }
}

/// Whether SQS can carry the text: it takes the characters that XML does.
pub fn is_allowed(text: &str) -> bool {
    let suspect = text.bytes().fold(false, |any, byte| any | (byte < b' ') | (byte == 0xef));
    !suspect || text.chars().all(|c| matches!(c, '\t' | '\n' | '\r' | ' '..='\u{fffd}' | '\u{10000}'..))
}

pub fn is_attribute_name(name: &str) -> bool {
    let lower = name.to_ascii_lowercase();
    let is_part = |part: &str| {
        !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_'))
    };
    name.len() <= 256 && name.split('.').all(is_part) && !lower.starts_with("aws.") && !lower.starts_with("amazon.")
}

/// Returns what they add to the message's size.
pub fn check(attributes: &MessageAttributes) -> Result<usize> {
    if attributes.len() > MAX_ATTRIBUTES {
        return Err(Name::InvalidParameterValue.because(format!("a message has at most {MAX_ATTRIBUTES} attributes")));
    }
    let size = |(name, attribute): (&String, &Attribute)| {
        let (text, value) =
            (attribute.string_value.as_deref().unwrap_or_default(), attribute.value().unwrap_or_default().1);
        let cause = if !is_attribute_name(name) {
            "needs a name of up to 256 letters, digits, - _ and single inner dots, which does not start with AWS. or Amazon."
        } else if value.is_empty() || attribute.data_type.len() > 256 {
            "needs the type String or Number with a StringValue, or Binary with a BinaryValue, and that must not be empty"
        } else if attribute.data_type.starts_with("Number") && !text.parse::<f64>().is_ok_and(f64::is_finite) {
            "is no number"
        } else if !is_allowed(text) {
            "has a character that SQS does not allow"
        } else {
            return Ok(name.len() + attribute.data_type.len() + value.len());
        };
        Err(Name::InvalidParameterValue.because(format!("the message attribute {name:?} {cause}")))
    };
    attributes.iter().map(size).sum()
}

pub fn body_checksum(body: &str) -> String {
    hex::encode(Md5::digest(body))
}

/// `None` if there are none.
pub fn checksum(attributes: &MessageAttributes) -> Option<String> {
    let sized = |hash: Md5, bytes: &[u8]| hash.chain_update((bytes.len() as u32).to_be_bytes()).chain_update(bytes);
    let hash = attributes.iter().fold(Md5::new(), |hash, (name, attribute)| {
        let (transport, value) = attribute.value().unwrap_or_default();
        sized(sized(sized(hash, name.as_bytes()), attribute.data_type.as_bytes()).chain_update([transport]), &value)
    });
    (!attributes.is_empty()).then(|| hex::encode(hash.finalize()))
}
