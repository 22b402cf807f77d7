//! Backup, reload, metrics and proxies.

use crate::start;
use messaging_testkit::mqtt::*;
use messaging_testkit::{Answer, eventually};
use rustix::process::Signal;
use serde_json::json;
use std::fs;
use std::io::{Read, Write};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

#[tokio::test(flavor = "multi_thread")]
async fn a_backup_under_load_is_one_moment_and_replaces_a_damaged_database() {
    let mut daemon = start("queue.queues.a.from = ['t']\nqueue.queues.b.from = ['t']").await;
    let (file, acknowledged, is_done) = (daemon.path("backup.db"), AtomicUsize::new(0), AtomicBool::new(false));
    let (file, mut publisher, runtime) =
        (file.to_str().unwrap(), daemon.mqtt("p").connect().await, tokio::runtime::Handle::current());
    let before = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(SeqCst) {
                runtime.block_on(publisher.publish_all("t", &numbers(0..100)));
                acknowledged.fetch_add(100, SeqCst);
            }
        });
        let before = std::iter::repeat_with(|| acknowledged.load(SeqCst)).find(|&count| count >= 2000).unwrap();
        let output = daemon.output(&["backup", file], b"");
        is_done.store(true, SeqCst);
        assert!(output.status.success(), "{output:?}");
        before
    });
    assert!(daemon.cli_error(&["restore", file]).contains("another messagingd is running"));
    daemon.end(Signal::KILL);
    fs::write(daemon.path("data/messaging.db"), [0; 8192]).unwrap();
    assert!(daemon.cli_error(&[]).contains("messagingd restore FILE"));
    let aside = daemon.cli(&["restore", file]);
    assert_eq!(fs::read(aside.split(" is now ").nth(1).unwrap().trim().trim_end_matches('.')).unwrap(), [0; 8192]);
    daemon.run().await;
    let (a, b) =
        (daemon.get("queues/a").await["waiting"].as_u64().unwrap(), daemon.get("queues/b").await["waiting"].clone());
    assert!(a == b && a >= before as u64, "{a}, {b}, {before}");
}

#[tokio::test]
async fn a_bad_backup_is_refused_and_changes_nothing() {
    let mut daemon = start("").await;
    let (file, database) = (daemon.path("backup.db"), daemon.path("data/messaging.db"));
    assert!(daemon.cli_error(&["backup", database.to_str().unwrap()]).contains("the database itself"));
    assert!(daemon.cli_error(&["backup", &format!("{}-wal", database.display())]).contains("uses itself"));
    daemon.cli(&["backup", file.to_str().unwrap()]);
    daemon.end(Signal::TERM);
    let (whole, before) = (fs::read(&file).unwrap(), fs::read(&database).unwrap());
    for bad in [&b""[..], b"text", &whole[..whole.len() / 2]] {
        fs::write(&file, bad).unwrap();
        assert!(daemon.cli_error(&["restore", file.to_str().unwrap()]).contains("nothing was changed"));
        assert!(fs::read(&database).unwrap() == before && fs::read_dir(daemon.path("data")).unwrap().count() == 2);
    }
}

