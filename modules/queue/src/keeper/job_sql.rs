//! The queries on jobs. Callers see single jobs; here they lie in [`Run`]s.
//!
//! States are spelled out as numbers, since SQLite uses a partial index only for a literal.

use super::runs::{self, Run};
use crate::job::{Head, Job, State};
use foldhash::{HashMap, HashSet};
use messaging_core::clock::Millis;
use messaging_core::store::{Db, Value};
use messaging_core::{StoreError, values};

/// Larger contents get a row of their own. Inside the run's they would spill into an overflow page, and be written
/// again with every lease.
const MAX_INLINE_BYTES: i64 = 800;
/// One read stops at the row that takes it past this.
pub const READ_BYTES: i64 = 4 << 20;
/// The end of a lease that lasts as long as its worker's connection.
pub const HELD: Millis = i64::MAX;

type Result<T> = std::result::Result<T, StoreError>;
/// A job's head, with the shelf it is on.
pub type Shelved = (i64, Head);

macro_rules! columns {
    () => {
        columns!("content")
    };
    ($content:literal) => {
        concat!(
            "shelf, position, id, state, attempts, lease, group_name, source, size, members, due_at, created_at, \
             first_taken_at, expires_at, error, ",
            $content
        )
    };
}

macro_rules! select {
    ($($rest:expr),+) => {
        concat!("SELECT ", columns!(), " FROM queue_jobs ", $($rest),+)
    };
}

/// The rows of a shelf from the one that holds a position on. It takes the shelf twice, the position and a limit.
macro_rules! from_position {
    () => {
        select!(
            "WHERE shelf = ? AND position >= coalesce((SELECT max(position) FROM queue_jobs WHERE shelf = ? AND position <= ?), 0)
             ORDER BY position LIMIT ?"
        )
    };
}

async fn fetch<const N: usize>(db: &mut Db, sql: &'static str, values: [Value; N]) -> Result<Vec<Run>> {
    let run = |(
        shelf,
        position,
        id,
        state,
        attempts,
        lease,
        group,
        source,
        size,
        members,
        due_at,
        created_at,
        first_taken_at,
        expires_at,
        error,
        contents,
    )| {
        let head =
            Head { position, id, state: State::from_number(state), attempts, lease, group, source, size, run: None };
        Run { shelf, head, members, due_at, created_at, first_taken_at, expires_at, error, contents }
    };
    Ok(db.fetch_all(sql, values).await?.into_iter().map(run).collect())
}

async fn fetch_contents(db: &mut Db, runs: &mut [Run]) -> Result<()> {
    if runs.iter().any(|run| run.contents.is_none()) {
        let ids = Value::ids(runs.iter().filter(|run| run.contents.is_none()).map(|run| run.head.id));
        let found = db.fetch_all("SELECT id, content FROM queue_contents WHERE id IN {ids}", [ids]).await?;
        let mut found = HashMap::<i64, Vec<u8>>::from_iter(found);
        runs.iter_mut().filter(|run| run.contents.is_none()).for_each(|run| run.contents = found.remove(&run.head.id));
    }
    Ok(())
}

/// The jobs of these runs that lie after a position, as far as `limit` and `room` bytes go.
async fn jobs_of(db: &mut Db, mut runs: Vec<Run>, after: i64, limit: usize, mut room: i64) -> Result<Vec<Job>> {
    let mut count = 0;
    runs.retain(|run| {
        let wanted = if run.head.position > after {
            run.len()
        } else {
            run.heads().filter(|head| head.position > after).count()
        };
        let is_needed = wanted > 0 && count < limit && room > 0;
        (count, room) = (count + wanted, room - if wanted > 0 { run.head.size } else { 0 });
        is_needed
    });
    fetch_contents(db, &mut runs).await?;
    runs.iter().flat_map(|run| run.jobs(|head| head.position > after)).take(limit).collect()
}

