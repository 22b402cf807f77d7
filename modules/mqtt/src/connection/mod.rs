//! One task for each connection. It owns the socket; the files beside this one decide what to do.

mod closing;
mod handshake;
mod inbound;
mod replay;
mod socket;
mod subscriptions;
mod units;

use crate::Broker;
use crate::client::{Client, log_client};
use crate::codec::{Fault, Reason, Will};
use closing::Ending;
use futures_util::FutureExt;
use handshake::Arrival;
use inbound::{Inbound, Stop};
use messaging_core::Error;
use messaging_core::listen::Peer;
use replay::{ReplayPage, Replays};
use socket::{Socket, Stream};
use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;
use subscriptions::Request;
use tokio::time::{Instant, Sleep};
use units::{Answer, Cost, Pending};

/// What the writer tells a connection.
pub enum Notice {
    Answered(Result<(Cost, Vec<Answer>), Error>),
    Replayed(Result<ReplayPage, Error>),
}

/// What takes a connection out of its loop.
enum Event {
    Subscriptions(Vec<Request>),
    End(Ending),
}

impl From<Fault> for Event {
    fn from(fault: Fault) -> Self {
        Event::End(Ending::Fault(fault))
    }
}

struct Connection {
    broker: Arc<Broker>,
    /// As it was when the client was told its limits.
    config: Arc<crate::Config>,
    client: Arc<Client>,
    /// Seconds.
    session_expiry: u32,
    will: Option<Box<Will>>,
    inbound: Inbound,
    pending: Pending,
    replays: Replays,
    /// The socket's unused input may hold whole packets.
    has_unread_packets: bool,
    has_joined_group: bool,
    has_logged_drops: bool,
    has_failed_answer: bool,
    /// What its subscriptions count for against `mqtt.max_subscriptions`.
    subscription_weight: u32,
    last_input: Instant,
}

/// Serves a client until it is gone.
///
/// Most clients are idle most of the time, so the steps that they are not in live in boxes of their own.
pub fn serve<S: Stream>(broker: Arc<Broker>, stream: S, peer: Peer, is_websocket: bool) -> impl Future<Output = ()> {
    let mut socket = Socket::new(stream);
    let arrival = Box::new(Arrival { broker, peer, is_websocket });
    async move {
        let Some(mut connection) = Box::pin(handshake::accept(arrival, &mut socket)).await else {
            return;
        };
        let ending = AssertUnwindSafe(connection.run(&mut socket)).catch_unwind().await;
        let ending =
            ending.unwrap_or_else(|_| Ending::Fault(Fault::new(Reason::UNSPECIFIED_ERROR, "the broker panicked")));
        Box::pin(connection.close(&mut socket, ending)).await;
    }
}

impl Connection {
    async fn run<S: Stream>(&mut self, socket: &mut Socket<S>) -> Ending {
        let mut timer = pin!(tokio::time::sleep_until(self.last_input + self.patience()));
        loop {
            let requests = match poll_fn(|cx| self.poll_event(socket, timer.as_mut(), cx)).await {
                Event::Subscriptions(requests) => requests,
                Event::End(ending) => return ending,
            };
            if let Err(error) = Box::pin(self.change_subscriptions(requests)).await {
                return Ending::Fault(error.into());
            }
        }
    }

    fn poll_event<S: Stream>(
        &mut self,
        socket: &mut Socket<S>,
        timer: Pin<&mut Sleep>,
        cx: &mut Context<'_>,
    ) -> Poll<Event> {
        // Input comes first, so that a DISCONNECT which has arrived counts even if a new connection has taken over.
        let turn = self.poll_input(socket, cx).and_then(|more| Ok(more | self.poll_mailbox(socket, cx)?));
        match turn {
            Err(event) => return Poll::Ready(event),
            // Going to the back of the queue lets the receivers write before more is read for them.
            Ok(true) => cx.waker().wake_by_ref(),
            Ok(false) => (),
        }
        self.poll_keep_alive(timer, cx).map(Event::from)
    }

    fn is_paused(&self) -> bool {
        self.has_unread_packets || self.pending.is_over_bound(&self.broker.context.store)
    }

