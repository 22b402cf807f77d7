//! The backlogs of stored sessions and shared subscriptions.
//!
//! A change is staged in memory and committed as a record in the journal. A sweep later moves what is still staged
//! to the indexed rows, in sorted slices, and then deletes the journal's head. So what a connected client
//! acknowledges soon is never indexed. On PostgreSQL there is no journal, and each commit indexes its changes.

use super::Sessions;
use super::backlog_sql as sql;
use super::journal::{self, Journal, Key, Record};
use crate::outbound::Delivery;
use crate::statistics::Counter;
use foldhash::{HashMap, HashSet};
use messaging_core::bus::Envelope;
use messaging_core::clock::Millis;
use messaging_core::store::Unit;
use messaging_core::{StoreError, auth};
use std::collections::{BTreeMap, btree_map};
use std::sync::Arc;

/// A sweep starts when the journal or the staged changes have grown to this.
const SWEEP_JOURNAL_BYTES: usize = 4 << 20;
const SWEEP_CHANGES: usize = 16_384;
/// Fewer changes are swept once they have waited this long, since lengths are watched and capped in the rows.
const SWEEP_DELAY: Millis = 2000;
const DELAYED_SWEEP_CHANGES: usize = 1024;
/// The rows that one commit moves or deletes in the background.
const SLICE: usize = 2048;
/// The most that a sweep moves at once to catch up, as long as it gains on the publishers.
const LARGE_SLICE: usize = 8192;
/// Messages of this size would fill the journal before anybody acknowledges them, and be written twice.
const UNJOURNALLED_BYTES: usize = 128 << 10;
/// Expired entries are never sent, so deleting them can wait for more to gather.
const EXPIRY_SLACK: Millis = 10_000;
/// A backlog is reported when it reaches this length, and at each tenfold of it.
pub const LONG_BACKLOG: i64 = 10_000;

/// `mqtt.max_backlog`.
#[derive(Clone)]
pub struct Cap {
    pub length: i64,
    pub dropped: Arc<Counter>,
}

#[derive(Clone)]
pub struct Entry {
    pub message: Arc<Envelope>,
    pub delivery: Delivery,
    pub released: bool,
}

pub struct Page {
    pub entries: Vec<(i64, Entry)>,
    pub is_end: bool,
}

enum Change {
    Add(Entry),
    Release,
    Remove,
}

struct Sweep {
    next: Key,
    /// The journal up to this row is covered once the sweep has passed every key.
    through: i64,
}

#[derive(Default)]
pub struct Backlogs {
    pub cap: Option<Cap>,
    staged: BTreeMap<Key, Change>,
    /// The records of the open transaction.
    journal: Journal,
    discarded: Vec<i64>,
    last_journal_row: i64,
    unswept_bytes: usize,
    sweep: Option<Sweep>,
    sweep_at: Option<Millis>,
    /// How many changes the sweep has to move to catch up.
    debt: usize,
    /// The client whose wide message it has fallen behind, and the part of the debt that this client waits for.
    debtor: Option<(i64, usize)>,
}

impl Backlogs {
    /// Replays the journal.
    pub async fn replay(unit: &mut Unit, cap: Option<Cap>) -> Result<Self, StoreError> {
        let mut backlogs = Backlogs { cap, ..Backlogs::default() };
        let (mut added, mut discarded) = (Vec::new(), HashSet::default());
        for (row, bytes) in sql::read_journal(&mut unit.db).await? {
            for record in journal::decode(&bytes)? {
                match record {
                    Record::Add(key, ..) => added.push(key),
                    Record::Discard(backlog) => drop(discarded.insert(backlog)),
                    _ => (),
                }
                backlogs.stage(record);
            }
            backlogs.last_journal_row = row;
        }
        // Some of them were indexed already. With their rows gone, the journal alone says what became of them.
        added.retain(|(backlog, _)| !discarded.contains(backlog));
        added.sort_unstable();
        backlogs.write(unit, added.into_iter().map(|key| (key, Change::Remove)).collect()).await?;
        backlogs.index_all(unit).await?;
        Ok(backlogs)
    }

    pub fn record(&mut self, record: Record) {
        self.journal.append(&record);
        if let Record::Discard(backlog) = record {
            self.discarded.push(backlog);
        }
        self.stage(record);
    }

