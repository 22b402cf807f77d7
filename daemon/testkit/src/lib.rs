//! Starts a daemon for a test and speaks to it. Everything here panics on failure.
//!
//! Under `.ci/with-servers`, each [`Embedded`] daemon is a cluster of two nodes on a new PostgreSQL database, and
//! requests and connections go to them in turn.

pub mod chat;
mod cluster;
mod embedded;
pub mod jobs;
mod mock;
pub mod mqtt;
mod process;
mod target;

pub use embedded::Embedded;
pub use mock::{Mock, Received};
pub use process::Process;
pub use target::{Answer, Events, Target};

use std::time::Duration;

/// How long a test waits for something that should happen. It bounds a failure and measures nothing.
pub const PATIENCE: Duration = Duration::from_secs(60);

pub async fn patiently<T>(what: &str, work: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, work).await.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

/// Waits until `check` holds.
pub async fn eventually(what: &str, mut check: impl AsyncFnMut() -> bool) {
    patiently(what, async {
        while !check().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    })
    .await;
}

/// `TEST_BINARY` names another build than the test's own, such as the one that is timed.
pub fn chosen_binary(own: &'static str) -> &'static str {
    std::env::var("TEST_BINARY").map_or(own, |path| path.leak())
}

/// A configuration with a data folder beside it and free ports, plus `extra`, whose keys must be dotted
/// where they add to `http` or `mqtt`.
fn configuration(with_mqtt: bool, extra: &str) -> String {
    let mqtt = if with_mqtt { "mqtt.listen = '127.0.0.1:0'\n" } else { "" };
    format!("data_dir = 'data'\nhttp.listen = '127.0.0.1:0'\n{mqtt}{extra}\n")
}

/// Gives each of a crate's parsers short random input. `cargo fuzz` goes deeper.
pub fn feed_noise(parse: fn(u8, &[u8])) {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..20_000 {
        let bytes = Vec::from_iter(
            (0..random.usize(..24)).map(|_| random.choice(*b"\0\x01\x02\x30\xff\n\r/+#$|,;={}01aPS ").unwrap()),
        );
        parse(random.u8(..), &bytes);
    }
}
