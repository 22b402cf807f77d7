//! The latency of two quiet clients while the daemon does heavy work for another.

use crate::{Bench, fill, milliseconds};
use futures_util::{StreamExt, stream};
use hdrhistogram::Histogram;
use messaging_testkit::Target;
use messaging_testkit::mqtt::{Connector, message};
use serde_json::{Value, json};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Work {
    /// Jobs are sent as fast as they are taken in, with the checkpoints that this brings
    Fill,
    /// A queue is purged, until the writer has deleted its jobs
    Purge,
    Backup,
    /// Ten messages go to this many offline sessions
    Sessions,
    /// Ten events go to this many inboxes
    Inboxes,
    /// Twenty searches for common words, in a room of this many messages
    Search,
    /// A subscriber gets all retained messages
    Replay,
}

/// Sends itself a message at this interval. One that is late also counts for those that should have gone meanwhile.
fn probe(connector: Connector, qos: u8, interval: Duration, is_over: Arc<AtomicBool>) -> JoinHandle<Histogram<u64>> {
    let measure = async move {
        let (topic, mut micros) = (format!("probe/{qos}"), Histogram::new(3).unwrap());
        let mut client = connector.subscribed(&topic, qos).await;
        while !is_over.load(Ordering::Relaxed) {
            let start = Instant::now();
            client.publish(message(&topic, "x", qos)).await;
            client.receive().await;
            micros.record_correct(start.elapsed().as_micros() as u64, interval.as_micros() as u64).unwrap();
            std::thread::sleep(interval.saturating_sub(start.elapsed()));
        }
        micros
    };
    std::thread::spawn(|| tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(measure))
}

async fn for_each(count: usize, work: impl AsyncFn(usize)) {
    stream::iter(0..count).for_each_concurrent(128, |number| work(number)).await;
}

async fn prepare(daemon: &Target, work: Work, count: usize) {
    match work {
        Work::Fill => (),
        Work::Purge | Work::Backup => fill(daemon, count, |_| "$queue/jobs".into()).await,
        Work::Replay => fill(daemon, count, |number| format!("kept/{}/{number}", number % 1000)).await,
        Work::Sessions => {
            let leave = async |n| daemon.mqtt(&format!("s{n}")).stored().subscribed("all", 1).await.disconnect().await;
            for_each(count, leave).await
        }
        Work::Inboxes => {
            for_each(count, async |n| {
                _ = daemon.call("PUT", &format!("users/u{n}"), json!({"roles": ["member"]})).await.ok()
            })
            .await;
        }
        Work::Search => {
            daemon.call("PUT", "chat/rooms/room", json!({})).await.ok();
            // The two words are common, and hardly ever together.
            let text = |number: usize| format!("{} w{}", ["odd", "even"][number % 2], fastrand::u16(..));
            let texts = Vec::from_iter(["odd even".into()].into_iter().chain((1..count).map(text)));
            daemon.mqtt("").connect().await.publish_all("$chat/room", &texts).await;
        }
    }
}

async fn perform(bench: &Bench, work: Work, count: usize) {
    let daemon = &bench.daemon;
    match work {
        Work::Fill => {
            fill(daemon, count, |_| "$queue/jobs".into()).await;
            assert_eq!(daemon.get("queues/jobs").await["depth"], count);
        }
        Work::Purge => {
            daemon.queue("jobs").call("DELETE", "/jobs", ()).await.ok();
            // The probes alone use a fraction of this.
            while bench.cpu_share(Duration::from_millis(100)).await > 0.5 {}
            assert!(daemon.queue("jobs").peek().await.is_empty());
        }
        Work::Backup => {
            bench.move_to(0);
            daemon.cli(&["backup", daemon.path("backup.db").to_str().unwrap()]);
            bench.move_to(1);
        }
        Work::Sessions => {
            let mut publisher = daemon.mqtt("").connect().await;
            for number in 0..10 {
                publisher.publish(message("all", number.to_string(), 1)).await;
            }
            for number in [0, count / 2, count - 1] {
                assert_eq!(daemon.mqtt(&format!("s{number}")).stored().connect().await.receive_texts(10).await[9], "9");
            }
        }
        Work::Inboxes => {
            // Recipients are served in the order of their ids.
            let mut inbox = daemon.events(&daemon.add_user("last", "member").await, "notify/inbox/stream").await;
            for _ in 0..10 {
                daemon.call("POST", "publish/wide", "news").await.ok();
                inbox.data().await;
            }
        }
        Work::Search => {
            for _ in 0..20 {
                assert_eq!(daemon.get("chat/rooms/room/messages?q=odd+even").await["items"][0]["text"], "odd even");
            }
        }
        Work::Replay => {
            let mut subscriber = daemon.mqtt("").subscribed("kept/#", 0).await;
            for _ in 0..count {
                assert_eq!(subscriber.next_bytes().await.unwrap()[0], 0x31);
            }
        }
    }
}

pub async fn run(bench: &Bench, work: Work, count: usize) -> Value {
    let (daemon, is_over) = (&bench.daemon, Arc::new(AtomicBool::new(false)));
    prepare(daemon, work, count).await;
    let live = probe(daemon.mqtt("live"), 0, Duration::from_millis(1), is_over.clone());
    let stored = probe(daemon.mqtt("stored").stored(), 1, Duration::from_millis(5), is_over.clone());
    tokio::time::sleep(Duration::from_millis(20)).await;
    let time = milliseconds(perform(bench, work, count)).await;
    is_over.store(true, Ordering::Relaxed);
    let [live, stored] = [live, stored].map(|probe| probe.join().unwrap().value_at_quantile(0.99) as f64 / 1e3);
    json!({"work_ms": time, "live_p99_ms": live, "stored_p99_ms": stored})
}
