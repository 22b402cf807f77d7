//! Many clients that each stay within their own limits.

use crate::binary;
use crate::strain::{assert_everything_works, limit};
use crate::ways;
use messaging_testkit::mqtt::*;
use messaging_testkit::{Process, eventually, patiently};
use rustix::process::Resource;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const LARGE: usize = 7_000_000;

async fn start(extra: &str) -> Process {
    let daemon = Process::start(binary(), &format!("{extra}{}", ways::CONFIG)).await;
    ways::prepare(&daemon).await;
    daemon
}

fn head(daemon: &Process, request: &str, length: usize) -> Vec<u8> {
    let headers = format!("Authorization: Bearer {}\r\nX-Amz-Target: AmazonSQS.SendMessage", daemon.admin_token);
    format!("{request} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\nContent-Length: {length}\r\n\r\n").into_bytes()
}

/// Sends until the daemon closes.
async fn connect_and_send(daemon: &Process, listener: &str, parts: &[&[u8]]) -> TcpStream {
    let mut socket = TcpStream::connect(daemon.address(listener)).await.unwrap();
    for part in parts {
        let _ = patiently(listener, socket.write_all(part)).await;
    }
    socket
}

#[tokio::test]
async fn unfinished_input_and_unread_answers_share_one_bound() {
    let daemon = start("limits.all_transfers = '16MiB'\nqueue.line.max_line_size = '8MiB'").await;
    daemon.call("POST", "topics/posts/posts", json!({"text": "x".repeat(LARGE)})).await.ok();
    // Together they send or ask for twice as much.
    limit(&daemon, Resource::Data, 1200 << 20);
    let (connect, filler) = (Packet::from(daemon.mqtt("").packet).encode().unwrap(), vec![b'x'; LARGE]);
    let publish = [connect.as_ref(), &[0x30, 0xff, 0xff, 0xff, 0x07]].concat();
    let upgrade = "GET /mqtt HTTP/1.1\r\nHost: localhost\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\
        Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n";
    let frames = [&[0x82, 0x80 | connect.as_ref().len() as u8, 0, 0, 0, 0], connect.as_ref()].concat();
    let large_frame = [0x82, 0xff, 0, 0, 0, 0, 0, 0x80, 0, 0, 0, 0, 0, 0];
    let cases = [
        ("http", head(&daemon, "POST /api/v1/publish/a", LARGE + 1), &filler[..]),
        ("http", head(&daemon, "GET /api/v1/topics/posts/posts", 0), &[]),
        ("http", [upgrade.as_bytes(), &frames, &large_frame].concat(), &filler),
        ("notify.ntfy", head(&daemon, "POST /a", LARGE + 1), &filler),
        ("queue.sqs", head(&daemon, "POST /", LARGE + 1), &filler),
        ("queue.line", b"PUSH\n".into(), &filler),
        ("mqtt", publish, &filler),
    ];
    for (listener, start, rest) in cases {
        let mut sockets = Vec::new();
        for _ in 0..50 {
            sockets.push(connect_and_send(&daemon, listener, &[&start, rest]).await);
            if rest.is_empty() {
                sockets.last_mut().unwrap().read_u8().await.unwrap();
            }
        }
        assert!(daemon.memory_mib() < 250, "{listener}: {} MiB", daemon.memory_mib());
        assert_everything_works(&daemon).await;
    }
    let is_free = async || daemon.call("POST", "publish/a", "x".repeat(2 * LARGE)).await.status == 200;
    eventually("all to be given back", is_free).await;
}

#[tokio::test]
async fn a_refusal_names_the_bound_and_open_routes_get_no_share_of_it() {
    let daemon = start("limits.all_transfers = '1MiB'").await;
    for path in ["session", "chat/hooks/x"] {
        daemon.call("POST", path, "x".repeat(140_000)).await.refused(413, "without a login");
    }
    let parts: [&[u8]; 2] = [&head(&daemon, "POST /api/v1/publish/a", LARGE + 1), &[b'x'; 2_000_000]];
    let large = "x".repeat(200_000);
    let _holder = connect_and_send(&daemon, "http", &parts).await;
    let publish = async || daemon.call("POST", "publish/a", large.as_str()).await;
    eventually("the bound to be reached", async || publish().await.status != 200).await;
    publish().await.refused(429, "limits.all_transfers");
    let mut client = daemon.mqtt("").connect().await;
    client.send(message("a", large.repeat(4), 1)).await;
    assert_eq!(client.closed().await, 0x97);
}

