//! What a module says to itself on other nodes without storing it.

use super::Cluster;
use super::link::Link;
use futures_util::future::join_all;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::sync::Arc;
use std::time::Duration;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);

/// The handlers run on the task that reads NATS, in the order that the other node spoke. They must not wait.
pub trait Channel: Send + Sync + 'static {
    const NAME: &'static str;
    type Key: Serialize + DeserializeOwned;
    type Value: Serialize + DeserializeOwned;
    type Signal: Serialize + DeserializeOwned;
    type Answer: Serialize + DeserializeOwned;

    /// Another node has set a value, or has withdrawn it or left. It is called once for each change.
    fn handle_advert(&self, node: i64, key: Self::Key, value: Option<Self::Value>);

    fn handle_signal(&self, node: i64, signal: Self::Signal) -> Self::Answer;
}

pub(super) trait Erased: Send + Sync {
    fn advert(&self, node: i64, key: &[u8], value: Option<&[u8]>) -> postcard::Result<()>;
    fn signal(&self, node: i64, signal: &[u8]) -> postcard::Result<Vec<u8>>;
}

impl<C: Channel> Erased for C {
    fn advert(&self, node: i64, key: &[u8], value: Option<&[u8]>) -> postcard::Result<()> {
        self.handle_advert(node, postcard::from_bytes(key)?, value.map(postcard::from_bytes).transpose()?);
        Ok(())
    }

    fn signal(&self, node: i64, signal: &[u8]) -> postcard::Result<Vec<u8>> {
        Ok(pack(&self.handle_signal(node, postcard::from_bytes(signal)?)))
    }
}

fn pack(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("what nodes exchange has a fixed shape")
}

impl Cluster {
    /// Call it while the module is built.
    pub fn open<C: Channel>(&self, channel: C) {
        self.0.channels.write().push((C::NAME, Arc::new(channel)));
    }

    /// Sets or withdraws a value that all nodes know for as long as this one is among them.
    pub fn advertise<C: Channel>(&self, key: &C::Key, value: Option<&C::Value>) {
        let (key, value, mut adverts) = (pack(&(C::NAME, key)), value.map(pack), self.0.adverts.lock());
        if adverts.get(&key) != value.as_ref() {
            self.0.links.load().values().for_each(|link| link.advertise(&key, value.as_deref()));
            match value {
                Some(value) => adverts.insert(key, value),
                None => adverts.remove(&key),
            };
        }
    }

    /// Sends to one node, or to all others. Like QoS 0, it is dropped for one that is out of reach or far behind.
    /// Returns whether it is on its way to all of them.
    pub fn signal<C: Channel>(&self, to: Option<i64>, signal: &C::Signal) -> bool {
        let (signal, links) = (pack(&(C::NAME, signal)), self.0.links.load());
        let links = links.values().filter(|link| to.is_none_or(|node| node == link.node));
        links.filter(|link| !self.count(1, link.signal(&signal))).count() == 0
    }

    /// The answers of the nodes that are in reach. They have then handled all that this one said before.
    pub async fn ask<C: Channel>(&self, signal: &C::Signal) -> Vec<C::Answer> {
        let signal = pack(&(C::NAME, signal));
        let asked = Vec::from_iter(self.0.links.load().values().filter_map(|link: &Arc<Link>| link.ask(&signal)));
        let answers = join_all(asked.into_iter().map(|answer| tokio::time::timeout(ANSWER_TIMEOUT, answer))).await;
        answers.into_iter().filter_map(|answer| postcard::from_bytes(&answer.ok()?.ok()?).ok()).collect()
    }

    /// Calls the channel whose name is at the front of `bytes`. Its module may be switched off here.
    pub(super) fn dispatch<T>(
        &self,
        bytes: &[u8],
        call: impl FnOnce(&dyn Erased, &[u8]) -> postcard::Result<T>,
    ) -> Option<T> {
        let (name, rest) = postcard::take_from_bytes::<&str>(bytes).ok()?;
        let channel = self.0.channels.read().iter().find(|(own, _)| *own == name)?.1.clone();
        call(&*channel, rest)
            .inspect_err(|error| tracing::warn!(channel = name, %error, "another node is not understood"))
            .ok()
    }

    pub(super) fn count(&self, messages: usize, were_sent: bool) -> bool {
        let counter = if were_sent { &self.0.sent } else { &self.0.dropped };
        counter.fetch_add(messages as u64, std::sync::atomic::Ordering::Relaxed);
        were_sent
    }
}
