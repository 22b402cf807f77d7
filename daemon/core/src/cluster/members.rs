//! Who is in the cluster. PostgreSQL decides: a node is in for as long as its writer's session lasts, which holds an
//! advisory lock on the node's id. The server ends a session that has gone silent.

use super::{Cluster, Roster, memos};
use crate::clock::{Millis, Time};
use crate::store::{Db, Keeper, Note, Unit};
use crate::{StoreError, values};
use async_trait::async_trait;
use serde::Serialize;
use sqlx::AssertSqlSafe;
use std::collections::{BTreeMap, BTreeSet};

const NAME: &str = "nodes";
const VERSION: &str = env!("CARGO_PKG_VERSION");
const MEMO_SWEEP_INTERVAL: Millis = 60_000;
const MOST_DIFFERENCES: usize = 8;

/// By key: a digest of each setting that should be the same on all nodes.
pub type Settings = BTreeMap<String, Vec<u8>>;

/// True for the row of another node whose session has ended. It takes this node's id.
macro_rules! has_left {
    () => {
        "id <> ? AND pg_try_advisory_xact_lock_shared(id)"
    };
}

pub struct Members {
    cluster: Cluster,
    /// False while the keepers load.
    has_joined: bool,
}

impl Members {
    pub fn new(cluster: Cluster) -> Self {
        Members { cluster, has_joined: false }
    }

    /// Also outside a transaction.
    pub async fn has_anybody_left(unit: &mut Unit) -> Result<bool, StoreError> {
        let (sql, own) = (concat!("SELECT count(*) FROM cluster_nodes WHERE ", has_left!()), unit.node());
        Ok(unit.db.fetch_number(sql, values![own]).await? > Some(0))
    }

    pub async fn remove_those_who_left(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        let own = unit.node();
        if unit.db.execute(concat!("DELETE FROM cluster_nodes WHERE ", has_left!()), values![own]).await? > 0 {
            self.announce(unit, own).await?;
        }
        Ok(())
    }

    pub async fn set_settings(&mut self, unit: &mut Unit, settings: Settings) -> Result<(), StoreError> {
        let (own, stored) = (unit.node(), postcard::to_stdvec(&settings)?);
        *self.cluster.0.settings.lock() = settings;
        unit.db.execute("UPDATE cluster_nodes SET settings = ? WHERE id = ?", values![stored, own]).await?;
        self.announce(unit, own).await
    }

    async fn announce(&self, unit: &mut Unit, own: i64) -> Result<(), StoreError> {
        let nodes: Vec<(i64, String)> = unit.db.fetch_all("SELECT id, name FROM cluster_nodes", []).await?;
        self.show(unit, Roster { own, nodes: nodes.iter().cloned().collect() }).await?;
        unit.tell(NAME, || nodes);
        Ok(())
    }

    async fn show(&self, unit: &mut Unit, roster: Roster) -> Result<(), StoreError> {
        let old = self.cluster.0.roster.borrow().clone();
        for (_, node) in old.nodes.iter().filter(|(id, _)| !roster.nodes.contains_key(id)) {
            tracing::info!(?node, "a node has left the cluster");
        }
        for (_, node) in roster.nodes.iter().filter(|(id, _)| !old.nodes.contains_key(id)) {
            tracing::info!(?node, "a node is in the cluster");
        }
        unit.set_roster(roster.clone());
        self.cluster.set_roster(roster);
        for node in self.cluster.nodes(&mut unit.db).await? {
            node.difference().inspect(|warning| tracing::warn!("{warning}"));
        }
        Ok(())
    }
}

