use crate::{delivery, explained, publish, start, texts, titles, wait_for_titles};
use messaging_testkit::mqtt::text;
use serde_json::json;

const CHANNELS: &str = "
[notify.notifiers]
a = { type = 'publish', topic = 'out/a/{{ user }}' }
b = { type = 'publish', topic = 'out/b/{{ user }}' }
offered = { type = 'publish', topic = 'out/offered/{{ user }}', templates.body = 'for {{ user }}: {{ title }}' }
never = { type = 'publish', topic = 'out/never/{{ user }}' }
[notify.rules.r]
on = 'in'
to = ['user:ana']
title = '{{ payload }}'
active = ['inbox', 'a', 'b']
disabled = ['never']
[notify.rules.urgent]
on = 'alarm'
to = ['user:ana']
title = 'alarm'
priority = 'urgent'
active = ['inbox']";

#[tokio::test]
async fn two_channels_switched_off_at_once_both_stay_off_and_the_record_says_why() {
    let daemon = start(CHANNELS).await;
    let ana = daemon.add_user("ana", "member").await;
    let patch = async |change| daemon.call_as(&ana, "PATCH", "notify/settings/r", change).await;
    tokio::join!(patch(json!({"a": false})), patch(json!({"b": false})));
    patch(json!({"never": true, "inbox": false})).await.refused(403, "disabled");
    patch(json!({"inbx": false})).await.refused(400, "did you mean `inbox`");
    let daemon = daemon.restart(CHANNELS).await;
    let settings = daemon.call_as(&ana, "GET", "notify/settings/r", ()).await.ok();
    assert_eq!(settings, json!({"a": false, "b": false, "inbox": true, "never": false, "offered": false}));

    let mut out = daemon.mqtt("out").subscribed("out/#", 1).await;
    publish(&daemon, "in", "one").await;
    assert_eq!(titles(&daemon, "ana").await, ["one"]);
    let reasons = texts(&explained(&daemon, "ana").await["deliveries"], "reason");
    assert_eq!(
        reasons[..4],
        ["the user has switched it off", "the user has switched it off", "", "the rule disables it"]
    );
    daemon.call_as(&ana, "PATCH", "notify/settings/r", json!({"offered": true})).await.ok();
    publish(&daemon, "in", "two").await;
    assert_eq!(text(&out.receive().await), "for ana: two");
    out.expect_nothing().await;
}

#[tokio::test]
async fn quiet_hours_hold_back_all_but_urgent_notifications_until_they_end() {
    let daemon = start(CHANNELS).await;
    let (ana, now) = (daemon.add_user("ana", "member").await, messaging_core::clock::now());
    let in_tokyo = |offset: i64| messaging_core::clock::rfc3339(now + 9 * 3_600_000 + offset)[11..19].to_owned();
    let set = async |daemon: &messaging_testkit::Target, to, zone| {
        daemon
            .call_as(&ana, "PUT", "notify/quiet-hours", json!({"from": in_tokyo(-60_000), "to": to, "time_zone": zone}))
            .await
    };
    set(&daemon, in_tokyo(3_600_000), "Asia/Kyoto").await.refused(400, "no time zone");
    set(&daemon, "25:00".into(), "UTC").await.refused(400, "no time of day");
    set(&daemon, in_tokyo(3_600_000), "Asia/Tokyo").await.ok();
    publish(&daemon, "in", "later").await;
    publish(&daemon, "alarm", "").await;
    let daemon = daemon.restart(CHANNELS).await;
    assert_eq!(
        (titles(&daemon, "ana").await, &delivery(&daemon, "held").await["title"]),
        (vec!["alarm".into()], &json!("later"))
    );
    set(&daemon, in_tokyo(messaging_core::clock::now() - now + 1500), "Asia/Tokyo").await.ok();
    wait_for_titles(&daemon, "ana", &["alarm", "later"]).await;
}
