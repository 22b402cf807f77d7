use crate::start;
use messaging_testkit::eventually;
use messaging_testkit::mqtt::*;

#[tokio::test]
async fn a_will_goes_out_unless_the_client_disconnects_normally() {
    let daemon = start("").await;
    let mut watcher = daemon.mqtt("watcher").subscribed("gone", 1).await;
    for connector in [daemon.mqtt("live"), daemon.mqtt("stored").stored()] {
        connector.clone().will("gone", "polite", 0).connect().await.disconnect().await;
        drop(connector.clone().will("gone", "lost", 0).connect().await);
        assert_eq!(watcher.receive_texts(1).await, ["lost"]);
        let mut asking = connector.clone().will("gone", "asked for", 0).connect().await;
        asking.send(Disconnect::new(DisconnectReasonCode::DisconnectWithWillMessage)).await;
        assert_eq!(watcher.receive_texts(1).await, ["asked for"]);
        let _replaced = connector.clone().will("gone", "taken over", 0).connect().await;
        connector.connect().await.publish(message("gone", "back", 1)).await;
        assert_eq!(watcher.receive_texts(2).await, ["taken over", "back"]);
    }
}

#[tokio::test]
async fn silence_for_one_and_a_half_keep_alives_closes() {
    let daemon = start("").await;
    let mut watcher = daemon.mqtt("watcher").subscribed("gone", 1).await;
    let mut silent = daemon.mqtt("c").will("gone", "timed out", 0).with(|it| it.keep_alive = 1).connect().await;
    assert_eq!(silent.closed().await, 0x8d);
    assert_eq!(watcher.receive_texts(1).await, ["timed out"]);
}

#[tokio::test]
async fn a_delayed_will_is_withdrawn_by_a_return_and_released_by_the_sessions_end() {
    let daemon = start("").await;
    let mut watcher = daemon.mqtt("watcher").subscribed("gone", 1).await;
    for (payload, next) in [("resumed", daemon.mqtt("c").stored()), ("discarded", daemon.mqtt("c"))] {
        drop(daemon.mqtt("c").stored().will("gone", payload, 600).connect().await);
        eventually("the will to wait", async || daemon.get("mqtt/sessions/c").await["will_at"].is_string()).await;
        watcher.expect_nothing().await;
        next.connect().await.disconnect().await;
    }
    assert_eq!(watcher.receive_texts(1).await, ["discarded"]);
    let short =
        daemon.mqtt("c").will("gone", "expired", 600).with(|it| it.properties.session_expiry_interval = Some(1));
    drop(short.connect().await);
    assert_eq!(watcher.receive_texts(1).await, ["expired"]);
}

#[tokio::test]
async fn a_stop_publishes_wills_and_a_delayed_one_survives_it() {
    let daemon = start("").await;
    daemon.mqtt("watcher").stored().subscribed("gone", 1).await.disconnect().await;
    let _delayed = daemon.mqtt("delayed").stored().will("gone", "later", 2).connect().await;
    let mut prompt = daemon.mqtt("prompt").will("gone", "at once", 0).connect().await;
    let (daemon, code) = tokio::join!(daemon.restart(""), prompt.closed());
    assert_eq!(code, 0x8b);
    assert_eq!(daemon.mqtt("watcher").stored().connect().await.receive_texts(2).await, ["at once", "later"]);
}
