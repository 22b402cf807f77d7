//! The queries on queues, keys, subscriptions and credentials. Those on jobs are in [`super::job_sql`].

pub use super::job_sql::*;
use super::{Counts, Queue};
use crate::address::Address;
use messaging_core::clock::Millis;
use messaging_core::store::Db;
use messaging_core::{StoreError, values};
use std::sync::Arc;

type Result<T> = std::result::Result<T, StoreError>;

pub type QueueRow = (i64, String, i64, Option<i64>, String, Millis, Millis, i64, i64, i64);

pub fn queue_of(
    (id, address, shelf, user_id, settings, created_at, changed_at, waiting, delayed, leased): QueueRow,
) -> Result<Queue> {
    let address = Address::parse(&address).map_err(StoreError::new)?;
    let settings = Arc::new(serde_json::from_str(&settings).map_err(StoreError::new)?);
    Ok(Queue {
        id,
        address,
        shelf,
        user_id,
        settings,
        created_at,
        changed_at,
        counts: Counts { waiting, delayed, leased },
    })
}

pub async fn queues(db: &mut Db) -> Result<Vec<Queue>> {
    let sql =
        "SELECT id, address, shelf, user_id, settings, created_at, changed_at, waiting, delayed, leased FROM queues";
    db.fetch_all(sql, []).await?.into_iter().map(queue_of).collect()
}

pub async fn save_queue(db: &mut Db, queue: &Queue) -> Result<QueueRow> {
    let sql =
        "INSERT INTO queues (id, address, shelf, user_id, settings, created_at, changed_at, waiting, delayed, leased)
               VALUES (?, ?, ?, ?, ?, ?, ?, 0, 0, 0) ON CONFLICT (id) DO UPDATE
               SET shelf = excluded.shelf, settings = excluded.settings, changed_at = excluded.changed_at";
    let (&Queue { id, shelf, user_id, created_at, changed_at, counts, .. }, address) = (queue, queue.address.stored());
    let settings = serde_json::to_string(&*queue.settings).map_err(StoreError::new)?;
    db.execute(sql, values![id, &*address, shelf, user_id, &*settings, created_at, changed_at]).await?;
    Ok((id, address, shelf, user_id, settings, created_at, changed_at, counts.waiting, counts.delayed, counts.leased))
}

pub async fn save_counts(db: &mut Db, counts: Vec<(i64, Counts)>) -> Result<()> {
    let sql = "UPDATE queues SET waiting = v.column2, delayed = v.column3, leased = v.column4
               FROM (VALUES {rows}) AS v WHERE id = v.column1";
    let rows = counts.into_iter().map(|(id, counts)| values![id, counts.waiting, counts.delayed, counts.leased]);
    db.execute_batch(sql, rows.collect()).await.map(drop)
}

pub async fn delete_queue(db: &mut Db, id: i64) -> Result<()> {
    db.execute("DELETE FROM queue_subscriptions WHERE queue_id = ?", values![id]).await?;
    db.execute("DELETE FROM queues WHERE id = ?", values![id]).await.map(drop)
}

pub async fn shelf_of(db: &mut Db, address: &Address) -> Result<Option<i64>> {
    db.fetch_number("SELECT shelf FROM queues WHERE address = ?", values![address.stored()]).await
}

pub async fn last_position(db: &mut Db, address: &Address) -> Result<i64> {
    let sql = "SELECT max(position) FROM queue_jobs WHERE shelf = (SELECT shelf FROM queues WHERE address = ?)";
    Ok(db.fetch_number(sql, values![address.stored()]).await?.unwrap_or_default())
}

/// Each of these keys that is stored, with its job's id and when it expires.
pub async fn find_keys(db: &mut Db, keys: impl Iterator<Item = &Vec<u8>>) -> Result<Vec<(Vec<u8>, i64, Millis)>> {
    let sql = "SELECT key, job_id, expires_at FROM queue_keys WHERE key IN (VALUES {rows})";
    db.fetch_batch(sql, keys.map(|key| values![key.clone()]).collect()).await
}

pub async fn add_keys(db: &mut Db, keys: impl Iterator<Item = (Vec<u8>, (i64, Millis))>) -> Result<()> {
    let sql = "INSERT INTO queue_keys (key, job_id, expires_at) VALUES {rows}
               ON CONFLICT (key) DO UPDATE SET job_id = excluded.job_id, expires_at = excluded.expires_at";
    db.execute_batch(sql, keys.map(|(key, (id, expires_at))| values![key, id, expires_at]).collect()).await.map(drop)
}

/// Deletes a slice of the expired keys, and returns when the next one expires.
pub async fn expire_keys(db: &mut Db, now: Millis, limit: usize) -> Result<Option<Millis>> {
    let sql = "DELETE FROM queue_keys WHERE key IN (SELECT key FROM queue_keys WHERE expires_at <= ? LIMIT ?)";
    db.execute(sql, values![now, limit]).await?;
    db.fetch_number("SELECT min(expires_at) FROM queue_keys", []).await
}

/// Those of keys, leases and delays.
pub async fn move_deadlines(db: &mut Db, by: Millis) -> Result<()> {
    db.execute("UPDATE queue_keys SET expires_at = expires_at + ?", values![by]).await?;
    db.execute("UPDATE queue_jobs SET due_at = due_at + ? WHERE due_at < ?", values![by, HELD]).await.map(drop)
}

/// A user's named subscriptions to a topic, each with its position.
pub async fn subscriptions(db: &mut Db, queue_id: i64, user_id: i64) -> Result<Vec<(String, i64)>> {
    let sql = "SELECT name, position FROM queue_subscriptions WHERE queue_id = ? AND user_id = ? ORDER BY name";
    db.fetch_all(sql, values![queue_id, user_id]).await
}

/// With `None` the subscription is deleted.
pub async fn set_subscription(
    db: &mut Db,
    (queue_id, user_id, name): (i64, i64, &str),
    position: Option<i64>,
) -> Result<()> {
    let delete = "DELETE FROM queue_subscriptions WHERE queue_id = ? AND user_id = ? AND name = ?";
    let save = "INSERT INTO queue_subscriptions (queue_id, user_id, name, position) VALUES (?, ?, ?, ?)
                ON CONFLICT (queue_id, user_id, name) DO UPDATE SET position = excluded.position";
    match position {
        Some(position) => db.execute(save, values![queue_id, user_id, name, position]).await.map(drop),
        None => db.execute(delete, values![queue_id, user_id, name]).await.map(drop),
    }
}

pub async fn delete_subscriptions_of(db: &mut Db, user_id: i64) -> Result<()> {
    db.execute("DELETE FROM queue_subscriptions WHERE user_id = ?", values![user_id]).await.map(drop)
}

/// Each user's access key and secret.
pub async fn credentials(db: &mut Db) -> Result<Vec<(i64, String, String)>> {
    db.fetch_all("SELECT user_id, access_key, secret FROM queue_credentials", []).await
}

pub async fn credentials_of(db: &mut Db, user_id: i64) -> Result<Option<(String, String)>> {
    db.fetch_optional("SELECT access_key, secret FROM queue_credentials WHERE user_id = ?", values![user_id]).await
}

pub async fn set_credentials(db: &mut Db, user_id: i64, pair: Option<(String, String)>) -> Result<()> {
    db.execute("DELETE FROM queue_credentials WHERE user_id = ?", values![user_id]).await?;
    let rows = pair.into_iter().map(|(access_key, secret)| values![user_id, access_key, secret]).collect();
    db.execute_batch("INSERT INTO queue_credentials (user_id, access_key, secret) VALUES {rows}", rows).await.map(drop)
}
