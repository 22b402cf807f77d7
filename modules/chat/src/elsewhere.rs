//! Sessions across the nodes of a cluster: who is present on another node, and where their last poll stopped.

use crate::Chat;
use crate::live::{LastPoll, SESSION_LIFETIME};
use crate::room::Room;
use messaging_core::StoreError;
use messaging_core::auth::Principal;
use messaging_core::clock;
use messaging_core::cluster::Channel;
use messaging_core::store::digest;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

#[derive(Serialize, Deserialize)]
pub struct Seat {
    room: String,
    room_id: i64,
    user_id: i64,
}

impl Seat {
    pub fn new(room: &Room, user_id: i64) -> Self {
        Seat { room: room.record().name.clone(), room_id: room.record().id, user_id }
    }
}

#[derive(Serialize, Deserialize)]
pub enum Doing {
    /// With the position at which they arrived; `None` once they are no longer present there.
    Present(Option<i64>),
    Typing,
    /// They end this session.
    Leaving(String),
}

#[derive(Clone)]
pub struct Presence {
    chat: Arc<Chat>,
    /// What is about a room or a user that this node has not heard of yet, and all that came after it.
    waiting: Arc<Mutex<VecDeque<(i64, Seat, Doing)>>>,
}

impl Presence {
    pub fn new(chat: Arc<Chat>) -> Self {
        Presence { chat, waiting: Arc::default() }
    }

    fn handle(&self, node: i64, seat: Seat, doing: Doing) {
        let mut waiting = self.waiting.lock();
        if waiting.is_empty() && self.apply(node, &seat, &doing).is_some() {
            return;
        }
        waiting.push_back((node, seat, doing));
        let presence = self.clone();
        self.chat.context.spawn_until_stop(async move {
            let _ = presence.chat.context.catch_up().await;
            let mut waiting = presence.waiting.lock();
            waiting.pop_front().inspect(|(node, seat, doing)| _ = presence.apply(*node, seat, doing));
        });
    }

    fn apply(&self, node: i64, seat: &Seat, doing: &Doing) -> Option<()> {
        let (chat, now) = (&self.chat, clock::now());
        let visited = chat.visited.lock().get(&seat.room_id).cloned();
        let room = visited
            .or_else(|| chat.rooms.read().get(&seat.room).filter(|room| room.record().id == seat.room_id).cloned())?;
        let who = || Some(Principal::standing(chat.context.auth.user_by_id(seat.user_id)?, ""));
        match doing {
            Doing::Present(Some(arrived)) => {
                who().map(|who| chat.change_live(&room, |live| live.arrive_elsewhere(&who, node, *arrived, now)))?
            }
            Doing::Typing => who().map(|who| chat.change_live(&room, |live| live.handle_typing(&who, now)))?,
            Doing::Present(None) => {
                room.live.lock().leave_elsewhere(seat.user_id, node);
                chat.sweep_room(&room);
            }
            Doing::Leaving(session) => {
                room.live.lock().leave(seat.user_id, session);
                chat.sweep_room(&room);
            }
        }
        Some(())
    }
}

impl Channel for Presence {
    const NAME: &'static str = "chat";
    type Key = Seat;
    type Value = i64;
    type Signal = (Seat, Doing);
    type Answer = ();

    fn handle_advert(&self, node: i64, seat: Seat, arrived: Option<i64>) {
        self.handle(node, seat, Doing::Present(arrived));
    }

    fn handle_signal(&self, node: i64, (seat, doing): Self::Signal) {
        self.handle(node, seat, doing);
    }
}

fn key_of_poll(room: &Room, who: &Principal, session: &str) -> Vec<u8> {
    digest(&[b"chat", room.record().name.as_bytes(), &who.user.id.to_be_bytes(), session.as_bytes()])
}

impl Chat {
    /// Returns once the other nodes have taken it in.
    pub(crate) async fn tell_others(&self, room: &Room, who: &Principal, doing: Doing) {
        if let Some(cluster) = &self.context.cluster {
            cluster.ask::<Presence>(&(Seat::new(room, who.user.id), doing)).await;
            // What they withdraw because of it has then reached the rest too.
            cluster.settle().await;
        }
    }

    /// Takes over the place of a session whose last poll another node has answered. Returns whether the cluster knows
    /// the session.
    pub(crate) async fn recall_poll(
        &self,
        room: &Arc<Room>,
        who: &Principal,
        session: &str,
    ) -> Result<bool, StoreError> {
        let Some(cluster) = &self.context.cluster else { return Ok(true) };
        let Some((node, poll)) = cluster.recall::<(i64, LastPoll)>(&key_of_poll(room, who, session)).await? else {
            return Ok(false);
        };
        if node != cluster.roster().borrow().own {
            self.change_live(room, |live| live.adopt(who, session.into(), poll, clock::now()));
        }
        Ok(true)
    }

    pub(crate) async fn share_poll(
        &self,
        room: &Room,
        who: &Principal,
        session: &str,
        position: i64,
    ) -> Result<(), StoreError> {
        let Some(cluster) = &self.context.cluster else { return Ok(()) };
        // The others then have the session's own arrival among what it has seen.
        cluster.settle().await;
        let arrived = room.live.lock().arrival_of(who.user.id).unwrap_or(position);
        let (node, poll) = (cluster.roster().borrow().own, LastPoll { position, arrived, time: clock::now() });
        let lifetime =
            Duration::from_millis(SESSION_LIFETIME.unsigned_abs()).max(self.config.load().poll_interval.0 * 2);
        cluster.remember(&key_of_poll(room, who, session), (node, poll), lifetime).await
    }
}
