use crate::{event, start};
use messaging_testkit::jobs::items;
use messaging_testkit::mqtt::{message, numbers};
use messaging_testkit::{Answer, eventually};
use serde_json::{Value, json};

#[tokio::test]
async fn a_message_has_its_author_data_local_time_and_whether_the_reader_may_remove_it() {
    let (_daemon, admin) = start("").await;
    let (ann, bob) = (admin.new_user("ann").await, admin.new_user("bob").await);
    let mut stream = admin.stream("").await;
    let body = "{\"text\": \"<b>\\\"hi\\\"\\n\", \"data\": {\n\"n\": [1,\r\n2]}}";
    let posted = ann.call("POST", "/messages", body).await.ok();
    assert_eq!(json!([posted["user"], posted["text"], posted["data"]]), json!(["ann", "<b>\"hi\"\n", {"n": [1, 2]}]));
    assert_eq!(stream.data().await, posted);
    for (reader, removable) in [(&ann, true), (&bob, false), (&admin, true)] {
        assert_eq!(items(reader.get("/messages").await)[0]["removable"], removable);
    }
    let local = bob.get(&format!("/messages/{}?tz=Asia/Kathmandu", posted["id"])).await;
    let time =
        posted["time"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap() + jiff::SignedDuration::from_mins(345);
    assert_eq!(
        json!([local["local_date"], local["local_time"]]),
        json!([time.strftime("%F").to_string(), time.strftime("%T").to_string()])
    );
    bob.call("GET", "/messages?tz=Mars", ()).await.refused(400, "time zone");
    ann.call("POST", "/messages", json!({"text": "x", "user": "bob"})).await.refused(400, "user");
}

#[tokio::test]
async fn removed_text_is_gone_from_history_search_and_every_replay() {
    let (daemon, admin) = start("").await;
    let (ann, bob) = (admin.new_user("ann").await, admin.new_user("bob").await);
    bob.poll("session=behind").await;
    bob.poll("session=late").await;
    daemon.mqtt("s").stored().subscribed("$chat/r", 1).await.disconnect().await;
    let path = format!("/messages/{}", ann.post("secret one").await);
    ann.post("kept").await;
    bob.call("PATCH", &path, json!({"text": "forged"})).await.refused(403, "author");
    bob.call("DELETE", &path, ()).await.refused(403, "author or a moderator");
    assert!(ann.call("PATCH", &path, json!({"text": "secret two"})).await.ok()["edited_at"].is_string());
    assert_eq!((bob.history("q=one").await.len(), bob.history("q=two").await), (0, vec!["secret two".into()]));
    assert_eq!(bob.poll("after=0").await, ["secret two", "kept", "edit secret two"]);
    assert_eq!(bob.poll("session=late").await, ["secret two", "kept", "edit secret two"]);
    ann.call("DELETE", &path, ()).await.ok();

    assert_eq!((bob.history("").await, bob.history("q=secret").await), (vec!["kept".into()], vec![]));
    assert_eq!(bob.poll("session=behind").await, ["kept", "remove"]);
    assert_eq!(bob.stream("after=0").await.summaries(2).await, ["kept", "remove"]);
    assert_eq!(crate::summaries(&mut daemon.mqtt("s").stored().connect().await, 2).await, ["kept", "remove"]);
    bob.call("GET", &path, ()).await.refused(404, "no message");
    assert_eq!(daemon.count("SELECT count(*) FROM chat_events WHERE text LIKE '%secret%'").await, 0);
}

#[tokio::test]
async fn a_clear_and_a_removed_user_take_their_messages_along() {
    let (daemon, admin) = start("").await;
    let ann = admin.new_user("ann").await;
    admin.poll("").await;
    daemon.mqtt("p").connect().await.publish_all("$chat/r", &numbers(0..1500)).await;
    ann.call("DELETE", "/messages", ()).await.refused(403, "manage");
    admin.call("DELETE", "/messages", ()).await.ok();
    admin.post("later").await;
    ann.post("by ann").await;
    daemon.call("DELETE", "users/ann", ()).await.ok();
    assert_eq!(admin.poll("").await, ["clear", "later", "erase"]);
    assert_eq!((admin.history("").await, admin.history("q=1499").await), (vec!["later".into()], vec![]));
    eventually("the deletion", async || daemon.count("SELECT count(*) FROM chat_events").await == 3).await;
}

#[tokio::test]
async fn history_comes_in_pages_in_both_directions() {
    let (daemon, room) = start("").await;
    let texts = Vec::from_iter((0..25).map(|number| format!("word {number}")));
    daemon.mqtt("p").connect().await.publish_all("$chat/r", &texts).await;
    for (direction, start, filter) in
        [("before", "999999", ""), ("after", "0", ""), ("before", "999999", "q=word"), ("after", "0", "q=word")]
    {
        let (mut pages, mut cursor) = (Vec::new(), Some(start.to_owned()));
        while let Some(at) = cursor {
            let page = room.get(&format!("/messages?limit=10&{direction}={at}&{filter}")).await;
            cursor = page["next"].as_str().map(str::to_owned);
            pages.insert(if direction == "before" { 0 } else { pages.len() }, items(page));
        }
        assert_eq!(Vec::from_iter(pages.concat().iter().map(|message| message["text"].clone())), texts);
    }
    assert_eq!(room.history("limit=2").await, texts[23..]);
}

#[tokio::test]
async fn a_search_is_words_in_one_room_and_never_syntax() {
    let (daemon, room) = start("").await;
    daemon.room("other").put(json!({})).await.post("deploy failed").await;
    for text in ["Deploy FAILED again", "deploy done", "cats or dogs"] {
        room.post(text).await;
    }
    assert_eq!(room.history("q=failed+deploy").await, ["Deploy FAILED again"]);
    assert_eq!(room.history("q=cats+OR+dogs").await, ["cats or dogs"]);
    let odd = "See https://example.org/docs or ana@example.org in foo/bar: ÉCOLE, Привет";
    room.post(odd).await;
    for query in
        ["example", "docs+ana", "bar", "foo/bar", "ecole", "%C3%A9cole", "%D0%BF%D1%80%D0%B8%D0%B2%D0%B5%D1%82"]
    {
        assert_eq!(room.history(&format!("q={query}")).await, [odd], "{query}");
    }
    for query in ["done+OR+failed", "%22", "done%22)+OR+(%22failed", "*", "room:1", "NEAR(a", "%25", "'"] {
        assert_eq!(room.history(&format!("q={query}")).await, [""; 0], "{query}");
    }
}

#[tokio::test]
async fn replies_and_unread_counts() {
    let (daemon, admin) = start("").await;
    let (ann, first) = (admin.new_user("ann").await, admin.post("question").await);
    admin.post("aside").await;
    assert_eq!(
        ann.call("POST", "/messages", json!({"text": "answer", "reply_to": first})).await.ok()["reply_to"],
        first
    );
    assert_eq!(ann.history(&format!("reply_to={first}")).await, ["answer"]);
    let elsewhere = daemon.room("other").put(json!({})).await.post("x").await;
    ann.call("POST", "/messages", json!({"text": "a", "reply_to": elsewhere})).await.refused(404, "no message");

    assert_eq!(items(daemon.call_as(&ann.token, "GET", "chat/rooms", ()).await.ok())[1]["unread"], 2);
    for (marker, unread) in [(json!({"id": first}), 1), (json!({}), 0), (json!({"id": first}), 0)] {
        assert_eq!(ann.call("POST", "/read", marker).await.ok()["unread"], unread);
    }
}

#[tokio::test]
async fn a_mention_is_an_event_once() {
    let (daemon, admin) = start("").await;
    for name in ["ann", "bob.b", "eve"] {
        admin.new_user(name).await;
    }
    let mut watcher = daemon.mqtt("w").subscribed("$events/chat/+/mention", 1).await;
    let id = admin.post("(@ann), see @bob.b. and @ann's mail to me@eve, @nobody").await;
    admin.call("PATCH", &format!("/messages/{id}"), json!({"text": "@ann @eve"})).await.ok();
    for name in ["ann", "bob.b", "eve"] {
        assert_eq!(event(&mut watcher).await, json!({"room": "r", "id": id, "user": "admin", "mentioned": name}));
    }
    watcher.expect_nothing().await;
}

#[tokio::test]
async fn blank_long_and_hasty_posts_are_refused_in_every_protocol() {
    let (daemon, admin) = start("chat = { max_text_size = '100B', post_burst = 3, posts_per_second = 1 }").await;
    let ann = admin.new_user("ann").await;
    let mut device = daemon.mqtt("d").token(&ann.token).connect().await;
    for (text, status, cause) in
        [(" \n\u{200b}\u{2060}", 400, "blank"), ("a\0", 400, "NUL"), (&"x".repeat(101), 413, "max_text_size")]
    {
        ann.try_post(text).await.refused(status, cause);
        assert!(device.try_publish(message("$chat/r", text, 1)).await >= 0x80);
    }
    assert!(device.try_publish(message("$chat/r", [0xff], 1)).await >= 0x80);
    assert!(admin.history("").await.is_empty());
    let mut answers = futures_util::future::join_all((0..80).map(|_| ann.try_post("a"))).await;
    answers.sort_by_key(|answer| answer.status);
    assert_eq!(answers[2].status, 201);
    answers.pop().unwrap().refused(429, "too fast");
    device.try_publish(message("$chat/r", "a", 1)).await;
    daemon.mqtt("manager").connect().await.publish_all("$chat/r", &numbers(0..80)).await;
}

#[tokio::test]
async fn a_repeated_post_is_one_message_and_its_key_keeps_no_text() {
    let (daemon, room) = start("").await;
    let request =
        || daemon.request("POST", "chat/rooms/r/messages").bearer_auth(&room.token).header("Idempotency-Key", "k");
    let post = async || -> Value { Answer::to(request().json(&json!({"text": "once"}))).await.ok() };
    assert_eq!(post().await, post().await);
    assert_eq!(room.history("").await, ["once"]);
    assert_eq!(daemon.count("SELECT count(*) FROM idempotency WHERE answer NOT LIKE '%once%'").await, 1);
}
