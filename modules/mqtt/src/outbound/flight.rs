//! Messages on their way to a client: those that wait their turn, and those that wait for its acknowledgement.

use super::wire::{CHUNK_BYTES, Wire};
use crate::codec::encode;
use crate::codec::{AckKind, Fault, Reason};
use crate::feed::Pump;
use foldhash::HashMap;
use messaging_core::bus::{Envelope, Matched, Message, Qos, Setback};
use messaging_core::clock;
use smallvec::SmallVec;
use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::sync::Arc;

/// Packet ids up to this one belong to backlog entries, and the rest to all other messages.
const BACKLOG_PACKET_IDS: u16 = 32_768;
pub const MAX_WINDOW: u16 = 16_384;

/// An entry's packet id follows from its own id. So it is on disk before it is first sent, and the same after a
/// restart, at no write of its own.
pub fn packet_id_of(entry: i64) -> u16 {
    (entry % i64::from(BACKLOG_PACKET_IDS)) as u16 + 1
}

/// How one client gets one message.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Delivery {
    pub qos: Qos,
    pub retain: bool,
    pub identifiers: SmallVec<[u32; 4]>,
}

impl Delivery {
    /// For a message that is being published. [MQTT-3.3.1-12], [MQTT-3.3.1-13], [MQTT-3.8.4-8]
    #[inline]
    pub fn forwarded(message: &Message<'_>, matched: &Matched) -> Self {
        let (qos, retain) = (message.qos.min(matched.qos), message.retain && matched.retain_as_published);
        Delivery { qos, retain, identifiers: SmallVec::from_slice(&matched.identifiers) }
    }

    /// For a retained message that a new subscription is sent. [MQTT-3.3.1-9]
    pub fn retained(message: &Message<'_>, matched: &Matched) -> Self {
        Delivery { retain: true, ..Delivery::forwarded(message, matched) }
    }
}

