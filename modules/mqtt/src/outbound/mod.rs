//! Everything that goes to one client, as a state machine without I/O.

mod flight;
#[cfg(test)]
mod tests;
mod wire;

pub use flight::{Delivery, History, MAX_WINDOW, Progress, Queued, Source};
pub use wire::{CHUNK_BYTES, MAX_TOPIC_ALIASES, Wire};

use crate::codec::{AckKind, Fault, Reason};
use flight::Flight;
use foldhash::HashSet;
use foldhash::fast::RandomState;
use messaging_core::bus::{Allowance, Envelope, Matched, Message, Qos};
use std::hash::BuildHasher;
use std::sync::Arc;

/// A stored session takes no more live copies while this much waits; it reads them from disk later.
const BACKLOG_WAITING_BYTES: usize = 2 << 20;
/// The most answers that pile up for a client that sends but does not read.
const MAX_UNREAD_REPLY_BYTES: usize = 4 << 20;
/// Past this many, a replay may repeat a topic that was delivered live. It still sends the newest value.
const MAX_SEEN_TOPICS: usize = 100_000;

/// A stored session's place in its backlog.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Cursor {
    /// All that is on disk was queued, so new entries are taken as they are committed. A client without a stored
    /// session stays here.
    CaughtUp {
        last: i64,
    },
    Behind {
        last: i64,
    },
    /// A page was asked for.
    Reading {
        last: i64,
    },
}

/// Keeps live messages and retained ones in a sensible order while a replay runs.
#[derive(Default)]
struct ReplayGuard {
    hasher: RandomState,
    /// Topics whose retained message was replaced, and delivered live, since the subscription.
    seen: HashSet<u64>,
    /// While a page is being read, live messages wait here to follow it.
    held: Option<Vec<Queued>>,
    held_bytes: usize,
}

pub struct Outbound {
    pub wire: Wire,
    window: u16,
    allowance: Allowance,
    /// Absent while the client has had only QoS 0 messages that could be written at once.
    flight: Option<Box<Flight>>,
    cursor: Cursor,
    /// The message that the session's backlog took last, or -1. Its live copy follows, and is left out.
    pub last_kept: i64,
    unread_reply_bytes: usize,
    replay: Option<Box<ReplayGuard>>,
    /// Messages that were not sent: for want of room, or for being larger than the client takes.
    pub dropped: u64,
    /// Why the connection has to end. Nothing more is sent once it is set.
    pub fault: Option<Fault>,
}

impl Outbound {
    pub fn new(wire: Wire, window: u16, allowance: Allowance) -> Self {
        Outbound {
            wire,
            window,
            allowance,
            flight: None,
            cursor: Cursor::CaughtUp { last: 0 },
            last_kept: -1,
            unread_reply_bytes: 0,
            replay: None,
            dropped: 0,
            fault: None,
        }
    }

    /// The bytes held for this client.
    #[inline]
    pub fn buffered(&self) -> usize {
        self.wire.len() + self.waiting_bytes() + self.replay.as_ref().map_or(0, |replay| replay.held_bytes)
    }

    #[inline]
    fn waiting_bytes(&self) -> usize {
        self.flight.as_ref().map_or(0, |flight| flight.waiting_bytes)
    }

    pub fn in_flight(&self) -> usize {
        self.flight.as_ref().map_or(0, |flight| flight.in_flight())
    }

