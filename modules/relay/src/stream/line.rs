//! One line of a source.

use crate::event::{Event, Kind};

/// The longest event: three numbers of 20 digits, a letter, three bars and CRLF.
pub const MAX_LINE_BYTES: usize = 66;
/// Leaves room for the number of the event after it.
const LAST_SEQUENCE: u64 = u64::MAX - 1;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub enum Parsed {
    Event(u64, Event<u64>),
    /// With its sequence number, if it has one.
    Malformed(Option<u64>),
    Blank,
    /// Any web page can make a browser send that, with events in its body.
    Http,
}

/// The number at the front, and what follows it.
#[inline]
fn number(input: &[u8]) -> Option<(u64, &[u8])> {
    let (mut value, mut digits) = (0u64, 0);
    while let Some(digit) = input.get(digits).map(|byte| byte.wrapping_sub(b'0')).filter(|&digit| digit < 10) {
        value = if digits < 19 {
            value * 10 + u64::from(digit)
        } else {
            value.checked_mul(10)?.checked_add(digit.into())?
        };
        digits += 1;
    }
    (1..=20).contains(&digits).then(|| (value, &input[digits..]))
}

/// The well-formed event at the front, with its sequence number and the length of its line.
#[inline]
pub fn event_at_front(input: &[u8]) -> Option<(u64, Event<u64>, usize)> {
    fn field(input: &[u8]) -> Option<(u64, &[u8])> {
        number(input.strip_prefix(b"|")?)
    }
    let (sequence @ 1..=LAST_SEQUENCE, [b'|', letter, rest @ ..]) = number(input)? else { return None };
    let kind = match letter.to_ascii_uppercase() {
        b'S' => Kind::Status,
        b'F' => Kind::Follow,
        b'U' => Kind::Unfollow,
        b'P' => Kind::Private,
        b'B' => Kind::Broadcast,
        _ => return None,
    };
    let (from, rest) = if kind == Kind::Broadcast { (0, rest) } else { field(rest)? };
    let (to, rest) = if matches!(kind, Kind::Broadcast | Kind::Status) { (0, rest) } else { field(rest)? };
    let ([b'\n', rest @ ..] | [b'\r', b'\n', rest @ ..]) = rest else { return None };
    Some((sequence, Event { kind, from, to }, input.len() - rest.len()))
}

pub fn without_mark(line: &[u8]) -> &[u8] {
    line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line)
}

pub fn parse(line: &[u8]) -> Parsed {
    match (event_at_front(line), number(line.trim_ascii_start())) {
        (Some((sequence, event, _)), _) => Parsed::Event(sequence, event),
        (_, Some((sequence @ 1..=LAST_SEQUENCE, rest))) if matches!(rest.trim_ascii_start(), [] | [b'|', ..]) => {
            Parsed::Malformed(Some(sequence))
        }
        _ if line.trim_ascii().is_empty() => Parsed::Blank,
        _ if line.starts_with(b"POST /") || line.starts_with(b"Host: ") => Parsed::Http,
        _ => Parsed::Malformed(None),
    }
}

/// The id in what a client has sent so far: `None` while its line is not whole, and an error if that holds none.
pub fn client_id(input: &[u8]) -> Option<Result<u64, &'static str>> {
    let text = without_mark(input).trim_ascii_start();
    let line = memchr::memchr(b'\n', text).map(|end| text[..end].trim_ascii());
    let id = line.or((input.len() >= MAX_LINE_BYTES).then_some(b""))?;
    Some(
        number(id)
            .filter(|(_, rest)| rest.is_empty())
            .map(|(id, _)| id)
            .ok_or("the first line must be the client's id, a number"),
    )
}
