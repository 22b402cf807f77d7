//! The commands other than `serve`. All but `check` use the HTTP API.

pub mod messages;
pub mod mqtt;
pub mod queue;
pub mod status;
pub mod tokens;
pub mod users;
