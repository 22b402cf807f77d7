//! The `[cluster]` table.

use super::{Secret, Source, Span, Table};
use crate::{auth, tls};
use anyhow::{Context, bail, ensure};
use async_nats::{ConnectOptions, ServerAddr};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use sqlx::postgres::{PgConnectOptions, PgSslMode};
use std::path::PathBuf;
use url::Url;

/// sqlx passes over others, and with them a misspelt `sslmode`.
const POSTGRES_PARAMETERS: [&str; 11] = [
    "sslmode",
    "sslrootcert",
    "sslcert",
    "sslkey",
    "host",
    "hostaddr",
    "port",
    "dbname",
    "user",
    "password",
    "options",
];

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClusterConfig {
    #[serde(default = "host_name")]
    pub node: String,
    postgres: Secret,
    postgres_password_file: Option<PathBuf>,
    #[serde(deserialize_with = "one_or_more")]
    nats: Vec<Secret>,
    nats_password_file: Option<PathBuf>,
    nats_credentials_file: Option<PathBuf>,
    nats_ca_file: Option<PathBuf>,
    nats_certificate: Option<PathBuf>,
    nats_key: Option<PathBuf>,
    #[serde(default = "default_timeout")]
    pub timeout: Span,
}

fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

fn default_timeout() -> Span {
    Span::from_secs(10)
}

fn one_or_more<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Vec<Secret>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "`cluster.nats` must be a URL in quotes, or a list of them")]
    enum Urls {
        One(Secret),
        More(Vec<Secret>),
    }
    Ok(match Urls::deserialize(deserializer)? {
        Urls::One(url) => vec![url],
        Urls::More(urls) => urls,
    })
}

/// How to reach NATS.
pub(crate) struct NatsAccess {
    pub servers: Vec<ServerAddr>,
    pub options: ConnectOptions,
}

impl ClusterConfig {
    /// Checks the table, and reads the files that it names.
    pub(super) fn prepare(&self, source: &Source, whole: &Table<'_>) -> anyhow::Result<(PgConnectOptions, NatsAccess)> {
        let at =
            |key: &str, cause: anyhow::Error| whole.error_at(&["cluster", key], &format!("`cluster.{key}`: {cause:#}"));
        auth::check_name(&self.node, "node").map_err(|refusal| at("node", refusal.into()))?;
        if !(2..=3600).contains(&self.timeout.seconds()) {
            return Err(at("timeout", anyhow::anyhow!("it must be from 2 seconds to 1 hour")));
        }
        let read = |key, file: &Option<PathBuf>| {
            file.as_ref().map(|file| source.read_text(file)).transpose().map_err(|cause| at(key, cause))
        };
        let password = read("postgres_password_file", &self.postgres_password_file)?;
        let postgres = self.postgres_options(password).map_err(|cause| at("postgres", cause))?;

        let password = read("nats_password_file", &self.nats_password_file)?;
        let NatsAccess { servers, mut options } = self.nats_access(password).map_err(|cause| at("nats", cause))?;
        if let Some(credentials) = read("nats_credentials_file", &self.nats_credentials_file)? {
            options = options.credentials(&credentials).map_err(|cause| at("nats_credentials_file", cause.into()))?;
        }
        let authorities = read("nats_ca_file", &self.nats_ca_file)?.map(|pem| tls::certificates(&pem));
        let authorities = authorities.transpose().map_err(|cause| at("nats_ca_file", cause))?.unwrap_or_default();
        let client = match (read("nats_certificate", &self.nats_certificate)?, read("nats_key", &self.nats_key)?) {
            (None, None) if authorities.is_empty() => return Ok((postgres, NatsAccess { servers, options })),
            (None, None) => Ok(tls::client_config(&authorities)),
            (Some(chain), Some(key)) => tls::client_config_with_identity(&authorities, &chain, &key),
            _ => Err(anyhow::anyhow!("it and `nats_key` go together")),
        };
        let client = client.map_err(|cause| at("nats_certificate", cause))?;
        Ok((postgres, NatsAccess { servers, options: options.tls_client_config(client).require_tls(true) }))
    }

    fn postgres_options(&self, password: Option<String>) -> anyhow::Result<PgConnectOptions> {
        let url = self.postgres.0.trim();
        let scheme = url.split_once("://").unwrap_or_default().0.to_lowercase();
        ensure!(scheme == "postgres" || scheme == "postgresql", "it must be postgres://USER@HOST:PORT/DATABASE");
        let (mut options, parsed): (PgConnectOptions, _) = (url.parse()?, Url::parse(url)?);
        for (key, _) in parsed.query_pairs() {
            ensure!(
                POSTGRES_PARAMETERS.contains(&&*key),
                "the parameter {key:?} is none of {}",
                POSTGRES_PARAMETERS.join(", ")
            );
            // As in libpq, an authority that is named is also asked.
            if key == "sslrootcert" && matches!(options.get_ssl_mode(), PgSslMode::Prefer | PgSslMode::Require) {
                options = options.ssl_mode(PgSslMode::VerifyCa);
            }
        }
        Ok(password.iter().fold(options, |options, password| options.password(password)))
    }

    /// A user without a password is a token, as NATS has it.
    fn nats_access(&self, password_from_file: Option<String>) -> anyhow::Result<NatsAccess> {
        let (mut servers, mut login) = (Vec::new(), (String::new(), None));
        for Secret(url) in &self.nats {
            let url =
                Url::parse(url.trim()).ok().filter(|url| matches!(url.scheme(), "nats" | "tls") && url.has_host());
            let mut url = url.context("each must be nats://HOST:PORT or tls://HOST:PORT")?;
            let decoded = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
            let own = (decoded(url.username()), url.password().map(decoded));
            if !own.0.is_empty() {
                ensure!(login.0.is_empty() || login == own, "all servers must take the same login");
                login = own;
            }
            let _ = (url.set_username(""), url.set_password(None));
            servers.push(ServerAddr::from_url(url)?);
        }
        let options = match (login, password_from_file) {
            _ if servers.is_empty() => bail!("it needs at least one server"),
            ((_, Some(_)), Some(_)) => bail!("give the password here or in `nats_password_file`, not both"),
            ((user, None), None) if user.is_empty() => ConnectOptions::new(),
            ((user, None), Some(token)) if user.is_empty() => ConnectOptions::with_token(token),
            ((token, None), None) => ConnectOptions::with_token(token),
            ((user, Some(password)), None) | ((user, None), Some(password)) => {
                ConnectOptions::with_user_and_password(user, password)
            }
        };
        Ok(NatsAccess { servers, options })
    }
}
