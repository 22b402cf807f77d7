//! Logins with a JWT that an application has signed for one of its own users.

use super::principal::Credential;
use super::secrets::{self, Digest};
use super::sql::{self, UserRecord};
use super::{ADMIN, Accounts, Auth, LoginError, Principal, UserChange};
use crate::clock::{self, Millis};
use crate::config::JwtConfig;
use crate::store::Store;
use crate::{Error, Refusal};
use anyhow::Context;
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{DecodingKey, Validation};
use serde::Deserialize;
use std::sync::Arc;
use std::time::Duration;

/// What every JWT starts with: `{"` in base64.
pub const PREFIX: &str = "eyJ";
/// The role of a new user whose JWT claims none.
const DEFAULT_ROLE: &str = "member";
/// A JWT that no connection uses is forgotten after this, and verified again when it next comes.
const REMEMBERED_FOR: Duration = Duration::from_secs(60);
const NOT_FOR_JWT: &str = "a JWT cannot sign in as a user who has a password or the role `admin`";

#[derive(Clone, Deserialize)]
pub(super) struct Claims {
    sub: String,
    exp: f64,
    roles: Option<Vec<String>>,
    name: Option<String>,
    email: Option<String>,
}

pub(crate) struct Verifier {
    key: DecodingKey,
    validation: Validation,
    roles: Vec<String>,
}

impl Verifier {
    /// The kind of key decides which algorithms count, so a public key is never taken for a secret.
    pub fn new(config: &JwtConfig, key: &str, is_secret: bool) -> anyhow::Result<Self> {
        let bytes = key.as_bytes();
        let key = match is_secret {
            true => DecodingKey::from_secret(bytes).context("the secret cannot be used")?,
            false => [DecodingKey::from_rsa_pem, DecodingKey::from_ec_pem, DecodingKey::from_ed_pem]
                .iter()
                .find_map(|read| read(bytes).ok().filter(|_| !key.contains("PRIVATE KEY")))
                .context("the key is no RSA, ECDSA or Ed25519 public key in PEM")?,
        };
        let mut validation = Validation::new_for_family(key.family());
        (validation.validate_nbf, validation.validate_aud) = (true, config.audience.is_some());
        validation.iss = config.issuer.clone().map(|issuer| [issuer].into());
        validation.aud = config.audience.clone().map(|audience| [audience].into());
        validation.required_spec_claims.extend(config.issuer.as_ref().map(|_| "iss".into()));
        validation.required_spec_claims.extend(config.audience.as_ref().map(|_| "aud".into()));
        Ok(Verifier { key, validation, roles: config.roles.clone() })
    }

    fn verify(&self, token: &[u8]) -> Result<Claims, &'static str> {
        let decoded = jsonwebtoken::decode::<Claims>(token, &self.key, &self.validation);
        let claims = decoded.map(|data| data.claims).map_err(|error| match error.kind() {
            ErrorKind::ExpiredSignature => "the JWT has expired",
            ErrorKind::MissingRequiredClaim(_) => "the JWT needs `exp`, and `iss` and `aud` if they are configured",
            ErrorKind::ImmatureSignature => "the JWT is not valid yet",
            ErrorKind::InvalidIssuer | ErrorKind::InvalidAudience => {
                "the JWT's `iss` or `aud` is not the configured one"
            }
            ErrorKind::InvalidSignature | ErrorKind::InvalidAlgorithm => {
                "the JWT is not signed with the configured key"
            }
            _ => "the JWT is malformed: `sub`, `name` and `email` are strings, `exp` a number and `roles` a list",
        })?;
        match claims.roles.iter().flatten().all(|role| self.roles.contains(role)) {
            _ if claims.expires_at() <= clock::now() => Err("the JWT has expired"),
            true => Ok(claims),
            false => Err("the JWT claims a role that is not in `auth.jwt.roles`"),
        }
    }
}

impl Claims {
    fn expires_at(&self) -> Millis {
        (self.exp * 1000.0) as Millis
    }

    /// `None` if the user is as claimed. Roles that no JWT may claim were given by an admin, and stay.
    fn change_to(&self, user: Option<&UserRecord>, claimable: &[String]) -> Option<UserChange> {
        let held = user.map_or(&[][..], |user| &user.roles);
        let mut roles = match (&self.roles, user) {
            (Some(claimed), _) => {
                held.iter().filter(|role| !claimable.contains(role)).chain(claimed).cloned().collect()
            }
            (None, Some(_)) => held.to_vec(),
            (None, None) => Vec::from_iter(claimable.iter().find(|role| *role == DEFAULT_ROLE).cloned()),
        };
        roles.sort();
        roles.dedup();
        let news = |claimed: &Option<String>, known: Option<&Option<String>>| {
            claimed.clone().filter(|text| !text.is_empty() && known != Some(claimed)).map(Some)
        };
        let email = news(&self.email, user.map(|user| &user.email));
        let display_name = news(&self.name, user.map(|user| &user.display_name));
        (user.is_none() || roles != held || email.is_some() || display_name.is_some()).then(|| UserChange {
            roles: Some(roles),
            email,
            display_name,
            ..UserChange::default()
        })
    }
}

