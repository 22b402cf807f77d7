//! The core's own settings. Each module reads its table itself.

mod plan;
mod source;
mod values;

pub(crate) use plan::HTTP;
pub use plan::{Plan, Port};
pub(crate) use source::Table;
pub use source::{Source, nearest};
pub use values::{Addresses, Size, Span, WebAddress};

use crate::auth::Role;
use serde::Deserialize;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Absolute once the configuration is loaded.
    pub data_dir: PathBuf,
    pub public_url: Option<WebAddress>,
    pub log: LogConfig,
    pub http: HttpConfig,
    pub store: StoreConfig,
    pub limits: Limits,
    pub roles: BTreeMap<String, Role>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LogConfig {
    pub level: LogLevel,
    pub format: LogFormat,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
    Trace,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HttpConfig {
    pub listen: Addresses,
    pub allowed_origins: Vec<WebAddress>,
    pub max_body_size: Size,
}

impl Default for HttpConfig {
    fn default() -> Self {
        HttpConfig { listen: Addresses::loopback(8080), allowed_origins: Vec::new(), max_body_size: Size::mib(16) }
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
}

impl Default for Limits {
    fn default() -> Self {
        Limits { reader_buffer: Size::mib(64), all_reader_buffers: Size::mib(256) }
    }
}
