//! An MQTT client that does exactly what a test tells it, on a codec that is not the broker's.

use crate::patiently;
use bytes::{Buf, Bytes, BytesMut};
pub use mqtt_proto::v5::*;
pub use mqtt_proto::{Pid, QoS, QosPid};
use std::collections::VecDeque;
use std::net::SocketAddr;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

pub fn pid(number: u16) -> Pid {
    number.try_into().unwrap()
}

pub fn options(qos: u8) -> SubscriptionOptions {
    let max_qos = QoS::from_u8(qos).unwrap();
    SubscriptionOptions {
        max_qos,
        no_local: false,
        retain_as_published: false,
        retain_handling: RetainHandling::SendAtSubscribe,
    }
}

/// A PUBLISH with the packet id 1 if it needs one.
pub fn message(topic: &str, payload: impl AsRef<[u8]>, qos: u8) -> Publish {
    numbered(topic, payload, qos, 1)
}

pub fn numbered(topic: &str, payload: impl AsRef<[u8]>, qos: u8, packet_id: u16) -> Publish {
    let qos_pid = [QosPid::Level0, QosPid::Level1(pid(packet_id)), QosPid::Level2(pid(packet_id))][usize::from(qos)];
    Publish::new(qos_pid, topic.try_into().unwrap(), Bytes::copy_from_slice(payload.as_ref()))
}

pub fn retained(topic: &str, payload: impl AsRef<[u8]>, qos: u8) -> Publish {
    Publish { retain: true, ..message(topic, payload, qos) }
}

pub fn text(message: &Publish) -> String {
    String::from_utf8(message.payload.to_vec()).unwrap()
}

/// The payloads `0`, `1`, … of a range, as [`Client::publish_all`] takes and [`Client::receive_texts`] gives them.
pub fn numbers(range: std::ops::Range<usize>) -> Vec<String> {
    range.map(|number| number.to_string()).collect()
}

#[derive(Clone)]
pub struct Connector {
    address: SocketAddr,
    pub packet: Connect,
}

impl Connector {
    pub fn new(address: SocketAddr, client_id: &str) -> Self {
        Connector { address, packet: Connect::new(client_id.into(), 0) }
    }

    pub fn with(mut self, change: impl FnOnce(&mut Connect)) -> Self {
        change(&mut self.packet);
        self
    }

    pub fn token(self, token: &str) -> Self {
        self.login("", token)
    }

    /// What is empty is left out.
    pub fn login(self, user: &str, password: &str) -> Self {
        self.with(|packet| {
            packet.username = (!user.is_empty()).then(|| user.into());
            packet.password = (!password.is_empty()).then(|| password.to_owned().into());
        })
    }

    /// Resumes or creates a session that lasts an hour.
    pub fn stored(self) -> Self {
        self.with(|packet| (packet.clean_start, packet.properties.session_expiry_interval) = (false, Some(3600)))
    }

    pub fn receive_maximum(self, maximum: u16) -> Self {
        self.with(|packet| packet.properties.receive_max = Some(maximum))
    }

    pub fn will(self, topic: &str, payload: &'static str, delay: u32) -> Self {
        let mut will = LastWill::new(QoS::Level1, topic.try_into().unwrap(), payload.into());
        will.properties.delay_interval = Some(delay);
        self.with(|packet| packet.last_will = Some(will))
    }

    pub async fn attempt(&self) -> (Client, Connack) {
        let mut client = Client::open(self.address).await;
        client.send(self.packet.clone()).await;
        match client.next().await {
            Some(Packet::Connack(connack)) => (client, connack),
            other => panic!("expected CONNACK, got {other:?}"),
        }
    }

    /// The reason code of a CONNACK.
    pub async fn code(&self) -> u8 {
        self.attempt().await.1.reason_code as u8
    }

    pub async fn connect(&self) -> Client {
        let (client, connack) = self.attempt().await;
        assert_eq!(connack.reason_code as u8, 0, "{connack:?}");
        Client { session_present: connack.session_present, ..client }
    }

    pub async fn subscribed(&self, filter: &str, qos: u8) -> Client {
        let mut client = self.connect().await;
        assert_eq!(client.subscribe(filter, qos).await, qos);
        client
    }
}

pub struct Client {
    stream: TcpStream,
    input: BytesMut,
    /// Packets that came while the client waited for another.
    early: VecDeque<Packet>,
    pub session_present: bool,
}

