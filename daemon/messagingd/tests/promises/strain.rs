//! Clients that try to use the daemon up.

use crate::binary;
use crate::rig::Rig;
use crate::ways::{self, Sender, WAYS};
use messaging_testkit::mqtt::*;
use messaging_testkit::{Process, patiently};
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const RELAY: &str =
    "relay.source.listen = '127.0.0.1:0'\nrelay.clients.listen = '127.0.0.1:0'\nmqtt.connect_timeout = '1h'";

pub fn limit(daemon: &Process, resource: Resource, most: u64) {
    prlimit(Pid::from_raw(daemon.pid() as i32), resource, Rlimit { current: Some(most), maximum: Some(most) }).unwrap();
}

pub async fn assert_everything_works(daemon: &Process) {
    for (way, _) in WAYS {
        assert!(Sender::new(daemon, way).await.send(1).await, "{way:?}");
    }
}

#[tokio::test]
async fn lengths_that_are_announced_and_never_sent_take_no_memory() {
    let daemon = Process::start(binary(), &format!("{RELAY}{}", ways::CONFIG)).await;
    ways::prepare(&daemon).await;
    let post = |path| {
        let login = format!("Authorization: Bearer {}", daemon.admin_token);
        format!("POST {path} HTTP/1.1\r\nHost: localhost\r\n{login}\r\nContent-Length: 15000000\r\n\r\nx").into_bytes()
    };
    let connect = Packet::from(daemon.mqtt("").packet).encode().unwrap();
    let sqs =
        "POST / HTTP/1.1\r\nHost: localhost\r\nX-Amz-Target: AmazonSQS.SendMessage\r\nContent-Length: 1000000\r\n\r\n{";
    let starts = [
        ("mqtt", vec![0x10, 0xff, 0xff, 0x1f]),
        ("mqtt", [connect.as_ref(), &[0x30, 0xff, 0xff, 0xff, 0x07]].concat()),
        ("http", post("/api/v1/publish/a")),
        ("http", post("/api/v1/queues/jobs/jobs")),
        ("notify.ntfy", post("/a")),
        ("queue.sqs", sqs.into()),
        ("queue.line", b"AUTH\n".into()),
        ("relay.clients", b"1".into()),
    ];
    let (before, mut sockets) = (daemon.memory_mib(), Vec::new());
    for (listener, bytes) in starts.iter().cycle().take(800) {
        sockets.push(TcpStream::connect(daemon.address(listener)).await.unwrap());
        sockets.last_mut().unwrap().write_all(bytes).await.unwrap();
    }
    assert_everything_works(&daemon).await;
    assert!(daemon.memory_mib() < before + 50, "{before} MiB became {}", daemon.memory_mib());
}

#[tokio::test]
async fn input_without_an_end_is_refused_in_bounded_memory() {
    let daemon = Process::start(binary(), &format!("{RELAY}{}", ways::CONFIG)).await;
    ways::prepare(&daemon).await;
    let (login, mut peak) = (format!("Authorization: Bearer {}", daemon.admin_token), 0);
    let chunked = |path| {
        format!("POST {path} HTTP/1.1\r\nHost: localhost\r\n{login}\r\nTransfer-Encoding: chunked\r\n\r\nffffffff\r\n")
            .into_bytes()
    };
    let starts = [
        ("mqtt", vec![0x10, 0xff, 0xff, 0xff, 0x7f]),
        ("http", b"GET /".into()),
        ("http", b"GET / HTTP/1.1\r\nA: ".into()),
        ("http", chunked("/api/v1/publish/a")),
        ("http", chunked("/api/v1/chat/rooms/room/messages")),
        ("notify.ntfy", chunked("/a")),
        ("queue.sqs", chunked("/")),
        ("queue.line", Vec::new()),
        ("relay.clients", Vec::new()),
    ];
    for (listener, start) in starts {
        let (mut reader, mut writer) = TcpStream::connect(daemon.address(listener)).await.unwrap().into_split();
        writer.write_all(&start).await.unwrap();
        let flood = async {
            while writer.write_all(&[b'7'; 1 << 16]).await.is_ok() {
                peak = peak.max(daemon.memory_mib());
            }
        };
        let closed = async { drop(reader.read_to_end(&mut Vec::new()).await) };
        patiently(listener, async {
            tokio::select! { () = flood => (), () = closed => () }
        })
        .await;
    }
    assert!(peak < 128, "{peak} MiB");
    assert_everything_works(&daemon).await;
}

