//! The writer of a node that shares its database with others: it takes turns with them, and follows their commits.

use super::news::{Item, Reader};
use super::{Store, Writer};
use crate::cluster::{Cluster, Members};
use crate::{StoreError, values};
use parking_lot::Mutex;
use sqlx::AssertSqlSafe;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

/// Without a bell from NATS, news is this late at most. The looks also keep the session alive.
const LOOK_INTERVAL: Duration = Duration::from_millis(200);
/// A request waits no longer than this for the news, as when a paused node holds the writer's lock.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(1);
const ROWS_PER_READ: usize = 16;
const READS_PER_LOOK: usize = 64;
/// An advisory lock is fair, and unlike a row's costs a transaction that changes nothing no write.
pub(super) const LOCK: &str = "pg_advisory_xact_lock(1836279655, 1)";

/// Who wants the writer to read the news.
pub(super) struct Lookout {
    /// Each who asks takes the next number, and waits until that is answered.
    asked: AtomicU64,
    answered: watch::Sender<u64>,
    bell: Notify,
    /// When the last query that succeeded was sent.
    heard_at: Mutex<Instant>,
}

impl Default for Lookout {
    fn default() -> Self {
        let (asked, answered, bell) = Default::default();
        Lookout { asked, answered, bell, heard_at: Instant::now().into() }
    }
}

impl Store {
    pub(crate) fn look_soon(&self) {
        self.0.lookout.asked.fetch_add(1, Ordering::SeqCst);
        self.0.lookout.bell.notify_one();
    }

    /// Waits until this node knows all that other nodes have committed so far, if it can.
    pub(crate) async fn catch_up(&self) {
        if self.0.failure.lock().is_none() {
            self.look_soon();
            let (number, mut answered) =
                (self.0.lookout.asked.load(Ordering::SeqCst), self.0.lookout.answered.subscribe());
            let _ = tokio::time::timeout(CATCH_UP_TIMEOUT, answered.wait_for(|&answered| answered >= number)).await;
        }
    }

    pub(crate) fn silence(&self) -> Duration {
        self.0.lookout.heard_at.lock().elapsed()
    }
}

pub(super) struct Sharing {
    pub cluster: Cluster,
    store: Store,
    /// The number of the last news that is known here. `None` while the keepers load.
    seen: Option<i64>,
    look_at: Instant,
    has_anybody_left: bool,
    /// The news that this node has written, and when no member can need it any more.
    written: VecDeque<(i64, Instant)>,
}

impl Sharing {
    pub fn new(cluster: Cluster, store: Store) -> Self {
        Sharing {
            cluster,
            store,
            seen: None,
            look_at: Instant::now(),
            has_anybody_left: false,
            written: VecDeque::new(),
        }
    }

    /// The server ends the session of a node that is paused or cut off, and with it its locks.
    pub async fn start_session(&mut self, writer: &mut Writer) -> Result<(), StoreError> {
        self.seen = None;
        let timeout = self.cluster.timeout().as_millis();
        let keys = ["idle_session_timeout", "idle_in_transaction_session_timeout", "tcp_user_timeout"];
        let sql = keys.map(|key| format!("SET {key} = {timeout};")).concat()
            + "SELECT set_config(name, 'on', false) FROM pg_settings WHERE name = 'synchronous_commit' AND setting = 'off'";
        writer.unit.db.script(AssertSqlSafe(sql)).await
    }

    pub async fn wait(&self) {
        let _ = tokio::time::timeout_at(self.look_at, self.store.0.lookout.bell.notified()).await;
    }

    /// Reads the news without taking the lock, if somebody has asked for that or it is time.
    pub async fn look(&mut self, writer: &mut Writer) -> Result<(), StoreError> {
        let (store, now) = (self.store.clone(), Instant::now());
        let asked = store.0.lookout.asked.load(Ordering::SeqCst);
        if now >= self.look_at {
            self.look_at = now + LOOK_INTERVAL;
            self.has_anybody_left = Members::has_anybody_left(&mut writer.unit).await?;
            writer.unit.wants_commit |=
                self.has_anybody_left || self.written.front().is_some_and(|(_, time)| *time <= now);
        } else if asked == *store.0.lookout.answered.borrow() {
            return Ok(());
        }
        for _ in 0..READS_PER_LOOK {
            if self.read_news(writer).await? < ROWS_PER_READ {
                break;
            }
        }
        self.answer(asked, now);
        Ok(())
    }

