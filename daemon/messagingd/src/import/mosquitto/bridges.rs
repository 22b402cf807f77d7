//! Mosquitto's `connection` sections.

use super::conf::{Conf, Directive, flag};
use crate::import::Takeover;
use messaging_core::{auth, topic};

const TEXTS: [(&str, &str); 6] = [
    ("clientid", "client_id"),
    ("remote_clientid", "client_id"),
    ("username", "user"),
    ("remote_username", "user"),
    ("password", "password"),
    ("remote_password", "password"),
];
const FILES: [(&str, &str); 3] =
    [("bridge_cafile", "ca_file"), ("bridge_certfile", "certificate"), ("bridge_keyfile", "key")];

pub fn take_over(conf: &Conf, takeover: &mut Takeover) -> anyhow::Result<()> {
    for connection in conf.all("connection") {
        let all = |name| conf.all(name).filter(|directive| directive.bridge == connection.bridge);
        let own = |name| all(name).next_back();
        let topics = Vec::from_iter(all("topic").filter_map(route));
        let address = own("address").or(own("addresses")).filter(|_| !topics.is_empty() && own("bridge_psk").is_none());
        let Some(address) = address.filter(|_| auth::check_name(&connection.value, "bridge").is_ok()) else {
            takeover.note(
                &connection.line,
                "this bridge was left out: it needs a plain name, an address, a topic without $, and no `bridge_psk`",
            );
            continue;
        };
        let mut bridge = toml::Table::new();
        bridge.extend(TEXTS.iter().filter_map(|(theirs, ours)| Some((ours.to_string(), own(theirs)?.carry().into()))));
        bridge.extend(
            FILES.iter().filter_map(|(theirs, ours)| {
                Some((ours.to_string(), own(theirs)?.path().display().to_string().into()))
            }),
        );
        bridge.extend(
            own("keepalive_interval").map(|seconds| ("keep_alive".into(), format!("{}s", seconds.carry()).into())),
        );
        let is_tls =
            bridge.contains_key("ca_file") || own("bridge_capath").is_some() || flag(own("bridge_tls_use_os_certs"))?;

        let mut addresses = address.carry().split_whitespace();
        let first = addresses.next().unwrap_or_default();
        let (host, port) = first.rsplit_once(':').unwrap_or((first, "1883"));
        let host = if host.contains(':') && !host.starts_with('[') { format!("[{host}]") } else { host.into() };
        bridge.insert("url".into(), format!("{}://{host}:{port}", if is_tls { "mqtts" } else { "mqtt" }).into());
        bridge.insert("topics".into(), topics.into());
        takeover.set(&["mqtt", "bridges", connection.carry()], bridge);
        for topic in all("topic").filter(|it| it.is_carried.get() && it.value.split_whitespace().nth(2) == Some("2")) {
            takeover.note(&topic.line, "this now crosses at QoS 1");
        }
        if addresses.next().is_some() {
            takeover.note(&address.line, "only the first address was carried over");
        }
        if own("bridge_protocol_version").is_none_or(|version| version.carry() != "mqttv50") {
            takeover.note(&connection.line, "this bridge now speaks MQTT 5, and the remote broker must too");
        }
    }
    Ok(())
}

/// From `PATTERN [DIRECTION [QOS [LOCAL_PREFIX [REMOTE_PREFIX]]]]`, where `""` is empty.
fn route(directive: &Directive) -> Option<toml::Table> {
    let words = Vec::from_iter(directive.value.split_whitespace().map(|word| if word == "\"\"" { "" } else { word }));
    let word = |index: usize| words.get(index).copied().unwrap_or_default();
    let direction = Some(word(1).to_lowercase()).filter(|text| !text.is_empty()).unwrap_or("out".into());
    if !topic::is_plain(&[word(3), word(0)].concat()) || !["in", "out", "both"].contains(&direction.as_str()) {
        return None;
    }
    directive.carry();
    let prefixes =
        [("local_prefix", word(3)), ("remote_prefix", word(4))].into_iter().filter(|(_, prefix)| !prefix.is_empty());
    Some(
        [("filter", word(0)), ("direction", &direction)]
            .into_iter()
            .chain(prefixes)
            .map(|(key, text)| (key.into(), text.into()))
            .collect(),
    )
}
