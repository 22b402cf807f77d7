//! The queries on backlogs and their journal.

use super::backlogs::{Entry, Page};
use super::journal::{self, Key};
use foldhash::{HashMap, HashSet};
use messaging_core::bus::Envelope;
use messaging_core::clock::Millis;
use messaging_core::store::{Db, Value};
use messaging_core::{StoreError, values};
use std::sync::Arc;

/// Larger messages get a row of their own, which all their entries share. Inside an entry they would spill into an
/// overflow page each.
const MAX_INLINE_BYTES: usize = 768;
const PAGE_BYTES: i64 = 1 << 20;

fn keys(keys: &[Key]) -> Vec<[Value; 2]> {
    keys.iter().map(|&(backlog, id)| values![backlog, id]).collect()
}

pub fn ids(ids: impl IntoIterator<Item = i64>) -> Vec<[Value; 1]> {
    ids.into_iter().map(|id| values![id]).collect()
}

macro_rules! where_key_in_rows {
    () => {
        " WHERE (backlog_id, id) IN (SELECT CAST(column1 AS BIGINT), CAST(column2 AS BIGINT) FROM (VALUES {rows}) AS v) "
    };
}

pub async fn insert(db: &mut Db, entries: &[(Key, Entry)]) -> Result<(), StoreError> {
    let (mut rows, mut large) = (Vec::with_capacity(entries.len()), HashMap::default());
    for ((backlog, id), Entry { message, delivery, released }) in entries {
        let (size, mut how) = (message.size(), Vec::new());
        journal::put_delivery(&mut how, delivery);
        let inline = (size <= MAX_INLINE_BYTES).then(|| message.to_bytes());
        let message_id = inline.is_none().then(|| large.entry(message.id()).or_insert(message).id());
        rows.push(values![
            *backlog,
            *id,
            delivery.qos as u8,
            *released,
            how,
            message.view().expires_at,
            size,
            message_id,
            inline
        ]);
    }
    let mut large = Vec::from_iter(large);
    large.sort_unstable_by_key(|(id, _)| *id);
    let large = large.into_iter().map(|(id, message)| values![id, message.to_bytes()]).collect();
    db.execute_batch("INSERT INTO mqtt_messages (id, message) VALUES {rows} ON CONFLICT DO NOTHING", large).await?;
    let sql =
        "INSERT INTO mqtt_entries (backlog_id, id, qos, released, delivery, expires_at, size, message_id, message)
               VALUES {rows}";
    db.execute_batch(sql, rows).await.map(drop)
}

pub async fn release(db: &mut Db, entries: &[Key]) -> Result<(), StoreError> {
    db.execute_batch(concat!("UPDATE mqtt_entries SET released = 1", where_key_in_rows!()), keys(entries))
        .await
        .map(drop)
}

/// Deletes entries, and the messages that only they had. Returns the backlog of each entry that existed.
pub async fn delete(db: &mut Db, entries: &[Key]) -> Result<Vec<i64>, StoreError> {
    let sql = concat!("DELETE FROM mqtt_entries", where_key_in_rows!(), "RETURNING backlog_id, message_id");
    let deleted: Vec<(i64, Option<i64>)> = db.fetch_batch(sql, keys(entries)).await?;
    let sql = "DELETE FROM mqtt_messages WHERE id IN (VALUES {rows})
               AND NOT EXISTS (SELECT 1 FROM mqtt_entries WHERE message_id = mqtt_messages.id)";
    db.execute_batch(sql, ids(HashSet::from_iter(deleted.iter().filter_map(|(_, message)| *message)))).await?;
    Ok(deleted.into_iter().map(|(backlog, _)| backlog).collect())
}

/// Adds to the lengths of backlogs and returns the new ones.
pub async fn change_lengths(
    db: &mut Db,
    changes: impl Iterator<Item = (i64, i64)>,
) -> Result<Vec<(i64, i64)>, StoreError> {
    let sql = "INSERT INTO mqtt_backlogs (id, length) VALUES {rows}
               ON CONFLICT (id) DO UPDATE SET length = mqtt_backlogs.length + excluded.length RETURNING id, length";
    db.fetch_batch(sql, changes.map(|(id, change)| values![id, change]).collect()).await
}

pub async fn page(db: &mut Db, backlog: i64, after: i64, limit: usize) -> Result<Page, StoreError> {
    type Row = (i64, i64, i64, Vec<u8>, i64, Option<i64>, Option<Vec<u8>>);
    let sql = "SELECT id, qos, released, delivery, size, message_id, message FROM mqtt_entries
               WHERE backlog_id = ? AND id > ? ORDER BY id LIMIT ?";
    let mut rows: Vec<Row> = db.fetch_all(sql, values![backlog, after, limit]).await?;
    let (found, mut bytes) = (rows.len(), 0);
    rows.retain(|row| {
        bytes += row.4;
        bytes - row.4 < PAGE_BYTES
    });
    let is_end = found < limit && rows.len() == found;

    let sql = "SELECT id, message FROM mqtt_messages WHERE id IN (VALUES {rows})";
    let large: Vec<(i64, Vec<u8>)> = db.fetch_batch(sql, ids(rows.iter().filter_map(|row| row.5))).await?;
    let large = HashMap::from_iter(large);
    let entry = |(id, qos, released, how, _, message_id, inline): Row| {
        let stored = inline.as_ref().or_else(|| large.get(&message_id?));
        let stored = stored.ok_or_else(|| StoreError::new("a backlog entry has lost its message"))?;
        let message = Arc::new(Envelope::decode(&mut &stored[..])?.with_id(message_id.unwrap_or(id)));
        Ok((id, Entry { message, delivery: journal::get_delivery(qos, &mut &how[..])?, released: released != 0 }))
    };
    Ok(Page { entries: rows.into_iter().map(entry).collect::<Result<_, StoreError>>()?, is_end })
}

