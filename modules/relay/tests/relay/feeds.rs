use crate::MODULES;
use messaging_testkit::mqtt::{message, text};
use messaging_testkit::{Answer, Embedded, Target, eventually};
use serde_json::{Value, json};
use std::collections::BTreeSet;

async fn start<const N: usize>(extra: &str, names: [&str; N]) -> (Embedded, [String; N]) {
    let (daemon, mut tokens) = (Embedded::start(MODULES, extra).await, Vec::new());
    for name in names {
        tokens.push(daemon.add_user(name, "member").await);
    }
    (daemon, tokens.try_into().unwrap())
}

async fn act(daemon: &Target, token: &str, kind: &str, to: &str, text: &str) -> Answer {
    let given = |text: &str| json!(Some(text).filter(|text| !text.is_empty()));
    daemon.call_as(token, "POST", "feed/events", json!({"type": kind, "to": given(to), "text": given(text)})).await
}

/// One field of every item, through all pages.
async fn listed(daemon: &Target, token: &str, path: &str, field: &str) -> Vec<Value> {
    let (mut values, mut after) = (Vec::new(), json!(""));
    while let Some(cursor) = after.as_str() {
        let page = daemon.call_as(token, "GET", &format!("feed/{path}&after={cursor}"), ()).await.ok();
        values.extend(page["items"].as_array().unwrap().iter().map(|item| item[field].clone()));
        after = page["next"].clone();
    }
    values
}

#[tokio::test]
async fn a_removed_status_leaves_both_feeds_and_the_online_follower_is_told() {
    let (daemon, [ana, online, offline]) = start("", ["ana", "online", "offline"]).await;
    for follower in [&online, &offline] {
        act(&daemon, follower, "follow", "ana", "").await.ok();
    }
    let mut stream = daemon.events(&online, "feed/stream").await;
    let id = act(&daemon, &ana, "status", "", "oops").await.ok()["id"].clone();
    assert_eq!(stream.data().await["text"], "oops");
    daemon.call_as(&online, "DELETE", &format!("feed/events/{id}"), ()).await.refused(404, "may remove");
    daemon.call_as(&ana, "DELETE", &format!("feed/events/{id}"), ()).await.ok();
    let removal = stream.data().await;
    assert_eq!((&removal["type"], &removal["id"]), (&json!("remove"), &id));
    for follower in [&online, &offline] {
        assert!(listed(&daemon, follower, "timeline?", "id").await.is_empty());
    }
    assert_eq!(daemon.events(&offline, "feed/stream?after=0").await.data().await["type"], "remove");
    assert_eq!(daemon.count("SELECT count(*) FROM feed_events WHERE json LIKE '%oops%'").await, 0);
}

#[tokio::test]
async fn timelines_agree_with_a_plain_model_in_pages_from_either_end() {
    let names = ["u0", "u1", "u2", "u3", "u4", "u5"];
    let (daemon, tokens) = start("", names).await;
    let (mut random, mut edges, mut model) = (fastrand::Rng::with_seed(7), BTreeSet::new(), names.map(|_| Vec::new()));
    for _ in 0..600 {
        let (from, to) = (random.usize(..names.len()), random.usize(..names.len()));
        let (answer, receivers) = match random.u8(..20) {
            0..3 => (
                act(&daemon, &tokens[from], "follow", names[to], "").await,
                Vec::from_iter(edges.insert((from, to)).then_some(to)),
            ),
            3..5 => {
                edges.remove(&(from, to));
                (act(&daemon, &tokens[from], "unfollow", names[to], "").await, vec![])
            }
            5 => (act(&daemon, &tokens[from], "private", names[to], "p").await, vec![to]),
            6 => (act(&daemon, &daemon.admin_token, "broadcast", "", "b").await, (0..names.len()).collect()),
            _ => (
                act(&daemon, &tokens[from], "status", "", "s").await,
                edges.iter().filter(|edge| edge.1 == from).map(|edge| edge.0).collect(),
            ),
        };
        let id = answer.ok()["id"].clone();
        receivers.into_iter().for_each(|user| model[user].push(id.clone()));
    }
    for (user, (token, expected)) in tokens.iter().zip(&model).enumerate() {
        let limit = [1, 2, 3, 7, 128, 1000][user];
        assert_eq!(&listed(&daemon, token, &format!("timeline?limit={limit}"), "id").await, expected);
        let backwards = listed(&daemon, token, &format!("timeline?limit={limit}&newest_first=true"), "id").await;
        assert!(backwards.iter().rev().eq(expected));
        let mut stream = daemon.events(token, &format!("feed/stream?after={}", expected[9])).await;
        for id in &expected[10..] {
            assert_eq!(&stream.data().await["id"], id);
        }
        let followers = edges.iter().filter(|edge| edge.1 == user).map(|edge| json!(names[edge.0]));
        assert_eq!(listed(&daemon, token, "followers?limit=2", "user").await, Vec::from_iter(followers));
        let followed = edges.iter().filter(|edge| edge.0 == user).map(|edge| json!(names[edge.1]));
        assert_eq!(listed(&daemon, token, "following?limit=2", "user").await, Vec::from_iter(followed));
    }
}

