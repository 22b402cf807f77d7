//! One way to run a query on either database.
//!
//! Queries are written once, with `?` for each value and `IN {ids}` for a list of ids. Every number is a 64-bit integer, flags too.

use super::sqlite::Lease;
use crate::StoreError;
use futures_util::future::BoxFuture;
use sqlx::pool::PoolConnection;
use sqlx::postgres::{PgArguments, PgRow};
use sqlx::query::Query;
use sqlx::{AssertSqlSafe, FromRow, Postgres, SqlSafeStr, SqlStr};
use std::fmt::Write;
use std::time::Duration;

/// A batch is cut into statements of these many rows, so that few distinct ones are ever prepared.
const BATCH_SIZES: [usize; 8] = [256, 64, 32, 16, 8, 4, 2, 1];

const CLOSE_TIMEOUT: Duration = Duration::from_secs(30);
const SQLITE_IDS: &str = "(SELECT value FROM json_each(?))";
const POSTGRES_IDS: &str = "(SELECT CAST(value AS BIGINT) AS value FROM json_array_elements_text(CAST(? AS json)))";

/// A bound value. A NULL has a type, because PostgreSQL asks for one.
#[derive(Clone, Debug)]
pub enum Value {
    Integer(Option<i64>),
    Text(Option<String>),
    Bytes(Option<Vec<u8>>),
}

macro_rules! value_from {
    ($variant:ident: $($source:ty),+) => {$(
        impl From<$source> for Value {
            fn from(value: $source) -> Self {
                Value::$variant(Some(value.into()))
            }
        }
        impl From<Option<$source>> for Value {
            fn from(value: Option<$source>) -> Self {
                Value::$variant(value.map(Into::into))
            }
        }
    )+};
}
value_from!(Integer: i64, u32, u16, u8, bool);
value_from!(Text: String, &str);
value_from!(Bytes: Vec<u8>, &[u8]);

impl From<usize> for Value {
    fn from(value: usize) -> Self {
        Value::Integer(Some(value.try_into().unwrap_or(i64::MAX)))
    }
}

impl Value {
    /// The value for an `{ids}`, which is a table with the column `value`: any number of ids, bound as one.
    pub fn ids(ids: impl Iterator<Item = i64>) -> Self {
        Value::Text(serde_json::to_string(&Vec::from_iter(ids)).ok())
    }

    /// PostgreSQL takes no text with a NUL, and would fail everybody's commit over it.
    pub(super) fn fit_for_postgres(&mut self) {
        if let Value::Text(Some(text)) = self
            && text.contains('\0')
        {
            *text = text.replace('\0', "\u{fffd}");
        }
    }
}

/// An array of [`Value`]s.
#[macro_export]
macro_rules! values {
    ($($value:expr),* $(,)?) => { [$($crate::store::Value::from($value)),*] };
}

/// A tuple that a row can be read into.
pub trait Row:
    for<'r> TryFrom<&'r rusqlite::Row<'r>, Error = rusqlite::Error> + for<'r> FromRow<'r, PgRow> + Send + Unpin + 'static
{
}
impl<T> Row for T where
    T: for<'r> TryFrom<&'r rusqlite::Row<'r>, Error = rusqlite::Error>
        + for<'r> FromRow<'r, PgRow>
        + Send
        + Unpin
        + 'static
{
}

/// A connection to the database.
///
/// Its futures are boxed, or the drivers' code would be compiled again into every caller.
pub enum Db {
    Sqlite(Lease),
    Postgres(PoolConnection<Postgres>),
}

fn bound(sql: SqlStr, values: Vec<Value>) -> Query<'static, Postgres, PgArguments> {
    values.into_iter().fold(sqlx::query(sql), |query, value| match value {
        Value::Integer(value) => query.bind(value),
        Value::Text(value) => query.bind(value),
        Value::Bytes(value) => query.bind(value),
    })
}

fn fetch_rows(
    connection: &mut PoolConnection<Postgres>,
    sql: SqlStr,
    values: Vec<Value>,
) -> BoxFuture<'_, sqlx::Result<Vec<PgRow>>> {
    Box::pin(bound(sql, values).fetch_all(&mut **connection))
}

fn read_rows<R: Row>(rows: Vec<PgRow>) -> Result<Vec<R>, StoreError> {
    rows.iter().map(|row| Ok(R::from_row(row)?)).collect()
}

impl Db {
    pub fn is_sqlite(&self) -> bool {
        matches!(self, Db::Sqlite(_))
    }

    /// Runs a statement and returns how many rows it changed.
    pub async fn execute<const N: usize>(&mut self, sql: &'static str, values: [Value; N]) -> Result<u64, StoreError> {
        self.run(self.in_dialect(sql.into_sql_str()), values.into()).await
    }

    pub async fn fetch_all<R: Row, const N: usize>(
        &mut self,
        sql: &'static str,
        values: [Value; N],
    ) -> Result<Vec<R>, StoreError> {
        self.query(self.in_dialect(sql.into_sql_str()), values.into()).await
    }

    pub async fn fetch_optional<R: Row, const N: usize>(
        &mut self,
        sql: &'static str,
        values: [Value; N],
    ) -> Result<Option<R>, StoreError> {
        Ok(self.fetch_all(sql, values).await?.into_iter().next())
    }

