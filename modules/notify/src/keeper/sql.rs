//! The writer's queries.

use super::timers::{Kind, Timer};
use crate::preferences::Preferences;
use crate::record::to_json;
use crate::sql::Delivery;
use foldhash::{HashMap, HashSet};
use messaging_core::clock::Millis;
use messaging_core::store::{Db, Value};
use messaging_core::{StoreError, values};
use std::sync::Arc;

type Result<T> = std::result::Result<T, StoreError>;
pub type EventRow = [Value; 7];
/// When its digest is due, that digest's number, the user, the place, and the event.
pub type Gathered = (Millis, i64, i64, String, i64);

/// The secret of this name, which `make` gives on the first start.
pub async fn secret(db: &mut Db, name: &str, make: impl FnOnce() -> Vec<u8>) -> Result<Vec<u8>> {
    if let Some((secret,)) =
        db.fetch_optional("SELECT secret FROM notify_secrets WHERE name = ?", values![name]).await?
    {
        return Ok(secret);
    }
    let secret = make();
    db.execute("INSERT INTO notify_secrets (name, secret) VALUES (?, ?)", values![name, &secret[..]]).await?;
    Ok(secret)
}

pub async fn preferences(db: &mut Db) -> Result<HashMap<i64, Arc<Preferences>>> {
    let rows: Vec<(i64, String)> = db.fetch_all("SELECT user_id, preferences FROM notify_preferences", []).await?;
    rows.into_iter()
        .map(|(id, json)| Ok((id, Arc::new(serde_json::from_str(&json).map_err(StoreError::new)?))))
        .collect()
}

pub async fn save_preferences(db: &mut Db, user_id: i64, preferences: &Preferences) -> Result<()> {
    let sql = "INSERT INTO notify_preferences (user_id, preferences) VALUES (?, ?)
        ON CONFLICT (user_id) DO UPDATE SET preferences = excluded.preferences";
    db.execute(sql, values![user_id, to_json(preferences)]).await.map(drop)
}

pub async fn count_subscriptions(db: &mut Db, user_id: i64) -> Result<i64> {
    Ok(db
        .fetch_number("SELECT count(*) FROM notify_subscriptions WHERE user_id = ?", values![user_id])
        .await?
        .unwrap_or_default())
}

pub async fn subscribe(db: &mut Db, (rule, key): (&str, &str), user_id: i64, by_manager: bool) -> Result<()> {
    let sql = "INSERT INTO notify_subscriptions (rule, key, user_id, by_manager) VALUES (?, ?, ?, ?)
        ON CONFLICT (rule, key, user_id) DO UPDATE SET by_manager = notify_subscriptions.by_manager | excluded.by_manager";
    db.execute(sql, values![rule, key, user_id, by_manager]).await.map(drop)
}

pub async fn unsubscribe(db: &mut Db, (rule, key): (&str, &str), user_id: i64) -> Result<()> {
    let sql = "DELETE FROM notify_subscriptions WHERE rule = ? AND key = ? AND user_id = ?";
    db.execute(sql, values![rule, key, user_id]).await.map(drop)
}

pub async fn add_events(db: &mut Db, rows: Vec<EventRow>) -> Result<()> {
    let sql = "INSERT INTO notify_events (id, rule, time, due_at, progress, entry, record) VALUES {rows}";
    db.execute_batch(sql, rows).await.map(drop)
}

pub async fn add_actors(db: &mut Db, rows: Vec<[Value; 2]>) -> Result<()> {
    db.execute_batch("INSERT INTO notify_actors (event_id, user_id) VALUES {rows}", rows).await.map(drop)
}

/// Each one's id, progress, inbox entry and record.
pub async fn unresolved_events(db: &mut Db, limit: usize) -> Result<Vec<(i64, String, String, String)>> {
    let sql =
        "SELECT id, progress, entry, record FROM notify_events WHERE due_at IS NOT NULL ORDER BY due_at, id LIMIT ?";
    db.fetch_all(sql, values![limit]).await
}

