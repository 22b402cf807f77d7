//! `GET /subscribe`: live messages as server-sent events.

use super::stream::{self, Events, Source};
use super::{Caller, Problem, Query};
use crate::auth::Principal;
use crate::bus::properties::{self, Property};
use crate::bus::{Allowance, Envelope, Matched, Message, Options, Qos, Reservation, Routes, Subscriber};
use crate::{Context, retained};
use async_trait::async_trait;
use axum::extract::State;
use axum::response::Response;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures_util::future::OptionFuture;
use parking_lot::Mutex;
use serde::Serialize;
use std::borrow::Cow;
use std::collections::VecDeque;
use std::sync::Arc;
use tokio::sync::{Notify, watch};
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

const MAX_FILTERS: usize = 100;
const WRITE_BYTES: usize = 64 << 10;

pub(super) fn routes() -> OpenApiRouter<Arc<Context>> {
    OpenApiRouter::new().routes(routes!(subscribe))
}

/// Bytes in JSON: as text if they are UTF-8, or else in Base64.
pub struct Payload<'a> {
    pub text: Option<Cow<'a, str>>,
    pub base64: Option<String>,
}

impl<'a> Payload<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        let text = str::from_utf8(bytes).ok().map(Cow::Borrowed);
        Payload { base64: text.is_none().then(|| STANDARD.encode(bytes)), text }
    }
}

#[derive(Serialize, ToSchema)]
pub(super) struct Delivery<'a> {
    pub topic: &'a str,
    /// The payload, if it is UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    payload: Option<Cow<'a, str>>,
    /// The payload, if it is not.
    #[serde(skip_serializing_if = "Option::is_none")]
    payload_base64: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    content_type: Option<&'a str>,
    /// True for a stored last value, absent for a live message.
    #[serde(skip_serializing_if = "Option::is_none")]
    retained: Option<bool>,
}

impl<'a> Delivery<'a> {
    pub fn new(message: Message<'a>, retained: bool) -> Self {
        let Payload { text: payload, base64: payload_base64 } = Payload::new(message.payload);
        let content_type = properties::decode(message.properties).find_map(|property| match property {
            Property::ContentType(name) => Some(name),
            _ => None,
        });
        Delivery { topic: message.topic, payload, payload_base64, content_type, retained: retained.then_some(true) }
    }
}

/// A `+` typed into a URL arrives as a space, and no real level is one space.
pub(super) fn filter_from_query(text: &str) -> String {
    Vec::from_iter(text.split('/').map(|level| if level == " " { "+" } else { level })).join("/")
}

/// Stream live messages
///
/// Each event's data is one message. An event named `dropped` counts QoS 0 messages that a slow reader missed,
/// and one named `error` says why the stream ends.
#[utoipa::path(get, path = "/api/v1/subscribe", tag = "bus",
    params(
        ("filter" = Vec<String>, Query, description = "A topic filter; write `#` as `%23`. Up to 100 of them."),
        ("retained" = Option<bool>, Query, description = "Start with the retained messages that match."),
        ("access_token" = Option<String>, Query, description = "A token, for clients that can set no header."),
    ),
    responses((status = OK, body = Delivery, content_type = "text/event-stream")))]
async fn subscribe(
    State(context): State<Arc<Context>>,
    caller: Caller,
    Query(query): Query<Vec<(String, String)>>,
) -> Result<Response, Problem> {
    let (mut filters, mut with_retained) = (Vec::new(), false);
    for (name, value) in query {
        match name.as_str() {
            "filter" => filters.push(filter_from_query(&value)),
            "retained" => with_retained = value.parse().map_err(|_| Problem::invalid("`retained` is true or false"))?,
            _ => (),
        }
    }
    if !(1..=MAX_FILTERS).contains(&filters.len()) {
        return Err(Problem::invalid(format!("give 1 to {MAX_FILTERS} filters, as in ?filter=sensors/%23")));
    }
    filters.iter().try_for_each(|filter| Routes::check_subscribe(&caller.principal, filter))?;
    let mut room = Reservation::new(&context);
    filters.iter().try_for_each(|filter| room.add(filter, false))?;

    let allowance = Allowance::new(context.budget.clone());
    let queue = Queue { messages: VecDeque::new(), bytes: 0, allowance, dropped: 0, overflowed: false };
    let inbox = Arc::new(Inbox { reader: caller.principal.clone(), queue: Mutex::new(queue), arrived: Notify::new() });
    let key = context.bus.new_key();
    filters.iter().for_each(|filter| context.bus.subscribe(filter, key, Options::default(), inbox.clone()));
    let replays = filters.iter().filter(|_| with_retained).map(|filter| (filter.clone(), String::new())).collect();
    let recoveries = context.cluster.as_ref().map(|_| context.store.recoveries());
    let subscription = Subscription { context: context.clone(), key, filters, replays, inbox, recoveries };
    context.settle().await;
    Ok(stream::respond(context, caller, subscription))
}

