use crate::start;
use messaging_testkit::jobs::*;
use messaging_testkit::mqtt::{message, numbers};
use messaging_testkit::{Answer, eventually};
use serde_json::json;

#[tokio::test]
async fn jobs_come_back_as_they_were_sent_after_a_restart() {
    let daemon = start("").await;
    let large = "ü\"\n".repeat(100_000);
    let jobs = json!([{"body": "a"}, {"body": {"n": [1, null]}}, {"body": null}, {"body": ""}, {"body_base64": "/wA="},
        {"body": large, "attributes": {"k": "v"}}]);
    let sent = items(daemon.queue("q").create(json!({})).await.try_send(jobs.clone()).await.ok());
    let daemon = daemon.restart("").await;
    let (queue, taken) = (daemon.queue("q"), daemon.queue("q").take(10).await);
    assert_eq!(taken.len(), 6);
    for (index, job) in taken.iter().enumerate() {
        for field in ["body", "body_base64", "attributes"] {
            assert_eq!(job.get(field), jobs[index].get(field));
        }
        assert_eq!((&job["id"], &job["attempt"], &job["from"]), (&sent[index]["id"], &json!(1), &json!("admin")));
    }
    assert!(queue.take(10).await.is_empty());
    queue.ack(&taken).await;
    assert_eq!(
        daemon.count("SELECT (SELECT count(*) FROM queue_jobs) + (SELECT count(*) FROM queue_contents)").await,
        0
    );
}

#[tokio::test]
async fn a_long_poll_gets_a_job_that_is_sent_or_due_later_and_ends_when_its_queue_is_deleted() {
    let daemon = start("").await;
    let queue = daemon.queue("q").create(json!({})).await;
    assert!(queue.take_with(json!({"wait": 0.05})).await.is_empty());
    assert_eq!(bodies(&tokio::join!(queue.wait(5), queue.send(&["now"])).0), ["now"]);
    queue.try_send(json!([{"body": "far", "delay": LONG}, {"body": "soon", "delay": 0.1}])).await.ok();
    assert_eq!(bodies(&queue.wait(5).await), ["soon"]);
    assert_eq!(queue.show().await["delayed"], 1);
    let (waiting, _) = tokio::join!(queue.call("POST", "/take", json!({"wait": 50})), queue.call("DELETE", "", ()));
    waiting.refused(404, "\"q\"");
}

#[tokio::test]
async fn a_stale_receipt_refuses_the_whole_request() {
    let daemon = start("").await;
    let queue = daemon.queue("q").create(json!({})).await;
    queue.send(&["a", "b"]).await;
    let first = queue.take(2).await;
    queue.cut_short(&first[..1]).await;
    let again = queue.wait(2).await;
    assert_eq!((bodies(&again), &again[0]["attempt"]), (vec!["a"], &json!(2)));
    for how in ["ack", "release", "extend"] {
        queue.settle(how, &first, json!({})).await.refused(409, first[0]["receipt"].as_str().unwrap());
    }
    queue.ack(&[first[1].clone(), again[0].clone()]).await;
    assert_eq!(queue.show().await["depth"], 0);
}

#[tokio::test]
async fn a_group_waits_for_its_longest_lease_and_then_returns_in_order() {
    let daemon = start("").await;
    let queue = daemon.queue("q").create(json!({"backoff": 0})).await;
    queue.try_send(["1", "2", "3"].map(|body| json!({"body": body, "group": "g"})).into()).await.ok();
    let taken = queue.take(3).await;
    assert_eq!(bodies(&taken), ["1", "2", "3"]);
    queue.settle("extend", &taken[..1], json!({"lease": 2 * LONG})).await.ok();
    queue.cut_short(&taken[1..]).await;
    queue.reaches("leased", 1).await;
    queue.try_send(json!({"body": "other", "group": "h"})).await.ok();
    assert_eq!(bodies(&queue.take(10).await), ["other"]);
    queue.cut_short(&taken[..1]).await;
    assert_eq!(bodies(&queue.wait(10).await), ["1", "2", "3"]);
}

