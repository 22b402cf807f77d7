//! What every module of `messagingd` shares: the bus, the store, logins, configuration and HTTP.

pub mod auth;
pub mod bus;
pub mod clock;
pub mod cluster;
pub mod config;
mod daemon;
pub mod data_dir;
mod error;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
pub mod http;
pub mod json;
pub mod listen;
pub mod metrics;
mod module;
pub mod retained;
pub mod store;
pub mod tls;
pub mod topic;
pub mod transfer;

pub use daemon::Daemon;
pub use error::{Error, Refusal, RefusalKind, StoreError};
pub use module::{Context, Module, ModuleKind, Setup};
