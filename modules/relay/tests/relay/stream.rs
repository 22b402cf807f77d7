use crate::MODULES;
use messaging_testkit::mqtt::text;
use messaging_testkit::{Embedded, Target, eventually, patiently};
use serde_json::{Value, json};
use std::io::Write;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

fn config(extra: &str) -> String {
    format!("relay.source.listen = '127.0.0.1:0'\nrelay.clients.listen = '127.0.0.1:0'\n{extra}")
}

async fn start(extra: &str) -> Embedded {
    Embedded::start(MODULES, &config(extra)).await
}

struct Socket(TcpStream);

impl Socket {
    /// It does not yield, so the daemon sees nothing of it before the test next waits.
    fn open(daemon: &Target, listener: &str, first: &str) -> Self {
        let mut socket = std::net::TcpStream::connect(daemon.address(listener)).unwrap();
        socket.write_all(first.as_bytes()).unwrap();
        socket.set_nonblocking(true).unwrap();
        Socket(TcpStream::from_std(socket).unwrap())
    }

    async fn send(&mut self, text: &str) {
        self.0.write_all(text.as_bytes()).await.unwrap();
    }

    async fn expect(&mut self, expected: &str) {
        let mut received = vec![0; expected.len()];
        patiently(expected, self.0.read_exact(&mut received)).await.unwrap();
        assert!(received == expected.as_bytes(), "{:.200}", String::from_utf8_lossy(&received));
    }

    async fn rest(&mut self) -> String {
        let mut rest = String::new();
        patiently("the end", self.0.read_to_string(&mut rest)).await.unwrap();
        rest
    }

    async fn close(mut self) {
        self.0.shutdown().await.unwrap();
        assert_eq!(self.rest().await, "");
    }
}

fn client(daemon: &Target, id: u64) -> Socket {
    Socket::open(daemon, "relay.clients", &format!("{id}\r\n"))
}

fn source(daemon: &Target, events: &str) -> Socket {
    Socket::open(daemon, "relay.source", events)
}

async fn reports(daemon: &Target, field: &str, value: Value) -> Value {
    eventually(&format!("{field} to be {value}"), async || daemon.get("relay").await[field] == value).await;
    daemon.get("relay").await
}

#[tokio::test]
async fn events_come_in_order_across_reads_and_as_they_were_sent() {
    let daemon = start("").await;
    let (mut one, mut twin, mut two) = (client(&daemon, 1), client(&daemon, 1), client(&daemon, 2));
    let mut source = source(&daemon, "4|S|2\r\n2|F|1|2\n1|F|1|2\r\n3|U|9|2\n7|B\n5|P|2|404\n6|U|1");
    two.expect("1|F|1|2\r\n2|F|1|2\n").await;
    one.expect("4|S|2\r\n").await;
    source.send("|2\n8|S|2\n4|B\n9|P|2|1\n").await;
    one.expect("7|B\n9|P|2|1\n").await;
    twin.expect("4|S|2\r\n7|B\n9|P|2|1\n").await;
    two.expect("7|B\n").await;
    assert_eq!(reports(&daemon, "next_sequence", json!(10)).await["repeated_events"], 1);
    let mut late = client(&daemon, 404);
    source.send("10|B\n").await;
    late.expect("10|B\n").await;
}

#[tokio::test]
async fn clients_that_have_only_just_connected_miss_nothing() {
    let daemon = start("").await;
    let mut source = source(&daemon, "");
    for round in 1..=5 {
        let clients = Vec::from_iter((0..60).map(|id| client(&daemon, id)));
        source.send(&format!("{round}|B\n")).await;
        for mut client in clients {
            client.expect(&format!("{round}|B\n")).await;
        }
    }
}

#[tokio::test]
async fn each_source_is_a_stream_of_its_own_and_a_second_is_refused() {
    let daemon = start("").await;
    let (mut one, first) = (client(&daemon, 1), source(&daemon, "1|F|1|2\n2|S|2\n4|B\n"));
    one.expect("2|S|2\n").await;
    assert_eq!(source(&daemon, "3|B\n").rest().await, "ERR another source is connected\n");
    first.close().await;
    assert!(daemon.get("status").await["warnings"][0].as_str().unwrap().contains("without the event 3"));
    source(&daemon, "1|S|2\n2|P|5|1\n").close().await;
    one.expect("2|P|5|1\n").await;
}