#[tokio::test]
async fn a_key_adds_one_job_even_after_that_job_is_done() {
    let daemon = start("[queue.queues.q]\n[queue.queues.other]").await;
    let job = json!({"body": "a", "idempotency_key": "k"});
    let sent = items(daemon.queue("q").try_send(json!([job, job])).await.ok());
    assert_eq!(sent[1], json!({"id": sent[0]["id"], "duplicate": true}));
    daemon.queue("q").ack(&daemon.queue("q").take(5).await).await;
    let daemon = daemon.restart("[queue.queues.q]\n[queue.queues.other]").await;
    assert_eq!(daemon.queue("q").try_send(job.clone()).await.ok()["id"], sent[0]["id"]);
    assert_eq!(daemon.queue("other").try_send(job).await.ok()["duplicate"], false);
    assert_eq!(daemon.queue("q").show().await["depth"], 0);
}

#[tokio::test]
async fn a_repeated_request_gets_the_same_answer_and_does_nothing_more() {
    let daemon = start("[queue.queues.q]").await;
    daemon.queue("q").send(&["a"]).await;
    for (path, body) in [("jobs", json!({"body": "b"})), ("take", json!({}))] {
        let request = || {
            let request = daemon.request("POST", &format!("queues/q/{path}")).bearer_auth(&daemon.admin_token);
            Answer::to(request.header("Idempotency-Key", path).json(&body))
        };
        assert_eq!(request().await.ok(), request().await.ok());
    }
    assert_eq!(bodies(&daemon.queue("q").take(5).await), ["b"]);
}

#[tokio::test]
async fn bad_input_and_a_full_queue_name_the_cause_and_change_nothing() {
    let daemon = start("queue.max_queues = 1\n[queue.queues.q]\nmax_length = 2").await;
    let queue = daemon.queue("q");
    queue.send(&["kept"]).await;
    for (jobs, status, cause) in [
        (json!([{"body": "a"}, {"body": "b"}]), 429, "`max_length` is 2"),
        (json!([{"body": "a"}, {"body": "b", "delay": -1}]), 400, "job 1: `delay`"),
        (json!({"body": "a", "dealy": 1}), 400, "dealy"),
        (json!({"body_base64": "*"}), 400, "body_base64"),
        (json!({}), 400, "`body`"),
        (vec![json!({"body": "a"}); 1001].into(), 400, "1000"),
    ] {
        queue.try_send(jobs).await.refused(status, cause);
    }
    queue.call("POST", "/take", json!({"max": 0})).await.refused(400, "`max`");
    queue.call("POST", "/ack", json!({"receipts": ["x"]})).await.refused(400, "receipt");
    queue.call("PUT", "", json!({"lease": 5})).await.refused(409, "declared in the configuration");
    daemon.queue("typo").try_send(json!({"body": "a"})).await.refused(404, "typo");
    daemon.queue("second").call("PUT", "", json!({})).await.refused(429, "max_queues");
    assert_eq!(bodies(&queue.take(5).await), ["kept"]);
}

#[tokio::test]
async fn old_and_purged_jobs_are_deleted_and_later_ones_stay() {
    let daemon = start("").await;
    let (brief, queue) = (daemon.queue("brief"), daemon.queue("q").create(json!({})).await);
    brief.create(json!({"lifetime": 1})).await.send(&numbers(0..1000)).await;
    for _ in 0..3 {
        queue.send(&vec!["x".repeat(3000); 1000]).await;
    }
    let leased = queue.take(1).await;
    assert_eq!(queue.call("DELETE", "/jobs", ()).await.ok()["count"], 3000);
    queue.send(&["later"]).await;
    queue.settle("release", &leased, json!({})).await.refused(409, "stale");
    let rows = "SELECT (SELECT count(*) FROM queue_jobs) + (SELECT count(*) FROM queue_contents)";
    eventually("the rows to go", async || daemon.count(rows).await == 1).await;
    assert_eq!(daemon.queue("brief").show().await["depth"], 0);
    assert_eq!(bodies(&queue.take(5).await), ["later"]);
}

#[tokio::test]
async fn a_matching_message_is_one_job_by_the_time_it_is_acknowledged() {
    let daemon = start("[queue.queues.q]\nfrom = ['meters/+/reading', 'meters/7/#']").await;
    let mut sensor = daemon.mqtt("sensor").connect().await;
    sensor.publish(message("meters/8/battery", "no", 1)).await;
    sensor.publish(message("meters/7/reading", "21.5", 1)).await;
    let jobs = daemon.queue("q").take(5).await;
    assert_eq!((bodies(&jobs), &jobs[0]["topic"]), (vec!["21.5"], &json!("meters/7/reading")));
}