#[tokio::test]
async fn a_blocked_follower_gets_nothing_more_and_cannot_come_back() {
    let (daemon, [ana, pest]) = start("", ["ana", "pest"]).await;
    act(&daemon, &pest, "follow", "ana", "").await.ok();
    act(&daemon, &ana, "status", "", "before").await.ok();
    act(&daemon, &ana, "follow", "pest", "").await.ok();
    act(&daemon, &ana, "block", "pest", "").await.ok();
    act(&daemon, &pest, "status", "", "rude").await.ok();
    let follow = &listed(&daemon, &ana, "timeline?", "id").await[0];
    daemon.call_as(&ana, "DELETE", &format!("feed/events/{follow}"), ()).await.ok();
    assert!(listed(&daemon, &ana, "timeline?", "id").await.is_empty());
    act(&daemon, &ana, "status", "", "after").await.ok();
    act(&daemon, &pest, "follow", "ana", "").await.refused(403, "has blocked");
    act(&daemon, &pest, "private", "ana", "hi").await.refused(403, "has blocked");
    assert_eq!(listed(&daemon, &ana, "blocked?", "user").await, ["pest"]);
    act(&daemon, &ana, "unblock", "pest", "").await.ok();
    act(&daemon, &pest, "follow", "ana", "").await.ok();
    assert_eq!(listed(&daemon, &pest, "timeline?", "text").await, [json!("before"), Value::Null]);
    assert_eq!(listed(&daemon, &ana, "statuses?", "text").await, ["after", "before"]);
}

#[tokio::test]
async fn bad_requests_and_other_peoples_feeds_are_refused() {
    let (daemon, [ana, _]) = start("", ["ana", "bo"]).await;
    act(&daemon, &ana, "follow", "nobody", "").await.refused(404, "no user");
    act(&daemon, &ana, "follow", "", "").await.refused(400, "needs `to`");
    act(&daemon, &ana, "status", "bo", "x").await.refused(400, "private message");
    act(&daemon, &ana, "status", "", " ").await.refused(400, "needs `text`");
    act(&daemon, &ana, "status", "", &"x".repeat(40_000)).await.refused(413, "at most");
    act(&daemon, &ana, "broadcast", "", "x").await.refused(403, "may not manage");
    daemon.call_as(&ana, "GET", "feed/timeline?user=bo", ()).await.refused(403, "$feed/bo");
    daemon.call_as(&ana, "POST", "publish/$feed/bo", "forged").await.refused(403, "$feed/bo");
    assert_eq!(daemon.count("SELECT count(*) FROM feed_events").await, 0);
}

#[tokio::test]
async fn a_stored_mqtt_session_acts_and_misses_nothing_through_a_restart() {
    let (daemon, [ana, bo]) = start("", ["ana", "bo"]).await;
    let mut reader = daemon.mqtt("r").token(&bo).stored().subscribed("$feed/bo", 1).await;
    reader.publish(message("$feed/bo", r#"{"type": "follow", "to": "ana"}"#, 1)).await;
    reader.disconnect().await;
    daemon.mqtt("w").token(&ana).connect().await.publish(message("$feed/ana", "while away", 1)).await;
    let daemon = daemon.restart("").await;
    let mut reader = daemon.mqtt("r").token(&bo).stored().connect().await;
    act(&daemon, &ana, "status", "", "live").await.ok();
    for expected in ["while away", "live"] {
        let entry: Value = serde_json::from_str(&text(&reader.receive().await)).unwrap();
        assert_eq!((&entry["from"], &entry["text"]), (&json!("ana"), &json!(expected)));
    }
}

#[tokio::test]
async fn a_rule_reaches_those_who_followed_the_author_at_the_time() {
    let rule = "notify.rules.r = { on = '$events/feed/{author}/status', to = ['followers'], title = '{{ author }}: {{ payload.text }}', active = ['inbox'], delay = '200ms' }";
    let (daemon, [ana, bo, cy]) = start(rule, ["ana", "bo", "cy"]).await;
    act(&daemon, &cy, "follow", "ana", "").await.ok();
    act(&daemon, &ana, "status", "", "news").await.ok();
    act(&daemon, &bo, "follow", "ana", "").await.ok();
    let inbox = async |user| daemon.get(&format!("notify/inbox?user={user}")).await["items"].clone();
    eventually("the notification", async || inbox("cy").await[0]["title"] == "ana: news").await;
    assert_eq!([inbox("ana").await, inbox("bo").await], [json!([]), json!([])]);
}

#[tokio::test]
async fn a_manager_broadcasts_to_wildcard_readers_too() {
    let (daemon, [ana]) = start("roles.crier.manage = ['$feed/+']", ["ana"]).await;
    let mut reader = daemon.mqtt("r").token(&ana).subscribed("$feed/+", 1).await;
    act(&daemon, &daemon.add_user("crier", "crier").await, "broadcast", "", "hear ye").await.ok();
    assert!(text(&reader.receive().await).contains("hear ye"));
}

#[tokio::test]
async fn removing_a_user_erases_what_they_said_and_whom_they_knew() {
    let (daemon, [ana, bo]) = start("", ["ana", "bo"]).await;
    act(&daemon, &bo, "follow", "ana", "").await.ok();
    act(&daemon, &ana, "status", "", "mine").await.ok();
    act(&daemon, &ana, "block", "admin", "").await.ok();
    daemon.call("DELETE", "users/ana", ()).await.ok();
    let rows = "SELECT (SELECT count(*) FROM feed_events) + (SELECT count(*) FROM feed_follows) + (SELECT count(*) FROM feed_blocks)";
    assert_eq!(daemon.count(rows).await, 0);
}
