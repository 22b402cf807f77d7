use crate::start;
use messaging_testkit::eventually;
use messaging_testkit::mqtt::numbers;
use serde_json::json;
use std::process::Stdio;

#[tokio::test]
async fn history_survives_a_kill_right_behind_the_last_acknowledgement() {
    let mut daemon = start("").await;
    daemon.room("r").put(json!({})).await;
    daemon.mqtt("p").connect().await.publish_all("$chat/r", &numbers(0..999)).await;
    daemon.room("r").post("999").await;
    daemon.crash().await;
    assert_eq!(daemon.room("r").history("limit=1000").await, numbers(0..1000));
    assert_eq!(daemon.room("r").history("q=999").await, ["999"]);
}

#[tokio::test]
async fn the_chat_command_creates_posts_and_follows() {
    let daemon = start("").await;
    let cli = |arguments: &[&str]| daemon.cli(&[&["chat"], arguments].concat());
    daemon.add_user("ann", "member").await;
    cli(&["create", "--private", "ops", "--title", "Operations", "--member", "ann"]);
    let room = daemon.room("ops");
    assert_eq!(room.get("").await["members"], json!(["admin", "ann"]));
    assert!(cli(&["list"]).contains("Operations"));
    let follower = daemon.command(&["chat", "follow", "ops", "--count", "2"]).stdout(Stdio::piped()).spawn().unwrap();
    eventually("the follower", async || room.get("/presence").await["items"] != json!([])).await;
    let id = cli(&["post", "ops", "hello"]);
    assert!(daemon.output(&["chat", "post", "ops"], b"two\r\nlines\x1b[2J\r\n").status.success());
    let followed = String::from_utf8(follower.wait_with_output().unwrap().stdout).unwrap();
    assert!(
        followed.contains(&format!("[{}] admin: hello\n", id.trim())) && followed.contains("two\n    lines"),
        "{followed}"
    );
    assert!(!followed.contains('\x1b') && followed == cli(&["history", "ops"]));
    assert!(daemon.cli_error(&["chat", "post", "typo", "x"]).contains("typo"));
}
