//! Shared subscriptions at QoS 1 and 2. The backlog belongs to the group, and its entries are lent to the
//! connected members in turn, as far as each has credit.
//!
//! In a cluster every node knows the members and the loans, and the one that leads lends.

use super::backlogs::{Backlogs, Entry};
use super::journal::Record;
use super::notes::{How, NAME, SessionNote};
use super::{StoredRoutes, offer_entry, sql};
use crate::client::Client;
use crate::filter;
use crate::outbound::{Delivery, Queued, Source};
use compact_str::CompactString;
use foldhash::{HashMap, HashSet};
use messaging_core::StoreError;
use messaging_core::auth::{Action, Principal};
use messaging_core::bus::{self, Envelope, Matched, Options, Qos};
use messaging_core::store::{Note, Unit};
use serde::{Deserialize, Serialize};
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
    member: i64,
    principal: Arc<Principal>,
    window: u16,
    /// `None` on another node.
    client: Option<Arc<Client>>,
    matched: Matched,
    held: usize,
    held_bytes: usize,
}

impl Taker {
    fn has_credit(&self) -> bool {
        self.held < MAX_CREDIT.min(self.window.into()) && self.held_bytes < MAX_LENT_BYTES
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

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Loan {
    group: i64,
    member: i64,
    bytes: usize,
    /// It has left the group's backlog for good, and only holds the member's credit.
    moved: bool,
}

#[derive(Serialize, Deserialize)]
pub enum GroupNote {
    Added(i64, String),
    Ended(i64),
    /// A filter, a member and its window.
    Attached(String, i64, u16),
    Detached(Vec<i64>),
    /// Their backlogs have new entries.
    Filled(Vec<i64>),
    /// With the entry's id, about its message.
    Lent(i64, Loan, How),
    Settled(Vec<i64>),
}

fn tell(unit: &mut Unit, note: impl FnOnce() -> GroupNote) {
    unit.tell(NAME, || SessionNote::Group(note()));
}

#[derive(Default)]
pub struct Groups {
    by_id: HashMap<i64, Group>,
    ids: HashMap<CompactString, i64>,
    /// By entry id.
    loans: HashMap<i64, Loan>,
    /// Groups that may have both entries on disk and a member with credit.
    restless: HashSet<i64>,
    /// Members that are takers, or may have loans.
    attached: HashSet<i64>,
    /// For the notes of this commit.
    filled: HashSet<i64>,
    settled: Vec<i64>,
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
            tell(unit, || GroupNote::Added(id, filter.into()));
        }
        self.by_id.entry(self.ids[filter]).or_default().members.insert(member, Member { principal, options });
        Ok(())
    }

    /// A member is connected.
    pub fn attach(&mut self, unit: &mut Unit, filter: &str, client: &Arc<Client>) {
        tell(unit, || GroupNote::Attached(filter.into(), client.member_id(), client.window));
        self.add_taker(filter, client.member_id(), client.window, Some(client.clone()));
    }

    pub fn add_taker(&mut self, filter: &str, member: i64, window: u16, client: Option<Arc<Client>>) {
        let Some((id, group)) = self.find(filter) else { return };
        let Some(Member { principal, options }) = group.members.get(&member) else { return };
        let (principal, matched) =
            (client.as_ref().map_or(principal, |client| &client.principal).clone(), (*options).into());
        match group.takers.iter_mut().find(|taker| taker.member == member) {
            Some(taker) => taker.matched = matched,
            None => {
                group.takers.push_back(Taker { member, principal, window, client, matched, held: 0, held_bytes: 0 })
            }
        }
        self.attached.insert(member);
        self.rewind(id);
    }

    /// Members' connections have ended, so what they had not acknowledged goes to the others.
    pub fn detach(&mut self, unit: &mut Unit, members: &[i64]) {
        self.remove_takers(members);
        tell(unit, || GroupNote::Detached(members.into()));
    }

    fn remove_takers(&mut self, members: &[i64]) {
        let members = HashSet::from_iter(members.iter().copied().filter(|member| self.attached.remove(member)));
        if members.is_empty() {
            return;
        }
        let mut groups = HashSet::from_iter(
            self.loans.extract_if(|_, loan| members.contains(&loan.member)).map(|(_, loan)| loan.group),
        );
        for (id, group) in &mut self.by_id {
            let before = group.takers.len();
            group.takers.retain(|taker| !members.contains(&taker.member));
            groups.extend((group.takers.len() < before).then_some(id));
        }
        groups.into_iter().for_each(|id| self.rewind(id));
    }

    /// A member is one no more. It may still acknowledge what it holds.
    pub fn leave(&mut self, filter: &str, member: i64) {
        let Some((id, group)) = self.find(filter) else { return };
        group.members.remove(&member);
        group.takers.retain(|taker| taker.member != member);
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
        if !group.members.values().any(waits) && !group.takers.iter().any(|taker| may_read(&taker.principal)) {
            return;
        }
        let (entry_id, delivery) = (unit.next_id(), Delivery { qos: message.view().qos, ..Delivery::default() });
        backlogs.record(Record::Add((id, entry_id), message.clone(), delivery));
        if !unit.leads() {
            self.filled.insert(id);
        } else if group.caught_up {
            self.lend(unit, backlogs, (id, entry_id), message);
        }
    }

