//! Connections to SQLite, which blocks the thread that calls it.
//!
//! Handing a call to another thread and back costs more than most statements do. So the writer takes a whole commit to
//! such a thread, and a reader a whole query.

use super::{Row, Value};
use crate::StoreError;
use parking_lot::Mutex;
use rusqlite::fallible_iterator::FallibleIterator;
use rusqlite::types::{ToSqlOutput, ValueRef};
use rusqlite::{Batch, Connection, OpenFlags, ToSql, params_from_iter};
use sqlx::SqlStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

/// One writer and the readers.
const CONNECTIONS: u32 = 4;
const CACHED_STATEMENTS: usize = 256;
/// The write-ahead log is checkpointed at 16 MiB, and cut back to 32 MiB after a burst.
const SETTINGS: &str = "
    PRAGMA synchronous = FULL;
    PRAGMA foreign_keys = ON;
    PRAGMA temp_store = MEMORY;
    PRAGMA wal_autocheckpoint = 4096;
    PRAGMA journal_size_limit = 33554432";

tokio::task_local! {
    static HAS_OWN_THREAD: ();
}

/// Runs `work`, which must not panic, on a thread that its statements may block.
pub(super) async fn on_own_thread<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> T {
    let runtime = tokio::runtime::Handle::current();
    match off_runtime(move || runtime.block_on(HAS_OWN_THREAD.scope((), work))).await {
        Ok(value) => value,
        // The runtime is shutting down, and drops this task next.
        Err(_) => std::future::pending().await,
    }
}

/// The box keeps the runtime's code from being compiled again for each caller.
fn off_runtime<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> oneshot::Receiver<T> {
    let (sender, receiver) = oneshot::channel();
    tokio::task::spawn_blocking(Box::new(|| drop(sender.send(work()))) as Box<dyn FnOnce() + Send>);
    receiver
}

pub(super) struct Pool {
    pub path: PathBuf,
    idle: Mutex<Vec<Connection>>,
    permits: Arc<Semaphore>,
}

impl Pool {
    pub fn open(path: &Path) -> Result<Arc<Self>, StoreError> {
        let permits = Arc::new(Semaphore::new(CONNECTIONS as usize));
        Ok(Arc::new(Pool { path: path.into(), idle: vec![connect(path)?].into(), permits }))
    }

    pub async fn acquire(self: &Arc<Self>) -> Result<Lease, StoreError> {
        let permit = self.permits.clone().acquire_owned().await.map_err(|_| super::inbox::stopped())?;
        let idle = self.idle.lock().pop();
        let connection = Mutex::new(Some(idle.map_or_else(|| connect(&self.path), Ok)?));
        Ok(Lease(Arc::new(Lent { connection, pool: self.clone(), _permit: permit })))
    }

    /// Waits for the connections that are in use.
    pub async fn close(&self) {
        let _all = self.permits.acquire_many(CONNECTIONS).await;
        self.permits.close();
        self.idle.lock().clear();
    }
}

fn connect(path: &Path) -> rusqlite::Result<Connection> {
    let connection =
        Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
    connection.set_prepared_statement_cache_capacity(CACHED_STATEMENTS);
    connection.execute_batch(SETTINGS)?;
    Ok(connection)
}

/// A connection out of the pool. A query whose caller has left keeps it until the query ends.
pub struct Lease(Arc<Lent>);

struct Lent {
    connection: Mutex<Option<Connection>>,
    pool: Arc<Pool>,
    _permit: OwnedSemaphorePermit,
}

impl Drop for Lent {
    /// One that is in a transaction is closed, which rolls that back.
    fn drop(&mut self) {
        self.pool.idle.lock().extend(self.connection.get_mut().take_if(|connection| connection.is_autocommit()));
    }
}

impl Lease {
    pub(super) async fn execute(&self, sql: SqlStr, values: Vec<Value>) -> Result<u64, StoreError> {
        self.call(move |connection| {
            connection.prepare_cached(sql.as_str())?.query(params_from_iter(values))?.map(|_| Ok(())).count()?;
            Ok(connection.changes())
        })
        .await
    }

    pub(super) async fn query<R: Row>(&self, sql: SqlStr, values: Vec<Value>) -> Result<Vec<R>, StoreError> {
        self.call(move |connection| {
            connection
                .prepare_cached(sql.as_str())?
                .query(params_from_iter(values))?
                .map(|row| row.try_into())
                .collect()
        })
        .await
    }

    /// Some pragmas do their work a row at a time, so each statement is run to its end.
    pub(super) async fn script(&self, sql: SqlStr) -> Result<(), StoreError> {
        self.call(move |connection| {
            Batch::new(connection, sql.as_str()).for_each(|mut it| it.raw_query().map(|_| Ok(())).count().map(drop))
        })
        .await
    }

    async fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        let lent = self.0.clone();
        let run = move || work(lent.connection.lock().as_ref().expect("it goes back only when it is dropped"));
        match HAS_OWN_THREAD.try_get() {
            Ok(()) => Ok(run()?),
            Err(_) => Ok(off_runtime(run).await.map_err(|_| StoreError::new("a query did not end"))??),
        }
    }
}

impl ToSql for Value {
    fn to_sql(&self) -> rusqlite::Result<ToSqlOutput<'_>> {
        Ok(ToSqlOutput::Borrowed(match self {
            Value::Integer(number) => number.map_or(ValueRef::Null, ValueRef::Integer),
            Value::Text(text) => text.as_deref().into(),
            Value::Bytes(bytes) => bytes.as_deref().into(),
        }))
    }
}