    /// Handles one read. Returns whether there may be more.
    fn poll_input<S: Stream>(&mut self, socket: &mut Socket<S>, cx: &mut Context<'_>) -> Result<bool, Event> {
        if self.has_unread_packets {
            self.last_input = Instant::now();
            let stop = socket.reread(|input| self.handle_input(input));
            self.handle_stop(stop)?;
        }
        if self.is_paused() {
            return Ok(false);
        }
        let read = socket.read(cx, |input| self.handle_input(input));
        if let Some(stop) = read.value {
            self.last_input = Instant::now();
            self.broker.statistics.bytes_received.add(read.bytes);
            self.handle_stop(stop)?;
        }
        socket.account(&self.broker.context.transfers).map_err(Fault::from)?;
        match read.more {
            Poll::Pending => Ok(false),
            Poll::Ready(Ok(())) => Ok(true),
            // The next read finds the end again, after the packets before it are handled.
            Poll::Ready(Err(_)) if self.has_unread_packets => Ok(false),
            Poll::Ready(Err(error)) => Err(Event::End(Ending::Lost(error))),
        }
    }

    fn handle_stop(&mut self, stop: Result<Stop, Fault>) -> Result<(), Event> {
        self.has_unread_packets = !matches!(stop, Ok(Stop::NeedsInput));
        match stop? {
            Stop::NeedsInput | Stop::WaitsForWriter => Ok(()),
            Stop::Subscriptions(requests) => Err(Event::Subscriptions(requests)),
            Stop::Disconnect { with_will } => Err(Event::End(Ending::Disconnected { with_will })),
        }
    }

    /// Writes what is waiting and acts on what other tasks left. Returns whether paused input may go on.
    fn poll_mailbox<S: Stream>(&mut self, socket: &mut Socket<S>, cx: &mut Context<'_>) -> Result<bool, Event> {
        let mut may_resume = false;
        loop {
            let can_send = socket.poll_write(cx).is_ready();
            let mut mailbox = self.client.mailbox.lock();
            let notices = std::mem::take(&mut mailbox.notices);
            let outbound = &mut mailbox.outbound;
            let chunk = if can_send { outbound.poll_chunk() } else { None };
            let (progress, page) = (outbound.poll_progress(), outbound.poll_page_request());
            let replay = self.replays.is_waiting() && outbound.hold_for_replay();
            let (fault, has_dropped) = (outbound.fault.clone(), outbound.dropped > 0);
            let is_idle = notices.is_empty() && chunk.is_none();
            if is_idle && mailbox.waker.is_none() {
                mailbox.waker = Some(cx.waker().clone());
            }
            drop(mailbox);

            if let Some((bytes, messages)) = chunk {
                self.broker.statistics.count_sent(bytes.len(), messages);
                socket.send(bytes);
            }
            self.submit_progress(progress);
            page.into_iter().for_each(|after| self.request_page(after));
            if replay {
                self.request_replay_page();
            }
            if has_dropped && !std::mem::replace(&mut self.has_logged_drops, true) {
                log_client!(
                    warn,
                    self.client,
                    "messages are being dropped: the client reads too slowly or takes none so large"
                );
            }
            if !notices.is_empty() && self.is_paused() {
                (may_resume, self.last_input) = (true, Instant::now());
            }
            let handled = notices.into_iter().map(|notice| self.handle_notice(notice)).fold(Ok(()), Result::and);
            fault.map_or(handled, Err)?;
            if is_idle {
                return Ok(may_resume);
            }
        }
    }

    fn handle_notice(&mut self, notice: Notice) -> Result<(), Fault> {
        match notice {
            Notice::Answered(outcome) => self.handle_answers(outcome),
            Notice::Replayed(page) => self.handle_replay_page(page),
        }
    }

    /// How long the client may be silent. [MQTT-3.1.2-22]
    fn patience(&self) -> Duration {
        Duration::from_millis(u64::from(self.client.keep_alive) * 1500)
    }

    /// The timer is moved only when it fires, not with every packet.
    fn poll_keep_alive(&mut self, mut timer: Pin<&mut Sleep>, cx: &mut Context<'_>) -> Poll<Fault> {
        while self.client.keep_alive > 0 && timer.as_mut().poll(cx).is_ready() {
            let now = Instant::now();
            let deadline = if self.is_paused() { now } else { self.last_input } + self.patience();
            if deadline <= now {
                return Poll::Ready(Fault::new(
                    Reason::KEEP_ALIVE_TIMEOUT,
                    "nothing came for 1.5 times the keep-alive",
                ));
            }
            timer.as_mut().reset(deadline);
        }
        Poll::Pending
    }
}
