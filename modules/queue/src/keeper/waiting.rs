//! Long polls. They wait inside the writer, first come, first served, so a job is leased in the commit that adds it.

use super::{Queues, Take};
use crate::address::Address;
use crate::job::Job;
use messaging_core::auth::Action;
use messaging_core::store::Unit;
use messaging_core::{Error, Refusal, StoreError};
use parking_lot::Mutex;
use std::sync::Arc;
use tokio::sync::oneshot;

type Outcome = Result<Vec<Job>, Refusal>;

/// Where a waiting take gets its answer. Either the writer claims it or the caller withdraws it, never both, so no
/// job is leased to somebody who has just given up.
#[derive(Clone)]
pub struct Reply(Arc<Mutex<Option<oneshot::Sender<Outcome>>>>);

impl Reply {
    pub fn new() -> (Self, oneshot::Receiver<Outcome>) {
        let (sender, receiver) = oneshot::channel();
        (Reply(Arc::new(Mutex::new(Some(sender)))), receiver)
    }

    /// False if the writer has claimed it.
    pub fn withdraw(&self) -> bool {
        self.claim().is_some()
    }

    fn claim(&self) -> Option<oneshot::Sender<Outcome>> {
        self.0.lock().take().filter(|sender| !sender.is_closed())
    }

    fn is_wanted(&self) -> bool {
        self.0.lock().as_ref().is_some_and(|sender| !sender.is_closed())
    }
}

pub struct Waiter {
    take: Take,
    reply: Reply,
}

impl Drop for Waiter {
    /// A reload drops the waiters, and their callers have to hear of it.
    fn drop(&mut self) {
        self.reply.claim();
    }
}

impl Queues {
    /// Leases jobs. If there are none, a `reply` joins those that wait.
    pub async fn take_or_wait(
        &mut self,
        unit: &mut Unit,
        address: &Address,
        take: Take,
        reply: Option<Reply>,
    ) -> Result<Vec<Job>, Error> {
        let shelf = self.open(unit, Some(&take.who), Action::Subscribe, address).await?;
        let repeated = self.repeat(unit, shelf, &take).await?;
        if !repeated.is_empty() {
            return Ok(repeated);
        }
        self.serve_waiters_of(unit, shelf).await?;
        match (self.lease(unit, shelf, &take).await?, reply) {
            (Some(jobs), Some(reply)) if jobs.is_empty() => answer(unit, reply.claim(), Ok(jobs)),
            (Some(jobs), _) => return Ok(jobs),
            (None, Some(reply)) => {
                let waiters = self.waiters.entry(address.clone()).or_default();
                if waiters.len() == waiters.capacity() {
                    waiters.retain(|waiter| waiter.reply.is_wanted());
                    waiters.reserve(waiters.len());
                }
                waiters.push_back(Waiter { take, reply });
            }
            (None, None) => (),
        }
        Ok(Vec::new())
    }

    pub(super) async fn serve_waiters(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        if !self.waiters.is_empty() {
            for shelf in Vec::from_iter(self.unwritten.counts.union(&self.unwritten.stirred).copied()) {
                self.serve_waiters_of(unit, shelf).await?;
            }
        }
        Ok(())
    }

    async fn serve_waiters_of(&mut self, unit: &mut Unit, shelf: i64) -> Result<(), StoreError> {
        let Some(address) = self.by_shelf.get(&shelf).map(|queue| queue.address.clone()) else { return Ok(()) };
        let Some(mut waiters) = self.waiters.remove(&address) else { return Ok(()) };
        while self.by_shelf[&shelf].counts.waiting > 0
            && let Some(Waiter { take, reply }) = waiters.front()
        {
            // Only when groups hold jobs back can there be waiting jobs and none to take.
            if reply.is_wanted() && !self.has_ready(unit, shelf).await? {
                break;
            }
            if let Some(sender) = reply.claim() {
                let outcome = match take.who.check(Action::Subscribe, address.topic()) {
                    Ok(()) => Ok(self.lease(unit, shelf, take).await?.unwrap_or_default()),
                    Err(refusal) => Err(refusal),
                };
                answer(unit, Some(sender), outcome);
            }
            waiters.pop_front();
        }
        if !waiters.is_empty() {
            self.waiters.insert(address, waiters);
        }
        Ok(())
    }

    async fn has_ready(&mut self, unit: &mut Unit, shelf: i64) -> Result<bool, StoreError> {
        self.write_jobs_on(unit, shelf).await?;
        super::sql::has_ready(&mut unit.db, shelf).await
    }

    pub(super) fn turn_waiters_away(&mut self, address: &Address) -> impl FnOnce() + use<> {
        let senders = Vec::from_iter(
            self.waiters.remove(address).into_iter().flatten().filter_map(|waiter| waiter.reply.claim()),
        );
        let refusal = address.missing();
        move || senders.into_iter().for_each(|sender| drop(sender.send(Err(refusal.clone()))))
    }
}

fn answer(unit: &mut Unit, sender: Option<oneshot::Sender<Outcome>>, outcome: Outcome) {
    if let Some(sender) = sender {
        unit.after_commit(move || drop(sender.send(outcome)));
    }
}
