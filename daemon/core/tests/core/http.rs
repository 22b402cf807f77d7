use messaging_testkit::{Answer, Embedded, Events};
use serde_json::json;

const OPEN: &str = "[roles.anonymous]\nlisteners = '127.0.0.1:0'\npublish = ['#']\nsubscribe = ['#']";

#[tokio::test]
async fn a_stream_gets_text_bytes_and_content_types() {
    let daemon = Embedded::start(&[], "").await;
    let path = format!("subscribe?filter=a/+/c&filter=a/%23&access_token={}", daemon.admin_token);
    let mut events = Events::of(daemon.request("GET", &path)).await;
    daemon.call("POST", "publish/other", "x").await.ok();
    daemon.call("POST", "publish/a/b%20%C3%BC/c", "two\n\nlines").await.ok();
    Answer::to(daemon.request("POST", "publish/a").bearer_auth(&daemon.admin_token).body(vec![0xff, 0])).await.ok();
    daemon.call("POST", "publish/a", json!({"n": 1})).await.ok();
    assert_eq!(events.data().await, json!({"topic": "a/b ü/c", "payload": "two\n\nlines"}));
    assert_eq!(events.data().await, json!({"topic": "a", "payload_base64": "/wA="}));
    assert_eq!(events.data().await, json!({"topic": "a", "payload": "{\"n\":1}", "content_type": "application/json"}));
}

#[tokio::test]
async fn retained_messages_are_replayed_listed_and_cleared() {
    let daemon = Embedded::start(&[], "[roles.keeper]\nmanage = ['a/b/#']").await;
    for topic in ["a", "a/b", "a/b/c", "a-b", "ab", "/a"] {
        daemon.call("POST", &format!("publish/{topic}?retain=true"), topic).await.ok();
    }
    let daemon = daemon.restart("[roles.keeper]\nmanage = ['a/b/#']").await;
    let mut events = daemon.events(&daemon.admin_token, "subscribe?filter=a/%23&retained=true").await;
    for topic in ["a", "a/b", "a/b/c"] {
        assert_eq!(events.data().await, json!({"topic": topic, "payload": topic, "retained": true}));
    }
    let page = daemon.get("retained?filter=%23&limit=4").await;
    assert_eq!(page["next"], "a/b");
    assert_eq!(daemon.get("retained?filter=%23&after=a/b").await["items"].as_array().unwrap().len(), 2);

    let keeper = daemon.add_user("keeper", "keeper").await;
    daemon.call_as(&keeper, "DELETE", "retained?filter=ab", ()).await.refused(403, "may not manage");
    assert_eq!(daemon.call_as(&keeper, "DELETE", "retained?filter=%23", ()).await.ok()["cleared"], 2);
    daemon.call("POST", "publish/a?retain=true", "").await.ok();
    assert_eq!(daemon.get("status").await["retained_messages"], 3);
}

#[tokio::test]
async fn an_idempotency_key_publishes_once_even_across_a_restart() {
    let daemon = Embedded::start(&[], "").await;
    let post = async |daemon: &Embedded, body: &'static str| {
        let request = daemon.request("POST", "publish/a").bearer_auth(&daemon.admin_token);
        Answer::to(request.header("Idempotency-Key", "k").body(body)).await
    };
    let mut events = daemon.events(&daemon.admin_token, "subscribe?filter=a").await;
    let (first, second) = tokio::join!(post(&daemon, "x"), post(&daemon, "x"));
    assert_eq!(first.body, second.ok());
    post(&daemon, "y").await.refused(409, "different request");
    daemon.call("POST", "publish/a", "end").await.ok();
    assert_eq!([&events.data().await["payload"], &events.data().await["payload"]], ["x", "end"]);
    assert_eq!(post(&daemon.restart("").await, "x").await.ok(), first.body);
}

