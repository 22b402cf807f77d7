//! Taking jobs, and what a worker does with those it has.

use super::{Queues, by_shelf, sql};
use crate::address::Address;
use crate::job::{Head, Job, Receipt, State};
use foldhash::HashSet;
use messaging_core::auth::{Action, Principal};
use messaging_core::clock::Millis;
use messaging_core::store::{Unit, digest};
use messaging_core::{Error, Refusal, StoreError};
use std::sync::Arc;

/// How often one take looks again when all that it found had expired.
const MAX_ROUNDS: usize = 64;
const TAKE_KEY_WINDOW: Millis = 300_000;

#[derive(Clone, Copy)]
pub enum Lease {
    /// For this long, or for the queue's own lease.
    For(Option<Millis>),
    /// For as long as a connection lasts. Its id is negative, so that no receipt names it.
    Held(i64),
}

impl Lease {
    const KEY_BITS: u32 = 40;

    /// The id for the connection with this key on this node.
    pub fn held_by(node: i64, key: i64) -> i64 {
        -(node << Self::KEY_BITS | key)
    }

    pub fn is_on_node(lease: i64, node: i64) -> bool {
        -lease >> Self::KEY_BITS == node
    }
}

#[derive(Clone)]
pub struct Take {
    pub who: Arc<Principal>,
    /// With 0 nothing is leased, and a wait ends when something could be.
    pub max: usize,
    pub lease: Lease,
    /// A repeat with this key gets the same grouped jobs again, while their lease runs.
    pub key: Option<String>,
}

impl Take {
    pub fn new(who: Arc<Principal>, max: usize, lease: Lease) -> Self {
        Take { who, max, lease, key: None }
    }

    fn key_on(&self, shelf: i64) -> Option<Vec<u8>> {
        Some(digest(&[b"take", &shelf.to_be_bytes(), &self.who.user.id.to_be_bytes(), self.key.as_ref()?.as_bytes()]))
    }
}

impl Queues {
    /// The next jobs, in order. Of a group these are its first ones, and only if none of it is leased.
    async fn next_jobs(&mut self, unit: &mut Unit, shelf: i64, max: usize) -> Result<Vec<Job>, StoreError> {
        let (lifetime, now, mut jobs) = (self.by_shelf[&shelf].settings.lifetime, unit.now(), Vec::new());
        for _ in 0..MAX_ROUNDS {
            if self.by_shelf[&shelf].counts.waiting == 0 {
                break;
            }
            self.write_jobs_on(unit, shelf).await?;
            jobs = sql::ready(&mut unit.db, shelf, max, &mut self.rows_per_take).await?;
            let expired = Vec::from_iter(jobs.extract_if(.., |job| job.is_expired(lifetime, now)).map(|job| job.head));
            self.remove(unit, shelf, &expired).await?;
            if expired.is_empty() || !jobs.is_empty() {
                break;
            }
        }
        for first in 0..jobs.len() {
            if jobs[first].head.group.is_none() || jobs.len() == max {
                continue;
            }
            let room = sql::READ_BYTES - jobs.iter().map(|job| job.head.size).sum::<i64>();
            let behind = sql::behind(&mut unit.db, shelf, &jobs[first].head, max - jobs.len(), room).await?;
            jobs.extend(
                behind.into_iter().take_while(|job| job.head.state == State::Parked && !job.is_expired(lifetime, now)),
            );
        }
        jobs.sort_unstable_by_key(|job| job.head.position);
        Ok(jobs)
    }

    /// The jobs of an earlier take with the same key, with their lease renewed.
    pub(super) async fn repeat(&mut self, unit: &mut Unit, shelf: i64, take: &Take) -> Result<Vec<Job>, Error> {
        let (Some(key), Lease::For(time)) = (take.key_on(shelf), take.lease) else { return Ok(Vec::new()) };
        let Some(&lease) = self.find_keys(unit, &[Some(key.clone())]).await?.get(&key) else { return Ok(Vec::new()) };
        let jobs = sql::grouped_under(&mut unit.db, shelf, lease).await?;
        self.extend(unit, shelf, &Vec::from_iter(jobs.iter().map(|job| job.head.clone())), time).await?;
        Ok(jobs)
    }

