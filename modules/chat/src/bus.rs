//! The module on the bus, and so over MQTT: a publish posts, and a subscription follows.

use crate::Chat;
use crate::follower::{Follower, Start};
use crate::keeper::{Draft, Rooms};
use async_trait::async_trait;
use messaging_core::auth::Principal;
use messaging_core::bus::properties::{self, Property};
use messaging_core::bus::{Ask, Envelope, Feed, Log, LogFeed, Message, Owner, Qos, Served};
use messaging_core::store::{Db, Unit};
use messaging_core::{Error, Refusal, StoreError, topic};
use std::sync::Arc;

fn room_name(topic: &str) -> &str {
    topic::split_level(topic).1.unwrap_or_default()
}

/// The payload is the text, whatever it looks like.
pub async fn request(rooms: &mut Rooms, unit: &mut Unit, envelope: &Envelope) -> Result<(), Error> {
    let message = envelope.view();
    let text = str::from_utf8(message.payload).map_err(|_| Refusal::invalid("a message must be UTF-8 text"))?;
    let mut draft = Draft { text: text.into(), ..Draft::default() };
    for property in properties::decode(message.properties) {
        if let Property::User("reply_to", id) = property {
            draft.reply_to = Some(id.parse().map_err(|_| Refusal::invalid("`reply_to` is no message's id"))?);
        }
    }
    rooms.post(unit, envelope.sender(), room_name(message.topic), draft).await.map(drop)
}

pub struct Door(pub Arc<Chat>);

#[async_trait]
impl Owner for Door {
    fn may_read(&self, reader: &Principal, topic: &str) -> bool {
        self.0.rooms.read().get(room_name(topic)).is_some_and(|room| room.record().admits(reader))
    }

    async fn audience(
        &self,
        _db: &mut Db,
        (topic, _): (&str, i64),
        after: i64,
        limit: usize,
    ) -> Result<Vec<i64>, StoreError> {
        let subject = topic::subject_of_event(topic);
        let members = self
            .0
            .rooms
            .read()
            .get(room_name(subject.as_deref().unwrap_or(topic)))
            .map(|room| room.record().members.clone());
        Ok(members.unwrap_or_default().range(after + 1..).map(|(id, _)| *id).take(limit).collect())
    }

    async fn serve(&self, ask: Ask) -> Result<Option<Arc<dyn Feed>>, Error> {
        if topic::has_wildcard(&ask.filter) {
            return Ok(None);
        }
        let (name, start) = (room_name(&ask.filter), ask.position.map_or(Start::Present, Start::After));
        self.0.room(&ask.reader, messaging_core::auth::Action::Subscribe, name)?;
        Ok(Some(Arc::new(LogFeed::new(Follower::new(&self.0, ask.reader, name, String::new(), start)?))))
    }
}

#[async_trait]
impl Log for Follower {
    fn position(&self) -> i64 {
        self.place.position
    }

    async fn pull(&mut self, credit: usize) -> Result<Vec<Served>, Error> {
        let events = self.next(credit).await?;
        let (record, viewer) = (self.room.record(), self.room.record().viewer(&self.who, None));
        let served = events.iter().map(|event| {
            let json = viewer.json(event);
            let qos = if event.position.is_some() { Qos::AtLeastOnce } else { Qos::AtMostOnce };
            let message = Envelope::new(Message::new(&record.topic, json.as_bytes(), qos), None);
            Served { receipt: event.position.unwrap_or_default(), message: Arc::new(message) }
        });
        Ok(served.collect())
    }
}
