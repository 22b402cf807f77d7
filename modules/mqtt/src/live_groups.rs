//! Shared subscriptions for QoS 0 messages, which go live to one connected member after the other.
//! All others go through the group's backlog.
//!
//! In a cluster every node knows all members, and the node that a message is published on picks one.

use crate::client::Client;
use crate::filter;
use compact_str::CompactString;
use foldhash::HashMap;
use messaging_core::Context;
use messaging_core::auth::{Action, Principal};
use messaging_core::bus::{Matched, Message, Options, Qos, Subscriber};
use messaging_core::cluster::Channel;
use parking_lot::{Mutex, RwLock};
use smallvec::SmallVec;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// A member's node, which is 0 for this one, and its client's key there.
type Seat = (i64, i64);

enum Member {
    Here(Arc<Client>, Matched),
    /// With its user's id and its client id.
    Elsewhere(i64, String),
}

struct LiveGroup {
    context: Arc<Context>,
    filter: String,
    key: i64,
    members: RwLock<Vec<(Seat, Member)>>,
    turn: AtomicUsize,
}

impl LiveGroup {
    fn may_read(&self, member: &Member, topic: &str) -> bool {
        match member {
            Member::Here(client, _) => client.principal.may(Action::Subscribe, topic),
            Member::Elsewhere(user, client) => {
                let user = self.context.auth.user_by_id(*user);
                user.is_some_and(|user| Principal::standing(user, client).may(Action::Subscribe, topic))
            }
        }
    }

    /// False if its node is out of reach.
    fn give(&self, &((node, key), ref member): &(Seat, Member), message: &Message<'_>) -> bool {
        match member {
            Member::Here(client, matched) => {
                client.deliver(std::slice::from_ref(message), matched);
                true
            }
            Member::Elsewhere(..) => self.context.cluster.as_ref().is_some_and(|cluster| {
                let mut bytes = Vec::new();
                message.encode(&mut bytes);
                cluster.signal::<LiveGroups>(Some(node), &(self.filter.clone(), key, bytes))
            }),
        }
    }
}

impl Subscriber for LiveGroup {
    fn principal(&self) -> Option<&Principal> {
        None
    }

    fn deliver(&self, messages: &[Message<'_>], _matched: &Matched) {
        let mut live = messages.iter().filter(|message| message.qos == Qos::AtMostOnce).peekable();
        let Some(topic) = live.peek().map(|message| message.topic) else { return };
        let members = self.members.read();
        let readers: SmallVec<[_; 16]> = members.iter().filter(|(_, member)| self.may_read(member, topic)).collect();
        for message in live {
            let mut turns = readers.iter().map(|_| self.turn.fetch_add(1, Ordering::Relaxed) % readers.len());
            turns.any(|turn| self.give(readers[turn], message));
        }
    }
}

#[derive(Clone)]
pub struct LiveGroups {
    context: Arc<Context>,
    /// By their whole filter, with `$share/NAME/` in front.
    groups: Arc<Mutex<HashMap<CompactString, Arc<LiveGroup>>>>,
}

impl LiveGroups {
    pub fn new(context: &Arc<Context>) -> Self {
        let groups = LiveGroups { context: context.clone(), groups: Arc::default() };
        context.cluster.iter().for_each(|cluster| cluster.open(groups.clone()));
        groups
    }

    pub fn join(&self, filter: &str, client: &Arc<Client>, options: Options) {
        self.set(filter, (0, client.key), Some(Member::Here(client.clone(), options.into())));
        self.advertise(filter, client, true);
    }

    pub fn leave(&self, filter: &str, client: &Client) {
        self.set(filter, (0, client.key), None);
        self.advertise(filter, client, false);
    }

    fn advertise(&self, filter: &str, client: &Client, is_member: bool) {
        if let Some(cluster) = &self.context.cluster {
            let who = is_member.then(|| (client.principal.user.id, client.id().into()));
            cluster.advertise::<Self>(&(filter.into(), client.key), who.as_ref());
        }
    }

    fn set(&self, filter: &str, seat: Seat, member: Option<Member>) {
        let (bus, mut groups) = (&self.context.bus, self.groups.lock());
        let group = groups.entry(filter.into()).or_insert_with(|| {
            let (context, members, turn) = (self.context.clone(), RwLock::default(), 0.into());
            let group = Arc::new(LiveGroup { context, filter: filter.into(), key: -bus.new_key(), members, turn });
            bus.subscribe(filter::topics(filter), group.key, Options::default(), group.clone());
            group
        });
        let mut members = group.members.write();
        members.retain(|(other, _)| *other != seat);
        members.extend(member.map(|member| (seat, member)));
        if members.is_empty() {
            drop(members);
            bus.unsubscribe(filter::topics(filter), group.key);
            groups.remove(filter);
        }
    }
}

impl Channel for LiveGroups {
    const NAME: &'static str = "mqtt.groups";
    /// A filter, and a member's key.
    type Key = (String, i64);
    type Value = (i64, String);
    /// Those two, and a message for that member.
    type Signal = (String, i64, Vec<u8>);
    type Answer = ();

    fn handle_advert(&self, node: i64, (filter, key): Self::Key, who: Option<Self::Value>) {
        self.set(&filter, (node, key), who.map(|(user, client)| Member::Elsewhere(user, client)));
    }

    fn handle_signal(&self, _node: i64, (filter, key, bytes): Self::Signal) {
        let group = self.groups.lock().get(filter.as_str()).cloned();
        let Some((group, message)) = group.zip(Message::decode(&mut &bytes[..]).ok()) else { return };
        let members = group.members.read();
        // If that one has just left, another here takes its place.
        let readers = members.iter().filter(|(seat, member)| seat.0 == 0 && group.may_read(member, message.topic));
        readers.max_by_key(|(seat, _)| seat.1 == key).inspect(|member| _ = group.give(member, &message));
    }
}
