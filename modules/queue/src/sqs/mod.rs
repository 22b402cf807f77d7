//! Amazon SQS's JSON protocol, on a listener of its own.

mod attributes;
mod credentials;
mod error;
mod message_attributes;
mod move_tasks;
mod queues;
mod receiving;
mod sending;
pub mod signature;

pub use credentials::{Credentials, new_credentials};
pub use message_attributes::SqsDetails;
pub use move_tasks::MoveTasks;

use crate::QueueService;
use crate::address::{Address, Kind};
use crate::keeper::Queues;
use crate::settings::Settings;
use axum::extract::{Request, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Router};
use error::{Name, Result, SqsError};
use messaging_core::Error;
use messaging_core::auth::Principal;
use messaging_core::http::Connection;
use messaging_core::store::Unit;
use percent_encoding::{percent_decode_str, utf8_percent_encode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::pin::Pin;
use std::sync::Arc;

const ACCOUNT: &str = "000000000000";
const CONTENT_TYPE: &str = "application/x-amz-json-1.0";
/// A mebibyte of message takes up to six as escaped JSON.
const MAX_REQUEST_BYTES: usize = 8 << 20;
const MAX_BATCH: usize = 10;

pub fn router(service: Arc<QueueService>) -> Router {
    Router::new().fallback(handle).with_state(service)
}

/// One request, from a caller who is known.
struct Call {
    service: Arc<QueueService>,
    who: Arc<Principal>,
    /// What queue URLs start with.
    base: String,
    region: String,
}

async fn handle(
    State(service): State<Arc<QueueService>>,
    Extension(connection): Extension<Connection>,
    request: Request,
) -> Response {
    match answer(service, connection, request).await {
        Ok(body) => ([(header::CONTENT_TYPE, CONTENT_TYPE)], body).into_response(),
        Err(error) => error.into_response(),
    }
}

async fn answer(service: Arc<QueueService>, connection: Connection, request: Request) -> Result<Vec<u8>> {
    let (parts, body) = request.into_parts();
    let text = |name| parts.headers.get(name).and_then(|value: &axum::http::HeaderValue| value.to_str().ok());
    let Some(action) = text("x-amz-target").and_then(|target| target.strip_prefix("AmazonSQS.")) else {
        let cause = "this listener speaks only SQS's JSON protocol; a client that speaks the older Query protocol needs an update";
        return Err(Name::InvalidAction.because(cause));
    };
    let claim = signature::Claim::read(&service, &parts, &connection.peer)?;
    let body =
        connection.read_body(body, ("the limit of SQS requests", MAX_REQUEST_BYTES)).await.map_err(|problem| {
            if problem.status == 429 { Name::ServiceUnavailable } else { Name::InvalidParameterValue }
                .because(problem.detail)
        })?;
    let (who, region) = claim.verify(&parts, &body, &connection.peer)?;
    let scheme = if text("x-forwarded-proto") == Some("https") { "https" } else { "http" };
    let base = format!("{scheme}://{}/{ACCOUNT}/", text("host").unwrap_or("localhost"));
    let call = Call { service, who: Arc::new(who), base, region };

    macro_rules! dispatch {
        ($($name:literal => $handler:path,)+) => {
            match action {
                $($name => Ok(serde_json::to_vec(&$handler(call, parse(&body)?).await?).unwrap_or_default()),)+
                "AddPermission" | "RemovePermission" => Err(Name::UnsupportedOperation.because("rights come from roles")),
                other => Err(Name::InvalidAction.because(format!("there is no action {other:?}"))),
            }
        };
    }
    dispatch! {
        "SendMessage" => sending::send,
        "SendMessageBatch" => sending::send_batch,
        "ReceiveMessage" => receiving::receive,
        "DeleteMessage" => receiving::delete,
        "DeleteMessageBatch" => receiving::delete_batch,
        "ChangeMessageVisibility" => receiving::change_visibility,
        "ChangeMessageVisibilityBatch" => receiving::change_visibility_batch,
        "CreateQueue" => queues::create,
        "DeleteQueue" => queues::delete,
        "PurgeQueue" => queues::purge,
        "ListQueues" => queues::list,
        "ListDeadLetterSourceQueues" => queues::list_sources,
        "GetQueueUrl" => queues::get_url,
        "GetQueueAttributes" => queues::get_attributes,
        "SetQueueAttributes" => queues::set_attributes,
        "ListQueueTags" => queues::list_tags,
        "TagQueue" => queues::change_tags,
        "UntagQueue" => queues::change_tags,
        "StartMessageMoveTask" => move_tasks::start,
        "ListMessageMoveTasks" => move_tasks::list,
        "CancelMessageMoveTask" => move_tasks::cancel,
    }
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    messaging_core::http::check_json_size(body, None)?;
    serde_json::from_slice(if body.is_empty() { b"{}" } else { body }).map_err(|error| {
        let cause = error.to_string();
        if cause.starts_with("missing field") { Name::MissingParameter } else { Name::InvalidParameterValue }
            .because(cause)
    })
}

/// A request's `QueueUrl`. Only its last segment counts, so it may be a bare name, or have another host.
#[derive(Deserialize)]
struct QueueUrl(String);

impl QueueUrl {
    fn address(&self) -> Result<Address> {
        let name = self.0.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
        queue_named(&percent_decode_str(name).decode_utf8_lossy())
    }
}

fn queue_named(name: &str) -> Result<Address> {
    Address::new(Kind::Queue, name).map_err(|refusal| Name::QueueDoesNotExist.because(refusal.reason))
}

/// The queue that an ARN ends in.
fn queue_of_arn(arn: &str) -> Option<Address> {
    let (_, name) = arn.rsplit_once(':').filter(|_| arn.starts_with("arn:"))?;
    Address::new(Kind::Queue, name).ok()
}

fn is_fifo(address: &Address) -> bool {
    address.name().ends_with(".fifo")
}

/// Checks a number that the request may have left out.
fn in_range(name: &str, value: Option<i64>, range: std::ops::RangeInclusive<i64>) -> Result<Option<i64>> {
    match value.filter(|value| !range.contains(value)) {
        Some(value) => Err(Name::InvalidParameterValue.because(format!(
            "{name} is {value}, and must be from {} to {}",
            range.start(),
            range.end()
        ))),
        None => Ok(value),
    }
}

/// Whether it is 1 to 80 letters, digits, hyphens and underscores.
fn is_identifier(text: &str) -> bool {
    (1..=80).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_'))
}

type SqsWork<'a, T> = Pin<Box<dyn Future<Output = Result<T>> + Send + 'a>>;

impl Call {
    fn url(&self, address: &Address) -> String {
        format!("{}{}", self.base, utf8_percent_encode(address.name(), signature::RESERVED))
    }

    fn arn(&self, name: &str) -> String {
        format!("arn:aws:sqs:{}:{ACCOUNT}:{name}", self.region)
    }

    /// The settings of a queue on which the caller has this right.
    fn settings(&self, address: &Address, action: messaging_core::auth::Action) -> Result<Arc<Settings>> {
        self.who.check(action, address.topic())?;
        Ok(self.service.settings.get(address).ok_or_else(|| address.missing())?.clone())
    }

    /// Runs a unit that may end in one of SQS's errors.
    async fn write<T: Send + 'static>(
        self,
        bytes: usize,
        work: impl for<'a> FnOnce(&'a Call, &'a mut Queues, &'a mut Unit) -> SqsWork<'a, T> + Send + 'static,
    ) -> Result<T> {
        let service = self.service.clone();
        service.context.store.room().await;
        let unit = service.write(bytes, |queues, unit| {
            Box::pin(async move {
                match work(&self, queues, unit).await {
                    Err(SqsError::Store(error)) => Err(Error::Store(error)),
                    outcome => Ok(outcome),
                }
            })
        });
        unit.await?
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Batch<T> {
    queue_url: QueueUrl,
    #[serde(default = "Vec::new")]
    entries: Vec<WithId<T>>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct WithId<T> {
    id: String,
    #[serde(flatten)]
    entry: T,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct BatchResult<T> {
    successful: Vec<WithId<T>>,
    failed: Vec<Value>,
}

impl<T> Batch<T> {
    /// The queue, and the entries' ids apart from the entries.
    fn split(self) -> Result<(Address, Vec<String>, Vec<T>)> {
        let (ids, entries): (Vec<_>, Vec<_>) = self.entries.into_iter().map(|it| (it.id, it.entry)).unzip();
        if ids.is_empty() {
            return Err(Name::EmptyBatchRequest.because("a batch needs at least one entry"));
        } else if ids.len() > MAX_BATCH {
            return Err(Name::TooManyEntriesInBatchRequest
                .because(format!("a batch has at most {MAX_BATCH} entries, not {}", ids.len())));
        } else if !ids.iter().all(|id| is_identifier(id)) {
            return Err(
                Name::InvalidBatchEntryId.because("an entry's Id is 1 to 80 letters, digits, hyphens and underscores")
            );
        } else if let Some((_, id)) = ids.iter().enumerate().find(|(index, id)| ids[..*index].contains(id)) {
            return Err(Name::BatchEntryIdsNotDistinct.because(format!("the Id {id} is there twice")));
        }
        Ok((self.queue_url.address()?, ids, entries))
    }
}

impl<T> BatchResult<T> {
    fn new(ids: Vec<String>, outcomes: Vec<Result<T>>) -> Self {
        let mut result = BatchResult { successful: Vec::new(), failed: Vec::new() };
        for (id, outcome) in ids.into_iter().zip(outcomes) {
            match outcome.map_err(SqsError::into_parts) {
                Ok(entry) => result.successful.push(WithId { id, entry }),
                Err((name, cause)) => result
                    .failed
                    .push(json!({"Id": id, "SenderFault": true, "Code": name.query_code(), "Message": cause})),
            }
        }
        result
    }
}

#[derive(Serialize)]
struct Nothing {}
