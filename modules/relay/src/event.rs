//! What each kind of event does to the follow graph, and whom it goes to.

use serde::Serialize;

/// The numbers are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Follow = 0,
    Unfollow = 1,
    Private = 2,
    Status = 3,
    Broadcast = 4,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event<Id> {
    pub kind: Kind,
    /// Each is 0 where the kind has none.
    pub from: Id,
    pub to: Id,
}

pub enum Audience<Id> {
    Nobody,
    One(Id),
    /// As they are at the event's place in the sequence.
    FollowersOf(Id),
    Everybody,
}

impl<Id: Copy> Event<Id> {
    /// Whether `from` follows `to` afterwards, if the event says.
    #[inline]
    pub fn follows(self) -> Option<bool> {
        match self.kind {
            Kind::Follow => Some(true),
            Kind::Unfollow => Some(false),
            Kind::Private | Kind::Status | Kind::Broadcast => None,
        }
    }

    #[inline]
    pub fn audience(self) -> Audience<Id> {
        match self.kind {
            Kind::Follow | Kind::Private => Audience::One(self.to),
            Kind::Unfollow => Audience::Nobody,
            Kind::Status => Audience::FollowersOf(self.from),
            Kind::Broadcast => Audience::Everybody,
        }
    }
}
