//! Sending retained messages to a new subscription, a page at a time, at the pace the client reads.

use super::{Connection, Notice};
use crate::client::Client;
use crate::codec::Fault;
use crate::outbound::{Delivery, Queued, Source};
use crate::sessions::{Sessions, sql};
use compact_str::CompactString;
use messaging_core::bus::{Matched, Qos};
use messaging_core::store::{Urgency, Writer};
use messaging_core::{Error, retained};
use std::collections::VecDeque;
use std::sync::Arc;

/// The most filters that one unit looks up.
const FILTERS_PER_UNIT: usize = 64;
/// A unit goes on to no further filter once it has found this many messages.
const MESSAGES_PER_UNIT: usize = 512;

pub struct Replay {
    pub filter: CompactString,
    pub matched: Matched,
    /// The topic to go on from; empty at the start.
    pub from: String,
}

#[derive(Default)]
pub struct Replays {
    #[expect(clippy::box_collection, reason = "every idle connection has this field")]
    waiting: Option<Box<VecDeque<Replay>>>,
    /// Some are with the writer.
    pub is_reading: bool,
}

impl Replays {
    #[inline]
    pub fn is_waiting(&self) -> bool {
        !self.is_reading && self.waiting.is_some()
    }

    fn change<T>(&mut self, change: impl FnOnce(&mut VecDeque<Replay>) -> T) -> T {
        let result = change(self.waiting.get_or_insert_default());
        self.waiting.take_if(|waiting| waiting.is_empty());
        result
    }
}

pub struct ReplayPage {
    /// Those that are not going through the session's backlog.
    messages: Vec<Queued>,
    unfinished: VecDeque<Replay>,
}

impl Connection {
    /// Changes which replays wait, and holds live messages for the next page if the client is ready for one.
    /// Returns whether it is; then [`Connection::request_replay_page`] must follow.
    pub(super) fn change_replays(&mut self, change: impl FnOnce(&mut VecDeque<Replay>)) -> bool {
        self.replays.change(change);
        let outbound = &mut self.client.mailbox.lock().outbound;
        if self.replays.waiting.is_none() {
            outbound.handle_replay_page(Vec::new(), true);
            return false;
        }
        outbound.begin_replay();
        outbound.hold_for_replay()
    }

    pub(super) fn request_replay_page(&mut self) {
        let replays = self.replays.change(|waiting| waiting.drain(..waiting.len().min(FILTERS_PER_UNIT)).collect());
        self.replays.is_reading = true;
        let (client, notified) = (self.client.clone(), self.client.clone());
        self.broker.context.store.submit(
            0,
            Urgency::Now,
            |writer| Box::pin(read(writer, client, replays)),
            move |page| notified.notify(Notice::Replayed(page)),
        );
    }

    pub(super) fn handle_replay_page(&mut self, page: Result<ReplayPage, Error>) -> Result<(), Fault> {
        self.replays.is_reading = false;
        let ReplayPage { messages, unfinished } = page?;
        self.replays.change(|waiting| unfinished.into_iter().rev().for_each(|replay| waiting.push_front(replay)));
        let is_last = self.replays.waiting.is_none();
        self.client.mailbox.lock().outbound.handle_replay_page(messages, is_last);
        Ok(())
    }
}

async fn read(writer: &mut Writer, client: Arc<Client>, mut unfinished: VecDeque<Replay>) -> Result<ReplayPage, Error> {
    let session = writer.keeper::<Sessions>().0.session_of(&client)?;
    let (mut messages, mut count, mut bytes) = (Vec::new(), 0, 0);
    while count < MESSAGES_PER_UNIT
        && bytes < retained::PAGE_BYTES
        && let Some(replay) = unfinished.pop_front()
    {
        let mut page = retained::page(writer, &client.principal, &replay.filter, &replay.from).await?;
        client.mailbox.lock().outbound.remove_seen(&mut page.messages);
        let (sessions, unit) = writer.keeper::<Sessions>();
        for message in page.messages {
            (count, bytes) = (count + 1, bytes + message.size());
            let delivery = Delivery::retained(&message.view(), &replay.matched);
            match session.filter(|_| delivery.qos > Qos::AtMostOnce && unit.check_room().is_ok()) {
                Some(session) => sessions.add_retained(unit, session, message, delivery),
                None => messages.push(Queued::new(Arc::new(message), delivery, Source::Live)),
            }
        }
        if let Some(session) = session.filter(|_| replay.matched.qos > Qos::AtMostOnce) {
            sql::set_replay(&mut unit.db, session, &replay.filter, page.next.as_deref()).await?;
        }
        if let Some(from) = page.next {
            unfinished.push_front(Replay { from, ..replay });
            break;
        }
    }
    Ok(ReplayPage { messages, unfinished })
}
