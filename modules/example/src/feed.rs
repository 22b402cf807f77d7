//! Serving a subscription by pull.

use crate::keeper::Boards;
use async_trait::async_trait;
use messaging_core::auth::{self, Action};
use messaging_core::bus::{Ask, Envelope, Feed, Message, Owner, Qos, Served};
use messaging_core::store::Store;
use messaging_core::{Error, Refusal, topic};
use std::sync::Arc;
use tokio::sync::watch;

#[derive(Clone)]
pub struct Desk {
    pub store: Store,
    pub changes: watch::Receiver<()>,
}

#[async_trait]
impl Owner for Desk {
    async fn serve(&self, ask: Ask) -> Result<Option<Arc<dyn Feed>>, Error> {
        if topic::has_wildcard(&ask.filter) || ask.qos == Qos::AtMostOnce {
            return Err(Refusal::invalid("taking notes needs the board's exact name and QoS 1").into());
        }
        Ok(Some(Arc::new(Reader { desk: self.clone(), id: u64::from_ne_bytes(auth::random_bytes()), ask })))
    }
}

struct Reader {
    desk: Desk,
    id: u64,
    ask: Ask,
}

#[async_trait]
impl Feed for Reader {
    fn credit(&self) -> usize {
        self.ask.credit.unwrap_or(1)
    }

    async fn pull(&self, credit: usize) -> Result<Vec<Served>, Error> {
        let mut changes = self.desk.changes.clone();
        loop {
            changes.mark_unchanged();
            self.ask.reader.check(Action::Subscribe, &self.ask.filter)?;
            let (topic, reader) = (self.ask.filter.clone(), self.id);
            let lent = self.desk.store.write_with(move |boards: &mut Boards, unit| {
                Box::pin(async move { boards.lend(unit, &topic, reader, credit).await })
            });
            let served = Vec::from_iter(lent.await?.into_iter().map(|(receipt, text)| {
                let message = Message::new(&self.ask.filter, text.as_bytes(), Qos::AtLeastOnce);
                Served { receipt, message: Arc::new(Envelope::new(message, None)) }
            }));
            if !served.is_empty() || changes.changed().await.is_err() {
                return Ok(served);
            }
        }
    }

    // A unit is queued at once, so nobody has to wait for these two.
    fn acknowledge(&self, receipts: &[i64]) {
        let ids = receipts.to_vec();
        drop(
            self.desk
                .store
                .write_with(|boards: &mut Boards, unit| Box::pin(async move { boards.remove(unit, &ids).await })),
        );
    }

    fn release(&self) {
        let reader = self.id;
        drop(self.desk.store.write_with(move |boards: &mut Boards, unit| {
            boards.take_back(unit, reader);
            Box::pin(async { Ok(()) })
        }));
    }
}
