//! From a new socket to a client with its session.

use super::socket::{Socket, Stream};
use super::{Connection, closing};
use crate::Broker;
use crate::client::{Client, Mailbox, log_client};
use crate::codec::encode::{Dialect, Welcome};
use crate::codec::{Connect, Fault, Frame, Reason, Version};
use crate::outbound::{MAX_TOPIC_ALIASES, MAX_WINDOW, Outbound, Wire};
use crate::sessions::{Opened, Sessions, Terms, sql};
use messaging_core::auth::{self, LoginError, Principal};
use messaging_core::bus::Allowance;
use messaging_core::listen::Peer;
use messaging_core::{Error, clock, topic};
use parking_lot::Mutex;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;
use tokio::sync::Semaphore;
use tokio::time::Instant;

/// Room for a will, a user name and a password of the largest size. It bounds what is held before a login.
const MAX_CONNECT_BYTES: usize = 512 << 10;
const MAX_CLIENT_ID_BYTES: usize = 1024;
/// How long another node gets to put a session away, with all that its client had sent.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(2);
const FIRST_HANDOVER_PAUSE: Duration = Duration::from_millis(2);

/// Who asked to connect, as far as that is known, for the answer and the log.
struct Applicant {
    dialect: Dialect,
    client_id: String,
    user: String,
    /// Says more than the client is told.
    login_error: Option<LoginError>,
}

pub struct Arrival {
    pub broker: Arc<Broker>,
    pub peer: Peer,
    pub is_websocket: bool,
}

/// Returns the connection once CONNACK is on its way; or refuses it, says why, and closes.
pub async fn accept<S: Stream>(arrival: Box<Arrival>, socket: &mut Socket<S>) -> Option<Connection> {
    let Arrival { broker, peer, is_websocket } = *arrival;
    let dialect = Dialect::of(Version::V311);
    let mut applicant = Applicant { dialect, client_id: String::new(), user: String::new(), login_error: None };
    let fault = match admit(&broker, socket, (peer, is_websocket), &mut applicant).await {
        Ok(connection) => return connection,
        Err(fault) => fault,
    };
    let cause = applicant.login_error.map_or_else(|| fault.cause().to_owned(), |error| error.to_string());
    let (client, user) = (auth::loggable(&applicant.client_id), auth::loggable(&applicant.user));
    tracing::warn!(?client, ?user, address = %peer.address, "a connection was refused: {cause}");
    let mut answer = Vec::new();
    applicant.dialect.refuse_connection(&mut answer, &fault);
    closing::say_goodbye(&broker, socket, [answer]).await;
    None
}

async fn admit<S: Stream>(
    broker: &Arc<Broker>,
    socket: &mut Socket<S>,
    (peer, is_websocket): (Peer, bool),
    applicant: &mut Applicant,
) -> Result<Option<Connection>, Fault> {
    let (config, stopping) = (broker.config.load_full(), &broker.context.stopping);
    let first_packet = tokio::time::timeout(config.connect_timeout.0, read_connect(broker, socket));
    let Some(packet) = stopping.run_until_cancelled(first_packet).await else { return Ok(None) };
    let Some(packet) = packet.map_err(|_| Fault::protocol("no CONNECT came within `mqtt.connect_timeout`"))?? else {
        return Ok(None);
    };
    applicant.dialect = Dialect::of(Connect::version(&packet)?);
    let mut connect = Connect::decode(&packet)?;
    let Connect { version, max_packet_size, wants_problem_information, .. } = connect;
    applicant.dialect = Dialect { version, max_packet_size, wants_problem_information };
    applicant.client_id = connect.client_id.chars().take(MAX_CLIENT_ID_BYTES).collect();
    applicant.user = connect.user.unwrap_or_default().chars().take(MAX_CLIENT_ID_BYTES).collect();

    applicant.client_id = client_id(&connect)?;
    let Some(login) = stopping.run_until_cancelled(log_in(broker, &connect, &peer)).await else { return Ok(None) };
    let principal = login.map_err(|error| login_fault(*applicant.login_error.insert(error)))?;
    let principal = Arc::new(principal.with_client(&applicant.client_id));
    check_will(broker, &mut connect, &principal)?;

    let client = Arc::new(new_client(broker, &connect, principal, (peer, is_websocket), applicant.dialect));
    let mut connection = Connection {
        broker: broker.clone(),
        config: config.clone(),
        client,
        session_expiry: connect.session_expiry.min(config.max_session_expiry.seconds()),
        will: connect.will.take().map(Box::new),
        inbound: Default::default(),
        pending: Default::default(),
        replays: Default::default(),
        has_unread_packets: true,
        has_joined_group: false,
        has_logged_drops: false,
        has_failed_answer: false,
        subscription_weight: 0,
        last_input: Instant::now(),
    };
    broker.register(&connection.client).await;
    match connection.open_session(&connect).await {
        Ok(session_present) => {
            socket.send(connection.welcome(&connect, session_present));
        }
        Err(error) => {
            connection.leave(false).await;
            return Err(match error {
                Error::Refused(refusal) => refusal.into(),
                Error::Store(_) => Fault::new(Reason::SERVER_UNAVAILABLE, error.to_string()),
            });
        }
    }
    log_client!(debug, connection.client, version = version.name(), "connected");
    broker.announce(&connection.client, "connected", None);
    Ok(Some(connection))
}

