//! The pipeline inside the writer: an event is stored in the commit of its message, and resolved there or later.

mod accounts;
mod deliveries;
mod digests;
mod fanout;
pub mod sql;
mod timers;

pub use deliveries::Outcome;
pub use fanout::Progress;

use crate::Notifications;
use crate::resolver::{self, Verdict};
use crate::sql::Delivery;
use async_trait::async_trait;
use foldhash::HashSet;
use messaging_core::bus::{Envelope, MAX_HOPS, Matches};
use messaging_core::clock::{self, Millis};
use messaging_core::store::{Keeper, Note, Unit, Value, digest};
use messaging_core::{StoreError, auth};
use std::sync::Arc;
use timers::{Arrival, Step, Timers};

/// The recipients that one commit resolves, and the rows that it deletes in the background.
const SLICE: usize = 2048;
/// What has outlived `notify.lifetime` is deleted in rounds, at most this much later.
const MAX_EXPIRY_SLACK: Millis = 3_600_000;

const NAME: &str = "notify";

/// What the nodes of a cluster tell each other.
#[derive(serde::Serialize, serde::Deserialize)]
enum PipelineNote {
    /// A user's, in JSON; `None` when they are removed.
    Preferences(i64, Option<String>),
    /// These notifiers have new deliveries.
    Work(Vec<String>),
    Backlog,
}

/// What the open transaction has collected and not written yet.
#[derive(Default)]
struct Unwritten {
    arrivals: Vec<Arrival>,
    timers: Timers,
    events: Vec<sql::EventRow>,
    actors: Vec<[Value; 2]>,
    inbox: Vec<[Value; 4]>,
    batches: Vec<[Value; 3]>,
    gathered: Vec<[Value; 5]>,
    new_deliveries: Vec<Delivery>,
    changed_deliveries: Vec<Delivery>,
    /// Notifiers that have new work.
    notifiers: HashSet<String>,
}

pub struct Pipeline {
    service: Arc<Notifications>,
    unwritten: Unwritten,
    /// How many more recipients this commit resolves.
    budget: usize,
    /// Some stored event has not been begun, so new ones wait behind it.
    has_backlog: bool,
    started_at: Millis,
}

impl Pipeline {
    pub fn new(service: Arc<Notifications>) -> Self {
        Pipeline {
            service,
            unwritten: Unwritten::default(),
            budget: SLICE,
            has_backlog: false,
            started_at: clock::now(),
        }
    }

    fn expiry_of(&self, time: Millis) -> Millis {
        let lifetime = clock::after(0, self.service.config.load().lifetime.0);
        time + lifetime + (lifetime / 100).min(MAX_EXPIRY_SLACK)
    }

    async fn write(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        let Unwritten {
            timers,
            events,
            actors,
            inbox,
            batches,
            gathered,
            new_deliveries,
            changed_deliveries,
            notifiers,
            arrivals,
        } = std::mem::take(&mut self.unwritten);
        self.unwritten.arrivals = arrivals;
        if !events.is_empty() {
            unit.wake_at::<Self>(self.expiry_of(unit.now()));
        }
        sql::add_events(&mut unit.db, events).await?;
        sql::add_actors(&mut unit.db, actors).await?;
        timers.save(&mut unit.db).await?;
        sql::add_to_inboxes(&mut unit.db, inbox, batches).await?;
        sql::gather(&mut unit.db, gathered).await?;
        sql::add_deliveries(&mut unit.db, new_deliveries).await?;
        sql::change_deliveries(&mut unit.db, changed_deliveries).await?;
        if !notifiers.is_empty() {
            unit.tell(NAME, || PipelineNote::Work(notifiers.iter().cloned().collect()));
            let service = self.service.clone();
            unit.after_commit(move || notifiers.into_iter().for_each(|notifier| service.wake_worker(notifier)));
        }
        Ok(())
    }
}