    fn answer(&self, asked: u64, heard_at: Instant) {
        self.store.0.lookout.answered.send_replace(asked);
        *self.store.0.lookout.heard_at.lock() = heard_at;
    }

    async fn read_news(&mut self, Writer { unit, keepers }: &mut Writer) -> Result<usize, StoreError> {
        let sql = "SELECT id, records FROM cluster_news WHERE id > ? ORDER BY id LIMIT ?";
        let rows: Vec<(i64, Vec<u8>)> = unit.db.fetch_all(sql, values![self.seen, ROWS_PER_READ]).await?;
        for (number, records) in &rows {
            if self.seen.replace(*number) != Some(number - 1) {
                return Err(fallen_behind());
            }
            let mut reader = Reader::new(records);
            while let Some(item) = reader.next()? {
                match item {
                    Item::Deliver(message) => unit.bus.deliver(None, message.view()),
                    // Its module may be switched off here.
                    Item::Note(name, note) => {
                        if let Some((_, keeper)) = keepers.0.iter_mut().find(|it| it.1.name().as_bytes() == name) {
                            keeper.catch_up(unit, note).await?;
                        }
                    }
                }
            }
        }
        Ok(rows.len())
    }

    /// Takes the lock, and catches up under it. Returns the last id that any node has given out.
    pub async fn begin(&mut self, writer: &mut Writer) -> Result<i64, StoreError> {
        let asked = self.store.0.lookout.asked.load(Ordering::SeqCst);
        let sql = format!(
            "BEGIN ISOLATION LEVEL READ COMMITTED; SELECT CAST(0 AS BIGINT), CAST(0 AS BIGINT) FROM {LOCK};
             SELECT last_id, last_news FROM counter"
        );
        let (last_id, last_news) = writer.unit.db.fetch_script(AssertSqlSafe(sql)).await?.pop().unwrap_or((0, 0));
        let now = Instant::now();
        while *self.seen.get_or_insert(last_news) < last_news {
            if self.read_news(writer).await? == 0 {
                return Err(fallen_behind());
            }
        }
        self.answer(asked, now);
        Ok(last_id)
    }

    /// Lets the keepers take over from nodes that have left.
    pub async fn handle_departures(&mut self, writer: &mut Writer) -> Result<(), StoreError> {
        if std::mem::take(&mut self.has_anybody_left) {
            let (members, unit) = writer.keeper::<Members>();
            members.remove_those_who_left(unit).await?;
        }
        let Writer { unit, keepers } = writer;
        if std::mem::take(&mut unit.has_roster_changed) {
            for (kind, keeper) in &mut keepers.0 {
                keeper.handle_roster(unit).await?;
                // Only the node that set a deadline knows of it.
                unit.wake(*kind, unit.now);
            }
        }
        Ok(())
    }

    pub async fn commit(&mut self, Writer { unit, .. }: &mut Writer, has_new_ids: bool) -> Result<(), StoreError> {
        let (now, records) = (Instant::now(), std::mem::take(&mut unit.news).bytes);
        let mut outdated = None;
        while let Some((number, _)) = self.written.pop_front_if(|(_, time)| *time <= now) {
            outdated = Some(number);
        }
        if let Some(number) = outdated {
            unit.db.execute("DELETE FROM cluster_news WHERE id <= ?", values![number]).await?;
        }
        if records.is_empty() {
            let update =
                if has_new_ids { format!("UPDATE counter SET last_id = {};", unit.last_id) } else { String::new() };
            return unit.db.script(AssertSqlSafe(update + "COMMIT")).await;
        }
        let number = self.seen.unwrap_or_default() + 1;
        let sql = "WITH news AS (INSERT INTO cluster_news (id, records) VALUES (?, ?)) UPDATE counter SET last_id = ?, last_news = ?";
        unit.db.execute(sql, values![number, records, unit.last_id, number]).await?;
        unit.db.script("COMMIT").await?;
        self.seen = Some(number);
        self.cluster.ring();
        // One entry stands for all of a while.
        let needed_until = now + 2 * self.cluster.timeout();
        match self.written.back_mut().filter(|(_, time)| *time >= needed_until) {
            Some((last, _)) => *last = number,
            None => self.written.push_back((number, needed_until + LOOK_INTERVAL)),
        }
        Ok(())
    }
}

fn fallen_behind() -> StoreError {
    StoreError::new("this node has fallen further behind the others than `cluster.timeout` allows")
}
