//! The MQTT broker: versions 3.1, 3.1.1 and 5.0, over TCP and WebSocket.

mod api;
mod bridge;
mod broker;
mod census;
mod client;
mod codec;
mod config;
mod connection;
mod feed;
mod filter;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod live_groups;
mod outbound;
mod sessions;
mod statistics;
mod websocket;

pub use broker::Broker;
pub use config::Config;

use messaging_core::config::{Addresses, Review};
use messaging_core::listen::Listener;
use messaging_core::metrics::Metrics;
use messaging_core::{Module, Setup};
use serde_json::json;
use sessions::{Sessions, StoredRoutes};
use std::sync::Arc;
use utoipa_axum::router::OpenApiRouter;

impl Module for Broker {
    const NAME: &'static str = "mqtt";
    const RESTART_KEYS: &'static [&'static str] = &["bridges", "statistics_interval"];
    type Config = Config;

    fn ports(config: &Config) -> Vec<(&'static str, &Addresses)> {
        vec![(Self::NAME, &config.listen)]
    }

    fn prepare(config: &mut Config, review: &mut Review<'_>) -> anyhow::Result<()> {
        config.bridges.iter_mut().try_for_each(|(name, bridge)| bridge.prepare(name, review))
    }

    fn build(config: Config, setup: &mut Setup) -> Arc<Self> {
        let routes = Arc::new(StoredRoutes::default());
        setup.context.bus.set_interest(Self::NAME, Some(routes.clone()));
        let broker = Broker::new(setup.context.clone(), config);
        setup.add_keeper(Sessions::new(setup.context.auth.clone(), routes, broker.cap()));
        bridge::join(&broker.bridges, setup);
        let broker = Arc::new(broker);
        setup.context.cluster.iter().for_each(|cluster| cluster.open(census::Census(broker.clone())));
        broker
    }

    fn routes(self: Arc<Self>) -> OpenApiRouter {
        api::routes().route("/mqtt", axum::routing::get(websocket::upgrade)).with_state(self)
    }

    fn start(self: Arc<Self>, listeners: Vec<Listener>) {
        self.context.spawn_until_stop(self.clone().follow_logins());
        self.context.spawn_until_stop(self.clone().publish_statistics());
        for bridge in &self.bridges {
            self.context.spawn_until_stop(bridge.clone().run_on_one_node(self.context.clone()));
        }
        for listener in listeners {
            let broker = self.clone();
            listener.serve(&self.context, move |stream, peer| {
                broker.context.tasks.spawn(connection::serve(broker.clone(), stream, peer, false));
            });
        }
    }

    fn reload(self: Arc<Self>, config: Config) {
        self.config.store(Arc::new(config));
        let cap = self.cap();
        drop(self.context.store.write_with(|sessions: &mut Sessions, _| {
            sessions.set_cap(cap);
            Box::pin(async { Ok(()) })
        }));
    }

    async fn status(&self) -> serde_json::Value {
        let mut status = self
            .report_of_all_nodes()
            .await
            .map_or_else(|error| json!({"problem": error.to_string()}), |report| json!(report));
        bridge::add_status(&self.context, &self.bridges, &mut status);
        status
    }

    async fn metrics(&self, metrics: &mut Metrics) {
        self.report().await.iter().for_each(|report| report.add_metrics(metrics));
        bridge::add_metrics(&self.bridges, metrics);
    }

    fn stop(&self) {
        self.clients().iter().for_each(|client| client.close(broker::shutting_down()));
    }
}
