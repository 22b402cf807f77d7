use crate::start;
use messaging_testkit::jobs::*;
use messaging_testkit::mqtt::message;
use serde_json::json;

#[tokio::test]
async fn each_operation_needs_its_right() {
    let daemon = start("[queue.queues.q]\n[roles.producer]\npublish = ['$queue/q']").await;
    let (producer, worker) = (daemon.add_user("producer", "producer").await, daemon.add_user("w", "worker").await);
    let member = daemon.add_user("ann", "member").await;
    daemon.call("PUT", "topics/t", ()).await.ok();
    for (token, method, path) in [
        (&producer, "POST", "queues/q/take"),
        (&producer, "GET", "queues/q/jobs"),
        (&producer, "GET", "queues/q/dead"),
        (&producer, "PUT", "queues/other"),
        (&worker, "DELETE", "queues/q/jobs"),
        (&worker, "POST", "queues/q/redrive"),
        (&worker, "GET", "topics/t/posts"),
        (&member, "GET", "queues/q"),
        (&member, "POST", "mailboxes/w/take"),
        (&member, "GET", "mailboxes/w/messages"),
        (&member, "DELETE", "mailboxes/w/messages"),
        (&member, "DELETE", "topics/t"),
        (&member, "PUT", "users/w/sqs-credentials"),
    ] {
        assert_eq!(daemon.call_as(token, method, path, ()).await.status, 403, "{method} {path}");
    }
    assert!(items(daemon.call_as(&member, "GET", "queues", ()).await.ok()).is_empty());
    let mut client = daemon.mqtt("m").token(&member).connect().await;
    assert_eq!((client.subscribe("$mailbox/w", 1).await, client.subscribe("$queue/q", 1).await), (0x87, 0x87));
    assert_eq!(client.try_publish(message("$queue/q", "a", 1)).await, 0x87);
    daemon.queue("q").token(&producer).send(&["a"]).await;
    assert_eq!(bodies(&daemon.queue("q").token(&worker).take(5).await), ["a"]);
}

#[tokio::test]
async fn a_creator_manages_the_queue_and_its_peers_do_not() {
    let daemon = start("").await;
    let (creator, peer) = (daemon.add_user("a", "worker").await, daemon.add_user("b", "worker").await);
    let queue = daemon.queue("q").token(&creator).create(json!({"lease": 5})).await;
    daemon.queue("q").token(&peer).call("PUT", "", json!({"lifetime": 1})).await.refused(403, "manage");
    daemon.queue("q").token(&peer).call("DELETE", "", ()).await.refused(403, "manage");
    queue.call("DELETE", "", ()).await.ok();
}

#[tokio::test]
async fn a_worker_that_loses_its_right_may_finish_its_job_and_gets_no_other() {
    let daemon = start("[queue.queues.q]").await;
    let mut worker = daemon.mqtt("w").token(&daemon.add_user("w", "worker").await).subscribed("$queue/q", 1).await;
    daemon.queue("q").send(&["a", "b"]).await;
    let job = worker.peek().await;
    daemon.call("PUT", "users/w", json!({"roles": ["device"]})).await.ok();
    worker.acknowledge(&job).await;
    assert_eq!(worker.closed().await, 0x87);
    assert_eq!(bodies(&daemon.queue("q").take(5).await), ["b"]);
}
