//! A daemon inside the test's process: one on SQLite, or the two nodes of a cluster.

use crate::{Target, cluster, configuration};
use messaging_core::config::{Plan, Source};
use messaging_core::{Context, Daemon, ModuleKind};
use std::ops::Deref;
use std::sync::Arc;
use tempfile::TempDir;

pub struct Embedded {
    daemons: Vec<Daemon>,
    target: Target,
    home: Home,
}

/// What outlasts a restart.
struct Home {
    modules: Vec<ModuleKind>,
    /// Each node's folder, and the keys of its `[cluster]`.
    nodes: Vec<(TempDir, String)>,
}

impl Home {
    fn plans(&self, extra: &str) -> impl Iterator<Item = Plan> {
        let with_mqtt = self.modules.iter().any(|module| module.name() == "mqtt");
        self.nodes.iter().map(move |(folder, keys)| {
            let text = configuration(with_mqtt, &format!("{keys}{extra}"));
            Plan::new(&Source::from_text(folder.path().join("messaging.toml"), text), &self.modules).unwrap()
        })
    }

    async fn start(self, extra: &str) -> Embedded {
        let mut daemons = Vec::new();
        for plan in Vec::from_iter(self.plans(extra)) {
            daemons.push(Daemon::start(plan).await.unwrap());
        }
        let target =
            Target::balancing(daemons.iter().map(|daemon| Target::at(&daemon.context.config().data_dir).unwrap()));
        Embedded { target, daemons, home: self }
    }
}

impl Embedded {
    /// What `messagingd check` would say: the warnings, or the error.
    pub fn check(modules: &[ModuleKind], text: &str) -> Result<Vec<String>, String> {
        let plan = Plan::new(&Source::from_text("messaging.toml".into(), text.into()), modules);
        plan.map(|plan| plan.warnings).map_err(|error| format!("{error:#}"))
    }

    pub async fn start(modules: &[ModuleKind], extra: &str) -> Self {
        Embedded::with_nodes(&["a", "b"], modules, extra).await
    }

    /// For a test of what a node does by itself.
    pub async fn start_alone(modules: &[ModuleKind], extra: &str) -> Self {
        Embedded::with_nodes(&["a"], modules, extra).await
    }

    async fn with_nodes(names: &[&str], modules: &[ModuleKind], extra: &str) -> Self {
        let keys = match cluster::Servers::from_environment() {
            Some(servers) => {
                let database = servers.new_database().await;
                names.iter().map(|name| servers.keys(name, &database)).collect()
            }
            None => vec![String::new()],
        };
        let nodes = keys.into_iter().map(|keys| (TempDir::new().unwrap(), keys)).collect();
        Home { modules: modules.into(), nodes }.start(extra).await
    }

    /// Stops it cleanly and starts it on the same data, with this configuration and new ports.
    pub async fn restart(self, extra: &str) -> Self {
        for daemon in self.daemons {
            daemon.stop().await;
        }
        self.home.start(extra).await
    }

    pub fn reload(&self, extra: &str) {
        self.daemons.iter().zip(self.home.plans(extra)).for_each(|(daemon, plan)| daemon.reload(Ok(plan)));
    }

    pub fn is_cluster(&self) -> bool {
        self.context().cluster.is_some()
    }

    /// The first node's.
    pub fn context(&self) -> &Arc<Context> {
        &self.daemons[0].context
    }

    /// The number that a query gives.
    pub async fn count(&self, sql: &'static str) -> i64 {
        self.context().store.read().await.unwrap().fetch_number(sql, []).await.unwrap().unwrap()
    }

    /// Runs statements in the writer.
    pub async fn execute(&self, sql: &'static str) {
        let unit =
            self.context().store.write(0, move |writer| Box::pin(async move { Ok(writer.unit.db.script(sql).await?) }));
        unit.await.unwrap();
    }
}

impl Deref for Embedded {
    type Target = Target;

    fn deref(&self) -> &Target {
        &self.target
    }
}
