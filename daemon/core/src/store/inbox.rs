//! The units that wait for the writer.

use super::{Work, Writer};
use crate::config::StoreConfig;
use crate::{Error, Refusal, StoreError};
use arc_swap::ArcSwap;
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use tokio::sync::Notify;
use tokio::time::Instant;

/// Units that could wait are committed anyway once they add up to this.
const EAGER_BYTES: usize = 256 << 10;
/// What a unit costs besides its payload.
const UNIT_OVERHEAD: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    /// Somebody waits for the commit.
    Now,
    /// It may wait for the next commit, up to `store.flush_interval`.
    Soon,
}

/// A unit with its types erased.
pub(super) trait Job: Send {
    /// Fails only with a store error; a refusal is kept for `finish`.
    fn run<'a>(&'a mut self, writer: &'a mut Writer) -> Work<'a, ()>;
    fn finish(self: Box<Self>, commit: Result<(), StoreError>);
}

struct TypedJob<W, D, T> {
    work: Option<W>,
    outcome: Option<Result<T, Refusal>>,
    done: D,
    hops: u8,
}

pub(super) fn job<T: Send + 'static>(
    work: impl for<'a> FnOnce(&'a mut Writer) -> Work<'a, T> + Send + 'static,
    done: impl FnOnce(Result<T, Error>) + Send + 'static,
) -> Box<dyn Job> {
    Box::new(TypedJob { work: Some(work), outcome: None, done, hops: super::HOPS.try_with(|hops| *hops).unwrap_or(0) })
}

impl<W, D, T> Job for TypedJob<W, D, T>
where
    W: for<'a> FnOnce(&'a mut Writer) -> Work<'a, T> + Send,
    D: FnOnce(Result<T, Error>) + Send,
    T: Send,
{
    fn run<'a>(&'a mut self, writer: &'a mut Writer) -> Work<'a, ()> {
        Box::pin(async move {
            if let Some(work) = self.work.take() {
                (writer.unit.first_hops, writer.unit.hops) = (self.hops, self.hops);
                self.outcome = Some(Error::split(work(writer).await)?);
                writer.unit.first_hops = 0;
            }
            Ok(())
        })
    }

    fn finish(self: Box<Self>, commit: Result<(), StoreError>) {
        (self.done)(match (commit, self.outcome) {
            (Ok(()), Some(outcome)) => outcome.map_err(Error::from),
            (commit, _) => Err(commit.err().unwrap_or_else(stopped).into()),
        });
    }
}

pub(super) fn stopped() -> StoreError {
    StoreError::new("the daemon is stopping")
}

#[derive(Default)]
struct Queue {
    jobs: VecDeque<(Box<dyn Job>, usize)>,
    bytes: usize,
    urgent: bool,
    /// When the oldest job has waited long enough.
    flush_at: Option<Instant>,
    closed: bool,
}

pub(super) struct Inbox {
    queue: Mutex<Queue>,
    arrived: Notify,
    /// Bytes queued or being committed.
    uncommitted: AtomicUsize,
    freed: Notify,
    max_uncommitted: AtomicUsize,
    pub config: ArcSwap<StoreConfig>,
}

impl Inbox {
    pub fn new(config: StoreConfig) -> Self {
        Inbox {
            queue: Mutex::default(),
            arrived: Notify::new(),
            uncommitted: AtomicUsize::new(0),
            freed: Notify::new(),
            max_uncommitted: config.max_uncommitted.bytes().into(),
            config: ArcSwap::from_pointee(config),
        }
    }

    pub fn configure(&self, config: StoreConfig) {
        self.max_uncommitted.store(config.max_uncommitted.bytes(), Ordering::Relaxed);
        self.config.store(config.into());
    }

    pub fn push(&self, job: Box<dyn Job>, bytes: usize, urgency: Urgency) {
        let bytes = bytes + UNIT_OVERHEAD;
        let mut queue = self.queue.lock();
        if queue.closed {
            drop(queue);
            return job.finish(Err(stopped()));
        }
        self.uncommitted.fetch_add(bytes, Ordering::Relaxed);
        queue.jobs.push_back((job, bytes));
        queue.bytes += bytes;
        if queue.urgent {
            return;
        }
        queue.urgent = urgency == Urgency::Now || queue.bytes >= EAGER_BYTES || self.is_busy();
        if queue.urgent || queue.flush_at.is_none() {
            queue.flush_at = Some(Instant::now() + self.config.load().flush_interval.0);
            self.arrived.notify_one();
        }
    }

    /// The next job and its size, which must be given to `release` after the commit.
    pub fn pop(&self) -> Option<(Box<dyn Job>, usize)> {
        let mut queue = self.queue.lock();
        let (job, bytes) = queue.jobs.pop_front()?;
        queue.bytes -= bytes;
        if queue.jobs.is_empty() {
            (queue.urgent, queue.flush_at) = (false, None);
        }
        Some((job, bytes))
    }

    pub fn release(&self, bytes: usize) {
        self.uncommitted.fetch_sub(bytes, Ordering::Relaxed);
        self.freed.notify_waiters();
    }

    /// Waits until a commit is called for, or until `deadline`. False once closed and empty.
    pub async fn wait(&self, deadline: Option<Instant>) -> bool {
        loop {
            let wake_at = {
                let queue = self.queue.lock();
                if queue.urgent || queue.closed {
                    return !queue.jobs.is_empty();
                }
                deadline.into_iter().chain(queue.flush_at).min()
            };
            match wake_at {
                Some(time) if time <= Instant::now() => return true,
                Some(time) => drop(tokio::time::timeout_at(time, self.arrived.notified()).await),
                None => self.arrived.notified().await,
            }
        }
    }

    pub fn is_busy(&self) -> bool {
        self.uncommitted.load(Ordering::Relaxed) >= self.max_uncommitted.load(Ordering::Relaxed)
    }

    pub async fn room(&self) {
        loop {
            let freed = self.freed.notified();
            if !self.is_busy() {
                return;
            }
            freed.await;
        }
    }

    pub fn close(&self) {
        self.queue.lock().closed = true;
        self.arrived.notify_one();
    }
}