    /// The single number that a query gives; `None` for NULL or no row.
    pub async fn fetch_number<const N: usize>(
        &mut self,
        sql: &'static str,
        values: [Value; N],
    ) -> Result<Option<i64>, StoreError> {
        Ok(self.fetch_optional::<(Option<i64>,), N>(sql, values).await?.and_then(|row| row.0))
    }

    /// Runs a statement over many rows. `{rows}` in it stands for `(?, ?), (?, ?), …`.
    pub async fn execute_batch<const N: usize>(
        &mut self,
        sql: &'static str,
        rows: Vec<[Value; N]>,
    ) -> Result<u64, StoreError> {
        let mut changed = 0;
        // A failure undoes the whole commit, so SQLite need not copy each page to be able to undo the statement.
        let rewritten = sql.strip_prefix("INSERT INTO").filter(|_| self.is_sqlite() && rows.len() > 1);
        let rewritten = rewritten.map(|rest| format!("INSERT OR FAIL INTO{rest}"));
        for (statement, values) in batches(rewritten.as_deref().unwrap_or(sql), rows) {
            changed += self.run(self.in_dialect(statement), values).await?;
        }
        Ok(changed)
    }

    /// As [`Db::execute_batch`], for a statement that returns rows.
    pub async fn fetch_batch<R: Row, const N: usize>(
        &mut self,
        sql: &'static str,
        rows: Vec<[Value; N]>,
    ) -> Result<Vec<R>, StoreError> {
        let mut found = Vec::new();
        for (statement, values) in batches(sql, rows) {
            found.append(&mut self.query(self.in_dialect(statement), values).await?);
        }
        Ok(found)
    }

    /// Runs statements that take no values, without preparing them.
    pub fn script(&mut self, sql: impl SqlSafeStr) -> BoxFuture<'_, Result<(), StoreError>> {
        let sql = sql.into_sql_str();
        Box::pin(async {
            match self {
                Db::Sqlite(lease) => lease.script(sql).await,
                Db::Postgres(connection) => Ok(sqlx::raw_sql(sql).execute(&mut **connection).await.map(drop)?),
            }
        })
    }

    /// As [`Db::script`], with the rows of all its statements.
    pub(super) async fn fetch_script<R: Row>(&mut self, sql: impl SqlSafeStr) -> Result<Vec<R>, StoreError> {
        let Db::Postgres(connection) = self else { unreachable!("only a cluster needs it") };
        read_rows(sqlx::raw_sql(sql).fetch_all(&mut **connection).await?)
    }

    /// Gives the connection up, which rolls back what it has not committed.
    pub(super) async fn close(self) {
        if let Db::Postgres(connection) = self
            && let Ok(Err(error)) = tokio::time::timeout(CLOSE_TIMEOUT, connection.close()).await
        {
            tracing::debug!(%error, "a database connection did not close cleanly");
        }
    }

    fn run(&mut self, sql: SqlStr, mut values: Vec<Value>) -> BoxFuture<'_, Result<u64, StoreError>> {
        self.prepare_values(&sql, &mut values);
        match self {
            Db::Sqlite(lease) => Box::pin(lease.execute(sql, values)),
            Db::Postgres(connection) => {
                Box::pin(async { Ok(bound(sql, values).execute(&mut **connection).await?.rows_affected()) })
            }
        }
    }

    async fn query<R: Row>(&mut self, sql: SqlStr, mut values: Vec<Value>) -> Result<Vec<R>, StoreError> {
        self.prepare_values(&sql, &mut values);
        match self {
            Db::Sqlite(lease) => lease.query(sql, values).await,
            Db::Postgres(connection) => read_rows(fetch_rows(connection, sql, values).await?),
        }
    }

    fn prepare_values(&self, sql: &SqlStr, values: &mut [Value]) {
        // SQLite would read a missing value as NULL.
        debug_assert_eq!(sql.as_str().matches(['?', '$']).count(), values.len(), "{}", sql.as_str());
        if !self.is_sqlite() {
            values.iter_mut().for_each(Value::fit_for_postgres);
        }
    }

    /// Numbers the placeholders for PostgreSQL. SQLite takes `$N` too, but binds it many times slower.
    fn in_dialect(&self, sql: SqlStr) -> SqlStr {
        if self.is_sqlite() {
            return match sql.as_str() {
                text if text.contains("{ids}") => AssertSqlSafe(text.replace("{ids}", SQLITE_IDS)).into_sql_str(),
                _ => sql,
            };
        }
        let text = sql.as_str().replace("{ids}", POSTGRES_IDS);
        let mut parts = text.split('?');
        let mut numbered = parts.next().unwrap_or_default().to_owned();
        for (index, part) in parts.enumerate() {
            let _ = write!(numbered, "${}{part}", index + 1);
        }
        AssertSqlSafe(numbered).into_sql_str()
    }
}

fn batches<const N: usize>(sql: &str, rows: Vec<[Value; N]>) -> impl Iterator<Item = (SqlStr, Vec<Value>)> {
    let mut rows = rows.into_iter();
    std::iter::from_fn(move || {
        let count = BATCH_SIZES.into_iter().find(|&size| size <= rows.len())?;
        let placeholders = format!("({}),", ["?"; N].join(",")).repeat(count);
        let statement = sql.replace("{rows}", placeholders.trim_end_matches(','));
        Some((AssertSqlSafe(statement).into_sql_str(), rows.by_ref().take(count).flatten().collect()))
    })
}
