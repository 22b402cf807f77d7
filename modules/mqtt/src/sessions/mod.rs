//! Stored sessions, inside the writer. Of one that is offline, only its routing entries are in memory.

mod backlog_sql;
mod backlogs;
mod groups;
mod inspect;
pub mod journal;
mod lifecycle;
mod notes;
pub mod sql;
mod traffic;

pub use backlogs::Cap;
pub use inspect::{LongBacklog, Selection};
pub use lifecycle::{Departure, Opened, Terms};
pub use sql::StoredSubscription;

use crate::client::Client;
use crate::codec::{Fault, Reason};
use crate::filter;
use crate::outbound::{Delivery, Queued, Source};
use async_trait::async_trait;
use backlogs::Backlogs;
use foldhash::HashMap;
use groups::Groups;
use journal::{Key, Record};
use messaging_core::StoreError;
use messaging_core::auth::{Action, Auth, Principal};
use messaging_core::bus::{Entry, Envelope, FilterMap, Interest, Matches, Message, Options, Qos};
use messaging_core::clock::Millis;
use messaging_core::store::{Keeper, Note, Unit};
use notes::{How, NAME, SessionNote};
use parking_lot::RwLock;
use std::sync::Arc;

/// About what one entry costs a commit, in bytes.
const ENTRY_WEIGHT: usize = 256;

/// Whose rights a routing entry has; `None` for a group, whose members each have their own.
type Reader = Option<Arc<Principal>>;

/// The subscriptions at QoS 1 and 2 that have a backlog, keyed by the backlog's id.
#[derive(Default)]
pub struct StoredRoutes(RwLock<FilterMap<Reader>>);

fn may_read(entry: &Entry<Reader>, topic: &str) -> bool {
    entry.value.as_ref().is_none_or(|reader| reader.may(Action::Subscribe, topic))
}

impl Interest for StoredRoutes {
    fn keeps(&self, message: &Message<'_>) -> bool {
        let keeps = |entry: &Entry<Reader>| entry.options.qos > Qos::AtMostOnce && may_read(entry, message.topic);
        message.qos > Qos::AtMostOnce && self.0.read().any(message.topic, keeps)
    }

    fn bytes(&self) -> usize {
        self.0.read().bytes()
    }
}

struct Online {
    client: Arc<Client>,
    /// As it stood when the client connected.
    sent_through: i64,
}

pub struct Sessions {
    auth: Auth,
    routes: Arc<StoredRoutes>,
    cap: Option<Cap>,
    online: HashMap<i64, Online>,
    pub backlogs: Backlogs,
    groups: Groups,
    /// Packet ids of clients' QoS 2 messages that this commit takes (true) or releases (false).
    received: HashMap<(i64, u16), bool>,
}

impl Sessions {
    pub fn new(auth: Auth, routes: Arc<StoredRoutes>, cap: Option<Cap>) -> Self {
        let (online, backlogs, groups, received) = Default::default();
        Sessions { auth, routes, cap, online, backlogs, groups, received }
    }

    pub fn set_cap(&mut self, cap: Option<Cap>) {
        (self.backlogs.cap, self.cap) = (cap.clone(), cap);
    }

    /// Entries that no connected member of their group could read may be readable now.
    pub fn handle_changed_rights(&mut self) {
        self.groups.rewind_all();
    }

    /// Adds or replaces a routing entry of a session, or of a connection that joins a group.
    async fn route(
        &mut self,
        unit: &mut Unit,
        routes: &StoredRoutes,
        filter: &str,
        (id, reader, options): (i64, Arc<Principal>, Options),
    ) -> Result<(), StoreError> {
        // At QoS 0 it keeps nothing, but its options count for a message that another filter keeps.
        let counts = options.qos > Qos::AtMostOnce || options.identifier.is_some() || options.retain_as_published;
        if filter::is_shared(filter) {
            self.groups.join(unit, routes, filter, (id, reader, options)).await?;
        } else if counts && filter::is_keepable(filter) {
            routes.0.write().insert(filter, Entry { key: id, options, value: Some(reader) });
        } else {
            routes.0.write().remove(filter, id);
        }
        Ok(())
    }

    fn unroute(&mut self, filter: &str, id: i64) {
        if filter::is_shared(filter) { self.groups.leave(filter, id) } else { self.routes.0.write().remove(filter, id) }
    }

