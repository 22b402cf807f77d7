//! The writer's task: group commit, the scheduler of stored deadlines, and recovery from a failed commit.

use super::inbox::Job;
use super::sharing::{self, Sharing};
use super::unit::Effect;
use super::{Keepers, Store, Unit, Writer, sqlite};
use crate::bus::{Bus, Courier, Qos};
use crate::clock::JumpWatch;
use crate::cluster::Cluster;
use crate::{Error, StoreError, clock, values};
use futures_util::FutureExt;
use futures_util::future::OptionFuture;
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
const LONGEST_LOAD: Duration = Duration::from_secs(600);
const RETRY_DELAY: Duration = Duration::from_millis(250);

pub(crate) struct Runner {
    store: Store,
    writer: Writer,
    /// The unit that is running. It is here so that it gets its answer even if it panics.
    current: Option<Box<dyn Job>>,
    /// The size of the units in the open transaction.
    bytes: usize,
    stored_last_id: i64,
    sharing: Option<Sharing>,
    clock: JumpWatch,
    /// What the stored deadlines have not been moved by yet.
    jump: clock::Millis,
}

impl Runner {
    /// Loads every keeper's state.
    pub async fn start(store: Store, bus: Bus, keepers: Keepers, cluster: Option<Cluster>) -> Result<Self, StoreError> {
        let sharing = cluster.map(|cluster| Sharing::new(cluster, store.clone()));
        let writer = Writer { unit: Unit::new(store.read().await?, bus), keepers };
        let mut runner = Runner {
            store,
            writer,
            current: None,
            bytes: 0,
            stored_last_id: 0,
            sharing,
            clock: JumpWatch::new(),
            jump: 0,
        };
        runner.load().await?;
        Ok(runner)
    }

    /// Commits until the store is stopped.
    pub async fn run(mut self: Box<Self>) {
        let store = self.store.clone();
        while self.wait().await {
            let result;
            (self, result) = self.take_turn().await;
            self.finish(&result);
            if let Err(error) = result {
                self.recover(error).await;
            }
        }
        let unit = &mut self.writer.unit;
        if unit.last_id < self.stored_last_id && self.sharing.is_none() {
            // If it fails, some ids stay unused.
            let _ = unit.db.execute("UPDATE counter SET last_id = ?", values![unit.last_id]).await;
        }
        self.writer.unit.db.close().await;
        store.0.database.close().await;
    }

    /// False once the store is stopped and has nothing left.
    fn wait(&self) -> impl Future<Output = bool> + Send {
        let (units, sharing) = (self.store.0.inbox.wait(self.next_wake()), &self.sharing);
        async move {
            let Some(sharing) = sharing else { return units.await };
            tokio::select! { biased; is_open = units => is_open, () = sharing.wait() => true }
        }
    }

    async fn take_turn(mut self: Box<Self>) -> (Box<Self>, Result<(), StoreError>) {
        let (store, patience) = (self.store.clone(), self.sharing.as_ref().map(Sharing::patience));
        let turn = async move {
            let result = caught(patience.map(|limit| store.silent_for(limit)), self.look_and_commit()).await;
            (self, result)
        };
        if patience.is_some() {
            return turn.await;
        }
        // Connections whose input has arrived get their units into this commit.
        tokio::task::yield_now().await;
        sqlite::on_own_thread(turn).await
    }

    async fn look_and_commit(&mut self) -> Result<(), StoreError> {
        if let Some(sharing) = &mut self.sharing {
            sharing.look(&mut self.writer).await?;
            if self.store.0.inbox.wait(self.next_wake()).now_or_never().is_none() {
                return Ok(());
            }
        }
        self.commit_waiting_units().await
    }

    fn next_wake(&self) -> Option<Instant> {
        if self.writer.unit.wants_commit {
            return Some(Instant::now());
        }
        let deadline = self.writer.unit.deadlines.values().min().map(|&time| self.clock.until(time));
        let recheck_disk = self.writer.unit.disk_full.then_some(Duration::from_secs(1));
        Some(Instant::now() + deadline.into_iter().chain(recheck_disk).min()?.min(LONGEST_SLEEP))
    }

    async fn load(&mut self) -> Result<(), StoreError> {
        match &mut self.sharing {
            Some(sharing) => sharing.open_snapshot(&mut self.writer.unit).await?,
            None => self.begin().await?,
        }
        let Writer { unit, keepers } = &mut self.writer;
        self.stored_last_id = unit.db.fetch_number("SELECT last_id FROM counter", []).await?.unwrap_or_default();
        (unit.last_id, unit.now) = (self.stored_last_id, clock::now());
        for (_, keeper) in &mut keepers.0 {
            keeper.load(unit).await?;
        }
        if let Some(sharing) = &mut self.sharing {
            sharing.close_snapshot(&mut self.writer).await?;
            self.begin().await?;
        }
        let Writer { unit, keepers } = &mut self.writer;
        for (_, keeper) in &mut keepers.0 {
            keeper.resume(unit).await?;
        }
        self.writer.handle_roster().await?;
        self.commit().await?;
        self.finish(&Ok(()));
        Ok(())
    }

