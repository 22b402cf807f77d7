//! The queries on sessions, their subscriptions and their groups.

use super::backlog_sql::ids;
use crate::codec::{SubscribeOptions, Will};
use compact_str::CompactString;
use messaging_core::bus::Envelope;
use messaging_core::clock::Millis;
use messaging_core::store::{Db, Value};
use messaging_core::{StoreError, values};
use std::num::NonZeroU32;

pub struct SessionRow {
    pub id: i64,
    pub expires_at: Option<Millis>,
    pub sent_through: i64,
    /// In a cluster, that of its latest connection.
    pub node: Option<i64>,
}

#[derive(Clone)]
pub struct StoredSubscription {
    pub filter: CompactString,
    pub options: SubscribeOptions,
    /// The topic at which an unfinished replay of retained messages goes on.
    pub replay_from: Option<String>,
    pub position: Option<i64>,
}

pub async fn find(db: &mut Db, user_id: i64, client_id: &str) -> Result<Option<SessionRow>, StoreError> {
    let sql = "SELECT id, expires_at, sent_through, node FROM mqtt_sessions WHERE client_id = ? AND user_id = ?";
    let row = db.fetch_optional(sql, values![client_id, user_id]).await?;
    Ok(row.map(|(id, expires_at, sent_through, node)| SessionRow { id, expires_at, sent_through, node }))
}

/// Creates or updates the session as one whose client is connected.
pub async fn connect(
    db: &mut Db,
    (id, user_id, client_id): (i64, i64, &str),
    expiry: u32,
    will: Option<&Will>,
    (node, credit): (Option<i64>, u16),
) -> Result<(), StoreError> {
    let sql =
        "INSERT INTO mqtt_sessions (id, user_id, client_id, expiry, sent_through, will_delay, will_lifetime, will, node, credit)
         VALUES (?, ?, ?, ?, 0, ?, ?, ?, ?, ?)
               ON CONFLICT (id) DO UPDATE SET expiry = excluded.expiry, expires_at = NULL, will_at = NULL,
                   will_delay = excluded.will_delay, will_lifetime = excluded.will_lifetime, will = excluded.will,
             node = excluded.node, credit = excluded.credit";
    let (delay, lifetime) = will.map_or((0, None), |will| (will.delay, will.lifetime));
    let message = will.map(|will| will.message.to_bytes());
    db.execute(sql, values![id, user_id, client_id, expiry, delay, lifetime, message, node, credit]).await.map(drop)
}

/// Without `will_at`, the will is withdrawn.
pub async fn disconnect(db: &mut Db, row: &SessionRow, expiry: u32, will_at: Option<Millis>) -> Result<(), StoreError> {
    let sql = "UPDATE mqtt_sessions SET expiry = ?, expires_at = ?, sent_through = ?, will_at = ?,
               will = CASE WHEN ? = 1 THEN will END WHERE id = ?";
    db.execute(sql, values![expiry, row.expires_at, row.sent_through, will_at, will_at.is_some(), row.id])
        .await
        .map(drop)
}

/// Treats sessions that still count as connected as if their connections had been lost now. It takes the time, the last
/// id and the time again.
macro_rules! cut_off {
    ($which:literal) => {
        concat!(
            "UPDATE mqtt_sessions SET expires_at = ? + expiry * 1000, sent_through = ?,
                will_at = CASE WHEN will IS NOT NULL THEN ? + will_delay * 1000 END WHERE expires_at IS NULL AND ",
            $which
        )
    };
}

/// Those that are on none of these nodes. Returns their ids.
pub async fn cut_off_all(db: &mut Db, (now, last_id): (Millis, i64), nodes: Value) -> Result<Vec<i64>, StoreError> {
    let rows = db.fetch_all(cut_off!("coalesce(node, 0) NOT IN {ids} RETURNING id"), values![now, last_id, now, nodes]);
    Ok(rows.await?.into_iter().map(|(id,)| id).collect())
}

