//! Queues, mailboxes and topics, inside the writer. Each operation checks the caller's rights first, and refuses
//! before it changes anything.

mod catalog;
mod deadlines;
mod job_sql;
mod leases;
mod notes;
mod posts;
mod retries;
mod runs;
mod sending;
pub mod sql;
mod waiting;

pub use catalog::Summary;
pub use leases::{Lease, Take};
pub use notes::{NAME, QueueNote};
pub use retries::Failure;
pub use sending::Sent;
pub use waiting::Reply;

use crate::QueueService;
use crate::address::{Address, Kind};
use crate::job::{Head, Job, State};
use crate::settings::Settings;
use async_trait::async_trait;
use foldhash::{HashMap, HashSet};
use messaging_core::bus::{Envelope, FilterMap};
use messaging_core::clock::Millis;
use messaging_core::store::{Keeper, Note, Unit};
use messaging_core::{Error, StoreError};
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

/// The jobs that one commit moves or deletes in the background.
const SLICE: usize = 2048;
const MAX_REMEMBERED_LEASES: usize = 28_000;

#[derive(Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
pub struct Counts {
    /// Ready or parked.
    pub waiting: i64,
    pub delayed: i64,
    pub leased: i64,
}

impl Counts {
    pub fn total(self) -> i64 {
        self.waiting + self.delayed + self.leased
    }
}

#[derive(Clone)]
pub struct Queue {
    pub id: i64,
    pub address: Address,
    /// What its jobs are filed under. A purge takes a new one, and the old jobs go in the background.
    pub shelf: i64,
    /// Who created it, or whose mailbox it is.
    pub user_id: Option<i64>,
    pub settings: Arc<Settings>,
    pub created_at: Millis,
    pub changed_at: Millis,
    pub counts: Counts,
}

/// What the open transaction has changed and not written yet.
#[derive(Default)]
struct Unwritten {
    jobs: Vec<(i64, Job)>,
    /// By digest: the job's id, and when the key expires.
    keys: HashMap<Vec<u8>, (i64, Millis)>,
    /// Shelves whose counts changed.
    counts: HashSet<i64>,
    /// Those whose counts another node has changed, and that have waiters here.
    stirred: HashSet<i64>,
    /// Groups whose next job may have its turn.
    groups: HashSet<(i64, String)>,
}

pub struct Queues {
    service: Arc<QueueService>,
    /// The queues that take messages from the bus.
    sources: Arc<FilterMap<Address>>,
    by_shelf: HashMap<i64, Queue>,
    shelves: BTreeMap<Address, i64>,
    /// Queues and topics, which count against `queue.max_queues`.
    named: usize,
    unwritten: Unwritten,
    /// Jobs that are leased now, by shelf and position, so that settling them needs no query. It may lack any.
    leased: HashMap<(i64, i64), Head>,
    /// How many rows the last take read, as a guess for the next.
    rows_per_take: usize,
    waiters: HashMap<Address, VecDeque<waiting::Waiter>>,
    /// When the first job of a shelf may reach its queue's lifetime.
    lifetime_checks: HashMap<i64, Millis>,
}

impl Queues {
    pub fn new(service: Arc<QueueService>) -> Self {
        let (sources, by_shelf, shelves, unwritten, leased, waiters, lifetime_checks) = Default::default();
        Queues {
            service,
            sources,
            by_shelf,
            shelves,
            named: 0,
            rows_per_take: 1,
            unwritten,
            leased,
            waiters,
            lifetime_checks,
        }
    }

    /// Counts a job into (`change` 1) or out of (-1) its state.
    fn count(&mut self, shelf: i64, head: &Head, change: i64) {
        if head.state == State::Leased {
            self.leased.remove(&(shelf, head.position));
            // Another node could change it.
            if change > 0 && self.leased.len() < MAX_REMEMBERED_LEASES && self.service.context.cluster.is_none() {
                self.leased.insert((shelf, head.position), head.clone());
            }
        }
        let Some(Queue { counts, address, .. }) = self.by_shelf.get_mut(&shelf) else { return };
        *match head.state {
            State::Ready | State::Parked => &mut counts.waiting,
            State::Delayed => &mut counts.delayed,
            State::Leased => &mut counts.leased,
        } += change;
        self.unwritten.counts.insert(shelf);
        if let Some(group) = head.group.clone().filter(|_| address.kind != Kind::Dead) {
            self.unwritten.groups.insert((shelf, group));
        }
    }

    /// Makes the rows show every job that was added, and every group's turn.
    async fn write_jobs(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        sql::insert(&mut unit.db, runs::Run::pack(std::mem::take(&mut self.unwritten.jobs))).await?;
        sql::advance_groups(&mut unit.db, self.unwritten.groups.drain()).await
    }

    /// As [`Queues::write_jobs`], unless this shelf is unchanged. Then the other shelves' jobs can still gather.
    async fn write_jobs_on(&mut self, unit: &mut Unit, shelf: i64) -> Result<(), StoreError> {
        if self.unwritten.counts.contains(&shelf) { self.write_jobs(unit).await } else { Ok(()) }
    }

    async fn remove(&mut self, unit: &mut Unit, shelf: i64, heads: &[Head]) -> Result<(), StoreError> {
        if heads.is_empty() {
            return Ok(());
        }
        heads.iter().for_each(|head| self.count(shelf, head, -1));
        sql::delete(&mut unit.db, shelf, heads).await
    }

