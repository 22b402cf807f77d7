//! Links that sign a browser in once. Its session is then a token that expires.

use super::secrets::{self, Digest};
use super::{Auth, User};
use foldhash::HashMap;
use parking_lot::Mutex;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) const SESSION_LIFETIME: Duration = Duration::from_secs(30 * 24 * 3600);
pub(crate) const LINK_LIFETIME: Duration = Duration::from_secs(3600);

/// Each one's user, and when it was made.
pub(super) type Links = Mutex<HashMap<Digest, (i64, Instant)>>;

impl Auth {
    pub fn new_link(&self, user: &User) -> String {
        let (link, mut links) = (secrets::new_token(), self.0.links.lock());
        links.retain(|_, (_, made_at)| made_at.elapsed() < LINK_LIFETIME);
        links.insert(secrets::token_digest(link.as_bytes()), (user.id, Instant::now()));
        link
    }

    pub(crate) fn use_link(&self, link: &str) -> Option<Arc<User>> {
        let (user_id, made_at) = self.0.links.lock().remove(&secrets::token_digest(link.as_bytes()))?;
        self.user_by_id(user_id).filter(|_| made_at.elapsed() < LINK_LIFETIME)
    }
}
