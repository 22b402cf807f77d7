//! Values that every node can read at once, and that may be lost. They do not pass through the writer.

use super::Cluster;
use crate::store::Db;
use crate::{StoreError, clock, values};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::time::Duration;

impl Cluster {
    /// `key` is a [`crate::store::digest`].
    pub async fn remember(&self, key: &[u8], value: impl Serialize, lifetime: Duration) -> Result<(), StoreError> {
        let sql = "INSERT INTO cluster_memos (key, value, expires_at) VALUES (?, ?, ?)
                   ON CONFLICT (key) DO UPDATE SET value = excluded.value, expires_at = excluded.expires_at";
        let row = values![key, postcard::to_stdvec(&value)?, clock::after(clock::now(), lifetime)];
        self.0.store.read().await?.execute(sql, row).await.map(drop)
    }

    pub async fn recall<T: DeserializeOwned>(&self, key: &[u8]) -> Result<Option<T>, StoreError> {
        self.find("SELECT value FROM cluster_memos WHERE key = ? AND expires_at > ?", key).await
    }

    /// Of several who try, one gets it.
    pub async fn take<T: DeserializeOwned>(&self, key: &[u8]) -> Result<Option<T>, StoreError> {
        self.find("DELETE FROM cluster_memos WHERE key = ? AND expires_at > ? RETURNING value", key).await
    }

    async fn find<T: DeserializeOwned>(&self, sql: &'static str, key: &[u8]) -> Result<Option<T>, StoreError> {
        let row: Option<(Vec<u8>,)> =
            self.0.store.read().await?.fetch_optional(sql, values![key, clock::now()]).await?;
        Ok(row.map(|(value,)| postcard::from_bytes(&value)).transpose()?)
    }
}

pub(super) async fn expire(db: &mut Db) -> Result<(), StoreError> {
    db.execute("DELETE FROM cluster_memos WHERE expires_at <= ?", values![clock::now()]).await.map(drop)
}
