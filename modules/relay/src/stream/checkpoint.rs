//! A stream's graph and position on disk, always changed together.

use super::graph::{Changes, Graph};
use messaging_core::store::{Keeper, Store, Value};
use messaging_core::{Error, Refusal, StoreError, values};

const EDGES_PER_READ: usize = 16_384;

/// It keeps nothing between commits, and refuses publishes under `$relay`.
pub struct Checkpoints;

impl Keeper for Checkpoints {}

/// The next sequence number, and the graph before it.
pub async fn load(store: &Store) -> Result<(u64, Graph), StoreError> {
    let (next, db, mut graph) = (position(store).await?, &mut store.read().await?, Graph::default());
    let mut from = Some((i64::MIN, i64::MIN));
    while let Some((followed, follower)) = from {
        let sql =
            "SELECT followed, follower FROM relay_edges WHERE (followed, follower) >= (?, ?) ORDER BY 1, 2 LIMIT ?";
        let edges: Vec<(i64, i64)> = db.fetch_all(sql, values![followed, follower, EDGES_PER_READ]).await?;
        edges.iter().for_each(|edge| graph.set(edge.0.cast_unsigned(), edge.1.cast_unsigned(), true));
        from = edges.get(EDGES_PER_READ - 1).copied();
    }
    graph.changes = Some(Changes::default());
    Ok((next, graph))
}

pub async fn position(store: &Store) -> Result<u64, StoreError> {
    Ok(store
        .read()
        .await?
        .fetch_number("SELECT next_sequence FROM relay_stream", [])
        .await?
        .unwrap_or(1)
        .cast_unsigned())
}

/// In a cluster: makes the stream this node's, unless another has it. Returns this node's id.
pub async fn claim(store: &Store) -> Result<Option<i64>, Error> {
    let sql = "UPDATE relay_stream SET node = ? WHERE coalesce(node, ?) = ? OR node NOT IN {ids} RETURNING node";
    let claimed = store.write(0, move |writer| {
        Box::pin(async move {
            let (own, nodes) = (writer.unit.node(), Value::ids(writer.unit.nodes()));
            Ok(writer.unit.db.fetch_number(sql, values![own, own, own, nodes]).await?)
        })
    });
    claimed.await
}

/// If it fails, the node's id ends, and the claim with it.
pub async fn release(store: &Store, node: i64) {
    let sql = "UPDATE relay_stream SET node = NULL WHERE node = ?";
    let _ = store
        .write(0, move |writer| Box::pin(async move { Ok(writer.unit.db.execute(sql, values![node]).await?) }))
        .await;
}

/// `node` is from [`claim`], or 0.
pub async fn save(store: &Store, node: i64, next: u64, changes: &Changes) -> Result<(), Error> {
    let rows = |wanted: bool| {
        let mut edges = Vec::from_iter(changes.iter().filter(|(_, exists)| **exists == wanted).map(|(edge, _)| *edge));
        edges.sort_unstable();
        Vec::from_iter(
            edges.into_iter().map(|(followed, follower)| values![followed.cast_signed(), follower.cast_signed()]),
        )
    };
    let (added, removed) = (rows(true), rows(false));
    let saved = store.write(16 * changes.len(), move |writer| {
        Box::pin(async move {
            if writer.unit.node() != node { return Err(Refusal::conflict(super::source::LEFT_CLUSTER).into()); }
if !added.is_empty() {
                writer.unit.check_room()?;
            }
            let db = &mut writer.unit.db;
            let sql = "DELETE FROM relay_edges WHERE (followed, follower) IN (SELECT column1, column2 FROM (VALUES {rows}) AS v)";
            db.execute_batch(sql, removed).await?;
            db.execute_batch("INSERT INTO relay_edges (followed, follower) VALUES {rows} ON CONFLICT DO NOTHING", added).await?;
            Ok(db.execute("UPDATE relay_stream SET next_sequence = ?", values![next.cast_signed()]).await.map(drop)?)
        })
    });
    saved.await
}

pub async fn clear(store: &Store) -> Result<(), Error> {
    let sql = "DELETE FROM relay_edges; UPDATE relay_stream SET next_sequence = 1";
    store.write(0, move |writer| Box::pin(async move { Ok(writer.unit.db.script(sql).await?) })).await
}
