//! Every stream has to get every post exactly once.

use crate::{Protocol, ROOM, Server};
use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use serde_json::{Value, json};
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;

/// Stands before each post's number, and nowhere else in a stream.
const MARK: u8 = b'~';
const DIGITS: usize = 8;
const PATIENCE: Duration = Duration::from_secs(120);

async fn open(server: &Server) -> Result<BufReader<TcpStream>> {
    let options = &server.options;
    let path = if options.protocol == Protocol::Ntfy { "/bench/sse".into() } else { format!("{ROOM}/stream") };
    let login = options.password.as_ref().map(|token| format!("Authorization: Bearer {token}\r\n")).unwrap_or_default();
    let mut stream = BufReader::with_capacity(16 << 10, TcpStream::connect(("127.0.0.1", options.port)).await?);
    stream.write_all(format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n{login}\r\n").as_bytes()).await?;
    let mut status = String::new();
    stream.read_line(&mut status).await?;
    ensure!(status.contains(" 200 "), "a stream was refused: {status}");
    Ok(stream)
}

/// Adds a permit for each post.
async fn read(mut stream: BufReader<TcpStream>, count: usize, delivered: Arc<Semaphore>) -> Result<()> {
    let (mut seen, mut left, mut input) = (vec![false; count], count, Vec::new());
    while left > 0 {
        let (bytes, before) = (stream.fill_buf().await?, left);
        ensure!(!bytes.is_empty(), "a stream ended {left} posts early");
        input.extend_from_slice(bytes);
        stream.consume(stream.buffer().len());
        let whole = input.len().saturating_sub(DIGITS);
        for start in memchr::memchr_iter(MARK, &input[..whole]) {
            let number: usize = str::from_utf8(&input[start + 1..][..DIGITS])?.parse()?;
            ensure!(
                !std::mem::replace(seen.get_mut(number).context("a stray post")?, true),
                "post {number} came twice"
            );
            left -= 1;
        }
        input.drain(..whole);
        delivered.add_permits(before - left);
    }
    Ok(())
}

pub async fn run(server: &Server) -> Result<Value> {
    let (options, delivered, mut readers) = (&server.options, Arc::new(Semaphore::new(0)), Vec::new());
    for _ in 0..options.streams {
        readers.push(tokio::spawn(read(open(server).await?, options.messages, delivered.clone())));
    }
    // ntfy answers a stream before it has subscribed it.
    tokio::time::sleep(Duration::from_millis(500)).await;
    let (start, numbers) = (Instant::now(), Vec::from_iter(0..options.messages));
    let posting = async {
        for round in numbers.chunks(options.posters) {
            try_join_all(
                round.iter().map(|number| server.post(format!("{}{number:0DIGITS$} {:<90}.", char::from(MARK), "x"))),
            )
            .await?;
            if options.paced {
                delivered.acquire_many((options.streams * round.len()).try_into()?).await?.forget();
            }
        }
        anyhow::Ok(())
    };
    let reading = try_join_all(readers.into_iter().map(async |reader| reader.await?));
    tokio::time::timeout(PATIENCE, async { tokio::try_join!(posting, reading) })
        .await
        .context("posts are missing")??;
    Ok(json!({"delivered_per_s": (options.streams * options.messages) as f64 / start.elapsed().as_secs_f64()}))
}
