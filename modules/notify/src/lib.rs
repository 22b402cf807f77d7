//! Turns bus events into notifications, and serves the ntfy API.
//!
//! A [`resolver`] accepts an event. The [`keeper`] stores it and resolves it to inbox entries and deliveries. Each
//! notifier's [`worker`] then sends its deliveries at its own pace.

mod config;
mod explain;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod http;
mod inbox;
mod keeper;
mod notifiers;
mod ntfy;
mod preferences;
mod recipients;
mod record;
mod resolver;
mod rule;
mod rulebook;
mod service;
mod sql;
mod tally;
mod template;
mod web;
mod worker;

pub use config::Config;
pub use service::Notifications;

use keeper::Pipeline;
use messaging_core::auth::Grant;
use messaging_core::config::{Addresses, Review};
use messaging_core::listen::Listener;
use messaging_core::metrics::Metrics;
use messaging_core::{Module, Setup};
use std::sync::Arc;
use utoipa_axum::router::OpenApiRouter;

impl Module for Notifications {
    const NAME: &'static str = "notify";
    const PREFIXES: &'static [&'static str] = &[inbox::PREFIX, ntfy::PREFIX];
    const GRANTS: &'static [Grant] = &[
        Grant { role: "ntfy", publish: &["$ntfy/+"], subscribe: &["$ntfy/+"] },
        Grant { role: "member", publish: &["$ntfy/{user}"], subscribe: &["$inbox/{user}", "$ntfy/{user}"] },
    ];
    type Config = Config;

    fn ports(config: &Config) -> Vec<(&'static str, &Addresses)> {
        vec![(ntfy::LISTENER, &config.ntfy.listen)]
    }

    fn prepare(config: &mut Config, review: &mut Review<'_>) -> anyhow::Result<()> {
        config.ntfy.prepare(review)?;
        config.book = rulebook::Rulebook::new(config, review)?;
        Ok(())
    }

    fn build(config: Config, setup: &mut Setup) -> Arc<Self> {
        let service = Arc::new(Notifications::new(setup.context.clone(), config));
        setup.add_keeper(Pipeline::new(service.clone()));
        setup.add_keeper(ntfy::Topics::new(service.clone()));
        setup.own::<Pipeline>(inbox::PREFIX, Arc::new(inbox::Inboxes(setup.context.clone())));
        setup.own::<ntfy::Topics>(ntfy::PREFIX, Arc::new(ntfy::Caches(setup.context.clone())));
        setup.context.cluster.iter().for_each(|cluster| cluster.open(tally::Tallies(service.clone())));
        service.announce_interest();
        service
    }

    fn routes(self: Arc<Self>) -> OpenApiRouter {
        http::routes().with_state(self)
    }

    fn start(self: Arc<Self>, listeners: Vec<Listener>) {
        for listener in listeners {
            messaging_core::http::serve_router(&self.context, listener, ntfy::router(self.clone()));
        }
    }

    fn reload(self: Arc<Self>, config: Config) {
        self.config.store(Arc::new(config));
        self.announce_interest();
        self.wake_all_workers();
    }

    async fn metrics(&self, metrics: &mut Metrics) {
        // The core reports a store that fails.
        let _ = self.add_metrics(metrics).await;
    }

    async fn status(&self) -> serde_json::Value {
        self.report().await.unwrap_or_else(|error| serde_json::json!({"problem": error.to_string()}))
    }
}
