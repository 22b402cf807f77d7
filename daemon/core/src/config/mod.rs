//! The core's own settings. Each module reads its table itself.

mod cluster;
mod jwt;
mod plan;
mod review;
mod source;
mod values;

pub use cluster::ClusterConfig;
pub(crate) use cluster::NatsAccess;
pub use jwt::{AuthConfig, JwtConfig};
pub(crate) use plan::HTTP;
pub use plan::{Plan, Port};
pub use review::{Review, Secret};
pub(crate) use source::Table;
pub use source::{Source, nearest};
pub use values::{Address, Addresses, Networks, Size, Span, WebAddress, one_of};

use crate::auth::Role;
use crate::tls::TlsConfig;
use serde::{Deserialize, Deserializer};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;
use tracing::Level;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Absolute once the configuration is loaded.
    pub data_dir: PathBuf,
    pub public_url: Option<WebAddress>,
    pub trusted_proxies: Networks,
    pub tls: Option<TlsConfig>,
    pub log: LogConfig,
    pub http: HttpConfig,
    pub store: StoreConfig,
    pub limits: Limits,
    pub auth: AuthConfig,
    pub roles: BTreeMap<String, Role>,
    pub cluster: Option<ClusterConfig>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LogConfig {
    #[serde(deserialize_with = "log_level")]
    pub level: Level,
    #[serde(deserialize_with = "log_format")]
    pub format: LogFormat,
}

impl Default for LogConfig {
    fn default() -> Self {
        LogConfig { level: Level::INFO, format: LogFormat::Text }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum LogFormat {
    Text,
    Json,
}

fn log_level<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Level, D::Error> {
    let levels = [Level::ERROR, Level::WARN, Level::INFO, Level::DEBUG, Level::TRACE];
    one_of(deserializer, &levels.map(|level| (level.as_str(), level)))
}

fn log_format<'de, D: Deserializer<'de>>(deserializer: D) -> Result<LogFormat, D::Error> {
    one_of(deserializer, &[("text", LogFormat::Text), ("json", LogFormat::Json)])
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HttpConfig {
    pub listen: Addresses,
    pub allowed_origins: Vec<WebAddress>,
    pub max_body_size: Size,
    pub public_metrics: bool,
}

impl Default for HttpConfig {
    fn default() -> Self {
        HttpConfig {
            listen: Addresses::loopback(8080),
            allowed_origins: Vec::new(),
            max_body_size: Size::mib(16),
            public_metrics: false,
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct StoreConfig {
    pub flush_interval: Span,
    pub max_uncommitted: Size,
    pub reserve: Size,
}

impl Default for StoreConfig {
    fn default() -> Self {
        let flush_interval = Span(Duration::from_millis(250));
        StoreConfig { flush_interval, max_uncommitted: Size::mib(32), reserve: Size::mib(128) }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub reader_buffer: Size,
    pub all_reader_buffers: Size,
    pub all_transfers: Size,
    pub all_subscriptions: Size,
}

impl Default for Limits {
    fn default() -> Self {
        Limits {
            reader_buffer: Size::mib(64),
            all_reader_buffers: Size::mib(256),
            all_transfers: Size::mib(256),
            all_subscriptions: Size::mib(512),
        }
    }
}
