//! Puts events in the order of their numbers.

use super::line::MAX_LINE_BYTES;
use crate::event::Event;
use std::collections::BTreeMap;

/// Events this close to their turn wait in a ring, and the others in a tree.
const RING: usize = 1024;

#[derive(Clone, Copy)]
pub struct Slot {
    /// `None` for a malformed line, which only uses up its number.
    pub event: Option<Event<u64>>,
    length: u8,
    bytes: [u8; MAX_LINE_BYTES],
}

impl Slot {
    pub const MALFORMED: Slot = Slot { event: None, length: 0, bytes: [0; MAX_LINE_BYTES] };

    /// The line is the first `length` bytes of `input`.
    #[inline]
    pub fn new(event: Event<u64>, input: &[u8], length: usize) -> Self {
        // A copy of a fixed size needs no call.
        let bytes = input
            .first_chunk()
            .copied()
            .unwrap_or_else(|| std::array::from_fn(|index| input.get(index).copied().unwrap_or(0)));
        Slot { event: Some(event), length: length as u8, bytes }
    }

    #[inline]
    pub fn line(&self) -> &[u8] {
        &self.bytes[..self.length.into()]
    }
}

pub struct Sequencer {
    next: u64,
    /// Each with its number, which tells whether it is still to come.
    ring: Vec<(u64, Slot)>,
    far: BTreeMap<u64, Slot>,
    waiting: usize,
}

impl Sequencer {
    pub fn new(next: u64) -> Self {
        Sequencer { next, ring: vec![(0, Slot::MALFORMED); RING], far: BTreeMap::new(), waiting: 0 }
    }

    /// The number whose turn it is.
    pub fn next(&self) -> u64 {
        self.next
    }

    pub fn waiting(&self) -> usize {
        self.waiting
    }

    /// False if its number has come before.
    #[inline]
    pub fn push(&mut self, sequence: u64, slot: Slot) -> bool {
        let place = &mut self.ring[sequence as usize % RING];
        if sequence < self.next || place.0 == sequence || (!self.far.is_empty() && self.far.contains_key(&sequence)) {
            return false;
        }
        match sequence - self.next < RING as u64 {
            true => *place = (sequence, slot),
            false => drop(self.far.insert(sequence, slot)),
        }
        self.waiting += 1;
        true
    }

    pub fn peek(&self) -> Option<&Slot> {
        let (sequence, slot) = &self.ring[self.next as usize % RING];
        Some(slot).filter(|_| *sequence == self.next).or_else(|| self.far.get(&self.next))
    }

    #[inline]
    pub fn pop(&mut self) -> Option<&Slot> {
        let place = &mut self.ring[self.next as usize % RING];
        if place.0 != self.next {
            *place = self.far.first_entry().filter(|first| *first.key() == self.next)?.remove_entry();
        }
        (self.next, self.waiting) = (self.next + 1, self.waiting - 1);
        Some(&place.1)
    }

    /// How many numbers are missing before the first event that waits.
    pub fn gap(&self) -> u64 {
        let near = self.ring.iter().map(|(sequence, _)| *sequence).filter(|&sequence| sequence >= self.next);
        near.chain(self.far.keys().next().copied()).min().map_or(0, |first| first - self.next)
    }

    /// Returns how many numbers it passes over.
    pub fn skip_gap(&mut self) -> u64 {
        let count = self.gap();
        self.next += count;
        count
    }
}
