//! Units that take effect once, however often they are sent.

use super::{Keeper, Store, Unit, Work, Writer};
use crate::clock::{self, Millis};
use crate::{Error, Refusal, StoreError, values};
use async_trait::async_trait;
use foldhash::HashMap;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};
use std::time::Duration;

const LIFETIME: Duration = Duration::from_secs(24 * 3600);
/// Expired keys are deleted in rounds this far apart, not one write each.
const SWEEP_DELAY: Duration = Duration::from_secs(600);

/// A client's key for one request, and a digest of that request.
pub struct IdempotencyKey {
    key: Vec<u8>,
    request: Vec<u8>,
}

impl IdempotencyKey {
    /// `request` is everything that makes this request differ from another.
    pub fn new(user_id: i64, key: &[u8], request: &[&[u8]]) -> Self {
        IdempotencyKey { key: digest(&[&user_id.to_be_bytes(), key]), request: digest(request) }
    }

    /// The key for one of the units of a request that takes several.
    pub fn for_step(self, step: i64) -> Self {
        IdempotencyKey { key: digest(&[&self.key, &step.to_be_bytes()]), ..self }
    }
}

/// A short key that stands for these parts together.
pub fn digest(parts: &[&[u8]]) -> Vec<u8> {
    let add = |hash: Sha256, part: &&[u8]| hash.chain_update((part.len() as u64).to_be_bytes()).chain_update(part);
    parts.iter().fold(Sha256::new(), add).finalize()[..16].to_vec()
}

impl Store {
    /// As [`Store::write`], but a key that was seen before gives the first answer again and changes nothing.
    pub async fn write_once<T: Serialize + DeserializeOwned + Send + 'static>(
        &self,
        key: Option<IdempotencyKey>,
        bytes: usize,
        work: impl for<'a> FnOnce(&'a mut Writer) -> Work<'a, T> + Send + 'static,
    ) -> Result<T, Error> {
        self.room().await;
        let Some(IdempotencyKey { key, request }) = key else { return self.write(bytes, work).await };
        self.write(bytes, |writer| {
            Box::pin(async move {
                let (keys, unit) = writer.keeper::<IdempotencyKeys>();
                if let Some((first_request, answer)) = keys.find(unit, &key).await? {
                    if first_request != request {
                        return Err(Refusal::conflict("this idempotency key was used for a different request").into());
                    }
                    return Ok(serde_json::from_str(&answer).map_err(StoreError::new)?);
                }
                let answer = work(writer).await?;
                let text = serde_json::to_string(&answer).map_err(StoreError::new)?;
                writer.keeper::<IdempotencyKeys>().0.new_keys.insert(key, (request, text));
                Ok(answer)
            })
        })
        .await
    }

    /// [`Store::write_once`] for a unit that needs only one keeper.
    pub async fn write_once_with<K: Keeper, T: Serialize + DeserializeOwned + Send + 'static>(
        &self,
        key: Option<IdempotencyKey>,
        bytes: usize,
        work: impl for<'a> FnOnce(&'a mut K, &'a mut Unit) -> Work<'a, T> + Send + 'static,
    ) -> Result<T, Error> {
        self.write_once(key, bytes, |writer| writer.with_keeper(work)).await
    }
}

#[derive(Default)]
pub(crate) struct IdempotencyKeys {
    new_keys: HashMap<Vec<u8>, (Vec<u8>, String)>,
}

impl IdempotencyKeys {
    async fn find(&self, unit: &mut Unit, key: &[u8]) -> Result<Option<(Vec<u8>, String)>, StoreError> {
        match self.new_keys.get(key) {
            Some(found) => Ok(Some(found.clone())),
            None => unit.db.fetch_optional("SELECT request, answer FROM idempotency WHERE key = ?", values![key]).await,
        }
    }
}

#[async_trait]
impl Keeper for IdempotencyKeys {
    async fn load(&mut self, _unit: &mut Unit) -> Result<(), StoreError> {
        self.new_keys.clear();
        Ok(())
    }

    async fn flush(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        if self.new_keys.is_empty() {
            return Ok(());
        }
        let expires_at = clock::after(unit.now(), LIFETIME);
        let rows = self.new_keys.drain().map(|(key, (request, answer))| values![key, request, answer, expires_at]);
        let sql = "INSERT INTO idempotency (key, request, answer, expires_at) VALUES {rows}";
        unit.db.execute_batch(sql, rows.collect()).await?;
        unit.wake_at::<Self>(clock::after(expires_at, SWEEP_DELAY));
        Ok(())
    }

    async fn handle_clock_jump(&mut self, unit: &mut Unit, jump: Millis) -> Result<(), StoreError> {
        unit.db.execute("UPDATE idempotency SET expires_at = expires_at + ?", values![jump]).await.map(drop)
    }

    async fn handle_deadline(&mut self, unit: &mut Unit) -> Result<Option<Millis>, StoreError> {
        let sql = "DELETE FROM idempotency WHERE key IN (SELECT key FROM idempotency WHERE expires_at <= ? LIMIT 512)";
        unit.db.execute(sql, values![unit.now()]).await?;
        let next = unit.db.fetch_number("SELECT min(expires_at) FROM idempotency", []).await?;
        Ok(next.map(|time| if time <= unit.now() { time } else { clock::after(time, SWEEP_DELAY) }))
    }
}
