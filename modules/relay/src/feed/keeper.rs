//! Numbering and storing what accounts do, inside the writer.

use super::sql::{self, EVERYBODY, REMOVAL};
use super::topic_of;
use crate::Relay;
use crate::event::{Audience, Event, Kind};
use async_trait::async_trait;
use messaging_core::auth::{self, Action, Principal, User};
use messaging_core::bus::{Envelope, Message, Qos};
use messaging_core::clock::Time;
use messaging_core::store::{Keeper, Note, Unit, Value};
use messaging_core::{Error, Refusal, RefusalKind, StoreError, topic, values};
use serde::{Deserialize, Serialize};
use serde_json::json;
use serde_json::value::RawValue;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use utoipa::ToSchema;

const NAME: &str = "feeds";
const MAX_TEXT_BYTES: usize = 32 << 10;
const MAX_FOLLOWED: i64 = 10_000;

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = FeedEventType)]
pub enum Verb {
    Follow,
    Unfollow,
    #[default]
    Status,
    Private,
    Broadcast,
    Block,
    Unblock,
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = FeedRequest)]
pub struct Request {
    #[serde(rename = "type")]
    pub verb: Verb,
    /// The other user, for all but a status and a broadcast.
    pub to: Option<String>,
    /// For a status, a private message or a broadcast.
    pub text: Option<String>,
    /// Any JSON of the application's own.
    #[schema(value_type = Object)]
    pub data: Option<Box<RawValue>>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = FeedEntry)]
pub struct Entry<'a> {
    id: i64,
    /// In a stream also `remove`, with the `id` of the entry that is gone.
    #[serde(rename = "type")]
    verb: Verb,
    from: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    to: Option<&'a str>,
    text: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Object)]
    data: Option<&'a RawValue>,
    time: Time,
}

impl Request {
    fn check(&self) -> Result<(), Refusal> {
        let (has_text, has_to) = (
            matches!(self.verb, Verb::Status | Verb::Private | Verb::Broadcast),
            !matches!(self.verb, Verb::Status | Verb::Broadcast),
        );
        let longest =
            self.text.as_deref().into_iter().chain(self.data.as_deref().map(RawValue::get)).map(str::len).max();
        let cause = match (&self.to, &self.text) {
            (None, _) if has_to => "this type of event needs `to`",
            (Some(_), _) if !has_to => "a status or a broadcast has no `to`; send a private message",
            (_, text) if has_text && self.data.is_none() && text.as_ref().is_none_or(|text| text.trim().is_empty()) => {
                "this type of event needs `text` or `data`"
            }
            _ if !has_text && longest.is_some() => "this type of event has no `text` or `data`",
            _ if longest > Some(MAX_TEXT_BYTES) => {
                return Err(Refusal::new(
                    RefusalKind::TooLarge,
                    format!("`text` and `data` have at most {MAX_TEXT_BYTES} bytes each"),
                ));
            }
            _ => {
                // Those who read it must be able to.
                let data = self.data.as_deref().map(|data| serde_json::from_str::<serde_json::Value>(data.get()));
                return data.transpose().map(drop).map_err(|error| Refusal::invalid(format!("bad `data`: {error}")));
            }
        };
        Err(Refusal::invalid(cause))
    }
}

pub struct Feeds {
    relay: Arc<Relay>,
    unwritten: Vec<[Value; 5]>,
}

impl Feeds {
    pub fn new(relay: Arc<Relay>) -> Self {
        Feeds { relay, unwritten: Vec::new() }
    }

    fn user(&self, name: &str) -> Result<Arc<User>, Refusal> {
        self.relay.context.auth.user_by_name(name).ok_or_else(|| auth::no_such_user(name))
    }

    /// `who` has the right to act as the user; without one, the daemon acts. Returns the event's JSON.
    pub async fn act(
        &mut self,
        unit: &mut Unit,
        who: Option<&Principal>,
        name: &str,
        mut request: Request,
    ) -> Result<String, Error> {
        request.check()?;
        let (from, to) = (self.user(name)?, request.to.as_deref().map(|name| self.user(name)).transpose()?);
        let to_id = to.as_ref().map_or(0, |user| user.id);
        if request.verb == Verb::Block && to_id == from.id {
            return Err(Refusal::invalid("nobody can block themselves").into());
        }
        let kind = match request.verb {
            Verb::Follow => Some(Kind::Follow),
            Verb::Unfollow => Some(Kind::Unfollow),
            Verb::Status => Some(Kind::Status),
            Verb::Private => Some(Kind::Private),
            Verb::Broadcast => {
                who.map_or(Ok(()), |who| who.check(Action::Manage, &topic_of(name))).map(|()| Some(Kind::Broadcast))?
            }
            Verb::Block | Verb::Unblock => None,
        };
        // Line breaks in JSON are only ever white space, and an entry is one line.
        request.data = request.data.and_then(|data| RawValue::from_string(data.get().replace(['\r', '\n'], " ")).ok());
        let json = |id, time| {
            let (text, data, to) = (request.text.as_deref(), request.data.as_deref(), request.to.as_deref());
            serde_json::to_string(&Entry { id, verb: request.verb, from: name, to, text, data, time: Time(time) })
                .map_err(StoreError::new)
        };
        let Some(event) = kind.map(|kind| Event { kind, from: from.id, to: to_id }) else {
            let id = unit.next_id();
            if request.verb == Verb::Block {
                self.end_following(unit, (to_id, from.id), id).await?;
                self.end_following(unit, (from.id, to_id), id).await?;
            }
            sql::set_blocked(&mut unit.db, from.id, to_id, request.verb == Verb::Block).await?;
            return Ok(json(id, unit.now())?);
        };

        if let Audience::One(to) = event.audience()
            && sql::is_blocked(&mut unit.db, to, from.id).await?
        {
            return Err(Refusal::forbidden(format!("{:?} has blocked {name:?}", request.to.unwrap_or_default())).into());
        }
        if event.kind != Kind::Unfollow {
            unit.check_room()?;
        }
        let id = unit.next_id();
        match event.follows() {
            Some(true) => match sql::following(&mut unit.db, from.id, to_id).await? {
                (Some(since), _) => return Ok(json(since, unit.now())?),
                (None, MAX_FOLLOWED..) => {
                    return Err(Refusal::new(
                        RefusalKind::Full,
                        format!("a user follows at most {MAX_FOLLOWED} others"),
                    )
                    .into());
                }
                (None, _) => sql::follow(&mut unit.db, (from.id, to_id), id).await?,
            },
            Some(false) => self.end_following(unit, (from.id, to_id), id).await?,
            None => (),
        }
        let json = json(id, unit.now())?;
        let (receiver, subject) = match event.audience() {
            Audience::Nobody => return Ok(json),
            Audience::One(user) => (Some(user), to.as_ref().unwrap_or(&from)),
            Audience::FollowersOf(_) => (None, &from),
            Audience::Everybody => (Some(EVERYBODY), &from),
        };
        self.store(unit, (id, from.id, receiver), event.kind as u8, &json);
        // It is about the timeline of the one it goes to, or else of its author, and is as private as that.
        let topic = format!("$events/feed/{}/{}", subject.name, json!(event.kind).as_str().unwrap_or_default());
        unit.emit(Envelope::new(
            Message::new(&topic, json.as_bytes(), Qos::AtLeastOnce),
            Some(Arc::new(Principal::standing(from, ""))),
        ));
        Ok(json)
    }