    fn stage(&mut self, record: Record) {
        match record {
            Record::Add(key, message, delivery) => {
                self.staged.insert(key, Change::Add(Entry { message, delivery, released: false }));
            }
            Record::Release(key) => {
                if let Change::Add(entry) = self.staged.entry(key).or_insert(Change::Release) {
                    entry.released = true;
                }
            }
            Record::Remove(key) => match self.staged.entry(key) {
                btree_map::Entry::Occupied(staged) if matches!(staged.get(), Change::Add(_)) => drop(staged.remove()),
                other => drop(other.insert_entry(Change::Remove)),
            },
            Record::Discard(backlog) => drop(self.take_staged(backlog)),
        }
    }

    fn take_staged(&mut self, backlog: i64) -> Vec<(Key, Change)> {
        self.staged.extract_if((backlog, 0)..(backlog + 1, 0), |_, _| true).collect()
    }

    /// Up to `limit` entries with ids above `after`.
    pub async fn page(&mut self, unit: &mut Unit, backlog: i64, after: i64, limit: usize) -> Result<Page, StoreError> {
        let changes = self.take_staged(backlog);
        self.write(unit, changes).await?;
        sql::page(&mut unit.db, backlog, after, limit).await
    }

    pub fn unindexed_lengths(&self) -> HashMap<i64, i64> {
        let mut lengths = HashMap::<i64, i64>::default();
        for ((backlog, _), change) in &self.staged {
            *lengths.entry(*backlog).or_default() += match change {
                Change::Add(_) => 1,
                Change::Release => 0,
                Change::Remove => -1,
            };
        }
        lengths
    }

    async fn index_all(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        let changes = std::mem::take(&mut self.staged).into_iter().collect();
        self.write(unit, changes).await?;
        if self.last_journal_row > 0 {
            sql::trim_journal(&mut unit.db, self.last_journal_row).await?;
        }
        (self.journal, self.last_journal_row, self.unswept_bytes, self.sweep) = Default::default();
        (self.debt, self.debtor) = (0, None);
        Ok(())
    }

    /// The records of the open transaction so far.
    pub fn records(&self) -> usize {
        self.journal.records
    }

    /// A client has published since there were this many records. After a wide message, its next waits for the sweep.
    pub fn charge(&mut self, client: i64, records_before: usize) {
        let added = self.journal.records.saturating_sub(records_before);
        if added > LARGE_SLICE {
            self.debtor = Some((client, self.debt + 2 * added));
        }
    }

    pub fn holds_back(&self, client: i64) -> bool {
        self.debtor.is_some_and(|(debtor, _)| debtor == client)
    }

    pub async fn flush(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        if sql::discard(&mut unit.db, &std::mem::take(&mut self.discarded)).await? {
            unit.wake_at::<Sessions>(unit.now());
        }
        let is_bulky = self.journal.len() > UNJOURNALLED_BYTES * self.journal.records && self.staged.len() < SLICE;
        if is_bulky || !unit.db.is_sqlite() {
            return self.index_all(unit).await;
        }
        let journal = std::mem::take(&mut self.journal);
        // Twice what came in, so that a sweep always gains on the publishers. A wide fan-out is paid off over several
        // commits, unless another comes first.
        let overdue = if journal.records > LARGE_SLICE / 2 { self.debt } else { 0 };
        self.debt += 2 * journal.records;
        let slice = self.debt.clamp(SLICE, LARGE_SLICE).max(overdue);
        self.debt = self.debt.saturating_sub(slice);
        self.debtor = self.debtor.and_then(|(client, owed)| Some((client, owed.checked_sub(slice)?)));
        if journal.records > 0 {
            let bytes = journal.into_bytes();
            (self.last_journal_row, self.unswept_bytes) = (unit.next_id(), self.unswept_bytes + bytes.len());
            sql::append_journal(&mut unit.db, self.last_journal_row, bytes).await?;
        }
        self.sweep_slice(unit, slice).await?;
        let is_worth_it = self.staged.len() >= if self.cap.is_some() { 1 } else { DELAYED_SWEEP_CHANGES };
        self.sweep_at = is_worth_it.then(|| self.sweep_at.unwrap_or(unit.now() + SWEEP_DELAY));
        let is_large = self.unswept_bytes >= SWEEP_JOURNAL_BYTES || self.staged.len() >= SWEEP_CHANGES;
        if self.sweep.is_none() && (is_large || self.sweep_at.is_some_and(|time| time <= unit.now())) {
            let sweep = Sweep { next: (0, 0), through: self.last_journal_row };
            (self.sweep, self.unswept_bytes, self.sweep_at) = (Some(sweep), 0, None);
        }
        if self.sweep.is_none() {
            (self.debt, self.debtor) = (0, None);
        }
        if let Some(time) = self.sweep.as_ref().map(|_| unit.now()).or(self.sweep_at) {
            unit.wake_at::<Sessions>(time);
        }
        Ok(())
    }

