//! How a stored session begins, is resumed, is left and ends.

use super::journal::Record;
use super::sql::{self, SessionRow, StoredSubscription};
use super::{Online, Sessions};
use crate::client::Client;
use crate::codec::{Fault, Reason, Will};
use crate::filter;
use compact_str::CompactString;
use messaging_core::auth::Principal;
use messaging_core::clock::{self, Millis};
use messaging_core::store::Unit;
use messaging_core::{Error, Refusal, StoreError};
use std::sync::Arc;

/// The sessions that one commit expires.
const SLICE: usize = 256;

/// What a session held when its client came back.
pub struct Resumed {
    pub subscriptions: Vec<StoredSubscription>,
    pub received: Vec<u16>,
}

/// How a connection ended.
pub struct Departure {
    /// Seconds.
    pub session_expiry: u32,
    /// The will's delay in seconds, if it is to be published.
    pub will_delay: Option<u32>,
    pub sent_through: i64,
    pub shared_filters: Vec<CompactString>,
}

impl Sessions {
    /// Resumes, discards or creates the client's session, as its CONNECT asks.
    pub async fn open(
        &mut self,
        unit: &mut Unit,
        client: &Arc<Client>,
        (clean_start, expiry): (bool, u32),
        will: Option<&Will>,
    ) -> Result<Option<Resumed>, Error> {
        if !client.principal.is_valid() {
            return Err(Refusal::forbidden("the login was revoked").into());
        }
        let (user_id, now) = (client.principal.user.id, unit.now());
        let mut found = sql::find(&mut unit.db, user_id, client.id()).await?;
        if found.is_none() && expiry > 0 {
            unit.check_room()?;
        }
        // [MQTT-3.1.2-4]
        if let Some(old) = found.take_if(|row| clean_start || row.expires_at.is_some_and(|time| time <= now)) {
            self.end(unit, &[old.id]).await?;
        }
        let (id, sent_through) = match &found {
            Some(row) => (row.id, row.sent_through),
            None if expiry == 0 => return Ok(None),
            None => (unit.next_id(), 0),
        };
        // This also withdraws a will that is waiting out its delay. [MQTT-3.1.3-9]
        sql::connect(&mut unit.db, (id, user_id, client.id()), expiry, will).await?;
        client.session.get_or_init(|| id);
        self.online.insert(id, Online { client: client.clone(), sent_through });
        if found.is_none() {
            return Ok(None);
        }
        self.read_page(unit, client, 0).await?;
        let subscriptions = sql::subscriptions(&mut unit.db, id).await?;
        for subscription in subscriptions.iter().filter(|subscription| filter::is_shared(&subscription.filter)) {
            self.groups.attach(&subscription.filter, client);
        }
        sql::set_received(&mut unit.db, self.received.drain()).await?;
        Ok(Some(Resumed { subscriptions, received: sql::received(&mut unit.db, id).await? }))
    }

    /// Evicts the client's session, or takes a client without one out of its groups.
    pub async fn close(&mut self, unit: &mut Unit, client: &Client, departure: Departure) -> Result<(), StoreError> {
        let Departure { session_expiry, will_delay, sent_through, shared_filters } = departure;
        self.groups.detach(client.member_id(), &shared_filters);
        let Some(id) = client.session() else {
            shared_filters.iter().for_each(|filter| self.groups.leave(filter, client.member_id()));
            return Ok(());
        };
        let Ok((_, before)) = self.attached(client) else { return Ok(()) };
        self.online.remove(&id);
        let expires_at = clock::after_seconds(unit.now(), session_expiry);
        let will_at = will_delay.map(|delay| clock::after_seconds(unit.now(), delay));
        let row = SessionRow { id, expires_at: Some(expires_at), sent_through: sent_through.max(before) };
        sql::disconnect(&mut unit.db, &row, session_expiry, will_at).await?;
        if session_expiry == 0 {
            return self.end(unit, &[id]).await;
        }
        match will_delay {
            Some(0) => self.publish_wills(unit, &[id]).await?,
            _ => will_at.into_iter().for_each(|time| unit.wake_at::<Self>(time)),
        }
        unit.wake_at::<Self>(expires_at);
        Ok(())
    }

    /// Ends sessions. A will that is still waiting goes out now. [MQTT-3.1.2-8]
    pub async fn end(&mut self, unit: &mut Unit, sessions: &[i64]) -> Result<(), StoreError> {
        self.publish_wills(unit, sessions).await?;
        self.erase(unit, sessions, Fault::new(Reason::ADMINISTRATIVE_ACTION, "the session was deleted")).await
    }

    /// Removes sessions with all they hold. Clients that are connected to them are closed with `fault`.
    pub(super) async fn erase(&mut self, unit: &mut Unit, sessions: &[i64], fault: Fault) -> Result<(), StoreError> {
        sql::set_received(&mut unit.db, self.received.drain()).await?;
        for (session, filter) in sql::delete(&mut unit.db, sessions).await? {
            self.unroute(&filter, session);
        }
        for session in sessions {
            self.backlogs.record(Record::Discard(*session));
            self.online.remove(session).inspect(|online| online.client.close(fault.clone()));
        }
        Ok(())
    }

    async fn publish_wills(&mut self, unit: &mut Unit, sessions: &[i64]) -> Result<(), StoreError> {
        for (user_id, client_id, will) in sql::take_wills(&mut unit.db, sessions).await? {
            if let Some(user) = self.auth.user_by_id(user_id) {
                unit.publish(will.publish_as(Arc::new(Principal::standing(user, &client_id)), unit.now()));
            }
        }
        Ok(())
    }

    pub(super) async fn handle_session_deadlines(&mut self, unit: &mut Unit) -> Result<Option<Millis>, StoreError> {
        let now = unit.now();
        let due = sql::with_due_will(&mut unit.db, now, SLICE).await?;
        self.publish_wills(unit, &due).await?;
        let expired = sql::expired(&mut unit.db, now, SLICE).await?;
        self.end(unit, &expired).await?;
        sql::next_deadline(&mut unit.db).await
    }
}