/// Returns when its will is due.
pub async fn cut_off(db: &mut Db, (now, last_id): (Millis, i64), session: i64) -> Result<Option<Millis>, StoreError> {
    db.fetch_number(cut_off!("id = ? RETURNING will_at"), values![now, last_id, now, session]).await
}

/// Removes the wills of these sessions, and returns each with its user and client id.
pub async fn take_wills(db: &mut Db, sessions: &[i64]) -> Result<Vec<(i64, String, Will)>, StoreError> {
    let sql = "SELECT id, user_id, client_id, will_lifetime, will FROM mqtt_sessions
               WHERE id IN (VALUES {rows}) AND will IS NOT NULL";
    type Row = (i64, i64, String, Option<i64>, Vec<u8>);
    let rows: Vec<Row> = db.fetch_batch(sql, ids(sessions.iter().copied())).await?;
    let sql = "UPDATE mqtt_sessions SET will = NULL, will_at = NULL WHERE id IN (VALUES {rows})";
    db.execute_batch(sql, ids(rows.iter().map(|row| row.0))).await?;
    let mut wills = Vec::new();
    for (_, user_id, client_id, lifetime, stored) in rows {
        let (message, lifetime) = (Envelope::decode(&mut &stored[..])?, lifetime.map(|seconds| seconds as u32));
        wills.push((user_id, client_id, Will { message, delay: 0, lifetime }));
    }
    Ok(wills)
}

async fn select_ids(db: &mut Db, sql: &'static str, value: i64, limit: usize) -> Result<Vec<i64>, StoreError> {
    Ok(db.fetch_all(sql, values![value, limit]).await?.into_iter().map(|(id,)| id).collect())
}

pub async fn with_due_will(db: &mut Db, now: Millis, limit: usize) -> Result<Vec<i64>, StoreError> {
    select_ids(db, "SELECT id FROM mqtt_sessions WHERE will_at <= ? ORDER BY will_at LIMIT ?", now, limit).await
}

pub async fn expired(db: &mut Db, now: Millis, limit: usize) -> Result<Vec<i64>, StoreError> {
    select_ids(db, "SELECT id FROM mqtt_sessions WHERE expires_at <= ? LIMIT ?", now, limit).await
}

pub async fn of_user(db: &mut Db, user_id: i64) -> Result<Vec<i64>, StoreError> {
    select_ids(db, "SELECT id FROM mqtt_sessions WHERE user_id = ? LIMIT ?", user_id, usize::MAX).await
}

pub async fn next_deadline(db: &mut Db) -> Result<Option<Millis>, StoreError> {
    let sql = "SELECT min(time) FROM (SELECT min(expires_at) AS time FROM mqtt_sessions
               UNION ALL SELECT min(will_at) FROM mqtt_sessions WHERE will_at IS NOT NULL) AS deadlines";
    db.fetch_number(sql, []).await
}

pub async fn move_deadlines(db: &mut Db, by: Millis) -> Result<(), StoreError> {
    let sql =
        "UPDATE mqtt_sessions SET expires_at = expires_at + ?, will_at = will_at + ? WHERE expires_at IS NOT NULL";
    db.execute(sql, values![by, by]).await.map(drop)
}

/// Deletes sessions, and returns the subscriptions they had.
pub async fn delete(db: &mut Db, sessions: &[i64]) -> Result<Vec<(i64, String)>, StoreError> {
    let rows = || ids(sessions.iter().copied());
    db.execute_batch("DELETE FROM mqtt_sessions WHERE id IN (VALUES {rows})", rows()).await?;
    db.execute_batch("DELETE FROM mqtt_received WHERE session_id IN (VALUES {rows})", rows()).await?;
    let sql = "DELETE FROM mqtt_subscriptions WHERE session_id IN (VALUES {rows}) RETURNING session_id, filter";
    db.fetch_batch(sql, rows()).await
}

