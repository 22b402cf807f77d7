//! Creating, listing, purging and deleting, and dead letters.

use super::views::{JobView, QueueView};
use super::{Routes, Service, check_batch, jobs};
use crate::QueueService;
use crate::address::{Address, Kind};
use crate::keeper::Queues;
use crate::settings::Changes;
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use messaging_core::Error;
use messaging_core::http::{Caller, JsonBody, List, Paging, Path, Problem, Query};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_queues))
        .routes(routes!(list_mailboxes))
        .routes(routes!(put_queue, delete_queue))
        .routes(routes!(list_dead_jobs, purge_dead_jobs))
        .routes(routes!(redrive))
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Count {
    /// How many it concerned.
    pub count: i64,
}

pub async fn list(
    service: &QueueService,
    caller: Caller,
    kind: Kind,
    paging: Paging,
) -> Result<Json<List<QueueView>>, Problem> {
    let (after, limit) = (paging.after::<String>()?, paging.limit()?);
    let listed = service.write(0, move |queues, unit| {
        Box::pin(async move { queues.list(unit, &caller.principal, kind, &after, limit + 1).await })
    });
    let items = listed.await?.into_iter().map(|summary| QueueView::new(service, summary)).collect();
    Ok(Json(List::page(items, limit, |queue: &QueueView| queue.name.clone())))
}

pub async fn show(service: &QueueService, caller: Caller, address: Address) -> Result<Json<QueueView>, Problem> {
    let summary = service
        .write(0, |queues, unit| Box::pin(async move { queues.describe(unit, &caller.principal, &address).await }));
    Ok(Json(QueueView::new(service, summary.await?)))
}

pub async fn put(
    service: &QueueService,
    caller: Caller,
    address: Address,
    changes: Changes,
) -> Result<(StatusCode, Json<QueueView>), Problem> {
    let configured = service.write(0, |queues, unit| {
        Box::pin(async move {
            let is_new = queues.configure(unit, &caller.principal, &address, |present| {
                let mut settings = present.cloned().unwrap_or_default();
                changes.apply(&mut settings).map(|()| settings).map_err(Error::from)
            });
            Ok((is_new.await?, queues.describe(unit, &caller.principal, &address).await?))
        })
    });
    let (is_new, summary) = configured.await?;
    Ok((if is_new { StatusCode::CREATED } else { StatusCode::OK }, Json(QueueView::new(service, summary))))
}

pub async fn delete(service: &QueueService, caller: Caller, address: Address) -> Result<StatusCode, Problem> {
    service
        .write(0, |queues, unit| Box::pin(async move { queues.delete(unit, &caller.principal, &address).await }))
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn purge(service: &QueueService, caller: Caller, address: Address) -> Result<Json<Count>, Problem> {
    let purged =
        service.write(0, |queues, unit| Box::pin(async move { queues.purge(unit, &caller.principal, &address).await }));
    Ok(Json(Count { count: purged.await? }))
}

/// List queues
#[utoipa::path(get, path = "/api/v1/queues", tag = "queues", params(Paging), responses((status = OK, body = List<QueueView>)))]
async fn list_queues(
    State(service): Service,
    caller: Caller,
    Query(paging): Query<Paging>,
) -> Result<Json<List<QueueView>>, Problem> {
    list(&service, caller, Kind::Queue, paging).await
}

/// List the mailboxes that have been used
#[utoipa::path(get, path = "/api/v1/mailboxes", tag = "mailboxes", params(Paging), responses((status = OK, body = List<QueueView>)))]
async fn list_mailboxes(
    State(service): Service,
    caller: Caller,
    Query(paging): Query<Paging>,
) -> Result<Json<List<QueueView>>, Problem> {
    list(&service, caller, Kind::Mailbox, paging).await
}

/// Create a queue, or change its settings
///
/// A setting that is left out stays as it is.
#[utoipa::path(put, path = "/api/v1/queues/{name}", tag = "queues", params(("name" = String, Path)), request_body = Changes,
    responses((status = OK, body = QueueView), (status = CREATED, body = QueueView)))]
async fn put_queue(
    State(service): Service,
    caller: Caller,
    Path(name): Path<String>,
    changes: JsonBody<Changes>,
) -> Result<(StatusCode, Json<QueueView>), Problem> {
    put(&service, caller, Address::new(Kind::Queue, &name)?, changes.value).await
}

/// Delete a queue with its jobs and dead letters
#[utoipa::path(delete, path = "/api/v1/queues/{name}", tag = "queues", params(("name" = String, Path)), responses((status = NO_CONTENT)))]
async fn delete_queue(
    State(service): Service,
    caller: Caller,
    Path(name): Path<String>,
) -> Result<StatusCode, Problem> {
    delete(&service, caller, Address::new(Kind::Queue, &name)?).await
}

/// List dead jobs
#[utoipa::path(get, path = "/api/v1/queues/{name}/dead", tag = "queues", params(("name" = String, Path), Paging),
    responses((status = OK, body = List<JobView>)))]
async fn list_dead_jobs(
    State(service): Service,
    caller: Caller,
    Path(name): Path<String>,
    Query(paging): Query<Paging>,
) -> Result<Response, Problem> {
    jobs::peek(&service, caller, Address::new(Kind::Dead, &name)?, paging).await
}

/// Delete all dead jobs
#[utoipa::path(delete, path = "/api/v1/queues/{name}/dead", tag = "queues", params(("name" = String, Path)),
    responses((status = OK, body = Count)))]
async fn purge_dead_jobs(
    State(service): Service,
    caller: Caller,
    Path(name): Path<String>,
) -> Result<Json<Count>, Problem> {
    purge(&service, caller, Address::new(Kind::Dead, &name)?).await
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Redrive {
    /// All of them by default.
    ids: Option<Vec<i64>>,
}

/// Send dead jobs back
///
/// They go to the end of the queue, with their ids and no attempts.
#[utoipa::path(post, path = "/api/v1/queues/{name}/redrive", tag = "queues", params(("name" = String, Path)), request_body = Redrive,
    responses((status = OK, body = Count)))]
async fn redrive(
    State(service): Service,
    caller: Caller,
    Path(name): Path<String>,
    body: JsonBody<Redrive>,
) -> Result<Json<Count>, Problem> {
    let (address, ids) = (Address::new(Kind::Queue, &name)?, body.value.ids);
    ids.as_ref().map(|ids| check_batch("the number of ids", ids.len())).transpose()?;
    // Each slice goes on behind the one before, so jobs that die again meanwhile stay dead.
    let (mut total, mut after) = (0, Some(0));
    while let Some(from) = after {
        let key = caller.idempotency_key(&body.raw).map(|key| key.for_step(from));
        let (who, address, ids) = (caller.principal.clone(), address.clone(), ids.clone());
        let slice = service.context.store.write_once_with(key, 0, move |queues: &mut Queues, unit| {
            Box::pin(async move { queues.redrive(unit, &who, &address, ids.as_deref(), from).await })
        });
        let (count, next) = slice.await?;
        (total, after) = (total + count, next);
    }
    Ok(Json(Count { count: total as i64 }))
}
