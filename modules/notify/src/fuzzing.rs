//! The parsers, for `fuzz/parsers.rs`.

use crate::ntfy::{actions, request, schedule};
use crate::rule;

pub fn parse(parser: u8, bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    match parser % 4 {
        0 => drop(actions::parse(&text)),
        1 => _ = schedule::parse(&text, 1_800_000_000_000, &jiff::tz::TimeZone::UTC),
        2 => drop(request::parse_priority(&text)),
        _ => drop(rule::parse_filter(&text)),
    }
}

#[test]
fn noise_makes_no_parser_panic() {
    messaging_testkit::feed_noise(parse);
}
