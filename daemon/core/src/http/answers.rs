//! The bound on large answers that their clients have not read yet.

use crate::transfer::OWN_BYTES;
use axum::body::{Bytes, HttpBody};
use axum::response::Response;
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;
use tokio_util::sync::CancellationToken;

/// An answer is never refused, since its request has had its effect. The slowest readers make room for it.
#[derive(Clone, Default)]
pub(crate) struct Answers(Arc<Mutex<Unread>>);

#[derive(Default)]
struct Unread {
    last_number: u64,
    bytes: usize,
    /// Oldest first: its size, and what closes its connection.
    by_number: BTreeMap<u64, (usize, CancellationToken)>,
}

impl Answers {
    /// Counts a large answer until it is written, and cancels `too_slow` once it is the oldest of over `limit` bytes.
    pub(super) async fn hold(&self, answer: Response, limit: usize, too_slow: &CancellationToken) -> Response {
        let Some(size) = answer.size_hint().exact().map(|size| size as usize).filter(|&size| size > OWN_BYTES) else {
            return answer;
        };
        let (parts, body) = answer.into_parts();
        let bytes = axum::body::to_bytes(body, size).await.expect("a body of a known size is in memory");
        let mut unread = self.0.lock();
        (unread.last_number, unread.bytes) = (unread.last_number + 1, unread.bytes + size);
        while unread.bytes > limit
            && let Some((_, (size, connection))) = unread.by_number.pop_first()
        {
            unread.bytes -= size;
            connection.cancel();
        }
        let number = unread.last_number;
        unread.by_number.insert(number, (size, too_slow.clone()));
        Response::from_parts(parts, Bytes::from_owner(Held { bytes, number, all: self.clone() }).into())
    }
}

struct Held {
    bytes: Bytes,
    number: u64,
    all: Answers,
}

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        let mut unread = self.all.0.lock();
        unread.bytes -= unread.by_number.remove(&self.number).map_or(0, |(size, _)| size);
    }
}
