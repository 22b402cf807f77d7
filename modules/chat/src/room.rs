//! A room, and who may do what in it.

use crate::PREFIX;
use crate::event::Viewer;
use crate::live::Live;
use crate::settings::Settings;
use arc_swap::{ArcSwap, Guard};
use jiff::tz::TimeZone;
use messaging_core::Refusal;
use messaging_core::auth::{self, Action, Principal};
use messaging_core::clock::Millis;
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use tokio::sync::watch;

/// From this many followers on, a room gathers events for a microsecond for each, before it wakes them.
const CROWD: u64 = 500;
const MAX_GATHERING: Duration = Duration::from_millis(20);

/// By user id: whether they moderate.
pub type Members = BTreeMap<i64, bool>;

#[derive(Clone, Default)]
pub struct Record {
    pub id: i64,
    pub name: String,
    pub topic: String,
    pub settings: Settings,
    pub members: Arc<Members>,
    pub created_at: Millis,
    /// The position of its latest clear, or 0.
    pub cleared: i64,
    /// The last position that retention took, or 0.
    pub expired: i64,
    /// Its sessions are still being told.
    pub is_deleted: bool,
}

pub fn topic_of(name: &str) -> String {
    format!("{PREFIX}/{name}")
}

/// Finds a room that `who` may know of. To others, a private room is like one that does not exist.
pub fn find<T>(
    who: &Principal,
    action: Action,
    name: &str,
    lookup: impl FnOnce() -> Option<T>,
    record_of: impl FnOnce(&T) -> Arc<Record>,
) -> Result<T, Refusal> {
    auth::check_name(name, "room")?;
    // A moderator's standing comes from the room, so it cannot be judged yet.
    if action != Action::Manage {
        who.check(action, &topic_of(name))?;
    }
    let room = lookup().ok_or_else(|| missing(name))?;
    record_of(&room).check(who, action)?;
    Ok(room)
}

pub fn missing(name: &str) -> Refusal {
    Refusal::not_found(format!("there is no room {name:?} that you are in or that is public"))
}

pub fn no_message(name: &str, id: i64) -> Refusal {
    Refusal::not_found(format!("the room {name:?} has no message {id}"))
}

impl Record {
    /// Whether being private keeps nothing from them. Their roles count besides.
    pub fn admits(&self, who: &Principal) -> bool {
        !self.settings.private || self.members.contains_key(&who.user.id) || who.may(Action::Manage, &self.topic)
    }

    pub fn is_moderated_by(&self, who: &Principal) -> bool {
        who.may(Action::Manage, &self.topic)
            || (self.members.get(&who.user.id) == Some(&true) && who.may(Action::Publish, &self.topic))
    }

    pub fn check(&self, who: &Principal, action: Action) -> Result<(), Refusal> {
        match action {
            _ if !self.admits(who) => Err(missing(&self.name)),
            Action::Manage if self.is_moderated_by(who) => Ok(()),
            _ => who.check(action, &self.topic),
        }
    }

    pub fn viewer(&self, who: &Principal, zone: Option<TimeZone>) -> Viewer {
        let author = Some(who.user.id).filter(|_| who.may(Action::Publish, &self.topic));
        Viewer { moderates: self.is_moderated_by(who), author, zone }
    }

    /// Nothing up to this position can be read.
    pub fn gone_through(&self) -> i64 {
        self.expired.max(self.cleared - 1)
    }
}

/// A room as last committed, with its readers.
pub struct Room {
    pub record: ArcSwap<Record>,
    pub live: Mutex<Live>,
    /// Fires after any change to the other two that a follower has to see.
    pub changed: watch::Sender<()>,
    is_gathering: AtomicBool,
}

impl Room {
    pub fn new(record: Arc<Record>, last: i64) -> Self {
        Room {
            record: record.into(),
            live: Mutex::new(Live::new(last)),
            changed: watch::Sender::new(()),
            is_gathering: false.into(),
        }
    }

    /// Writing to a socket takes several times that microsecond, whether it carries one event or ten. So a crowd gets
    /// a lone event a little later, and a busy room costs a fraction of the writes.
    pub fn wake_followers(self: &Arc<Self>) {
        let followers = self.changed.receiver_count() as u64;
        if followers < CROWD {
            self.changed.send_replace(());
        } else if !self.is_gathering.swap(true, Ordering::AcqRel) {
            let room = self.clone();
            tokio::spawn(async move {
                tokio::time::sleep(Duration::from_micros(followers).min(MAX_GATHERING)).await;
                room.is_gathering.swap(false, Ordering::AcqRel);
                room.changed.send_replace(());
            });
        }
    }

    pub fn record(&self) -> Guard<Arc<Record>> {
        self.record.load()
    }
}
