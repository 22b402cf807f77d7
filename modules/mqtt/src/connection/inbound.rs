//! What the packets of one read lead to.

use super::Connection;
use super::subscriptions::Request;
use super::units::{Answer, Operation, Submission};
use crate::client::log_client;
use crate::codec::{AckKind, Fault, Frame, Packet, Publish, Reason, encode, travelling_properties};
use crate::outbound::MAX_TOPIC_ALIASES;
use compact_str::CompactString;
use foldhash::HashSet;
use messaging_core::bus::{Courier, Envelope, Message, Qos, Way};
use messaging_core::{RefusalKind, clock, topic};

/// SUBSCRIBE and UNSUBSCRIBE packets share a commit up to this many bytes.
const MAX_REQUEST_BYTES: usize = 64 << 10;

#[derive(Default)]
pub struct Inbound {
    tables: Option<Box<Tables>>,
    /// QoS 1 messages whose PUBACK waits for the writer.
    unanswered: u32,
    refusals: u32,
}

/// Most clients use neither of these.
#[derive(Default)]
struct Tables {
    /// By alias, less one. Empty where none is set.
    aliases: Vec<CompactString>,
    received: HashSet<u16>,
}

/// Why handling stopped.
pub enum Stop {
    NeedsInput,
    /// The next packet has to see the effects of those before it.
    WaitsForWriter,
    Subscriptions(Vec<Request>),
    Disconnect {
        with_will: bool,
    },
}

/// What one read produces, passed on together at its end.
#[derive(Default)]
struct Harvest {
    replies: Vec<u8>,
    acks: Vec<(AckKind, u16, Reason)>,
    submission: Submission,
    messages: usize,
    is_idle: bool,
}

impl Connection {
    /// Handles the whole packets at the front of `input`, and moves it past them.
    pub(super) fn handle_input(&mut self, input: &mut &[u8]) -> Result<Stop, Fault> {
        let (bus, sender) = (self.broker.context.bus.clone(), self.client.principal.clone());
        let (routes, mut harvest) = (bus.routes(), Harvest::default());
        let stop = self.handle_packets(input, &mut Courier::new(&routes, Some(&sender)), &mut harvest);
        // Before the routes are let go, or a new subscriber could miss a retained message both live and on disk.
        self.submit(harvest.submission);
        drop(routes);

        self.broker.statistics.messages_received.add(harvest.messages);
        if !harvest.replies.is_empty() || !harvest.acks.is_empty() {
            let outbound = &mut self.client.mailbox.lock().outbound;
            outbound.reply(&harvest.replies);
            harvest
                .acks
                .into_iter()
                .try_for_each(|(kind, packet_id, reason)| outbound.handle_ack(kind, packet_id, reason))?;
            if harvest.is_idle {
                outbound.shrink();
            }
        }
        stop
    }

