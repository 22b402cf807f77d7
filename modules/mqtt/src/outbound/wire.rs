//! The bytes that wait for one client's socket.

use crate::codec::encode::{self, Dialect};
use compact_str::CompactString;
use foldhash::HashMap;
use std::collections::VecDeque;

/// Bytes wait in chunks of about this size, so that a long queue is never copied to grow.
pub const CHUNK_BYTES: usize = 256 << 10;
pub const MAX_TOPIC_ALIASES: u16 = 128;
const MAX_ALIASED_TOPIC_BYTES: usize = 1024;

struct Aliases {
    limit: usize,
    by_topic: HashMap<CompactString, u16>,
}

pub struct Wire {
    pub dialect: Dialect,
    full: VecDeque<Vec<u8>>,
    full_bytes: usize,
    open: Vec<u8>,
    /// The size of the last chunk. The next starts with that room, since an idle client holds none.
    size_hint: u32,
    /// Messages written since the last chunk was taken.
    messages: u32,
    aliases: Option<Box<Aliases>>,
}

impl Wire {
    pub fn new(dialect: Dialect, topic_alias_maximum: u16) -> Self {
        let limit = topic_alias_maximum.min(MAX_TOPIC_ALIASES).into();
        let aliases = (limit > 0).then(|| Box::new(Aliases { limit, by_topic: HashMap::default() }));
        Wire { dialect, full: VecDeque::new(), full_bytes: 0, open: Vec::new(), size_hint: 0, messages: 0, aliases }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.full_bytes + self.open.len()
    }

    /// Where the next packet is to be written.
    #[inline]
    pub fn out(&mut self) -> &mut Vec<u8> {
        if self.open.is_empty() || self.open.len() >= CHUNK_BYTES {
            self.open_chunk();
        }
        &mut self.open
    }

    fn open_chunk(&mut self) {
        if !self.open.is_empty() {
            let chunk = self.close_chunk();
            self.full_bytes += chunk.len();
            self.full.push_back(chunk);
        }
        self.open.reserve(self.size_hint as usize);
    }

    fn close_chunk(&mut self) -> Vec<u8> {
        self.size_hint = self.open.len().min(CHUNK_BYTES + CHUNK_BYTES / 16) as u32;
        std::mem::take(&mut self.open)
    }

    /// False if the client takes no packet so large. [MQTT-3.1.2-24]
    #[inline]
    pub fn publish(&mut self, mut packet: encode::Publish<'_>) -> bool {
        let Dialect { version, max_packet_size, .. } = self.dialect;
        let fits = |packet: &encode::Publish<'_>| packet.size(version) <= max_packet_size as usize;
        if !fits(&packet) {
            return false;
        }
        if let Some(aliases) = &mut self.aliases
            && fits(&encode::Publish { topic_alias: Some(1), ..packet })
        {
            aliases.apply(&mut packet);
        }
        packet.encode(version, self.out());
        self.messages += 1;
        true
    }

    /// The oldest chunk, and how many messages were written since the last call.
    pub fn take(&mut self) -> Option<(Vec<u8>, u32)> {
        let chunk = match self.full.pop_front() {
            Some(chunk) => {
                self.full_bytes -= chunk.len();
                chunk
            }
            None if self.open.is_empty() => return None,
            None => self.close_chunk(),
        };
        Some((chunk, std::mem::take(&mut self.messages)))
    }

    pub fn clear(&mut self) {
        *self = Wire::new(self.dialect, 0);
    }
}

impl Aliases {
    /// The first topics get the aliases, and keep them.
    fn apply(&mut self, packet: &mut encode::Publish<'_>) {
        if let Some(&alias) = self.by_topic.get(packet.topic) {
            (packet.topic, packet.topic_alias) = ("", Some(alias));
        } else if self.by_topic.len() < self.limit && packet.topic.len() <= MAX_ALIASED_TOPIC_BYTES {
            let alias = self.by_topic.len() as u16 + 1;
            self.by_topic.insert(packet.topic.into(), alias);
            packet.topic_alias = Some(alias);
        }
    }
}
