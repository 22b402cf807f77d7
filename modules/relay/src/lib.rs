//! Ordered follower events: from a socket source in [`stream`], and from accounts in [`feed`].
//!
//! Both go by the rules in [`event`]. A stream's graph is in memory, and the accounts' is on disk.

mod config;
mod event;
mod feed;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod stream;

pub use config::Config;

use arc_swap::ArcSwap;
use messaging_core::auth::Grant;
use messaging_core::config::{Addresses, Review};
use messaging_core::listen::Listener;
use messaging_core::metrics::Metrics;
use messaging_core::{Context, Module, Setup};
use std::sync::Arc;
use utoipa_axum::router::OpenApiRouter;

const SOURCE: &str = "relay.source";
const CLIENTS: &str = "relay.clients";

pub struct Relay {
    context: Arc<Context>,
    config: ArcSwap<Config>,
    stream: stream::Shared,
    feeds: feed::Shared,
}

impl Module for Relay {
    const NAME: &'static str = "relay";
    const PREFIXES: &'static [&'static str] = &[stream::PREFIX, feed::PREFIX];
    const GRANTS: &'static [Grant] =
        &[Grant { role: "member", publish: &["$feed/{user}"], subscribe: &["$feed/{user}"] }];
    const RESTART_KEYS: &'static [&'static str] = &["on_source_close"];
    type Config = Config;

    fn ports(config: &Config) -> Vec<(&'static str, &Addresses)> {
        vec![(SOURCE, &config.source.listen), (CLIENTS, &config.clients.listen)]
    }

    fn prepare(config: &mut Config, review: &mut Review<'_>) -> anyhow::Result<()> {
        config.check(review)
    }

    fn build(config: Config, setup: &mut Setup) -> Arc<Self> {
        let (context, stream) = (setup.context.clone(), stream::Shared::new(&config, setup.context.cluster.clone()));
        let relay =
            Arc::new(Relay { context, config: ArcSwap::from_pointee(config), stream, feeds: Default::default() });
        setup.context.cluster.iter().for_each(|cluster| cluster.open(stream::Streams(relay.clone())));
        setup.add_keeper(stream::Checkpoints);
        setup.add_keeper(feed::Feeds::new(relay.clone()));
        setup.own::<stream::Checkpoints>(stream::PREFIX, Arc::new(stream::Deliveries));
        setup.own::<feed::Feeds>(feed::PREFIX, Arc::new(feed::Timelines(relay.context.clone())));
        relay
    }

    fn routes(self: Arc<Self>) -> OpenApiRouter {
        feed::routes().merge(stream::routes()).with_state(self)
    }

    fn start(self: Arc<Self>, listeners: Vec<Listener>) {
        self.context.spawn_until_stop(feed::push(self.clone(), *self.feeds.latest.borrow()));
        stream::start(&self, listeners);
    }

    fn reload(self: Arc<Self>, config: Config) {
        self.config.store(Arc::new(config));
    }

    async fn status(&self) -> serde_json::Value {
        self.report().await.into_status()
    }

    async fn metrics(&self, metrics: &mut Metrics) {
        self.stream.metrics(metrics);
        self.feeds.metrics(metrics);
    }
}
