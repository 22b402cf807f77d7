use messaging_testkit::{Answer, Embedded, Target, eventually};
use serde_json::{Value, json};

/// The cookie is named after the port, which is another one after each start.
const HOST: &str = "localhost:8080";

async fn sign_in(daemon: &Target, proof: Value) -> String {
    let response = daemon.request("POST", "session").header("host", HOST).json(&proof).send().await.unwrap();
    let (cookie, attributes) = response.headers()["set-cookie"].to_str().unwrap().split_once(';').unwrap();
    assert!(attributes.contains("HttpOnly") && attributes.contains("SameSite=Strict"));
    cookie.into()
}

async fn call(daemon: &Target, cookie: &str, method: &str, path: &str, body: Value) -> Answer {
    let request = daemon.request(method, path).header("host", HOST).header("cookie", format!("other=1; {cookie}"));
    Answer::to(request.header("messaging-session", "1").json(&body)).await
}

async fn is_signed_in(daemon: &Target, cookie: &str) -> bool {
    call(daemon, cookie, "GET", "me", json!({})).await.status == 200
}

async fn with_ana() -> (Embedded, Value) {
    let daemon = Embedded::start(&[], "").await;
    daemon.call("PUT", "users/ana", json!({"password": "secret", "roles": ["device"]})).await.ok();
    (daemon, json!({"user": "ana", "password": "secret"}))
}

#[tokio::test]
async fn a_session_outlasts_a_restart_and_ends_by_signing_out_a_new_password_or_time() {
    let (daemon, proof) = with_ana().await;
    let mut cookies = Vec::new();
    for _ in 0..3 {
        cookies.push(sign_in(&daemon, proof.clone()).await);
    }
    let daemon = daemon.restart("").await;
    call(&daemon, &cookies[0], "DELETE", "session", json!({})).await.ok();
    assert!(!is_signed_in(&daemon, &cookies[0]).await && is_signed_in(&daemon, &cookies[1]).await);
    call(&daemon, &cookies[2], "PUT", "users/ana", json!({"password": "new"})).await.ok();
    assert!(!is_signed_in(&daemon, &cookies[1]).await && is_signed_in(&daemon, &cookies[2]).await);
    daemon.execute("UPDATE tokens SET expires_at = 1 WHERE expires_at IS NOT NULL").await;
    let daemon = daemon.restart("").await;
    eventually("the session to end", async || !is_signed_in(&daemon, &cookies[2]).await).await;
    daemon.get("status").await;
}

#[tokio::test]
async fn the_cookie_alone_is_no_login_and_a_token_makes_no_session() {
    let (daemon, proof) = with_ana().await;
    let cookie = sign_in(&daemon, proof).await;
    Answer::to(daemon.request("GET", "me").header("host", HOST).header("cookie", &cookie))
        .await
        .refused(401, "login is required");
    let token = call(&daemon, &cookie, "POST", "users/ana/tokens", json!({})).await.ok()["token"].clone();
    for secret in [token.as_str().unwrap(), cookie.split_once('=').unwrap().1] {
        let request =
            daemon.request("POST", "session").header("host", HOST).json(&json!({"user": "ana", "password": secret}));
        Answer::to(request).await.refused(401, "not a token");
    }
    call(&daemon, &cookie, "POST", "session/links", json!({"user": "ana"})).await.refused(403, "admin");
}

#[tokio::test]
async fn a_link_works_once() {
    let (daemon, _) = with_ana().await;
    let proof = json!({"link": daemon.call("POST", "session/links", json!({"user": "ana"})).await.ok()["link"]});
    let cookie = sign_in(&daemon, proof.clone()).await;
    let rights = call(&daemon, &cookie, "GET", "me/rights?filter=%23&filter=$SYS/%23", json!({})).await.ok();
    assert_eq!([&rights["items"][0]["subscribe"], &rights["items"][1]["subscribe"]], [true, false]);
    Answer::to(daemon.request("POST", "session").header("host", HOST).json(&proof)).await.refused(401, "has been used");
}
