//! What the owner of a `$` prefix does for readers. Publishes there go to its [`crate::store::Keeper`].

use super::{Envelope, Qos};
use crate::auth::Principal;
use crate::store::Db;
use crate::{Error, StoreError};
use async_trait::async_trait;
use std::sync::Arc;

/// A subscription under an owner's prefix.
#[derive(Clone)]
pub struct Ask {
    pub reader: Arc<Principal>,
    pub filter: String,
    pub qos: Qos,
    /// The [`Feed::position`] that the reader's stored session reached.
    pub position: Option<i64>,
    /// How many unacknowledged messages the reader asked to have at once, if it did.
    pub credit: Option<usize>,
}

#[async_trait]
pub trait Owner: Send + Sync {
    /// Narrows what roles allow, as a private room does. It must not wait, nor call the bus.
    fn may_read(&self, _reader: &Principal, _topic: &str) -> bool {
        true
    }

    /// The ids of the users whom a topic or an event about it is for, such as a room's members: the first
    /// `limit` above `after`, in order. Who has joined since the message with that id may be left out.
    async fn audience(
        &self,
        _db: &mut Db,
        (_topic, _id): (&str, i64),
        _after: i64,
        _limit: usize,
    ) -> Result<Vec<i64>, StoreError> {
        Ok(Vec::new())
    }

    /// Serves a subscription by pull. With `None`, it gets what the owner emits, live, like any other.
    async fn serve(&self, _ask: Ask) -> Result<Option<Arc<dyn Feed>>, Error> {
        Ok(None)
    }
}

pub struct Served {
    /// What [`Feed::acknowledge`] is given for this message.
    pub receipt: i64,
    pub message: Arc<Envelope>,
}

/// Why a reader did not acknowledge a message.
#[derive(Clone, Copy)]
pub enum Setback {
    /// It answered with an error.
    Refused,
    TooLarge,
    /// It was sent the message, and then its connection ended.
    Vanished,
}

/// One reader's subscription to messages that stay with their owner until they are acknowledged.
#[async_trait]
pub trait Feed: Send + Sync {
    /// How many messages may be unacknowledged at once.
    fn credit(&self) -> usize;

    /// Waits for at least one message and returns at most `credit`. It checks the reader's rights each time.
    /// The future may be dropped, and then [`Feed::release`] follows. An error ends the subscription.
    async fn pull(&self, credit: usize) -> Result<Vec<Served>, Error>;

    fn acknowledge(&self, receipts: &[i64]);

    /// The reader failed at these messages. By default they stay lent until [`Feed::release`].
    fn fail(&self, _receipts: &[i64], _setback: Setback) {}

    /// The reader is gone: takes back all that it still has, sent to it or not.
    fn release(&self) {}

    /// Where the reader would have to resume, for feeds that are read in order.
    fn position(&self) -> Option<i64> {
        None
    }
}
