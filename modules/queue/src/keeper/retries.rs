//! What becomes of a job whose attempt failed: another attempt, or the dead-letter list, and the way back from there.

use super::sql::{self, Cause};
use super::{Queues, SLICE};
use crate::address::{Address, Kind};
use crate::job::{Head, State};
use crate::settings::Settings;
use messaging_core::auth::{Action, Principal};
use messaging_core::bus::{Envelope, Message, Qos};
use messaging_core::clock::Millis;
use messaging_core::store::Unit;
use messaging_core::{Error, Refusal, StoreError};
use std::collections::BTreeMap;

pub enum Failure<'a> {
    /// The worker gave it back: for this long, or else for the queue's backoff.
    Released {
        delay: Option<Millis>,
        error: Option<&'a str>,
    },
    LeaseEnded,
    Vanished,
}

impl Queues {
    pub async fn fail(
        &mut self,
        unit: &mut Unit,
        shelf: i64,
        heads: Vec<Head>,
        failure: Failure<'_>,
    ) -> Result<(), StoreError> {
        // Its queue was purged or deleted.
        let Some(settings) = self.by_shelf.get(&shelf).map(|queue| queue.settings.clone()) else {
            return sql::delete(&mut unit.db, shelf, &heads).await;
        };
        let (dead, alive) =
            heads.into_iter().partition(|head| settings.max_attempts.is_some_and(|max| head.attempts >= max));
        let error = match failure {
            Failure::Released { error, .. } => error.unwrap_or("its worker released it"),
            Failure::LeaseEnded => "its lease ended",
            Failure::Vanished => "its worker's connection ended",
        };
        self.bury(unit, shelf, dead, error).await?;
        self.requeue(unit, shelf, alive, |head| match failure {
            Failure::Released { delay, .. } => delay.unwrap_or_else(|| settings.backoff_after(head.attempts)),
            // The lease was a wait already.
            Failure::LeaseEnded => settings.backoff_after(head.attempts) - settings.lease,
            Failure::Vanished => 0,
        })
        .await
    }

    async fn bury(&mut self, unit: &mut Unit, shelf: i64, heads: Vec<Head>, error: &str) -> Result<(), StoreError> {
        if heads.is_empty() {
            return Ok(());
        }
        let (address, settings) = (self.by_shelf[&shelf].address.clone(), &self.by_shelf[&shelf].settings);
        let other = settings.dead_letter_queue.as_ref().map(|name| Address::unchecked(Kind::Queue, name));
        let target = match other.into_iter().chain([address.dead_letters()]).find_map(|target| self.get(&target)) {
            Some(target) => target.shelf,
            None => self.save(unit, &address.dead_letters(), None, Settings::default()).await?,
        };
        let topic = address.death_topic();
        for head in &heads {
            let event =
                serde_json::json!({"queue": address.name(), "id": head.id, "attempts": head.attempts, "error": error});
            unit.emit(Envelope::new(Message::new(&topic, event.to_string().as_bytes(), Qos::AtLeastOnce), None));
        }
        tracing::warn!(queue = ?address.name(), jobs = heads.len(), ?error, "jobs have used up their attempts");
        self.relocate(unit, (shelf, target), heads, Cause::Death { source: address.name(), error }).await
    }

    /// Moves jobs to the end of a queue, or to their id's place in a dead-letter list.
    async fn relocate(
        &mut self,
        unit: &mut Unit,
        (from, to): (i64, i64),
        mut heads: Vec<Head>,
        cause: Cause<'_>,
    ) -> Result<(), StoreError> {
        // Or a run that is being gathered could reach across the positions given out here.
        self.write_jobs(unit).await?;
        heads.sort_unstable_by_key(|head| head.position);
        let (is_list, mut moves) = (self.by_shelf[&to].address.kind == Kind::Dead, Vec::new());
        for old in heads {
            let (position, state) =
                if is_list { (old.id, State::Parked) } else { (unit.next_id(), old.waiting_state()) };
            let attempts = if matches!(cause, Cause::Revival(_)) { 0 } else { old.attempts };
            let new = Head { position, state, attempts, run: None, ..old.clone() };
            self.count(from, &old, -1);
            self.count(to, &new, 1);
            moves.push((old, new));
        }
        self.watch_lifetime(unit, to, unit.now());
        sql::relocate(&mut unit.db, (from, to), &moves, &cause).await
    }

    /// Sends dead jobs back with their attempts reset: those with these ids, or else a slice of those
    /// `after` an id. Returns how many, and the id to go on after if there may be more.
    pub async fn redrive(
        &mut self,
        unit: &mut Unit,
        who: &Principal,
        address: &Address,
        ids: Option<&[i64]>,
        after: i64,
    ) -> Result<(usize, Option<i64>), Error> {
        let shelf = self.open(unit, Some(who), Action::Manage, address).await?;
        // No job is on the shelf 0.
        let list = self.get(&address.dead_letters()).map_or(0, |list| list.shelf);
        let heads = match ids {
            Some(ids) => sql::at(&mut unit.db, list, ids.iter().copied()).await?,
            None => sql::first(&mut unit.db, list, after, SLICE).await?,
        };
        if let Some(id) =
            ids.into_iter().flatten().find(|&&id| heads.binary_search_by_key(&id, |head| head.id).is_err())
        {
            return Err(Refusal::not_found(format!("{address} has no dead job {id}")).into());
        }
        let outcome = (heads.len(), heads.get(SLICE - 1).map(|last| last.id));
        self.relocate(unit, (list, shelf), heads, Cause::Revival(unit.now())).await?;
        Ok(outcome)
    }

    /// Moves a slice of the jobs in a range of positions out of a queue that takes others' dead ones: to `target`, or
    /// each to where it came from. Returns how many, and the last position that was looked at.
    pub async fn move_out(
        &mut self,
        unit: &mut Unit,
        who: &Principal,
        (address, target): (&Address, Option<&Address>),
        (after, through): (i64, i64),
    ) -> Result<(usize, Option<i64>), Error> {
        let shelf = self.open(unit, Some(who), Action::Manage, address).await?;
        self.write_jobs(unit).await?;
        let mut found = sql::first(&mut unit.db, shelf, after, SLICE).await?;
        found.retain(|head| head.position <= through);
        let (last, mut by_target) = (found.last().map(|head| head.position), BTreeMap::<_, Vec<_>>::new());
        for head in found.into_iter().filter(|head| head.state != State::Leased) {
            if let Some(target) =
                target.cloned().or(head.source.as_ref().map(|name| Address::unchecked(Kind::Queue, name)))
            {
                by_target.entry(target).or_default().push(head);
            }
        }
        let mut moves = Vec::new();
        for (target, heads) in by_target {
            moves.push((self.open(unit, Some(who), Action::Publish, &target).await?, heads));
        }
        let mut count = 0;
        for (target, heads) in moves {
            count += heads.len();
            self.relocate(unit, (shelf, target), heads, Cause::Revival(unit.now())).await?;
        }
        Ok((count, last))
    }
}
