//! Subscriptions that another module serves by pull.

use crate::client::Client;
use crate::outbound::{Delivery, Queued, Source};
use compact_str::CompactString;
use messaging_core::bus::{Ask, Feed, Matched, Owner, Setback};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Semaphore;
use tokio::task::AbortHandle;

const ASK_AGAIN_AFTER: Duration = Duration::from_secs(1);

/// Moves a feed's messages to a client. Each unacknowledged message keeps it alive, so a worker may unsubscribe
/// and then finish what it has.
pub struct Pump {
    feed: Arc<dyn Feed>,
    pub filter: CompactString,
    credit: Semaphore,
}

impl Pump {
    fn new(client: &Client, filter: CompactString, feed: Arc<dyn Feed>) -> Arc<Self> {
        Arc::new(Pump { credit: Semaphore::new(feed.credit().clamp(1, client.window.into())), feed, filter })
    }

    pub fn fail(&self, receipts: &[i64], setback: Setback) {
        self.feed.fail(receipts, setback);
        // After any other setback the connection is ending.
        if matches!(setback, Setback::Refused) {
            self.credit.add_permits(receipts.len());
        }
    }

    /// Returns the position that a stored session has now reached, if the feed has positions.
    pub fn acknowledge(&self, receipts: &[i64]) -> Option<i64> {
        self.feed.acknowledge(receipts);
        self.credit.add_permits(receipts.len());
        self.feed.position()
    }

    /// Acknowledging a feed that is read by position takes nothing from other readers.
    pub fn may_skip(&self) -> bool {
        self.feed.position().is_some()
    }

    async fn run(self: Arc<Self>, client: Arc<Client>, matched: Matched) {
        while let Ok(first) = self.credit.acquire().await {
            first.forget();
            let credit = 1 + self.credit.forget_permits(usize::MAX);
            let batch = match self.feed.pull(credit).await {
                Ok(batch) => batch,
                Err(error) => return client.close(error.into()),
            };
            self.credit.add_permits(credit.saturating_sub(batch.len()));
            client.post(|mailbox| {
                for served in batch {
                    let qos = matched.qos.min(served.message.view().qos);
                    let delivery = Delivery { qos, retain: false, identifiers: matched.identifiers.clone() };
                    mailbox.outbound.queue(Queued::new(
                        served.message,
                        delivery,
                        Source::Feed(self.clone(), served.receipt),
                    ));
                }
            });
        }
    }
}

impl Drop for Pump {
    fn drop(&mut self) {
        self.feed.release();
    }
}

/// Pulls for as long as it lives.
pub struct FeedTask(AbortHandle);

impl FeedTask {
    pub fn spawn(client: Arc<Client>, filter: CompactString, matched: Matched, feed: Arc<dyn Feed>) -> Self {
        FeedTask(tokio::spawn(Pump::new(&client, filter, feed).run(client, matched)).abort_handle())
    }

    /// For a stored subscription that its owner refuses now. A client that resumes does not subscribe again.
    pub fn spawn_once_served(client: Arc<Client>, matched: Matched, owner: Arc<dyn Owner>, ask: Ask) -> Self {
        let task = tokio::spawn(async move {
            loop {
                tokio::time::sleep(ASK_AGAIN_AFTER).await;
                if let Ok(Some(feed)) = owner.serve(ask.clone()).await {
                    return Pump::new(&client, ask.filter.into(), feed).run(client, matched).await;
                }
            }
        });
        FeedTask(task.abort_handle())
    }
}

impl Drop for FeedTask {
    fn drop(&mut self) {
        self.0.abort();
    }
}
