//! Topics of posts, and named subscriptions to them.

use super::queues::{self, Count};
use super::views::{Post, QueueView};
use super::{Routes, Service, check_batch, wait_time};
use crate::QueueService;
use crate::address::{Address, Kind};
use crate::follower::Follower;
use crate::keeper::Queues;
use crate::settings::{Changes, MAX_DURATION, milliseconds};
use async_trait::async_trait;
use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use messaging_core::auth::Principal;
use messaging_core::http::stream::{self, Events, Source};
use messaging_core::http::{Caller, JsonBody, List, Paging, Path, Problem, Query};
use messaging_core::{Error, Refusal, clock};
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

const POSTS_PER_WRITE: usize = 256;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_topics))
        .routes(routes!(show_topic, put_topic, delete_topic))
        .routes(routes!(add_post, list_posts, purge_posts))
        .routes(routes!(stream_posts))
        .routes(routes!(list_subscriptions))
        .routes(routes!(put_subscription, delete_subscription))
        .routes(routes!(take_posts))
        .routes(routes!(ack_posts))
}

fn topic(name: &str) -> Result<Address, Refusal> {
    Address::new(Kind::Posts, name)
}

/// List topics
#[utoipa::path(get, path = "/api/v1/topics", tag = "topics", params(Paging), responses((status = OK, body = List<QueueView>)))]
async fn list_topics(
    State(service): Service,
    caller: Caller,
    Query(paging): Query<Paging>,
) -> Result<Json<List<QueueView>>, Problem> {
    queues::list(&service, caller, Kind::Posts, paging).await
}

/// Show a topic
#[utoipa::path(get, path = "/api/v1/topics/{name}", tag = "topics", params(("name" = String, Path)), responses((status = OK, body = QueueView)))]
async fn show_topic(
    State(service): Service,
    caller: Caller,
    Path(name): Path<String>,
) -> Result<Json<QueueView>, Problem> {
    queues::show(&service, caller, topic(&name)?).await
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NoFields {}

/// Create a topic, unless it exists
#[utoipa::path(put, path = "/api/v1/topics/{name}", tag = "topics", params(("name" = String, Path)),
    responses((status = OK, body = QueueView), (status = CREATED, body = QueueView)))]
async fn put_topic(
    State(service): Service,
    caller: Caller,
    Path(name): Path<String>,
    _: JsonBody<NoFields>,
) -> Result<(StatusCode, Json<QueueView>), Problem> {
    queues::put(&service, caller, topic(&name)?, Changes::default()).await
}

/// Delete a topic with its posts and subscriptions
#[utoipa::path(delete, path = "/api/v1/topics/{name}", tag = "topics", params(("name" = String, Path)), responses((status = NO_CONTENT)))]
async fn delete_topic(
    State(service): Service,
    caller: Caller,
    Path(name): Path<String>,
) -> Result<StatusCode, Problem> {
    queues::delete(&service, caller, topic(&name)?).await
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewPost {
    text: String,
    /// Seconds to live. `queue.post_ttl` by default.
    ttl: Option<f64>,
}

/// Add a post
#[utoipa::path(post, path = "/api/v1/topics/{name}/posts", tag = "topics", params(("name" = String, Path)), request_body = NewPost,
    responses((status = CREATED, body = Post)))]
async fn add_post(
    State(service): Service,
    caller: Caller,
    Path(name): Path<String>,
    body: JsonBody<NewPost>,
) -> Result<(StatusCode, Json<Post>), Problem> {
    let (address, who, NewPost { text, ttl }) = (topic(&name)?, caller.principal.clone(), body.value);
    let (ttl, payload) = (ttl.map(|seconds| milliseconds("ttl", seconds, 0, MAX_DURATION)).transpose()?, text.clone());
    let posted = service.context.store.write_once_with(
        caller.idempotency_key(&body.raw),
        text.len(),
        move |queues: &mut Queues, unit| {
            Box::pin(async move {
                Ok((queues.post(unit, Some(&who), &address, (payload.as_bytes(), &[]), ttl).await?, unit.now()))
            })
        },
    );
    let ((id, expires_at), now) = posted.await?;
    let from = (!caller.principal.is_anonymous()).then(|| caller.principal.user.name.to_string());
    Ok((
        StatusCode::CREATED,
        Json(Post { id, text, from, created_at: clock::rfc3339(now), expires_at: clock::rfc3339(expires_at) }),
    ))
}

/// Read posts, oldest first
#[utoipa::path(get, path = "/api/v1/topics/{name}/posts", tag = "topics", params(("name" = String, Path), Paging),
    responses((status = OK, body = List<Post>)))]