pub async fn save_progress(db: &mut Db, rows: Vec<[Value; 3]>) -> Result<()> {
    let sql = "UPDATE notify_events SET due_at = v.column2, progress = v.column3 FROM (VALUES {rows}) AS v WHERE id = v.column1";
    db.execute_batch(sql, rows).await.map(drop)
}

pub async fn add_to_inboxes(db: &mut Db, rows: Vec<[Value; 4]>, batches: Vec<[Value; 3]>) -> Result<()> {
    db.execute_batch("INSERT INTO notify_batches (event_id, first_id, user_ids) VALUES {rows}", batches).await?;
    db.execute_batch("INSERT INTO notify_inbox (user_id, id, event_id, state) VALUES {rows}", rows).await.map(drop)
}

pub async fn mark(db: &mut Db, user_id: i64, (ids, through): (Option<Vec<i64>>, i64), state: u8) -> Result<()> {
    let some = "UPDATE notify_inbox SET state = ? WHERE user_id = ? AND state < 2 AND id IN {ids}";
    let all = "UPDATE notify_inbox SET state = ? WHERE user_id = ? AND state < 2 AND state <> ? AND id <= ?";
    match ids {
        Some(ids) => db.execute(some, values![state, user_id, Value::ids(ids.into_iter())]).await.map(drop),
        None => db.execute(all, values![state, user_id, state, through]).await.map(drop),
    }
}

pub async fn gather(db: &mut Db, rows: Vec<[Value; 5]>) -> Result<()> {
    db.execute_batch("INSERT INTO notify_gathered (due_at, digest, user_id, place, event_id) VALUES {rows}", rows)
        .await
        .map(drop)
}

pub async fn due_gathered(db: &mut Db, now: Millis, limit: usize) -> Result<Vec<Gathered>> {
    let sql = "SELECT due_at, digest, user_id, place, event_id FROM notify_gathered WHERE due_at <= ? ORDER BY 1, 2, 3, 4, 5 LIMIT ?";
    db.fetch_all(sql, values![now, limit]).await
}

pub async fn delete_gathered_through(db: &mut Db, last: &Gathered) -> Result<()> {
    let sql = "DELETE FROM notify_gathered WHERE (due_at, digest, user_id, place, event_id) <= (?, ?, ?, ?, ?)";
    db.execute(sql, values![last.0, last.1, last.2, &*last.3, last.4]).await.map(drop)
}

pub async fn add_deliveries(db: &mut Db, deliveries: Vec<Delivery>) -> Result<()> {
    let sql = "INSERT INTO notify_deliveries (id, notifier, event_id, user_id, state, attempts, due_at, changed_at, reason) VALUES {rows}";
    let row = |it: Delivery| {
        values![
            it.id,
            it.notifier,
            it.event_id,
            it.user_id,
            it.state as u8,
            it.attempts,
            it.due_at,
            it.changed_at,
            it.reason
        ]
    };
    db.execute_batch(sql, deliveries.into_iter().map(row).collect()).await.map(drop)
}

pub async fn change_deliveries(db: &mut Db, deliveries: Vec<Delivery>) -> Result<()> {
    let sql = "UPDATE notify_deliveries SET state = v.column2, attempts = v.column3, due_at = v.column4, changed_at = v.column5,
        reason = v.column6 FROM (VALUES {rows}) AS v WHERE id = v.column1";
    let row = |it: Delivery| values![it.id, it.state as u8, it.attempts, it.due_at, it.changed_at, it.reason];
    db.execute_batch(sql, deliveries.into_iter().map(row).collect()).await.map(drop)
}

pub async fn busy_notifiers(db: &mut Db) -> Result<HashSet<String>> {
    let rows = db.fetch_all("SELECT DISTINCT notifier FROM notify_deliveries WHERE due_at IS NOT NULL", []).await?;
    Ok(rows.into_iter().map(|(name,)| name).collect())
}

/// Makes what quiet hours hold back for a user due, and returns its notifiers.
pub async fn release_held(db: &mut Db, user_id: i64, now: Millis) -> Result<Vec<String>> {
    let sql = "UPDATE notify_deliveries SET due_at = ? WHERE state = 1 AND user_id = ? RETURNING notifier";
    Ok(db.fetch_all(sql, values![now, user_id]).await?.into_iter().map(|(name,)| name).collect())
}

