//! Reading topics: as JSON lines, server-sent events, plain text or a WebSocket, and by polling.

use super::error::NtfyError;
use super::message::{self, Event, Message};
use super::request::{self, Call, Fields, parse_priority};
use super::{cache, schedule, sql};
use crate::record::to_json;
use axum::body::Body;
use axum::extract::Request;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, BoxStream};
use futures_util::{SinkExt, StreamExt};
use hyper_util::rt::TokioIo;
use messaging_core::bus::{Log, TimelineReader};
use messaging_core::clock::{self, Millis};
use messaging_core::{Context, Error};
use std::sync::Arc;
use std::time::Duration;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message as Frame;
use tokio_tungstenite::tungstenite::handshake::server::create_response_with_body;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};

/// Under the 45 seconds that the apps count on.
const KEEPALIVE: Duration = Duration::from_secs(30);
const MESSAGES_PER_WRITE: usize = 256;
/// A client sends only pings.
const MAX_FRAME_BYTES: usize = 1024;

enum Since {
    Present,
    Latest,
    Id(String),
    Time(Millis),
}

fn since(fields: &Fields, is_poll: bool) -> Result<Since, NtfyError> {
    Ok(match fields.get(&["since", "si"]).unwrap_or(if is_poll { "all" } else { "none" }) {
        "all" => Since::Time(0),
        "none" => Since::Present,
        "latest" => Since::Latest,
        id if id.len() == message::ID_LENGTH && super::is_name(id) => Since::Id(id.into()),
        text => {
            let ago =
                || schedule::parse_duration(text).map(|span| clock::now().saturating_sub(clock::after(0, span)) / 1000);
            let seconds = text
                .parse::<i64>()
                .ok()
                .or_else(ago)
                .ok_or_else(|| NtfyError::new(40008, "invalid since parameter"))?;
            Since::Time(seconds.saturating_mul(1000))
        }
    })
}

#[derive(Default, PartialEq)]
struct Filter {
    id: String,
    message: String,
    title: String,
    tags: Vec<String>,
    priorities: Vec<u8>,
}

impl Filter {
    fn new(fields: &Fields) -> Result<Self, NtfyError> {
        let priorities =
            fields.list(request::PRIORITY).iter().map(|text| parse_priority(text)).collect::<Result<_, _>>()?;
        let [id, message, title] = [&["id"], request::MESSAGE, request::TITLE].map(|names| fields.text(names));
        Ok(Filter { id, message, title, tags: fields.list(request::TAGS), priorities })
    }

    fn admits(&self, json: &str) -> bool {
        let passes = |it: Message| {
            [(&self.id, &it.id), (&self.message, &it.message), (&self.title, &it.title)]
                .iter()
                .all(|(wanted, text)| wanted.is_empty() || wanted == text)
                && self.tags.iter().all(|tag| it.tags.contains(tag))
                && (self.priorities.is_empty()
                    || self.priorities.contains(&if it.priority == 0 { 3 } else { it.priority }))
                || it.event == Event::PollRequest
        };
        *self == Filter::default() || serde_json::from_str(json).is_ok_and(passes)
    }
}

struct Subscription {
    reader: TimelineReader,
    filter: Filter,
    is_poll: bool,
    /// The topics as the caller listed them.
    list: String,
    keepalive_at: tokio::time::Instant,
}

fn notice(event: Event, list: &str) -> String {
    let id = message::random_word::<{ message::ID_LENGTH }>();
    to_json(&Message { id, time: clock::now() / 1000, event, topic: list.into(), ..Message::default() })
}

impl Subscription {
    /// `None` at the end of a poll.
    async fn next(&mut self) -> Result<Option<Vec<String>>, Error> {
        let entries = match self.is_poll {
            true => self.reader.entries_at_hand(MESSAGES_PER_WRITE).await?,
            false => {
                match tokio::time::timeout_at(self.keepalive_at, self.reader.next_entries(MESSAGES_PER_WRITE)).await {
                    Ok(entries) if self.keepalive_at > tokio::time::Instant::now() => entries?,
                    late => {
                        self.keepalive_at = tokio::time::Instant::now() + KEEPALIVE;
                        let messages = late
                            .unwrap_or(Ok(Vec::new()))?
                            .into_iter()
                            .map(|entry| entry.json)
                            .filter(|json| self.filter.admits(json));
                        return Ok(Some(messages.chain([notice(Event::Keepalive, &self.list)]).collect()));
                    }
                }
            }
        };
        let is_end = entries.is_empty();
        Ok((!is_end)
            .then(|| entries.into_iter().map(|entry| entry.json).filter(|json| self.filter.admits(json)).collect()))
    }
}

/// Batches of messages in JSON.
type Batches = BoxStream<'static, Result<Vec<String>, Error>>;

