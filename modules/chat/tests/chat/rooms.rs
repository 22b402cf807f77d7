use crate::{start, summaries};
use messaging_testkit::mqtt::message;
use serde_json::json;

#[tokio::test]
async fn a_creator_moderates_and_settings_and_members_are_stored() {
    let (daemon, _) = start("").await;
    let (ann, bob) = (daemon.room("a").new_user("ann").await, daemon.room("a").new_user("bob").await);
    let settings = json!({"title": "A", "description": "d", "private": true, "members": ["bob"], "history": {"last": 5}, "retention": 60.0});
    assert_eq!(ann.call("PUT", "", settings.clone()).await.status, 201);
    bob.put(json!({"title": "A"})).await.call("PUT", "", json!({"title": "B"})).await.refused(403, "manage");
    ann.call("DELETE", &format!("/messages/{}", bob.post("x").await), ()).await.ok();
    ann.call("PUT", "/members/bob", json!({"moderator": true})).await.ok();
    for (bad, status, cause) in [
        (json!({"title": "B", "members": ["nobody"]}), 404, "nobody"),
        (json!({"history": "week"}), 400, "week"),
        (json!({"retention": 0}), 400, "retention"),
        (json!({"opens_at": "tomorrow"}), 400, "opens_at"),
        (json!({"opens_at": "2030-01-02", "closes_at": "2030-01-01"}), 400, "after"),
    ] {
        bob.call("PUT", "", bad).await.refused(status, cause);
    }
    let daemon = daemon.restart("").await;
    let shown = daemon.room("a").token(&bob.token).get("").await;
    for field in ["title", "description", "private", "history", "retention"] {
        assert_eq!(shown[field], settings[field]);
    }
    assert_eq!(json!([shown["members"], shown["moderators"]]), json!([["ann", "bob"], ["ann", "bob"]]));
}

#[tokio::test]
async fn a_closed_room_takes_no_posts_or_edits_in_any_protocol() {
    let (daemon, room) = start("").await;
    let (path, mut device) = (format!("/messages/{}", room.post("a").await), daemon.mqtt("d").connect().await);
    for (window, cause) in [
        (json!({"opens_at": "2999-01-01"}), "closed until"),
        (json!({"opens_at": null, "closes_at": "2020-01-01T12:00:00+01:00"}), "closed since 2020-01-01T11:00"),
    ] {
        room.put(window).await.try_post("b").await.refused(403, cause);
        room.call("PATCH", &path, json!({"text": "b"})).await.refused(403, cause);
        assert_eq!(device.try_publish(message("$chat/r", "b", 1)).await, 0x87);
    }
    assert_eq!(room.history("").await, ["a"]);
}

#[tokio::test]
async fn the_history_setting_binds_every_way_of_reading_but_hides_nothing_live() {
    let (daemon, admin) = start("").await;
    let ann = admin.new_user("ann").await;
    daemon.mqtt("s").token(&ann.token).stored().subscribed("$chat/r", 1).await.disconnect().await;
    for text in ["word old", "word 1", "word 2"] {
        admin.post(text).await;
    }
    daemon.execute("UPDATE chat_events SET time = time - 3 * 86400000 WHERE text = 'word old'").await;
    let daemon = daemon.restart("").await;
    let admin = daemon.room("r");
    for (number, (history, shown)) in [
        (json!("all"), &["word old", "word 1", "word 2"][..]),
        (json!({"days": 2}), &["word 1", "word 2"]),
        (json!({"last": 1}), &["word 2"]),
        (json!("none"), &[]),
    ]
    .into_iter()
    .enumerate()
    {
        let reader = admin.put(json!({"history": history})).await.new_user(&format!("reader{number}")).await;
        assert_eq!([reader.history("").await, reader.history("q=word").await], [shown; 2], "{history}");
        assert_eq!(reader.get("").await["unread"], shown.len());
        assert_eq!(reader.poll("after=0").await, [if number == 0 { &[][..] } else { &["gap"] }, shown].concat());
    }
    let (ann, mut session) = (admin.token(&ann.token), daemon.mqtt("s").token(&ann.token).stored().connect().await);
    assert_eq!(summaries(&mut session, 1).await, ["gap"]);
    let cursor = ann.get("/poll").await["cursor"].clone();
    admin.post("live").await;
    assert_eq!(
        [ann.poll("").await, ann.poll(&format!("after={cursor}")).await, summaries(&mut session, 1).await],
        [["live"]; 3]
    );
}

#[tokio::test]
async fn what_has_expired_stays_gone_when_the_retention_is_lifted() {
    let (daemon, room) = start("").await;
    room.put(json!({"retention": 86_400})).await.post("old").await;
    daemon.execute("UPDATE chat_events SET time = time - 2 * 86400000").await;
    room.post("new").await;
    assert_eq!(room.history("").await, ["new"]);
    assert_eq!(room.put(json!({"retention": null})).await.history("").await, ["new"]);
}

#[tokio::test]
async fn an_edit_does_not_bring_a_hidden_message_into_a_replay() {
    let (_daemon, room) = start("").await;
    let hidden = room.put(json!({"history": {"last": 1}})).await.post("hidden").await;
    room.post("shown").await;
    room.call("PATCH", &format!("/messages/{hidden}"), json!({"text": "still hidden"})).await.ok();
    assert_eq!(room.poll("after=0").await, ["gap", "shown"]);
}