fn heads_of(runs: &[Run]) -> impl Iterator<Item = Head> {
    runs.iter().flat_map(Run::heads)
}

/// The heads of whole runs, up to the run that reaches `limit`.
fn shelved(runs: &[Run], limit: usize) -> Vec<Shelved> {
    let mut heads = Vec::new();
    for run in runs {
        if heads.len() < limit {
            heads.extend(run.heads().map(|head| (run.shelf, head)));
        }
    }
    heads
}

pub async fn insert(db: &mut Db, runs: Vec<Run>) -> Result<()> {
    let (mut rows, mut large) = (Vec::with_capacity(runs.len()), Vec::new());
    for Run { shelf, head, members, due_at, created_at, first_taken_at, expires_at, error, mut contents } in runs {
        let Head { position, id, state, attempts, lease, group, source, size, .. } = head;
        large.extend(contents.take_if(|_| size > MAX_INLINE_BYTES).map(|bytes| values![id, bytes]));
        rows.push(values![
            shelf,
            position,
            id,
            state as u8,
            attempts,
            lease,
            group,
            source,
            size,
            members,
            due_at,
            created_at,
            first_taken_at,
            expires_at,
            error,
            contents
        ]);
    }
    db.execute_batch("INSERT INTO queue_contents (id, content) VALUES {rows}", large).await?;
    db.execute_batch(concat!("INSERT INTO queue_jobs (", columns!(), ") VALUES {rows}"), rows).await.map(drop)
}

/// Gives each job of the runs that start at these positions a row of its own.
async fn break_up(db: &mut Db, shelf: i64, starts: Vec<i64>) -> Result<()> {
    if starts.is_empty() {
        return Ok(());
    }
    let sql = concat!(
        "DELETE FROM queue_jobs WHERE shelf = ? AND position IN {ids} AND members IS NOT NULL RETURNING ",
        columns!()
    );
    let mut runs = fetch(db, sql, values![shelf, Value::ids(starts.into_iter())]).await?;
    if !runs.is_empty() {
        fetch_contents(db, &mut runs).await?;
        delete_contents(db, runs.iter().map(|run| run.head.id)).await?;
        insert(db, runs.iter().flat_map(Run::broken_up).collect()).await?;
    }
    Ok(())
}

async fn delete_contents(db: &mut Db, ids: impl Iterator<Item = i64>) -> Result<()> {
    db.execute("DELETE FROM queue_contents WHERE id IN {ids}", [Value::ids(ids)]).await.map(drop)
}

/// Sees to it that the rows at the returned positions hold exactly these jobs.
async fn isolate(db: &mut Db, shelf: i64, heads: &[Head]) -> Result<Value> {
    break_up(db, shelf, runs::partly_covered(heads)).await?;
    Ok(Value::ids(heads.iter().map(|head| head.position)))
}

/// Jobs in any state, and whether they are the last.
pub async fn page(db: &mut Db, shelf: i64, after: i64, limit: usize) -> Result<(Vec<Job>, bool)> {
    let runs = fetch(db, from_position!(), values![shelf, shelf, after, limit + 2]).await?;
    let last = runs.last().and_then(|run| run.heads().last()).map(|head| head.position).filter(|&last| last > after);
    let jobs = jobs_of(db, runs, after, limit, READ_BYTES).await?;
    let is_end = jobs.last().map(|job| job.head.position) == last;
    Ok((jobs, is_end))
}

