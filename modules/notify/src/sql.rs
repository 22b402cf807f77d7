//! The queries that readers share with the writer. Those that change rows are in [`crate::keeper`].

use crate::record::Record;
use foldhash::HashMap;
use messaging_core::clock::Millis;
use messaging_core::store::{Db, Value};
use messaging_core::{StoreError, values};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

type Result<T> = std::result::Result<T, StoreError>;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = DeliveryState)]
pub enum State {
    Pending,
    Held,
    Sent,
    Failed,
    Skipped,
}

#[derive(Clone)]
pub struct Delivery {
    pub id: i64,
    pub notifier: String,
    pub event_id: i64,
    /// 0 for a place.
    pub user_id: i64,
    pub state: State,
    pub attempts: i64,
    pub due_at: Option<Millis>,
    pub changed_at: Millis,
    pub reason: Option<String>,
}

macro_rules! deliveries {
    ($($rest:literal),+) => {
        concat!(
            "SELECT id, notifier, event_id, user_id, state, attempts, due_at, changed_at, reason FROM notify_deliveries ",
            $($rest),+
        )
    };
}

async fn fetch_deliveries<const N: usize>(db: &mut Db, sql: &'static str, values: [Value; N]) -> Result<Vec<Delivery>> {
    let delivery = |(id, notifier, event_id, user_id, state, attempts, due_at, changed_at, reason): (
        _,
        _,
        _,
        _,
        i64,
        _,
        _,
        _,
        _,
    )| {
        let state =
            [State::Pending, State::Held, State::Sent, State::Failed, State::Skipped][state.clamp(0, 4) as usize];
        Delivery { id, notifier, event_id, user_id, state, attempts, due_at, changed_at, reason }
    };
    Ok(db.fetch_all(sql, values).await?.into_iter().map(delivery).collect())
}

/// A notifier's next deliveries, due or not.
pub async fn next_deliveries(db: &mut Db, notifier: &str, limit: usize) -> Result<Vec<Delivery>> {
    let sql = deliveries!("WHERE notifier = ? AND due_at IS NOT NULL ORDER BY due_at, id LIMIT ?");
    fetch_deliveries(db, sql, values![notifier, limit]).await
}

/// Those for one user and those for places.
pub async fn deliveries_of(db: &mut Db, event_id: i64, user_id: i64) -> Result<Vec<Delivery>> {
    fetch_deliveries(
        db,
        deliveries!("WHERE event_id = ? AND user_id IN (0, ?) ORDER BY id"),
        values![event_id, user_id],
    )
    .await
}

/// Newest first.
pub async fn delivery_log(
    db: &mut Db,
    (state, user_id): (Option<State>, Option<i64>),
    before: i64,
    limit: usize,
) -> Result<Vec<Delivery>> {
    // SQLite uses a partial index only for a literal.
    let sql = match state {
        Some(State::Failed) => deliveries!(
            "WHERE state = 3 AND state = ? ",
            "AND user_id = coalesce(?, user_id) AND id < ? ORDER BY id DESC LIMIT ?"
        ),
        _ => deliveries!(
            "WHERE state = coalesce(?, state) ",
            "AND user_id = coalesce(?, user_id) AND id < ? ORDER BY id DESC LIMIT ?"
        ),
    };
    fetch_deliveries(db, sql, values![state.map(|state| state as u8), user_id, before, limit]).await
}

/// The pending and the failed.
pub async fn count_deliveries(db: &mut Db) -> Result<(i64, i64)> {
    let sql = "SELECT (SELECT count(*) FROM notify_deliveries WHERE due_at IS NOT NULL),
        (SELECT count(*) FROM notify_deliveries WHERE state = 3)";
    Ok(db.fetch_optional(sql, []).await?.unwrap_or_default())
}

pub async fn records(db: &mut Db, ids: impl Iterator<Item = i64>) -> Result<HashMap<i64, Arc<Record>>> {
    let rows: Vec<(i64, String)> =
        db.fetch_all("SELECT id, record FROM notify_events WHERE id IN {ids}", [Value::ids(ids)]).await?;
    rows.into_iter().map(|(id, json)| Ok((id, Arc::new(Record::from_json(&json)?)))).collect()
}

/// By event: the JSON that inboxes show.
pub async fn entries(db: &mut Db, ids: impl Iterator<Item = i64>) -> Result<HashMap<i64, String>> {
    Ok(db
        .fetch_all("SELECT id, entry FROM notify_events WHERE id IN {ids}", [Value::ids(ids)])
        .await?
        .into_iter()
        .collect())
}

