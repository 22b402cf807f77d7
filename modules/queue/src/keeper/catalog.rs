//! Which queues, mailboxes and topics there are, and who may do what with them.

use super::notes::{NAME, QueueNote};
use super::{Counts, Queue, Queues, sql};
use crate::QueueService;
use crate::address::{Address, Kind};
use crate::config::Name;
use crate::settings::Settings;
use messaging_core::auth::{Action, Principal};
use messaging_core::clock::Millis;
use messaging_core::store::Unit;
use messaging_core::{Error, Module, Refusal, RefusalKind, StoreError};
use std::ops::Bound;
use std::sync::Arc;

pub struct Summary {
    pub queue: Queue,
    pub dead: i64,
    /// When its first job was created.
    pub oldest: Option<Millis>,
}

fn may_see(who: &Principal, address: &Address) -> bool {
    [Action::Subscribe, Action::Manage].into_iter().any(|action| who.may(action, address.topic()))
        // Everybody may send mail, which is no reason to see how much somebody has.
        || (address.kind != Kind::Mailbox && who.may(Action::Publish, address.topic()))
}

impl Queues {
    pub(super) async fn load_catalog(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        sql::queues(&mut unit.db).await?.into_iter().for_each(|queue| self.enter(queue));

        self.service.settings.retain(|address, _| self.shelves.contains_key(address));
        for queue in self.by_shelf.values().filter(|queue| is_named(queue.address.kind)) {
            self.service.settings.insert(queue.address.clone(), queue.settings.clone());
        }
        Ok(())
    }

    pub(super) fn check_all_lifetimes(&mut self, now: Millis) {
        self.lifetime_checks
            .extend(self.by_shelf.values().filter_map(|queue| queue.settings.lifetime.map(|_| (queue.shelf, now))));
    }

    /// Takes a queue out of memory.
    pub(super) fn forget(&mut self, address: &Address) {
        if let Some(shelf) = self.shelves.remove(address) {
            self.by_shelf.remove(&shelf);
            self.named -= usize::from(is_named(address.kind));
        }
    }

    pub(super) fn show_settings(&self, queue: &Queue) -> impl FnOnce() + use<> {
        let (service, address, settings) = (self.service.clone(), queue.address.clone(), queue.settings.clone());
        move || {
            if is_named(address.kind) {
                service.settings.insert(address, settings);
            }
        }
    }

    pub(super) fn show_deletion(&mut self, address: Address) -> impl FnOnce() + use<> {
        let (service, turn_waiters_away) = (self.service.clone(), self.turn_waiters_away(&address));
        move || {
            turn_waiters_away();
            service.settings.remove(&address);
            service.channels.announce(&address, None);
        }
    }

    /// Makes the queues as the configuration declares them.
    pub async fn declare(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        let config = self.service.config.load_full();
        for (Name(address), declared) in &config.queues {
            let (settings, stored) = (declared.settings.clone(), self.get(address).map(|queue| &queue.settings));
            if stored.is_none_or(|stored| **stored != settings) {
                self.save(unit, address, None, settings).await?;
            }
        }
        self.sources = config.sources();
        let interest =
            config.queues.values().any(|declared| !declared.from.is_empty()).then(|| self.sources.clone() as _);
        self.service.context.bus.set_interest(QueueService::NAME, interest);
        Ok(())
    }

    pub(super) fn enter(&mut self, queue: Queue) {
        let is_new = self.shelves.insert(queue.address.clone(), queue.shelf).is_none();
        self.named += usize::from(is_new && is_named(queue.address.kind));
        self.by_shelf.insert(queue.shelf, queue);
    }

    pub(super) fn get(&self, address: &Address) -> Option<&Queue> {
        self.by_shelf.get(self.shelves.get(address)?)
    }

    /// Creates a queue, or gives it these settings. Returns its shelf.
    pub(super) async fn save(
        &mut self,
        unit: &mut Unit,
        address: &Address,
        user_id: Option<i64>,
        settings: Settings,
    ) -> Result<i64, StoreError> {
        let (now, settings) = (unit.now(), Arc::new(settings));
        let queue = match self.get(address) {
            Some(queue) => Queue { settings, changed_at: now, ..queue.clone() },
            None => {
                let (id, address, counts) = (unit.next_id(), address.clone(), Counts::default());
                Queue { id, address, shelf: id, user_id, settings, created_at: now, changed_at: now, counts }
            }
        };
        store(unit, &queue).await?;
        unit.after_commit(self.show_settings(&queue));
        if queue.settings.lifetime.is_some() {
            self.lifetime_checks.insert(queue.shelf, now);
            unit.wake_at::<Self>(now);
        }
        let shelf = queue.shelf;
        self.enter(queue);
        Ok(shelf)
    }