#[tokio::test]
async fn a_reload_applies_to_every_module_drops_nobody_and_names_what_needs_a_restart() {
    let daemon = start("").await;
    let mut client = daemon.mqtt("c").subscribed("a", 1).await;
    daemon.configure(
        "log.level = 'debug'\r\nhttp.max_body_size = '1KiB'\r\nqueue.queues.q.from = ['a']\r\nchat.max_text_size = '3B'\r\n\
         queue.line.listen = '127.0.0.1:0'\r\nnotify.notifiers.echo = { type = 'publish', topic = 'echo', retain = true }\r\n\
         notify.rules.r = { on = 'a', title = 'T', to = ['user:admin'], active = ['inbox', 'echo'] }",
    );
    let file = daemon.path("messaging.toml");
    fs::write(&file, format!("\u{feff}{}", fs::read_to_string(&file).unwrap())).unwrap();
    daemon.signal(Signal::HUP);
    daemon.logs(&["a restart is needed", "`queue.line.listen`"]).await;
    eventually("the queue", async || daemon.call("GET", "queues/q", ()).await.status == 200).await;
    eventually("the rule", async || daemon.get("notify/rules").await["items"][0].is_object()).await;
    daemon.call("POST", "publish/a", "x").await.ok();
    assert_eq!(text(&client.receive().await), "x");
    assert_eq!(daemon.get("queues/q").await["waiting"], 1);
    assert_eq!(daemon.get("notify/inbox").await["items"][0]["title"], "T");
    assert!(daemon.cli(&["sub", "echo", "--count", "1"]).starts_with("echo "));
    daemon.call("POST", "publish/a", "x".repeat(2000)).await.refused(413, "max_body_size");
    daemon.call("PUT", "chat/rooms/r", json!({})).await.ok();
    daemon.call("POST", "chat/rooms/r/messages", json!({"text": "long"})).await.refused(413, "");
    client.disconnect().await;
    daemon.logs(&["DEBUG"]).await;
    assert!(daemon.cli(&["status"]).contains("warning: a restart is needed for the change to `queue.line.listen`\n"));
}

#[tokio::test]
async fn metrics_come_from_every_module_and_need_a_right_or_the_setting() {
    let daemon = start("roles.monitor.subscribe = ['$SYS/metrics']\nqueue.queues.'a\"b' = {}").await;
    let (monitor, device) = (daemon.add_user("m", "monitor").await, daemon.add_user("d", "device").await);
    Answer::to(daemon.request("GET", "/metrics")).await.refused(401, "login");
    daemon.call_as(&device, "GET", "/metrics", ()).await.refused(403, "$SYS/metrics");
    daemon.call("POST", "publish/$queue/a%22b", "job").await.ok();
    let metrics = daemon.request("GET", "/metrics").bearer_auth(monitor).send().await.unwrap().text().await.unwrap();
    for module in ["mqtt", "queue", "chat", "notify", "relay"] {
        assert!(metrics.contains(&format!("\nmessaging_{module}_")), "{metrics}");
    }
    assert!(metrics.contains("\nmessaging_users 3\n") && metrics.contains(r#"{queue="a\"b"} 1"#), "{metrics}");
    assert_eq!(Answer::to(start("http.public_metrics = true").await.request("GET", "/metrics")).await.status, 200);
}

#[tokio::test]
async fn only_a_named_proxy_can_give_a_clients_address() {
    for (proxies, expected) in [("['127.0.0.1']", "192.0.2.7"), ("['10.0.0.1']", "127.0.0.1")] {
        let daemon = start(&format!("trusted_proxies = {proxies}\nqueue.line.listen = 'proxy://127.0.0.1:0'")).await;
        let request = daemon
            .request("GET", "me")
            .basic_auth("web", Some("x"))
            .header("x-forwarded-for", "198.51.100.1, 192.0.2.7");
        assert_eq!(Answer::to(request).await.status, 401);
        daemon.logs(&["login failed", "web", expected]).await;
        let version_2 = [b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c", &[192, 0, 2, 7, 127, 0, 0, 1, 0, 2, 0, 1][..]].concat();
        for (header, port) in [(&b"PROXY TCP4 192.0.2.7 127.0.0.1 1 1\r\n"[..], 1), (&version_2, 2)] {
            let (mut socket, mut answer) =
                (std::net::TcpStream::connect(daemon.address("queue.line")).unwrap(), String::new());
            socket.write_all(&[header, b"AUTH\nline\nx\nQUIT\n"].concat()).unwrap();
            let _ = socket.read_to_string(&mut answer);
            assert_eq!(answer.starts_with("ERR"), expected != "127.0.0.1");
            match answer.is_empty() {
                true => daemon.logs(&["not in `trusted_proxies`"]).await,
                false => daemon.logs(&["line", &format!("192.0.2.7:{port}")]).await,
            }
        }
    }
}
