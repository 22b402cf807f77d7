//! Opening the database and bringing its schema up to date.

use super::Db;
use crate::StoreError;
use anyhow::{Context, anyhow, bail};
use sqlx::migrate::{MigrateError, Migration, MigrationType, Migrator};
use sqlx::pool::PoolOptions;
use sqlx::postgres::PgConnectOptions;
use sqlx::sqlite::{SqliteConnectOptions, SqliteSynchronous};
use sqlx::{ConnectOptions, Connection, PgPool, SqlSafeStr, SqliteConnection, SqlitePool};
use std::fs::OpenOptions;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::time::Duration;

/// One writer and the readers.
const CONNECTIONS: u32 = 4;
const POSTGRES_CONNECTIONS: u32 = 8;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The size that the write-ahead log is cut back to after a burst.
const WAL_LIMIT_BYTES: u32 = 32 << 20;
const WAL_CHECKPOINT_PAGES: u32 = 4096;

/// Lists each migration's name with its text for SQLite and for PostgreSQL.
macro_rules! migrations {
    ($($name:literal),+ $(,)?) => {
        &[$((
            $name,
            include_str!(concat!("../../../../migrations/sqlite/", $name, ".sql")),
            include_str!(concat!("../../../../migrations/postgres/", $name, ".sql")),
        )),+]
    };
}
pub(super) const MIGRATIONS: &[(&str, &str, &str)] = migrations![
    "0001_core",
    "0002_mqtt",
    "0003_queue",
    "0004_chat",
    "0005_notify",
    "0006_relay",
    "0007_bridges",
    "0008_sessions",
    "0009_cluster"
];

/// Where the data is.
#[derive(Clone)]
pub(crate) enum Location {
    Sqlite(PathBuf),
    Postgres(Box<PgConnectOptions>),
}

pub(super) enum Database {
    Sqlite { pool: SqlitePool, path: PathBuf },
    Postgres(PgPool),
}

impl Database {
    pub async fn open(location: &Location) -> anyhow::Result<Self> {
        let database = match location {
            Location::Sqlite(path) => Database::Sqlite { pool: open_sqlite(path).await?, path: path.clone() },
            Location::Postgres(options) => Database::Postgres(open_postgres(options).await?),
        };
        if let Err(error) = database.migrate().await {
            database.close().await;
            return Err(error);
        }
        Ok(database)
    }

    pub async fn connect(&self) -> Result<Db, StoreError> {
        Ok(match self {
            Database::Sqlite { pool, .. } => Db::Sqlite(pool.acquire().await?),
            Database::Postgres(pool) => Db::Postgres(pool.acquire().await?),
        })
    }

    pub async fn close(&self) {
        match self {
            Database::Sqlite { pool, .. } => pool.close().await,
            Database::Postgres(pool) => pool.close().await,
        }
    }

    /// Bytes free on the disk that holds the database, where that is ours to see.
    pub fn free_bytes(&self) -> Option<u64> {
        let Database::Sqlite { path, .. } = self else { return None };
        rustix::fs::statvfs(path).ok().map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize))
    }

    pub fn size(&self) -> Option<u64> {
        let Database::Sqlite { path, .. } = self else { return None };
        Some(
            [path, &path.with_extension("db-wal")]
                .iter()
                .filter_map(|file| file.metadata().ok())
                .map(|file| file.len())
                .sum(),
        )
    }

    async fn migrate(&self) -> anyhow::Result<()> {
        let migrations = (1..).zip(MIGRATIONS).map(|(version, &(name, sqlite, postgres))| {
            let sql = if matches!(self, Database::Sqlite { .. }) { sqlite } else { postgres };
            Migration::new(version, name.into(), MigrationType::Simple, sql.into_sql_str(), false)
        });
        let migrator = Migrator::with_migrations(migrations.collect());
        let (result, name) = match self {
            Database::Sqlite { pool, path } => (migrator.run(pool).await, path.display().to_string()),
            Database::Postgres(pool) => (migrator.run(pool).await, "in PostgreSQL".into()),
        };
        result.map_err(|error| match (self, error) {
            (_, MigrateError::VersionMissing(version)) => anyhow!(
                "the database {name} was written by a newer version of messagingd (schema {version}; this one knows \
                 {}). Install that version again, or restore a backup",
                MIGRATIONS.len()
            ),
            (Database::Sqlite { path, .. }, MigrateError::Execute(error)) => open_error(path, error),
            (_, error) => anyhow!("cannot prepare the database {name}: {error}"),
        })
    }
}

fn pool<D: sqlx::Database>() -> PoolOptions<D> {
    PoolOptions::new().max_connections(CONNECTIONS).acquire_timeout(CONNECT_TIMEOUT)
}

