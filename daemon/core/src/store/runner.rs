//! The writer's task: group commit, the scheduler of stored deadlines, and recovery from a failed commit.

use super::inbox::Job;
use super::unit::Effect;
use super::{Keepers, Store, Unit, Writer};
use crate::bus::Bus;
use crate::{Error, StoreError, clock, values};
use futures_util::FutureExt;
use sqlx::AssertSqlSafe;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering;
use std::time::Duration;
use tokio::time::Instant;

/// A commit takes no further units once it has been open this long.
const COMMIT_TIME: Duration = Duration::from_millis(10);
/// Deadlines are wall-clock times and sleep is not, so look again this often in case the clock was set.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);
/// The stored counter runs ahead, so that a message which gets an id but which nobody keeps costs no write.
const IDS_AHEAD: i64 = 10_000;
const RETRY_DELAY: Duration = Duration::from_millis(250);

pub(crate) struct Runner {
    store: Store,
    writer: Writer,
    /// The unit that is running. It is here so that it gets its answer even if it panics.
    current: Option<Box<dyn Job>>,
    /// The size of the units in the open transaction.
    bytes: usize,
    stored_last_id: i64,
}

impl Runner {
    /// Loads every keeper's state.
    pub async fn start(store: Store, bus: Bus, keepers: Keepers) -> Result<Self, StoreError> {
        let writer = Writer { unit: Unit::new(store.read().await?, bus), keepers };
        let mut runner = Runner { store, writer, current: None, bytes: 0, stored_last_id: 0 };
        runner.load().await?;
        Ok(runner)
    }

    /// Commits until the store is stopped.
    pub async fn run(mut self) {
        let store = self.store.clone();
        let inbox = &store.0.inbox;
        while inbox.wait(self.next_wake()).await {
            let result = caught(self.commit_waiting_units()).await;
            self.finish(&result);
            if let Err(error) = result {
                self.recover(error).await;
            }
        }
        let unit = &mut self.writer.unit;
        if unit.last_id < self.stored_last_id {
            // If it fails, some ids stay unused.
            let _ = unit.db.execute("UPDATE counter SET last_id = ?", values![unit.last_id]).await;
        }
        self.writer.unit.db.close().await;
        store.0.database.close().await;
    }

    fn next_wake(&self) -> Option<Instant> {
        let deadline = self.writer.unit.deadlines.values().min().map(|&time| clock::until(time));
        let recheck_disk = self.writer.unit.disk_full.then_some(Duration::from_secs(1));
        Some(Instant::now() + deadline.into_iter().chain(recheck_disk).min()?.min(LONGEST_SLEEP))
    }

    async fn load(&mut self) -> Result<(), StoreError> {
        self.begin().await?;
        let Writer { unit, keepers } = &mut self.writer;
        self.stored_last_id = unit.db.fetch_number("SELECT last_id FROM counter", []).await?.unwrap_or_default();
        unit.last_id = self.stored_last_id;
        for (kind, keeper) in &mut keepers.0 {
            keeper.load(unit).await?;
            unit.wake(*kind, unit.now);
        }
        self.commit().await?;
        self.finish(&Ok(()));
        Ok(())
    }

    async fn commit_waiting_units(&mut self) -> Result<(), StoreError> {
        self.begin().await?;
        self.handle_deadlines().await?;
        let started = Instant::now();
        while let Some((job, bytes)) = self.store.0.inbox.pop() {
            self.bytes += bytes;
            if let Err(Error::Store(error)) = self.current.insert(job).run(&mut self.writer).await {
                return Err(error);
            }
            self.writer.take_in_added().await?;
            self.writer.unit.effects.extend(self.current.take().map(Effect::Finish));
            self.writer.unit.add_weight(bytes);
            if self.writer.unit.is_heavy() || started.elapsed() >= COMMIT_TIME {
                break;
            }
        }
        self.commit().await
    }

    async fn handle_deadlines(&mut self) -> Result<(), StoreError> {
        let Writer { unit, keepers } = &mut self.writer;
        for (kind, keeper) in &mut keepers.0 {
            if unit.deadlines.get(kind).is_some_and(|&deadline| deadline <= unit.now) {
                unit.deadlines.remove(kind);
                if let Some(next) = keeper.handle_deadline(unit).await? {
                    unit.wake(*kind, next);
                }
            }
        }
        self.writer.take_in_added().await
    }

