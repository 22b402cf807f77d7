//! The part inside the writer.

use crate::sql;
use async_trait::async_trait;
use messaging_core::bus::{Envelope, Message, Qos};
use messaging_core::store::{Keeper, Unit};
use messaging_core::{Error, Refusal, RefusalKind, StoreError};
use std::collections::HashMap;
use std::sync::Arc;
use tokio::sync::watch;

pub struct Boards {
    limit: i64,
    /// Pinned in this commit: id, topic and text.
    new_notes: Vec<(i64, String, String)>,
    /// The reader that each note is lent to.
    lent: HashMap<i64, u64>,
    changed: watch::Sender<()>,
}

impl Boards {
    pub fn new(limit: i64, changed: watch::Sender<()>) -> Self {
        Boards { limit, new_notes: Vec::new(), lent: HashMap::new(), changed }
    }

    pub async fn lend(
        &mut self,
        unit: &mut Unit,
        topic: &str,
        reader: u64,
        credit: usize,
    ) -> Result<Vec<(i64, String)>, Error> {
        let mut notes = sql::board(&mut unit.db, topic).await?;
        notes.retain(|(id, _)| !self.lent.contains_key(id));
        notes.truncate(credit);
        self.lent.extend(notes.iter().map(|(id, _)| (*id, reader)));
        Ok(notes)
    }

    pub fn take_back(&mut self, unit: &mut Unit, reader: u64) {
        self.lent.retain(|_, holder| *holder != reader);
        self.wake_readers(unit);
    }

    pub async fn remove(&mut self, unit: &mut Unit, ids: &[i64]) -> Result<(), Error> {
        self.lent.retain(|id, _| !ids.contains(id));
        Ok(sql::delete(&mut unit.db, ids).await?)
    }

    fn wake_readers(&self, unit: &mut Unit) {
        let changed = self.changed.clone();
        unit.after_commit(move || changed.send_replace(()));
    }
}

#[async_trait]
impl Keeper for Boards {
    async fn load(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        self.new_notes.clear();
        // A reader that left while the store was failing has given nothing back.
        self.lent.clear();
        self.wake_readers(unit);
        Ok(())
    }

    async fn resume(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        sql::create_table(&mut unit.db).await
    }

    async fn request(&mut self, unit: &mut Unit, message: &Arc<Envelope>) -> Result<(), Error> {
        // Every refusal comes before the first change.
        let topic = message.topic();
        let text = str::from_utf8(message.view().payload).ok().filter(|text| !text.is_empty() && !text.contains('\0'));
        let text = text.ok_or_else(|| Refusal::invalid("a note must be text, and not empty"))?;
        let unwritten = self.new_notes.iter().filter(|note| note.1 == topic).count() as i64;
        if sql::count(&mut unit.db, topic).await? + unwritten >= self.limit {
            return Err(Refusal::new(RefusalKind::Full, format!("{topic:?} is full")).into());
        }
        self.new_notes.push((message.id(), topic.into(), text.into()));
        let news = format!("pinned by {}", message.sender().map_or("the daemon", |sender| &sender.user.name));
        unit.publish(Envelope::new(Message::new(&topic[1..], news.as_bytes(), Qos::AtLeastOnce), None));
        self.wake_readers(unit);
        Ok(())
    }

    async fn flush(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        sql::insert(&mut unit.db, std::mem::take(&mut self.new_notes)).await
    }
}
