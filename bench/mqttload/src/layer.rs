//! TLS and WebSocket, as changes to the bytes between MQTT and a socket.

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, ClientConnection, RootCertStore};
use std::io::{self, BufRead, Write};
use std::path::Path;
use std::sync::Arc;

const UPGRADE: &[u8] = b"GET /mqtt HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\
    Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Protocol: mqtt\r\n\r\n";
/// The same in all four places, so that masking is a plain loop.
const MASK: u8 = 0x5a;
const MAX_FRAME_BYTES: usize = 0xffff;

pub enum Layer {
    Tls(Box<ClientConnection>),
    /// With what has come and is not understood yet.
    WebSocket {
        is_open: bool,
        input: Vec<u8>,
    },
}

pub fn trusting(certificate: &Path) -> crate::Result<Arc<ClientConfig>> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(certificate)?)?;
    let builder = ClientConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
    Ok(Arc::new(builder.with_safe_default_protocol_versions()?.with_root_certificates(roots).with_no_client_auth()))
}

impl Layer {
    pub fn tls(config: Arc<ClientConfig>) -> io::Result<Self> {
        let name = ServerName::try_from("localhost").map_err(io::Error::other)?;
        let mut connection = ClientConnection::new(config, name).map_err(io::Error::other)?;
        connection.set_buffer_limit(None);
        Ok(Layer::Tls(Box::new(connection)))
    }

    pub fn websocket(wire: &mut Vec<u8>) -> Self {
        wire.extend_from_slice(UPGRADE);
        Layer::WebSocket { is_open: false, input: Vec::new() }
    }

    /// Moves what can be sent now from `plain` to `wire`.
    pub fn wrap(&mut self, plain: &mut Vec<u8>, wire: &mut Vec<u8>) -> io::Result<()> {
        match self {
            Layer::Tls(connection) => {
                connection.writer().write_all(plain)?;
                while connection.wants_write() {
                    connection.write_tls(wire)?;
                }
            }
            Layer::WebSocket { is_open: false, .. } => return Ok(()),
            Layer::WebSocket { .. } => {
                for frame in plain.chunks(MAX_FRAME_BYTES) {
                    wire.extend([0x82, 0x80 | frame.len().min(126) as u8]);
                    wire.extend((frame.len() as u16).to_be_bytes().into_iter().filter(|_| frame.len() >= 126));
                    wire.extend([MASK; 4]);
                    wire.extend(frame.iter().map(|byte| byte ^ MASK));
                }
            }
        }
        plain.clear();
        Ok(())
    }

    pub fn unwrap(&mut self, mut wire: &[u8], plain: &mut Vec<u8>) -> io::Result<()> {
        match self {
            Layer::Tls(connection) => {
                while !wire.is_empty() && connection.read_tls(&mut wire)? > 0 {
                    connection.process_new_packets().map_err(io::Error::other)?;
                    let mut reader = connection.reader();
                    while let Ok(bytes @ [_, ..]) = reader.fill_buf() {
                        let count = plain.write(bytes)?;
                        reader.consume(count);
                    }
                }
            }
            Layer::WebSocket { is_open, input } => {
                input.extend_from_slice(wire);
                let mut rest = &input[..];
                if !*is_open && let Some(end) = rest.windows(4).position(|bytes| bytes == b"\r\n\r\n") {
                    (*is_open, rest) = (true, &rest[end + 4..]);
                }
                while *is_open && let Some((payload, after)) = split_frame(rest) {
                    plain.extend_from_slice(payload);
                    rest = after;
                }
                input.drain(..input.len() - rest.len());
            }
        }
        Ok(())
    }
}

fn split_frame(input: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = match input.split_first_chunk()? {
        ([_, 126], rest) => rest.split_first_chunk().map(|(bytes, rest)| (u16::from_be_bytes(*bytes).into(), rest))?,
        ([_, 127], rest) => rest.split_first_chunk().map(|(bytes, rest)| (u64::from_be_bytes(*bytes), rest))?,
        ([_, length], rest) => ((*length).into(), rest),
    };
    rest.split_at_checked(length as usize)
}
