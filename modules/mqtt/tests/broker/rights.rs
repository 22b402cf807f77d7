use crate::start;
use messaging_testkit::mqtt::*;
use serde_json::json;

const SENSOR: &str = "[roles.sensor]
publish = ['sensors/{user}/#']
subscribe = ['commands/{client}/#', 'news/*']
deny = ['sensors/+/secret', 'news/hidden']";

#[tokio::test]
async fn a_denied_publish_gets_a_code_in_mqtt_5_and_passes_in_silence_in_mqtt_3() {
    let daemon = start(SENSOR).await;
    let token = daemon.add_user("s1", "sensor").await;
    let mut watcher = daemon.mqtt("watcher").subscribed("#", 0).await;
    let mut client = daemon.mqtt("c").token(&token).connect().await;
    for (topic, qos) in [("sensors/s2/t", 1), ("sensors/s1/secret", 2), ("$SYS/x", 1)] {
        assert_eq!(client.try_publish(message(topic, "no", qos)).await, 0x87);
    }
    assert_eq!(daemon.mqtt("c").token(&token).will("sensors/s2/t", "no", 0).code().await, 0x87);

    let (mut old, _) = connect_v3(daemon.address("mqtt"), 4, "old", true, ("s1", &token)).await;
    for topic in ["sensors/s2/t", "$unknown/t"] {
        old.send_bytes(&frame(0x33, &[&string(topic), &[0, 1], b"no"])).await;
        assert_eq!(old.next_bytes().await.unwrap(), [0x40, 2, 0, 1]);
    }
    old.send_bytes(&frame(0x30, &[&string("sensors/s1/t"), b"yes"])).await;
    assert_eq!(watcher.receive_texts(1).await, ["yes"]);
    assert_eq!(daemon.get("status").await["retained_messages"], 0);
}

#[tokio::test]
async fn a_wide_filter_gets_the_users_part_live_stored_and_retained() {
    let daemon = start(SENSOR).await;
    let token = daemon.add_user("s1", "sensor").await;
    let sensor = |client_id| daemon.mqtt(client_id).token(&token);
    let mut live = sensor("c").subscribed("#", 1).await;
    assert_eq!([live.subscribe("commands/d/#", 0).await, live.subscribe("$SYS/#", 0).await], [0x87, 0x87]);
    assert_eq!(live.subscribe("news/hidden", 0).await, 0x80);
    sensor("d").stored().subscribed("#", 1).await.disconnect().await;
    for topic in ["commands/c/x", "commands/d/x", "commands/e/x", "news/hidden", "news/today", "other"] {
        daemon.call("POST", &format!("publish/{topic}?retain=true"), topic).await.ok();
    }
    assert_eq!(daemon.get("mqtt/sessions/d").await["backlog"], 2);
    for (mut client, expected) in [
        (live, &["commands/c/x", "news/today"][..]),
        (sensor("d").stored().connect().await, &["commands/d/x", "news/today"]),
        (sensor("e").subscribed("#", 0).await, &["commands/e/x", "news/today"]),
        (sensor("+").subscribed("#", 0).await, &["news/today"]),
        (sensor("e/x").subscribed("#", 0).await, &["news/today"]),
    ] {
        assert_eq!(Vec::from_iter(client.pending().await.iter().map(text)), expected);
    }
}

