//! Users' access keys, as last committed.

use messaging_core::auth::random_bytes;
use parking_lot::RwLock;
use std::collections::HashMap;

/// Each access key with its user's id and its secret.
#[derive(Default)]
pub struct Credentials(RwLock<HashMap<String, (i64, String)>>);

/// An access key and a secret, without any character that a URL would need to escape.
pub fn new_credentials() -> (String, String) {
    (format!("MDK{}", hex::encode_upper(random_bytes::<9>())), hex::encode(random_bytes::<20>()))
}

impl Credentials {
    pub fn get(&self, access_key: &str) -> Option<(i64, String)> {
        self.0.read().get(access_key).cloned()
    }

    pub fn set(&self, user_id: i64, pair: Option<(String, String)>) {
        let mut keys = self.0.write();
        keys.retain(|_, (user, _)| *user != user_id);
        keys.extend(pair.map(|(access_key, secret)| (access_key, (user_id, secret))));
    }

    pub fn replace_all(&self, all: Vec<(i64, String, String)>) {
        *self.0.write() =
            all.into_iter().map(|(user_id, access_key, secret)| (access_key, (user_id, secret))).collect();
    }
}
