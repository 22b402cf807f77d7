//! Posting, editing, removing and clearing.

use super::{NAME, RoomNote, Rooms};
use crate::event::{Event, Kind, Message};
use crate::room::{self, Record};
use crate::sql;
use messaging_core::auth::{ANONYMOUS_ID, Action, Principal, User};
use messaging_core::bus::{self, Envelope, Qos};
use messaging_core::clock::Millis;
use messaging_core::store::Unit;
use messaging_core::{Error, Refusal, RefusalKind};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

const MAX_MENTIONS: usize = 100;

#[derive(Clone, Default)]
pub struct Draft {
    pub text: String,
    /// JSON without line breaks.
    pub data: Option<String>,
    pub reply_to: Option<i64>,
    pub hook: Option<String>,
}

impl Draft {
    pub fn into_message(self, id: i64, user_id: i64, time: Millis) -> Message {
        let Draft { text, data, reply_to, hook } = self;
        Message { id, user_id, time, text, data, reply_to, hook, edited_at: None }
    }
}

impl Rooms {
    /// Without `who`, the daemon speaks. Returns the message's id and time.
    pub async fn post(
        &mut self,
        unit: &mut Unit,
        who: Option<&Principal>,
        name: &str,
        draft: Draft,
    ) -> Result<(i64, Millis), Error> {
        let record = match who {
            Some(who) => self.open(who, Action::Publish, name)?,
            None => self.records.get(name).cloned().ok_or_else(|| room::missing(name))?,
        };
        if let Some(id) = draft.reply_to {
            self.message(unit, &record, id).await?;
        }
        self.admit(unit, who, &record, &draft)?;
        let (id, time) = (unit.next_id(), self.time(unit));
        let message = draft.into_message(id, who.map_or(ANONYMOUS_ID, |who| who.user.id), time);
        self.announce(unit, &record, Event::of_message(&self.chat.context.auth, Kind::Message, id, &message), who);
        self.announce_mentions(unit, who, &record, &message, "");
        self.chat.messages.fetch_add(1, Ordering::Relaxed);
        self.unwritten.push(sql::message_row(record.id, message));
        Ok((id, time))
    }

    /// Only its author edits a message. Its `data` stays unless the draft has some.
    pub async fn edit(
        &mut self,
        unit: &mut Unit,
        who: &Principal,
        (name, id): (&str, i64),
        draft: Draft,
    ) -> Result<Event, Error> {
        let record = self.open(who, Action::Publish, name)?;
        let old = self.message(unit, &record, id).await?;
        if who.is_anonymous() || old.user_id != who.user.id {
            return Err(Refusal::forbidden("only its author may edit a message").into());
        }
        self.admit(unit, Some(who), &record, &draft)?;
        let (position, time) = (unit.next_id(), self.time(unit));
        let message = Message { text: draft.text, data: draft.data.or(old.data), edited_at: Some(time), ..old };
        sql::edit(&mut unit.db, &message).await?;
        self.unwritten.push(sql::change_row(record.id, position, Kind::Edit, Some(id), time));
        let event = Event::of_message(&self.chat.context.auth, Kind::Edit, position, &message);
        self.announce(unit, &record, event.clone(), Some(who));
        self.announce_mentions(unit, Some(who), &record, &message, &old.text);
        Ok(event)
    }

    pub async fn remove(&mut self, unit: &mut Unit, who: &Principal, name: &str, id: i64) -> Result<(), Error> {
        let record = self.open(who, Action::Manage, name).or_else(|_| self.open(who, Action::Publish, name))?;
        let author = self.message(unit, &record, id).await?.user_id;
        if (who.is_anonymous() || author != who.user.id) && !record.is_moderated_by(who) {
            return Err(Refusal::forbidden("only its author or a moderator may remove a message").into());
        }
        sql::remove(&mut unit.db, id).await?;
        let position = unit.next_id();
        self.add_change(unit, &record, position, Kind::Remove, Some(id));
        Ok(())
    }

    pub async fn clear(&mut self, unit: &mut Unit, who: &Principal, name: &str) -> Result<(), Error> {
        let (record, cleared) = (self.open(who, Action::Manage, name)?, unit.next_id());
        // The event first, or a follower could pass over the hidden messages without having heard why.
        self.add_change(unit, &record, cleared, Kind::Clear, None);
        Ok(self.save(unit, Record { cleared, ..Record::clone(&record) }).await.map(drop)?)
    }