impl UserRecord {
    pub(super) fn is_open_to_jwt(&self) -> bool {
        self.password_hash.is_none() && !self.roles.iter().any(|role| role == ADMIN)
    }
}

pub(crate) struct JwtLogins {
    pub verifier: Verifier,
    pub store: Store,
}

impl Auth {
    pub(super) async fn login_with_jwt(&self, logins: &JwtLogins, token: &[u8]) -> Result<Principal, LoginError> {
        let digest = secrets::token_digest(token);
        let known = self.0.directory.read().jwts.get(&digest).cloned();
        let (principal, claims) =
            match known.filter(|(login, claims)| login.is_valid() && clock::now() < claims.expires_at()) {
                Some((principal, claims)) => (Some(principal), claims),
                None => (None, Arc::new(logins.verifier.verify(token).map_err(LoginError::Jwt)?)),
            };
        // Also for a known one: it must not act with the roles that another of its user's has claimed since.
        if claims.change_to(self.record(&claims.sub).as_ref(), &logins.verifier.roles).is_some() {
            take_over(logins, claims.clone()).await?;
        }
        if let Some(principal) = principal {
            return Ok(principal);
        }
        let mut directory = self.0.directory.write();
        let account = directory.accounts.get(&claims.sub).filter(|account| account.record.is_open_to_jwt());
        let user = account.ok_or(LoginError::Jwt(NOT_FOR_JWT))?.user.clone();
        if let Some((principal, _)) = directory.jwts.get(&digest).filter(|(principal, _)| principal.is_valid()) {
            return Ok(principal.clone());
        }
        let credential = Arc::<Credential>::default();
        let principal = Principal { user, client: "".into(), credential: Some(credential.clone()) };
        tokio::spawn(self.clone().end_jwt(digest, credential, claims.expires_at()));
        // Its name and email address are set once, or an old and a new JWT would take turns at it.
        let claims = Claims { name: None, email: None, ..Claims::clone(&claims) };
        directory.jwts.insert(digest, (principal.clone(), Arc::new(claims)));
        Ok(principal)
    }

    /// Revokes a login when its JWT expires, which closes its connections.
    async fn end_jwt(self, digest: Digest, credential: Arc<Credential>, expires_at: Millis) {
        loop {
            tokio::time::sleep(clock::until(expires_at).min(REMEMBERED_FOR)).await;
            let mut directory = self.0.directory.write();
            // One is ours, and one the directory's.
            let is_used = Arc::strong_count(&credential) > 2;
            if !credential.holds() || !is_used || clock::now() >= expires_at {
                credential.set_revoked(true);
                if directory.jwts.get(&digest).is_some_and(|(principal, _)| !principal.is_valid()) {
                    directory.jwts.remove(&digest);
                }
                if is_used {
                    self.0.changed.send_replace(());
                }
                return;
            }
        }
    }
}

/// Creates or changes the user as the claims say.
async fn take_over(logins: &JwtLogins, claims: Arc<Claims>) -> Result<(), LoginError> {
    let claimable = logins.verifier.roles.clone();
    let changed = logins.store.write_with(|accounts: &mut Accounts, unit| {
        Box::pin(async move {
            super::check_name(&claims.sub, "user")?;
            let user = sql::user(&mut unit.db, &claims.sub).await?;
            if user.as_ref().is_some_and(|user| !user.is_open_to_jwt()) {
                return Err(Refusal::forbidden(NOT_FOR_JWT).into());
            }
            let Some(change) = claims.change_to(user.as_ref(), &claimable) else { return Ok(()) };
            accounts.put_user(unit, &claims.sub, change).await.map(drop)
        })
    });
    changed.await.map_err(|error| match error {
        Error::Refused(refusal) if refusal.reason == NOT_FOR_JWT => LoginError::Jwt(NOT_FOR_JWT),
        Error::Refused(refusal) => {
            tracing::warn!("a JWT was refused: {refusal}");
            LoginError::Jwt("the JWT's `sub`, `name` or `email` is not valid; the daemon's log has the cause")
        }
        Error::Store(_) => LoginError::Jwt("the JWT's user could not be stored; try again"),
    })
}
