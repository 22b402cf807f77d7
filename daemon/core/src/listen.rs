//! TCP listeners.

use crate::Context;
use crate::config::Port;
use anyhow::anyhow;
use socket2::{Domain, Socket, TcpKeepalive, Type};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Duration;
use tokio::net::{TcpListener, TcpStream};

const BACKLOG: i32 = 4096;
/// Finds peers that vanished, in protocols or with settings that have no heartbeat.
const TCP_KEEPALIVE: Duration = Duration::from_secs(120);
const ACCEPT_RETRY: Duration = Duration::from_millis(250);

/// The other end of a connection.
#[derive(Clone, Copy, Debug)]
pub struct Peer {
    pub address: SocketAddr,
    /// The listener's address as configured.
    pub listener: SocketAddr,
    /// False for a page that could be anybody's, which gets no anonymous rights.
    pub may_be_anonymous: bool,
}

pub struct Listener {
    pub port: Port,
    /// Differs from the configured address when that has port 0.
    pub bound: SocketAddr,
    socket: TcpListener,
}

impl Listener {
    pub(crate) fn bind(port: Port) -> anyhow::Result<Self> {
        let listener = bind(port.address).and_then(|socket| Ok(Listener { port, bound: socket.local_addr()?, socket }));
        listener.map_err(|error| {
            let Port { name, address } = port;
            let advice = match error.kind() {
                ErrorKind::AddrInUse => "Stop the program that has the port, or change",
                _ => "Check",
            };
            anyhow!("cannot listen on {address}: {error}. {advice} `{name}.listen`")
        })
    }

    /// Gives each new connection to `serve`, until the daemon stops.
    pub fn serve(self, context: &Context, mut serve: impl FnMut(TcpStream, Peer) + Send + 'static) {
        context.spawn_until_stop(async move {
            loop {
                match self.socket.accept().await {
                    Ok((stream, address)) => {
                        serve(stream, Peer { address, listener: self.port.address, may_be_anonymous: true });
                    }
                    Err(error) if error.kind() == ErrorKind::ConnectionAborted => (),
                    Err(error) => {
                        tracing::error!(listener = %self.bound, %error, "cannot accept a connection");
                        tokio::time::sleep(ACCEPT_RETRY).await;
                    }
                }
            }
        });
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
