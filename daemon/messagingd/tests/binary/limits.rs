use crate::start;
use messaging_testkit::mqtt::*;
use messaging_testkit::{Answer, eventually};
use rustix::process::Signal;

#[tokio::test]
async fn absent_and_stalled_readers_cost_bounded_memory_and_the_healthy_one_gets_everything() {
    let daemon = start("limits.reader_buffer = '8MiB'").await;
    daemon.mqtt("absent").stored().subscribed("a", 1).await.disconnect().await;
    let _stalled = [
        daemon.mqtt("stalled-stored").stored().subscribed("a", 1).await,
        daemon.mqtt("stalled-qos-0").subscribed("a", 0).await,
        daemon.mqtt("stalled-qos-1").subscribed("a", 1).await,
    ];
    let mut healthy = daemon.mqtt("healthy").subscribed("a", 1).await;
    let (mut publisher, mut peak) = (daemon.mqtt("p").connect().await, 0);
    for round in 0..100 {
        let payloads = Vec::from_iter((round * 2000..(round + 1) * 2000).map(|number| format!("{number:01024}")));
        let (received, ()) = tokio::join!(healthy.receive_texts(2000), publisher.publish_all("a", &payloads));
        assert!(received == payloads);
        peak = peak.max(daemon.memory_mib());
    }
    assert!(peak < 100, "{peak} MiB for 195 MiB of messages");
    for name in ["absent", "stalled-stored"] {
        assert_eq!(daemon.get(&format!("mqtt/sessions/{name}")).await["backlog"], 200_000);
    }
    assert!(daemon.get("mqtt/clients/stalled-qos-0").await["dropped"].as_u64().unwrap() > 100_000);
    daemon.logs(&["stalled-qos-0", "dropped"]).await;
    daemon.logs(&["stalled-qos-1", "limits.reader_buffer"]).await;
    daemon.logs(&["absent", "backlog is growing"]).await;
}

#[tokio::test]
async fn a_large_retained_message_is_taken_and_one_over_the_limit_is_explained() {
    let mut daemon = start("").await;
    daemon.mqtt("z2m").connect().await.publish(retained("devices", vec![b'x'; 3_000_000], 1)).await;
    daemon.configure("mqtt.max_packet_size = '1MiB'");
    daemon.crash().await;
    assert_eq!(daemon.mqtt("s").subscribed("devices", 1).await.receive().await.payload.len(), 3_000_000);
    let (mut client, connack) = daemon.mqtt("z2m").attempt().await;
    assert_eq!(connack.properties.max_packet_size, Some(1 << 20));
    client.send(retained("devices", vec![b'x'; 3_000_000], 1)).await;
    assert_eq!(client.closed().await, 0x95);
    daemon.logs(&["z2m", "3000017 bytes", "mqtt.max_packet_size"]).await;
}

#[tokio::test]
async fn near_a_full_disk_nothing_new_is_stored_and_backlogs_still_drain() {
    let mut daemon = start("").await;
    daemon.mqtt("s").stored().subscribed("kept", 1).await.disconnect().await;
    daemon.call("POST", "publish/kept?retain=true", "before").await.ok();
    daemon.end(Signal::TERM);
    daemon.configure("store.reserve = '1000PiB'");
    daemon.run().await;

    let mut client = daemon.mqtt("p").subscribed("live", 1).await;
    assert_eq!(client.try_publish(message("kept", "refused", 1)).await, 0x97);
    daemon.call("POST", "publish/kept", "refused").await.refused(507, "store.reserve");
    Answer::to(daemon.request("GET", "/readyz")).await.refused(503, "refused");
    assert!(daemon.cli_error(&["status"]).contains("nearly full"));
    assert_eq!(daemon.mqtt("new").stored().code().await, 0x97);
    client.publish(message("live", "flows", 1)).await;
    assert_eq!(client.receive_texts(1).await, ["flows"]);

    let mut subscriber = daemon.mqtt("s").stored().connect().await;
    assert_eq!(subscriber.receive_texts(1).await, ["before"]);
    subscriber.expect_nothing().await;
    assert_eq!(daemon.get("mqtt/sessions/s").await["backlog"], 0);
    client.publish(retained("kept", "", 1)).await;
    assert_eq!(daemon.get("status").await["retained_messages"], 0);
}

#[tokio::test]
async fn the_write_ahead_log_stays_under_its_cap_beside_readers() {
    let daemon = start("").await;
    let wal_mib = || std::fs::metadata(daemon.path("data/messaging.db-wal")).unwrap().len() >> 20;
    let mut publisher = daemon.mqtt("p").connect().await;
    let mut overwrite = async || {
        publisher.publish_many((0..1000).map(|number| retained(&format!("a/{number}"), [b'x'; 10_000], 1))).await;
    };
    overwrite().await;
    let _stalled = daemon.events(&daemon.admin_token, "subscribe?filter=%23&retained=true").await;
    for round in 0..30 {
        daemon.call("DELETE", "retained?filter=a/%23", ()).await.ok();
        tokio::join!(overwrite(), daemon.get("retained?filter=%23"), daemon.get("status"), daemon.get("mqtt/sessions"));
        assert!(wal_mib() < 64, "{} MiB in round {round}", wal_mib());
    }
    let shrunk = async || {
        daemon.call("POST", "publish/b?retain=true", "x".repeat(1 << 20)).await.status == 200 && wal_mib() <= 32
    };
    eventually("the log to shrink", shrunk).await;
}

#[tokio::test]
async fn an_idle_daemon_writes_nothing() {
    let daemon = start("mqtt.statistics_interval = '100ms'").await;
    let mut client = daemon.mqtt("s").stored().subscribed("$SYS/broker/uptime", 0).await;
    client.publish(retained("a", "x", 1)).await;
    let written = || std::fs::read(daemon.path("data/messaging.db-wal")).unwrap();
    let before = written();
    client.receive_texts(10).await;
    daemon.cli(&["status"]);
    assert!(written() == before);
}

#[tokio::test]
async fn the_database_shrinks_after_a_backlog_is_gone() {
    let daemon = start("").await;
    let size_mib = || std::fs::metadata(daemon.path("data/messaging.db")).unwrap().len() >> 20;
    daemon.mqtt("..").stored().subscribed("a", 1).await.disconnect().await;
    daemon.mqtt("p").connect().await.publish_all("a", &vec!["x".repeat(5000); 15_000]).await;
    daemon.logs(&["backlog is growing"]).await;
    assert!(size_mib() > 50);
    daemon.cli(&["mqtt", "delete", ".."]);
    eventually("the file to shrink", async || size_mib() < 20).await;
}
