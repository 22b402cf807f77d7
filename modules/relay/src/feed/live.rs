//! Pushes committed events to those who are online, in order and outside the writer.

use super::sql::{self, EVERYBODY};
use super::{PREFIX, topic_of};
use crate::Relay;
use messaging_core::bus::{Message, Qos};
use messaging_core::{Context, StoreError, topic};
use std::sync::Arc;
use std::time::Duration;

const EVENTS_PER_READ: usize = 256;
const FOLLOWERS_PER_READ: usize = 512;
const PAUSE_AFTER_STORE_ERROR: Duration = Duration::from_secs(1);

/// Whose timelines have a reader.
#[derive(Default)]
struct Online {
    version: Option<u64>,
    users: Vec<i64>,
    has_wildcard: bool,
}

impl Online {
    fn refresh(&mut self, context: &Context) {
        let routes = context.bus.routes();
        let (version, filters) = routes.filters_under(PREFIX);
        if self.version.replace(version) != Some(version) {
            let (wildcards, exact): (Vec<_>, Vec<_>) = filters.partition(|filter| topic::has_wildcard(filter));
            let users = exact.into_iter().filter_map(|filter| context.auth.user_by_name(topic::split_level(filter).1?));
            (self.users, self.has_wildcard) = (users.map(|user| user.id).collect(), !wildcards.is_empty());
        }
    }
}

/// Pushes what comes after the event `pushed`.
pub async fn push(relay: Arc<Relay>, mut pushed: i64) {
    let (context, mut latest, mut online) = (&relay.context, relay.feeds.latest.subscribe(), Online::default());
    while let Ok(last) = latest.wait_for(|&last| last > pushed).await.map(|last| *last) {
        // Who subscribes later finds these events on disk.
        online.refresh(context);
        if online.users.is_empty() && !online.has_wildcard {
            pushed = last;
        } else if push_some(context, &online, &mut pushed, last).await.is_err() {
            tokio::time::sleep(PAUSE_AFTER_STORE_ERROR).await;
        }
    }
}

async fn push_some(context: &Context, online: &Online, pushed: &mut i64, last: i64) -> Result<(), StoreError> {
    let events = sql::events_after(&mut context.store.read().await?, *pushed, EVENTS_PER_READ).await?;
    let end = events.get(EVENTS_PER_READ - 1).map_or(last, |event| event.0.min(last));
    for (id, author, receiver, json) in events.into_iter().filter(|event| event.0 <= end) {
        let deliver = async |users: &[i64]| {
            for user in users.iter().filter(|&&user| user < id).filter_map(|&user| context.auth.user_by_id(user)) {
                context.bus.deliver(
                    None,
                    Message { id, ..Message::new(&topic_of(&user.name), json.as_bytes(), Qos::AtLeastOnce) },
                );
                tokio::task::coop::consume_budget().await;
            }
        };
        match receiver {
            Some(EVERYBODY) if online.has_wildcard => deliver(&context.auth.user_ids()).await,
            Some(EVERYBODY) => deliver(&online.users).await,
            Some(user) => deliver(&[user]).await,
            None => {
                let mut next = Some(0);
                while let Some(after) = next {
                    let mut followers =
                        sql::followers_at(&mut context.store.read().await?, author, id, after, FOLLOWERS_PER_READ)
                            .await?;
                    next = followers.get(FOLLOWERS_PER_READ - 1).copied();
                    // Of many followers few are online, so those are looked up instead.
                    if next.take_if(|_| !online.has_wildcard).is_some() {
                        followers =
                            sql::followers_among(&mut context.store.read().await?, author, id, &online.users).await?;
                    }
                    deliver(&followers).await;
                }
            }
        }
        *pushed = id;
    }
    *pushed = end;
    Ok(())
}
