use crate::start;
use messaging_testkit::mqtt::*;
use messaging_testkit::{Embedded, eventually};

async fn leave_subscribed(daemon: &Embedded, client_id: &str, filter: &str, qos: u8) {
    daemon.mqtt(client_id).stored().subscribed(filter, qos).await.disconnect().await;
}

async fn backlog(daemon: &Embedded, client_id: &str) -> u64 {
    daemon.get(&format!("mqtt/sessions/{client_id}")).await["backlog"].as_u64().unwrap()
}

#[tokio::test]
async fn a_long_backlog_of_mixed_sizes_drains_in_order_while_more_arrives() {
    let daemon = start("").await;
    leave_subscribed(&daemon, "s", "a", 1).await;
    let payloads =
        Vec::from_iter((0..40_000).map(|number| format!("{number:0width$}", width = [1, 900, 1, 1][number % 4])));
    daemon.mqtt("p").connect().await.publish_all("a", &payloads[..30_000]).await;
    assert_eq!(backlog(&daemon, "s").await, 30_000);
    assert_eq!(daemon.get("status").await["modules"]["mqtt"]["long_backlogs"][0]["name"], "s");

    let daemon = daemon.restart("").await;
    assert_eq!(backlog(&daemon, "s").await, 30_000);
    let (mut subscriber, mut publisher) = (daemon.mqtt("s").stored().connect().await, daemon.mqtt("p").connect().await);
    let (received, ()) =
        tokio::join!(subscriber.receive_texts(40_000), publisher.publish_all("a", &payloads[30_000..]));
    assert!(subscriber.session_present && received == payloads);
    subscriber.disconnect().await;
    let daemon = daemon.restart("").await;
    assert_eq!(backlog(&daemon, "s").await, 0);
    assert_eq!(
        daemon.count("SELECT (SELECT count(*) FROM mqtt_entries) + (SELECT count(*) FROM mqtt_messages)").await,
        0
    );
}

#[tokio::test]
async fn what_was_in_flight_is_sent_again_with_its_packet_id() {
    let daemon = start("").await;
    let mut subscriber = daemon.mqtt("s").stored().receive_maximum(3).subscribed("a", 2).await;
    let mut publisher = daemon.mqtt("p").connect().await;
    for (payload, qos) in [("unacknowledged", 1), ("released", 2), ("unreceived", 2), ("unsent", 1)] {
        publisher.publish(message("a", payload, qos)).await;
    }
    let sent = subscriber.pending().await;
    let released = sent[1].qos_pid.pid().unwrap();
    subscriber.send(Pubrec::new_success(released)).await;
    assert_eq!(subscriber.next().await, Some(Pubrel::new_success(released).into()));
    subscriber.disconnect().await;

    let mut subscriber = daemon.mqtt("s").stored().connect().await;
    let again = |index: usize| Some(Publish { dup: true, ..sent[index].clone() }.into());
    assert_eq!(subscriber.next().await, again(0));
    assert_eq!(subscriber.next().await, Some(Pubrel::new_success(released).into()));
    assert_eq!(subscriber.next().await, again(2));
    let last = subscriber.peek().await;
    assert_eq!((text(&last).as_str(), last.dup), ("unsent", false));
}

#[tokio::test]
async fn clean_start_and_expiry_discard_a_session_with_its_rows() {
    let daemon = start("").await;
    leave_subscribed(&daemon, "clean", "a", 1).await;
    let short = daemon.mqtt("short").stored().with(|it| it.properties.session_expiry_interval = Some(2));
    short.subscribed("a", 1).await.disconnect().await;
    daemon.mqtt("p").connect().await.publish_all("a", &vec!["x".repeat(2000); 5000]).await;
    let daemon = daemon.restart("").await;

    let mut clean = daemon.mqtt("clean").connect().await;
    assert!(!clean.session_present);
    daemon.call("POST", "publish/a", "x").await.ok();
    clean.expect_nothing().await;
    clean.disconnect().await;
    let rows = "SELECT (SELECT count(*) FROM mqtt_sessions) + (SELECT count(*) FROM mqtt_subscriptions)
        + (SELECT count(*) FROM mqtt_entries) + (SELECT count(*) FROM mqtt_messages)
        + (SELECT count(*) FROM mqtt_backlogs) + (SELECT count(*) FROM mqtt_discarded)";
    eventually("the rows to go", async || daemon.count(rows).await == 0).await;
    assert_eq!(daemon.call("POST", "publish/a", "x").await.ok()["id"].is_i64(), daemon.is_cluster());
    assert_eq!(daemon.restart("").await.count(rows).await, 0);
}

