//! Every operation of every protocol, on what belongs to `ana`, by those who must not.

use crate::binary;
use messaging_testkit::mqtt::*;
use messaging_testkit::{Process, Target, patiently};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const SECRET: &str = "the-secret-text";
const CONFIG: &str = "
queue.line.listen = '127.0.0.1:0'
queue.sqs.listen = '127.0.0.1:0'
notify.ntfy.listen = '127.0.0.1:0'
queue.queues.ana = {}
notify.notifiers.ana = { type = 'webhook', url = '{{ address }}' }
notify.rules.ana = { on = 'users/ana/#', to = ['user:ana', 'subscribers'], active = ['inbox'], body = '{{ payload }}' }
roles.anonymous = { listeners = ['127.0.0.1:0'], publish = ['open'], subscribe = ['open'] }
[roles.own]
publish = ['users/{user}/#', 'clients/{client}/#', '$chat/+', '$queue/{user}', '$posts/{user}', '$feed/{user}', '$ntfy/{user}', '$mailbox/{user}']
subscribe = ['users/{user}/#', 'clients/{client}/#', '$chat/+', '$queue/{user}', '$posts/{user}', '$feed/{user}', '$ntfy/{user}', '$mailbox/{user}', '$inbox/{user}', '$events/#']
";
const TOPICS: [&str; 8] =
    ["users/ana/x", "clients/ana/x", "$chat/ana", "$queue/ana", "$posts/ana", "$feed/ana", "$ntfy/ana", "$mailbox/ana"];
/// They need no login, or their URL is the secret.
const PUBLIC: [&str; 5] = ["/healthz", "/readyz", "POST session", "notify/unsubscribe/{token}", "chat/hooks/{secret}"];
/// Anybody may ask, and is told only of what is theirs.
const FILTERED: [&str; 6] = ["GET me", "GET me/rights", "GET queues", "GET topics", "GET mailboxes", "GET chat/rooms"];

