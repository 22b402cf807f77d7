use crate::{start, start_alone};
use messaging_testkit::mqtt::*;

#[tokio::test]
async fn a_message_arrives_at_the_lower_of_the_two_qos() {
    let daemon = start("").await;
    let mut publisher = daemon.mqtt("p").connect().await;
    for (granted, connector) in (0..3).flat_map(|qos| [(qos, daemon.mqtt("s")), (qos, daemon.mqtt("s").stored())]) {
        let mut subscriber = connector.subscribed("a/+", granted).await;
        for qos in 0..3 {
            publisher.publish(message("a/b", [qos], qos)).await;
            let received = subscriber.receive().await;
            assert_eq!((received.qos_pid.qos() as u8, &received.payload[..]), (qos.min(granted), &[qos][..]));
        }
        assert_eq!([subscriber.unsubscribe("a/+").await, subscriber.unsubscribe("a/+").await], [0x00, 0x11]);
        publisher.publish(message("a/b", "", 1)).await;
        subscriber.expect_nothing().await;
    }
}

#[tokio::test]
async fn properties_travel_live_and_through_a_backlog() {
    let daemon = start("").await;
    let mut live = daemon.mqtt("live").subscribed("a", 1).await;
    daemon.mqtt("away").stored().subscribed("a", 1).await.disconnect().await;
    let user = |value: &str| UserProperty { name: "k".into(), value: value.into() };
    let properties = PublishProperties {
        payload_is_utf8: Some(true),
        response_topic: Some("reply".try_into().unwrap()),
        correlation_data: Some(vec![0, 255].into()),
        user_properties: vec![user("2"), user("1")],
        content_type: Some("text/plain".into()),
        ..Default::default()
    };
    let sent = PublishProperties { topic_alias: Some(3), message_expiry_interval: Some(500), ..properties.clone() };
    daemon.mqtt("p").connect().await.publish(Publish { properties: sent, ..message("a", "x", 1) }).await;
    let first = live.receive().await;
    let daemon = daemon.restart("").await;
    for mut received in [first, daemon.mqtt("away").stored().connect().await.receive().await] {
        assert!((400..=500).contains(&received.properties.message_expiry_interval.take().unwrap()));
        assert_eq!(received.properties, properties);
    }
}

#[tokio::test]
async fn live_messages_stay_behind_their_senders_stored_ones() {
    let daemon = start("").await;
    daemon.mqtt("away").stored().subscribed("kept", 1).await.disconnect().await;
    let mut subscriber = daemon.mqtt("s").subscribed("#", 0).await;
    let mut publisher = daemon.mqtt("p").connect().await;
    for number in 0..600u16 {
        let (topic, qos) = [("kept", 1), ("live", 0), ("live", 1)][usize::from(number % 3)];
        publisher.send(numbered(topic, number.to_string(), qos, number + 1)).await;
    }
    let (mut received, mut sent) = (subscriber.receive_texts(600).await, numbers(0..600));
    if daemon.is_cluster() {
        // Between nodes, QoS 0 takes another way than the rest, and each keeps its own order.
        [&mut received, &mut sent]
            .into_iter()
            .for_each(|list| list.sort_by_key(|text| text.parse::<u16>().unwrap() % 3 == 1));
    }
    assert_eq!(received, sent);
    for number in (0..600).filter(|number| number % 3 != 1) {
        assert_eq!(publisher.next().await, Some(Puback::new_success(pid(number + 1)).into()));
    }
}

#[tokio::test]
async fn subscription_options_hold_live_and_stored() {
    let daemon = start("").await;
    for connector in [daemon.mqtt("live"), daemon.mqtt("stored").stored()] {
        let mut client = connector.connect().await;
        client.subscribe_with("own", SubscriptionOptions { no_local: true, ..options(1) }, None).await;
        client.publish(message("own", "mine", 1)).await;
        daemon.call("POST", "publish/own", "theirs").await.ok();
        assert_eq!(client.receive_texts(1).await, ["theirs"]);

        let never = SubscriptionOptions { retain_handling: RetainHandling::DoNotSend, ..options(1) };
        client.subscribe_with("flag/kept", SubscriptionOptions { retain_as_published: true, ..never }, Some(77)).await;
        client.subscribe_with("flag/cleared", never, None).await;
        for (topic, retain, identifier) in [("flag/kept", true, Some(77)), ("flag/cleared", false, None)] {
            client.publish(retained(topic, "x", 1)).await;
            let received = client.receive().await;
            assert_eq!(
                (received.retain, received.properties.subscription_id.map(|id| id.value())),
                (retain, identifier)
            );
        }
    }
}

