//! MQTT over WebSocket: the binary frames as one stream of bytes (MQTT 5, section 6).

use crate::{Broker, connection};
use axum::Extension;
use axum::extract::State;
use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::extract::ws::{Message, WebSocket, WebSocketUpgrade};
use axum::response::Response;
use bytes::{Buf, Bytes};
use futures_util::{Sink, Stream};
use messaging_core::http::{Connection, Problem};
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// The library's default is 128 KiB for each connection.
const READ_BUFFER_BYTES: usize = 4096;
/// The library keeps a write buffer as large as the largest frame it ever sent.
const MAX_FRAME_BYTES: usize = 64 << 10;
/// A frame may hold several packets, and one that is too large should get its answer in MQTT.
const FRAME_SLACK_BYTES: usize = 1 << 20;

pub async fn upgrade(
    State(broker): State<Arc<Broker>>,
    Extension(Connection { peer, .. }): Extension<Connection>,
    upgrade: Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> Result<Response, Problem> {
    let upgrade =
        upgrade.map_err(|cause| Problem::invalid(format!("this is MQTT over WebSocket: {}", cause.body_text())))?;
    let limit = broker.config.max_packet_size() + FRAME_SLACK_BYTES;
    let upgrade = upgrade
        .protocols(["mqtt", "mqttv3.1"])
        .read_buffer_size(READ_BUFFER_BYTES)
        .write_buffer_size(0)
        .max_write_buffer_size(4 * MAX_FRAME_BYTES)
        .max_frame_size(limit)
        .max_message_size(limit);
    Ok(upgrade.on_upgrade(async move |socket| {
        let tasks = broker.context.tasks.clone();
        tasks.spawn(connection::serve(broker, Frames { socket, unread: Bytes::new() }, peer, true));
    }))
}

struct Frames {
    socket: WebSocket,
    unread: Bytes,
}

impl AsyncRead for Frames {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        while self.unread.is_empty() {
            match ready!(Pin::new(&mut self.socket).poll_next(cx)).transpose().map_err(io::Error::other)? {
                Some(Message::Binary(bytes)) => self.unread = bytes,
                Some(Message::Ping(_) | Message::Pong(_)) => (),
                // [MQTT-6.0.0-1]
                Some(Message::Text(_)) => {
                    return Poll::Ready(Err(io::Error::new(
                        io::ErrorKind::InvalidData,
                        "MQTT needs binary frames, not text",
                    )));
                }
                Some(Message::Close(_)) | None => return Poll::Ready(Ok(())),
            }
        }
        let count = self.unread.len().min(buffer.remaining());
        buffer.put_slice(&self.unread[..count]);
        self.unread.advance(count);
        if self.unread.is_empty() {
            self.unread = Bytes::new();
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Frames {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        ready!(self.as_mut().poll_flush(cx))?;
        ready!(Pin::new(&mut self.socket).poll_ready(cx)).map_err(io::Error::other)?;
        let frame = &bytes[..bytes.len().min(MAX_FRAME_BYTES)];
        Pin::new(&mut self.socket)
            .start_send(Message::Binary(Bytes::copy_from_slice(frame)))
            .map_err(io::Error::other)?;
        Poll::Ready(Ok(frame.len()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx).map_err(io::Error::other)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_close(cx).map_err(io::Error::other)
    }
}
