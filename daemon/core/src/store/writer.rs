//! The stored way of a message: through its owner and the keepers, inside one transaction.

use super::unit::{Added, Effect};
use super::{Keeper, Keepers, Unit};
use crate::bus::{Envelope, MAX_HOPS, Qos};
use crate::{Error, Refusal, StoreError, topic};
use std::any::{Any, TypeId};
use std::sync::Arc;

/// What a unit's work is given.
pub struct Writer {
    pub unit: Unit,
    pub(super) keepers: Keepers,
}

impl Writer {
    /// A module's own keeper, and the unit to use it with.
    pub fn keeper<K: Keeper>(&mut self) -> (&mut K, &mut Unit) {
        let keeper: &mut dyn Any = self.keepers.find(TypeId::of::<K>());
        (keeper.downcast_mut().expect("keepers are found by their type"), &mut self.unit)
    }

    pub fn with_keeper<'a, K: Keeper, T>(&'a mut self, work: impl FnOnce(&'a mut K, &'a mut Unit) -> T) -> T {
        let (keeper, unit) = self.keeper();
        work(keeper, unit)
    }

    /// Publishes a message that [`crate::bus::Courier::way`] has let through, and returns its id.
    pub async fn publish(&mut self, message: Envelope) -> Result<i64, Error> {
        let hops = message.hops().max(self.unit.first_hops);
        let id = self.publish_one(message.with_hops(hops)).await?;
        if !self.unit.added.is_empty() {
            Box::pin(self.take_in_added()).await?;
        }
        Ok(id)
    }

    /// Stores a QoS 0 message that was already delivered live.
    pub fn keep(&mut self, message: Envelope) -> Result<(), Refusal> {
        self.check_room(&message)?;
        let message = self.number(message);
        self.offer(&message);
        Ok(())
    }

    /// Removes what every module holds for a user.
    pub(crate) async fn erase_user(&mut self, user_id: i64) -> Result<(), StoreError> {
        for (_, keeper) in &mut self.keepers.0 {
            keeper.erase_user(&mut self.unit, user_id).await?;
        }
        Ok(())
    }

    pub(super) async fn handle_roster(&mut self) -> Result<(), StoreError> {
        self.unit.has_roster_changed = false;
        for (kind, keeper) in &mut self.keepers.0 {
            keeper.handle_roster(&mut self.unit).await?;
            // Only the node that set a deadline knows of it.
            self.unit.wake(*kind, self.unit.now);
        }
        Ok(())
    }

    async fn publish_one(&mut self, message: Envelope) -> Result<i64, Error> {
        let owner =
            if topic::is_plain(message.topic()) { None } else { self.unit.bus.routes().keeper_of(message.topic()) };
        let Some(owner) = owner else {
            self.check_room(&message)?;
            let message = self.number(message);
            return Ok(self.emit(message));
        };
        self.unit.check_room()?;
        let message = self.number(message);
        self.keepers.find(owner).request(&mut self.unit, &message).await?;
        Ok(message.id())
    }

    fn check_room(&self, message: &Envelope) -> Result<(), Refusal> {
        if self.unit.disk_full && self.unit.bus.routes().takes_room(&message.view()) {
            self.unit.check_room()?;
        }
        Ok(())
    }

    fn emit(&mut self, message: Arc<Envelope>) -> i64 {
        let id = message.id();
        self.offer(&message);
        if self.unit.is_shared() && message.view().qos > Qos::AtMostOnce {
            self.unit.news.add_delivery(&message);
        }
        self.unit.effects.push(Effect::Deliver(message));
        id
    }

    fn number(&mut self, message: Envelope) -> Arc<Envelope> {
        let id = self.unit.next_id();
        self.enter(message.with_id(id))
    }

    /// What keepers add from now on is caused by this message.
    fn enter(&mut self, message: Envelope) -> Arc<Envelope> {
        self.unit.hops = message.hops().saturating_add(1);
        Arc::new(message)
    }

    fn offer(&mut self, message: &Arc<Envelope>) {
        for (_, keeper) in &mut self.keepers.0 {
            keeper.keep(&mut self.unit, message);
        }
    }

    /// Handles the messages that keepers have added, and those that these add in turn.
    pub(super) async fn take_in_added(&mut self) -> Result<(), StoreError> {
        while let Some(added) = self.unit.added.pop_front() {
            let message = match added {
                Added::Emit(message) => {
                    let message = if message.id() == 0 { self.number(message) } else { self.enter(message) };
                    self.emit(message);
                    continue;
                }
                Added::Publish(message) => message,
            };
            let topic = message.topic().to_owned();
            if message.hops() > MAX_HOPS {
                tracing::warn!(?topic, "a chain of messages was stopped after {MAX_HOPS} hops");
                continue;
            }
            let checked = self.unit.bus.routes().check_publish(message.sender(), &message.view());
            let outcome = match checked {
                Ok(()) => Error::split(self.publish_one(message).await)?.map(drop),
                refused => refused,
            };
            if let Err(refusal) = outcome {
                tracing::warn!(?topic, cause = refusal.reason, "a message that the daemon published was refused");
            }
        }
        self.unit.hops = self.unit.first_hops;
        Ok(())
    }

    pub(super) async fn flush(&mut self) -> Result<(), StoreError> {
        for (user_id, sessions) in std::mem::take(&mut self.unit.sign_outs) {
            for (_, keeper) in &mut self.keepers.0 {
                keeper.sign_out(&mut self.unit, user_id, sessions).await?;
            }
        }
        loop {
            for (_, keeper) in &mut self.keepers.0 {
                keeper.flush(&mut self.unit).await?;
            }
            if self.unit.added.is_empty() {
                return Ok(());
            }
            self.take_in_added().await?;
        }
    }
}