/// Returns each one's id and notifier.
pub async fn retry(
    db: &mut Db,
    (ids, notifier): (Option<&[i64]>, Option<&str>),
    (after, limit): (i64, usize),
    now: Millis,
) -> Result<Vec<(i64, String)>> {
    let sql = "UPDATE notify_deliveries SET state = 0, attempts = 0, due_at = ? WHERE id IN
        (SELECT id FROM notify_deliveries WHERE state = 3 AND id > ? AND notifier = coalesce(?, notifier)
            AND (? = 0 OR id IN {ids}) ORDER BY id LIMIT ?) RETURNING id, notifier";
    db.fetch_all(
        sql,
        values![now, after, notifier, ids.is_some(), Value::ids(ids.into_iter().flatten().copied()), limit],
    )
    .await
}

/// By id: each one's scope, number and end.
pub async fn timers(db: &mut Db, ids: Vec<Vec<u8>>) -> Result<HashMap<Vec<u8>, (Vec<u8>, i64, Millis)>> {
    let sql = "SELECT id, scope, number, due_at FROM notify_timers WHERE id IN (VALUES {rows})";
    let rows = db.fetch_batch(sql, ids.into_iter().map(|id| values![id]).collect()).await?;
    Ok(rows.into_iter().map(|(id, scope, number, due_at)| (id, (scope, number, due_at))).collect())
}

pub async fn save_timers(
    db: &mut Db,
    cancelled_scopes: HashSet<Vec<u8>>,
    timers: HashMap<Vec<u8>, Timer>,
) -> Result<()> {
    let scopes = cancelled_scopes.into_iter().map(|scope| values![scope]).collect();
    db.execute_batch("DELETE FROM notify_timers WHERE scope IN (VALUES {rows})", scopes).await?;
    let sql = "INSERT INTO notify_timers (id, scope, kind, rule, due_at, number, actor_id, record) VALUES {rows}
        ON CONFLICT (id) DO UPDATE SET due_at = excluded.due_at, number = excluded.number,
        actor_id = excluded.actor_id, record = excluded.record";
    let row = |(id, it): (Vec<u8>, Timer)| {
        values![id, it.scope, it.kind as u8, it.rule, it.due_at, it.number, it.actor_id, it.record]
    };
    db.execute_batch(sql, timers.into_iter().map(row).collect()).await.map(drop)
}

/// In the order they were started.
pub async fn take_due_timers(db: &mut Db, now: Millis, limit: usize) -> Result<Vec<(Vec<u8>, Timer)>> {
    let sql = "DELETE FROM notify_timers WHERE id IN (SELECT id FROM notify_timers WHERE due_at <= ? ORDER BY due_at, number LIMIT ?)
        RETURNING id, scope, kind, rule, due_at, number, actor_id, record";
    let timer = |(id, scope, kind, rule, due_at, number, actor_id, record): (_, _, i64, _, _, _, _, _)| {
        let kind =
            [Kind::Cooldown, Kind::Digest, Kind::Delay, Kind::Silence, Kind::Retained][kind.clamp(0, 4) as usize];
        (id, Timer { scope, kind, rule, due_at, number, actor_id, record })
    };
    let mut timers = Vec::from_iter(db.fetch_all(sql, values![now, limit]).await?.into_iter().map(timer));
    timers.sort_unstable_by_key(|(_, timer)| timer.number);
    Ok(timers)
}

pub async fn next_deadline(db: &mut Db) -> Result<Option<Millis>> {
    let sql = "SELECT min(time) FROM (SELECT min(due_at) AS time FROM notify_events WHERE due_at IS NOT NULL
        UNION ALL SELECT min(due_at) FROM notify_timers UNION ALL SELECT min(due_at) FROM notify_gathered) AS deadlines";
    db.fetch_number(sql, []).await
}

