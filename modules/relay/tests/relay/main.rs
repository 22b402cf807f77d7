mod feeds;
mod stream;

use messaging_core::ModuleKind;

const MODULES: &[ModuleKind] = &[
    ModuleKind::of::<messaging_mqtt::Broker>(),
    ModuleKind::of::<messaging_notify::Notifications>(),
    ModuleKind::of::<messaging_relay::Relay>(),
];
