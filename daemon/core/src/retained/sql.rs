//! The queries on the `retained` table.

use crate::bus::Envelope;
use crate::clock::Millis;
use crate::store::Db;
use crate::{StoreError, values};
use std::collections::BTreeSet;
use std::sync::Arc;

/// The most rows that one scan returns.
pub const SCAN_ROWS: usize = 512;

/// The most rows that one sieve looks at. The database passes them over far faster than it hands them out.
const SIEVE_ROWS: usize = 32 * SCAN_ROWS;

/// Rows from `from` up to but without `to` that are `LIKE` the pattern, in order. Large messages are left out, to be
/// fetched one by one.
pub async fn scan(db: &mut Db, from: &str, to: &str, like: &str) -> Result<Vec<(String, Option<Vec<u8>>)>, StoreError> {
    let sql = r"SELECT topic, CASE WHEN length(message) <= 4096 THEN message END FROM retained
                WHERE topic >= ? AND topic < ? AND topic LIKE ? ESCAPE '\' ORDER BY topic LIMIT ?";
    db.fetch_all(sql, values![from, to, like, SCAN_ROWS]).await
}

/// Where a scan that passes rows over has to stop, if that is before `to`.
pub async fn sieve_end(db: &mut Db, from: &str, to: &str) -> Result<Option<String>, StoreError> {
    let sql = "SELECT topic FROM retained WHERE topic >= ? AND topic < ? ORDER BY topic LIMIT 1 OFFSET ?";
    Ok(db.fetch_optional(sql, values![from, to, SIEVE_ROWS]).await?.map(|(topic,)| topic))
}

pub async fn message(db: &mut Db, topic: &str) -> Result<Vec<u8>, StoreError> {
    let row: Option<(Vec<u8>,)> =
        db.fetch_optional("SELECT message FROM retained WHERE topic = ?", values![topic]).await?;
    Ok(row.unwrap_or_default().0)
}

pub async fn set(db: &mut Db, messages: &[Arc<Envelope>]) -> Result<(), StoreError> {
    let rows = messages.iter().map(|message| values![message.topic(), message.view().expires_at, message.to_bytes()]);
    let sql = "INSERT INTO retained (topic, expires_at, message) VALUES {rows}
               ON CONFLICT (topic) DO UPDATE SET expires_at = excluded.expires_at, message = excluded.message";
    db.execute_batch(sql, rows.collect()).await.map(drop)
}

pub async fn add_missing(
    db: &mut Db,
    messages: impl Iterator<Item = &Envelope>,
) -> Result<BTreeSet<String>, StoreError> {
    let sql = "INSERT INTO retained (topic, message) VALUES {rows} ON CONFLICT DO NOTHING RETURNING topic";
    let added =
        db.fetch_batch(sql, messages.map(|message| values![message.topic(), message.to_bytes()]).collect()).await?;
    Ok(added.into_iter().map(|(topic,)| topic).collect())
}

pub async fn clear(db: &mut Db, messages: impl Iterator<Item = &Envelope>) -> Result<u64, StoreError> {
    let rows = messages.map(|message| values![message.topic()]).collect();
    db.execute_batch("DELETE FROM retained WHERE topic IN (VALUES {rows})", rows).await
}

/// Deletes a slice of the expired rows and returns when the next one expires.
pub async fn expire(db: &mut Db, now: Millis) -> Result<Option<Millis>, StoreError> {
    let sql = "DELETE FROM retained WHERE topic IN (SELECT topic FROM retained WHERE expires_at <= ? LIMIT 512)";
    db.execute(sql, values![now]).await?;
    db.fetch_number("SELECT min(expires_at) FROM retained WHERE expires_at IS NOT NULL", []).await
}

pub async fn count(db: &mut Db) -> Result<i64, StoreError> {
    Ok(db.fetch_number("SELECT count(*) FROM retained", []).await?.unwrap_or_default())
}
