//! A client's connection, once it has said who it is.

use messaging_core::Context;
use messaging_core::bus::Allowance;
use messaging_core::listen::Stream;
use parking_lot::Mutex;
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::Notify;

/// A client is behind with this much unwritten, and stuck if none of it has gone out for this long.
const BEHIND_BYTES: usize = 128 << 10;
const STUCK_AFTER: Duration = Duration::from_millis(250);
/// How often a client that has closed its sending side is checked for being gone altogether.
const PROBE_INTERVAL: Duration = Duration::from_secs(30);

/// In this order, the least is the pace of many: they are behind only if all who read at all are.
#[derive(PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub enum Pace {
    Abreast,
    Behind,
    Stuck,
}

struct Outbox {
    waiting: Vec<u8>,
    /// What waits, and what is being written.
    unwritten: usize,
    moved_at: Instant,
    allowance: Allowance,
    is_cut_off: bool,
}

pub struct Client {
    pub address: SocketAddr,
    outbox: Mutex<Outbox>,
    changed: Notify,
    /// It has closed its sending side, or more likely both.
    pub has_left: AtomicBool,
}

impl Client {
    pub fn new(context: &Context, address: SocketAddr) -> Self {
        let allowance = Allowance::new(context.budget.clone());
        let outbox =
            Outbox { waiting: Vec::new(), unwritten: 0, moved_at: Instant::now(), allowance, is_cut_off: false };
        Client { address, outbox: outbox.into(), changed: Notify::new(), has_left: AtomicBool::new(false) }
    }

    /// Returns false when this has cut it off.
    pub fn send(&self, lines: Vec<u8>) -> bool {
        let outbox = &mut *self.outbox.lock();
        if outbox.is_cut_off {
            return true;
        }
        if outbox.unwritten == 0 {
            outbox.moved_at = Instant::now();
        }
        outbox.is_cut_off = !outbox.allowance.admits(outbox.unwritten);
        outbox.unwritten += lines.len();
        match outbox.waiting.is_empty() {
            true => outbox.waiting = lines,
            false => outbox.waiting.extend_from_slice(&lines),
        }
        self.changed.notify_one();
        if outbox.is_cut_off {
            tracing::warn!(address = %self.address, "a client of the relay is cut off: it is further behind than `limits.reader_buffer` or `all_reader_buffers` allows");
        }
        !outbox.is_cut_off
    }

    pub fn cut_off(&self) {
        if !std::mem::replace(&mut self.outbox.lock().is_cut_off, true) {
            tracing::warn!(address = %self.address, "a client of the relay is cut off: the source's node could not send it events");
        }
        self.changed.notify_one();
    }

    pub fn pace(&self) -> Pace {
        match &*self.outbox.lock() {
            outbox if outbox.unwritten < BEHIND_BYTES => Pace::Abreast,
            outbox if outbox.moved_at.elapsed() < STUCK_AFTER => Pace::Behind,
            _ => Pace::Stuck,
        }
    }

    /// Writes until the client is gone or cut off, or the daemon stops.
    pub async fn serve(&self, context: &Context, stream: &mut Stream) -> io::Result<()> {
        while !self.outbox.lock().is_cut_off {
            let lines = std::mem::take(&mut self.outbox.lock().waiting);
            if !lines.is_empty() {
                self.write(stream, &lines).await?;
                continue;
            }
            let (has_left, mut ignored) = (self.has_left.load(Ordering::Relaxed), [0; 64]);
            tokio::select! {
                biased;
                () = self.changed.notified() => (),
                // `echo 1 | nc` may close its sending side, and still reads.
                read = stream.read(&mut ignored), if !has_left => match read? {
                    0 if !stream.is_plain() => break,
                    count => self.has_left.store(count == 0, Ordering::Relaxed),
                },
                () = tokio::time::sleep(PROBE_INTERVAL), if has_left => drop(stream.write(&[]).await?),
                () = context.stopping.cancelled() => break,
            }
        }
        Ok(())
    }

    async fn write(&self, stream: &mut Stream, mut lines: &[u8]) -> io::Result<()> {
        while !self.outbox.lock().is_cut_off {
            let step =
                async { if lines.is_empty() { stream.flush().await.map(|()| 0) } else { stream.write(lines).await } };
            let written = tokio::select! {
                biased;
                written = step => written?,
                () = self.changed.notified() => continue,
            };
            let outbox = &mut *self.outbox.lock();
            (lines, outbox.unwritten, outbox.moved_at) =
                (&lines[written..], outbox.unwritten - written, Instant::now());
            outbox.allowance.shrink_to(outbox.unwritten);
            if written == 0 {
                break;
            }
        }
        Ok(())
    }
}