    /// Takes a run of live messages on one topic.
    #[inline]
    pub fn handle_live(&mut self, messages: &[Message<'_>], matched: &Matched) {
        if self.fault.is_none() {
            let kept = self.last_kept;
            for message in messages.iter().filter(|message| message.id != kept) {
                self.send_live(message, Delivery::forwarded(message, matched));
            }
        }
    }

    #[inline]
    pub fn send_live(&mut self, message: &Message<'_>, delivery: Delivery) {
        if !self.allowance.admits(self.buffered()) {
            return self.overflow(delivery.qos);
        }
        if self.replay.is_none() && self.flight.as_ref().is_none_or(|flight| !flight.has_waiting()) {
            if delivery.qos == Qos::AtMostOnce {
                self.dropped += u64::from(!self.wire.publish(flight::packet(message, &delivery, 0, false)));
                return;
            }
            let flight = self.flight.get_or_insert_default();
            if flight.send(&mut self.wire, self.window, message, &delivery, &Source::Live, History::New) {
                return;
            }
        }
        self.queue_live(Queued::new(Arc::new(Envelope::new(*message, None)), delivery, Source::Live));
    }

    fn queue_live(&mut self, queued: Queued) {
        match self.replay.as_deref_mut() {
            Some(ReplayGuard { held: Some(held), held_bytes, .. }) => {
                *held_bytes += queued.size();
                return held.push(queued);
            }
            Some(replay) if queued.message.view().retain && replay.seen.len() < MAX_SEEN_TOPICS => {
                replay.seen.insert(replay.hasher.hash_one(queued.message.topic()));
            }
            _ => (),
        }
        self.queue(queued);
    }

    #[cold]
    fn overflow(&mut self, qos: Qos) {
        self.dropped += 1;
        if qos > Qos::AtMostOnce {
            self.close(too_slow());
        }
    }

    /// Takes a message whose number is bounded by its source: by credit, or by the size of a page.
    pub fn queue(&mut self, queued: Queued) {
        if self.fault.is_none() {
            let flight = self.flight.get_or_insert_default();
            flight.queue(queued);
            flight.pump(&mut self.wire, self.window);
        }
    }

    /// As [`Outbound::queue`], for a message that was published just now and so has not had time to expire.
    pub fn send_or_queue(&mut self, queued: Queued) {
        let (Queued { message, delivery, source, history }, flight) = (&queued, self.flight.get_or_insert_default());
        let is_next = self.fault.is_none() && !flight.has_waiting() && self.wire.len() < CHUNK_BYTES;
        if !(is_next && flight.send(&mut self.wire, self.window, &message.view(), delivery, source, *history)) {
            self.queue(queued);
        }
    }

    /// Takes back the waiting messages on topics that the client may no longer read.
    pub fn withdraw(&mut self, may_read: impl Fn(&str) -> bool) {
        self.flight.iter_mut().for_each(|flight| flight.withdraw(&may_read));
    }

    /// Adds acknowledgements and other answers.
    #[inline]
    pub fn reply(&mut self, packets: &[u8]) {
        if self.unread_reply_bytes > MAX_UNREAD_REPLY_BYTES {
            return self.close(too_slow());
        }
        self.unread_reply_bytes += packets.len();
        self.wire.out().extend_from_slice(packets);
    }

    #[inline]
    pub fn handle_ack(&mut self, kind: AckKind, packet_id: u16, reason: Reason) -> Result<(), Fault> {
        self.flight.as_mut().map_or(Ok(()), |flight| flight.handle_ack(&mut self.wire, kind, packet_id, reason))
    }

    pub fn handle_commit(&mut self, entry: i64) {
        if let Some(flight) = &mut self.flight {
            flight.handle_commit(&mut self.wire, entry);
        }
    }

    /// The next bytes for the socket, and how many messages were written since the last call.
    pub fn poll_chunk(&mut self) -> Option<(Vec<u8>, u32)> {
        if let Some(flight) = self.flight.as_mut().filter(|_| self.fault.is_none()) {
            flight.pump(&mut self.wire, self.window);
            self.dropped += std::mem::take(&mut flight.too_large);
            if flight.is_stuck {
                self.close(Fault::new(Reason::PACKET_TOO_LARGE, "a job is over this client's Maximum Packet Size"));
            }
        }
        let chunk = self.wire.take();
        let taken = chunk.as_ref().map_or(usize::MAX, |(bytes, _)| bytes.len());
        self.unread_reply_bytes = self.unread_reply_bytes.saturating_sub(taken);
        self.allowance.shrink_to(self.buffered());
        chunk
    }

    pub fn poll_progress(&mut self) -> Vec<Progress> {
        self.flight.as_mut().map(|flight| std::mem::take(&mut flight.progress)).unwrap_or_default()
    }

    pub fn shrink(&mut self) {
        self.flight.iter_mut().for_each(|flight| flight.shrink());
    }

    /// Ends the connection, unless that is already decided.
    pub fn close(&mut self, fault: Fault) {
        self.fault.get_or_insert(fault);
    }

    /// Lets go of all that is unacknowledged, and returns the highest backlog entry that was sent.
    pub fn finish(&mut self) -> i64 {
        self.replay = None;
        if self.wire.len() > CHUNK_BYTES {
            self.wire.clear();
        }
        self.allowance.shrink_to(0);
        self.flight.take().map_or(0, |flight| flight.finish())
    }
}

/// The backlog of a stored session.
impl Outbound {
    /// Takes an entry as it is committed, if the session has caught up and is not falling behind.
    pub fn handle_entry(&mut self, id: i64, queued: Queued) {
        if let Cursor::CaughtUp { last } = self.cursor {
            self.cursor = Cursor::Behind { last };
            if self.waiting_bytes() < BACKLOG_WAITING_BYTES {
                self.cursor = Cursor::CaughtUp { last: id };
                self.send_or_queue(queued);
            }
        }
    }

