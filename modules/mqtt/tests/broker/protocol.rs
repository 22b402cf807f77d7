use crate::start;
use messaging_testkit::mqtt::*;

#[tokio::test]
async fn the_three_versions_reach_each_other() {
    let daemon = start("").await;
    let mut new = daemon.mqtt("new").subscribed("up", 1).await;
    for level in [3, 4] {
        let connect = || connect_v3(daemon.address("mqtt"), level, "old", false, ("admin", &daemon.admin_token));
        let (mut old, _) = connect().await;
        old.send_bytes(&frame(0x82, &[&[0, 1], &string("down"), &[0]])).await;
        assert_eq!(old.next_bytes().await.unwrap(), [0x90, 3, 0, 1, 0]);
        old.send_bytes(&frame(0x32, &[&string("up"), &[0, 2], b"hello"])).await;
        assert_eq!(old.next_bytes().await.unwrap(), [0x40, 2, 0, 2]);
        assert_eq!(new.receive_texts(1).await, ["hello"]);
        let mut reply = message("down", "hi", 1);
        reply.properties.content_type = Some("left out for MQTT 3".into());
        new.publish(reply).await;
        assert_eq!(old.next_bytes().await.unwrap(), frame(0x30, &[&string("down"), b"hi"]));
        old.send_bytes(&frame(0xa2, &[&[0, 3], &string("down")])).await;
        assert_eq!(old.next_bytes().await.unwrap(), [0xb0, 2, 0, 3]);
        // MQTT 3.1 has no flag for a session that is present.
        assert_eq!(connect().await.1, [level - 3, 0]);
    }
}

#[tokio::test]
async fn connack_states_the_limits_and_what_was_changed() {
    let daemon = start("mqtt.max_keep_alive = '60s'").await;
    let asking =
        daemon.mqtt("").with(|it| (it.keep_alive, it.properties.session_expiry_interval) = (120, Some(u32::MAX)));
    let told = asking.attempt().await.1.properties;
    assert_eq!((told.server_keep_alive, told.session_expiry_interval), (Some(60), Some(30 * 24 * 3600)));
    assert_eq!((told.receive_max, told.max_packet_size, told.topic_alias_max), (Some(1024), Some(16 << 20), Some(128)));
    daemon.get(&format!("mqtt/sessions/{}", told.assigned_client_id.unwrap())).await;
    let modest = daemon.mqtt("c").stored().with(|it| it.keep_alive = 60).attempt().await.1.properties;
    assert_eq!((modest.server_keep_alive, modest.session_expiry_interval), (None, None));
}

#[tokio::test]
async fn protocol_errors_close_with_their_reason_code() {
    let daemon = start("mqtt.receive_maximum = 2\nmqtt.max_packet_size = '1KiB'").await;
    let unreleased = |id| frame(0x34, &[&string("a"), &[0, id, 0]]);
    for (bytes, code) in [
        (frame(0x30, &[&string("a/#"), &[0]]), 0x90),
        (frame(0x30, &[&string("a\0"), &[0]]), 0x81),
        (frame(0x30, &[&string("a"), &[3, 0x23, 0, 0]]), 0x94),
        (frame(0x30, &[&string("a"), &[3, 0x23, 0, 129]]), 0x94),
        (frame(0x30, &[&string(""), &[3, 0x23, 0, 1]]), 0x82),
        (frame(0x36, &[&string("a"), &[0, 1, 0]]), 0x81),
        (frame(0xe0, &[&[0, 5, 0x11, 0, 0, 0, 9]]), 0x82),
        ([unreleased(1), unreleased(2), unreleased(3)].concat(), 0x93),
        // More follows than is ever read, and the reason must arrive all the same.
        ([&[0x30, 0x80, 0x80, 0x40][..], &vec![0; 1 << 20]].concat(), 0x95),
    ] {
        let mut client = daemon.mqtt("c").connect().await;
        client.send_bytes(&bytes).await;
        assert_eq!(client.closed().await, code, "{:x?}", &bytes[..8]);
    }
}

