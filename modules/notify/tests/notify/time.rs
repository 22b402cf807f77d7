use crate::{explained, publish, start, texts, titles, wait_for_titles};
use futures_util::future::join_all;
use messaging_testkit::eventually;
use messaging_testkit::mqtt::retained;
use serde_json::json;

fn rule(rest: &str) -> String {
    format!(
        "[notify.rules.r]\non = 'in/{{device}}'\nto = ['user:{{{{ payload.to|default(\"admin\") }}}}']\nactive = ['inbox']\ntitle = '{{{{ device }}}} {{{{ payload.n }}}}'\n{rest}"
    )
}

#[tokio::test]
async fn a_cooldown_holds_for_its_topic_and_recipient_across_a_restart_and_retained_replays_raise_nothing() {
    let config = rule("cooldown = '1h'");
    let daemon = start(&config).await;
    daemon.add_user("ana", "member").await;
    let messages = [("a", 1), ("a", 2), ("b", 3)]
        .map(|(device, n)| retained(&format!("in/{device}"), json!({"n": n}).to_string(), 1));
    daemon.mqtt("p").connect().await.publish_many(messages).await;
    let daemon = daemon.restart(&config).await;
    daemon.mqtt("s").subscribed("in/#", 1).await.receive_texts(2).await;
    publish(&daemon, "in/a", json!({"n": 4, "to": "ana"})).await;
    publish(&daemon, "in/a", json!({"n": 5})).await;
    assert_eq!([titles(&daemon, "admin").await, titles(&daemon, "ana").await], [&["a 1", "b 3"][..], &["a 4"]]);
    assert!(explained(&daemon, "admin").await["reason"].as_str().unwrap().contains("cooldown"));
    daemon.execute("UPDATE notify_timers SET due_at = 0 WHERE kind = 0").await;
    publish(&daemon, "in/a", json!({"n": 6})).await;
    wait_for_titles(&daemon, "admin", &["a 1", "b 3", "a 6"]).await;
}

#[tokio::test]
async fn concurrent_events_make_one_digest_for_each_user_and_place_that_lists_each_once() {
    let config = format!(
        "notify.notifiers.q = {{ type = 'publish', topic = '$queue/q' }}\nqueue.queues.q = {{}}\n{}",
        rule("digest = '1h'\nper = 'all'").replace("['inbox']", "['inbox', 'q']")
    );
    let daemon = start(&config).await;
    daemon.add_user("ana", "member").await;
    join_all((0..20).map(async |n| publish(&daemon, &format!("in/d{n}"), json!({"n": n})).await)).await;
    publish(&daemon, "in/own", json!({"n": 20, "to": "ana"})).await;
    assert!(titles(&daemon, "admin").await.is_empty());
    daemon.execute("UPDATE notify_gathered SET due_at = 0").await;
    let daemon = daemon.restart(&config).await;
    wait_for_titles(&daemon, "admin", &["r (20)"]).await;
    wait_for_titles(&daemon, "ana", &["own 20"]).await;
    let body = texts(&daemon.get("notify/inbox").await["items"], "body").concat();
    assert!(
        body.lines().count() == 20 && (0..20).all(|n| body.lines().any(|line| line == format!("- d{n} {n}"))),
        "{body}"
    );
    let jobs = daemon.call("POST", "queues/q/take", json!({"max": 10, "wait": 50})).await.ok();
    assert_eq!(Vec::from_iter(texts(&jobs["items"], "body").iter().map(|body| body.lines().count())), [22]);
}

#[tokio::test]
async fn a_long_digest_is_split_and_loses_no_event() {
    let daemon = start(&rule("digest = '1s'\ndigest_title = '{{ events|length }}'")).await;
    daemon
        .mqtt("p")
        .connect()
        .await
        .publish_all("in/a", &Vec::from_iter((0..450).map(|n| json!({"n": n}).to_string())))
        .await;
    let listed =
        async || titles(&daemon, "admin").await.iter().map(|title| title.parse::<usize>().unwrap()).sum::<usize>();
    eventually("the digests", async || listed().await >= 450).await;
    assert_eq!((listed().await, daemon.count("SELECT count(*) FROM notify_gathered").await), (450, 0));
}

