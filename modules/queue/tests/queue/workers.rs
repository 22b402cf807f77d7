use crate::start;
use messaging_testkit::jobs::*;
use messaging_testkit::mqtt::*;
use serde_json::json;

fn property(message: &Publish, name: &str) -> String {
    message.properties.user_properties.iter().find(|it| *it.name == *name).unwrap().value.to_string()
}

#[tokio::test]
async fn a_worker_has_one_job_unless_it_asks_for_more_and_its_jobs_return_when_it_vanishes() {
    let daemon = start("[queue.queues.q]").await;
    let queue = daemon.queue("q");
    daemon.mqtt("p").connect().await.publish_all("$queue/q", &numbers(0..6)).await;
    let mut single = daemon.mqtt("single").stored().subscribed("$queue/q", 1).await;
    assert_eq!(text(&single.peek().await), "0");
    let mut triple = daemon.mqtt("triple").receive_maximum(3).subscribed("$queue/q", 1).await;
    let held = [triple.peek().await, triple.peek().await, triple.peek().await];
    assert_eq!(held.each_ref().map(text), ["1", "2", "3"]);
    assert_eq!(queue.show().await["leased"], 4);

    drop(single);
    queue.reaches("leased", 3).await;
    triple.acknowledge(&held[1]).await;
    let again = triple.peek().await;
    assert_eq!((text(&again), property(&again, "attempt")), ("0".into(), "2".into()));
    assert_eq!(bodies(&queue.peek().await), ["0", "1", "3", "4", "5"]);
}

#[tokio::test]
async fn a_restart_returns_held_jobs_without_using_an_attempt() {
    let config = "[queue.queues.q]\nmax_attempts = 1";
    let daemon = start(config).await;
    daemon.queue("q").send(&["a"]).await;
    let mut worker = daemon.mqtt("w").stored().subscribed("$queue/q", 1).await;
    worker.peek().await;
    let daemon = daemon.restart(config).await;
    let mut worker = daemon.mqtt("w").stored().connect().await;
    let job = worker.receive().await;
    assert_eq!((text(&job), property(&job, "attempt")), ("a".into(), "1".into()));
    daemon.queue("q").reaches("depth", 0).await;
}

#[tokio::test]
async fn user_properties_are_a_jobs_options_and_attributes() {
    let daemon = start("[queue.queues.q]").await;
    let mut producer = daemon.mqtt("p").connect().await;
    let job = |pairs: &[(&str, &str)]| {
        let mut job = message("$queue/q", "a", 1);
        job.properties.user_properties =
            pairs.iter().map(|&(name, value)| UserProperty { name: name.into(), value: value.into() }).collect();
        job
    };
    for _ in 0..2 {
        producer.publish(job(&[("delay", "3600"), ("group", "g"), ("idempotency_key", "k"), ("kind", "x")])).await;
    }
    assert!(producer.try_publish(job(&[("delay", "soon")])).await >= 0x80);
    let jobs = daemon.queue("q").peek().await;
    let seen = json!([jobs.len(), jobs[0]["state"], jobs[0]["group"], jobs[0]["attributes"]]);
    assert_eq!(seen, json!([1, "delayed", "g", {"kind": "x"}]));
}

#[tokio::test]
async fn what_cannot_work_is_refused_and_never_acknowledged_as_a_success() {
    let daemon = start("[queue.queues.q]").await;
    daemon.queue("q").send(&["a"]).await;
    let mut client = daemon.mqtt("c").subscribed("#", 1).await;
    for (filter, qos) in [("$queue/q", 0), ("$queue/+", 1), ("$queue/#", 1), ("$queue/typo", 1)] {
        assert!(client.subscribe(filter, qos).await >= 0x80, "{filter}");
    }
    for qos in [1, 2] {
        assert!(client.try_publish(message("$queue/typo", "a", qos)).await >= 0x80);
    }
    client.expect_nothing().await;
    assert_eq!(daemon.queue("q").show().await["waiting"], 1);
}

#[tokio::test]
async fn a_late_acknowledgement_after_a_reconnect_does_not_hit_another_job() {
    let daemon = start("[queue.queues.q]").await;
    let queue = daemon.queue("q");
    queue.send(&["a", "b"]).await;
    let old = daemon.mqtt("w").subscribed("$queue/q", 1).await.peek().await;
    queue.reaches("leased", 0).await;
    assert_eq!(bodies(&queue.take(1).await), ["a"]);
    let mut worker = daemon.mqtt("w").subscribed("$queue/q", 1).await;
    assert_eq!(text(&worker.peek().await), "b");
    worker.acknowledge(&old).await;
    worker.publish(message("$queue/q", "c", 1)).await;
    assert_eq!(bodies(&queue.peek().await), ["a", "b", "c"]);
}

#[tokio::test]
async fn a_job_that_its_worker_refuses_or_cannot_take_fails_with_that_cause() {
    let daemon = start("[queue.queues.q]\nmax_attempts = 1").await;
    daemon.queue("q").send(&["refused", &"x".repeat(500), "fine"]).await;
    let mut worker =
        daemon.mqtt("w").with(|it| it.properties.max_packet_size = Some(200)).subscribed("$queue/q", 1).await;
    let packet_id = worker.peek().await.qos_pid.pid().unwrap().value();
    worker.send_bytes(&frame(0x40, &[&packet_id.to_be_bytes(), &[0x80]])).await;
    assert_eq!(worker.closed().await, 0x95);
    daemon.queue("q").reaches("dead", 2).await;
    let errors = Vec::from_iter(daemon.queue("q").dead().await.into_iter().map(|job| job["error"].clone()));
    assert_eq!(errors, ["its worker answered with an error code", "it is over its worker's Maximum Packet Size"]);
    assert_eq!(bodies(&daemon.queue("q").wait(5).await), ["fine"]);
}

#[tokio::test]
async fn a_job_that_was_never_sent_has_used_no_attempt() {
    let daemon = start("queue.queues = { a.max_attempts = 1, b.max_attempts = 1 }").await;
    let mut worker = daemon.mqtt("w").receive_maximum(1).subscribed("$queue/a", 1).await;
    worker.subscribe("$queue/b", 1).await;
    daemon.queue("a").send(&["sent"]).await;
    worker.peek().await;
    daemon.queue("b").send(&["behind the window"]).await;
    daemon.queue("b").reaches("leased", 1).await;
    drop(worker);
    daemon.queue("a").reaches("dead", 1).await;
    assert_eq!(daemon.queue("b").wait(1).await[0]["attempt"], 1);
}

#[tokio::test]
async fn a_resumed_worker_gets_jobs_once_its_queue_exists_again() {
    let daemon = start("").await;
    let queue = daemon.queue("q").create(json!({})).await;
    daemon.mqtt("w").stored().subscribed("$queue/q", 1).await.disconnect().await;
    queue.call("DELETE", "", ()).await.ok();
    let mut worker = daemon.mqtt("w").stored().connect().await;
    worker.expect_nothing().await;
    queue.create(json!({})).await.send(&["a"]).await;
    assert_eq!(worker.receive_texts(1).await, ["a"]);
}
