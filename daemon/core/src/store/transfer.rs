//! Copying an SQLite installation into PostgreSQL.

use super::database::{self, Database, Location, MIGRATIONS};
use super::{Db, Value, digest};
use crate::config::Plan;
use crate::data_dir::{self, DataDir};
use anyhow::{Context, bail, ensure};
use bytes::BufMut;
use futures_util::TryStreamExt;
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{AssertSqlSafe, ColumnIndex, ConnectOptions, Connection, Decode, PgConnection, SqliteConnection, Type};

const SEND_BYTES: usize = 1 << 20;
/// Each has one row from the start.
const SEEDED_TABLES: [&str; 2] = ["counter", "relay_stream"];

struct Table {
    name: String,
    /// Those that both databases have, each with its type in SQLite.
    columns: Vec<(String, String)>,
    rows: u64,
}

impl Table {
    fn list(&self) -> String {
        Vec::from_iter(self.columns.iter().map(|(name, _)| format!("\"{name}\""))).join(", ")
    }

    fn select(&self) -> AssertSqlSafe<String> {
        AssertSqlSafe(format!("SELECT {} FROM {}", self.list(), self.name))
    }

    /// Appends a row in the binary form of `COPY`, and adds it to the tally.
    fn put<R: sqlx::Row>(&self, row: &R, out: &mut Vec<u8>, tally: &mut Tally) -> sqlx::Result<()>
    where
        usize: ColumnIndex<R>,
        for<'r> i64: Decode<'r, R::Database> + Type<R::Database>,
        for<'r> String: Decode<'r, R::Database> + Type<R::Database>,
        for<'r> Vec<u8>: Decode<'r, R::Database> + Type<R::Database>,
    {
        let start = out.len();
        out.put_u16(self.columns.len() as u16);
        for (index, (_, kind)) in self.columns.iter().enumerate() {
            let mut value = match kind.as_str() {
                "INTEGER" => Value::Integer(row.try_get(index)?),
                "TEXT" => Value::Text(row.try_get(index)?),
                _ => Value::Bytes(row.try_get(index)?),
            };
            value.fit_for_postgres();
            let bytes = match value {
                Value::Integer(number) => number.map(|number| number.to_be_bytes().into()),
                Value::Text(text) => text.map(String::into_bytes),
                Value::Bytes(bytes) => bytes,
            };
            out.put_i32(bytes.as_ref().map_or(-1, |bytes| bytes.len() as i32));
            out.extend(bytes.unwrap_or_default());
        }
        let digest = digest(&[&out[start..]]).try_into().map_or(0, u128::from_be_bytes);
        *tally = Tally { rows: tally.rows + 1, sum: tally.sum.wrapping_add(digest) };
        Ok(())
    }
}

/// It stands for a table's rows in any order.
#[derive(Default, PartialEq, Eq)]
struct Tally {
    rows: u64,
    sum: u128,
}

