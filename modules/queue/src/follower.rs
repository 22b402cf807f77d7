//! Reading a topic of posts in order: from disk until caught up, and then live.

use crate::QueueService;
use crate::address::Address;
use crate::job::Job;
use crate::keeper::sql;
use dashmap::DashMap;
use messaging_core::auth::Principal;
use messaging_core::{Error, clock};
use std::sync::Arc;
use tokio::sync::broadcast::{self, error::TryRecvError};

/// A follower that is further behind than this reads from disk.
const LIVE_POSTS: usize = 256;
/// Larger posts are always read from disk, so that a slow follower pins little memory.
const MAX_LIVE_BYTES: usize = 16 << 10;

/// A new post, or `None` to say that the disk has to be read.
type Signal = Option<Arc<Job>>;

/// One for each topic that has followers.
#[derive(Default)]
pub struct Channels(DashMap<Address, broadcast::Sender<Signal>>);

impl Channels {
    pub fn announce(&self, address: &Address, post: Option<Job>) {
        if let Some(channel) = self.0.get(address) {
            let _ = channel.send(post.filter(|post| post.content.message.size() <= MAX_LIVE_BYTES).map(Arc::new));
        }
    }

    pub fn announce_to_all(&self) {
        self.0.iter().for_each(|channel| drop(channel.send(None)));
    }
}

pub struct Follower {
    pub service: Arc<QueueService>,
    who: Arc<Principal>,
    pub address: Address,
    /// The id of the last post that it has passed.
    pub after: i64,
    live: broadcast::Receiver<Signal>,
    is_caught_up: bool,
}

impl Follower {
    /// Starts behind the post `after`, or at the present.
    pub async fn new(
        service: &Arc<QueueService>,
        who: Arc<Principal>,
        address: Address,
        after: Option<i64>,
    ) -> Result<Self, Error> {
        service.check_readable(&who, &address)?;
        let live =
            service.channels.0.entry(address.clone()).or_insert_with(|| broadcast::Sender::new(LIVE_POSTS)).subscribe();
        let mut follower = Follower { service: service.clone(), who, address, after: 0, live, is_caught_up: false };
        follower.after = match after {
            Some(after) => after,
            None => sql::last_position(&mut service.context.store.read().await?, &follower.address).await?,
        };
        Ok(follower)
    }

    /// Waits for posts that have not expired, and returns up to `limit`. Dropping the future loses none.
    pub async fn next(&mut self, limit: usize) -> Result<Vec<Arc<Job>>, Error> {
        loop {
            let posts = match self.is_caught_up {
                false => self.read(limit).await?,
                true => {
                    let first = self.live.recv().await.unwrap_or_default();
                    self.service.check_readable(&self.who, &self.address)?;
                    self.take_live(first, limit)
                }
            };
            if !posts.is_empty() {
                return Ok(posts);
            }
        }
    }

    /// Up to `limit` of the posts that are there now.
    pub async fn read(&mut self, limit: usize) -> Result<Vec<Arc<Job>>, Error> {
        loop {
            let page = self.service.read(&self.who, &self.address, self.after, limit).await?;
            self.after = page.next.or(page.jobs.last().map(|post| post.head.id)).unwrap_or(self.after);
            self.is_caught_up = page.next.is_none();
            if self.is_caught_up || !page.jobs.is_empty() {
                return Ok(page.jobs.into_iter().map(Arc::new).collect());
            }
        }
    }

    fn take_live(&mut self, first: Signal, limit: usize) -> Vec<Arc<Job>> {
        let (mut posts, mut signal, now) = (Vec::new(), first, clock::now());
        while let Some(post) = signal {
            if post.head.id > self.after {
                self.after = post.head.id;
                posts.extend(Some(post).filter(|post| !post.is_expired(None, now)));
            }
            signal = match if posts.len() < limit { self.live.try_recv() } else { Err(TryRecvError::Empty) } {
                Err(TryRecvError::Empty) => return posts,
                next => next.unwrap_or_default(),
            };
        }
        // What was signalled so far is on disk.
        (self.live, self.is_caught_up) = (self.live.resubscribe(), false);
        posts
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        self.service.channels.0.remove_if(&self.address, |_, channel| channel.receiver_count() == 1);
    }
}
