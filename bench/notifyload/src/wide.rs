//! One event for very many users, and what other traffic notices of it.

use crate::Options;
use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use messaging_core::values;
use messaging_testkit::Embedded;
use reqwest::{Client, Method, RequestBuilder};
use serde_json::{Value, json};
use std::time::{Duration, Instant};

const AT_ONCE: usize = 128;
const ROUNDS: usize = 5;
const ROWS_PER_COMMIT: usize = 2048;

pub struct Api<'a> {
    options: &'a Options,
    client: Client,
}

impl<'a> Api<'a> {
    pub fn new(options: &'a Options) -> Result<Self> {
        Ok(Api { options, client: Client::builder().tls_certs_only([]).no_proxy().build()? })
    }

    pub fn request(&self, method: &str, path: &str) -> RequestBuilder {
        let method = Method::from_bytes(method.as_bytes()).unwrap_or_default();
        let request = self.client.request(method, format!("http://127.0.0.1:{}{path}", self.options.port));
        self.options.password.iter().fold(request, RequestBuilder::bearer_auth)
    }

    async fn call(&self, method: &str, path: &str, body: Value) -> Result<Value> {
        let request = self.request(method, &format!("/api/v1/{path}"));
        let response = if body.is_null() { request } else { request.json(&body) }.send().await?;
        ensure!(response.status().is_success(), "{path}: {}", response.text().await?);
        Ok(response.json().await?)
    }

    async fn for_every_user(&self, work: impl AsyncFn(String) -> Result<()>) -> Result<()> {
        stream::iter(0..self.options.users)
            .map(|number| work(format!("u{number}")))
            .buffer_unordered(AT_ONCE)
            .try_collect()
            .await
    }

    async fn add_users(&self) -> Result<()> {
        self.for_every_user(async |name| {
            self.call("PUT", &format!("users/{name}"), json!({"roles": ["member"]})).await.map(drop)
        })
        .await
    }

    async fn check_everybody_has(&self, route: &str, count: usize) -> Result<()> {
        self.for_every_user(async |name| {
            let list = self.call("GET", &format!("{route}?user={name}"), Value::Null).await?;
            ensure!(list["items"].as_array().map(Vec::len) == Some(count), "{name} has {list}");
            Ok(())
        })
        .await
    }

    /// Runs `work` while another client keeps making stored writes. Returns the milliseconds of both: of `work`, and
    /// of the slowest write.
    async fn beside_other_traffic(&self, work: impl Future<Output = Result<()>>) -> Result<(f64, f64)> {
        let (start, mut slowest) = (Instant::now(), Duration::ZERO);
        let other = async {
            loop {
                let start = Instant::now();
                self.call("POST", "publish/other?retain=true", json!(1)).await?;
                slowest = slowest.max(start.elapsed());
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        };
        tokio::select! { outcome = work => outcome, outcome = other => outcome }?;
        Ok((start.elapsed().as_secs_f64() * 1e3, slowest.as_secs_f64() * 1e3))
    }

    fn memory_mib(&self) -> Result<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.options.pid))?;
        let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).context("no RssAnon")?;
        Ok(line.trim_end_matches("kB").trim().parse::<f64>()? / 1024.0)
    }
}

fn median(mut numbers: Vec<f64>) -> f64 {
    numbers.sort_by(f64::total_cmp);
    numbers[numbers.len() / 2]
}

/// The milliseconds that the store takes for as many rows in a table without an index, in commits of the same size.
async fn plain_insert(rows: usize) -> Result<f64> {
    let (daemon, mut times) = (Embedded::start(&[], "").await, Vec::new());
    daemon
        .execute("CREATE TABLE plain (id INTEGER PRIMARY KEY, user_id INTEGER, event_id INTEGER, state INTEGER)")
        .await;
    for round in 0..ROUNDS {
        let start = Instant::now();
        for users in Vec::from_iter(0..rows).chunks(ROWS_PER_COMMIT) {
            let rows = Vec::from_iter(users.iter().map(|&user| values![round * rows + user, user, round, 0u8]));
            let insert = daemon.context().store.write(0, |writer| {
                Box::pin(
                    async move { Ok(writer.unit.db.execute_batch("INSERT INTO plain VALUES {rows}", rows).await?) },
                )
            });
            insert.await?;
        }
        times.push(start.elapsed().as_secs_f64() * 1e3);
    }
    Ok(median(times))
}

/// The server has a rule that sends what is published on `wide` to every member's inbox.
pub async fn inboxes(options: &Options) -> Result<Value> {
    let api = Api::new(options)?;
    api.add_users().await?;
    // Recipients are served in the order of their ids.
    api.call("PUT", "users/last", json!({"roles": ["member"]})).await?;
    let mut stream = api.request("GET", "/api/v1/notify/inbox/stream?user=last").send().await?;
    let (before, mut peak, mut rounds) = (api.memory_mib()?, 0f64, Vec::new());
    for _ in 0..ROUNDS {
        let fan_out = async {
            api.call("POST", "publish/wide", json!("news")).await?;
            while !String::from_utf8_lossy(&stream.chunk().await?.context("the stream ended")?).contains("data:") {}
            Ok(())
        };
        rounds.push(api.beside_other_traffic(fan_out).await?);
        peak = peak.max(api.memory_mib()?);
    }
    api.check_everybody_has("notify/inbox", ROUNDS).await?;
    let (times, slowest): (Vec<_>, Vec<_>) = rounds.into_iter().unzip();
    let (time, plain) = (median(times), plain_insert(options.users).await?);
    Ok(
        json!({"fan_out_ms": time, "plain_insert_ms": plain, "slowest_other_write_ms": median(slowest), "added_mib": (peak - before).max(0.0)}),
    )
}

pub async fn followers(options: &Options) -> Result<Value> {
    let api = Api::new(options)?;
    api.add_users().await?;
    let follow = json!({"type": "follow", "to": "admin"});
    api.for_every_user(async |name| {
        api.call("POST", &format!("feed/events?user={name}"), follow.clone()).await.map(drop)
    })
    .await?;
    let mut streams = Vec::new();
    for number in (0..options.users).step_by(options.users.div_ceil(1000)) {
        streams.push(api.request("GET", &format!("/api/v1/feed/stream?user=u{number}")).send().await?);
    }
    let (mut acknowledged, mut rounds) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        let fan_out = async {
            let start = Instant::now();
            api.call("POST", "feed/events", json!({"type": "status", "text": "news"})).await?;
            acknowledged.push(start.elapsed().as_secs_f64() * 1e3);
            for stream in &mut streams {
                while !String::from_utf8_lossy(&stream.chunk().await?.context("a stream ended")?).contains("data:") {}
            }
            Ok(())
        };
        rounds.push(api.beside_other_traffic(fan_out).await?);
    }
    api.check_everybody_has("feed/timeline", ROUNDS).await?;
    let (times, slowest): (Vec<_>, Vec<_>) = rounds.into_iter().unzip();
    Ok(
        json!({"stored_ms": median(acknowledged), "streamed_ms": median(times), "slowest_other_write_ms": median(slowest)}),
    )
}
