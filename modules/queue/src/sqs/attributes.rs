//! A queue's attributes, and the settings they stand for.

use super::error::{Name, Result};
use super::{Call, is_fifo, queue_of_arn};
use crate::address::Address;
use crate::keeper::Summary;
use crate::settings::{DAY, SECOND, Settings, SqsSettings};
use serde_json::{Value, json};
use std::collections::BTreeMap;

pub type Attributes = BTreeMap<String, String>;

pub const MAX_MESSAGE_BYTES: i64 = 1 << 20;
pub const MAX_VISIBILITY_SECONDS: i64 = 43_200;
const MAX_RETENTION: i64 = 14 * DAY;
/// Kept and shown, and without effect.
const INERT: [&str; 5] =
    ["Policy", "KmsMasterKeyId", "KmsDataKeyReusePeriodSeconds", "SqsManagedSseEnabled", "RedriveAllowPolicy"];
const MAX_INERT_BYTES: usize = 8192;
/// Each with its values, the default first.
const FIFO_ONLY: [(&str, [&str; 2]); 3] = [
    ("ContentBasedDeduplication", ["false", "true"]),
    ("DeduplicationScope", ["queue", "messageGroup"]),
    ("FifoThroughputLimit", ["perQueue", "perMessageGroupId"]),
];

/// What a queue made over SQS starts with: it retries at once, until its retention ends.
pub fn initial(address: &Address) -> Settings {
    let sqs = SqsSettings { ignores_groups: !is_fifo(address), ..SqsSettings::default() };
    Settings {
        max_attempts: None,
        backoff: 0,
        lifetime: Some(4 * DAY),
        deduplication_window: 300 * SECOND,
        sqs,
        ..Settings::default()
    }
}

/// One of the attributes that only SQS has, if it is not the default.
pub fn own<'a>(settings: &'a Settings, name: &str) -> Option<&'a str> {
    settings.sqs.attributes.get(name).map(String::as_str)
}

pub fn number(settings: &Settings, name: &str, default: i64) -> i64 {
    own(settings, name).and_then(|text| text.parse().ok()).unwrap_or(default)
}

pub fn apply(call: &Call, address: &Address, settings: &mut Settings, attributes: &Attributes) -> Result<()> {
    for (name, text) in attributes {
        let invalid = |expected: &str| Name::InvalidAttributeValue.because(format!("{name} must be {expected}"));
        let number = |least, most| {
            let number = text.parse().ok().filter(|number| (least..=most).contains(number));
            number.ok_or_else(|| invalid(&format!("an integer from {least} to {most}")))
        };
        // A default is not stored, so that naming it equals leaving it out.
        let mut keep = |value: String, default: &str| match value == default {
            true => drop(settings.sqs.attributes.remove(name)),
            false => drop(settings.sqs.attributes.insert(name.clone(), value)),
        };
        match (name.as_str(), FIFO_ONLY.iter().find(|(known, _)| known == name && is_fifo(address))) {
            ("VisibilityTimeout", _) => settings.lease = number(0, MAX_VISIBILITY_SECONDS)? * SECOND,
            ("DelaySeconds", _) => settings.delay = number(0, 900)? * SECOND,
            ("MessageRetentionPeriod", _) => settings.lifetime = Some(number(60, MAX_RETENTION / SECOND)? * SECOND),
            ("MaximumMessageSize", _) => {
                keep(number(1024, MAX_MESSAGE_BYTES)?.to_string(), &MAX_MESSAGE_BYTES.to_string())
            }
            ("ReceiveMessageWaitTimeSeconds", _) => keep(number(0, 20)?.to_string(), "0"),
            ("RedrivePolicy", _) if text.is_empty() => {
                (settings.dead_letter_queue, settings.max_attempts) = (None, None)
            }
            ("RedrivePolicy", _) => {
                let (target, count) = redrive_policy(call, address, text)?;
                (settings.dead_letter_queue, settings.max_attempts) = (Some(target.name().into()), Some(count));
            }
            ("FifoQueue", _) if text.eq_ignore_ascii_case(&is_fifo(address).to_string()) => (),
            ("FifoQueue", _) => return Err(invalid("true exactly if the queue's name ends in .fifo")),
            (_, Some((_, values))) => {
                let value = values.iter().find(|value| value.eq_ignore_ascii_case(text));
                keep(value.ok_or_else(|| invalid(&values.join(" or ")))?.to_string(), values[0]);
            }
            (name, _) if INERT.contains(&name) && text.len() <= MAX_INERT_BYTES => keep(text.clone(), ""),
            (name, _) if INERT.contains(&name) => return Err(invalid(&format!("at most {MAX_INERT_BYTES} bytes"))),
            _ => {
                return Err(
                    Name::InvalidAttributeName.because(format!("this queue has no attribute {name:?} that can be set"))
                );
            }
        }
    }
    Ok(())
}