    /// Builds the new table aside, so that publishers never see a part of it and pass a session by.
    async fn load_routes(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        let routes = StoredRoutes::default();
        sql::groups(&mut unit.db).await?.iter().for_each(|(id, filter)| self.groups.add(&routes, *id, filter));
        let (mut after, mut reader) = ((0, String::new()), None);
        loop {
            let rows = sql::routing_rows(&mut unit.db, (after.0, &after.1)).await?;
            if rows.is_empty() {
                break;
            }
            for row in rows {
                if row.session != after.0 {
                    reader = self
                        .auth
                        .user_by_id(row.user_id)
                        .map(|user| Arc::new(Principal::standing(user, &row.client_id)));
                }
                if let Some(reader) = reader.clone() {
                    self.route(unit, &routes, &row.filter, (row.session, reader, row.options.delivery)).await?;
                    row.credit.inspect(|&credit| self.groups.add_taker(&row.filter, row.session, credit, None));
                }
                after = (row.session, row.filter);
            }
        }
        let _old = std::mem::replace(&mut *self.routes.0.write(), routes.0.into_inner());
        self.groups.rewind_all();
        Ok(())
    }
}

/// Adds an entry to a session's backlog, and offers a copy to its client after the commit.
fn offer_entry(
    unit: &mut Unit,
    backlogs: &mut Backlogs,
    client: Option<&Arc<Client>>,
    key @ (session, id): Key,
    message: &Arc<Envelope>,
    delivery: Delivery,
) {
    match client {
        Some(client) => unit.after_commit(hand_entry(client.clone(), id, message, delivery.clone())),
        None => unit.tell_about(message, NAME, || SessionNote::Entry(session, id, How::of(&delivery))),
    }
    unit.add_weight(ENTRY_WEIGHT);
    backlogs.record(Record::Add(key, message.clone(), delivery));
}

fn hand_entry(client: Arc<Client>, id: i64, message: &Arc<Envelope>, delivery: Delivery) -> impl FnOnce() + use<> {
    let (is_direct, queued) = (id == message.id(), Queued::new(message.clone(), delivery, Source::Backlog(id)));
    move || {
        client.post(|mailbox| {
            // An entry from a group or a replay has an id of its own, and stands in for no live copy.
            if is_direct {
                mailbox.outbound.last_kept = id;
            }
            mailbox.outbound.handle_entry(id, queued);
        });
    }
}

#[async_trait]
impl Keeper for Sessions {
    fn name(&self) -> &'static str {
        NAME
    }

    async fn load(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        // What these clients hold in memory may not be what is on disk.
        for client in self.online.values().map(|online| &online.client).chain(self.groups.takers()) {
            client.close(Fault::new(Reason::UNSPECIFIED_ERROR, "the store failed; connect again"));
        }
        (self.online, self.groups, self.received) = Default::default();
        self.load_routes(unit).await
    }

    async fn resume(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        self.backlogs = Backlogs::replay(unit, self.cap.clone()).await?;
        Ok(())
    }

    fn keep(&mut self, unit: &mut Unit, message: &Arc<Envelope>) {
        let view = message.view();
        if view.qos == Qos::AtMostOnce {
            return;
        }
        let is_own = |entry: &Entry<Reader>| entry.value.as_ref().is_some_and(|r| r.is_same_client(message.sender()));
        let admit = |entry: &Entry<Reader>| may_read(entry, view.topic) && !(entry.options.no_local && is_own(entry));
        let routes = self.routes.0.read();
        let mut matches = Matches::new();
        routes.find(view.topic, admit, &mut matches);
        for (entry, matched) in
            matches.iter().filter(|(entry, matched)| entry.value.is_some() && matched.qos > Qos::AtMostOnce)
        {
            let client = self.online.get(&entry.key).map(|online| &online.client);
            let delivery = Delivery::forwarded(&view, matched);
            offer_entry(unit, &mut self.backlogs, client, (entry.key, message.id()), message, delivery);
        }
        // Groups come second: they may add to a member's backlog under a newer id.
        for (entry, _) in matches.iter().filter(|(entry, _)| entry.value.is_none()) {
            self.groups.keep(unit, &mut self.backlogs, entry.key, message);
        }
    }

    async fn flush(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        if self.groups.dispatch(unit, &mut self.backlogs, &self.routes).await? {
            unit.wake_at::<Self>(unit.now());
        }
        sql::set_received(&mut unit.db, self.received.drain()).await?;
        self.backlogs.flush(unit).await
    }

    async fn handle_deadline(&mut self, unit: &mut Unit) -> Result<Option<Millis>, StoreError> {
        let next = [self.handle_session_deadlines(unit).await?, self.backlogs.handle_deadline(unit).await?];
        Ok(next.into_iter().flatten().min())
    }

    async fn handle_clock_jump(&mut self, unit: &mut Unit, jump: Millis) -> Result<(), StoreError> {
        sql::move_deadlines(&mut unit.db, jump).await
    }

    async fn erase_user(&mut self, unit: &mut Unit, user_id: i64) -> Result<(), StoreError> {
        let sessions = sql::of_user(&mut unit.db, user_id).await?;
        self.erase(unit, &sessions, true).await
    }

    async fn catch_up(&mut self, unit: &mut Unit, note: Note<'_>) -> Result<(), StoreError> {
        self.handle_note(unit, note).await
    }

    async fn handle_roster(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        self.groups.rewind_all();
        self.cut_off_orphans(unit).await
    }
}
