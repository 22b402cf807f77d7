use crate::start;
use messaging_testkit::jobs::items;
use messaging_testkit::mqtt::{message, numbers};
use messaging_testkit::{Embedded, Target, eventually};
use serde_json::{Value, json};

async fn with_topic(extra: &str) -> Embedded {
    let daemon = start(extra).await;
    daemon.call("PUT", "topics/t", ()).await.ok();
    daemon
}

async fn post(daemon: &Target, text: &str) -> Value {
    daemon.call("POST", "topics/t/posts", json!({"text": text})).await.ok()
}

fn texts(list: Value) -> Vec<String> {
    items(list).iter().map(|post| post["text"].as_str().unwrap().into()).collect()
}

#[tokio::test]
async fn posts_are_read_in_pages_and_expired_ones_are_deleted() {
    let daemon = with_topic("queue.max_post_ttl = '2d'").await;
    daemon.call("POST", "topics/t/posts", json!({"text": "brief", "ttl": 0.05})).await.ok();
    daemon.mqtt("p").connect().await.publish_all("$posts/t", &numbers(0..25)).await;
    eventually("the deletion", async || daemon.count("SELECT count(*) FROM queue_jobs").await == 25).await;
    let (mut read, mut after) = (Vec::new(), Some("0".to_owned()));
    while let Some(cursor) = after {
        let page = daemon.get(&format!("topics/t/posts?limit=10&after={cursor}")).await;
        after = page["next"].as_str().map(str::to_owned);
        read.extend(texts(page));
    }
    assert_eq!(read, numbers(0..25));
    daemon.call("POST", "topics/t/posts", json!({"text": "a", "ttl": 200_000})).await.refused(400, "max_post_ttl");
    daemon.call("POST", "topics/t/posts", json!({"text": " "})).await.refused(400, "blank");
    daemon.call("POST", "topics/typo/posts", json!({"text": "a"})).await.refused(404, "typo");
    assert_eq!(items(daemon.get("topics").await)[0]["depth"], 25);
}

#[tokio::test]
async fn a_named_subscription_resumes_after_what_it_acknowledged() {
    let daemon = with_topic("").await;
    post(&daemon, "before").await;
    daemon.call("PUT", "topics/t/subscriptions/s", json!({})).await.ok();
    let first = post(&daemon, "1").await;
    post(&daemon, "2").await;
    assert_eq!(texts(daemon.call("POST", "topics/t/subscriptions/s/take", json!({})).await.ok()), ["1", "2"]);
    daemon.call("POST", "topics/t/subscriptions/s/ack", json!({"id": first["id"]})).await.ok();
    let daemon = daemon.restart("").await;
    assert_eq!(texts(daemon.call("POST", "topics/t/subscriptions/s/take", json!({})).await.ok()), ["2"]);
    let other = daemon.add_user("ann", "member").await;
    daemon.call_as(&other, "POST", "topics/t/subscriptions/s/take", json!({})).await.refused(404, "of yours");
}

#[tokio::test]
async fn streams_and_mqtt_sessions_get_new_posts_and_resume() {
    let daemon = with_topic("").await;
    let first = post(&daemon, "before").await;
    let mut stream = daemon.events(&daemon.admin_token, "topics/t/stream").await;
    let mut wildcard = daemon.mqtt("w").subscribed("$posts/#", 1).await;
    daemon.mqtt("s").stored().subscribed("$posts/t", 1).await.disconnect().await;
    daemon.mqtt("p").connect().await.publish(message("$posts/t", "new", 1)).await;
    assert_eq!(stream.data().await["text"], "new");
    assert_eq!(wildcard.receive_texts(1).await, ["new"]);
    let daemon = daemon.restart("").await;
    let mut stream = daemon.events(&daemon.admin_token, &format!("topics/t/stream?after={}", first["id"])).await;
    assert_eq!(stream.data().await["text"], "new");
    assert_eq!(daemon.mqtt("s").stored().connect().await.receive_texts(1).await, ["new"]);
}

#[tokio::test]
async fn the_api_document_lets_a_topic_be_without_the_counts_of_a_queue() {
    let document = start("").await.get("openapi.json").await;
    let choices = &document["components"]["schemas"]["Queue"]["allOf"][0]["anyOf"];
    assert!(choices[0]["$ref"] == "#/components/schemas/JobCounts" && choices[1] == json!({"type": "object"}));
}