    /// Has jobs wait for their next taker, each after the delay that `delay_of` gives it.
    async fn requeue(
        &mut self,
        unit: &mut Unit,
        shelf: i64,
        heads: Vec<Head>,
        delay_of: impl Fn(&Head) -> Millis,
    ) -> Result<(), StoreError> {
        let mut alike = BTreeMap::<_, Vec<Head>>::new();
        for mut head in heads {
            self.count(shelf, &head, -1);
            let due_at = Some(unit.now() + delay_of(&head)).filter(|&time| time > unit.now());
            head.state = if due_at.is_some() { State::Delayed } else { head.waiting_state() };
            self.count(shelf, &head, 1);
            alike.entry((head.state, due_at)).or_default().push(head);
        }
        for ((state, due_at), heads) in alike {
            due_at.into_iter().for_each(|time| unit.wake_at::<Self>(time));
            sql::set_state(&mut unit.db, shelf, &heads, state, due_at).await?;
        }
        Ok(())
    }
}

fn by_shelf(jobs: Vec<sql::Shelved>) -> BTreeMap<i64, Vec<Head>> {
    let mut shelves = BTreeMap::<_, Vec<_>>::new();
    jobs.into_iter().for_each(|(shelf, head)| shelves.entry(shelf).or_default().push(head));
    shelves
}

#[async_trait]
impl Keeper for Queues {
    fn name(&self) -> &'static str {
        NAME
    }

    async fn load(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        *self = Queues::new(self.service.clone());
        self.load_catalog(unit).await?;
        self.service.credentials.replace_all(sql::credentials(&mut unit.db).await?);
        // A commit that was in doubt may have added posts that nobody was told of.
        self.service.channels.announce_to_all();
        Ok(())
    }

    async fn resume(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        self.declare(unit).await
    }

    async fn catch_up(&mut self, unit: &mut Unit, note: Note<'_>) -> Result<(), StoreError> {
        self.handle_note(unit, note.read()?)
    }

    /// Takes back what the workers of a daemon that has crashed held, or those of nodes that have left.
    async fn handle_roster(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        self.check_all_lifetimes(unit.now());
        let mut orphans = sql::held(&mut unit.db, None).await?;
        orphans.retain(|(_, head)| match unit.is_shared() {
            true => !unit.nodes().any(|node| Lease::is_on_node(head.lease, node)),
            false => !self.service.holders.contains(&head.lease),
        });
        self.take_back(unit, orphans).await
    }

    async fn request(&mut self, unit: &mut Unit, message: &Arc<Envelope>) -> Result<(), Error> {
        crate::bus::request(self, unit, message).await
    }

    fn keep(&mut self, unit: &mut Unit, message: &Arc<Envelope>) {
        self.add_from_bus(unit, message);
    }

    async fn flush(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        self.serve_waiters(unit).await?;
        self.write_jobs(unit).await?;
        sql::add_keys(&mut unit.db, self.unwritten.keys.drain()).await?;
        self.unwritten.stirred.clear();
        let changed = Vec::from_iter(self.unwritten.counts.drain().filter_map(|shelf| self.by_shelf.get(&shelf)));
        if !changed.is_empty() {
            unit.tell(NAME, || QueueNote::Counted(changed.iter().map(|queue| (queue.shelf, queue.counts)).collect()));
        }
        sql::save_counts(&mut unit.db, changed.iter().map(|queue| (queue.id, queue.counts)).collect()).await
    }

    async fn handle_deadline(&mut self, unit: &mut Unit) -> Result<Option<Millis>, StoreError> {
        self.handle_deadlines(unit).await
    }

    async fn handle_clock_jump(&mut self, unit: &mut Unit, jump: Millis) -> Result<(), StoreError> {
        sql::move_deadlines(&mut unit.db, jump).await
    }

    async fn erase_user(&mut self, unit: &mut Unit, user_id: i64) -> Result<(), StoreError> {
        self.write_jobs(unit).await?;
        let is_affected = |queue: &&Queue| match queue.address.kind {
            Kind::Mailbox => queue.user_id == Some(user_id),
            kind => kind == Kind::Posts && queue.counts.total() > 0,
        };
        for Queue { address, shelf, .. } in Vec::from_iter(self.by_shelf.values().filter(is_affected).cloned()) {
            if address.kind == Kind::Mailbox {
                self.drop_queue(unit, &address).await?;
            } else {
                let posts = sql::sent_by(&mut unit.db, shelf, user_id).await?;
                self.remove(unit, shelf, &posts).await?;
            }
        }
        sql::delete_subscriptions_of(&mut unit.db, user_id).await?;
        self.set_credentials(unit, user_id, None).await
    }
}

impl Queues {
    /// Replaces or removes a user's SQS access key and secret.
    pub async fn set_credentials(
        &self,
        unit: &mut Unit,
        user_id: i64,
        pair: Option<(String, String)>,
    ) -> Result<(), StoreError> {
        sql::set_credentials(&mut unit.db, user_id, pair.clone()).await?;
        unit.tell(NAME, || QueueNote::Credentials(user_id, pair.clone()));
        let service = self.service.clone();
        unit.after_commit(move || service.credentials.set(user_id, pair));
        Ok(())
    }
}
