//! How a queue treats its jobs.

use messaging_core::Refusal;
use messaging_core::clock::Millis;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

pub const SECOND: Millis = 1000;
pub const DAY: Millis = 24 * 3600 * SECOND;
pub const MAX_LEASE: Millis = 7 * DAY;
/// The bound on every other duration.
pub const MAX_DURATION: Millis = 3650 * DAY;

/// Stored as JSON.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    pub lease: Millis,
    pub max_attempts: Option<i64>,
    /// The wait before the second attempt. It doubles with each further one.
    pub backoff: Millis,
    pub max_backoff: Millis,
    pub delay: Millis,
    pub max_length: Option<i64>,
    pub lifetime: Option<Millis>,
    pub deduplication_window: Millis,
    /// A queue that takes the dead jobs, in place of this one's own list.
    pub dead_letter_queue: Option<String>,
    pub sqs: SqsSettings,
}

/// What only SQS clients see.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct SqsSettings {
    /// A standard queue made over SQS, where a group id does not order.
    pub ignores_groups: bool,
    pub attributes: BTreeMap<String, String>,
    pub tags: BTreeMap<String, String>,
}

impl Default for Settings {
    fn default() -> Self {
        Settings {
            lease: 30 * SECOND,
            max_attempts: Some(5),
            backoff: SECOND,
            max_backoff: 600 * SECOND,
            delay: 0,
            max_length: None,
            lifetime: None,
            deduplication_window: DAY,
            dead_letter_queue: None,
            sqs: SqsSettings::default(),
        }
    }
}

impl Settings {
    /// Mail is never given up, and comes back at once, so that it stays first in, first out.
    pub fn for_mailbox() -> Self {
        Settings { max_attempts: None, backoff: 0, ..Settings::default() }
    }

    /// The wait after this many failed attempts.
    pub fn backoff_after(&self, attempts: i64) -> Millis {
        self.backoff.saturating_mul(1 << (attempts - 1).clamp(0, 40)).min(self.max_backoff)
    }
}

/// Seconds as a user gave them for `name`, if they are from `least` to `most` milliseconds.
pub fn milliseconds(name: &str, seconds: f64, least: Millis, most: Millis) -> Result<Millis, Refusal> {
    let value = (seconds * 1000.0).round();
    if seconds >= 0.0 && (least as f64..=most as f64).contains(&value) {
        return Ok(value as Millis);
    }
    Err(Refusal::invalid(format!(
        "`{name}` is {seconds}, and must be from {} to {} seconds",
        self::seconds(least),
        self::seconds(most)
    )))
}

/// Whole seconds print without a fraction.
pub fn seconds(value: Millis) -> serde_json::Value {
    if value % SECOND == 0 { (value / SECOND).into() } else { (value as f64 / 1000.0).into() }
}

/// Changes to settings, in seconds. `None` leaves one as it is, and `Some(None)` lifts a limit.
#[derive(Default, Deserialize, utoipa::ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = QueueSettings)]
pub struct Changes {
    /// How long a taken job is its worker's. 30 by default.
    pub lease: Option<f64>,
    /// How often a job is taken before it is dead. 5 by default; null for no limit.
    #[serde(default, deserialize_with = "messaging_core::http::present")]
    #[schema(value_type = Option<u32>)]
    pub max_attempts: Option<Option<u32>>,
    /// The wait before the second attempt; it doubles with each further one. 1 by default.
    pub backoff: Option<f64>,
    /// 600 by default.
    pub max_backoff: Option<f64>,
    /// The delay of jobs that name none.
    pub delay: Option<f64>,
    /// The most jobs; null, the default, for no limit.
    #[serde(default, deserialize_with = "messaging_core::http::present")]
    #[schema(value_type = Option<u32>)]
    pub max_length: Option<Option<u32>>,
    /// The age at which a job is deleted; null, the default, for never.
    #[serde(default, deserialize_with = "messaging_core::http::present")]
    #[schema(value_type = Option<f64>)]
    pub lifetime: Option<Option<f64>>,
    /// How long an idempotency key is remembered. A day by default.
    pub deduplication_window: Option<f64>,
}

impl Changes {
    pub fn apply(&self, settings: &mut Settings) -> Result<(), Refusal> {
        for (name, given, least, most, setting) in [
            ("lease", self.lease, 1, MAX_LEASE, &mut settings.lease),
            ("backoff", self.backoff, 0, MAX_DURATION, &mut settings.backoff),
            ("max_backoff", self.max_backoff, 0, MAX_DURATION, &mut settings.max_backoff),
            ("delay", self.delay, 0, MAX_DURATION, &mut settings.delay),
            ("deduplication_window", self.deduplication_window, 1, MAX_DURATION, &mut settings.deduplication_window),
        ] {
            *setting = given.map_or(Ok(*setting), |seconds| milliseconds(name, seconds, least, most))?;
        }
        for (name, given, setting) in [
            ("max_attempts", self.max_attempts, &mut settings.max_attempts),
            ("max_length", self.max_length, &mut settings.max_length),
        ] {
            match given {
                Some(Some(0)) => {
                    return Err(Refusal::invalid(format!("`{name}` must be at least 1, or null for no limit")));
                }
                Some(limit) => *setting = limit.map(i64::from),
                None => (),
            }
        }
        if let Some(lifetime) = self.lifetime {
            settings.lifetime =
                lifetime.map(|seconds| milliseconds("lifetime", seconds, 1, MAX_DURATION)).transpose()?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn backoff_doubles_up_to_its_bound() {
        let waits = [1, 2, 3, 10, 11, 5000].map(|attempts| Settings::default().backoff_after(attempts));
        assert_eq!(waits, [1000, 2000, 4000, 512_000, 600_000, 600_000]);
    }

    #[test]
    fn bad_seconds_are_named() {
        for bad in [-0.0001, 61.0, f64::NAN, f64::INFINITY] {
            assert!(milliseconds("wait", bad, 0, 60_000).unwrap_err().reason.ends_with("must be from 0 to 60 seconds"));
        }
        assert_eq!(milliseconds("wait", 0.25, 0, 60_000), Ok(250));
    }
}
