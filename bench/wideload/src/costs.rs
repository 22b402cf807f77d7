//! What a daemon costs while little happens.

use crate::{Bench, fill};
use messaging_testkit::mqtt::retained;
use rustix::process::Signal;
use serde_json::{Value, json};
use std::time::Duration;

const IDLE_TIME: Duration = Duration::from_secs(20);
/// By then, the work that follows a start is over.
const SETTLING_TIME: Duration = Duration::from_secs(12);
const SENSORS: u32 = 30;
const REPORT_INTERVAL: Duration = Duration::from_secs(10);
const ROUNDS: u32 = 3;

/// After SIGKILL. A third each are jobs, retained messages and a session's backlog.
pub async fn start(bench: &mut Bench, count: usize) -> Value {
    bench.daemon.mqtt("away").stored().subscribed("backlog", 1).await.disconnect().await;
    fill(&bench.daemon, count / 3, |_| "$queue/jobs".into()).await;
    fill(&bench.daemon, count / 3, |number| format!("kept/{number}")).await;
    fill(&bench.daemon, count.div_ceil(3), |_| "backlog".into()).await;
    bench.daemon.end(Signal::KILL);
    let ready = bench.start().await;
    tokio::time::sleep(SETTLING_TIME).await;
    let (cpu, memory) = (bench.cpu_share(IDLE_TIME).await, |key| bench.figure("status", key) / 1024.0);
    let report = json!({
        "ready_ms": ready,
        "rss_mib": memory("VmRSS:"),
        "anonymous_mib": memory("RssAnon:"),
        "cpu_ms_per_s": cpu * 1e3,
    });
    assert_eq!(bench.daemon.get("status").await["retained_messages"], count / 3);
    report
}

/// In real time. Each report is retained at QoS 1, and a stored session takes them all.
pub async fn sensors(bench: &Bench) -> Value {
    let (mut reader, mut sensors) = (bench.daemon.mqtt("home").stored().subscribed("sensors/#", 1).await, Vec::new());
    for _ in 0..SENSORS {
        sensors.push(bench.daemon.mqtt("").connect().await);
    }
    let (before, mut turns) = (bench.figure("io", "write_bytes:"), tokio::time::interval(REPORT_INTERVAL / SENSORS));
    for round in 0..ROUNDS {
        for (number, sensor) in sensors.iter_mut().enumerate() {
            turns.tick().await;
            let report = json!({"temperature": 20 + round, "humidity": 40.5, "battery": 97, "linkquality": 120});
            sensor.publish(retained(&format!("sensors/{number}"), report.to_string(), 1)).await;
            assert_eq!(reader.receive_texts(1).await, [report.to_string()]);
        }
    }
    let days = (ROUNDS * REPORT_INTERVAL).as_secs_f64() / 86_400.0;
    json!({"written_mib_per_day": (bench.figure("io", "write_bytes:") - before) / days / f64::from(1 << 20)})
}
