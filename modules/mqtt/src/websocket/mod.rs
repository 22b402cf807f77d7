//! MQTT over WebSocket: the binary frames as one stream of bytes (MQTT 5, section 6).

pub mod framing;

use crate::{Broker, connection};
use axum::Extension;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{HeaderValue, header};
use axum::response::Response;
use framing::Framing;
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use messaging_core::http::{Connection, Problem};
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_tungstenite::tungstenite::handshake::server::create_response_with_body;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{Data, OpCode};

/// Clients buffer a frame whole, and some take no large ones.
const MAX_FRAME_BYTES: usize = 64 << 10;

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
    let upgrade = hyper::upgrade::on(request);
    broker.context.tasks.clone().spawn(async move {
        let Ok(upgraded) = upgrade.await else { return };
        let frames = Frames { socket: TokioIo::new(upgraded), framing: Framing::default(), sent: 0 };
        broker.context.tasks.spawn(connection::serve(broker.clone(), frames, peer, true));
    });
    Ok(response)
}

struct Frames {
    socket: TokioIo<Upgraded>,
    framing: Framing,
    /// Of the unsent frames.
    sent: usize,
}

impl Frames {
    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.sent < self.framing.unsent.len() {
            match ready!(Pin::new(&mut self.socket).poll_write(cx, &self.framing.unsent[self.sent..]))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count => self.sent += count,
            }
        }
        (self.framing.unsent, self.sent) = Default::default();
        Pin::new(&mut self.socket).poll_flush(cx)
    }
}

impl AsyncRead for Frames {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let start = buffer.filled().len();
        loop {
            // Pongs go out without anybody writing. A failure shows at the next write.
            let _ = self.poll_send(cx);
            match self.framing.end {
                _ if buffer.filled().len() > start => return Poll::Ready(Ok(())),
                Some(end) => {
                    return Poll::Ready(end.map_err(|cause| io::Error::new(io::ErrorKind::InvalidData, cause)));
                }
                None => ready!(Pin::new(&mut self.socket).poll_read(cx, buffer))?,
            }
            if buffer.filled().len() == start {
                return Poll::Ready(Ok(()));
            }
            let size = self.framing.handle_input(&mut buffer.filled_mut()[start..]);
            buffer.set_filled(start + size);
        }
    }
}

impl AsyncWrite for Frames {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        ready!(self.poll_send(cx))?;
        let payload = &bytes[..bytes.len().min(MAX_FRAME_BYTES)];
        Poll::Ready(self.framing.send(OpCode::Data(Data::Binary), payload).map(|()| payload.len()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_send(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.framing.close(&[]);
        ready!(self.poll_send(cx))?;
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