#[tokio::test]
async fn what_came_before_a_malformed_packet_still_counts() {
    let daemon = start("").await;
    daemon.mqtt("away").stored().subscribed("a", 1).await.disconnect().await;
    let mut client = daemon.mqtt("c").connect().await;
    let subscribe = frame(0x82, &[&[0, 2, 0], &string("b"), &[0]]);
    client.send_bytes(&[frame(0x32, &[&string("a"), &[0, 1, 0], b"x"]), subscribe, vec![0, 0]].concat()).await;
    assert_eq!(client.next().await, Some(Puback::new_success(pid(1)).into()));
    assert_eq!(client.closed().await, 0x81);
    assert_eq!(daemon.mqtt("away").stored().connect().await.receive_texts(1).await, ["x"]);
}

#[tokio::test]
async fn bad_connects_are_refused() {
    let daemon = start("mqtt.connect_timeout = '200ms'").await;
    let (address, login) = (daemon.address("mqtt"), ("admin", daemon.admin_token.as_str()));
    assert_eq!(connect_v3(address, 4, "", false, login).await.1, [0, 2]);
    assert_eq!(connect_v3(address, 3, "", true, login).await.1, [0, 2]);
    assert_eq!(connect_v3(address, 6, "c", true, login).await.1, [0, 1]);
    assert_eq!(connect_v3(address, 4, "c", true, ("admin", "wrong")).await.1, [0, 4]);
    assert_eq!(daemon.mqtt(&"c".repeat(1025)).code().await, 0x85);
    assert_eq!(daemon.mqtt("c").with(|it| it.properties.auth_method = Some("SCRAM-SHA-1".into())).code().await, 0x8c);
    for opening in [&b""[..], b"\x10\x7f\0", b"\xc0\0", b"GET / HTTP/1.1\r\n\r\n"] {
        let mut client = Client::open(address).await;
        client.send_bytes(opening).await;
        assert_eq!(client.next_bytes().await, None);
    }
}

#[tokio::test]
async fn packets_may_come_all_at_once_or_a_byte_at_a_time() {
    let daemon = start("").await;
    let subscribe = Subscribe::new(pid(1), vec![("a".try_into().unwrap(), options(0))]);
    let packets: [Packet; 4] =
        [daemon.mqtt("c").packet.into(), subscribe.into(), message("a", "x", 0).into(), Packet::Pingreq];
    let bytes = packets.map(|packet| packet.encode().unwrap().as_ref().to_vec()).concat();
    for size in [bytes.len(), 1] {
        let mut client = Client::open(daemon.address("mqtt")).await;
        for piece in bytes.chunks(size) {
            client.send_bytes(piece).await;
            tokio::task::yield_now().await;
        }
        assert!(matches!(
            [client.next().await, client.next().await],
            [Some(Packet::Connack(_)), Some(Packet::Suback(_))]
        ));
        assert_eq!(client.receive_texts(1).await, ["x"]);
        assert_eq!(client.next().await, Some(Packet::Pingresp));
    }
}

#[tokio::test]
async fn the_number_of_subscriptions_is_limited() {
    let daemon = start("mqtt.max_subscriptions = 2").await;
    let mut client = daemon.mqtt("c").subscribed("a", 0).await;
    let filters = ["a", "b", "c"].map(|filter| (filter.try_into().unwrap(), options(1)));
    client.send(Subscribe::new(pid(1), filters.into())).await;
    let Some(Packet::Suback(ack)) = client.next().await else { panic!() };
    assert_eq!(Vec::from_iter(ack.topics.iter().map(|code| *code as u8)), [1, 1, 0x97]);
}

#[tokio::test]
async fn a_deep_filter_counts_as_several() {
    let daemon = start("mqtt.max_subscriptions = 30").await;
    let deep = |first: &str| format!("{first}{}", "/+".repeat(199));
    let mut client = daemon.mqtt("c").subscribed(&deep("a"), 0).await;
    assert_eq!(client.subscribe(&deep("b"), 0).await, 0x97);
    client.unsubscribe(&deep("a")).await;
    assert_eq!(client.subscribe(&deep("b"), 0).await, 0);
}