#[tokio::test]
async fn topic_aliases_work_both_ways() {
    let daemon = start("").await;
    let mut client = daemon.mqtt("c").with(|it| it.properties.topic_alias_max = Some(1)).subscribed("#", 0).await;
    let publish = |topic: &str| frame(0x30, &[&string(topic), &[3, 0x23, 0, 7], b"x"]);
    client.send_bytes(&[publish("a"), publish(""), publish("b"), publish("")].concat()).await;
    let aliased = |topic: &str| frame(0x30, &[&string(topic), &[3, 0x23, 0, 1], b"x"]);
    let plain = frame(0x30, &[&string("b"), &[0], b"x"]);
    for expected in [aliased("a"), aliased(""), plain.clone(), plain] {
        assert_eq!(client.next_bytes().await, Some(expected));
    }
}

#[tokio::test]
async fn the_clients_receive_maximum_and_packet_size_are_kept() {
    let daemon = start("").await;
    for connector in [daemon.mqtt("live"), daemon.mqtt("stored").stored()] {
        let connector = connector.receive_maximum(2).with(|it| it.properties.max_packet_size = Some(100));
        let mut subscriber = connector.subscribed("a", 1).await;
        let payloads = ["0".into(), "x".repeat(100), "1".into(), "2".into(), "3".into()];
        daemon.mqtt("p").connect().await.publish_all("a", &payloads).await;
        let first = subscriber.pending().await;
        assert_eq!(Vec::from_iter(first.iter().map(text)), ["0", "1"]);
        subscriber.acknowledge(&first[1]).await;
        assert_eq!(text(&subscriber.peek().await), "2");
        subscriber.expect_nothing().await;
    }
}

#[tokio::test]
async fn a_repeated_qos_2_publish_is_delivered_once() {
    let daemon = start("").await;
    let mut subscriber = daemon.mqtt("s").subscribed("a", 0).await;
    let mut publisher = daemon.mqtt("p").connect().await;
    publisher.send(message("a", "once", 2)).await;
    publisher.send(Publish { dup: true, ..message("a", "once", 2) }).await;
    publisher.send(Pubrel::new_success(pid(1))).await;
    publisher.send(message("a", "next", 2)).await;
    assert_eq!(subscriber.receive_texts(2).await, ["once", "next"]);
}

#[tokio::test]
async fn a_slow_reader_without_a_session_is_told_why_it_is_closed() {
    let daemon = start("limits.reader_buffer = '1MiB'").await;
    let mut slow = daemon.mqtt("slow").receive_maximum(1).subscribed("a", 1).await;
    daemon.mqtt("p").connect().await.publish_all("a", &vec!["x".repeat(1000); 2000]).await;
    if daemon.is_cluster() {
        // There every client has a backlog on disk.
        assert_eq!(slow.receive_texts(2000).await.len(), 2000);
    } else {
        assert_eq!(slow.closed().await, 0x97);
    }
}

#[tokio::test]
async fn statistics_and_events_are_published() {
    let daemon = start_alone("mqtt.statistics_interval = '100ms'").await;
    let mut watcher = daemon.mqtt("watcher").subscribed("$SYS/broker/clients/connected", 0).await;
    let first = watcher.receive().await;
    assert_eq!((first.retain, text(&first).as_str()), (true, "1"));
    let mut events = daemon.events(&daemon.admin_token, "subscribe?filter=$events/mqtt/%23").await;
    let other = daemon.mqtt("other").connect().await;
    while text(&watcher.receive().await) != "2" {}
    other.disconnect().await;
    for topic in ["$events/mqtt/connected", "$events/mqtt/disconnected"] {
        let event = events.data().await;
        assert!(event["topic"] == topic && event["payload"].as_str().unwrap().contains(r#""client_id":"other""#));
    }
}
