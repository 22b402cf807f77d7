//! A stream of bytes over NATS, which loses messages and limits their size. It does no I/O and reads no clock.
//!
//! Chunks are numbered and acknowledged, and all that are unacknowledged for a while go again.

use bytes::{Buf, BufMut, Bytes};
use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// Far below what makes NATS cut off a reader, such as a paused node.
const WINDOW_BYTES: usize = 8 << 20;
const ACKNOWLEDGE_BYTES: usize = WINDOW_BYTES / 8;
const RESEND_AFTER: Duration = Duration::from_secs(1);
const HEARTBEAT: Duration = Duration::from_millis(250);
/// A node is out of reach once nothing has come from it for this long.
const SILENCE: Duration = Duration::from_secs(2);

pub struct Header {
    pub from: i64,
    pub to: i64,
    number: u64,
    /// The number that its sender expects next.
    expected: u64,
}

impl Header {
    pub const BYTES: usize = 32;

    pub fn take(input: &mut &[u8]) -> Option<Self> {
        let mut bytes = input.split_off(..Self::BYTES)?;
        Some(Header { from: bytes.get_i64(), to: bytes.get_i64(), number: bytes.get_u64(), expected: bytes.get_u64() })
    }
}

pub struct Stream {
    ends: (i64, i64),
    /// What is to be sent is `unsent[start..]`.
    pub unsent: Vec<u8>,
    start: usize,
    unacknowledged: VecDeque<Bytes>,
    unacknowledged_bytes: usize,
    /// The number of the first of those.
    first: u64,
    /// When they go again, unless some are acknowledged.
    resend_at: Instant,
    sent_at: Option<Instant>,
    heard_at: Instant,
    has_heard: bool,
    expected: u64,
    /// Received since the last acknowledgement.
    owed_bytes: usize,
}

impl Stream {
    pub fn new(own: i64, other: i64, now: Instant) -> Self {
        Stream {
            ends: (own, other),
            unsent: Vec::new(),
            start: 0,
            unacknowledged: VecDeque::new(),
            unacknowledged_bytes: 0,
            first: 0,
            resend_at: now,
            sent_at: None,
            heard_at: now,
            has_heard: false,
            expected: 0,
            owed_bytes: 0,
        }
    }

    pub fn unsent_bytes(&self) -> usize {
        self.unsent.len() - self.start
    }

    pub fn is_silent(&self, now: Instant) -> bool {
        now > self.heard_at + SILENCE
    }

    /// Returns whether the chunk's bytes are the next in the stream.
    pub fn handle_chunk(&mut self, header: &Header, bytes: usize, now: Instant) -> bool {
        while self.first < header.expected
            && let Some(chunk) = self.unacknowledged.pop_front()
        {
            (self.first, self.resend_at) = (self.first + 1, now + RESEND_AFTER);
            self.unacknowledged_bytes -= chunk.len();
        }
        // What was sent before the other end listened is lost.
        if !std::mem::replace(&mut self.has_heard, true) || self.is_silent(now) {
            (self.resend_at, self.sent_at) = (now, None);
        }
        self.heard_at = now;
        let is_next = bytes > 0 && header.number == self.expected;
        if is_next {
            (self.expected, self.owed_bytes) = (self.expected + 1, self.owed_bytes + bytes);
        }
        is_next
    }

    /// Whether there is more to send than the next heartbeat.
    pub fn is_pressing(&self) -> bool {
        self.sent_at.is_none() || self.owed_bytes >= ACKNOWLEDGE_BYTES || self.unsent_bytes() > 0
    }

    /// The chunks to send now, of at most `size` bytes each.
    pub fn poll_chunks(&mut self, size: usize, now: Instant) -> Vec<Bytes> {
        let mut chunks = Vec::new();
        if now >= self.resend_at && !self.is_silent(now) {
            chunks.extend(self.unacknowledged.iter().cloned());
        }
        if !chunks.is_empty() || self.unacknowledged.is_empty() {
            self.resend_at = now + RESEND_AFTER;
        }
        while self.unsent_bytes() > 0 && self.unacknowledged_bytes < WINDOW_BYTES {
            let chunk = self.cut(self.unsent_bytes().min(size - Header::BYTES), now);
            self.unacknowledged_bytes += chunk.len();
            self.unacknowledged.push_back(chunk.clone());
            chunks.push(chunk);
        }
        if self.start >= self.unsent_bytes() {
            self.unsent = self.unsent.split_off(std::mem::take(&mut self.start));
        }
        if self.owed_bytes >= ACKNOWLEDGE_BYTES || self.sent_at.is_none_or(|time| now >= time + HEARTBEAT) {
            chunks.push(self.cut(0, now));
        }
        chunks
    }

    fn cut(&mut self, bytes: usize, now: Instant) -> Bytes {
        let mut chunk = Vec::with_capacity(Header::BYTES + bytes);
        chunk.put_i64(self.ends.0);
        chunk.put_i64(self.ends.1);
        chunk.put_u64(self.first + self.unacknowledged.len() as u64);
        chunk.put_u64(self.expected);
        chunk.put_slice(&self.unsent[self.start..][..bytes]);
        (self.start, self.owed_bytes, self.sent_at) = (self.start + bytes, 0, Some(now));
        chunk.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn every_byte_arrives_once_and_in_order_whatever_is_lost(
            writes in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..200), 1..30),
            losses in prop::collection::vec(any::<bool>(), 0..200),
        ) {
            let (mut now, mut losses, mut received) = (Instant::now(), losses.into_iter(), Vec::<u8>::new());
            let mut ends = [Stream::new(1, 2, now), Stream::new(2, 1, now)];
            for step in 0..300 {
                now += HEARTBEAT;
                ends[0].unsent.extend(writes.get(step).into_iter().flatten());
                for from in [0, 1] {
                    for chunk in ends[from].poll_chunks(Header::BYTES + 64, now) {
                        let mut bytes = &chunk[..];
                        let header = Header::take(&mut bytes).unwrap();
                        if losses.next() != Some(true) && ends[1 - from].handle_chunk(&header, bytes.len(), now) {
                            received.extend(bytes);
                        }
                    }
                }
            }
            prop_assert_eq!(received, writes.concat());
            prop_assert!(ends[0].unacknowledged.is_empty());
        }
    }
}