/// Deletes a slice of what belongs to events from before `cutoff`, and returns the time of the oldest that is left.
pub async fn expire(db: &mut Db, cutoff: Millis, limit: usize) -> Result<Option<Millis>> {
    let oldest = "SELECT time FROM notify_events ORDER BY id LIMIT 1";
    let time = db.fetch_number(oldest, []).await?;
    if time.is_none_or(|time| time > cutoff) {
        return Ok(time);
    }
    let sql = "SELECT max(id) FROM (SELECT id, time FROM notify_events ORDER BY id LIMIT 256) AS first WHERE time <= ?";
    let through = db.fetch_number(sql, values![cutoff]).await?;
    let sql = "SELECT event_id, first_id, CAST(length(user_ids) / 8 AS BIGINT) FROM notify_batches
        WHERE event_id <= ? ORDER BY event_id, first_id LIMIT ?";
    let mut entries = 0;
    for (event_id, first_id, count) in db.fetch_all::<(i64, i64, i64), _>(sql, values![through, limit]).await? {
        if entries < limit as u64 {
            delete_batch(db, event_id, first_id).await?;
            entries += count.unsigned_abs();
        }
    }
    let deliveries =
        "DELETE FROM notify_deliveries WHERE id IN (SELECT id FROM notify_deliveries WHERE event_id <= ? LIMIT ?)";
    if entries + db.execute(deliveries, values![through, limit]).await? < limit as u64 {
        db.execute("DELETE FROM notify_actors WHERE event_id <= ?", values![through]).await?;
        db.execute("DELETE FROM notify_events WHERE id <= ?", values![through]).await?;
    }
    db.fetch_number(oldest, []).await
}

async fn delete_batch(db: &mut Db, event_id: i64, first_id: i64) -> Result<()> {
    let sql = "DELETE FROM notify_batches WHERE event_id = ? AND first_id = ? RETURNING user_ids";
    let (user_ids,): (Vec<u8>,) = db.fetch_optional(sql, values![event_id, first_id]).await?.unwrap_or_default();
    let keys = user_ids.as_chunks().0.iter().zip(first_id..).map(|(user, id)| values![i64::from_be_bytes(*user), id]);
    let sql = "DELETE FROM notify_inbox
        WHERE (user_id, id) IN (SELECT CAST(column1 AS BIGINT), CAST(column2 AS BIGINT) FROM (VALUES {rows}) AS v)";
    db.execute_batch(sql, keys.collect()).await.map(drop)
}

pub async fn erase_user(db: &mut Db, user_id: i64) -> Result<()> {
    let sql = "SELECT event_id, first_id FROM notify_batches
        WHERE event_id IN (SELECT event_id FROM notify_actors WHERE user_id = ?)";
    for (event_id, first_id) in db.fetch_all(sql, values![user_id]).await? {
        delete_batch(db, event_id, first_id).await?;
    }
    for sql in [
        "DELETE FROM notify_deliveries WHERE event_id IN (SELECT event_id FROM notify_actors WHERE user_id = ?)",
        "DELETE FROM notify_events WHERE id IN (SELECT event_id FROM notify_actors WHERE user_id = ?)",
        "DELETE FROM notify_actors WHERE user_id = ?",
        "DELETE FROM notify_timers WHERE actor_id = ?",
        "DELETE FROM notify_inbox WHERE user_id = ?",
        "DELETE FROM notify_deliveries WHERE user_id = ?",
        "DELETE FROM notify_gathered WHERE user_id = ?",
        "DELETE FROM notify_subscriptions WHERE user_id = ?",
        "DELETE FROM notify_preferences WHERE user_id = ?",
    ] {
        db.execute(sql, values![user_id]).await?;
    }
    Ok(())
}

/// Those of timers, digests, fan-outs and retries. Quiet hours go by the clock.
pub async fn move_deadlines(db: &mut Db, by: Millis) -> Result<()> {
    for sql in [
        "UPDATE notify_timers SET due_at = due_at + ? WHERE due_at < ?",
        "UPDATE notify_gathered SET due_at = due_at + ? WHERE due_at < ?",
        "UPDATE notify_events SET due_at = due_at + ? WHERE due_at < ?",
        "UPDATE notify_deliveries SET due_at = due_at + ? WHERE due_at < ? AND state = 0",
    ] {
        db.execute(sql, values![by, Millis::MAX]).await?;
    }
    Ok(())
}