async fn list_posts(
    State(service): Service,
    caller: Caller,
    Path(name): Path<String>,
    Query(paging): Query<Paging>,
) -> Result<Json<List<Post>>, Problem> {
    let page = service.read(&caller.principal, &topic(&name)?, paging.after()?, paging.limit()?).await?;
    let items = page.jobs.iter().map(|post| Post::new(&service, post)).collect();
    Ok(Json(List { items, next: page.next.map(|id| id.to_string()) }))
}

/// Delete all posts
#[utoipa::path(delete, path = "/api/v1/topics/{name}/posts", tag = "topics", params(("name" = String, Path)), responses((status = OK, body = Count)))]
async fn purge_posts(
    State(service): Service,
    caller: Caller,
    Path(name): Path<String>,
) -> Result<Json<Count>, Problem> {
    queues::purge(&service, caller, topic(&name)?).await
}

/// A subscription of the caller's.
#[derive(Clone)]
struct Named {
    service: Arc<QueueService>,
    who: Arc<Principal>,
    address: Address,
    name: String,
}

#[derive(Serialize, ToSchema)]
struct Subscription {
    name: String,
    /// It goes on after the post with this id.
    position: i64,
}

impl Named {
    fn new(
        service: Arc<QueueService>,
        caller: &Caller,
        (name, subscription): (String, String),
    ) -> Result<Self, Refusal> {
        Ok(Named { service, who: caller.principal.clone(), address: topic(&name)?, name: subscription })
    }

    /// See [`crate::keeper::Queues::change_subscription`].
    fn change<C>(&self, change: C) -> impl Future<Output = Result<Option<i64>, Error>> + use<C>
    where
        C: FnOnce(Option<i64>, i64) -> Result<Option<i64>, Refusal> + Send + 'static,
    {
        let Named { who, address, name, .. } = self.clone();
        self.service.write(0, |queues, unit| {
            Box::pin(async move { queues.change_subscription(unit, &who, (&address, &name), change).await })
        })
    }

    fn missing(&self) -> Refusal {
        Refusal::not_found(format!("{} has no subscription {:?} of yours", self.address, self.name))
    }

    /// Moves it forward, never back.
    fn acknowledge(&self, id: i64) -> impl Future<Output = Result<Option<i64>, Error>> + use<> {
        let missing = self.missing();
        self.change(move |position, last_id| match position {
            None => Err(missing),
            Some(_) if id > last_id => Err(Refusal::invalid(format!("there is no post {id} yet"))),
            Some(position) => Ok(Some(position.max(id))),
        })
    }
}

/// List the caller's subscriptions to a topic
#[utoipa::path(get, path = "/api/v1/topics/{name}/subscriptions", tag = "topics", params(("name" = String, Path)),
    responses((status = OK, body = List<Subscription>)))]
async fn list_subscriptions(
    State(service): Service,
    caller: Caller,
    Path(name): Path<String>,
) -> Result<Json<List<Subscription>>, Problem> {
    let address = topic(&name)?;
    let found = service.write(0, |queues, unit| {
        Box::pin(async move { queues.subscriptions(unit, &caller.principal, &address).await })
    });
    Ok(Json(List::whole(found.await?.1.into_iter().map(|(name, position)| Subscription { name, position }).collect())))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Start {
    /// The id of the post to go on after; 0 for all. Without it, a new subscription starts at the present.
    after: Option<u64>,
}

/// Create a subscription, or move it
#[utoipa::path(put, path = "/api/v1/topics/{name}/subscriptions/{subscription}", tag = "topics", request_body = Start,
    params(("name" = String, Path), ("subscription" = String, Path)), responses((status = OK, body = Subscription)))]
async fn put_subscription(
    State(service): Service,
    caller: Caller,
    Path(path): Path<(String, String)>,
    body: JsonBody<Start>,
) -> Result<Json<Subscription>, Problem> {
    let (named, after) = (Named::new(service, &caller, path)?, body.value.after);
    let position = named.change(move |position, last_id| {
        Ok(after.map(|id| id.min(last_id.unsigned_abs()) as i64).or(position).or(Some(last_id)))
    });
    Ok(Json(Subscription { position: position.await?.unwrap_or_default(), name: named.name }))
}

/// Delete a subscription
#[utoipa::path(delete, path = "/api/v1/topics/{name}/subscriptions/{subscription}", tag = "topics",
    params(("name" = String, Path), ("subscription" = String, Path)), responses((status = NO_CONTENT)))]
