mod jobs;
mod line;
mod mailboxes;
mod model;
mod posts;
mod retries;
mod rights;
mod workers;

use messaging_core::ModuleKind;
use messaging_testkit::Embedded;

async fn start(extra: &str) -> Embedded {
    let modules = [ModuleKind::of::<messaging_mqtt::Broker>(), ModuleKind::of::<messaging_queue::QueueService>()];
    Embedded::start(&modules, extra).await
}
