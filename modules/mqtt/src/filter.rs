//! What the broker reads out of a filter: whether it is shared, and whether a backlog can hold its messages.

use messaging_core::bus::EVENTS_PREFIX;
use messaging_core::{Refusal, topic};

const SHARE_PREFIX: &str = "$share/";

pub fn is_shared(filter: &str) -> bool {
    filter.starts_with(SHARE_PREFIX)
}

/// [MQTT-4.8.2-1], [MQTT-4.8.2-2]
pub fn check_share(filter: &str) -> Result<(), Refusal> {
    match filter.strip_prefix(SHARE_PREFIX).map(topic::split_level) {
        None => Ok(()),
        Some((name, Some(rest))) if !name.is_empty() && !topic::has_wildcard(name) && !rest.is_empty() => Ok(()),
        Some(_) => Err(Refusal::invalid("a shared subscription is written $share/NAME/FILTER")),
    }
}

/// A checked filter without any `$share/NAME/` in front.
pub fn topics(filter: &str) -> &str {
    filter.strip_prefix(SHARE_PREFIX).and_then(|rest| topic::split_level(rest).1).unwrap_or(filter)
}

/// How many subscriptions a filter counts as. A long one, or a deep one in the trie, takes the memory of several.
pub fn weight(filter: &str) -> u32 {
    let levels = if topic::has_wildcard(filter) { filter.split('/').count() } else { 0 };
    (1 + levels / 10 + filter.len() / 512) as u32
}

/// Whether backlogs take copies under this topic or filter. What another module owns stays with that module.
#[inline]
pub fn is_keepable(topic: &str) -> bool {
    topic::is_plain(topic) || topic::split_level(topic).0 == EVENTS_PREFIX
}
