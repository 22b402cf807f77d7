//! The routes of feeds.

use super::keeper::{Entry, Feeds, Request, Verb};
use super::sql::{self, Circle, REMOVAL, Row};
use super::timeline::{self, PAGE};
use crate::Relay;
use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use messaging_core::auth::{Action, User};
use messaging_core::http::stream::{self, Resume};
use messaging_core::http::{Caller, JsonBody, List, Paging, Path, Problem, Query, Whose};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use std::sync::Arc;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

type Service = State<Arc<Relay>>;
type Entries = Json<List<Box<RawValue>>>;

pub fn routes() -> OpenApiRouter<Arc<Relay>> {
    OpenApiRouter::new()
        .routes(routes!(add_feed_event))
        .routes(routes!(remove_feed_event))
        .routes(routes!(read_timeline))
        .routes(routes!(stream_timeline))
        .routes(routes!(list_statuses))
        .routes(routes!(list_followers))
        .routes(routes!(list_followed))
        .routes(routes!(list_blocked))
}

fn owner(relay: &Relay, caller: &Caller, whose: &Whose, action: Action) -> Result<Arc<User>, Problem> {
    whose.find(&relay.context, caller, |name| caller.principal.check(action, &super::topic_of(name)))
}

fn entries(List { items, next }: List<Row>) -> Entries {
    Json(List { items: items.into_iter().filter_map(|(.., json)| RawValue::from_string(json).ok()).collect(), next })
}

/// Follow, unfollow, block, unblock, or send a status, a private message or a broadcast
#[utoipa::path(post, path = "/api/v1/feed/events", tag = "feed", params(Whose), request_body = Request, responses((status = CREATED, body = Entry)))]
async fn add_feed_event(
    State(relay): Service,
    caller: Caller,
    Query(whose): Query<Whose>,
    body: JsonBody<Request>,
) -> Result<Response, Problem> {
    let action = if body.value.verb == Verb::Broadcast { Action::Manage } else { Action::Publish };
    let (user, key) = (owner(&relay, &caller, &whose, action)?, caller.idempotency_key(&body.raw));
    let json = relay.context.store.write_once_with(key, body.raw.len(), |feeds: &mut Feeds, unit| {
        Box::pin(async move { feeds.act(unit, Some(&caller.principal), &user.name, body.value).await })
    });
    Ok((StatusCode::CREATED, [(header::CONTENT_TYPE, "application/json")], json.await?).into_response())
}

/// Remove an entry from every timeline
#[utoipa::path(delete, path = "/api/v1/feed/events/{id}", tag = "feed", params(("id" = i64, Path)), responses((status = NO_CONTENT)))]
async fn remove_feed_event(State(relay): Service, caller: Caller, Path(id): Path<i64>) -> Result<StatusCode, Problem> {
    relay
        .context
        .store
        .write_with(move |feeds: &mut Feeds, unit| {
            Box::pin(async move { feeds.remove(unit, &caller.principal, id).await })
        })
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Order {
    /// Start at the latest entry and go back.
    #[serde(default)]
    newest_first: bool,
}

/// Read a timeline, oldest first
#[utoipa::path(get, path = "/api/v1/feed/timeline", tag = "feed", params(Whose, Paging, Order), responses((status = OK, body = List<Entry>)))]
async fn read_timeline(
    State(relay): Service,
    caller: Caller,
    Query(whose): Query<Whose>,
    Query(paging): Query<Paging>,
    Query(Order { newest_first }): Query<Order>,
) -> Result<Entries, Problem> {
    let (user, limit, mut rows) = (owner(&relay, &caller, &whose, Action::Subscribe)?, paging.limit()?, Vec::new());
    let mut next = Some(if newest_first { paging.before()? } else { paging.after()? });
    while let Some(cursor) = next.filter(|_| rows.len() <= limit) {
        let (range, wanted) = (if newest_first { (0, cursor) } else { (cursor, i64::MAX) }, PAGE.min(limit + 1));
        let page = sql::timeline(&mut relay.context.store.read().await?, user.id, range, newest_first, wanted).await?;
        next = page.get(wanted - 1).map(|row| row.0);
        rows.extend(page.into_iter().filter(|row| row.1 != i64::from(REMOVAL)));
    }
    Ok(entries(List::page(rows, limit, |row| row.0)))
}

/// Stream a timeline
///
/// It starts at the present, or after `Last-Event-ID` or `after`.
#[utoipa::path(get, path = "/api/v1/feed/stream", tag = "feed", params(Whose, Resume),
    responses((status = OK, body = Entry, content_type = "text/event-stream")))]
