use crate::{explained, publish, start, texts, titles, wait_for_titles};
use futures_util::{StreamExt, stream};
use messaging_testkit::mqtt::{message, text};
use messaging_testkit::{Events, eventually};
use serde_json::{Value, json};

const TASKS: &str = "
roles.team = { subscribe = ['$inbox/{user}', 'tasks/open'] }
roles.backend = { manage = ['$inbox/+'] }
[notify.rules.task]
on = 'tasks/{task}'
to = ['user:{{ payload.to }}', 'role:worker', 'subscribers']
keys = ['{{ task }}']
actor = '{{ payload.by }}'
title = '{{ payload.title }}'
active = ['inbox']";

#[tokio::test]
async fn each_recipient_is_told_once_and_the_actor_never() {
    let daemon = start(TASKS).await;
    for (name, role) in [("ana", "worker"), ("ben", "member"), ("cy", "member"), ("di", "worker")] {
        daemon.add_user(name, role).await;
    }
    publish(&daemon, "tasks/1", json!({"title": "one", "to": ["ana", "ben", "ana"], "by": "di"})).await;
    publish(&daemon, "tasks/1", json!({"title": "two", "to": "x\ncy"})).await;
    for (user, expected) in [("ana", &["one", "two"][..]), ("ben", &["one"]), ("cy", &[]), ("di", &["two"])] {
        assert_eq!(titles(&daemon, user).await, expected, "{user}");
    }
    assert!(explained(&daemon, "cy").await["reason"].as_str().unwrap().contains("does not name them"));
    assert_eq!(daemon.get("notify/explain?user=di").await["items"][1]["reason"], "they are the event's actor");
}

#[tokio::test]
async fn users_subscribe_to_what_they_may_read_and_a_manager_to_anything() {
    let daemon = start(TASKS).await;
    let [ana, ben, app] = [
        daemon.add_user("ana", "team").await,
        daemon.add_user("ben", "member").await,
        daemon.add_user("app", "backend").await,
    ];
    let put = async |token: &str, query: &str| {
        daemon.call_as(token, "PUT", &format!("notify/subscriptions/task{query}"), ()).await
    };
    put(&ben, "").await.refused(403, "may not subscribe");
    put(&ana, "?key=secret").await.refused(403, "tasks/secret");
    put(&ana, "?user=ben").await.refused(403, "may not manage");
    assert_eq!(
        [put(&ana, "").await.status, put(&ana, "").await.status, put(&app, "?user=ben&key=secret").await.status],
        [201, 200, 201]
    );
    for task in ["open", "secret"] {
        publish(&daemon, &format!("tasks/{task}"), json!({"title": task, "to": null})).await;
    }
    assert_eq!([titles(&daemon, "ana").await, titles(&daemon, "ben").await], [["open"], ["secret"]]);
    assert_eq!(texts(&daemon.call_as(&ben, "GET", "notify/subscriptions", ()).await.ok()["items"], "key"), ["secret"]);
    daemon.call_as(&app, "DELETE", "notify/subscriptions/task?user=ben&key=secret", ()).await.ok();
    publish(&daemon, "tasks/secret", json!({"title": "later", "to": null})).await;
    assert_eq!(titles(&daemon, "ben").await, ["secret"]);
    daemon.call_as(&app, "GET", "notify/inbox?user=ben", ()).await.refused(403, "$inbox/ben");
}

#[tokio::test]
async fn a_private_room_reaches_only_its_members_and_goes_with_its_author() {
    let rule = |name, to| {
        format!(
            "notify.rules.{name} = {{ on = '$chat/{{room}}', when = 'payload.type == \"message\"', to = ['{to}'], title = '{name} {{{{ payload.text }}}}', active = ['inbox'] }}\n"
        )
    };
    let daemon = start(&(rule("a", "audience") + &rule("b", "role:member"))).await;
    let [ana, ..] = [
        daemon.add_user("ana", "member").await,
        daemon.add_user("ben", "member").await,
        daemon.add_user("cy", "member").await,
    ];
    daemon.room("r").put(json!({"private": true, "members": ["ana", "ben"]})).await.token(&ana).post("hi").await;
    assert_eq!(
        [titles(&daemon, "ana").await, titles(&daemon, "ben").await, titles(&daemon, "cy").await],
        [&[][..], &["a hi", "b hi"], &[]]
    );
    daemon.call("DELETE", "users/ana", ()).await.ok();
    assert_eq!(
        daemon.count("SELECT (SELECT count(*) FROM notify_events) + (SELECT count(*) FROM notify_inbox)").await,
        0
    );
}

