//! Clients from their connection to their id.
//!
//! They get no acknowledgement, so a source may send the moment they have connected. Before it handles what it has
//! read, the source therefore asks the kernel for connections and ids that no task has seen yet. Accepting and reading
//! happen under the lobby's lock, so nothing is between the kernel and the lobby at that moment.

use super::client::{Client, Pace};
use super::elsewhere::{Advert, Receiver, Streams};
use super::line::{self, MAX_LINE_BYTES};
use crate::Relay;
use foldhash::HashMap;
use messaging_core::cluster::Cluster;
use messaging_core::listen::{self, Incoming, Listener, Stream};
use parking_lot::Mutex;
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Poll, ready};
use std::time::Duration;
use tokio::io::{AsyncRead, ReadBuf};

/// Long enough to type an id by hand.
const ID_TIMEOUT: Duration = Duration::from_secs(120);

struct Newcomer {
    client: Arc<Client>,
    /// What its task has read.
    input: Vec<u8>,
    /// To look at what that has not. `None` behind TLS or a proxy.
    socket: Option<std::net::TcpStream>,
}

/// A connection's node, which is 0 for this one, and its key there.
pub type Seat = (i64, i64);

/// A connection and its user, and its client if it has come rather than gone.
pub type Change = (Seat, u64, Option<Receiver>);

#[derive(Default)]
struct Room {
    listeners: Vec<Listener>,
    newcomers: HashMap<i64, Newcomer>,
    members: HashMap<Seat, (u64, Receiver)>,
    cluster: Option<Cluster>,
    /// While a source is connected: what it has not taken in.
    changes: Option<Vec<Change>>,
}

impl Room {
    fn register(&mut self, key: i64, user: u64) {
        if let Some(Newcomer { client, .. }) = self.newcomers.remove(&key) {
            self.seat((0, key), Some((user, Receiver::Here(client))));
        }
    }

    fn seat(&mut self, seat @ (node, key): Seat, member: Option<(u64, Receiver)>) {
        if let Some(cluster) = self.cluster.as_ref().filter(|_| node == 0) {
            cluster.advertise::<Streams>(&Advert::Client(key), member.as_ref().map(|(user, _)| user));
        }
        let change = match member {
            Some((user, client)) => {
                self.members.insert(seat, (user, client.clone()));
                Some((seat, user, Some(client)))
            }
            None => self.members.remove(&seat).map(|(user, _)| (seat, user, None)),
        };
        if let Some(changes) = &mut self.changes {
            changes.extend(change);
        }
    }

    fn client(&self, key: i64) -> Option<&Arc<Client>> {
        match self.members.get(&(0, key))? {
            (_, Receiver::Here(client)) => Some(client),
            _ => None,
        }
    }

    fn clients(&self) -> impl Iterator<Item = &Arc<Client>> {
        self.members.keys().filter(|(node, _)| *node == 0).filter_map(|(_, key)| self.client(*key))
    }

    /// Takes in who has connected, up to this very moment.
    fn admit_waiting(&mut self, relay: &Arc<Relay>) {
        for index in 0..self.listeners.len() {
            while let Some(incoming) = self.listeners[index].accept_now() {
                self.welcome(relay, incoming);
            }
        }
        let ids = self.newcomers.iter().filter_map(|(key, newcomer)| {
            let mut unread = [0; MAX_LINE_BYTES];
            let count = newcomer.socket.as_ref()?.peek(&mut unread).ok()?;
            Some((*key, line::client_id(&[&newcomer.input, &unread[..count]].concat())?.ok()?))
        });
        Vec::from_iter(ids).into_iter().for_each(|(key, user)| self.register(key, user));
    }

    fn welcome(&mut self, relay: &Arc<Relay>, incoming: Incoming) {
        let (key, context) = (relay.context.bus.new_key(), &relay.context);
        if let Some(socket) =
            incoming.plain_socket().filter(|_| relay.config.load().clients.admits(incoming.address.ip()))
        {
            self.newcomers.insert(
                key,
                Newcomer {
                    client: Arc::new(Client::new(context, incoming.address)),
                    input: Vec::new(),
                    socket: Some(socket),
                },
            );
        }
        context.tasks.spawn(attend(relay.clone(), key, incoming));
    }
}

pub struct Lobby(Mutex<Room>);

impl Lobby {
    pub fn new(cluster: Option<Cluster>) -> Self {
        Lobby(Mutex::new(Room { cluster, ..Room::default() }))
    }

    pub fn count(&self) -> usize {
        self.0.lock().clients().filter(|client| !client.has_left.load(Ordering::Relaxed)).count()
    }

    pub fn client(&self, key: i64) -> Option<Arc<Client>> {
        self.0.lock().client(key).cloned()
    }