/// The body of the CONNECT packet; `None` if the peer left without sending anything, as health checks do.
async fn read_connect<S: Stream>(broker: &Broker, socket: &mut Socket<S>) -> Result<Option<Vec<u8>>, Fault> {
    let max_packet_size = broker.config.load().max_packet_size();
    let take = |input: &mut &[u8]| {
        match input.first() {
            Some(0x10) => (),
            Some(0x16) => return Err(Fault::protocol("the client speaks TLS, and this listener does not")),
            Some(b'G' | b'P') => {
                return Err(Fault::protocol("the client speaks HTTP; WebSocket is at /mqtt of `http.listen`"));
            }
            // [MQTT-3.1.0-1]
            _ => return Err(Fault::protocol("the first packet is not CONNECT")),
        }
        let frame = Frame::split(input, max_packet_size)?;
        if input.len().min(frame.map_or(usize::MAX, |frame| frame.size)) > MAX_CONNECT_BYTES {
            return Err(Fault::new(Reason::PACKET_TOO_LARGE, format!("CONNECT is over {MAX_CONNECT_BYTES} bytes")));
        }
        Ok(frame.map(|frame| {
            *input = &input[frame.size..];
            frame.body.to_vec()
        }))
    };
    let mut has_begun = false;
    poll_fn(|cx| {
        let read = socket.read(cx, take);
        has_begun |= read.bytes > 0;
        socket.account(&broker.large_connects)?;
        match (read.value.transpose()?.flatten(), read.more) {
            (Some(packet), _) => return Poll::Ready(Ok(Some(packet))),
            (None, Poll::Ready(Err(_))) if !has_begun => return Poll::Ready(Ok(None)),
            (None, Poll::Ready(Err(error))) => {
                return Poll::Ready(Err(Fault::malformed(format!("CONNECT is cut short: {error}"))));
            }
            (None, Poll::Ready(Ok(()))) => cx.waker().wake_by_ref(),
            (None, Poll::Pending) => (),
        }
        Poll::Pending
    })
    .await
}

fn client_id(connect: &Connect<'_>) -> Result<String, Fault> {
    let refuse = |cause: String| Err(Fault::new(Reason::CLIENT_IDENTIFIER_NOT_VALID, cause));
    match (connect.client_id, connect.version) {
        ("", Version::V31) => refuse("MQTT 3.1 needs a client id".into()),
        // [MQTT-3.1.3-8] of 3.1.1
        ("", Version::V311) if !connect.clean_start => refuse("a stored session needs a client id".into()),
        ("", _) => Ok(format!("auto-{:032x}", u128::from_ne_bytes(auth::random_bytes()))),
        (id, _) if id.len() > MAX_CLIENT_ID_BYTES => {
            refuse(format!("a client id has at most {MAX_CLIENT_ID_BYTES} bytes"))
        }
        (id, _) => Ok(id.into()),
    }
}

async fn log_in(broker: &Broker, connect: &Connect<'_>, peer: &Peer) -> Result<Principal, LoginError> {
    broker.context.catch_up().await.map_err(|_| LoginError::CutOff)?;
    let auth = &broker.context.auth;
    let (name, secret) = (connect.user.unwrap_or_default(), connect.password.unwrap_or_default());
    if name.is_empty() && secret.is_empty() {
        return auth.without_secret(peer);
    }
    match auth.login(name, secret, peer).await {
        // Some devices send a factory name and password even to an open broker.
        Err(LoginError::UnknownUser) => auth.without_secret(peer).map_err(|_| LoginError::UnknownUser),
        login => login,
    }
}

fn login_fault(error: LoginError) -> Fault {
    let reason = match error {
        LoginError::Required | LoginError::Ended => Reason::NOT_AUTHORIZED,
        LoginError::Throttled => Reason::CONNECTION_RATE_EXCEEDED,
        LoginError::CutOff => Reason::SERVER_UNAVAILABLE,
        LoginError::UnknownUser | LoginError::Wrong | LoginError::OthersToken | LoginError::Jwt(_) => {
            Reason::BAD_USER_NAME_OR_PASSWORD
        }
    };
    Fault::new(reason, error.for_client())
}

