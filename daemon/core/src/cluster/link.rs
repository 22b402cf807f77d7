//! What this node and one other say to each other, as records on a [`Stream`].

use super::Cluster;
use super::stream::{Header, Stream};
use crate::bus::{Allowance, Bus, Courier, Message};
use bytes::{Buf, BufMut, Bytes};
use foldhash::HashMap;
use parking_lot::Mutex;
use std::sync::Arc;
use std::time::Instant;
use tokio::sync::{Notify, oneshot};

const MESSAGES: u8 = 1;
const ADVERT: u8 = 2;
const WITHDRAWAL: u8 = 3;
/// Around all the adverts of a node. Those that do not come in between are withdrawn.
const ALL_ADVERTS: u8 = 4;
const END_OF_ADVERTS: u8 = 5;
const SIGNAL: u8 = 6;
const QUESTION: u8 = 7;
const ANSWER: u8 = 8;
/// There is news in PostgreSQL.
const BELL: u8 = 9;

struct Outgoing {
    stream: Stream,
    allowance: Allowance,
    /// It has been told all adverts, and is in reach. Otherwise nothing is added for it.
    is_open: bool,
    has_rung: bool,
    last_question: u64,
    questions: HashMap<u64, oneshot::Sender<Vec<u8>>>,
}

impl Outgoing {
    fn put(&mut self, kind: u8, body: impl FnOnce(&mut Vec<u8>)) {
        let out = &mut self.stream.unsent;
        out.put_u8(kind);
        out.put_u32(0);
        let start = out.len();
        body(out);
        let length = (out.len() - start) as u32;
        out[start - 4..start].copy_from_slice(&length.to_be_bytes());
    }

    fn put_advert(&mut self, key: &[u8], value: Option<&[u8]>) {
        self.put(if value.is_some() { ADVERT } else { WITHDRAWAL }, |out| {
            out.put_u32(key.len() as u32);
            out.put_slice(key);
            out.put_slice(value.unwrap_or_default());
        });
    }
}

#[derive(Default)]
struct Incoming {
    /// The start of a record whose end has not come.
    partial: Vec<u8>,
    /// Each with whether it has come since the last [`ALL_ADVERTS`].
    adverts: HashMap<Vec<u8>, (Vec<u8>, bool)>,
    is_closed: bool,
}

pub struct Link {
    pub own: i64,
    pub node: i64,
    outgoing: Mutex<Outgoing>,
    incoming: Mutex<Incoming>,
    has_output: Arc<Notify>,
}

impl Link {
    pub fn new(cluster: &Cluster, own: i64, node: i64) -> Self {
        let outgoing = Outgoing {
            stream: Stream::new(own, node, Instant::now()),
            allowance: Allowance::new(cluster.0.budget.clone()),
            is_open: false,
            has_rung: false,
            last_question: 0,
            questions: HashMap::default(),
        };
        Link {
            own,
            node,
            outgoing: outgoing.into(),
            incoming: Mutex::default(),
            has_output: cluster.0.has_output.clone(),
        }
    }

    pub fn is_in_reach(&self) -> bool {
        self.outgoing.lock().is_open
    }

    fn write<T>(&self, write: impl FnOnce(&mut Outgoing) -> Option<T>) -> Option<T> {
        let mut outgoing = Some(self.outgoing.lock()).filter(|outgoing| outgoing.is_open)?;
        if outgoing.stream.unsent_bytes() == 0 {
            self.has_output.notify_one();
        }
        write(&mut outgoing)
    }

    fn write_if_room(&self, kind: u8, body: impl FnOnce(&mut Vec<u8>)) -> bool {
        self.write(|outgoing| {
            outgoing.allowance.admits(outgoing.stream.unsent_bytes()).then(|| outgoing.put(kind, body))
        })
        .is_some()
    }

