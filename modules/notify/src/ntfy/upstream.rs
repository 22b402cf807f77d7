//! Asking an upstream server to wake iPhones. It learns a digest of the topic's URL and the message's id, no more.

use crate::Notifications;
use crate::web::{Post, Web};
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderName};
use sha2::{Digest, Sha256};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Semaphore;

const MAX_WAITING: usize = 256;
const PAUSES_IN_SECONDS: [u64; 3] = [0, 2, 30];

pub struct Upstream {
    service: Arc<Notifications>,
    web: Web,
    places: Arc<Semaphore>,
}

impl Upstream {
    pub fn new(service: Arc<Notifications>) -> Self {
        Upstream {
            service,
            web: Web::new(Default::default(), Vec::new()),
            places: Arc::new(Semaphore::new(MAX_WAITING)),
        }
    }

    pub fn announce(self: Arc<Self>, topic: &str, id: String) {
        let Ok(place) = self.places.clone().try_acquire_owned() else {
            return tracing::warn!("{MAX_WAITING} requests wait for `notify.ntfy.upstream`, so an iPhone is not woken");
        };
        let topic = topic.to_owned();
        self.service.context.clone().spawn_until_stop(async move {
            let (_place, mut cause) = (place, String::new());
            for pause in PAUSES_IN_SECONDS {
                tokio::time::sleep(Duration::from_secs(pause)).await;
                let Some(post) = self.request(&topic, &id) else { return };
                let Err(failure) = self.web.post(post).await else { return };
                cause = failure.cause;
            }
            tracing::warn!(?cause, "`notify.ntfy.upstream` failed, so an iPhone is not woken");
        });
    }

    fn request(&self, topic: &str, id: &str) -> Option<Post> {
        let config = &self.service.config.load().ntfy;
        let digest = hex::encode(Sha256::digest(format!("{}/{topic}", config.base_url.as_ref()?)));
        let login = config
            .upstream_token
            .as_ref()
            .and_then(|token| Some((AUTHORIZATION, format!("Bearer {}", token.0).parse().ok()?)));
        Some(Post {
            url: format!("{}/{digest}", config.upstream.as_ref()?).parse().ok()?,
            is_trusted: true,
            headers: HeaderMap::from_iter([(HeaderName::from_static("x-poll-id"), id.parse().ok()?)]),
            credentials: login.into_iter().collect(),
            body: Vec::new(),
        })
    }
}