#[tokio::test]
async fn a_delay_is_called_off_when_the_condition_stops_holding() {
    let config = rule("delay = '1h'\nwhen = 'payload.open'");
    let daemon = start(&config).await;
    for (n, (door, open)) in [("a", true), ("b", true), ("a", true), ("b", false), ("c", false)].into_iter().enumerate()
    {
        publish(&daemon, &format!("in/{door}"), json!({"n": n, "open": open})).await;
    }
    assert!(explained(&daemon, "admin").await["reason"].as_str().unwrap().starts_with("it waits until"));
    daemon.execute("UPDATE notify_timers SET due_at = 0").await;
    wait_for_titles(&*daemon.restart(&config).await, "admin", &["a 0"]).await;
}

#[tokio::test]
async fn without_a_condition_every_event_is_delayed() {
    let daemon = start(&rule("delay = '200ms'")).await;
    for n in 0..2 {
        publish(&daemon, "in/a", json!({"n": n})).await;
    }
    wait_for_titles(&daemon, "admin", &["a 0", "a 1"]).await;
}

#[tokio::test]
async fn a_silence_raises_one_alert_until_the_device_reports_again() {
    let daemon = start(&rule("silent_for = '1h'")).await;
    for (device, payload) in
        [("a", json!({"n": 1})), ("a", json!({"n": 2})), ("gone", json!({"n": 3})), ("gone?retain=true", json!(""))]
    {
        publish(&daemon, &format!("in/{device}"), payload).await;
    }
    daemon.execute("UPDATE notify_timers SET due_at = 0").await;
    let daemon = daemon.restart(&rule("silent_for = '1h'")).await;
    eventually("the grace after a start", async || daemon.count("SELECT min(due_at) FROM notify_timers").await > 0)
        .await;
    daemon.execute("UPDATE notify_timers SET due_at = 0").await;
    let config = rule("silent_for = '200ms'");
    let daemon = daemon.restart(&config).await;
    wait_for_titles(&daemon, "admin", &["a 2"]).await;
    let daemon = daemon.restart(&config).await;
    publish(&daemon, "in/a", "unavailable").await;
    wait_for_titles(&daemon, "admin", &["a 2", "a"]).await;
}

#[tokio::test]
async fn notifications_are_deleted_after_their_lifetime() {
    let daemon = start(&format!("notify.lifetime = '300ms'\n{}", rule(""))).await;
    publish(&daemon, "in/a", json!({"n": 1})).await;
    assert_eq!(daemon.get("status").await["modules"]["notify"]["accepted_events"], 1);
    eventually("the deletion", async || {
        daemon.count("SELECT (SELECT count(*) FROM notify_events) + (SELECT count(*) FROM notify_inbox) + (SELECT count(*) FROM notify_batches)").await == 0
    })
    .await;
}

#[tokio::test]
async fn a_cooldown_starts_only_for_those_who_were_told() {
    let daemon =
        start(&rule("cooldown = '1h'\nactor = '{{ payload.by }}'").replace("to = [", "to = ['role:member', ")).await;
    daemon.add_user("ana", "member").await;
    for (n, by) in ["ana", "admin", "nobody"].into_iter().enumerate() {
        publish(&daemon, "in/a", json!({"n": n, "by": by})).await;
    }
    assert_eq!([titles(&daemon, "admin").await, titles(&daemon, "ana").await], [["a 0"], ["a 1"]]);
}

#[tokio::test]
async fn a_retained_value_that_is_published_again_is_no_news_until_it_has_changed() {
    let config = rule("when = 'payload.n'");
    let daemon = start(&config).await;
    publish(&daemon, "in/a?retain=true", json!({"n": 1})).await;
    let daemon = daemon.restart(&config).await;
    for (n, retain) in [(1, true), (0, false), (1, true), (1, true), (1, false)] {
        publish(&daemon, &format!("in/a?retain={retain}"), json!({"n": n})).await;
    }
    assert_eq!(titles(&daemon, "admin").await, ["a 1"; 3]);
}

#[tokio::test]
async fn what_waits_or_is_in_a_digest_is_erased_with_its_actor() {
    let waiting = rule("delay = '1h'\nactor = 'zed'").replace("rules.r", "rules.s");
    let daemon = start(&format!("{waiting}\n{}", rule("digest = '10ms'\nactor = 'zed'"))).await;
    daemon.add_user("zed", "member").await;
    publish(&daemon, "in/a", json!({"n": 1})).await;
    wait_for_titles(&daemon, "admin", &["a 1"]).await;
    daemon.call("DELETE", "users/zed", ()).await.ok();
    assert_eq!(
        daemon.count("SELECT (SELECT count(*) FROM notify_events) + (SELECT count(record) FROM notify_timers)").await,
        0
    );
}
