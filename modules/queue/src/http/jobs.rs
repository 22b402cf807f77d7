//! Sending, taking and settling, which are the same for queues and mailboxes.

use super::queues::{self, Count};
use super::views::{self, JobView, QueueView};
use super::{Routes, Service, check_batch, wait_time};
use crate::QueueService;
use crate::address::{Address, Kind};
use crate::job::{self, Content, Job, NewJob, Receipt};
use crate::keeper::{Failure, Lease, Queues, Sent, Take};
use crate::settings::{MAX_DURATION, MAX_LEASE, milliseconds};
use axum::Json;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use messaging_core::auth::Principal;
use messaging_core::bus::properties::Property;
use messaging_core::bus::{Message, Qos};
use messaging_core::http::{Body, Caller, JsonBody, List, Paging, Path, Problem, Query, parse_json_around, present};
use messaging_core::{Error, Refusal};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use std::collections::BTreeMap;
use std::sync::Arc;
use tokio::time::Instant;
use utoipa::ToSchema;
use utoipa_axum::routes;

const MAX_ERROR_BYTES: usize = 512;

/// Declares the routes for one kind. Their paths have to be literals.
macro_rules! job_routes {
    ($module:ident, $kind:expr, $tag:literal, $own:literal, $all:literal, $take:literal, $ack:literal, $release:literal, $extend:literal) => {
        pub mod $module {
            use super::*;

            pub fn routes() -> Routes {
                let routes = Routes::new().routes(routes!(show)).routes(routes!(send, peek, purge)).routes(routes!(take));
                routes.routes(routes!(ack)).routes(routes!(release)).routes(routes!(extend))
            }

            /// Show its depth and settings
            #[utoipa::path(get, path = $own, tag = $tag, operation_id = concat!("show_", stringify!($module)),
                params(("name" = String, Path)), responses((status = OK, body = QueueView)))]
            async fn show(State(service): Service, caller: Caller, Path(name): Path<String>) -> Result<Json<QueueView>, Problem> {
                queues::show(&service, caller, Address::new($kind, &name)?).await
            }

            /// Send one, or a list of up to 1,000
            ///
            /// A list is added whole or not at all, and answered with a list.
            #[utoipa::path(post, path = $all, tag = $tag, operation_id = concat!("send_to_", stringify!($module)),
                params(("name" = String, Path)), request_body = OneOrMany, responses((status = CREATED, body = SentOneOrMany)))]
            async fn send(State(service): Service, caller: Caller, Path(name): Path<String>, Body(body): Body) -> Result<Response, Problem> {
                super::send(&service, caller, Address::new($kind, &name)?, body).await
            }

            /// Look without taking
            #[utoipa::path(get, path = $all, tag = $tag, operation_id = concat!("peek_at_", stringify!($module)),
                params(("name" = String, Path), Paging), responses((status = OK, body = List<JobView>)))]
            async fn peek(State(service): Service, caller: Caller, Path(name): Path<String>, Query(paging): Query<Paging>) -> Result<Response, Problem> {
                super::peek(&service, caller, Address::new($kind, &name)?, paging).await
            }

            /// Delete all that it holds
            #[utoipa::path(delete, path = $all, tag = $tag, operation_id = concat!("purge_", stringify!($module)),
                params(("name" = String, Path)), responses((status = OK, body = Count)))]
            async fn purge(State(service): Service, caller: Caller, Path(name): Path<String>) -> Result<Json<Count>, Problem> {
                queues::purge(&service, caller, Address::new($kind, &name)?).await
            }

            /// Take with a lease
            #[utoipa::path(post, path = $take, tag = $tag, operation_id = concat!("take_from_", stringify!($module)),
                params(("name" = String, Path)), request_body = TakeFields, responses((status = OK, body = List<JobView>)))]
            async fn take(State(service): Service, caller: Caller, Path(name): Path<String>, body: JsonBody<TakeFields>) -> Result<Response, Problem> {
                super::take(&service, caller, Address::new($kind, &name)?, body).await
            }

            job_routes!(@settle ack, Ack, $kind, $tag, $ack, $module, "Acknowledge: they are done");
            job_routes!(@settle release, Release, $kind, $tag, $release, $module, "Give them back for another attempt");
            job_routes!(@settle extend, Extend, $kind, $tag, $extend, $module, "Renew their leases");
        }
    };
    (@settle $name:ident, $fields:ident, $kind:expr, $tag:literal, $path:literal, $module:ident, $summary:literal) => {
        #[utoipa::path(post, path = $path, tag = $tag, summary = $summary,
            description = "If one receipt is stale, nothing changes, and the answer is 409 and names it.",
            operation_id = concat!(stringify!($name), "_in_", stringify!($module)),
            params(("name" = String, Path)), request_body = $fields, responses((status = OK, body = Count)))]
        async fn $name(State(service): Service, caller: Caller, Path(name): Path<String>, body: JsonBody<$fields>) -> Result<Json<Count>, Problem> {
            settle(&service, caller, Address::new($kind, &name)?, body.value.read()?, &body.raw).await
        }
    };
}

