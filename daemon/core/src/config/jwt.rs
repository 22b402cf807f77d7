//! The `[auth.jwt]` table.

use super::Source;
use crate::auth::{ADMIN, ANONYMOUS, Roles, Verifier};
use anyhow::{bail, ensure};
use serde::Deserialize;
use std::path::PathBuf;

/// RFC 7518, 3.2. Whoever has one JWT can try secrets against it at leisure.
const MIN_SECRET_BYTES: usize = 32;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AuthConfig {
    pub jwt: Option<JwtConfig>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct JwtConfig {
    secret: Option<String>,
    secret_file: Option<PathBuf>,
    public_key: Option<String>,
    public_key_file: Option<PathBuf>,
    #[serde(default = "only_member")]
    pub roles: Vec<String>,
    pub issuer: Option<String>,
    pub audience: Option<String>,
}

fn only_member() -> Vec<String> {
    vec!["member".into()]
}

impl std::fmt::Debug for JwtConfig {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        (&self.secret_file, &self.public_key_file, &self.roles, &self.issuer, &self.audience).fmt(formatter)
    }
}

impl JwtConfig {
    pub(super) fn verifier(&self, source: &Source, roles: &Roles) -> anyhow::Result<Verifier> {
        for role in &self.roles {
            ensure!(![ADMIN, ANONYMOUS].contains(&role.as_str()), "a JWT must not claim the role `{role}`");
            ensure!(roles.names().any(|name| name == role), "there is no role {role:?}");
        }
        let key = match (&self.secret, &self.public_key, &self.secret_file, &self.public_key_file) {
            (Some(text), None, None, None) | (None, Some(text), None, None) => text.clone(),
            (None, None, Some(path), None) | (None, None, None, Some(path)) => source.read_text(path)?,
            _ => bail!("give one of `secret`, `secret_file`, `public_key` and `public_key_file`"),
        };
        let is_secret = self.secret.is_some() || self.secret_file.is_some();
        ensure!(!is_secret || !key.starts_with("-----BEGIN"), "the secret is a PEM key; give it as `public_key_file`");
        ensure!(key.len() >= MIN_SECRET_BYTES, "the key has under {MIN_SECRET_BYTES} bytes; try: openssl rand -hex 32");
        Verifier::new(self, &key, is_secret)
    }
}
