//! A stored session beside a plain model of one.

use crate::start;
use messaging_core::topic;
use messaging_testkit::mqtt::*;
use std::collections::BTreeSet;

const FILTERS: [&str; 4] = ["a/b", "a/+", "a/#", "+/c"];
const TOPICS: [&str; 4] = ["a", "a/b", "a/c", "d/c"];

#[derive(Default)]
struct Model {
    exists: bool,
    filters: BTreeSet<&'static str>,
    unacknowledged: Vec<String>,
}

#[tokio::test]
async fn random_steps_leave_a_session_as_they_leave_a_list() {
    for seed in 0..3 {
        let (mut daemon, mut random, mut model) = (start("").await, fastrand::Rng::with_seed(seed), Model::default());
        // The client, and what it has been sent and has not acknowledged.
        let mut online: Option<(Client, Vec<Publish>)> = None;
        for step in 0..250 {
            let (filter, topic) = (FILTERS[random.usize(..4)], TOPICS[random.usize(..4)]);
            match (random.u8(..40), &mut online) {
                (0..14, _) => {
                    daemon.call("POST", &format!("publish/{topic}"), step.to_string()).await.ok();
                    let is_wanted = model.filters.iter().any(|filter| topic::matches(filter, topic));
                    model.unacknowledged.extend(is_wanted.then(|| step.to_string()));
                }
                (14..20, Some((client, _))) => {
                    assert_eq!(client.subscribe(filter, 1).await, 1);
                    model.filters.insert(filter);
                }
                (20..23, Some((client, _))) => {
                    assert_eq!(client.unsubscribe(filter).await == 0, model.filters.remove(filter))
                }
                (23..31, Some((client, held))) if !held.is_empty() => {
                    let index = random.usize(..held.len());
                    client.acknowledge(&held.remove(index)).await;
                    model.unacknowledged.remove(index);
                }
                (31..33, Some(_)) => online.take().unwrap().0.disconnect().await,
                (33..35, _) => online = None,
                (35, _) => (daemon, online) = (daemon.restart("").await, None),
                (kind, _) => {
                    let is_clean = kind == 36;
                    let client = daemon.mqtt("s").stored().with(|it| it.clean_start = is_clean).connect().await;
                    assert_eq!(client.session_present, model.exists && !is_clean, "seed {seed}, step {step}");
                    model = Model { exists: true, ..if is_clean { Model::default() } else { model } };
                    online = Some((client, Vec::new()));
                }
            }
            if let Some((client, held)) = &mut online {
                held.extend(client.pending().await);
                assert_eq!(Vec::from_iter(held.iter().map(text)), model.unacknowledged, "seed {seed}, step {step}");
            }
        }
    }
}
