//! The module on the bus, and so over MQTT: a publish adds, and a subscription is a worker or a reader.

use crate::QueueService;
use crate::address::{Address, Kind};
use crate::follower::Follower;
use crate::job::{self, Content, Job, NewJob, Receipt, State};
use crate::keeper::{Failure, Lease, Queues, Take, sql};
use crate::settings::{self, MAX_DURATION};
use async_trait::async_trait;
use messaging_core::auth::Principal;
use messaging_core::bus::properties::{self, Property};
use messaging_core::bus::{Ask, Envelope, Feed, Log, LogFeed, Message, Owner, Qos, Served, Setback};
use messaging_core::store::Unit;
use messaging_core::{Error, Refusal, topic};
use std::sync::Arc;
use std::time::Duration;

/// User properties that the daemon sets on what it delivers. A sender's own of these names are left out.
const STAMPS: [&str; 5] = ["id", "attempt", "from", "group", "topic"];
/// A pull is simply made again after this.
const PULL_WAIT: Duration = Duration::from_secs(3600);

/// A publish under one of the module's prefixes. Its user properties may hold options.
pub async fn request(queues: &mut Queues, unit: &mut Unit, envelope: &Envelope) -> Result<(), Error> {
    let (message, who) = (envelope.view(), envelope.sender());
    let address = Address::parse(message.topic)?;
    let (mut delay, mut group, mut key, mut ttl, mut others) = (None, None, None, None, Vec::new());
    for property in properties::decode(message.properties) {
        match (address.kind, property) {
            (Kind::Posts, Property::User("ttl", value)) => ttl = Some(duration("ttl", value)?),
            (Kind::Queue | Kind::Mailbox, Property::User("delay", value)) => delay = Some(duration("delay", value)?),
            (Kind::Queue | Kind::Mailbox, Property::User("group", value)) => group = Some(value.to_owned()),
            (Kind::Queue | Kind::Mailbox, Property::User("idempotency_key", value)) => key = Some(value.to_owned()),
            (Kind::Posts, Property::User(name, _)) if STAMPS.contains(&name) => (),
            _ => property.encode(&mut others)?,
        }
    }
    if address.kind == Kind::Posts {
        // The interval began to run before this transaction did, or after, by a moment.
        let interval = message.expires_at.map(|time| (time - unit.now() + 500) / 1000 * 1000);
        return queues.post(unit, who, &address, (message.payload, &others), ttl.or(interval)).await.map(drop);
    }
    job::check_key("group", group.as_deref())?;
    job::check_key("idempotency_key", key.as_deref())?;
    let content = Content::new(who, Message { topic: "", properties: &others, ..message });
    queues.send(unit, who, &address, vec![NewJob { content, delay, group, key }]).await.map(drop)
}

fn duration(name: &str, text: &str) -> Result<i64, Refusal> {
    let seconds = text
        .trim()
        .parse()
        .map_err(|_| Refusal::invalid(format!("`{name}` is {text:?}, which is no number of seconds")))?;
    settings::milliseconds(name, seconds, 0, MAX_DURATION)
}

/// A job as a message on its queue's topic.
fn serve(service: &QueueService, address: &Address, job: &Job) -> Served {
    let (message, head) = (job.content.message.view(), &job.head);
    let attempt = Some(head.attempts.to_string()).filter(|_| address.kind != Kind::Posts);
    let (id, sender) = (head.id.to_string(), service.sender_name(job));
    let values = [Some(id.as_str()), attempt.as_deref(), sender.as_deref(), head.group.as_deref(), job.content.topic()];
    let stamps = STAMPS.into_iter().zip(values).filter_map(|(name, value)| Some((name, value?)));
    let attributes = job.content.attributes().filter(|(name, _)| !STAMPS.contains(name));
    let others = properties::decode(message.properties).filter(|property| !matches!(property, Property::User(..)));
    let mut block = Vec::new();
    for property in others.chain(stamps.chain(attributes).map(|(name, value)| Property::User(name, value))) {
        // An SQS attribute can be longer than MQTT allows. The job still goes out.
        let _ = property.encode(&mut block);
    }
    let message = Message { topic: address.topic(), properties: &block, qos: Qos::AtLeastOnce, ..message };
    Served { receipt: head.position, message: Arc::new(Envelope::new(message, None)) }
}

