//! How a stored session begins, is resumed, is left and ends.

use super::journal::Record;
use super::notes::{NAME, SessionNote};
use super::sql::{self, SessionRow, StoredSubscription};
use super::{Online, Sessions};
use crate::client::Client;
use crate::codec::{Fault, Reason, Will};
use crate::filter;
use compact_str::CompactString;
use messaging_core::auth::Principal;
use messaging_core::clock::{self, Millis};
use messaging_core::store::{Unit, Value};
use messaging_core::{Error, Refusal, StoreError};
use std::sync::Arc;

/// The sessions that one commit expires.
const SLICE: usize = 256;

#[derive(Clone, Copy)]
pub struct Terms {
    pub clean_start: bool,
    /// Seconds.
    pub expiry: u32,
    /// The session is taken even from a node that has not put it away.
    pub is_forced: bool,
}

pub enum Opened {
    Fresh,
    /// With what it held.
    Resumed {
        subscriptions: Vec<StoredSubscription>,
        received: Vec<u16>,
    },
    /// Another node has it, and is asked to put it away.
    Elsewhere,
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
    /// Resumes, discards or creates the client's session, as its CONNECT asks. In a cluster every client gets
    /// one, so that its will, its subscriptions and its client id hold on all nodes.
    pub async fn open(
        &mut self,
        unit: &mut Unit,
        client: &Arc<Client>,
        Terms { clean_start, expiry, is_forced }: Terms,
        will: Option<&Will>,
    ) -> Result<Opened, Error> {
        if !client.principal.is_valid() {
            return Err(Refusal::forbidden("the login was revoked").into());
        }
        let (user_id, now) = (client.principal.user.id, unit.now());
        let mut found = sql::find(&mut unit.db, user_id, client.id()).await?;
        if let Some(row) = found.as_ref().filter(|row| row.expires_at.is_none() && unit.is_shared()) {
            if !is_forced && row.node != Some(unit.node()) {
                unit.tell(NAME, || SessionNote::Wanted(row.id));
                return Ok(Opened::Elsewhere);
            }
            self.take_over(unit, row.id).await?;
            found = sql::find(&mut unit.db, user_id, client.id()).await?;
        }
        if found.is_none() && expiry > 0 {
            unit.check_room()?;
        }
        // [MQTT-3.1.2-4]
        if let Some(old) = found.take_if(|row| clean_start || row.expires_at.is_some_and(|time| time <= now)) {
            self.end(unit, &[old.id]).await?;
        }
        let (id, sent_through) = match &found {
            Some(row) => (row.id, row.sent_through),
            None if expiry == 0 && !unit.is_shared() => return Ok(Opened::Fresh),
            None => (unit.next_id(), 0),
        };
        // This also withdraws a will that is waiting out its delay. [MQTT-3.1.3-9]
        let place = (unit.is_shared().then(|| unit.node()), client.window);
        sql::connect(&mut unit.db, (id, user_id, client.id()), expiry, will, place).await?;
        client.session.get_or_init(|| id);
        self.online.insert(id, Online { client: client.clone(), sent_through });
        if found.is_none() {
            return Ok(Opened::Fresh);
        }
        self.read_page(unit, client, 0).await?;
        let subscriptions = sql::subscriptions(&mut unit.db, id).await?;
        for subscription in subscriptions.iter().filter(|subscription| filter::is_shared(&subscription.filter)) {
            self.groups.attach(unit, &subscription.filter, client);
        }
        sql::set_received(&mut unit.db, self.received.drain()).await?;
        Ok(Opened::Resumed { subscriptions, received: sql::received(&mut unit.db, id).await? })
    }

    /// Does for a session what its node should have, had its connection been lost now.
    async fn take_over(&mut self, unit: &mut Unit, session: i64) -> Result<(), StoreError> {
        let moment = (unit.now(), unit.last_id());
        unit.tell(NAME, || SessionNote::Taken(session));
        self.groups.detach(unit, &[session]);
        if sql::cut_off(&mut unit.db, moment, session).await?.is_some_and(|time| time <= moment.0) {
            self.publish_wills(unit, &[session]).await?;
        }
        Ok(())
    }

    /// For the sessions of a daemon that has crashed, or of nodes that have left.
    pub(super) async fn cut_off_orphans(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        let (moment, nodes) = ((unit.now(), unit.last_id()), Value::ids(unit.nodes()));
        let orphans = sql::cut_off_all(&mut unit.db, moment, nodes).await?;

        if !orphans.is_empty() {
            self.groups.detach(unit, &orphans);
        }
        Ok(())
    }

    /// Evicts the client's session, or takes a client without one out of its groups.
    pub async fn close(&mut self, unit: &mut Unit, client: &Client, departure: Departure) -> Result<(), StoreError> {
        let Departure { session_expiry, will_delay, sent_through, shared_filters } = departure;
        let Some(id) = client.session() else {
            self.groups.detach(unit, &[client.member_id()]);
            shared_filters.iter().for_each(|filter| self.groups.leave(filter, client.member_id()));
            return Ok(());
        };
        let Ok((_, before)) = self.attached(client) else { return Ok(()) };
        self.online.remove(&id);
        self.groups.detach(unit, &[id]);
        if session_expiry == 0 && will_delay.is_none() {
            return self.erase(unit, &[id], false).await;
        }
        let expires_at = clock::after_seconds(unit.now(), session_expiry);
        let will_at = will_delay.map(|delay| clock::after_seconds(unit.now(), delay));
        let row = SessionRow { id, expires_at: Some(expires_at), sent_through: sent_through.max(before), node: None };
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
        self.erase(unit, sessions, false).await
    }

    /// Removes sessions with all they hold.
    pub(super) async fn erase(
        &mut self,
        unit: &mut Unit,
        sessions: &[i64],
        is_user_gone: bool,
    ) -> Result<(), StoreError> {
        if sessions.is_empty() {
            return Ok(());
        }
        sql::set_received(&mut unit.db, self.received.drain()).await?;
        self.groups.detach(unit, sessions);
        for (session, filter) in sql::delete(&mut unit.db, sessions).await? {
            self.unroute(&filter, session);
            unit.tell(NAME, || SessionNote::Unrouted(session, filter));
        }
        sessions.iter().for_each(|session| self.backlogs.record(Record::Discard(*session)));
        unit.tell(NAME, || SessionNote::Erased(sessions.into(), is_user_gone));
        self.close_erased(sessions, is_user_gone);
        Ok(())
    }

    pub(super) fn close_erased(&mut self, sessions: &[i64], is_user_gone: bool) {
        for online in sessions.iter().filter_map(|session| self.online.remove(session)) {
            online.client.close(match is_user_gone {
                true => Fault::new(Reason::NOT_AUTHORIZED, "the user was removed"),
                false => Fault::new(Reason::ADMINISTRATIVE_ACTION, "the session was deleted"),
            });
        }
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
