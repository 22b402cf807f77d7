//! What stands between an event and its recipients: delays, silences, cooldowns and the windows of digests.

use super::{Pipeline, Progress, sql};
use crate::record::{Record, to_json};
use crate::resolver::{Policy, Resolver};
use foldhash::{HashMap, HashSet};
use messaging_core::StoreError;
use messaging_core::clock::Millis;
use messaging_core::store::{Db, Unit, digest};
use std::sync::Arc;

/// After a start, devices get this long to report: it may have been the daemon that was away.
const MAX_STARTING_GRACE: Millis = 300_000;
const TIMERS_PER_COMMIT: usize = 256;

pub struct Arrival {
    pub resolver: Arc<dyn Resolver>,
    pub step: Step,
}

pub enum Step {
    /// With a digest of its payload if it is retained.
    Accepted(Box<Record>, Option<i64>),
    /// Its delay or silence has run out.
    Ripe(Box<Record>),
    /// With its topic, and the key under which it calls off what waits.
    Declined(String, Option<String>),
}

/// The numbers are stored.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Cooldown,
    Digest,
    Delay,
    Silence,
    /// It never ends: a topic's retained value has been told, and is no news until it changes.
    Retained,
}

pub struct Timer {
    pub scope: Vec<u8>,
    pub kind: Kind,
    pub rule: String,
    pub due_at: Millis,
    pub number: i64,
    pub actor_id: Option<i64>,
    pub record: Option<String>,
}

fn scope(kind: Kind, rule: &str, key: &str) -> Vec<u8> {
    digest(&[&[kind as u8], rule.as_bytes(), key.as_bytes()])
}

fn scope_of(kind: Kind, record: &Record) -> Vec<u8> {
    scope(kind, &record.facts.rule, if kind == Kind::Retained { &record.facts.topic } else { &record.key })
}

/// Events for different recipients never stand in for each other.
fn timer_id(kind: Kind, record: &Record) -> Vec<u8> {
    let whom = if kind == Kind::Delay { to_json(&record.recipients) } else { String::new() };
    digest(&[&scope_of(kind, record), whom.as_bytes()])
}

/// A cooldown is each recipient's and each place's own, and starts when they are told.
pub fn cooldown_id(record: &Record, user_id: i64, place: &str) -> Vec<u8> {
    digest(&[&scope_of(Kind::Cooldown, record), &user_id.to_be_bytes(), place.as_bytes()])
}

/// The timers that the open transaction has read or changed.
#[derive(Default)]
pub struct Timers {
    /// By id: its scope, its number and when it ends.
    stored: HashMap<Vec<u8>, (Vec<u8>, i64, Millis)>,
    asked: HashSet<Vec<u8>>,
    set: HashMap<Vec<u8>, Timer>,
    cancelled_scopes: HashSet<Vec<u8>>,
    /// Those of the timers in `set`.
    set_scopes: HashSet<Vec<u8>>,
}

impl Timers {
    pub async fn load(&mut self, db: &mut Db, mut ids: Vec<Vec<u8>>) -> Result<(), StoreError> {
        ids.retain(|id| self.asked.insert(id.clone()));
        self.stored.extend(sql::timers(db, ids).await?);
        Ok(())
    }

    pub async fn save(self, db: &mut Db) -> Result<(), StoreError> {
        sql::save_timers(db, self.cancelled_scopes, self.set).await
    }

    /// Its number and end.
    fn find(&self, id: &[u8]) -> Option<(i64, Millis)> {
        let stored = self.stored.get(id).filter(|(scope, ..)| !self.cancelled_scopes.contains(scope));
        self.set
            .get(id)
            .map(|timer| (timer.number, timer.due_at))
            .or(stored.map(|(_, number, due_at)| (*number, *due_at)))
    }

    fn put(&mut self, id: Vec<u8>, kind: Kind, record: &Record, (number, due_at): (i64, Millis)) {
        let waiting = matches!(kind, Kind::Delay | Kind::Silence).then(|| to_json(record));
        let (scope, actor_id) = (scope_of(kind, record), record.recipients.actor.filter(|_| waiting.is_some()));
        self.set_scopes.insert(scope.clone());
        self.set.insert(
            id,
            Timer { scope, kind, rule: record.facts.rule.clone(), due_at, number, actor_id, record: waiting },
        );
    }

    fn start(&mut self, unit: &mut Unit, id: Vec<u8>, kind: Kind, record: &Record, length: Millis) -> (i64, Millis) {
        let timer = (unit.next_id(), unit.now() + length);
        self.put(id, kind, record, timer);
        unit.wake_at::<Pipeline>(timer.1);
        timer
    }

    fn cancel(&mut self, scope: Vec<u8>) {
        if self.set_scopes.remove(&scope) {
            self.set.retain(|_, timer| timer.scope != scope);
        }
        self.cancelled_scopes.insert(scope);
    }