#[tokio::test]
async fn a_wide_event_reaches_everybody_once_across_a_restart() {
    const USERS: i64 = 2500;
    let daemon = start(TASKS).await;
    let add =
        async |number| drop(daemon.call("PUT", &format!("users/u{number}"), json!({"roles": ["worker"]})).await.ok());
    stream::iter(0..USERS).for_each_concurrent(32, add).await;
    publish(&daemon, "tasks/1", json!({"title": "wide", "to": ["u7", "u2400"]})).await;
    let daemon = daemon.restart(TASKS).await;
    eventually("the fan-out", async || {
        daemon.count("SELECT count(*) FROM notify_events WHERE due_at IS NULL").await == 1
    })
    .await;
    assert_eq!(daemon.count("SELECT count(*) FROM notify_inbox").await, USERS);
    assert_eq!(daemon.count("SELECT count(DISTINCT user_id) FROM notify_inbox").await, USERS);
}

#[tokio::test]
async fn an_inbox_is_live_resumes_and_keeps_what_was_read() {
    let daemon = start(TASKS).await;
    let ana = daemon.add_user("ana", "member").await;
    let (mut stream, mut wildcard) =
        (daemon.events(&ana, "notify/inbox/stream").await, daemon.mqtt("w").subscribed("$inbox/+", 1).await);
    let phone = daemon.mqtt("phone").token(&ana).stored();
    phone.subscribed("$inbox/ana", 1).await.disconnect().await;
    for title in ["one", "two"] {
        publish(&daemon, "tasks/1", json!({"title": title, "to": "ana"})).await;
    }
    let first = stream.data().await;
    assert_eq!((&first["title"], &first["rule"], &first["read"]), (&json!("one"), &json!("task"), &json!(false)));
    assert_eq!(serde_json::from_str::<Value>(&text(&wildcard.receive().await)).unwrap(), first);
    let resumed =
        daemon.request("GET", "notify/inbox/stream").bearer_auth(&ana).header("last-event-id", stream.last_id.unwrap());
    assert_eq!(Events::of(resumed).await.data().await["title"], "two");
    assert!(phone.connect().await.receive_texts(2).await[1].contains("two"));
    assert_eq!(wildcard.try_publish(message("$inbox/ana", "forged", 1)).await, 0x87);

    let mark = async |token: &str, verb| {
        daemon.call_as(token, "POST", &format!("notify/inbox/{verb}"), json!({"ids": [first["id"]]})).await.ok()
    };
    mark(&daemon.admin_token, "dismiss").await;
    assert_eq!(mark(&ana, "read").await["unread"], 1);
    assert_eq!(
        texts(&daemon.call_as(&ana, "GET", "notify/inbox?unread=true", ()).await.ok()["items"], "title"),
        ["two"]
    );
    assert_eq!(titles(&daemon, "ana").await.len(), 2);
    mark(&ana, "dismiss").await;
    wait_for_titles(&daemon, "ana", &["two"]).await;
}

#[tokio::test]
async fn a_user_cannot_have_a_private_room_sent_to_a_place() {
    let rule = "notify.rules.r = { on = '$chat/{room}', to = ['user:ana'], title = '{{ room }}', active = ['inbox'] }";
    let daemon = start(&format!("notify.notifiers.out = {{ type = 'publish', topic = 'out' }}\n{rule}")).await;
    let (ana, mut out) = (daemon.add_user("ana", "member").await, daemon.mqtt("out").subscribed("out", 1).await);
    daemon.call_as(&ana, "PATCH", "notify/settings/r", json!({"out": true})).await.ok();
    for (room, is_private) in [("secret", true), ("open", false)] {
        daemon.room(room).put(json!({"private": is_private, "members": ["ana"]})).await.post("hi").await;
    }
    assert_eq!((text(&out.receive().await).as_str(), titles(&daemon, "ana").await.len()), ("open", 2));
}
