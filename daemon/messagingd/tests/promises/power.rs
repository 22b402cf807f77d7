//! All modules at once, with the power cut at random moments. `ROUNDS` and `SEED` choose another run.

use crate::rig::Rig;
use crate::setting;
use crate::ways::{self, Collector, Sender, WAYS, Way};
use std::time::Duration;

async fn run(rig: &mut Rig, rounds: u64) {
    let (mut random, mut collector) = (fastrand::Rng::with_seed(setting("SEED", 1)), Collector::default());
    let (mut firsts, mut total) = ([0; WAYS.len()], 0);
    for round in 0..rounds {
        let mut tasks = Vec::new();
        for ((way, _), first) in WAYS.into_iter().zip(firsts) {
            let mut sender = Sender::new(&rig.daemon, way).await;
            assert!(sender.send(first).await, "{way:?} does not work in round {round}");
            tasks.push((sender, first + 1));
        }
        // Each gives the first number that was not acknowledged.
        let tasks = Vec::from_iter(tasks.into_iter().map(|(mut sender, mut number)| {
            tokio::spawn(async move {
                while sender.send(number).await {
                    number += 1;
                }
                number
            })
        }));
        tokio::time::sleep(Duration::from_micros(random.u64(..250_000))).await;
        rig.cut_power();
        let mut doubts = Vec::new();
        for task in tasks {
            doubts.push(task.await.unwrap());
        }
        rig.daemon.run().await;

        for (((way, places), first), doubt) in WAYS.into_iter().zip(&mut firsts).zip(doubts) {
            let is_repeated = way == Way::Job;
            assert!(!is_repeated || Sender::new(&rig.daemon, way).await.send(doubt).await);
            let mut found = Vec::new();
            for &place in places {
                found.push(collector.collect(&rig.daemon, place).await);
            }
            let is_range = |end| found[0].iter().copied().eq(*first..end);
            assert!(
                is_range(doubt + 1) || (is_range(doubt) && !is_repeated),
                "round {round}: {way:?} acknowledged {first} to {}, and {:?} came back",
                doubt - 1,
                found[0]
            );
            assert!(found.iter().all(|other| *other == found[0]), "round {round}: {places:?} differ: {found:?}");
            (total, *first) = (total + doubt - *first, doubt + 1);
        }
    }
    println!("{total} messages were acknowledged in {rounds} rounds");
}

async fn start() -> Rig {
    let rig = Rig::start(ways::CONFIG).await;
    ways::prepare(&rig.daemon).await;
    rig
}

#[tokio::test]
async fn what_was_acknowledged_comes_back_once_in_order_and_in_all_its_places() {
    run(&mut start().await, setting("ROUNDS", 10)).await;
}

#[tokio::test]
#[should_panic(expected = "and [] came back")]
async fn the_harness_notices_when_commits_do_not_reach_the_disk() {
    let mut rig = start().await;
    rig.set("skip", "");
    run(&mut rig, 1).await;
}
