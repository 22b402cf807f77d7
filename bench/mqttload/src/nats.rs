//! The part of the NATS protocol that `pairs` and `fanout` need at QoS 0.

use crate::wire::{self, Packet, Publish};
use std::io::Write;

/// No MQTT packet that a client is sent has this kind.
pub const MESSAGE: u8 = 0;

/// The server's `PONG` says that all before it holds.
pub fn put_greeting(out: &mut Vec<u8>, subjects: &[String]) {
    out.extend_from_slice(b"CONNECT {\"verbose\":false}\r\n");
    subjects.iter().enumerate().for_each(|(id, subject)| _ = write!(out, "SUB {subject} {id}\r\n"));
    out.extend_from_slice(b"PING\r\n");
}

/// Up to the payload, which a line break has to follow.
pub fn put_publish_head(out: &mut Vec<u8>, subject: &str, size: usize) {
    let mut digits = [0; 8];
    let count = std::iter::successors(Some(size), |rest| Some(rest / 10).filter(|&rest| rest > 0))
        .zip(digits.iter_mut().rev())
        .map(|(rest, digit)| *digit = b'0' + (rest % 10) as u8)
        .count();
    [b"PUB ", subject.as_bytes(), b" ", &digits[8 - count..], b"\r\n"]
        .iter()
        .for_each(|part| out.extend_from_slice(part));
}

fn line(buf: &[u8]) -> Option<(&[u8], &[u8])> {
    let end = buf.iter().position(|&byte| byte == b'\n')?;
    Some((&buf[..end.saturating_sub(1)], &buf[end + 1..]))
}

/// As [`Packet::split`]. A `PONG` becomes a CONNACK, and other lines mean nothing.
pub fn split(buf: &[u8]) -> Option<(Packet<'_>, &[u8])> {
    let (head, rest) = line(buf)?;
    if !head.starts_with(b"MSG ") {
        return Some((Packet::new(if head == b"PONG" { wire::CONNACK } else { 15 }, &[0, 0]), rest));
    }
    let size =
        head.rsplit(|&byte| byte == b' ').next()?.iter().fold(0, |size, digit| size * 10 + usize::from(digit & 15));
    let (frame, rest) = buf.split_at_checked(head.len() + 2 + size + 2)?;
    Some((Packet::new(MESSAGE, &frame[4..frame.len() - 2]), rest))
}

pub fn message(body: &[u8]) -> Option<Publish<'_>> {
    let (head, payload) = line(body)?;
    Some(Publish { topic: head.split(|&byte| byte == b' ').next()?, qos: 0, id: 0, payload })
}
