use crate::{event, start, summaries};
use futures_util::future::join_all;
use messaging_testkit::mqtt::{message, numbers};
use messaging_testkit::{Answer, Events};
use serde_json::json;

#[tokio::test(flavor = "multi_thread")]
async fn pollers_streams_and_mqtt_subscribers_see_one_order_under_concurrent_posting() {
    const TOTAL: usize = 800;
    let (daemon, room) = start("").await;
    let (mut stream, mut exact) = (room.stream("").await, daemon.mqtt("e").subscribed("$chat/r", 1).await);
    let mut wildcard = daemon.mqtt("w").subscribed("$chat/+", 1).await;
    room.poll("session=s").await;
    let texts = |author: usize| Vec::from_iter((0..TOTAL / 8).map(|number| format!("{author} {number}")));
    let over_http = join_all((0..4).map(async |author| {
        for text in texts(author) {
            room.post(&text).await;
        }
    }));
    let over_mqtt = join_all((4..8).map(async |author| {
        daemon.mqtt(&format!("p{author}")).connect().await.publish_all("$chat/r", &texts(author)).await;
    }));
    let poller = async {
        let mut polled = Vec::new();
        while polled.len() < TOTAL {
            polled.extend(room.poll("session=s&wait=50").await);
        }
        polled
    };
    let (polled, streamed, exact, wildcard, ..) = tokio::join!(
        poller,
        stream.summaries(TOTAL),
        summaries(&mut exact, TOTAL),
        summaries(&mut wildcard, TOTAL),
        over_http,
        over_mqtt
    );
    let history = room.history("limit=1000").await;
    assert_eq!([&polled, &streamed, &exact, &wildcard], [&history; 4]);
    assert_eq!(Vec::from_iter(history.into_iter().filter(|text| text.starts_with("5 "))), texts(5));
}

#[tokio::test]
async fn streams_and_stored_sessions_resume_after_a_restart() {
    let (daemon, room) = start("").await;
    let (mut stream, mut session) = (room.stream("").await, daemon.mqtt("s").stored().subscribed("$chat/r", 1).await);
    room.post("had").await;
    assert_eq!((stream.summaries(1).await, summaries(&mut session, 1).await), (vec!["had".into()], vec!["had".into()]));
    session.disconnect().await;
    daemon.mqtt("p").connect().await.publish_all("$chat/r", &numbers(0..600)).await;
    let daemon = daemon.restart("").await;
    let request = daemon.request("GET", "chat/rooms/r/stream?after=0").bearer_auth(&daemon.admin_token);
    let mut resumed = Events::of(request.header("Last-Event-ID", stream.last_id.unwrap())).await;
    assert_eq!(resumed.summaries(600).await, numbers(0..600));
    assert_eq!(summaries(&mut daemon.mqtt("s").stored().connect().await, 600).await, numbers(0..600));
}

#[tokio::test]
async fn a_publish_posts_its_payload_as_text_of_the_logged_in_user() {
    let (daemon, room) = start("").await;
    let mut device = daemon.mqtt("d").token(&daemon.add_user("sensor", "member").await).subscribed("$chat/r", 0).await;
    let forgery = r#"{"type":"message","user":"admin","text":"hi"}"#;
    device.publish(message("$chat/r", forgery, 0)).await;
    let seen = event(&mut device).await;
    assert_eq!(json!([seen["user"], seen["text"], seen["removable"]]), json!(["sensor", forgery, true]));
    assert_eq!(room.get("/presence").await["items"], json!([{"user": "sensor"}]));
    assert!(device.try_publish(message("$chat/typo", "a", 1)).await >= 0x80);
}

#[tokio::test]
async fn a_slack_webhook_posts_as_its_creator_until_it_is_deleted() {
    let (daemon, room) = start("public_url = 'https://example.org/'").await;
    let hook = room.call("POST", "/webhooks", json!({"name": "ci"})).await.ok();
    let path = hook["url"].as_str().unwrap().strip_prefix("https://example.org").unwrap();
    let send = async |body: &str| Answer::to(daemon.request("POST", path).body(body.to_owned())).await;
    for body in [
        r#"{"text": "a &amp;payload=1 &lt; b", "username": "ann", "icon_emoji": ":x:"}"#,
        "payload=%7B%22text%22%3A%22a+form%22%7D",
        r#"{"attachments": [{"title": "Down", "fields": [{"title": "Host", "value": "db"}]}, {"fallback": "See"}]}"#,
        r#"{"text": "stand-in", "blocks": [{"type": "section", "text": {"type": "mrkdwn", "text": "a block"}}]}"#,
        r#"{"blocks": [{"elements": [{"type": "rich_text_section", "elements": [{"text": "See "}, {"url": "u"}]}]}]}"#,
    ] {
        send(body).await.ok();
    }
    send("{}").await.refused(400, "blank");
    assert_eq!(room.history("").await, ["a &payload=1 < b", "a form", "Down\nHost\ndb\nSee", "a block", "See u"]);
    let first = &room.get("/messages").await["items"][0];
    assert_eq!(json!([first["user"], first["webhook"]]), json!(["admin", "ci"]));
    assert_eq!(room.get("/webhooks").await["items"], json!([{"id": hook["id"], "name": "ci"}]));
    let ann = room.new_user("ann").await;
    room.call("PUT", "/members/ann", json!({"moderator": true})).await.ok();
    let url = ann.call("POST", "/webhooks", ()).await.ok()["url"].as_str().unwrap().replace("https://example.org", "");
    room.call("DELETE", "/members/ann", ()).await.ok();
    Answer::to(daemon.request("POST", &url).json(&json!({"text": "a"}))).await.refused(403, "no longer moderates");
    ann.call("POST", "/webhooks", ()).await.refused(403, "manage");
    room.call("DELETE", &format!("/webhooks/{}", hook["id"]), ()).await.ok();
    send(r#"{"text": "a"}"#).await.refused(404, "webhook");
}
