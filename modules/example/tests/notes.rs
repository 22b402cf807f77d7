use messaging_core::ModuleKind;
use messaging_testkit::Embedded;
use messaging_testkit::mqtt::*;

async fn start(extra: &str) -> Embedded {
    Embedded::start_alone(
        &[ModuleKind::of::<messaging_mqtt::Broker>(), ModuleKind::of::<messaging_example::Notes>()],
        extra,
    )
    .await
}

#[tokio::test]
async fn a_note_and_the_publish_it_adds_share_one_commit() {
    let daemon = start("").await;
    daemon.mqtt("watcher").stored().subscribed("notes/#", 1).await.disconnect().await;
    let ana = daemon.add_user("ana", "member").await;
    daemon.call_as(&ana, "POST", "publish/$notes/door", "milk").await.ok();

    daemon.execute("ALTER TABLE notes RENAME COLUMN text TO broken").await;
    daemon.call_as(&ana, "POST", "publish/$notes/door", "lost").await.refused(503, "the store failed");
    let daemon = daemon.restart("").await;
    daemon.execute("ALTER TABLE notes RENAME COLUMN broken TO text").await;

    let mut watcher = daemon.mqtt("watcher").stored().connect().await;
    let news = watcher.receive().await;
    assert_eq!((&*news.topic_name, text(&news).as_str()), ("notes/door", "pinned by ana"));
    watcher.expect_nothing().await;
    assert_eq!(daemon.count("SELECT count(*) FROM notes").await, 1);
}

#[tokio::test]
async fn the_owner_refuses_one_message_and_no_other() {
    let daemon = start("notes.board_limit = 2").await;
    let mut watcher = daemon.mqtt("watcher").subscribed("notes/#", 1).await;
    let mut client = daemon.mqtt("writer").connect().await;
    let packets =
        [(1, "a"), (2, ""), (3, "b"), (4, "c")].map(|(id, note)| Packet::from(numbered("$notes/x", note, 1, id)));
    client.send_bytes(&packets.map(|packet| packet.encode().unwrap().as_ref().to_vec()).concat()).await;
    for expected in [(1, 0x00), (2, 0x83), (3, 0x00), (4, 0x97)] {
        let Some(Packet::Puback(ack)) = client.next().await else { panic!() };
        assert_eq!((ack.pid.value(), ack.reason_code as u8), expected);
    }
    assert_eq!(watcher.pending().await.len(), 2);
    assert_eq!(client.try_publish(retained("$notes/y", "a", 1)).await, 0x83);
    daemon.call("POST", "publish/$notes/x", "d").await.refused(429, "is full");

    // MQTT 3 has no way to refuse, so it must not look acknowledged.
    let (mut old, _) = connect_v3(daemon.address("mqtt"), 4, "old", true, ("admin", &daemon.admin_token)).await;
    old.send_bytes(&frame(0x32, &[&string("$notes/x"), &[0, 1], b"e"])).await;
    assert_eq!(old.next_bytes().await, None);
}

#[tokio::test]
async fn notes_are_pulled_with_credit_and_return_when_their_reader_vanishes() {
    let daemon = start("").await;
    daemon.mqtt("writer").connect().await.publish_all("$notes/x", &numbers(0..5)).await;
    let mut first = daemon.mqtt("first").stored().connect().await;
    assert_eq!([first.subscribe("$notes/x", 0).await, first.subscribe("$notes/+", 1).await], [0x83, 0x83]);
    assert_eq!(first.subscribe("$notes/x", 2).await, 1);
    assert_eq!(first.receive_texts(1).await, ["0"]);
    assert_eq!(text(&first.peek().await), "1");
    assert_eq!(first.subscribe("$notes/x", 1).await, 1);
    first.expect_nothing().await;

    let mut second = daemon.mqtt("second").receive_maximum(4).subscribed("$notes/x", 1).await;
    assert_eq!(
        [second.peek().await, second.peek().await, second.peek().await].map(|note| text(&note)),
        ["2", "3", "4"]
    );
    first.disconnect().await;
    assert_eq!(second.receive_texts(1).await, ["1"]);
    second.disconnect().await;

    // The stored session kept its subscription, and no copy of any note.
    let daemon = daemon.restart("").await;
    assert_eq!(daemon.get("mqtt/sessions/first").await["backlog"], 0);
    assert_eq!(daemon.mqtt("first").stored().connect().await.receive_texts(3).await, ["2", "3", "4"]);
}

#[tokio::test]
async fn a_reader_may_unsubscribe_and_then_finish_its_note() {
    let daemon = start("").await;
    daemon.mqtt("writer").connect().await.publish_all("$notes/x", &numbers(0..2)).await;
    let mut leaving = daemon.mqtt("leaving").subscribed("$notes/x", 1).await;
    let note = leaving.peek().await;
    leaving.unsubscribe("$notes/x").await;
    leaving.acknowledge(&note).await;
    leaving.disconnect().await;
    let mut next = daemon.mqtt("next").subscribed("$notes/x", 1).await;
    assert_eq!(next.receive_texts(1).await, ["1"]);
    next.expect_nothing().await;
}

#[tokio::test]
async fn a_module_that_is_switched_off_takes_no_message() {
    let daemon = start("notes.enabled = false").await;
    daemon.call("POST", "publish/$notes/x", "a").await.refused(403, "no module takes messages");
    let (mut old, _) = connect_v3(daemon.address("mqtt"), 4, "old", true, ("admin", &daemon.admin_token)).await;
    old.send_bytes(&frame(0x32, &[&string("$notes/x"), &[0, 1], b"a"])).await;
    assert_eq!(old.next_bytes().await, None);
}
