//! The MQTT broker: versions 3.1, 3.1.1 and 5.0, over TCP and WebSocket.

mod api;
mod broker;
mod client;
mod codec;
mod config;
mod connection;
mod feed;
mod filter;
mod live_groups;
mod outbound;
mod sessions;
mod statistics;
mod websocket;

pub use broker::Broker;
pub use config::Config;

use messaging_core::config::Addresses;
use messaging_core::listen::Listener;
use messaging_core::{Module, Setup};
use serde_json::json;
use sessions::{Cap, Sessions, StoredRoutes};
use std::sync::Arc;
use utoipa_axum::router::OpenApiRouter;

impl Module for Broker {
    const NAME: &'static str = "mqtt";
    type Config = Config;

    fn ports(config: &Config) -> Vec<(&'static str, &Addresses)> {
        vec![(Self::NAME, &config.listen)]
    }

    fn build(config: Config, setup: &mut Setup) -> Arc<Self> {
        let routes = Arc::new(StoredRoutes::default());
        setup.context.bus.set_interest(Self::NAME, Some(routes.clone()));
        let broker = Broker::new(setup.context.clone(), config);
        let dropped = broker.statistics.messages_dropped.clone();
        let cap = broker.config.max_backlog.map(|length| Cap { length: length.get().into(), dropped });
        setup.add_keeper(Sessions::new(setup.context.auth.clone(), routes, cap));
        Arc::new(broker)
    }

    fn routes(self: Arc<Self>) -> OpenApiRouter {
        api::routes().route("/mqtt", axum::routing::get(websocket::upgrade)).with_state(self)
    }

    fn start(self: Arc<Self>, listeners: Vec<Listener>) {
        self.context.spawn_until_stop(self.clone().follow_logins());
        self.context.spawn_until_stop(self.clone().publish_statistics());
        for listener in listeners {
            let broker = self.clone();
            listener.serve(&self.context, move |stream, peer| {
                broker.context.tasks.spawn(connection::serve(broker.clone(), stream, peer, false));
            });
        }
    }

    async fn status(&self) -> serde_json::Value {
        self.report().await.map_or_else(|error| json!({"problem": error.to_string()}), |report| json!(report))
    }

    fn stop(&self) {
        self.clients().iter().for_each(|client| client.close(broker::shutting_down()));
    }
}
