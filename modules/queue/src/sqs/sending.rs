//! SendMessage and SendMessageBatch.

use super::attributes::{self, MAX_MESSAGE_BYTES};
use super::error::{Name, Result};
use super::message_attributes::{self, MessageAttributes, SqsDetails};
use super::{Batch, BatchResult, Call, QueueUrl, in_range, is_fifo};
use crate::address::Address;
use crate::job::{Content, NewJob};
use crate::settings::{SECOND, Settings};
use messaging_core::auth::Action;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

const TRACE_HEADER: &str = "AWSTraceHeader";

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Send {
    queue_url: QueueUrl,
    #[serde(flatten)]
    message: NewMessage,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct NewMessage {
    message_body: String,
    delay_seconds: Option<i64>,
    #[serde(default)]
    message_attributes: MessageAttributes,
    #[serde(default)]
    message_system_attributes: MessageAttributes,
    message_deduplication_id: Option<String>,
    message_group_id: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Accepted {
    message_id: String,
    #[serde(rename = "MD5OfMessageBody")]
    body_checksum: String,
    #[serde(rename = "MD5OfMessageAttributes", skip_serializing_if = "Option::is_none")]
    attributes_checksum: Option<String>,
    #[serde(rename = "MD5OfMessageSystemAttributes", skip_serializing_if = "Option::is_none")]
    system_attributes_checksum: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    sequence_number: Option<String>,
}

/// A job's id in the shape of a UUID, which some clients insist on.
pub fn message_id(id: i64) -> String {
    format!("00000000-0000-4000-{:04x}-{:012x}", 0x8000 | (id >> 48), id & 0xffff_ffff_ffff)
}

/// Of one width, so that they sort as text too.
pub fn sequence_number(position: i64) -> String {
    format!("1{position:019}")
}

impl NewMessage {
    /// Returns its size as SQS counts it.
    fn check(&self, settings: &Settings, fifo: bool) -> Result<usize> {
        let invalid = |cause: String| Err(Name::InvalidParameterValue.because(cause));
        if self.message_body.is_empty() {
            return Err(Name::MissingParameter.because("MessageBody must not be empty"));
        } else if !message_attributes::is_allowed(&self.message_body) {
            return Err(Name::InvalidMessageContents
                .because("the body has a control character or non-character that SQS does not allow"));
        } else if fifo && self.message_group_id.is_none() {
            return Err(Name::MissingParameter.because("a FIFO queue needs a MessageGroupId"));
        } else if in_range("DelaySeconds", self.delay_seconds, 0..=900)?.is_some_and(|delay| fifo && delay > 0) {
            return invalid("a FIFO queue takes DelaySeconds only as an attribute of the queue".into());
        } else if !fifo && self.message_deduplication_id.is_some() {
            return invalid("only a FIFO queue takes a MessageDeduplicationId".into());
        } else if self.message_system_attributes.keys().any(|name| name != TRACE_HEADER) {
            return invalid(format!("the only system attribute that can be sent is {TRACE_HEADER}"));
        }
        for (name, id) in
            [("MessageGroupId", &self.message_group_id), ("MessageDeduplicationId", &self.message_deduplication_id)]
        {
            if id
                .as_ref()
                .is_some_and(|id| !(1..=128).contains(&id.len()) || !id.bytes().all(|byte| byte.is_ascii_graphic()))
            {
                return invalid(format!("{name} must be 1 to 128 letters, digits and punctuation marks"));
            }
        }
        message_attributes::check(&self.message_system_attributes)?;
        let size = self.message_body.len() + message_attributes::check(&self.message_attributes)?;
        match attributes::number(settings, "MaximumMessageSize", MAX_MESSAGE_BYTES) {
            limit if size as i64 > limit => {
                invalid(format!("the message has {size} bytes, and must be at most {limit} bytes long"))
            }
            _ => Ok(size),
        }
    }

    fn into_job(self, call: &Call, settings: &Settings, fifo: bool) -> Result<(NewJob, Accepted)> {
        let by_content = attributes::own(settings, "ContentBasedDeduplication").is_some();
        let deduplication_id = self
            .message_deduplication_id
            .or_else(|| by_content.then(|| hex::encode(Sha256::digest(&self.message_body))));
        if fifo && deduplication_id.is_none() {
            return Err(Name::InvalidParameterValue
                .because("a FIFO queue needs ContentBasedDeduplication or a MessageDeduplicationId"));
        }
        let scope =
            self.message_group_id.as_ref().filter(|_| attributes::own(settings, "DeduplicationScope").is_some());
        let key = deduplication_id.as_ref().map(|id| scope.map_or_else(|| id.clone(), |group| format!("{group} {id}")));
        let accepted = Accepted {
            message_id: String::new(),
            body_checksum: message_attributes::body_checksum(&self.message_body),
            attributes_checksum: message_attributes::checksum(&self.message_attributes),
            system_attributes_checksum: message_attributes::checksum(&self.message_system_attributes),
            sequence_number: None,
        };
        let mut group = self.message_group_id;
        let trace_header = self.message_system_attributes.into_values().next().and_then(|header| header.string_value);
        let tenant = group.take_if(|_| settings.sqs.ignores_groups);
        let details = SqsDetails { attributes: self.message_attributes, deduplication_id, tenant, trace_header };
        let mut content = Content::of_body(&call.who, self.message_body.as_bytes());
        content.details.sqs = (details != SqsDetails::default()).then(|| Box::new(details));
        let delay = self.delay_seconds.filter(|_| !fifo).map(|seconds| seconds * SECOND);
        Ok((NewJob { content, delay, group, key }, accepted))
    }
}

/// Adds the messages that are in order, and gives each its own outcome.
async fn add(call: Call, address: Address, messages: Vec<NewMessage>) -> Result<Vec<Result<Accepted>>> {
    let (settings, fifo) = (call.settings(&address, Action::Publish)?, is_fifo(&address));
    let (mut jobs, mut outcomes, mut bytes) = (Vec::new(), Vec::new(), 0);
    for message in messages {
        let size = message.check(&settings, fifo);
        bytes += size.as_ref().map_or(message.message_body.len(), |size| *size);
        let job = size.and_then(|_| message.into_job(&call, &settings, fifo));
        outcomes.push(job.map(|(job, accepted)| {
            jobs.push(job);
            accepted
        }));
    }
    if outcomes.len() > 1 && bytes as i64 > MAX_MESSAGE_BYTES {
        return Err(Name::BatchRequestTooLong
            .because(format!("the messages have {bytes} bytes together; the most is {MAX_MESSAGE_BYTES}")));
    }
    let sent = call.write(bytes, |call, queues, unit| {
        Box::pin(async move { Ok(queues.send(unit, Some(&call.who), &address, jobs).await?) })
    });
    for (accepted, sent) in outcomes.iter_mut().flatten().zip(sent.await?) {
        (accepted.message_id, accepted.sequence_number) = (message_id(sent.id), fifo.then(|| sequence_number(sent.id)));
    }
    Ok(outcomes)
}

pub async fn send(call: Call, request: Send) -> Result<Accepted> {
    add(call, request.queue_url.address()?, vec![request.message]).await?.remove(0)
}

pub async fn send_batch(call: Call, batch: Batch<NewMessage>) -> Result<BatchResult<Accepted>> {
    let (address, ids, messages) = batch.split()?;
    Ok(BatchResult::new(ids, add(call, address, messages).await?))
}
