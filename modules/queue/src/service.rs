//! The module's state outside the writer, and the way in for every protocol.

use crate::Config;
use crate::address::{Address, Kind};
use crate::follower::Channels;
use crate::job::Job;
use crate::keeper::{Queues, Reply, Take, sql};
use crate::settings::Settings;
use crate::sqs::{Credentials, MoveTasks};
use arc_swap::ArcSwap;
use dashmap::{DashMap, DashSet};
use messaging_core::auth::{Action, Principal};
use messaging_core::store::{Unit, Work};
use messaging_core::{Context, Error, Refusal, StoreError, clock};
use std::sync::Arc;
use std::time::Duration;

pub struct QueueService {
    pub(crate) context: Arc<Context>,
    pub(crate) config: ArcSwap<Config>,
    /// Each queue's settings, as last committed.
    pub(crate) settings: DashMap<Address, Arc<Settings>>,
    /// The leases of MQTT workers that are connected.
    pub(crate) holders: DashSet<i64>,
    pub(crate) channels: Channels,
    pub(crate) credentials: Credentials,
    pub(crate) move_tasks: MoveTasks,
}

/// Jobs in the order of their queue.
pub struct Page {
    pub jobs: Vec<Job>,
    /// The position to go on after, if there may be more.
    pub next: Option<i64>,
}

impl QueueService {
    pub(crate) fn new(context: Arc<Context>, config: Config) -> Self {
        let (settings, holders, channels, credentials, move_tasks) = Default::default();
        QueueService {
            context,
            config: ArcSwap::from_pointee(config),
            settings,
            holders,
            channels,
            credentials,
            move_tasks,
        }
    }

    /// Queues a unit of `bytes` at once, and resolves when it is on disk.
    pub(crate) fn write<T, W>(&self, bytes: usize, work: W) -> impl Future<Output = Result<T, Error>> + use<T, W>
    where
        T: Send + 'static,
        W: for<'a> FnOnce(&'a mut Queues, &'a mut Unit) -> Work<'a, T> + Send + 'static,
    {
        self.context.store.write(bytes, |writer| writer.with_keeper(work))
    }

    /// Leases jobs, waiting up to `wait` for the first. A job that arrives meanwhile is leased in its own commit.
    pub(crate) async fn take(&self, address: Address, take: Take, wait: Duration) -> Result<Vec<Job>, Error> {
        let (reply, mut answer) = Reply::new();
        let waiter = Some(reply.clone()).filter(|_| !wait.is_zero());
        let jobs = self
            .write(0, |queues, unit| Box::pin(async move { queues.take_or_wait(unit, &address, take, waiter).await }));
        let jobs = jobs.await?;
        if !jobs.is_empty() || wait.is_zero() {
            return Ok(jobs);
        }
        let answered = match self.context.stopping.run_until_cancelled(tokio::time::timeout(wait, &mut answer)).await {
            Some(Ok(answered)) => answered,
            _ if reply.withdraw() => return Ok(jobs),
            // The writer has begun to lease for it.
            _ => answer.await,
        };
        Ok(answered.map_err(|_| StoreError::new("a commit failed during the wait"))??)
    }

    /// Reads jobs, dead letters, mail or posts without taking them.
    pub(crate) async fn read(
        &self,
        who: &Principal,
        address: &Address,
        after: i64,
        limit: usize,
    ) -> Result<Page, Error> {
        self.check_readable(who, address)?;
        let db = &mut self.context.store.read().await?;
        let Some(shelf) = sql::shelf_of(db, address).await? else { return Ok(Page { jobs: Vec::new(), next: None }) };
        let (mut jobs, is_end) = sql::page(db, shelf, after, limit).await?;
        let next = jobs.last().filter(|_| !is_end).map(|job| job.head.position);
        let (lifetime, now) = (self.settings.get(address).and_then(|settings| settings.lifetime), clock::now());
        jobs.retain(|job| address.kind == Kind::Dead || !job.is_expired(lifetime, now));
        Ok(Page { jobs, next })
    }

    pub(crate) fn check_readable(&self, who: &Principal, address: &Address) -> Result<(), Refusal> {
        if address.kind != Kind::Dead || !who.may(Action::Manage, address.topic()) {
            who.check(Action::Subscribe, address.topic())?;
        }
        let exists = match address.kind {
            Kind::Mailbox => self.context.auth.user_by_name(address.name()).is_some(),
            Kind::Dead => self.settings.contains_key(&Address::unchecked(Kind::Queue, address.name())),
            Kind::Queue | Kind::Posts => self.settings.contains_key(address),
        };
        if exists { Ok(()) } else { Err(address.missing()) }
    }

    /// The name of a job's sender, if that is a user who still exists.
    pub(crate) fn sender_name(&self, job: &Job) -> Option<String> {
        let user = self.context.auth.user_by_id(job.content.sender);
        user.filter(|user| !user.name.is_empty()).map(|user| user.name.to_string())
    }
}
