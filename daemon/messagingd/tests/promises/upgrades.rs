//! `released/N.sql` is a dump of the database that the release with schema N made of one message in each place.

use crate::binary;
use messaging_testkit::Process;
use messaging_testkit::jobs::{bodies, items};
use messaging_testkit::mqtt::*;
use sqlx::{ConnectOptions, Connection};

/// Ana's, in every dump.
const PASSWORD: &str = "pässword";

async fn open(dump: &'static str) -> Process {
    let mut daemon = Process::prepare(binary(), "");
    std::fs::create_dir(daemon.path("data")).unwrap();
    let options = sqlx::sqlite::SqliteConnectOptions::new().filename(daemon.path("data/messaging.db"));
    let mut database = options.create_if_missing(true).connect().await.unwrap();
    sqlx::raw_sql(dump).execute(&mut database).await.unwrap();
    database.close().await.unwrap();
    daemon.run().await;
    daemon
}

#[tokio::test]
async fn schema_4_opens_whole() {
    let daemon = open(include_str!("released/4.sql")).await;
    let ana = daemon.get("users/ana").await;
    assert!(ana["email"] == "ana@example.org" && ana["roles"] == serde_json::json!(["device", "member"]));
    assert_eq!(daemon.get("users/ana/tokens").await["items"][0]["label"], "phone");

    let mut client = daemon.mqtt("kitchen").login("ana", PASSWORD).stored().connect().await;
    daemon.call("POST", "publish/home/door", "new").await.ok();
    assert_eq!(client.receive_texts(4).await, ["indexed", &"large".repeat(200), "journalled", "new"]);
    let mut member = daemon.mqtt("member").login("ana", PASSWORD).stored().connect().await;
    assert_eq!(member.receive_texts(1).await, ["shared"]);
    assert_eq!(text(&daemon.mqtt("new").subscribed("kept", 1).await.receive().await), "Grüße");

    let queue = daemon.queue("work");
    assert_eq!(bodies(&queue.dead().await), ["dead"]);
    assert_eq!(bodies(&queue.peek().await), ["first", "second", "grouped"]);
    assert_eq!(bodies(&queue.take(10).await), ["first", "second", "grouped"]);
    assert_eq!(bodies(&daemon.mailbox("ana").take(10).await), ["mail"]);
    assert_eq!(items(daemon.get("topics/news/posts").await)[0]["text"], "post");

    let room = daemon.get("chat/rooms/lobby").await;
    assert!(room["private"] == true && room["title"] == "Lobby");
    for query in ["", "?q=edited"] {
        let messages = items(daemon.get(&format!("chat/rooms/lobby/messages{query}")).await);
        assert!(messages.len() == 1 && messages[0]["text"] == "edited text" && messages[0]["user"] == "ana");
    }
}
