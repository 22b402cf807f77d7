//! Polls, streams and presence.

use super::{Routes, Service, Zone, respond};
use crate::elsewhere::Doing;
use crate::event::{Kind, View};
use crate::follower::{Follower, Start};
use crate::live::Present;
use async_trait::async_trait;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use jiff::tz::TimeZone;
use messaging_core::auth::Action;
use messaging_core::clock;
use messaging_core::http::stream::{self, Events, Resume, Source};
use messaging_core::http::{Caller, List, Path, Problem, Query, wait_time};
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

const EVENTS_PER_POLL: usize = 1000;
const EVENTS_PER_WRITE: usize = 64;

pub fn routes() -> Routes {
    let routes = Routes::new().routes(routes!(poll_room)).routes(routes!(stream_room));
    routes.routes(routes!(list_present, leave_room)).routes(routes!(announce_typing))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Session {
    /// Any text that tells this tab from the user's others.
    #[serde(default)]
    session: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Wait {
    /// Seconds to wait for the first event, up to 300. 0 by default.
    wait: Option<f64>,
}

#[derive(ToSchema)]
#[expect(dead_code, reason = "it only describes the answer, whose parts are JSON already")]
struct Poll<'a> {
    events: Vec<View<'a>>,
    /// Give it as `after`.
    cursor: i64,
    present: Vec<Present>,
    /// Events were missed. The `gap` event marks the place.
    gap: bool,
    /// False if it started at the present, as the session was new or forgotten.
    resumed: bool,
    /// Seconds. A session lapses after twice this without a poll.
    poll_interval: f64,
}

/// Poll: be present, and get what this session has not had
#[utoipa::path(get, path = "/api/v1/chat/rooms/{room}/poll", tag = "chat", params(("room" = String, Path), Session, Resume, Wait, Zone),
    responses((status = OK, body = Poll)))]
async fn poll_room(
    State(chat): Service,
    caller: Caller,
    Path(name): Path<String>,
    Query(Session { session }): Query<Session>,
    Query(Resume { after }): Query<Resume>,
    Query(Wait { wait }): Query<Wait>,
    Query(zone): Query<Zone>,
) -> Result<Response, Problem> {
    let (wait, zone) = (wait_time(wait)?, zone.get()?);
    let is_known =
        chat.recall_poll(&chat.room_to_follow(&caller.principal, &name)?, &caller.principal, &session).await?;
    let mut follower =
        Follower::new(&chat, caller.principal.clone(), &name, session, after.map_or(Start::LastPoll, Start::After))?;
    // A first poll that is cut off must not start at a later present next time.
    follower.remember();
    if !is_known {
        follower.share().await?;
    }
    let mut events = follower.read(EVENTS_PER_POLL).await?;
    if events.is_empty() && !wait.is_zero() {
        tokio::select! {
            biased;
            cause = caller.logged_out(&chat.context) => return Err(cause.into()),
            later = follower.next(EVENTS_PER_POLL) => events = later?,
            () = tokio::time::sleep(wait) => (),
            () = chat.context.stopping.cancelled() => (),
        }
    }
    // Those from memory, from disk and a gap come in separate reads.
    while (1..EVENTS_PER_POLL).contains(&events.len())
        && let Ok(more) = follower.read(EVENTS_PER_POLL - events.len()).await
        && !more.is_empty()
    {
        events.extend(more);
    }
    follower.share().await?;
    let present = follower.room.live.lock().present();
    let record = follower.room.record();
    record.check(&follower.who, Action::Subscribe)?;
    follower.remember();
    Ok(respond(format!(
        r#"{{"events":{},"cursor":{},"present":{present},"gap":{},"resumed":{},"poll_interval":{}}}"#,
        record.viewer(&follower.who, zone).list(events.iter().map(AsRef::as_ref)),
        follower.place.position,
        events.iter().any(|event| event.kind == Kind::Gap),
        follower.has_resumed,
        chat.config.load().poll_interval.0.as_secs_f64(),
    )))
}