    async fn sweep_slice(&mut self, unit: &mut Unit, limit: usize) -> Result<(), StoreError> {
        let Some(Sweep { next, through }) = self.sweep.take() else { return Ok(()) };
        // Newer entries are in a part of the journal that stays.
        let changes: Vec<_> = self.staged.extract_if(next.., |&(_, id), _| id < through).take(limit).collect();
        match changes.get(limit - 1) {
            Some(&((backlog, id), _)) => self.sweep = Some(Sweep { next: (backlog, id + 1), through }),
            None => sql::trim_journal(&mut unit.db, through).await?,
        }
        self.write(unit, changes).await
    }

    async fn write(&self, unit: &mut Unit, changes: Vec<(Key, Change)>) -> Result<(), StoreError> {
        let (mut added, mut released, mut removed) = (Vec::new(), Vec::new(), Vec::new());
        for (key, change) in changes {
            match change {
                Change::Add(entry) => added.push((key, entry)),
                Change::Release => released.push(key),
                Change::Remove => removed.push(key),
            }
        }
        if let Some(time) = added.iter().filter_map(|(_, entry)| entry.message.view().expires_at).min() {
            unit.wake_at::<Sessions>(time.saturating_add(EXPIRY_SLACK));
        }
        let db = &mut unit.db;
        sql::insert(db, &added).await?;
        sql::release(db, &released).await?;
        let mut growth = BTreeMap::<i64, i64>::new();
        added.iter().for_each(|((backlog, _), _)| *growth.entry(*backlog).or_default() += 1);
        sql::delete(db, &removed).await?.into_iter().for_each(|backlog| *growth.entry(backlog).or_default() -= 1);
        for (backlog, length) in sql::change_lengths(db, growth.clone().into_iter()).await? {
            self.watch_length(unit, backlog, length - growth[&backlog], length).await?;
        }
        Ok(())
    }

    async fn watch_length(&self, unit: &mut Unit, backlog: i64, before: i64, length: i64) -> Result<(), StoreError> {
        let (db, magnitude) = (&mut unit.db, |length: i64| (length / LONG_BACKLOG).checked_ilog10());
        let excess = self.cap.as_ref().map_or(0, |cap| length - cap.length);
        if excess > 0 && length > before {
            let oldest = sql::oldest(db, backlog, excess).await?;
            let dropped = sql::delete(db, &oldest).await?.len() as i64;
            if dropped > 0 {
                self.cap.iter().for_each(|cap| cap.dropped.add(dropped as usize));
                sql::change_lengths(db, [(backlog, -dropped)].into_iter()).await?;
                let name = sql::name(db, backlog).await?;
                tracing::warn!(client = ?auth::loggable(&name), dropped, "a backlog is at `mqtt.max_backlog`; its oldest messages were dropped");
            }
        } else if magnitude(length) > magnitude(before) {
            let name = sql::name(db, backlog).await?;
            tracing::warn!(client = ?auth::loggable(&name), length, "a backlog is growing; delete its session if the client is gone for good");
        }
        Ok(())
    }

    /// Deletes a slice of what was discarded or has expired, and returns when there is more to do.
    pub async fn handle_deadline(&mut self, unit: &mut Unit) -> Result<Option<Millis>, StoreError> {
        let now = unit.now();
        if sql::purge_discarded(&mut unit.db, SLICE).await? {
            return Ok(Some(now));
        }
        let expired = sql::take_expired(&mut unit.db, now, SLICE).await?;
        self.write(unit, expired.into_iter().map(|key| (key, Change::Remove)).collect()).await?;
        let next = sql::next_expiry(&mut unit.db).await?;
        Ok(next.map(|time| if time <= now { time } else { time.saturating_add(EXPIRY_SLACK) }))
    }
}
