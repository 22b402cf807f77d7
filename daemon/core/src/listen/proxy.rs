//! The header of HAProxy's PROXY protocol, in version 1 or 2.

use anyhow::{Context, bail};
use ppp::{v1, v2};
use std::net::SocketAddr;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

/// The shortest header of either version has 15.
const FIRST_BYTES: usize = 12;
const V1_MAX_BYTES: usize = 107;
const V2_FIXED_BYTES: usize = 16;

/// The client's address, unless the proxy speaks for itself. Nothing beyond the header is read.
pub async fn read_header(socket: &mut TcpStream) -> anyhow::Result<Option<SocketAddr>> {
    let mut header = vec![0; FIRST_BYTES];
    socket.read_exact(&mut header).await.context("no PROXY header came")?;
    if header.starts_with(b"PROXY ") {
        while !header.ends_with(b"\n") && header.len() < V1_MAX_BYTES {
            header.push(socket.read_u8().await?);
        }
        return Ok(match v1::Header::try_from(&header[..]).context("bad PROXY header")?.addresses {
            v1::Addresses::Tcp4(it) => Some((it.source_address, it.source_port).into()),
            v1::Addresses::Tcp6(it) => Some((it.source_address, it.source_port).into()),
            v1::Addresses::Unknown => None,
        });
    }
    if header != v2::PROTOCOL_PREFIX {
        bail!("the connection does not start with a PROXY header; have the proxy send one");
    }
    header.extend(socket.read_u16().await?.to_be_bytes());
    let length = socket.read_u16().await?;
    header.extend(length.to_be_bytes());
    header.resize(V2_FIXED_BYTES + usize::from(length), 0);
    socket.read_exact(&mut header[V2_FIXED_BYTES..]).await?;
    let header = v2::Header::try_from(&header[..]).context("bad PROXY header")?;
    Ok(match (header.command, header.addresses) {
        (v2::Command::Proxy, v2::Addresses::IPv4(it)) => Some((it.source_address, it.source_port).into()),
        (v2::Command::Proxy, v2::Addresses::IPv6(it)) => Some((it.source_address, it.source_port).into()),
        _ => None,
    })
}
