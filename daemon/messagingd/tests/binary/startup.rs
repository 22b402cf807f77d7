use crate::{BINARY, start};
use messaging_core::config::{Plan, Source};
use messaging_testkit::Process;
use messaging_testkit::mqtt::*;
use rustix::process::Signal;
use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

fn contents(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .map(|path| (path.clone(), fs::read(path).unwrap()))
        .collect()
}

/// The start must fail with one line that has all these parts, and leave the data as it is.
fn assert_refuses_to_start(daemon: &Process, parts: &[&str]) {
    let before = contents(&daemon.path("data"));
    let error = daemon.cli_error(&[]);
    assert!(error.lines().count() == 1 && parts.iter().all(|part| error.contains(part)), "{error}");
    let after = contents(&daemon.path("data"));
    assert!(after == before, "{:?} after {error}", after.keys());
}

#[tokio::test]
async fn the_data_is_private_and_sigterm_stops_cleanly() {
    let mut daemon = Process::prepare(BINARY, "store.flush_interval = '1h'");
    fs::create_dir(daemon.path("data")).unwrap();
    daemon.run().await;
    for path in contents(&daemon.path("data")).into_keys().chain([daemon.path("data")]) {
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o077, 0, "{path:?}");
    }
    let mut client = daemon.mqtt("c").subscribed("a", 0).await;
    client.publish(retained("a", "not flushed yet", 0)).await;
    client.receive().await;
    let mut events = daemon.events(&daemon.admin_token, "subscribe?filter=a").await;
    assert!(daemon.end(Signal::TERM).success());
    assert_eq!(client.closed().await, 0x8b);
    assert_eq!(events.data().await["detail"], "the daemon is stopping");
    assert!(
        contents(&daemon.path("data"))
            .into_keys()
            .eq(["data/admin.token", "data/messaging.db"].map(|name| daemon.path(name)))
    );
    daemon.run().await;
    assert_eq!(daemon.cli(&["sub", "a", "--count", "1"]), "a not flushed yet\n");
    assert_eq!(daemon.log().matches("Welcome").count(), 1);
}

#[tokio::test]
async fn a_second_daemon_and_a_taken_port_are_clear_errors() {
    let first = start("").await;
    assert_refuses_to_start(&first, &["another messagingd is running", "data"]);
    let second = Process::prepare(BINARY, "");
    let output = second.command(&[]).env("MESSAGING_MQTT__LISTEN", first.address("mqtt").to_string()).output().unwrap();
    let error = String::from_utf8(output.stderr).unwrap();
    assert!(error.contains(&first.address("mqtt").to_string()) && error.contains("`mqtt.listen`"), "{error}");
    assert!(!output.status.success() && !second.path("data").exists());
}

#[tokio::test]
async fn a_database_from_a_newer_version_is_left_alone() {
    use sqlx::Connection;
    let mut daemon = start("").await;
    daemon.end(Signal::TERM);
    let options = sqlx::sqlite::SqliteConnectOptions::new().filename(daemon.path("data/messaging.db"));
    let mut database = sqlx::SqliteConnection::connect_with(&options).await.unwrap();
    let sql = "INSERT INTO _sqlx_migrations (version, description, success, checksum, execution_time) VALUES (999, '', 1, x'00', 0)";
    sqlx::query(sql).execute(&mut database).await.unwrap();
    database.close().await.unwrap();
    assert_refuses_to_start(&daemon, &["newer version", "messaging.db"]);
}

