//! Rooms, their members, and read markers.

use super::{Routes, Service};
use crate::keeper::Rooms;
use crate::room::{self, Room};
use crate::settings::{Changes, History};
use crate::{Chat, history, sql};
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use messaging_core::Error;
use messaging_core::auth::{Action, Principal};
use messaging_core::clock::{self, Time};
use messaging_core::http::{Caller, JsonBody, List, Paging, Path, Problem, Query};
use serde::{Deserialize, Serialize};
use std::ops::Bound;
use utoipa::ToSchema;
use utoipa_axum::routes;

pub fn routes() -> Routes {
    let routes = Routes::new().routes(routes!(list_rooms)).routes(routes!(show_room, put_room, delete_room));
    routes.routes(routes!(put_member, delete_member)).routes(routes!(mark_read))
}

#[derive(Serialize, ToSchema)]
#[schema(as = Room)]
struct RoomView {
    id: i64,
    name: String,
    title: String,
    description: String,
    private: bool,
    /// Not in a list of rooms.
    #[serde(flatten)]
    people: Option<People>,
    opens_at: Option<Time>,
    closes_at: Option<Time>,
    /// Whether it takes posts now.
    open: bool,
    history: History,
    /// Seconds.
    retention: Option<f64>,
    time_zone: Option<String>,
    created_at: Time,
    /// Whether the caller moderates it.
    moderated: bool,
    /// The present, to poll or stream after.
    cursor: i64,
    /// The caller's read marker.
    read: Option<i64>,
    /// The messages of others after that marker, among the last 1,000.
    unread: i64,
}

#[derive(Serialize, ToSchema)]
#[schema(as = RoomPeople)]
struct People {
    members: Vec<String>,
    moderators: Vec<String>,
}

async fn view(chat: &Chat, who: &Principal, room: &Room, with_people: bool) -> Result<RoomView, Error> {
    let (record, db) = (room.record.load_full(), &mut chat.context.store.read().await?);
    let (range, settings) = (history::shown(db, room).await?, record.settings.clone());
    let may_read = record.check(who, Action::Subscribe).is_ok();
    let (read, unread) = if may_read { sql::unread(db, record.id, who.user.id, range).await? } else { (None, 0) };
    let names = |only_moderators: bool| {
        let ids = record.members.iter().filter(|(_, moderates)| **moderates || !only_moderators);
        let mut names =
            Vec::from_iter(ids.filter_map(|(id, _)| Some(chat.context.auth.user_by_id(*id)?.name.to_string())));
        names.sort_unstable();
        names
    };
    let moderated = record.is_moderated_by(who);
    Ok(RoomView {
        id: record.id,
        name: record.name.clone(),
        open: settings.check_open(clock::now()).is_ok(),
        title: settings.title,
        description: settings.description,
        private: settings.private,
        people: (with_people && (may_read || moderated))
            .then(|| People { members: names(false), moderators: names(true) }),
        opens_at: settings.opens_at.map(Time),
        closes_at: settings.closes_at.map(Time),
        history: settings.history,
        retention: settings.retention.map(|time| time as f64 / 1000.0),
        time_zone: settings.time_zone,
        created_at: Time(record.created_at),
        moderated,
        cursor: range.1,
        read,
        unread,
    })
}

/// List the rooms that the caller may read
#[utoipa::path(get, path = "/api/v1/chat/rooms", tag = "chat", params(Paging), responses((status = OK, body = List<RoomView>)))]
async fn list_rooms(
    State(chat): Service,
    caller: Caller,
    Query(paging): Query<Paging>,
) -> Result<Json<List<RoomView>>, Problem> {
    let (after, limit, who) = (paging.after::<String>()?, paging.limit()?, &caller.principal);
    let rooms = {
        let rooms = chat.rooms.read();
        let later = rooms.range((Bound::Excluded(after), Bound::Unbounded)).map(|(_, room)| room);
        let visible =
            later.filter(|room| !room.record().is_deleted && room.record().check(who, Action::Subscribe).is_ok());
        Vec::from_iter(visible.take(limit + 1).cloned())
    };
    let mut items = Vec::new();
    for room in rooms {
        items.push(view(&chat, who, &room, false).await?);
    }
    Ok(Json(List::page(items, limit, |room| room.name.clone())))
}

