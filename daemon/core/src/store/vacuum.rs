//! Gives the disk back what drained backlogs left free inside the SQLite file.

use super::{Keeper, Store, Unit};
use crate::StoreError;
use crate::clock::Millis;
use async_trait::async_trait;

/// How long after a commit the free pages are counted.
const DELAY: Millis = 10_000;
/// These many free pages, or a quarter of the file, are left for new data.
const SPARE_PAGES: i64 = 4096;

#[derive(PartialEq, Eq)]
enum State {
    Idle,
    Scheduled,
    Shrinking,
    /// The commit that looked must not schedule the next look, or an idle daemon would never rest.
    Looked,
}

pub(crate) struct Vacuum {
    store: Store,
    state: State,
}

impl Vacuum {
    pub fn new(store: Store) -> Self {
        Vacuum { store, state: State::Idle }
    }
}

#[async_trait]
impl Keeper for Vacuum {
    async fn flush(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        match self.state {
            State::Idle => {
                unit.wake_at::<Self>(unit.now() + DELAY);
                self.state = State::Scheduled;
            }
            State::Looked => self.state = State::Idle,
            State::Scheduled | State::Shrinking => (),
        }
        Ok(())
    }

    async fn handle_deadline(&mut self, unit: &mut Unit) -> Result<Option<Millis>, StoreError> {
        let was_shrinking = std::mem::replace(&mut self.state, State::Looked) == State::Shrinking;
        if !unit.db.is_sqlite() {
            return Ok(None);
        }
        let sql = "SELECT freelist_count, page_count FROM pragma_freelist_count(), pragma_page_count()";
        let (free, all): (i64, i64) = unit.db.fetch_optional(sql, []).await?.unwrap_or_default();
        if free > if was_shrinking || unit.disk_full { 0 } else { SPARE_PAGES.max(all / 4) } {
            unit.db.script("PRAGMA incremental_vacuum(512)").await?;
            let left = unit.db.fetch_number("PRAGMA freelist_count", []).await?;
            // A file that another tool made may not be able to shrink.
            if left < Some(free) {
                self.state = State::Shrinking;
                return Ok(Some(unit.now()));
            }
        }
        if was_shrinking {
            // The file is cut when the write-ahead log is copied into it.
            let store = self.store.clone();
            let checkpoint = async move { store.read().await?.script("PRAGMA wal_checkpoint(PASSIVE)").await };
            unit.after_commit(move || drop(tokio::spawn(checkpoint)));
        }
        Ok(None)
    }
}