/// Copies the database in the data folder of a daemon that is stopped into the cluster's, which must be empty, and
/// reads it back. It is one transaction. `progress` gets steps done and in all. Returns the tables and the rows.
pub async fn migrate(plan: &Plan, mut progress: impl FnMut(u64, u64)) -> anyhow::Result<(usize, u64)> {
    if !matches!(plan.database, Location::Postgres(_)) {
        bail!("the configuration has no `[cluster]` table, which names the PostgreSQL database to copy into");
    }
    let file = plan.config.data_dir.join(data_dir::DATABASE);
    database::check_header(&file)?;
    let _locked = DataDir::lock(&plan.config.data_dir)?;
    // Opened in any other way, a database without a log would get one.
    let has_log = file.with_extension("db-wal").exists();
    let options = SqliteConnectOptions::new().filename(&file).read_only(true).immutable(!has_log);
    let mut source = options.disable_statement_logging().connect().await?;
    let version = sqlx::query_scalar("SELECT max(version) FROM _sqlx_migrations").fetch_one(&mut source).await;
    let version: i64 = version.map_err(|error| database::open_error(&file, error))?;
    ensure!(
        version as usize == MIGRATIONS.len(),
        "{} was last opened by another version of messagingd. Start this one once without `[cluster]`",
        file.display()
    );

    let Db::Postgres(mut connection) = Database::open(&plan.database).await?.connect().await? else { unreachable!() };
    let mut target = connection.begin().await?;
    while sqlx::query_scalar::<_, i64>("SELECT take_turn()").fetch_one(&mut *target).await? == 0 {}
    let last_id: i64 = sqlx::query_scalar("SELECT last_id FROM counter").fetch_one(&mut *target).await?;
    ensure!(last_id == 0, "the PostgreSQL database holds data already, and was left alone. Name an empty one");

    let tables = tables(&mut source, &mut target).await?;
    let (rows, mut done) = (tables.iter().map(|table| table.rows).sum(), 0);
    let mut step = || {
        done += 1;
        progress(done, 2 * rows);
    };
    for table in &tables {
        let failed = || format!("the table {} was not copied, and nothing was changed", table.name);
        let copied = copy(table, &mut source, &mut target, &mut step).await.with_context(failed)?;
        let found = read_back(table, &mut target, &mut step).await.with_context(failed)?;
        ensure!(found == copied && found.rows == table.rows, "{}: its copy differs from it", failed());
    }
    target.commit().await?;
    source.close().await?;
    Ok((tables.len(), rows))
}

async fn tables(source: &mut SqliteConnection, target: &mut PgConnection) -> sqlx::Result<Vec<Table>> {
    let sql = "SELECT CAST(tablename AS TEXT) FROM pg_tables WHERE schemaname = current_schema() AND tablename <> '_sqlx_migrations'";
    let (known, mut tables): (Vec<String>, _) = (sqlx::query_scalar(sql).fetch_all(target).await?, Vec::new());
    let own: Vec<String> =
        sqlx::query_scalar("SELECT name FROM sqlite_schema WHERE type = 'table'").fetch_all(&mut *source).await?;
    // The others are SQLite's index of words, which PostgreSQL builds for itself.
    for name in own.into_iter().filter(|name| known.contains(name)) {
        let columns =
            sqlx::query_as("SELECT name, type FROM pragma_table_info(?)").bind(&name).fetch_all(&mut *source).await?;
        let rows =
            sqlx::query_scalar(AssertSqlSafe(format!("SELECT count(*) FROM {name}"))).fetch_one(&mut *source).await?;
        tables.push(Table { name, columns, rows });
    }
    Ok(tables)
}

async fn copy(
    table: &Table,
    source: &mut SqliteConnection,
    target: &mut PgConnection,
    step: &mut impl FnMut(),
) -> sqlx::Result<Tally> {
    if SEEDED_TABLES.contains(&table.name.as_str()) {
        sqlx::query(AssertSqlSafe(format!("DELETE FROM {}", table.name))).execute(&mut *target).await?;
    }
    let mut sink =
        target.copy_in_raw(&format!("COPY {} ({}) FROM STDIN (FORMAT binary)", table.name, table.list())).await?;
    let (mut out, mut tally) = (b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0".to_vec(), Tally::default());
    let mut rows = sqlx::query(table.select()).fetch(source);
    while let Some(row) = rows.try_next().await? {
        table.put(&row, &mut out, &mut tally)?;
        if out.len() >= SEND_BYTES {
            sink.send(std::mem::take(&mut out)).await?;
        }
        step();
    }
    out.put_i16(-1);
    sink.send(out).await?;
    sink.finish().await.map(|_| tally)
}

async fn read_back(table: &Table, target: &mut PgConnection, step: &mut impl FnMut()) -> sqlx::Result<Tally> {
    let (mut rows, mut tally) = (sqlx::query(table.select()).fetch(target), Tally::default());
    while let Some(row) = rows.try_next().await? {
        table.put(&row, &mut Vec::new(), &mut tally)?;
        step();
    }
    Ok(tally)
}
