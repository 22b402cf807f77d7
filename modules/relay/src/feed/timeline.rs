//! Timelines for readers on the bus, and followers as an audience.

use super::sql;
use async_trait::async_trait;
use messaging_core::auth::{self, Principal, User};
use messaging_core::bus::{Ask, Feed, Owner, Timeline, TimelineReader};
use messaging_core::store::Db;
use messaging_core::{Context, Error, StoreError, topic};
use std::sync::Arc;

/// The work for a page can grow with its square.
pub const PAGE: usize = 128;

struct Stored {
    context: Arc<Context>,
    user_id: i64,
}

#[async_trait]
impl Timeline for Stored {
    async fn last(&self) -> Result<i64, StoreError> {
        sql::last_id(&mut self.context.store.read().await?).await
    }

    async fn read(&self, after: i64, limit: usize) -> Result<Vec<(i64, String)>, StoreError> {
        let rows = sql::timeline(
            &mut self.context.store.read().await?,
            self.user_id,
            (after, i64::MAX),
            false,
            limit.min(PAGE),
        )
        .await?;
        Ok(rows.into_iter().map(|(id, _, json)| (id, json)).collect())
    }
}

pub async fn follow(
    context: &Arc<Context>,
    reader: Arc<Principal>,
    user: &User,
    after: Option<i64>,
) -> Result<TimelineReader, Error> {
    let stored = Stored { context: context.clone(), user_id: user.id };
    TimelineReader::open(context, reader, vec![super::topic_of(&user.name)], stored, after).await
}

pub struct Timelines(pub Arc<Context>);

#[async_trait]
impl Owner for Timelines {
    /// Only a status is for the followers. Any other event is for the one whose timeline it is about.
    async fn audience(
        &self,
        db: &mut Db,
        (topic, id): (&str, i64),
        after: i64,
        limit: usize,
    ) -> Result<Vec<i64>, StoreError> {
        let (name, kind) =
            topic.strip_prefix("$events/feed/").and_then(|rest| rest.split_once('/')).unwrap_or_default();
        match self.0.auth.user_by_name(name) {
            Some(author) if matches!(kind, "status" | "broadcast") => {
                sql::followers_since(db, author.id, if id == 0 { i64::MAX } else { id }, after, limit).await
            }
            user => Ok(user.iter().map(|user| user.id).filter(|&id| id > after).collect()),
        }
    }

    async fn serve(&self, ask: Ask) -> Result<Option<Arc<dyn Feed>>, Error> {
        if topic::has_wildcard(&ask.filter) {
            return Ok(None);
        }
        let name = topic::split_level(&ask.filter).1.unwrap_or_default();
        let user = self.0.auth.user_by_name(name).ok_or_else(|| auth::no_such_user(name))?;
        Ok(Some(follow(&self.0, ask.reader, &user, ask.position).await?.into_feed()))
    }
}
