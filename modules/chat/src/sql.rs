//! The queries on a room's events. A range is the position to start after, and the last one to include.

use crate::event::{Event, Kind, Message};
use messaging_core::auth::Auth;
use messaging_core::clock::Millis;
use messaging_core::store::{Db, Value};
use messaging_core::{StoreError, values};

/// An unread count stops here, so that it costs the same in every room.
const MAX_UNREAD: usize = 1000;

type Result<T> = std::result::Result<T, StoreError>;
type MessageRow = (i64, i64, Millis, String, Option<String>, Option<i64>, Option<String>, Option<Millis>);
pub type EventRow = [Value; 9];

macro_rules! select_messages {
    ($($rest:expr),+) => {
        concat!("SELECT id, user_id, time, text, data, target, hook, edited_at FROM chat_events WHERE kind = 0 AND ", $($rest),+)
    };
}

/// A query that ends in `ORDER BY` a column, in either direction and with a limit.
macro_rules! directed {
    ($is_forward:expr, $query:expr, $end:literal) => {
        if $is_forward { concat!($query, " LIMIT ?", $end) } else { concat!($query, " DESC LIMIT ?", $end) }
    };
}

async fn fetch<const N: usize>(db: &mut Db, sql: &'static str, values: [Value; N]) -> Result<Vec<Message>> {
    let message = |(id, user_id, time, text, data, reply_to, hook, edited_at): MessageRow| Message {
        id,
        user_id,
        time,
        text,
        data,
        reply_to,
        hook,
        edited_at,
    };
    Ok(db.fetch_all(sql, values).await?.into_iter().map(message).collect())
}

pub enum Filter<'a> {
    All,
    Words(&'a str),
    RepliesTo(i64),
}

/// The first or the last messages of a range, in the order of that direction.
pub async fn messages(
    db: &mut Db,
    room: i64,
    filter: Filter<'_>,
    (after, through): (i64, i64),
    is_forward: bool,
    limit: usize,
) -> Result<Vec<Message>> {
    match filter {
        Filter::All => {
            let sql = directed!(is_forward, select_messages!("room_id = ? AND id > ? AND id <= ? ORDER BY id"), "");
            fetch(db, sql, values![room, after, through, limit]).await
        }
        Filter::RepliesTo(id) => {
            let sql = directed!(
                is_forward,
                select_messages!("target = ? AND room_id = ? AND id > ? AND id <= ? ORDER BY id"),
                ""
            );
            fetch(db, sql, values![id, room, after, through, limit]).await
        }
        Filter::Words(words) => {
            let (sql, query) = if db.is_sqlite() {
                let sql = directed!(
                    is_forward,
                    select_messages!(
                        "+room_id = ? AND id IN (SELECT rowid FROM chat_words(?) WHERE rowid > ? AND rowid <= ? ORDER BY rowid"
                    ),
                    ") ORDER BY id"
                );
                // In quotes, nothing is an operator.
                let words =
                    Vec::from_iter(words.split_whitespace().map(|word| format!("\"{}\"", word.replace('"', "\"\""))));
                (sql, format!("room : {room} AND text : ({})", words.join(" ")))
            } else {
                // It walks the messages of the longest word, which is likely the rarest.
                let sql = directed!(
is_forward,
select_messages!(
"id IN (WITH q AS MATERIALIZED (SELECT CAST(? AS BIGINT) AS room, chat_split(?) AS words)
                        SELECT id FROM chat_terms t WHERE room_id = (SELECT room FROM q) AND word = (SELECT words[1] FROM q)
                        AND NOT EXISTS (SELECT FROM q, unnest(words[2:]) AS other WHERE (SELECT o.id FROM chat_terms o
                            WHERE (o.room_id, o.word, o.id) = (t.room_id, other, t.id)) IS NULL)
                        AND id > ? AND id <= ? ORDER BY id"
),
") ORDER BY id"
);
                (sql, words.into())
            };
            let mut found = fetch(db, sql, values![room, query, after, through, limit]).await?;
            if !is_forward {
                found.reverse();
            }
            Ok(found)
        }
    }
}

pub async fn message(db: &mut Db, room: i64, id: i64) -> Result<Option<Message>> {
    Ok(fetch(db, select_messages!("id = ? AND room_id = ?"), values![id, room]).await?.pop())
}

/// The first events of a range. A message and its edit both have its present text.
pub async fn events(
    db: &mut Db,
    auth: &Auth,
    room: i64,
    (after, through): (i64, i64),
    limit: usize,
) -> Result<Vec<Event>> {
    let sql = "SELECT e.id, e.kind, e.target, e.time, m.id, m.user_id, m.time, m.text, m.data, m.target, m.hook, m.edited_at
               FROM chat_events e LEFT JOIN chat_events m ON m.id = CASE e.kind WHEN 0 THEN e.id WHEN 1 THEN e.target END
               WHERE e.room_id = ? AND e.id > ? AND e.id <= ? AND (e.kind > 1 OR m.id IS NOT NULL) ORDER BY e.id LIMIT ?";
    let event = |(position, kind, target, at, id, user_id, time, text, data, reply_to, hook, edited_at)| {
        let kind = Kind::from_stored(kind);
        let (Some(id), Some(user_id), Some(time), Some(text)) = (id, user_id, time, text) else {
            return Event::of_change(kind, position, target, at);
        };
        Event::of_message(auth, kind, position, &Message { id, user_id, time, text, data, reply_to, hook, edited_at })
    };
    Ok(db.fetch_all(sql, values![room, after, through, limit]).await?.into_iter().map(event).collect())
}