/// True for an entry `e` whose QoS 2 exchange may have begun. Dropping it would leave its packet id taken at the
/// client, which would then ignore the next message that has that id.
macro_rules! has_begun {
    () => {
        "(e.qos = 2 AND EXISTS (SELECT 1 FROM mqtt_sessions s
            WHERE s.id = e.backlog_id AND (s.expires_at IS NULL OR s.sent_through >= e.id)))"
    };
}

pub async fn oldest(db: &mut Db, backlog: i64, count: i64) -> Result<Vec<Key>, StoreError> {
    let sql = concat!(
        "SELECT backlog_id, id FROM (SELECT * FROM mqtt_entries WHERE backlog_id = ? ORDER BY id LIMIT ?) AS e WHERE NOT ",
        has_begun!()
    );
    db.fetch_all(sql, values![backlog, count]).await
}

/// Expired entries that can be deleted. The others among the first `limit` stop counting as expiring.
pub async fn take_expired(db: &mut Db, now: Millis, limit: usize) -> Result<Vec<Key>, StoreError> {
    let sql = concat!(
        "SELECT backlog_id, id, CAST(CASE WHEN ",
        has_begun!(),
        " THEN 1 ELSE 0 END AS BIGINT) FROM mqtt_entries e WHERE expires_at <= ? LIMIT ?"
    );
    let (mut begun, mut expired) = (Vec::new(), Vec::new());
    for (backlog, id, has_begun) in db.fetch_all::<(i64, i64, i64), _>(sql, values![now, limit]).await? {
        if has_begun == 0 { &mut expired } else { &mut begun }.push((backlog, id));
    }
    db.execute_batch(concat!("UPDATE mqtt_entries SET expires_at = NULL", where_key_in_rows!()), keys(&begun)).await?;
    Ok(expired)
}

pub async fn next_expiry(db: &mut Db) -> Result<Option<Millis>, StoreError> {
    db.fetch_number("SELECT min(expires_at) FROM mqtt_entries WHERE expires_at IS NOT NULL", []).await
}

/// Marks backlogs for deletion, and returns whether any of them has entries.
pub async fn discard(db: &mut Db, backlogs: &[i64]) -> Result<bool, StoreError> {
    let sql = "DELETE FROM mqtt_backlogs WHERE id IN (VALUES {rows}) RETURNING id, length";
    let found: Vec<(i64, i64)> = db.fetch_batch(sql, ids(backlogs.iter().copied())).await?;
    let filled = ids(found.into_iter().filter(|(_, length)| *length > 0).map(|(id, _)| id));
    Ok(db.execute_batch("INSERT INTO mqtt_discarded (id) VALUES {rows} ON CONFLICT DO NOTHING", filled).await? > 0)
}

/// Deletes a slice of the discarded entries, and returns whether there may be more.
pub async fn purge_discarded(db: &mut Db, mut limit: usize) -> Result<bool, StoreError> {
    let backlogs: Vec<(i64,)> = db.fetch_all("SELECT id FROM mqtt_discarded LIMIT 64", []).await?;
    for &(backlog,) in &backlogs {
        let sql = "SELECT backlog_id, id FROM mqtt_entries WHERE backlog_id = ? LIMIT ?";
        let entries = db.fetch_all(sql, values![backlog, limit]).await?;
        limit -= delete(db, &entries).await?.len();
        if limit == 0 {
            break;
        }
        db.execute("DELETE FROM mqtt_discarded WHERE id = ?", values![backlog]).await?;
    }
    Ok(!backlogs.is_empty())
}

pub async fn total_length(db: &mut Db) -> Result<i64, StoreError> {
    Ok(db.fetch_number("SELECT CAST(sum(length) AS BIGINT) FROM mqtt_backlogs", []).await?.unwrap_or_default())
}

pub async fn longest(db: &mut Db, limit: usize) -> Result<Vec<(i64, i64)>, StoreError> {
    db.fetch_all("SELECT id, length FROM mqtt_backlogs ORDER BY length DESC LIMIT ?", values![limit]).await
}

/// The client id or the shared filter that a backlog belongs to.
pub async fn name(db: &mut Db, backlog: i64) -> Result<String, StoreError> {
    let sql = "SELECT client_id FROM mqtt_sessions WHERE id = ? UNION ALL SELECT filter FROM mqtt_groups WHERE id = ?";
    Ok(db.fetch_optional::<(String,), _>(sql, values![backlog, backlog]).await?.unwrap_or_default().0)
}

pub async fn append_journal(db: &mut Db, id: i64, records: Vec<u8>) -> Result<(), StoreError> {
    db.execute("INSERT INTO mqtt_journal (id, records) VALUES (?, ?)", values![id, records]).await.map(drop)
}

pub async fn read_journal(db: &mut Db) -> Result<Vec<(i64, Vec<u8>)>, StoreError> {
    db.fetch_all("SELECT id, records FROM mqtt_journal ORDER BY id", []).await
}

pub async fn trim_journal(db: &mut Db, through: i64) -> Result<(), StoreError> {
    db.execute("DELETE FROM mqtt_journal WHERE id <= ?", values![through]).await.map(drop)
}
