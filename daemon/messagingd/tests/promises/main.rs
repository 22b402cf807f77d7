//! The promises of `docs/guarantees.md`, under faults and bad input.

mod clock;
mod crowds;
mod disks;
mod power;
mod rig;
mod rights;
mod soak;
mod strain;
mod upgrades;
mod ways;

fn binary() -> &'static str {
    messaging_testkit::chosen_binary(env!("CARGO_BIN_EXE_messagingd"))
}

/// A number from the environment, for a longer run than usual.
fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}
