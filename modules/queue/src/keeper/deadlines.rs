//! What happens with time: delays and leases end, jobs, posts and keys expire, and purged jobs are deleted.

use super::retries::Failure;
use super::{Queues, SLICE, by_shelf, sql};
use crate::job::State;
use messaging_core::StoreError;
use messaging_core::clock::Millis;
use messaging_core::store::Unit;

/// Expired keys count for nothing, so deleting them can wait for more to gather.
pub const KEY_SLACK: Millis = 60_000;

impl Queues {
    /// Sees to it that a job created at this time is deleted at the end of its queue's lifetime.
    pub(super) fn watch_lifetime(&mut self, unit: &mut Unit, shelf: i64, created_at: Millis) {
        if let Some(lifetime) = self.by_shelf.get(&shelf).and_then(|queue| queue.settings.lifetime) {
            unit.wake_at::<Self>(*self.lifetime_checks.entry(shelf).or_insert(created_at + lifetime));
        }
    }

    pub(super) async fn handle_deadlines(&mut self, unit: &mut Unit) -> Result<Option<Millis>, StoreError> {
        let now = unit.now();
        self.write_jobs(unit).await?;
        for (shelf, heads) in by_shelf(sql::expired(&mut unit.db, now, SLICE).await?) {
            self.remove(unit, shelf, &heads).await?;
        }
        self.end_lifetimes(unit).await?;
        for (shelf, heads) in by_shelf(sql::due(&mut unit.db, now, SLICE).await?) {
            let (leased, delayed) = heads.into_iter().partition(|head| head.state == State::Leased);
            self.requeue(unit, shelf, delayed, |_| 0).await?;
            self.fail(unit, shelf, leased, Failure::LeaseEnded).await?;
        }
        let db = &mut unit.db;
        let purge = sql::purge_discarded(db, SLICE).await?.then_some(now);
        let keys =
            sql::expire_keys(db, now, SLICE).await?.map(|time| if time <= now { time } else { time + KEY_SLACK });
        let lifetimes = self.lifetime_checks.values().copied().min();
        Ok([purge, keys, lifetimes, sql::next_deadline(db).await?].into_iter().flatten().min())
    }

    /// Jobs are in the order of their age, so only the front of a queue has to be looked at.
    async fn end_lifetimes(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        let now = unit.now();
        let due = Vec::from_iter(self.lifetime_checks.extract_if(|_, time| *time <= now).take(16));
        for (shelf, _) in due {
            let Some(lifetime) = self.by_shelf.get(&shelf).and_then(|queue| queue.settings.lifetime) else { continue };
            let expired = sql::older_than(&mut unit.db, shelf, now - lifetime, SLICE).await?;
            self.remove(unit, shelf, &expired).await?;
            if let Some(&Some(created_at)) = sql::oldest(&mut unit.db, [shelf].into_iter()).await?.get(&shelf) {
                self.watch_lifetime(unit, shelf, created_at);
            }
        }
        Ok(())
    }
}
