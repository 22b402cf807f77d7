//! The servers that `.ci/with-servers` has started.

use messaging_core::auth;
use sqlx::{AssertSqlSafe, Connection, PgConnection};

pub struct Servers {
    /// A URL without a database's name.
    postgres: String,
    nats: String,
}

impl Servers {
    pub fn from_environment() -> Option<Self> {
        let postgres = std::env::var("TEST_POSTGRES_URL").ok()?;
        Some(Servers { postgres, nats: std::env::var("TEST_NATS_URL").expect("TEST_NATS_URL goes with it") })
    }

    pub async fn new_database(&self) -> String {
        let name = format!("test_{:x}", u64::from_ne_bytes(auth::random_bytes()));
        let mut connection = PgConnection::connect(&format!("{}/postgres", self.postgres)).await.unwrap();
        sqlx::raw_sql(AssertSqlSafe(format!("CREATE DATABASE {name}"))).execute(&mut connection).await.unwrap();
        name
    }

    pub fn keys(&self, node: &str, database: &str) -> String {
        let Servers { postgres, nats } = self;
        format!("cluster.node = '{node}'\ncluster.postgres = '{postgres}/{database}'\ncluster.nats = '{nats}'\n")
    }
}
