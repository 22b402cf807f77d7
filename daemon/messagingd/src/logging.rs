//! Logs on standard error, as text, as JSON or for the journal.

use messaging_core::config::{LogConfig, LogFormat};
use std::io::{IsTerminal, stderr};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::{Registry, fmt, reload};

pub struct Logging(reload::Handle<Targets, Registry>);

impl Logging {
    pub fn start(config: &LogConfig) -> Self {
        let (filter, handle) = reload::Layer::new(targets(config.level));
        let layer = fmt::layer().with_writer(stderr).with_target(false).log_internal_errors(false);
        let layer = match config.format {
            LogFormat::Text if goes_to_journal() => layer.with_ansi(false).event_format(JournalLine).boxed(),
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

/// systemd names the stream that it has connected, since a child may inherit the variable without the stream.
pub fn goes_to_journal() -> bool {
    let own = rustix::fs::fstat(stderr()).map(|file| format!("{}:{}", file.st_dev, file.st_ino));
    own.is_ok_and(|own| std::env::var("JOURNAL_STREAM") == Ok(own))
}

/// The journal has the time itself, and reads the priority from a prefix.
struct JournalLine;

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N> for JournalLine {
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> std::fmt::Result {
        let priority = match *event.metadata().level() {
            Level::ERROR => 3,
            Level::WARN => 4,
            Level::INFO => 6,
            _ => 7,
        };
        write!(writer, "<{priority}>")?;
        context.format_fields(writer.by_ref(), event)?;
        writeln!(writer)
    }
}

/// Libraries log only their errors: further down they print what passes through them, secrets too. What is
/// wrong with NATS is logged once by the cluster, not at each try.
fn targets(level: Level) -> Targets {
    Targets::new()
        .with_target("messaging", level)
        .with_target("async_nats", LevelFilter::OFF)
        .with_default(Level::ERROR)
}