    /// The shelf of something that `who` may do this with. A user's mailbox comes to be when it is first used.
    /// Without `who`, the rights were checked on the bus.
    pub(super) async fn open(
        &mut self,
        unit: &mut Unit,
        who: Option<&Principal>,
        action: Action,
        address: &Address,
    ) -> Result<i64, Error> {
        who.map(|who| self.check(who, action, address)).transpose()?;
        if address.kind != Kind::Mailbox {
            return Ok(*self.shelves.get(address).ok_or_else(|| address.missing())?);
        }
        let owner = self.service.context.auth.user_by_name(address.name()).ok_or_else(|| address.missing())?.id;
        match self.get(address) {
            Some(mailbox) if mailbox.user_id == Some(owner) => return Ok(mailbox.shelf),
            // Mail for a user who was being removed is not for the next one of that name.
            Some(_) => self.drop_queue(unit, address).await?,
            None => (),
        }
        Ok(self.save(unit, address, Some(owner), Settings::for_mailbox()).await?)
    }

    /// The creator of a queue or topic manages it, for as long as they may publish to it.
    pub(super) fn check(&self, who: &Principal, action: Action, address: &Address) -> Result<(), Refusal> {
        let is_creator =
            || self.get(address).is_some_and(|it| is_named(address.kind) && it.user_id == Some(who.user.id));
        let action = if action == Action::Manage && is_creator() && who.may(Action::Publish, address.topic()) {
            Action::Publish
        } else {
            action
        };
        who.check(action, address.topic())
    }

    fn check_not_declared(&self, address: &Address) -> Result<(), Refusal> {
        match self.service.config.load().queues.contains_key(&Name(address.clone())) {
            true => Err(Refusal::conflict(format!("{address} is declared in the configuration; change it there"))),
            false => Ok(()),
        }
    }

    /// Creates a queue or topic, or changes its settings. `change` gets the present ones if it exists.
    /// Returns whether it is new.
    pub async fn configure<E: From<Error>>(
        &mut self,
        unit: &mut Unit,
        who: &Principal,
        address: &Address,
        change: impl FnOnce(Option<&Settings>) -> Result<Settings, E>,
    ) -> Result<bool, E> {
        let present = self.get(address).map(|queue| queue.settings.clone());
        if !who.may(Action::Manage, address.topic()) && (present.is_none() || !may_see(who, address)) {
            who.check(Action::Publish, address.topic()).map_err(Error::from)?;
        }
        let settings = change(present.as_deref())?;
        if present.as_deref() != Some(&settings) {
            self.check_change(unit, who, address, present.as_deref(), &settings).map_err(Error::from)?;
            self.save(unit, address, Some(who.user.id), settings).await.map_err(Error::from)?;
        }
        Ok(present.is_none())
    }

    fn check_change(
        &self,
        unit: &Unit,
        who: &Principal,
        address: &Address,
        present: Option<&Settings>,
        new: &Settings,
    ) -> Result<(), Refusal> {
        let limit = self.service.config.load().max_queues.get() as usize;
        match present {
            Some(_) => self.check(who, Action::Manage, address).and_then(|()| self.check_not_declared(address))?,
            None if self.named >= limit => {
                return Err(Refusal::new(
                    RefusalKind::Full,
                    format!("there are `queue.max_queues`, {limit}, queues and topics"),
                ));
            }
            None => unit.check_room()?,
        }
        match &new.dead_letter_queue {
            Some(name) if present.is_none_or(|present| present.dead_letter_queue != new.dead_letter_queue) => {
                who.check(Action::Publish, Address::new(Kind::Queue, name)?.topic())
            }
            _ => Ok(()),
        }
    }

    pub async fn delete(&mut self, unit: &mut Unit, who: &Principal, address: &Address) -> Result<(), Error> {
        self.open(unit, Some(who), Action::Manage, address).await?;
        self.check_not_declared(address)?;
        self.drop_queue(unit, address).await?;
        Ok(self.drop_queue(unit, &address.dead_letters()).await?)
    }

    pub(super) async fn drop_queue(&mut self, unit: &mut Unit, address: &Address) -> Result<(), StoreError> {
        let Some(queue) = self.clear(unit, address).await? else { return Ok(()) };
        self.forget(address);
        unit.after_commit(self.show_deletion(address.clone()));
        unit.tell(NAME, || QueueNote::Dropped(address.stored()));
        sql::delete_queue(&mut unit.db, queue.id).await
    }

    /// Deletes the jobs of a queue, or those of its dead-letter list, and returns how many there were.
    pub async fn purge(&mut self, unit: &mut Unit, who: &Principal, address: &Address) -> Result<i64, Error> {
        let managed =
            if address.kind == Kind::Dead { &Address::unchecked(Kind::Queue, address.name()) } else { address };
        // Or mail with a long delay could keep a mailbox full against its receiver's will.
        let is_receiver = address.kind == Kind::Mailbox && *who.user.name == *address.name();
        self.open(unit, Some(who), if is_receiver { Action::Subscribe } else { Action::Manage }, managed).await?;
        let Some(old) = self.clear(unit, address).await? else { return Ok(0) };
        let queue = Queue { shelf: unit.next_id(), counts: Counts::default(), ..old.clone() };
        store(unit, &queue).await?;
        self.unwritten.counts.insert(queue.shelf);
        self.enter(queue);
        Ok(old.counts.total())
    }

