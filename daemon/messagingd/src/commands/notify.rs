//! `notify`.

use crate::api::Api;
use crate::output::{self, Format, printable};
use clap::{Args, Subcommand};
use reqwest::Method;
use serde_json::{Value, json};

#[derive(Subcommand)]
pub enum Command {
    /// List rules, with the events they have accepted, declined and failed at since the start
    Rules(Format),
    /// Show what a sample event would do, without sending anything
    Test {
        rule: String,
        /// The event's topic [default: the rule's filter, with each wildcard's name in its place]
        #[arg(long)]
        topic: Option<String>,
        /// The event's payload
        #[arg(long, default_value = "{}", allow_hyphen_values = true)]
        payload: String,
        #[command(flatten)]
        format: Format,
    },
    /// Say why a user did or did not get the latest events
    Explain {
        user: String,
        /// Only this rule's events
        #[arg(long)]
        rule: Option<String>,
        #[arg(long, default_value_t = 10)]
        limit: u32,
        #[command(flatten)]
        format: Format,
    },
    /// List the latest deliveries
    Log {
        #[arg(long, value_parser = ["pending", "held", "sent", "failed", "skipped"])]
        state: Option<String>,
        #[arg(long)]
        user: Option<String>,
        #[arg(long, default_value_t = 50)]
        limit: u32,
        #[command(flatten)]
        format: Format,
    },
    /// Try failed deliveries again
    Retry {
        /// Only these [default: all]
        ids: Vec<u64>,
        #[arg(long)]
        notifier: Option<String>,
    },
    /// Subscribe a user to a rule
    Subscribe(Subscription),
    /// End a user's subscription
    Unsubscribe(Subscription),
    /// List a user's latest notifications
    Inbox {
        user: String,
        #[command(flatten)]
        format: Format,
    },
}

#[derive(Args)]
pub struct Subscription {
    user: String,
    rule: String,
    /// One of the rule's keys [default: the rule as a whole]
    #[arg(long)]
    key: Option<String>,
}

impl Subscription {
    async fn change(self, api: &Api, method: Method, done: &str) -> anyhow::Result<()> {
        let request = api.request(method, &["notify", "subscriptions", &self.rule])?;
        api.send(request.query(&[("user", Some(&self.user)), ("key", self.key.as_ref())])).await?;
        output::line(format_args!("{done} {}.", self.user))
    }
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

impl Command {
    pub async fn run(self, api: &Api) -> anyhow::Result<()> {
        let get = async |route: &str, query: &[(&str, Option<String>)]| {
            anyhow::Ok(api.json(api.request(Method::GET, &["notify", route])?.query(query)).await?["items"].take())
        };
        match self {
            Command::Rules(format) => {
                let mut rules = api.list(&["notify", "rules"], &[]).await?;
                for rule in rules.iter_mut().filter(|_| !format.json) {
                    rule["last_fault"] = rule["last_fault"]["cause"].clone();
                }
                format.list(&rules, &["name", "on", "active", "accepted", "declined", "faults", "last_fault"])
            }
            Command::Test { rule, topic, payload, format } => {
                let request = api.request(Method::POST, &["notify", "rules", &rule, "test"])?;
                format.item(&api.json(request.json(&json!({"topic": topic, "payload": payload}))).await?)
            }
            Command::Explain { user, rule, limit, format } => {
                let events =
                    get("explain", &[("user", Some(user)), ("rule", rule.clone()), ("limit", Some(limit.to_string()))])
                        .await?;
                match format.json {
                    true => format.list(items(&events), &[]),
                    false => {
                        output::write(explanation(items(&events), items(&get("rules", &[]).await?), rule).as_bytes())
                    }
                }
            }
            Command::Log { state, user, limit, format } => {
                let log =
                    get("deliveries", &[("state", state), ("user", user), ("limit", Some(limit.to_string()))]).await?;
                format.list(items(&log), &["id", "time", "rule", "notifier", "user", "state", "attempts", "reason"])
            }
            Command::Retry { ids, notifier } => {
                let wanted = json!({"ids": Some(ids).filter(|ids| !ids.is_empty()), "notifier": notifier});
                let answer =
                    api.json(api.request(Method::POST, &["notify", "deliveries", "retry"])?.json(&wanted)).await?;
                output::line(format_args!("Trying {} again.", answer["retried"]))
            }
            Command::Subscribe(subscription) => subscription.change(api, Method::PUT, "Subscribed").await,
            Command::Unsubscribe(subscription) => subscription.change(api, Method::DELETE, "Unsubscribed").await,
            Command::Inbox { user, format } => format.list(
                items(&get("inbox", &[("user", Some(user))]).await?),
                &["id", "time", "rule", "read", "title", "body"],
            ),
        }
    }
}

/// Events that no rule accepted are stored nowhere, so only their counts can be given.
fn explanation(events: &[Value], rules: &[Value], only: Option<String>) -> String {
    let text = |value: &Value| printable(value.as_str().unwrap_or_default());
    let mut out = String::from(if events.is_empty() { "No event has been accepted.\n" } else { "" });
    for event in events {
        let [time, rule, topic, title, reason] =
            ["time", "rule", "topic", "title", "reason"].map(|field| text(&event[field]));
        out += &format!("{time} {rule} on {topic}: {title}\n  {reason}\n");
        out.extend(items(&event["faults"]).iter().map(|fault| format!("  left out: {}\n", text(fault))));
        for delivery in items(&event["deliveries"]) {
            let reason =
                delivery["reason"].as_str().map(|reason| format!(" ({})", printable(reason))).unwrap_or_default();
            out += &format!("  {}: {}{reason}\n", text(&delivery["notifier"]), text(&delivery["outcome"]));
        }
    }
    for rule in rules.iter().filter(|rule| only.as_deref().is_none_or(|name| rule["name"] == name)) {
        let (name, fault) = (text(&rule["name"]), &rule["last_fault"]);
        if rule["declined"] != 0 {
            out += &format!("{name}: `when` was false for {} events since the start\n", rule["declined"]);
        }
        if !fault.is_null() {
            out += &format!(
                "{name}: {} events had a fault, the last on {}: {}\n",
                rule["faults"],
                text(&fault["topic"]),
                text(&fault["cause"])
            );
        }
    }
    out
}
