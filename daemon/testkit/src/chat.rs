//! A chat room over HTTP, as one user.

use crate::jobs::items;
use crate::{Answer, Events, Target};
use serde_json::{Value, json};

#[derive(Clone)]
pub struct Room {
    target: Target,
    pub token: String,
    path: String,
}

impl Target {
    /// As the admin.
    pub fn room(&self, name: &str) -> Room {
        Room { target: self.clone(), token: self.admin_token.clone(), path: format!("chat/rooms/{name}") }
    }
}

impl Room {
    pub fn token(&self, token: &str) -> Self {
        Room { token: token.into(), ..self.clone() }
    }

    /// As a new user with the role `member`.
    pub async fn new_user(&self, name: &str) -> Self {
        self.token(&self.target.add_user(name, "member").await)
    }

    pub async fn call(&self, method: &str, suffix: &str, body: impl Into<Value>) -> Answer {
        self.target.call_as(&self.token, method, &format!("{}{suffix}", self.path), body).await
    }

    pub async fn get(&self, suffix: &str) -> Value {
        self.call("GET", suffix, ()).await.ok()
    }

    pub async fn put(&self, settings: Value) -> Self {
        self.call("PUT", "", settings).await.ok();
        self.clone()
    }

    pub async fn try_post(&self, text: &str) -> Answer {
        self.call("POST", "/messages", json!({"text": text})).await
    }

    /// Returns the message's id.
    pub async fn post(&self, text: &str) -> i64 {
        self.try_post(text).await.ok()["id"].as_i64().unwrap()
    }

    pub async fn history(&self, query: &str) -> Vec<String> {
        items(self.get(&format!("/messages?{query}")).await)
            .iter()
            .map(|it| it["text"].as_str().unwrap().into())
            .collect()
    }

    /// A poll's events but for presence, as [`summary`] gives them.
    pub async fn poll(&self, query: &str) -> Vec<String> {
        self.get(&format!("/poll?{query}")).await["events"].as_array().unwrap().iter().filter_map(summary).collect()
    }

    pub async fn stream(&self, query: &str) -> Events {
        self.target.events(&self.token, &format!("{}/stream?{query}", self.path)).await
    }
}

/// A message's text, `edit TEXT`, or another event's type. `None` for joins, leaves and typing.
pub fn summary(event: &Value) -> Option<String> {
    match (event["type"].as_str().unwrap_or_else(|| panic!("{event}")), event["text"].as_str()) {
        ("join" | "leave" | "typing", _) => None,
        ("message", text) => text.map(str::to_owned),
        (kind, Some(text)) => Some(format!("{kind} {text}")),
        (kind, None) => Some(kind.into()),
    }
}

impl Events {
    pub async fn summaries(&mut self, count: usize) -> Vec<String> {
        let mut summaries = Vec::new();
        while summaries.len() < count {
            summaries.extend(summary(&self.data().await));
        }
        summaries
    }
}
