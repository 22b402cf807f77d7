//! Logins, HTTP with its event streams, and the command line.

use crate::{Bench, fill, milliseconds};
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use messaging_testkit::mqtt::message;
use rustix::process::Signal;
use serde_json::{Map, Value, json};
use std::time::Duration;

const AT_ONCE: usize = 64;
const STREAMED_BATCHES: usize = 1000;
const STORM: usize = 256;
const COMMAND_RUNS: usize = 21;

pub async fn logins(bench: &mut Bench, count: usize) -> Value {
    let (daemon, password) = (&bench.daemon, |number: usize| format!("password {number}"));
    let add = async |number| {
        let token = daemon.add_user(&format!("u{number}"), "device").await;
        daemon.call("PUT", &format!("users/u{number}"), json!({"password": password(number)})).await.ok();
        token
    };
    let tokens: Vec<String> = stream::iter(0..count).map(add).buffered(AT_ONCE).collect().await;
    bench.daemon.end(Signal::TERM);
    bench.start().await;
    let (passwords, mut report) = (Vec::from_iter((0..count).map(password)), Map::new());
    for (name, secrets) in [("tokens_per_s", &tokens), ("passwords_per_s", &passwords), ("again_per_s", &passwords)] {
        let connect = async |(number, secret): (usize, &String)| {
            bench.daemon.mqtt("device").login(&format!("u{number}"), secret).connect().await
        };
        let storm = stream::iter(secrets.iter().enumerate()).map(connect).buffer_unordered(STORM).collect::<Vec<_>>();
        report.insert(name.into(), (count as f64 / milliseconds(storm).await * 1e3).into());
    }
    report.insert("peak_mib".into(), (bench.figure("status", "VmHWM:") / 1024.0).into());
    report.into()
}

/// By the daemon's CPU time, since an HTTP library is slower than it is.
pub async fn http(bench: &Bench, size: usize) -> Value {
    let (daemon, payload, rounds) = (&bench.daemon, "x".repeat(size), ((16 << 20) / size).clamp(4, 1000));
    let (count, mut report) = (rounds * AT_ONCE, Map::new());
    for (name, path) in [("published_per_cpu_s", "publish/live"), ("stored_per_cpu_s", "publish/kept?retain=true")] {
        let before = bench.cpu_seconds();
        let publish = async |_| {
            for _ in 0..rounds {
                daemon.call("POST", path, payload.as_str()).await.ok();
            }
        };
        join_all((0..AT_ONCE).map(publish)).await;
        report.insert(name.into(), (count as f64 / (bench.cpu_seconds() - before)).into());
    }
    let stream = daemon.request("GET", "subscribe?filter=events").bearer_auth(&daemon.admin_token).send().await;
    let (mut stream, mut publisher) = (stream.unwrap(), daemon.mqtt("").connect().await);
    let (batch, before) = (((1 << 20) / size).clamp(1, 1000), bench.cpu_seconds());
    for _ in 0..STREAMED_BATCHES {
        publisher.publish_many((0..batch).map(|_| message("events", &payload, 1))).await;
        let mut missing = batch * size;
        while missing > 0 {
            missing -= stream.chunk().await.unwrap().unwrap().iter().filter(|&&byte| byte == b'x').count();
        }
    }
    report.insert(
        "streamed_per_cpu_s".into(),
        ((STREAMED_BATCHES * batch) as f64 / (bench.cpu_seconds() - before)).into(),
    );
    report.into()
}

pub async fn commands(bench: &Bench, count: usize) -> Value {
    fill(&bench.daemon, count, |_| "$queue/jobs".into()).await;
    fill(&bench.daemon, count, |number| format!("kept/{number}")).await;
    tokio::time::sleep(Duration::from_secs(1)).await;
    let (mut report, all) = (Map::new(), count.to_string());
    let commands: [(&str, &[&str], usize); 6] = [
        ("status_ms", &["status"], COMMAND_RUNS),
        ("pub_ms", &["pub", "t", "x", "--retain"], COMMAND_RUNS),
        ("queue_send_ms", &["queue", "send", "jobs", "x"], COMMAND_RUNS),
        ("queue_list_ms", &["queue", "list"], COMMAND_RUNS),
        ("queue_peek_ms", &["queue", "peek", "jobs"], COMMAND_RUNS),
        ("sub_all_ms", &["sub", "kept/#", "--count", &all], 1),
    ];
    for (name, arguments, runs) in commands {
        let mut times = Vec::new();
        for _ in 0..runs {
            times.push(milliseconds(async { bench.daemon.cli(arguments) }).await);
        }
        times.sort_by(f64::total_cmp);
        report.insert(name.into(), times[runs / 2].into());
    }
    report.into()
}
