use crate::{delivery, publish, start, titles};
use messaging_testkit::mqtt::{numbers, text};
use messaging_testkit::{Embedded, Mock, eventually};
use serde_json::json;

fn with_hook(hook: &str) -> String {
    format!(
        "notify.notifiers.hook = {{ type = 'webhook', {hook} }}\nnotify.rules.r = {{ on = 'in', to = ['user:admin'], active = ['hook'] }}\n"
    )
}

#[tokio::test]
async fn a_delivery_keeps_its_id_through_retries_a_restart_and_a_manual_retry() {
    let mut mock = Mock::start(1).await;
    mock.answer(500, "");
    let config =
        with_hook(&format!("url = '{}/x', max_attempts = 3, backoff = '10ms', headers.x-key = 'k'", mock.url()));
    let daemon = start(&config).await;
    publish(&daemon, "in", json!({"a": 1})).await;
    let failed = delivery(&daemon, "failed").await;
    assert_eq!(
        (&failed["attempts"], &failed["reason"]),
        (&json!(3), &json!("the server answered 500 Internal Server Error"))
    );
    let daemon = daemon.restart(&config).await;
    mock.answer(200, "");
    assert_eq!(daemon.call("POST", "notify/deliveries/retry", ()).await.ok()["retried"], 1);
    assert_eq!(delivery(&daemon, "sent").await["id"], failed["id"]);
    let first = mock.next().await;
    assert_eq!((&first.json()["payload"], first.headers["x-key"].as_bytes()), (&json!({"a": 1}), &b"k"[..]));
    for _ in 0..3 {
        assert_eq!(mock.next().await.headers["webhook-id"], first.headers["webhook-id"]);
    }
}

#[tokio::test]
async fn a_server_that_never_answers_delays_no_other_notifier_and_a_place_is_told_once_in_order() {
    let silent = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let daemon = start(&format!(
        "notify.notifiers.mail = {{ type = 'email', url = 'smtp://{}', from = 'a@example.org', to = 'b@example.org' }}
        notify.notifiers.room = {{ type = 'publish', topic = '$chat/r', backoff = '20ms' }}
        notify.rules.r = {{ on = 'in', to = ['role:member'], title = '{{{{ payload }}}}', active = ['mail', 'room', 'inbox'] }}",
        silent.local_addr().unwrap()
    ))
    .await;
    daemon.add_user("ana", "member").await;
    daemon.add_user("ben", "member").await;
    publish(&daemon, "in", "early").await;
    let is_refused = async || daemon.get("notify/deliveries").await.to_string().contains("there is no room");
    eventually("a refusal", is_refused).await;
    let room = daemon.room("r").put(json!({})).await;
    delivery(&daemon, "sent").await;
    daemon.mqtt("p").connect().await.publish_all("in", &numbers(0..300)).await;
    eventually("the posts", async || room.history("limit=1000").await.len() >= 301).await;
    assert_eq!(
        (&room.history("limit=1000").await[1..], &titles(&daemon, "ben").await[1..]),
        (&numbers(0..300)[..], &numbers(0..300)[..])
    );
}

async fn chain_length(daemon: &Embedded) -> i64 {
    let has_ended = async || daemon.count("SELECT count(*) FROM notify_deliveries WHERE state = 2").await >= 8;
    eventually("the chain to end", has_ended).await;
    daemon.count("SELECT count(*) FROM notify_events").await
}

#[tokio::test]
async fn a_loop_through_the_bus_or_through_a_webhook_ends_at_the_hop_limit() {
    let daemon = start(
        "notify.notifiers.n = { type = 'publish', topic = 'in' }\nnotify.rules.r = { on = 'in', active = ['n'] }",
    )
    .await;
    publish(&daemon, "in", "x").await;
    assert_eq!(chain_length(&daemon).await, 8);

    let daemon = start("").await;
    let url = format!("http://{}/api/v1/publish/in", daemon.address("http"));
    daemon.reload(&with_hook(&format!("url = '{url}', headers.authorization = 'Bearer {}'", daemon.admin_token)));
    publish(&daemon, "in", "x").await;
    assert_eq!(chain_length(&daemon).await, 8);
}

