//! A stream without I/O: bytes go in, and each user's lines come out in order.

use super::Counts;
use super::graph::Graph;
use super::line::{self, MAX_LINE_BYTES, Parsed};
use super::sequencer::{Sequencer, Slot};
use crate::event::Audience;

/// After this many events and deliveries, other work gets a turn.
const WORK_PER_TURN: usize = 50_000;
/// Malformed lines are all logged up to this many in a stream, and then ever more rarely.
const LOGGED_LINES: u64 = 100;

pub trait Sink {
    fn deliver(&mut self, user: u64, line: &[u8]);

    /// Returns how many it went to.
    fn deliver_to_all(&mut self, line: &[u8]) -> usize;
}

#[derive(Clone, Copy)]
pub struct Limits {
    pub waiting_events: usize,
    pub edges: usize,
}

pub struct Engine {
    pub sequencer: Sequencer,
    pub graph: Graph,
    pub counts: Counts,
    /// The start of a line whose end has not come. Past the longest event it only has to show that it is none.
    partial: Vec<u8>,
    malformed_in_stream: u64,
}

impl Engine {
    pub fn new(next: u64, graph: Graph, counts: Counts) -> Self {
        Engine { sequencer: Sequencer::new(next), graph, counts, partial: Vec::new(), malformed_in_stream: 0 }
    }

    /// Takes from `input` and delivers, for one turn. Returns whether there is more to do, or why the stream must end.
    pub fn advance(&mut self, input: &mut &[u8], limits: Limits, sink: &mut impl Sink) -> Result<bool, String> {
        let mut work = 0;
        while work < WORK_PER_TURN {
            work += 1;
            if self.graph.edges() >= limits.edges && self.would_add_edge() {
                return Err(format!("the graph would have more than `relay.max_edges`, {}, edges", limits.edges));
            } else if let Some(slot) = self.sequencer.pop() {
                let Some(event) = slot.event else { continue };
                self.counts.events += 1;
                match event.audience() {
                    Audience::Nobody => (),
                    Audience::One(user) => sink.deliver(user, slot.line()),
                    Audience::FollowersOf(user) => {
                        if let Some(followers) = self.graph.followers(user) {
                            followers.iter().for_each(|&follower| sink.deliver(follower, slot.line()));
                            work += followers.len();
                        }
                    }
                    Audience::Everybody => work += sink.deliver_to_all(slot.line()),
                }
                if let Some(exists) = event.follows() {
                    self.graph.set(event.to, event.from, exists);
                }
            } else if self.sequencer.waiting() > limits.waiting_events {
                let (limit, missing) = (limits.waiting_events, self.sequencer.next());
                return Err(format!(
                    "more than `relay.max_waiting_events`, {limit}, events wait for the event {missing}"
                ));
            } else if input.is_empty() {
                return Ok(false);
            } else if !self.take_line(input) {
                return Err("this is no HTTP listener".into());
            }
        }
        Ok(true)
    }

    fn would_add_edge(&self) -> bool {
        let follow = self.sequencer.peek().and_then(|slot| slot.event).filter(|event| event.follows() == Some(true));
        follow.is_some_and(|event| {
            !self.graph.followers(event.to).is_some_and(|followers| followers.contains(&event.from))
        })
    }

    /// False if the source speaks HTTP.
    #[inline]
    fn take_line(&mut self, input: &mut &[u8]) -> bool {
        match line::event_at_front(input).filter(|_| self.partial.is_empty()) {
            Some((sequence, event, length)) => {
                self.push(sequence, Slot::new(event, input, length));
                *input = &input[length..];
                true
            }
            None => self.gather_line(input),
        }
    }

    #[cold]
    fn gather_line(&mut self, input: &mut &[u8]) -> bool {
        let end = memchr::memchr(b'\n', input).map(|index| index + 1);
        let (piece, rest) = input.split_at(end.unwrap_or(input.len()));
        *input = rest;
        self.partial.extend(piece.iter().take(2 * MAX_LINE_BYTES - self.partial.len()));
        if end.is_none() {
            return true;
        }
        let whole = std::mem::take(&mut self.partial);
        let line = line::without_mark(&whole);
        match line::parse(line) {
            Parsed::Event(sequence, event) => self.push(sequence, Slot::new(event, line, line.len())),
            Parsed::Blank => (),
            Parsed::Http => return false,
            Parsed::Malformed(sequence) => {
                self.note_malformed(line, "a line of the relay's source is no event");
                sequence.into_iter().for_each(|sequence| self.push(sequence, Slot::MALFORMED));
            }
        }
        true
    }

    #[inline]
    fn push(&mut self, sequence: u64, slot: Slot) {
        self.counts.repeated_events += u64::from(!self.sequencer.push(sequence, slot));
    }

    fn note_malformed(&mut self, line: &[u8], what: &str) {
        self.counts.malformed_lines += 1;
        self.malformed_in_stream += 1;
        if self.malformed_in_stream <= LOGGED_LINES || self.malformed_in_stream.is_power_of_two() {
            tracing::warn!(line = ?String::from_utf8_lossy(line), count = self.malformed_in_stream, "{what}");
        }
    }

    pub fn skip_gap(&mut self) {
        let (first, count) = (self.sequencer.next(), self.sequencer.skip_gap());
        self.counts.skipped_events = self.counts.skipped_events.saturating_add(count);
        if count > 0 {
            tracing::warn!(first, count, "the relay has skipped missing events");
        }
    }

    /// The source is gone. What waits behind a gap is dropped, and so is a line that may be cut short.
    pub fn end_stream(&mut self) {
        let partial = std::mem::take(&mut self.partial);
        if !partial.trim_ascii().is_empty() {
            self.note_malformed(&partial, "the relay's source closed inside a line, which is dropped");
        }
        (self.sequencer, self.malformed_in_stream) = (Sequencer::new(self.sequencer.next()), 0);
    }
}
