use crate::start;
use messaging_testkit::jobs::*;
use messaging_testkit::mqtt::{numbers, text};
use serde_json::{Value, json};

#[tokio::test]
async fn the_backoff_doubles_up_to_its_maximum() {
    let daemon = start("").await;
    let queue = daemon.queue("q").create(json!({"backoff": 1000, "max_backoff": 3000})).await;
    for (failures, expected) in [(0, 1), (1, 2), (2, 3)] {
        queue.send(&["a"]).await;
        for _ in 0..failures {
            queue.release(&queue.take(1).await, 0.0).await;
        }
        queue.settle("release", &queue.take(1).await, json!({})).await.ok();
        let job = queue.peek().await.pop().unwrap();
        let time = |field: &str| job[field].as_str().unwrap().parse::<jiff::Timestamp>().unwrap().as_second();
        assert_eq!((&job["state"], (time("due_at") - time("created_at")) / 1000), (&json!("delayed"), expected));
    }
}

#[tokio::test]
async fn a_dead_job_is_announced_keeps_its_cause_and_frees_its_group() {
    let daemon = start("[queue.queues.q]\nmax_attempts = 1\nfrom = ['$events/queue/#']").await;
    let (queue, mut watcher) = (daemon.queue("q"), daemon.mqtt("w").subscribed("$events/queue/+/dead", 1).await);
    queue.try_send(json!([{"body": "bad", "group": "g"}, {"body": "good", "group": "g"}])).await.ok();
    let taken = queue.take(1).await;
    queue.settle("release", &taken, json!({"error": "no such file"})).await.ok();
    let event: Value = serde_json::from_str(&text(&watcher.receive().await)).unwrap();
    assert_eq!(event, json!({"queue": "q", "id": taken[0]["id"], "attempts": 1, "error": "no such file"}));
    assert_eq!(queue.dead().await[0]["error"], "no such file");
    assert_eq!(bodies(&queue.take(5).await), ["good"]);

    queue.call("DELETE", "/jobs", ()).await.ok();
    queue.call("POST", "/redrive", json!({"ids": [taken[0]["id"], 1 << 30]})).await.refused(404, "no dead job");
    assert_eq!(queue.call("POST", "/redrive", json!({"ids": [taken[0]["id"]]})).await.ok()["count"], 1);
    let again = queue.take(5).await;
    assert_eq!((bodies(&again), &again[0]["id"]), (vec!["bad"], &taken[0]["id"]));
}

#[tokio::test]
async fn exactly_the_jobs_that_are_never_acknowledged_die_across_a_restart_and_can_be_sent_back() {
    let config = "[queue.queues.q]\nmax_attempts = 3\nbackoff = '0s'";
    let mut daemon = start(config).await;
    daemon.queue("q").send(&numbers(0..200)).await;
    for round in 0..3 {
        let queue = daemon.queue("q");
        queue.reaches("leased", 0).await;
        let (failed, done): (Vec<_>, Vec<_>) =
            queue.take(1000).await.into_iter().partition(|job| job["body"].as_str().unwrap().ends_with('0'));
        assert_eq!((failed.len(), done.len()), (20, if round == 0 { 180 } else { 0 }));
        queue.ack(&done).await;
        queue.settle("extend", &failed, json!({"lease": 0.1})).await.ok();
        daemon = daemon.restart(config).await;
    }
    let (queue, tenths) = (daemon.queue("q"), Vec::from_iter(numbers(0..200).into_iter().step_by(10)));
    queue.reaches("dead", 20).await;
    let dead = queue.dead().await;
    assert_eq!(bodies(&dead), tenths);
    assert!(dead.iter().all(|job| job["attempt"] == 3), "{dead:?}");
    assert_eq!(queue.call("POST", "/redrive", json!({})).await.ok()["count"], 20);
    let revived = queue.take(1000).await;
    assert_eq!(bodies(&revived), tenths);
    assert!(revived.iter().all(|job| job["attempt"] == 1) && queue.dead().await.is_empty());
}
