//! Adding jobs and mail.

use super::{Queue, Queues, sql};
use crate::address::{Address, Kind};
use crate::job::{Content, Head, Job, NewJob, State};
use foldhash::{HashMap, HashSet};
use messaging_core::auth::{Action, Principal};
use messaging_core::bus::{Envelope, Matches, Message};
use messaging_core::clock::Millis;
use messaging_core::store::{Unit, digest};
use messaging_core::{Error, Refusal, RefusalKind};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Sent {
    pub id: i64,
    /// An earlier job had the same idempotency key. `id` is that job's, and nothing was added.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub duplicate: bool,
}

impl Queues {
    /// Adds all the jobs or none.
    pub async fn send(
        &mut self,
        unit: &mut Unit,
        who: Option<&Principal>,
        address: &Address,
        jobs: Vec<NewJob>,
    ) -> Result<Vec<Sent>, Error> {
        let shelf = self.open(unit, who, Action::Publish, address).await?;
        unit.check_room()?;
        let Queue { id: queue, settings, .. } = self.by_shelf[&shelf].clone();
        // The senders to a mailbox know nothing of each other, so each has keys and groups of their own.
        let sender = who.filter(|_| address.kind == Kind::Mailbox).map(|who| &who.user);
        let scope = [queue, sender.map_or(0, |user| user.id)].map(i64::to_be_bytes).concat();
        let keys = Vec::from_iter(jobs.iter().map(|job| Some(digest(&[&scope, job.key.as_ref()?.as_bytes()]))));
        let mut known = self.find_keys(unit, &keys).await?;

        let new_keys = HashSet::from_iter(keys.iter().flatten().filter(|key| !known.contains_key(*key))).len();
        self.check_length(shelf, new_keys + keys.iter().filter(|key| key.is_none()).count())?;
        let mut sent = Vec::with_capacity(jobs.len());
        for (mut job, key) in jobs.into_iter().zip(keys) {
            if let Some(&id) = key.as_ref().and_then(|key| known.get(key)) {
                sent.push(Sent { id, duplicate: true });
                continue;
            }
            if let (Some(group), Some(sender)) = (&mut job.group, sender) {
                *group = format!("{}/{group}", sender.name);
            }
            let id = self.add(unit, shelf, job).head.id;
            if let Some(key) = key {
                known.insert(key.clone(), id);
                self.add_key(unit, key, id, settings.deduplication_window);
            }
            sent.push(Sent { id, duplicate: false });
        }
        Ok(sent)
    }

    /// The ids that these keys stand for, as far as they still count.
    pub(super) async fn find_keys(
        &self,
        unit: &mut Unit,
        keys: &[Option<Vec<u8>>],
    ) -> Result<HashMap<Vec<u8>, i64>, Error> {
        let stored = sql::find_keys(&mut unit.db, Vec::from_iter(keys.iter().flatten()).into_iter()).await?;
        let stored = stored.into_iter().filter(|key| key.2 > unit.now()).map(|(key, id, _)| (key, id));
        let unwritten = keys.iter().flatten().filter_map(|key| Some((key.clone(), self.unwritten.keys.get(key)?.0)));
        Ok(stored.chain(unwritten).collect())
    }

    pub(super) fn add_key(&mut self, unit: &mut Unit, key: Vec<u8>, id: i64, window: Millis) {
        self.unwritten.keys.insert(key, (id, unit.now() + window));
        unit.wake_at::<Self>(unit.now() + window + super::deadlines::KEY_SLACK);
    }

    fn check_length(&self, shelf: i64, more: usize) -> Result<(), Refusal> {
        let queue = &self.by_shelf[&shelf];
        let (limit, key) = match queue.address.kind {
            Kind::Mailbox => (Some(self.service.config.load().mailbox_limit.get().into()), "queue.mailbox_limit"),
            _ => (queue.settings.max_length, "max_length"),
        };
        match limit.filter(|&limit| more > 0 && queue.counts.total() + more as i64 > limit) {
            Some(limit) => {
                Err(Refusal::new(RefusalKind::Full, format!("{} is full: `{key}` is {limit}", queue.address)))
            }
            None => Ok(()),
        }
    }

    /// Makes a job of a message for each queue whose `from` matches it. A listener cannot refuse, so no limit applies.
    pub(super) fn add_from_bus(&mut self, unit: &mut Unit, message: &Envelope) {
        if !self.sources.any(message.topic(), |_| true) {
            return;
        }
        let (sources, mut matches) = (self.sources.clone(), Matches::new());
        sources.find(message.topic(), |_| true, &mut matches);
        for (source, _) in matches {
            // A job made of the queue's own dead job would die and make the next.
            if let Some(&shelf) =
                self.shelves.get(&source.value).filter(|_| message.topic() != source.value.death_topic())
            {
                unit.add_weight(message.size());
                self.add(
                    unit,
                    shelf,
                    Content::new(message.sender(), Message { retain: false, ..message.view() }).into(),
                );
            }
        }
    }

    pub(super) fn add(&mut self, unit: &mut Unit, shelf: i64, NewJob { content, delay, group, .. }: NewJob) -> &Job {
        let (queue, now, id) = (&self.by_shelf[&shelf], unit.now(), unit.next_id());
        let due_at = Some(now + delay.unwrap_or(queue.settings.delay)).filter(|&time| time > now);
        let mut head = Head {
            position: id,
            id,
            state: State::Parked,
            attempts: 0,
            lease: 0,
            group,
            source: None,
            size: 0,
            run: None,
        };
        if queue.address.kind != Kind::Posts {
            head.state = if due_at.is_some() { State::Delayed } else { head.waiting_state() };
        }
        due_at.into_iter().chain(content.message.view().expires_at).for_each(|time| unit.wake_at::<Self>(time));
        self.watch_lifetime(unit, shelf, now);
        self.count(shelf, &head, 1);
        let job = Job { head, due_at, created_at: now, first_taken_at: None, error: None, content };
        &self.unwritten.jobs.push_mut((shelf, job)).1
    }
}
