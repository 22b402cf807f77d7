use messaging_testkit::{Answer, Embedded};
use serde_json::{Value, json};

async fn as_user(daemon: &Embedded, (name, password): (&str, &str), method: &str, path: &str, body: Value) -> Answer {
    Answer::to(daemon.request(method, path).basic_auth(name, Some(password)).json(&body)).await
}

async fn login(daemon: &Embedded, name: &str, password: &str) -> u16 {
    as_user(daemon, (name, password), "GET", "me", Value::Null).await.status
}

#[tokio::test]
async fn passwords_and_tokens_log_in_and_survive_a_restart() {
    let daemon = Embedded::start(&[], "").await;
    let created = daemon.call("PUT", "users/ana", json!({"password": "p:ä ss", "email": "ana@example.org"})).await;
    assert_eq!(created.status, 201);
    let token = daemon.add_user("ana", "device").await;
    let daemon = daemon.restart("").await;
    let ana = daemon.get("users/ana").await;
    assert_eq!(
        (&ana["id"], &ana["roles"], &ana["email"]),
        (&created.body["id"], &json!(["device"]), &json!("ana@example.org"))
    );
    for (name, password, status) in [
        ("ana", "p:ä ss", 200),
        ("ana", "p:ä s", 401),
        ("ana", "", 401),
        ("ana", &token, 200),
        ("", &token, 200),
        ("admin", &token, 401),
        ("admin", "", 401),
        ("nobody", "p:ä ss", 401),
    ] {
        assert_eq!(login(&daemon, name, password).await, status, "{name} with {password}");
    }
    assert_eq!(daemon.count("SELECT count(*) FROM users WHERE password_hash LIKE '_argon2id_%'").await, 1);
}

#[tokio::test]
async fn bad_changes_are_refused_and_change_nothing() {
    let daemon = Embedded::start(&[], "").await;
    for name in ["a%2Fb", "a+b", "a%23", "a*", "a:b", "a%0A", "%20a", &"a".repeat(300)] {
        daemon.call("PUT", &format!("users/{name}"), json!({})).await.refused(400, "the name of a user");
    }
    daemon.call("PUT", "users/a", json!({"roles": ["devise"]})).await.refused(400, "did you mean `device`?");
    daemon.call("PUT", "users/a", json!({"email": "a@b\r\nBcc: c@d"})).await.refused(400, "control characters");
    daemon.call("PUT", "users/a", json!({"password": ""})).await.refused(400, "1 to 1024 bytes");
    daemon.call("PUT", "users/admin", json!({"roles": []})).await.refused(409, "only admin");
    daemon.call("DELETE", "users/admin", ()).await.refused(409, "only admin");
    daemon.call("DELETE", "users/a", ()).await.refused(404, "no user");
    assert_eq!(daemon.get("users").await["items"].as_array().unwrap().len(), 1);
}

#[tokio::test]
async fn users_manage_only_themselves_and_only_with_their_password() {
    let daemon = Embedded::start(&[], "").await;
    let token = daemon.add_user("ana", "device").await;
    daemon.call("PUT", "users/ana", json!({"password": "old"})).await.ok();
    let admin_token_id = daemon.get("tokens").await["items"][0]["id"].clone();
    for (method, path) in [
        ("GET", "users"),
        ("GET", "tokens"),
        ("GET", "status"),
        ("PUT", "users/admin"),
        ("PUT", "users/new"),
        ("DELETE", "users/ana"),
        ("POST", "users/admin/tokens"),
        ("DELETE", &format!("tokens/{admin_token_id}")),
    ] {
        as_user(&daemon, ("ana", "old"), method, path, json!({})).await.refused(403, "admin");
    }
    as_user(&daemon, ("ana", "old"), "PUT", "users/ana", json!({"roles": ["admin"]})).await.refused(403, "admin");
    daemon.call_as(&token, "POST", "users/ana/tokens", ()).await.refused(403, "password");
    as_user(&daemon, ("ana", "old"), "POST", "users/ana/tokens", json!({})).await.ok();
    as_user(&daemon, ("ana", "old"), "PUT", "users/ana", json!({"password": "new"})).await.ok();
    assert_eq!([login(&daemon, "ana", "old").await, login(&daemon, "ana", "new").await], [401, 200]);
}

#[tokio::test]
async fn taking_a_right_a_token_or_the_user_away_reaches_open_streams() {
    let roles = "[roles.narrow]\nsubscribe = ['b']";
    let daemon = Embedded::start(&[], roles).await;
    let (first, second) = (daemon.add_user("ana", "device").await, daemon.add_user("ana", "device").await);
    let mut streams =
        [daemon.events(&first, "subscribe?filter=%23").await, daemon.events(&second, "subscribe?filter=%23").await];
    daemon.call("PUT", "users/ana", json!({"roles": ["narrow"]})).await.ok();
    daemon.call("POST", "publish/a", "hidden").await.ok();
    daemon.call("POST", "publish/b", "shown").await.ok();
    for stream in &mut streams {
        assert_eq!(stream.data().await["payload"], "shown");
    }
    let id = &daemon.get("users/ana/tokens").await["items"][0]["id"];
    daemon.call("DELETE", &format!("tokens/{id}"), ()).await.ok();
    daemon.call("POST", "publish/b", "later").await.ok();
    assert_eq!(streams[0].data().await["detail"], "the login was revoked, or has expired");
    assert_eq!(streams[1].data().await["payload"], "later");

    let old_id = daemon.get("users/ana").await["id"].clone();
    daemon.call("DELETE", "users/ana", ()).await.ok();
    assert_eq!(streams[1].data().await["detail"], "the login was revoked, or has expired");
    assert_ne!(daemon.call("PUT", "users/ana", json!({})).await.ok()["id"], old_id);
    assert_eq!(login(&daemon, "ana", &second).await, 401);
}

#[tokio::test]
async fn guessing_is_slowed_and_locks_nobody_out() {
    let daemon = Embedded::start_alone(&[], "").await;
    for name in ["ana", "bob"] {
        daemon.call("PUT", &format!("users/{name}"), json!({"password": "right"})).await.ok();
    }
    for guess in 0..10 {
        for name in ["ana", "nobody"] {
            assert_eq!(login(&daemon, name, &guess.to_string()).await, 401);
        }
    }
    assert_eq!(login(&daemon, "nobody", "another").await, 429);
    let flood =
        futures_util::future::join_all((10..40).map(async |guess| login(&daemon, "ana", &guess.to_string()).await));
    let (refused, bob, ana) = tokio::join!(flood, login(&daemon, "bob", "right"), login(&daemon, "ana", "right"));
    assert_eq!((refused, bob, ana), (vec![429; 30], 200, 200));
}

#[tokio::test]
async fn a_repeated_request_makes_no_second_token_and_the_first_is_stored_nowhere() {
    let daemon = Embedded::start_alone(&[], "").await;
    let create =
        || daemon.request("POST", "users/admin/tokens").bearer_auth(&daemon.admin_token).header("Idempotency-Key", "k");
    Answer::to(create()).await.ok();
    Answer::to(create()).await.refused(409, "shown only once");
    assert_eq!(daemon.count("SELECT count(*) FROM tokens").await, 2);
    assert_eq!(daemon.count("SELECT count(*) FROM idempotency WHERE answer LIKE '%mdt%'").await, 0);
}
