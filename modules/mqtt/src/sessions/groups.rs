//! Shared subscriptions at QoS 1 and 2. The backlog belongs to the group, and its entries are lent to the
//! connected members in turn, as far as each has credit.

use super::backlogs::{Backlogs, Entry};
use super::journal::Record;
use super::{StoredRoutes, offer_entry, sql};
use crate::client::Client;
use crate::filter;
use crate::outbound::{Delivery, Queued, Source};
use compact_str::CompactString;
use foldhash::{HashMap, HashSet};
use messaging_core::StoreError;
use messaging_core::auth::{Action, Principal};
use messaging_core::bus::{self, Envelope, Matched, Options, Qos};
use messaging_core::store::Unit;
use std::collections::VecDeque;
use std::sync::Arc;

/// The most entries, and about the most bytes, that a member holds at once. More would let a slow one hoard.
const MAX_CREDIT: usize = 128;
const MAX_LENT_BYTES: usize = 4 << 20;
const PAGE_ROWS: usize = 256;

struct Member {
    principal: Arc<Principal>,
    options: Options,
}

/// A member that is connected.
struct Taker {
    client: Arc<Client>,
    matched: Matched,
    held: usize,
    held_bytes: usize,
}

impl Taker {
    fn has_credit(&self) -> bool {
        self.held < MAX_CREDIT.min(self.client.window.into()) && self.held_bytes < MAX_LENT_BYTES
    }
}

#[derive(Default)]
struct Group {
    filter: CompactString,
    members: HashMap<i64, Member>,
    /// Whose turn it is comes first.
    takers: VecDeque<Taker>,
    /// Entries up to this id are lent, or readable by no connected member.
    cursor: i64,
    /// The cursor is at the end of the backlog.
    caught_up: bool,
}

struct Loan {
    group: i64,
    member: i64,
    bytes: usize,
    /// It has left the group's backlog for good, and only holds the member's credit.
    moved: bool,
}

#[derive(Default)]
pub struct Groups {
    by_id: HashMap<i64, Group>,
    ids: HashMap<CompactString, i64>,
    /// By entry id.
    loans: HashMap<i64, Loan>,
    /// Groups that may have both entries on disk and a member with credit.
    restless: HashSet<i64>,
}

impl Groups {
    pub fn add(&mut self, routes: &StoredRoutes, id: i64, filter: &str) {
        self.by_id.insert(id, Group { filter: filter.into(), ..Group::default() });
        self.ids.insert(filter.into(), id);
        let options = Options { qos: Qos::ExactlyOnce, ..Options::default() };
        routes.0.write().insert(filter::topics(filter), bus::Entry { key: id, options, value: None });
    }

    /// Makes or updates a member, and the group if it is the first.
    pub async fn join(
        &mut self,
        unit: &mut Unit,
        routes: &StoredRoutes,
        filter: &str,
        (member, principal, options): (i64, Arc<Principal>, Options),
    ) -> Result<(), StoreError> {
        if !self.ids.contains_key(filter) {
            let id = unit.next_id();
            sql::add_group(&mut unit.db, id, filter).await?;
            self.add(routes, id, filter);
        }
        self.by_id.entry(self.ids[filter]).or_default().members.insert(member, Member { principal, options });
        Ok(())
    }

    /// A member is connected.
    pub fn attach(&mut self, filter: &str, client: &Arc<Client>) {
        let Some((id, group)) = self.find(filter) else { return };
        let Some(matched) = group.members.get(&client.member_id()).map(|member| member.options.into()) else { return };
        match group.takers.iter_mut().find(|taker| taker.client.key == client.key) {
            Some(taker) => taker.matched = matched,
            None => group.takers.push_back(Taker { client: client.clone(), matched, held: 0, held_bytes: 0 }),
        }
        self.rewind(id);
    }

    /// A member's connection has ended, so what it had not acknowledged goes to the others.
    pub fn detach(&mut self, member: i64, filters: &[CompactString]) {
        let mut groups: HashSet<_> = filters.iter().filter_map(|filter| self.ids.get(filter).copied()).collect();
        groups.extend(self.loans.extract_if(|_, loan| loan.member == member).map(|(_, loan)| loan.group));
        for id in groups {
            self.by_id.entry(id).and_modify(|group| group.takers.retain(|taker| taker.client.member_id() != member));
            self.rewind(id);
        }
    }

    /// A member is one no more. It may still acknowledge what it holds.
    pub fn leave(&mut self, filter: &str, member: i64) {
        let Some((id, group)) = self.find(filter) else { return };
        group.members.remove(&member);
        group.takers.retain(|taker| taker.client.member_id() != member);
        self.restless.insert(id);
    }

    /// Looks at every backlog anew, as after a change of rights.
    pub fn rewind_all(&mut self) {
        Vec::from_iter(self.by_id.keys().copied()).into_iter().for_each(|id| self.rewind(id));
    }

    fn find(&mut self, filter: &str) -> Option<(i64, &mut Group)> {
        let id = *self.ids.get(filter)?;
        Some((id, self.by_id.get_mut(&id)?))
    }

    fn rewind(&mut self, id: i64) {
        self.by_id.entry(id).and_modify(|group| (group.cursor, group.caught_up) = (0, false));
        self.restless.insert(id);
    }

