//! The module's state outside the writer.

use crate::Config;
use crate::elsewhere::{Presence, Seat};
use crate::event::Event;
use crate::live::Live;
use crate::room::{self, Record, Room};
use arc_swap::ArcSwap;
use foldhash::HashMap;
use messaging_core::auth::{Action, Principal};
use messaging_core::bus::{Message, Qos};
use messaging_core::clock::{self, Millis};
use messaging_core::{Context, Refusal};
use parking_lot::{Mutex, RwLock};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;
use tokio::sync::Notify;

pub struct Chat {
    pub(crate) context: Arc<Context>,
    pub(crate) config: ArcSwap<Config>,
    pub(crate) rooms: RwLock<BTreeMap<String, Arc<Room>>>,
    /// The rooms that have sessions, by id.
    pub(crate) visited: Mutex<HashMap<i64, Arc<Room>>>,
    first_visit: Notify,
    pub(crate) messages: AtomicU64,
}

impl Chat {
    pub(crate) fn new(context: Arc<Context>, config: Config) -> Self {
        let (rooms, visited, first_visit, messages) = Default::default();
        Chat { context, config: ArcSwap::from_pointee(config), rooms, visited, first_visit, messages }
    }

    pub(crate) fn room_count(&self) -> usize {
        self.rooms.read().values().filter(|room| !room.record().is_deleted).count()
    }

    pub(crate) fn room(&self, who: &Principal, action: Action, name: &str) -> Result<Arc<Room>, Refusal> {
        let lookup = || self.rooms.read().get(name).filter(|room| !room.record().is_deleted).cloned();
        room::find(who, action, name, lookup, |room| room.record.load_full())
    }

    /// A deleted room is found too, by those who had a session in it.
    pub(crate) fn room_to_follow(&self, who: &Principal, name: &str) -> Result<Arc<Room>, Refusal> {
        let was_in = |room: &Arc<Room>| room.live.lock().arrival_of(who.user.id).is_some();
        let known = self.rooms.read().get(name).cloned();
        let lookup = || known.filter(|room| !room.record().is_deleted || was_in(room));
        room::find(who, Action::Subscribe, name, lookup, |room| room.record.load_full())
    }

    /// Shows a room as it was committed, with its latest position if that is news.
    pub(crate) fn show(&self, record: Arc<Record>, last: i64) {
        let known = self.rooms.read().get(&record.name).cloned();
        let (room, polls) = match known {
            Some(room) if room.record().id == record.id => (room, Vec::new()),
            deleted => {
                let polls = deleted.map(|room| room.live.lock().polls()).unwrap_or_default();
                (Arc::new(Room::new(record.clone(), last)), polls)
            }
        };
        room.record.store(record.clone());
        self.change_live(&room, |live| {
            live.last = live.last.max(last);
            live.inherit(polls, clock::now());
        });
        self.rooms.write().insert(record.name.clone(), room.clone());
        self.sweep_room(&room);
        room.wake_followers();
    }

    pub(crate) fn show_event(&self, name: &str, event: Event) {
        let Some(room) = self.rooms.read().get(name).cloned() else { return };
        room.live.lock().handle_event(Arc::new(event));
        room.wake_followers();
    }

    /// The room stays known until its sessions have ended, so that their next polls hear of this.
    pub(crate) fn show_deletion(&self, record: &Record, event: Event) {
        // While the room can still say who may know.
        self.context.bus.deliver(None, Message::new(&record.topic, event.json.as_bytes(), Qos::AtLeastOnce));
        let Some(room) = self.rooms.read().get(&record.name).cloned() else { return };
        {
            // Together, or a follower could find one without the other.
            let mut live = room.live.lock();
            room.record.store(Arc::new(Record { is_deleted: true, ..record.clone() }));
            live.handle_event(Arc::new(event));
        }
        room.wake_followers();
        self.sweep_room(&room);
    }

    /// Changes a room's sessions, and tells its readers what came of that.
    pub(crate) fn change_live<T>(&self, room: &Arc<Room>, change: impl FnOnce(&mut Live) -> T) -> T {
        let (outcome, events) = {
            let mut live = room.live.lock();
            let (was_deserted, outcome) = (live.is_deserted(), change(&mut live));
            match (was_deserted, live.is_deserted()) {
                (true, false) => {
                    self.visited.lock().insert(room.record().id, room.clone());
                    self.first_visit.notify_one();
                }
                (false, true) => drop(self.visited.lock().remove(&room.record().id)),
                _ => (),
            }
            for (user_id, arrived) in live.unadvertised.drain(..) {
                self.context
                    .cluster
                    .iter()
                    .for_each(|cluster| cluster.advertise::<Presence>(&Seat::new(room, user_id), arrived.as_ref()));
            }
            (outcome, std::mem::take(&mut live.unpublished))
        };
        for event in events {
            room.wake_followers();
            self.context.bus.deliver(None, Message::new(&room.record().topic, event.json.as_bytes(), Qos::AtMostOnce));
        }
        outcome
    }

    pub(crate) fn sweep_room(&self, room: &Arc<Room>) {
        let (record, lapse): (_, Millis) = (room.record(), clock::after(0, self.config.load().poll_interval.0 * 2));
        let is_deserted = self.change_live(room, |live| {
            live.sweep(clock::now(), lapse, |who| record.check(who, Action::Subscribe).is_ok());
            live.is_deserted()
        });
        if is_deserted && record.is_deleted {
            let mut rooms = self.rooms.write();
            if rooms.get(&record.name).is_some_and(|current| Arc::ptr_eq(current, room)) {
                rooms.remove(&record.name);
            }
        }
    }

    /// Lets sessions lapse. It sleeps while there are none.
    pub(crate) async fn sweep(self: Arc<Self>) {
        loop {
            let rooms = Vec::from_iter(self.visited.lock().values().cloned());
            if rooms.is_empty() {
                self.first_visit.notified().await;
            }
            for room in rooms {
                self.sweep_room(&room);
                tokio::task::coop::consume_budget().await;
            }
            let pause =
                (self.config.load().poll_interval.0 / 5).clamp(Duration::from_millis(10), Duration::from_secs(1));
            tokio::time::sleep(pause).await;
        }
    }
}
