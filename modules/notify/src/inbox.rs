//! Inboxes as timelines, on `$inbox/USER` and as streams.

use crate::sql;
use async_trait::async_trait;
use messaging_core::auth::{self, Principal, User};
use messaging_core::bus::{Ask, Feed, Owner, Timeline, TimelineReader};
use messaging_core::{Context, Error, StoreError, topic};
use std::sync::Arc;

pub const PREFIX: &str = "$inbox";
pub const UNREAD: u8 = 0;
pub const READ: u8 = 1;
pub const DISMISSED: u8 = 2;

pub fn topic_of(user: &str) -> String {
    [PREFIX, "/", user].concat()
}

/// An event's entry, which all its recipients share, with what is one user's own.
pub fn entry_json(id: i64, state: i64, entry: &str) -> String {
    format!(r#"{{"id":{id},"read":{},{}"#, state != i64::from(UNREAD), entry.strip_prefix('{').unwrap_or(entry))
}

struct Inbox {
    context: Arc<Context>,
    user_id: i64,
}

#[async_trait]
impl Timeline for Inbox {
    async fn last(&self) -> Result<i64, StoreError> {
        sql::last_in_inbox(&mut self.context.store.read().await?, self.user_id).await
    }

    async fn read(&self, after: i64, limit: usize) -> Result<Vec<(i64, String)>, StoreError> {
        let rows = sql::inbox_after(&mut self.context.store.read().await?, self.user_id, after, limit).await?;
        Ok(rows.into_iter().map(|(id, state, entry)| (id, entry_json(id, state, &entry))).collect())
    }
}

pub async fn follow(
    context: &Arc<Context>,
    reader: Arc<Principal>,
    user: &User,
    after: Option<i64>,
) -> Result<TimelineReader, Error> {
    let inbox = Inbox { context: context.clone(), user_id: user.id };
    TimelineReader::open(context, reader, vec![topic_of(&user.name)], inbox, after).await
}

pub struct Inboxes(pub Arc<Context>);

#[async_trait]
impl Owner for Inboxes {
    async fn serve(&self, ask: Ask) -> Result<Option<Arc<dyn Feed>>, Error> {
        if topic::has_wildcard(&ask.filter) {
            return Ok(None);
        }
        let name = topic::split_level(&ask.filter).1.unwrap_or_default();
        let user = self.0.auth.user_by_name(name).ok_or_else(|| auth::no_such_user(name))?;
        Ok(Some(follow(&self.0, ask.reader, &user, ask.position).await?.into_feed()))
    }
}
