//! A `[mqtt.bridges.NAME]` table, and how its topics map.

use messaging_core::config::{Review, Secret, Span, one_of};
use messaging_core::store::digest;
use messaging_core::{auth, tls, topic};
use rumqttc::v5::MqttOptions;
use rumqttc::{TlsConfiguration, Transport};
use serde::{Deserialize, Deserializer};
use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    url: String,
    client_id: Option<String>,
    user: Option<String>,
    password: Option<Secret>,
    password_file: Option<PathBuf>,
    ca_file: Option<PathBuf>,
    certificate: Option<PathBuf>,
    key: Option<PathBuf>,
    keep_alive: Option<Span>,
    topics: Vec<Route>,
    /// These two are made from the keys above.
    #[serde(skip)]
    pub connection: Option<Connection>,
    #[serde(skip)]
    pub mark: String,
}

pub struct Connection(pub MqttOptions);

/// The library's would show the password.
impl std::fmt::Debug for Connection {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("(secret)")
    }
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Route {
    filter: String,
    #[serde(deserialize_with = "direction")]
    direction: (bool, bool),
    #[serde(default)]
    local_prefix: String,
    #[serde(default)]
    remote_prefix: String,
}

/// Whether it goes in, and whether it goes out.
fn direction<'de, D: Deserializer<'de>>(deserializer: D) -> Result<(bool, bool), D::Error> {
    one_of(deserializer, &[("in", (true, false)), ("out", (false, true)), ("both", (true, true))])
}

impl Route {
    fn translate(&self, topic: &str, from: &str, to: &str) -> Option<String> {
        let rest = topic.strip_prefix(from).filter(|_| topic::matches(&format!("{from}{}", self.filter), topic))?;
        Some([to, rest].concat()).filter(|topic| !topic.is_empty())
    }
}

impl Config {
    pub fn prepare(&mut self, name: &str, review: &Review<'_>) -> anyhow::Result<()> {
        let (path, error) =
            (|key| ["bridges", name, key], |key, cause: String| review.error(&["bridges", name, key], cause));
        auth::check_name(name, "bridge").map_err(|refusal| review.error(&["bridges", name], refusal))?;
        let url =
            self.url.trim().parse::<axum::http::Uri>().ok().filter(|url| url.path() == "/" && !self.url.contains('@'));
        let (host, port, is_tls) =
            match url.as_ref().map(|url| (url.scheme_str().map(str::to_lowercase), url.host(), url.port_u16())) {
                Some((Some(scheme), Some(host), port)) if scheme == "mqtt" => (host, port.unwrap_or(1883), false),
                Some((Some(scheme), Some(host), port)) if scheme == "mqtts" || scheme == "tls" => {
                    (host, port.unwrap_or(8883), true)
                }
                _ => {
                    return Err(error(
                        "url",
                        "it must be mqtt://HOST:PORT or mqtts://HOST:PORT; a login goes in `user` and `password`"
                            .into(),
                    ));
                }
            };
        if self.topics.is_empty() {
            return Err(error("topics", "a bridge needs at least one".into()));
        }
        for route in &self.topics {
            let [local, remote] =
                [&route.local_prefix, &route.remote_prefix].map(|prefix| format!("{prefix}{}", route.filter));
            topic::check_filter(&local)
                .and_then(|()| topic::check_filter(&remote))
                .map_err(|refusal| error("topics", refusal.reason))?;
            if !topic::is_plain(&local)
                || topic::has_wildcard(&route.local_prefix)
                || topic::has_wildcard(&route.remote_prefix)
            {
                return Err(error(
                    "topics",
                    "a prefix has no wildcard, and a local topic does not start with $".into(),
                ));
            }
        }
        let keep_alive = self.keep_alive.unwrap_or(Span::from_secs(30));
        if !(5..=65_535).contains(&keep_alive.seconds()) {
            return Err(error("keep_alive", "it must be from 5 seconds to 18 hours".into()));
        }

        // The remote session follows the bridge from node to node.
        let host_name = || rustix::system::uname().nodename().to_string_lossy().into_owned();
        let own_id = || {
            format!(
                "messagingd.{}.{name}",
                if review.config.cluster.is_some() { "cluster".into() } else { host_name() }
            )
        };
        let client_id = self.client_id.clone().unwrap_or_else(own_id);
        self.mark = hex::encode(&digest(&[client_id.as_bytes(), self.url.as_bytes()])[..8]);
        let mut options = MqttOptions::new(client_id, host, port);
        options.set_keep_alive(keep_alive.0);
        let password = review.secret(&path("password"), &self.password, &self.password_file)?;
        if self.user.is_some() || password.is_some() {
            options.set_credentials(self.user.clone().unwrap_or_default(), password.unwrap_or_default());
        }
        let read =
            |key, file: &Option<PathBuf>| file.as_ref().map(|file| review.read_file(&path(key), file)).transpose();
        let (authorities, identity) =
            (read("ca_file", &self.ca_file)?, (read("certificate", &self.certificate)?, read("key", &self.key)?));
        let authorities = authorities
            .map(|pem| tls::certificates(&pem))
            .transpose()
            .map_err(|cause| review.error(&path("ca_file"), cause))?;
        let client = match (is_tls, identity) {
            (false, (None, None)) if authorities.is_none() => None,
            (false, _) => return Err(error("url", "`ca_file`, `certificate` and `key` need mqtts://".into())),
            (true, (None, None)) => Some(tls::client_config(&authorities.unwrap_or_default())),
            (true, (Some(chain), Some(key))) => Some(
                tls::client_config_with_identity(&authorities.unwrap_or_default(), &chain, &key)
                    .map_err(|cause| review.error(&path("certificate"), cause))?,
            ),
            (true, _) => return Err(error("certificate", "give both this and `key`".into())),
        };
        client.map(|client| options.set_transport(Transport::Tls(TlsConfiguration::Rustls(Arc::new(client)))));
        self.connection = Some(Connection(options));
        Ok(())
    }

    pub(super) fn outbound_filters(&self) -> impl Iterator<Item = String> {
        self.topics
            .iter()
            .filter(|route| route.direction.1)
            .map(|route| format!("{}{}", route.local_prefix, route.filter))
    }

    /// Without those that another covers, since a broker may send a copy for each.
    pub(super) fn inbound_filters(&self) -> impl Iterator<Item = String> {
        let routes = self.topics.iter().filter(|route| route.direction.0);
        let all = BTreeSet::from_iter(routes.map(|route| format!("{}{}", route.remote_prefix, route.filter)));
        // Two different texts in place of the wildcards can both match only a wildcard.
        let covers = |wide: &str, narrow: &str| {
            [("a", "a"), ("b", "b/b")]
                .iter()
                .all(|(one, rest)| topic::matches(wide, &narrow.replace('+', one).replace('#', rest)))
                && (wide.ends_with('#') || !narrow.ends_with('#'))
                && wide.split('/').count() <= narrow.split('/').count()
        };
        all.clone().into_iter().filter(move |filter| !all.iter().any(|other| other != filter && covers(other, filter)))
    }

    /// By the first route that fits.
    pub(super) fn to_remote(&self, topic: &str) -> Option<String> {
        self.topics
            .iter()
            .filter(|route| route.direction.1)
            .find_map(|route| route.translate(topic, &route.local_prefix, &route.remote_prefix))
    }

    pub(super) fn to_local(&self, topic: &str) -> Option<String> {
        self.topics
            .iter()
            .filter(|route| route.direction.0)
            .find_map(|route| route.translate(topic, &route.remote_prefix, &route.local_prefix))
    }
}
