//! Subscriptions by filter: a hash table for exact filters and a trie for those with wildcards.
//!
//! There is an entry for every offline session, so entries are kept small.

use super::Qos;
use crate::topic;
use compact_str::CompactString;
use foldhash::fast::RandomState;
use hashbrown::HashTable;
use smallvec::SmallVec;
use std::hash::BuildHasher;
use std::num::NonZeroU32;

/// How a subscriber wants the messages of one filter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Options {
    pub qos: Qos,
    /// Leave out the subscriber's own messages.
    pub no_local: bool,
    pub retain_as_published: bool,
    pub identifier: Option<NonZeroU32>,
}

/// How a subscriber wants one topic: the options of all its matching filters together.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Matched {
    pub qos: Qos,
    pub retain_as_published: bool,
    pub identifiers: SmallVec<[u32; 4]>,
}

impl From<Options> for Matched {
    fn from(options: Options) -> Self {
        let mut matched = Matched::default();
        matched.add(options);
        matched
    }
}

impl Matched {
    /// [MQTT-3.3.4-2], [MQTT-3.3.4-4]
    fn add(&mut self, options: Options) {
        self.qos = self.qos.max(options.qos);
        self.retain_as_published |= options.retain_as_published;
        if let Some(identifier) = options.identifier {
            self.identifiers.push(identifier.get());
        }
    }
}

pub struct Entry<T> {
    /// Who subscribes. A filter has one entry per key.
    pub key: i64,
    pub options: Options,
    pub value: T,
}

/// Sorted by key.
type Entries<T> = SmallVec<[Entry<T>; 1]>;

/// Each subscriber that matches a topic, once.
pub type Matches<'a, T> = SmallVec<[(&'a Entry<T>, Matched); 2]>;

/// Values by name. They are boxed because most slots of a large table are empty.
struct Table<V> {
    slots: HashTable<Box<(CompactString, V)>>,
    /// The [`mark`] of every name since it was last empty. Most misses show here, without a hash.
    marks: u64,
}

fn mark(name: &str) -> u64 {
    1 << ((usize::from(name.bytes().next().unwrap_or_default()) + 7 * name.len()) % 64)
}

impl<V> Default for Table<V> {
    fn default() -> Self {
        Table { slots: HashTable::new(), marks: 0 }
    }
}

impl<V: Default> Table<V> {
    #[inline]
    fn get(&self, hasher: &RandomState, name: &str) -> Option<&V> {
        if self.marks & mark(name) == 0 {
            return None;
        }
        self.slots.find(hasher.hash_one(name), |slot| slot.0 == name).map(|slot| &slot.1)
    }

    fn get_or_add(&mut self, hasher: &RandomState, name: &str) -> &mut V {
        self.marks |= mark(name);
        let entry = self.slots.entry(hasher.hash_one(name), |slot| slot.0 == name, |slot| hasher.hash_one(&*slot.0));
        &mut entry.or_insert_with(|| Box::new((name.into(), V::default()))).into_mut().1
    }

    /// Changes a value, and removes it if `change` says that it is now empty.
    fn prune(&mut self, hasher: &RandomState, name: &str, change: impl FnOnce(&mut V) -> bool) {
        let Ok(mut slot) = self.slots.find_entry(hasher.hash_one(name), |slot| slot.0 == name) else { return };
        if change(&mut slot.get_mut().1) {
            slot.remove();
            self.marks *= u64::from(!self.slots.is_empty());
            if self.slots.len() * 8 < self.slots.capacity() {
                self.slots.shrink_to(self.slots.len() * 2, |slot| hasher.hash_one(&*slot.0));
            }
        }
    }
}

struct Node<T> {
    /// Filters that end here.
    here: Entries<T>,
    /// Filters that go on with `#`.
    below: Entries<T>,
    children: Option<Box<Children<T>>>,
}

struct Children<T> {
    named: Table<Node<T>>,
    any: Option<Box<Node<T>>>,
}

impl<T> Default for Node<T> {
    fn default() -> Self {
        Node { here: SmallVec::new(), below: SmallVec::new(), children: None }
    }
}

