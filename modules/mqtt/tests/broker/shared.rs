use crate::start;
use messaging_testkit::eventually;
use messaging_testkit::mqtt::*;

const GROUP: &str = "$share/g/jobs/#";

/// Receives from both until they have `count` between them.
async fn receive_between(first: &mut Client, second: &mut Client, count: usize) -> [Vec<usize>; 2] {
    let mut received = [Vec::new(), Vec::new()];
    for _ in 0..count {
        let (index, message) = tokio::select! {
            message = first.peek() => (0, message),
            message = second.peek() => (1, message),
        };
        [&mut *first, &mut *second][index].acknowledge(&message).await;
        received[index].push(text(&message).parse().unwrap());
    }
    received
}

fn sorted(received: &[Vec<usize>; 2]) -> Vec<usize> {
    let mut all = received.concat();
    all.sort();
    all
}

#[tokio::test]
async fn members_take_turns_at_every_qos() {
    let daemon = start("").await;
    let mut publisher = daemon.mqtt("p").connect().await;
    for (granted, qos) in [(0, 0), (0, 1), (1, 1), (2, 2)] {
        let mut first = daemon.mqtt("first").subscribed(GROUP, granted).await;
        let mut second = daemon.mqtt("second").stored().subscribed(GROUP, granted).await;
        let mut other_group = daemon.mqtt("other").subscribed("$share/h/jobs/#", 0).await;
        for number in numbers(0..20) {
            publisher.publish(message("jobs/a", number, qos)).await;
        }
        let received = receive_between(&mut first, &mut second, 20).await;
        assert_eq!((received[0].len(), sorted(&received)), (10, (0..20).collect()));
        assert_eq!(other_group.receive_texts(20).await, numbers(0..20));
        second.unsubscribe(GROUP).await;
        for client in [first, second, other_group] {
            client.disconnect().await;
        }
    }
    assert_eq!(daemon.count("SELECT count(*) FROM mqtt_groups").await, 0);
}

#[tokio::test]
async fn the_connected_members_get_all_when_one_is_away() {
    let daemon = start("").await;
    let mut first = daemon.mqtt("first").stored().subscribed(GROUP, 1).await;
    let mut second = daemon.mqtt("second").stored().subscribed(GROUP, 1).await;
    daemon.mqtt("away").stored().subscribed(GROUP, 1).await.disconnect().await;
    daemon.mqtt("p").connect().await.publish_all("jobs/a", &numbers(0..300)).await;
    assert_eq!(sorted(&receive_between(&mut first, &mut second, 300).await), Vec::from_iter(0..300));
    daemon.mqtt("away").stored().connect().await.expect_nothing().await;
}

#[tokio::test]
async fn the_one_member_that_comes_back_gets_the_whole_backlog() {
    for filter in [GROUP, "jobs/#"] {
        let daemon = start("").await;
        for name in ["first", "second", "third"] {
            daemon.mqtt(name).stored().subscribed(filter, 1).await.disconnect().await;
        }
        daemon.mqtt("p").connect().await.publish_all("jobs/a", &numbers(0..1000)).await;
        let daemon = daemon.restart("").await;
        assert_eq!(daemon.mqtt("second").stored().connect().await.receive_texts(1000).await, numbers(0..1000));
    }
}

#[tokio::test]
async fn what_a_vanished_member_held_goes_to_another_except_at_qos_2() {
    for qos in [1, 2] {
        let daemon = start("").await;
        let mut first = daemon.mqtt("first").stored().subscribed(GROUP, qos).await;
        daemon.mqtt("p").connect().await.publish(message("jobs/a", "job", qos)).await;
        let mut second = daemon.mqtt("second").subscribed(GROUP, qos).await;
        first.peek().await;
        first.disconnect().await;
        let mut first = daemon.mqtt("first").stored().connect().await;
        let counts = [first.pending().await.len(), second.pending().await.len()];
        assert_eq!(counts, if qos == 1 { [0, 1] } else { [1, 0] });
    }
}

#[tokio::test]
async fn a_member_gets_only_what_it_may_read_and_is_not_blocked_by_the_rest() {
    let daemon = start("[roles.narrow]\nsubscribe = ['jobs/open']").await;
    daemon.mqtt("wide").stored().subscribed(GROUP, 1).await.disconnect().await;
    let mut publisher = daemon.mqtt("p").connect().await;
    publisher.publish_all("jobs/secret", &numbers(0..600)).await;
    publisher.publish(message("jobs/open", "stored", 1)).await;
    let token = daemon.add_user("narrow", "narrow").await;
    let mut narrow = daemon.mqtt("narrow").token(&token).subscribed(GROUP, 1).await;
    assert_eq!(narrow.receive_texts(1).await, ["stored"]);
    publisher.publish(message("jobs/secret", "live", 0)).await;
    publisher.publish(message("jobs/open", "live", 0)).await;
    assert_eq!(&*narrow.receive().await.topic_name, "jobs/open");
    assert_eq!(daemon.mqtt("wide").stored().connect().await.receive_texts(600).await, numbers(0..600));
}

#[tokio::test]
async fn the_backlog_ends_with_the_last_member() {
    let daemon = start("").await;
    daemon.mqtt("only").stored().subscribed(GROUP, 1).await.disconnect().await;
    daemon.mqtt("p").connect().await.publish_all("jobs/a", &numbers(0..10)).await;
    let daemon = daemon.restart("").await;
    daemon.call("DELETE", "mqtt/sessions/only", ()).await.ok();
    eventually("the entries to go", async || daemon.count("SELECT count(*) FROM mqtt_entries").await == 0).await;
    daemon.mqtt("new").subscribed(GROUP, 1).await.expect_nothing().await;
}
