//! The store: one writer that commits in groups, and a small pool of readers.

mod backup;
mod database;
mod idempotency;
mod inbox;
mod keeper;
mod news;
mod runner;
mod sharing;
mod sql;
mod sqlite;
mod transfer;
mod unit;
mod vacuum;
mod writer;

pub use backup::{backup, restore};
pub(crate) use database::Damaged;
pub(crate) use database::Location;
pub(crate) use idempotency::IdempotencyKeys;
pub use idempotency::{IdempotencyKey, digest};
pub use inbox::Urgency;
pub use keeper::Keeper;
pub(crate) use keeper::Keepers;
pub use news::Note;
pub(crate) use runner::Runner;
pub use sql::{Db, Row, Value};
pub use transfer::migrate;
pub use unit::Unit;
pub(crate) use vacuum::Vacuum;
pub use writer::Writer;

use crate::config::StoreConfig;
use crate::{Error, StoreError};
use database::Database;
use futures_util::future::BoxFuture;
use inbox::Inbox;
use parking_lot::Mutex;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use tokio::sync::{oneshot, watch};

/// What a unit's work returns: `|writer| Box::pin(async move { … })`.
pub type Work<'a, T> = Pin<Box<dyn Future<Output = Result<T, Error>> + Send + 'a>>;

tokio::task_local! {
    /// The hop count of the request that this task serves. Messages in its units start there.
    pub(crate) static HOPS: u8;
}

/// A handle to the store.
#[derive(Clone)]
pub struct Store(Arc<Shared>);

struct Shared {
    database: Database,
    inbox: Inbox,
    /// Why the last commit failed, until one succeeds.
    failure: Mutex<Option<StoreError>>,
    disk_full: AtomicBool,
    commits: AtomicU64,
    recoveries: watch::Sender<u64>,
    lookout: sharing::Lookout,
}

impl Store {
    pub(crate) async fn open(location: &Location, config: StoreConfig) -> anyhow::Result<Self> {
        Ok(Store(Arc::new(Shared {
            database: Database::open(location).await?,
            inbox: Inbox::new(config),
            failure: Mutex::default(),
            disk_full: AtomicBool::default(),
            commits: AtomicU64::default(),
            recoveries: Default::default(),
            lookout: Default::default(),
        })))
    }

    /// A connection for reading what is committed. Never hold it while waiting on a socket.
    pub fn read(&self) -> BoxFuture<'_, Result<Db, StoreError>> {
        Box::pin(async {
            // The pool would keep a caller waiting for a server that is known to be away.
            if let Database::Postgres(_) = self.0.database {
                self.0.failure.lock().clone().map_or(Ok(()), Err)?;
            }
            self.0.database.connect().await
        })
    }

    /// Queues a unit of `bytes` for the writer. Units run in the order they were queued.
    ///
    /// `work` may refuse only before it has changed anything. `done` is called exactly once: on the writer's
    /// task after the commit and the unit's deliveries, or at once if the store is closed.
    pub fn submit<T: Send + 'static>(
        &self,
        bytes: usize,
        urgency: Urgency,
        work: impl for<'a> FnOnce(&'a mut Writer) -> Work<'a, T> + Send + 'static,
        done: impl FnOnce(Result<T, Error>) + Send + 'static,
    ) {
        self.0.inbox.push(inbox::job(work, done), bytes, urgency);
    }

    /// Queues a unit at once, and resolves when it is on disk. Dropping the future does not take the unit back.
    pub fn write<T: Send + 'static, W: for<'a> FnOnce(&'a mut Writer) -> Work<'a, T> + Send + 'static>(
        &self,
        bytes: usize,
        work: W,
    ) -> impl Future<Output = Result<T, Error>> + use<T, W> {
        let (sender, receiver) = oneshot::channel();
        self.submit(bytes, Urgency::Now, work, |result| drop(sender.send(result)));
        async { receiver.await.unwrap_or_else(|_| Err(inbox::stopped().into())) }
    }

    /// [`Store::write`] for a small unit that needs only one keeper.
    pub fn write_with<K, T, W>(&self, work: W) -> impl Future<Output = Result<T, Error>> + use<K, T, W>
    where
        K: Keeper,
        T: Send + 'static,
        W: for<'a> FnOnce(&'a mut K, &'a mut Unit) -> Work<'a, T> + Send + 'static,
    {
        self.write(0, |writer| writer.with_keeper(work))
    }

    /// Whether `store.max_uncommitted` is reached, so that those with units pending should stop reading.
    pub fn is_busy(&self) -> bool {
        self.0.inbox.is_busy()
    }

    /// Waits until the store is not busy.
    pub async fn room(&self) {
        self.0.inbox.room().await;
    }

    /// Why stored writes are being turned away, if they are.
    pub fn problem(&self) -> Option<String> {
        let failure = self.0.failure.lock().as_ref().map(|error| format!("the store is failing: {error}"));
        failure.or_else(|| self.0.disk_full.load(Ordering::Relaxed).then(|| unit::DISK_FULL.into()))
    }

    pub fn commits(&self) -> u64 {
        self.0.commits.load(Ordering::Relaxed)
    }

    /// How often the keepers were loaded again after a failed commit.
    pub fn recoveries(&self) -> watch::Receiver<u64> {
        self.0.recoveries.subscribe()
    }

    pub(crate) fn configure(&self, config: StoreConfig) {
        self.0.inbox.configure(config);
    }

    /// The bytes of its files, where those are ours to see.
    pub fn size(&self) -> Option<u64> {
        self.0.database.size()
    }

    pub fn free_bytes(&self) -> Option<u64> {
        self.0.database.free_bytes()
    }

    /// Lets the writer commit what is queued and end.
    pub(crate) fn stop(&self) {
        self.0.inbox.close();
    }
}
