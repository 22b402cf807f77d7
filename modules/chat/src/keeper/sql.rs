//! The queries on rooms, members, read markers and webhooks.

use super::Hook;
use crate::room::{self, Members, Record};
use foldhash::HashMap;
use messaging_core::clock::Millis;
use messaging_core::store::{Db, Value};
use messaging_core::{StoreError, values};
use std::sync::Arc;

type Result<T> = std::result::Result<T, StoreError>;
type RoomRow = (i64, String, String, Millis, i64, i64, Option<i64>, Option<Millis>);

/// Each with the position and the time of its latest event.
pub async fn rooms(db: &mut Db) -> Result<Vec<(Record, i64, Millis)>> {
    let mut members = HashMap::<i64, Members>::default();
    let rows: Vec<(i64, i64, i64)> =
        db.fetch_all("SELECT room_id, user_id, is_moderator FROM chat_members", []).await?;
    rows.into_iter()
        .for_each(|(room, user, moderates)| _ = members.entry(room).or_default().insert(user, moderates != 0));
    let sql = "SELECT id, name, settings, created_at, cleared, expired,
                   (SELECT max(e.id) FROM chat_events e WHERE e.room_id = r.id),
                   (SELECT max(e.time) FROM chat_events e WHERE e.room_id = r.id) FROM chat_rooms r";
    let room = |(id, name, settings, created_at, cleared, expired, last, time): RoomRow| {
        let (settings, topic) = (serde_json::from_str(&settings).map_err(StoreError::new)?, room::topic_of(&name));
        let members = Arc::new(members.remove(&id).unwrap_or_default());
        let record = Record { id, name, topic, settings, members, created_at, cleared, expired, is_deleted: false };
        Ok((record, last.unwrap_or(id).max(expired), time.unwrap_or_default()))
    };
    db.fetch_all(sql, []).await?.into_iter().map(room).collect()
}

pub async fn save_room(db: &mut Db, old: &Record, new: &Record) -> Result<()> {
    let sql = "INSERT INTO chat_rooms (id, name, settings, created_at, cleared, expired) VALUES (?, ?, ?, ?, ?, ?)
               ON CONFLICT (id) DO UPDATE SET settings = excluded.settings, cleared = excluded.cleared, expired = excluded.expired";
    let settings = serde_json::to_string(&new.settings).map_err(StoreError::new)?;
    db.execute(sql, values![new.id, new.name.clone(), settings, new.created_at, new.cleared, new.expired]).await?;
    if old.members != new.members {
        let gone = old.members.iter().filter(|(user, moderates)| new.members.get(user) != Some(moderates));
        let sql = "DELETE FROM chat_members WHERE room_id = ? AND user_id IN {ids}";
        db.execute(sql, values![new.id, Value::ids(gone.map(|(user, _)| *user))]).await?;
        let added = new.members.iter().filter(|(user, moderates)| old.members.get(user) != Some(moderates));
        let rows = added.map(|(&user, &moderates)| values![new.id, user, moderates]).collect();
        db.execute_batch("INSERT INTO chat_members (room_id, user_id, is_moderator) VALUES {rows}", rows).await?;
    }
    Ok(())
}

pub async fn delete_room(db: &mut Db, room: i64) -> Result<()> {
    for sql in [
        "DELETE FROM chat_rooms WHERE id = ?",
        "DELETE FROM chat_members WHERE room_id = ?",
        "DELETE FROM chat_reads WHERE room_id = ?",
        "DELETE FROM chat_hooks WHERE room_id = ?",
    ] {
        db.execute(sql, values![room]).await?;
    }
    Ok(())
}

pub async fn forget_user(db: &mut Db, user: i64) -> Result<()> {
    db.execute("DELETE FROM chat_reads WHERE user_id = ?", values![user]).await?;
    db.execute("DELETE FROM chat_hooks WHERE user_id = ?", values![user]).await.map(drop)
}

pub async fn mark_read(db: &mut Db, room: i64, user: i64, position: i64) -> Result<()> {
    let sql = "INSERT INTO chat_reads (room_id, user_id, position) VALUES (?, ?, ?) ON CONFLICT (room_id, user_id)
               DO UPDATE SET position = excluded.position WHERE chat_reads.position < excluded.position";
    db.execute(sql, values![room, user, position]).await.map(drop)
}

pub async fn hooks(db: &mut Db, room: i64) -> Result<Vec<Hook>> {
    let rows = db.fetch_all("SELECT id, name FROM chat_hooks WHERE room_id = ? ORDER BY id", values![room]).await?;
    Ok(rows.into_iter().map(|(id, name)| Hook { id, name, url: None }).collect())
}

pub async fn add_hook(db: &mut Db, id: i64, (room, user): (i64, i64), name: &str, digest: Vec<u8>) -> Result<()> {
    let sql = "INSERT INTO chat_hooks (id, room_id, user_id, name, digest) VALUES (?, ?, ?, ?, ?)";
    db.execute(sql, values![id, room, user, name, digest]).await.map(drop)
}

pub async fn delete_hook(db: &mut Db, room: i64, id: i64) -> Result<bool> {
    Ok(db.execute("DELETE FROM chat_hooks WHERE room_id = ? AND id = ?", values![room, id]).await? > 0)
}

/// Its room's name, its user and its own name.
pub async fn find_hook(db: &mut Db, digest: Vec<u8>) -> Result<Option<(String, i64, String)>> {
    let sql =
        "SELECT r.name, h.user_id, h.name FROM chat_hooks h JOIN chat_rooms r ON r.id = h.room_id WHERE h.digest = ?";
    db.fetch_optional(sql, values![digest]).await
}
