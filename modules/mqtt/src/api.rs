//! The admin's routes for clients and stored sessions.

use crate::Broker;
use crate::census::{MqttClient, MqttSubscription, Search};
use crate::sessions::{Selection, Sessions, sql};
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use messaging_core::auth::{ANONYMOUS_ID, no_such_user};
use messaging_core::http::{Admin, List, Paging, Path, Problem, Query};
use messaging_core::{Error, Refusal, clock};
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

pub fn routes() -> OpenApiRouter<Arc<Broker>> {
    OpenApiRouter::new()
        .routes(routes!(list_clients))
        .routes(routes!(get_client, disconnect_client))
        .routes(routes!(list_sessions))
        .routes(routes!(get_session, delete_session))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Whose {
    /// Only this user's; empty for clients without a login. Needed where two users have the same client id.
    user: Option<String>,
    /// Stands in for the client id in the path, which cannot be `.` or `..`.
    client_id: Option<String>,
}

impl Whose {
    fn user_id(&self, broker: &Broker) -> Result<Option<i64>, Refusal> {
        let id = |name: &str| match name {
            "" => Ok(ANONYMOUS_ID),
            name => broker.context.auth.user_by_name(name).map(|user| user.id).ok_or_else(|| no_such_user(name)),
        };
        self.user.as_deref().map(id).transpose()
    }
}

fn only_one<T>(mut found: Vec<T>, what: &str, client_id: &str) -> Result<T, Refusal> {
    match found.pop() {
        None => Err(Refusal::not_found(format!("there is no {what} with the client id {client_id:?}"))),
        Some(one) if found.is_empty() => Ok(one),
        Some(_) => Err(Refusal::conflict(format!("several users have the client id {client_id:?}; name the user"))),
    }
}

async fn find_client(broker: &Broker, whose: &Whose, client_id: &str) -> Result<MqttClient, Refusal> {
    let client_id = whose.client_id.as_deref().unwrap_or(client_id);
    let search = Search { user_id: whose.user_id(broker)?, client_id: Some(client_id.into()), after: 0, limit: 2 };
    only_one(broker.find_clients(search).await, "connection", client_id)
}

/// List connected clients
#[utoipa::path(get, path = "/api/v1/mqtt/clients", tag = "mqtt", params(Whose, Paging),
    responses((status = OK, body = List<MqttClient>)))]
async fn list_clients(
    State(broker): State<Arc<Broker>>,
    _: Admin,
    Query(whose): Query<Whose>,
    Query(paging): Query<Paging>,
) -> Result<Json<List<MqttClient>>, Problem> {
    let (after, limit) = (paging.after::<i64>()?, paging.limit()?);
    let items = broker
        .find_clients(Search { user_id: whose.user_id(&broker)?, client_id: None, after, limit: limit + 1 })
        .await;
    Ok(Json(List::page(items, limit, |client: &MqttClient| client.number)))
}

/// Show a connected client
#[utoipa::path(get, path = "/api/v1/mqtt/clients/{client_id}", tag = "mqtt",
    params(("client_id" = String, Path), Whose), responses((status = OK, body = MqttClient)))]
async fn get_client(
    State(broker): State<Arc<Broker>>,
    _: Admin,
    Path(client_id): Path<String>,
    Query(whose): Query<Whose>,
) -> Result<Json<MqttClient>, Problem> {
    Ok(Json(find_client(&broker, &whose, &client_id).await?))
}

/// Disconnect a client
///
/// Its will is published, and its stored session stays.
#[utoipa::path(delete, path = "/api/v1/mqtt/clients/{client_id}", tag = "mqtt",
    params(("client_id" = String, Path), Whose), responses((status = NO_CONTENT)))]
async fn disconnect_client(
    State(broker): State<Arc<Broker>>,
    _: Admin,
    Path(client_id): Path<String>,
    Query(whose): Query<Whose>,
) -> Result<StatusCode, Problem> {
    broker.close_client(find_client(&broker, &whose, &client_id).await?).await;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Serialize, ToSchema)]