job_routes!(
    queue,
    Kind::Queue,
    "queues",
    "/api/v1/queues/{name}",
    "/api/v1/queues/{name}/jobs",
    "/api/v1/queues/{name}/take",
    "/api/v1/queues/{name}/ack",
    "/api/v1/queues/{name}/release",
    "/api/v1/queues/{name}/extend"
);
job_routes!(
    mailbox,
    Kind::Mailbox,
    "mailboxes",
    "/api/v1/mailboxes/{name}",
    "/api/v1/mailboxes/{name}/messages",
    "/api/v1/mailboxes/{name}/take",
    "/api/v1/mailboxes/{name}/ack",
    "/api/v1/mailboxes/{name}/release",
    "/api/v1/mailboxes/{name}/extend"
);

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = NewJob)]
struct JobFields<'a> {
    /// A string, or any other JSON value.
    #[serde(borrow, default, deserialize_with = "present")]
    #[schema(value_type = Option<serde_json::Value>)]
    body: Option<&'a RawValue>,
    /// In place of `body`, for bytes.
    body_base64: Option<String>,
    /// Seconds before it can be taken.
    delay: Option<f64>,
    /// Jobs of one group are taken in order, by one worker at a time.
    group: Option<String>,
    /// A second job with this key is not added.
    idempotency_key: Option<String>,
    #[serde(default)]
    attributes: BTreeMap<String, String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "it only describes the request; an untagged enum would lose the cause of an error")]
enum OneOrMany<'a> {
    #[serde(borrow)]
    One(JobFields<'a>),
    Many(Vec<JobFields<'a>>),
}

impl JobFields<'_> {
    fn read(self, sender: &Principal) -> Result<NewJob, Refusal> {
        job::check_key("group", self.group.as_deref())?;
        job::check_key("idempotency_key", self.idempotency_key.as_deref())?;
        let delay = self.delay.map(|seconds| milliseconds("delay", seconds, 0, MAX_DURATION)).transpose()?;
        let (mut is_json, mut properties) = (false, Vec::new());
        let decoded: Vec<u8>;
        let payload = match (self.body.map(RawValue::get), self.body_base64) {
            (Some(json), None) if !json.starts_with('"') => {
                is_json = true;
                json.as_bytes()
            }
            (Some(text), None) if !text.contains('\\') => &text.as_bytes()[1..text.len() - 1],
            (Some(text), None) => {
                decoded = serde_json::from_str::<String>(text)
                    .map_err(|error| Refusal::invalid(format!("`body`: {error}")))?
                    .into();
                &decoded
            }
            (None, Some(encoded)) => {
                decoded =
                    STANDARD.decode(encoded).map_err(|error| Refusal::invalid(format!("`body_base64`: {error}")))?;
                &decoded[..]
            }
            _ => return Err(Refusal::invalid("a job needs either `body` or `body_base64`")),
        };
        self.attributes.iter().try_for_each(|(name, value)| Property::User(name, value).encode(&mut properties))?;
        let mut content = Content::new(
            Some(sender),
            Message { properties: &properties, ..Message::new("", payload, Qos::AtLeastOnce) },
        );
        content.details.is_json = is_json;
        Ok(NewJob { content, delay, group: self.group, key: self.idempotency_key })
    }
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum SentOneOrMany<'a> {
    One {
        id: i64,
        /// An earlier job had the same idempotency key, and nothing was added.
        duplicate: bool,
        #[serde(skip_serializing_if = "Option::is_none")]
        #[schema(value_type = Option<serde_json::Value>)]
        body: Option<&'a RawValue>,
    },
    Many(List<Sent>),
}

