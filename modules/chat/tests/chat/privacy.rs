use crate::{event, start, summaries};
use messaging_testkit::jobs::items;
use messaging_testkit::mqtt::message;
use serde_json::json;

const SPY: &str = "[roles.spy]\npublish = ['$chat/#']\nsubscribe = ['$chat/#', '$events/chat/#']";

#[tokio::test]
async fn to_a_stranger_a_private_room_is_like_none() {
    let (daemon, public) = start(SPY).await;
    let token = daemon.add_user("spy", "spy").await;
    let ann = daemon.room("private").new_user("ann").await.put(json!({"private": true})).await;
    let mut live = daemon.mqtt("live").token(&token).subscribed("$chat/#", 1).await;
    for (id, filter) in [("events", "$events/chat/#"), ("group", "$share/g/$events/chat/#")] {
        daemon.mqtt(id).token(&token).stored().subscribed(filter, 1).await.disconnect().await;
    }
    let mut mentions = daemon.mqtt("admin").subscribed("$events/chat/#", 1).await;
    ann.poll("").await;
    ann.call("POST", "/typing", ()).await.ok();
    let id = ann.post("secret, @spy and @admin").await;
    public.post("open, @ann").await;

    assert_eq!(event(&mut mentions).await["mentioned"], "admin");
    assert_eq!(event(&mut mentions).await["room"], "r");
    assert_eq!(event(&mut live).await["text"], "open, @ann");
    for id in ["events", "group"] {
        assert_eq!(event(&mut daemon.mqtt(id).token(&token).stored().connect().await).await["room"], "r");
    }
    let listed = items(daemon.call_as(&token, "GET", "chat/rooms", ()).await.ok());
    assert_eq!(Vec::from_iter(listed.iter().map(|room| &room["name"])), ["r"]);
    let (own, text) = (format!("/messages/{id}"), json!({"text": "a"}));
    let gets = ["", "/messages", "/messages?q=secret", "/poll", "/stream", "/presence", "/webhooks", &own]
        .map(|path| ("GET", path));
    let others = [
        ("POST", "/messages"),
        ("PATCH", &own),
        ("DELETE", &own),
        ("DELETE", ""),
        ("DELETE", "/messages"),
        ("POST", "/typing"),
    ];
    for (method, path) in gets.into_iter().chain(others).chain([("DELETE", "/members/spy")]) {
        let ask = async |room| daemon.room(room).token(&token).call(method, path, text.clone()).await.body.to_string();
        assert_eq!(ask("private").await, ask("missing").await.replace("missing", "private"), "{method} {path}");
    }
    assert_eq!(ann.token(&token).call("PUT", "/members/spy", ()).await.status, 404);
    assert_eq!(ann.token(&token).call("PUT", "", json!({"private": false})).await.status, 403);
    assert_eq!(live.subscribe("$chat/private", 1).await, live.subscribe("$chat/missing", 1).await);
    assert!(live.try_publish(message("$chat/private", "a", 1)).await >= 0x80);
    public.token(&token).call("GET", &own, ()).await.refused(404, "no message");
}

#[tokio::test]
async fn a_member_who_is_removed_gets_nothing_more() {
    let (daemon, admin) = start("").await;
    let bob = admin.new_user("bob").await;
    admin.put(json!({"private": true, "members": ["bob"]})).await;
    let (mut stream, mut exact) =
        (bob.stream("").await, daemon.mqtt("e").token(&bob.token).subscribed("$chat/r", 1).await);
    let mut wildcard = daemon.mqtt("w").token(&bob.token).subscribed("$chat/+", 1).await;
    admin.post("for bob").await;
    assert_eq!(
        [stream.summaries(1).await, summaries(&mut exact, 1).await, summaries(&mut wildcard, 1).await],
        [["for bob"]; 3]
    );

    let (waiting, _) = tokio::join!(bob.call("GET", "/poll?wait=50", ()), async {
        admin.call("DELETE", "/members/bob", ()).await.ok();
        admin.post("about bob").await
    });
    waiting.refused(404, "no room");
    assert_eq!(stream.next().await.unwrap().0, "error");
    assert!(exact.closed().await >= 0x80);
    wildcard.expect_nothing().await;
    assert_eq!(admin.get("/presence").await["items"], json!([]));
}