#[tokio::test]
async fn a_damaged_database_is_left_alone_and_the_way_out_is_named() {
    let mut daemon = start("").await;
    daemon.end(Signal::TERM);
    daemon.run().await;
    daemon.call("POST", "publish/a?retain=true", "x").await.ok();
    daemon.end(Signal::KILL);
    let file = daemon.path("data/messaging.db");
    let whole = fs::read(&file).unwrap();
    for damaged in [vec![0; whole.len()], Vec::new()] {
        fs::write(&file, damaged).unwrap();
        assert_refuses_to_start(&daemon, &["messaging.db", "damaged", ".recover"]);
    }
    ["data/messaging.db-wal", "data/messaging.db-shm"]
        .iter()
        .for_each(|name| fs::remove_file(daemon.path(name)).unwrap());
    fs::write(&file, [&whole[..100], &vec![0; whole.len() - 100]].concat()).unwrap();
    assert_refuses_to_start(&daemon, &["messaging.db", "damaged", ".recover"]);
}

#[tokio::test]
async fn deleting_the_admin_token_brings_a_new_one() {
    let mut daemon = start("").await;
    let old = daemon.admin_token.clone();
    fs::remove_file(daemon.path("data/admin.token")).unwrap();
    daemon.crash().await;
    daemon.get("status").await;
    daemon.call_as(&old, "GET", "status", ()).await.refused(401, "wrong");
}

#[tokio::test]
async fn logs_name_clients_and_causes_and_hold_no_secret() {
    let daemon = start("log = { level = 'trace', format = 'json' }").await;
    let token = daemon.admin_token.as_str();
    daemon.call("PUT", "users/ana", serde_json::json!({"password": "hunter2", "roles": ["device"]})).await.ok();
    for (name, password) in [("DVES_USER", "hunter2"), ("ana", "hunter2!"), ("ana", token), (token, ""), ("a\nb", "x")]
    {
        assert_eq!(daemon.mqtt("c").login(name, password).code().await, 0x86);
    }
    daemon.request("GET", &format!("subscribe?access_token={token}x")).send().await.unwrap();
    let mut client = daemon.mqtt("sloppy").login("ana", "hunter2").connect().await;
    client.send_bytes(&[0xc1, 0]).await;
    daemon.logs(&["DVES_USER", "no such user"]).await;
    daemon.logs(&["sloppy", "ana", "reserved flags"]).await;
    let log = daemon.log();
    assert!(!log.contains("hunter2") && !log.contains(token));
    assert!(log.lines().all(|line| serde_json::from_str::<serde_json::Value>(line).is_ok()), "{log}");
}

#[tokio::test]
async fn sighup_reloads_roles_and_refuses_a_bad_file() {
    let daemon = start("roles.r.publish = ['a']").await;
    let token = daemon.add_user("ana", "r").await;
    daemon.configure("roles.r.publsh = ['b']");
    daemon.signal(Signal::HUP);
    daemon.logs(&["not reloaded", "messaging.toml:4"]).await;
    assert!(daemon.cli(&["status"]).contains("warning: the configuration was not reloaded"));
    daemon.call_as(&token, "POST", "publish/a", "").await.ok();
    daemon.configure("roles.r.publish = ['b']");
    daemon.signal(Signal::HUP);
    daemon.logs(&["were reloaded"]).await;
    daemon.call_as(&token, "POST", "publish/a", "").await.refused(403, "may not publish");
}

/// In the shipped file, `#key` and `#[table]` are defaults, and `# ` starts prose or an example.
#[test]
fn the_shipped_configuration_shows_the_real_defaults() {
    let shipped = include_str!("../../../../etc/messaging.toml");
    let is_default = |line: &&str| line.starts_with(|c: char| c.is_alphabetic() || c == '[');
    let spelled_out =
        Vec::from_iter(shipped.lines().map(|line| line.strip_prefix('#').filter(is_default).unwrap_or(line)));
    let settings = |text: &str| {
        let source = Source::from_text("m.toml".into(), text.into());
        Plan::new(&source, messagingd::MODULES).unwrap().describe()
    };
    assert!(spelled_out.contains(&"max_packet_size = \"16MiB\""));
    assert_eq!(settings(shipped), settings(""));
    assert_eq!(settings(&spelled_out.join("\n")), settings(""));
}