    /// `None` if there is nothing to take.
    pub(super) async fn lease(
        &mut self,
        unit: &mut Unit,
        shelf: i64,
        take: &Take,
    ) -> Result<Option<Vec<Job>>, StoreError> {
        let mut jobs = self.next_jobs(unit, shelf, take.max.max(1)).await?;
        if jobs.is_empty() || take.max == 0 {
            return Ok((!jobs.is_empty()).then(Vec::new));
        }
        let now = unit.now();
        let (lease, until) = match take.lease {
            Lease::For(time) => (unit.next_id(), now + time.unwrap_or(self.by_shelf[&shelf].settings.lease)),
            Lease::Held(lease) => (lease, sql::HELD),
        };
        let heads = Vec::from_iter(jobs.iter().map(|job| job.head.clone()));
        sql::lease(&mut unit.db, shelf, &heads, (lease, until), now).await?;
        if until != sql::HELD {
            unit.wake_at::<Self>(until);
        }
        if let Some(key) = take.key_on(shelf) {
            self.add_key(unit, key, lease, TAKE_KEY_WINDOW);
        }
        for Job { head, due_at, first_taken_at, .. } in &mut jobs {
            self.count(shelf, head, -1);
            (head.state, head.lease, head.attempts) = (State::Leased, lease, head.attempts + 1);
            (*due_at, *first_taken_at) = (Some(until), first_taken_at.or(Some(now)));
            self.count(shelf, head, 1);
            unit.add_weight(head.size as usize);
        }
        Ok(Some(jobs))
    }

    /// Takes and acknowledges in one step.
    pub async fn pop(
        &mut self,
        unit: &mut Unit,
        who: &Principal,
        address: &Address,
        max: usize,
    ) -> Result<Vec<Job>, Error> {
        let shelf = self.open(unit, Some(who), Action::Subscribe, address).await?;
        let jobs = self.next_jobs(unit, shelf, max).await?;
        unit.add_weight(jobs.iter().map(|job| job.head.size as usize).sum());
        self.remove(unit, shelf, &Vec::from_iter(jobs.iter().map(|job| job.head.clone()))).await?;
        Ok(jobs)
    }

    /// The queue's shelf, and the jobs whose latest lease one of the receipts is for, ended or not.
    pub async fn find_receipts(
        &mut self,
        unit: &mut Unit,
        who: Option<&Principal>,
        address: &Address,
        receipts: &[Receipt],
    ) -> Result<(i64, Vec<Head>), Error> {
        let shelf = self.open(unit, who, Action::Subscribe, address).await?;
        let mut positions = Vec::from_iter(receipts.iter().map(|receipt| receipt.position));
        positions.sort_unstable();
        positions.dedup();
        let remembered = positions.iter().map(|&position| self.leased.get(&(shelf, position)).cloned());
        let mut heads = match remembered.collect() {
            Some(heads) => heads,
            None => sql::at(&mut unit.db, shelf, positions.into_iter()).await?,
        };
        let wanted = HashSet::from_iter(receipts);
        heads.retain(|head| wanted.contains(&head.receipt()));
        Ok((shelf, heads))
    }

    /// As [`Queues::find_receipts`], but refuses all of them if one is for no running lease.
    pub async fn leased(
        &mut self,
        unit: &mut Unit,
        who: &Principal,
        address: &Address,
        receipts: &[Receipt],
    ) -> Result<(i64, Vec<Head>), Error> {
        let (shelf, mut heads) = self.find_receipts(unit, Some(who), address, receipts).await?;
        heads.retain(|head| head.state == State::Leased);
        if heads.len() < receipts.len() {
            let running = HashSet::from_iter(heads.iter().map(Head::receipt));
            let stale =
                Vec::from_iter(receipts.iter().filter(|receipt| !running.contains(receipt)).map(Receipt::to_string));
            if !stale.is_empty() {
                let cause = "nothing was changed, because the lease has ended for these stale receipts";
                return Err(Refusal::conflict(format!("{cause}: {}", stale.join(", "))).into());
            }
        }
        Ok((shelf, heads))
    }

    pub async fn acknowledge(&mut self, unit: &mut Unit, shelf: i64, heads: &[Head]) -> Result<(), Error> {
        Ok(self.remove(unit, shelf, heads).await?)
    }

    /// Has the leases end this long from now, or after the queue's own lease.
    pub async fn extend(
        &mut self,
        unit: &mut Unit,
        shelf: i64,
        heads: &[Head],
        time: Option<Millis>,
    ) -> Result<(), Error> {
        let until = unit.now() + time.unwrap_or(self.by_shelf[&shelf].settings.lease);
        unit.wake_at::<Self>(until);
        Ok(sql::set_state(&mut unit.db, shelf, heads, State::Leased, Some(until)).await?)
    }

    /// Takes back what a connection held and never failed at, so it has used no attempt.
    pub async fn take_back(&mut self, unit: &mut Unit, held: Vec<sql::Shelved>) -> Result<(), StoreError> {
        for (shelf, heads) in by_shelf(held) {
            sql::uncount_attempt(&mut unit.db, shelf, &heads).await?;
            self.requeue(unit, shelf, heads, |_| 0).await?;
        }
        Ok(())
    }
}
