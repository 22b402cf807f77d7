//! What a unit's work can do inside the open transaction.

use super::inbox::Job;
use super::news::News;
use super::{Db, Keeper};
use crate::auth::SignOut;
use crate::bus::{Bus, Envelope, Message, Qos};
use crate::clock::Millis;
use crate::cluster::Roster;
use crate::{Refusal, RefusalKind};
use foldhash::HashMap;
use serde::Serialize;
use std::any::TypeId;
use std::collections::VecDeque;
use std::sync::Arc;

const COMMIT_BYTES: usize = 4 << 20;
pub(super) const DISK_FULL: &str =
    "the disk is nearly full: nothing new is stored until more than `store.reserve` is free";

/// What happens after the commit, in the order it was asked for.
pub(super) enum Effect {
    Deliver(Arc<Envelope>),
    Call(Box<dyn FnOnce() + Send>),
    Finish(Box<dyn Job>),
}

pub(super) enum Added {
    Publish(Envelope),
    Emit(Envelope),
}

pub struct Unit {
    pub db: Db,
    pub(super) bus: Bus,
    pub(super) now: Millis,
    pub(super) last_id: i64,
    pub(super) disk_full: bool,
    /// The hop count of the request that the running unit serves.
    pub(super) first_hops: u8,
    /// The hop count that messages added now will carry.
    pub(super) hops: u8,
    /// About how many bytes this commit writes.
    pub(super) weight: usize,
    pub(super) added: VecDeque<Added>,
    pub(super) effects: Vec<Effect>,
    pub(super) sign_outs: Vec<(i64, SignOut)>,
    pub(super) deadlines: HashMap<TypeId, Millis>,
    /// `None` without a cluster.
    roster: Option<Roster>,
    pub(super) has_roster_changed: bool,
    pub(super) news: News,
    pub(super) wants_commit: bool,
}

impl Unit {
    pub(super) fn new(db: Db, bus: Bus) -> Self {
        let (added, effects, sign_outs, deadlines, news) = Default::default();
        Unit {
            db,
            bus,
            now: 0,
            last_id: 0,
            disk_full: false,
            first_hops: 0,
            hops: 0,
            weight: 0,
            added,
            effects,
            sign_outs,
            deadlines,
            roster: None,
            has_roster_changed: false,
            news,
            wants_commit: false,
        }
    }

    /// The hop count that messages added now will carry.
    pub fn hops(&self) -> u8 {
        self.hops
    }

    /// When this transaction began.
    pub fn now(&self) -> Millis {
        self.now
    }

    /// A new id. All ids come from one counter, in commit order, and none is used twice.
    pub fn next_id(&mut self) -> i64 {
        self.last_id += 1;
        self.last_id
    }

    /// No id given out so far is higher than this.
    pub fn last_id(&self) -> i64 {
        self.last_id
    }

    /// Refuses when the disk is down to its reserve. Call it before storing anything new.
    pub fn check_room(&self) -> Result<(), Refusal> {
        match self.disk_full {
            true => Err(Refusal::new(RefusalKind::DiskFull, DISK_FULL)),
            false => Ok(()),
        }
    }

    /// Counts work that the size of the unit did not show, such as a fan-out.
    pub fn add_weight(&mut self, bytes: usize) {
        self.weight += bytes;
    }

    /// Whether this commit has enough. A unit that can leave some of its work to a later one should.
    pub fn is_heavy(&self) -> bool {
        self.weight >= COMMIT_BYTES
    }

    /// Adds a publish to this unit, as if its sender had made it. If it is refused, that is logged.
    pub fn publish(&mut self, message: Envelope) {
        self.added.push_back(Added::Publish(message.with_hops(self.hops)));
    }

    /// Adds a message that no owner is asked about: an owner's result under its own prefix, or an event. It keeps
    /// its id if it has one.
    pub fn emit(&mut self, message: Envelope) {
        let hops = self.hops.max(message.hops());
        self.added.push_back(Added::Emit(message.with_hops(hops)));
    }

