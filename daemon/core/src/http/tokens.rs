//! Routes for tokens.

use super::users::record;
use super::{Admin, Caller, JsonBody, List, Paging, Path, Problem, Query};
use crate::auth::{Accounts, TokenRecord};
use crate::{Context, Refusal, clock};
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

pub(super) fn routes() -> OpenApiRouter<Arc<Context>> {
    OpenApiRouter::new()
        .routes(routes!(list_tokens, create_token))
        .routes(routes!(list_all_tokens))
        .routes(routes!(revoke_token))
}

#[derive(Serialize, ToSchema)]
struct Token {
    id: i64,
    user: String,
    label: Option<String>,
    #[schema(format = DateTime)]
    created_at: String,
    /// Null but for a browser's session.
    expires_at: Option<clock::Time>,
    /// It is the session of the browser that asks. Only in a user's list.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    is_current: bool,
    /// Only in the answer that creates it.
    #[serde(skip_serializing_if = "Option::is_none")]
    token: Option<String>,
}

impl Token {
    fn new(user: &str, record: TokenRecord, token: Option<String>) -> Self {
        Token {
            id: record.id,
            user: user.into(),
            label: record.label,
            created_at: clock::rfc3339(record.created_at),
            expires_at: record.expires_at.map(clock::Time),
            is_current: false,
            token,
        }
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct TokenFields {
    /// What the token is for.
    label: Option<String>,
}

/// What an idempotency key remembers of a new token: never the token itself.
#[derive(Serialize, Deserialize)]
struct Created {
    id: i64,
    #[serde(skip)]
    token: Option<Token>,
}

/// List all tokens
#[utoipa::path(get, path = "/api/v1/tokens", tag = "users", params(Paging), responses((status = OK, body = List<Token>)))]
async fn list_all_tokens(
    State(context): State<Arc<Context>>,
    _: Admin,
    Query(paging): Query<Paging>,
) -> Result<Json<List<Token>>, Problem> {
    let limit = paging.limit()?;
    let tokens = context.auth.tokens(paging.after()?, limit + 1);
    let tokens = tokens.into_iter().map(|(user, token)| Token::new(&user, token, None));
    Ok(Json(List::page(tokens.collect(), limit, |token: &Token| token.id)))
}

/// List a user's tokens
#[utoipa::path(get, path = "/api/v1/users/{name}/tokens", tag = "users", params(("name" = String, Path)),
    responses((status = OK, body = List<Token>)))]
async fn list_tokens(
    State(context): State<Arc<Context>>,
    caller: Caller,
    Path(name): Path<String>,
) -> Result<Json<List<Token>>, Problem> {
    caller.check_manages_account(&name)?;
    let tokens = record(&context, &name)?
        .tokens
        .into_iter()
        .map(|token| Token { is_current: Some(token.digest) == caller.session, ..Token::new(&name, token, None) });
    Ok(Json(List::whole(tokens.collect())))
}

/// Create a token
#[utoipa::path(post, path = "/api/v1/users/{name}/tokens", tag = "users", params(("name" = String, Path)),
    request_body = TokenFields, responses((status = CREATED, body = Token)))]
async fn create_token(
    State(context): State<Arc<Context>>,
    caller: Caller,
    Path(name): Path<String>,
    JsonBody { value: fields, raw }: JsonBody<TokenFields>,
) -> Result<(StatusCode, Json<Token>), Problem> {
    caller.check_manages_account(&name)?;
    let created = context.store.write_once(caller.idempotency_key(&raw), 0, |writer| {
        Box::pin(async move {
            let (accounts, unit) = writer.keeper::<Accounts>();
            let (record, secret) = accounts.add_token(unit, &name, fields.label).await?;
            Ok(Created { id: record.id, token: Some(Token::new(&name, record, Some(secret))) })
        })
    });
    let Created { id, token } = created.await?;
    let token =
        token.ok_or_else(|| Refusal::conflict(format!("this request made token {id}, which is shown only once")))?;
    tracing::info!(user = ?token.user, id, by = ?caller.principal.user.name, "a token was created");
    Ok((StatusCode::CREATED, Json(token)))
}

/// Revoke a token
///
/// Closes the connections that logged in with it.
#[utoipa::path(delete, path = "/api/v1/tokens/{id}", tag = "users",
    params(("id" = i64, Path)), responses((status = NO_CONTENT)))]
async fn revoke_token(
    State(context): State<Arc<Context>>,
    caller: Caller,
    Path(id): Path<i64>,
) -> Result<StatusCode, Problem> {
    let owner =
        context.auth.tokens(id.saturating_sub(1), 1).pop().filter(|(_, token)| token.id == id).map(|(name, _)| name);
    caller.check_manages_account(owner.as_deref().unwrap_or(&caller.principal.user.name))?;
    let name = owner.ok_or_else(|| Refusal::not_found(format!("there is no token {id}")))?;
    let revoked = context.store.write_with(move |accounts: &mut Accounts, unit| {
        Box::pin(async move { accounts.revoke_token(unit, &name, id).await })
    });
    revoked.await?;
    tracing::info!(id, by = ?caller.principal.user.name, "a token was revoked");
    Ok(StatusCode::NO_CONTENT)
}