#[tokio::test]
async fn connections_that_never_log_in_or_send_a_byte_a_minute_are_closed() {
    // At this address nobody is let in as anonymous.
    let config = ways::CONFIG.replace("line.listen = '127.0.0.1", "line.listen = '127.0.0.2");
    let rig = Rig::start(&format!("relay.clients.listen = '127.0.0.1:0'{config}")).await;
    let post = |path| {
        let headers =
            format!("Authorization: Bearer {}\r\nX-Amz-Target: AmazonSQS.SendMessage", rig.daemon.admin_token);
        format!("POST {path} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\nContent-Length: 100\r\n\r\n")
    };
    let starts = [
        ("mqtt", "\x10\x7f".into()),
        ("http", "GET /".into()),
        ("http", post("/api/v1/session")),
        ("http", post("/api/v1/publish/a")),
        ("notify.ntfy", post("/a")),
        ("queue.sqs", post("/")),
        ("queue.line", "AUTH\n".into()),
        ("relay.clients", "1".into()),
    ];
    let mut sockets = Vec::new();
    for (listener, start) in starts.into_iter().flat_map(|start| [(start.0, String::new()), start]) {
        let mut socket = TcpStream::connect(rig.daemon.address(listener)).await.unwrap();
        socket.write_all(start.as_bytes()).await.unwrap();
        sockets.push((listener, start, socket));
    }
    for minute in 0..6 {
        rig.set("uptime", 55 * minute);
        for (_, _, socket) in sockets.iter_mut().filter(|(_, start, _)| !start.is_empty()) {
            let _ = socket.write_all(b"1").await;
        }
        // It wakes the daemon, which then looks at its timers.
        rig.daemon.call("POST", "publish/a?retain=true", "x").await.ok();
    }
    for (listener, start, mut socket) in sockets {
        let _ = patiently(&format!("{listener} {start:?}"), socket.read_to_end(&mut Vec::new())).await;
    }
}

#[tokio::test]
async fn deep_topics_and_deep_json_overflow_no_stack() {
    let daemon = Process::start(binary(), ways::CONFIG).await;
    ways::prepare(&daemon).await;
    let topic = "/".repeat(65_000);
    for filter in [topic.clone(), "+/".repeat(32_000), format!("{topic}#"), format!("$share/g/{topic}")] {
        let mut client = daemon.mqtt("deep").connect().await;
        client.send(Subscribe::new(pid(1), vec![(filter.as_str().try_into().unwrap(), options(1))])).await;
        assert_eq!(client.closed().await, 0x8f);
    }
    let mut client = daemon.mqtt("deep").subscribed("#", 0).await;
    client.send(message(&topic, "x", 1)).await;
    assert_eq!(client.closed().await, 0x90);
    let deep = "[".repeat(15_000) + &"]".repeat(15_000);
    daemon.call("POST", "publish/all", deep.as_str()).await.ok();
    for path in ["chat/rooms/room/messages", "feed/events"] {
        let status =
            daemon.call("POST", path, format!(r#"{{"type": "status", "text": "x", "data": {deep}}}"#)).await.status;
        assert_eq!(status, 400, "{path}");
    }
    assert_everything_works(&daemon).await;
}

#[tokio::test]
async fn out_of_file_descriptors_it_serves_whom_it_has_and_recovers() {
    let daemon = Process::start(binary(), &format!("{RELAY}{}", ways::CONFIG)).await;
    ways::prepare(&daemon).await;
    let mut senders = Vec::new();
    for (way, _) in WAYS {
        let mut sender = Sender::new(&daemon, way).await;
        assert!(sender.send(0).await);
        senders.push((way, sender));
    }
    let mut reader = daemon.mqtt("all").stored().connect().await;
    limit(&daemon, Resource::Nofile, 100);
    let mut idlers = Vec::new();
    for listener in ["mqtt", "http", "queue.line", "relay.clients"].into_iter().cycle().take(200) {
        idlers.push(TcpStream::connect(daemon.address(listener)).await.unwrap());
    }
    daemon.logs(&["cannot accept", "Too many open files"]).await;
    for (way, sender) in &mut senders {
        assert!(sender.send(1).await, "{way:?}");
    }
    assert_eq!(reader.receive_texts(2).await, ["0", "1"]);
    drop((idlers, senders));
    assert_everything_works(&daemon).await;
}