/// The dead-letter queue, and how often a message is received before it goes there.
fn redrive_policy(call: &Call, address: &Address, text: &str) -> Result<(Address, i64)> {
    let invalid = |cause: &str| Name::InvalidAttributeValue.because(format!("RedrivePolicy {cause}"));
    let policy: Value = serde_json::from_str(text).map_err(|_| invalid("is not JSON"))?;
    let count = match &policy["maxReceiveCount"] {
        Value::Null => Some(10),
        count => count.as_i64().or_else(|| count.as_str()?.parse().ok()),
    };
    let count = count
        .filter(|count| (1..=1000).contains(count))
        .ok_or_else(|| invalid("needs a maxReceiveCount from 1 to 1000"))?;
    let target = policy["deadLetterTargetArn"].as_str().and_then(queue_of_arn);
    let target = target.filter(|target| target != address && call.service.settings.contains_key(target));
    let target = target.ok_or_else(|| invalid("needs a deadLetterTargetArn that names another queue that exists"))?;
    match is_fifo(&target) == is_fifo(address) {
        true => Ok((target, count)),
        false => Err(invalid("needs a dead-letter queue of the same type, FIFO or standard")),
    }
}

/// The attributes with these names that the queue has.
pub fn describe(call: &Call, Summary { queue, .. }: &Summary, names: &[String]) -> Result<Attributes> {
    let (settings, fifo) = (&queue.settings, is_fifo(&queue.address));
    let numbers = [
        ("ApproximateNumberOfMessages", queue.counts.waiting),
        ("ApproximateNumberOfMessagesNotVisible", queue.counts.leased),
        ("ApproximateNumberOfMessagesDelayed", queue.counts.delayed),
        ("CreatedTimestamp", queue.created_at / SECOND),
        ("LastModifiedTimestamp", queue.changed_at / SECOND),
        ("VisibilityTimeout", settings.lease / SECOND),
        ("DelaySeconds", settings.delay / SECOND),
        ("MessageRetentionPeriod", settings.lifetime.unwrap_or(MAX_RETENTION) / SECOND),
        ("MaximumMessageSize", number(settings, "MaximumMessageSize", MAX_MESSAGE_BYTES)),
        ("ReceiveMessageWaitTimeSeconds", number(settings, "ReceiveMessageWaitTimeSeconds", 0)),
    ];
    let policy = |target: &String| {
        json!({"deadLetterTargetArn": call.arn(target), "maxReceiveCount": settings.max_attempts}).to_string()
    };
    let mut all = Vec::from(numbers.map(|(name, number)| (name, Some(number.to_string()))));
    all.push(("QueueArn", Some(call.arn(queue.address.name()))));
    all.push(("RedrivePolicy", settings.dead_letter_queue.as_ref().map(policy)));
    all.push(("FifoQueue", fifo.then(|| "true".into())));
    all.extend(FIFO_ONLY.map(|(name, values)| (name, fifo.then(|| own(settings, name).unwrap_or(values[0]).into()))));
    all.extend(INERT.map(|name| (name, own(settings, name).map(str::to_owned))));
    if let Some(unknown) = names.iter().find(|name| *name != "All" && !all.iter().any(|(known, _)| known == name)) {
        return Err(Name::InvalidAttributeName.because(format!("there is no attribute {unknown:?}")));
    }
    all.retain(|(name, _)| names.iter().any(|wanted| wanted == "All" || wanted == name));
    Ok(all.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect())
}