impl<T> Node<T> {
    fn entries(&mut self, hasher: &RandomState, filter: Option<&str>) -> &mut Entries<T> {
        let (level, rest) = match filter {
            None => return &mut self.here,
            Some("#") => return &mut self.below,
            Some(filter) => topic::split_level(filter),
        };
        let children = self.children.get_or_insert_with(|| Box::new(Children { named: Table::default(), any: None }));
        match level {
            "+" => children.any.get_or_insert_default().entries(hasher, rest),
            name => children.named.get_or_add(hasher, name).entries(hasher, rest),
        }
    }

    /// `change` gets the filter's entries, and says if none is left. Returns whether this node is now empty.
    fn prune(
        &mut self,
        hasher: &RandomState,
        filter: Option<&str>,
        change: impl FnOnce(&mut Entries<T>) -> bool,
    ) -> bool {
        match (filter, &mut self.children) {
            (None, _) => drop(change(&mut self.here)),
            (Some("#"), _) => drop(change(&mut self.below)),
            (Some(filter), Some(children)) => {
                match topic::split_level(filter) {
                    ("+", rest) => drop(children.any.take_if(|node| node.prune(hasher, rest, change))),
                    (name, rest) => children.named.prune(hasher, name, |node| node.prune(hasher, rest, change)),
                }
                self.children.take_if(|children| children.any.is_none() && children.named.slots.is_empty());
            }
            (Some(_), None) => (),
        }
        self.here.is_empty() && self.below.is_empty() && self.children.is_none()
    }

    fn visit<'a>(&'a self, hasher: &RandomState, rest: Option<&str>, found: &mut impl FnMut(&'a [Entry<T>])) {
        found(&self.below);
        let Some(rest) = rest else { return found(&self.here) };
        let Some(children) = &self.children else { return };
        let (level, rest) = topic::split_level(rest);
        if let Some(node) = children.named.get(hasher, level) {
            node.visit(hasher, rest, found);
        }
        if let Some(node) = &children.any {
            node.visit(hasher, rest, found);
        }
    }
}

/// About the bytes of a filter's entry, with its subscriber's record of it. Only the first pays for the way there.
pub(super) fn cost(filter: &str, is_first: bool) -> usize {
    let levels = if is_first && topic::has_wildcard(filter) { filter.split('/').count() } else { 0 };
    128 + filter.len() + 160 * levels
}

pub struct FilterMap<T> {
    bytes: usize,
    hasher: RandomState,
    exact: Table<Entries<T>>,
    /// Two tries, because a wildcard never matches a leading `$`. [MQTT-4.7.2-1]
    plain: Node<T>,
    dollar: Node<T>,
}

impl<T> Default for FilterMap<T> {
    fn default() -> Self {
        let (hasher, plain, dollar) = Default::default();
        FilterMap { bytes: 0, hasher, exact: Table::default(), plain, dollar }
    }
}

impl<T> FilterMap<T> {
    /// Adds an entry under a checked filter, in place of one with the same key.
    pub fn insert(&mut self, filter: &str, entry: Entry<T>) {
        let entries = match (topic::has_wildcard(filter), topic::is_plain(filter)) {
            (false, _) => self.exact.get_or_add(&self.hasher, filter),
            (true, true) => self.plain.entries(&self.hasher, Some(filter)),
            (true, false) => self.dollar.entries(&self.hasher, Some(filter)),
        };
        match entries.binary_search_by_key(&entry.key, |entry| entry.key) {
            Ok(index) => entries[index] = entry,
            Err(index) => {
                self.bytes += cost(filter, entries.is_empty());
                entries.insert(index, entry);
            }
        }
    }

    pub fn remove(&mut self, filter: &str, key: i64) {
        let remove = |entries: &mut Entries<T>| {
            if let Ok(index) = entries.binary_search_by_key(&key, |entry| entry.key) {
                entries.remove(index);
                self.bytes -= cost(filter, entries.is_empty());
            }
            entries.is_empty()
        };
        match (topic::has_wildcard(filter), topic::is_plain(filter)) {
            (false, _) => self.exact.prune(&self.hasher, filter, remove),
            (true, true) => drop(self.plain.prune(&self.hasher, Some(filter), remove)),
            (true, false) => drop(self.dollar.prune(&self.hasher, Some(filter), remove)),
        }
    }

