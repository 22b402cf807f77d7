//! A feed over something that is read in order, where a reader is only a position.

use super::{Feed, Served};
use crate::Error;
use async_trait::async_trait;
use parking_lot::Mutex;
use std::collections::BTreeMap;

const CREDIT: usize = 256;

#[async_trait]
pub trait Log: Send + 'static {
    /// Of the last entry that it has passed.
    fn position(&self) -> i64;

    /// As [`Feed::pull`]. A receipt is the entry's position, or 0 for one that is never read again.
    async fn pull(&mut self, credit: usize) -> Result<Vec<Served>, Error>;
}

struct Progress {
    passed: i64,
    /// By position: the one before it, where a reader who missed it has to resume.
    unacknowledged: BTreeMap<i64, i64>,
}

pub struct LogFeed<L> {
    log: tokio::sync::Mutex<L>,
    progress: Mutex<Progress>,
}

impl<L: Log> LogFeed<L> {
    pub fn new(log: L) -> Self {
        let progress = Progress { passed: log.position(), unacknowledged: BTreeMap::new() };
        LogFeed { log: log.into(), progress: progress.into() }
    }
}

#[async_trait]
impl<L: Log> Feed for LogFeed<L> {
    fn credit(&self) -> usize {
        CREDIT
    }

    async fn pull(&self, credit: usize) -> Result<Vec<Served>, Error> {
        let mut log = self.log.lock().await;
        let served = log.pull(credit).await?;
        let mut progress = self.progress.lock();
        for position in served.iter().map(|entry| entry.receipt).filter(|&position| position > 0) {
            let before = std::mem::replace(&mut progress.passed, position);
            progress.unacknowledged.insert(position, before);
        }
        progress.passed = log.position();
        Ok(served)
    }

    fn acknowledge(&self, positions: &[i64]) {
        let mut progress = self.progress.lock();
        positions.iter().for_each(|position| _ = progress.unacknowledged.remove(position));
    }

    fn position(&self) -> Option<i64> {
        let progress = self.progress.lock();
        Some(*progress.unacknowledged.values().next().unwrap_or(&progress.passed))
    }
}
