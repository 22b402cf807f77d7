//! Job queues, mailboxes and topics of expiring posts, over HTTP, MQTT, SQS and a line protocol.
//!
//! The rules are in [`keeper`], which runs inside the writer. Each protocol is a thin adapter over it.

mod address;
mod bus;
mod config;
mod follower;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod http;
mod job;
mod keeper;
mod line;
mod service;
mod settings;
mod sqs;

pub use config::Config;
pub use service::QueueService;

use address::Kind;
use keeper::Queues;
use messaging_core::auth::Grant;
use messaging_core::config::Addresses;
use messaging_core::listen::Listener;
use messaging_core::metrics::Metrics;
use messaging_core::{Module, Setup};
use std::sync::Arc;
use utoipa_axum::router::OpenApiRouter;

const LINE: &str = "queue.line";
const SQS: &str = "queue.sqs";

impl Module for QueueService {
    const NAME: &'static str = "queue";
    const PREFIXES: &'static [&'static str] = &[Kind::Queue.prefix(), Kind::Mailbox.prefix(), Kind::Posts.prefix()];
    const GRANTS: &'static [Grant] = &[
        Grant { role: "worker", publish: &["$queue/+"], subscribe: &["$queue/+"] },
        Grant { role: "member", publish: &["$posts/+", "$mailbox/+"], subscribe: &["$posts/+", "$mailbox/{user}"] },
    ];
    type Config = Config;

    fn ports(config: &Config) -> Vec<(&'static str, &Addresses)> {
        vec![(LINE, &config.line.listen), (SQS, &config.sqs.listen)]
    }

    fn build(config: Config, setup: &mut Setup) -> Arc<Self> {
        let service = Arc::new(QueueService::new(setup.context.clone(), config));
        setup.add_keeper(Queues::new(service.clone()));
        let owner = Arc::new(bus::Desk(service.clone()));
        Self::PREFIXES.iter().for_each(|prefix| setup.own::<Queues>(prefix, owner.clone()));
        service
    }

    fn routes(self: Arc<Self>) -> OpenApiRouter {
        http::routes().with_state(self)
    }

    fn start(self: Arc<Self>, listeners: Vec<Listener>) {
        for listener in listeners {
            match listener.port.name {
                LINE => line::serve(&self, listener),
                _ => messaging_core::http::serve_router(&self.context, listener, sqs::router(self.clone())),
            }
        }
    }

    fn reload(self: Arc<Self>, config: Config) {
        self.config.store(Arc::new(config));
        drop(self.write(0, |queues, unit| Box::pin(async { Ok(queues.declare(unit).await?) })));
    }

    async fn metrics(&self, metrics: &mut Metrics) {
        let Ok((totals, depths)) =
            self.write(0, |queues, _| Box::pin(async { Ok((queues.totals(), queues.depths())) })).await
        else {
            return;
        };
        metrics.gauges(
            "jobs",
            "Jobs that are waiting, delayed or leased",
            "queue",
            depths.iter().map(|it| (it.0.name(), it.1)),
        );
        metrics.gauges(
            "dead_jobs",
            "Jobs that have used up their attempts",
            "queue",
            depths.iter().map(|it| (it.0.name(), it.2)),
        );
        for (name, help) in
            [("leased_jobs", "Jobs that workers have"), ("mail", "Messages in mailboxes"), ("posts", "Posts in topics")]
        {
            metrics.gauge(name, help, totals[name].as_i64().unwrap_or_default());
        }
    }

    async fn status(&self) -> serde_json::Value {
        let totals = self.write(0, |queues, _| Box::pin(async { Ok(queues.totals()) })).await;
        totals.unwrap_or_else(|error| serde_json::json!({"problem": error.to_string()}))
    }
}