async fn send(service: &QueueService, caller: Caller, address: Address, body: Vec<u8>) -> Result<Response, Problem> {
    let is_list = body.iter().find(|byte| matches!(byte, b'[' | b'{')) == Some(&b'[');
    let fields: Vec<JobFields<'_>> =
        if is_list { parse_json_around(&body, Some("body"))? } else { vec![parse_json_around(&body, Some("body"))?] };
    check_batch("the number of jobs", fields.len())?;
    let (echo, who) = (fields[0].body, caller.principal.clone());
    let read = |(index, fields): (usize, JobFields<'_>)| {
        fields
            .read(&who)
            .map_err(|refusal| if is_list { Refusal::invalid(format!("job {index}: {refusal}")) } else { refusal })
    };
    let jobs = fields.into_iter().enumerate().map(read).collect::<Result<Vec<_>, _>>()?;
    let sent = service.context.store.write_once_with(
        caller.idempotency_key(&body),
        body.len(),
        |queues: &mut Queues, unit| Box::pin(async move { queues.send(unit, Some(&who), &address, jobs).await }),
    );
    let sent = sent.await?;
    let answer = if is_list {
        SentOneOrMany::Many(List::whole(sent))
    } else {
        SentOneOrMany::One { id: sent[0].id, duplicate: sent[0].duplicate, body: echo }
    };
    Ok((StatusCode::CREATED, Json(answer)).into_response())
}

fn to_json(service: &QueueService, jobs: &[Job], looked_at: Option<Kind>, next: Option<i64>) -> String {
    let senders = views::senders(service, jobs);
    let items = jobs.iter().map(|job| JobView::new(job, &senders, looked_at)).collect();
    serde_json::to_string(&List { items, next: next.map(|position| position.to_string()) }).unwrap_or_default()
}

fn respond(json: String) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], json).into_response()
}