    pub fn set_distant(&self, seat: Seat, member: Option<(u64, Receiver)>) {
        self.0.lock().seat(seat, member);
    }

    pub fn cut_off_all(&self) {
        self.0.lock().clients().for_each(|client| client.cut_off());
    }

    /// For a source on another node.
    pub fn muster(&self, relay: &Arc<Relay>) -> Pace {
        let room = &mut *self.0.lock();
        room.admit_waiting(relay);
        room.clients().map(|client| client.pace()).min().unwrap_or(Pace::Stuck)
    }

    /// A source has come, and is told of everybody; or it has gone.
    pub fn set_watched(&self, is_watched: bool) {
        let room = &mut *self.0.lock();
        room.changes = is_watched
            .then(|| room.members.iter().map(|(key, (user, client))| (*key, *user, Some(client.clone()))).collect());
    }

    /// Who has come or gone, up to this very moment.
    pub fn take_changes(&self, relay: &Arc<Relay>) -> Vec<Change> {
        let room = &mut *self.0.lock();
        room.admit_waiting(relay);
        room.changes.as_mut().map(std::mem::take).unwrap_or_default()
    }

    async fn read_id(&self, key: i64, stream: &mut Stream) -> io::Result<Arc<Client>> {
        poll_fn(|cx| {
            let room = &mut *self.0.lock();
            while let Some(newcomer) = room.newcomers.get_mut(&key) {
                let mut bytes = [0; MAX_LINE_BYTES];
                let mut buffer = ReadBuf::new(&mut bytes);
                ready!(Pin::new(&mut *stream).poll_read(cx, &mut buffer))?;
                if buffer.filled().is_empty() {
                    return Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into()));
                }
                newcomer.input.extend_from_slice(buffer.filled());
                if let Some(user) = line::client_id(&newcomer.input) {
                    room.register(key, user.map_err(|cause| io::Error::new(io::ErrorKind::InvalidData, cause))?);
                }
            }
            Poll::Ready(room.client(key).cloned().ok_or_else(|| io::ErrorKind::NotFound.into()))
        })
        .await
    }
}

pub fn open(relay: &Arc<Relay>, listeners: Vec<Listener>) {
    let count = listeners.len();
    relay.stream.lobby.0.lock().listeners = listeners;
    if let Some(cluster) = relay.context.cluster.clone() {
        relay.context.spawn_until_stop(relay.clone().follow_membership(cluster));
    }
    for index in 0..count {
        let shared = relay.clone();
        relay.context.tasks.spawn(async move {
            let accept = listen::keep_accepting(|cx| {
                let room = &mut *shared.stream.lobby.0.lock();
                let Some(listener) = room.listeners.get(index) else { return Poll::Pending };
                listener.poll_accept(cx).map_ok(|incoming| room.welcome(&shared, incoming))
            });
            shared.context.stopping.run_until_cancelled(accept).await;
            shared.stream.lobby.0.lock().listeners.clear();
        });
    }
}

async fn attend(relay: Arc<Relay>, key: i64, incoming: Incoming) {
    let (lobby, context) = (&relay.stream.lobby, &relay.context);
    let Some((mut stream, peer)) = incoming.open(context).await else { return };
    let is_known = {
        let room = &mut *lobby.0.lock();
        if room.client(key).is_none() && relay.config.load().clients.admits(peer.address.ip()) {
            let newcomer =
                || Newcomer { client: Arc::new(Client::new(context, peer.address)), input: Vec::new(), socket: None };
            room.newcomers.entry(key).or_insert_with(newcomer);
        }
        room.client(key).is_some() || room.newcomers.contains_key(&key)
    };
    let refusal = match is_known {
        false => Some("the address is not in `relay.clients.allowed_networks`".to_owned()),
        true => match context
            .stopping
            .run_until_cancelled(tokio::time::timeout(ID_TIMEOUT, lobby.read_id(key, &mut stream)))
            .await
        {
            Some(Ok(Ok(client))) => client.serve(context, &mut stream).await.ok().and(None),
            Some(Ok(Err(error))) => (error.kind() == io::ErrorKind::InvalidData).then(|| error.to_string()),
            Some(Err(_)) => Some("no id came in time".into()),
            None => None,
        },
    };
    {
        let room = &mut *lobby.0.lock();
        room.newcomers.remove(&key);
        room.seat((0, key), None);
    }
    if let Some(cause) = &refusal {
        tracing::warn!(address = %peer.address, "a client of the relay was refused: {cause}");
    }
    stream.close_with(context, refusal.map(|cause| format!("ERR {cause}\n")).unwrap_or_default().as_bytes()).await;
}
