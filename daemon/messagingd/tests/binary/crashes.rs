use crate::start;
use futures_util::{StreamExt, stream};
use messaging_testkit::Process;
use messaging_testkit::mqtt::*;
use std::collections::{BTreeMap, BTreeSet};

#[tokio::test]
async fn a_session_survives_a_kill_and_goes_on_queueing() {
    let mut daemon = start("").await;
    daemon.mqtt("s").stored().subscribed("a", 1).await.disconnect().await;
    daemon.mqtt("p").stored().connect().await.publish_all("a", &numbers(0..5)).await;
    daemon.crash().await;
    let mut publisher = daemon.mqtt("p").stored().connect().await;
    publisher.publish_all("a", &numbers(5..10)).await;
    let mut subscriber = daemon.mqtt("s").stored().connect().await;
    assert!(subscriber.session_present);
    assert_eq!(subscriber.receive_texts(10).await, numbers(0..10));
    subscriber.expect_nothing().await;
    publisher.expect_nothing().await;
}

#[tokio::test]
async fn ten_thousand_acknowledged_messages_survive_a_kill_right_behind_the_last() {
    let mut daemon = start("").await;
    daemon.mqtt("s").stored().subscribed("a", 1).await.disconnect().await;
    daemon.mqtt("p").connect().await.publish_all("a", &numbers(0..10_000)).await;
    daemon.crash().await;
    let mut subscriber = daemon.mqtt("s").stored().connect().await;
    assert_eq!(subscriber.receive_texts(10_000).await, numbers(0..10_000));
    subscriber.expect_nothing().await;
}

#[tokio::test]
async fn messages_too_large_for_the_journal_keep_their_place_among_small_ones_through_kills() {
    let mut daemon = start("").await;
    daemon.mqtt("s").stored().subscribed("a", 1).await.disconnect().await;
    let texts = Vec::from_iter((0..8).map(|number| number.to_string().repeat([1, 900_000][number % 2])));
    for some in texts.chunks(3) {
        let mut publisher = daemon.mqtt("p").connect().await;
        for text in some {
            publisher.publish(message("a", text, 1)).await;
        }
        daemon.crash().await;
    }
    let mut subscriber = daemon.mqtt("s").stored().connect().await;
    assert!(subscriber.receive_texts(8).await == texts);
    subscriber.expect_nothing().await;
}

#[tokio::test]
async fn messages_to_ten_thousand_sessions_keep_their_order_and_survive_a_kill() {
    let mut daemon = start("").await;
    let leave = async |number| daemon.mqtt(&format!("s{number}")).stored().subscribed("a", 1).await.disconnect().await;
    stream::iter(0..10_000).for_each_concurrent(200, leave).await;
    daemon.mqtt("p").connect().await.publish_all("a", &numbers(0..5)).await;
    daemon.crash().await;
    for name in ["s0", "s5000", "s9999"] {
        let mut subscriber = daemon.mqtt(name).stored().connect().await;
        assert_eq!(subscriber.receive_texts(5).await, numbers(0..5));
        subscriber.expect_nothing().await;
    }
}

#[tokio::test]
async fn a_retained_message_a_subscription_and_a_stored_will_survive_a_kill() {
    let mut daemon = start("").await;
    let _watcher = daemon.mqtt("watcher").stored().subscribed("gone", 1).await;
    let mut device = daemon.mqtt("device").stored().will("gone", "lost", 0).connect().await;
    device.publish(retained("state", "on", 1)).await;
    daemon.crash().await;
    assert_eq!(daemon.mqtt("watcher").stored().connect().await.receive_texts(1).await, ["lost"]);
    assert_eq!(daemon.mqtt("new").subscribed("state", 1).await.receive_texts(1).await, ["on"]);
}

/// One stored session that publishes numbers to itself and keeps its side of the protocol across connections.
struct Loop {
    qos: u8,
    size: usize,
    next: usize,
    /// By number: whether PUBREC has come.
    sending: BTreeMap<usize, bool>,
    unreleased: BTreeSet<u16>,
    received: Vec<usize>,
}

impl Loop {
    async fn new(daemon: &Process, qos: u8, size: usize) -> Self {
        daemon.mqtt("loop").stored().subscribed("a", qos).await.disconnect().await;
        Loop { qos, size, next: 0, sending: BTreeMap::new(), unreleased: BTreeSet::new(), received: Vec::new() }
    }

    fn packet(&self, number: usize, dup: bool) -> Packet {
        let packet_id = (number % 60_000) as u16 + 1;
        match self.sending[&number] {
            true => Pubrel::new_success(pid(packet_id)).into(),
            false => {
                Publish { dup, ..numbered("a", format!("{number:0size$}", size = self.size), self.qos, packet_id) }
                    .into()
            }
        }
    }

