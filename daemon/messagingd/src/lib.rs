//! The modules that the daemon is made of.

mod console;

use messaging_core::ModuleKind;

pub const MODULES: &[ModuleKind] = &[
    ModuleKind::of::<messaging_mqtt::Broker>(),
    ModuleKind::of::<messaging_queue::QueueService>(),
    ModuleKind::of::<messaging_chat::Chat>(),
    ModuleKind::of::<messaging_notify::Notifications>(),
    ModuleKind::of::<messaging_relay::Relay>(),
    ModuleKind::of::<console::Console>(),
];
