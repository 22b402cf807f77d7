//! The rooms inside the writer. Each operation checks the caller's rights first, and refuses before it changes anything.

mod catalog;
mod hooks;
mod messages;
mod notes;
mod sql;

pub use hooks::Hook;
pub use messages::Draft;
pub use sql::hooks;

use crate::event::{Event, Kind};
use crate::room::{self, Record};
use crate::{Chat, sql as events};
use async_trait::async_trait;
use foldhash::HashMap;
use messaging_core::auth::{Action, Principal};
use messaging_core::bus::{Envelope, Message, Qos};
use messaging_core::clock::Millis;
use messaging_core::store::{Keeper, Note, Unit};
use messaging_core::{Error, Refusal, StoreError};
use notes::{NAME, RoomNote};
use std::sync::Arc;

/// The events that one commit deletes in the background.
const SLICE: usize = 512;
/// Readers go by the clock, so deleting what has expired can wait for more to gather.
const MAX_EXPIRY_SLACK: Millis = 60_000;
const EXPIRIES_PER_COMMIT: usize = 64;

pub struct Rooms {
    chat: Arc<Chat>,
    /// As the open transaction has them.
    records: HashMap<String, Arc<Record>>,
    unwritten: Vec<events::EventRow>,
    /// The time of the latest event in any room.
    last_time: Millis,
    /// By room: when its first event is due to be deleted.
    expiries: HashMap<String, Millis>,
    /// By user: when their allowance of posts will be whole again, in seconds since 1970.
    rested_at: HashMap<i64, f64>,
}

impl Rooms {
    pub fn new(chat: Arc<Chat>) -> Self {
        let (records, unwritten, expiries, rested_at) = Default::default();
        Rooms { chat, records, unwritten, last_time: 0, expiries, rested_at }
    }

    fn open(&self, who: &Principal, action: Action, name: &str) -> Result<Arc<Record>, Refusal> {
        room::find(who, action, name, || self.records.get(name).cloned(), Arc::clone)
    }

    /// Times keep to the order of positions even if the clock is set back, so that an age is also a position.
    fn time(&mut self, unit: &Unit) -> Millis {
        self.last_time = self.last_time.max(unit.now());
        self.last_time
    }

    /// Gives a stored event to the bus, and after the commit to the room's followers.
    fn announce(&mut self, unit: &mut Unit, record: &Record, event: Event, sender: Option<&Principal>) {
        let message = Message::new(&record.topic, event.json.as_bytes(), Qos::AtLeastOnce);
        unit.emit(Envelope::new(message, sender.cloned().map(Arc::new)));
        self.watch_expiry(unit, record, self.last_time);
        let (chat, name) = (self.chat.clone(), record.name.clone());
        unit.tell(NAME, || RoomNote::Event(name.clone(), event.clone()));
        unit.after_commit(move || chat.show_event(&name, event));
    }

    /// Stores and announces an event without text.
    fn add_change(&mut self, unit: &mut Unit, record: &Record, position: i64, kind: Kind, target: Option<i64>) {
        let time = self.time(unit);
        self.unwritten.push(events::change_row(record.id, position, kind, target, time));
        self.announce(unit, record, Event::of_change(kind, position, target, time), None);
    }

    async fn write_events(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        events::insert(&mut unit.db, std::mem::take(&mut self.unwritten)).await
    }

    /// Stores a room, and shows it after the commit.
    async fn save(&mut self, unit: &mut Unit, record: Record) -> Result<Arc<Record>, StoreError> {
        let (record, chat) = (Arc::new(record), self.chat.clone());
        let old = self.records.insert(record.name.clone(), record.clone()).unwrap_or_default();
        sql::save_room(&mut unit.db, &old, &record).await?;
        if record.gone_through() > old.gone_through() {
            self.discard(unit, &record, record.gone_through()).await?;
        }
        unit.tell(NAME, || RoomNote::saved(&record));
        let shown = record.clone();
        unit.after_commit(move || chat.show(shown.clone(), shown.id));
        Ok(record)
    }

    async fn discard(&mut self, unit: &mut Unit, record: &Record, through: i64) -> Result<(), StoreError> {
        self.write_events(unit).await?;
        unit.wake_at::<Self>(unit.now());
        events::discard(&mut unit.db, record.id, through).await
    }

