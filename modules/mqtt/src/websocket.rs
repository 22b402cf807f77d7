//! MQTT over WebSocket: the binary frames as one stream of bytes (MQTT 5, section 6).

use crate::Broker;
use crate::connection::{self, MAX_CONNECT_BYTES};
use axum::Extension;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{HeaderValue, header};
use axum::response::Response;
use bytes::{Buf, Bytes};
use futures_util::{Sink, Stream};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use messaging_core::http::{Connection, Problem};
use messaging_core::transfer::Transfer;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, Join, ReadBuf, ReadHalf, Take, WriteHalf};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::handshake::server::create_response_with_body;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};

/// The library's default is 128 KiB for each connection.
const READ_BUFFER_BYTES: usize = 4096;
/// The library keeps a write buffer as large as the largest frame it ever sent.
const MAX_FRAME_BYTES: usize = 64 << 10;
/// A frame may hold several packets, and one that is too large should get its answer in MQTT.
const FRAME_SLACK_BYTES: usize = 1 << 20;
const CONTROL_HEAD_BYTES: u64 = 6;
const MAX_BYTES_BEFORE_LOGIN: u64 = 2 * MAX_CONNECT_BYTES as u64;

pub async fn upgrade(
    State(broker): State<Arc<Broker>>,
    Extension(Connection { peer, .. }): Extension<Connection>,
    request: Request,
) -> Result<Response, Problem> {
    let response = create_response_with_body(&request, Body::empty);
    let mut response = response.map_err(|cause| Problem::invalid(format!("this is MQTT over WebSocket: {cause}")))?;
    let offered =
        request.headers().get_all(header::SEC_WEBSOCKET_PROTOCOL).iter().filter_map(|list| list.to_str().ok());
    let offered = Vec::from_iter(offered.flat_map(|list| list.split(',')).map(str::trim));
    // [MQTT-6.0.0-4]
    if let Some(name) = ["mqtt", "mqttv3.1"].into_iter().find(|name| offered.contains(name)) {
        response.headers_mut().insert(header::SEC_WEBSOCKET_PROTOCOL, HeaderValue::from_static(name));
    }
    let limit = Some(broker.config.load().max_packet_size() + FRAME_SLACK_BYTES);
    let config = WebSocketConfig::default()
        .read_buffer_size(READ_BUFFER_BYTES)
        .write_buffer_size(0)
        .max_write_buffer_size(4 * MAX_FRAME_BYTES)
        .max_frame_size(limit)
        .max_message_size(limit);
    let upgrade = hyper::upgrade::on(request);
    broker.context.tasks.clone().spawn(async move {
        let Ok(upgraded) = upgrade.await else { return };
        // The library buffers a whole frame, so what it may read before a login is bounded beneath it.
        let (reader, writer) = tokio::io::split(TokioIo::new(upgraded));
        let raw = tokio::io::join(reader.take(MAX_BYTES_BEFORE_LOGIN), writer);
        let socket = WebSocketStream::from_raw_socket(raw, Role::Server, Some(config)).await;
        broker.context.tasks.spawn(connection::serve(
            broker.clone(),
            Frames {
                socket,
                unread: Bytes::new(),
                transfer: broker.context.transfers.begin(),
                limit_at_last_frame: MAX_BYTES_BEFORE_LOGIN,
            },
            peer,
            true,
        ));
    });
    Ok(response)
}

type Raw = Join<Take<ReadHalf<TokioIo<Upgraded>>>, WriteHalf<TokioIo<Upgraded>>>;

struct Frames {
    socket: WebSocketStream<Raw>,
    unread: Bytes,
    transfer: Transfer,
    /// The reader's limit counts down, which tells how much the library holds of a frame.
    limit_at_last_frame: u64,
}

impl connection::Stream for Frames {
    fn admit(&mut self) {
        self.socket.get_mut().reader_mut().set_limit(u64::MAX);
        self.limit_at_last_frame = u64::MAX;
    }
}

impl AsyncRead for Frames {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        while self.unread.is_empty() {
            // Before the login, read no further than the frames that hold CONNECT: a large one may follow them.
            if self.socket.get_ref().reader().limit() <= MAX_BYTES_BEFORE_LOGIN && !buffer.filled().is_empty() {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            let (frame, limit) = (Pin::new(&mut self.socket).poll_next(cx), self.socket.get_ref().reader().limit());
            let held = (self.limit_at_last_frame - limit) as usize;
            self.transfer.hold(held).map_err(io::Error::other)?;
            match ready!(frame).transpose().map_err(io::Error::other)? {
                Some(Message::Binary(bytes)) => (self.unread, self.limit_at_last_frame) = (bytes, limit),
                Some(Message::Ping(bytes) | Message::Pong(bytes)) => {
                    self.limit_at_last_frame =
                        limit.max(self.limit_at_last_frame.saturating_sub(bytes.len() as u64 + CONTROL_HEAD_BYTES))
                }
                Some(Message::Frame(_)) => (),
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