/// Stream: be present, and get events as they happen
///
/// It starts at the present, or after `Last-Event-ID` or `after`.
#[utoipa::path(get, path = "/api/v1/chat/rooms/{room}/stream", tag = "chat", params(("room" = String, Path), Session, Resume, Zone),
    responses((status = OK, body = View, content_type = "text/event-stream")))]
async fn stream_room(
    State(chat): Service,
    caller: Caller,
    Path(name): Path<String>,
    Query(Session { session }): Query<Session>,
    Query(resume): Query<Resume>,
    Query(zone): Query<Zone>,
    headers: HeaderMap,
) -> Result<Response, Problem> {
    let (start, zone) = (resume.position(&headers)?.map_or(Start::Present, Start::After), zone.get()?);
    let follower = Follower::new(&chat, caller.principal.clone(), &name, session, start)?;
    chat.context.settle().await;
    Ok(stream::respond(chat.context.clone(), caller, RoomStream { follower, zone, has_begun: false }))
}

struct RoomStream {
    follower: Follower,
    zone: Option<TimeZone>,
    has_begun: bool,
}

#[async_trait]
impl Source for RoomStream {
    async fn next(&mut self) -> Result<Events, String> {
        let mut out = Events::default();
        if !std::mem::replace(&mut self.has_begun, true) && !self.follower.has_resumed {
            out.mark(self.follower.place.position);
            return Ok(out);
        }
        let events = self.follower.next(EVENTS_PER_WRITE).await.map_err(|error| error.to_string())?;
        let viewer = self.follower.room.record().viewer(&self.follower.who, self.zone.clone());
        let mut json = String::new();
        for event in events {
            json.clear();
            event.write(&viewer, &mut json);
            out.push_json(event.position, &json);
        }
        Ok(out)
    }
}

/// List who is present, without being present
#[utoipa::path(get, path = "/api/v1/chat/rooms/{room}/presence", tag = "chat", params(("room" = String, Path)),
    responses((status = OK, body = List<Present>)))]
async fn list_present(State(chat): Service, caller: Caller, Path(name): Path<String>) -> Result<Response, Problem> {
    let present = chat.room(&caller.principal, Action::Subscribe, &name)?.live.lock().present();
    Ok(respond(format!(r#"{{"items":{present},"next":null}}"#)))
}

/// End a session's presence at once
#[utoipa::path(delete, path = "/api/v1/chat/rooms/{room}/presence", tag = "chat", params(("room" = String, Path), Session),
    responses((status = NO_CONTENT)))]
async fn leave_room(
    State(chat): Service,
    caller: Caller,
    Path(name): Path<String>,
    Query(Session { session }): Query<Session>,
) -> Result<StatusCode, Problem> {
    let room = chat.room(&caller.principal, Action::Subscribe, &name)?;
    room.live.lock().leave(caller.principal.user.id, &session);
    chat.sweep_room(&room);
    chat.tell_others(&room, &caller.principal, Doing::Leaving(session)).await;
    Ok(StatusCode::NO_CONTENT)
}

/// Say that the caller is typing
///
/// It is a heartbeat too. At most one event goes out in two seconds.
#[utoipa::path(post, path = "/api/v1/chat/rooms/{room}/typing", tag = "chat", params(("room" = String, Path), Session),
    responses((status = NO_CONTENT)))]
async fn announce_typing(
    State(chat): Service,
    caller: Caller,
    Path(name): Path<String>,
    Query(Session { session }): Query<Session>,
) -> Result<StatusCode, Problem> {
    chat.room(&caller.principal, Action::Publish, &name)?;
    let present = Follower::new(&chat, caller.principal, &name, session, Start::Present)?;
    chat.change_live(&present.room, |live| live.handle_typing(&present.who, clock::now()));
    chat.tell_others(&present.room, &present.who, Doing::Typing).await;
    Ok(StatusCode::NO_CONTENT)
}