async fn delete_subscription(
    State(service): Service,
    caller: Caller,
    Path(path): Path<(String, String)>,
) -> Result<StatusCode, Problem> {
    let named = Named::new(service, &caller, path)?;
    let missing = named.missing();
    named.change(|position, _| position.map(|_| None).ok_or(missing)).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct TakePosts {
    /// How many at most, up to 1,000. 100 by default.
    max: Option<usize>,
    /// Seconds to wait for the first, up to 300. 0 by default.
    wait: Option<f64>,
}

/// Read the posts that a subscription has not acknowledged
#[utoipa::path(post, path = "/api/v1/topics/{name}/subscriptions/{subscription}/take", tag = "topics", request_body = TakePosts,
    params(("name" = String, Path), ("subscription" = String, Path)), responses((status = OK, body = List<Post>)))]
async fn take_posts(
    State(service): Service,
    caller: Caller,
    Path(path): Path<(String, String)>,
    body: JsonBody<TakePosts>,
) -> Result<Json<List<Post>>, Problem> {
    let (max, wait) = (check_batch("`max`", body.value.max.unwrap_or(100))?, wait_time(body.value.wait)?);
    let named = Named::new(service.clone(), &caller, path)?;
    let mut follower =
        Follower::new(&service, caller.principal, named.address.clone(), named.acknowledge(0).await?).await?;
    let mut posts = follower.read(max).await?;
    if posts.is_empty()
        && let Some(Ok(later)) =
            service.context.stopping.run_until_cancelled(tokio::time::timeout(wait, follower.next(max))).await
    {
        posts = later?;
    }
    Ok(Json(List::whole(posts.iter().map(|post| Post::new(&service, post)).collect())))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct AckPosts {
    /// This post and all before it are done.
    id: i64,
}

/// Acknowledge posts
#[utoipa::path(post, path = "/api/v1/topics/{name}/subscriptions/{subscription}/ack", tag = "topics", request_body = AckPosts,
    params(("name" = String, Path), ("subscription" = String, Path)), responses((status = OK, body = Subscription)))]
async fn ack_posts(
    State(service): Service,
    caller: Caller,
    Path(path): Path<(String, String)>,
    body: JsonBody<AckPosts>,
) -> Result<Json<Subscription>, Problem> {
    let named = Named::new(service, &caller, path)?;
    Ok(Json(Subscription { position: named.acknowledge(body.value.id).await?.unwrap_or_default(), name: named.name }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct StreamStart {
    /// Start after the post with this id; 0 for all. `Last-Event-ID` does the same. The present by default.
    after: Option<i64>,
    /// Start where this subscription stopped, and move it along as posts are sent. It is created if it is new.
    subscription: Option<String>,
}

/// Stream posts
#[utoipa::path(get, path = "/api/v1/topics/{name}/stream", tag = "topics", params(("name" = String, Path), StreamStart),
    responses((status = OK, body = Post, content_type = "text/event-stream")))]
async fn stream_posts(
    State(service): Service,
    caller: Caller,
    Path(name): Path<String>,
    Query(start): Query<StreamStart>,
    headers: HeaderMap,
) -> Result<Response, Problem> {
    let mut after = stream::last_event_id(&headers)?.or(start.after);
    let named = start
        .subscription
        .map(|subscription| Named::new(service.clone(), &caller, (name.clone(), subscription)))
        .transpose()?;
    if let Some(named) = &named {
        let position =
            named.change(move |position, last_id| Ok(position.or(after).or(Some(last_id)).min(Some(last_id))));
        after = after.or(position.await?);
    }
    let follower = Follower::new(&service, caller.principal.clone(), topic(&name)?, after).await?;
    Ok(stream::respond(service.context.clone(), caller, PostStream { service, follower, named, sent: None }))
}

struct PostStream {
    service: Arc<QueueService>,
    follower: Follower,
    named: Option<Named>,
    /// The last post of the events before.
    sent: Option<i64>,
}

#[async_trait]
impl Source for PostStream {
    async fn next(&mut self) -> Result<Events, String> {
        if let (Some(named), Some(id)) = (&self.named, self.sent.take()) {
            named.acknowledge(id).await.map_err(|error| error.to_string())?;
        }
        let mut events = Events::default();
        for post in self.follower.next(POSTS_PER_WRITE).await.map_err(|error| error.to_string())? {
            self.sent = Some(post.head.id);
            events.push(None, self.sent, &Post::new(&self.service, &post));
        }
        Ok(events)
    }
}
