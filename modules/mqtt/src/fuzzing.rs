//! The parsers, for `fuzz/parsers.rs`.

use crate::codec::{Connect, Frame, Packet, Version, travelling_properties};
use crate::websocket::framing;
use crate::{filter, sessions};

pub fn parse(parser: u8, mut bytes: &[u8]) {
    match parser % 7 {
        0 => drop(Connect::version(bytes).and_then(|_| Connect::decode(bytes))),
        1 => drop(sessions::journal::decode(bytes)),
        2 => drop(filter::check_share(&String::from_utf8_lossy(bytes))),
        6 => assert_eq!(framing::outcome(bytes, 1), framing::outcome(bytes, usize::MAX)),
        version => {
            while let Ok(Some(frame)) = Frame::split(bytes, 1 << 20) {
                bytes = &bytes[frame.size..];
                if let Ok(Packet::Publish(publish)) =
                    Packet::decode(frame, [Version::V31, Version::V311, Version::V5][usize::from(version - 3)])
                {
                    travelling_properties(publish.properties);
                }
            }
        }
    }
}

#[test]
fn noise_makes_no_parser_panic() {
    messaging_testkit::feed_noise(parse);
}
