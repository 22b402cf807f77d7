//! The `[mqtt]` table.

use crate::bridge;
use crate::codec::MAX_PACKET_SIZE;
use messaging_core::config::{Addresses, Size, Span};
use serde::Deserialize;
use std::collections::BTreeMap;
use std::num::{NonZeroU16, NonZeroU32};

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub(crate) listen: Addresses,
    max_packet_size: Size,
    pub(crate) max_keep_alive: Option<Span>,
    pub(crate) max_session_expiry: Span,
    pub(crate) max_backlog: Option<NonZeroU32>,
    pub(crate) max_subscriptions: NonZeroU32,
    pub(crate) max_in_flight: NonZeroU16,
    pub(crate) receive_maximum: NonZeroU16,
    pub(crate) connect_timeout: Span,
    pub(crate) statistics_interval: Span,
    pub(crate) bridges: BTreeMap<String, bridge::Config>,
}

impl Default for Config {
    fn default() -> Self {
        Config {
            listen: Addresses::loopback(1883),
            max_packet_size: Size::mib(16),
            max_keep_alive: None,
            max_session_expiry: Span::from_secs(30 * 24 * 3600),
            max_backlog: None,
            max_subscriptions: const { NonZeroU32::new(100_000).unwrap() },
            max_in_flight: const { NonZeroU16::new(1024).unwrap() },
            receive_maximum: const { NonZeroU16::new(1024).unwrap() },
            connect_timeout: Span::from_secs(10),
            statistics_interval: Span::from_secs(10),
            bridges: BTreeMap::new(),
        }
    }
}

impl Config {
    pub(crate) fn max_packet_size(&self) -> usize {
        self.max_packet_size.bytes().min(MAX_PACKET_SIZE as usize)
    }
}
