//! Jobs that are sent together share rows, so batches of every shape are compared with a plain list.

use crate::start;
use messaging_testkit::jobs::*;
use serde_json::{Value, json};

const CONFIG: &str = "[queue.queues.q]\nmax_attempts = 2";

#[derive(Default)]
struct Job {
    body: String,
    attempts: u32,
    taken: Option<Value>,
}

#[tokio::test]
async fn random_batches_behave_like_a_list() {
    let (mut daemon, mut random) = (start(CONFIG).await, fastrand::Rng::with_seed(7));
    let (mut jobs, mut dead) = (Vec::<Job>::new(), Vec::<Job>::new());
    for step in 0..400 {
        let queue = daemon.queue("q");
        let mut chosen = Vec::from_iter(jobs.iter().filter_map(|job| job.taken.clone()));
        let keeps_all = random.bool();
        chosen.retain(|_| keeps_all || random.bool());
        let is_chosen = |job: &Job| job.taken.as_ref().is_some_and(|taken| chosen.contains(taken));
        match random.u8(0..20) {
            0..5 => {
                let (count, size) = (random.usize(1..30), [10, 300, 3000][random.usize(0..3)]);
                let bodies = Vec::from_iter(
                    (0..count).map(|n| format!("{step:03} {n:02} {}", "x".repeat(random.usize(0..size)))),
                );
                queue.send(&bodies).await;
                jobs.extend(bodies.into_iter().map(|body| Job { body, ..Job::default() }));
            }
            5..12 => {
                let max = random.usize(1..40);
                let taken = queue.take(max).await;
                let next = Vec::from_iter(jobs.iter_mut().filter(|job| job.taken.is_none()).take(max));
                assert_eq!(bodies(&taken), Vec::from_iter(next.iter().map(|job| &job.body)), "step {step}");
                for (job, taken) in next.into_iter().zip(taken) {
                    job.attempts += 1;
                    assert_eq!(taken["attempt"], job.attempts);
                    job.taken = Some(taken);
                }
            }
            12..15 => {
                queue.ack(&chosen).await;
                jobs.retain(|job| !is_chosen(job));
            }
            15..18 => {
                queue.release(&chosen, 0.0).await;
                dead.extend(jobs.extract_if(.., |job| is_chosen(job) && job.attempts == 2));
                jobs.iter_mut().filter(|job| is_chosen(job)).for_each(|job| job.taken = None);
            }
            18 => {
                dead.sort_by(|a, b| a.body.cmp(&b.body));
                assert_eq!(bodies(&queue.dead().await), Vec::from_iter(dead.iter().map(|job| &job.body)));
                queue.call("POST", "/redrive", json!({})).await.ok();
                jobs.extend(dead.drain(..).map(|job| Job { body: job.body, ..Job::default() }));
            }
            _ => daemon = daemon.restart(CONFIG).await,
        }
        let (shown, leased) = (daemon.queue("q").show().await, jobs.iter().filter(|job| job.taken.is_some()).count());
        assert_eq!(json!([shown["depth"], shown["leased"], shown["dead"]]), json!([jobs.len(), leased, dead.len()]));
    }
}
