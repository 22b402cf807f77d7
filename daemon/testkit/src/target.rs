//! A running daemon, seen from outside.

use crate::mqtt::Connector;
use crate::patiently;
use messaging_core::config::Address;
use messaging_core::data_dir;
use reqwest::{Client, Method, RequestBuilder, Response};
use serde_json::{Value, json};
use std::collections::HashMap;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

#[derive(Clone)]
pub struct Target {
    /// Each listener's address on every node, and whose turn it is.
    listeners: HashMap<String, (Vec<SocketAddr>, Arc<AtomicUsize>)>,
    pub admin_token: String,
    http: Client,
}

/// An HTTP answer.
#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub body: Value,
}

impl Answer {
    pub async fn to(request: RequestBuilder) -> Self {
        let response = patiently("an HTTP answer", request.send()).await.unwrap();
        Answer { status: response.status().as_u16(), body: response.json().await.unwrap_or_default() }
    }

    #[track_caller]
    pub fn ok(self) -> Value {
        assert!((200..300).contains(&self.status), "{self:?}");
        self.body
    }

    /// Asserts a problem with this status whose detail has this text.
    #[track_caller]
    pub fn refused(self, status: u16, cause: &str) {
        let detail = self.body["detail"].as_str().unwrap_or_default();
        assert!(self.status == status && self.body["status"] == status && detail.contains(cause), "{self:?}");
    }
}

impl Target {
    /// `None` until the daemon in this data folder is ready.
    pub(crate) fn at(folder: &Path) -> Option<Self> {
        let read = |name| std::fs::read_to_string(folder.join(name)).ok();
        let listener = |line: &str| {
            line.split_once(' ')
                .map(|(name, at)| (name.to_owned(), (vec![at.parse::<Address>().unwrap().socket], Arc::default())))
        };
        let listeners = read(data_dir::LISTENERS)?.lines().filter_map(listener).collect();
        let http = Client::builder().tls_certs_only([]).no_proxy().build().unwrap();
        Some(Target { listeners, admin_token: read(data_dir::ADMIN_TOKEN)?.trim().into(), http })
    }

    pub(crate) fn balancing(mut nodes: impl Iterator<Item = Target>) -> Self {
        let mut all = nodes.next().unwrap();
        for (name, (addresses, _)) in nodes.flat_map(|node| node.listeners) {
            all.listeners.get_mut(&name).unwrap().0.extend(addresses);
        }
        all
    }

    pub fn address(&self, listener: &str) -> SocketAddr {
        let (addresses, turn) = &self.listeners[listener];
        addresses[turn.fetch_add(1, Ordering::Relaxed) % addresses.len()]
    }

    /// A request without a login. A path that does not start with `/` is under `/api/v1/`.
    pub fn request(&self, method: &str, path: &str) -> RequestBuilder {
        let base = if path.starts_with('/') { "" } else { "/api/v1/" };
        self.request_to("http", method, &format!("{base}{path}"))
    }

    pub fn request_to(&self, listener: &str, method: &str, path: &str) -> RequestBuilder {
        self.http
            .request(Method::from_bytes(method.as_bytes()).unwrap(), format!("http://{}{path}", self.address(listener)))
    }

    /// A string is sent as it is, null as no body, and anything else as JSON.
    pub async fn call_as(&self, token: &str, method: &str, path: &str, body: impl Into<Value>) -> Answer {
        let request = self.request(method, path).bearer_auth(token);
        Answer::to(match body.into() {
            Value::Null => request,
            Value::String(text) => request.body(text),
            body => request.json(&body),
        })
        .await
    }

    /// As the admin.
    pub async fn call(&self, method: &str, path: &str, body: impl Into<Value>) -> Answer {
        self.call_as(&self.admin_token, method, path, body).await
    }

    pub async fn get(&self, path: &str) -> Value {
        self.call("GET", path, ()).await.ok()
    }

    /// Adds a user, and returns a token of theirs.
    pub async fn add_user(&self, name: &str, role: &str) -> String {
        self.call("PUT", &format!("users/{name}"), json!({"roles": [role]})).await.ok();
        self.call("POST", &format!("users/{name}/tokens"), ()).await.ok()["token"].as_str().unwrap().into()
    }

    pub async fn events(&self, token: &str, path: &str) -> Events {
        Events::of(self.request("GET", path).bearer_auth(token)).await
    }

    /// An MQTT 5 client of the admin, with a clean start.
    pub fn mqtt(&self, client_id: &str) -> Connector {
        Connector::new(self.address("mqtt"), client_id).token(&self.admin_token)
    }
}

/// A stream of server-sent events.
pub struct Events {
    response: Response,
    text: Vec<u8>,
    pub last_id: Option<String>,
}

impl Events {
    pub async fn of(request: RequestBuilder) -> Self {
        let response = request.send().await.unwrap();
        assert_eq!(response.status(), 200, "{:?}", response.text().await);
        Events { response, text: Vec::new(), last_id: None }
    }

    /// The next event's name (`message` if it has none) and data; `None` at the end of the stream.
    pub async fn next(&mut self) -> Option<(String, Value)> {
        loop {
            let Some(end) = self.text.windows(2).position(|pair| pair == b"\n\n") else {
                self.text.extend(patiently("an event", self.response.chunk()).await.ok()??);
                continue;
            };
            let event = String::from_utf8(self.text.drain(..end + 2).collect()).unwrap();
            let field = |name| event.lines().find_map(|line| line.strip_prefix(name));
            if let Some(data) = field("data: ") {
                self.last_id = field("id: ").map(str::to_owned).or(self.last_id.take());
                return Some((field("event: ").unwrap_or("message").into(), serde_json::from_str(data).unwrap()));
            }
        }
    }

    pub async fn data(&mut self) -> Value {
        self.next().await.expect("the stream ended").1
    }
}
