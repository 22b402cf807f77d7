use crate::start;
use messaging_testkit::jobs::*;
use messaging_testkit::mqtt::numbers;
use messaging_testkit::{Target, eventually};
use rustix::process::Signal;
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use tokio::task::JoinSet;

/// What the clients have been told.
#[derive(Default)]
struct Ledger {
    next: u64,
    sent: BTreeSet<u64>,
    /// Each job that was taken, with its receipt. No lease ends by itself, so a job is taken once.
    taken: BTreeMap<u64, Value>,
    /// Taken, with an acknowledgement that may or may not have been stored.
    in_doubt: BTreeSet<u64>,
    done: BTreeSet<u64>,
}

/// `None` once the daemon is killed.
async fn post(daemon: &Target, path: &str, body: Value) -> Option<Value> {
    let request = daemon.request("POST", &format!("queues/q/{path}")).bearer_auth(&daemon.admin_token).json(&body);
    let response = request.send().await.ok()?;
    assert!(response.status().is_success(), "{response:?}");
    response.json().await.ok()
}

async fn produce(daemon: Target, ledger: Arc<Mutex<Ledger>>) -> Option<()> {
    loop {
        let batch = {
            let mut ledger = ledger.lock().unwrap();
            let first = ledger.next;
            ledger.next += 1 + first % 7;
            first..ledger.next
        };
        post(&daemon, "jobs", batch.clone().map(|number| json!({"body": number})).collect()).await?;
        ledger.lock().unwrap().sent.extend(batch);
    }
}

async fn work(daemon: Target, ledger: Arc<Mutex<Ledger>>, max: usize) -> Option<()> {
    loop {
        let jobs = items(post(&daemon, "take", json!({"max": max, "wait": 5, "lease": LONG})).await?);
        let numbers = Vec::from_iter(jobs.iter().map(|job| job["body"].as_u64().unwrap()));
        for (&number, job) in numbers.iter().zip(&jobs) {
            let mut ledger = ledger.lock().unwrap();
            assert_eq!(ledger.taken.insert(number, job["receipt"].clone()), None, "{number} was leased twice");
            ledger.in_doubt.insert(number);
        }
        post(&daemon, "ack", json!({"receipts": Vec::from_iter(jobs.iter().map(|job| &job["receipt"]))})).await?;
        let mut ledger = ledger.lock().unwrap();
        ledger.in_doubt.retain(|number| !numbers.contains(number));
        ledger.done.extend(numbers);
    }
}

#[tokio::test]
async fn under_repeated_kills_no_job_is_lost_leased_twice_or_returned_after_its_acknowledgement() {
    let (mut daemon, ledger) = (start("[queue.queues.q]").await, Arc::<Mutex<Ledger>>::default());
    for round in 1..=12 {
        let mut clients = JoinSet::new();
        for index in 0..8 {
            clients.spawn(produce(Target::clone(&daemon), ledger.clone()));
            clients.spawn(work(Target::clone(&daemon), ledger.clone(), 1 + index));
        }
        let goal = ledger.lock().unwrap().done.len() + 37 * round;
        eventually("work", async || ledger.lock().unwrap().done.len() >= goal).await;
        daemon.end(Signal::KILL);
        clients.join_all().await;
        daemon.run().await;
    }
    let (mut stored, mut after) = (BTreeMap::new(), Some("0".to_owned()));
    while let Some(cursor) = after {
        let page = daemon.get(&format!("queues/q/jobs?limit=1000&after={cursor}")).await;
        after = page["next"].as_str().map(str::to_owned);
        for job in items(page) {
            assert_eq!(stored.insert(job["body"].as_u64().unwrap(), job["state"].clone()), None);
        }
    }
    assert_eq!(daemon.queue("q").show().await["depth"], stored.len());
    let ledger = ledger.lock().unwrap();
    assert!(ledger.done.iter().all(|number| !stored.contains_key(number)), "an acknowledged job is back");
    assert!(ledger.sent.iter().all(|job| ledger.taken.contains_key(job) || stored.contains_key(job)), "a job is lost");
    assert!(ledger.in_doubt.iter().filter_map(|job| stored.get(job)).all(|state| state == "leased"), "a lease is lost");
}

#[tokio::test]
async fn postponing_the_same_jobs_again_and_again_takes_no_more_disk() {
    let mut daemon = start("[queue.queues.q]\nmax_attempts = 0").await;
    for _ in 0..10 {
        daemon.queue("q").send(&numbers(0..1000)).await;
    }
    let mut sizes = Vec::new();
    for rounds in [10, 40] {
        let queue = daemon.queue("q");
        for _ in 0..rounds {
            queue.reaches("waiting", 10_000).await;
            let mut batches = Vec::new();
            for _ in 0..10 {
                batches.push(queue.take(1000).await);
            }
            for batch in batches {
                queue.release(&batch, 0.001).await;
            }
        }
        // A clean stop empties the write-ahead log into the database.
        daemon.end(Signal::TERM);
        let files = std::fs::read_dir(daemon.path("data")).unwrap();
        sizes.push(files.map(|file| file.unwrap().metadata().unwrap().len()).sum::<u64>());
        daemon.run().await;
    }
    assert_eq!(daemon.queue("q").peek().await[0]["attempt"], 50);
    assert!(sizes[1] <= sizes[0] + sizes[0] / 10, "{sizes:?}");
}

#[tokio::test]
async fn the_queue_command_sends_lists_peeks_redrives_and_purges() {
    let daemon = start("").await;
    let cli = |arguments: &[&str]| daemon.cli(&[&["queue"], arguments].concat());
    cli(&["create", "re-size", "--max-attempts", "1", "--lease", "2m"]);
    let id = cli(&["send", "re-size", "cat.jpg"]);
    assert!(daemon.output(&["queue", "send", "re-size"], b"dog\x1b[2J").status.success());
    let queue = daemon.queue("re-size");
    queue.release(&queue.take(1).await, 0.0).await;
    let listed: Value = serde_json::from_str(&cli(&["list", "--json"])).unwrap();
    assert_eq!(json!([listed[0]["depth"], listed[0]["dead"], listed[0]["lease"]]), json!([1, 1, 120]));
    assert!(cli(&["list"]).to_lowercase().contains("oldest"));
    let (waiting, dead) = (cli(&["peek", "re-size"]), cli(&["peek", "re-size", "--dead"]));
    assert!(waiting.contains("dog") && !waiting.contains('\x1b') && dead.contains("cat.jpg"), "{waiting}{dead}");
    assert_eq!(cli(&["redrive", "re-size", id.trim()]).trim(), "Jobs sent back: 1");
    assert_eq!(cli(&["purge", "re-size"]).trim(), "Jobs deleted: 2");
    assert!(daemon.cli_error(&["queue", "send", "typo", "x"]).contains("typo"));
    // As a URL, this would delete the queue named jobs.
    cli(&["create", "jobs", "--max-attempts", "0"]);
    assert!(daemon.cli_error(&["queue", "purge", "."]).contains("name"));
    assert_eq!(daemon.queue("jobs").show().await["max_attempts"], Value::Null);
}