pub fn options(byte: i64, identifier: Option<i64>) -> Result<SubscribeOptions, StoreError> {
    let identifier = identifier.and_then(|identifier| NonZeroU32::new(identifier as u32));
    SubscribeOptions::from_byte(byte as u8, identifier)
        .ok_or_else(|| StoreError::new("a stored subscription is damaged"))
}

pub async fn subscriptions(db: &mut Db, session: i64) -> Result<Vec<StoredSubscription>, StoreError> {
    type Row = (String, i64, Option<i64>, Option<String>, Option<i64>);
    let sql = "SELECT filter, options, identifier, replay_from, position FROM mqtt_subscriptions
               WHERE session_id = ? ORDER BY filter";
    let subscription = |(filter, byte, identifier, replay_from, position): Row| {
        Ok(StoredSubscription { filter: filter.into(), options: options(byte, identifier)?, replay_from, position })
    };
    db.fetch_all(sql, values![session]).await?.into_iter().map(subscription).collect()
}

pub struct RoutingRow {
    pub session: i64,
    pub user_id: i64,
    pub client_id: String,
    pub filter: String,
    pub options: SubscribeOptions,
    /// While its client is connected.
    pub credit: Option<u16>,
}

/// The next of all sessions' subscriptions, in the order of session and filter.
pub async fn routing_rows(db: &mut Db, (session, filter): (i64, &str)) -> Result<Vec<RoutingRow>, StoreError> {
    let sql = "SELECT session_id, user_id, client_id, filter, options, identifier,
                   CASE WHEN expires_at IS NULL THEN credit END
               FROM mqtt_subscriptions JOIN mqtt_sessions ON id = session_id
               WHERE (session_id, filter) > (?, ?) ORDER BY session_id, filter LIMIT 1024";
    let row = |(session, user_id, client_id, filter, byte, identifier, credit): (_, _, _, _, _, _, Option<i64>)| {
        Ok(RoutingRow {
            session,
            user_id,
            client_id,
            filter,
            options: options(byte, identifier)?,
            credit: credit.map(|credit| credit as u16),
        })
    };
    db.fetch_all(sql, values![session, filter]).await?.into_iter().map(row).collect()
}

/// The filters must all differ.
pub async fn subscribe(db: &mut Db, session: i64, subscriptions: Vec<StoredSubscription>) -> Result<(), StoreError> {
    let sql = "INSERT INTO mqtt_subscriptions (session_id, filter, options, identifier, replay_from, position)
               VALUES {rows} ON CONFLICT (session_id, filter) DO UPDATE
               SET options = excluded.options, identifier = excluded.identifier,
                   replay_from = coalesce(excluded.replay_from, mqtt_subscriptions.replay_from),
                   position = coalesce(excluded.position, mqtt_subscriptions.position)";
    let row = |StoredSubscription { filter, options, replay_from, position }| {
        values![
            session,
            filter.as_str(),
            options.to_byte(),
            options.delivery.identifier.map(u32::from),
            replay_from,
            position
        ]
    };
    db.execute_batch(sql, subscriptions.into_iter().map(row).collect()).await.map(drop)
}

pub async fn unsubscribe(db: &mut Db, session: i64, filters: &[CompactString]) -> Result<(), StoreError> {
    let sql = "DELETE FROM mqtt_subscriptions WHERE (session_id, filter) IN
               (SELECT CAST(column1 AS BIGINT), CAST(column2 AS TEXT) FROM (VALUES {rows}) AS v)";
    db.execute_batch(sql, filters.iter().map(|filter| values![session, filter.as_str()]).collect()).await.map(drop)
}

pub async fn set_replay(db: &mut Db, session: i64, filter: &str, from: Option<&str>) -> Result<(), StoreError> {
    let sql = "UPDATE mqtt_subscriptions SET replay_from = ? WHERE session_id = ? AND filter = ?";
    db.execute(sql, values![from, session, filter]).await.map(drop)
}

