//! The end of a connection: its session is put away, its will goes out, and the client hears why.

use super::Connection;
use super::socket::{Socket, Stream};
use crate::Broker;
use crate::client::log_client;
use crate::codec::{Fault, Reason, Will};
use crate::filter;
use crate::sessions::{Departure, Sessions};
use messaging_core::bus::{Courier, Way};
use messaging_core::{Error, clock};
use std::future::poll_fn;
use std::io;
use std::task::Poll;
use std::time::Duration;
use tokio::io::AsyncWriteExt;

/// How long a client gets to read its last bytes.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(30);
/// How long input is discarded after that. Closing with unread input would reset the connection, and the client
/// might never see the reason.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);
/// Both of the above together, while the daemon stops.
const STOP_TIMEOUT: Duration = Duration::from_millis(500);

pub enum Ending {
    Disconnected {
        with_will: bool,
    },
    Lost(io::Error),
    /// The broker ends it.
    Fault(Fault),
}

impl Connection {
    pub(super) async fn close<S: Stream>(&mut self, socket: &mut Socket<S>, ending: Ending) {
        let cause = match &ending {
            Ending::Disconnected { .. } => "the client disconnected".to_owned(),
            Ending::Lost(error) => format!("the connection was lost: {error}"),
            Ending::Fault(fault) => fault.cause().to_owned(),
        };
        match &ending {
            Ending::Fault(fault) => match fault.reason() {
                Reason::SERVER_SHUTTING_DOWN => log_client!(debug, self.client, "closed: {cause}"),
                Reason::SESSION_TAKEN_OVER | Reason::KEEP_ALIVE_TIMEOUT => {
                    log_client!(info, self.client, "closed: {cause}")
                }
                _ => log_client!(warn, self.client, "closed: {cause}"),
            },
            Ending::Lost(error) if error.kind() == io::ErrorKind::InvalidData => {
                log_client!(warn, self.client, "closed: {error}")
            }
            _ => log_client!(debug, self.client, "closed: {cause}"),
        }
        self.broker.announce(&self.client, "disconnected", Some(&cause));
        self.leave(!matches!(ending, Ending::Disconnected { with_will: false })).await;

        let chunks = {
            let outbound = &mut self.client.mailbox.lock().outbound;
            if outbound.dropped > 0 {
                self.broker.statistics.messages_dropped.add(outbound.dropped as usize);
                log_client!(warn, self.client, dropped = outbound.dropped, "messages were dropped for this connection");
            }
            match &ending {
                Ending::Fault(fault) => self.client.dialect.disconnect(outbound.wire.out(), fault),
                _ if outbound.wire.len() == 0 && socket.can_send() => return,
                _ => (),
            }
            Vec::from_iter(std::iter::from_fn(|| outbound.wire.take()).map(|(bytes, _)| bytes))
        };
        say_goodbye(&self.broker, socket, chunks).await;
    }

    /// Lets go of the bus and the session, so that the next connection with this client id can have them.
    pub(super) async fn leave(&mut self, with_will: bool) {
        self.client.close(Fault::new(Reason::UNSPECIFIED_ERROR, "the connection is closing"));
        let subscriptions = std::mem::take(&mut *self.client.subscriptions.lock());
        let shared_filters = subscriptions.keys().filter(|filter| filter::is_shared(filter)).cloned().collect();
        subscriptions.into_iter().for_each(|(filter, subscription)| self.stop_route(&filter, subscription));
        self.wait_for_writer().await;
        let progress = self.client.mailbox.lock().outbound.poll_progress();
        self.submit_progress(progress);
        let sent_through = self.client.mailbox.lock().outbound.finish();

        let will = self.will.take().filter(|_| with_will && self.client.principal.is_valid());
        if self.client.session().is_some() || self.has_joined_group {
            let will_delay = will.as_ref().map(|will| will.delay);
            let departure = Departure { session_expiry: self.session_expiry, will_delay, sent_through, shared_filters };
            if let Err(error) = self.put_session_away(departure).await {
                log_client!(error, self.client, "the session could not be put away: {error}");
            }
        }
        // A stored session has its will with it. Without one, the session ends now, and with it any delay.
        if let Some(will) = will.filter(|_| self.client.session().is_none())
            && let Err(error) = self.publish_will(&will).await
        {
            log_client!(warn, self.client, "the will was not published: {error}");
        }
        self.broker.unregister(&self.client);
    }

    /// What the client sent before it left is still stored, delivered and acknowledged.
    async fn wait_for_writer(&mut self) {
        poll_fn(|cx| {
            let notices = {
                let mut mailbox = self.client.mailbox.lock();
                mailbox.waker = Some(cx.waker().clone());
                std::mem::take(&mut mailbox.notices)
            };
            for notice in notices {
                // The connection is ending already.
                let _ = self.handle_notice(notice);
            }
            if self.pending.cost.ordered == 0 { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
        self.client.mailbox.lock().waker = None;
    }

    async fn put_session_away(&self, departure: Departure) -> Result<(), Error> {
        let client = self.client.clone();
        let closed = self.broker.context.store.write_with(|sessions: &mut Sessions, unit| {
            Box::pin(async move { Ok(sessions.close(unit, &client, departure).await?) })
        });
        closed.await
    }

    async fn publish_will(&self, will: &Will) -> Result<(), Error> {
        let (context, sender) = (&self.broker.context, &self.client.principal);
        let message = will.publish_as(sender.clone(), clock::now());
        {
            let routes = context.bus.routes();
            let mut courier = Courier::new(&routes, Some(sender));
            if courier.way(&message.view())? == Way::Live {
                courier.deliver_now(message.view());
                return Ok(());
            }
        }
        context.store.write(message.size(), |writer| Box::pin(writer.publish(message))).await.map(drop)
    }
}

/// Sends the last bytes, and gives the client time to read them.
pub async fn say_goodbye<S: Stream>(
    broker: &Broker,
    socket: &mut Socket<S>,
    chunks: impl IntoIterator<Item = Vec<u8>>,
) {
    let goodbye = async {
        let flush = async {
            poll_fn(|cx| socket.poll_write(cx)).await;
            for chunk in chunks {
                socket.send(chunk);
                poll_fn(|cx| socket.poll_write(cx)).await;
            }
            socket.stream.shutdown().await
        };
        if let Ok(Ok(())) = tokio::time::timeout(FLUSH_TIMEOUT, flush).await {
            let _ =
                tokio::time::timeout(DRAIN_TIMEOUT, tokio::io::copy(&mut socket.stream, &mut tokio::io::sink())).await;
        }
    };
    let cut_short = async {
        broker.context.stopping.cancelled().await;
        tokio::time::sleep(STOP_TIMEOUT).await;
    };
    tokio::select! {
        () = goodbye => (),
        () = cut_short => (),
    }
}
