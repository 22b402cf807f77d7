//! The `[queue]` table.

use crate::address::{Address, Kind};
use crate::settings::{Changes, Settings};
use messaging_core::bus::{Entry, FilterMap, Options, STATISTICS_PREFIX};
use messaging_core::config::{Addresses, Size, Span};
use messaging_core::{Refusal, topic};
use serde::Deserialize;
use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::sync::Arc;

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub(crate) line: Line,
    pub(crate) sqs: Sqs,
    pub(crate) mailbox_limit: NonZeroU32,
    pub(crate) post_ttl: Span,
    pub(crate) max_post_ttl: Span,
    pub(crate) max_queues: NonZeroU32,
    pub(crate) queues: BTreeMap<Name, Declared>,
}

impl Config {
    /// The queues that take messages from the bus.
    pub(crate) fn sources(&self) -> Arc<FilterMap<Address>> {
        let mut sources = FilterMap::default();
        for (key, (name, declared)) in (0..).zip(&self.queues) {
            for filter in &declared.from {
                sources.insert(&filter.0, Entry { key, options: Options::default(), value: name.0.clone() });
            }
        }
        Arc::new(sources)
    }
}

impl Default for Config {
    fn default() -> Self {
        Config {
            line: Line::default(),
            sqs: Sqs::default(),
            mailbox_limit: const { NonZeroU32::new(1000).unwrap() },
            post_ttl: Span::from_secs(24 * 3600),
            max_post_ttl: Span::from_secs(30 * 24 * 3600),
            max_queues: const { NonZeroU32::new(100_000).unwrap() },
            queues: BTreeMap::new(),
        }
    }
}

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Line {
    pub listen: Addresses,
    pub max_line_size: Size,
}

impl Default for Line {
    fn default() -> Self {
        Line { listen: Addresses::default(), max_line_size: Size::mib(1) }
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sqs {
    pub listen: Addresses,
}

#[derive(Debug, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(try_from = "String")]
pub struct Name(pub Address);

impl TryFrom<String> for Name {
    type Error = Refusal;

    fn try_from(name: String) -> Result<Self, Refusal> {
        Address::new(Kind::Queue, &name).map(Name)
    }
}

/// A filter whose messages become jobs.
#[derive(Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Source(pub String);

impl TryFrom<String> for Source {
    type Error = Refusal;

    fn try_from(filter: String) -> Result<Self, Refusal> {
        topic::check_filter(&filter)?;
        match topic::split_level(&filter).0 {
            first if [Kind::Queue.prefix(), Kind::Mailbox.prefix(), STATISTICS_PREFIX, "$share"].contains(&first) => {
                Err(Refusal::invalid(format!("`from` cannot take messages under {first}")))
            }
            _ => Ok(Source(filter)),
        }
    }
}

/// A `[queue.queues.NAME]` table.
#[derive(Debug, Deserialize)]
#[serde(try_from = "Keys")]
pub struct Declared {
    pub from: Vec<Source>,
    pub settings: Settings,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Keys {
    from: Vec<Source>,
    lease: Option<Span>,
    /// 0 for no limit, since TOML has no null.
    max_attempts: Option<u32>,
    backoff: Option<Span>,
    max_backoff: Option<Span>,
    delay: Option<Span>,
    max_length: Option<NonZeroU32>,
    lifetime: Option<Span>,
    deduplication_window: Option<Span>,
}

impl TryFrom<Keys> for Declared {
    type Error = Refusal;

    fn try_from(keys: Keys) -> Result<Self, Refusal> {
        let (mut settings, seconds) = (Settings::default(), |span: Option<Span>| span.map(|span| span.0.as_secs_f64()));
        let changes = Changes {
            lease: seconds(keys.lease),
            max_attempts: keys.max_attempts.map(|limit| (limit > 0).then_some(limit)),
            backoff: seconds(keys.backoff),
            max_backoff: seconds(keys.max_backoff),
            delay: seconds(keys.delay),
            max_length: Some(keys.max_length.map(u32::from)),
            lifetime: Some(seconds(keys.lifetime)),
            deduplication_window: seconds(keys.deduplication_window),
        };
        changes.apply(&mut settings).map(|()| Declared { from: keys.from, settings })
    }
}