    pub fn keep(&mut self, unit: &mut Unit, backlogs: &mut Backlogs, id: i64, message: &Arc<Envelope>) {
        let Some(group) = self.by_id.get(&id) else { return };
        let may_read = |principal: &Principal| principal.may(Action::Subscribe, message.topic());
        let waits = |member: &Member| member.options.qos > Qos::AtMostOnce && may_read(&member.principal);
        if !group.members.values().any(waits) && !group.takers.iter().any(|taker| may_read(&taker.client.principal)) {
            return;
        }
        let (entry_id, delivery) = (unit.next_id(), Delivery { qos: message.view().qos, ..Delivery::default() });
        backlogs.record(Record::Add((id, entry_id), message.clone(), delivery));
        if group.caught_up {
            self.lend(unit, backlogs, (id, entry_id), message);
        }
    }

    /// Returns whether the entry was the group's own; if not, it is in the member's backlog.
    pub fn settle(&mut self, backlogs: &mut Backlogs, entry: i64) -> bool {
        let Some(loan) = self.loans.remove(&entry) else { return false };
        let Some(group) = self.by_id.get_mut(&loan.group) else { return !loan.moved };
        if let Some(taker) = group.takers.iter_mut().find(|taker| taker.client.member_id() == loan.member) {
            (taker.held, taker.held_bytes) =
                (taker.held.saturating_sub(1), taker.held_bytes.saturating_sub(loan.bytes));
        }
        if !loan.moved {
            backlogs.record(Record::Remove((loan.group, entry)));
        }
        self.restless.insert(loan.group);
        !loan.moved
    }

    /// Lends an entry to the next member who can take it. False if it has to wait for credit.
    fn lend(
        &mut self,
        unit: &mut Unit,
        backlogs: &mut Backlogs,
        (id, entry): (i64, i64),
        message: &Arc<Envelope>,
    ) -> bool {
        let Some(group) = self.by_id.get_mut(&id) else { return false };
        let may_read = |taker: &Taker| taker.client.principal.may(Action::Subscribe, message.topic());
        let turn = group.takers.iter().position(|taker| taker.has_credit() && may_read(taker));
        if turn.is_none() && (group.takers.is_empty() || group.takers.iter().any(may_read)) {
            group.caught_up = false;
            return false;
        }
        group.cursor = entry;
        let Some(mut taker) = turn.and_then(|turn| group.takers.remove(turn)) else { return true };
        let (client, delivery) = (taker.client.clone(), Delivery::forwarded(&message.view(), &taker.matched));
        (taker.held, taker.held_bytes) = (taker.held + 1, taker.held_bytes + message.size());
        group.takers.push_back(taker);

        // A QoS 2 message may never go to a second member. [MQTT-4.8.2-4], [MQTT-4.8.2-5]
        let moved = delivery.qos == Qos::ExactlyOnce;
        let loan = Loan { group: id, member: client.member_id(), bytes: message.size(), moved };
        if moved {
            backlogs.record(Record::Remove((id, entry)));
        }
        if let Some(session) = client.session().filter(|_| moved) {
            let entry = unit.next_id();
            self.loans.insert(entry, loan);
            offer_entry(unit, backlogs, Some(&client), (session, entry), message, delivery);
        } else {
            self.loans.insert(entry, loan);
            let queued = Queued::new(message.clone(), delivery, Source::Group(entry));
            unit.after_commit(move || client.post(|mailbox| mailbox.outbound.queue(queued)));
        }
        true
    }

    /// Ends the groups that have no member left, and lends a page from disk in each of the others.
    /// Returns whether another round could lend more.
    pub async fn dispatch(
        &mut self,
        unit: &mut Unit,
        backlogs: &mut Backlogs,
        routes: &StoredRoutes,
    ) -> Result<bool, StoreError> {
        for id in std::mem::take(&mut self.restless) {
            let Some(group) = self.by_id.get(&id) else { continue };
            if group.members.is_empty() {
                routes.0.write().remove(filter::topics(&group.filter), id);
                self.ids.remove(&group.filter);
                self.by_id.remove(&id);
                backlogs.record(Record::Discard(id));
                sql::delete_group(&mut unit.db, id).await?;
            } else if !group.caught_up && group.takers.iter().any(Taker::has_credit) {
                let credit: usize = group.takers.iter().map(|taker| MAX_CREDIT.saturating_sub(taker.held)).sum();
                let page = backlogs.page(unit, id, group.cursor, (credit + 1).min(PAGE_ROWS)).await?;
                if self.lend_all(unit, backlogs, id, page.entries) {
                    self.by_id.entry(id).and_modify(|group| group.caught_up = page.is_end);
                    self.restless.extend((!page.is_end).then_some(id));
                }
            }
        }
        Ok(!self.restless.is_empty())
    }

    fn lend_all(&mut self, unit: &mut Unit, backlogs: &mut Backlogs, id: i64, entries: Vec<(i64, Entry)>) -> bool {
        entries.into_iter().all(|(entry, Entry { message, .. })| {
            if self.loans.contains_key(&entry) {
                self.by_id.entry(id).and_modify(|group| group.cursor = entry);
            } else if message.is_expired(unit.now()) {
                backlogs.record(Record::Remove((id, entry)));
            } else {
                return self.lend(unit, backlogs, (id, entry), &message);
            }
            true
        })
    }

    pub fn takers(&self) -> impl Iterator<Item = &Arc<Client>> {
        self.by_id.values().flat_map(|group| &group.takers).map(|taker| &taker.client)
    }
}
