//! Every way in for a stored message, and every place where one is kept. The messages are numbers.

use messaging_testkit::jobs::items;
use messaging_testkit::mqtt::*;
use messaging_testkit::{Target, patiently};
use serde_json::{Value, json};
use std::collections::HashMap;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

pub const CONFIG: &str = "
queue.line.listen = '127.0.0.1:0'
queue.sqs.listen = '127.0.0.1:0'
notify.ntfy.listen = '127.0.0.1:0'
queue.mailbox_limit = 1000000
queue.queues = { jobs = {}, sqs = {}, fed = { from = ['all'] } }
notify.rules.all = { on = 'all', to = ['user:admin'], active = ['inbox'], title = '{{ payload }}' }
roles.anonymous = { listeners = ['127.0.0.1:0'], publish = ['$queue/sqs'] }
";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Way {
    /// To a session, a queue and a rule at once.
    MqttQos1,
    MqttQos2,
    Http,
    /// With an idempotency key.
    Job,
    Sqs,
    Line,
    Post,
    Chat,
    Ntfy,
    Feed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    Session(&'static str),
    Queue(&'static str),
    Mailbox,
    Inbox,
    Posts,
    Room,
    Cache,
    Statuses,
}

pub const WAYS: [(Way, &[Place]); 10] = [
    (Way::MqttQos1, &[Place::Session("all"), Place::Queue("fed"), Place::Inbox]),
    (Way::MqttQos2, &[Place::Session("once")]),
    (Way::Http, &[Place::Session("http")]),
    (Way::Job, &[Place::Queue("jobs")]),
    (Way::Sqs, &[Place::Queue("sqs")]),
    (Way::Line, &[Place::Mailbox]),
    (Way::Post, &[Place::Posts]),
    (Way::Chat, &[Place::Room]),
    (Way::Ntfy, &[Place::Cache]),
    (Way::Feed, &[Place::Statuses]),
];

pub async fn prepare(daemon: &Target) {
    for topic in ["all", "once", "http"] {
        daemon.mqtt(topic).stored().subscribed(topic, 1).await.disconnect().await;
    }
    daemon.call("PUT", "topics/posts", ()).await.ok();
    daemon.call("PUT", "chat/rooms/room", json!({"history": "all"})).await.ok();
    let follower = daemon.add_user("follower", "member").await;
    daemon.call_as(&follower, "POST", "feed/events", json!({"type": "follow", "to": "admin"})).await.ok();
}

/// A sender that is logged in.
pub struct Sender {
    daemon: Target,
    way: Way,
    mqtt: Option<Client>,
    line: Option<BufReader<TcpStream>>,
}

impl Sender {
    pub async fn new(daemon: &Target, way: Way) -> Self {
        let mut sender = Sender { daemon: daemon.clone(), way, mqtt: None, line: None };
        match way {
            Way::MqttQos1 | Way::MqttQos2 => sender.mqtt = Some(daemon.mqtt(&format!("{way:?}")).connect().await),
            Way::Line => {
                sender.line = Some(BufReader::new(TcpStream::connect(daemon.address("queue.line")).await.unwrap()));
                assert!(sender.say(&format!("AUTH\nadmin\n{}\n", daemon.admin_token)).await);
            }
            _ => (),
        }
        sender
    }

    /// Returns whether it was acknowledged.
    pub async fn send(&mut self, number: u64) -> bool {
        let (daemon, text) = (&self.daemon, number.to_string());
        let post = |path, body: Value| daemon.request("POST", path).bearer_auth(&daemon.admin_token).json(&body);
        let request = match self.way {
            Way::MqttQos1 => return self.publish(message("all", text, 1)).await,
            Way::MqttQos2 => return self.publish(message("once", text, 2)).await,
            Way::Line => return self.say(&format!("PUSH\n{text}\nadmin\n")).await,
            Way::Http => post("publish/http", number.into()),
            Way::Job => post("queues/jobs/jobs", json!({"body": text, "idempotency_key": text})),
            Way::Post => post("topics/posts/posts", json!({"text": text})),
            Way::Chat => post("chat/rooms/room/messages", json!({"text": text})),
            Way::Feed => post("feed/events", json!({"type": "status", "text": text})),
            Way::Ntfy => daemon.request_to("notify.ntfy", "POST", "/cache").bearer_auth(&daemon.admin_token).body(text),
            Way::Sqs => {
                let request =
                    daemon.request_to("queue.sqs", "POST", "/").header("x-amz-target", "AmazonSQS.SendMessage");
                let body = json!({"QueueUrl": "http://localhost/000000000000/sqs", "MessageBody": text});
                request.header("content-type", "application/x-amz-json-1.0").body(body.to_string())
            }
        };
        patiently("an answer", request.send()).await.is_ok_and(|answer| answer.status().is_success())
    }

    async fn publish(&mut self, message: Publish) -> bool {
        let client = self.mqtt.as_mut().unwrap();
        client.send(message).await;
        match client.next().await {
            Some(Packet::Puback(answer)) => answer.reason_code as u8 == 0,
            Some(Packet::Pubrec(answer)) if answer.reason_code as u8 == 0 => {
                client.send(Pubrel::new_success(answer.pid)).await;
                client.next().await;
                true
            }
            _ => false,
        }
    }

    async fn say(&mut self, request: &str) -> bool {
        let (socket, mut answer) = (self.line.as_mut().unwrap(), String::new());
        let _ = socket.write_all(request.as_bytes()).await;
        let _ = patiently("a line", socket.read_line(&mut answer)).await;
        answer.starts_with("OK")
    }
}

/// Takes out of each place, or reads past, what has come since the last time.
#[derive(Default)]
pub struct Collector(HashMap<Place, Value>);

impl Collector {
    pub async fn collect(&mut self, daemon: &Target, place: Place) -> Vec<u64> {
        let mut numbers = Vec::new();
        loop {
            let texts = self.next_texts(daemon, place).await;
            if texts.is_empty() {
                return numbers;
            }
            numbers.extend(texts.iter().map(|text| text.parse::<u64>().unwrap()));
        }
    }

    async fn next_texts(&mut self, daemon: &Target, place: Place) -> Vec<String> {
        let after = self.0.entry(place).or_insert(0.into());
        let (entries, field) = match place {
            Place::Session(name) => {
                let count = daemon.get(&format!("mqtt/sessions/{name}")).await["backlog"].as_u64().unwrap();
                if count == 0 {
                    return Vec::new();
                }
                let mut client = daemon.mqtt(name).stored().connect().await;
                let texts = client.receive_texts(count as usize).await;
                client.disconnect().await;
                return texts;
            }
            Place::Queue(_) | Place::Mailbox => {
                let queue = if let Place::Queue(name) = place { daemon.queue(name) } else { daemon.mailbox("admin") };
                let jobs = queue.take(1000).await;
                if !jobs.is_empty() {
                    queue.ack(&jobs).await;
                }
                (jobs, "body")
            }
            Place::Inbox => {
                let (mut entries, mut path) = (Vec::new(), Some("notify/inbox?limit=1000".to_owned()));
                while let Some(next) = path {
                    let page = daemon.get(&next).await;
                    path = page["next"].as_str().map(|after| format!("notify/inbox?limit=1000&after={after}"));
                    entries.extend(items(page));
                }
                if let Some(newest) = entries.first() {
                    daemon.call("POST", "notify/inbox/dismiss", json!({"through": newest["id"]})).await.ok();
                }
                (entries.into_iter().rev().collect(), "title")
            }
            Place::Posts => (items(daemon.get(&format!("topics/posts/posts?limit=1000&after={after}")).await), "text"),
            Place::Room => {
                (items(daemon.get(&format!("chat/rooms/room/messages?limit=1000&after={after}")).await), "text")
            }
            Place::Statuses => {
                (items(daemon.get(&format!("feed/timeline?user=follower&limit=1000&after={after}")).await), "text")
            }
            Place::Cache => {
                let path = format!("/cache/json?poll=1&since={}", after.as_str().unwrap_or("all"));
                let answer =
                    daemon.request_to("notify.ntfy", "GET", &path).bearer_auth(&daemon.admin_token).send().await;
                let lines = answer.unwrap().text().await.unwrap();
                (lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect(), "message")
            }
        };
        entries.last().inspect(|last| *after = last["id"].clone());
        entries.iter().map(|entry| entry[field].as_str().unwrap().into()).collect()
    }
}
