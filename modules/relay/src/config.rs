//! The `[relay]` table.

use messaging_core::config::{Addresses, Networks, Review, Span, one_of};
use serde::{Deserialize, Deserializer};
use std::net::IpAddr;
use std::num::NonZeroU32;

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub(crate) source: Door,
    pub(crate) clients: Door,
    /// Whether the stream goes on with the next source.
    #[serde(rename = "on_source_close", deserialize_with = "resumes")]
    pub(crate) resumes: bool,
    pub(crate) skip_gap_after: Option<Span>,
    pub(crate) max_waiting_events: NonZeroU32,
    pub(crate) max_edges: NonZeroU32,
}

impl Default for Config {
    fn default() -> Self {
        Config {
            source: Door::default(),
            clients: Door::default(),
            resumes: false,
            skip_gap_after: None,
            max_waiting_events: const { NonZeroU32::new(1_000_000).unwrap() },
            max_edges: const { NonZeroU32::new(10_000_000).unwrap() },
        }
    }
}

fn resumes<'de, D: Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
    one_of(deserializer, &[("reset", false), ("resume", true)])
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Door {
    pub listen: Addresses,
    allowed_networks: Networks,
}

impl Door {
    /// Without a list, only this machine is let in.
    pub fn admits(&self, address: IpAddr) -> bool {
        self.allowed_networks.contains(address)
            || (self.allowed_networks.is_empty() && address.to_canonical().is_loopback())
    }
}

impl Config {
    pub(crate) fn check(&self, review: &Review<'_>) -> anyhow::Result<()> {
        for (name, door) in [("source", &self.source), ("clients", &self.clients)] {
            let open = door.listen.0.iter().find(|address| !address.socket.ip().is_loopback());
            if let Some(address) = open.filter(|_| door.allowed_networks.is_empty()) {
                let cause = format!(
                    "the protocol has no login, so {address} needs `{name}.allowed_networks`, such as [\"10.0.0.0/8\"]"
                );
                return Err(review.error(&[name, "listen"], cause));
            }
        }
        Ok(())
    }
}