#[tokio::test]
async fn bad_requests_are_problems_that_name_the_cause() {
    let daemon = Embedded::start(&[], "http.max_body_size = '1KiB'").await;
    daemon.call("POST", "publish/a/+", "").await.refused(400, "wildcards");
    daemon.call("POST", "publish/a%0Ab", "").await.refused(400, "control characters");
    daemon.call("POST", "publish/a?retain=maybe", "").await.refused(400, "retain");
    daemon.call("POST", "publish/a?retian=true", "").await.refused(400, "retian");
    daemon.call("POST", "publish/$SYS/broker/uptime", "").await.refused(403, "no module");
    for size in [1025, 200_000, 20_000_000, 200_000] {
        daemon.call("POST", "publish/a", "x".repeat(size)).await.refused(413, "http.max_body_size");
    }
    daemon.call("POST", &format!("publish/{}?retain=true", "a".repeat(2049)), "x").await.refused(400, "2048 bytes");
    daemon.call("GET", "subscribe", ()).await.refused(400, "filter");
    daemon.call("GET", "subscribe?filter=a/%23/b", ()).await.refused(400, "last level");
    daemon.call("GET", "users?limit=0", ()).await.refused(400, "limit");
    daemon.call("PUT", "users/a", "{").await.refused(400, "JSON");
    daemon.call("PUT", "users/a", json!({"role": "device"})).await.refused(400, "unknown field `role`");
    daemon.call("GET", "nothing", ()).await.refused(404, "no route");
    daemon.call("GET", "publish/a", ()).await.refused(405, "GET");
    Answer::to(daemon.request("POST", "publish/a")).await.refused(401, "login is required");
    daemon.call_as("mdt_wrong", "POST", "publish/a", "").await.refused(401, "wrong");
}

#[tokio::test]
async fn pages_on_other_origins_are_kept_out() {
    let daemon =
        Embedded::start_alone(&[], &format!("http.allowed_origins = ['https://App.example.org/']\n{OPEN}")).await;
    let from = |origin: &str| daemon.request("POST", "publish/a").header("Origin", origin);
    for origin in ["https://evil.example", "null", "http://127.0.0.1:1", "http://app.example.org"] {
        Answer::to(from(origin)).await.refused(403, "http.allowed_origins");
    }
    Answer::to(from(&format!("http://{}", daemon.address("http")))).await.ok();
    let allowed = from("https://app.example.org").send().await.unwrap();
    assert_eq!(allowed.status(), 200);
    assert_eq!(allowed.headers()["access-control-allow-origin"], "https://app.example.org");

    // A site whose name was pointed at this address is our origin to the browser.
    let rebound = || from("http://evil.example:8080").header("Host", "evil.example:8080");
    Answer::to(rebound()).await.refused(401, "login is required");
    Answer::to(rebound().bearer_auth(&daemon.admin_token)).await.ok();
}

#[tokio::test]
async fn a_stream_that_is_not_read_is_cut_off_with_the_reason() {
    let daemon = Embedded::start(&[], "limits.reader_buffer = '1MiB'").await;
    let mut events = daemon.events(&daemon.admin_token, "subscribe?filter=a").await;
    for _ in 0..200 {
        daemon.call("POST", "publish/a", "x".repeat(100_000)).await.ok();
    }
    let mut last = None;
    while let Some(event) = events.next().await {
        last = Some(event);
    }
    let (name, data) = last.unwrap();
    assert!(name == "error" && data["detail"].as_str().unwrap().contains("limits.reader_buffer"));
}

#[tokio::test]
async fn health_and_the_api_document_need_no_login() {
    let daemon = Embedded::start(&[], "").await;
    for path in ["/healthz", "/readyz"] {
        assert_eq!(Answer::to(daemon.request("GET", path)).await.ok()["status"], "ok");
    }
    let document = Answer::to(daemon.request("GET", "openapi.json")).await.ok();
    assert!(document["paths"]["/api/v1/publish/{topic}"]["post"]["responses"]["default"].is_object());
    for reference in document.to_string().split("\"#/components/schemas/").skip(1) {
        let name = reference.split('"').next().unwrap();
        assert!(document["components"]["schemas"][name].is_object(), "{name} is not defined");
    }
}
