//! What stands between an event and its recipients: delays, silences, cooldowns and the windows of digests.

use super::{Pipeline, Progress, sql};
use crate::record::{Record, to_json};
use crate::resolver::{Policy, Resolver};
use foldhash::{HashMap, HashSet};
use messaging_core::StoreError;
use messaging_core::clock::Millis;
use messaging_core::store::{Unit, digest};
use std::sync::Arc;

/// After a start, devices get this long to report: it may have been the daemon that was away.
const MAX_STARTING_GRACE: Millis = 300_000;
const TIMERS_PER_COMMIT: usize = 256;

pub enum Arrival {
    New(Arc<dyn Resolver>, Box<Record>),
    /// Its delay or silence has run out.
    Ripe(Arc<dyn Resolver>, Box<Record>),
    /// What waits under this key is called off.
    Withdrawal(Arc<dyn Resolver>, String),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Cooldown,
    Digest,
    Delay,
    Silence,
}

pub struct Timer {
    pub scope: Vec<u8>,
    pub kind: Kind,
    pub rule: String,
    pub due_at: Millis,
    pub number: i64,
    pub record: Option<String>,
}

fn scope(kind: Kind, rule: &str, key: &str) -> Vec<u8> {
    digest(&[&[kind as u8], rule.as_bytes(), key.as_bytes()])
}

/// Events that name different users never stand in for each other. A digest is each user's own anyway.
fn timer_id(kind: Kind, record: &Record) -> Vec<u8> {
    let users = record.recipients.users.iter().filter(|_| matches!(kind, Kind::Cooldown | Kind::Delay));
    digest(&[&scope(kind, &record.facts.rule, &record.key), &Vec::from_iter(users.flat_map(|id| id.to_be_bytes()))])
}

/// The timers that one commit's events concern.
#[derive(Default)]
struct Timers {
    /// By id: its scope, its number and when it ends.
    running: HashMap<Vec<u8>, (Vec<u8>, i64, Millis)>,
    set: HashMap<Vec<u8>, Timer>,
    cancelled_scopes: HashSet<Vec<u8>>,
}

impl Timers {
    fn find(&self, kind: Kind, record: &Record, now: Millis) -> Option<(i64, Millis)> {
        let id = timer_id(kind, record);
        let stored = self
            .running
            .get(&id)
            .map(|(scope, number, due_at)| (!self.cancelled_scopes.contains(scope)).then_some((*number, *due_at)));
        let found = self.set.get(&id).map(|timer| (timer.number, timer.due_at)).or(stored.flatten());
        found.filter(|(_, due_at)| kind == Kind::Delay || *due_at > now)
    }

    fn start(&mut self, unit: &mut Unit, id: Vec<u8>, kind: Kind, record: &Record, length: Millis) -> (i64, Millis) {
        let (rule, number, due_at) = (record.facts.rule.clone(), unit.next_id(), unit.now() + length);
        let waiting = matches!(kind, Kind::Delay | Kind::Silence).then(|| to_json(record));
        self.set
            .insert(id, Timer { scope: scope(kind, &rule, &record.key), kind, rule, due_at, number, record: waiting });
        unit.wake_at::<Pipeline>(due_at);
        (number, due_at)
    }

    fn cancel(&mut self, policy: &Policy, key: &str) {
        let kind = match policy.silent_for {
            Some(_) => Kind::Silence,
            None if policy.is_delay_conditional => Kind::Delay,
            None => return,
        };
        let scope = scope(kind, &policy.name, key);
        self.set.retain(|_, timer| timer.scope != scope);
        self.cancelled_scopes.insert(scope);
    }

    /// Returns whether the event has to wait.
    fn hold(&mut self, unit: &mut Unit, policy: &Policy, record: &Record) -> bool {
        let (id, kind, length) = match (policy.silent_for, policy.delay) {
            (Some(length), _) => (timer_id(Kind::Silence, record), Kind::Silence, length),
            (_, Some(length)) if !policy.is_delay_conditional => {
                (unit.next_id().to_be_bytes().into(), Kind::Delay, length)
            }
            (_, Some(_)) if self.find(Kind::Delay, record, unit.now()).is_some() => return true,
            (_, Some(length)) => (timer_id(Kind::Delay, record), Kind::Delay, length),
            (None, None) => return false,
        };
        self.start(unit, id, kind, record, length);
        true
    }

    fn pass(&mut self, unit: &mut Unit, policy: &Policy, record: &Record) -> Progress {
        let mut progress = Progress::default();
        let mut running_or_new = |kind, length| match self.find(kind, record, unit.now()) {
            Some(timer) => (timer, false),
            None => (self.start(unit, timer_id(kind, record), kind, record, length), true),
        };
        match policy.cooldown.map(|length| running_or_new(Kind::Cooldown, length)) {
            Some(((_, until), false)) => (progress.cooling_until, progress.is_done) = (Some(until), true),
            _ => progress.digest = policy.digest.map(|length| running_or_new(Kind::Digest, length).0),
        }
        progress
    }
}

impl Pipeline {
    pub(super) async fn take_in_arrivals(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        let (arrivals, mut ids) = (std::mem::take(&mut self.unwritten.arrivals), HashSet::default());
        for arrival in &arrivals {
            if let Arrival::New(resolver, record) | Arrival::Ripe(resolver, record) = arrival {
                let policy = resolver.policy();
                let kinds =
                    [(Kind::Cooldown, policy.cooldown), (Kind::Digest, policy.digest), (Kind::Delay, policy.delay)];
                ids.extend(
                    kinds.into_iter().filter(|(_, length)| length.is_some()).map(|(kind, _)| timer_id(kind, record)),
                );
            }
        }
        let mut timers = Timers { running: sql::timers(&mut unit.db, ids).await?, ..Timers::default() };
        for arrival in arrivals {
            match arrival {
                Arrival::Withdrawal(resolver, key) => timers.cancel(resolver.policy(), &key),
                Arrival::New(resolver, record) if timers.hold(unit, resolver.policy(), &record) => (),
                Arrival::New(resolver, record) | Arrival::Ripe(resolver, record) => {
                    let progress = timers.pass(unit, resolver.policy(), &record);
                    self.add_event(unit, resolver.policy(), &record, progress).await?;
                }
            }
        }
        sql::save_timers(&mut unit.db, timers.cancelled_scopes, timers.set).await
    }

    pub(super) async fn end_timers(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        let (config, now, mut put_off) = (self.service.config.load_full(), unit.now(), HashMap::default());
        for (id, timer) in sql::take_due_timers(&mut unit.db, now, TIMERS_PER_COMMIT).await? {
            let (Some(resolver), Some(json)) = (config.book.resolvers.get(&timer.rule), &timer.record) else {
                continue;
            };
            let earliest = resolver.policy().silent_for.map(|length| self.started_at + length.min(MAX_STARTING_GRACE));
            match (timer.kind, earliest) {
                (Kind::Silence, None) => (),
                (Kind::Silence, Some(due_at)) if due_at > now => drop(put_off.insert(id, Timer { due_at, ..timer })),
                _ => self.unwritten.arrivals.push(Arrival::Ripe(resolver.clone(), Box::new(Record::from_json(json)?))),
            }
        }
        sql::save_timers(&mut unit.db, HashSet::default(), put_off).await
    }
}
