//! The first byte chooses a crate, and the second one of its parsers.
#![no_main]

const CRATES: [fn(u8, &[u8]); 5] = [
    messaging_core::fuzzing::parse,
    messaging_mqtt::fuzzing::parse,
    messaging_notify::fuzzing::parse,
    messaging_queue::fuzzing::parse,
    messaging_relay::fuzzing::parse,
];

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let [which, parser, bytes @ ..] = input {
        CRATES[usize::from(*which) % CRATES.len()](*parser, bytes);
    }
});
