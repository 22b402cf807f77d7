use crate::{start, start_alone};
use futures_util::{SinkExt, StreamExt};
use messaging_testkit::mqtt::*;
use messaging_testkit::{Embedded, patiently};
use tokio::net::TcpStream;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::{Error, Message};
use tokio_tungstenite::{MaybeTlsStream, WebSocketStream};

type Socket = WebSocketStream<MaybeTlsStream<TcpStream>>;

async fn open(daemon: &Embedded, origin: &str) -> Result<Socket, Error> {
    let mut request = format!("ws://{}/mqtt", daemon.address("http")).into_client_request().unwrap();
    request.headers_mut().insert("Sec-WebSocket-Protocol", "mqtt".parse().unwrap());
    request.headers_mut().insert("Origin", origin.parse().unwrap());
    Ok(tokio_tungstenite::connect_async(request).await?.0)
}

#[tokio::test]
async fn packets_need_not_line_up_with_frames_and_text_closes() {
    let daemon = start_alone("").await;
    let mut socket = open(&daemon, &format!("http://{}", daemon.address("http"))).await.unwrap();
    let (subscribe, large) = (Subscribe::new(pid(1), vec![("a".try_into().unwrap(), options(0))]), vec![7; 3 << 20]);
    let packets: [Packet; 3] = [daemon.mqtt("web").packet.into(), subscribe.into(), message("a", &large, 0).into()];
    let bytes = packets.map(|packet| packet.encode().unwrap().as_ref().to_vec()).concat();
    for piece in [&bytes[..3], &[], &bytes[3..200], &bytes[200..]] {
        socket.send(Message::binary(piece.to_vec())).await.unwrap();
    }
    let mut received = Vec::new();
    while !received.ends_with(&large) {
        received.extend(patiently("a frame", socket.next()).await.unwrap().unwrap().into_data());
    }
    assert_eq!(daemon.get("mqtt/clients/web").await["transport"], "websocket");
    socket.send(Message::text("hello")).await.unwrap();
    assert!(!matches!(patiently("the end", socket.next()).await, Some(Ok(Message::Binary(_)))));
}

#[tokio::test]
async fn only_a_listed_origin_opens_one_from_elsewhere() {
    let daemon = start("http.allowed_origins = ['https://app.example.org']").await;
    assert!(
        matches!(open(&daemon, "https://evil.example").await, Err(Error::Http(response)) if response.status() == 403)
    );
    open(&daemon, "https://app.example.org").await.unwrap();
}

#[tokio::test]
async fn a_ping_is_answered_and_a_large_frame_counts_once_against_the_bound() {
    let daemon = start_alone("limits.all_transfers = '1MiB'").await;
    let mut socket = open(&daemon, &format!("http://{}", daemon.address("http"))).await.unwrap();
    let mut reader = daemon.mqtt("reader").subscribed("a", 0).await;
    socket.send(Message::Ping("there?".into())).await.unwrap();
    assert_eq!(patiently("a pong", socket.next()).await.unwrap().unwrap(), Message::Pong("there?".into()));
    let packets: [Packet; 2] = [daemon.mqtt("web").packet.into(), message("a", vec![7; 9 << 20], 0).into()];
    socket
        .send(Message::binary(packets.map(|packet| packet.encode().unwrap().as_ref().to_vec()).concat()))
        .await
        .unwrap();
    assert_eq!(reader.receive().await.payload.len(), 9 << 20);
}
