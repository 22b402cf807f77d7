//! The actions on queues.

use super::attributes::{self, Attributes};
use super::error::{Name, Result};
use super::{Call, Nothing, QueueUrl, in_range, is_fifo, is_identifier, queue_named};
use crate::address::{Address, Kind};
use crate::keeper::{Queue, Summary};
use crate::settings::Settings;
use serde::Deserialize;
use serde_json::{Value, json};

const MAX_TAGS: usize = 50;
const MAX_LISTED: i64 = 1000;

/// The fields of all the actions here that name a queue by its URL.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct OnQueue {
    queue_url: QueueUrl,
    #[serde(default)]
    attributes: Attributes,
    #[serde(default)]
    attribute_names: Vec<String>,
    #[serde(default)]
    tags: Attributes,
    #[serde(default)]
    tag_keys: Vec<String>,
    #[serde(flatten)]
    listing: Listing,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Named {
    queue_name: String,
    #[serde(default)]
    attributes: Attributes,
    #[serde(default, rename = "tags")]
    tags: Attributes,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Listing {
    queue_name_prefix: Option<String>,
    next_token: Option<String>,
    max_results: Option<i64>,
}

pub async fn create(call: Call, Named { queue_name, attributes, tags }: Named) -> Result<Value> {
    if queue_name.len() > 80 || !is_identifier(queue_name.strip_suffix(".fifo").unwrap_or(&queue_name)) {
        let cause = "a queue's name is 1 to 80 letters, digits, hyphens and underscores; a FIFO queue's ends in .fifo";
        return Err(Name::InvalidParameterValue.because(cause));
    }
    let address = Address::new(Kind::Queue, &queue_name)?;
    let says_fifo = attributes.get("FifoQueue").is_some_and(|value| value.eq_ignore_ascii_case("true"));
    if says_fifo != is_fifo(&address) && (says_fifo || !call.service.settings.contains_key(&address)) {
        return Err(
            Name::InvalidParameterValue.because("a FIFO queue needs both FifoQueue=true and a name that ends in .fifo")
        );
    }
    let url = call.url(&address);
    let created = call.write(0, |call, queues, unit| {
        Box::pin(async move {
            let change = |present: Option<&Settings>| {
                let mut settings = present.cloned().unwrap_or_else(|| attributes::initial(&address));
                attributes::apply(call, &address, &mut settings, &attributes)?;
                match present {
                    None => retag(&mut settings, tags, &[]).map(|()| settings),
                    Some(present) if *present == settings => Ok(settings),
                    Some(_) => Err(Name::QueueNameExists.because(format!("{address} exists with other attributes"))),
                }
            };
            queues.configure(unit, &call.who, &address, change).await
        })
    });
    created.await.map(|_| json!({"QueueUrl": url}))
}

async fn change(
    call: Call,
    address: Address,
    change: impl FnOnce(&Call, &Address, &mut Settings) -> Result<()> + Send + 'static,
) -> Result<Nothing> {
    let changed = call.write(0, |call, queues, unit| {
        Box::pin(async move {
            let change = |present: Option<&Settings>| {
                let mut settings = present.cloned().ok_or_else(|| address.missing())?;
                change(call, &address, &mut settings).map(|()| settings)
            };
            queues.configure(unit, &call.who, &address, change).await
        })
    });
    changed.await.map(|_| Nothing {})
}

pub async fn set_attributes(call: Call, request: OnQueue) -> Result<Nothing> {
    let address = request.queue_url.address()?;
    change(call, address, move |call, address, settings| {
        attributes::apply(call, address, settings, &request.attributes)
    })
    .await
}

pub async fn change_tags(call: Call, request: OnQueue) -> Result<Nothing> {
    change(call, request.queue_url.address()?, move |_, _, settings| retag(settings, request.tags, &request.tag_keys))
        .await
}

fn retag(settings: &mut Settings, added: Attributes, removed: &[String]) -> Result<()> {
    let tags = &mut settings.sqs.tags;
    tags.retain(|key, _| !removed.contains(key));
    tags.extend(added);
    match tags.len() <= MAX_TAGS
        && tags.iter().all(|(key, value)| key.chars().count() <= 128 && value.chars().count() <= 256)
    {
        true => Ok(()),
        false => Err(Name::InvalidParameterValue
            .because(format!("a queue has at most {MAX_TAGS} tags, with keys of 128 and values of 256 characters"))),
    }
}

/// Passes a queue's summary to `show`, which runs in the writer.
async fn look(
    call: Call,
    address: Address,
    show: impl FnOnce(&Call, Summary) -> Result<Value> + Send + 'static,
) -> Result<Value> {
    call.write(0, |call, queues, unit| {
        Box::pin(async move { show(call, queues.describe(unit, &call.who, &address).await?) })
    })
    .await
}

/// SQS leaves out a field that would be empty.
fn unless_empty(name: &str, attributes: &Attributes) -> Value {
    if attributes.is_empty() { json!({}) } else { json!({name: attributes}) }
}

pub async fn get_url(call: Call, request: Named) -> Result<Value> {
    look(call, queue_named(&request.queue_name)?, |call, it| Ok(json!({"QueueUrl": call.url(&it.queue.address)}))).await
}

pub async fn get_attributes(call: Call, request: OnQueue) -> Result<Value> {
    let address = request.queue_url.address()?;
    look(call, address, move |call, it| {
        Ok(unless_empty("Attributes", &attributes::describe(call, &it, &request.attribute_names)?))
    })
    .await
}

pub async fn list_tags(call: Call, request: OnQueue) -> Result<Value> {
    look(call, request.queue_url.address()?, |_, it| Ok(unless_empty("Tags", &it.queue.settings.sqs.tags))).await
}

pub async fn delete(call: Call, request: OnQueue) -> Result<Nothing> {
    let address = request.queue_url.address()?;
    call.write(0, |call, queues, unit| Box::pin(async move { Ok(queues.delete(unit, &call.who, &address).await?) }))
        .await?;
    Ok(Nothing {})
}

pub async fn purge(call: Call, request: OnQueue) -> Result<Nothing> {
    let address = request.queue_url.address()?;
    call.write(0, |call, queues, unit| Box::pin(async move { Ok(queues.purge(unit, &call.who, &address).await?) }))
        .await?;
    Ok(Nothing {})
}

async fn urls(
    call: Call,
    listing: Listing,
    field: &'static str,
    admit: impl Fn(&Queue) -> bool + Send + 'static,
) -> Result<Value> {
    let asked = in_range("MaxResults", listing.max_results, 1..=MAX_LISTED)?;
    let (limit, prefix) = (asked.unwrap_or(MAX_LISTED) as usize, listing.queue_name_prefix.unwrap_or_default());
    call.write(0, move |call, queues, _| {
        let visible = queues.visible(&call.who, Kind::Queue, listing.next_token.as_deref().unwrap_or_default());
        let found = Vec::from_iter(
            visible.filter(|queue| queue.address.name().starts_with(&prefix) && admit(queue)).take(limit + 1),
        );
        let mut answer = json!({field: Vec::from_iter(found.iter().take(limit).map(|queue| call.url(&queue.address)))});
        if asked.is_some() && found.len() > limit {
            answer["NextToken"] = found[limit - 1].address.name().into();
        }
        Box::pin(async { Ok(answer) })
    })
    .await
}

pub async fn list(call: Call, listing: Listing) -> Result<Value> {
    let answer = urls(call, listing, "QueueUrls", |_| true).await?;
    Ok(if answer["QueueUrls"][0].is_null() { json!({}) } else { answer })
}

pub async fn list_sources(call: Call, request: OnQueue) -> Result<Value> {
    let target = request.queue_url.address()?;
    call.settings(&target, messaging_core::auth::Action::Subscribe)?;
    urls(call, request.listing, "queueUrls", move |queue| {
        queue.settings.dead_letter_queue.as_deref() == Some(target.name())
    })
    .await
}