pub async fn peek(
    service: &QueueService,
    caller: Caller,
    address: Address,
    paging: Paging,
) -> Result<Response, Problem> {
    let page = service.read(&caller.principal, &address, paging.after()?, paging.limit()?).await?;
    Ok(respond(to_json(service, &page.jobs, Some(address.kind), page.next)))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct TakeFields {
    /// How many at most, up to 1,000. 1 by default.
    max: Option<usize>,
    /// Seconds to wait for the first, up to 300. 0 by default.
    wait: Option<f64>,
    /// Seconds that they are this worker's. The queue's own by default.
    lease: Option<f64>,
}

fn lease_time(seconds: Option<f64>) -> Result<Option<i64>, Refusal> {
    seconds.map(|seconds| milliseconds("lease", seconds, 1, MAX_LEASE)).transpose()
}

async fn take(
    service: &Arc<QueueService>,
    caller: Caller,
    address: Address,
    body: JsonBody<TakeFields>,
) -> Result<Response, Problem> {
    let (max, wait) = (check_batch("`max`", body.value.max.unwrap_or(1))?, wait_time(body.value.wait)?);
    let take = Take::new(caller.principal.clone(), max, Lease::For(lease_time(body.value.lease)?));
    if caller.idempotency_key(&body.raw).is_none() {
        return Ok(respond(to_json(service, &service.take(address, take, wait).await?, None, None)));
    }
    // The key has to be committed with the lease, so this waits without leasing and then tries.
    let deadline = Instant::now() + wait;
    loop {
        let (shared, attempt, at) = (service.clone(), take.clone(), address.clone());
        let taken =
            service.context.store.write_once_with(caller.idempotency_key(&body.raw), 0, |queues: &mut Queues, unit| {
                Box::pin(async move {
                    match queues.take_or_wait(unit, &at, attempt, None).await? {
                        jobs if jobs.is_empty() => Err(nothing_to_take().into()),
                        jobs => Ok(to_json(&shared, &jobs, None, None)),
                    }
                })
            });
        match (taken.await, deadline.saturating_duration_since(Instant::now())) {
            (Err(Error::Refused(refusal)), left) if refusal == nothing_to_take() => {
                if left.is_zero() || service.context.stopping.is_cancelled() {
                    return Ok(respond(to_json(service, &[], None, None)));
                }
                service.take(address.clone(), Take { max: 0, ..take.clone() }, left).await?;
            }
            (taken, _) => return Ok(respond(taken?)),
        }
    }
}

/// A refusal leaves the key unused.
fn nothing_to_take() -> Refusal {
    Refusal::not_found("there is nothing to take")
}

enum Settlement {
    Ack,
    Release { delay: Option<i64>, error: Option<String> },
    Extend(Option<i64>),
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Ack {
    receipts: Vec<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Release {
    receipts: Vec<String>,
    /// Seconds before the next attempt. The queue's backoff by default.
    delay: Option<f64>,
    /// What went wrong, up to 512 bytes. A job that dies now keeps it.
    error: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Extend {
    receipts: Vec<String>,
    /// Seconds from now. The queue's own by default.
    lease: Option<f64>,
}

type Settle = (Vec<String>, Settlement);

impl Ack {
    fn read(self) -> Result<Settle, Refusal> {
        Ok((self.receipts, Settlement::Ack))
    }
}

impl Release {
    fn read(self) -> Result<Settle, Refusal> {
        let delay = self.delay.map(|seconds| milliseconds("delay", seconds, 0, MAX_DURATION)).transpose()?;
        // A long stack trace must not keep a job from being released.
        let error = self.error.map(|text| text[..text.floor_char_boundary(MAX_ERROR_BYTES)].replace('\0', " "));
        Ok((self.receipts, Settlement::Release { delay, error }))
    }
}

impl Extend {
    fn read(self) -> Result<Settle, Refusal> {
        Ok((self.receipts, Settlement::Extend(lease_time(self.lease)?)))
    }
}

async fn settle(
    service: &QueueService,
    caller: Caller,
    address: Address,
    (receipts, how): Settle,
    body: &[u8],
) -> Result<Json<Count>, Problem> {
    check_batch("the number of receipts", receipts.len().max(1))?;
    let receipts = receipts.iter().map(|text| text.parse()).collect::<Result<Vec<Receipt>, _>>()?;
    let settled =
        service.context.store.write_once_with(caller.idempotency_key(body), body.len(), |queues: &mut Queues, unit| {
            Box::pin(async move {
                let (shelf, heads) = queues.leased(unit, &caller.principal, &address, &receipts).await?;
                let count = heads.len() as i64;
                match how {
                    Settlement::Ack => queues.acknowledge(unit, shelf, &heads).await?,
                    Settlement::Extend(time) => queues.extend(unit, shelf, &heads, time).await?,
                    Settlement::Release { delay, error } => {
                        queues.fail(unit, shelf, heads, Failure::Released { delay, error: error.as_deref() }).await?;
                    }
                }
                Ok(Count { count })
            })
        });
    Ok(Json(settled.await?))
}