    /// Sees to it that an event of this time is deleted at the end of the room's retention.
    fn watch_expiry(&mut self, unit: &mut Unit, record: &Record, time: Millis) {
        if let Some(retention) = record.settings.retention.filter(|_| !self.expiries.contains_key(&record.name)) {
            let due = time + retention + 1 + (retention / 100).min(MAX_EXPIRY_SLACK);
            self.expiries.insert(record.name.clone(), due);
            unit.wake_at::<Self>(due);
        }
    }

    /// Discards what is past the room's retention. Returns the room as it is then.
    async fn expire(&mut self, unit: &mut Unit, mut record: Arc<Record>) -> Result<Arc<Record>, StoreError> {
        self.expiries.remove(&record.name);
        let Some(kept_from) = record.settings.kept_from(unit.now()) else { return Ok(record) };
        self.write_events(unit).await?;
        let expired = events::last_before(&mut unit.db, record.id, Some(kept_from)).await?;
        if let Some(expired) = expired.filter(|&position| position > record.expired) {
            record = self.save(unit, Record { expired, ..Record::clone(&record) }).await?;
        }
        if let Some(time) = events::first_time_from(&mut unit.db, record.id, kept_from).await? {
            self.watch_expiry(unit, &record, time);
        }
        Ok(record)
    }
}

#[async_trait]
impl Keeper for Rooms {
    fn name(&self) -> &'static str {
        NAME
    }

    async fn load(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        *self = Rooms::new(self.chat.clone());
        for (record, last, last_time) in sql::rooms(&mut unit.db).await? {
            let record = Arc::new(record);
            self.last_time = self.last_time.max(last_time);

            self.records.insert(record.name.clone(), record.clone());
            self.chat.show(record, last);
        }
        // A commit that was in doubt may have deleted some.
        let shown = Vec::from_iter(self.chat.rooms.read().values().map(|room| room.record.load_full()));
        for gone in shown.iter().filter(|record| !record.is_deleted && !self.records.contains_key(&record.name)) {
            self.chat.show(Arc::new(Record { is_deleted: true, ..Record::clone(gone) }), unit.last_id());
        }
        Ok(())
    }

    async fn catch_up(&mut self, _unit: &mut Unit, note: Note<'_>) -> Result<(), StoreError> {
        self.handle_note(note.read()?)
    }

    async fn handle_roster(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        let expiring = self.records.values().filter(|record| record.settings.retention.is_some());
        self.expiries.extend(expiring.map(|record| (record.name.clone(), unit.now())));
        Ok(())
    }

    async fn request(&mut self, unit: &mut Unit, message: &Arc<Envelope>) -> Result<(), Error> {
        crate::bus::request(self, unit, message).await
    }

    async fn flush(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        self.write_events(unit).await
    }

    async fn handle_deadline(&mut self, unit: &mut Unit) -> Result<Option<Millis>, StoreError> {
        // First, so that rows go only in a commit after the one that told readers of it.
        let (has_trash, now) = (events::empty_trash(&mut unit.db, SLICE).await?, unit.now());
        for (name, _) in Vec::from_iter(self.expiries.extract_if(|_, due| *due <= now).take(EXPIRIES_PER_COMMIT)) {
            if let Some(record) = self.records.get(&name).cloned() {
                self.expire(unit, record).await?;
            }
        }
        Ok(self.expiries.values().copied().chain(has_trash.then_some(now)).min())
    }

    async fn erase_user(&mut self, unit: &mut Unit, user_id: i64) -> Result<(), StoreError> {
        self.write_events(unit).await?;
        self.rested_at.remove(&user_id);
        sql::forget_user(&mut unit.db, user_id).await?;
        let spoke_in = events::erase(&mut unit.db, user_id).await?;
        let is_affected =
            |record: &&Arc<Record>| record.members.contains_key(&user_id) || spoke_in.contains(&record.id);
        for record in Vec::from_iter(self.records.values().filter(is_affected).cloned()) {
            let mut record = Record::clone(&record);
            Arc::make_mut(&mut record.members).remove(&user_id);
            let record = self.save(unit, record).await?;
            if spoke_in.contains(&record.id) {
                let position = unit.next_id();
                self.add_change(unit, &record, position, Kind::Erase, Some(user_id));
            }
        }
        Ok(())
    }
}
