//! A connection's bytes, whatever carries them.

use crate::Context;
use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::task::{self, Poll};
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;

const READ_BYTES: usize = 256 << 10;
const CLOSING_TIME: Duration = Duration::from_secs(2);

trait Io: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Io for T {}

enum Carrier {
    Plain(TcpStream),
    Other(Box<dyn Io>),
}

/// What is written may wait in it until it is flushed.
pub struct Stream(Carrier);

impl From<TcpStream> for Stream {
    fn from(socket: TcpStream) -> Self {
        Stream(Carrier::Plain(socket))
    }
}

macro_rules! on_carrier {
    ($stream:ident.$method:ident($($argument:expr),+)) => {
        match &mut $stream.get_mut().0 {
            Carrier::Plain(socket) => Pin::new(socket).$method($($argument),+),
            Carrier::Other(other) => Pin::new(other).$method($($argument),+),
        }
    };
}

impl Stream {
    pub(crate) fn over(carrier: impl AsyncRead + AsyncWrite + Send + Sync + Unpin + 'static) -> Self {
        Stream(Carrier::Other(Box::new(carrier)))
    }

    pub fn is_plain(&self) -> bool {
        matches!(self.0, Carrier::Plain(_))
    }

    /// Waits for input, which is empty at the end. It holds no buffer meanwhile, and dropping it loses nothing.
    pub async fn read_some(&mut self) -> io::Result<Vec<u8>> {
        std::future::poll_fn(|cx| {
            let mut input = Vec::with_capacity(READ_BYTES);
            let read = pin!(self.read_buf(&mut input)).poll(cx);
            read.map_ok(|_| input)
        })
        .await
    }

    pub async fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.write_all(bytes).await?;
        self.flush().await
    }

    /// Closing with unread input would reset the connection, and the peer might never see the last words.
    pub async fn close_with(mut self, context: &Context, last_words: &[u8]) {
        let close = async {
            self.send(last_words).await?;
            self.shutdown().await?;
            context.stopping.run_until_cancelled(tokio::io::copy(&mut self, &mut tokio::io::sink())).await.transpose()
        };
        let _ = tokio::time::timeout(CLOSING_TIME, close).await;
    }
}

impl AsyncRead for Stream {
    #[inline]
    fn poll_read(self: Pin<&mut Self>, cx: &mut task::Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        match on_carrier!(self.poll_read(cx, buffer)) {
            // Many clients end TLS without saying so. Every protocol here finds out by itself what is cut short.
            Poll::Ready(Err(error)) if error.kind() == io::ErrorKind::UnexpectedEof => Poll::Ready(Ok(())),
            outcome => outcome,
        }
    }
}

impl AsyncWrite for Stream {
    #[inline]
    fn poll_write(self: Pin<&mut Self>, cx: &mut task::Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        on_carrier!(self.poll_write(cx, bytes))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut task::Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        on_carrier!(self.poll_write_vectored(cx, parts))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    #[inline]
    fn poll_flush(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<io::Result<()>> {
        on_carrier!(self.poll_flush(cx))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<io::Result<()>> {
        on_carrier!(self.poll_shutdown(cx))
    }
}