#[async_trait]
impl Keeper for Pipeline {
    fn name(&self) -> &'static str {
        NAME
    }

    async fn load(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        (self.unwritten, self.budget) = (Unwritten::default(), SLICE);
        let preferences = sql::preferences(&mut unit.db).await?;
        *self.service.preferences.write() = preferences;
        Ok(())
    }

    async fn resume(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        let secret = sql::secret(&mut unit.db, "links", || auth::random_bytes::<32>().into()).await?;
        self.service.secret.store(Some(Arc::new(secret)));
        Ok(())
    }

    async fn catch_up(&mut self, unit: &mut Unit, note: Note<'_>) -> Result<(), StoreError> {
        match note.read()? {
            PipelineNote::Preferences(user_id, None) => drop(self.service.preferences.write().remove(&user_id)),
            PipelineNote::Preferences(user_id, Some(json)) => {
                let preferences = serde_json::from_str(&json).map_err(StoreError::new)?;
                self.service.preferences.write().insert(user_id, Arc::new(preferences));
            }
            PipelineNote::Work(notifiers) => {
                notifiers.into_iter().for_each(|notifier| self.service.wake_worker(notifier))
            }
            PipelineNote::Backlog => {
                self.has_backlog = true;
                unit.wake_at::<Self>(0);
            }
        }
        Ok(())
    }

    /// This node may have come to lead.
    async fn handle_roster(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        self.unwritten.notifiers.extend(sql::busy_notifiers(&mut unit.db).await?);
        Ok(())
    }

    fn keep(&mut self, unit: &mut Unit, message: &Arc<Envelope>) {
        let (config, topic, mut matches) = (self.service.config.load(), message.topic(), Matches::new());
        config.book.filters.find(topic, |_| true, &mut matches);
        for (entry, _) in matches {
            let (resolver, now) = (&entry.value, unit.now());
            let rule = &resolver.policy().name;
            let verdict = resolver::evaluate(resolver.as_ref(), &self.service.context, message, now);
            let mut tallies = self.service.tallies.lock();
            let tally = tallies.entry(rule.clone()).or_default();
            let step = match verdict {
                Verdict::Accepted(_) if message.hops() >= MAX_HOPS => {
                    tally.add_fault(
                        rule,
                        topic,
                        &format!("a chain of notifications was stopped at its limit of {MAX_HOPS} hops"),
                        now,
                    );
                    continue;
                }
                Verdict::Accepted(record) => {
                    tally.accepted += 1;
                    record.faults.first().inspect(|fault| tally.add_fault(rule, topic, fault, now));
                    unit.add_weight(message.size() + 2 * record.content.body.len());
                    let view = message.view();
                    let retained =
                        view.retain.then(|| digest(&[view.payload]).first_chunk().copied().map(i64::from_be_bytes));
                    Step::Accepted(record, retained.flatten())
                }
                Verdict::Declined(key) => {
                    tally.declined += 1;
                    Step::Declined(topic.into(), key)
                }
                Verdict::Faulty(fault) => {
                    tally.add_fault(rule, topic, &fault, now);
                    Step::Declined(topic.into(), None)
                }
            };
            self.unwritten.arrivals.push(Arrival { resolver: resolver.clone(), step });
        }
    }

    async fn flush(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        if !self.unwritten.arrivals.is_empty() {
            self.take_in_arrivals(unit).await?;
        }
        self.budget = SLICE;
        self.write(unit).await
    }

    async fn handle_deadline(&mut self, unit: &mut Unit) -> Result<Option<Millis>, StoreError> {
        let now = unit.now();
        self.end_timers(unit).await?;
        self.resolve_stored_events(unit).await?;
        self.write(unit).await?;
        self.send_digests(unit).await?;
        let cutoff = now - clock::after(0, self.service.config.load().lifetime.0);
        let oldest = sql::expire(&mut unit.db, cutoff, SLICE).await?;
        let expiry = oldest.map(|time| if time <= cutoff { now } else { self.expiry_of(time) });
        Ok(sql::next_deadline(&mut unit.db).await?.into_iter().chain(expiry).min())
    }

    async fn handle_clock_jump(&mut self, unit: &mut Unit, jump: Millis) -> Result<(), StoreError> {
        self.started_at += jump;
        sql::move_deadlines(&mut unit.db, jump).await?;
        self.handle_roster(unit).await
    }

    async fn sign_out(&mut self, unit: &mut Unit, user_id: i64, sessions: auth::SignOut) -> Result<(), StoreError> {
        let (config, old) = (self.service.config.load_full(), self.service.preferences_of(user_id));
        let mut addresses = old.addresses.clone();
        addresses.retain(|name, address| {
            let Some(channel) = config.book.channels.get(name) else { return true };
            channel.notifier.without(address, sessions).map(|rest| *address = rest).is_some()
        });
        if addresses != old.addresses {
            // It is refused only for a user who is gone.
            let _ = messaging_core::Error::split(
                self.change_preferences(unit, user_id, |preferences| preferences.addresses = addresses).await,
            )?;
        }
        Ok(())
    }

    async fn erase_user(&mut self, unit: &mut Unit, user_id: i64) -> Result<(), StoreError> {
        self.flush(unit).await?;
        unit.tell(NAME, || PipelineNote::Preferences(user_id, None));
        self.service.preferences.write().remove(&user_id);
        sql::erase_user(&mut unit.db, user_id).await
    }
}