async fn open_postgres(options: &PgConnectOptions) -> anyhow::Result<PgPool> {
    // Every query has an index made for it. Tables fill and drain faster than their statistics follow, and a plan that
    // was made for an empty one would stay.
    let planner =
        ["enable_seqscan", "enable_bitmapscan", "enable_hashjoin", "enable_mergejoin", "jit"].map(|key| (key, "off"));
    let options = options
        .clone()
        .application_name("messagingd")
        .options(planner)
        .statement_cache_capacity(256)
        .disable_statement_logging();
    // The pool would try again until its time is up, and then not say why.
    let first = tokio::time::timeout(CONNECT_TIMEOUT, options.connect()).await.context("it does not answer");
    let mut first = first
        .and_then(|first| Ok(first.map_err(StoreError::from)?))
        .with_context(|| format!("cannot connect to PostgreSQL at {}:{}", options.get_host(), options.get_port()))?;
    let sql = "SELECT CAST(current_setting('server_version_num') AS BIGINT), current_setting('server_encoding')";
    let (version, encoding): (i64, String) = sqlx::query_as(sql).fetch_one(&mut first).await?;
    first.close().await?;
    anyhow::ensure!(
        version >= 140_000 && encoding == "UTF8",
        "a cluster needs PostgreSQL 14 or later, and a database in UTF8"
    );
    Ok(pool().max_connections(POSTGRES_CONNECTIONS).connect_lazy_with(options))
}

/// Switches off SQLite's memory statistics, which take a global lock around every allocation.
#[expect(unsafe_code, reason = "sqlx has no way to it, and the lock costs a tenth of a job's cycle")]
fn configure_sqlite() {
    static ONCE: Once = Once::new();
    // SAFETY: the option takes one int. No connection of ours exists yet, and once SQLite is in use the call only
    // returns an error.
    ONCE.call_once(|| _ = unsafe { libsqlite3_sys::sqlite3_config(libsqlite3_sys::SQLITE_CONFIG_MEMSTATUS, 0) });
}

async fn open_sqlite(path: &Path) -> anyhow::Result<SqlitePool> {
    configure_sqlite();
    // Created here so that it is private; SQLite gives its other files the same mode.
    let created = OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(path);
    created.with_context(|| format!("cannot open the database {}", path.display()))?;
    // Free pages can be given back only by a file that was made for it.
    let mode = match check_header(path)? {
        true => "PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL",
        false => "PRAGMA journal_mode = WAL",
    };
    // A connection that fails in the pool's settings is not waited for, and would leave files beside a damaged one.
    let mut first = connect_once(path).await?;
    let opened = async {
        sqlx::raw_sql(mode).execute(&mut first).await?;
        pool().test_before_acquire(false).max_lifetime(None).idle_timeout(None).connect_with(sqlite_options(path)).await
    };
    let opened = opened.await;
    first.close().await?;
    opened.map_err(|error| open_error(path, error))
}

/// It reads nothing yet.
pub(super) async fn connect_once(path: &Path) -> anyhow::Result<SqliteConnection> {
    let options = SqliteConnectOptions::new().filename(path).disable_statement_logging();
    options.connect().await.map_err(|error| open_error(path, error))
}

fn sqlite_options(path: &Path) -> SqliteConnectOptions {
    SqliteConnectOptions::new()
        .filename(path)
        .synchronous(SqliteSynchronous::Full)
        .pragma("wal_autocheckpoint", WAL_CHECKPOINT_PAGES.to_string())
        .pragma("journal_size_limit", WAL_LIMIT_BYTES.to_string())
        .pragma("temp_store", "MEMORY")
        .statement_cache_capacity(256)
        .row_buffer_size(1024)
        .disable_statement_logging()
}

pub(super) fn open_error(path: &Path, error: sqlx::Error) -> anyhow::Error {
    use libsqlite3_sys::{SQLITE_CORRUPT, SQLITE_NOTADB};
    let code = error.as_database_error().and_then(|error| error.code()?.parse::<i32>().ok());
    match code.map(|extended| extended & 0xff) {
        Some(SQLITE_CORRUPT | SQLITE_NOTADB) => Damaged::new(path, error).into(),
        _ => anyhow!("cannot open the database {}: {error}", path.display()),
    }
}

/// Returns whether the file is empty. Left to SQLite, a write-ahead log would be copied over a damaged one.
pub(super) fn check_header(path: &Path) -> anyhow::Result<bool> {
    let mut header = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(16).read_to_end(&mut header));
    read.with_context(|| format!("cannot open the database {}", path.display()))?;
    if !header.is_empty() && header != b"SQLite format 3\0" {
        bail!(Damaged::new(path, "it does not start as an SQLite file does"));
    }
    Ok(header.is_empty())
}

#[derive(Debug, thiserror::Error)]
#[error(
    "the database {path} is damaged ({cause}) and was left untouched. Put a backup back with `messagingd restore FILE`, \
     or first rescue what is readable with: sqlite3 '{path}' .recover | sqlite3 recovered.db"
)]
pub(crate) struct Damaged {
    path: PathBuf,
    cause: String,
}

impl Damaged {
    pub fn new(path: &Path, cause: impl ToString) -> Self {
        Damaged { path: path.into(), cause: cause.to_string() }
    }
}
