//! ReceiveMessage, and what follows it.

use super::attributes::{self, MAX_VISIBILITY_SECONDS};
use super::error::{Name, Result};
use super::message_attributes::{self, Attribute, MAX_ATTRIBUTES, MessageAttributes};
use super::sending::{message_id, sequence_number};
use super::{ACCOUNT, Batch, BatchResult, Call, MAX_BATCH, Nothing, QueueUrl, in_range, is_fifo};
use crate::address::Address;
use crate::job::{Job, Receipt, State};
use crate::keeper::{Failure, Lease, Take};
use crate::settings::SECOND;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use messaging_core::Error;
use messaging_core::auth::Action;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::Duration;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Receive {
    queue_url: QueueUrl,
    attribute_names: Option<Vec<String>>,
    message_system_attribute_names: Option<Vec<String>>,
    message_attribute_names: Option<Vec<String>>,
    max_number_of_messages: Option<i64>,
    visibility_timeout: Option<i64>,
    wait_time_seconds: Option<i64>,
    receive_request_attempt_id: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Received {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    messages: Vec<Message>,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Message {
    message_id: String,
    receipt_handle: String,
    #[serde(rename = "MD5OfBody")]
    body_checksum: String,
    body: String,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    attributes: BTreeMap<&'static str, String>,
    #[serde(rename = "MD5OfMessageAttributes", skip_serializing_if = "Option::is_none")]
    attributes_checksum: Option<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    message_attributes: MessageAttributes,
}

pub async fn receive(call: Call, request: Receive) -> Result<Received> {
    let address = request.queue_url.address()?;
    let settings = call.settings(&address, Action::Subscribe)?;
    let max =
        in_range("MaxNumberOfMessages", request.max_number_of_messages, 1..=MAX_BATCH as i64)?.unwrap_or(1) as usize;
    let lease = in_range("VisibilityTimeout", request.visibility_timeout, 0..=MAX_VISIBILITY_SECONDS)?;
    let wait = in_range("WaitTimeSeconds", request.wait_time_seconds, 0..=20)?;
    let wait = wait.unwrap_or_else(|| attributes::number(&settings, "ReceiveMessageWaitTimeSeconds", 0));
    let key = request.receive_request_attempt_id.clone().filter(|_| is_fifo(&address));
    let take = Take { who: call.who.clone(), max, lease: Lease::For(lease.map(|seconds| seconds * SECOND)), key };
    let jobs = call.service.take(address.clone(), take, Duration::from_secs(wait.unsigned_abs())).await?;
    Ok(Received { messages: jobs.iter().map(|job| request.message(&call, &address, job)).collect() })
}

impl Receive {
    fn message(&self, call: &Call, address: &Address, job: &Job) -> Message {
        let text = str::from_utf8(job.content.body()).ok().filter(|text| message_attributes::is_allowed(text));
        let body = text.map_or_else(|| STANDARD.encode(job.content.body()), str::to_owned);
        let message_attributes = self.message_attributes(job, text.is_none());
        Message {
            message_id: message_id(job.head.id),
            receipt_handle: job.head.receipt().to_string(),
            body_checksum: message_attributes::body_checksum(&body),
            body,
            attributes: self.system_attributes(call, address, job),
            attributes_checksum: message_attributes::checksum(&message_attributes),
            message_attributes,
        }
    }

    fn message_attributes(&self, job: &Job, is_base64: bool) -> MessageAttributes {
        let mut all = match &job.content.details.sqs {
            Some(details) => details.attributes.clone(),
            // From another protocol, as far as SQS can carry them.
            None => {
                let fits = |(name, value): &(&str, &str)| {
                    message_attributes::is_attribute_name(name)
                        && !value.is_empty()
                        && message_attributes::is_allowed(value)
                };
                let texts = job
                    .content
                    .attributes()
                    .filter(fits)
                    .take(MAX_ATTRIBUTES)
                    .chain(job.content.topic().map(|it| ("topic", it)));
                texts.map(|(name, value)| (name.into(), Attribute::text(value))).collect()
            }
        };
        let is_wanted = |name: &str, pattern: &str| match pattern.strip_suffix(".*") {
            Some(prefix) => name.starts_with(prefix),
            None => matches!(pattern, "All" | "*") || pattern == name,
        };
        all.retain(|name, _| self.message_attribute_names.iter().flatten().any(|pattern| is_wanted(name, pattern)));
        // Asked for or not: without it the body would be taken for what was sent.
        all.extend(is_base64.then(|| ("encoding".into(), Attribute::text("base64"))));
        all
    }

    fn system_attributes(&self, call: &Call, address: &Address, job: &Job) -> BTreeMap<&'static str, String> {
        let wanted = Vec::from_iter(
            [&self.attribute_names, &self.message_system_attribute_names].into_iter().flatten().flatten(),
        );
        if wanted.is_empty() {
            return BTreeMap::new();
        }
        let details = job.content.details.sqs.as_deref();
        let all = [
            ("SenderId", call.service.sender_name(job).or(Some(ACCOUNT.into()))),
            ("SentTimestamp", Some(job.created_at.to_string())),
            ("ApproximateReceiveCount", Some(job.head.attempts.to_string())),
            ("ApproximateFirstReceiveTimestamp", job.first_taken_at.map(|time| time.to_string())),
            ("SequenceNumber", is_fifo(address).then(|| sequence_number(job.head.position))),
            ("MessageDeduplicationId", details.and_then(|details| details.deduplication_id.clone())),
            ("MessageGroupId", job.head.group.clone().or_else(|| details?.tenant.clone())),
            ("AWSTraceHeader", details.and_then(|details| details.trace_header.clone())),
            ("DeadLetterQueueSourceArn", job.head.source.as_ref().map(|name| call.arn(name))),
        ];
        let all = all.into_iter().filter(|(name, _)| wanted.iter().any(|wanted| *wanted == "All" || wanted == name));
        all.filter_map(|(name, value)| Some((name, value?))).collect()
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Handle {
    receipt_handle: String,
    visibility_timeout: Option<i64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct OnMessage {
    queue_url: QueueUrl,
    #[serde(flatten)]
    handle: Handle,
}

impl Handle {
    fn receipt(&self) -> Result<Receipt> {
        self.receipt_handle
            .parse()
            .map_err(|refusal: messaging_core::Refusal| Name::ReceiptHandleIsInvalid.because(refusal.reason))
    }
}

/// As in SQS, the latest handle deletes even after its timeout, and an older one succeeds and changes nothing.
async fn delete_all(call: Call, address: Address, handles: Vec<Handle>) -> Result<Vec<Result<Nothing>>> {
    let receipts = Vec::from_iter(handles.iter().map(Handle::receipt));
    let valid = Vec::from_iter(receipts.iter().flatten().copied());
    let deleted = call.write(0, |call, queues, unit| {
        Box::pin(async move {
            let (shelf, heads) = queues.find_receipts(unit, Some(&call.who), &address, &valid).await?;
            Ok(queues.acknowledge(unit, shelf, &heads).await?)
        })
    });
    deleted.await.map(|()| receipts.into_iter().map(|receipt| receipt.map(|_| Nothing {})).collect())
}

async fn change_all(call: Call, address: Address, handles: Vec<Handle>) -> Result<Vec<Result<Nothing>>> {
    call.settings(&address, Action::Subscribe)?;
    let changes = Vec::from_iter(handles.iter().map(|handle| {
        let seconds = in_range("VisibilityTimeout", handle.visibility_timeout, 0..=MAX_VISIBILITY_SECONDS)?;
        Ok((handle.receipt()?, seconds.ok_or_else(|| Name::MissingParameter.because("VisibilityTimeout is missing"))?))
    }));
    call.write(0, |call, queues, unit| {
        Box::pin(async move {
            let mut outcomes = Vec::new();
            for change in changes {
                let Ok((receipt, seconds)) = change else {
                    outcomes.push(change.map(|_| Nothing {}));
                    continue;
                };
                let (shelf, heads) = queues.find_receipts(unit, Some(&call.who), &address, &[receipt]).await?;
                outcomes.push(match (heads.first().map(|head| head.state), seconds) {
                    (Some(State::Leased), 0) => {
                        queues
                            .fail(unit, shelf, heads, Failure::Released { delay: Some(0), error: None })
                            .await
                            .map_err(Error::from)?;
                        Ok(Nothing {})
                    }
                    (Some(State::Leased), _) => {
                        queues.extend(unit, shelf, &heads, Some(seconds * SECOND)).await?;
                        Ok(Nothing {})
                    }
                    _ => {
                        Err(Name::MessageNotInflight.because("the message is not in flight under this receipt handle"))
                    }
                });
            }
            Ok(outcomes)
        })
    })
    .await
}

pub async fn delete(call: Call, request: OnMessage) -> Result<Nothing> {
    delete_all(call, request.queue_url.address()?, vec![request.handle]).await?.remove(0)
}

pub async fn delete_batch(call: Call, batch: Batch<Handle>) -> Result<BatchResult<Nothing>> {
    let (address, ids, handles) = batch.split()?;
    Ok(BatchResult::new(ids, delete_all(call, address, handles).await?))
}

pub async fn change_visibility(call: Call, request: OnMessage) -> Result<Nothing> {
    change_all(call, request.queue_url.address()?, vec![request.handle]).await?.remove(0)
}

pub async fn change_visibility_batch(call: Call, batch: Batch<Handle>) -> Result<BatchResult<Nothing>> {
    let (address, ids, handles) = batch.split()?;
    Ok(BatchResult::new(ids, change_all(call, address, handles).await?))
}
