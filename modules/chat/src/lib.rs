//! Chat rooms with history, presence and moderation, by polling, server-sent events and MQTT.
//!
//! Every change is made by the [`keeper`], inside the writer. Every live reader is a [`follower`].

mod bus;
mod config;
mod elsewhere;
mod event;
mod follower;
mod history;
mod http;
mod keeper;
mod live;
mod room;
mod service;
mod settings;
mod sql;

pub use config::Config;
pub use service::Chat;

use keeper::Rooms;
use messaging_core::auth::Grant;
use messaging_core::listen::Listener;
use messaging_core::metrics::Metrics;
use messaging_core::{Module, Setup};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use utoipa_axum::router::OpenApiRouter;

const PREFIX: &str = "$chat";

impl Module for Chat {
    const NAME: &'static str = "chat";
    const PREFIXES: &'static [&'static str] = &[PREFIX];
    const GRANTS: &'static [Grant] = &[Grant { role: "member", publish: &["$chat/+"], subscribe: &["$chat/+"] }];
    type Config = Config;

    fn build(config: Config, setup: &mut Setup) -> Arc<Self> {
        let chat = Arc::new(Chat::new(setup.context.clone(), config));
        setup.add_keeper(Rooms::new(chat.clone()));
        setup.context.cluster.iter().for_each(|cluster| cluster.open(elsewhere::Presence::new(chat.clone())));
        setup.own::<Rooms>(PREFIX, Arc::new(bus::Door(chat.clone())));
        chat
    }

    fn routes(self: Arc<Self>) -> OpenApiRouter {
        http::routes().with_state(self)
    }

    fn start(self: Arc<Self>, _listeners: Vec<Listener>) {
        self.context.spawn_until_stop(self.clone().sweep());
    }

    fn reload(self: Arc<Self>, config: Config) {
        self.config.store(Arc::new(config));
    }

    async fn metrics(&self, metrics: &mut Metrics) {
        metrics.gauge("rooms", "Rooms", self.room_count());
        metrics.gauge("visited_rooms", "Rooms in which somebody is present", self.visited.lock().len());
        metrics.counter("messages", "Messages posted", self.messages.load(Ordering::Relaxed));
    }

    async fn status(&self) -> serde_json::Value {
        serde_json::json!({"rooms": self.room_count()})
    }
}