pub async fn set_position(db: &mut Db, session: i64, filter: &str, position: i64) -> Result<(), StoreError> {
    let sql = "UPDATE mqtt_subscriptions SET position = ? WHERE session_id = ? AND filter = ?";
    db.execute(sql, values![position, session, filter]).await.map(drop)
}

pub async fn received(db: &mut Db, session: i64) -> Result<Vec<u16>, StoreError> {
    let rows = db.fetch_all("SELECT packet_id FROM mqtt_received WHERE session_id = ?", values![session]).await?;
    Ok(rows.into_iter().map(|(packet_id,): (i64,)| packet_id as u16).collect())
}

/// Adds the packet ids that map to true, and removes the others.
pub async fn set_received(db: &mut Db, changes: impl Iterator<Item = ((i64, u16), bool)>) -> Result<(), StoreError> {
    let (mut added, mut removed) = (Vec::new(), Vec::new());
    for ((session, packet_id), is_held) in changes {
        if is_held { &mut added } else { &mut removed }.push(values![session, packet_id]);
    }
    db.execute_batch("INSERT INTO mqtt_received (session_id, packet_id) VALUES {rows} ON CONFLICT DO NOTHING", added)
        .await?;
    let sql = "DELETE FROM mqtt_received WHERE (session_id, packet_id) IN
               (SELECT CAST(column1 AS BIGINT), CAST(column2 AS BIGINT) FROM (VALUES {rows}) AS v)";
    db.execute_batch(sql, removed).await.map(drop)
}

pub async fn groups(db: &mut Db) -> Result<Vec<(i64, String)>, StoreError> {
    db.fetch_all("SELECT id, filter FROM mqtt_groups", []).await
}

pub async fn add_group(db: &mut Db, id: i64, filter: &str) -> Result<(), StoreError> {
    db.execute("INSERT INTO mqtt_groups (id, filter) VALUES (?, ?)", values![id, filter]).await.map(drop)
}

pub async fn delete_group(db: &mut Db, id: i64) -> Result<(), StoreError> {
    db.execute("DELETE FROM mqtt_groups WHERE id = ?", values![id]).await.map(drop)
}

/// A session as an admin sees it: id, user id, client id, expiry, when it expires, when its will is due, backlog.
pub type Summary = (i64, i64, String, i64, Option<Millis>, Option<Millis>, i64);

/// In a cluster, a client that asked for no session has a row too.
macro_rules! is_lasting {
    () => {
        "(expiry > 0 OR node IS NULL)"
    };
}

macro_rules! select_summaries {
    ($rest:literal) => {
        concat!(
            "SELECT s.id, user_id, client_id, expiry, expires_at, will_at, coalesce(b.length, 0)
             FROM mqtt_sessions s LEFT JOIN mqtt_backlogs b ON b.id = s.id WHERE ",
            is_lasting!(),
            " AND ",
            $rest
        )
    };
}

pub async fn summaries(
    db: &mut Db,
    user_id: Option<i64>,
    after: i64,
    limit: usize,
) -> Result<Vec<Summary>, StoreError> {
    match user_id {
        Some(user_id) => {
            let sql = select_summaries!("user_id = ? AND s.id > ? ORDER BY s.id LIMIT ?");
            db.fetch_all(sql, values![user_id, after, limit]).await
        }
        None => db.fetch_all(select_summaries!("s.id > ? ORDER BY s.id LIMIT ?"), values![after, limit]).await,
    }
}

pub async fn summaries_by_client_id(db: &mut Db, client_id: &str) -> Result<Vec<Summary>, StoreError> {
    db.fetch_all(select_summaries!("client_id = ?"), values![client_id]).await
}

/// All of them, and those without a connection.
pub async fn count(db: &mut Db) -> Result<(u64, u64), StoreError> {
    let sql = concat!("SELECT count(*), count(expires_at) FROM mqtt_sessions WHERE ", is_lasting!());
    let (all, offline): (i64, i64) = db.fetch_optional(sql, []).await?.unwrap_or_default();
    Ok((all.unsigned_abs(), offline.unsigned_abs()))
}