    /// Takes up to `steps` steps, each of which sends or reads one packet. Returns whether all `total` are through.
    async fn run(&mut self, daemon: &Process, total: usize, mut steps: usize) -> bool {
        let mut client = daemon.mqtt("loop").stored().connect().await;
        assert!(client.session_present);
        let mut outbox =
            std::collections::VecDeque::from_iter(self.sending.keys().map(|&number| self.packet(number, true)));
        while steps > 0 {
            steps -= 1;
            if outbox.is_empty() && self.next < total && self.sending.len() < 200 {
                self.sending.insert(self.next, false);
                outbox.push_back(self.packet(self.next, false));
                self.next += 1;
            }
            let has_all =
                self.received.last() == Some(&(total - 1)) && self.sending.is_empty() && self.unreleased.is_empty();
            match outbox.pop_front() {
                Some(packet) => client.send(packet).await,
                None if has_all && self.qos == 1 => return true,
                None if has_all => {
                    client.expect_nothing().await;
                    return true;
                }
                None => outbox.extend(self.handle(client.next().await.unwrap())),
            }
        }
        false
    }

    fn handle(&mut self, packet: Packet) -> Option<Packet> {
        let number_of =
            |pid: Pid| *self.sending.keys().find(|&number| number % 60_000 + 1 == usize::from(pid.value())).unwrap();
        match packet {
            Packet::Puback(Puback { pid, .. }) | Packet::Pubcomp(Pubcomp { pid, .. }) => {
                self.sending.remove(&number_of(pid));
            }
            Packet::Pubrec(Pubrec { pid, .. }) => {
                self.sending.insert(number_of(pid), true);
                return Some(Pubrel::new_success(pid).into());
            }
            Packet::Pubrel(Pubrel { pid, .. }) => {
                self.unreleased.remove(&pid.value());
                return Some(Pubcomp::new_success(pid).into());
            }
            Packet::Publish(message) => {
                let pid = message.qos_pid.pid().unwrap();
                if self.qos == 1 || self.unreleased.insert(pid.value()) {
                    self.received.push(text(&message).parse().unwrap());
                }
                return Some(if self.qos == 1 {
                    Puback::new_success(pid).into()
                } else {
                    Pubrec::new_success(pid).into()
                });
            }
            other => panic!("{other:?}"),
        }
        None
    }
}

#[tokio::test]
async fn qos_2_arrives_exactly_once_with_the_kill_at_any_step() {
    // Eight packets pass for one message. The pause lets the broker act on the last, or not.
    for (steps, pause) in (1..=8).flat_map(|steps| [(steps, 0), (steps, 50)]) {
        let mut daemon = start("").await;
        let mut session = Loop::new(&daemon, 2, 1).await;
        session.run(&daemon, 1, steps).await;
        std::thread::sleep(std::time::Duration::from_millis(pause));
        daemon.crash().await;
        assert!(session.run(&daemon, 2, usize::MAX).await);
        assert_eq!(session.received, [0, 1], "killed after {steps} steps");
    }
}

async fn kill_fifty_times_under_load(qos: u8) -> (Vec<usize>, Vec<usize>) {
    let mut daemon = start("").await;
    daemon.mqtt("away").stored().subscribed("a", qos).await.disconnect().await;
    let (mut session, mut random) = (Loop::new(&daemon, qos, 700).await, fastrand::Rng::with_seed(qos.into()));
    for kill in 0..50 {
        // Now and then long enough for the journal to be swept.
        let steps = if kill % 16 == 15 { 25_000 * usize::from(qos) } else { 1 };
        session.run(&daemon, usize::MAX, steps + random.usize(..3000)).await;
        daemon.crash().await;
    }
    let total = session.next + 1;
    session.run(&daemon, total, usize::MAX).await;

    let (mut away, mut backlog) = (daemon.mqtt("away").stored().connect().await, Vec::new());
    while backlog.last() != Some(&(total - 1)) {
        match away.next().await.unwrap() {
            Packet::Publish(message) => {
                backlog.push(text(&message).parse().unwrap());
                let pid = message.qos_pid.pid().unwrap();
                away.send(if qos == 1 {
                    Packet::from(Puback::new_success(pid))
                } else {
                    Pubrec::new_success(pid).into()
                })
                .await;
            }
            Packet::Pubrel(release) => away.send(Pubcomp::new_success(release.pid)).await,
            other => panic!("{other:?}"),
        }
    }
    (session.received, backlog)
}

#[tokio::test]
async fn fifty_kills_under_load_lose_and_reorder_nothing_at_qos_1() {
    let (online, away) = kill_fifty_times_under_load(1).await;
    for mut received in [online, away] {
        let mut seen = BTreeSet::new();
        received.retain(|&number| seen.insert(number));
        assert!(received.len() > 10_000 && received.iter().copied().eq(0..received.len()));
    }
}

#[tokio::test]
async fn fifty_kills_under_load_repeat_nothing_at_qos_2() {
    let (online, away) = kill_fifty_times_under_load(2).await;
    assert!(online.len() > 10_000 && online.iter().copied().eq(0..online.len()) && online == away);
}
