//! Times ntfy publishes and wide fan-outs against a server on loopback, and verifies what arrives.

mod publish;
mod wide;

use anyhow::Result;
use clap::{Parser, ValueEnum};
use serde_json::{Value, json};

#[derive(Clone, Copy, ValueEnum)]
enum Scenario {
    /// Messages to one ntfy topic
    Publish,
    /// One event for every member's inbox
    Inboxes,
    /// Statuses of an author whom every member follows
    Followers,
}

#[derive(Parser)]
struct Options {
    /// Unused; the scenario decides
    protocol: String,
    scenario: Scenario,
    /// The server's port on 127.0.0.1
    #[arg(long)]
    port: u16,
    /// The server's process, whose memory is read
    #[arg(long)]
    pid: u32,
    /// Unused; the token names its user
    #[arg(long)]
    user: Option<String>,
    /// A token, which for a fan-out is an admin's
    #[arg(long)]
    password: Option<String>,
    #[arg(long, default_value_t = 64)]
    connections: usize,
    #[arg(long, default_value_t = 3)]
    seconds: u64,
    #[arg(long, default_value_t = 100_000)]
    users: usize,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let options = Options::parse();
    let outcome = match options.scenario {
        Scenario::Publish => publish::run(&options).await,
        Scenario::Inboxes => wide::inboxes(&options).await,
        Scenario::Followers => wide::followers(&options).await,
    };
    let mut report = outcome.as_ref().map_or_else(|error| json!({"error": format!("{error:#}")}), Value::clone);
    report["ok"] = outcome.is_ok().into();
    println!("{report}");
    outcome.map(drop)
}