#[tokio::test]
async fn a_resumed_stream_keeps_graph_and_position_through_a_restart() {
    let resume = "relay.on_source_close = 'resume'";
    let daemon = start(resume).await;
    let most = u64::MAX;
    source(&daemon, &format!("1|F|1|{most}\n2|F|1|3\n5|B\n")).close().await;
    source(&daemon, "3|U|1|3\n").close().await;
    let daemon = daemon.restart(&config(resume)).await;
    assert_eq!(reports(&daemon, "resend_from", json!(4)).await["edges"], 1);
    let (mut one, open) = (client(&daemon, 1), source(&daemon, &format!("1|B\n4|S|3\n5|S|{most}\n")));
    one.expect(&format!("5|S|{most}\n")).await;
    reports(&daemon, "checkpoint", json!(6)).await;
    daemon.call("POST", "relay/reset", ()).await.refused(409, "source is connected");
    open.close().await;
    daemon.call("POST", "relay/reset", ()).await.ok();
    source(&daemon, &format!("1|S|{most}\n2|B\n")).close().await;
    one.expect("2|B\n").await;
}

#[tokio::test]
async fn a_gap_is_reported_and_skipped_only_by_the_admins_choice() {
    let daemon = start("").await;
    let (mut one, mut source) = (client(&daemon, 1), source(&daemon, "1|B\n4|B\n5|nonsense\n6|B\n"));
    assert_eq!(reports(&daemon, "missing", json!(2)).await["waiting_events"], 3);
    daemon.call("POST", "relay/skip", ()).await.ok();
    one.expect("1|B\n4|B\n6|B\n").await;
    daemon.reload(&config("relay.skip_gap_after = '10ms'"));
    source.send("9 is no event\n99999999999|B\n8|B\n").await;
    one.expect("8|B\n").await;
    assert_eq!(reports(&daemon, "skipped_events", json!(3)).await["malformed_lines"], 2);
    tokio::time::sleep(std::time::Duration::from_millis(50)).await;
    source.send("9|B\n").await;
    one.expect("9|B\n").await;
    source.close().await;
    daemon.call("POST", "relay/skip", ()).await.refused(409, "no event is missing");
}

#[tokio::test]
async fn overflow_closes_the_source_with_the_cause() {
    let daemon = start("relay.max_waiting_events = 2\nrelay.max_edges = 1").await;
    let cause = source(&daemon, "2|B\n3|B\n4|B\n").rest().await;
    assert_eq!(cause, "ERR more than `relay.max_waiting_events`, 2, events wait for the event 1\n");
    assert!(source(&daemon, "1|F|1|2\n2|F|1|3\n").rest().await.contains("`relay.max_edges`"));
    assert_eq!(source(&daemon, "POST / HTTP/1.1\r\n\r\n1|B\n").rest().await, "ERR this is no HTTP listener\n");
    assert_eq!(daemon.get("relay").await["events"], 1);
}

#[tokio::test]
async fn a_client_that_never_reads_is_cut_off_and_the_others_get_everything() {
    let daemon = start("limits.reader_buffer = '1MiB'").await;
    let (_stuck, mut healthy, mut source) = (client(&daemon, 1), client(&daemon, 1), source(&daemon, ""));
    let mut next = 1;
    while daemon.get("relay").await["slow_clients"] == 0 {
        let events: String = (next..next + 5000).map(|number| format!("{number}|P|{}|1\n", u64::MAX)).collect();
        tokio::join!(source.send(&events), healthy.expect(&events));
        next += 5000;
    }
    reports(&daemon, "clients", json!(1)).await;
}

#[tokio::test]
async fn deliveries_are_also_on_the_bus_for_those_with_the_right() {
    let daemon = start("roles.seven.subscribe = ['$relay/7']").await;
    let token = daemon.add_user("ana", "seven").await;
    let mut events = daemon.events(&token, "subscribe?filter=$relay/%2B").await;
    let mut exact = daemon.mqtt("c").subscribed("$relay/7", 1).await;
    source(&daemon, "1|P|1|8\n2|P|1|7\r\n3|B\n").close().await;
    assert_eq!([text(&exact.receive().await), text(&exact.receive().await)], ["2|P|1|7", "3|B"]);
    assert_eq!(events.data().await, json!({"topic": "$relay/7", "payload": "2|P|1|7"}));
    assert_eq!(daemon.call("POST", "publish/$relay/7", "4|B").await.status, 403);
}

#[tokio::test]
async fn only_listed_networks_get_in_and_a_bad_id_is_named() {
    let error = Embedded::check(MODULES, "relay.source.listen = '0.0.0.0:9090'").unwrap_err();
    assert!(error.contains("source.allowed_networks"), "{error}");
    let daemon = start("").await;
    assert!(Socket::open(&daemon, "relay.clients", "ana\n").rest().await.contains("a number"));
    daemon.reload(&config(
        "relay.source.allowed_networks = ['10.0.0.0/8']\nrelay.clients.allowed_networks = ['10.0.0.1']",
    ));
    assert!(source(&daemon, "1|B\n").rest().await.contains("`relay.source.allowed_networks`"));
    assert!(client(&daemon, 1).rest().await.contains("`relay.clients.allowed_networks`"));
}
