//! The topics inside the writer: the cache, scheduled messages and attachments.

use super::draft::Draft;
use super::message::{self, Event, Message};
use super::request::Fields;
use super::upstream::Upstream;
use super::{LISTENER, sql};
use crate::Notifications;
use crate::record::to_json;
use async_trait::async_trait;
use messaging_core::auth::{ANONYMOUS_ID, Principal};
use messaging_core::bus::properties::{self, Property};
use messaging_core::bus::{self, Envelope, Qos};
use messaging_core::clock::{self, Millis};
use messaging_core::store::{Keeper, Unit, Value};
use messaging_core::{Error, Refusal, RefusalKind, StoreError, values};
use std::sync::Arc;
use std::sync::atomic::Ordering;

const SLICE: usize = 1024;
/// Readers go by the clock, so deleting what has expired can wait for more to gather.
const EXPIRY_SLACK: Millis = 60_000;

pub struct Topics {
    service: Arc<Notifications>,
    upstream: Arc<Upstream>,
    unwritten: Vec<[Value; 7]>,
}

impl Topics {
    pub fn new(service: Arc<Notifications>) -> Self {
        Topics { upstream: Arc::new(Upstream::new(service.clone())), service, unwritten: Vec::new() }
    }

    /// Returns the message's JSON.
    pub async fn post(&mut self, unit: &mut Unit, who: Option<&Principal>, draft: Draft) -> Result<String, Error> {
        let (config, user_id) = (self.service.config.load_full(), who.map_or(ANONYMOUS_ID, |who| who.user.id));
        let Draft { mut message, is_cached, due_at, file } = draft;
        if is_cached || file.is_some() {
            unit.check_room()?;
        }
        if let Some(((key, content), attachment)) = file.zip(message.attachment.as_ref()) {
            let limit = config.ntfy.max_attachments_per_user.0;
            if sql::bytes_of_files(&mut unit.db, user_id).await? + content.len() as u64 > limit {
                let cause = format!("attachments take more than `notify.ntfy.max_attachments_per_user`, {limit} bytes");
                return Err(Refusal::new(RefusalKind::TooLarge, cause).into());
            }
            unit.wake_at::<Self>(attachment.expires * 1000 + EXPIRY_SLACK);
            sql::add_file(&mut unit.db, (&key, user_id), attachment, content).await?;
        }
        // A scheduled message gives way to a later one of its sequence, and to its deletion.
        if !message.sequence_id.is_empty() && (due_at.is_some() || message.event == Event::MessageDelete) {
            sql::unschedule(&mut unit.db, &message.topic, &message.sequence_id).await?;
        }
        let time = due_at.unwrap_or(unit.now());
        (message.id, message.time) = (message::id_of(unit.next_id()), time / 1000);
        message.expires = if is_cached { clock::after(time, config.ntfy.cache_duration.0) / 1000 } else { 0 };
        let json = to_json(&message);
        match due_at {
            Some(time) => {
                unit.wake_at::<Self>(time);
                let hops = unit.hops();
                sql::schedule(&mut unit.db, &message, (time, user_id, hops), &json).await?;
            }
            None => self.release(unit, &message, &json, who.cloned(), 0),
        }
        Ok(json)
    }

    fn release(&mut self, unit: &mut Unit, message: &Message, json: &str, who: Option<Principal>, hops: u8) {
        let (position, user_id, expires_at) =
            (unit.next_id(), who.as_ref().map_or(ANONYMOUS_ID, |who| who.user.id), message.expires * 1000);
        let qos = if message.expires > 0 { Qos::AtLeastOnce } else { Qos::AtMostOnce };
        if message.expires > 0 {
            unit.wake_at::<Self>(expires_at + EXPIRY_SLACK);
            self.unwritten.push(values![
                position,
                &*message.id,
                &*message.topic,
                unit.now(),
                expires_at,
                user_id,
                json
            ]);
        }
        self.service.ntfy_messages.fetch_add(1, Ordering::Relaxed);
        let topic = super::topic_of(&message.topic);
        unit.emit(
            Envelope::new(bus::Message::new(&topic, json.as_bytes(), qos), who.map(Arc::new))
                .with_id(position)
                .with_hops(hops),
        );
        if self.service.config.load().ntfy.upstream.is_some() && message.event != Event::PollRequest {
            let (upstream, topic, id) = (self.upstream.clone(), message.topic.clone(), message.id.clone());
            unit.after_commit(move || upstream.announce(&topic, id));
        }
    }
}

#[async_trait]
impl Keeper for Topics {
    async fn load(&mut self, _unit: &mut Unit) -> Result<(), StoreError> {
        self.unwritten.clear();
        Ok(())
    }

    /// The payload is the body, and user properties are the fields.
    async fn request(&mut self, unit: &mut Unit, envelope: &Arc<Envelope>) -> Result<(), Error> {
        let (view, mut fields) = (envelope.view(), Fields::default());
        for property in properties::decode(view.properties) {
            match property {
                Property::User(name, value) => fields.push(name, value),
                Property::ContentType(value) => fields.push("content-type", value),
                _ => (),
            }
        }
        let base_url = || self.service.context.url_of(LISTENER);
        let draft = Draft::new(
            &self.service.config.load().ntfy,
            super::name_in(view.topic)?,
            &fields,
            view.payload.into(),
            base_url,
        )?;
        self.post(unit, envelope.sender(), draft).await.map(drop)
    }

    async fn flush(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        sql::add_messages(&mut unit.db, std::mem::take(&mut self.unwritten)).await
    }

    async fn handle_deadline(&mut self, unit: &mut Unit) -> Result<Option<Millis>, StoreError> {
        let now = unit.now();
        for (_, user_id, hops, json) in sql::take_due(&mut unit.db, now, SLICE).await? {
            let who = self.service.context.auth.user_by_id(user_id).map(|user| Principal::standing(user, ""));
            self.release(unit, &serde_json::from_str(&json).map_err(StoreError::new)?, &json, who, hops as u8);
        }
        let expiry = sql::expire(&mut unit.db, now, SLICE)
            .await?
            .map(|time| if time <= now { now } else { time + EXPIRY_SLACK });
        Ok(sql::next_due(&mut unit.db).await?.into_iter().chain(expiry).min())
    }

    async fn erase_user(&mut self, unit: &mut Unit, user_id: i64) -> Result<(), StoreError> {
        self.flush(unit).await?;
        sql::erase_user(&mut unit.db, user_id).await
    }
}
