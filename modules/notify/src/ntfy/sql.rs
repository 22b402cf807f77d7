//! The queries on ntfy's messages and files.

use super::message::{Attachment, Message};
use messaging_core::clock::{self, Millis};
use messaging_core::store::{Db, Value};
use messaging_core::{StoreError, values};

type Result<T> = std::result::Result<T, StoreError>;

/// Files are large, so one commit deletes few.
const FILES_PER_COMMIT: usize = 4;
const MAX_LISTED_SCHEDULED: usize = 10_000;

pub async fn add_messages(db: &mut Db, rows: Vec<[Value; 7]>) -> Result<()> {
    db.execute_batch(
        "INSERT INTO ntfy_messages (position, id, topic, time, expires_at, user_id, json) VALUES {rows}",
        rows,
    )
    .await
    .map(drop)
}

pub async fn last_position(db: &mut Db) -> Result<i64> {
    Ok(db.fetch_number("SELECT max(position) FROM ntfy_messages", []).await?.unwrap_or_default())
}

pub async fn position_of(db: &mut Db, id: &str) -> Result<Option<i64>> {
    db.fetch_number("SELECT position FROM ntfy_messages WHERE id = ?", values![id]).await
}

pub async fn positions(
    db: &mut Db,
    topic: &str,
    (after, through): (i64, i64),
    not_before: Millis,
    limit: usize,
) -> Result<Vec<i64>> {
    let sql = "SELECT position FROM ntfy_messages WHERE topic = ? AND position > ? AND position <= ? AND time >= ? AND expires_at > ?
        ORDER BY position LIMIT ?";
    let rows = db.fetch_all(sql, values![topic, after, through, not_before, clock::now(), limit]).await?;
    Ok(rows.into_iter().map(|(position,)| position).collect())
}

pub async fn messages_at(db: &mut Db, positions: Vec<i64>) -> Result<Vec<(i64, String)>> {
    db.fetch_all(
        "SELECT position, json FROM ntfy_messages WHERE position IN {ids} ORDER BY position",
        [Value::ids(positions.into_iter())],
    )
    .await
}

pub async fn latest(db: &mut Db, topic: &str, through: i64) -> Result<Vec<(i64, String)>> {
    let sql = "SELECT position, json FROM ntfy_messages WHERE topic = ? AND position <= ? AND expires_at > ? ORDER BY position DESC LIMIT 1";
    db.fetch_all(sql, values![topic, through, clock::now()]).await
}

pub async fn schedule(
    db: &mut Db,
    message: &Message,
    (due_at, user_id, hops): (Millis, i64, u8),
    json: &str,
) -> Result<()> {
    let sql =
        "INSERT INTO ntfy_scheduled (id, topic, sequence_id, due_at, user_id, hops, json) VALUES (?, ?, ?, ?, ?, ?, ?)";
    let sequence_id = if message.sequence_id.is_empty() { &message.id } else { &message.sequence_id };
    db.execute(sql, values![&*message.id, &*message.topic, &**sequence_id, due_at, user_id, hops, json]).await.map(drop)
}

pub async fn unschedule(db: &mut Db, topic: &str, sequence_id: &str) -> Result<()> {
    db.execute("DELETE FROM ntfy_scheduled WHERE topic = ? AND sequence_id = ?", values![topic, sequence_id])
        .await
        .map(drop)
}

pub async fn scheduled(db: &mut Db, topic: &str) -> Result<Vec<(Millis, String)>> {
    db.fetch_all(
        "SELECT due_at, json FROM ntfy_scheduled WHERE topic = ? ORDER BY due_at, id LIMIT ?",
        values![topic, MAX_LISTED_SCHEDULED],
    )
    .await
}

/// Each one's time, sender, hop count and JSON, in order.
pub async fn take_due(db: &mut Db, now: Millis, limit: usize) -> Result<Vec<(Millis, i64, i64, String)>> {
    let sql = "DELETE FROM ntfy_scheduled WHERE id IN (SELECT id FROM ntfy_scheduled WHERE due_at <= ? ORDER BY due_at LIMIT ?)
        RETURNING due_at, user_id, hops, json";
    let mut rows = db.fetch_all(sql, values![now, limit]).await?;
    rows.sort();
    Ok(rows)
}

pub async fn next_due(db: &mut Db) -> Result<Option<Millis>> {
    db.fetch_number("SELECT min(due_at) FROM ntfy_scheduled", []).await
}

pub async fn add_file(db: &mut Db, (key, user_id): (&str, i64), file: &Attachment, content: Vec<u8>) -> Result<()> {
    let sql = "INSERT INTO ntfy_files (key, user_id, expires_at, name, media_type, size, content) VALUES (?, ?, ?, ?, ?, ?, ?)";
    db.execute(sql, values![key, user_id, file.expires * 1000, &*file.name, &*file.media_type, file.size, content])
        .await
        .map(drop)
}

/// Its name, media type and content.
pub async fn file(db: &mut Db, key: &str) -> Result<Option<(String, String, Vec<u8>)>> {
    db.fetch_optional(
        "SELECT name, media_type, content FROM ntfy_files WHERE key = ? AND expires_at > ?",
        values![key, clock::now()],
    )
    .await
}

pub async fn bytes_of_files(db: &mut Db, user_id: i64) -> Result<u64> {
    let sql = "SELECT CAST(sum(size) AS BIGINT) FROM ntfy_files WHERE user_id = ?";
    Ok(db.fetch_number(sql, values![user_id]).await?.unwrap_or_default().unsigned_abs())
}

/// Deletes a slice of what has expired, and returns when the next thing does. Messages expire in their order.
pub async fn expire(db: &mut Db, now: Millis, limit: usize) -> Result<Option<Millis>> {
    let sql = "DELETE FROM ntfy_messages WHERE expires_at <= ? AND position IN (SELECT position FROM ntfy_messages ORDER BY position LIMIT ?)";
    db.execute(sql, values![now, limit]).await?;
    let sql = "DELETE FROM ntfy_files WHERE key IN (SELECT key FROM ntfy_files WHERE expires_at <= ? LIMIT ?)";
    db.execute(sql, values![now, FILES_PER_COMMIT]).await?;
    let message = db.fetch_number("SELECT expires_at FROM ntfy_messages ORDER BY position LIMIT 1", []).await?;
    Ok(message.into_iter().chain(db.fetch_number("SELECT min(expires_at) FROM ntfy_files", []).await?).min())
}

pub async fn erase_user(db: &mut Db, user_id: i64) -> Result<()> {
    for sql in [
        "DELETE FROM ntfy_messages WHERE user_id = ?",
        "DELETE FROM ntfy_scheduled WHERE user_id = ?",
        "DELETE FROM ntfy_files WHERE user_id = ?",
    ] {
        db.execute(sql, values![user_id]).await?;
    }
    Ok(())
}
