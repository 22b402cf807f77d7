//! Following entries that their owner stores in order: from disk until caught up, and then live from the bus.

use super::{Envelope, Feed, Log, LogFeed, Matched, Message, Options, Qos, Served, Subscriber};
use crate::auth::{Action, Principal};
use crate::http::stream::{Events, Source};
use crate::{Context, Error, StoreError};
use async_trait::async_trait;
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::sync::Arc;
use tokio::sync::{Notify, watch};

/// A reader with more than this waiting goes back to the disk.
const LIVE_BYTES: usize = 256 << 10;
const ENTRIES_PER_WRITE: usize = 128;

pub struct TimelineEntry {
    /// `None` for one that is not stored.
    pub position: Option<i64>,
    /// On one line.
    pub json: String,
}

/// The owner emits each stored entry with its position as the message's id, and any other at QoS 0.
#[async_trait]
pub trait Timeline: Send + Sync + 'static {
    /// The position of the latest entry, or 0.
    async fn last(&self) -> Result<i64, StoreError>;

    /// The next entries with their positions. There are none only at the end.
    async fn read(&self, after: i64, limit: usize) -> Result<Vec<(i64, String)>, StoreError>;
}

#[derive(Default)]
struct Arrivals {
    entries: VecDeque<TimelineEntry>,
    bytes: usize,
    has_overflowed: bool,
}

#[derive(Default)]
struct Listener {
    arrivals: Mutex<Arrivals>,
    arrived: Notify,
}

impl Subscriber for Listener {
    fn principal(&self) -> Option<&Principal> {
        None
    }

    fn deliver(&self, messages: &[Message<'_>], _matched: &Matched) {
        let mut arrivals = self.arrivals.lock();
        for message in messages {
            arrivals.has_overflowed |= arrivals.bytes > LIVE_BYTES;
            if !arrivals.has_overflowed {
                arrivals.bytes += message.payload.len();
                let position = (message.qos > Qos::AtMostOnce).then_some(message.id);
                let json = String::from_utf8_lossy(message.payload).into_owned();
                arrivals.entries.push_back(TimelineEntry { position, json });
            }
        }
        self.arrived.notify_one();
    }
}

pub struct TimelineReader {
    context: Arc<Context>,
    reader: Arc<Principal>,
    topics: Vec<String>,
    timeline: Box<dyn Timeline>,
    key: i64,
    listener: Arc<Listener>,
    position: i64,
    is_behind: bool,
    /// A commit that was in doubt may have added entries that nobody was told of.
    recoveries: watch::Receiver<u64>,
    has_told_position: bool,
}

impl TimelineReader {
    /// Follows the entries that are emitted on `topics`, after a position or else from now on.
    pub async fn open(
        context: &Arc<Context>,
        reader: Arc<Principal>,
        topics: Vec<String>,
        timeline: impl Timeline,
        after: Option<i64>,
    ) -> Result<Self, Error> {
        topics.iter().try_for_each(|topic| reader.check(Action::Subscribe, topic))?;
        // Before subscribing, so that an entry in between is found on disk. A position beyond the end is from data
        // that a backup has replaced.
        let last = timeline.last().await?;
        let (key, listener) = (context.bus.new_key(), Arc::<Listener>::default());
        topics.iter().for_each(|topic| context.bus.subscribe(topic, key, Options::default(), listener.clone()));
        let opened = TimelineReader {
            context: context.clone(),
            reader,
            topics,
            timeline: Box::new(timeline),
            key,
            listener,
            position: after.map_or(last, |after| after.min(last)),
            is_behind: true,
            recoveries: context.store.recoveries(),
            has_told_position: after.is_some(),
        };
        context.settle().await;
        Ok(opened)
    }

    pub fn into_feed(self) -> Arc<dyn Feed> {
        Arc::new(LogFeed::new(self))
    }

    /// Waits for entries and returns up to `limit`. Dropping the future loses none.
    pub async fn next_entries(&mut self, limit: usize) -> Result<Vec<TimelineEntry>, Error> {
        loop {
            let entries = self.entries_at_hand(limit).await?;
            if !entries.is_empty() {
                return Ok(entries);
            }
            tokio::select! {
            () = self.listener.arrived.notified() => (),
            Ok(()) = self.recoveries.changed() => self.is_behind = true,
            }
        }
    }

    /// Up to `limit` of the entries that are there now.
    pub async fn entries_at_hand(&mut self, limit: usize) -> Result<Vec<TimelineEntry>, Error> {
        loop {
            self.topics.iter().try_for_each(|topic| self.reader.check(Action::Subscribe, topic))?;
            self.is_behind |= self.recoveries.borrow_and_update().has_changed();
            if self.is_behind {
                let stored = self.timeline.read(self.position, limit).await?;
                if let Some((position, _)) = stored.last() {
                    self.position = *position;
                    let entry = |(position, json)| TimelineEntry { position: Some(position), json };
                    return Ok(stored.into_iter().map(entry).collect());
                }
                self.is_behind = false;
            }
            let entries = self.take_live(limit);
            if !entries.is_empty() || !self.is_behind {
                return Ok(entries);
            }
        }
    }

    fn take_live(&mut self, limit: usize) -> Vec<TimelineEntry> {
        let (mut arrivals, mut entries) = (self.listener.arrivals.lock(), Vec::new());
        while entries.len() < limit {
            let Some(entry) = arrivals.entries.pop_front() else {
                self.is_behind = std::mem::take(&mut *arrivals).has_overflowed;
                break;
            };
            arrivals.bytes -= entry.json.len();
            if entry.position.is_none_or(|position| position > self.position) {
                self.position = entry.position.unwrap_or(self.position);
                entries.push(entry);
            }
        }
        entries
    }
}

impl Drop for TimelineReader {
    fn drop(&mut self) {
        self.topics.iter().for_each(|topic| self.context.bus.unsubscribe(topic, self.key));
    }
}

#[async_trait]
impl Log for TimelineReader {
    fn position(&self) -> i64 {
        self.position
    }

    async fn pull(&mut self, credit: usize) -> Result<Vec<Served>, Error> {
        let served = self.next_entries(credit).await?.into_iter().map(|entry| {
            let qos = if entry.position.is_some() { Qos::AtLeastOnce } else { Qos::AtMostOnce };
            let message = Envelope::new(Message::new(&self.topics[0], entry.json.as_bytes(), qos), None);
            Served { receipt: entry.position.unwrap_or_default(), message: Arc::new(message) }
        });
        Ok(served.collect())
    }
}

#[async_trait]
impl Source for TimelineReader {
    async fn next(&mut self) -> Result<Events, String> {
        let mut events = Events::default();
        if !std::mem::replace(&mut self.has_told_position, true) {
            events.mark(self.position);
            return Ok(events);
        }
        let entries = self.next_entries(ENTRIES_PER_WRITE).await.map_err(|error| error.to_string())?;
        entries.iter().for_each(|entry| events.push_json(entry.position, &entry.json));
        Ok(events)
    }
}
