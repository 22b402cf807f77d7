//! The `messagingd` command: the daemon, and the commands that talk to it.

mod api;
mod commands;
mod logging;
mod output;
mod serve;

use clap::{Args, Parser, Subcommand};
use commands::{chat, messages, mqtt, notify, queue, status, tokens, users};
use messaging_core::config::{Plan, Source};
use messagingd::MODULES;
use std::path::PathBuf;
use std::process::ExitCode;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// An MQTT broker and message bus that has on disk what it acknowledges.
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
}

#[derive(Subcommand)]
enum Command {
    /// Run the daemon (the default)
    Serve,
    /// Check the configuration
    Check,
    /// Show the state of the running daemon
    Status(output::Format),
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
        Command::Pub(command) => api::run(options, async |api| command.run(api).await),
        Command::Sub(command) => api::run(options, async |api| command.run(api).await),
        Command::User(command) => api::run(options, async |api| command.run(api).await),
        Command::Token(command) => api::run(options, async |api| command.run(api).await),
        Command::Queue(command) => api::run(options, async |api| command.run(api).await),
        Command::Chat(command) => api::run(options, async |api| command.run(api).await),
        Command::Notify(command) => api::run(options, async |api| command.run(api).await),
        Command::Mqtt(command) => api::run(options, async |api| command.run(api).await),
    }
}
