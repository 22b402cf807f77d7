//! The module's state outside the writer.

use crate::notifiers::Channel;
use crate::preferences::Preferences;
use crate::record::Record;
use crate::resolver::{Offer, Policy};
use crate::tally::Tally;
use crate::{Config, sql, worker};
use arc_swap::{ArcSwap, ArcSwapOption};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use foldhash::HashMap;
use hmac::{Hmac, KeyInit, Mac};
use messaging_core::auth::{ANONYMOUS_ID, Principal, User};
use messaging_core::bus::Interest;
use messaging_core::metrics::Metrics;
use messaging_core::{Context, Module, StoreError};
use parking_lot::{Mutex, RwLock};
use serde_json::{Value, json};
use sha2::Sha256;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};
use tokio::sync::Notify;

const LINK_TAG_BYTES: usize = 16;

pub struct Notifications {
    pub(crate) context: Arc<Context>,
    pub(crate) config: ArcSwap<Config>,
    /// By user, for those who have any. Only the writer changes them.
    pub(crate) preferences: RwLock<HashMap<i64, Arc<Preferences>>>,
    /// Signs unsubscribe links.
    pub(crate) secret: ArcSwapOption<Vec<u8>>,
    pub(crate) tallies: Mutex<HashMap<String, Tally>>,
    pub(crate) ntfy_messages: AtomicU64,
    /// Wakes each notifier's worker. A worker starts with its first delivery.
    bells: Mutex<HashMap<String, Arc<Notify>>>,
}

pub fn hmac(key: &[u8]) -> Hmac<Sha256> {
    Hmac::new_from_slice(key).expect("HMAC takes a key of any length")
}

impl Notifications {
    pub(crate) fn new(context: Arc<Context>, config: Config) -> Self {
        let (preferences, secret, tallies, ntfy_messages, bells) = Default::default();
        Notifications {
            context,
            config: ArcSwap::from_pointee(config),
            preferences,
            secret,
            tallies,
            ntfy_messages,
            bells,
        }
    }

    pub(crate) fn announce_interest(&self) {
        let book = &self.config.load().book;
        let interest = Some(book.filters.clone() as Arc<dyn Interest>).filter(|_| !book.resolvers.is_empty());
        self.context.bus.set_interest(Self::NAME, interest);
    }

    pub(crate) fn preferences_of(&self, user_id: i64) -> Arc<Preferences> {
        static NONE: LazyLock<Arc<Preferences>> = LazyLock::new(Arc::default);
        self.preferences.read().get(&user_id).unwrap_or(&NONE).clone()
    }

    /// Whether one of these recipients has a place on. Only the admin can have what is private sent to a place.
    pub(crate) fn is_place_wanted(
        &self,
        policy: &Policy,
        place: &Channel,
        record: &Record,
        users: &[Arc<User>],
    ) -> bool {
        let stranger = || self.context.auth.user_by_id(ANONYMOUS_ID).map(|user| Principal::standing(user, ""));
        users.iter().any(|user| self.preferences_of(user.id).is_on(policy, &place.name))
            && (policy.offer(&place.name) == Offer::Active
                || stranger().is_some_and(|it| it.is_let_in(&record.facts.topic)))
    }

    /// While this daemon is the one that sends deliveries: a number that is another each time it comes to be.
    pub(crate) fn turn_to_send(&self) -> Option<i64> {
        self.context.cluster.as_ref().map_or(Some(0), |cluster| cluster.lead())
    }

    pub(crate) fn wake_worker(self: &Arc<Self>, notifier: String) {
        let mut bells = self.bells.lock();
        let bell = bells.entry(notifier).or_insert_with_key(|notifier| {
            let bell = Arc::<Notify>::default();
            self.context.spawn_until_stop(worker::run(self.clone(), notifier.clone(), bell.clone()));
            bell
        });
        bell.notify_one();
    }

    pub(crate) fn wake_all_workers(&self) {
        self.bells.lock().values().for_each(|bell| bell.notify_one());
    }

    fn sign(&self, text: &[u8]) -> Hmac<Sha256> {
        hmac(self.secret.load().as_ref().expect("the keeper loads before anything runs")).chain_update(text)
    }

    /// A key of this installation's. No link's claim reads like its purpose.
    pub(crate) fn key_for(&self, purpose: &str) -> [u8; 32] {
        self.sign(purpose.as_bytes()).finalize().into_bytes().into()
    }

    /// The same for every attempt, and unlike those of other installations.
    pub(crate) fn delivery_name(&self, id: i64) -> String {
        format!("msg_{}_{id}", hex::encode(&self.sign(b"installation").finalize().into_bytes()[..6]))
    }

    pub(crate) fn unsubscribe_url(&self, user_id: i64, rule: &str, notifier: &str) -> String {
        let claim = format!("{user_id}/{rule}/{notifier}").into_bytes();
        let token =
            URL_SAFE_NO_PAD.encode([&self.sign(&claim).finalize().into_bytes()[..LINK_TAG_BYTES], &claim].concat());
        format!("{}/api/v1/notify/unsubscribe/{token}", self.context.public_url())
    }

    /// The user, rule and notifier of an unsubscribe link.
    pub(crate) fn read_unsubscribe_token(&self, token: &str) -> Option<(i64, String, String)> {
        let bytes = URL_SAFE_NO_PAD.decode(token).ok()?;
        let (tag, claim) = bytes.split_at_checked(LINK_TAG_BYTES)?;
        self.sign(claim).verify_truncated_left(tag).ok()?;
        let mut parts = str::from_utf8(claim).ok()?.split('/');
        Some((parts.next()?.parse().ok()?, parts.next()?.into(), parts.next()?.into()))
    }

    pub(crate) async fn add_metrics(&self, metrics: &mut Metrics) -> Result<(), StoreError> {
        let (pending, failed) = sql::count_deliveries(&mut self.context.store.read().await?).await?;
        metrics.gauge("pending_deliveries", "Deliveries that are still to be sent", pending);
        metrics.gauge("failed_deliveries", "Deliveries that wait for a manual retry", failed);
        metrics.counter("ntfy_messages", "Messages on ntfy topics", self.ntfy_messages.load(Ordering::Relaxed));
        let tallies = self.tallies.lock();
        metrics.counters(
            "accepted_events",
            "Events that a rule accepted",
            "rule",
            tallies.iter().map(|(rule, it)| (rule, it.accepted)),
        );
        metrics.counters(
            "faulty_events",
            "Events that a rule had a fault with",
            "rule",
            tallies.iter().map(|(rule, it)| (rule, it.faults)),
        );
        Ok(())
    }

    pub(crate) async fn report(&self) -> Result<Value, StoreError> {
        let (pending, failed) = sql::count_deliveries(&mut self.context.store.read().await?).await?;
        let (tallies, config) = (self.tallies_of_all_nodes().await, self.config.load());
        Ok(json!({
            "rules": config.book.resolvers.len(),
            "accepted_events": tallies.values().map(|tally| tally.accepted).sum::<u64>(),
            "faulty_events": tallies.values().map(|tally| tally.faults).sum::<u64>(),
            "pending_deliveries": pending,
            "failed_deliveries": failed,
            "warnings": Vec::from_iter((failed > 0).then(|| format!("{failed} deliveries have failed; see `messagingd notify log --state failed`"))),
        }))
    }
}
