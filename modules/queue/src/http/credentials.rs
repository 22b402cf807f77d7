//! Users' SQS keys.

use super::{Routes, Service};
use crate::QueueService;
use crate::keeper::sql;
use crate::sqs::new_credentials;
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use messaging_core::auth::no_such_user;
use messaging_core::http::{Caller, Path, Problem};
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::routes;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(put_sqs_credentials, delete_sqs_credentials))
}

#[derive(Serialize, ToSchema)]
struct SqsCredentials {
    access_key_id: String,
    secret_access_key: String,
}

fn user_id(service: &QueueService, caller: &Caller, name: &str) -> Result<i64, Problem> {
    caller.check_manages_account(name)?;
    Ok(service.context.auth.user_by_name(name).ok_or_else(|| no_such_user(name))?.id)
}

/// Get a user's SQS key, making one if they have none
#[utoipa::path(put, path = "/api/v1/users/{name}/sqs-credentials", tag = "queues", params(("name" = String, Path)),
    responses((status = OK, body = SqsCredentials)))]
async fn put_sqs_credentials(
    State(service): Service,
    caller: Caller,
    Path(name): Path<String>,
) -> Result<Json<SqsCredentials>, Problem> {
    let user_id = user_id(&service, &caller, &name)?;
    let pair = service.write(0, move |queues, unit| {
        Box::pin(async move {
            if let Some(pair) = sql::credentials_of(&mut unit.db, user_id).await? {
                return Ok(pair);
            }
            let pair = new_credentials();
            queues.set_credentials(unit, user_id, Some(pair.clone())).await?;
            Ok(pair)
        })
    });
    let (access_key_id, secret_access_key) = pair.await?;
    Ok(Json(SqsCredentials { access_key_id, secret_access_key }))
}

/// Revoke a user's SQS key
#[utoipa::path(delete, path = "/api/v1/users/{name}/sqs-credentials", tag = "queues", params(("name" = String, Path)),
    responses((status = NO_CONTENT)))]
async fn delete_sqs_credentials(
    State(service): Service,
    caller: Caller,
    Path(name): Path<String>,
) -> Result<StatusCode, Problem> {
    let user_id = user_id(&service, &caller, &name)?;
    service
        .write(0, move |queues, unit| Box::pin(async move { Ok(queues.set_credentials(unit, user_id, None).await?) }))
        .await?;
    Ok(StatusCode::NO_CONTENT)
}