/// `likely_rows` is how many rows it may take, and becomes how many it took.
pub async fn ready(db: &mut Db, shelf: i64, limit: usize, likely_rows: &mut usize) -> Result<Vec<Job>> {
    // Contents of up to a page come along, which saves a query. Without the inner one, SQLite would walk the table
    // past every job that is not ready.
    let sql = concat!(
        "SELECT ",
        columns!("coalesce(content, (SELECT c.content FROM queue_contents c WHERE c.id = j.id AND j.size <= 4096))"),
        " FROM queue_jobs j WHERE shelf = ? AND position IN
         (SELECT position FROM queue_jobs WHERE shelf = ? AND state = 0 AND position > ? ORDER BY position LIMIT ?)
         ORDER BY position"
    );
    // How many rows hold `limit` jobs is not known, so those read first show how many more it may take.
    let (mut runs, mut rows) = (Vec::<Run>::new(), (*likely_rows).clamp(1, limit));
    while rows > 0 {
        let more = fetch(db, sql, values![shelf, shelf, runs.last().map_or(0, |run| run.head.position), rows]).await?;
        let is_end = more.len() < rows;
        runs.extend(more);
        let found: usize = runs.iter().map(Run::len).sum();
        rows = if is_end { 0 } else { (limit.saturating_sub(found) * runs.len()).div_ceil(found) };
    }
    let jobs = jobs_of(db, runs, 0, limit, READ_BYTES).await?;
    if !jobs.is_empty() {
        *likely_rows = jobs.chunk_by(|a, b| a.head.run.is_some() && a.head.run == b.head.run).count();
    }
    Ok(jobs)
}

pub async fn has_ready(db: &mut Db, shelf: i64) -> Result<bool> {
    let sql = "SELECT position FROM queue_jobs WHERE shelf = ? AND state = 0 ORDER BY position LIMIT 1";
    Ok(db.fetch_number(sql, values![shelf]).await?.is_some())
}

/// The jobs that follow this one in its group.
pub async fn behind(db: &mut Db, shelf: i64, head: &Head, limit: usize, room: i64) -> Result<Vec<Job>> {
    let sql = select!(
        "WHERE shelf = ? AND position IN (SELECT position FROM queue_jobs
         WHERE shelf = ? AND group_name = ? AND position > ? ORDER BY position LIMIT ?) ORDER BY position"
    );
    let runs = fetch(db, sql, values![shelf, shelf, head.group.clone(), head.position, limit]).await?;
    jobs_of(db, runs, 0, limit, room).await
}

/// The grouped jobs that are leased under this lease.
pub async fn grouped_under(db: &mut Db, shelf: i64, lease: i64) -> Result<Vec<Job>> {
    let sql = select!(
        "WHERE shelf = ? AND lease = ? AND position IN
         (SELECT position FROM queue_jobs WHERE shelf = ? AND group_name IS NOT NULL AND state = 3) ORDER BY position"
    );
    let runs = fetch(db, sql, values![shelf, lease, shelf]).await?;
    jobs_of(db, runs, 0, usize::MAX, i64::MAX).await
}

/// The jobs at these positions, in order.
pub async fn at(db: &mut Db, shelf: i64, positions: impl Iterator<Item = i64>) -> Result<Vec<Head>> {
    let sql = select!(
        "WHERE shelf = ? AND position IN
         (SELECT (SELECT max(position) FROM queue_jobs WHERE shelf = ? AND position <= wanted.value) FROM {ids} AS wanted)
         ORDER BY position"
    );
    let wanted = HashSet::from_iter(positions);
    let runs = fetch(db, sql, values![shelf, shelf, Value::ids(wanted.iter().copied())]).await?;
    Ok(heads_of(&runs).filter(|head| wanted.contains(&head.position)).collect())
}

/// The first jobs of a shelf after a position.
pub async fn first(db: &mut Db, shelf: i64, after: i64, limit: usize) -> Result<Vec<Head>> {
    let runs = fetch(db, from_position!(), values![shelf, shelf, after, limit + 1]).await?;
    Ok(heads_of(&runs).filter(|head| head.position > after).take(limit).collect())
}

