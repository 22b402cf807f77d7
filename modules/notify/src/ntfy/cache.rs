//! The cached messages of some topics, as one timeline.

use super::sql;
use async_trait::async_trait;
use messaging_core::auth::Principal;
use messaging_core::bus::{Ask, Feed, Owner, Timeline, TimelineReader};
use messaging_core::clock::Millis;
use messaging_core::{Context, Error, StoreError, topic};
use std::sync::Arc;

struct Cache {
    context: Arc<Context>,
    names: Vec<String>,
    not_before: Millis,
}

#[async_trait]
impl Timeline for Cache {
    async fn last(&self) -> Result<i64, StoreError> {
        sql::last_position(&mut self.context.store.read().await?).await
    }

    async fn read(&self, after: i64, limit: usize) -> Result<Vec<(i64, String)>, StoreError> {
        let db = &mut self.context.store.read().await?;
        // One end for all topics, or a commit between two of them would be read in part.
        let (mut through, mut positions) = (sql::last_position(db).await?, Vec::new());
        for name in &self.names {
            positions.extend(sql::positions(db, name, (after, through), self.not_before, limit).await?);
            positions.sort_unstable();
            positions.truncate(limit);
            through = positions.get(limit - 1).copied().unwrap_or(through);
        }
        if positions.is_empty() { Ok(Vec::new()) } else { sql::messages_at(db, positions).await }
    }
}

pub async fn follow(
    context: &Arc<Context>,
    reader: Arc<Principal>,
    names: Vec<String>,
    after: Option<i64>,
    not_before: Millis,
) -> Result<TimelineReader, Error> {
    let topics = names.iter().map(|name| super::topic_of(name)).collect();
    TimelineReader::open(context, reader, topics, Cache { context: context.clone(), names, not_before }, after).await
}

pub struct Caches(pub Arc<Context>);

#[async_trait]
impl Owner for Caches {
    async fn serve(&self, ask: Ask) -> Result<Option<Arc<dyn Feed>>, Error> {
        if topic::has_wildcard(&ask.filter) {
            return Ok(None);
        }
        Ok(Some(
            follow(&self.0, ask.reader, vec![super::name_in(&ask.filter)?.into()], ask.position, 0).await?.into_feed(),
        ))
    }
}
