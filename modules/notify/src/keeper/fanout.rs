//! The first stage: an event becomes an inbox entry or a delivery for each recipient and notifier.

use super::timers::cooldown_id;
use super::{Pipeline, SLICE, sql};
use crate::notifiers::{Channel, INBOX, Letter};
use crate::preferences::{Decision, Preferences};
use crate::record::{Content, Record, to_json};
use crate::resolver::{Offer, Policy};
use crate::rulebook::Rulebook;
use crate::sql::{Delivery, State};
use crate::{Notifications, inbox, recipients};
use messaging_core::auth::User;
use messaging_core::clock::{Millis, Time};
use messaging_core::store::Unit;
use messaging_core::{StoreError, values};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::sync::Arc;

/// An event with more recipients than this leaves the rest to later commits.
const FIRST_SLICE: usize = 256;
const EVENTS_PER_COMMIT: usize = 64;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    /// The id of the last recipient who is resolved.
    pub after: i64,
    pub is_done: bool,
    pub recipients: usize,
    /// The notifiers of places that have been told.
    pub places: BTreeSet<String>,
    /// The number of the digest that it goes into, and when that is sent.
    pub digest: Option<(i64, Millis)>,
    /// The first of the recipients whom a cooldown has kept it from.
    pub cooling: Vec<i64>,
}

/// An event that is stored, or about to be.
pub struct Notice<'a> {
    pub id: i64,
    pub policy: &'a Policy,
    pub record: &'a Record,
    pub entry: &'a str,
}

/// What inboxes show of an event.
pub fn inbox_entry(service: &Notifications, book: &Rulebook, policy: &Policy, record: &Record) -> String {
    #[derive(Serialize)]
    struct Entry<'a> {
        rule: &'a str,
        #[serde(flatten)]
        content: Content,
        time: Time,
    }
    let mut content = record.content.clone();
    if let Ok(parcel) =
        book.channels[INBOX].compose(&Letter::new(service, &book.channels[INBOX], Some(policy), record, None, 0))
    {
        (content.title, content.body) = (parcel.title, parcel.body);
    }
    to_json(&Entry { rule: &policy.name, content, time: Time(record.facts.time) })
}

impl Pipeline {
    pub(super) async fn add_event(
        &mut self,
        unit: &mut Unit,
        policy: &Policy,
        record: &Record,
        mut progress: Progress,
    ) -> Result<(), StoreError> {
        let config = self.service.config.load_full();
        let (id, entry) = (unit.next_id(), inbox_entry(&self.service, &config.book, policy, record));
        if self.budget == 0 && !std::mem::replace(&mut self.has_backlog, true) {
            unit.tell(super::NAME, || super::PipelineNote::Backlog);
        }
        if !self.has_backlog {
            self.resolve(unit, &config.book, &Notice { id, policy, record, entry: &entry }, &mut progress, FIRST_SLICE)
                .await?;
        }
        self.store_event(unit, id, record, &progress, entry);
        Ok(())
    }

    pub(super) fn store_event(
        &mut self,
        unit: &mut Unit,
        id: i64,
        record: &Record,
        progress: &Progress,
        entry: String,
    ) {
        let due_at = (!progress.is_done).then_some(unit.now());
        due_at.inspect(|&time| unit.wake_at::<Self>(time));
        let actors =
            BTreeSet::from_iter(record.events.iter().chain([record]).filter_map(|event| event.recipients.actor));
        self.unwritten.actors.extend(actors.into_iter().map(|actor| values![id, actor]));
        let rule = record.facts.rule.as_str();
        self.unwritten.events.push(values![id, rule, unit.now(), due_at, to_json(progress), entry, to_json(record)]);
    }

    /// Events take turns, so that a wide one holds no other up.
    pub(super) async fn resolve_stored_events(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        let (config, mut changes) = (self.service.config.load_full(), Vec::new());
        let events = sql::unresolved_events(&mut unit.db, EVENTS_PER_COMMIT).await?;
        self.has_backlog = events.len() == EVENTS_PER_COMMIT;
        for (id, progress, entry, record) in events {
            let (mut progress, record): (Progress, _) =
                (serde_json::from_str(&progress).map_err(StoreError::new)?, Record::from_json(&record)?);
            match config.book.resolver(&record.facts.rule) {
                // Some is left for the events that this commit brings.
                _ if self.budget <= FIRST_SLICE => {
                    self.has_backlog |= progress.after == 0;
                    continue;
                }
                Ok(resolver) => {
                    let notice = Notice { id, policy: resolver.policy(), record: &record, entry: &entry };
                    self.resolve(unit, &config.book, &notice, &mut progress, SLICE - FIRST_SLICE).await?;
                }
                Err(_) => progress.is_done = true,
            }
            changes.push(values![id, (!progress.is_done).then_some(unit.now()), to_json(&progress)]);
        }
        sql::save_progress(&mut unit.db, changes).await
    }

