//! The queries on feeds.

use messaging_core::store::{Db, Value};
use messaging_core::{StoreError, values};

type Result<T> = std::result::Result<T, StoreError>;
/// An event's id, kind and JSON.
pub type Row = (i64, i64, String);

/// As a receiver.
pub const EVERYBODY: i64 = 0;
/// As a kind.
pub const REMOVAL: u8 = 5;
/// As the end of a following.
const LASTING: i64 = i64::MAX;
const FOLLOWERS: &str = "SELECT follower FROM feed_follows WHERE followed = ? AND follower > ? AND since_id < ? AND until_id > ? ORDER BY follower LIMIT ?";

pub async fn add_events(db: &mut Db, rows: Vec<[Value; 5]>) -> Result<()> {
    db.execute_batch("INSERT INTO feed_events (id, from_id, to_id, kind, json) VALUES {rows}", rows).await.map(drop)
}

pub async fn last_id(db: &mut Db) -> Result<i64> {
    Ok(db.fetch_number("SELECT max(id) FROM feed_events", []).await?.unwrap_or_default())
}

/// The author and receiver of an entry.
pub async fn removable(db: &mut Db, id: i64) -> Result<Option<(i64, Option<i64>)>> {
    db.fetch_optional("SELECT from_id, to_id FROM feed_events WHERE id = ? AND kind <> ?", values![id, REMOVAL]).await
}

pub async fn delete(db: &mut Db, id: i64) -> Result<()> {
    db.execute("DELETE FROM feed_events WHERE id = ?", values![id]).await.map(drop)
}

/// Each one's id, author, receiver and JSON.
pub async fn events_after(db: &mut Db, after: i64, limit: usize) -> Result<Vec<(i64, i64, Option<i64>, String)>> {
    db.fetch_all(
        "SELECT id, from_id, to_id, json FROM feed_events WHERE id > ? ORDER BY id LIMIT ?",
        values![after, limit],
    )
    .await
}

/// Since when one follows the other, and how many they follow.
pub async fn following(db: &mut Db, follower: i64, followed: i64) -> Result<(Option<i64>, i64)> {
    let sql = "SELECT max(CASE WHEN followed = ? THEN since_id END), count(*) FROM feed_follows WHERE follower = ? AND until_id = ?";
    Ok(db.fetch_optional(sql, values![followed, follower, LASTING]).await?.unwrap_or_default())
}

pub async fn follow(db: &mut Db, (follower, followed): (i64, i64), id: i64) -> Result<()> {
    let sql = "INSERT INTO feed_follows (follower, followed, since_id, until_id) VALUES (?, ?, ?, ?)";
    db.execute(sql, values![follower, followed, id, LASTING]).await.map(drop)
}

/// The row stays if it has brought a status, so that the timeline stays as it was.
pub async fn unfollow(db: &mut Db, (follower, followed): (i64, i64), id: i64) -> Result<()> {
    let sql = "DELETE FROM feed_follows WHERE follower = ? AND followed = ? AND until_id = ?
        AND NOT EXISTS (SELECT 1 FROM feed_events WHERE from_id = followed AND to_id IS NULL AND id > since_id)";
    db.execute(sql, values![follower, followed, LASTING]).await?;
    let sql = "UPDATE feed_follows SET until_id = ? WHERE follower = ? AND followed = ? AND until_id = ?";
    db.execute(sql, values![id, follower, followed, LASTING]).await.map(drop)
}

pub async fn is_blocked(db: &mut Db, user_id: i64, other: i64) -> Result<bool> {
    Ok(db
        .fetch_number("SELECT blocked FROM feed_blocks WHERE user_id = ? AND blocked = ?", values![user_id, other])
        .await?
        .is_some())
}

pub async fn set_blocked(db: &mut Db, user_id: i64, other: i64, is_blocked: bool) -> Result<()> {
    let add = "INSERT INTO feed_blocks (user_id, blocked) VALUES (?, ?) ON CONFLICT DO NOTHING";
    let sql = if is_blocked { add } else { "DELETE FROM feed_blocks WHERE user_id = ? AND blocked = ?" };
    db.execute(sql, values![user_id, other]).await.map(drop)
}

#[derive(Clone, Copy)]
pub enum Circle {
    Followers,
    Followed,
    Blocked,
}

async fn ids<const N: usize>(db: &mut Db, sql: &'static str, values: [Value; N]) -> Result<Vec<i64>> {
    Ok(db.fetch_all(sql, values).await?.into_iter().map(|(id,)| id).collect())
}

/// Users in the order of their ids.
pub async fn circle(db: &mut Db, circle: Circle, user_id: i64, after: i64, limit: usize) -> Result<Vec<i64>> {
    let followed = "SELECT followed FROM feed_follows WHERE follower = ? AND followed > ? AND until_id = ? ORDER BY followed LIMIT ?";
    let blocked = "SELECT blocked FROM feed_blocks WHERE user_id = ? AND blocked > ? ORDER BY blocked LIMIT ?";
    match circle {
        Circle::Followers => followers_since(db, user_id, i64::MAX, after, limit).await,
        Circle::Followed => ids(db, followed, values![user_id, after, LASTING, limit]).await,
        Circle::Blocked => ids(db, blocked, values![user_id, after, limit]).await,
    }
}