/// A will is a publish, and is refused as one would be.
fn check_will(broker: &Broker, connect: &mut Connect<'_>, sender: &Principal) -> Result<(), Fault> {
    let Some(will) = &connect.will else { return Ok(()) };
    // Mosquitto's bridges have a will under `$SYS`, and must get in all the same.
    let (routes, topic) = (broker.context.bus.routes(), will.message.topic());
    match routes.check_publish(Some(sender), &will.message.view()) {
        Err(refusal) if !routes.is_request(topic) && (connect.version != Version::V5 || !topic::is_plain(topic)) => {
            tracing::warn!(client = ?auth::loggable(&sender.client), "a will is ignored: {refusal}");
            connect.will = None;
            Ok(())
        }
        checked => Ok(checked?),
    }
}

fn new_client(
    broker: &Broker,
    connect: &Connect<'_>,
    principal: Arc<Principal>,
    (peer, is_websocket): (Peer, bool),
    dialect: Dialect,
) -> Client {
    let (config, context) = (broker.config.load(), &broker.context);
    let window = connect.receive_maximum.unwrap_or(u16::MAX).min(config.max_in_flight.get()).min(MAX_WINDOW);
    // Only MQTT 5 has a way to tell the client.
    let limit = config.max_keep_alive.filter(|_| dialect.is_v5()).map(|limit| limit.seconds().clamp(1, 65_535) as u16);
    let keep_alive = limit.filter(|&limit| connect.keep_alive == 0 || connect.keep_alive > limit);
    let wire = Wire::new(dialect, connect.topic_alias_maximum);
    let outbound = Outbound::new(wire, window, Allowance::new(context.budget.clone()));
    Client {
        key: context.bus.new_key(),
        principal,
        peer,
        dialect,
        is_websocket,
        is_bridge: connect.is_bridge,
        is_lasting: connect.session_expiry > 0,
        keep_alive: keep_alive.unwrap_or(connect.keep_alive),
        window,
        // Some libraries spell out the default.
        asked_credit: connect.receive_maximum.filter(|&maximum| maximum < u16::MAX),
        connected_at: clock::now(),
        session: Default::default(),
        subscriptions: Default::default(),
        mailbox: Mutex::new(Mailbox { outbound, notices: Vec::new(), waker: None }),
        gone: Semaphore::new(0),
    }
}

impl Connection {
    /// Returns whether a session was resumed.
    async fn open_session(&mut self, connect: &Connect<'_>) -> Result<bool, Error> {
        let (store, client) = (&self.broker.context.store, self.client.clone());
        // Most clients have no stored session and want none. They need not wait for the writer.
        if self.session_expiry == 0
            && self.broker.context.cluster.is_none()
            && sql::find(&mut store.read().await?, client.principal.user.id, client.id()).await?.is_none()
        {
            return Ok(false);
        }
        let (started, mut pause) = (Instant::now(), FIRST_HANDOVER_PAUSE);
        loop {
            let is_forced = started.elapsed() >= HANDOVER_TIMEOUT;
            let terms = Terms { clean_start: connect.clean_start, expiry: self.session_expiry, is_forced };
            let (client, will) = (client.clone(), self.will.clone());
            let opened = store.write_with(move |sessions: &mut Sessions, unit| {
                Box::pin(async move { sessions.open(unit, &client, terms, will.as_deref()).await })
            });
            match opened.await? {
                Opened::Fresh => return Ok(false),
                Opened::Resumed { subscriptions, received } => {
                    received.into_iter().for_each(|packet_id| _ = self.inbound.received().insert(packet_id));
                    return self.restore_subscriptions(subscriptions).await.map(|()| true);
                }
                Opened::Elsewhere => tokio::time::sleep(pause).await,
            }
            pause *= 2;
        }
    }

    fn welcome(&self, connect: &Connect<'_>, session_present: bool) -> Vec<u8> {
        let (client, config, mut packet) = (&self.client, &self.config, Vec::new());
        let welcome = Welcome {
            session_present,
            session_expiry: Some(self.session_expiry).filter(|&granted| granted != connect.session_expiry),
            keep_alive: Some(client.keep_alive).filter(|&granted| granted != connect.keep_alive),
            assigned_client_id: connect.client_id.is_empty().then(|| client.id()),
            receive_maximum: config.receive_maximum.get(),
            max_packet_size: config.max_packet_size() as u32,
            topic_alias_maximum: MAX_TOPIC_ALIASES,
        };
        client.dialect.welcome(&mut packet, &welcome);
        packet
    }
}