#[tokio::test]
async fn a_session_resumed_without_expiry_ends_with_that_connection() {
    let daemon = start("").await;
    leave_subscribed(&daemon, "s", "a", 1).await;
    let last_time = daemon.mqtt("s").with(|it| it.clean_start = false).connect().await;
    assert!(last_time.session_present);
    last_time.disconnect().await;
    assert!(!daemon.mqtt("s").stored().connect().await.session_present);
}

#[tokio::test]
async fn a_new_connection_takes_the_session_over() {
    let daemon = start("").await;
    let mut old = daemon.mqtt("s").stored().subscribed("a", 1).await;
    daemon.call("POST", "publish/a", "x").await.ok();
    old.peek().await;
    let connector = daemon.mqtt("s").stored();
    let rivals = futures_util::future::join_all((0..10).map(|_| connector.connect())).await;
    assert_eq!(old.closed().await, 0x8e);
    assert!(rivals.iter().all(|client| client.session_present));
    assert_eq!(connector.connect().await.receive_texts(1).await, ["x"]);
}

#[tokio::test]
async fn another_user_with_the_same_client_id_has_another_session() {
    let daemon = start("").await;
    let (ana, bob) = (daemon.add_user("ana", "device").await, daemon.add_user("bob", "device").await);
    let mut anas = daemon.mqtt("same").token(&ana).stored().subscribed("a", 1).await;
    let mut bobs = daemon.mqtt("same").token(&bob).stored().connect().await;
    daemon.call("POST", "publish/a", "for ana").await.ok();
    assert!(!bobs.session_present);
    bobs.expect_nothing().await;
    assert_eq!(anas.receive_texts(1).await, ["for ana"]);
    daemon.call("GET", "mqtt/sessions/same", ()).await.refused(409, "name the user");
    assert_eq!(daemon.get("mqtt/sessions/same?user=ana").await["subscriptions"][0]["filter"], "a");
}

#[tokio::test]
async fn expired_messages_are_not_delivered() {
    let daemon = start("").await;
    leave_subscribed(&daemon, "s", "a", 1).await;
    daemon.call("POST", "publish/a?ttl=0", "stale").await.ok();
    daemon.call("POST", "publish/a?ttl=500", "fresh").await.ok();
    assert_eq!(daemon.mqtt("s").stored().connect().await.receive_texts(1).await, ["fresh"]);
    leave_subscribed(&daemon, "never", "b", 2).await;
    daemon.call("POST", "publish/b?ttl=0&qos=2", "stale").await.ok();
    let daemon = daemon.restart("").await;
    eventually("the entry to go", async || backlog(&daemon, "never").await == 0).await;
}

#[tokio::test]
async fn a_cap_drops_the_oldest() {
    let daemon = start("mqtt.max_backlog = 10").await;
    leave_subscribed(&daemon, "s", "a", 1).await;
    daemon.mqtt("p").connect().await.publish_all("a", &numbers(0..25)).await;
    assert_eq!(backlog(&daemon, "s").await, 10);
    assert_eq!(daemon.mqtt("s").stored().connect().await.receive_texts(10).await, numbers(15..25));
}

#[tokio::test]
async fn a_large_message_for_many_sessions_is_stored_once() {
    let daemon = start("").await;
    for number in 0..20 {
        leave_subscribed(&daemon, &number.to_string(), "a", 1).await;
    }
    daemon.call("POST", "publish/a", "x".repeat(1 << 20)).await.ok();
    let daemon = daemon.restart("").await;
    assert_eq!(daemon.count("SELECT count(*) FROM mqtt_messages").await, 1);
    for number in 0..20 {
        let mut client = daemon.mqtt(&number.to_string()).stored().connect().await;
        assert_eq!(client.receive().await.payload.len(), 1 << 20);
        client.disconnect().await;
    }
    assert_eq!(daemon.restart("").await.count("SELECT count(*) FROM mqtt_messages").await, 0);
}

