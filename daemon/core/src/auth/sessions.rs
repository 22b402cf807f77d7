//! Links that sign a browser in once. Its session is then a token that expires.

use super::User;
use super::secrets::{self, Digest};
use crate::{Context, StoreError};
use foldhash::HashMap;
use parking_lot::Mutex;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) const SESSION_LIFETIME: Duration = Duration::from_secs(30 * 24 * 3600);
pub(crate) const LINK_LIFETIME: Duration = Duration::from_secs(3600);

/// Which of a user's sessions were ended on purpose, by their tokens' ids. That may include some that have expired.
#[derive(Clone, Copy)]
pub enum SignOut {
    One(i64),
    AllBut(Option<i64>),
}

impl SignOut {
    pub fn includes(self, session: i64) -> bool {
        match self {
            SignOut::One(id) => id == session,
            SignOut::AllBut(id) => id != Some(session),
        }
    }
}

/// Each one's user, and when it was made.
pub(super) type Links = Mutex<HashMap<Digest, (i64, Instant)>>;

impl Context {
    pub async fn new_link(&self, user: &User) -> Result<String, StoreError> {
        let link = secrets::new_token();
        let digest = secrets::token_digest(link.as_bytes());
        if let Some(cluster) = &self.cluster {
            cluster.remember(&digest, user.id, LINK_LIFETIME).await?;
        } else {
            let mut links = self.auth.0.links.lock();
            links.retain(|_, (_, made_at)| made_at.elapsed() < LINK_LIFETIME);
            links.insert(digest, (user.id, Instant::now()));
        }
        Ok(link)
    }

    pub(crate) async fn use_link(&self, link: &str) -> Result<Option<Arc<User>>, StoreError> {
        let digest = secrets::token_digest(link.as_bytes());
        let user_id = match &self.cluster {
            Some(cluster) => cluster.take(&digest).await?,
            None => self
                .auth
                .0
                .links
                .lock()
                .remove(&digest)
                .filter(|link| link.1.elapsed() < LINK_LIFETIME)
                .map(|link| link.0),
        };
        Ok(user_id.and_then(|id| self.auth.user_by_id(id)))
    }
}
