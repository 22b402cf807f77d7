//! A queue or a mailbox over HTTP.

use crate::{Answer, Target, eventually};
use serde_json::{Value, json};

/// A lease that no test outlasts.
pub const LONG: u32 = 3600;

pub struct Jobs {
    target: Target,
    token: String,
    path: String,
    list: &'static str,
}

impl Target {
    /// As the admin.
    pub fn queue(&self, name: &str) -> Jobs {
        Jobs { target: self.clone(), token: self.admin_token.clone(), path: format!("queues/{name}"), list: "/jobs" }
    }

    /// As the admin.
    pub fn mailbox(&self, name: &str) -> Jobs {
        Jobs { path: format!("mailboxes/{name}"), list: "/messages", ..self.queue(name) }
    }
}

impl Jobs {
    pub fn token(self, token: &str) -> Self {
        Jobs { token: token.into(), ..self }
    }

    pub async fn call(&self, method: &str, suffix: &str, body: impl Into<Value>) -> Answer {
        self.target.call_as(&self.token, method, &format!("{}{suffix}", self.path), body).await
    }

    pub async fn create(self, settings: Value) -> Self {
        self.call("PUT", "", settings).await.ok();
        self
    }

    pub async fn show(&self) -> Value {
        self.call("GET", "", ()).await.ok()
    }

    /// Waits until one of its counts is this.
    pub async fn reaches(&self, count: &str, value: usize) {
        eventually(count, async || self.show().await[count] == value).await;
    }

    pub async fn try_send(&self, jobs: Value) -> Answer {
        self.call("POST", self.list, jobs).await
    }

    /// Sends one batch.
    pub async fn send(&self, bodies: &[impl AsRef<str>]) {
        self.try_send(bodies.iter().map(|body| json!({"body": body.as_ref()})).collect()).await.ok();
    }

    pub async fn take_with(&self, fields: Value) -> Vec<Value> {
        items(self.call("POST", "/take", fields).await.ok())
    }

    /// What is there now, with a [`LONG`] lease.
    pub async fn take(&self, max: usize) -> Vec<Value> {
        self.take_with(json!({"max": max, "lease": LONG})).await
    }

    /// Waits for the first.
    pub async fn wait(&self, max: usize) -> Vec<Value> {
        self.take_with(json!({"max": max, "lease": LONG, "wait": 50})).await
    }

    /// `how` is `ack`, `release` or `extend`.
    pub async fn settle(&self, how: &str, jobs: &[Value], mut fields: Value) -> Answer {
        fields["receipts"] = jobs.iter().map(|job| job["receipt"].clone()).collect();
        self.call("POST", &format!("/{how}"), fields).await
    }

    pub async fn ack(&self, jobs: &[Value]) {
        assert_eq!(self.settle("ack", jobs, json!({})).await.ok()["count"], jobs.len());
    }

    pub async fn release(&self, jobs: &[Value], delay: f64) {
        assert_eq!(self.settle("release", jobs, json!({"delay": delay})).await.ok()["count"], jobs.len());
    }

    /// Has the leases end at once.
    pub async fn cut_short(&self, jobs: &[Value]) {
        self.settle("extend", jobs, json!({"lease": 0.001})).await.ok();
    }

    pub async fn peek(&self) -> Vec<Value> {
        items(self.call("GET", &format!("{}?limit=1000", self.list), ()).await.ok())
    }

    pub async fn dead(&self) -> Vec<Value> {
        items(self.call("GET", "/dead?limit=1000", ()).await.ok())
    }
}

pub fn items(mut list: Value) -> Vec<Value> {
    serde_json::from_value(list["items"].take()).unwrap()
}

pub fn bodies(jobs: &[Value]) -> Vec<&str> {
    jobs.iter().map(|job| job["body"].as_str().unwrap()).collect()
}
