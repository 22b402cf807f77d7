use crate::start;
use messaging_testkit::eventually;
use serde_json::json;

#[tokio::test]
async fn each_session_has_its_own_position_and_after_repeats_a_lost_reply() {
    let (_daemon, room) = start("").await;
    room.post("before").await;
    let first = room.get("/poll?session=a").await;
    assert_eq!(json!([first["events"], first["resumed"], first["present"]]), json!([[], false, [{"user": "admin"}]]));
    let id = room.post("1").await;
    assert!(room.poll("session=b").await.is_empty());
    room.call("DELETE", &format!("/messages/{id}"), ()).await.ok();
    room.post("2").await;
    assert_eq!(room.get("/poll?session=a").await["events"][0]["id"], id);
    assert!(room.poll("session=a&wait=0.05").await.is_empty());
    assert_eq!(room.poll(&format!("session=a&after={}", first["cursor"])).await, ["remove", "2"]);
    assert_eq!(room.poll("session=b").await, ["remove", "2"]);
    assert_eq!(tokio::join!(room.poll("session=b&wait=50"), room.post("3")).0, ["3"]);
}

#[tokio::test]
async fn only_unseen_messages_that_expired_are_a_gap() {
    let (mut daemon, _) = start("").await;
    let mut cursors = Vec::new();
    for (name, seen, unseen) in [("empty", 0, 0), ("quiet", 1, 0), ("missed", 1, 1)] {
        let room = daemon.room(name).put(json!({})).await;
        for _ in 0..seen {
            room.post("seen").await;
        }
        cursors.push((name, room.get("/poll").await["cursor"].clone(), unseen > 0));
        for _ in 0..unseen {
            room.post("unseen").await;
        }
        room.put(json!({"retention": 0.05})).await;
    }
    eventually("the deletion", async || daemon.count("SELECT count(*) FROM chat_events").await == 0).await;
    for round in 0..2 {
        for (name, cursor, has_gap) in &cursors {
            let answer = daemon.room(name).get(&format!("/poll?after={cursor}&session={round}")).await;
            assert_eq!(
                (&answer["gap"], answer["events"].as_array().unwrap().len()),
                (&json!(has_gap), usize::from(*has_gap)),
                "{name}"
            );
            assert!(daemon.room(name).poll(&format!("after={}", answer["cursor"])).await.is_empty());
        }
        daemon = daemon.restart("").await;
    }
    assert_eq!(daemon.room("missed").stream(&format!("after={}", cursors[2].1)).await.summaries(1).await, ["gap"]);
}

#[tokio::test]
async fn sessions_hear_of_their_rooms_deletion_and_of_a_new_room_as_a_gap() {
    let (daemon, room) = start("").await;
    let (mut stream, ann) = (room.stream("").await, room.new_user("ann").await);
    let mut wildcard = daemon.mqtt("w").subscribed("$chat/#", 1).await;
    let cursor = ann.get("/poll").await["cursor"].clone();
    ann.poll("session=late").await;
    daemon.mqtt("s").stored().subscribed("$chat/r", 1).await.disconnect().await;
    room.call("DELETE", "", ()).await.ok();
    let mut resumed = daemon.mqtt("s").stored().connect().await;
    assert_eq!((ann.poll("").await, stream.summaries(1).await), (vec!["deleted".into()], vec!["deleted".into()]));
    assert_eq!(crate::summaries(&mut wildcard, 1).await, ["deleted"]);
    assert_eq!(stream.next().await.unwrap().0, "error");
    for path in ["/poll", "/messages", ""] {
        ann.call("GET", path, ()).await.refused(404, "no room");
    }
    room.put(json!({})).await.post("new").await;
    assert_eq!(ann.poll(&format!("after={cursor}")).await, ["gap", "new"]);
    assert_eq!(ann.poll("session=late").await, ["gap", "new"]);
    assert_eq!(crate::summaries(&mut resumed, 2).await, ["gap", "new"]);
    assert_eq!(ann.poll("after=999999").await, ["gap", "new"]);
}

#[tokio::test]
async fn two_sessions_are_one_entry_with_one_join_and_one_leave_after_the_last() {
    let (_daemon, admin) = start("chat.poll_interval = '50ms'").await;
    let (ann, mut watcher) = (admin.new_user("ann").await, admin.stream("").await);
    let (first, second) = (ann.stream("session=1").await, ann.stream("session=2").await);
    let both = json!([{"user": "admin"}, {"user": "ann"}]);
    assert_eq!(admin.get("/presence").await["items"], both);
    drop(first);
    ann.call("DELETE", "/presence?session=1", ()).await.ok();
    ann.call("DELETE", "/presence?session=2", ()).await.ok();
    // Longer than a session's lapse, which the open stream outlasts.
    assert_eq!(admin.get("/poll?wait=0.3").await["present"], both);
    for _ in 0..2 {
        ann.call("POST", "/typing?session=2", ()).await.ok();
    }
    drop(second);
    eventually("the lapse", async || admin.get("/presence").await["items"] != both).await;
    admin.post("end").await;
    let mut seen = Vec::new();
    while seen.last() != Some(&json!(["message", "admin"])) {
        let event = watcher.data().await;
        seen.push(json!([event["type"], event["user"]]));
    }
    seen.dedup_by(|a, b| a == b && a[0] == "typing");
    assert_eq!(json!(seen), json!([["join", "ann"], ["typing", "ann"], ["leave", "ann"], ["message", "admin"]]));
    assert_eq!(admin.get("/poll").await["events"][1]["type"], "leave");
}
