mod delivery;
mod model;
mod protocol;
mod retained;
mod rights;
mod sessions;
mod shared;
mod websocket;
mod wills;

use messaging_core::ModuleKind;
use messaging_testkit::Embedded;

async fn start(extra: &str) -> Embedded {
    Embedded::start(&[ModuleKind::of::<messaging_mqtt::Broker>()], extra).await
}

async fn start_alone(extra: &str) -> Embedded {
    Embedded::start_alone(&[ModuleKind::of::<messaging_mqtt::Broker>()], extra).await
}
