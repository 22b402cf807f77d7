//! `queue`.

use super::messages::payload;
use super::seconds;
use crate::api::{Api, without_nulls};
use crate::output::{self, Format};
use anyhow::Context;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use clap::Subcommand;
use reqwest::Method;
use serde_json::{Value, json};
use std::ffi::OsString;

/// How much of a body a table shows.
const SHOWN_CHARACTERS: usize = 60;

#[derive(Subcommand)]
pub enum Command {
    /// List queues with their depth and the age of their oldest job
    List {
        /// List mailboxes instead
        #[arg(long, conflicts_with = "topics")]
        mailboxes: bool,
        /// List topics of posts instead
        #[arg(long)]
        topics: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Show a queue's counts and settings
    Show {
        queue: String,
        #[command(flatten)]
        format: Format,
    },
    /// Create a queue, or change its settings
    Create {
        queue: String,
        /// How long a taken job is its worker's
        #[arg(long, value_name = "DURATION", value_parser = seconds)]
        lease: Option<f64>,
        /// How often a job is taken before it is dead; 0 for no limit
        #[arg(long, value_name = "COUNT")]
        max_attempts: Option<u32>,
        /// The most jobs
        #[arg(long, value_name = "COUNT")]
        max_length: Option<u32>,
        /// The age at which a job is deleted
        #[arg(long, value_name = "DURATION", value_parser = seconds)]
        lifetime: Option<f64>,
    },
    /// Delete a queue with its jobs and dead letters
    Delete { queue: String },
    /// Add a job, and print its id
    Send {
        queue: String,
        /// The job [default: standard input]
        #[arg(allow_negative_numbers = true)]
        body: Option<OsString>,
        #[arg(long, value_name = "DURATION", value_parser = seconds)]
        delay: Option<f64>,
        /// Jobs of one group are taken in order, by one worker at a time
        #[arg(long)]
        group: Option<String>,
        /// A second job with this key is not added
        #[arg(long, value_name = "KEY")]
        idempotency_key: Option<String>,
    },
    /// Show the first jobs without taking them
    Peek {
        queue: String,
        /// Show dead jobs instead
        #[arg(long)]
        dead: bool,
        #[arg(long, default_value_t = 20)]
        limit: u32,
        #[command(flatten)]
        format: Format,
    },
    /// Delete a queue's jobs, but for the dead ones
    Purge {
        queue: String,
        /// Delete the dead ones instead
        #[arg(long)]
        dead: bool,
    },
    /// Send dead jobs back to their queue
    Redrive {
        queue: String,
        /// Only these [default: all]
        ids: Option<Vec<u64>>,
    },
    /// Print a user's SQS key, making one if they have none
    Credentials {
        user: String,
        /// Revoke it instead
        #[arg(long)]
        revoke: bool,
    },
}

fn jobs_or_dead(dead: bool) -> &'static str {
    if dead { "dead" } else { "jobs" }
}

impl Command {
    pub async fn run(self, api: &Api) -> anyhow::Result<()> {
        match self {
            Command::List { mailboxes, topics, format } => list(api, mailboxes, topics, format).await,
            Command::Show { queue, format } => {
                format.item(&api.json(api.request(Method::GET, &["queues", &queue])?).await?)
            }
            Command::Create { queue, lease, max_attempts, max_length, lifetime } => {
                let mut fields = without_nulls(json!({"lease": lease, "max_length": max_length, "lifetime": lifetime}));
                if let Some(limit) = max_attempts {
                    fields["max_attempts"] = (limit > 0).then_some(limit).into();
                }
                let answer = api.send(api.request(Method::PUT, &["queues", &queue])?.json(&fields)).await?;
                output::line(format_args!("{} {queue}.", if answer.status() == 201 { "Created" } else { "Updated" }))
            }
            Command::Delete { queue } => {
                api.send(api.request(Method::DELETE, &["queues", &queue])?).await?;
                output::line(format_args!("Deleted {queue}."))
            }
            Command::Send { queue, body, delay, group, idempotency_key } => {
                let body = STANDARD.encode(payload(body)?);
                let job =
                    json!({"body_base64": body, "delay": delay, "group": group, "idempotency_key": idempotency_key});
                let sent = api.json(api.request(Method::POST, &["queues", &queue, "jobs"])?.json(&job)).await?;
                if sent["duplicate"] == true {
                    eprintln!("An earlier job has this key, so nothing was added.");
                }
                output::line(&sent["id"])
            }
            Command::Peek { queue, dead, limit, format } => peek(api, &queue, dead, limit, format).await,
            Command::Purge { queue, dead } => {
                let purged = api.json(api.request(Method::DELETE, &["queues", &queue, jobs_or_dead(dead)])?).await?;
                output::line(format_args!("Jobs deleted: {}", purged["count"]))
            }
            Command::Redrive { queue, ids } => {
                let sent = api
                    .json(api.request(Method::POST, &["queues", &queue, "redrive"])?.json(&json!({"ids": ids})))
                    .await?;
                output::line(format_args!("Jobs sent back: {}", sent["count"]))
            }
            Command::Credentials { user, revoke: true } => {
                api.send(api.request(Method::DELETE, &["users", &user, "sqs-credentials"])?).await?;
                output::line(format_args!("Revoked the SQS key of {user}."))
            }
            Command::Credentials { user, revoke: false } => {
                let key = api.json(api.request(Method::PUT, &["users", &user, "sqs-credentials"])?).await?;
                let field = |name: &str| key[name].as_str().context("the answer holds no key");
                let (id, secret) = (field("access_key_id")?, field("secret_access_key")?);
                output::line(format_args!("AWS_ACCESS_KEY_ID={id}\nAWS_SECRET_ACCESS_KEY={secret}"))
            }
        }
    }
}

async fn list(api: &Api, mailboxes: bool, topics: bool, format: Format) -> anyhow::Result<()> {
    let (kind, fields): (_, &[_]) = match (mailboxes, topics) {
        (true, _) => ("mailboxes", &["name", "depth", "leased", "oldest_age"]),
        (_, true) => ("topics", &["name", "depth", "oldest_age"]),
        _ => ("queues", &["name", "depth", "waiting", "delayed", "leased", "dead", "oldest_age"]),
    };
    let mut items = api.list(&[kind], &[]).await?;
    for age in items.iter_mut().filter(|_| !format.json).map(|item| &mut item["oldest_age"]) {
        *age = json!(
            age.as_u64().map(|seconds| humantime::format_duration(std::time::Duration::from_secs(seconds)).to_string())
        );
    }
    format.list(&items, fields)
}

async fn peek(api: &Api, queue: &str, dead: bool, limit: u32, format: Format) -> anyhow::Result<()> {
    let request = api.request(Method::GET, &["queues", queue, jobs_or_dead(dead)])?.query(&[("limit", limit)]);
    let mut jobs: Vec<Value> = serde_json::from_value(api.json(request).await?["items"].take())?;
    for job in jobs.iter_mut().filter(|_| !format.json) {
        let body = match &job["body"] {
            Value::String(text) => text.clone(),
            _ if job["body_base64"].is_string() => "(not text)".into(),
            json => json.to_string(),
        };
        let more = if body.chars().count() > SHOWN_CHARACTERS { "…" } else { "" };
        job["body"] = format!("{body:.SHOWN_CHARACTERS$}{more}").into();
    }
    format.list(&jobs, &["id", if dead { "error" } else { "state" }, "attempt", "group", "created_at", "body"])
}