/// Of the first jobs, about `limit` that were created no later than `time`.
pub async fn older_than(db: &mut Db, shelf: i64, time: Millis, limit: usize) -> Result<Vec<Head>> {
    let sql = select!(
        "WHERE shelf = ? AND created_at <= ? AND position IN (SELECT position FROM queue_jobs WHERE shelf = ? ORDER BY position LIMIT ?)"
    );
    Ok(shelved(&fetch(db, sql, values![shelf, time, shelf, limit]).await?, limit)
        .into_iter()
        .map(|(_, head)| head)
        .collect())
}

/// When the first job of each shelf was created.
pub async fn oldest(db: &mut Db, shelves: impl Iterator<Item = i64>) -> Result<HashMap<i64, Option<Millis>>> {
    let sql = "SELECT value, (SELECT created_at FROM queue_jobs WHERE shelf = value ORDER BY position LIMIT 1) FROM {ids} AS shelves";
    Ok(db.fetch_all(sql, [Value::ids(shelves)]).await?.into_iter().collect())
}

pub async fn due(db: &mut Db, now: Millis, limit: usize) -> Result<Vec<Shelved>> {
    Ok(shelved(&fetch(db, select!("WHERE due_at <= ? ORDER BY due_at LIMIT ?"), values![now, limit]).await?, limit))
}

pub async fn expired(db: &mut Db, now: Millis, limit: usize) -> Result<Vec<Shelved>> {
    Ok(shelved(
        &fetch(db, select!("WHERE expires_at <= ? ORDER BY expires_at LIMIT ?"), values![now, limit]).await?,
        limit,
    ))
}

/// Jobs that connections hold: under one lease, or all.
pub async fn held(db: &mut Db, lease: Option<i64>) -> Result<Vec<Shelved>> {
    Ok(shelved(
        &fetch(db, select!("WHERE due_at = ? AND lease = coalesce(?, lease)"), values![HELD, lease]).await?,
        usize::MAX,
    ))
}

/// The posts that a user made on a shelf. Each has a row of its own, and its content starts with its sender's id.
pub async fn sent_by(db: &mut Db, shelf: i64, user_id: i64) -> Result<Vec<Head>> {
    let sql = select!(
        "WHERE shelf = ? AND substr(coalesce(content, (SELECT c.content FROM queue_contents c WHERE c.id = queue_jobs.id)), 1, 8) = ?"
    );
    Ok(heads_of(&fetch(db, sql, values![shelf, &user_id.to_be_bytes()[..]]).await?).collect())
}

pub async fn next_deadline(db: &mut Db) -> Result<Option<Millis>> {
    let sql = "SELECT min(time) FROM (SELECT min(due_at) AS time FROM queue_jobs WHERE due_at IS NOT NULL
               UNION ALL SELECT min(expires_at) FROM queue_jobs WHERE expires_at IS NOT NULL) AS deadlines";
    Ok(db.fetch_number(sql, []).await?.filter(|&time| time != HELD))
}

pub async fn lease(db: &mut Db, shelf: i64, heads: &[Head], (lease, until): (i64, Millis), now: Millis) -> Result<()> {
    let sql = "UPDATE queue_jobs SET state = 3, lease = ?, due_at = ?, attempts = attempts + 1,
               first_taken_at = coalesce(first_taken_at, ?) WHERE shelf = ? AND position IN {ids}";
    let positions = isolate(db, shelf, heads).await?;
    db.execute(sql, values![lease, until, now, shelf, positions]).await.map(drop)
}

pub async fn set_state(db: &mut Db, shelf: i64, heads: &[Head], state: State, due_at: Option<Millis>) -> Result<()> {
    let sql = "UPDATE queue_jobs SET state = ?, due_at = ? WHERE shelf = ? AND position IN {ids}";
    let positions = isolate(db, shelf, heads).await?;
    db.execute(sql, values![state as u8, due_at, shelf, positions]).await.map(drop)
}