/// Show a room
#[utoipa::path(get, path = "/api/v1/chat/rooms/{room}", tag = "chat", params(("room" = String, Path)), responses((status = OK, body = RoomView)))]
async fn show_room(State(chat): Service, caller: Caller, Path(name): Path<String>) -> Result<Json<RoomView>, Problem> {
    let room = chat.room(&caller.principal, Action::Subscribe, &name)?;
    Ok(Json(view(&chat, &caller.principal, &room, true).await?))
}

/// Create a room, or change it
#[utoipa::path(put, path = "/api/v1/chat/rooms/{room}", tag = "chat", params(("room" = String, Path)), request_body = Changes,
    responses((status = OK, body = RoomView), (status = CREATED, body = RoomView)))]
async fn put_room(
    State(chat): Service,
    caller: Caller,
    Path(name): Path<String>,
    changes: JsonBody<Changes>,
) -> Result<(StatusCode, Json<RoomView>), Problem> {
    let (who, room) = (caller.principal.clone(), name.clone());
    let is_new = chat.context.store.write_once_with(None, changes.raw.len(), |rooms: &mut Rooms, unit| {
        Box::pin(async move { rooms.configure(unit, &who, &room, changes.value).await })
    });
    let status = if is_new.await? { StatusCode::CREATED } else { StatusCode::OK };
    let room = chat.rooms.read().get(&name).cloned().ok_or_else(|| room::missing(&name))?;
    Ok((status, Json(view(&chat, &caller.principal, &room, true).await?)))
}

/// Delete a room with its messages
#[utoipa::path(delete, path = "/api/v1/chat/rooms/{room}", tag = "chat", params(("room" = String, Path)), responses((status = NO_CONTENT)))]
async fn delete_room(State(chat): Service, caller: Caller, Path(name): Path<String>) -> Result<StatusCode, Problem> {
    chat.context
        .store
        .write_once_with(None, 0, |rooms: &mut Rooms, unit| {
            Box::pin(async move { rooms.delete(unit, &caller.principal, &name).await })
        })
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Membership {
    #[serde(default)]
    moderator: bool,
}

async fn set_member(
    chat: &Chat,
    caller: Caller,
    (room, user): (String, String),
    moderates: Option<bool>,
) -> Result<StatusCode, Problem> {
    let changed = chat.context.store.write_once_with(None, 0, move |rooms: &mut Rooms, unit| {
        Box::pin(async move { rooms.set_member(unit, &caller.principal, (&room, &user), moderates).await })
    });
    Ok(changed.await.map(|()| StatusCode::NO_CONTENT)?)
}

/// Add a member, or change whether they moderate
#[utoipa::path(put, path = "/api/v1/chat/rooms/{room}/members/{user}", tag = "chat", request_body = Membership,
    params(("room" = String, Path), ("user" = String, Path)), responses((status = NO_CONTENT)))]
async fn put_member(
    State(chat): Service,
    caller: Caller,
    Path(path): Path<(String, String)>,
    body: JsonBody<Membership>,
) -> Result<StatusCode, Problem> {
    set_member(&chat, caller, path, Some(body.value.moderator)).await
}

/// Remove a member, or leave
#[utoipa::path(delete, path = "/api/v1/chat/rooms/{room}/members/{user}", tag = "chat",
    params(("room" = String, Path), ("user" = String, Path)), responses((status = NO_CONTENT)))]
async fn delete_member(
    State(chat): Service,
    caller: Caller,
    Path(path): Path<(String, String)>,
) -> Result<StatusCode, Problem> {
    set_member(&chat, caller, path, None).await
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct ReadMarker {
    /// The last message that was read. All of them by default.
    id: Option<i64>,
}

/// Move the caller's read marker forward
#[utoipa::path(post, path = "/api/v1/chat/rooms/{room}/read", tag = "chat", params(("room" = String, Path)), request_body = ReadMarker,
    responses((status = OK, body = RoomView)))]
async fn mark_read(
    State(chat): Service,
    caller: Caller,
    Path(name): Path<String>,
    body: JsonBody<ReadMarker>,
) -> Result<Json<RoomView>, Problem> {
    let (who, room) = (caller.principal.clone(), chat.room(&caller.principal, Action::Subscribe, &name)?);
    let marked =
        chat.context.store.write_once_with(caller.idempotency_key(&body.raw), 0, move |rooms: &mut Rooms, unit| {
            Box::pin(async move { rooms.mark_read(unit, &who, &name, body.value.id).await })
        });
    marked.await?;
    Ok(Json(view(&chat, &caller.principal, &room, false).await?))
}
