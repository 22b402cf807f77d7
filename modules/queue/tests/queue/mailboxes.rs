use crate::start;
use messaging_testkit::jobs::*;
use messaging_testkit::mqtt::message;
use serde_json::json;

#[tokio::test]
async fn a_full_mailbox_refuses_its_senders_keeps_its_order_and_blocks_no_other() {
    let daemon = start("queue.mailbox_limit = 2").await;
    let (ann, bob) = (daemon.add_user("ann", "member").await, daemon.add_user("bob", "member").await);
    daemon.mailbox("ann").token(&bob).send(&["1", "2"]).await;
    daemon.mailbox("ann").token(&bob).try_send(json!({"body": "3"})).await.refused(429, "mailbox_limit");
    assert_eq!(daemon.mqtt("b").token(&bob).connect().await.try_publish(message("$mailbox/ann", "3", 1)).await, 0x97);
    daemon.mailbox("nobody").token(&bob).try_send(json!({"body": "3"})).await.refused(404, "nobody");
    daemon.mailbox("bob").token(&ann).send(&["for bob"]).await;
    assert_eq!(daemon.mqtt("b").token(&bob).subscribed("$mailbox/bob", 1).await.receive_texts(1).await, ["for bob"]);

    let mailbox = daemon.mailbox("ann").token(&ann);
    let mail = mailbox.take(5).await;
    assert_eq!((bodies(&mail), &mail[0]["from"]), (vec!["1", "2"], &json!("bob")));
    mailbox.ack(&mail).await;
    daemon.mailbox("ann").token(&bob).send(&["3"]).await;
}

#[tokio::test]
async fn mail_never_dies_and_goes_with_its_receiver() {
    let daemon = start("").await;
    let mailbox = daemon.mailbox("ann").token(&daemon.add_user("ann", "member").await);
    mailbox.send(&["1", "2"]).await;
    for _ in 0..8 {
        let mail = mailbox.take(1).await;
        assert_eq!(bodies(&mail), ["1"]);
        mailbox.settle("release", &mail, json!({})).await.ok();
    }
    daemon.call("DELETE", "users/ann", ()).await.ok();
    assert!(daemon.mailbox("ann").token(&daemon.add_user("ann", "member").await).take(5).await.is_empty());
}

#[tokio::test]
async fn one_senders_keys_groups_and_delays_hold_back_no_other() {
    let daemon = start("").await;
    let mailbox = daemon.mailbox("ann").token(&daemon.add_user("ann", "member").await);
    for (sender, delay) in [("bob", LONG), ("eve", 0)] {
        let mail = json!({"body": sender, "idempotency_key": "1", "group": "g", "delay": delay});
        daemon.mailbox("ann").token(&daemon.add_user(sender, "member").await).try_send(mail).await.ok();
    }
    assert_eq!(bodies(&mailbox.take(5).await), ["eve"]);
    assert_eq!(mailbox.call("DELETE", "/messages", ()).await.ok()["count"], 2);
}