struct MqttSession {
    id: i64,
    client_id: String,
    /// Null without a login.
    user: Option<String>,
    connected: bool,
    /// Seconds that it lasts after its client has left.
    expiry: i64,
    #[schema(format = DateTime)]
    expires_at: Option<String>,
    /// When a delayed will is due.
    #[schema(format = DateTime)]
    will_at: Option<String>,
    /// Messages that the client has not acknowledged.
    backlog: i64,
    /// Only when one session is asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    subscriptions: Option<Vec<MqttSubscription>>,
}

impl MqttSession {
    fn new(broker: &Broker, (id, user_id, client_id, expiry, expires_at, will_at, backlog): sql::Summary) -> Self {
        let user = broker.context.auth.user_by_id(user_id).filter(|user| user.id != ANONYMOUS_ID);
        MqttSession {
            id,
            client_id,
            user: user.map(|user| user.name.to_string()),
            connected: expires_at.is_none(),
            expiry,
            expires_at: expires_at.map(clock::rfc3339),
            will_at: will_at.map(clock::rfc3339),
            backlog,
            subscriptions: None,
        }
    }
}

async fn select(broker: &Broker, selection: Selection) -> Result<Vec<sql::Summary>, Error> {
    let store = &broker.context.store;
    store
        .write_with(|sessions: &mut Sessions, unit| Box::pin(async { Ok(sessions.summaries(unit, selection).await?) }))
        .await
}

async fn find_session(broker: &Broker, whose: &Whose, client_id: &str) -> Result<MqttSession, Problem> {
    let client_id = whose.client_id.as_deref().unwrap_or(client_id);
    let (user_id, mut found) = (whose.user_id(broker)?, select(broker, Selection::ClientId(client_id.into())).await?);
    found.retain(|summary| user_id.is_none_or(|id| id == summary.1));
    Ok(MqttSession::new(broker, only_one(found, "stored session", client_id)?))
}

/// List stored sessions
#[utoipa::path(get, path = "/api/v1/mqtt/sessions", tag = "mqtt", params(Whose, Paging),
    responses((status = OK, body = List<MqttSession>)))]
async fn list_sessions(
    State(broker): State<Arc<Broker>>,
    _: Admin,
    Query(whose): Query<Whose>,
    Query(paging): Query<Paging>,
) -> Result<Json<List<MqttSession>>, Problem> {
    let (user_id, after, limit) = (whose.user_id(&broker)?, paging.after()?, paging.limit()?);
    let summaries = select(&broker, Selection::Page { user_id, after, limit: limit + 1 }).await?;
    let items = summaries.into_iter().map(|summary| MqttSession::new(&broker, summary)).collect();
    Ok(Json(List::page(items, limit, |session: &MqttSession| session.id)))
}

/// Show a stored session
#[utoipa::path(get, path = "/api/v1/mqtt/sessions/{client_id}", tag = "mqtt",
    params(("client_id" = String, Path), Whose), responses((status = OK, body = MqttSession)))]
async fn get_session(
    State(broker): State<Arc<Broker>>,
    _: Admin,
    Path(client_id): Path<String>,
    Query(whose): Query<Whose>,
) -> Result<Json<MqttSession>, Problem> {
    let session = find_session(&broker, &whose, &client_id).await?;
    let stored = sql::subscriptions(&mut broker.context.store.read().await?, session.id).await?;
    let subscriptions = stored.iter().map(|stored| MqttSubscription::new(&stored.filter, stored.options)).collect();
    Ok(Json(MqttSession { subscriptions: Some(subscriptions), ..session }))
}

/// Delete a stored session
///
/// Its backlog is discarded, and its client is disconnected.
#[utoipa::path(delete, path = "/api/v1/mqtt/sessions/{client_id}", tag = "mqtt",
    params(("client_id" = String, Path), Whose), responses((status = NO_CONTENT)))]
async fn delete_session(
    State(broker): State<Arc<Broker>>,
    _: Admin,
    Path(client_id): Path<String>,
    Query(whose): Query<Whose>,
) -> Result<StatusCode, Problem> {
    let id = find_session(&broker, &whose, &client_id).await?.id;
    let ended = broker
        .context
        .store
        .write_with(move |sessions: &mut Sessions, unit| Box::pin(async move { Ok(sessions.end(unit, &[id]).await?) }));
    ended.await?;
    Ok(StatusCode::NO_CONTENT)
}
