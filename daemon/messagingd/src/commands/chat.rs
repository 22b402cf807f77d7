//! `chat`.

use super::messages::payload;
use crate::api::{Api, without_nulls};
use crate::output::{self, Format};
use anyhow::{Context, bail};
use clap::Subcommand;
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};
use std::ffi::OsString;
use std::num::NonZeroU64;

#[derive(Subcommand)]
pub enum Command {
    /// List rooms
    List(Format),
    /// Show a room's settings and members
    Show {
        room: String,
        #[command(flatten)]
        format: Format,
    },
    /// Create a room, or change it
    Create {
        room: String,
        #[arg(long)]
        title: Option<String>,
        #[arg(long)]
        description: Option<String>,
        /// Only members know of it
        #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
        private: Option<bool>,
        /// Replaces the members; give it once for each
        #[arg(long = "member", value_name = "USER")]
        members: Option<Vec<String>>,
        /// The age at which a message is deleted
        #[arg(long, value_name = "DURATION", value_parser = super::seconds)]
        retention: Option<f64>,
    },
    /// Delete a room with its messages
    Delete { room: String },
    /// Remove all messages
    Clear { room: String },
    /// Post a message, and print its id
    Post {
        room: String,
        /// The text [default: standard input]
        #[arg(allow_negative_numbers = true)]
        text: Option<OsString>,
        #[arg(long, value_name = "ID")]
        reply_to: Option<u64>,
    },
    /// Print the latest messages
    History {
        room: String,
        /// Only those that have all these words
        #[arg(long, value_name = "WORDS")]
        search: Option<String>,
        #[arg(long, default_value_t = 20)]
        limit: u32,
        #[command(flatten)]
        format: Format,
    },
    /// Print what happens in a room from now on
    Follow {
        room: String,
        /// Stop after this many messages
        #[arg(long, short = 'C')]
        count: Option<NonZeroU64>,
        #[command(flatten)]
        format: Format,
    },
    /// Create an incoming webhook, and print its URL
    Webhook { room: String, name: Option<String> },
}

fn request(api: &Api, method: Method, room: &str, part: &[&str]) -> anyhow::Result<RequestBuilder> {
    api.request(method, &[&["chat", "rooms", room], part].concat())
}

impl Command {
    pub async fn run(self, api: &Api) -> anyhow::Result<()> {
        match self {
            Command::List(format) => {
                format.list(&api.list(&["chat", "rooms"], &[]).await?, &["name", "title", "private", "open", "unread"])
            }
            Command::Show { room, format } => format.item(&api.json(request(api, Method::GET, &room, &[])?).await?),
            Command::Create { room, title, description, private, members, retention } => {
                let fields = json!({"title": title, "description": description, "private": private, "members": members, "retention": retention});
                let answer = api.send(request(api, Method::PUT, &room, &[])?.json(&without_nulls(fields))).await?;
                output::line(format_args!("{} {room}.", if answer.status() == 201 { "Created" } else { "Updated" }))
            }
            Command::Delete { room } => {
                api.send(request(api, Method::DELETE, &room, &[])?).await?;
                output::line(format_args!("Deleted {room}."))
            }
            Command::Clear { room } => {
                api.send(request(api, Method::DELETE, &room, &["messages"])?).await?;
                output::line(format_args!("Cleared {room}."))
            }
            Command::Post { room, text, reply_to } => {
                let text = String::from_utf8(payload(text)?).context("the text is not UTF-8")?;
                let message = json!({"text": text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']), "reply_to": reply_to});
                output::line(&api.json(request(api, Method::POST, &room, &["messages"])?.json(&message)).await?["id"])
            }
            Command::History { room, search, limit, format } => {
                let page =
                    request(api, Method::GET, &room, &["messages"])?.query(&[("limit", limit)]).query(&[("q", search)]);
                let messages: Vec<Value> = serde_json::from_value(api.json(page).await?["items"].take())?;
                match format.json {
                    true => format.list(&messages, &[]),
                    false => messages.iter().try_for_each(|message| output::line(describe(message))),
                }
            }
            Command::Follow { room, count, format } => {
                let mut left = count.map_or(u64::MAX, u64::from);
                let printed = api.follow(request(api, Method::GET, &room, &["stream"])?, |data, text| {
                    let event: Value = serde_json::from_slice(data)?;
                    if let Some(detail) = event["detail"].as_str() {
                        bail!("{detail}");
                    }
                    text.extend(if format.json { data.into() } else { describe(&event).into_bytes() });
                    text.push(b'\n');
                    left -= u64::from(event["type"] == "message");
                    Ok(left > 0 && event["type"] != "deleted")
                });
                printed.await
            }
            Command::Webhook { room, name } => {
                let hook =
                    api.json(request(api, Method::POST, &room, &["webhooks"])?.json(&json!({"name": name}))).await?;
                output::line(hook["url"].as_str().context("the answer holds no URL")?)
            }
        }
    }
}

/// A text's further lines are indented, so that none can pass for another user's message.
fn describe(event: &Value) -> String {
    let field = |name: &str| event[name].as_str().unwrap_or_default();
    let time = field("time").parse().map(|time: jiff::Timestamp| time.to_zoned_datetime(jiff::tz::TimeZone::system()));
    let time = time.map(|time| time.strftime("%F %R").to_string()).unwrap_or_default();
    let mut who = output::printable(event["user"].as_str().unwrap_or("(nobody)"));
    who.extend(event["webhook"].as_str().map(|name| format!(" via {}", output::printable(name))));
    let (id, text) = (&event["id"], Vec::from_iter(field("text").lines().map(output::printable)).join("\n    "));
    match field("type") {
        "message" => format!("{time} [{id}] {who}: {text}"),
        "edit" => format!("{time} [{id}] {who} (edited): {text}"),
        "remove" => format!("{time} [{id}] was removed"),
        "join" => format!("{time} {who} joined"),
        "leave" => format!("{time} {who} left"),
        "typing" => format!("{time} {who} is typing"),
        "clear" => format!("{time} The room was cleared."),
        "erase" => format!("{time} A user was erased, with their messages."),
        "gap" => format!("{time} Some messages were missed."),
        _ => format!("{time} The room was deleted."),
    }
}