    /// Returns whether the entry was the group's own; if not, it is in the member's backlog.
    pub fn settle(&mut self, backlogs: &mut Backlogs, entry: i64) -> bool {
        let Some(loan) = self.end_loan(entry) else { return false };
        if !loan.moved && self.by_id.contains_key(&loan.group) {
            backlogs.record(Record::Remove((loan.group, entry)));
        }
        self.settled.push(entry);
        !loan.moved
    }

    fn taker_of(&mut self, loan: &Loan) -> Option<&mut Taker> {
        self.by_id.get_mut(&loan.group)?.takers.iter_mut().find(|taker| taker.member == loan.member)
    }

    /// Returns the member's client, if it is on this node.
    fn begin_loan(&mut self, entry: i64, loan: Loan) -> Option<Arc<Client>> {
        self.loans.insert(entry, loan);
        let taker = self.taker_of(&loan)?;
        (taker.held, taker.held_bytes) = (taker.held + 1, taker.held_bytes + loan.bytes);
        taker.client.clone()
    }

    fn end_loan(&mut self, entry: i64) -> Option<Loan> {
        let loan = self.loans.remove(&entry)?;
        if let Some(taker) = self.taker_of(&loan) {
            (taker.held, taker.held_bytes) =
                (taker.held.saturating_sub(1), taker.held_bytes.saturating_sub(loan.bytes));
        }
        self.restless.insert(loan.group);
        Some(loan)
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
        let may_read = |taker: &Taker| taker.principal.may(Action::Subscribe, message.topic());
        let turn = group.takers.iter().position(|taker| taker.has_credit() && may_read(taker));
        if turn.is_none() && (group.takers.is_empty() || group.takers.iter().any(may_read)) {
            group.caught_up = false;
            return false;
        }
        group.cursor = entry;
        let Some(taker) = turn.and_then(|turn| group.takers.remove(turn)) else { return true };
        let (member, delivery) = (taker.member, Delivery::forwarded(&message.view(), &taker.matched));
        group.takers.push_back(taker);

        // A QoS 2 message may never go to a second member. [MQTT-4.8.2-4], [MQTT-4.8.2-5]
        let moved = delivery.qos == Qos::ExactlyOnce;
        let loan = Loan { group: id, member, bytes: message.size(), moved };
        if moved {
            backlogs.record(Record::Remove((id, entry)));
        }
        let has_session = member > 0;
        let entry = if moved && has_session { unit.next_id() } else { entry };
        let client = self.begin_loan(entry, loan);
        unit.tell_about(message, NAME, || SessionNote::Group(GroupNote::Lent(entry, loan, How::of(&delivery))));
        if moved && has_session {
            offer_entry(unit, backlogs, client.as_ref(), (member, entry), message, delivery);
        } else if let Some(client) = client {
            unit.after_commit(hand_loan(client, entry, message, delivery));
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
        let (filled, settled) = (Vec::from_iter(self.filled.drain()), std::mem::take(&mut self.settled));
        if !filled.is_empty() {
            tell(unit, || GroupNote::Filled(filled));
        }
        if !settled.is_empty() {
            tell(unit, || GroupNote::Settled(settled));
        }
        if !unit.leads() {
            self.restless.clear();
        }
        for id in std::mem::take(&mut self.restless) {
            let Some(group) = self.by_id.get(&id) else { continue };
            if group.members.is_empty() {
                self.remove(routes, id);
                tell(unit, || GroupNote::Ended(id));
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
        Ok(self.is_restless())
    }

    pub fn is_restless(&self) -> bool {
        !self.restless.is_empty()
    }

    fn remove(&mut self, routes: &StoredRoutes, id: i64) {
        if let Some(group) = self.by_id.remove(&id) {
            routes.0.write().remove(filter::topics(&group.filter), id);
            self.ids.remove(&group.filter);
        }
    }

    pub fn handle_note(&mut self, routes: &StoredRoutes, change: GroupNote, note: &Note<'_>) -> Result<(), StoreError> {
        match change {
            GroupNote::Added(id, filter) => self.add(routes, id, &filter),
            GroupNote::Ended(id) => self.remove(routes, id),
            GroupNote::Attached(filter, member, window) => self.add_taker(&filter, member, window, None),
            GroupNote::Detached(members) => self.remove_takers(&members),
            GroupNote::Filled(ids) => {
                for id in ids {
                    self.by_id.entry(id).and_modify(|group| group.caught_up = false);
                    self.restless.insert(id);
                }
            }
            GroupNote::Lent(entry, loan, how) => {
                if let Some(client) = self.begin_loan(entry, loan).filter(|_| !loan.moved) {
                    hand_loan(client, entry, note.message()?, how.delivery()?)();
                }
            }
            GroupNote::Settled(entries) => entries.into_iter().for_each(|entry| _ = self.end_loan(entry)),
        }
        Ok(())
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
        self.by_id.values().flat_map(|group| &group.takers).filter_map(|taker| taker.client.as_ref())
    }
}

fn hand_loan(client: Arc<Client>, entry: i64, message: &Arc<Envelope>, delivery: Delivery) -> impl FnOnce() + use<> {
    let queued = Queued::new(message.clone(), delivery, Source::Group(entry));
    move || client.post(|mailbox| mailbox.outbound.queue(queued))
}
