//! The part of a module that lives inside the writer.

use super::{Note, Unit};
use crate::auth::SignOut;
use crate::bus::Envelope;
use crate::clock::Millis;
use crate::{Error, Refusal, StoreError};
use async_trait::async_trait;
use std::any::{Any, TypeId};
use std::sync::Arc;

/// State that only the writer touches, so it needs no lock and sees every change in commit order.
///
/// A keeper collects changes in memory while units run and writes them in [`Keeper::flush`], a few statements
/// for the whole commit.
#[async_trait]
pub trait Keeper: Any + Send {
    /// What it gives to [`Unit::tell`].
    fn name(&self) -> &'static str {
        ""
    }

    /// Drops everything cached or collected and reads it anew: at the start, and after a failed commit. It must not
    /// write, since the other nodes of a cluster go on meanwhile.
    async fn load(&mut self, _unit: &mut Unit) -> Result<(), StoreError> {
        Ok(())
    }

    /// Writes what a start calls for, in the first transaction after [`Keeper::load`].
    async fn resume(&mut self, _unit: &mut Unit) -> Result<(), StoreError> {
        Ok(())
    }

    /// A publish under a prefix that this keeper's module owns. It may be refused, before any change.
    async fn request(&mut self, _unit: &mut Unit, message: &Arc<Envelope>) -> Result<(), Error> {
        Err(Refusal::forbidden(format!("nobody can publish to {:?}", message.topic())).into())
    }

    /// Sees every message that passes through the writer, and keeps what it wants. It cannot refuse.
    fn keep(&mut self, _unit: &mut Unit, _message: &Arc<Envelope>) {}

    /// Writes what was collected. Called before each commit, and again if messages were added meanwhile.
    async fn flush(&mut self, _unit: &mut Unit) -> Result<(), StoreError> {
        Ok(())
    }

    /// Does a bounded slice of the work whose stored deadline has come, and returns the next deadline.
    /// Called after every load, and at the times given to [`Unit::wake_at`].
    async fn handle_deadline(&mut self, _unit: &mut Unit) -> Result<Option<Millis>, StoreError> {
        Ok(None)
    }

    /// The wall clock was set on by this much, or back. Moves the stored ends of waits along with it.
    async fn handle_clock_jump(&mut self, _unit: &mut Unit, _jump: Millis) -> Result<(), StoreError> {
        Ok(())
    }

    /// Removes all that belongs to a user who is being deleted.
    async fn erase_user(&mut self, _unit: &mut Unit, _user_id: i64) -> Result<(), StoreError> {
        Ok(())
    }

    /// Removes what is tied to browsers that a user or an admin has signed out.
    async fn sign_out(&mut self, _unit: &mut Unit, _user_id: i64, _sessions: SignOut) -> Result<(), StoreError> {
        Ok(())
    }

    /// In a cluster: brings what it holds in memory in line with a commit of another node. Notes come in commit order,
    /// and before any unit that commits later. There may be no transaction: it must not write, and what it reads may be
    /// newer than the note.
    async fn catch_up(&mut self, _unit: &mut Unit, _note: Note<'_>) -> Result<(), StoreError> {
        Ok(())
    }

    /// Clears up after a crash, or after nodes that are gone. Called after [`Keeper::resume`], and on every node of a
    /// cluster when another has joined or left.
    async fn handle_roster(&mut self, _unit: &mut Unit) -> Result<(), StoreError> {
        Ok(())
    }
}

#[derive(Default)]
pub(crate) struct Keepers(pub(super) Vec<(TypeId, Box<dyn Keeper>)>);

impl Keepers {
    pub fn add<K: Keeper>(&mut self, keeper: K) {
        self.0.push((TypeId::of::<K>(), Box::new(keeper)));
    }

    pub(super) fn find(&mut self, kind: TypeId) -> &mut dyn Keeper {
        let entry = self.0.iter_mut().find(|(id, _)| *id == kind);
        &mut *entry.expect("a module registers its keeper before it uses it").1
    }
}
