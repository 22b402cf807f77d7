//! Routes for users.

use super::{Admin, Caller, JsonBody, List, Paging, Path, Problem, Query, present};
use crate::auth::{Accounts, LoginError, UserChange, UserRecord, no_such_user};
use crate::{Context, Refusal, clock};
use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

const MAX_PASSWORD_BYTES: usize = 1024;

pub(super) fn routes() -> OpenApiRouter<Arc<Context>> {
    OpenApiRouter::new()
        .routes(routes!(list_users))
        .routes(routes!(get_user, put_user, delete_user))
        .routes(routes!(get_own_user))
}

#[derive(Serialize, ToSchema)]
pub(super) struct User {
    id: i64,
    name: String,
    roles: Vec<String>,
    email: Option<String>,
    display_name: Option<String>,
    has_password: bool,
    #[schema(format = DateTime)]
    created_at: String,
}

impl From<UserRecord> for User {
    fn from(UserRecord { id, name, password_hash, email, display_name, roles, created_at, .. }: UserRecord) -> Self {
        User {
            id,
            name,
            roles,
            email,
            display_name,
            has_password: password_hash.is_some(),
            created_at: clock::rfc3339(created_at),
        }
    }
}

/// A field that is left out stays as it is; null clears it.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct UserFields {
    #[serde(default, deserialize_with = "present")]
    #[schema(value_type = Option<String>)]
    password: Option<Option<String>>,
    roles: Option<Vec<String>>,
    #[serde(default, deserialize_with = "present")]
    #[schema(value_type = Option<String>)]
    email: Option<Option<String>>,
    /// Shown beside the user's name, as in chat.
    #[serde(default, deserialize_with = "present")]
    #[schema(value_type = Option<String>)]
    display_name: Option<Option<String>>,
}

pub(super) fn record(context: &Context, name: &str) -> Result<UserRecord, Refusal> {
    context.auth.record(name).ok_or_else(|| no_such_user(name))
}

#[derive(Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Query)]
struct Start {
    /// Only names that start with it.
    #[serde(default)]
    prefix: String,
}

/// List users
#[utoipa::path(get, path = "/api/v1/users", tag = "users", params(Start, Paging), responses((status = OK, body = List<User>)))]
async fn list_users(
    State(context): State<Arc<Context>>,
    _: Admin,
    Query(Start { prefix }): Query<Start>,
    Query(paging): Query<Paging>,
) -> Result<Json<List<User>>, Problem> {
    let limit = paging.limit()?;
    let users = context.auth.records(&prefix, &paging.after::<String>()?, limit + 1).into_iter().map(User::from);
    Ok(Json(List::page(users.collect(), limit, |user: &User| user.name.clone())))
}

/// Show the caller
#[utoipa::path(get, path = "/api/v1/me", tag = "users", responses((status = OK, body = User)))]
async fn get_own_user(State(context): State<Arc<Context>>, caller: Caller) -> Result<Json<User>, Problem> {
    Ok(Json(context.auth.record(&caller.principal.user.name).ok_or(LoginError::Required)?.into()))
}

/// Show a user
#[utoipa::path(get, path = "/api/v1/users/{name}", tag = "users", params(("name" = String, Path)),
    responses((status = OK, body = User)))]
async fn get_user(
    State(context): State<Arc<Context>>,
    caller: Caller,
    Path(name): Path<String>,
) -> Result<Json<User>, Problem> {
    caller.check_manages_account(&name)?;
    Ok(Json(record(&context, &name)?.into()))
}

/// Create or change a user
///
/// Users who logged in with their password may change it, their email address and their display name.
#[utoipa::path(put, path = "/api/v1/users/{name}", tag = "users", request_body = UserFields,
    params(
        ("name" = String, Path),
        ("If-None-Match" = Option<String>, Header, description = "`*` to refuse if the user exists."),
        ("If-Match" = Option<String>, Header, description = "`*` to refuse unless the user exists."),
    ),
    responses((status = OK, body = User), (status = CREATED, body = User)))]
async fn put_user(
    State(context): State<Arc<Context>>,
    caller: Caller,
    Path(name): Path<String>,
    headers: HeaderMap,
    JsonBody { value: fields, .. }: JsonBody<UserFields>,
) -> Result<(StatusCode, Json<User>), Problem> {
    caller.check_manages_account(&name)?;
    let is_admin = caller.principal.is_admin();
    if fields.roles.is_some() && !is_admin {
        return Err(Refusal::forbidden("changing roles needs the role `admin`").into());
    }
    let password_hash = match fields.password {
        Some(Some(password)) => Some(Some(hash(&context, &name, password, &caller).await?)),
        unchanged_or_cleared => unchanged_or_cleared,
    };
    let change = UserChange {
        password_hash,
        email: fields.email,
        display_name: fields.display_name,
        roles: fields.roles,
        own_session: caller.session,
        must_be_new: headers.contains_key(header::IF_NONE_MATCH),
        must_exist: headers.contains_key(header::IF_MATCH) || !is_admin,
    };
    let changed = context.store.write_with(|accounts: &mut Accounts, unit| {
        Box::pin(async move { accounts.put_user(unit, &name, change).await })
    });
    let (user, new) = changed.await?;
    tracing::info!(user = ?user.name, by = ?caller.principal.user.name, "a user was {}", if new { "added" } else { "changed" });
    Ok((if new { StatusCode::CREATED } else { StatusCode::OK }, Json(user.into())))
}

async fn hash(context: &Context, name: &str, password: String, caller: &Caller) -> Result<String, Problem> {
    if !(1..=MAX_PASSWORD_BYTES).contains(&password.len()) {
        return Err(Problem::invalid(format!("a password must be 1 to {MAX_PASSWORD_BYTES} bytes long")));
    }
    let hash = context.auth.hash_password(name, password, &caller.peer).await;
    hash.ok_or_else(|| Problem::internal("cannot start a thread to hash the password"))
}

/// Delete a user
///
/// Closes their connections and erases their data.
#[utoipa::path(delete, path = "/api/v1/users/{name}", tag = "users", params(("name" = String, Path)),
    responses((status = NO_CONTENT)))]
async fn delete_user(
    State(context): State<Arc<Context>>,
    Admin(caller): Admin,
    Path(name): Path<String>,
) -> Result<StatusCode, Problem> {
    let user = name.clone();
    context.store.write(0, |writer| Box::pin(async move { Accounts::remove_user(writer, &name).await })).await?;
    tracing::info!(?user, by = ?caller.principal.user.name, "a user was removed");
    Ok(StatusCode::NO_CONTENT)
}
