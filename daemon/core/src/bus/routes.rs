//! The routing table: live subscribers, the owners of `$` prefixes, and what keepers want.

use super::{FilterMap, Matched, Message, Owner, Qos};
use crate::auth::{Action, Principal};
use crate::{Refusal, topic};
use std::any::TypeId;
use std::collections::BTreeSet;
use std::sync::Arc;

/// Takes live messages, on the publisher's task.
pub trait Subscriber: Send + Sync {
    /// Whose rights apply. `None` for a subscriber that checks rights itself.
    fn principal(&self) -> Option<&Principal>;

    /// Copies out a run of messages that share a topic. It must not wait, nor call the bus.
    fn deliver(&self, messages: &[Message<'_>], matched: &Matched);
}

/// Tells publishers, outside the writer, which messages a keeper wants.
pub trait Interest: Send + Sync {
    /// The answer may depend on the topic, the QoS and the retain flag only. It must not wait, nor call the bus.
    fn keeps(&self, message: &Message<'_>) -> bool;

    /// What it holds for clients' subscriptions, which counts against `limits.all_subscriptions`.
    fn bytes(&self) -> usize {
        0
    }
}

impl<T: Send + Sync> Interest for FilterMap<T> {
    fn keeps(&self, message: &Message<'_>) -> bool {
        self.any(message.topic, |_| true)
    }
}

struct Prefix {
    name: &'static str,
    owner: Arc<dyn Owner>,
    keeper: TypeId,
    /// The filters and keys of the live subscriptions under it, and how often those have changed.
    subscriptions: BTreeSet<(String, i64)>,
    version: u64,
}

#[derive(Default)]
pub struct Routes {
    pub(super) live: FilterMap<Arc<dyn Subscriber>>,
    /// The prefixes of all modules, also of those that are switched off.
    pub(crate) reserved: Vec<&'static str>,
    prefixes: Vec<Prefix>,
    pub(super) interests: Vec<(&'static str, Arc<dyn Interest>)>,
    spread: Option<Spread>,
}

/// In a cluster: the filters and keys of the subscriptions that want other nodes' messages, and who hears when a filter
/// comes into use or goes out of it.
struct Spread {
    subscriptions: BTreeSet<(String, i64)>,
    tell: Box<FilterWatcher>,
}

type FilterWatcher = dyn Fn(&str, bool) + Send + Sync;

impl Routes {
    pub(crate) fn add_owner(&mut self, name: &'static str, owner: Arc<dyn Owner>, keeper: TypeId) {
        assert!(self.reserved.contains(&name) && self.prefix(name).is_none(), "{name} cannot be owned");
        self.prefixes.push(Prefix { name, owner, keeper, subscriptions: BTreeSet::new(), version: 0 });
    }

    fn prefix(&self, topic: &str) -> Option<&Prefix> {
        if topic::is_plain(topic) {
            return None;
        }
        let (first, _) = topic::split_level(topic);
        self.prefixes.iter().find(|prefix| prefix.name == first)
    }

    pub(crate) fn spread(&mut self, tell: impl Fn(&str, bool) + Send + Sync + 'static) {
        self.spread = Some(Spread { subscriptions: BTreeSet::new(), tell: Box::new(tell) });
    }

    #[inline]
    pub(super) fn is_spread(&self) -> bool {
        self.spread.is_some()
    }

    pub(super) fn list(&mut self, filter: &str, key: i64, exists: bool) {
        if let Some(Spread { subscriptions, tell }) = self.spread.as_mut().filter(|_| key > 0) {
            set_member(subscriptions, filter, key, exists);
            tell(filter, subscriptions.range((filter.to_owned(), 0)..).next().is_some_and(|(next, _)| next == filter));
        }
        let first = topic::split_level(filter).0;
        if let Some(Prefix { subscriptions, version, .. }) =
            self.prefixes.iter_mut().find(|prefix| prefix.name == first)
        {
            *version += u64::from(set_member(subscriptions, filter, key, exists));
        }
    }

    /// The filter of each live subscription under an owner's prefix, and a number that changes when they do.
    pub fn filters_under(&self, prefix: &str) -> (u64, impl Iterator<Item = &str>) {
        let prefix = self.prefix(prefix);
        (
            prefix.map_or(0, |prefix| prefix.version),
            prefix.into_iter().flat_map(|prefix| &prefix.subscriptions).map(|(filter, _)| filter.as_str()),
        )
    }

    /// The owner of the prefix that a topic or filter is under.
    pub fn owner_of(&self, topic: &str) -> Option<Arc<dyn Owner>> {
        self.prefix(topic).map(|prefix| prefix.owner.clone())
    }

    /// Whether a publish to this topic is meant for a module.
    pub fn is_request(&self, topic: &str) -> bool {
        self.reserved.contains(&topic::split_level(topic).0)
    }

    pub(crate) fn keeper_of(&self, topic: &str) -> Option<TypeId> {
        self.prefix(topic).map(|prefix| prefix.keeper)
    }

    /// Whether the reader's roles, and the topic's owner if it has one, let them read it.
    pub fn may_read(&self, reader: &Principal, topic: &str) -> bool {
        reader.may(Action::Subscribe, topic) && self.prefix(topic).is_none_or(|p| p.owner.may_read(reader, topic))
    }

    pub(super) fn bytes(&self) -> usize {
        self.live.bytes() + self.interests.iter().map(|(_, interest)| interest.bytes()).sum::<usize>()
    }

    pub fn has_live_subscriber(&self, topic: &str) -> bool {
        self.live.any(topic, |_| true)
    }

    pub fn check_publish(&self, sender: Option<&Principal>, message: &Message<'_>) -> Result<(), Refusal> {
        let topic = message.topic;
        topic::check_name(topic)?;
        if let Some(sender) = sender {
            sender.check(Action::Publish, topic)?;
        }
        if topic::is_plain(topic) {
            return if message.retain { topic::check_storable(topic, "a retained topic") } else { Ok(()) };
        }
        match self.prefix(topic) {
            None => {
                Err(Refusal::forbidden(format!("no module takes messages under {:?}", topic::split_level(topic).0)))
            }
            Some(_) if message.retain => Err(Refusal::invalid("a message under a $ prefix cannot be retained")),
            Some(_) => Ok(()),
        }
    }

    /// Refuses a filter that is malformed or can match nothing that the reader may read.
    pub fn check_subscribe(reader: &Principal, filter: &str) -> Result<(), Refusal> {
        topic::check_filter(filter)?;
        reader.check_reach(Action::Subscribe, filter)
    }

    /// Whether somebody keeps this message, which is not a request to an owner.
    pub(crate) fn is_kept(&self, message: &Message<'_>) -> bool {
        // Only the store gets a message to other nodes without fail.
        message.retain
            || (self.is_spread() && message.qos > Qos::AtMostOnce)
            || self.interests.iter().any(|(_, interest)| interest.keeps(message))
    }

    /// Whether storing the message needs space. Clearing a retained value frees some, so it is always let through.
    pub(crate) fn takes_room(&self, message: &Message<'_>) -> bool {
        !(message.retain && message.payload.is_empty()) && self.is_kept(message)
    }
}

/// Returns whether that changed anything.
fn set_member(subscriptions: &mut BTreeSet<(String, i64)>, filter: &str, key: i64, exists: bool) -> bool {
    let subscription = (filter.to_owned(), key);
    if exists { subscriptions.insert(subscription) } else { subscriptions.remove(&subscription) }
}
