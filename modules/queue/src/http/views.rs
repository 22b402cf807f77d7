//! Jobs, posts and queues as JSON.

use crate::QueueService;
use crate::address::Kind;
use crate::config::Name;
use crate::job::{Job, Receipt, State};
use crate::keeper::{Summary, sql};
use crate::settings::seconds;
use messaging_core::clock::{self, Time};
use messaging_core::http::Payload;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::Value;
use serde_json::value::RawValue;
use std::borrow::Cow;
use std::collections::BTreeMap;
use utoipa::ToSchema;

#[derive(Serialize)]
#[serde(untagged)]
enum Body<'a> {
    Text(Cow<'a, str>),
    Json(&'a RawValue),
}

#[derive(Serialize, ToSchema)]
#[schema(as = Job)]
pub struct JobView<'a> {
    id: i64,
    /// As it was sent: a string, or any other JSON value. Absent if it is not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Value>)]
    body: Option<Body<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    body_base64: Option<String>,
    /// How often it has been taken.
    attempt: i64,
    /// Only when it is taken.
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "as_text")]
    #[schema(value_type = Option<String>)]
    receipt: Option<Receipt>,
    /// Only when it is looked at: waiting, delayed, leased or dead.
    #[serde(skip_serializing_if = "Option::is_none")]
    state: Option<&'static str>,
    /// When its delay or lease ends.
    #[serde(skip_serializing_if = "Option::is_none")]
    due_at: Option<Time>,
    created_at: Time,
    /// The user who sent it.
    #[serde(skip_serializing_if = "Option::is_none")]
    from: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    group: Option<&'a str>,
    /// The topic of the message that it was made of.
    #[serde(skip_serializing_if = "Option::is_none")]
    topic: Option<&'a str>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    attributes: BTreeMap<&'a str, &'a str>,
    /// Why its last attempt failed, once it is dead.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<&'a str>,
}

fn as_text<S: Serializer>(receipt: &Option<Receipt>, serializer: S) -> Result<S::Ok, S::Error> {
    match receipt {
        Some(receipt) => serializer.collect_str(receipt),
        None => serializer.serialize_none(),
    }
}

/// The names of some jobs' senders, each looked up once.
pub fn senders(service: &QueueService, jobs: &[Job]) -> BTreeMap<i64, Option<String>> {
    let mut names = BTreeMap::new();
    jobs.iter().for_each(|job| _ = names.entry(job.content.sender).or_insert_with(|| service.sender_name(job)));
    names
}

impl<'a> JobView<'a> {
    /// `looked_at` is the kind of list that it is seen in, unless it was taken.
    pub fn new(job: &'a Job, senders: &'a BTreeMap<i64, Option<String>>, looked_at: Option<Kind>) -> Self {
        let (content, head) = (&job.content, &job.head);
        let json = content.details.is_json.then(|| serde_json::from_slice(content.body()).ok()).flatten();
        let Payload { text, base64 } = Payload::new(content.body());
        let state = |kind| match (kind, head.state) {
            (Kind::Dead, _) => "dead",
            (_, State::Ready | State::Parked) => "waiting",
            (_, State::Delayed) => "delayed",
            (_, State::Leased) => "leased",
        };
        JobView {
            id: head.id,
            body: json.map(Body::Json).or(text.map(Body::Text)),
            body_base64: base64,
            attempt: head.attempts,
            receipt: looked_at.is_none().then(|| head.receipt()),
            state: looked_at.map(state),
            due_at: job.due_at.filter(|&time| time != sql::HELD).map(Time),
            created_at: Time(job.created_at),
            from: senders.get(&content.sender).and_then(Option::as_deref),
            group: head.group.as_deref(),
            topic: content.topic(),
            attributes: content.attributes().collect(),
            error: job.error.as_deref(),
        }
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Post {
    pub id: i64,
    pub text: String,
    /// The user who posted it.
    pub from: Option<String>,
    #[schema(format = DateTime)]
    pub created_at: String,
    #[schema(format = DateTime)]
    pub expires_at: String,
}

impl Post {
    pub fn new(service: &QueueService, post: &Job) -> Self {
        Post {
            id: post.head.id,
            text: String::from_utf8_lossy(post.content.body()).into(),
            from: service.sender_name(post),
            created_at: clock::rfc3339(post.created_at),
            expires_at: clock::rfc3339(post.content.message.view().expires_at.unwrap_or_default()),
        }
    }
}

/// A queue, a mailbox or a topic of posts.
#[derive(Serialize, ToSchema)]
#[schema(as = Queue)]
pub struct QueueView {
    id: i64,
    pub name: String,
    /// All that it holds, but for dead jobs.
    depth: i64,
    /// Seconds; null if it is empty.
    oldest_age: Option<i64>,
    created_at: Time,
    /// Not for topics.
    #[serde(flatten)]
    counts: Option<JobCounts>,
    /// Only for queues.
    #[serde(flatten)]
    settings: Option<QueueState>,
}

#[derive(Serialize, ToSchema)]
struct JobCounts {
    waiting: i64,
    delayed: i64,
    leased: i64,
}

/// Durations are seconds.
#[derive(Serialize, ToSchema)]
struct QueueState {
    dead: i64,
    #[schema(value_type = f64)]
    lease: Value,
    max_attempts: Option<i64>,
    #[schema(value_type = f64)]
    backoff: Value,
    #[schema(value_type = f64)]
    max_backoff: Value,
    #[schema(value_type = f64)]
    delay: Value,
    max_length: Option<i64>,
    #[schema(value_type = Option<f64>)]
    lifetime: Option<Value>,
    #[schema(value_type = f64)]
    deduplication_window: Value,
    /// Set by an SQS redrive policy.
    dead_letter_queue: Option<String>,
    /// Whether it is in the configuration.
    declared: bool,
    from: Vec<String>,
}

impl QueueView {
    pub fn new(service: &QueueService, Summary { queue, dead, oldest }: Summary) -> Self {
        let (counts, settings, kind) = (queue.counts, &queue.settings, queue.address.kind);
        let config = service.config.load();
        let declared = config.queues.get(&Name(queue.address.clone()));
        QueueView {
            id: queue.id,
            name: queue.address.name().into(),
            depth: counts.total(),
            oldest_age: oldest.map(|time| (clock::now() - time).max(0) / 1000),
            created_at: Time(queue.created_at),
            counts: (kind != Kind::Posts).then_some(JobCounts {
                waiting: counts.waiting,
                delayed: counts.delayed,
                leased: counts.leased,
            }),
            settings: (kind == Kind::Queue).then(|| QueueState {
                dead,
                lease: seconds(settings.lease),
                max_attempts: settings.max_attempts,
                backoff: seconds(settings.backoff),
                max_backoff: seconds(settings.max_backoff),
                delay: seconds(settings.delay),
                max_length: settings.max_length,
                lifetime: settings.lifetime.map(seconds),
                deduplication_window: seconds(settings.deduplication_window),
                dead_letter_queue: settings.dead_letter_queue.clone(),
                declared: declared.is_some(),
                from: declared.iter().flat_map(|declared| &declared.from).map(|source| source.0.clone()).collect(),
            }),
        }
    }
}