pub async fn uncount_attempt(db: &mut Db, shelf: i64, heads: &[Head]) -> Result<()> {
    let sql = "UPDATE queue_jobs SET attempts = attempts - 1 WHERE shelf = ? AND position IN {ids}";
    let positions = isolate(db, shelf, heads).await?;
    db.execute(sql, values![shelf, positions]).await.map(drop)
}

pub async fn delete(db: &mut Db, shelf: i64, heads: &[Head]) -> Result<()> {
    let positions = isolate(db, shelf, heads).await?;
    db.execute("DELETE FROM queue_jobs WHERE shelf = ? AND position IN {ids}", values![shelf, positions]).await?;
    let may_have_row =
        |head: &&Head| head.size > MAX_INLINE_BYTES || head.run.is_some_and(|(start, _)| start == head.position);
    match Vec::from_iter(heads.iter().filter(may_have_row).map(|head| head.id)) {
        ids if ids.is_empty() => Ok(()),
        ids => delete_contents(db, ids.into_iter()).await,
    }
}

/// Why jobs move: they died in a queue for a reason, or else start afresh at this time.
pub enum Cause<'a> {
    Death { source: &'a str, error: &'a str },
    Revival(Millis),
}

/// Moves each job from its old head's place to its new head's. Dead jobs do not expire.
pub async fn relocate(db: &mut Db, (from, to): (i64, i64), moves: &[(Head, Head)], cause: &Cause<'_>) -> Result<()> {
    break_up(db, from, moves.iter().filter_map(|(old, _)| Some(old.run?.0)).collect()).await?;
    let sql = "UPDATE queue_jobs SET shelf = v.column3, position = v.column4, state = v.column5, attempts = v.column6,
                   source = v.column7, error = v.column8, created_at = coalesce(v.column9, created_at),
                   due_at = NULL, expires_at = NULL, lease = 0
               FROM (VALUES {rows}) AS v WHERE shelf = v.column1 AND position = v.column2";
    let (source, error, created_at) = match *cause {
        Cause::Death { source, error } => (Some(source), Some(error), None),
        Cause::Revival(now) => (None, None, Some(now)),
    };
    let row = |(old, new): &(Head, Head)| {
        values![from, old.position, to, new.position, new.state as u8, new.attempts, source, error, created_at]
    };
    db.execute_batch(sql, moves.iter().map(row).collect()).await.map(drop)
}

/// Makes the first job of each group ready, unless it is delayed or one of the group is leased.
pub async fn advance_groups(db: &mut Db, groups: impl Iterator<Item = (i64, String)>) -> Result<()> {
    let sql = "UPDATE queue_jobs SET state = 0 FROM (
                   SELECT v.column1 AS its_shelf,
                          (SELECT position FROM queue_jobs WHERE shelf = v.column1 AND group_name = v.column2
                           ORDER BY position LIMIT 1) AS its_position
                   FROM (VALUES {rows}) AS v
                   WHERE NOT EXISTS (SELECT 1 FROM queue_jobs WHERE shelf = v.column1 AND group_name = v.column2 AND state = 3)
               ) AS firsts WHERE shelf = its_shelf AND position = its_position AND state = 1";
    db.execute_batch(sql, groups.map(|(shelf, group)| values![shelf, group]).collect()).await.map(drop)
}

pub async fn discard(db: &mut Db, shelf: i64) -> Result<()> {
    db.execute("INSERT INTO queue_discarded (shelf) VALUES (?)", values![shelf]).await.map(drop)
}

/// Deletes a slice of the discarded jobs, and returns whether there may be more.
pub async fn purge_discarded(db: &mut Db, limit: usize) -> Result<bool> {
    let Some(shelf) = db.fetch_number("SELECT min(shelf) FROM queue_discarded", []).await? else { return Ok(false) };
    let heads = first(db, shelf, 0, limit).await?;
    delete(db, shelf, &heads).await?;
    if heads.len() < limit {
        db.execute("DELETE FROM queue_discarded WHERE shelf = ?", values![shelf]).await?;
    }
    Ok(true)
}