#[async_trait]
impl Keeper for Members {
    fn name(&self) -> &'static str {
        NAME
    }

    async fn load(&mut self, _unit: &mut Unit) -> Result<(), StoreError> {
        self.has_joined = false;
        Ok(())
    }

    /// Joins under a new id.
    async fn resume(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        let (shared, former, now, db) = (&self.cluster.0, unit.node(), unit.now(), &mut unit.db);
        db.execute(concat!("DELETE FROM cluster_nodes WHERE id = ? OR ", has_left!()), values![former, former]).await?;
        if db.fetch_number("SELECT id FROM cluster_nodes WHERE name = ?", values![&*shared.name]).await?.is_some() {
            let name = &shared.name;
            return Err(StoreError::new(format!(
                "a node named {name:?} is in the cluster; give each its own `cluster.node`"
            )));
        }
        // The database may be a copy of one whose cluster uses the same NATS.
        db.script("UPDATE counter SET cluster = gen_random_uuid() WHERE NOT EXISTS (SELECT FROM cluster_nodes)")
            .await?;
        let sql = "INSERT INTO cluster_nodes (name, version, joined_at, settings) VALUES (?, ?, ?, ?) RETURNING id";
        let settings = postcard::to_stdvec(&*shared.settings.lock())?;
        let own = db.fetch_number(sql, values![&*shared.name, VERSION, now, settings]).await?.unwrap_or_default();
        db.script(AssertSqlSafe(format!("SELECT pg_advisory_lock({own})"))).await?;
        let prefix: Option<(String,)> = db.fetch_optional("SELECT cluster FROM counter", []).await?;
        *shared.prefix.lock() = prefix.unwrap_or_default().0;
        self.has_joined = true;
        self.announce(unit, own).await
    }

    async fn catch_up(&mut self, unit: &mut Unit, note: Note<'_>) -> Result<(), StoreError> {
        if !self.has_joined {
            return Ok(());
        }
        let nodes: Vec<(i64, String)> = note.read()?;
        self.show(unit, Roster { own: unit.node(), nodes: nodes.into_iter().collect() }).await
    }

    async fn handle_deadline(&mut self, unit: &mut Unit) -> Result<Option<Millis>, StoreError> {
        memos::expire(&mut unit.db).await?;
        Ok(Some(unit.now() + MEMO_SWEEP_INTERVAL))
    }
}

#[derive(Serialize, utoipa::ToSchema)]
#[schema(as = Node)]
pub struct NodeView {
    name: String,
    version: String,
    joined_at: Time,
    /// It runs bridges and notifiers.
    leads: bool,
    /// It is the one that answers.
    is_this: bool,
    /// Live messages get to it from this one.
    in_reach: bool,
    /// The settings in which it differs from this one.
    differences: Vec<String>,
}

impl NodeView {
    fn difference(&self) -> Option<String> {
        let (name, count) = (&self.name, self.differences.len());
        let keys = self.differences[..count.min(MOST_DIFFERENCES)].join("`, `");
        let more = if count > MOST_DIFFERENCES { " and more" } else { "" };
        (count > 0).then(|| format!("the node {name:?} differs from this one in `{keys}`{more}"))
    }
}

impl Cluster {
    async fn nodes(&self, db: &mut Db) -> Result<Vec<NodeView>, StoreError> {
        let sql = "SELECT id, name, version, joined_at, settings FROM cluster_nodes ORDER BY id";
        let rows: Vec<(i64, String, String, Millis, Vec<u8>)> = db.fetch_all(sql, []).await?;
        let (own, links, mut nodes) = (self.0.settings.lock(), self.0.links.load(), Vec::new());
        for (id, name, version, joined_at, settings) in rows {
            let theirs: Settings = postcard::from_bytes(&settings)?;
            let differences = own.keys().chain(theirs.keys()).filter(|key| own.get(*key) != theirs.get(*key)).cloned();
            let (differences, is_this) = (Vec::from_iter(BTreeSet::from_iter(differences)), name == self.0.name);
            let in_reach = is_this || links.get(&id).is_some_and(|link| link.is_in_reach());
            nodes.push(NodeView {
                name,
                version,
                joined_at: Time(joined_at),
                leads: nodes.is_empty(),
                is_this,
                in_reach,
                differences,
            });
        }
        Ok(nodes)
    }

    /// The nodes by name, and what is wrong with them.
    pub(crate) async fn report(&self) -> (Vec<NodeView>, Vec<String>) {
        let mut nodes = async { self.nodes(&mut self.0.store.read().await?).await }.await.unwrap_or_default();
        nodes.sort_by(|a, b| a.name.cmp(&b.name));
        let nats = self.0.nats_problem.lock().clone();
        let mut warnings = Vec::from_iter(
            nats.iter().map(|cause| format!("NATS is away, so live messages stay on this node: {cause}")),
        );
        for node in &nodes {
            let NodeView { name, version, .. } = node;
            warnings.extend(node.difference());
            warnings.extend((version != VERSION).then(|| format!("the node {name:?} runs version {version}")));
            warnings.extend(
                (!node.in_reach && nats.is_none()).then(|| format!("the node {name:?} does not answer over NATS")),
            );
        }
        (nodes, warnings)
    }

    /// The ids of the nodes that live messages do not get to.
    pub fn out_of_reach(&self) -> Vec<i64> {
        self.0.links.load().values().filter(|link| !link.is_in_reach()).map(|link| link.node).collect()
    }

    /// How many nodes there are, and how many of them live messages get to, this one included.
    pub(crate) fn reach(&self) -> (usize, usize) {
        let links = self.0.links.load();
        (1 + links.len(), (1 + links.len()).saturating_sub(self.out_of_reach().len()))
    }
}