    /// Emits timeline entries that are stored already, each given by its position and topic. `json` is called only
    /// for those that somebody wants, which in a wide fan-out are few.
    pub fn emit_entries(
        &mut self,
        mut entries: Vec<(i64, String)>,
        hops: u8,
        json: impl Fn(i64) -> String + Send + 'static,
    ) {
        let bus = self.bus.clone();
        let routes = bus.routes();
        let is_kept = |(_, topic): &mut (i64, String)| routes.is_kept(&Message::new(topic, b"", Qos::AtLeastOnce));
        for (id, topic) in entries.extract_if(.., is_kept) {
            self.emit(
                Envelope::new(Message::new(&topic, json(id).as_bytes(), Qos::AtLeastOnce), None)
                    .with_id(id)
                    .with_hops(hops),
            );
        }
        drop(routes);
        // Asked only then, since a reader who comes before the commit cannot find them on disk.
        self.after_commit(move || {
            for (id, topic) in entries {
                if bus.routes().has_live_subscriber(&topic) {
                    bus.deliver(None, Message { id, ..Message::new(&topic, json(id).as_bytes(), Qos::AtLeastOnce) });
                }
            }
        });
    }

    pub(crate) fn sign_out(&mut self, user_id: i64, sessions: SignOut) {
        self.sign_outs.push((user_id, sessions));
    }

    /// Runs `effect` on the writer's task once the commit is on disk; never if it fails.
    pub fn after_commit(&mut self, effect: impl FnOnce() + Send + 'static) {
        self.effects.push(Effect::Call(Box::new(effect)));
    }

    /// Has [`Keeper::handle_deadline`] of `K` called no later than `time`.
    pub fn wake_at<K: Keeper>(&mut self, time: Millis) {
        self.wake(TypeId::of::<K>(), time);
    }

    pub(super) fn wake(&mut self, keeper: TypeId, time: Millis) {
        let deadline = self.deadlines.entry(keeper).or_insert(time);
        *deadline = time.min(*deadline);
    }
}

/// In a cluster. Without one, a daemon is the node 0, leads, and tells nothing.
impl Unit {
    pub fn is_shared(&self) -> bool {
        self.roster.is_some()
    }

    /// This node's id. It is a new one after each load.
    pub fn node(&self) -> i64 {
        self.roster.as_ref().map_or(0, |roster| roster.own)
    }

    /// The ids of the nodes in the cluster.
    pub fn nodes(&self) -> impl Iterator<Item = i64> {
        self.roster.iter().flat_map(|roster| roster.nodes.keys().copied())
    }

    /// Whether this node does the work that only one may do.
    pub fn leads(&self) -> bool {
        self.roster.as_ref().is_none_or(|roster| roster.lead().is_some())
    }

    /// Gives a note to [`Keeper::catch_up`] of the keeper with this name on the other nodes, if this unit commits.
    #[inline]
    pub fn tell<N: Serialize>(&mut self, keeper: &'static str, note: impl FnOnce() -> N) {
        if self.is_shared() {
            self.news.add_note(keeper, &note());
        }
    }

    /// As [`Unit::tell`], with a message. However many notes are about it, it is written once.
    #[inline]
    pub fn tell_about<N: Serialize>(&mut self, message: &Envelope, keeper: &'static str, note: impl FnOnce() -> N) {
        if self.is_shared() {
            self.news.turn_to(message);
            self.news.add_note(keeper, &note());
        }
    }

    /// For [`Keeper::catch_up`]: has a transaction follow, and with it [`Keeper::flush`].
    pub fn ask_for_commit(&mut self) {
        self.wants_commit = true;
    }

    pub(crate) fn set_roster(&mut self, roster: Roster) {
        self.has_roster_changed |= self.roster.as_ref() != Some(&roster);
        (self.roster, self.wants_commit) = (Some(roster), true);
    }
}