    fn handle_packets<'a>(
        &mut self,
        input: &mut &'a [u8],
        courier: &mut Courier<'_, 'a>,
        harvest: &mut Harvest,
    ) -> Result<Stop, Fault> {
        let (version, max_size) = (self.client.dialect.version, self.config.max_packet_size());
        let (mut requests, mut request_bytes) = (Vec::new(), 0);
        while let Some(frame) = Frame::split(input, max_size)? {
            if !frame.changes_subscriptions() || request_bytes >= MAX_REQUEST_BYTES {
                if !requests.is_empty() {
                    break;
                }
            } else if self.is_behind_writer(harvest) || self.replays.is_reading {
                return Ok(Stop::WaitsForWriter);
            } else {
                request_bytes += frame.size;
            }
            *input = &input[frame.size..];
            match Packet::decode(frame, version)? {
                Packet::Publish(publish) => self.handle_publish(publish, courier, harvest)?,
                Packet::Ack { kind: AckKind::PubRel, packet_id, .. } => self.handle_release(packet_id, harvest)?,
                Packet::Ack { kind, packet_id, reason } => harvest.acks.push((kind, packet_id, reason)),
                Packet::Subscribe(subscribe) => requests.push(Request::Subscribe(subscribe)),
                Packet::Unsubscribe(unsubscribe) => requests.push(Request::Unsubscribe(unsubscribe)),
                Packet::PingRequest => {
                    harvest.replies.extend_from_slice(&encode::PING_RESPONSE);
                    harvest.is_idle = true;
                }
                Packet::Disconnect { reason, session_expiry } => return self.handle_disconnect(reason, session_expiry),
            }
        }
        Ok(if requests.is_empty() { Stop::NeedsInput } else { Stop::Subscriptions(requests) })
    }

    /// Whether earlier packets are with the writer, so that later ones have to stay behind them.
    #[inline]
    fn is_behind_writer(&self, harvest: &Harvest) -> bool {
        self.pending.cost.ordered > 0 || harvest.submission.cost.ordered > 0
    }

    #[inline]
    fn handle_publish<'a>(
        &mut self,
        publish: Publish<'a>,
        courier: &mut Courier<'_, 'a>,
        harvest: &mut Harvest,
    ) -> Result<(), Fault> {
        let Publish { topic, qos, retain, packet_id, topic_alias, expiry_interval, properties, payload } = publish;
        let message = Message { id: 0, topic, payload, properties, qos, retain, expires_at: None };
        harvest.messages += 1;
        if topic_alias.is_none() && expiry_interval.is_none() {
            if self.take_message(&message, packet_id, courier, harvest)? {
                courier.deliver(message);
            }
            return Ok(());
        }
        let aliased = topic_alias.map(|alias| self.inbound.resolve_alias(alias, topic)).transpose()?;
        let message = Message {
            topic: aliased.as_deref().unwrap_or(topic),
            properties: &travelling_properties(properties),
            expires_at: expiry_interval.map(|seconds| clock::after_seconds(clock::now(), seconds)),
            ..message
        };
        if self.take_message(&message, packet_id, courier, harvest)? {
            courier.deliver_now(message);
        }
        Ok(())
    }

    /// Answers the message or passes it to the writer. Returns whether it is to be delivered now.
    #[inline]
    fn take_message(
        &mut self,
        message: &Message<'_>,
        packet_id: u16,
        courier: &mut Courier<'_, '_>,
        harvest: &mut Harvest,
    ) -> Result<bool, Fault> {
        let qos = message.qos;
        if qos > Qos::AtMostOnce && !self.admit(qos, packet_id)? {
            return self.answer(Answer::Accepted(qos, packet_id), harvest).map(|()| false);
        }
        let way = match courier.way(message) {
            Ok(way) => way,
            Err(refusal) => {
                check_topic(message.topic)?;
                let is_denial = refusal.kind == RefusalKind::Forbidden && !courier.routes().is_request(message.topic);
                let answer = Answer::Refused { qos, packet_id, is_denial, refusal: refusal.into() };
                return self.answer(answer, harvest).map(|()| false);
            }
        };
        // A stored session's QoS 2 packet id is on disk before anybody gets the message.
        let has_stored_id = qos == Qos::ExactlyOnce && self.client.session().is_some();
        let envelope = || Envelope::new(*message, Some(self.client.principal.clone()));
        if way == Way::Stored || has_stored_id || self.is_behind_writer(harvest) {
            harvest.submission.push(Operation::Publish(envelope(), packet_id));
            return Ok(false);
        }
        if way == Way::LiveAndKept {
            harvest.submission.push(Operation::Keep(envelope()));
        }
        self.accept(qos, packet_id, &mut harvest.replies);
        Ok(true)
    }

    /// Counts a QoS 1 or 2 message against the Receive Maximum. False for a repeat. [MQTT-4.3.3-10]
    #[inline]
    fn admit(&mut self, qos: Qos, packet_id: u16) -> Result<bool, Fault> {
        let inbound = &mut self.inbound;
        match qos {
            Qos::ExactlyOnce if !inbound.received().insert(packet_id) => return Ok(false),
            Qos::ExactlyOnce => (),
            _ => inbound.unanswered += 1,
        }
        let limit = self.config.receive_maximum.get();
        let unreleased = inbound.tables.as_ref().map_or(0, |tables| tables.received.len());
        if self.client.dialect.is_v5() && inbound.unanswered as usize + unreleased > limit.into() {
            let cause = format!("more than `mqtt.receive_maximum`, {limit}, messages are unacknowledged");
            return Err(Fault::new(Reason::RECEIVE_MAXIMUM_EXCEEDED, cause));
        }
        Ok(true)
    }

    fn handle_release(&mut self, packet_id: u16, harvest: &mut Harvest) -> Result<(), Fault> {
        let was_held = self.inbound.received().remove(&packet_id);
        if was_held && self.client.session().is_some() {
            harvest.submission.push(Operation::Release(packet_id));
            return Ok(());
        }
        self.answer(Answer::Released { packet_id, was_held }, harvest)
    }

    /// Answers go out in the order of their packets. [MQTT-4.6.0-2], [MQTT-4.6.0-3]
    #[inline]
    fn answer(&mut self, answer: Answer, harvest: &mut Harvest) -> Result<(), Fault> {
        if self.is_behind_writer(harvest) {
            harvest.submission.push(Operation::Answer(answer));
            return Ok(());
        }
        self.write_answer(answer, &mut harvest.replies)
    }

    #[inline]
    fn accept(&mut self, qos: Qos, packet_id: u16, replies: &mut Vec<u8>) {
        match qos {
            Qos::AtMostOnce => (),
            Qos::AtLeastOnce => {
                self.inbound.unanswered -= 1;
                encode::ack(replies, AckKind::PubAck, packet_id);
            }
            Qos::ExactlyOnce => encode::ack(replies, AckKind::PubRec, packet_id),
        }
    }

    #[inline]
    pub(super) fn write_answer(&mut self, answer: Answer, replies: &mut Vec<u8>) -> Result<(), Fault> {
        match answer {
            Answer::Accepted(qos, packet_id) => self.accept(qos, packet_id, replies),
            Answer::Released { packet_id, was_held: true } => encode::ack(replies, AckKind::PubComp, packet_id),
            Answer::Released { packet_id, was_held: false } => {
                let fault = Fault::new(Reason::PACKET_IDENTIFIER_NOT_FOUND, "no message with this id waits for PUBREL");
                self.client.dialect.negative_ack(replies, AckKind::PubComp, packet_id, &fault);
            }
            Answer::Refused { qos, packet_id, is_denial, refusal } => {
                // MQTT 3 cannot say no. Devices expect a denied publish to pass in silence; all else must not look stored.
                let (mut dialect, fault) = (self.client.dialect, Fault::from(*refusal));
                if !dialect.is_v5() && !is_denial {
                    return Err(fault);
                }
                self.log_refused_publish(fault.cause());
                // The code says it all, and some clients cannot read a PUBACK that has properties.
                dialect.wants_problem_information &= !is_denial;
                match qos {
                    Qos::AtMostOnce => (),
                    Qos::AtLeastOnce => {
                        self.inbound.unanswered -= 1;
                        dialect.negative_ack(replies, AckKind::PubAck, packet_id, &fault);
                    }
                    Qos::ExactlyOnce => {
                        self.inbound.received().remove(&packet_id);
                        dialect.negative_ack(replies, AckKind::PubRec, packet_id, &fault);
                    }
                }
            }
            Answer::NotKept(refusal) => self.log_refused_publish(&refusal.reason),
        }
        Ok(())
    }

    fn log_refused_publish(&mut self, cause: &str) {
        self.broker.statistics.messages_refused.add(1);
        self.log_refusal("publish", cause);
    }

    /// Logs the first ten, and then fewer and fewer.
    pub(super) fn log_refusal(&mut self, what: &str, cause: &str) {
        self.inbound.refusals = self.inbound.refusals.wrapping_add(1);
        let count = self.inbound.refusals;
        if count <= 10 || count.is_power_of_two() {
            log_client!(warn, self.client, count, "a {what} was refused: {cause}");
        }
    }

    fn handle_disconnect(&mut self, reason: Reason, session_expiry: Option<u32>) -> Result<Stop, Fault> {
        if let Some(seconds) = session_expiry {
            // MQTT 5, 3.14.2.2.2
            if self.session_expiry == 0 && seconds > 0 {
                return Err(Fault::protocol("DISCONNECT sets a session expiry, but CONNECT had none"));
            }
            self.session_expiry = seconds.min(self.config.max_session_expiry.seconds());
        }
        // [MQTT-3.14.4-3]
        Ok(Stop::Disconnect { with_will: reason != Reason::SUCCESS })
    }
}

