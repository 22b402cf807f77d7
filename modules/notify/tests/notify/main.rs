mod checks;
mod delivery;
mod ntfy;
mod recipients;
mod settings;
mod time;

use messaging_core::ModuleKind;
use messaging_testkit::{Embedded, Target, eventually};
use serde_json::Value;

const MODULES: &[ModuleKind] = &[
    ModuleKind::of::<messaging_mqtt::Broker>(),
    ModuleKind::of::<messaging_queue::QueueService>(),
    ModuleKind::of::<messaging_chat::Chat>(),
    ModuleKind::of::<messaging_notify::Notifications>(),
];

async fn start(extra: &str) -> Embedded {
    Embedded::start(MODULES, extra).await
}

async fn publish(daemon: &Target, topic: &str, payload: impl Into<Value>) {
    daemon.call("POST", &format!("publish/{topic}"), payload).await.ok();
}

fn texts(list: &Value, field: &str) -> Vec<String> {
    list.as_array().unwrap().iter().map(|item| item[field].as_str().unwrap_or_default().to_owned()).collect()
}

/// Oldest first.
async fn titles(daemon: &Target, user: &str) -> Vec<String> {
    texts(&daemon.get(&format!("notify/inbox?limit=1000&user={user}")).await["items"], "title")
        .into_iter()
        .rev()
        .collect()
}

async fn wait_for_titles(daemon: &Target, user: &str, expected: &[&str]) {
    eventually("the inbox to fill", async || titles(daemon, user).await.len() >= expected.len()).await;
    assert_eq!(titles(daemon, user).await, expected);
}

/// The first delivery that reaches this state.
async fn delivery(daemon: &Target, state: &str) -> Value {
    let first = async || daemon.get(&format!("notify/deliveries?state={state}")).await["items"][0].clone();
    eventually(&format!("a {state} delivery"), async || !first().await.is_null()).await;
    first().await
}

/// Why the latest event went as it did for a user.
async fn explained(daemon: &Target, user: &str) -> Value {
    daemon.get(&format!("notify/explain?user={user}")).await["items"][0].clone()
}