/// Each event's id, progress and record, newest first.
pub async fn latest_events(
    db: &mut Db,
    rule: Option<&str>,
    before: i64,
    limit: usize,
) -> Result<Vec<(i64, String, String)>> {
    let of_rule = "SELECT id, progress, record FROM notify_events WHERE rule = ? AND id < ? ORDER BY id DESC LIMIT ?";
    let of_all = "SELECT id, progress, record FROM notify_events WHERE id < ? ORDER BY id DESC LIMIT ?";
    match rule {
        Some(rule) => db.fetch_all(of_rule, values![rule, before, limit]).await,
        None => db.fetch_all(of_all, values![before, limit]).await,
    }
}

/// Events that wait for a delay or a silence, each with when that ends.
pub async fn waiting_events(db: &mut Db, rule: Option<&str>, limit: usize) -> Result<Vec<(Millis, String)>> {
    let sql = "SELECT due_at, record FROM notify_timers WHERE record IS NOT NULL AND rule = coalesce(?, rule) ORDER BY due_at LIMIT ?";
    db.fetch_all(sql, values![rule, limit]).await
}

/// Each with whether a manager has subscribed them.
pub async fn subscribers(db: &mut Db, rule: &str, key: &str, after: i64, limit: usize) -> Result<Vec<(i64, bool)>> {
    let sql = "SELECT user_id, by_manager FROM notify_subscriptions WHERE rule = ? AND key = ? AND user_id > ? ORDER BY user_id LIMIT ?";
    let rows: Vec<(i64, i64)> = db.fetch_all(sql, values![rule, key, after, limit]).await?;
    Ok(rows.into_iter().map(|(id, by_manager)| (id, by_manager != 0)).collect())
}

/// A user's rules and keys after this pair.
pub async fn subscriptions(
    db: &mut Db,
    user_id: i64,
    (rule, key): (&str, &str),
    limit: usize,
) -> Result<Vec<(String, String)>> {
    let sql = "SELECT rule, key FROM notify_subscriptions WHERE user_id = ? AND (rule, key) > (?, ?) ORDER BY rule, key LIMIT ?";
    db.fetch_all(sql, values![user_id, rule, key, limit]).await
}

/// An entry's id, state and JSON.
pub type InboxRow = (i64, i64, String);

pub async fn inbox_after(db: &mut Db, user_id: i64, after: i64, limit: usize) -> Result<Vec<InboxRow>> {
    let sql = "SELECT i.id, state, entry FROM notify_inbox i JOIN notify_events e ON e.id = event_id
        WHERE user_id = ? AND i.id > ? AND state < 2 ORDER BY i.id LIMIT ?";
    db.fetch_all(sql, values![user_id, after, limit]).await
}

pub async fn inbox_before(
    db: &mut Db,
    user_id: i64,
    before: i64,
    only_unread: bool,
    limit: usize,
) -> Result<Vec<InboxRow>> {
    let sql = "SELECT i.id, state, entry FROM notify_inbox i JOIN notify_events e ON e.id = event_id
        WHERE user_id = ? AND i.id < ? AND state <= ? ORDER BY i.id DESC LIMIT ?";
    db.fetch_all(sql, values![user_id, before, !only_unread, limit]).await
}

pub async fn last_in_inbox(db: &mut Db, user_id: i64) -> Result<i64> {
    Ok(db
        .fetch_number("SELECT max(id) FROM notify_inbox WHERE user_id = ?", values![user_id])
        .await?
        .unwrap_or_default())
}

pub async fn count_unread(db: &mut Db, user_id: i64) -> Result<i64> {
    let sql = "SELECT count(*) FROM notify_inbox WHERE user_id = ? AND state = 0";
    Ok(db.fetch_number(sql, values![user_id]).await?.unwrap_or_default())
}

pub async fn is_in_inbox(db: &mut Db, event_id: i64, user_id: i64) -> Result<bool> {
    let sql = "SELECT id FROM notify_inbox WHERE user_id = ? AND id > ? AND event_id = ? LIMIT 1";
    Ok(db.fetch_number(sql, values![user_id, event_id, event_id]).await?.is_some())
}

pub async fn subscribed_rules(db: &mut Db, user_id: i64) -> Result<Vec<String>> {
    let rows =
        db.fetch_all("SELECT DISTINCT rule FROM notify_subscriptions WHERE user_id = ?", values![user_id]).await?;
    Ok(rows.into_iter().map(|(rule,)| rule).collect())
}