/// A bad topic is a fault in the packet, not a refusal. [MQTT-1.5.4-2], [MQTT-3.3.2-2]
fn check_topic(topic: &str) -> Result<(), Fault> {
    let reason = if topic.contains('\0') { Reason::MALFORMED_PACKET } else { Reason::TOPIC_NAME_INVALID };
    topic::check_name(topic).map_err(|invalid| Fault::new(reason, invalid.reason))
}

impl Inbound {
    /// Packet ids of QoS 2 messages that the client has not released.
    #[inline]
    pub fn received(&mut self) -> &mut HashSet<u16> {
        &mut self.tables.get_or_insert_default().received
    }

    /// Sets the alias if there is a topic, and returns what it stands for.
    fn resolve_alias(&mut self, alias: u16, topic: &str) -> Result<CompactString, Fault> {
        // [MQTT-3.3.2-8], [MQTT-3.3.2-9]
        if !(1..=MAX_TOPIC_ALIASES).contains(&alias) {
            let cause = format!("the topic alias {alias} is not from 1 to {MAX_TOPIC_ALIASES}");
            return Err(Fault::new(Reason::TOPIC_ALIAS_INVALID, cause));
        }
        let (aliases, index) = (&mut self.tables.get_or_insert_default().aliases, usize::from(alias) - 1);
        if !topic.is_empty() {
            aliases.resize(aliases.len().max(index + 1), CompactString::default());
            aliases[index] = topic.into();
        }
        let known = aliases.get(index).filter(|topic| !topic.is_empty());
        known.cloned().ok_or_else(|| Fault::protocol(format!("the topic alias {alias} was never set")))
    }
}
