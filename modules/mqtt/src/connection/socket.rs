//! A connection's bytes. While it is idle it holds no buffer in either direction.

use messaging_core::Refusal;
use messaging_core::transfer::{OWN_BYTES, Transfer, Transfers};
use std::cell::RefCell;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// The most that one connection reads before others get their turn.
const READ_BYTES: usize = 256 << 10;

thread_local! {
    static SCRATCH: RefCell<Box<[u8]>> = RefCell::new(vec![0; READ_BYTES].into());
}

pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}

impl<S: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for S {}

pub struct Socket<S> {
    pub stream: S,
    unread: Option<Box<Unread>>,
    unsent: Vec<u8>,
    sent: usize,
    is_flushed: bool,
    /// A write failed. What the peer sent before it left still has to be read.
    is_broken: bool,
}

/// Input that was not used yet. It grows with what arrives, never with what a header announces.
struct Unread {
    bytes: Vec<u8>,
    transfer: Option<Transfer>,
}

impl Unread {
    #[inline]
    fn of(input: &[u8]) -> Option<Box<Self>> {
        (!input.is_empty()).then(|| Box::new(Unread { bytes: input.to_vec(), transfer: None }))
    }
}

/// The outcome of a read.
pub struct Read<T> {
    pub value: T,
    pub bytes: usize,
    /// `Pending` if the socket is drained and will wake the task, `Ok` if it may hold more, or why it ended.
    pub more: Poll<io::Result<()>>,
}

impl<S: Stream> Socket<S> {
    pub fn new(stream: S) -> Self {
        Socket { stream, unread: None, unsent: Vec::new(), sent: 0, is_flushed: true, is_broken: false }
    }

    /// Reads what is there and, if that is anything, gives all unused input to `consume`, which moves the slice past
    /// what it uses.
    #[inline]
    pub fn read<T>(&mut self, cx: &mut Context<'_>, consume: impl FnOnce(&mut &[u8]) -> T) -> Read<Option<T>> {
        SCRATCH.with_borrow_mut(|scratch| {
            let is_small = self.unread().len() < READ_BYTES / 4;
            let start = if is_small { self.unread().len() } else { 0 };
            let mut buffer = ReadBuf::new(&mut scratch[start..]);
            let more = fill(&mut self.stream, cx, &mut buffer);
            let bytes = buffer.filled().len();
            let value = match (bytes, is_small) {
                (0, _) => None,
                (_, true) => {
                    scratch[..start].copy_from_slice(self.unread());
                    let mut input = &scratch[..start + bytes];
                    let value = consume(&mut input);
                    self.unread = Unread::of(input);
                    Some(value)
                }
                (_, false) => {
                    self.unread.iter_mut().for_each(|unread| unread.bytes.extend_from_slice(&scratch[..bytes]));
                    Some(self.reread(consume))
                }
            };
            Read { value, bytes, more }
        })
    }

    /// Gives the unused input to `consume` again.
    pub fn reread<T>(&mut self, consume: impl FnOnce(&mut &[u8]) -> T) -> T {
        let mut input = self.unread();
        let value = consume(&mut input);
        if input.len() < self.unread().len() {
            self.unread = Unread::of(input);
        }
        value
    }

    #[inline]
    fn unread(&self) -> &[u8] {
        self.unread.as_ref().map_or(&[], |unread| &unread.bytes)
    }

    /// Refuses to keep the unused input, if it is large and others have taken the memory for that.
    #[inline]
    pub fn account(&mut self, all: &Arc<Transfers>) -> Result<(), Refusal> {
        let Some(unread) = self.unread.as_mut().filter(|unread| unread.bytes.len() > OWN_BYTES) else { return Ok(()) };
        unread.transfer.get_or_insert_with(|| all.begin()).hold(unread.bytes.len()).inspect_err(|_| self.unread = None)
    }

    pub fn can_send(&self) -> bool {
        self.unsent.is_empty()
    }

    /// Takes the next bytes to write. The ones before must be written.
    pub fn send(&mut self, bytes: Vec<u8>) {
        debug_assert!(self.can_send());
        (self.unsent, self.sent, self.is_flushed) = (bytes, 0, false);
    }

    /// Ready once all is written, or cannot be.
    pub fn poll_write(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if !self.is_flushed {
            self.is_broken = self.is_broken || ready!(self.poll_write_all(cx)).is_err();
            (self.unsent, self.is_flushed) = (Vec::new(), true);
        }
        Poll::Ready(())
    }

    fn poll_write_all(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.sent < self.unsent.len() {
            match ready!(Pin::new(&mut self.stream).poll_write(cx, &self.unsent[self.sent..]))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count => self.sent += count,
            }
        }
        Pin::new(&mut self.stream).poll_flush(cx)
    }
}

/// After a short read tokio knows that the socket is drained, so asking again costs no system call.
#[inline]
fn fill(stream: &mut impl Stream, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
    while buffer.remaining() > 0 {
        let before = buffer.remaining();
        ready!(Pin::new(&mut *stream).poll_read(cx, buffer))?;
        if buffer.remaining() == before {
            return Poll::Ready(Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the client closed the socket")));
        }
    }
    Poll::Ready(Ok(()))
}
