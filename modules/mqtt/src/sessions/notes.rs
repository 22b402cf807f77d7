//! What the nodes of a cluster tell each other about sessions.

use super::groups::GroupNote;
use super::{Sessions, hand_entry, journal, sql};
use crate::codec::{Fault, Reason};
use crate::outbound::Delivery;
use messaging_core::StoreError;
use messaging_core::auth::Principal;
use messaging_core::store::{Note, Unit};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

pub const NAME: &str = "mqtt";

#[derive(Serialize, Deserialize)]
pub enum SessionNote {
    /// A session and an entry that was added to its backlog, about the entry's message.
    Entry(i64, i64, How),
    Routed {
        session: i64,
        user_id: i64,
        client_id: String,
        filter: String,
        options: u8,
        identifier: Option<i64>,
    },
    Unrouted(i64, String),
    /// Its client has connected to another node. That one waits a moment for the session to be put away.
    Wanted(i64),
    /// That one has waited long enough.
    Taken(i64),
    /// With whether that is because their user was removed.
    Erased(Vec<i64>, bool),
    Group(GroupNote),
}

/// A [`Delivery`].
#[derive(Serialize, Deserialize)]
pub struct How(u8, Vec<u8>);

impl How {
    pub fn of(delivery: &Delivery) -> Self {
        let mut bytes = Vec::new();
        journal::put_delivery(&mut bytes, delivery);
        How(delivery.qos as u8, bytes)
    }

    pub fn delivery(&self) -> Result<Delivery, StoreError> {
        journal::get_delivery(self.0.into(), &mut &self.1[..])
    }
}

fn taken_over() -> Fault {
    Fault::new(Reason::SESSION_TAKEN_OVER, "another connection with this client id came to another node")
}

impl Sessions {
    pub(super) async fn handle_note(&mut self, unit: &mut Unit, note: Note<'_>) -> Result<(), StoreError> {
        match note.read()? {
            SessionNote::Entry(session, id, how) => {
                if let Some(online) = self.online.get(&session) {
                    hand_entry(online.client.clone(), id, note.message()?, how.delivery()?)();
                }
            }
            SessionNote::Routed { session, user_id, client_id, filter, options, identifier } => {
                if let Some(user) = self.auth.user_by_id(user_id) {
                    let (reader, routes) = (Arc::new(Principal::standing(user, &client_id)), self.routes.clone());
                    let options = sql::options(options.into(), identifier)?.delivery;
                    self.route(unit, &routes, &filter, (session, reader, options)).await?;
                }
            }
            SessionNote::Unrouted(session, filter) => self.unroute(&filter, session),
            SessionNote::Wanted(session) => {
                _ = self.online.get(&session).inspect(|online| online.client.close(taken_over()))
            }
            SessionNote::Taken(session) => {
                _ = self.online.remove(&session).inspect(|online| online.client.close(taken_over()))
            }
            SessionNote::Erased(sessions, is_user_gone) => self.close_erased(&sessions, is_user_gone),
            SessionNote::Group(change) => self.groups.handle_note(&self.routes, change, &note)?,
        }
        if unit.leads() && self.groups.is_restless() {
            unit.ask_for_commit();
        }
        Ok(())
    }
}
