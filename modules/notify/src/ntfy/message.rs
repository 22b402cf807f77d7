//! A message as ntfy's clients read it.

use super::actions::Action;
use messaging_core::auth::random_bytes;
use serde::{Deserialize, Serialize};

pub const ID_LENGTH: usize = 12;
const DIGITS: &[u8; 62] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";

/// Clients have a closed list of these.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    Open,
    Keepalive,
    #[default]
    Message,
    MessageClear,
    MessageDelete,
    PollRequest,
}

pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Message {
    pub id: String,
    #[serde(skip_serializing_if = "is_default")]
    pub sequence_id: String,
    /// Times are in seconds.
    pub time: i64,
    #[serde(skip_serializing_if = "is_default")]
    pub expires: i64,
    pub event: Event,
    pub topic: String,
    #[serde(skip_serializing_if = "is_default")]
    pub title: String,
    #[serde(skip_serializing_if = "is_default")]
    pub message: String,
    #[serde(skip_serializing_if = "is_default")]
    pub priority: u8,
    #[serde(skip_serializing_if = "is_default")]
    pub tags: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub click: String,
    #[serde(skip_serializing_if = "is_default")]
    pub icon: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub actions: Vec<Action>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attachment: Option<Attachment>,
    #[serde(skip_serializing_if = "is_default")]
    pub poll_id: String,
    #[serde(skip_serializing_if = "is_default")]
    pub content_type: String,
    #[serde(skip_serializing_if = "is_default")]
    pub encoding: String,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Attachment {
    pub name: String,
    #[serde(rename = "type", skip_serializing_if = "is_default")]
    pub media_type: String,
    #[serde(skip_serializing_if = "is_default")]
    pub size: usize,
    #[serde(skip_serializing_if = "is_default")]
    pub expires: i64,
    pub url: String,
}

pub fn random_word<const N: usize>() -> String {
    random_bytes::<N>().iter().map(|&byte| char::from(DIGITS[usize::from(byte) % DIGITS.len()])).collect()
}

/// It sorts as its number does, so that new ones go to the end of their index. The random rest keeps it apart from
/// those that a phone has from another installation.
pub fn id_of(number: i64) -> String {
    let digit = |place: u32| char::from(DIGITS[(number / 62i64.pow(place) % 62) as usize]);
    String::from_iter((0..8).rev().map(digit)) + &random_word::<4>()
}
