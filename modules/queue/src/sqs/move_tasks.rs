//! Moving messages out of a dead-letter queue. A task has completed by the time its start is answered.

use super::error::{Name, Result};
use super::{Call, in_range, queue_of_arn};
use crate::address::Address;
use crate::keeper::{NAME, QueueNote};
use dashmap::DashMap;
use messaging_core::auth::Action;
use messaging_core::clock;
use serde::Deserialize;
use serde_json::{Value, json};

const REMEMBERED: usize = 10;

/// Each queue's latest tasks since the daemon started, newest first.
#[derive(Default)]
pub struct MoveTasks(DashMap<Address, Vec<Value>>);

impl MoveTasks {
    pub fn add(&self, source: Address, task: Value) {
        let mut tasks = self.0.entry(source).or_default();
        tasks.truncate(REMEMBERED - 1);
        tasks.insert(0, task);
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct OnSource {
    source_arn: String,
    destination_arn: Option<String>,
    max_results: Option<i64>,
    max_number_of_messages_per_second: Option<i64>,
}

fn existing(call: &Call, arn: &str, action: Action) -> Result<Address> {
    let missing = || Name::ResourceNotFoundException.because(format!("{arn:?} names no queue"));
    let address = queue_of_arn(arn).ok_or_else(missing)?;
    call.who.check(action, address.topic())?;
    if call.service.settings.contains_key(&address) { Ok(address) } else { Err(missing()) }
}

pub async fn start(call: Call, request: OnSource) -> Result<Value> {
    let source = existing(&call, &request.source_arn, Action::Subscribe)?;
    let target = request.destination_arn.as_ref().map(|arn| existing(&call, arn, Action::Publish)).transpose()?;
    in_range("MaxNumberOfMessagesPerSecond", request.max_number_of_messages_per_second, 1..=500)?;
    let (started_at, mut moved) = (clock::now(), 0);
    // What arrives after the start has a higher position, and stays.
    let through = call.service.write(0, |_, unit| Box::pin(std::future::ready(Ok(unit.last_id())))).await?;
    let mut next = Some(0);
    while let Some(after) = next {
        let (who, source, target) = (call.who.clone(), source.clone(), target.clone());
        let slice = call.service.write(0, move |queues, unit| {
            Box::pin(async move { queues.move_out(unit, &who, (&source, target.as_ref()), (after, through)).await })
        });
        let (count, last) = slice.await?;
        (moved, next) = (moved + count, last);
    }
    let task = json!({
        "Status": "COMPLETED",
        "SourceArn": request.source_arn,
        "DestinationArn": request.destination_arn,
        "ApproximateNumberOfMessagesMoved": moved,
        "ApproximateNumberOfMessagesToMove": moved,
        "StartedTimestamp": started_at,
    });
    let note = QueueNote::Moved(source.stored(), task.to_string());
    call.service
        .write(0, |_, unit| {
            unit.tell(NAME, || note);
            Box::pin(async { Ok(()) })
        })
        .await?;
    call.service.move_tasks.add(source, task);
    Ok(json!({"TaskHandle": through.to_string()}))
}

pub async fn list(call: Call, request: OnSource) -> Result<Value> {
    let source = existing(&call, &request.source_arn, Action::Subscribe)?;
    let limit = in_range("MaxResults", request.max_results, 1..=REMEMBERED as i64)?.unwrap_or(1) as usize;
    let tasks = call.service.move_tasks.0.get(&source).map(|tasks| tasks.clone()).unwrap_or_default();
    Ok(json!({"Results": Vec::from_iter(tasks.into_iter().take(limit))}))
}

pub async fn cancel(_call: Call, _request: serde::de::IgnoredAny) -> Result<Value> {
    Err(Name::ResourceNotFoundException.because("no task is running; each completes before its start is answered"))
}
