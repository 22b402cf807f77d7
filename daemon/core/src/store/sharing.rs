//! The writer of a node that shares its database with others: it takes turns with them, and follows their commits.

use super::news::{Item, Reader};
use super::{Store, Unit, Writer};
use crate::cluster::{Cluster, Members};
use crate::{StoreError, values};
use parking_lot::Mutex;
use sqlx::AssertSqlSafe;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

/// Without a bell from NATS, news is this late at most. The looks also keep the session alive.
const LOOK_INTERVAL: Duration = Duration::from_millis(200);

const ROWS_PER_READ: usize = 16;
const READS_PER_LOOK: usize = 64;
/// Held, shared, by each node that is loading, so that the news since its snapshot is not deleted.
const LOADING: &str = "1836279655, 2";

/// Who wants the writer to read the news.
pub(super) struct Lookout {
    /// Each who asks takes the next number, and waits until that is answered.
    asked: AtomicU64,
    answered: watch::Sender<u64>,
    bell: Notify,
    /// When the last query that succeeded was sent.
    heard_at: Mutex<Instant>,
    /// While this node has the writer's lock, there is no news.
    has_turn: AtomicBool,
}

impl Default for Lookout {
    fn default() -> Self {
        let (asked, answered, bell, has_turn) = Default::default();
        Lookout { asked, answered, bell, has_turn, heard_at: Instant::now().into() }
    }
}

impl Store {
    pub(crate) fn look_soon(&self) {
        self.0.lookout.asked.fetch_add(1, Ordering::SeqCst);
        self.0.lookout.bell.notify_one();
    }

    /// Waits until this node knows all that other nodes have committed so far.
    pub(crate) async fn catch_up(&self, timeout: Duration) -> Result<(), StoreError> {
        let (lookout, check) = (&self.0.lookout, || self.0.failure.lock().clone().map_or(Ok(()), Err));
        check()?;
        if lookout.has_turn.load(Ordering::SeqCst) && self.silence() < timeout {
            return Ok(());
        }
        self.look_soon();
        let (number, mut answered) = (lookout.asked.load(Ordering::SeqCst), lookout.answered.subscribe());
        let is_answered = answered.wait_for(|&answered| answered >= number || check().is_err());
        // A node that was paused has heard nothing either, and gets a moment.
        let wait = timeout.saturating_sub(self.silence()).max(Duration::from_secs(1));
        tokio::time::timeout(wait, is_answered).await.map(drop).map_err(|_| no_answer())?;
        check()
    }

    /// Resolves when PostgreSQL has not been heard for this long, counted from now at the earliest.
    pub(super) async fn silent_for(&self, limit: Duration) {
        let mut rest = limit;
        while !rest.is_zero() {
            tokio::time::sleep(rest).await;
            rest = limit.saturating_sub(self.silence());
        }
    }

    pub(crate) fn silence(&self) -> Duration {
        self.0.lookout.heard_at.lock().elapsed()
    }
}

pub(super) struct Sharing {
    pub cluster: Cluster,
    store: Store,
    /// The number of the last news that is known here.
    seen: i64,
    look_at: Instant,
    has_anybody_left: bool,
    /// The news that this node has written, and when no member can need it any more.
    written: VecDeque<(i64, Instant)>,
}

impl Sharing {
    pub fn new(cluster: Cluster, store: Store) -> Self {
        Sharing { cluster, store, seen: 0, look_at: Instant::now(), has_anybody_left: false, written: VecDeque::new() }
    }

    /// How long one turn may go without an answer.
    pub fn patience(&self) -> Duration {
        3 * self.cluster.timeout()
    }

    /// Starts a session, and in it a view of the database that stands still and holds up no other node.
    pub async fn open_snapshot(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        // The server ends the session of a node that is paused or cut off, and with it its locks.
        let timeout = self.cluster.timeout().as_millis();
        let keys = ["idle_session_timeout", "idle_in_transaction_session_timeout", "tcp_user_timeout"];
        let sql = keys.map(|key| format!("SET {key} = {timeout};")).concat()
            + "SELECT set_config(name, 'on', false) FROM pg_settings WHERE name = 'synchronous_commit' AND setting = 'off'";
        unit.db.script(AssertSqlSafe(format!("{sql}; SELECT pg_advisory_lock_shared({LOADING})"))).await?;
        unit.db.script("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY").await?;
        self.seen = unit.db.fetch_number("SELECT last_news FROM counter", []).await?.unwrap_or_default();
        Ok(())
    }