/// The message before the last `count`.
pub async fn before_last(db: &mut Db, room: i64, count: u32) -> Result<Option<i64>> {
    let sql = "SELECT id FROM chat_events WHERE room_id = ? AND kind = 0 ORDER BY id DESC LIMIT 1 OFFSET ?";
    db.fetch_number(sql, values![room, count]).await
}

/// The last event before a time, if there is a time.
pub async fn last_before(db: &mut Db, room: i64, time: Option<Millis>) -> Result<Option<i64>> {
    let sql = "SELECT id FROM chat_events WHERE room_id = ? AND time < ? ORDER BY time DESC, id DESC LIMIT 1";
    if time.is_some() { db.fetch_number(sql, values![room, time]).await } else { Ok(None) }
}

/// The time of the first event that is not before a time.
pub async fn first_time_from(db: &mut Db, room: i64, time: Millis) -> Result<Option<Millis>> {
    db.fetch_number("SELECT min(time) FROM chat_events WHERE room_id = ? AND time >= ?", values![room, time]).await
}

/// A user's read marker, and how many messages of others follow it in a range.
pub async fn unread(db: &mut Db, room: i64, user: i64, (after, through): (i64, i64)) -> Result<(Option<i64>, i64)> {
    let marker = db
        .fetch_number("SELECT position FROM chat_reads WHERE room_id = ? AND user_id = ?", values![room, user])
        .await?;
    let sql = "SELECT count(*) FROM (SELECT user_id, hook FROM chat_events WHERE room_id = ? AND id > ? AND id <= ? AND kind = 0
               ORDER BY id DESC LIMIT ?) AS latest WHERE user_id <> ? OR hook IS NOT NULL";
    let count =
        db.fetch_number(sql, values![room, marker.unwrap_or_default().max(after), through, MAX_UNREAD, user]).await?;
    Ok((marker, count.unwrap_or_default()))
}

pub fn message_row(room: i64, message: Message) -> EventRow {
    let Message { id, user_id, time, text, data, reply_to, hook, .. } = message;
    values![id, room, Kind::Message as u8, reply_to, time, user_id, text, data, hook]
}

pub fn change_row(room: i64, position: i64, kind: Kind, target: Option<i64>, time: Millis) -> EventRow {
    values![position, room, kind as u8, target, time, None::<i64>, None::<&str>, None::<&str>, None::<&str>]
}

pub async fn insert(db: &mut Db, rows: Vec<EventRow>) -> Result<()> {
    let sql = "INSERT INTO chat_events (id, room_id, kind, target, time, user_id, text, data, hook) VALUES {rows}";
    db.execute_batch(sql, rows).await.map(drop)
}

/// Also deletes the event of the edit before, which the new one stands for.
pub async fn edit(db: &mut Db, message: &Message) -> Result<()> {
    let sql = "UPDATE chat_events SET text = ?, data = ?, edited_at = ? WHERE id = ?";
    db.execute(sql, values![message.text.clone(), message.data.clone(), message.edited_at, message.id]).await?;
    db.execute("DELETE FROM chat_events WHERE target = ? AND kind = 1", values![message.id]).await.map(drop)
}

pub async fn remove(db: &mut Db, id: i64) -> Result<()> {
    db.execute("DELETE FROM chat_events WHERE id = ? OR (target = ? AND kind = 1)", values![id, id]).await.map(drop)
}

/// Deletes a user's messages, and returns the rooms that had any.
pub async fn erase(db: &mut Db, user: i64) -> Result<Vec<i64>> {
    let rooms: Vec<(i64,)> =
        db.fetch_all("SELECT DISTINCT room_id FROM chat_events WHERE user_id = ?", values![user]).await?;
    db.execute("DELETE FROM chat_events WHERE user_id = ?", values![user]).await?;
    Ok(rooms.into_iter().map(|(room,)| room).collect())
}

/// Has a room's events through a position deleted in the background.
pub async fn discard(db: &mut Db, room: i64, through: i64) -> Result<()> {
    let sql = "INSERT INTO chat_trash (room_id, through) VALUES (?, ?) ON CONFLICT (room_id) DO UPDATE SET through = excluded.through";
    db.execute(sql, values![room, through]).await.map(drop)
}

/// Deletes a slice of what was discarded. Returns whether there may be more.
pub async fn empty_trash(db: &mut Db, limit: usize) -> Result<bool> {
    let found: Option<(i64, i64)> = db.fetch_optional("SELECT room_id, through FROM chat_trash LIMIT 1", []).await?;
    let Some((room, through)) = found else { return Ok(false) };
    let sql = "DELETE FROM chat_events WHERE id IN (SELECT id FROM chat_events WHERE room_id = ? AND id <= ? ORDER BY id LIMIT ?)";
    if db.execute(sql, values![room, through, limit]).await? < limit as u64 {
        db.execute("DELETE FROM chat_trash WHERE room_id = ?", values![room]).await?;
    }
    Ok(true)
}
