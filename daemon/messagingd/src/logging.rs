//! Logs on standard error, as text or JSON.

use messaging_core::config::{LogConfig, LogFormat};
use std::io::{IsTerminal, stderr};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, fmt, reload};

pub struct Logging(reload::Handle<Targets, Registry>);

impl Logging {
    pub fn start(config: &LogConfig) -> Self {
        let (filter, handle) = reload::Layer::new(targets(config.level));
        let layer = fmt::layer().with_writer(stderr).with_target(false).log_internal_errors(false);
        let layer = match config.format {
            LogFormat::Text => layer.with_ansi(stderr().is_terminal()).boxed(),
            LogFormat::Json => layer.json().flatten_event(true).boxed(),
        };
        tracing_subscriber::registry().with(filter).with(layer).init();
        std::panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
        Logging(handle)
    }

    pub fn set_level(&self, level: Level) {
        let _ = self.0.reload(targets(level));
    }
}

/// Libraries log only their errors: further down they print what passes through them, secrets too.
fn targets(level: Level) -> Targets {
    Targets::new().with_target("messaging", level).with_default(Level::ERROR)
}
