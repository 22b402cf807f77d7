use crate::{publish, start, texts, wait_for_titles};
use futures_util::StreamExt;
use messaging_testkit::mqtt::{message, numbers, text};
use messaging_testkit::{Answer, Events, Mock, Target, eventually};
use reqwest::RequestBuilder;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

const NTFY: &str = "notify.ntfy.listen = '127.0.0.1:0'\n";

fn request(daemon: &Target, method: &str, path: &str) -> RequestBuilder {
    daemon.request_to("notify.ntfy", method, path).bearer_auth(&daemon.admin_token)
}

async fn poll(request: RequestBuilder) -> Value {
    request
        .send()
        .await
        .unwrap()
        .error_for_status()
        .unwrap()
        .text()
        .await
        .unwrap()
        .lines()
        .map(|line| line.parse::<Value>().unwrap())
        .collect()
}

#[tokio::test]
async fn a_transport_priority_header_is_ignored_and_the_query_applies() {
    let daemon = start(NTFY).await;
    let with_header = |method, path| request(&daemon, method, path).header("Priority", "u=3, i");
    assert_eq!(Answer::to(with_header("POST", "/t").body("plain")).await.ok()["priority"], json!(null));
    assert_eq!(Answer::to(with_header("POST", "/t?priority=5").body("urgent")).await.ok()["priority"], 5);
    assert_eq!(texts(&poll(with_header("GET", "/t/json?poll=1")).await, "message"), ["plain", "urgent"]);
    assert_eq!(texts(&poll(with_header("GET", "/t/json?poll=1&priority=5")).await, "message"), ["urgent"]);
}

#[tokio::test]
async fn topics_are_on_the_bus_both_ways_and_rules_hear_and_feed_them() {
    let rules = "notify.notifiers.phone = { type = 'ntfy', topic = '{{ user }}' }
        notify.rules.out = { on = 'in', to = ['user:ana'], title = 'Leak', body = '{{ payload }}', priority = 'urgent', tags = ['drop'], active = ['phone'] }
        notify.rules.heard = { on = '$ntfy/t', to = ['user:admin'], title = '{{ payload.message }}', active = ['inbox'] }";
    let daemon = start(&format!("{NTFY}{rules}")).await;
    let ana = daemon.add_user("ana", "member").await;
    let (session, mut stream) = (daemon.mqtt("s").stored(), Events::of(request(&daemon, "GET", "/t/sse")).await);
    session.subscribed("$ntfy/t", 1).await.disconnect().await;
    Answer::to(request(&daemon, "PUT", "/t").body("by HTTP")).await.ok();
    let mut client = session.connect().await;
    assert!(text(&client.receive().await).contains(r#""message":"by HTTP""#));
    Answer::to(request(&daemon, "DELETE", "/t/old")).await.ok();
    let mut publisher = daemon.mqtt("p").connect().await;
    publisher.publish(message("$ntfy/t", "by MQTT", 1)).await;
    assert_ne!(publisher.try_publish(message("$ntfy/a.b", "x", 1)).await, 0);
    assert_eq!(stream.next().await.unwrap().0, "open");
    let events = [stream.data().await, stream.data().await, stream.data().await];
    assert_eq!(texts(&events.into(), "message"), ["by HTTP", "", "by MQTT"]);
    assert_eq!(daemon.get("notify/rules").await["items"][0]["faults"], 0);
    wait_for_titles(&daemon, "admin", &["by HTTP", "by MQTT"]).await;

    let as_ana = |path| daemon.request_to("notify.ntfy", "GET", path).bearer_auth(&ana);
    assert_eq!(Answer::to(as_ana("/ana,t/json")).await.body["code"], 40301);
    let mut own = Events::of(as_ana("/ana/sse")).await;
    publish(&daemon, "in", "x".repeat(5000)).await;
    let (_, alert) = (own.data().await, own.data().await);
    assert_eq!(
        [&alert["title"], &alert["priority"], &alert["tags"], &alert["attachment"]],
        [&json!("Leak"), &json!(5), &json!(["drop"]), &json!(null)]
    );
    daemon.call("DELETE", "users/ana", ()).await.ok();
    assert!(own.next().await.is_none());
}

#[tokio::test]
async fn a_websocket_that_falls_behind_misses_nothing_and_keeps_the_order() {
    let daemon = start(NTFY).await;
    let url = format!("ws://{}/a,b/ws?access_token={}", daemon.address("notify.ntfy"), daemon.admin_token);
    let (socket, _) = tokio_tungstenite::connect_async(url).await.unwrap();
    let sent = Vec::from_iter(numbers(0..3000).into_iter().map(|number| format!("{number:x<3000}")));
    let messages =
        sent.iter().zip(["$ntfy/a", "$ntfy/b"].into_iter().cycle()).map(|(text, topic)| message(topic, text, 1));
    daemon.mqtt("p").connect().await.publish_many(messages).await;
    let frames = socket.map(|frame| frame.unwrap().into_text().unwrap().parse::<Value>().unwrap());
    let received: Vec<_> =
        frames.filter(|it| std::future::ready(it["event"] == "message")).take(sent.len()).collect().await;
    assert!(texts(&received.into(), "message") == sent);
}

#[tokio::test]
async fn a_scheduled_message_survives_a_restart_wakes_iphones_and_expires() {
    let mut upstream = Mock::start(1).await;
    let config =
        format!("{NTFY}notify.ntfy.base_url = 'https://ntfy.example.org'\nnotify.ntfy.upstream = '{}'", upstream.url());
    let daemon = start(&config).await;
    let later = Answer::to(request(&daemon, "POST", "/t?in=1h&f=a.html").body("<script>")).await.ok();
    assert_eq!(poll(request(&daemon, "GET", "/t/json?poll=1")).await, json!([]));
    daemon.execute("UPDATE ntfy_scheduled SET due_at = 0").await;
    let daemon = daemon.restart(&config).await;
    let woken = upstream.next().await;
    assert_eq!(woken.path, format!("/{}", hex::encode(Sha256::digest("https://ntfy.example.org/t"))));
    assert_eq!((woken.headers["x-poll-id"].to_str().ok(), woken.body.len()), (later["id"].as_str(), 0));
    assert_eq!(poll(request(&daemon, "GET", "/t/json?poll=1")).await, json!([later]));

    let path = later["attachment"]["url"].as_str().unwrap().strip_prefix("https://ntfy.example.org").unwrap();
    let file = daemon.request_to("notify.ntfy", "GET", path).send().await.unwrap();
    assert_eq!(file.headers()["content-type"], "text/plain; charset=utf-8");
    assert_eq!(file.text().await.unwrap(), "<script>");
    daemon.execute("UPDATE ntfy_messages SET expires_at = 1; UPDATE ntfy_files SET expires_at = 1").await;
    assert_eq!(poll(request(&daemon, "GET", "/t/json?poll=1")).await, json!([]));
    assert_eq!(Answer::to(request(&daemon, "GET", path)).await.status, 404);
    let daemon = daemon.restart(&config).await;
    eventually("the deletion", async || {
        daemon.count("SELECT (SELECT count(*) FROM ntfy_messages) + (SELECT count(*) FROM ntfy_files)").await == 0
    })
    .await;
}
