//! Each connection publishes as soon as it has the answer before. A poll then has to find every message once.

use crate::Options;
use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use serde_json::{Value, json};
use std::collections::HashSet;
use std::time::{Duration, Instant};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

fn text(connection: usize, number: usize) -> String {
    format!("{:x<100}", format!("{connection}-{number} "))
}

/// By hand, since an HTTP library would be slower than the server. Returns how many were acknowledged.
async fn publish_until(options: &Options, connection: usize, end: Instant) -> Result<usize> {
    let mut stream = BufReader::new(TcpStream::connect(("127.0.0.1", options.port)).await?);
    let login = options.password.as_ref().map(|token| format!("Authorization: Bearer {token}\r\n")).unwrap_or_default();
    let (mut count, mut answer) = (0, String::new());
    while Instant::now() < end {
        let body = text(connection, count);
        let request =
            format!("POST /bench HTTP/1.1\r\nHost: localhost\r\n{login}Content-Length: {}\r\n\r\n{body}", body.len());
        stream.write_all(request.as_bytes()).await?;
        answer.clear();
        while !answer.ends_with("}\n") {
            ensure!(
                stream.read_line(&mut answer).await? > 0 && answer.starts_with("HTTP/1.1 200"),
                "a publish failed: {answer}"
            );
        }
        count += 1;
    }
    Ok(count)
}

pub async fn run(options: &Options) -> Result<Value> {
    let start = Instant::now();
    let end = start + Duration::from_secs(options.seconds);
    let counts =
        try_join_all((0..options.connections).map(|connection| publish_until(options, connection, end))).await?;
    let rate = counts.iter().sum::<usize>() as f64 / start.elapsed().as_secs_f64();

    let sent = counts
        .iter()
        .enumerate()
        .flat_map(|(connection, &count)| (0..count).map(move |number| text(connection, number)));
    let (mut missing, start) = (HashSet::<String>::from_iter(sent), Instant::now());
    let cache = crate::wide::Api::new(options)?.request("GET", "/bench/json?poll=1").send().await?.text().await?;
    let poll_rate = missing.len() as f64 / start.elapsed().as_secs_f64();
    for line in cache.lines() {
        let message: Value = serde_json::from_str(line)?;
        ensure!(missing.remove(message["message"].as_str().context("no text")?), "a stray message: {line}");
    }
    ensure!(missing.is_empty(), "{} messages are missing", missing.len());
    Ok(json!({"published_per_s": rate, "polled_per_s": poll_rate}))
}
