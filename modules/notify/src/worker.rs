//! The second stage: one task for each notifier sends its deliveries, so that none waits for another.

use crate::Notifications;
use crate::keeper::{Outcome, Pipeline};
use crate::notifiers::{Addressee, Channel, Failure, Letter};
use crate::preferences::Decision;
use crate::record::Record;
use crate::resolver::Offer;
use crate::sql::{self, Delivery};
use foldhash::{HashMap, HashSet};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use messaging_core::clock::{self, Millis};
use messaging_core::{Refusal, StoreError};
use std::collections::VecDeque;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Notify;

const BATCH: usize = 128;
/// Deadlines are wall-clock times and sleep is not.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);
/// Where users give their own address, one of them has this many deliveries under way at most. If none of those has
/// ended for a while, their others are put off, so that they do not fill every batch.
const AT_ONCE_FOR_ONE: usize = 2;
const SLOW_AFTER: Millis = 1000;
const PUT_OFF_FOR: Millis = 20_000;
const PAUSE_AFTER_STORE_ERROR: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Work {
    ready: VecDeque<(Delivery, Option<Arc<Record>>)>,
    /// Those that are ready or under way, and so are still due on disk.
    taken: HashSet<i64>,
    /// By user: how many are under way, and when the last was begun.
    busy: HashMap<i64, (usize, Millis)>,
    /// When to read again.
    next_look: Option<Millis>,
    /// The [`Notifications::turn_to_send`] that they were read in.
    turn: Option<i64>,
}

impl Work {
    async fn read(&mut self, service: &Notifications, notifier: &str) -> Result<(), StoreError> {
        let (db, now, limit) = (&mut service.context.store.read().await?, clock::now(), BATCH + self.taken.len());
        let mut due = sql::next_deliveries(db, notifier, limit).await?;
        let later = due.iter().filter_map(|delivery| delivery.due_at).find(|&time| time > now);
        let next_look = later.or((due.len() == limit).then_some(now));
        due.retain(|delivery| delivery.due_at <= Some(now) && !self.taken.contains(&delivery.id));
        let records = sql::records(db, due.iter().map(|delivery| delivery.event_id)).await?;
        for delivery in due {
            self.taken.insert(delivery.id);
            let record = records.get(&delivery.event_id).cloned();
            self.ready.push_back((delivery, record));
        }
        self.next_look = next_look;
        Ok(())
    }

    /// The next to begin, and the time to put it off to instead.
    fn take_next(&mut self, is_fair: bool) -> Option<(Delivery, Option<Arc<Record>>, Option<Millis>)> {
        let (now, busy) = (clock::now(), &self.busy);
        let blocked_since = |user: i64| {
            busy.get(&user).filter(|(count, _)| is_fair && *count >= AT_ONCE_FOR_ONE).map(|(_, time)| *time)
        };
        let index = self
            .ready
            .iter()
            .position(|(it, _)| blocked_since(it.user_id).is_none_or(|time| now - time >= SLOW_AFTER))?;
        let (delivery, record) = self.ready.remove(index)?;
        let put_off = blocked_since(delivery.user_id).map(|_| now + PUT_OFF_FOR);
        let (count, began_at) = self.busy.entry(delivery.user_id).or_default();
        (*count, *began_at) = (*count + 1, if put_off.is_some() { *began_at } else { now });
        Some((delivery, record, put_off))
    }

    fn finish(&mut self, Ended { id, user_id, due_again }: Ended) {
        self.taken.remove(&id);
        self.busy.entry(user_id).and_modify(|(count, _)| *count -= 1);
        self.busy.retain(|_, (count, _)| *count > 0);
        due_again.into_iter().for_each(|time| self.look_by(time));
    }

    fn look_by(&mut self, time: Millis) {
        self.next_look = Some(self.next_look.map_or(time, |planned| planned.min(time)));
    }
}

struct Ended {
    id: i64,
    user_id: i64,
    due_again: Option<Millis>,
}