    async fn end_following(&mut self, unit: &mut Unit, edge: (i64, i64), id: i64) -> Result<(), StoreError> {
        self.flush(unit).await?;
        sql::unfollow(&mut unit.db, edge, id).await
    }

    fn store(&mut self, unit: &mut Unit, (id, from, to): (i64, i64, Option<i64>), kind: u8, json: &str) {
        self.unwritten.push(values![id, from, to, kind, json]);
        unit.tell(NAME, || id);
        let relay = self.relay.clone();
        unit.after_commit(move || {
            relay.feeds.events.fetch_add(1, Ordering::Relaxed);
            relay.feeds.latest.send_replace(id);
        });
    }

    /// Its author may remove an entry, and its sole receiver, and who manages the feed of either.
    /// Those who have had it are told.
    pub async fn remove(&mut self, unit: &mut Unit, who: &Principal, id: i64) -> Result<(), Error> {
        self.flush(unit).await?;
        let found = sql::removable(&mut unit.db, id).await?;
        let found = found.and_then(|(from, to)| Some((self.relay.context.auth.user_by_id(from)?, to)));
        let acts_for = |user: &User| {
            [Action::Publish, Action::Manage].into_iter().any(|action| who.may(action, &topic_of(&user.name)))
        };
        let receiver = |to: &Option<i64>| self.relay.context.auth.user_by_id(to.filter(|&to| to != EVERYBODY)?);
        let may_remove =
            |(from, to): &(Arc<User>, _)| acts_for(from) || receiver(to).is_some_and(|user| acts_for(&user));
        let (from, to) = found
            .filter(may_remove)
            .ok_or_else(|| Refusal::not_found(format!("there is no entry {id} that you may remove")))?;
        sql::delete(&mut unit.db, id).await?;
        let (position, json) =
            (unit.next_id(), json!({"id": id, "type": "remove", "from": *from.name, "time": Time(unit.now())}));
        self.store(unit, (position, from.id, to), REMOVAL, &json.to_string());
        Ok(())
    }
}

#[async_trait]
impl Keeper for Feeds {
    fn name(&self) -> &'static str {
        NAME
    }

    /// The note is the id of a new event.
    async fn catch_up(&mut self, _unit: &mut Unit, note: Note<'_>) -> Result<(), StoreError> {
        self.relay.feeds.latest.send_replace(note.read()?);
        Ok(())
    }

    async fn load(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        self.unwritten.clear();
        self.relay.feeds.latest.send_replace(sql::last_id(&mut unit.db).await?);
        Ok(())
    }

    /// A client's JSON object is a request, and any other text a status. What the daemon publishes is always a status,
    /// since its text may be anybody's.
    async fn request(&mut self, unit: &mut Unit, message: &Arc<Envelope>) -> Result<(), Error> {
        let text =
            str::from_utf8(message.view().payload).map_err(|_| Refusal::invalid("a status must be UTF-8 text"))?;
        let text = text.trim_start_matches('\u{feff}');
        let request = match message.sender().is_some() && text.trim_start().starts_with('{') {
            true => serde_json::from_str(text).map_err(|error| Refusal::invalid(format!("bad JSON: {error}")))?,
            false => Request { text: Some(text.into()), ..Request::default() },
        };
        self.act(unit, message.sender(), topic::split_level(message.topic()).1.unwrap_or_default(), request)
            .await
            .map(drop)
    }

    async fn flush(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        sql::add_events(&mut unit.db, std::mem::take(&mut self.unwritten)).await
    }

    async fn erase_user(&mut self, unit: &mut Unit, user_id: i64) -> Result<(), StoreError> {
        self.flush(unit).await?;
        sql::erase_user(&mut unit.db, user_id).await
    }
}
