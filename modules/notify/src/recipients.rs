//! Who an event is for, a slice at a time in the order of their ids.

use crate::record::Record;
use crate::sql;
use messaging_core::auth::{Action, Principal, User};
use messaging_core::store::Db;
use messaging_core::{Context, StoreError, topic};
use std::sync::Arc;

pub struct Candidate {
    pub user: Arc<User>,
    /// Why they are not notified after all.
    pub exclusion: Option<&'static str>,
}

pub struct Slice {
    pub candidates: Vec<Candidate>,
    /// The id to go on after, if there may be more.
    pub next: Option<i64>,
}

pub async fn slice(
    context: &Context,
    db: &mut Db,
    record: &Record,
    after: i64,
    limit: usize,
) -> Result<Slice, StoreError> {
    let (wanted, topic) = (&record.recipients, &record.facts.topic);
    // Each id comes with whether somebody who may decide that has named the user. If not, their roles decide.
    let named = |ids: Vec<i64>| Vec::from_iter(ids.into_iter().map(|id| (id, true)));
    let users = &wanted.users[wanted.users.partition_point(|&id| id <= after)..];
    let mut sources = vec![named(users.iter().copied().take(limit).collect())];
    sources.extend(wanted.roles.iter().map(|role| named(context.auth.members(role, after, limit))));
    for key in &wanted.keys {
        sources.push(sql::subscribers(db, &record.facts.rule, key, after, limit).await?);
    }
    if wanted.audience {
        let subject = topic::subject_of_event(topic).unwrap_or_else(|| topic.clone());
        let owner = context.bus.routes().owner_of(&subject);
        if let Some(owner) = owner {
            sources.push(named(owner.audience(db, (topic, record.facts.id), after, limit).await?));
        }
    }

    let mut next = sources.iter().filter_map(|source| source.get(limit - 1)).map(|(id, _)| *id).min();
    let mut all = Vec::from_iter(sources.into_iter().flatten().filter(|(id, _)| next.is_none_or(|last| *id <= last)));
    all.sort_unstable_by_key(|&(id, is_named)| (id, !is_named));
    all.dedup_by_key(|(id, _)| *id);
    if all.len() > limit {
        all.truncate(limit);
        next = Some(all[limit - 1].0);
    }
    let candidate = |(user, is_named): (Arc<User>, bool)| {
        let reader = Principal::standing(user, "");
        let exclusion = match wanted.actor == Some(reader.user.id) {
            true => Some("they are the event's actor"),
            false if !reader.is_let_in(topic) => Some("its topic is private, and they are not let in"),
            false if !is_named && !reader.may(Action::Subscribe, topic) => {
                Some("they have subscribed, but may not read its topic")
            }
            false => None,
        };
        Candidate { user: reader.user, exclusion }
    };
    Ok(Slice { candidates: context.auth.users_by_id(all).into_iter().map(candidate).collect(), next })
}
