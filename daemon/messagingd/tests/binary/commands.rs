use crate::{BINARY, start};
use messaging_testkit::Process;
use serde_json::Value;

fn json(text: String) -> Value {
    serde_json::from_str(&text).unwrap()
}

#[tokio::test]
async fn users_and_tokens() {
    let daemon = start("").await;
    let add = ["user", "add", "ana ü?%", "--role", "device", "--email", "ana@example.org", "--password-stdin"];
    assert!(daemon.output(&add, "\u{feff}first \r\n".as_bytes()).status.success());
    assert_eq!(daemon.mqtt("c").login("ana ü?%", "first ").code().await, 0);
    assert!(daemon.cli_error(&["user", "add", "ana ü?%", "--role", "admin"]).contains("exists"));
    assert!(daemon.cli_error(&["user", "set", "bob", "--role", "device"]).contains("no user \"bob\""));
    assert!(daemon.output(&["user", "passwd", "ana ü?%"], b"second").status.success());
    assert_eq!(daemon.mqtt("c").login("ana ü?%", "second").code().await, 0);
    assert!(daemon.cli(&["user", "list"]).contains("ana ü?%  device  ana@example.org  yes"));

    let printed = daemon.cli(&["token", "create", "ana ü?%", "--label", "phone"]);
    let token = printed.strip_suffix('\n').unwrap();
    daemon.cli(&["pub", "a", "x", "--token", token]);
    assert!(daemon.cli_error(&["user", "list", "--token", token]).contains("admin"));
    let id = json(daemon.cli(&["token", "list", "ana ü?%", "--json"]))[0]["id"].to_string();
    daemon.cli(&["token", "revoke", &id]);
    assert!(daemon.cli_error(&["pub", "a", "x", "--token", token]).contains("wrong"));
    daemon.cli(&["user", "remove", "ana ü?%"]);
    assert_eq!(json(daemon.cli(&["user", "list", "--json"])).as_array().unwrap().len(), 1);
}

#[tokio::test]
async fn pub_and_sub_carry_any_topic_and_payload() {
    let daemon = start("").await;
    for topic in ["/a//b/", "a/../b", "..", ".", "ü ?&%2F\\"] {
        assert!(daemon.output(&["pub", topic, "--retain"], b"\xff\n\0").status.success());
        assert_eq!(daemon.output(&["sub", topic, "-C", "1"], b"").stdout, [topic.as_bytes(), b" \xff\n\0\n"].concat());
    }
    daemon.cli(&["pub", "t/1", "-3.5", "-r"]);
    assert_eq!(json(daemon.cli(&["sub", "t/+", "-C", "1", "--json"]))["payload"], "-3.5");
    assert!(daemon.cli_error(&["pub", "a/#", "x"]).contains("wildcards"));
}

#[tokio::test]
async fn clients_sessions_and_status() {
    let daemon = start("").await;
    let mut client = daemon.mqtt("dev\u{1b}/1").stored().subscribed("a/#", 1).await;
    daemon.call("POST", "publish/a", "x").await.ok();
    assert!(daemon.cli(&["mqtt", "clients"]).contains("dev\\u{1b}/1  admin"));
    assert!(daemon.cli(&["mqtt", "sessions", "dev\u{1b}/1"]).contains("a/#"));
    let mqtt = &json(daemon.cli(&["status", "--json"]))["modules"]["mqtt"];
    assert!(mqtt["clients"] == 1 && mqtt["queued_messages"] == 1, "{mqtt}");
    daemon.cli(&["mqtt", "disconnect", "dev\u{1b}/1"]);
    assert_eq!(client.closed().await, 0x98);
    daemon.cli(&["mqtt", "delete", "dev\u{1b}/1", "--user", "admin"]);
    assert_eq!(daemon.cli(&["mqtt", "sessions", "--json"]), "[]\n");
}

#[test]
fn check_reads_the_file_and_starts_nothing() {
    let daemon = Process::prepare(BINARY, "");
    assert!(daemon.cli(&["check"]).contains("is valid"));
    assert!(daemon.cli_error(&["status"]).contains("Start the daemon first"));
    daemon.configure("mqtt.enabeld = false");
    assert!(
        daemon.cli_error(&["check"]).ends_with("messaging.toml:4: unknown key `enabeld`; did you mean `enabled`?\n")
    );
    daemon.configure("[mqt]");
    assert!(daemon.cli_error(&["check"]).ends_with("did you mean `mqtt`?\n"));
    assert!(!daemon.path("data").exists());
}