#[tokio::test]
async fn a_store_error_refuses_the_connection_and_keeps_the_session() {
    let daemon = start("").await;
    leave_subscribed(&daemon, "s", "a", 1).await;
    daemon.call("POST", "publish/a", "kept").await.ok();
    let mut bystander = daemon.mqtt("bystander").subscribed("live", 1).await;
    daemon.execute("ALTER TABLE mqtt_received RENAME TO broken").await;
    assert_eq!(daemon.mqtt("s").stored().code().await, 0x88);
    bystander.publish(message("live", "goes on", 1)).await;
    assert_eq!(bystander.receive_texts(1).await, ["goes on"]);
    eventually("the store to recover", async || daemon.context().store.problem().is_none()).await;
    daemon.execute("ALTER TABLE broken RENAME TO mqtt_received").await;
    assert_eq!(daemon.mqtt("s").stored().connect().await.receive_texts(1).await, ["kept"]);
}

#[tokio::test]
async fn an_admin_inspects_disconnects_and_deletes() {
    let daemon = start("").await;
    let mut client = daemon.mqtt("a/b c").stored().subscribed("x/#", 2).await;
    daemon.call("POST", "publish/x", "1").await.ok();
    client.peek().await;
    let shown = daemon.get("mqtt/clients/a%2Fb%20c").await;
    assert!(shown["user"] == "admin" && shown["in_flight"] == 1 && shown["subscriptions"][0]["qos"] == 2, "{shown}");
    daemon.call("DELETE", "mqtt/clients/a%2Fb%20c", ()).await.ok();
    assert_eq!(client.closed().await, 0x98);
    assert_eq!(daemon.get("mqtt/clients").await["items"][0].as_object(), None);
    let session = &daemon.get("mqtt/sessions").await["items"][0];
    assert!(session["connected"] == false && session["backlog"] == 1 && session["expires_at"].is_string(), "{session}");

    let mut client = daemon.mqtt("a/b c").stored().connect().await;
    daemon.call("DELETE", "mqtt/sessions/a%2Fb%20c", ()).await.ok();
    assert_eq!(client.closed().await, 0x98);
    daemon.call("DELETE", "mqtt/sessions/a%2Fb%20c", ()).await.refused(404, "no stored session");
    assert!(!daemon.mqtt("a/b c").stored().connect().await.session_present);
    let device = daemon.add_user("device", "device").await;
    daemon.call_as(&device, "GET", "mqtt/sessions", ()).await.refused(403, "admin");
}

#[tokio::test(flavor = "multi_thread")]
async fn subscribing_again_at_another_qos_loses_and_repeats_nothing() {
    let daemon = start("").await;
    let (mut subscriber, mut publisher) =
        (daemon.mqtt("s").stored().subscribed("a", 1).await, daemon.mqtt("p").connect().await);
    let publishing = tokio::spawn(async move {
        for number in numbers(0..1000) {
            publisher.publish(message("a", number, 1)).await;
        }
    });
    for qos in [0, 1].into_iter().cycle().take_while(|_| !publishing.is_finished()) {
        subscriber.subscribe("a", qos).await;
    }
    assert_eq!(subscriber.receive_texts(1000).await, numbers(0..1000));
    subscriber.expect_nothing().await;
}

#[tokio::test]
async fn a_backlog_entry_has_the_identifiers_of_all_its_filters() {
    let daemon = start("").await;
    let mut client = daemon.mqtt("s").stored().connect().await;
    client.subscribe_with("a/#", options(0), Some(1)).await;
    client.subscribe_with("a/b", options(1), Some(2)).await;
    daemon.call("POST", "publish/a/b", "").await.ok();
    assert!(client.next_bytes().await.unwrap().ends_with(&[4, 0x0b, 2, 0x0b, 1]));
    assert_eq!(daemon.call("POST", "publish/a/c", "").await.ok()["id"].is_i64(), daemon.is_cluster());
}

#[tokio::test]
async fn a_large_fan_out_is_spread_over_commits_and_stays_in_order() {
    let daemon = start("").await;
    futures_util::future::join_all(
        (0..200).map(async |number| leave_subscribed(&daemon, &number.to_string(), "a", 1).await),
    )
    .await;
    let before = daemon.context().store.commits();
    daemon.mqtt("p").connect().await.publish_all("a", &numbers(0..500)).await;
    assert!(daemon.context().store.commits() - before >= 6);
    assert_eq!(daemon.mqtt("7").stored().connect().await.receive_texts(500).await, numbers(0..500));
}
