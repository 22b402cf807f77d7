//! The commands other than `serve`. Most use the HTTP API.

pub mod backup;
pub mod chat;
pub mod manuals;
pub mod messages;
pub mod mqtt;
pub mod notify;
pub mod queue;
pub mod relay;
pub mod status;
pub mod tokens;
pub mod users;

/// `90`, `1.5` or `5m`.
fn seconds(text: &str) -> Result<f64, humantime::DurationError> {
    let number = text.parse().ok().filter(|number: &f64| number.is_finite());
    number.map_or_else(|| humantime::parse_duration(&text.to_lowercase()).map(|duration| duration.as_secs_f64()), Ok)
}
