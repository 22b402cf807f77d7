mod messages;
mod polling;
mod privacy;
mod push;
mod rooms;

use messaging_core::ModuleKind;
use messaging_testkit::Embedded;
use messaging_testkit::chat::{Room, summary};
use messaging_testkit::mqtt::Client;
use serde_json::{Value, json};

/// With the public room `r`, as the admin.
async fn start(extra: &str) -> (Embedded, Room) {
    let modules = [ModuleKind::of::<messaging_mqtt::Broker>(), ModuleKind::of::<messaging_chat::Chat>()];
    let daemon = Embedded::start(&modules, extra).await;
    let room = daemon.room("r").put(json!({})).await;
    (daemon, room)
}

async fn event(client: &mut Client) -> Value {
    serde_json::from_slice(&client.receive().await.payload).unwrap()
}

async fn summaries(client: &mut Client, count: usize) -> Vec<String> {
    let mut summaries = Vec::new();
    while summaries.len() < count {
        summaries.extend(summary(&event(client).await));
    }
    summaries
}