#[tokio::test]
async fn neither_unfinished_logins_nor_unread_answers_keep_a_large_job_from_its_worker() {
    let daemon = start("limits.all_transfers = '1MiB'\nmqtt.connect_timeout = '1h'").await;
    let (queue, mut sockets) = (daemon.queue("jobs"), Vec::new());
    daemon.call("POST", "topics/posts/posts", json!({"text": "x".repeat(LARGE)})).await.ok();
    for _ in 0..10 {
        sockets.push(connect_and_send(&daemon, "mqtt", &[&[0x10, 0xff, 0xff, 0x1f], &[0; 500_000]]).await);
    }
    sockets.push(connect_and_send(&daemon, "http", &[&head(&daemon, "GET /api/v1/topics/posts/posts", 0)]).await);
    sockets.last_mut().unwrap().read_u8().await.unwrap();
    queue.send(&[&"x".repeat(900_000)]).await;
    assert_eq!(queue.take(1).await[0]["attempt"], 1);
}

#[tokio::test]
async fn json_with_millions_of_values_is_refused_or_stays_text() {
    let daemon = start("notify.rules.text = { on = 'wide', when = 'payload is string', to = ['user:admin'], active = ['inbox'], title = 'text', body = '' }").await;
    let wide = format!("[{}0]", "[0],".repeat(1_000_000));
    daemon.call("POST", "publish/wide", wide.as_str()).await.ok();
    assert_eq!(daemon.get("notify/inbox").await["items"][0]["title"], "text");
    daemon.call("POST", "queues/jobs/jobs", format!(r#"{{"body": {wide}}}"#)).await.ok();
    for (method, path) in [("POST", "queues/jobs/jobs"), ("PUT", "chat/rooms/room")] {
        daemon.call(method, path, wide.as_str()).await.refused(413, "JSON values");
    }
    assert!(daemon.memory_mib() < 150, "{} MiB", daemon.memory_mib());
}

#[tokio::test]
async fn the_subscriptions_of_offline_sessions_share_one_bound_through_a_restart() {
    let mut daemon = start("limits.all_subscriptions = '100KiB'").await;
    let subscribe = async |daemon: &Process, name: &str| {
        let (mut client, filter) = (daemon.mqtt(name).stored().connect().await, format!("{name}{}", "/+".repeat(199)));
        let code = client.subscribe(&filter, 1).await;
        client.disconnect().await;
        code
    };
    for name in ["a", "b", "c", "d"] {
        assert_eq!(subscribe(&daemon, name).await, 1);
    }
    daemon.crash().await;
    assert_eq!((subscribe(&daemon, "e").await, subscribe(&daemon, "a").await), (0x97, 1));
    daemon.call("DELETE", "mqtt/sessions/b", ()).await.ok();
    assert_eq!(subscribe(&daemon, "e").await, 1);
    daemon.call("GET", "subscribe?filter=a", ()).await.refused(429, "limits.all_subscriptions");
}

#[tokio::test]
async fn the_filters_of_one_packet_count_against_the_bound_before_they_are_stored() {
    let daemon = start("limits.all_subscriptions = '100KiB'").await;
    let mut client = daemon.mqtt("wide").stored().connect().await;
    let filters =
        (0..100).map(|number| (format!("{number}{}", "/+".repeat(199)).as_str().try_into().unwrap(), options(1)));
    client.send(Subscribe::new(pid(1), filters.collect())).await;
    let Some(Packet::Suback(answer)) = client.next().await else { panic!("no SUBACK came") };
    assert_eq!(answer.topics.iter().filter(|&&code| code as u8 == 1).count(), 2);
}
