//! One connection of a bridge, from CONNECT until it fails.

use super::{Bridge, outbox, properties};
use anyhow::{Context as _, anyhow, bail};
use foldhash::HashMap;
use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;
use messaging_core::bus::{Courier, Envelope, Message, Qos, Way};
use messaging_core::{Context, Refusal, clock, topic};
use rumqttc::v5::mqttbytes::v5::DisconnectReasonCode::{PacketTooLarge, PayloadFormatInvalid, TopicNameInvalid};
use rumqttc::v5::mqttbytes::v5::{
    ConnAck, Filter, Packet, PubAckReason, Publish, RetainForwardRule, SubscribeReasonCode,
};
use rumqttc::v5::mqttbytes::{self, QoS};
use rumqttc::v5::{AsyncClient, ConnectionError, Event, StateError};
use rumqttc::{NetworkOptions, Outgoing};
use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use tokio::sync::mpsc;

/// Unacknowledged messages in each direction.
const WINDOW: u16 = 256;
const PACKET_TOO_LARGE: u8 = 0x95;
const SESSION_EXPIRY_SECONDS: u32 = 30 * 24 * 3600;
const CONNECT_TIMEOUT_SECONDS: u64 = 20;
/// Requests never wait for room, or they and the events could wait for each other.
const REQUESTS: usize = 1 << 17;

struct Link<'a> {
    bridge: &'a Arc<Bridge>,
    context: &'a Context,
    client: AsyncClient,
    /// What the remote broker takes.
    max_packet_size: usize,
    takes_retained: bool,
    /// The id of the last message that was read from the outbox.
    last_read: i64,
    may_have_more: bool,
    /// Ids and topics of messages that the client library has, before and after it has given them a packet id.
    unnumbered: VecDeque<(i64, String)>,
    in_flight: HashMap<u16, (i64, String)>,
    finished: Vec<i64>,
}

pub async fn carry(bridge: &Arc<Bridge>, context: &Context) -> anyhow::Result<Infallible> {
    let (mut options, mut network) =
        (bridge.config.connection.as_ref().context("it was not prepared")?.0.clone(), NetworkOptions::new());
    network.set_tcp_nodelay(true);
    options.set_clean_start(false).set_session_expiry_interval(Some(SESSION_EXPIRY_SECONDS)).set_manual_acks(true);
    options
        .set_receive_maximum(Some(WINDOW))
        .set_outgoing_inflight_upper_limit(WINDOW)
        .set_max_packet_size(Some(crate::codec::MAX_PACKET_SIZE));
    options.set_network_options(network).set_connection_timeout(CONNECT_TIMEOUT_SECONDS);
    let ((client, mut events), (sender, receiver)) =
        (AsyncClient::new(options, REQUESTS), mpsc::channel(WINDOW.into()));
    let Event::Incoming(Packet::ConnAck(welcome)) = events.poll().await.map_err(explain)? else {
        bail!("no CONNACK came")
    };
    // The library's loop must not be dropped in the middle of a write, so its events come through a channel.
    let pump = async {
        loop {
            let event = events.poll().await;
            // Polled again, the library would reconnect by itself.
            let has_failed = event.is_err();
            if sender.send(event).await.is_err() || has_failed {
                return std::future::pending().await;
            }
        }
    };
    let mut link = Link::new(bridge, context, client, &welcome)?;
    let outcome = tokio::select! { outcome = link.run(receiver) => outcome, never = pump => never };
    // The next connection must not find what this one has delivered.
    link.delete_finished();
    context.store.write(0, |_| Box::pin(async { Ok(()) })).await?;
    outcome
}

fn explain(error: ConnectionError) -> anyhow::Error {
    match error {
        ConnectionError::ConnectionRefused(code) => anyhow!("the remote broker refused the connection: {code:?}"),
        error => anyhow!("{error}"),
    }
}