    pub fn forward(&self, messages: &[Message<'_>]) -> bool {
        self.write_if_room(MESSAGES, |out| messages.iter().for_each(|message| message.encode(out)))
    }

    pub fn signal(&self, signal: &[u8]) -> bool {
        self.write_if_room(SIGNAL, |out| out.put_slice(signal))
    }

    pub fn advertise(&self, key: &[u8], value: Option<&[u8]>) {
        self.write(|outgoing| {
            outgoing.put_advert(key, value);
            Some(())
        });
    }

    pub fn ring(&self) {
        self.write(|outgoing| (!std::mem::replace(&mut outgoing.has_rung, true)).then(|| outgoing.put(BELL, |_| ())));
    }

    pub fn ask(&self, signal: &[u8]) -> Option<oneshot::Receiver<Vec<u8>>> {
        self.write(|outgoing| {
            let ((sender, receiver), number) = (oneshot::channel(), outgoing.last_question + 1);
            outgoing.last_question = number;
            outgoing.questions.insert(number, sender);
            outgoing.put(QUESTION, |out| out.put_slice(&[&number.to_be_bytes(), signal].concat()));
            Some(receiver)
        })
    }

    /// Opens or shuts the link, by whether the other node is heard.
    pub fn watch(&self, cluster: &Cluster, now: Instant) {
        let is_wrong = |outgoing: &Outgoing| outgoing.is_open == outgoing.stream.is_silent(now);
        if !is_wrong(&self.outgoing.lock()) {
            return;
        }
        let (adverts, outgoing) = (cluster.0.adverts.lock(), &mut *self.outgoing.lock());
        outgoing.is_open = !outgoing.stream.is_silent(now);
        if outgoing.is_open {
            outgoing.put(ALL_ADVERTS, |_| ());
            adverts.iter().for_each(|(key, value)| outgoing.put_advert(key, Some(value)));
            outgoing.put(END_OF_ADVERTS, |_| ());
        } else {
            outgoing.questions.clear();
        }
    }

    pub fn poll_chunks(&self, size: usize, now: Instant) -> Vec<Bytes> {
        let outgoing = &mut *self.outgoing.lock();
        let chunks = outgoing.stream.poll_chunks(size, now);
        outgoing.has_rung &= outgoing.stream.unsent_bytes() > 0;
        outgoing.allowance.shrink_to(outgoing.stream.unsent_bytes());
        chunks
    }

    pub fn handle_chunk(&self, cluster: &Cluster, bus: &Bus, header: &Header, bytes: &[u8]) {
        let (incoming, now) = (&mut *self.incoming.lock(), Instant::now());
        let (is_next, is_pressing) = {
            let stream = &mut self.outgoing.lock().stream;
            (stream.handle_chunk(header, bytes.len(), now), stream.is_pressing())
        };
        self.watch(cluster, now);
        if is_pressing {
            self.has_output.notify_one();
        }
        if !is_next || incoming.is_closed {
            return;
        }
        let mut joined = std::mem::take(&mut incoming.partial);
        if !joined.is_empty() {
            joined.extend_from_slice(bytes);
        }
        let mut input = if joined.is_empty() { bytes } else { &joined };
        while let Some((kind, body)) = take_record(&mut input) {
            self.handle_record(cluster, bus, incoming, kind, body);
        }
        incoming.partial = if input.len() == joined.len() { joined } else { input.into() };
    }

    fn handle_record(
        &self,
        cluster: &Cluster,
        bus: &Bus,
        incoming: &mut Incoming,
        kind: u8,
        mut body: &[u8],
    ) -> Option<()> {
        match kind {
            MESSAGES => {
                let routes = bus.routes();
                let mut courier = Courier::from_afar(&routes);
                while !body.is_empty() {
                    courier.deliver(Message::decode(&mut body).ok()?);
                }
            }
            ADVERT | WITHDRAWAL => {
                let length = body.try_get_u32().ok()?;
                let (key, value) = (body.split_off(..length as usize)?, (kind == ADVERT).then_some(body));
                let old = match value {
                    Some(value) => incoming.adverts.insert(key.into(), (value.into(), true)),
                    None => incoming.adverts.remove(key),
                };
                if old.as_ref().map(|(old, _)| &old[..]) != value {
                    cluster.dispatch(key, |channel, key| channel.advert(self.node, key, value));
                }
            }
            ALL_ADVERTS => incoming.adverts.values_mut().for_each(|(_, is_fresh)| *is_fresh = false),
            END_OF_ADVERTS => self.withdraw(cluster, incoming, |is_fresh| !is_fresh),
            SIGNAL => drop(cluster.dispatch(body, |channel, signal| channel.signal(self.node, signal))),
            QUESTION => {
                let number = body.split_off(..8)?;
                let answer = cluster.dispatch(body, |channel, signal| channel.signal(self.node, signal));
                self.write(|outgoing| {
                    outgoing.put(ANSWER, |out| out.put_slice(&[number, &answer.unwrap_or_default()].concat()));
                    Some(())
                });
            }
            ANSWER => drop(self.outgoing.lock().questions.remove(&body.try_get_u64().ok()?)?.send(body.into())),
            BELL => cluster.0.store.look_soon(),
            _ => (),
        }
        Some(())
    }

    fn withdraw(&self, cluster: &Cluster, incoming: &mut Incoming, which: impl Fn(bool) -> bool) {
        for (key, _) in incoming.adverts.extract_if(|_, (_, is_fresh)| which(*is_fresh)) {
            cluster.dispatch(&key, |channel, key| channel.advert(self.node, key, None));
        }
    }

    pub fn close(&self, cluster: &Cluster) {
        let incoming = &mut *self.incoming.lock();
        incoming.is_closed = true;
        self.withdraw(cluster, incoming, |_| true);
        self.outgoing.lock().questions.clear();
    }
}

fn take_record<'a>(input: &mut &'a [u8]) -> Option<(u8, &'a [u8])> {
    let mut rest = *input;
    let (kind, length) = (rest.try_get_u8().ok()?, rest.try_get_u32().ok()?);
    let body = rest.split_off(..length as usize)?;
    *input = rest;
    Some((kind, body))
}
