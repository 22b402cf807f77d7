use crate::start;
use messaging_testkit::Embedded;
use messaging_testkit::mqtt::*;
use std::collections::HashMap;

async fn retain_many(daemon: &Embedded, count: usize, payload: &str) {
    let messages = (0..count).map(|number| retained(&format!("many/{number:05}"), payload, 1));
    daemon.mqtt("filler").connect().await.publish_many(messages).await;
}

#[tokio::test]
async fn the_last_value_is_kept_replaced_and_cleared() {
    let daemon = start("store.flush_interval = '1h'").await;
    let mut publisher = daemon.mqtt("p").connect().await;
    for (topic, payload, qos) in
        [("a/1", "old", 1), ("a/1", "new", 2), ("a/2", "gone", 1), ("a/2", "", 0), ("a/3", "lazy", 0)]
    {
        publisher.publish(retained(topic, payload, qos)).await;
    }
    publisher.disconnect().await;
    let found = daemon.mqtt("s").subscribed("a/+", 1).await.pending().await;
    let found = Vec::from_iter(found.iter().map(|it| (text(it), it.retain, it.qos_pid.qos() as u8)));
    assert_eq!(found, [("new".into(), true, 1), ("lazy".into(), true, 0)]);
}

#[tokio::test]
async fn retain_handling_decides_who_gets_it() {
    let daemon = start("").await;
    let mut client = daemon.mqtt("c").connect().await;
    client.publish(retained("a", "x", 1)).await;
    use RetainHandling::*;
    for (filter, retain_handling, expected) in [
        ("a", SendAtSubscribeIfNotExist, 1),
        ("a", SendAtSubscribeIfNotExist, 0),
        ("a", SendAtSubscribe, 1),
        ("+", DoNotSend, 0),
        ("$share/g/a", SendAtSubscribe, 0),
    ] {
        client.subscribe_with(filter, SubscriptionOptions { retain_handling, ..options(0) }, None).await;
        assert_eq!(client.pending().await.len(), expected, "{filter} with {retain_handling:?}");
    }
}

#[tokio::test]
async fn a_slow_reader_gets_all_of_12_500_whatever_its_buffer() {
    let daemon = start("limits.reader_buffer = '64KiB'").await;
    retain_many(&daemon, 12_500, &"x".repeat(300)).await;
    for (connector, qos) in [(daemon.mqtt("a"), 0), (daemon.mqtt("b"), 1), (daemon.mqtt("c").stored(), 1)] {
        let mut client = connector.receive_maximum(20).subscribed("#", qos).await;
        tokio::time::sleep(std::time::Duration::from_millis(200)).await;
        for number in 0..12_500 {
            assert_eq!(*client.receive().await.topic_name, format!("many/{number:05}"));
        }
        client.expect_nothing().await;
    }
}

#[tokio::test]
async fn a_value_that_changes_during_the_replay_is_never_followed_by_the_old_one() {
    let daemon = start("").await;
    for (connector, qos) in
        [(daemon.mqtt("a"), 0), (daemon.mqtt("b"), 1), (daemon.mqtt("c").stored(), 0), (daemon.mqtt("d").stored(), 1)]
    {
        retain_many(&daemon, 3000, "old").await;
        let mut client = connector.receive_maximum(5).subscribed("many/#", 1).await;
        let mut publisher = daemon.mqtt("p").connect().await;
        for number in (0..3000).step_by(50) {
            publisher.publish(retained(&format!("many/{number:05}"), "new", qos)).await;
        }
        let mut last = HashMap::new();
        while last.len() < 3000 || last.values().filter(|value| *value == "new").count() < 60 {
            let message = client.receive().await;
            let before = last.insert(message.topic_name.to_string(), text(&message));
            assert!(before.as_deref() != Some("new") || text(&message) == "new");
        }
        client.disconnect().await;
    }
}

#[tokio::test]
async fn a_stored_session_resumes_an_unfinished_replay() {
    let daemon = start("").await;
    retain_many(&daemon, 5000, "x").await;
    let mut client = daemon.mqtt("c").stored().receive_maximum(1).subscribed("#", 1).await;
    client.receive_texts(10).await;
    client.disconnect().await;
    let daemon = daemon.restart("").await;
    let mut client = daemon.mqtt("c").stored().connect().await;
    for number in 10..5000 {
        assert_eq!(*client.receive().await.topic_name, format!("many/{number:05}"));
    }
    client.expect_nothing().await;
}

#[tokio::test]
async fn a_filter_finds_its_few_among_many() {
    let daemon = start("").await;
    let messages = (0..40_000).map(|number| retained(&format!("ha/{number}/d{}%_\\/config", number % 10_000), "x", 1));
    daemon.mqtt("filler").connect().await.publish_many(messages).await;
    for filter in ["ha/+/d7%_\\/config", "+/+/d7%_\\/#"] {
        let mut client = daemon.mqtt("c").subscribed(filter, 0).await;
        for number in [10_007, 20_007, 30_007, 7] {
            assert!(client.receive().await.topic_name.starts_with(&format!("ha/{number}/")));
        }
        client.expect_nothing().await;
    }
}

#[tokio::test]
async fn an_expired_value_is_not_sent() {
    let daemon = start("").await;
    daemon.call("POST", "publish/short?retain=true&ttl=0", "x").await.ok();
    daemon.call("POST", "publish/long?retain=true&ttl=500", "x").await.ok();
    let [only] = &daemon.mqtt("c").subscribed("#", 0).await.pending().await[..] else { panic!() };
    assert_eq!(&*only.topic_name, "long");
}