impl Client {
    /// A socket on which nothing is sent yet.
    pub async fn open(address: SocketAddr) -> Self {
        let stream = TcpStream::connect(address).await.unwrap();
        stream.set_nodelay(true).unwrap();
        Client { stream, input: BytesMut::new(), early: VecDeque::new(), session_present: false }
    }

    /// A write that fails shows as the end of the connection when the client next reads.
    pub async fn send_bytes(&mut self, bytes: &[u8]) {
        let _ = patiently("a write", self.stream.write_all(bytes)).await;
    }

    pub async fn send(&mut self, packet: impl Into<Packet>) {
        self.send_bytes(packet.into().encode().unwrap().as_ref()).await;
    }

    /// The bytes of the next packet, in any version; `None` once the connection has ended.
    pub async fn next_bytes(&mut self) -> Option<Vec<u8>> {
        loop {
            if let Some(last) = self.input.iter().skip(1).position(|byte| byte & 0x80 == 0) {
                let length =
                    self.input[1..=1 + last].iter().rev().fold(0, |sum, byte| sum << 7 | usize::from(byte & 0x7f));
                if self.input.len() >= 2 + last + length {
                    return Some(self.input.copy_to_bytes(2 + last + length).into());
                }
            }
            self.input.reserve(64 << 10);
            patiently("a packet", self.stream.read_buf(&mut self.input)).await.ok().filter(|&count| count > 0)?;
        }
    }

    async fn read(&mut self) -> Option<Packet> {
        Some(Packet::decode(&self.next_bytes().await?).unwrap().unwrap())
    }

    pub async fn next(&mut self) -> Option<Packet> {
        match self.early.pop_front() {
            Some(packet) => Some(packet),
            None => self.read().await,
        }
    }

    /// The first packet that `pick` takes. Others stay for later.
    async fn wait_for<T>(&mut self, pick: impl Fn(&Packet) -> Option<T>) -> T {
        if let Some((index, found)) =
            self.early.iter().enumerate().find_map(|(index, packet)| Some((index, pick(packet)?)))
        {
            self.early.remove(index);
            return found;
        }
        loop {
            let packet =
                self.read().await.unwrap_or_else(|| panic!("the connection ended after {:?}", self.early.back()));
            match pick(&packet) {
                Some(found) => return found,
                None => self.early.push_back(packet),
            }
        }
    }

    /// The reason code of the SUBACK.
    pub async fn subscribe(&mut self, filter: &str, qos: u8) -> u8 {
        self.subscribe_with(filter, options(qos), None).await
    }

    pub async fn subscribe_with(&mut self, filter: &str, options: SubscriptionOptions, identifier: Option<u32>) -> u8 {
        let mut packet = Subscribe::new(pid(9), vec![(filter.try_into().unwrap(), options)]);
        packet.properties.subscription_id = identifier.map(|identifier| identifier.try_into().unwrap());
        self.send(packet).await;
        self.wait_for(|packet| if let Packet::Suback(ack) = packet { Some(ack.topics[0] as u8) } else { None }).await
    }

    pub async fn unsubscribe(&mut self, filter: &str) -> u8 {
        self.send(Unsubscribe::new(pid(9), vec![filter.try_into().unwrap()])).await;
        self.wait_for(|packet| if let Packet::Unsuback(ack) = packet { Some(ack.topics[0] as u8) } else { None }).await
    }

    /// Goes through the whole exchange, and returns the reason code of PUBACK or PUBREC.
    pub async fn try_publish(&mut self, message: Publish) -> u8 {
        let qos_pid = message.qos_pid;
        self.send(message).await;
        let code = if qos_pid == QosPid::Level0 { 0 } else { self.publish_answer().await };
        if let (QosPid::Level2(pid), 0) = (qos_pid, code) {
            self.send(Pubrel::new_success(pid)).await;
            self.wait_for(|packet| matches!(packet, Packet::Pubcomp(_)).then_some(())).await;
        }
        code
    }

    async fn publish_answer(&mut self) -> u8 {
        self.wait_for(|packet| match packet {
            Packet::Puback(ack) => Some(ack.reason_code as u8),
            Packet::Pubrec(ack) => Some(ack.reason_code as u8),
            _ => None,
        })
        .await
    }

    pub async fn publish(&mut self, message: Publish) {
        assert_eq!(self.try_publish(message).await, 0);
    }

