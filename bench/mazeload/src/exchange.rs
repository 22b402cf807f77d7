//! Plays a plan against a server from one thread and compares what comes back.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr};
use std::thread::sleep;
use std::time::{Duration, Instant};

use mio::net::TcpStream;
use mio::{Events, Interest, Poll, Token};

use crate::options::Options;
use crate::plan::{Expected, Plan};

const SOURCE: Token = Token(usize::MAX);
const CHUNK: usize = 256 * 1024;
/// How long a refused connection is tried again, for a server that is still starting.
const STARTUP_GRACE: Duration = Duration::from_secs(5);
/// Spacing of connections, so that a short listen backlog does not overflow.
const CONNECT_GAP: Duration = Duration::from_micros(500);

struct Client<'a> {
    socket: TcpStream,
    expected: &'a Expected,
    /// Bytes received and found right.
    matched: usize,
    failed: bool,
}

impl Client<'_> {
    fn waiting(&self) -> bool {
        !self.failed && self.matched < self.expected.bytes.len()
    }

    /// Compares the next bytes, and describes the first difference.
    fn check(&mut self, got: &[u8]) -> Result<(), String> {
        let all = &self.expected.bytes;
        let rest = &all[self.matched..];
        if rest.starts_with(got) {
            self.matched += got.len();
            return Ok(());
        }
        let same = rest.iter().zip(got).take_while(|(a, b)| a == b).count();
        self.matched += same;
        let right = &all[..self.matched];
        let start = right.iter().rposition(|&b| b == b'\n').map_or(0, |i| i + 1);
        let seen = first_line(&[&right[start..], &got[same..]].concat());
        Err(if start == all.len() {
            format!("got {seen} after its last line")
        } else {
            format!("expected {}, got {seen}", first_line(&all[start..]))
        })
    }

    /// Reads what is ready. A failed client is still drained, so the others can finish.
    fn drain(&mut self, buffer: &mut [u8], closing: bool) -> Option<String> {
        let mut problem = None;
        loop {
            match self.socket.read(buffer) {
                Ok(n) if n > 0 => {
                    if !self.failed {
                        problem = self.check(&buffer[..n]).err();
                        self.failed = problem.is_some();
                    }
                    if n < buffer.len() && !closing {
                        return problem;
                    }
                }
                Err(e) if e.kind() == ErrorKind::WouldBlock => return problem,
                Err(e) if e.kind() == ErrorKind::Interrupted => {}
                _ if self.waiting() => {
                    self.failed = true;
                    return Some("was disconnected before its last line".into());
                }
                _ => return problem,
            }
        }
    }
}

fn first_line(bytes: &[u8]) -> String {
    let line = bytes.split_inclusive(|&b| b == b'\n').next().unwrap_or(&[]);
    format!("\"{}\"", line[..line.len().min(60)].escape_ascii())
}

pub struct Exchange<'a> {
    poll: Poll,
    ready: Events,
    buffer: Vec<u8>,
    source: TcpStream,
    source_writable: bool,
    hold_source: bool,
    unsent: &'a [u8],
    clients: Vec<Client<'a>>,
    waiting: usize,
    deadline: Instant,
    /// One entry for each connection that went wrong, earliest first.
    pub mismatches: Vec<String>,
}

impl<'a> Exchange<'a> {
    /// Connects the source, then the clients, and lets the server register them.
    pub fn connect(o: &Options, plan: &'a Plan) -> io::Result<Self> {
        let deadline = Instant::now() + o.timeout;
        let poll = Poll::new()?;
        let mut source = nonblocking(dial(o.source_port, deadline)?)?;
        poll.registry().register(&mut source, SOURCE, Interest::WRITABLE)?;
        let mut clients = Vec::new();
        for (index, expected) in plan.clients.iter().enumerate() {
            let mut socket = dial(o.client_port, deadline)?;
            socket.write_all(&[expected.user.to_string().as_bytes(), o.line_end()].concat())?;
            let mut socket = nonblocking(socket)?;
            poll.registry().register(&mut socket, Token(index), Interest::READABLE)?;
            clients.push(Client { socket, expected, matched: 0, failed: false });
            sleep(CONNECT_GAP);
        }
        sleep(o.settle);
        Ok(Exchange {
            poll,
            ready: Events::with_capacity(clients.len() + 1),
            buffer: vec![0; CHUNK],
            source,
            source_writable: true,
            hold_source: o.hold_source,
            unsent: &plan.stream,
            waiting: clients.len(),
            clients,
            deadline,
            mismatches: Vec::new(),
        })
    }

