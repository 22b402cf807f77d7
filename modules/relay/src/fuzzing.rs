//! The parsers, for `fuzz/parsers.rs`.

use crate::stream::engine::{Engine, Limits, Sink};
use crate::stream::line;

impl Sink for Vec<u8> {
    fn deliver(&mut self, user: u64, line: &[u8]) {
        self.extend(user.to_be_bytes().iter().chain(line));
    }

    fn deliver_to_all(&mut self, line: &[u8]) -> usize {
        self.extend(line);
        1
    }
}

fn deliveries(bytes: &[u8], read_size: usize) -> Vec<u8> {
    let (mut engine, mut sink) = (Engine::new(1, Default::default(), Default::default()), Vec::new());
    let limits = Limits { waiting_events: 20, edges: 20 };
    let _ = bytes.chunks(read_size).try_for_each(|mut read| engine.advance(&mut read, limits, &mut sink).map(drop));
    sink
}

pub fn parse(parser: u8, bytes: &[u8]) {
    match parser % 2 {
        0 => assert_eq!(deliveries(bytes, 1), deliveries(bytes, usize::MAX)),
        _ => _ = line::client_id(bytes),
    }
}

#[test]
fn noise_makes_no_parser_panic() {
    messaging_testkit::feed_noise(parse);
}