    async fn message(&mut self, unit: &mut Unit, record: &Record, id: i64) -> Result<Message, Error> {
        self.write_events(unit).await?;
        let (found, kept_from) =
            (sql::message(&mut unit.db, record.id, id).await?, record.settings.kept_from(unit.now()));
        let found =
            found.filter(|message| id > record.gone_through() && kept_from.is_none_or(|time| message.time >= time));
        Ok(found.ok_or_else(|| room::no_message(&record.name, id))?)
    }

    /// The last check before a post or an edit, since it uses up some of the author's allowance.
    fn admit(
        &mut self,
        unit: &mut Unit,
        who: Option<&Principal>,
        record: &Record,
        draft: &Draft,
    ) -> Result<(), Refusal> {
        let config = self.chat.config.load();
        let limit = config.max_text_size.bytes();
        for (name, text) in [("text", Some(&draft.text)), ("data", draft.data.as_ref())] {
            if text.is_some_and(|text| text.len() > limit) {
                let cause = format!("the {name} is too long: `chat.max_text_size` is {limit} bytes");
                return Err(Refusal::new(RefusalKind::TooLarge, cause));
            }
        }
        if draft.text.chars().all(is_invisible) || draft.text.contains('\0') {
            return Err(Refusal::invalid("the text must not be blank, nor contain a NUL character"));
        }
        record.settings.check_open(unit.now())?;
        unit.check_room()?;
        let Some(who) = who.filter(|who| !who.may(Action::Manage, &record.topic)) else { return Ok(()) };
        let (now, burst, rate) = (unit.now() as f64 / 1000.0, config.post_burst.get(), config.posts_per_second.get());
        let rested_at = self.rested_at.entry(who.user.id).or_default();
        let used = (*rested_at - now).max(0.0) * f64::from(rate);
        if used.round() >= f64::from(burst) {
            let cause = format!("you are posting too fast: {burst} messages at once, and then {rate} a second");
            return Err(Refusal::new(RefusalKind::Full, cause));
        }
        *rested_at = rested_at.max(now) + 1.0 / f64::from(rate);
        unit.tell(NAME, || RoomNote::Posted(who.user.id, *rested_at));
        Ok(())
    }

    /// The event has no text, since a copy of it could not be taken back.
    fn announce_mentions(
        &self,
        unit: &mut Unit,
        who: Option<&Principal>,
        record: &Record,
        message: &Message,
        old: &str,
    ) {
        let known = self.mentioned(old);
        for user in self.mentioned(&message.text).into_values().filter(|user| !known.contains_key(&user.id)) {
            if user.id != message.user_id
                && record.check(&Principal::standing(user.clone(), ""), Action::Subscribe).is_ok()
            {
                let author = who.filter(|who| !who.is_anonymous()).map(|who| who.user.name.as_str());
                let event =
                    serde_json::json!({"room": record.name, "id": message.id, "user": author, "mentioned": *user.name});
                let (topic, event) = (format!("$events/chat/{}/mention", record.name), event.to_string());
                let event = bus::Message::new(&topic, event.as_bytes(), Qos::AtLeastOnce);
                unit.emit(Envelope::new(event, who.cloned().map(Arc::new)));
            }
        }
    }

    /// The users that `@name` words stand for, with or without the punctuation that follows them.
    fn mentioned(&self, text: &str) -> BTreeMap<i64, Arc<User>> {
        let auth = &self.chat.context.auth;
        let is_punctuation = |c: char| !c.is_alphanumeric();
        let words = text.split(|c: char| c.is_whitespace() || matches!(c, ',' | '/' | ':'));
        let names =
            words.filter_map(|word| word.trim_start_matches(|c| c != '@' && is_punctuation(c)).strip_prefix('@'));
        let users = names.filter_map(|name| {
            let spellings = [name, name.trim_end_matches(is_punctuation), name.split(['\'', '’']).next()?];
            spellings.into_iter().find_map(|name| auth.user_by_name(name))
        });
        users.take(MAX_MENTIONS).map(|user| (user.id, user)).collect()
    }
}

fn is_invisible(c: char) -> bool {
    let is_filler = matches!(c, '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{2060}'..='\u{206f}' | '\u{3164}' | '\u{feff}');
    c.is_whitespace() || c.is_control() || is_filler
}
