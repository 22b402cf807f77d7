//! Who is calling.

use super::upload::Upload;
use super::{Problem, session};
use crate::auth::{self, LoginError, Principal};
use crate::listen::Peer;
use crate::store::IdempotencyKey;
use crate::{Context, Refusal};
use axum::extract::{FromRequestParts, Query};
use axum::http::request::Parts;
use axum::http::{HeaderValue, Method, Uri, header};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use serde::Deserialize;
use std::sync::Arc;

/// What the server adds to each request's extensions.
#[derive(Clone)]
pub struct Connection {
    pub context: Arc<Context>,
    pub peer: Peer,
    pub(super) upload: Arc<Mutex<Upload>>,
}

impl Connection {
    pub fn of(extensions: &axum::http::Extensions) -> Result<&Self, Problem> {
        extensions.get().ok_or_else(|| Problem::internal("the request came from no listener"))
    }
}

/// A caller who is logged in, or anonymous where that is allowed.
pub struct Caller {
    pub principal: Arc<Principal>,
    pub peer: Peer,
    idempotency: Option<(HeaderValue, Uri)>,
    /// The digest of the cookie's token.
    pub(super) session: Option<[u8; 32]>,
}

impl Caller {
    /// Admins manage everybody, and users themselves. A token alone is not enough for that: a leaked one could
    /// otherwise make logins that outlast its revocation.
    pub fn check_manages_account(&self, name: &str) -> Result<(), Problem> {
        let principal = &self.principal;
        match principal.is_admin() || (principal.user.name == name && principal.used_password()) {
            true => Ok(()),
            false if principal.is_anonymous() => Err(LoginError::Required.into()),
            false => Err(Refusal::forbidden("this needs the role `admin`, or that user's password").into()),
        }
    }

    /// Resolves once the caller's login no longer holds.
    pub async fn logged_out(&self, context: &Context) -> LoginError {
        let mut changes = context.auth.changes();
        loop {
            if let Err(error) = context.auth.check_again(&self.principal, &self.peer) {
                return error;
            }
            // The context holds the sender.
            let _ = changes.changed().await;
        }
    }

    /// The request's `Idempotency-Key`, tied to its URL and this body.
    pub fn idempotency_key(&self, body: &[u8]) -> Option<IdempotencyKey> {
        let (key, uri) = self.idempotency.as_ref()?;
        let request = [uri.path().as_bytes(), uri.query().unwrap_or_default().as_bytes(), body];
        Some(IdempotencyKey::new(self.principal.user.id, key.as_bytes(), &request))
    }
}

impl<S: Sync> FromRequestParts<S> for Caller {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _state: &S) -> Result<Self, Problem> {
        log_in(parts).await
    }
}

/// The box keeps this from being compiled again into every route.
fn log_in(parts: &Parts) -> BoxFuture<'_, Result<Caller, Problem>> {
    Box::pin(async {
        let Connection { context, peer, .. } = Connection::of(&parts.extensions)?;
        let (name, result) = match credentials(parts)? {
            Credentials::None => (String::new(), context.auth.without_secret(peer)),
            Credentials::Token(token) => (String::new(), context.auth.login_with_token(token.as_bytes()).await),
            Credentials::Password(name, secret) => {
                let result = context.auth.login(&name, &secret, peer).await;
                (name, result)
            }
        };
        if let Some(cause) = result.as_ref().err().filter(|&&error| error != LoginError::Required) {
            tracing::warn!(user = ?auth::loggable(&name), address = %peer.address, %cause, "an HTTP login failed");
        }
        let key = parts.headers.get("idempotency-key").filter(|key| !key.is_empty());
        Ok(Caller {
            principal: Arc::new(result?),
            peer: *peer,
            session: session::token_in(&parts.headers).map(|token| auth::token_digest(token.as_bytes())),
            idempotency: key.map(|key| (key.clone(), parts.uri.clone())),
        })
    })
}

enum Credentials {
    None,
    Token(String),
    Password(String, Vec<u8>),
}

fn credentials(parts: &Parts) -> Result<Credentials, Problem> {
    #[derive(Deserialize)]
    struct InQuery {
        access_token: String,
    }
    let Some(header) = parts.headers.get(header::AUTHORIZATION) else {
        // A browser's EventSource can set no header.
        let query = Query::<InQuery>::try_from_uri(&parts.uri).ok().filter(|_| parts.method == Method::GET);
        let token =
            query.map(|query| query.0.access_token).or_else(|| session::token_in(&parts.headers).map(str::to_owned));
        return Ok(token.map_or(Credentials::None, Credentials::Token));
    };
    let parse = || match header.to_str().ok()?.split_once(' ')? {
        (scheme, token) if scheme.eq_ignore_ascii_case("bearer") => Some(Credentials::Token(token.trim().into())),
        (scheme, encoded) if scheme.eq_ignore_ascii_case("basic") => {
            let decoded = STANDARD.decode(encoded.trim()).ok()?;
            let (name, secret) = decoded.split_at(decoded.iter().position(|&byte| byte == b':')?);
            Some(Credentials::Password(str::from_utf8(name).ok()?.into(), secret[1..].into()))
        }
        _ => None,
    };
    let detail = "the Authorization header must be `Bearer TOKEN`, or Basic with a user and a password";
    parse().ok_or_else(|| Problem::new(axum::http::StatusCode::UNAUTHORIZED, "unauthorized", detail))
}

/// A caller with the role `admin`.
pub struct Admin(pub Caller);

impl<S: Sync> FromRequestParts<S> for Admin {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Problem> {
        match Caller::from_request_parts(parts, state).await? {
            caller if caller.principal.is_admin() => Ok(Admin(caller)),
            caller if caller.principal.is_anonymous() => Err(LoginError::Required.into()),
            _ => Err(Refusal::forbidden("this needs the role `admin`").into()),
        }
    }
}
