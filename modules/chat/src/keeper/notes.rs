//! What the nodes of a cluster tell each other about rooms.

use super::Rooms;
use crate::event::Event;
use crate::room::{self, Members, Record};
use messaging_core::StoreError;
use messaging_core::clock::Millis;
use serde::{Deserialize, Serialize};
use std::sync::Arc;

pub const NAME: &str = "chat";

#[derive(Serialize, Deserialize)]
pub enum RoomNote {
    Saved {
        id: i64,
        name: String,
        settings: String,
        members: Members,
        created_at: Millis,
        cleared: i64,
        expired: i64,
    },
    Event(String, Event),
    Deleted(String, Event),
    /// A user, and when their allowance of posts will be whole again.
    Posted(i64, f64),
}

impl RoomNote {
    pub fn saved(record: &Record) -> Self {
        let Record { id, created_at, cleared, expired, .. } = *record;
        let settings = serde_json::to_string(&record.settings).unwrap_or_default();
        let members = Members::clone(&record.members);
        RoomNote::Saved { id, name: record.name.clone(), settings, members, created_at, cleared, expired }
    }
}

impl Rooms {
    pub(super) fn handle_note(&mut self, note: RoomNote) -> Result<(), StoreError> {
        match note {
            RoomNote::Saved { id, name, settings, members, created_at, cleared, expired } => {
                let (settings, topic) =
                    (serde_json::from_str(&settings).map_err(StoreError::new)?, room::topic_of(&name));
                let members = Arc::new(members);
                let record = Arc::new(Record {
                    id,
                    name,
                    topic,
                    settings,
                    members,
                    created_at,
                    cleared,
                    expired,
                    is_deleted: false,
                });
                self.records.insert(record.name.clone(), record.clone());
                self.chat.show(record, id);
            }
            RoomNote::Event(name, event) => {
                self.last_time = self.last_time.max(event.time);
                self.chat.show_event(&name, event);
            }
            RoomNote::Deleted(name, event) => {
                _ = self.records.remove(&name).inspect(|record| self.chat.show_deletion(record, event))
            }
            RoomNote::Posted(user_id, rested_at) => _ = self.rested_at.insert(user_id, rested_at),
        }
        Ok(())
    }
}
