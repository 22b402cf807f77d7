//! A daemon inside the test's process.

use crate::{Target, configuration};
use messaging_core::config::{Plan, Source};
use messaging_core::store::Location;
use messaging_core::{Context, Daemon, ModuleKind, auth};
use sqlx::{AssertSqlSafe, Connection, PgConnection};
use std::ops::Deref;
use std::sync::Arc;
use tempfile::TempDir;

pub struct Embedded {
    daemon: Daemon,
    target: Target,
    home: Home,
}

/// What outlasts a restart.
struct Home {
    folder: TempDir,
    modules: Vec<ModuleKind>,
    postgres: Option<String>,
}

impl Home {
    fn plan(&self, extra: &str) -> Plan {
        let with_mqtt = self.modules.iter().any(|module| module.name() == "mqtt");
        let source = Source::from_text(self.folder.path().join("messaging.toml"), configuration(with_mqtt, extra));
        let mut plan = Plan::new(&source, &self.modules).unwrap();
        plan.database = self.postgres.clone().map_or(plan.database, Location::Postgres);
        plan
    }

    async fn start(self, extra: &str) -> Embedded {
        let daemon = Daemon::start(self.plan(extra)).await.unwrap();
        let target = Target::at(&daemon.context.config().data_dir).unwrap();
        Embedded { target, daemon, home: self }
    }
}

impl Embedded {
    /// What `messagingd check` would say: the warnings, or the error.
    pub fn check(modules: &[ModuleKind], text: &str) -> Result<Vec<String>, String> {
        let plan = Plan::new(&Source::from_text("messaging.toml".into(), text.into()), modules);
        plan.map(|plan| plan.warnings).map_err(|error| format!("{error:#}"))
    }

    pub async fn start(modules: &[ModuleKind], extra: &str) -> Self {
        let postgres = match std::env::var("TEST_POSTGRES_URL") {
            Ok(server) => Some(new_database(&server).await),
            Err(_) => None,
        };
        Home { folder: TempDir::new().unwrap(), modules: modules.into(), postgres }.start(extra).await
    }

    /// Stops it cleanly and starts it on the same data, with this configuration and new ports.
    pub async fn restart(self, extra: &str) -> Self {
        self.daemon.stop().await;
        self.home.start(extra).await
    }

    pub fn reload(&self, extra: &str) {
        self.daemon.reload(Ok(self.home.plan(extra)));
    }

    pub fn context(&self) -> &Arc<Context> {
        &self.daemon.context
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

/// `server` is a URL without a database's name.
async fn new_database(server: &str) -> String {
    let name = format!("test_{:x}", u64::from_ne_bytes(auth::random_bytes()));
    let mut connection = PgConnection::connect(&format!("{server}/postgres")).await.unwrap();
    sqlx::raw_sql(AssertSqlSafe(format!("CREATE DATABASE {name}"))).execute(&mut connection).await.unwrap();
    format!("{server}/{name}")
}