    /// Publishes messages at QoS 1, many at a time, and returns at the last acknowledgement.
    pub async fn publish_many(&mut self, messages: impl IntoIterator<Item = Publish>) {
        let mut messages = messages.into_iter().peekable();
        while messages.peek().is_some() {
            let (mut bytes, mut count) = (Vec::new(), 0);
            for message in messages.by_ref().take(500) {
                count += 1;
                let packet = Packet::from(Publish { qos_pid: QosPid::Level1(pid(count)), ..message });
                bytes.extend_from_slice(packet.encode().unwrap().as_ref());
            }
            self.send_bytes(&bytes).await;
            for _ in 0..count {
                assert_eq!(self.publish_answer().await, 0);
            }
        }
    }

    pub async fn publish_all(&mut self, topic: &str, payloads: &[String]) {
        self.publish_many(payloads.iter().map(|payload| message(topic, payload, 1))).await;
    }

    /// The next message, not acknowledged.
    pub async fn peek(&mut self) -> Publish {
        self.wait_for(|packet| if let Packet::Publish(message) = packet { Some(message.clone()) } else { None }).await
    }

    pub async fn acknowledge(&mut self, message: &Publish) {
        match message.qos_pid {
            QosPid::Level0 => (),
            QosPid::Level1(pid) => self.send(Puback::new_success(pid)).await,
            QosPid::Level2(pid) => {
                self.send(Pubrec::new_success(pid)).await;
                self.wait_for(|packet| matches!(packet, Packet::Pubrel(release) if release.pid == pid).then_some(()))
                    .await;
                self.send(Pubcomp::new_success(pid)).await;
            }
        }
    }

    /// The next message, acknowledged.
    pub async fn receive(&mut self) -> Publish {
        let message = self.peek().await;
        self.acknowledge(&message).await;
        message
    }

    pub async fn receive_texts(&mut self, count: usize) -> Vec<String> {
        let mut texts = Vec::new();
        for _ in 0..count {
            texts.push(text(&self.receive().await));
        }
        texts
    }

    /// The messages, not acknowledged, that the broker had for this client by now.
    ///
    /// A subscription waits for all that the connection has with the writer, and the retained messages of the first
    /// are read there, so the answer to a second comes after everything committed before.
    pub async fn pending(&mut self) -> Vec<Publish> {
        self.subscribe("barrier", 0).await;
        self.unsubscribe("barrier").await;
        let (messages, others) = self.early.drain(..).partition(|packet| matches!(packet, Packet::Publish(_)));
        self.early = others;
        let message = |packet| if let Packet::Publish(message) = packet { Some(message) } else { None };
        VecDeque::into_iter(messages).filter_map(message).collect()
    }

    pub async fn expect_nothing(&mut self) {
        assert_eq!(self.pending().await, []);
    }

    /// Returns once the broker has put the session away and closed the connection.
    pub async fn disconnect(mut self) {
        self.send(Disconnect::new_normal()).await;
        while self.next_bytes().await.is_some() {}
    }

    /// Waits for the broker's DISCONNECT and the end of the connection, and returns the reason code.
    pub async fn closed(&mut self) -> u8 {
        let code =
            self.wait_for(|packet| if let Packet::Disconnect(it) = packet { Some(it.reason_code as u8) } else { None });
        let code = code.await;
        assert_eq!(self.next_bytes().await, None);
        code
    }
}

/// A short packet of any version, from its first byte and its fields.
pub fn frame(first_byte: u8, fields: &[&[u8]]) -> Vec<u8> {
    let body = fields.concat();
    assert!(body.len() < 128);
    [&[first_byte, body.len() as u8][..], &body].concat()
}

/// A string with its length in front.
pub fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat()
}

/// Connects with MQTT 3.1 (`level` 3) or 3.1.1 (4), and returns the two bytes of the CONNACK.
pub async fn connect_v3(
    address: SocketAddr,
    level: u8,
    client_id: &str,
    clean: bool,
    login: (&str, &str),
) -> (Client, [u8; 2]) {
    let name = string(if level == 3 { "MQIsdp" } else { "MQTT" });
    let flags = [level, 0xc0 | u8::from(clean) << 1, 0, 0];
    let mut client = Client::open(address).await;
    client.send_bytes(&frame(0x10, &[&name, &flags, &string(client_id), &string(login.0), &string(login.1)])).await;
    let [0x20, 2, flags, code] = client.next_bytes().await.unwrap()[..] else { panic!("expected CONNACK") };
    (client, [flags, code])
}
