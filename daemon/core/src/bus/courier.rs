//! The live way: routing as a function call on the publisher's task.

use super::{Entry, FIRST_LOCAL_KEY, Matches, Message, Qos, Routes, Subscriber};
use crate::auth::Principal;
use crate::{Refusal, topic};
use smallvec::SmallVec;
use std::sync::Arc;

/// The most messages that a subscriber is handed at once.
const RUN_LENGTH: usize = 64;

/// The way that a message has to take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// Nobody keeps it: deliver it now.
    Live,
    /// Somebody keeps it, but QoS 0 promises nothing: deliver it now, and give it to
    /// [`crate::store::Writer::keep`] before letting go of the routes.
    LiveAndKept,
    /// Give it to [`crate::store::Writer::publish`], which delivers it after the commit.
    Stored,
}

/// Carries the messages that one read brought from one sender.
///
/// Rights and subscribers are looked up once for each run of messages on the same topic, and each subscriber is
/// called once for the run. The routes are locked for as long as this lives, so nothing it remembers goes stale.
pub struct Courier<'a, 'm> {
    routes: &'a Routes,
    sender: Option<&'a Principal>,
    /// Subscribers with lower keys are passed by.
    lowest_key: i64,
    /// The topic that `way` and `receivers` are about.
    topic: SmallVec<[u8; 128]>,
    way: Option<(Qos, bool, Way)>,
    receivers_known: bool,
    receivers: Matches<'a, Arc<dyn Subscriber>>,
    run: SmallVec<[Message<'m>; RUN_LENGTH]>,
}

impl<'a, 'm> Courier<'a, 'm> {
    #[inline]
    pub fn new(routes: &'a Routes, sender: Option<&'a Principal>) -> Self {
        Courier::down_to(i64::MIN, routes, sender)
    }

    pub(crate) fn within_node(routes: &'a Routes, sender: Option<&'a Principal>) -> Self {
        Courier::down_to(FIRST_LOCAL_KEY, routes, sender)
    }

    /// For live messages that were published on another node.
    pub(crate) fn from_afar(routes: &'a Routes) -> Self {
        Courier::down_to(0, routes, None)
    }

    #[inline]
    fn down_to(lowest_key: i64, routes: &'a Routes, sender: Option<&'a Principal>) -> Self {
        let (topic, receivers, run) = (SmallVec::new(), SmallVec::new(), SmallVec::new());
        Courier { routes, sender, lowest_key, topic, way: None, receivers_known: false, receivers, run }
    }

    pub fn routes(&self) -> &Routes {
        self.routes
    }

    /// Checks the topic and the sender's rights, and says which way the message takes.
    #[inline]
    pub fn way(&mut self, message: &Message<'_>) -> Result<Way, Refusal> {
        self.turn_to(message.topic);
        match self.way {
            Some((qos, retain, way)) if qos == message.qos && retain == message.retain => Ok(way),
            _ => self.find_way(message),
        }
    }

    /// Delivers live, at the latest when the courier is dropped.
    #[inline]
    pub fn deliver(&mut self, message: Message<'m>) {
        self.find_receivers(message.topic);
        if self.run.len() == RUN_LENGTH {
            self.flush();
        }
        self.run.push(message);
    }

    /// Delivers a message that does not live as long as the courier.
    pub fn deliver_now(&mut self, message: Message<'_>) {
        self.find_receivers(message.topic);
        self.flush();
        self.hand_over(&[message]);
    }

    #[inline]
    fn turn_to(&mut self, topic: &str) {
        if self.topic[..] != *topic.as_bytes() {
            self.flush();
            self.topic.clear();
            self.topic.extend_from_slice(topic.as_bytes());
            (self.way, self.receivers_known) = (None, false);
        }
    }

    fn find_way(&mut self, message: &Message<'_>) -> Result<Way, Refusal> {
        self.routes.check_publish(self.sender, message)?;
        let way = match message.qos {
            _ if !topic::is_plain(message.topic) => Way::Stored,
            _ if !self.routes.is_kept(message) => Way::Live,
            // Or a new subscriber on another node could miss it both live and on disk.
            Qos::AtMostOnce if message.retain && self.routes.is_spread() => Way::Stored,
            Qos::AtMostOnce => Way::LiveAndKept,
            Qos::AtLeastOnce | Qos::ExactlyOnce => Way::Stored,
        };
        self.way = Some((message.qos, message.retain, way));
        Ok(way)
    }

    #[inline]
    fn find_receivers(&mut self, topic: &str) {
        self.turn_to(topic);
        if std::mem::replace(&mut self.receivers_known, true) {
            return;
        }
        let Courier { routes, sender, lowest_key, .. } = *self;
        let admit = |entry: &Entry<Arc<dyn Subscriber>>| {
            let Some(reader) = entry.value.principal() else { return entry.key >= lowest_key };
            !(entry.options.no_local && reader.is_same_client(sender)) && routes.may_read(reader, topic)
        };
        routes.live.find(topic, admit, &mut self.receivers);
    }

    fn flush(&mut self) {
        if !self.run.is_empty() {
            self.hand_over(&self.run);
            self.run.clear();
        }
    }

    fn hand_over(&self, messages: &[Message<'_>]) {
        for (entry, matched) in &self.receivers {
            entry.value.deliver(messages, matched);
        }
    }
}

impl Drop for Courier<'_, '_> {
    fn drop(&mut self) {
        self.flush();
    }
}
