use crate::{MODULES, explained, publish, start, texts, titles};
use messaging_testkit::Embedded;
use serde_json::json;

const RULE: &str = "[notify.rules.r]\non = 'a/{b}'\n";

#[test]
fn a_mistake_is_named_with_its_line() {
    let good = "to = ['user:ana']\nactive = ['inbox']\n";
    for (rest, expected) in [
        (format!("{good}title = '{{{{ payload.x '"), "5: `notify.rules.r.title`: syntax error"),
        (
            format!("{good}body = '{{{{ paylod.x }}}}'"),
            "5: `notify.rules.r.body`: there is no variable `paylod` here; did you mean `payload`?",
        ),
        (format!("{good}when = 'payload.x >'"), "5: `notify.rules.r.when`: syntax error"),
        (format!("{good}disabled = ['inbox']"), "5: `notify.rules.r.disabled`: \"inbox\" is in `active` too"),
        (format!("{good}templates.inbox.html = 'x'"), "5: `notify.rules.r.templates.inbox.html`: only"),
        (
            format!("{good}[notify.notifiers.n]\ntype = 'publish'\ntopic = '{{{{ b }}}}/x'"),
            "7: `notify.notifiers.n.topic`: its first level",
        ),
        (
            format!("{good}[notify.notifiers.n]\ntype = 'ntfy'\ntopic = 'a b'"),
            "7: `notify.notifiers.n.topic`: invalid request: topic invalid",
        ),
        (
            format!("{good}[notify.notifiers.n]\ntype = 'slack'\ntopic = 'x'"),
            "7: `notify.notifiers.n.topic`: a notifier of the type \"slack\" has no",
        ),
        (
            format!("{good}[notify.notifiers.n]\ntype = 'webhook'\nurl = 'http://h'\nsecret = 'x'"),
            "8: `notify.notifiers.n.secret`: it must be whsec_",
        ),
        (
            "to = ['user:ana']\nactive = ['inbx']".into(),
            "4: `notify.rules.r.active`: there is no notifier \"inbx\"; did you mean `inbox`?",
        ),
        ("to = ['role:famly']".into(), "3: `notify.rules.r.to`: there is no role \"famly\""),
        ("to = ['ana']".into(), "3: `notify.rules.r.to`: \"ana\" is none of"),
        ("active = ['inbox']".into(), "1: `notify.rules.r.to`: the rule can reach nobody"),
        ("to = ['user:ana']\ndisabled = ['inbox']".into(), "4: `notify.rules.r.disabled`: the rule can reach nobody"),
    ] {
        let error = Embedded::check(MODULES, &format!("{RULE}{rest}")).unwrap_err();
        assert!(error.starts_with(&format!("messaging.toml:{expected}")), "{rest}\n{error}");
    }
}

#[test]
fn a_loop_that_can_be_seen_is_a_warning() {
    for (notifier, is_loop) in [
        ("type = 'publish', topic = 'a/{{ b }}'", true),
        ("type = 'publish', topic = 'a/{{ b }}/out'", false),
        ("type = 'webhook', url = 'http://localhost:8080/api/v1/publish/a/x'", true),
        ("type = 'webhook', url = 'http://localhost:9000/api/v1/publish/a/x'", false),
    ] {
        let warnings =
            Embedded::check(MODULES, &format!("notify.notifiers.n = {{ {notifier} }}\n{RULE}active = ['n']")).unwrap();
        assert_eq!(warnings.concat().contains("can trigger this rule again"), is_loop, "{notifier}");
    }
}

#[tokio::test]
async fn an_event_that_cannot_be_evaluated_is_counted_and_stops_nothing_else() {
    let common = "to = ['user:admin']\nactive = ['inbox']";
    let strict = format!(
        "{RULE}{common}\nwhen = 'payload.leak'\ntitle = 'Leak at {{{{ b }}}}'\nbody = 'Battery {{{{ payload.battery }}}}'"
    );
    let daemon = start(&format!("{strict}\n[notify.rules.s]\non = 'a/other'\n{common}\ntitle = 'other'")).await;
    publish(&daemon, "a/other", "not JSON").await;
    for payload in [json!({}), json!({"leak": false}), json!({"leak": true})] {
        publish(&daemon, "a/sink", payload).await;
    }
    assert_eq!(titles(&daemon, "admin").await, ["other", "Leak at sink"]);
    let rule = &daemon.get("notify/rules").await["items"][0];
    assert_eq!([&rule["accepted"], &rule["declined"], &rule["faults"]], [1, 1, 3]);
    assert!(rule["last_fault"]["cause"].as_str().unwrap().starts_with("`body`: a value is missing"), "{rule}");
    assert_eq!(explained(&daemon, "admin").await["faults"].as_array().unwrap().len(), 1);
}

#[tokio::test]
async fn events_that_no_rule_accepts_cost_no_write() {
    let daemon = start(&format!("{RULE}when = 'payload.leak'\nto = ['user:admin']\nactive = ['inbox']")).await;
    let log = || std::fs::read(daemon.context().config().data_dir.join("messaging.db-wal")).ok();
    let before = log();
    for topic in ["a/sink", "elsewhere"].repeat(20) {
        publish(&daemon, topic, json!({"leak": false})).await;
    }
    assert!(log() == before && daemon.count("SELECT count(*) FROM notify_events").await == 0);
}

#[tokio::test]
async fn a_test_shows_what_would_happen_and_sends_nothing() {
    let hook = "notify.notifiers.hook = { type = 'slack', url = 'http://127.0.0.1:1/secret' }";
    let daemon = start(&format!("{hook}\n{RULE}when = 'payload.x'\nto = ['user:admin']\nactive = ['inbox', 'hook']\ntitle = '{{{{ b }}}} {{{{ payload.x }}}}'")).await;
    let test = async |sample| daemon.call("POST", "notify/rules/r/test", sample).await.ok();
    let shown = test(json!({"payload": {"x": "<!channel>"}})).await;
    assert_eq!(texts(&shown["deliveries"], "outcome"), ["would be sent"; 2]);
    assert_eq!(
        (&shown["previews"]["hook"]["json"]["text"], &shown["previews"]["hook"]["to"]),
        (&json!("*b &lt;!channel&gt;*"), &json!("http://127.0.0.1:1"))
    );
    assert_eq!(test(json!({"payload": {"x": 0}})).await["reason"], "`when` is false");
    assert_eq!(test(json!({"topic": "c"})).await["accepted"], false);
    assert_eq!(daemon.count("SELECT count(*) FROM notify_events").await, 0);
}