    /// An estimate of its memory.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    fn visit<'a>(&'a self, topic: &str, mut found: impl FnMut(&'a [Entry<T>])) {
        if let Some(entries) = self.exact.get(&self.hasher, topic) {
            found(entries);
        }
        let root = if topic::is_plain(topic) { &self.plain } else { &self.dollar };
        root.visit(&self.hasher, Some(topic), &mut found);
    }

    /// Whether some entry matches the topic and passes `admit`.
    pub fn any(&self, topic: &str, admit: impl Fn(&Entry<T>) -> bool) -> bool {
        let mut any = false;
        self.visit(topic, |entries| any = any || entries.iter().any(&admit));
        any
    }

    /// Replaces `matches` with the entries that match the topic and pass `admit`, merged by key.
    pub fn find<'a>(&'a self, topic: &str, admit: impl Fn(&Entry<T>) -> bool, matches: &mut Matches<'a, T>) {
        matches.clear();
        let mut filters = 0;
        self.visit(topic, |entries| {
            filters += usize::from(!entries.is_empty());
            for entry in entries.iter().filter(|entry| admit(entry)) {
                matches.push((entry, entry.options.into()));
            }
        });
        if filters > 1 {
            matches.sort_by_key(|(entry, _)| entry.key);
            matches.dedup_by(|(later, _), (first, matched)| {
                let same = later.key == first.key;
                if same {
                    matched.add(later.options);
                }
                same
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use std::collections::BTreeSet;

    fn path(levels: &'static [&'static str]) -> impl Strategy<Value = String> {
        prop::collection::vec(prop::sample::select(levels), 1..4).prop_map(|levels| levels.join("/"))
    }

    proptest! {
        #[test]
        fn agrees_with_a_plain_list(
            changes in prop::collection::vec((path(&["a", "b", "", "$s", "+", "#"]), 0..3i64, any::<bool>()), 0..60),
            topics in prop::collection::vec(path(&["a", "b", "", "$s"]), 20),
        ) {
            let (mut map, mut model) = (FilterMap::default(), BTreeSet::new());
            for (filter, key, add) in changes.into_iter().filter(|change| topic::check_filter(&change.0).is_ok()) {
                if add {
                    map.insert(&filter, Entry { key, options: Options::default(), value: () });
                    model.insert((key, filter));
                } else {
                    map.remove(&filter, key);
                    model.remove(&(key, filter));
                }
            }
            for topic in topics {
                let mut matches = Matches::new();
                map.find(&topic, |_| true, &mut matches);
                let expected = model.iter().filter(|(_, filter)| topic::matches(filter, &topic));
                let expected = Vec::from_iter(BTreeSet::from_iter(expected.map(|(key, _)| *key)));
                prop_assert_eq!(map.any(&topic, |_| true), !expected.is_empty());
                prop_assert_eq!(matches.iter().map(|(entry, _)| entry.key).collect::<Vec<_>>(), expected);
            }
            model.iter().for_each(|(key, filter)| map.remove(filter, *key));
            prop_assert_eq!(map.bytes(), 0);
            prop_assert!(map.exact.slots.is_empty() && map.plain.children.is_none() && map.dollar.children.is_none());
        }
    }

    #[test]
    fn overlapping_filters_give_the_highest_qos_and_all_identifiers() {
        let mut map = FilterMap::default();
        for (filter, qos, identifier) in [("a/b", Qos::AtMostOnce, 7), ("a/#", Qos::ExactlyOnce, 8)] {
            let options = Options { qos, identifier: NonZeroU32::new(identifier), ..Options::default() };
            map.insert(filter, Entry { key: 1, options, value: () });
        }
        let mut matches = Matches::new();
        map.find("a/b", |_| true, &mut matches);
        let [(_, matched)] = &matches[..] else { panic!("one subscriber gets one copy") };
        assert_eq!((matched.qos, &matched.identifiers[..]), (Qos::ExactlyOnce, &[7, 8][..]));
    }
}
