//! What a connected client does with its stored session.

use super::backlogs::Entry;
use super::journal::Record;
use super::notes::{NAME, SessionNote};
use super::sql::{self, StoredSubscription};
use super::{Sessions, offer_entry};
use crate::client::Client;
use crate::filter;
use crate::outbound::{Delivery, History, Queued, Source};
use compact_str::CompactString;
use messaging_core::auth::{Action, Principal};
use messaging_core::bus::{Envelope, Qos};
use messaging_core::store::Unit;
use messaging_core::{Error, Refusal};
use std::sync::Arc;

const PAGE_ROWS: usize = 1024;

impl Sessions {
    /// The client's stored session if it has one; refused if that was deleted or reloaded under the client.
    pub fn session_of(&self, client: &Client) -> Result<Option<i64>, Refusal> {
        client.session().map(|_| Ok(self.attached(client)?.0)).transpose()
    }

    /// The client's session and its `sent_through`.
    pub(super) fn attached(&self, client: &Client) -> Result<(i64, i64), Refusal> {
        let online = client.session().and_then(|id| Some((id, self.online.get(&id)?)));
        let own = online.filter(|(_, online)| online.client.key == client.key);
        own.map(|(id, online)| (id, online.sent_through)).ok_or_else(|| Refusal::conflict("the session is gone"))
    }

    /// Each filter comes once, with its new subscription or with `None` to remove it.
    pub async fn change_subscriptions(
        &mut self,
        unit: &mut Unit,
        client: &Arc<Client>,
        changes: impl Iterator<Item = (CompactString, Option<StoredSubscription>)>,
    ) -> Result<(), Error> {
        let session = self.session_of(client)?;
        let reader = Arc::new(Principal::standing(client.principal.user.clone(), client.id()));
        let (id, routes, mut added, mut removed) = (client.member_id(), self.routes.clone(), Vec::new(), Vec::new());
        for (filter, subscription) in changes {
            let Some(subscription) = subscription else {
                self.unroute(&filter, id);
                unit.tell(NAME, || SessionNote::Unrouted(id, filter.to_string()));
                removed.push(filter);
                continue;
            };
            self.route(unit, &routes, &filter, (id, reader.clone(), subscription.options.delivery)).await?;
            unit.tell(NAME, || SessionNote::Routed {
                session: id,
                user_id: reader.user.id,
                client_id: client.id().into(),
                filter: filter.to_string(),
                options: subscription.options.to_byte(),
                identifier: subscription.options.delivery.identifier.map(|number| number.get().into()),
            });
            if filter::is_shared(&filter) {
                self.groups.attach(unit, &filter, client);
            }
            added.push(subscription);
        }
        if session.is_some() {
            sql::unsubscribe(&mut unit.db, id, &removed).await?;
            sql::subscribe(&mut unit.db, id, added).await?;
        }
        Ok(())
    }

    /// Gives the client the next entries of its backlog, after the commit.
    pub async fn read_page(&mut self, unit: &mut Unit, client: &Arc<Client>, after: i64) -> Result<(), Error> {
        let (session, sent_through) = self.attached(client)?;
        let page = self.backlogs.page(unit, session, after, PAGE_ROWS).await?;
        let (last, mut entries) = (page.entries.last().map_or(after, |(id, _)| *id), Vec::new());
        // A revoked token takes no right from the user, and must not cost them their messages.
        let reader = Principal::standing(client.principal.user.clone(), client.id());
        for (id, Entry { message, delivery, released }) in page.entries {
            let history = match (released, id <= sent_through, reader.may(Action::Subscribe, message.topic())) {
                (true, ..) => History::Released,
                (false, false, true) => History::New,
                (false, true, true) => History::Sent,
                // The client may have it already, and then waits for its packet id to be released.
                (false, true, false) if delivery.qos == Qos::ExactlyOnce => History::Released,
                (false, _, false) => {
                    self.settle(Some(session), id);
                    continue;
                }
            };
            entries.push(Queued { message, delivery, source: Source::Backlog(id), history });
        }
        let client = client.clone();
        unit.after_commit(move || client.post(|mailbox| mailbox.outbound.handle_page(entries, last, page.is_end)));
        Ok(())
    }

    /// An entry needs no more sending. `session` is the backlog it is in, unless a group lent it.
    pub fn settle(&mut self, session: Option<i64>, entry: i64) {
        if !self.groups.settle(&mut self.backlogs, entry) {
            session.into_iter().for_each(|session| self.backlogs.record(Record::Remove((session, entry))));
        }
    }

    /// The client has a QoS 2 entry, which must never be sent again.
    pub fn release(&mut self, session: i64, entry: i64) {
        self.backlogs.record(Record::Release((session, entry)));
    }

    /// Remembers or forgets the packet id of a QoS 2 message from the client.
    pub fn set_received(&mut self, session: i64, packet_id: u16, is_held: bool) {
        self.received.insert((session, packet_id), is_held);
    }

    /// Puts a retained message in the backlog of a connected session.
    pub fn add_retained(&mut self, unit: &mut Unit, session: i64, message: Envelope, delivery: Delivery) {
        let (message, id) = (Arc::new(message.with_id(unit.next_id())), unit.next_id());
        let client = self.online.get(&session).map(|online| &online.client);
        offer_entry(unit, &mut self.backlogs, client, (session, id), &message, delivery);
    }
}
