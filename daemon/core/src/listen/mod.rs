//! Listeners: plain TCP, behind a proxy's header, and with TLS.

mod proxy;
mod stream;

pub use stream::Stream;

use crate::Context;
use crate::config::{Address, Port};
use anyhow::anyhow;
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;
use tokio::net::{TcpListener, TcpStream};

const BACKLOG: i32 = 4096;
/// Finds peers that vanished, in protocols or with settings that have no heartbeat.
const TCP_KEEPALIVE: Duration = Duration::from_secs(120);
const ACCEPT_RETRY: Duration = Duration::from_millis(250);
/// A small device can take seconds for a handshake.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);

/// The other end of a connection.
#[derive(Clone, Copy, Debug)]
pub struct Peer {
    /// Behind a trusted proxy, the client's own.
    pub address: SocketAddr,
    /// The listener's address as configured.
    pub listener: SocketAddr,
    /// False for a page that could be anybody's, which gets no rights without a login.
    pub may_be_anonymous: bool,
    pub is_secure: bool,
    /// The id of the user whom its client certificate names.
    pub certified: Option<std::num::NonZeroI64>,
}

impl Peer {
    pub(crate) fn new(address: SocketAddr, listener: SocketAddr) -> Self {
        Peer { address, listener, may_be_anonymous: true, is_secure: false, certified: None }
    }
}

pub struct Listener {
    pub port: Port,
    /// Differs from the configured address when that has port 0.
    pub bound: SocketAddr,
    socket: TcpListener,
}

/// A connection of which nothing has been read.
pub struct Incoming {
    socket: TcpStream,
    pub address: SocketAddr,
    port: Port,
}

impl Listener {
    pub(crate) fn bind(port: Port) -> anyhow::Result<Self> {
        let (name, address) = (port.name, port.address.socket);
        let listener = bind(address).and_then(|socket| Ok(Listener { port, bound: socket.local_addr()?, socket }));
        listener.map_err(|error| {
            let advice = match error.kind() {
                ErrorKind::AddrInUse => "Stop the program that has the port, or change",
                ErrorKind::PermissionDenied => "A port under 1024 needs CAP_NET_BIND_SERVICE; grant that, or change",
                _ => "Check",
            };
            anyhow!("cannot listen on {address}: {error}. {advice} `{name}.listen`")
        })
    }

    pub fn poll_accept(&self, cx: &mut std::task::Context<'_>) -> Poll<io::Result<Incoming>> {
        self.socket.poll_accept(cx).map_ok(|(socket, address)| Incoming { socket, address, port: self.port })
    }

    /// Asks the kernel, which may know of a connection that the runtime has not heard of yet.
    pub fn accept_now(&self) -> Option<Incoming> {
        let (socket, address) = SockRef::from(&self.socket).accept().ok()?;
        socket.set_nonblocking(true).ok()?;
        Some(Incoming {
            socket: TcpStream::from_std(socket.into()).ok()?,
            address: address.as_socket()?,
            port: self.port,
        })
    }

    /// Gives each new connection to `serve`, until the daemon stops.
    pub fn serve(self, context: &Arc<Context>, serve: impl Fn(Stream, Peer) + Send + Sync + 'static) {
        let (shared, serve) = (context.clone(), Arc::new(serve));
        let hand_on = move |incoming: Incoming| {
            if incoming.port.address.is_plain() {
                return serve(Stream::from(incoming.socket), Peer::new(incoming.address, incoming.port.address.socket));
            }
            let (context, serve) = (shared.clone(), serve.clone());
            shared.tasks.spawn(async move { incoming.open(&context).await.map(|(stream, peer)| serve(stream, peer)) });
        };
        context.spawn_until_stop(keep_accepting(move |cx| self.poll_accept(cx).map_ok(&hand_on)));
    }
}

/// Polls for connections for ever, and pauses after an error such as running out of files.
pub async fn keep_accepting(mut poll_accept: impl FnMut(&mut std::task::Context<'_>) -> Poll<io::Result<()>>) {
    loop {
        if let Some(error) = std::future::poll_fn(&mut poll_accept)
            .await
            .err()
            .filter(|error| error.kind() != ErrorKind::ConnectionAborted)
        {
            tracing::error!(%error, "cannot accept a connection");
            tokio::time::sleep(ACCEPT_RETRY).await;
        }
    }
}

impl Incoming {
    /// A second handle to the socket, if what comes on it is the client's own bytes.
    pub fn plain_socket(&self) -> Option<std::net::TcpStream> {
        self.port.address.is_plain().then(|| SockRef::from(&self.socket).try_clone().ok().map(Into::into)).flatten()
    }

    /// Reads the proxy's header and shakes hands, as far as the listener has those. A failure is logged.
    pub async fn open(self, context: &Context) -> Option<(Stream, Peer)> {
        let Address { socket: listener, is_tls, is_proxied } = self.port.address;
        let (mut socket, mut peer) = (self.socket, Peer::new(self.address, listener));
        let opening = async {
            // A check of the port, as a load balancer makes it, is not worth a line in the log.
            if (is_proxied || is_tls) && socket.peek(&mut [0]).await.unwrap_or_default() == 0 {
                return Ok(None);
            }
            if is_proxied {
                let is_trusted = context.config().trusted_proxies.contains(peer.address.ip());
                anyhow::ensure!(is_trusted, "the listener is for a proxy, and the address is not in `trusted_proxies`");
                peer.address = proxy::read_header(&mut socket).await?.unwrap_or(peer.address);
            }
            if is_tls { context.tls.accept(context, socket, &mut peer).await } else { Ok(Some(socket.into())) }
        };
        let opened =
            context.stopping.run_until_cancelled(tokio::time::timeout(HANDSHAKE_TIMEOUT, Box::pin(opening))).await?;
        match opened.unwrap_or_else(|_| Err(anyhow!("the handshake took too long"))) {
            Ok(stream) => Some((stream?, peer)),
            Err(cause) => {
                tracing::warn!(listener = self.port.name, address = %peer.address, "a connection was refused: {cause:#}");
                None
            }
        }
    }
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    socket.set_reuse_address(true)?;
    // Accepted sockets inherit these two, which saves system calls on each.
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(TCP_KEEPALIVE))?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    TcpListener::from_std(socket.into())
}
