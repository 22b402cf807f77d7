//! A connected client, as other tasks see it.

use crate::codec::encode::Dialect;
use crate::codec::{Fault, SubscribeOptions};
use crate::connection::Notice;
use crate::feed::FeedTask;
use crate::outbound::Outbound;
use compact_str::CompactString;
use foldhash::HashMap;
use messaging_core::auth::Principal;
use messaging_core::bus::{Matched, Message, Subscriber};
use messaging_core::clock::Millis;
use messaging_core::listen::Peer;
use parking_lot::Mutex;
use std::sync::{Arc, OnceLock};
use std::task::Waker;
use tokio::sync::Semaphore;

pub struct Subscription {
    pub options: SubscribeOptions,
    pub route: Route,
}

/// How a subscription's messages reach the client.
pub enum Route {
    Bus,
    Group,
    /// The module that owns the prefix serves it.
    Feed(#[expect(dead_code, reason = "dropping it stops the task")] FeedTask),
    /// Its owner refused it when the session was resumed, and is asked again from time to time.
    Dormant(#[expect(dead_code, reason = "dropping it stops the task")] FeedTask),
}

/// What other tasks leave for the connection's task.
pub struct Mailbox {
    pub outbound: Outbound,
    pub notices: Vec<Notice>,
    pub waker: Option<Waker>,
}

pub struct Client {
    /// Tells this connection from every other, on the bus too.
    pub key: i64,
    pub principal: Arc<Principal>,
    pub peer: Peer,
    pub dialect: Dialect,
    pub is_websocket: bool,
    pub is_bridge: bool,
    /// It asked for a session that outlasts the connection.
    pub is_lasting: bool,
    /// Seconds; 0 for none.
    pub keep_alive: u16,
    /// How many messages may be unacknowledged.
    pub window: u16,
    /// The Receive Maximum, if the client set one.
    pub asked_credit: Option<u16>,
    pub connected_at: Millis,
    /// The id of its stored session, if it has one.
    pub session: OnceLock<i64>,
    /// Only the connection's task changes them.
    pub subscriptions: Mutex<HashMap<CompactString, Subscription>>,
    pub mailbox: Mutex<Mailbox>,
    /// Closed once the connection has let go of its session.
    pub gone: Semaphore,
}

impl Client {
    /// Changes the mailbox, and wakes the connection's task if it is waiting.
    #[inline]
    pub fn post(&self, change: impl FnOnce(&mut Mailbox)) {
        let mut mailbox = self.mailbox.lock();
        change(&mut mailbox);
        let waker = mailbox.waker.take();
        drop(mailbox);
        if let Some(waker) = waker {
            waker.wake();
        }
    }

    pub fn notify(&self, notice: Notice) {
        self.post(|mailbox| mailbox.notices.push(notice));
    }

    pub fn close(&self, fault: Fault) {
        self.post(|mailbox| mailbox.outbound.close(fault));
    }

    pub async fn wait_until_gone(&self) {
        let _closed = self.gone.acquire().await;
    }

    pub fn id(&self) -> &str {
        &self.principal.client
    }

    pub fn session(&self) -> Option<i64> {
        self.session.get().copied()
    }

    /// Who it is in a shared subscription: its session, or else this connection. Session ids are positive.
    pub fn member_id(&self) -> i64 {
        self.session().unwrap_or(-self.key)
    }
}

impl Subscriber for Client {
    fn principal(&self) -> Option<&Principal> {
        Some(&self.principal)
    }

    fn deliver(&self, messages: &[Message<'_>], matched: &Matched) {
        self.post(|mailbox| mailbox.outbound.handle_live(messages, matched));
    }
}

/// Logs a line that names the client.
macro_rules! log_client {
    ($level:ident, $client:expr, $($rest:tt)+) => {
        tracing::$level!(
            client = ?messaging_core::auth::loggable($client.id()),
            user = ?$client.principal.user.name,
            address = %$client.peer.address,
            $($rest)+
        )
    };
}
pub(crate) use log_client;