impl<'a> Link<'a> {
    fn new(
        bridge: &'a Arc<Bridge>,
        context: &'a Context,
        client: AsyncClient,
        welcome: &ConnAck,
    ) -> anyhow::Result<Self> {
        let limits = welcome.properties.as_ref();
        anyhow::ensure!(limits.and_then(|it| it.max_qos) != Some(0), "the remote broker takes no QoS 1");
        let filter = |path| Filter {
            path,
            qos: QoS::AtLeastOnce,
            nolocal: true,
            preserve_retain: true,
            retain_forward_rule: RetainForwardRule::OnNewSubscribe,
        };
        let filters = Vec::from_iter(bridge.config.inbound_filters().map(filter));
        if !filters.is_empty() {
            client.try_subscribe_many(filters)?;
        }
        *bridge.problem.lock() = None;
        tracing::info!(bridge = ?bridge.name, "a bridge is connected");
        let max_packet_size =
            limits.and_then(|it| it.max_packet_size).unwrap_or(crate::codec::MAX_PACKET_SIZE) as usize;
        let (takes_retained, (unnumbered, in_flight, finished)) =
            (limits.and_then(|it| it.retain_available) != Some(0), Default::default());
        Ok(Link {
            bridge,
            context,
            client,
            max_packet_size,
            takes_retained,
            last_read: 0,
            may_have_more: true,
            unnumbered,
            in_flight,
            finished,
        })
    }

    async fn run(
        &mut self,
        mut receiver: mpsc::Receiver<Result<Event, ConnectionError>>,
    ) -> anyhow::Result<Infallible> {
        // What has come in is acknowledged in order, once it is on disk for all who keep it.
        let (mut storing, mut events) = (FuturesOrdered::new(), Vec::new());
        loop {
            while self.may_have_more && self.unanswered() <= if self.is_careful() { 0 } else { usize::from(WINDOW / 2) }
            {
                self.send_more().await?;
            }
            self.delete_finished();
            tokio::select! {
                _ = receiver.recv_many(&mut events, WINDOW.into()), if storing.len() < 2 * usize::from(WINDOW) => {
                    for event in events.drain(..) {
                        let event = event.map_err(|error| self.fail(error))?;
                        let Some(publish) = self.handle(event)? else { continue };
                        let message = self.take_in(&publish, !storing.is_empty()).unwrap_or_else(|refusal| {
                            self.bridge.note_drop(&String::from_utf8_lossy(&publish.topic), &refusal.reason);
                            None
                        });
                        if message.is_none() && storing.is_empty() {
                            self.client.try_ack(&publish)?;
                            continue;
                        }
                        let stored = message.map(|message| self.context.store.write(message.size(), |writer| Box::pin(writer.publish(message))));
                        storing.push_back(async move { futures_util::future::OptionFuture::from(stored).await.transpose().map(|_| publish) });
                    }
                }
                Some(stored) = storing.next() => self.client.try_ack(&stored?)?,
                () = self.bridge.has_more.notified() => self.may_have_more = true,
            }
        }
    }

    fn unanswered(&self) -> usize {
        self.unnumbered.len() + self.in_flight.len()
    }

    fn is_careful(&self) -> bool {
        self.last_read < self.bridge.suspects_through.load(Ordering::Relaxed)
    }

    /// A message that ends every connection would hold up all behind it for ever.
    fn fail(&mut self, error: ConnectionError) -> anyhow::Error {
        let cause = match &error {
            // Mosquitto puts this code in a PUBACK, where the library does not expect it.
            ConnectionError::MqttState(StateError::Deserialization(mqttbytes::Error::InvalidConnectReturnCode(
                PACKET_TOO_LARGE,
            ))) => "PacketTooLarge".into(),
            ConnectionError::MqttState(StateError::ServerDisconnect {
                reason_code: code @ (PacketTooLarge | TopicNameInvalid | PayloadFormatInvalid),
                ..
            }) => format!("{code:?}"),
            _ => return explain(error),
        };
        self.bridge.suspects_through.fetch_max(self.last_read, Ordering::Relaxed);
        if let Some((id, topic)) =
            self.unnumbered.iter().chain(self.in_flight.values()).next().filter(|_| self.unanswered() == 1)
        {
            self.bridge.note_drop(topic, &format!("the remote broker answered {cause}"));
            self.finished.push(*id);
        }
        anyhow!("the remote broker refused a message: {cause}")
    }

    fn delete_finished(&mut self) {
        if !self.finished.is_empty() {
            outbox::delete(&self.context.store, self.bridge.clone(), std::mem::take(&mut self.finished));
        }
    }

