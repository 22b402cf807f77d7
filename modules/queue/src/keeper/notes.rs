//! What the nodes of a cluster tell each other about queues.

use super::{Counts, Queues, sql};
use crate::address::{Address, Kind};
use messaging_core::StoreError;
use messaging_core::store::Unit;
use serde::{Deserialize, Serialize};

pub const NAME: &str = "queue";

#[derive(Serialize, Deserialize)]
pub enum QueueNote {
    /// Its row, as it is after a change of its settings or its shelf.
    Saved(sql::QueueRow),
    Dropped(String),
    /// By shelf.
    Counted(Vec<(i64, Counts)>),
    /// A user's access key and secret.
    Credentials(i64, Option<(String, String)>),
    /// A queue, and the JSON of a task that has moved jobs out of it.
    Moved(String, String),
}

impl Queues {
    pub(super) fn handle_note(&mut self, unit: &mut Unit, note: QueueNote) -> Result<(), StoreError> {
        let address = |stored: String| Address::parse(&stored).map_err(StoreError::new);
        match note {
            QueueNote::Saved(row) => {
                let queue = sql::queue_of(row)?;
                self.forget(&queue.address);
                self.show_settings(&queue)();
                self.enter(queue);
            }
            QueueNote::Dropped(stored) => {
                let address = address(stored)?;
                self.forget(&address);
                self.show_deletion(address)();
            }
            QueueNote::Counted(shelves) => {
                for (shelf, counts) in shelves {
                    let Some(queue) = self.by_shelf.get_mut(&shelf) else { continue };
                    queue.counts = counts;
                    if queue.address.kind == Kind::Posts {
                        self.service.channels.announce(&queue.address, None);
                    } else if counts.waiting > 0 && self.waiters.contains_key(&queue.address) {
                        self.unwritten.stirred.insert(shelf);
                        unit.ask_for_commit();
                    }
                }
            }
            QueueNote::Credentials(user_id, pair) => self.service.credentials.set(user_id, pair),
            QueueNote::Moved(stored, task) => {
                self.service.move_tasks.add(address(stored)?, serde_json::from_str(&task).map_err(StoreError::new)?)
            }
        }
        Ok(())
    }
}
