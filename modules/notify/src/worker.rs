//! The second stage: one task for each notifier sends its deliveries, so that none waits for another.

use crate::Notifications;
use crate::keeper::{Outcome, Pipeline};
use crate::notifiers::{Failure, Letter};
use crate::preferences::Decision;
use crate::record::Record;
use crate::resolver::Offer;
use crate::sql::{self, Delivery};
use foldhash::HashSet;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use messaging_core::StoreError;
use messaging_core::clock::{self, Millis};
use std::collections::VecDeque;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Notify;

const BATCH: usize = 128;
/// Deadlines are wall-clock times and sleep is not.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);
const PAUSE_AFTER_STORE_ERROR: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Work {
    ready: VecDeque<(Delivery, Option<Arc<Record>>)>,
    /// Those that are ready or under way, and so are still due on disk.
    taken: HashSet<i64>,
    /// When to read again.
    next_look: Option<Millis>,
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

    fn look_by(&mut self, time: Millis) {
        self.next_look = Some(self.next_look.map_or(time, |planned| planned.min(time)));
    }
}

pub async fn run(service: Arc<Notifications>, notifier: String, bell: Arc<Notify>) {
    let (mut work, mut under_way) = (Work::default(), FuturesUnordered::new());
    loop {
        let at_once =
            service.config.load().book.channels.get(&notifier).map_or(BATCH, |channel| channel.notifier.at_once());
        let may_read = work.ready.is_empty() && under_way.len() < at_once;
        if may_read
            && work.next_look.is_some_and(|time| time <= clock::now())
            && work.read(&service, &notifier).await.is_err()
        {
            work.next_look = Some(clock::after(clock::now(), PAUSE_AFTER_STORE_ERROR));
        }
        while under_way.len() < at_once
            && let Some((delivery, record)) = work.ready.pop_front()
        {
            under_way.push(deliver(&service, delivery, record));
        }
        let pause =
            work.next_look.filter(|_| under_way.len() < at_once).map(|time| clock::until(time).min(LONGEST_SLEEP));
        tokio::select! {
            biased;
            Some(first) = under_way.next() => {
                let others = std::iter::from_fn(|| under_way.next().now_or_never().flatten());
                for (id, due_again) in [first].into_iter().chain(others) {
                    work.taken.remove(&id);
                    due_again.into_iter().for_each(|time| work.look_by(time));
                }
            }
            () = bell.notified() => work.look_by(0),
            () = tokio::time::sleep(pause.unwrap_or_default()), if pause.is_some() => (),
        }
    }
}

/// Makes one attempt and records it. Returns the delivery's id, and when it is due again.
async fn deliver(service: &Notifications, delivery: Delivery, record: Option<Arc<Record>>) -> (i64, Option<Millis>) {
    let outcome = match record {
        Some(record) => AssertUnwindSafe(attempt(service, &delivery, &record)).catch_unwind().await,
        None => Ok(Outcome::Skipped("its event is gone")),
    };
    let outcome = outcome.unwrap_or_else(|_| Outcome::Tried(Err(Failure::lasting("the notifier panicked"))));
    let id = delivery.id;
    let settled = service.context.store.write(0, |writer| Box::pin(Pipeline::settle(writer, delivery, outcome))).await;
    if settled.is_err() {
        tokio::time::sleep(PAUSE_AFTER_STORE_ERROR).await;
    }
    (id, settled.unwrap_or(Some(0)))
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
