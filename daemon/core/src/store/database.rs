//! Opening the database and bringing its schema up to date.

use super::{Db, sqlite};
use crate::StoreError;
use anyhow::{Context, anyhow, bail};
use sqlx::migrate::{MigrateError, Migration, MigrationType, Migrator};
use sqlx::pool::PoolOptions;
use sqlx::postgres::PgConnectOptions;
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{ConnectOptions, Connection, PgPool, SqlSafeStr, SqliteConnection};
use std::fs::OpenOptions;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Once};
use std::time::Duration;

const POSTGRES_CONNECTIONS: u32 = 8;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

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
type Migrations = (&'static str, &'static str, &'static str);
pub(super) const MIGRATIONS: &[Migrations] = migrations![
    "0001_core",
    "0002_mqtt",
    "0003_queue",
    "0004_chat",
    "0005_notify",
    "0006_relay",
    "0007_bridges",
    "0008_sessions",
    "0009_cluster",
    "0010_inbox_batches"
];

/// Where the data is.
#[derive(Clone)]
pub(crate) enum Location {
    Sqlite(PathBuf),
    Postgres(Box<PgConnectOptions>),
}

pub(super) enum Database {
    Sqlite(Arc<sqlite::Pool>),
    Postgres(PgPool),
}

impl Database {
    pub async fn open(location: &Location) -> anyhow::Result<Self> {
        Ok(match location {
            Location::Sqlite(path) => Database::Sqlite(open_sqlite(path).await?),
            Location::Postgres(options) => Database::Postgres(open_postgres(options).await?),
        })
    }

    pub async fn connect(&self) -> Result<Db, StoreError> {
        Ok(match self {
            Database::Sqlite(pool) => Db::Sqlite(pool.acquire().await?),
            Database::Postgres(pool) => Db::Postgres(pool.acquire().await?),
        })
    }

    pub async fn close(&self) {
        match self {
            Database::Sqlite(pool) => pool.close().await,
            Database::Postgres(pool) => pool.close().await,
        }
    }

    /// Bytes free on the disk that holds the database, where that is ours to see.
    pub fn free_bytes(&self) -> Option<u64> {
        let Database::Sqlite(pool) = self else { return None };
        rustix::fs::statvfs(&pool.path).ok().map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize))
    }

    pub fn size(&self) -> Option<u64> {
        let Database::Sqlite(pool) = self else { return None };
        Some(
            [&pool.path, &pool.path.with_extension("db-wal")]
                .iter()
                .filter_map(|file| file.metadata().ok())
                .map(|file| file.len())
                .sum(),
        )
    }
}

fn migrator(text: fn(Migrations) -> &'static str) -> Migrator {
    let migrations = (1..).zip(MIGRATIONS).map(|(version, &both)| {
        Migration::new(version, both.0.into(), MigrationType::Simple, text(both).into_sql_str(), false)
    });
    Migrator::with_migrations(migrations.collect())
}

fn migration_error(name: impl std::fmt::Display, error: MigrateError) -> anyhow::Error {
    match error {
        MigrateError::VersionMissing(version) => anyhow!(
            "the database {name} was written by a newer version of messagingd (schema {version}; this one knows {}). \
             Install that version again, or restore a backup",
            MIGRATIONS.len()
        ),
        error => anyhow!("cannot prepare the database {name}: {error}"),
    }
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
    let pool = PoolOptions::new().max_connections(POSTGRES_CONNECTIONS).acquire_timeout(CONNECT_TIMEOUT);
    let pool = pool.connect_lazy_with(options);
    if let Err(error) = migrator(|(_, _, postgres)| postgres).run(&pool).await {
        pool.close().await;
        return Err(migration_error("in PostgreSQL", error));
    }
    Ok(pool)
}

/// Switches off SQLite's memory statistics, which take a global lock around every allocation.
#[expect(unsafe_code, reason = "no library has a way to it, and the lock costs a tenth of a job's cycle")]
fn configure_sqlite() {
    static ONCE: Once = Once::new();
    // SAFETY: the option takes one int. No connection of ours exists yet, and once SQLite is in use the call only
    // returns an error.
    ONCE.call_once(|| _ = unsafe { libsqlite3_sys::sqlite3_config(libsqlite3_sys::SQLITE_CONFIG_MEMSTATUS, 0) });
}

async fn open_sqlite(path: &Path) -> anyhow::Result<Arc<sqlite::Pool>> {
    configure_sqlite();
    // Created here so that it is private; SQLite gives its other files the same mode.
    let created = OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(path);
    created.with_context(|| format!("cannot open the database {}", path.display()))?;
    // Free pages can be given back only by a file that was made for it.
    let mode = match check_header(path)? {
        true => "PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL",
        false => "PRAGMA journal_mode = WAL",
    };
    let mut first = connect_once(path).await?;
    let opened = async {
        sqlx::raw_sql(mode).execute(&mut first).await.map_err(|error| open_error(path, error))?;
        migrator(|(_, sqlite, _)| sqlite).run(&mut first).await.map_err(|error| match error {
            MigrateError::Execute(error) => open_error(path, error),
            error => migration_error(path.display(), error),
        })?;
        // Before the first closes, or the log would be deleted, and a full disk may have no room to make it again.
        sqlite::Pool::open(path).with_context(|| format!("cannot open the database {}", path.display()))
    };
    let opened = opened.await;
    first.close().await?;
    opened
}

/// It reads nothing yet.
pub(super) async fn connect_once(path: &Path) -> anyhow::Result<SqliteConnection> {
    let options = SqliteConnectOptions::new().filename(path).disable_statement_logging();
    options.connect().await.map_err(|error| open_error(path, error))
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
