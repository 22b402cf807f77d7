//! Recording what became of an attempt.

use super::{Pipeline, sql};
use crate::notifiers::{Failure, Sent};
use crate::sql::{Delivery, State};
use crate::template::{one_line, shortened};
use messaging_core::clock::Millis;
use messaging_core::store::{Unit, Writer};
use messaging_core::{Error, StoreError};

const MAX_REASON_CHARS: usize = 500;

pub enum Outcome {
    Tried(Result<Sent, Failure>),
    Held(Millis),
    PutOff(Millis),
    Skipped(&'static str),
}

impl Pipeline {
    /// What stays inside the daemon is done in this very commit, and so happens exactly once.
    /// Returns when the delivery is due again.
    pub async fn settle(
        writer: &mut Writer,
        mut delivery: Delivery,
        outcome: Outcome,
    ) -> Result<Option<Millis>, Error> {
        delivery.attempts += i64::from(matches!(outcome, Outcome::Tried(_)));
        let outcome = match outcome {
            Outcome::Tried(Ok(Sent::Publish(message))) => {
                let checked =
                    writer.keeper::<Self>().0.service.context.bus.routes().check_publish(None, &message.view());
                Outcome::Tried(match checked {
                    Ok(()) => {
                        Error::split(writer.publish(message).await)?.map(|_| Sent::Done).map_err(Failure::passing)
                    }
                    Err(refusal) => Err(Failure::lasting(refusal)),
                })
            }
            other => other,
        };
        let (pipeline, unit) = writer.keeper::<Self>();
        if let Outcome::Tried(Ok(Sent::ToInbox { hops })) = outcome
            && let Some(user) = pipeline.service.context.auth.user_by_id(delivery.user_id)
            && let Some(entry) =
                crate::sql::entries(&mut unit.db, [delivery.event_id].into_iter()).await?.get(&delivery.event_id)
        {
            pipeline.add_to_inboxes(unit, delivery.event_id, entry, &[&user], hops);
        }
        (delivery.state, delivery.due_at, delivery.reason) = match outcome {
            Outcome::Tried(Ok(_)) => (State::Sent, None, None),
            Outcome::Held(until) => (State::Held, Some(until), delivery.reason),
            Outcome::PutOff(until) => (State::Pending, Some(until), delivery.reason),
            Outcome::Skipped(reason) => (State::Skipped, None, Some(reason.into())),
            Outcome::Tried(Err(failure)) => pipeline.retry_or_give_up(unit, &delivery, failure),
        };
        let due_at = delivery.due_at;
        pipeline.unwritten.changed_deliveries.push(Delivery { changed_at: unit.now(), ..delivery });
        Ok(due_at)
    }

    fn retry_or_give_up(
        &self,
        unit: &Unit,
        delivery: &Delivery,
        failure: Failure,
    ) -> (State, Option<Millis>, Option<String>) {
        let (config, notifier, cause) =
            (self.service.config.load(), &delivery.notifier, shortened(&one_line(&failure.cause), MAX_REASON_CHARS));
        let channel = config.book.channels.get(notifier).filter(|_| !failure.is_lasting);
        match channel.and_then(|channel| channel.wait_after(delivery.attempts)) {
            Some(wait) => {
                if delivery.attempts == 1 {
                    tracing::warn!(?notifier, id = delivery.id, ?cause, "a delivery failed and will be tried again");
                }
                (State::Pending, Some(unit.now() + wait), Some(cause))
            }
            None => {
                tracing::error!(
                    ?notifier,
                    id = delivery.id,
                    ?cause,
                    "a delivery has failed; `messagingd notify retry` tries again"
                );
                (State::Failed, None, Some(cause))
            }
        }
    }

    /// Makes a slice of the failed deliveries above an id pending again, and returns their ids.
    pub async fn retry(
        &mut self,
        unit: &mut Unit,
        ids: Option<&[i64]>,
        notifier: Option<&str>,
        after: i64,
    ) -> Result<Vec<i64>, StoreError> {
        self.write(unit).await?;
        let now = unit.now();
        let retried = sql::retry(&mut unit.db, (ids, notifier), (after, super::SLICE), now).await?;
        self.unwritten.notifiers.extend(retried.iter().map(|(_, notifier)| notifier.clone()));
        Ok(retried.into_iter().map(|(id, _)| id).collect())
    }
}
