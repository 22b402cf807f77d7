//! The parsers, for `fuzz/parsers.rs`.

use crate::bus::{Envelope, properties};
use crate::config::{Plan, Source};
use crate::{auth, topic};

pub fn parse(parser: u8, bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let (first, second) = text.split_once('\n').unwrap_or_default();
    match parser % 6 {
        0 if topic::check_filter(first).is_ok() && topic::check_name(second).is_ok() => {
            let (mut map, is_match) = (crate::bus::FilterMap::default(), topic::matches(first, second));
            map.insert(first, crate::bus::Entry { key: 1, options: Default::default(), value: () });
            assert_eq!(map.any(second, |_| true), is_match);
            topic::subject_of_event(second);
        }
        1 => auth::parse_for_fuzzing(first, second),
        2 => {
            _ = Envelope::decode(&mut &bytes[..]).inspect(|message| {
                assert_eq!(Envelope::decode(&mut &message.to_bytes()[..]).unwrap().view(), message.view())
            })
        }
        3 => _ = properties::decode(bytes).count(),
        // An address would be looked up.
        4 if !text.contains("listen") && !text.contains('\\') => {
            drop(Plan::outline(&Source::from_text("m.toml".into(), text.into()), &[]))
        }
        5 => _ = crate::json::has_more_values(bytes, 1, Some("a")),
        _ => (),
    }
}

#[test]
fn noise_makes_no_parser_panic() {
    messaging_testkit::feed_noise(parse);
}
