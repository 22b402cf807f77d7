//! Signing a browser in and out.

use super::users::{User, record};
use super::{Admin, Caller, Connection, JsonBody, OpenBody, Problem, parse_json};
use crate::auth::{self, Accounts, LINK_LIFETIME, LoginError, SESSION_LIFETIME};
use crate::{Context, clock};
use axum::extract::State;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::IntoResponse;
use axum::{Extension, Json};
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

/// SameSite lets pages on other ports and subdomains through. They cannot send this header along with a cookie, since
/// CORS never allows credentials here, and no WebSocket, form or image has headers of its own.
const PROOF_HEADER: &str = "messaging-session";

pub(super) fn routes() -> OpenApiRouter<Arc<Context>> {
    OpenApiRouter::new().routes(routes!(sign_in, sign_out)).routes(routes!(create_link))
}

/// Browsers share cookies between the ports of a host, where there may be several daemons.
fn cookie_name(headers: &HeaderMap) -> String {
    let host = headers.get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    format!(
        "messaging_session{}",
        host.and_then(|host| host.port_u16()).map(|port| format!("_{port}")).unwrap_or_default()
    )
}

pub(super) fn token_in(headers: &HeaderMap) -> Option<&str> {
    let lists = headers.get_all(header::COOKIE).into_iter().filter(|_| headers.contains_key(PROOF_HEADER));
    let name = cookie_name(headers);
    let mut cookies = lists.flat_map(|list| list.as_bytes().split(|&byte| byte == b';'));
    cookies.find_map(|cookie| str::from_utf8(cookie).ok()?.trim().strip_prefix(&name)?.strip_prefix('='))
}

/// Without a path, it goes to the API alone, also under a proxy's prefix.
fn set_cookie(headers: &HeaderMap, token: &str, seconds: u64, is_secure: bool) -> [(header::HeaderName, String); 1] {
    let (name, secure) = (cookie_name(headers), if is_secure { "; Secure" } else { "" });
    [(header::SET_COOKIE, format!("{name}={token}; Max-Age={seconds}; HttpOnly; SameSite=Strict{secure}"))]
}

/// A user with their password, or a link.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct SignIn {
    user: Option<String>,
    password: Option<String>,
    link: Option<String>,
}

/// Sign a browser in
///
/// Sets a cookie, which counts in requests that also have the header `Messaging-Session`.
#[utoipa::path(post, path = "/api/v1/session", tag = "users", security(()), request_body = SignIn, responses((status = CREATED, body = User)))]
async fn sign_in(
    Extension(Connection { context, peer, .. }): Extension<Connection>,
    headers: HeaderMap,
    OpenBody(body): OpenBody,
) -> Result<impl IntoResponse, Problem> {
    let refused = |detail: &str| Problem::new(StatusCode::UNAUTHORIZED, "unauthorized", detail);
    let user = match parse_json(&body)? {
        SignIn { link: Some(link), user: None, password: None } => {
            context.use_link(&link).await?.ok_or_else(|| refused("this link has been used, or has expired"))?
        }
        SignIn { link: None, user: Some(name), password: Some(password) } => {
            let login = context.auth.login(&name, password.as_bytes(), &peer).await;
            let login = login.inspect_err(|cause| tracing::warn!(user = ?auth::loggable(&name), address = %peer.address, %cause, "an HTTP login failed"))?;
            // A session can make tokens, which a token must not.
            if !login.used_password() || context.auth.login_with_token(password.as_bytes()).await.is_ok() {
                return Err(refused("signing in needs the password, not a token"));
            }
            login.user
        }
        _ => return Err(Problem::invalid("give `user` and `password`, or `link`")),
    };
    let name = user.name.clone();
    let token = context
        .store
        .write_with(move |accounts: &mut Accounts, unit| {
            Box::pin(async move { accounts.add_session(unit, &name, peer.address.ip()).await })
        })
        .await?;
    tracing::info!(user = ?user.name, address = %peer.address, "a browser was signed in");
    // Behind a proxy, only the page's origin tells.
    let is_secure =
        peer.is_secure || headers.get(header::ORIGIN).is_some_and(|origin| origin.as_bytes().starts_with(b"https:"));
    Ok((
        StatusCode::CREATED,
        set_cookie(&headers, &token, SESSION_LIFETIME.as_secs(), is_secure),
        Json(User::from(record(&context, &user.name)?)),
    ))
}

/// Sign a browser out
#[utoipa::path(delete, path = "/api/v1/session", tag = "users", responses((status = NO_CONTENT)))]
async fn sign_out(
    State(context): State<Arc<Context>>,
    caller: Caller,
    headers: HeaderMap,
) -> Result<impl IntoResponse, Problem> {
    let user = record(&context, &caller.principal.user.name).map_err(|_| LoginError::Required)?;
    let id = user.tokens.iter().find(|token| Some(token.digest) == caller.session).ok_or(LoginError::Required)?.id;
    context
        .store
        .write_with(move |accounts: &mut Accounts, unit| {
            Box::pin(async move { accounts.revoke_token(unit, &user.name, id).await })
        })
        .await?;
    Ok((StatusCode::NO_CONTENT, set_cookie(&headers, "", 0, false)))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct LinkFields {
    user: String,
}

#[derive(Serialize, ToSchema)]
struct SignInLink {
    link: String,
    /// The console's address with it. Null without an HTTP listener.
    url: Option<String>,
    expires_at: clock::Time,
}

/// Make a link that signs a user in once
#[utoipa::path(post, path = "/api/v1/session/links", tag = "users", request_body = LinkFields, responses((status = CREATED, body = SignInLink)))]
async fn create_link(
    State(context): State<Arc<Context>>,
    Admin(caller): Admin,
    body: JsonBody<LinkFields>,
) -> Result<impl IntoResponse, Problem> {
    let user = context.auth.user_by_name(&body.value.user).ok_or_else(|| auth::no_such_user(&body.value.user))?;
    let (link, expires_at) = (context.new_link(&user).await?, clock::Time(clock::after(clock::now(), LINK_LIFETIME)));
    tracing::info!(user = ?user.name, by = ?caller.principal.user.name, "a sign-in link was made");
    Ok((StatusCode::CREATED, Json(SignInLink { url: context.link_url(&link), link, expires_at })))
}