async fn stream_timeline(
    State(relay): Service,
    caller: Caller,
    Query(whose): Query<Whose>,
    Query(resume): Query<Resume>,
    headers: HeaderMap,
) -> Result<Response, Problem> {
    let user = owner(&relay, &caller, &whose, Action::Subscribe)?;
    let reader = timeline::follow(&relay.context, caller.principal.clone(), &user, resume.position(&headers)?).await?;
    Ok(stream::respond(relay.context.clone(), caller, reader))
}

/// List the user's own statuses, newest first
#[utoipa::path(get, path = "/api/v1/feed/statuses", tag = "feed", params(Whose, Paging), responses((status = OK, body = List<Entry>)))]
async fn list_statuses(
    State(relay): Service,
    caller: Caller,
    Query(whose): Query<Whose>,
    Query(paging): Query<Paging>,
) -> Result<Entries, Problem> {
    let (user, limit) = (owner(&relay, &caller, &whose, Action::Subscribe)?, paging.limit()?);
    let rows = sql::statuses(&mut relay.context.store.read().await?, user.id, paging.before()?, limit + 1).await?;
    Ok(entries(List::page(rows, limit, |row| row.0)))
}

#[derive(Serialize, ToSchema)]
struct Acquaintance {
    user: String,
    display_name: Option<String>,
}

async fn list_circle(
    relay: &Relay,
    caller: &Caller,
    whose: &Whose,
    paging: &Paging,
    circle: Circle,
) -> Result<Json<List<Acquaintance>>, Problem> {
    let (user, limit) = (owner(relay, caller, whose, Action::Subscribe)?, paging.limit()?);
    let ids = sql::circle(&mut relay.context.store.read().await?, circle, user.id, paging.after()?, limit + 1).await?;
    let List { items, next } = List::page(ids, limit, |id| *id);
    let users = items.into_iter().filter_map(|id| relay.context.auth.user_by_id(id));
    Ok(Json(List {
        items: users
            .map(|user| Acquaintance { user: user.name.to_string(), display_name: user.display_name() })
            .collect(),
        next,
    }))
}

/// List the user's followers
#[utoipa::path(get, path = "/api/v1/feed/followers", tag = "feed", params(Whose, Paging), responses((status = OK, body = List<Acquaintance>)))]
async fn list_followers(
    State(relay): Service,
    caller: Caller,
    whose: Query<Whose>,
    paging: Query<Paging>,
) -> Result<impl IntoResponse, Problem> {
    list_circle(&relay, &caller, &whose.0, &paging.0, Circle::Followers).await
}

/// List those whom the user follows
#[utoipa::path(get, path = "/api/v1/feed/following", tag = "feed", params(Whose, Paging), responses((status = OK, body = List<Acquaintance>)))]
async fn list_followed(
    State(relay): Service,
    caller: Caller,
    whose: Query<Whose>,
    paging: Query<Paging>,
) -> Result<impl IntoResponse, Problem> {
    list_circle(&relay, &caller, &whose.0, &paging.0, Circle::Followed).await
}

/// List those whom the user has blocked
#[utoipa::path(get, path = "/api/v1/feed/blocked", tag = "feed", params(Whose, Paging), responses((status = OK, body = List<Acquaintance>)))]
async fn list_blocked(
    State(relay): Service,
    caller: Caller,
    whose: Query<Whose>,
    paging: Query<Paging>,
) -> Result<impl IntoResponse, Problem> {
    list_circle(&relay, &caller, &whose.0, &paging.0, Circle::Blocked).await
}