    /// Takes entries read from disk, up to the id `last`.
    pub fn handle_page(&mut self, entries: Vec<Queued>, last: i64, is_end: bool) {
        self.cursor = if is_end { Cursor::CaughtUp { last } } else { Cursor::Behind { last } };
        entries.into_iter().for_each(|queued| self.queue(queued));
    }

    /// The id after which the next page is to be read, once it is time for one.
    #[inline]
    pub fn poll_page_request(&mut self) -> Option<i64> {
        let Cursor::Behind { last } = self.cursor else { return None };
        (self.waiting_bytes() < CHUNK_BYTES).then(|| {
            self.cursor = Cursor::Reading { last };
            last
        })
    }
}

/// The replay of retained messages.
impl Outbound {
    /// A subscription asks for a replay.
    pub fn begin_replay(&mut self) {
        self.replay.get_or_insert_default().seen.clear();
    }

    /// Whether the client has read enough for the next page. If so, live messages are held until it comes.
    pub fn hold_for_replay(&mut self) -> bool {
        let has_room = self.wire.len() + self.waiting_bytes() < CHUNK_BYTES;
        let ready = has_room && matches!(self.cursor, Cursor::CaughtUp { .. });
        if let Some(replay) = self.replay.as_mut().filter(|_| ready) {
            replay.held.get_or_insert_default();
        }
        ready
    }

    /// Removes the messages on topics that were delivered live meanwhile.
    pub fn remove_seen(&self, messages: &mut Vec<Envelope>) {
        if let Some(replay) = self.replay.as_ref().filter(|replay| !replay.seen.is_empty()) {
            messages.retain(|message| !replay.seen.contains(&replay.hasher.hash_one(message.topic())));
        }
    }

    /// Takes a page of retained messages, and then the live ones that were held for it.
    pub fn handle_replay_page(&mut self, page: Vec<Queued>, is_last: bool) {
        page.into_iter().for_each(|queued| self.queue(queued));
        let held = self.replay.as_mut().and_then(|replay| {
            replay.held_bytes = 0;
            replay.held.take()
        });
        self.replay.take_if(|_| is_last);
        held.into_iter().flatten().for_each(|queued| self.queue_live(queued));
    }
}

fn too_slow() -> Fault {
    Fault::new(Reason::QUOTA_EXCEEDED, "the client reads too slowly, and its share of `limits.reader_buffer` is full")
}
