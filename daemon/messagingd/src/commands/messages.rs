//! `pub` and `sub`.

use crate::api::Api;
use crate::output::{self, Format};
use anyhow::{Context, bail};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use clap::Args;
use reqwest::Method;
use serde_json::Value;
use std::ffi::OsString;
use std::io::{IsTerminal, Read};
use std::num::NonZeroU64;

#[derive(Args)]
pub struct Publish {
    topic: String,
    /// The payload [default: standard input]
    #[arg(allow_negative_numbers = true)]
    message: Option<OsString>,
    /// Keep it as the topic's last value; an empty message clears that
    #[arg(long, short)]
    retain: bool,
    /// The QoS that subscribers get it with at most [default: 1]
    #[arg(long, short, value_parser = clap::value_parser!(u8).range(1..=2))]
    qos: Option<u8>,
    /// Seconds after which it is no longer delivered
    #[arg(long, value_name = "SECONDS")]
    ttl: Option<u32>,
}

/// The argument, or else all of standard input.
pub fn payload(argument: Option<OsString>) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match argument {
        Some(text) => bytes = text.into_encoded_bytes(),
        None => drop(std::io::stdin().read_to_end(&mut bytes).context("cannot read standard input")?),
    }
    Ok(bytes)
}

impl Publish {
    pub async fn run(self, api: &Api) -> anyhow::Result<()> {
        let request =
            api.request(Method::POST, &["publish"])?.query(&[("topic", &self.topic)]).query(&[("retain", self.retain)]);
        let request = request.query(&[("qos", self.qos.map(u32::from)), ("ttl", self.ttl)]);
        api.send(request.body(payload(self.message)?)).await.map(drop)
    }
}

#[derive(Args)]
pub struct Subscribe {
    /// Topic filters; put them in single quotes
    #[arg(required = true, value_name = "FILTER")]
    filters: Vec<String>,
    /// Stop after this many messages
    #[arg(long, short = 'C')]
    count: Option<NonZeroU64>,
    /// Leave out retained messages
    #[arg(long)]
    no_retained: bool,
    #[command(flatten)]
    format: Format,
}

impl Subscribe {
    pub async fn run(self, api: &Api) -> anyhow::Result<()> {
        let filters = Vec::from_iter(self.filters.iter().map(|filter| ("filter", filter)));
        let request =
            api.request(Method::GET, &["subscribe"])?.query(&filters).query(&[("retained", !self.no_retained)]);
        let (mut left, is_terminal) = (self.count.map_or(u64::MAX, u64::from), std::io::stdout().is_terminal());
        let printed = api.follow(request, |data, text| {
            left -= u64::from(self.print(data, is_terminal, text)?);
            Ok(left > 0)
        });
        printed.await
    }

    /// Returns whether the event was a message.
    fn print(&self, data: &[u8], is_terminal: bool, text: &mut Vec<u8>) -> anyhow::Result<bool> {
        let event: Value = serde_json::from_slice(data)?;
        let Some(topic) = event["topic"].as_str() else {
            match event["detail"].as_str() {
                Some(detail) => bail!("{detail}"),
                None => eprintln!("{} messages were dropped: this reader is too slow", event["dropped"]),
            }
            return Ok(false);
        };
        if self.format.json {
            text.extend_from_slice(data);
        } else {
            let payload = match event["payload"].as_str() {
                Some(payload) => payload.into(),
                None => STANDARD.decode(event["payload_base64"].as_str().unwrap_or_default())?,
            };
            text.extend([topic.as_bytes(), b" "].concat());
            text.extend(if is_terminal {
                output::printable(&String::from_utf8_lossy(&payload)).into()
            } else {
                payload
            });
        }
        text.push(b'\n');
        Ok(true)
    }
}