struct Scene {
    daemon: Process,
    /// Each one's name and token. The first has no login.
    strangers: [(&'static str, String); 3],
    /// By the start of a path: the id of something of ana's there.
    ids: [(&'static str, Value); 4],
}

async fn scene() -> Scene {
    let daemon = Process::start(binary(), CONFIG).await;
    let (ana, wrong) = (daemon.add_user("ana", "own").await, daemon.add_user("mallory", "own").await);
    let revoked = daemon.call("POST", "users/ana/tokens", ()).await.ok();
    daemon.call("DELETE", &format!("tokens/{}", revoked["id"]), ()).await.ok();
    let as_ana = async |method: &str, path: &str, body: Value| daemon.call_as(&ana, method, path, body).await.ok();
    as_ana("PUT", "chat/rooms/ana", json!({"private": true})).await;
    as_ana("PUT", "topics/ana", Value::Null).await;
    as_ana("PUT", "topics/ana/subscriptions/ana", json!({})).await;
    let ids = [
        (
            "chat/rooms/{room}/messages",
            as_ana("POST", "chat/rooms/ana/messages", json!({"text": SECRET})).await["id"].take(),
        ),
        (
            "chat/rooms/{room}/webhooks",
            as_ana("POST", "chat/rooms/ana/webhooks", json!({"name": "h"})).await["id"].take(),
        ),
        ("feed", as_ana("POST", "feed/events", json!({"type": "status", "text": SECRET})).await["id"].take()),
        ("tokens", daemon.get("users/ana/tokens").await["items"][0]["id"].take()),
    ];
    daemon.mqtt("ana").token(&ana).stored().subscribed("users/ana/#", 1).await.disconnect().await;
    publish_secrets(&daemon).await;
    let strangers = [("", String::new()), ("mallory", wrong), ("ana", revoked["token"].as_str().unwrap().into())];
    Scene { daemon, strangers, ids }
}

async fn publish_secrets(daemon: &Target) {
    let mut admin = daemon.mqtt("admin").connect().await;
    for topic in TOPICS {
        admin.publish(Publish { retain: !topic.starts_with('$'), ..message(topic, SECRET, 1) }).await;
    }
}

/// All that strangers could have changed.
async fn state(daemon: &Target) -> Vec<Value> {
    let paths =
        ["users", "tokens", "retained?filter=%23", "queues/ana/jobs", "mailboxes/ana/messages", "topics/ana/posts"];
    let more = ["chat/rooms/ana/messages", "feed/statuses?user=ana", "notify/inbox?user=ana", "mqtt/sessions?user=ana"];
    let mut state = Vec::new();
    for path in paths.into_iter().chain(more) {
        state.push(daemon.get(path).await);
    }
    state
}

fn body_for(operation: &str) -> Value {
    match operation.rsplit('/').next().unwrap() {
        "ack" if operation.contains("subscriptions") => json!({"id": 1}),
        "ack" | "extend" | "release" => json!({"receipts": []}),
        "jobs" | "messages" if !operation.contains("chat") => json!({"body": "x"}),
        "messages" | "{id}" | "posts" => json!({"text": "x"}),
        "events" => json!({"type": "status", "text": "x"}),
        "webhooks" => json!({"name": "x"}),
        "dismiss" | "read" if operation.contains("inbox") => json!({"through": i64::MAX}),
        "address" => json!({"address": "https://example.org"}),
        "quiet-hours" => json!({"from": "22:00", "to": "07:00", "time_zone": "UTC"}),
        "links" => json!({"user": "ana"}),
        _ if operation.contains("import") => json!([]),
        _ => json!({}),
    }
}

#[tokio::test]
async fn every_http_operation_refuses_them() {
    let Scene { daemon, strangers, ids } = scene().await;
    let (before, mut requests) = (state(&daemon).await, Vec::new());
    for (path, methods) in daemon.get("openapi.json").await["paths"].as_object().unwrap() {
        let path = path.trim_start_matches("/api/v1/");
        for (method, description) in methods.as_object().unwrap() {
            let (method, takes) = (method.to_uppercase(), |name: &str| {
                description.to_string().contains(&format!(r#""name":"{name}","in":"query""#))
            });
            let (operation, id) = (format!("{method} {path}"), ids.iter().find(|(start, _)| path.starts_with(start)));
            let fill = |part: &str| match part {
                "{id}" => id.unwrap().1.to_string(),
                "{topic}" => TOPICS[0].into(),
                _ => if part.starts_with('{') { "ana" } else { part }.into(),
            };
            let query = [("user", "ana"), ("filter", "users/ana/%23"), ("topic", TOPICS[0])].into_iter();
            let query = query
                .filter(|(name, _)| takes(name) && !path.contains("{topic}"))
                .map(|(name, value)| format!("{name}={value}&"));
            let url = format!("{}?{}", Vec::from_iter(path.split('/').map(fill)).join("/"), String::from_iter(query));
            if !PUBLIC.iter().any(|public| operation.ends_with(public)) {
                requests.push((operation, method, url));
            }
        }
    }
    assert!(requests.len() > 90, "{}", requests.len());
    let send = async |token: &str, (operation, method, url): &(String, String, String)| {
        let request = daemon.request(method, url).json(&body_for(operation));
        patiently(operation, if token.is_empty() { request } else { request.bearer_auth(token) }.send()).await.unwrap()
    };
    for ((name, token), request) in strangers.iter().flat_map(|who| requests.iter().map(move |request| (who, request)))
    {
        let (answer, operation) = (send(token, request).await, request.0.as_str());
        let (status, is_filtered) = (answer.status().as_u16(), FILTERED.contains(&operation) && *name != "ana");
        assert!([401, 403, 404].contains(&status) || is_filtered, "{operation} by {name:?}: {status}");
        let text = answer.text().await.unwrap();
        assert!(
            !text.contains(SECRET) && (status != 200 || operation.contains(" me") || !text.contains(r#""ana""#)),
            "{operation}: {text}"
        );
    }
    assert_eq!(state(&daemon).await, before);

    // So it was for want of the right that they were refused. What deletes comes last, the largest thing at the very end.
    daemon.call("PUT", "topics/ana/subscriptions/ana", json!({})).await.ok();
    requests.sort_by_key(|(operation, method, _)| {
        (method == "DELETE", operation.ends_with("users/{name}"), -(operation.len() as i64))
    });
    let mut refused = Vec::new();
    for request in requests.iter().filter(|request| request.0 != "DELETE session") {
        let status = send(&daemon.admin_token, request).await.status().as_u16();
        let lacks_subject = ["mqtt/clients/", "/members/"].iter().any(|path| request.0.contains(path));
        if !(status < 300 || status == 409 || lacks_subject) {
            refused.push((request.0.as_str(), status));
        }
    }
    assert_eq!(refused, [("PATCH chat/rooms/{room}/messages/{id}", 403)], "only its author edits a message");
}

#[tokio::test]
async fn mqtt_lets_them_neither_write_nor_read_by_any_detour() {
    let Scene { daemon, strangers: [anonymous, wrong, revoked], .. } = scene().await;
    assert_eq!(daemon.mqtt("ana").token(&revoked.1).code().await, 0x86);
    for name in ["ana/x", "+", "#", "*"] {
        let path = format!("users/{}", name.replace('/', "%2F").replace('#', "%23"));
        daemon.call("PUT", &path, json!({"roles": ["own"]})).await.refused(400, "must not contain");
    }
    let (before, mut readers) = (state(&daemon).await, Vec::new());
    // `clients/ana/#` is for whoever has that client id, so only one that stands for more is tried there.
    let tries = ["+", "#", "ana/x", "ana/#"].map(|id| (&wrong.1, id)).into_iter().chain([(&anonymous.1, "ana")]);
    for (token, client_id) in tries {
        let connector = daemon.mqtt(client_id).token(token).stored();
        let mut client = connector.connect().await;
        assert!(!client.session_present);
        for topic in TOPICS.into_iter().chain(["$inbox/ana", "$relay/1", "$events/x", "$SYS/x"]) {
            let mut aliased = message(topic, "x", 1);
            aliased.properties.topic_alias = Some(1);

            for attempt in [message(topic, "x", 1), message(topic, "x", 2), retained(topic, "", 1), aliased] {
                assert!(client.try_publish(attempt).await >= 0x80, "{client_id} to {topic}");
            }
            // By the alias alone, at QoS 1.
            client.send_bytes(&frame(0x32, &[&string(""), &[0, 1, 3, 0x23, 0, 1], b"x"])).await;
            assert!(matches!(client.next().await, Some(Packet::Puback(answer)) if answer.reason_code as u8 >= 0x80));
            client.send(message(topic, "x", 0)).await;
            let (dying, _) = daemon.mqtt("dying").token(token).will(topic, "x", 0).attempt().await;
            drop(dying);
        }
        let wildcards = [
            "#",
            "+/+/+",
            "users/+/x",
            "clients/#",
            "$chat/+",
            "$posts/#",
            "$feed/+",
            "$ntfy/#",
            "$inbox/#",
            "$events/#",
        ];
        for filter in TOPICS.into_iter().chain(["$inbox/ana"]).chain(wildcards) {
            for filter in [filter.to_owned(), format!("$share/g/{filter}")] {
                let is_granted = client.subscribe(&filter, 1).await < 0x80;
                assert!(!is_granted || filter.contains(['+', '#']), "{client_id} to {filter}");
            }
        }
        readers.push(client);
    }
    assert_eq!(state(&daemon).await, before);
    publish_secrets(&daemon).await;
    for mut reader in readers {
        let mut messages = reader.pending().await;
        messages.retain(|message| !message.topic_name.starts_with("$events/mqtt/"));
        assert_eq!(messages, []);
    }
}

#[tokio::test]
async fn the_line_protocol_ntfy_and_sqs_refuse_them() {
    let Scene { daemon, strangers, .. } = scene().await;
    let before = state(&daemon).await;
    for (name, token) in &strangers {
        let login = if name.is_empty() { String::new() } else { format!("AUTH\n{name}\n{token}\n") };
        let verbs =
            ["ADD_TOPIC\nana", "ADD_POST\nana\nx\n1", "GET_POSTS\nana", "SUBSCRIBE\nana", "PUSH\nx\nana", "POP\nana"];
        for verb in verbs.into_iter().chain(["PUSH\nx\n$queue/ana", "POP\n$queue/ana"]) {
            let (mut socket, mut answer) =
                (tokio::net::TcpStream::connect(daemon.address("queue.line")).await.unwrap(), String::new());
            socket.write_all(format!("{login}{verb}\nQUIT\n").as_bytes()).await.unwrap();
            patiently("the answers", socket.read_to_string(&mut answer)).await.unwrap();
            assert!(
                answer.trim_start_matches("OK\n").starts_with("ERR") && !answer.contains(SECRET),
                "{name:?} {verb:?}: {answer}"
            );
        }
        let reads =
            ["json?poll=1", "sse", "raw?poll=1", "ws", "auth", "publish?m=x"].map(|end| ("GET", format!("/ana/{end}")));
        let others = [
            ("POST", "/ana"),
            ("PUT", "/ana/s"),
            ("PUT", "/ana/s/clear"),
            ("DELETE", "/ana/s"),
            ("POST", "/"),
            ("GET", "/mallory,ana/json?poll=1"),
        ];
        for (method, path) in reads.into_iter().chain(others.map(|(method, path)| (method, path.into()))) {
            let request = daemon.request_to("notify.ntfy", method, &path).body(r#"{"topic": "ana"}"#);
            let status =
                if name.is_empty() { request } else { request.bearer_auth(token) }.send().await.unwrap().status();
            assert!([401, 403].contains(&status.as_u16()), "{name:?} {method} {path}: {status}");
        }
    }
    // With keys it is tried in tests/clients/test_sqs.py, where boto3 signs.
    let url = "http://localhost/000000000000/ana";
    let fields = json!({
        "QueueUrl": url, "QueueName": "ana", "MessageBody": "x", "ReceiptHandle": "1.1", "VisibilityTimeout": 1, "Attributes": {},
        "Entries": [{"Id": "a", "MessageBody": "x", "ReceiptHandle": "1.1", "VisibilityTimeout": 1}], "Tags": {}, "TagKeys": [],
        "SourceArn": "arn:aws:sqs:us-east-1:000000000000:ana",
    });
    let actions = "CreateQueue DeleteQueue PurgeQueue GetQueueUrl GetQueueAttributes SetQueueAttributes SendMessage SendMessageBatch \
        ReceiveMessage DeleteMessage DeleteMessageBatch ChangeMessageVisibility ChangeMessageVisibilityBatch TagQueue UntagQueue \
        ListQueueTags ListDeadLetterSourceQueues StartMessageMoveTask ListMessageMoveTasks";
    for action in actions.split_whitespace() {
        let request = daemon.request_to("queue.sqs", "POST", "/").header("x-amz-target", format!("AmazonSQS.{action}"));
        let answer =
            request.header("content-type", "application/x-amz-json-1.0").body(fields.to_string()).send().await.unwrap();
        let (status, text) = (answer.status().as_u16(), answer.text().await.unwrap());
        assert!(status == 403 && text.contains("may not"), "{action}: {status} {text}");
    }
    assert_eq!(state(&daemon).await, before);
}