    async fn resolve(
        &mut self,
        unit: &mut Unit,
        book: &Rulebook,
        notice: &Notice<'_>,
        progress: &mut Progress,
        limit: usize,
    ) -> Result<(), StoreError> {
        let slice =
            recipients::slice(&self.service.context, &mut unit.db, notice.record, progress.after, limit).await?;
        self.budget = self.budget.saturating_sub(slice.candidates.len());
        let mut users =
            Vec::from_iter(slice.candidates.into_iter().filter(|it| it.exclusion.is_none()).map(|it| it.user));
        progress.recipients += users.len();
        (progress.after, progress.is_done) = (slice.next.unwrap_or(progress.after), slice.next.is_none());

        self.tell_places(unit, book, notice, progress, &users).await?;
        if let Some(length) = notice.policy.cooldown {
            let (timers, id_of) =
                (&mut self.unwritten.timers, |user: &Arc<User>| cooldown_id(notice.record, user.id, ""));
            timers.load(&mut unit.db, users.iter().map(id_of).collect()).await?;
            progress.cooling.extend(
                users
                    .extract_if(.., |user| timers.is_cooling(unit, id_of(user), notice.record, length))
                    .map(|user| user.id),
            );
            progress.cooling.truncate(FIRST_SLICE);
        }
        match progress.digest {
            Some((digest, due_at)) => {
                unit.wake_at::<Self>(due_at);
                self.unwritten
                    .gathered
                    .extend(users.iter().map(|user| values![due_at, digest, user.id, "", notice.id]));
            }
            None => self.notify(unit, book, notice, &users),
        }
        Ok(())
    }

    async fn tell_places(
        &mut self,
        unit: &mut Unit,
        book: &Rulebook,
        notice: &Notice<'_>,
        progress: &mut Progress,
        users: &[Arc<User>],
    ) -> Result<(), StoreError> {
        for place in book.channels.values().filter(|channel| channel.is_place()) {
            let is_active = notice.policy.offer(&place.name) == Offer::Active;
            let is_wanted = match progress.recipients {
                0 => progress.is_done && is_active,
                _ => self.service.is_place_wanted(notice.policy, place, notice.record, users),
            };
            if !is_wanted || !progress.places.insert(place.name.clone()) {
                if progress.is_done && is_active && !progress.places.contains(&place.name) {
                    self.add_delivery(unit, notice.id, place, 0, Decision::Skip("every recipient has switched it off"));
                }
                continue;
            }
            let (timers, id) = (&mut self.unwritten.timers, cooldown_id(notice.record, 0, &place.name));
            timers.load(&mut unit.db, Vec::from_iter(notice.policy.cooldown.map(|_| id.clone()))).await?;
            match progress.digest {
                _ if notice
                    .policy
                    .cooldown
                    .is_some_and(|length| timers.is_cooling(unit, id, notice.record, length)) =>
                {
                    self.add_delivery(unit, notice.id, place, 0, Decision::Skip("it came during a cooldown"));
                }
                Some((digest, due_at)) => {
                    self.unwritten.gathered.push(values![due_at, digest, 0i64, &*place.name, notice.id])
                }
                None => self.add_delivery(unit, notice.id, place, 0, Decision::Send),
            }
        }
        Ok(())
    }

    pub(super) fn notify(&mut self, unit: &mut Unit, book: &Rulebook, notice: &Notice<'_>, users: &[Arc<User>]) {
        let (channels, mut at_once) =
            (Vec::from_iter(book.channels.values().filter(|channel| !channel.is_place())), Vec::new());
        let (service, none) = (self.service.clone(), Preferences::default());
        let everybodys = service.preferences.read();
        for user in users {
            let preferences = everybodys.get(&user.id).map_or(&none, Arc::as_ref);
            for channel in &channels {
                match preferences.decide(notice.policy, channel, user, notice.record.content.priority, unit.now()) {
                    Decision::Send if channel.name == INBOX => at_once.push(&**user),
                    decision => self.add_delivery(unit, notice.id, channel, user.id, decision),
                }
            }
        }
        drop(everybodys);
        self.add_to_inboxes(unit, notice.id, notice.entry, &at_once, notice.record.hops_to_person());
    }

    pub(super) fn add_to_inboxes(&mut self, unit: &mut Unit, event_id: i64, entry: &str, users: &[&User], hops: u8) {
        let mut entries = Vec::with_capacity(users.len());
        for user in users {
            let id = unit.next_id();
            self.unwritten.inbox.push(values![user.id, id, event_id, inbox::UNREAD]);
            entries.push((id, inbox::topic_of(&user.name)));
        }
        if let Some(&(first_id, _)) = entries.first() {
            let user_ids = Vec::from_iter(users.iter().flat_map(|user| user.id.to_be_bytes()));
            self.unwritten.batches.push(values![event_id, first_id, user_ids]);
        }
        let entry = entry.to_owned();
        unit.emit_entries(entries, hops, move |id| inbox::entry_json(id, inbox::UNREAD.into(), &entry));
    }

    pub(super) fn add_delivery(
        &mut self,
        unit: &mut Unit,
        event_id: i64,
        channel: &Channel,
        user_id: i64,
        decision: Decision,
    ) {
        let (state, due_at, reason) = match decision {
            Decision::Send => (State::Pending, Some(unit.now()), None),
            Decision::HoldUntil(time) => (State::Held, Some(time), None),
            Decision::Skip(reason) => (State::Skipped, None, Some(reason.into())),
            Decision::Off(_) => return,
        };
        let (id, notifier, changed_at) = (unit.next_id(), channel.name.clone(), unit.now());
        self.unwritten.notifiers.extend(due_at.map(|_| notifier.clone()));
        self.unwritten.new_deliveries.push(Delivery {
            id,
            notifier,
            event_id,
            user_id,
            state,
            attempts: 0,
            due_at,
            changed_at,
            reason,
        });
    }
}
