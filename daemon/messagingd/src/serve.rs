//! Running the daemon in this process.

use crate::Options;
use crate::logging::{self, Logging};
use messaging_core::config::{LogFormat, Plan, Source};
use messaging_core::{Daemon, auth, data_dir};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use std::io::{IsTerminal, Write};
use std::path::Path;
use std::time::Duration;
use tokio::runtime::Builder;
use tokio::signal::unix::{SignalKind, signal};

const COLLECT_INTERVAL: Duration = Duration::from_millis(250);
/// A thread for blocking work holds about half a MiB until it ends, and starting one takes less than an fsync.
const THREAD_KEEP_ALIVE: Duration = Duration::from_millis(100);

pub fn run(options: &Options) -> anyhow::Result<()> {
    let (plan, source) = options.plan()?;
    let logging = Logging::start(&plan.config.log);
    plan.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    // Each connection is a file, and the usual soft limit is 1024.
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
    let mut runtime = match std::thread::available_parallelism().map_or(1, usize::from) {
        1 => Builder::new_current_thread(),
        _ => Builder::new_multi_thread(),
    };
    runtime.thread_keep_alive(THREAD_KEEP_ALIVE).enable_all().build()?.block_on(serve(options, plan, &source, &logging))
}

async fn serve(options: &Options, plan: Plan, source: &Source, logging: &Logging) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut hangup = signal(SignalKind::hangup())?;
    let has_console = plan.module_names().contains(&"console");
    let daemon = Daemon::start(plan).await?;
    daemon.context.spawn_until_stop(give_memory_back());
    let folder = &daemon.context.config().data_dir;
    daemon.context.ports.iter().for_each(|port| tracing::info!("{} listens on {}", port.name, port.address));
    tracing::info!(version = env!("CARGO_PKG_VERSION"), data_dir = %folder.display(), "ready");
    tell_systemd(NotifyState::Ready);
    sd_notify::watchdog_enabled().inspect(|&timeout| daemon.context.spawn_until_stop(feed_watchdog(timeout)));
    // Text between the lines would break a reader of JSON logs, and look odd in the journal.
    let is_plain_log = matches!(daemon.context.config().log.format, LogFormat::Text) && !logging::goes_to_journal();
    if daemon.is_first_start && (is_plain_log || std::io::stdout().is_terminal()) {
        let _ = std::io::stdout().write_all(greeting(&daemon, source.file(), has_console).await.as_bytes());
    }
    loop {
        tokio::select! {
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
            _ = hangup.recv() => reload(options, &daemon, logging),
        }
    }
    tell_systemd(NotifyState::Stopping);
    daemon.stop().await;
    tracing::info!("stopped");
    Ok(())
}

/// The allocator returns freed memory only while it is in use, so a daemon gone quiet would keep its peak.
async fn give_memory_back() {
    loop {
        tokio::time::sleep(COLLECT_INTERVAL).await;
        mimalloc::collect(true);
    }
}

fn reload(options: &Options, daemon: &Daemon, logging: &Logging) {
    daemon.reload(options.plan().map(|(plan, _)| {
        logging.set_level(plan.config.log.level);
        plan.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        plan
    }));
}

/// Does nothing unless systemd has started the daemon.
fn tell_systemd(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!(%error, "cannot tell systemd the daemon's state");
    }
}

async fn feed_watchdog(timeout: Duration) {
    loop {
        tell_systemd(NotifyState::Watchdog);
        tokio::time::sleep(timeout / 3).await;
    }
}

/// What to try next, in lines that work when pasted into another terminal.
async fn greeting(daemon: &Daemon, config: Option<&Path>, has_console: bool) -> String {
    let address = |name| {
        daemon
            .context
            .ports
            .iter()
            .find(|port| port.name == name && port.address.is_plain())
            .map(|port| port.address.reachable())
    };
    let folder = &daemon.context.config().data_dir;
    let token_file = quote(&folder.join(data_dir::ADMIN_TOKEN));
    let mut text = format!("\nWelcome. The user admin was created, and its token is in {token_file}.\n");
    // Only a terminal is told, since anybody who reads the link is the admin.
    let admin =
        daemon.context.auth.user_by_name(auth::ADMIN).filter(|_| std::io::stdout().is_terminal() && has_console);
    if let Some(admin) = admin
        && let Ok(link) = daemon.context.new_link(&admin).await
        && let Some(url) = daemon.context.link_url(&link)
    {
        text += &format!("\nThis link opens the console once, and `messagingd console` prints another:\n\n  {url}\n");
    }
    if let Some(http) = address("http") {
        let mut command = quote(&std::env::current_exe().unwrap_or_else(|_| "messagingd".into()));
        if std::env::var_os("MESSAGING_DATA_DIR").is_some() {
            command = format!("MESSAGING_DATA_DIR={} {command}", quote(folder));
        }
        command.extend(config.map(|file| format!(" --config {}", quote(file))));
        text += &format!(
            "\nTry this in another terminal:\n\n  {command} pub hello/world 'It works' --retain\n  \
             {command} sub 'hello/#' --count 1\n  {command} status\n  \
             curl -H \"Authorization: Bearer $(cat {token_file})\" -d 'From curl' http://{http}/api/v1/publish/hello/curl\n"
        );
    }
    if let Some(mqtt) = address("mqtt") {
        let (host, port) = (mqtt.ip(), mqtt.port());
        text += &format!(
            "\nWith an MQTT client:\n\n  mosquitto_sub -h {host} -p {port} -u admin -P \"$(cat {token_file})\" -t 'hello/#' -v -C 1\n"
        );
    }
    text + "\n"
}

/// A path as one word of a shell command.
fn quote(path: &Path) -> String {
    let text = path.to_string_lossy();
    shlex::try_quote(&text).map_or_else(|_| text.to_string(), String::from)
}
