//! The `messagingd` command: the daemon, and the commands that talk to it.

mod api;
mod commands;
mod import;
mod logging;
mod output;
mod serve;

use clap::{Args, Parser, Subcommand};
use commands::{backup, chat, manuals, messages, mqtt, notify, queue, relay, status, tokens, users};
use messaging_core::config::{Plan, Source};
use messaging_core::data_dir;
use messagingd::MODULES;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Once;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// MQTT broker, job queue, chat and notification server
#[derive(Parser)]
#[command(name = "messagingd", version)]
struct Cli {
    #[command(flatten)]
    options: Options,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Common options")]
struct Options {
    /// The configuration file [default: /etc/messaging.toml, if it exists]
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The daemon to talk to [default: the one that the configuration describes]
    #[arg(long, global = true, env = "MESSAGINGD_URL")]
    url: Option<String>,
    /// The token to log in with [default: admin.token in the data folder]
    #[arg(long, global = true, env = "MESSAGINGD_TOKEN", hide_env_values = true)]
    token: Option<String>,
}

impl Options {
    fn plan(&self) -> anyhow::Result<(Plan, Source)> {
        let source = Source::find(self.config.as_deref())?;
        Ok((Plan::new(&source, MODULES)?, source))
    }

    /// For commands, whose user may not be able to read the keys that the configuration names.
    fn outline(&self) -> anyhow::Result<Plan> {
        let source = Source::find(self.config.as_deref())?;
        Plan::outline(&source, MODULES).or_else(|error| {
            // A daemon that has refused this file runs on, and is needed most now.
            let Some(folder) = source.data_dir().filter(|folder| data_dir::is_in_use(folder)) else {
                return Err(error);
            };
            static WARNING: Once = Once::new();
            WARNING.call_once(|| eprintln!("warning: {error:#}"));
            let mut plan = Plan::outline(
                &Source::default().with_environment([("MESSAGING_DATA_DIR".into(), "/".into())]),
                MODULES,
            )?;
            plan.config.data_dir = folder;
            Ok(plan)
        })
    }
}

#[derive(Subcommand)]
enum Command {
    /// Run the daemon (the default)
    Serve,
    /// Check the configuration
    Check,
    /// Show the state of the running daemon
    Status(output::Format),
    /// Print a link that signs in to the console once
    Console {
        #[arg(default_value = "admin")]
        user: String,
    },
    /// Publish a message
    Pub(messages::Publish),
    /// Print the messages that match a filter
    Sub(messages::Subscribe),
    /// Manage users
    #[command(subcommand)]
    User(users::Command),
    /// Manage tokens
    #[command(subcommand)]
    Token(tokens::Command),
    /// Look at and remove MQTT clients and stored sessions
    #[command(subcommand)]
    Mqtt(mqtt::Command),
    /// Work with job queues
    #[command(subcommand)]
    Queue(queue::Command),
    /// Work with chat rooms
    #[command(subcommand)]
    Chat(chat::Command),
    /// Test rules, and look at notifications and their deliveries
    #[command(subcommand)]
    Notify(notify::Command),
    /// Look at and steer the stream of follower events
    #[command(subcommand)]
    Relay(relay::Command),
    /// Copy the database to a file, also while the daemon runs
    Backup { file: PathBuf },
    /// Put a backup in place of the database, while the daemon is stopped
    Restore { file: PathBuf },
    /// Copy the SQLite database into the cluster's PostgreSQL, while the daemon is stopped
    Migrate,
    /// Take over the settings and users of Mosquitto or ntfy
    #[command(subcommand)]
    Import(import::Command),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a folder
    #[command(hide = true)]
    Manuals { folder: PathBuf },
}

fn main() -> ExitCode {
    let Cli { options, command } = Cli::parse();
    match run(&options, command.unwrap_or(Command::Serve)) {
        Ok(()) => ExitCode::SUCCESS,
        // The reader has what it wanted, as with `| head`.
        Err(error) if error.is::<output::Closed>() => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options, command: Command) -> anyhow::Result<()> {
    match command {
        Command::Serve => serve::run(options),
        Command::Check => status::check(options),
        Command::Status(format) => api::run(options, async |api| status::show(api, format).await),
        Command::Console { user } => api::run(options, async |api| users::print_link(api, &user).await),
        Command::Pub(command) => api::run(options, async |api| command.run(api).await),
        Command::Sub(command) => api::run(options, async |api| command.run(api).await),
        Command::User(command) => api::run(options, async |api| command.run(api).await),
        Command::Token(command) => api::run(options, async |api| command.run(api).await),
        Command::Queue(command) => api::run(options, async |api| command.run(api).await),
        Command::Chat(command) => api::run(options, async |api| command.run(api).await),
        Command::Notify(command) => api::run(options, async |api| command.run(api).await),
        Command::Mqtt(command) => api::run(options, async |api| command.run(api).await),
        Command::Relay(command) => api::run(options, async |api| command.run(api).await),
        Command::Backup { file } => block_on(backup::backup(options, &file)),
        Command::Restore { file } => block_on(backup::restore(options, &file)),
        Command::Migrate => block_on(backup::migrate(options)),
        Command::Import(command) => block_on(command.run(options)),
        Command::Completions { shell } => manuals::print_completions(shell),
        Command::Manuals { folder } => manuals::write_pages(&folder),
    }
}

fn block_on(command: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(command)
}