struct Inbox {
    reader: Arc<Principal>,
    queue: Mutex<Queue>,
    arrived: Notify,
}

struct Queue {
    messages: VecDeque<Envelope>,
    bytes: usize,
    allowance: Allowance,
    dropped: u64,
    /// A message that was acknowledged to its sender found no room.
    overflowed: bool,
}

impl Subscriber for Inbox {
    fn principal(&self) -> Option<&Principal> {
        Some(&self.reader)
    }

    fn deliver(&self, messages: &[Message<'_>], _matched: &Matched) {
        let queue = &mut *self.queue.lock();
        for message in messages {
            if !queue.overflowed && queue.allowance.admits(queue.bytes) {
                let message = Envelope::new(*message, None);
                queue.bytes += message.size();
                queue.messages.push_back(message);
            } else if message.qos == Qos::AtMostOnce {
                queue.dropped += 1;
            } else if !std::mem::replace(&mut queue.overflowed, true) {
                tracing::warn!(user = ?self.reader.user.name, "an HTTP subscriber reads too slowly and is cut off");
            }
        }
        self.arrived.notify_one();
    }
}

struct Subscription {
    context: Arc<Context>,
    key: i64,
    filters: Vec<String>,
    /// Filters whose retained messages are still to be sent, and from which topic on. Live ones wait for them.
    replays: VecDeque<(String, String)>,
    inbox: Arc<Inbox>,
    /// A node that joins its cluster again has missed what the others stored meanwhile.
    recoveries: Option<watch::Receiver<u64>>,
}

#[async_trait]
impl Source for Subscription {
    async fn next(&mut self) -> Result<Events, String> {
        let mut events = Events::default();
        while events.bytes() == 0 {
            match self.replays.pop_front() {
                Some((filter, from)) => self.replay(filter, from, &mut events).await?,
                None if self.take_live(&mut events)? => (),
                None => tokio::select! {
                () = self.inbox.arrived.notified() => (),
                Some(_) = OptionFuture::from(self.recoveries.as_mut().map(watch::Receiver::changed)) => {
                return Err("this node was out of the cluster, and may have missed messages".into());
                }
                },
            }
        }
        Ok(events)
    }
}

impl Subscription {
    async fn replay(&mut self, filter: String, from: String, events: &mut Events) -> Result<(), String> {
        let page = retained::read(&self.context.store, self.inbox.reader.clone(), filter.clone(), from).await;
        let page = page.map_err(|error| error.to_string())?;
        page.messages.iter().for_each(|message| events.push(None, None, &Delivery::new(message.view(), true)));
        if let Some(from) = page.next {
            self.replays.push_front((filter, from));
        }
        Ok(())
    }

    /// Returns whether there was anything.
    fn take_live(&self, events: &mut Events) -> Result<bool, String> {
        let (mut taken, mut queue) = (Vec::new(), self.inbox.queue.lock());
        let floor = queue.bytes.saturating_sub(WRITE_BYTES);
        while let Some(message) = (queue.bytes > floor).then(|| queue.messages.pop_front()).flatten() {
            queue.bytes -= message.size();
            taken.push(message);
        }
        let (left, overflowed, dropped) = (queue.bytes, queue.overflowed, std::mem::take(&mut queue.dropped));
        queue.allowance.shrink_to(left);
        if taken.is_empty() {
            queue.messages = VecDeque::new();
        }
        drop(queue);
        if overflowed && taken.is_empty() {
            return Err("the reader fell further behind than `limits.reader_buffer` allows".into());
        }
        taken.iter().for_each(|message| events.push(None, None, &Delivery::new(message.view(), false)));
        if dropped > 0 {
            events.push(Some("dropped"), None, &serde_json::json!({"dropped": dropped}));
        }
        Ok(events.bytes() > 0)
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.filters.iter().for_each(|filter| self.context.bus.unsubscribe(filter, self.key));
    }
}