pub struct Desk(pub Arc<QueueService>);

#[async_trait]
impl Owner for Desk {
    async fn serve(&self, ask: Ask) -> Result<Option<Arc<dyn Feed>>, Error> {
        let service = self.0.clone();
        if topic::has_wildcard(&ask.filter) {
            return match topic::split_level(&ask.filter).0 == Kind::Posts.prefix() {
                true => Ok(None),
                false => Err(Refusal::invalid("a wildcard takes no jobs or mail; subscribe to the exact name").into()),
            };
        }
        let address = Address::parse(&ask.filter)?;
        if address.kind == Kind::Posts {
            let follower = Follower::new(&service, ask.reader, address, ask.position).await?;
            return Ok(Some(Arc::new(LogFeed::new(follower))));
        }
        service.check_readable(&ask.reader, &address)?;
        if ask.qos == Qos::AtMostOnce {
            return Err(Refusal::invalid(format!(
                "taking from {address} needs QoS 1, since PUBACK says that a job is done"
            ))
            .into());
        }
        let node = service.context.cluster.as_ref().map_or(0, |cluster| cluster.roster().borrow().own);
        let lease = Lease::held_by(node, service.context.bus.new_key());
        service.holders.insert(lease);
        Ok(Some(Arc::new(Worker { service, who: ask.reader, address, lease, credit: ask.credit.unwrap_or(1) })))
    }
}

/// Holds its jobs for as long as its connection lasts.
struct Worker {
    service: Arc<QueueService>,
    who: Arc<Principal>,
    address: Address,
    lease: i64,
    credit: usize,
}

impl Worker {
    /// Acknowledges jobs that it holds, or with a `failure` gives them back.
    fn settle(&self, positions: &[i64], failure: Option<Failure<'static>>) {
        let receipts = Vec::from_iter(positions.iter().map(|&position| Receipt { position, lease: self.lease }));
        let address = self.address.clone();
        drop(self.service.write(0, |queues, unit| {
            Box::pin(async move {
                let (shelf, mut heads) = queues.find_receipts(unit, None, &address, &receipts).await?;
                heads.retain(|head| head.state == State::Leased);
                match failure {
                    Some(failure) => Ok(queues.fail(unit, shelf, heads, failure).await?),
                    None => queues.acknowledge(unit, shelf, &heads).await,
                }
            })
        }));
    }
}

#[async_trait]
impl Feed for Worker {
    fn credit(&self) -> usize {
        self.credit
    }

    async fn pull(&self, credit: usize) -> Result<Vec<Served>, Error> {
        let take = Take::new(self.who.clone(), credit, Lease::Held(self.lease));
        let jobs = self
            .service
            .context
            .stopping
            .run_until_cancelled(self.service.take(self.address.clone(), take, PULL_WAIT))
            .await;
        // The broker is about to close the connection, and say why.
        let Some(jobs) = jobs else { return std::future::pending().await };
        Ok(jobs?.iter().map(|job| serve(&self.service, &self.address, job)).collect())
    }

    fn acknowledge(&self, positions: &[i64]) {
        self.settle(positions, None);
    }

    fn fail(&self, positions: &[i64], setback: Setback) {
        let released = |error| Failure::Released { delay: None, error: Some(error) };
        let failure = match setback {
            Setback::Refused => released("its worker answered with an error code"),
            Setback::TooLarge => released("it is over its worker's Maximum Packet Size"),
            // The worker is not to blame, so the job goes back with the rest.
            Setback::Vanished if self.service.context.stopping.is_cancelled() => return,
            Setback::Vanished => Failure::Vanished,
        };
        self.settle(positions, Some(failure));
    }

    fn release(&self) {
        let lease = self.lease;
        self.service.holders.remove(&lease);
        drop(self.service.write(0, move |queues, unit| {
            Box::pin(async move {
                let held = sql::held(&mut unit.db, Some(lease)).await?;
                Ok(queues.take_back(unit, held).await?)
            })
        }));
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.service.holders.remove(&self.lease);
    }
}

#[async_trait]
impl Log for Follower {
    fn position(&self) -> i64 {
        self.after
    }

    async fn pull(&mut self, credit: usize) -> Result<Vec<Served>, Error> {
        let posts = self.next(credit).await?;
        Ok(posts.iter().map(|post| serve(&self.service, &self.address, post)).collect())
    }
}