/// Those who have followed an author since before the event with this id, and still do.
pub async fn followers_since(db: &mut Db, author: i64, id: i64, after: i64, limit: usize) -> Result<Vec<i64>> {
    ids(db, FOLLOWERS, values![author, after, id, LASTING - 1, limit]).await
}

/// Those who followed an author when the event with this id happened.
pub async fn followers_at(db: &mut Db, author: i64, id: i64, after: i64, limit: usize) -> Result<Vec<i64>> {
    ids(db, FOLLOWERS, values![author, after, id, id, limit]).await
}

/// As [`followers_at`], among these users.
pub async fn followers_among(db: &mut Db, author: i64, id: i64, users: &[i64]) -> Result<Vec<i64>> {
    let sql =
        "SELECT follower FROM feed_follows WHERE followed = ? AND follower IN {ids} AND since_id < ? AND until_id > ?";
    ids(db, sql, values![author, Value::ids(users.iter().copied()), id, id]).await
}

/// Newest first.
pub async fn statuses(db: &mut Db, author: i64, before: i64, limit: usize) -> Result<Vec<Row>> {
    let sql = "SELECT id, kind, json FROM feed_events WHERE from_id = ? AND to_id IS NULL AND id < ? AND kind = 3 ORDER BY id DESC LIMIT ?";
    db.fetch_all(sql, values![author, before, limit]).await
}

/// A page of a timeline, from one of its ends. A broadcast is for those who existed then, which their ids tell.
///
/// It finds each followed author's first status, and keeps the authors who come first. The page cannot reach beyond
/// the last of those, nor beyond a full page of any one author. That bounds the work, however long the backlog is.
macro_rules! timeline {
    ($order:literal, $nearest:literal, $within:literal, $far_end:literal) => {
        concat!(
            "WITH wanted AS (SELECT CAST(? AS BIGINT) AS user_id, CAST(? AS BIGINT) AS low, CAST(? AS BIGINT) AS high),
            spans AS (SELECT followed,
                    CASE WHEN since_id > low THEN since_id ELSE low END AS low,
                    CASE WHEN until_id < high THEN until_id ELSE high END AS high
                FROM wanted CROSS JOIN feed_follows WHERE follower = user_id AND since_id < high AND until_id > low),
            firsts AS MATERIALIZED (SELECT followed, low, high,
                (SELECT id FROM feed_events WHERE from_id = followed AND to_id IS NULL AND id > low AND id < high
                    ORDER BY id ", $order, " LIMIT 1) AS first FROM spans),
            heads AS MATERIALIZED (SELECT * FROM firsts WHERE first IS NOT NULL ORDER BY first ", $order, " LIMIT ?),
            bound AS MATERIALIZED (SELECT ", $nearest, "(id) AS id FROM (
                SELECT (SELECT id FROM feed_events WHERE from_id = followed AND to_id IS NULL AND id > low AND id < high
                    ORDER BY id ", $order, " LIMIT 1 OFFSET ?) AS id FROM heads
                UNION ALL SELECT (SELECT first FROM heads ORDER BY first ", $order, " LIMIT 1 OFFSET ?)) AS ends),
            page AS (
                SELECT id FROM (SELECT e.id FROM bound CROSS JOIN heads CROSS JOIN feed_events e
                    WHERE from_id = followed AND to_id IS NULL AND ", $within, $far_end, " ORDER BY e.id ", $order, " LIMIT ?) AS statuses
                UNION ALL SELECT id FROM (SELECT id FROM feed_events WHERE to_id = ? AND id > ? AND id < ?
                    ORDER BY id ", $order, " LIMIT ?) AS direct
                UNION ALL SELECT id FROM (SELECT id FROM feed_events WHERE to_id = 0 AND id > ? AND id < ?
                    ORDER BY id ", $order, " LIMIT ?) AS broadcasts)
            SELECT id, kind, json FROM feed_events WHERE id IN (SELECT id FROM page ORDER BY id ", $order, " LIMIT ?) ORDER BY id ", $order
        )
    };
}

/// The first or the last entries whose ids lie between two, in the order they are found.
pub async fn timeline(
    db: &mut Db,
    user_id: i64,
    (low, high): (i64, i64),
    from_the_end: bool,
    limit: usize,
) -> Result<Vec<Row>> {
    let sql = match from_the_end {
        false => timeline!(
            "ASC",
            "min",
            "e.id > low AND e.id < ",
            "CASE WHEN bound.id < high THEN bound.id + 1 ELSE high END"
        ),
        true => timeline!(
            "DESC",
            "max",
            "e.id < high AND e.id > ",
            "CASE WHEN bound.id > low THEN bound.id - 1 ELSE low END"
        ),
    };
    let last = limit - 1;
    db.fetch_all(
        sql,
        values![
            user_id,
            low,
            high,
            limit,
            last,
            last,
            limit,
            user_id,
            low,
            high,
            limit,
            low.max(user_id),
            high,
            limit,
            limit
        ],
    )
    .await
}

pub async fn erase_user(db: &mut Db, user_id: i64) -> Result<()> {
    for sql in [
        "DELETE FROM feed_events WHERE from_id = ?",
        "DELETE FROM feed_events WHERE to_id = ?",
        "DELETE FROM feed_follows WHERE follower = ?",
        "DELETE FROM feed_follows WHERE followed = ?",
        "DELETE FROM feed_blocks WHERE ? IN (user_id, blocked)",
    ] {
        db.execute(sql, values![user_id]).await?;
    }
    Ok(())
}