    /// Takes a queue off its shelf, and leaves what is on that to be deleted.
    async fn clear(&mut self, unit: &mut Unit, address: &Address) -> Result<Option<Queue>, StoreError> {
        let Some(queue) = self.shelves.get(address).and_then(|shelf| self.by_shelf.remove(shelf)) else {
            return Ok(None);
        };
        self.lifetime_checks.remove(&queue.shelf);
        self.leased.retain(|(shelf, _), _| *shelf != queue.shelf);
        if queue.counts.total() > 0 {
            sql::discard(&mut unit.db, queue.shelf).await?;
            unit.wake_at::<Self>(unit.now());
        }
        Ok(Some(queue))
    }

    /// Those of a kind that `who` has a right to, in the order of their names.
    pub fn visible<'a>(
        &'a self,
        who: &'a Principal,
        kind: Kind,
        after: &str,
    ) -> impl Iterator<Item = &'a Queue> + use<'a> {
        let all = self.shelves.range((Bound::Excluded(Address::unchecked(kind, after)), Bound::Unbounded));
        let of_kind = all.take_while(move |(address, _)| address.kind == kind);
        of_kind.filter(move |(address, _)| may_see(who, address)).filter_map(|(_, shelf)| self.by_shelf.get(shelf))
    }

    pub async fn list(
        &mut self,
        unit: &mut Unit,
        who: &Principal,
        kind: Kind,
        after: &str,
        limit: usize,
    ) -> Result<Vec<Summary>, Error> {
        let queues = self.visible(who, kind, after).take(limit).cloned().collect();
        self.summarise(unit, queues).await
    }

    pub async fn describe(&mut self, unit: &mut Unit, who: &Principal, address: &Address) -> Result<Summary, Error> {
        let shelf = self.open(unit, Some(who).filter(|_| !may_see(who, address)), Action::Subscribe, address).await?;
        Ok(self.summarise(unit, vec![self.by_shelf[&shelf].clone()]).await?.remove(0))
    }

    async fn summarise(&mut self, unit: &mut Unit, queues: Vec<Queue>) -> Result<Vec<Summary>, Error> {
        self.write_jobs(unit).await?;
        let filled = queues.iter().filter(|queue| queue.counts.total() > 0).map(|queue| queue.shelf);
        let oldest = sql::oldest(&mut unit.db, Vec::from_iter(filled).into_iter()).await?;
        let summary = |queue: Queue| {
            let dead = self.get(&queue.address.dead_letters()).map_or(0, |list| list.counts.total());
            Summary { dead, oldest: oldest.get(&queue.shelf).copied().flatten(), queue }
        };
        Ok(queues.into_iter().map(summary).collect())
    }

    /// Each queue with its jobs and its dead ones.
    pub fn depths(&self) -> Vec<(Address, i64, i64)> {
        let queues = self.by_shelf.values().filter(|queue| queue.address.kind == Kind::Queue);
        let dead = |queue: &Queue| self.get(&queue.address.dead_letters()).map_or(0, |list| list.counts.total());
        queues.map(|queue| (queue.address.clone(), queue.counts.total(), dead(queue))).collect()
    }

    pub fn totals(&self) -> serde_json::Value {
        let of = |kind| self.by_shelf.values().filter(move |queue| queue.address.kind == kind);
        let jobs = |kind| of(kind).map(|queue| queue.counts.total()).sum::<i64>();
        serde_json::json!({
            "queues": of(Kind::Queue).count(),
            "jobs": jobs(Kind::Queue),
            "leased_jobs": of(Kind::Queue).map(|queue| queue.counts.leased).sum::<i64>(),
            "dead_jobs": jobs(Kind::Dead),
            "mail": jobs(Kind::Mailbox),
            "topics": of(Kind::Posts).count(),
            "posts": jobs(Kind::Posts),
            "warnings": Vec::from_iter((jobs(Kind::Dead) > 0).then(|| format!("{} jobs are dead; see `messagingd queue list`", jobs(Kind::Dead)))),
        })
    }
}

async fn store(unit: &mut Unit, queue: &Queue) -> Result<(), StoreError> {
    let row = sql::save_queue(&mut unit.db, queue).await?;
    unit.tell(NAME, || QueueNote::Saved(row));
    Ok(())
}

/// Whether users create these by name.
fn is_named(kind: Kind) -> bool {
    matches!(kind, Kind::Queue | Kind::Posts)
}
