//! Messages and history.

use super::{Routes, Service, Zone, respond};
use crate::event::{Event, Kind, View, Viewer};
use crate::history::Selection;
use crate::keeper::{Draft, Rooms};
use crate::{Chat, room};
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use jiff::tz::TimeZone;
use messaging_core::Refusal;
use messaging_core::auth::{Action, Principal};
use messaging_core::http::{Caller, JsonBody, List, Paging, Path, Problem, Query};
use serde::Deserialize;
use serde_json::value::RawValue;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

pub fn routes() -> Routes {
    let routes = Routes::new().routes(routes!(post_message, list_messages, clear_room));
    routes.routes(routes!(show_message, edit_message, remove_message))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewMessage {
    text: String,
    /// The application's own JSON.
    #[schema(value_type = Option<serde_json::Value>)]
    data: Option<Box<RawValue>>,
    /// The id of a message in this room. An edit cannot change it.
    reply_to: Option<i64>,
}

impl From<NewMessage> for Draft {
    fn from(NewMessage { text, data, reply_to }: NewMessage) -> Self {
        // In JSON a line break is only ever spacing, and in a stream it would end the event.
        Draft { text, data: data.map(|json| json.get().replace(['\n', '\r'], " ")), reply_to, hook: None }
    }
}

fn author_view(chat: &Chat, who: &Principal, name: &str, zone: Option<TimeZone>) -> Viewer {
    let moderates = chat.rooms.read().get(name).is_some_and(|room| room.record().is_moderated_by(who));
    Viewer { moderates, author: Some(who.user.id), zone }
}

/// Post a message
#[utoipa::path(post, path = "/api/v1/chat/rooms/{room}/messages", tag = "chat", params(("room" = String, Path), Zone),
    request_body = NewMessage, responses((status = CREATED, body = View)))]
async fn post_message(
    State(chat): Service,
    caller: Caller,
    Path(name): Path<String>,
    Query(zone): Query<Zone>,
    body: JsonBody<NewMessage>,
) -> Result<(StatusCode, Response), Problem> {
    let (who, draft) = (caller.principal.clone(), Draft::from(body.value));
    let (viewer, echo) = (author_view(&chat, &who, &name, zone.get()?), draft.clone());
    // Only the id and the time are kept with an idempotency key, so that removing the message leaves no copy.
    let posted = chat.context.store.write_once_with(
        caller.idempotency_key(&body.raw),
        body.raw.len(),
        |rooms: &mut Rooms, unit| Box::pin(async move { rooms.post(unit, Some(&who), &name, draft).await }),
    );
    let (id, time) = posted.await?;
    let event = Event::of_message(
        &chat.context.auth,
        Kind::Message,
        id,
        &echo.into_message(id, caller.principal.user.id, time),
    );
    Ok((StatusCode::CREATED, respond(viewer.json(&event))))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Search {
    /// Only messages before this id.
    before: Option<i64>,
    /// Only messages that have all these words.
    q: Option<String>,
    /// Only replies to this message.
    reply_to: Option<i64>,
}

/// Read or search the history
///
/// A page is in the order of posting. It is the latest one, and `next` is the `before` of the older one. With `after`,
/// it is the earliest one, and `next` is the `after` of the newer one.
#[utoipa::path(get, path = "/api/v1/chat/rooms/{room}/messages", tag = "chat", params(("room" = String, Path), Search, Paging, Zone),
    responses((status = OK, body = List<View>)))]
async fn list_messages(
    State(chat): Service,
    caller: Caller,
    Path(name): Path<String>,
    Query(search): Query<Search>,
    Query(paging): Query<Paging>,
    Query(zone): Query<Zone>,
) -> Result<Response, Problem> {
    let (who, after) = (&caller.principal, paging.after.as_ref().map(|_| paging.after()).transpose()?);
    let room = chat.room(who, Action::Subscribe, &name)?;
    let viewer = room.record().viewer(who, zone.get()?);
    let selection =
        Selection { before: search.before, after, words: search.q, reply_to: search.reply_to, limit: paging.limit()? };
    let (messages, next) = chat.messages(who, &room, selection).await?;
    let next = serde_json::Value::from(next.map(|id| id.to_string()));
    Ok(respond(format!(r#"{{"items":{},"next":{next}}}"#, viewer.list(&messages))))
}

/// Remove all messages
#[utoipa::path(delete, path = "/api/v1/chat/rooms/{room}/messages", tag = "chat", params(("room" = String, Path)), responses((status = NO_CONTENT)))]
async fn clear_room(State(chat): Service, caller: Caller, Path(name): Path<String>) -> Result<StatusCode, Problem> {
    chat.context
        .store
        .write_once_with(None, 0, |rooms: &mut Rooms, unit| {
            Box::pin(async move { rooms.clear(unit, &caller.principal, &name).await })
        })
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Show a message
#[utoipa::path(get, path = "/api/v1/chat/rooms/{room}/messages/{id}", tag = "chat",
    params(("room" = String, Path), ("id" = i64, Path), Zone), responses((status = OK, body = View)))]
async fn show_message(
    State(chat): Service,
    caller: Caller,
    Path((name, id)): Path<(String, i64)>,
    Query(zone): Query<Zone>,
) -> Result<Response, Problem> {
    let (who, room) = (&caller.principal, chat.room(&caller.principal, Action::Subscribe, &name)?);
    let selection =
        Selection { after: id.checked_sub(1), before: Some(id.saturating_add(1)), limit: 1, ..Selection::default() };
    let message = chat.messages(who, &room, selection).await?.0.pop().ok_or_else(|| room::no_message(&name, id))?;
    Ok(respond(room.record().viewer(who, zone.get()?).json(&message)))
}

/// Edit one's own message
#[utoipa::path(patch, path = "/api/v1/chat/rooms/{room}/messages/{id}", tag = "chat", request_body = NewMessage,
    params(("room" = String, Path), ("id" = i64, Path), Zone), responses((status = OK, body = View)))]
async fn edit_message(
    State(chat): Service,
    caller: Caller,
    Path((name, id)): Path<(String, i64)>,
    Query(zone): Query<Zone>,
    body: JsonBody<NewMessage>,
) -> Result<Response, Problem> {
    if body.value.reply_to.is_some() {
        return Err(Refusal::invalid("an edit cannot change `reply_to`").into());
    }
    let viewer = author_view(&chat, &caller.principal, &name, zone.get()?);
    let edited = chat.context.store.write_once_with(None, body.raw.len(), move |rooms: &mut Rooms, unit| {
        Box::pin(
            async move { Ok(viewer.json(&rooms.edit(unit, &caller.principal, (&name, id), body.value.into()).await?)) },
        )
    });
    Ok(respond(edited.await?))
}

/// Remove one's own message, or as a moderator anybody's
#[utoipa::path(delete, path = "/api/v1/chat/rooms/{room}/messages/{id}", tag = "chat",
    params(("room" = String, Path), ("id" = i64, Path)), responses((status = NO_CONTENT)))]
async fn remove_message(
    State(chat): Service,
    caller: Caller,
    Path((name, id)): Path<(String, i64)>,
) -> Result<StatusCode, Problem> {
    chat.context
        .store
        .write_once_with(None, 0, move |rooms: &mut Rooms, unit| {
            Box::pin(async move { rooms.remove(unit, &caller.principal, &name, id).await })
        })
        .await?;
    Ok(StatusCode::NO_CONTENT)
}