#[tokio::test]
async fn an_address_from_an_event_or_a_user_reaches_no_private_host_until_it_is_allowed() {
    let (mut forbidden, allowed) = (Mock::start(1).await, Mock::start(2).await);
    allowed.answer(307, &forbidden.url());
    let config = |networks| {
        let own = "notify.notifiers.own = { type = 'webhook', url = '{{ address }}' }";
        format!("{}{own}\nnotify.allowed_networks = [{networks}]", with_hook("url = '{{ payload }}'"))
    };
    let (daemon, port) = (start(&config("'127.0.0.2'")).await, forbidden.address.port());
    let hosts = ["localhost", "127.0.0.1", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]"];
    for url in hosts.map(|host| format!("http://{host}:{port}/")).into_iter().chain([allowed.url()]) {
        publish(&daemon, "in", url).await;
    }
    let count = "SELECT count(*) FROM notify_deliveries WHERE state = 3 AND reason LIKE '%allowed_networks%'";
    eventually("the refusals", async || daemon.count(count).await == 6).await;
    let set_own = async || {
        daemon
            .call("PUT", "notify/notifiers/own/address", json!({"address": format!("http://127.0.0.1:{port}/own")}))
            .await
    };
    set_own().await.refused(400, "not a public address");
    assert_eq!((forbidden.connections(), allowed.connections()), (0, 1));

    daemon.reload(&config("'127.0.0.0/8'"));
    daemon.call("POST", "notify/deliveries/retry", ()).await.ok();
    for _ in 0..6 {
        assert!(forbidden.next().await.json().get("payload").is_none());
    }
    set_own().await.ok();
    daemon.call("PATCH", "notify/settings/r", json!({"own": true, "hook": false})).await.ok();
    publish(&daemon, "in", "x").await;
    let own = forbidden.next().await;
    assert_eq!((own.path.as_str(), &own.json()["user"]), ("/own", &json!("admin")));
}

#[tokio::test]
async fn a_rules_template_replaces_only_its_own_part_and_a_value_stays_in_its_level() {
    let daemon = start(
        "[notify.notifiers.n]
        type = 'publish'
        topic = 'out/{{ payload }}'
        templates = { title = 'common {{ title }}' }
        [notify.rules.r]
        on = 'in/{rest#}'
        title = '{{ rest }}'
        body = 'body'
        url = 'https://example.org/{{ rest }}'
        active = ['n']
        [notify.rules.s]
        on = 'json'
        active = ['n']
        templates.n.json = { said = '{{ payload }}!', n = 1 }",
    )
    .await;
    let mut out = daemon.mqtt("out").subscribed("out/+", 1).await;
    publish(&daemon, "in/a/b", "x/#").await;
    let first = out.receive().await;
    assert_eq!(
        (&*first.topic_name, text(&first).as_str()),
        ("out/x%2F%23", "common a/b\nbody\nhttps://example.org/a%2Fb")
    );
    publish(&daemon, "json", "a\"b").await;
    assert_eq!(text(&out.receive().await), r#"{"n":1,"said":"a\"b!"}"#);
}

#[tokio::test]
async fn a_loop_through_every_recipient_ends_after_two_rounds() {
    let daemon = start("notify.notifiers.n = { type = 'publish', topic = 'in/{{ user }}' }\nnotify.rules.r = { on = 'in/#', to = ['role:member'], active = ['n'] }").await;
    for name in ["a", "b", "c"] {
        daemon.add_user(name, "member").await;
    }
    publish(&daemon, "in", "x").await;
    eventually("the end", async || daemon.get("notify/rules").await["items"][0]["faults"] == 9).await;
    assert_eq!(daemon.count("SELECT count(*) FROM notify_deliveries").await, 12);
}

#[tokio::test]
async fn one_users_silent_address_holds_no_other_user_up() {
    let (silent, mut working) = (tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap(), Mock::start(1).await);
    let config = with_hook("url = '{{ address }}'").replace("user:admin", "user:{{ payload }}");
    let daemon = start(&format!("{config}notify.allowed_networks = ['127.0.0.1']")).await;
    for (user, address) in [("eve", silent.local_addr().unwrap()), ("bob", working.address)] {
        daemon.add_user(user, "member").await;
        daemon
            .call(
                "PUT",
                &format!("notify/notifiers/hook/address?user={user}"),
                json!({"address": format!("http://{address}")}),
            )
            .await
            .ok();
    }
    daemon.mqtt("p").connect().await.publish_all("in", &[vec!["eve".into(); 300], vec!["bob".into()]].concat()).await;
    assert_eq!(working.next().await.json()["user"], "bob");
    assert_eq!(daemon.count("SELECT count(*) FROM notify_deliveries WHERE attempts > 0 AND state = 0").await, 0);
}