pub async fn run(service: Arc<Notifications>, notifier: String, bell: Arc<Notify>) {
    let (mut work, mut under_way) = (Work::default(), FuturesUnordered::new());
    loop {
        let traits =
            |channel: &Channel| (channel.notifier.at_once(), channel.notifier.addressee() == Addressee::OwnAddress);
        let (at_once, is_fair) = service.config.load().book.channels.get(&notifier).map_or((BATCH, false), traits);
        let turn = service.turn_to_send();
        if std::mem::replace(&mut work.turn, turn) != turn {
            work.ready.drain(..).for_each(|(delivery, _)| _ = work.taken.remove(&delivery.id));
            work.look_by(0);
        }
        if turn.is_none() && work.next_look.is_some() {
            work.next_look = Some(clock::after(clock::now(), PAUSE_AFTER_STORE_ERROR));
        }
        let may_read = work.ready.is_empty() && under_way.len() < at_once;
        if may_read
            && work.next_look.is_some_and(|time| time <= clock::now())
            && work.read(&service, &notifier).await.is_err()
        {
            work.next_look = Some(clock::after(clock::now(), PAUSE_AFTER_STORE_ERROR));
        }
        while under_way.len() < at_once
            && let Some((delivery, record, put_off)) = work.take_next(is_fair)
        {
            under_way.push(deliver(&service, delivery, record, put_off, turn));
        }
        let wake_at = if work.ready.is_empty() { work.next_look } else { Some(clock::now() + SLOW_AFTER) };
        let pause = wake_at.filter(|_| under_way.len() < at_once).map(|time| clock::until(time).min(LONGEST_SLEEP));
        tokio::select! {
            biased;
            Some(first) = under_way.next() => {
                let others = std::iter::from_fn(|| under_way.next().now_or_never().flatten());
                [first].into_iter().chain(others).for_each(|ended| work.finish(ended));
            }
            () = bell.notified() => work.look_by(0),
            () = tokio::time::sleep(pause.unwrap_or_default()), if pause.is_some() => (),
        }
    }
}

/// Makes one attempt and records it.
async fn deliver(
    service: &Notifications,
    delivery: Delivery,
    record: Option<Arc<Record>>,
    put_off: Option<Millis>,
    turn: Option<i64>,
) -> Ended {
    let outcome = match (record, put_off) {
        (None, _) => Ok(Outcome::Skipped("its event is gone")),
        (_, Some(time)) => Ok(Outcome::PutOff(time)),
        (Some(record), None) => AssertUnwindSafe(attempt(service, &delivery, &record)).catch_unwind().await,
    };
    let outcome = outcome.unwrap_or_else(|_| Outcome::Tried(Err(Failure::lasting("the notifier panicked"))));
    let (id, user_id) = (delivery.id, delivery.user_id);
    let settled = service
        .context
        .store
        .write(0, move |writer| {
            Box::pin(async move {
                match writer.unit.leads() && turn == Some(writer.unit.node()) {
                    true => Pipeline::settle(writer, delivery, outcome).await,
                    false => Err(Refusal::conflict("another node has taken the delivery over").into()),
                }
            })
        })
        .await;
    if settled.is_err() {
        tokio::time::sleep(PAUSE_AFTER_STORE_ERROR).await;
    }
    Ended { id, user_id, due_again: settled.unwrap_or(Some(0)) }
}

async fn attempt(service: &Notifications, delivery: &Delivery, record: &Record) -> Outcome {
    let config = service.config.load_full();
    let Some(channel) = config.book.channels.get(&delivery.notifier) else {
        return Outcome::Tried(Err(Failure::lasting("its notifier is no longer configured")));
    };
    let policy = config.book.resolver(&record.facts.rule).ok().map(|resolver| resolver.policy());
    let user = service.context.auth.user_by_id(delivery.user_id).filter(|_| delivery.user_id != 0);
    // The user, or the admin, may have changed their mind while it waited.
    match (&user, policy) {
        (None, _) if delivery.user_id != 0 => return Outcome::Skipped("the user was removed"),
        (None, Some(policy)) if policy.offer(&channel.name) == Offer::Disabled => {
            return Outcome::Skipped("the rule disables it");
        }
        (Some(user), Some(policy)) => {
            match service.preferences_of(user.id).decide(policy, channel, user, record.content.priority, clock::now()) {
                Decision::Send => (),
                Decision::HoldUntil(time) => return Outcome::Held(time),
                Decision::Off(reason) | Decision::Skip(reason) => return Outcome::Skipped(reason),
            }
        }
        _ => (),
    }
    let letter = Letter::new(service, channel, policy, record, user, delivery.id);
    Outcome::Tried(match channel.compose(&letter) {
        Ok(parcel) => channel.notifier.send(&letter, parcel).await,
        Err(cause) => Err(Failure::lasting(cause)),
    })
}
