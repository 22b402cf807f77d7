//! Shared subscriptions for QoS 0 messages, which go live to one connected member after the other.
//! All others go through the group's backlog.

use crate::client::Client;
use crate::filter;
use compact_str::CompactString;
use foldhash::HashMap;
use messaging_core::auth::{Action, Principal};
use messaging_core::bus::{Bus, Matched, Message, Options, Qos, Subscriber};
use parking_lot::{Mutex, RwLock};
use smallvec::SmallVec;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

struct LiveGroup {
    key: i64,
    members: RwLock<Vec<(Arc<Client>, Matched)>>,
    turn: AtomicUsize,
}

impl Subscriber for LiveGroup {
    fn principal(&self) -> Option<&Principal> {
        None
    }

    fn deliver(&self, messages: &[Message<'_>], _matched: &Matched) {
        let mut live = messages.iter().filter(|message| message.qos == Qos::AtMostOnce).peekable();
        let Some(topic) = live.peek().map(|message| message.topic) else { return };
        let members = self.members.read();
        let readers = members.iter().filter(|(client, _)| client.principal.may(Action::Subscribe, topic));
        let readers: SmallVec<[_; 16]> = readers.collect();
        for message in live.filter(|_| !readers.is_empty()) {
            let (client, matched) = readers[self.turn.fetch_add(1, Ordering::Relaxed) % readers.len()];
            client.deliver(std::slice::from_ref(message), matched);
        }
    }
}

/// By their whole filter, with `$share/NAME/` in front.
#[derive(Default)]
pub struct LiveGroups(Mutex<HashMap<CompactString, Arc<LiveGroup>>>);

impl LiveGroups {
    pub fn join(&self, bus: &Bus, filter: &str, client: &Arc<Client>, options: Options) {
        let mut groups = self.0.lock();
        let group = groups.entry(filter.into()).or_insert_with(|| {
            let group = Arc::new(LiveGroup { key: bus.new_key(), members: RwLock::default(), turn: 0.into() });
            bus.subscribe(filter::topics(filter), group.key, Options::default(), group.clone());
            group
        });
        let mut members = group.members.write();
        members.retain(|(member, _)| member.key != client.key);
        members.push((client.clone(), options.into()));
    }

    pub fn leave(&self, bus: &Bus, filter: &str, client: &Client) {
        let mut groups = self.0.lock();
        let Some(group) = groups.get(filter) else { return };
        group.members.write().retain(|(member, _)| member.key != client.key);
        if group.members.read().is_empty() {
            bus.unsubscribe(filter::topics(filter), group.key);
            groups.remove(filter);
        }
    }
}
