//! Mixed traffic with churn. `MINUTES` says for how long.

use crate::ways::{self, Collector, Sender, WAYS, Way};
use crate::{binary, setting};
use messaging_testkit::mqtt::*;
use messaging_testkit::{Process, Target};
use serde_json::json;
use std::time::{Duration, Instant};

const SAMPLES: u32 = 30;
/// Whatever is kept for a time is kept for a short one, so that it has levelled off early in the run.
const LIFETIMES: &str = "queue.post_ttl = '20s'\nnotify.lifetime = '20s'\nnotify.ntfy.cache_duration = '20s'";

/// Users, clients, sessions, subscriptions, queues, rooms and streams that never come back.
async fn churn(daemon: &Target, name: &str) {
    let token = daemon.add_user(name, "admin").await;
    let (topic, room) = (format!("churn/{name}"), format!("chat/rooms/{name}"));
    let mut stored =
        daemon.mqtt(name).token(&token).stored().will(&topic, "gone", 5).subscribed(&format!("{topic}/#"), 1).await;
    let mut shared = daemon.mqtt("").subscribed(&format!("$share/{name}/{topic}"), 1).await;
    let mut events = daemon.events(&token, &format!("subscribe?filter={topic}")).await;
    stored.publish(retained(&topic, [b'x'; 2000], 2)).await;
    tokio::join!(stored.receive(), shared.receive(), events.data());
    stored.publish(retained(&topic, "", 1)).await;
    let queue = daemon.queue(name).token(&token).create(json!({})).await;
    queue.send(&["a", "b"]).await;
    queue.take(1).await;
    daemon.call_as(&token, "PUT", &room, json!({})).await.ok();
    let _stream = daemon.events(&token, &format!("{room}/stream")).await;
    daemon.call_as(&token, "POST", &format!("{room}/messages"), json!({"text": name})).await.ok();
    drop(stored);
    for path in [format!("queues/{name}"), room, format!("users/{name}")] {
        daemon.call("DELETE", &path, ()).await.ok();
    }
}

fn figures(daemon: &Process) -> [u64; 4] {
    let mib = |name| daemon.path(name).metadata().unwrap().len() >> 20;
    let descriptors = std::fs::read_dir(format!("/proc/{}/fd", daemon.pid())).unwrap().count() as u64;
    [daemon.memory_mib(), descriptors, mib("data/messaging.db-wal"), mib("data/messaging.db")]
}

#[tokio::test]
#[ignore = "it takes 30 minutes"]
async fn memory_descriptors_and_files_level_off() {
    let config = ways::CONFIG.replace("jobs = {}", "jobs = { deduplication_window = '20s' }");
    let daemon = Process::start(binary(), &format!("{LIFETIMES}{config}")).await;
    ways::prepare(&daemon).await;
    let follower = daemon.call("POST", "users/follower/tokens", ()).await.ok()["token"].as_str().unwrap().to_owned();
    daemon.call("PUT", "chat/rooms/room", json!({"retention": 20})).await.ok();
    let (interval, start) = (Duration::from_secs(60 * setting("MINUTES", 30)) / SAMPLES, Instant::now());
    let (mut collector, mut samples, mut number) = (Collector::default(), Vec::new(), 0);
    while samples.len() < SAMPLES as usize {
        // A feed lasts as long as its author's account.
        let mut author = Target::clone(&daemon);
        author.admin_token = daemon.add_user("author", "admin").await;
        daemon.call_as(&follower, "POST", "feed/events", json!({"type": "follow", "to": "author"})).await.ok();
        for (way, places) in WAYS {
            let mut sender = Sender::new(if way == Way::Feed { &author } else { &daemon }, way).await;
            for number in number..number + 20 {
                assert!(sender.send(number).await, "{way:?}");
            }
            for &place in places {
                assert!(collector.collect(&daemon, place).await.into_iter().eq(number..number + 20), "{place:?}");
            }
        }
        for status in &messaging_testkit::jobs::items(author.get("feed/statuses").await)[..10] {
            daemon.call("DELETE", &format!("feed/events/{}", status["id"]), ()).await.ok();
        }
        daemon.call("DELETE", "users/author", ()).await.ok();
        for number in number..number + 3 {
            churn(&daemon, &format!("user{number}")).await;
        }
        number += 20;
        if start.elapsed() >= interval * (samples.len() as u32 + 1) {
            samples.push(figures(&daemon));
            println!(
                "{:?} after {number} of each: MiB, descriptors, log MiB, database MiB: {:?}",
                start.elapsed(),
                samples.last()
            );
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    for index in 0..4 {
        let peak = |thirds: &[[u64; 4]]| thirds.iter().map(|sample| sample[index]).max().unwrap();
        let (middle, last) = (peak(&samples[10..20]), peak(&samples[20..]));
        assert!(last <= middle + middle / 10 + 2, "figure {index} has grown from {middle} to {last}");
    }
}