    /// Reads what was committed since the snapshot.
    pub async fn close_snapshot(&mut self, writer: &mut Writer) -> Result<(), StoreError> {
        writer.unit.db.script("COMMIT").await?;
        while self.read_news(writer).await? == ROWS_PER_READ {}
        writer.unit.db.script(AssertSqlSafe(format!("SELECT pg_advisory_unlock_shared({LOADING})"))).await
    }

    pub fn handle_lost_session(&self) {
        self.cluster.handle_lost_session();
        self.store.0.lookout.has_turn.store(false, Ordering::SeqCst);
        self.store.0.lookout.answered.send_modify(|_| ());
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
            if std::mem::replace(&mut self.seen, *number) != number - 1 {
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
        const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED;";
        const TRY: &str = "SELECT take_turn(), CAST(0 AS BIGINT); SELECT last_id, last_news FROM counter";
        let mut sql = [BEGIN, TRY].concat();
        // A node that is paused may hold it for long, and requests here must know what came before.
        loop {
            let asked = self.store.0.lookout.asked.load(Ordering::SeqCst);
            let rows: Vec<(i64, i64)> = writer.unit.db.fetch_script(AssertSqlSafe(sql)).await?;
            let ([(has_turn, _), (last_id, last_news)], now) = (rows.try_into().unwrap_or([(0, 0); 2]), Instant::now());
            while self.seen < last_news {
                if self.read_news(writer).await? == 0 {
                    return Err(fallen_behind());
                }
            }
            if has_turn == 1 {
                self.store.0.lookout.has_turn.store(true, Ordering::SeqCst);
                self.answer(self.store.0.lookout.asked.load(Ordering::SeqCst), now);
                return Ok(last_id);
            }
            self.answer(asked, now);
            sql = TRY.into();
        }
    }

    /// Lets the keepers take over from nodes that have left.
    pub async fn handle_departures(&mut self, writer: &mut Writer) -> Result<(), StoreError> {
        if std::mem::take(&mut self.has_anybody_left) {
            let (members, unit) = writer.keeper::<Members>();
            members.remove_those_who_left(unit).await?;
        }
        if writer.unit.has_roster_changed { writer.handle_roster().await } else { Ok(()) }
    }

    pub async fn commit(&mut self, Writer { unit, .. }: &mut Writer, has_new_ids: bool) -> Result<(), StoreError> {
        let (now, records) = (Instant::now(), std::mem::take(&mut unit.news).bytes);
        let mut outdated = None;
        while let Some((number, _)) = self.written.pop_front_if(|(_, time)| *time <= now) {
            outdated = Some(number);
        }
        if let Some(number) = outdated {
            let sql = format!(
                "DELETE FROM cluster_news WHERE id <= {number} AND (SELECT pg_try_advisory_xact_lock({LOADING}))"
            );
            unit.db.script(AssertSqlSafe(sql)).await?;
        }
        self.store.0.lookout.has_turn.store(false, Ordering::SeqCst);
        if records.is_empty() {
            let update =
                if has_new_ids { format!("UPDATE counter SET last_id = {};", unit.last_id) } else { String::new() };
            return unit.db.script(AssertSqlSafe(update + "COMMIT")).await;
        }
        let number = self.seen + 1;
        let sql = "WITH news AS (INSERT INTO cluster_news (id, records) VALUES (?, ?)) UPDATE counter SET last_id = ?, last_news = ?";
        unit.db.execute(sql, values![number, records, unit.last_id, number]).await?;
        unit.db.script("COMMIT").await?;
        self.seen = number;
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

pub(super) fn no_answer() -> StoreError {
    StoreError::new("PostgreSQL does not answer")
}

fn fallen_behind() -> StoreError {
    StoreError::new("this node has fallen further behind the others than `cluster.timeout` allows")
}