    async fn send_more(&mut self) -> anyhow::Result<()> {
        let limit = if self.is_careful() { 1 } else { WINDOW / 2 };
        let messages =
            outbox::read(&mut self.context.store.read().await?, &self.bridge.name, self.last_read, limit.into())
                .await?;
        self.may_have_more = !messages.is_empty();
        for message in messages {
            let view = message.view();
            let mut publish = Publish::new(
                view.topic,
                QoS::AtLeastOnce,
                view.payload.to_vec(),
                Some(properties::outbound(&view, &self.bridge.config.mark)),
            );
            (self.last_read, publish.pkid) = (view.id, 1);
            if publish.size() > self.max_packet_size {
                self.bridge
                    .note_drop(view.topic, &format!("the remote broker takes at most {} bytes", self.max_packet_size));
            } else if !message.is_expired(clock::now()) {
                let (retain, properties) = (view.retain && self.takes_retained, publish.properties.unwrap_or_default());
                self.client.try_publish_with_properties(
                    view.topic,
                    publish.qos,
                    retain,
                    publish.payload,
                    properties,
                )?;
                self.unnumbered.push_back((view.id, view.topic.into()));
                continue;
            }
            self.finished.push(view.id);
        }
        Ok(())
    }

    /// Returns a message that has come in.
    fn handle(&mut self, event: Event) -> anyhow::Result<Option<Publish>> {
        match event {
            Event::Incoming(Packet::Publish(publish)) => return Ok(Some(publish)),
            Event::Outgoing(Outgoing::Publish(packet_id)) => {
                self.in_flight.extend(self.unnumbered.pop_front().map(|message| (packet_id, message)))
            }
            Event::Incoming(Packet::PubAck(answer)) => {
                let Some((id, topic)) = self.in_flight.remove(&answer.pkid) else { return Ok(None) };
                match answer.reason {
                    PubAckReason::Success | PubAckReason::NoMatchingSubscribers => (),
                    reason @ (PubAckReason::NotAuthorized
                    | PubAckReason::TopicNameInvalid
                    | PubAckReason::PayloadFormatInvalid) => {
                        self.bridge.note_drop(&topic, &format!("the remote broker answered {reason:?}"));
                    }
                    reason => bail!("the remote broker cannot take {topic:?} now: {reason:?}"),
                }
                self.finished.push(id);
            }
            Event::Incoming(Packet::SubAck(answer)) => {
                let filters = self.bridge.config.inbound_filters().zip(answer.return_codes);
                let refused = Vec::from_iter(
                    filters
                        .filter(|(_, code)| !matches!(code, SubscribeReasonCode::Success(_)))
                        .map(|(filter, _)| filter),
                );
                refused.iter().for_each(|filter| tracing::warn!(bridge = ?self.bridge.name, ?filter, "the remote broker refused a bridge's subscription"));
                *self.bridge.refused_filters.lock() = refused;
            }
            _ => (),
        }
        Ok(None)
    }

    /// Delivers a message live, or returns it for the writer.
    fn take_in(&self, publish: &Publish, is_behind_writer: bool) -> Result<Option<Envelope>, Refusal> {
        let (config, all) = (&self.bridge.config, publish.properties.clone().unwrap_or_default());
        // The remote session may still have the subscriptions of an earlier configuration.
        let local = str::from_utf8(&publish.topic).ok().and_then(|topic| config.to_local(topic));
        let Some((topic, block)) = local.zip(properties::inbound(&all, &config.mark)?) else { return Ok(None) };
        if !topic::is_plain(&topic) {
            return Err(Refusal::invalid("its local topic would start with $"));
        }
        let message = Message {
            properties: &block,
            retain: publish.retain,
            expires_at: all.message_expiry_interval.map(|seconds| clock::after_seconds(clock::now(), seconds)),
            ..Message::new(
                &topic,
                &publish.payload,
                if publish.qos == QoS::AtMostOnce { Qos::AtMostOnce } else { Qos::AtLeastOnce },
            )
        };
        let routes = self.context.bus.routes();
        let mut courier = Courier::new(&routes, None);
        if courier.way(&message)? != Way::Live || is_behind_writer {
            return Ok(Some(Envelope::new(message, None)));
        }
        courier.deliver_now(message);
        Ok(None)
    }
}
