use messaging_core::config::{Plan, Source};
use std::time::Duration;

fn plan(text: &str, environment: &[(&str, &str)]) -> Result<Plan, String> {
    let environment = environment.iter().map(|(name, value)| (name.to_string(), value.to_string()));
    let source = Source::from_text("/etc/x/m.toml".into(), text.into()).with_environment(environment);
    Plan::new(&source, &[]).map_err(|error| error.to_string())
}

#[test]
fn mistakes_are_named_with_their_line() {
    for (text, expected) in [
        ("\n[http]\nlisen = 1", "m.toml:3: unknown key `lisen`; did you mean `listen`?"),
        ("[HTTP]", "m.toml:1: unknown key `HTTP`; did you mean `http`?"),
        ("[roles.a]\n\npublsh = []", "m.toml:3: unknown key `publsh`; did you mean `publish`?"),
        ("[store]\nzzz = 1", "expected one of `"),
        ("[store]\nflush_interval = 5", "m.toml:2: invalid type: integer `5`, expected a duration in quotes"),
        ("[store]\nreserve = '5 lots'", "m.toml:2: bad value \"5 lots\""),
        ("[http]\nlisten = [\n'127.0.0.1:1',\n'8080']", "m.toml:4: bad value \"8080\""),
        ("http.listen = ['127.0.0.1:1', '0.0.0.0:1']", "m.toml:1: `http.listen` uses 0.0.0.0:1"),
        ("[roles.a]\npublish = ['a/{usr}']", "m.toml:2: bad grant \"a/{usr}\""),
        ("\n[roles.anonymous]\npublish = ['#']", "m.toml:2: `roles.anonymous` needs `listeners`"),
        ("[roles.anonymous]\nlisteners = '127.0.0.1:9'", "m.toml:2: nothing listens on 127.0.0.1:9"),
        ("[roles.admin]", "cannot be changed"),
        ("http.allowed_origins = ['example.org']", "must start with http://"),
        ("[cluster]\nnats = 'nats://a'", "m.toml:1: missing field `postgres`"),
        (
            "[cluster]\npostgres = 'mysql://a'\nnats = 'nats://a'",
            "m.toml:2: `cluster.postgres`: it must be postgres://",
        ),
        ("[cluster]\npostgres = 'postgres://a'\nnats = ['a:4222']", "m.toml:3: `cluster.nats`: each must be nats://"),
        ("[cluster]\npostgres = 'postgres://a'\nnats = []", "m.toml:3: `cluster.nats`: it needs at least one"),
        ("a = \n", "m.toml:1: "),
    ] {
        let error = plan(text, &[]).err().unwrap();
        assert!(error.contains(expected), "{text:?} gave {error:?}");
    }
}

#[test]
fn a_file_from_a_windows_editor_reads_like_a_clean_one() {
    let text = "\u{feff}data_dir = 'd'\r\n\r\n[store]\r\nflush_interval = '2M'\r\nreserve = '1 mib'\r\n[log]\r\nlevel = 'WARN'";
    let config = plan(text, &[]).unwrap().config;
    assert_eq!(config.data_dir.to_str(), Some("/etc/x/d"));
    assert_eq!((config.store.flush_interval.0, config.store.reserve.0), (Duration::from_secs(120), 1 << 20));
    assert_eq!(config.log.level, tracing::Level::WARN);
}

#[test]
fn the_environment_overrides_keys_and_is_named_in_errors() {
    let text = "[http]\nlisten = '127.0.0.1:1'\nmax_body_size = '1KiB'";
    let environment = [
        ("MESSAGING_HTTP__LISTEN", r#"["127.0.0.1:2", "[::1]:2"]"#),
        ("MESSAGING_DATA_DIR", "/srv/it's \"here\""),
        ("MESSAGING_PORT", "tcp://set-by-kubernetes"),
    ];
    let config = plan(text, &environment).unwrap().config;
    assert_eq!(config.http.listen.0, ["127.0.0.1:2".parse().unwrap(), "[::1]:2".parse().unwrap()]);
    assert_eq!((config.http.max_body_size.0, config.data_dir.to_str()), (1024, Some("/srv/it's \"here\"")));
    let error = plan(text, &[environment[0], ("MESSAGING_LOG__LEVL", "info"), environment[1]]).err().unwrap();
    assert_eq!(error, "MESSAGING_LOG__LEVL: unknown key `levl`; did you mean `level`?");
}
