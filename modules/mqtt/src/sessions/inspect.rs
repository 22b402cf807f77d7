//! What an admin sees of the sessions. It is read in the writer, because a backlog's length is that of its rows plus
//! the changes that are only in the journal.

use super::backlogs::LONG_BACKLOG;
use super::sql::{self, Summary};
use super::{Sessions, backlog_sql};
use messaging_core::StoreError;
use messaging_core::store::Unit;
use serde::Serialize;

const MOST_REPORTED: usize = 10;

pub enum Selection {
    Page { user_id: Option<i64>, after: i64, limit: usize },
    ClientId(String),
}

#[derive(Serialize)]
pub struct LongBacklog {
    /// A client id, or a shared filter.
    name: String,
    length: i64,
}

impl Sessions {
    pub async fn summaries(&self, unit: &mut Unit, selection: Selection) -> Result<Vec<Summary>, StoreError> {
        let mut summaries = match selection {
            Selection::Page { user_id, after, limit } => sql::summaries(&mut unit.db, user_id, after, limit).await?,
            // No client id has one, and PostgreSQL takes no text that does.
            Selection::ClientId(client_id) if client_id.contains('\0') => Vec::new(),
            Selection::ClientId(client_id) => sql::summaries_by_client_id(&mut unit.db, &client_id).await?,
        };
        let unindexed = self.backlogs.unindexed_lengths();
        let cap = self.cap.as_ref().map_or(i64::MAX, |cap| cap.length);
        for (id, .., length) in &mut summaries {
            *length = (*length + unindexed.get(id).unwrap_or(&0)).clamp(0, cap);
        }
        Ok(summaries)
    }

    /// The messages in all backlogs together, and the backlogs that are long.
    pub async fn backlog_report(&self, unit: &mut Unit) -> Result<(u64, Vec<LongBacklog>), StoreError> {
        let (db, mut lengths) = (&mut unit.db, self.backlogs.unindexed_lengths());
        let total = backlog_sql::total_length(db).await? + lengths.values().sum::<i64>();
        for (id, length) in backlog_sql::longest(db, MOST_REPORTED).await? {
            *lengths.entry(id).or_default() += length;
        }
        let (mut lengths, mut long) = (Vec::from_iter(lengths), Vec::new());
        lengths.sort_unstable_by_key(|(_, length)| -length);
        for (id, length) in lengths.into_iter().take(MOST_REPORTED).filter(|(_, length)| *length >= LONG_BACKLOG) {
            long.push(LongBacklog { name: backlog_sql::name(db, id).await?, length });
        }
        Ok((total.max(0).unsigned_abs(), long))
    }
}