async fn open(call: &mut Call, list: &str) -> Result<Batches, NtfyError> {
    let (names, context, is_poll) =
        (call.readable(list)?, call.service.context.clone(), call.fields.is_set(&["poll", "po"]));
    let (since, filter) = (since(&call.fields, is_poll)?, Filter::new(&call.fields)?);
    let caller = call.caller.take().ok_or_else(NtfyError::forbidden)?;
    let (after, not_before) = match &since {
        Since::Present | Since::Latest => (None, 0),
        Since::Time(time) => (Some(0), *time),
        Since::Id(id) => (Some(sql::position_of(&mut context.store.read().await?, id).await?.unwrap_or_default()), 0),
    };
    let reader = cache::follow(&context, caller.principal.clone(), names.clone(), after, not_before).await?;
    let (mut first, mut scheduled) = (Vec::new(), Vec::new());
    for name in &names {
        match since {
            Since::Latest => {
                first.extend(sql::latest(&mut context.store.read().await?, name, reader.position()).await?)
            }
            Since::Id(_) | Since::Time(_) if call.fields.is_set(&["scheduled", "sched"]) => {
                scheduled.extend(sql::scheduled(&mut context.store.read().await?, name).await?);
            }
            _ => (),
        }
    }
    let [mut first, mut last] = [first, scheduled].map(|mut rows| {
        rows.sort();
        Vec::from_iter(rows.into_iter().map(|(_, json)| json).filter(|json| filter.admits(json)))
    });
    if !is_poll {
        first.insert(0, notice(Event::Open, list));
        first.append(&mut last);
    }
    let subscription = Subscription {
        reader,
        filter,
        is_poll,
        list: list.into(),
        keepalive_at: tokio::time::Instant::now() + KEEPALIVE,
    };
    let rest = stream::try_unfold(subscription, async |mut it| Ok(it.next().await?.map(|batch| (batch, it))));
    let ended = async move {
        // A poll that is cut short must not look whole, so it is left to finish.
        if is_poll {
            std::future::pending().await
        } else {
            context.stopping.run_until_cancelled(caller.logged_out(&context)).await
        }
    };
    Ok(stream::iter([Ok(first)]).chain(rest).chain(stream::iter([Ok(last)])).take_until(ended).boxed())
}

pub async fn serve(mut call: Call, list: &str, format: &str) -> Result<Response, NtfyError> {
    let batches = open(&mut call, list).await?;
    let (media_type, write): (_, fn(&mut String, &str)) = match format {
        "json" => ("application/x-ndjson; charset=utf-8", |out, json| out.extend([json, "\n"])),
        "sse" => ("text/event-stream; charset=utf-8", write_event),
        "raw" => ("text/plain; charset=utf-8", write_text),
        _ => return upgrade(&call.service.context, Request::from_parts(call.parts, Body::empty()), batches),
    };
    let chunks = batches.map(move |batch| {
        let mut out = String::new();
        batch?.iter().for_each(|json| write(&mut out, json));
        Ok::<_, Error>(out)
    });
    // Without the last, nginx holds messages back.
    let headers = [
        (header::CONTENT_TYPE, media_type),
        (header::CACHE_CONTROL, "no-store"),
        (header::HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    Ok((headers, Body::from_stream(chunks)).into_response())
}

/// What is not a message has a name, so that a browser's `onmessage` does not get it.
fn write_event(out: &mut String, json: &str) {
    // The field comes before any that holds a user's text.
    let event = json.split_once(r#""event":""#).and_then(|(_, rest)| rest.split('"').next()).unwrap_or_default();
    if !event.starts_with("message") {
        out.extend(["event: ", event, "\n"]);
    }
    out.extend(["data: ", json, "\n\n"]);
}

fn write_text(out: &mut String, json: &str) {
    let message = serde_json::from_str::<Message>(json).ok().filter(|message| message.event == Event::Message);
    out.extend([&message.unwrap_or_default().message.replace('\n', " "), "\n"]);
}

fn upgrade(context: &Arc<Context>, request: Request, mut batches: Batches) -> Result<Response, NtfyError> {
    let response = create_response_with_body(&request, Body::empty);
    let response = response.map_err(|_| NtfyError::invalid(40016, "client not using the websocket protocol"))?;
    let limit = Some(MAX_FRAME_BYTES);
    let config = WebSocketConfig::default()
        .read_buffer_size(MAX_FRAME_BYTES)
        .write_buffer_size(16 << 10)
        .max_frame_size(limit)
        .max_message_size(limit);
    let upgrade = hyper::upgrade::on(request);
    context.tasks.spawn(async move {
        let mut socket =
            WebSocketStream::from_raw_socket(TokioIo::new(upgrade.await.ok()?), Role::Server, Some(config)).await;
        loop {
            tokio::select! {
                batch = batches.next() => {
                    let Some(Ok(batch)) = batch else { return socket.close(None).await.ok() };
                    socket.send_all(&mut stream::iter(batch).map(|json| Ok(Frame::text(json)))).await.ok()?;
                }
                // Reading answers pings, and finds the end.
                frame = socket.next() => drop(frame?.ok()?),
            }
        }
    });
    Ok(response)
}