/// Who has to hear that the client took a message.
#[derive(Clone)]
pub enum Source {
    Live,
    /// An entry of the session's own backlog.
    Backlog(i64),
    /// An entry lent by a shared subscription's backlog.
    Group(i64),
    /// A module's message, with its receipt.
    Feed(Arc<Pump>, i64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum History {
    New,
    /// An earlier connection may have sent it.
    Sent,
    /// The client has it, and only PUBREL is left to send.
    Released,
}

pub struct Queued {
    pub message: Arc<Envelope>,
    pub delivery: Delivery,
    pub source: Source,
    pub history: History,
}

impl Queued {
    pub fn new(message: Arc<Envelope>, delivery: Delivery, source: Source) -> Self {
        Queued { message, delivery, source, history: History::New }
    }

    /// Whether the client may hold its QoS 2 packet id, which only finishing the exchange frees.
    fn has_begun(&self) -> bool {
        self.history != History::New && self.delivery.qos == Qos::ExactlyOnce
    }

    pub fn size(&self) -> usize {
        size_of::<Self>() + self.message.size()
    }
}

/// What the client did that a source has to learn.
pub enum Progress {
    /// The message needs no more sending.
    Settled(Source),
    /// PUBREC for this backlog entry. PUBREL follows the commit, or a crash would send the message twice.
    Received(i64),
    /// PUBCOMP for this backlog entry. Its packet id is free after the commit, or a crash would release the next
    /// message that has it.
    Completed(i64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Awaiting {
    PubAck,
    PubRec,
    CommitOfPubRec,
    PubComp,
    CommitOfPubComp,
}

#[derive(Default)]
pub struct Flight {
    unacknowledged: HashMap<u16, (Source, Awaiting)>,
    waiting: VecDeque<Queued>,
    pub waiting_bytes: usize,
    last_packet_id: u16,
    pub progress: Vec<Progress>,
    /// Messages that were larger than the client takes, since this was last reset.
    pub too_large: u64,
    /// One of them went back to its module, and would only come again.
    pub is_stuck: bool,
    /// The highest backlog entry that was sent.
    pub sent_through: i64,
}

impl Flight {
    pub fn in_flight(&self) -> usize {
        self.unacknowledged.len()
    }

    #[inline]
    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub fn queue(&mut self, queued: Queued) {
        self.waiting_bytes += queued.size();
        self.waiting.push_back(queued);
    }

    /// What a group or a module has lent was checked then, and is not ours to drop.
    pub fn withdraw(&mut self, may_read: impl Fn(&str) -> bool) {
        self.waiting.retain(|queued| {
            let is_own = matches!(queued.source, Source::Live | Source::Backlog(_)) && !queued.has_begun();
            if !is_own || may_read(queued.message.topic()) {
                return true;
            }
            self.waiting_bytes -= queued.size();
            self.progress.push(Progress::Settled(queued.source.clone()));
            false
        });
    }

    /// Tells feeds which of their messages the client had, and returns the highest backlog entry that was sent.
    pub fn finish(self) -> i64 {
        let mut had = Vec::from_iter(self.unacknowledged.into_values().filter_map(|(source, _)| match source {
            Source::Feed(pump, receipt) => Some((pump, receipt)),
            _ => None,
        }));
        had.sort_unstable_by_key(|(pump, _)| Arc::as_ptr(pump));
        for run in had.chunk_by(|(first, _), (second, _)| Arc::ptr_eq(first, second)) {
            run[0].0.fail(&Vec::from_iter(run.iter().map(|(_, receipt)| *receipt)), Setback::Vanished);
        }
        self.sent_through
    }

    /// Gives back memory that a burst left unused.
    pub fn shrink(&mut self) {
        self.unacknowledged.shrink_to_fit();
        self.waiting.shrink_to_fit();
    }

    /// Sends what waits, as far as the window and the socket allow.
    #[inline]
    pub fn pump(&mut self, wire: &mut Wire, window: u16) {
        while wire.len() < CHUNK_BYTES
            && let Some(next) = self.waiting.pop_front()
        {
            if !self.send_queued(wire, window, &next) {
                return self.waiting.push_front(next);
            }
            self.waiting_bytes -= next.size();
        }
    }

    fn send_queued(&mut self, wire: &mut Wire, window: u16, queued: &Queued) -> bool {
        let Queued { message, delivery, source, history } = queued;
        // [MQTT-3.3.2-5], and for an exchange that has begun [MQTT-4.3.3-7]
        if !queued.has_begun() && message.view().expires_at.is_some() && message.is_expired(clock::now()) {
            self.settle(source.clone());
            return true;
        }
        self.send(wire, window, &message.view(), delivery, source, *history)
    }

    /// False if the message has to wait for the window or for its packet id. [MQTT-3.3.4-9]
    #[inline]
    pub fn send(
        &mut self,
        wire: &mut Wire,
        window: u16,
        message: &Message<'_>,
        delivery: &Delivery,
        source: &Source,
        history: History,
    ) -> bool {
        if delivery.qos == Qos::AtMostOnce {
            self.too_large += u64::from(!wire.publish(packet(message, delivery, 0, false)));
            self.settle(source.clone());
            return true;
        }
        if self.unacknowledged.len() >= window.into() {
            return false;
        }
        let mut own_id = match source {
            Source::Live | Source::Group(_) => None,
            Source::Backlog(entry) => Some(packet_id_of(*entry)),
            // A worker that has reconnected may still acknowledge its old job, which must not hit its new one.
            Source::Feed(_, receipt) => {
                Some(u16::MAX - receipt.rem_euclid((u16::MAX - BACKLOG_PACKET_IDS).into()) as u16)
            }
        };
        let slot = loop {
            let packet_id = own_id.take().unwrap_or_else(|| self.next_packet_id());
            match (self.unacknowledged.entry(packet_id), source) {
                (Entry::Vacant(slot), _) => break slot,
                (Entry::Occupied(_), Source::Backlog(_)) => return false,
                (Entry::Occupied(_), _) => (),
            }
        };
        let packet_id = *slot.key();
        if history == History::Released {
            encode::ack(wire.out(), AckKind::PubRel, packet_id);
            slot.insert((source.clone(), Awaiting::PubComp));
        } else if wire.publish(packet(message, delivery, packet_id, history == History::Sent)) {
            slot.insert((
                source.clone(),
                if delivery.qos == Qos::AtLeastOnce { Awaiting::PubAck } else { Awaiting::PubRec },
            ));
        } else {
            self.too_large += 1;
            // [MQTT-3.1.2-25], unless skipping it would count as having done it.
            match source {
                Source::Feed(pump, receipt) if !pump.may_skip() => {
                    pump.fail(&[*receipt], Setback::TooLarge);
                    self.is_stuck = true;
                }
                _ => self.settle(source.clone()),
            }
        }
        if let Source::Backlog(entry) = source {
            self.sent_through = self.sent_through.max(*entry);
        }
        true
    }

    fn next_packet_id(&mut self) -> u16 {
        self.last_packet_id = self.last_packet_id.wrapping_add(1).max(BACKLOG_PACKET_IDS + 1);
        self.last_packet_id
    }

    #[inline]
    fn settle(&mut self, source: Source) {
        if !matches!(source, Source::Live) {
            self.progress.push(Progress::Settled(source));
        }
    }

    /// Takes a PUBACK, PUBREC or PUBCOMP.
    #[inline]
    pub fn handle_ack(&mut self, wire: &mut Wire, kind: AckKind, packet_id: u16, reason: Reason) -> Result<(), Fault> {
        // After a reconnect, an answer may come for something that we have not sent again yet.
        let Entry::Occupied(mut slot) = self.unacknowledged.entry(packet_id) else { return Ok(()) };
        let (source, awaiting) = slot.get_mut();
        match (kind, *awaiting, &*source) {
            (AckKind::PubRec, Awaiting::PubRec, Source::Backlog(entry)) if !reason.is_error() => {
                self.progress.push(Progress::Received(*entry));
                *awaiting = Awaiting::CommitOfPubRec;
            }
            (AckKind::PubRec, Awaiting::PubRec | Awaiting::PubComp, _) if !reason.is_error() => {
                encode::ack(wire.out(), AckKind::PubRel, packet_id);
                *awaiting = Awaiting::PubComp;
            }
            (AckKind::PubComp, Awaiting::PubComp, Source::Backlog(entry)) => {
                self.progress.push(Progress::Completed(*entry));
                *awaiting = Awaiting::CommitOfPubComp;
            }
            (AckKind::PubAck, Awaiting::PubAck, Source::Feed(pump, receipt))
                if reason.is_error() && !pump.may_skip() =>
            {
                pump.fail(&[*receipt], Setback::Refused);
                slot.remove();
            }
            // A PUBREC that refuses ends the exchange too. [MQTT-4.4.0-2]
            (AckKind::PubAck, Awaiting::PubAck, _)
            | (AckKind::PubRec, Awaiting::PubRec, _)
            | (AckKind::PubComp, Awaiting::PubComp, _) => {
                let (source, _) = slot.remove();
                self.settle(source);
            }
            (AckKind::PubRec, Awaiting::CommitOfPubRec, _) | (AckKind::PubComp, Awaiting::CommitOfPubComp, _) => (),
            _ => return Err(Fault::protocol(format!("{kind:?} does not fit the exchange of packet {packet_id}"))),
        }
        Ok(())
    }

    /// Goes on with a QoS 2 exchange whose last step is now on disk.
    pub fn handle_commit(&mut self, wire: &mut Wire, entry: i64) {
        let packet_id = packet_id_of(entry);
        match self.unacknowledged.get_mut(&packet_id) {
            Some((_, awaiting @ Awaiting::CommitOfPubRec)) => {
                encode::ack(wire.out(), AckKind::PubRel, packet_id);
                *awaiting = Awaiting::PubComp;
            }
            Some((_, Awaiting::CommitOfPubComp)) => drop(self.unacknowledged.remove(&packet_id)),
            _ => (),
        }
    }
}

#[inline]
pub fn packet<'a>(
    message: &Message<'a>,
    delivery: &'a Delivery,
    packet_id: u16,
    duplicate: bool,
) -> encode::Publish<'a> {
    // [MQTT-3.3.2-6]
    let expiry_interval = message.expires_at.map(|time| clock::until(time).as_millis().div_ceil(1000) as u32);
    encode::Publish {
        topic: message.topic,
        qos: delivery.qos,
        retain: delivery.retain,
        duplicate,
        packet_id,
        topic_alias: None,
        expiry_interval,
        identifiers: &delivery.identifiers,
        properties: message.properties,
        payload: message.payload,
    }
}
