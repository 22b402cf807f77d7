use crate::rig::Rig;
use messaging_testkit::eventually;
use messaging_testkit::jobs::{bodies, items};
use messaging_testkit::mqtt::*;
use serde_json::json;

const YEAR: i64 = 365 * 24 * 3600;
const CONFIG: &str = "
queue.queues.work = {}
notify.rules.silence = { on = 'heartbeat', silent_for = '1h', to = ['user:admin'], active = ['inbox'] }
notify.rules.delay = { on = 'soon', delay = '2s', to = ['user:admin'], active = ['inbox'], title = 'soon' }
";

#[tokio::test]
async fn a_clock_that_jumps_ends_no_wait_early_and_prolongs_none() {
    for jump in [YEAR, -YEAR] {
        let rig = Rig::start(CONFIG).await;
        let (daemon, queue) = (&rig.daemon, rig.daemon.queue("work"));
        let mut watcher = daemon.mqtt("watcher").subscribed("gone", 1).await;
        drop(daemon.mqtt("away").stored().will("gone", "early", 1800).subscribed("a", 1).await);
        eventually("the session to be left", async || daemon.get("mqtt/sessions/away").await["connected"] == false)
            .await;
        queue.send(&["leased"]).await;
        let leased = queue.take(1).await;
        queue.try_send(json!([{"body": "later", "delay": 3600}, {"body": "soon", "delay": 2}])).await.ok();
        for topic in ["a", "heartbeat", "soon"] {
            daemon.call("POST", &format!("publish/{topic}"), "kept").await.ok();
        }

        rig.set("clock", jump);
        assert_eq!(bodies(&queue.wait(10).await), ["soon"]);
        eventually("the delayed notification", async || !items(daemon.get("notify/inbox").await).is_empty()).await;
        assert_eq!(
            Vec::from_iter(items(daemon.get("notify/inbox").await).iter().map(|it| it["title"].clone())),
            ["soon"]
        );
        queue.ack(&leased).await;
        watcher.expect_nothing().await;
        assert_eq!(text(&daemon.mqtt("away").stored().connect().await.receive().await), "kept");
        daemon.logs(&["the clock has jumped"]).await;
    }
}
