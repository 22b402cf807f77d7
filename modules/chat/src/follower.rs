//! Reading a room's events in order, for polls, streams and MQTT alike. A follower is present while it lives.

use crate::event::{Event, Kind};
use crate::live::Place;
use crate::room::{self, Room};
use crate::{Chat, history, sql};
use messaging_core::auth::{Action, Principal};
use messaging_core::{Error, Refusal, StoreError, clock};
use std::sync::Arc;
use tokio::sync::watch;

pub enum Start {
    Present,
    After(i64),
    /// Where the session's last poll stopped, or else the present.
    LastPoll,
}

pub struct Follower {
    chat: Arc<Chat>,
    pub room: Arc<Room>,
    pub who: Arc<Principal>,
    session: String,
    pub place: Place,
    /// It did not start at the present.
    pub has_resumed: bool,
    /// Its position is from another room of this name, or from data that a backup has replaced.
    is_astray: bool,
    changed: watch::Receiver<()>,
}

impl Follower {
    pub fn new(
        chat: &Arc<Chat>,
        who: Arc<Principal>,
        name: &str,
        session: String,
        start: Start,
    ) -> Result<Self, Refusal> {
        let room = chat.room_to_follow(&who, name)?;
        let changed = room.changed.subscribe();
        let (last_poll, present) =
            chat.change_live(&room, |live| live.hold(&who, &session, clock::now()).map(|place| (place, live.place())))?;
        let resumed = match start {
            Start::Present => None,
            Start::After(position) => Some(Place { position, ..last_poll.unwrap_or(present) }),
            Start::LastPoll => last_poll,
        };
        let (mut place, first) = (resumed.unwrap_or(present), room.record().id);
        let is_astray = place.position != 0 && !(first..=present.position).contains(&place.position);
        place.position = if is_astray { first } else { place.position.max(first) };
        Ok(Follower {
            chat: chat.clone(),
            room,
            who,
            session,
            place,
            has_resumed: resumed.is_some(),
            is_astray,
            changed,
        })
    }

    /// Waits for events and returns up to `limit`. Dropping the future loses none.
    pub async fn next(&mut self, limit: usize) -> Result<Vec<Arc<Event>>, Error> {
        loop {
            self.changed.mark_unchanged();
            let events = self.read(limit).await?;
            if !events.is_empty() {
                return Ok(events);
            }
            // The room holds the sender.
            let _ = self.changed.changed().await;
        }
    }

    /// Up to `limit` of the events that are there now.
    pub async fn read(&mut self, limit: usize) -> Result<Vec<Arc<Event>>, Error> {
        let gap = |position| vec![Arc::new(Event::of_change(Kind::Gap, position, None, clock::now()))];
        if std::mem::take(&mut self.is_astray) {
            return Ok(gap(self.place.position));
        }
        loop {
            let kept_from = self.room.record().settings.kept_from(clock::now());
            let (events, last) = {
                let live = self.room.live.lock();
                (live.poll_events(&mut self.place, limit, kept_from), live.last)
            };
            // After `last` was read, so that nothing said since their removal gets through.
            self.room.record().check(&self.who, Action::Subscribe)?;
            if self.room.record().is_deleted {
                return self.tell_of_deletion(events);
            }
            if !events.is_empty() || self.place.position >= last {
                return Ok(events);
            }
            let (db, record) = (&mut self.chat.context.store.read().await?, self.room.record.load_full());
            let range = (self.place.position.max(record.gone_through()), last);
            let mut events = sql::events(db, &self.chat.context.auth, record.id, range, limit).await?;
            // After the rows, so that none can have expired unnoticed in between.
            let arrived = self.room.live.lock().arrival_of(self.who.user.id);
            let hidden = history::hidden_through(db, &self.room, arrived).await?;
            if hidden > self.place.position {
                self.place.position = hidden;
                return Ok(gap(hidden));
            }
            self.place.position = events.get(limit - 1).and_then(|event| event.position).unwrap_or(last);
            events.retain(|event| event.kind != Kind::Edit || event.id > Some(hidden));
            if !events.is_empty() {
                return Ok(events.into_iter().map(Arc::new).collect());
            }
        }
    }

    /// Once, and then the room is missing.
    fn tell_of_deletion(&mut self, mut events: Vec<Arc<Event>>) -> Result<Vec<Arc<Event>>, Error> {
        let last = self.room.live.lock().last;
        if self.place.position < last {
            self.place.position = last;
            events.push(Arc::new(Event::of_change(Kind::Deleted, last, None, clock::now())));
        }
        if events.is_empty() { Err(room::missing(&self.room.record().name).into()) } else { Ok(events) }
    }

    /// The session's next poll goes on from here.
    pub fn remember(&self) {
        self.room.live.lock().remember(self.who.user.id, &self.session, self.place);
    }

    /// And so it does on any other node.
    pub async fn share(&self) -> Result<(), StoreError> {
        self.chat.share_poll(&self.room, &self.who, &self.session, self.place.position).await
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        self.room.live.lock().release(self.who.user.id, &self.session, clock::now());
    }
}
