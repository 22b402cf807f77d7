//! The module's queries, written once for both databases.

use messaging_core::store::Db;
use messaging_core::{StoreError, values};

/// A module that ships has a migration for this.
pub async fn create_table(db: &mut Db) -> Result<(), StoreError> {
    db.script("CREATE TABLE IF NOT EXISTS notes (id BIGINT PRIMARY KEY, topic TEXT NOT NULL, text TEXT NOT NULL)").await
}

pub async fn insert(db: &mut Db, notes: Vec<(i64, String, String)>) -> Result<(), StoreError> {
    let rows = notes.into_iter().map(|(id, topic, text)| values![id, topic, text]).collect();
    db.execute_batch("INSERT INTO notes (id, topic, text) VALUES {rows}", rows).await.map(drop)
}

pub async fn count(db: &mut Db, topic: &str) -> Result<i64, StoreError> {
    Ok(db.fetch_number("SELECT count(*) FROM notes WHERE topic = ?", values![topic]).await?.unwrap_or_default())
}

pub async fn board(db: &mut Db, topic: &str) -> Result<Vec<(i64, String)>, StoreError> {
    db.fetch_all("SELECT id, text FROM notes WHERE topic = ? ORDER BY id", values![topic]).await
}

pub async fn delete(db: &mut Db, ids: &[i64]) -> Result<(), StoreError> {
    let rows = ids.iter().map(|id| values![*id]).collect();
    db.execute_batch("DELETE FROM notes WHERE id IN (VALUES {rows})", rows).await.map(drop)
}
