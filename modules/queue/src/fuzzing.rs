//! The parsers, for `fuzz/parsers.rs`.

use crate::address::Address;
use crate::job::{Content, Receipt};
use crate::line::parser::{Parser, Request};
use crate::sqs::signature::Signed;
use std::collections::VecDeque;

/// Up to the first request that ends a connection.
fn requests(bytes: &[u8], read_size: usize) -> VecDeque<Request> {
    let (mut parser, mut requests) = (Parser::default(), VecDeque::new());
    for mut read in bytes.chunks(read_size) {
        while !read.is_empty() && requests.back() != Some(&Request::UnknownVerb) {
            parser.feed(&mut read, 40, &mut requests);
        }
    }
    requests
}

pub fn parse(parser: u8, bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    match parser % 5 {
        0 => assert_eq!(requests(bytes, 1), requests(bytes, usize::MAX)),
        1 => drop(Signed::parse(&text)),
        2 => drop(Content::from_bytes(bytes)),
        3 => drop(text.parse::<Receipt>()),
        _ => drop(Address::parse(&text)),
    }
}

#[test]
fn noise_makes_no_parser_panic() {
    messaging_testkit::feed_noise(parse);
}
