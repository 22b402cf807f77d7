//! The queries on the `retained` table.

use crate::bus::Envelope;
use crate::clock::Millis;
use crate::store::Db;
use crate::{StoreError, values};
use std::sync::Arc;

/// The most rows that one scan looks at.
pub const SCAN_ROWS: usize = 512;

/// Rows from `from` up to but without `to`, in order. Large messages are left out, to be fetched one by one.
pub async fn scan(db: &mut Db, from: &str, to: Option<&str>) -> Result<Vec<(String, Option<Vec<u8>>)>, StoreError> {
    macro_rules! scan {
        ($condition:literal) => {
            concat!(
                "SELECT topic, CASE WHEN length(message) <= 4096 THEN message END FROM retained WHERE ",
                $condition,
                " ORDER BY topic LIMIT ?"
            )
        };
    }
    match to {
        Some(to) => db.fetch_all(scan!("topic >= ? AND topic < ?"), values![from, to, SCAN_ROWS]).await,
        None => db.fetch_all(scan!("topic >= ?"), values![from, SCAN_ROWS]).await,
    }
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
