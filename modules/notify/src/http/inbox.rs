//! Reading an inbox, and marking its entries.

use super::{Routes, Service};
use crate::keeper::Pipeline;
use crate::{Notifications, inbox, sql};
use axum::Json;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;
use messaging_core::auth::{Action, User};
use messaging_core::clock::Time;
use messaging_core::http::{Caller, JsonBody, List, Paging, Problem, Query, Whose, stream};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use std::sync::Arc;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_inbox))
        .routes(routes!(stream_inbox))
        .routes(routes!(mark_read))
        .routes(routes!(dismiss))
}

#[derive(ToSchema)]
#[expect(dead_code, reason = "it only describes what is JSON already")]
struct Notification {
    id: i64,
    read: bool,
    rule: String,
    title: String,
    body: String,
    url: Option<String>,
    priority: String,
    tags: Vec<String>,
    time: Time,
}

#[derive(Serialize, ToSchema)]
struct InboxPage {
    #[schema(value_type = Vec<Notification>)]
    items: Vec<Box<RawValue>>,
    next: Option<String>,
    /// In the whole inbox.
    unread: i64,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Only {
    /// Leave out what has been read.
    #[serde(default)]
    unread: bool,
}

fn readable_user(service: &Notifications, caller: &Caller, whose: &Whose) -> Result<Arc<User>, Problem> {
    whose.find(&service.context, caller, |name| caller.principal.check(Action::Subscribe, &inbox::topic_of(name)))
}

/// List notifications, newest first
#[utoipa::path(get, path = "/api/v1/notify/inbox", tag = "notify", params(Whose, Only, Paging), responses((status = OK, body = InboxPage)))]
async fn list_inbox(
    State(service): Service,
    caller: Caller,
    Query(whose): Query<Whose>,
    Query(only): Query<Only>,
    Query(paging): Query<Paging>,
) -> Result<Json<InboxPage>, Problem> {
    let (user, limit, before) = (readable_user(&service, &caller, &whose)?, paging.limit()?, paging.before()?);
    let db = &mut service.context.store.read().await?;
    let List { items, next } =
        List::page(sql::inbox_before(db, user.id, before, only.unread, limit + 1).await?, limit, |row| row.0);
    let items =
        items.iter().filter_map(|(id, state, entry)| RawValue::from_string(inbox::entry_json(*id, *state, entry)).ok());
    Ok(Json(InboxPage { items: items.collect(), next, unread: sql::count_unread(db, user.id).await? }))
}

/// Stream notifications
///
/// It starts at the present, or after `Last-Event-ID` or `after`.
#[utoipa::path(get, path = "/api/v1/notify/inbox/stream", tag = "notify", params(Whose, stream::Resume),
    responses((status = OK, body = Notification, content_type = "text/event-stream")))]
async fn stream_inbox(
    State(service): Service,
    caller: Caller,
    Query(whose): Query<Whose>,
    Query(resume): Query<stream::Resume>,
    headers: HeaderMap,
) -> Result<Response, Problem> {
    let user = readable_user(&service, &caller, &whose)?;
    let reader = inbox::follow(&service.context, caller.principal.clone(), &user, resume.position(&headers)?).await?;
    Ok(stream::respond(service.context.clone(), caller, reader))
}

/// One of the two.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Selection {
    ids: Option<Vec<i64>>,
    /// Every entry up to this id.
    through: Option<i64>,
}

#[derive(Serialize, ToSchema)]
struct Unread {
    unread: i64,
}

async fn mark(
    service: &Notifications,
    caller: &Caller,
    whose: &Whose,
    selection: Selection,
    state: u8,
) -> Result<Json<Unread>, Problem> {
    let user = service.managed_user(caller, whose)?;
    let selection = match (selection.ids, selection.through) {
        (ids @ Some(_), None) => (ids, 0),
        (None, Some(through)) => (None, through),
        _ => return Err(Problem::invalid("give `ids`, or `through` for every entry up to an id")),
    };
    let marked = service
        .context
        .store
        .write_with(move |pipeline: &mut Pipeline, unit| Box::pin(pipeline.mark(unit, user.id, selection, state)));
    Ok(Json(Unread { unread: marked.await? }))
}

/// Mark notifications as read
#[utoipa::path(post, path = "/api/v1/notify/inbox/read", tag = "notify", params(Whose), request_body = Selection, responses((status = OK, body = Unread)))]
async fn mark_read(
    State(service): Service,
    caller: Caller,
    Query(whose): Query<Whose>,
    body: JsonBody<Selection>,
) -> Result<Json<Unread>, Problem> {
    mark(&service, &caller, &whose, body.value, inbox::READ).await
}

/// Take notifications out of the inbox
#[utoipa::path(post, path = "/api/v1/notify/inbox/dismiss", tag = "notify", params(Whose), request_body = Selection, responses((status = OK, body = Unread)))]
async fn dismiss(
    State(service): Service,
    caller: Caller,
    Query(whose): Query<Whose>,
    body: JsonBody<Selection>,
) -> Result<Json<Unread>, Problem> {
    mark(&service, &caller, &whose, body.value, inbox::DISMISSED).await
}