    async fn commit_waiting_units(&mut self) -> Result<(), StoreError> {
        self.begin().await?;
        if let Some(sharing) = &mut self.sharing {
            sharing.handle_departures(&mut self.writer).await?;
        }
        self.writer.unit.wants_commit = false;
        if self.jump != 0 {
            self.handle_clock_jump().await?;
        }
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
        self.commit().await?;
        self.jump = 0;
        Ok(())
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
        match &mut self.sharing {
            Some(sharing) => {
                self.stored_last_id = sharing.begin(&mut self.writer).await?;
                self.writer.unit.last_id = self.stored_last_id;
            }
            None => self.writer.unit.db.script("BEGIN IMMEDIATE").await?,
        }
        let (unit, (now, jump)) = (&mut self.writer.unit, self.clock.read());
        (unit.now, unit.weight, unit.first_hops, unit.hops) = (now, 0, 0, 0);
        // In a cluster, the stored times are other nodes' too.
        self.jump += jump.filter(|_| self.sharing.is_none()).unwrap_or_default();
        self.check_disk().await
    }

    async fn handle_clock_jump(&mut self) -> Result<(), StoreError> {
        let Writer { unit, keepers } = &mut self.writer;
        tracing::warn!(
            seconds = self.jump / 1000,
            "the clock has jumped; sessions, leases and delays keep the time they had left"
        );
        for (kind, keeper) in &mut keepers.0 {
            keeper.handle_clock_jump(unit, self.jump).await?;
            unit.wake(*kind, unit.now);
        }
        Ok(())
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
        let has_new_ids = self.writer.unit.last_id > self.stored_last_id;
        if let Some(sharing) = &mut self.sharing {
            sharing.commit(&mut self.writer, has_new_ids).await?;
        } else if !has_new_ids {
            self.writer.unit.db.script("COMMIT").await?;
        } else {
            let unit = &mut self.writer.unit;
            let id = unit.last_id + IDS_AHEAD;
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
        unit.sign_outs.clear();
        unit.news = Default::default();
        unit.effects.extend(self.current.take().map(Effect::Finish));
        let mut effects = std::mem::take(&mut unit.effects).into_iter();
        let mut apply_the_rest = || {
            for effect in effects.by_ref() {
                match effect {
                    Effect::Finish(job) => job.finish(commit.clone()),
                    _ if commit.is_err() => (),
                    Effect::Call(call) => call(),
                    // Other nodes have the rest from the commit's news.
                    Effect::Deliver(message) if message.view().qos == Qos::AtMostOnce => {
                        Courier::new(&unit.bus.routes(), message.sender()).deliver_now(message.view())
                    }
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
            self.sharing.iter().for_each(Sharing::handle_lost_session);
            // They were queued in the belief that the failed units before them had happened.
            store.fail_waiting_units(&error);
            match self.reconnect_and_refuse(&error).await {
                Ok(()) => break,
                Err(next) => error = next,
            }
            self.finish(&Err(error.clone()));
            let retry_at = Instant::now() + RETRY_DELAY;
            while Instant::now() < retry_at {
                if !store.0.inbox.wait(Some(retry_at)).await {
                    return;
                }
                store.fail_waiting_units(&error);
            }
        }
        *store.0.failure.lock() = None;
        store.0.recoveries.send_modify(|count| *count += 1);
        tracing::info!("the store works again");
    }

    /// Connecting can take long, and nobody is left to wait for it.
    async fn reconnect_and_refuse(&mut self, error: &StoreError) -> Result<(), StoreError> {
        let store = self.store.clone();
        let mut connected = std::pin::pin!(store.0.database.connect());
        let fresh = loop {
            tokio::select! {
            biased;
            fresh = &mut connected => break fresh?,
            is_open = store.0.inbox.wait(None) => if is_open { store.fail_waiting_units(error) } else { return Err(error.clone()) },
            }
        };
        std::mem::replace(&mut self.writer.unit.db, fresh).close().await;
        caught(self.sharing.as_ref().map(|_| tokio::time::sleep(LONGEST_LOAD)), self.load()).await
    }
}

impl Store {
    fn fail_waiting_units(&self, error: &StoreError) {
        while let Some((job, bytes)) = self.0.inbox.pop() {
            self.0.inbox.release(bytes);
            job.finish(Err(error.clone()));
        }
    }
}

/// A panic in a module fails the commit it is in, and no more. A server that has gone silent gives no error, so
/// `given_up` ends the wait for it.
async fn caught(
    given_up: Option<impl Future<Output = ()>>,
    work: impl Future<Output = Result<(), StoreError>>,
) -> Result<(), StoreError> {
    let outcome = tokio::select! {
        biased;
        outcome = AssertUnwindSafe(work).catch_unwind() => outcome,
        Some(()) = OptionFuture::from(given_up) => return Err(sharing::no_answer()),
    };
    outcome.unwrap_or_else(|_| Err(StoreError::new("a module panicked")))
}