#[tokio::test]
async fn a_right_that_is_removed_stops_connections_backlogs_and_wills() {
    let roles = |topics: &str| format!("[roles.r]\npublish = {topics}\nsubscribe = {topics}");
    let daemon = start(&roles("['#']")).await;
    let token = daemon.add_user("ana", "r").await;
    let mut online = daemon.mqtt("online").token(&token).will("a", "will", 0).subscribed("#", 1).await;
    daemon.mqtt("away").token(&token).stored().subscribed("#", 1).await.disconnect().await;
    daemon.call("POST", "publish/a", "before").await.ok();
    assert_eq!(online.receive_texts(1).await, ["before"]);

    daemon.reload(&roles("['b']"));
    let mut watcher = daemon.mqtt("watcher").subscribed("a", 1).await;
    assert_eq!(online.try_publish(message("a", "denied", 1)).await, 0x87);
    daemon.call("POST", "publish/a", "after").await.ok();
    daemon.call("POST", "publish/b", "allowed").await.ok();
    assert_eq!(online.receive_texts(1).await, ["allowed"]);
    assert_eq!(daemon.mqtt("away").token(&token).stored().connect().await.receive_texts(1).await, ["allowed"]);
    daemon.call("DELETE", "mqtt/clients/online", ()).await.ok();
    assert_eq!(Vec::from_iter(watcher.pending().await.iter().map(text)), ["after"]);
}

#[tokio::test]
async fn revoking_a_login_closes_only_its_connections() {
    let daemon = start("").await;
    let (first, second) = (daemon.add_user("ana", "device").await, daemon.add_user("ana", "device").await);
    daemon.call("PUT", "users/ana", json!({"password": "old"})).await.ok();
    let mut by_first = daemon.mqtt("1").token(&first).stored().subscribed("a", 1).await;
    let mut by_second = daemon.mqtt("2").token(&second).stored().connect().await;
    let mut by_password = daemon.mqtt("3").login("ana", "old").connect().await;

    let id = &daemon.get("users/ana/tokens").await["items"][0]["id"];
    daemon.call("DELETE", &format!("tokens/{id}"), ()).await.ok();
    daemon.call("POST", "publish/a", "waits for ana").await.ok();
    assert_eq!(by_first.closed().await, 0x87);
    assert_eq!(daemon.mqtt("1").token(&second).stored().connect().await.receive_texts(1).await, ["waits for ana"]);
    daemon.call("PUT", "users/ana", json!({"password": "old"})).await.ok();
    by_password.publish(message("b", "", 1)).await;
    daemon.call("PUT", "users/ana", json!({"password": "new"})).await.ok();
    assert_eq!(by_password.closed().await, 0x87);
    by_second.publish(message("b", "", 1)).await;

    daemon.call("DELETE", "users/ana", ()).await.ok();
    assert_eq!(by_second.closed().await, 0x87);
    assert_eq!(daemon.count("SELECT count(*) FROM mqtt_sessions").await, 0);
    let reborn = daemon.add_user("ana", "device").await;
    assert!(!daemon.mqtt("1").token(&reborn).stored().connect().await.session_present);
}

#[tokio::test]
async fn an_open_listener_takes_unknown_names_as_anonymous_and_no_wrong_password() {
    let daemon = start("[roles.anonymous]\nlisteners = '127.0.0.1:0'\npublish = ['open', '{user}', '{client}']").await;
    assert_eq!(daemon.mqtt("c").login("admin", "wrong").code().await, 0x86);
    let mut client = daemon.mqtt("tasmota").login("DVES_USER", "DVES_PASS").connect().await;
    for (topic, code) in [("open", 0), ("DVES_USER", 0x87), ("tasmota", 0x87)] {
        assert_eq!(client.try_publish(message(topic, "", 1)).await, code);
    }
    daemon.reload("");
    assert_eq!(client.closed().await, 0x87);
    assert_eq!(daemon.mqtt("c").login("", "").code().await, 0x87);
}

#[tokio::test]
async fn a_right_that_is_removed_takes_back_what_waits_for_a_slow_client() {
    let daemon = start("roles.narrow.subscribe = ['b']").await;
    for connector in [daemon.mqtt("live"), daemon.mqtt("stored").stored()] {
        let token = daemon.add_user("ana", "device").await;
        let mut client = connector.token(&token).receive_maximum(1).subscribed("+", 1).await;
        daemon.mqtt("p").connect().await.publish_all("a", &numbers(0..100)).await;
        daemon.call("POST", "publish/b", "allowed").await.ok();
        daemon.add_user("ana", "narrow").await;
        assert_eq!(client.receive_texts(2).await, ["0", "allowed"]);
    }
}