    async fn begin(&mut self) -> Result<(), StoreError> {
        let unit = &mut self.writer.unit;
        // Locking the counter gives PostgreSQL one writer at a time too, so ids follow commit order.
        let begin = if unit.db.is_sqlite() { "BEGIN IMMEDIATE" } else { "BEGIN; SELECT 1 FROM counter FOR UPDATE" };
        unit.db.script(begin).await?;
        (unit.now, unit.weight, unit.first_hops, unit.hops) = (clock::now(), 0, 0, 0);
        self.check_disk().await
    }

    async fn check_disk(&mut self) -> Result<(), StoreError> {
        let (unit, reserve) = (&mut self.writer.unit, self.store.0.inbox.config.load().reserve.0);
        let full = match self.store.free_bytes() {
            Some(free) if free < reserve => {
                // What drained backlogs left free inside the file is room too, but not for the write-ahead log.
                let sql = "SELECT freelist_count * page_size FROM pragma_freelist_count(), pragma_page_size()";
                let inside = unit.db.fetch_number(sql, []).await?.unwrap_or_default().unsigned_abs();
                free < reserve / 2 || free + inside < reserve
            }
            _ => false,
        };
        match (std::mem::replace(&mut unit.disk_full, full), full) {
            (false, true) => tracing::error!("{}", super::unit::DISK_FULL),
            (true, false) => tracing::info!("the disk has room again"),
            _ => (),
        }
        self.store.0.disk_full.store(full, Ordering::Relaxed);
        Ok(())
    }

    async fn commit(&mut self) -> Result<(), StoreError> {
        self.writer.take_in_added().await?;
        self.writer.flush().await?;
        let unit = &mut self.writer.unit;
        if unit.last_id <= self.stored_last_id {
            unit.db.script("COMMIT").await?;
        } else {
            let id = unit.last_id + if unit.db.is_sqlite() { IDS_AHEAD } else { 0 };
            unit.db.script(AssertSqlSafe(format!("UPDATE counter SET last_id = {id}; COMMIT"))).await?;
            self.stored_last_id = id;
        }
        self.store.0.commits.fetch_add(1, Ordering::Relaxed);
        Ok(())
    }

    /// Delivers and acknowledges in commit order, or tells every unit of the failure.
    fn finish(&mut self, commit: &Result<(), StoreError>) {
        let unit = &mut self.writer.unit;
        self.store.0.inbox.release(std::mem::take(&mut self.bytes));
        unit.added.clear();
        unit.effects.extend(self.current.take().map(Effect::Finish));
        let mut effects = std::mem::take(&mut unit.effects).into_iter();
        let mut apply_the_rest = || {
            for effect in effects.by_ref() {
                match effect {
                    Effect::Finish(job) => job.finish(commit.clone()),
                    _ if commit.is_err() => (),
                    Effect::Call(call) => call(),
                    Effect::Deliver(message) => unit.bus.deliver(message.sender(), message.view()),
                }
            }
        };
        while catch_unwind(AssertUnwindSafe(&mut apply_the_rest)).is_err() {}
    }

    /// Reloads on a new connection, turning units away until that works or the store is stopped.
    async fn recover(&mut self, mut error: StoreError) {
        tracing::error!(%error, "a commit failed, and nothing in it was acknowledged");
        let store = self.store.clone();
        loop {
            *store.0.failure.lock() = Some(error.clone());
            // They were queued in the belief that the failed units before them had happened.
            self.fail_waiting_units(&error);
            match caught(self.reconnect()).await {
                Ok(()) => break,
                Err(next) => error = next,
            }
            self.finish(&Err(error.clone()));
            let retry_at = Instant::now() + RETRY_DELAY;
            while Instant::now() < retry_at {
                if !store.0.inbox.wait(Some(retry_at)).await {
                    return;
                }
                self.fail_waiting_units(&error);
            }
        }
        *store.0.failure.lock() = None;
        store.0.recoveries.fetch_add(1, Ordering::Relaxed);
        tracing::info!("the store works again");
    }

    async fn reconnect(&mut self) -> Result<(), StoreError> {
        let fresh = self.store.read().await?;
        std::mem::replace(&mut self.writer.unit.db, fresh).close().await;
        self.load().await
    }

    fn fail_waiting_units(&self, error: &StoreError) {
        while let Some((job, bytes)) = self.store.0.inbox.pop() {
            self.store.0.inbox.release(bytes);
            job.finish(Err(error.clone()));
        }
    }
}

/// A panic in a module fails the commit it is in, and no more.
async fn caught(work: impl Future<Output = Result<(), StoreError>>) -> Result<(), StoreError> {
    AssertUnwindSafe(work).catch_unwind().await.unwrap_or_else(|_| Err(StoreError::new("a module panicked")))
}
