use crate::rig::Rig;
use crate::ways::{self, Collector, Sender, WAYS};
use messaging_testkit::{Answer, eventually};
use std::time::Duration;

#[tokio::test]
async fn no_protocol_acknowledges_before_the_sync_has_ended() {
    let rig = Rig::start(ways::CONFIG).await;
    ways::prepare(&rig.daemon).await;
    for (way, _) in WAYS {
        let mut sender = Sender::new(&rig.daemon, way).await;
        rig.set("hold", "");
        let answer = tokio::spawn(async move { sender.send(1).await });
        eventually("the sync", async || rig.daemon.path("held").exists()).await;
        // An early answer would be here by now.
        tokio::time::sleep(Duration::from_millis(100)).await;
        assert!(!answer.is_finished(), "{way:?}");
        rig.clear("hold");
        assert!(answer.await.unwrap(), "{way:?}");
        rig.clear("held");
    }
}

async fn assert_nothing_is_acknowledged_and_service_resumes(fault: &str) {
    let (mut rig, mut collector) = (Rig::start(ways::CONFIG).await, Collector::default());
    ways::prepare(&rig.daemon).await;
    let send_all = async |rig: &Rig, number| {
        let mut senders = Vec::new();
        for (way, _) in WAYS {
            senders.push((way, Sender::new(&rig.daemon, way).await));
        }
        if number == 1 {
            rig.set(fault, "");
        }
        for (way, mut sender) in senders {
            assert_eq!(sender.send(number).await, number != 1, "{way:?}");
        }
    };
    send_all(&rig, 0).await;
    send_all(&rig, 1).await;
    rig.daemon.logs(&["a commit failed"]).await;
    let readiness = async || Answer::to(rig.daemon.request("GET", "/readyz")).await.status;
    assert_eq!(readiness().await, 503);
    assert_eq!(rig.daemon.get("chat/rooms/room/messages").await["items"][0]["text"], "0");
    rig.clear(fault);
    eventually("the store to work", async || readiness().await == 200).await;
    send_all(&rig, 2).await;
    rig.cut_power();
    rig.daemon.run().await;
    for &place in WAYS.iter().flat_map(|(_, places)| *places) {
        assert_eq!(collector.collect(&rig.daemon, place).await, [0, 2], "{place:?}");
    }
}

#[tokio::test]
async fn while_syncs_fail_nothing_is_acknowledged_and_service_resumes() {
    assert_nothing_is_acknowledged_and_service_resumes("fail").await;
}

#[tokio::test]
async fn on_a_disk_with_no_byte_left_nothing_is_acknowledged_and_service_resumes() {
    assert_nothing_is_acknowledged_and_service_resumes("full").await;
}

#[tokio::test]
async fn at_the_reserve_every_protocol_is_refused_and_every_place_drains() {
    let (rig, mut collector) = (Rig::start(ways::CONFIG).await, Collector::default());
    ways::prepare(&rig.daemon).await;
    for (number, reserve) in [(0, "1B"), (1, "1000PiB"), (2, "1B")] {
        rig.daemon.configure(&format!("store.reserve = '{reserve}'{}", ways::CONFIG));
        rig.daemon.signal(rustix::process::Signal::HUP);
        eventually("the reload", async || rig.daemon.log().matches("were reloaded").count() as u64 > number).await;
        for (way, places) in WAYS {
            assert_eq!(Sender::new(&rig.daemon, way).await.send(number).await, number != 1, "{way:?}");
            for &place in places.iter().filter(|_| number > 0) {
                assert_eq!(collector.collect(&rig.daemon, place).await, [2 * (number - 1)], "{place:?}");
            }
        }
    }
}