    /// Runs until every client is complete or has failed. False means time ran out.
    pub fn play(&mut self) -> io::Result<bool> {
        while self.waiting > 0 {
            let Some(left) = self.deadline.checked_duration_since(Instant::now()) else {
                return Ok(false);
            };
            if let Err(e) = self.send() {
                self.mismatches.push(format!("the source failed: {e}"));
                break;
            }
            let busy = self.source_writable && !self.unsent.is_empty();
            self.receive(if busy { Duration::ZERO } else { left })?;
        }
        Ok(true)
    }

    /// Keeps reading for a while, to catch bytes that should never have been sent.
    pub fn linger(&mut self, period: Duration) -> io::Result<()> {
        let end = Instant::now() + period;
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            self.receive(left)?;
        }
        Ok(())
    }

    /// Whole lines received and found right.
    pub fn delivered(&self) -> u64 {
        let right = self.clients.iter().flat_map(|c| &c.expected.bytes[..c.matched]);
        right.filter(|&&b| b == b'\n').count() as u64
    }

    pub fn describe_stall(&self) -> String {
        let mut text = format!("{} clients incomplete, {} source bytes unsent", self.waiting, self.unsent.len());
        if let Some(c) = self.clients.iter().find(|c| c.waiting()) {
            let next = first_line(&c.expected.bytes[c.matched..]);
            text += &format!("; user {} waits for {next}", c.expected.user);
        }
        text
    }

    fn send(&mut self) -> io::Result<()> {
        if !self.source_writable || self.unsent.is_empty() {
            return Ok(());
        }
        match self.source.write(&self.unsent[..self.unsent.len().min(CHUNK)]) {
            Ok(n) => self.unsent = &self.unsent[n..],
            Err(e) if e.kind() == ErrorKind::WouldBlock => self.source_writable = false,
            Err(e) if e.kind() == ErrorKind::Interrupted => {}
            Err(e) => return Err(e),
        }
        if self.unsent.is_empty() && !self.hold_source {
            // If the server has already hung up, the clients' bytes still give the verdict.
            let _ = self.source.shutdown(Shutdown::Write);
        }
        Ok(())
    }

    fn receive(&mut self, wait: Duration) -> io::Result<()> {
        match self.poll.poll(&mut self.ready, Some(wait)) {
            Err(e) if e.kind() == ErrorKind::Interrupted => return Ok(()),
            other => other?,
        }
        for event in &self.ready {
            if event.token() == SOURCE {
                self.source_writable = true;
                continue;
            }
            let client = &mut self.clients[event.token().0];
            let was_waiting = client.waiting();
            let closing = event.is_read_closed() || event.is_error();
            if let Some(problem) = client.drain(&mut self.buffer, closing) {
                let user = client.expected.user;
                self.mismatches.push(format!("user {user} {problem}"));
            }
            self.waiting -= usize::from(was_waiting && !client.waiting());
        }
        Ok(())
    }
}

fn dial(port: u16, deadline: Instant) -> io::Result<std::net::TcpStream> {
    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, port));
    let give_up = deadline.min(Instant::now() + STARTUP_GRACE);
    loop {
        let left = deadline.saturating_duration_since(Instant::now());
        match std::net::TcpStream::connect_timeout(&address, left.max(Duration::from_millis(1))) {
            Ok(socket) => return Ok(socket),
            Err(e) if e.kind() == ErrorKind::ConnectionRefused && Instant::now() < give_up => {
                sleep(Duration::from_millis(20))
            }
            Err(e) => return Err(io::Error::new(e.kind(), format!("{address}: {e}"))),
        }
    }
}

fn nonblocking(socket: std::net::TcpStream) -> io::Result<TcpStream> {
    socket.set_nodelay(true)?;
    socket.set_nonblocking(true)?;
    Ok(TcpStream::from_std(socket))
}
