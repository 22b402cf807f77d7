//! Outbound messages on disk, until the remote broker has acknowledged them.

use super::{Bridge, properties};
use async_trait::async_trait;
use messaging_core::bus::{Envelope, FilterMap, Matches, Message};
use messaging_core::store::{Db, Keeper, Note, Store, Unit, Urgency, Value};
use messaging_core::{StoreError, values};
use std::sync::Arc;
use std::sync::atomic::Ordering;

const NAME: &str = "mqtt.bridges";
/// A read stops at the message that takes it past this.
const READ_BYTES: i64 = 1 << 20;

pub struct Outbox {
    bridges: Vec<Arc<Bridge>>,
    filters: Arc<FilterMap<Arc<Bridge>>>,
    unwritten: Vec<[Value; 3]>,
}

impl Outbox {
    pub fn new(bridges: Vec<Arc<Bridge>>, filters: Arc<FilterMap<Arc<Bridge>>>) -> Self {
        Outbox { bridges, filters, unwritten: Vec::new() }
    }
}

#[async_trait]
impl Keeper for Outbox {
    fn name(&self) -> &'static str {
        NAME
    }

    /// The note is a bridge, and by how much its outbox has grown.
    async fn catch_up(&mut self, _unit: &mut Unit, note: Note<'_>) -> Result<(), StoreError> {
        let (name, change): (String, i64) = note.read()?;
        self.bridges.iter().filter(|bridge| bridge.name == name).for_each(|bridge| bridge.count(change));
        Ok(())
    }

    async fn load(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        self.unwritten.clear();
        let counts: Vec<(String, i64)> =
            unit.db.fetch_all("SELECT bridge, count(*) FROM mqtt_bridge_outbox GROUP BY bridge", []).await?;
        for bridge in &self.bridges {
            bridge.queued.store(
                counts.iter().find(|(name, _)| *name == bridge.name).map_or(0, |(_, count)| *count),
                Ordering::Relaxed,
            );
            bridge.has_more.notify_one();
        }
        for (name, count) in counts.iter().filter(|(name, _)| !self.bridges.iter().any(|bridge| bridge.name == *name)) {
            tracing::warn!(bridge = ?name, count, "messages wait for a bridge that is no longer configured; they go out when it is back");
        }
        Ok(())
    }

    fn keep(&mut self, unit: &mut Unit, message: &Arc<Envelope>) {
        let (view, mut matches) = (message.view(), Matches::new());
        self.filters.find(
            view.topic,
            |entry| !properties::has_mark(view.properties, &entry.value.config.mark),
            &mut matches,
        );
        for (entry, _) in matches {
            let bridge = entry.value.clone();
            let Some(topic) = bridge.config.to_remote(view.topic) else { continue };
            if let Err(refusal) = messaging_core::topic::check_name(&topic) {
                bridge.note_drop(view.topic, &refusal.reason);
                continue;
            }
            unit.add_weight(message.size());
            self.unwritten.push(values![
                unit.next_id(),
                &*bridge.name,
                Envelope::new(Message { topic: &topic, ..view }, None).to_bytes()
            ]);
            count(unit, bridge, 1);
        }
    }

    async fn flush(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        let sql = "INSERT INTO mqtt_bridge_outbox (id, bridge, message) VALUES {rows}";
        unit.db.execute_batch(sql, std::mem::take(&mut self.unwritten)).await.map(drop)
    }
}

fn count(unit: &mut Unit, bridge: Arc<Bridge>, change: i64) {
    unit.tell(NAME, || (&bridge.name, change));
    unit.after_commit(move || bridge.count(change));
}

pub async fn read(db: &mut Db, bridge: &str, after: i64, limit: usize) -> Result<Vec<Envelope>, StoreError> {
    let sql = "SELECT id, message FROM mqtt_bridge_outbox WHERE id IN (
        SELECT id FROM (SELECT id, sum(size) OVER (ORDER BY id) - size AS bytes_before FROM (
            SELECT id, length(message) AS size FROM mqtt_bridge_outbox WHERE bridge = ? AND id > ? ORDER BY id LIMIT ?
        ) AS next) AS sums WHERE bytes_before < ?) ORDER BY id";
    let rows: Vec<(i64, Vec<u8>)> = db.fetch_all(sql, values![bridge, after, limit, READ_BYTES]).await?;
    rows.into_iter().map(|(id, bytes)| Ok(Envelope::decode(&mut &bytes[..])?.with_id(id))).collect()
}

/// If this is lost, the messages are sent again.
pub fn delete(store: &Store, bridge: Arc<Bridge>, ids: Vec<i64>) {
    let ids = Value::ids(ids.into_iter());
    store.submit(
        0,
        Urgency::Soon,
        |writer| {
            Box::pin(async move {
                let deleted = writer.unit.db.execute("DELETE FROM mqtt_bridge_outbox WHERE id IN {ids}", [ids]).await?;
                count(&mut writer.unit, bridge, -deleted.cast_signed());
                Ok(())
            })
        },
        drop,
    );
}