    /// Starts a cooldown, unless it is running. Returns whether it was.
    pub fn is_cooling(&mut self, unit: &mut Unit, id: Vec<u8>, record: &Record, length: Millis) -> bool {
        let is_running = self.find(&id).is_some_and(|(_, end)| end > unit.now());
        if !is_running {
            self.start(unit, id, Kind::Cooldown, record, length);
        }
        is_running
    }

    fn is_replay(&mut self, record: &Record, retained: Option<i64>) -> bool {
        let id = timer_id(Kind::Retained, record);
        match (retained, self.find(&id)) {
            (Some(value), Some((told, _))) if value == told => return true,
            (Some(value), _) => self.put(id, Kind::Retained, record, (value, Millis::MAX)),
            (None, Some(_)) => self.cancel(scope_of(Kind::Retained, record)),
            (None, None) => (),
        }
        false
    }

    /// Returns whether the event goes no further for now.
    fn hold(&mut self, unit: &mut Unit, policy: &Policy, record: &Record, retained: Option<i64>) -> bool {
        let (id, kind, length) = match (policy.silent_for, policy.delay) {
            (Some(length), _) => (timer_id(Kind::Silence, record), Kind::Silence, length),
            _ if self.is_replay(record, retained) => return true,
            (_, Some(length)) if !policy.is_delay_conditional => {
                (unit.next_id().to_be_bytes().into(), Kind::Delay, length)
            }
            (_, Some(_)) if self.find(&timer_id(Kind::Delay, record)).is_some() => return true,
            (_, Some(length)) => (timer_id(Kind::Delay, record), Kind::Delay, length),
            (None, None) => return false,
        };
        self.start(unit, id, kind, record, length);
        true
    }

    fn digest_window(&mut self, unit: &mut Unit, record: &Record, length: Millis) -> (i64, Millis) {
        let id = timer_id(Kind::Digest, record);
        self.find(&id)
            .filter(|(_, end)| *end > unit.now())
            .unwrap_or_else(|| self.start(unit, id, Kind::Digest, record, length))
    }
}

impl Pipeline {
    pub(super) async fn take_in_arrivals(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        let (arrivals, mut ids) = (std::mem::take(&mut self.unwritten.arrivals), Vec::new());
        for Arrival { resolver, step } in &arrivals {
            if let Step::Accepted(record, _) | Step::Ripe(record) = step {
                let policy = resolver.policy();
                let kinds = [
                    (Kind::Retained, policy.silent_for.is_none()),
                    (Kind::Digest, policy.digest.is_some()),
                    (Kind::Delay, policy.is_delay_conditional),
                ];
                ids.extend(kinds.into_iter().filter(|(_, is_used)| *is_used).map(|(kind, _)| timer_id(kind, record)));
            }
        }
        self.unwritten.timers.load(&mut unit.db, ids).await?;
        for Arrival { resolver, step } in arrivals {
            let (policy, timers) = (resolver.policy(), &mut self.unwritten.timers);
            match step {
                Step::Declined(topic, key) => {
                    timers.cancel(scope(Kind::Retained, &policy.name, &topic));
                    let waiting = if policy.silent_for.is_some() { Kind::Silence } else { Kind::Delay };
                    key.filter(|_| policy.silent_for.is_some() || policy.is_delay_conditional)
                        .inspect(|key| timers.cancel(scope(waiting, &policy.name, key)));
                }
                Step::Accepted(record, retained) if timers.hold(unit, policy, &record, retained) => (),
                Step::Accepted(record, _) | Step::Ripe(record) => {
                    let digest = policy.digest.map(|length| timers.digest_window(unit, &record, length));
                    self.add_event(unit, policy, &record, Progress { digest, ..Progress::default() }).await?;
                }
            }
        }
        Ok(())
    }

    pub(super) async fn end_timers(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        let (config, now) = (self.service.config.load_full(), unit.now());
        for (id, timer) in sql::take_due_timers(&mut unit.db, now, TIMERS_PER_COMMIT).await? {
            let (Some(resolver), Some(json)) = (config.book.resolvers.get(&timer.rule), &timer.record) else {
                continue;
            };
            let earliest = resolver.policy().silent_for.map(|length| self.started_at + length.min(MAX_STARTING_GRACE));
            match (timer.kind, earliest, Record::from_json(json)?) {
                (Kind::Silence, None, _) => (),
                (Kind::Silence, Some(due_at), record) if due_at > now => {
                    self.unwritten.timers.put(id, timer.kind, &record, (timer.number, due_at))
                }
                (.., record) => self
                    .unwritten
                    .arrivals
                    .push(Arrival { resolver: resolver.clone(), step: Step::Ripe(record.into()) }),
            }
        }
        Ok(())
    }
}
