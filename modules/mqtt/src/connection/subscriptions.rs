//! SUBSCRIBE and UNSUBSCRIBE: decide, store, answer, and only then let messages flow.

use super::Connection;
use super::replay::Replay;
use crate::client::{Route, Subscription, log_client};
use crate::codec::{Fault, Reason, Subscribe, SubscribeOptions, Unsubscribe};
use crate::feed::FeedTask;
use crate::filter;
use crate::sessions::{Sessions, StoredSubscription};
use compact_str::CompactString;
use foldhash::HashMap;
use messaging_core::auth::{Action, Reach};
use messaging_core::bus::{Ask, Feed, Owner, Qos, Reservation, Routes, STATISTICS_PREFIX};
use messaging_core::{Error, topic};
use std::sync::Arc;

pub enum Request {
    Subscribe(Subscribe),
    Unsubscribe(Unsubscribe),
}

/// A subscription that was granted and is not active yet.
struct Granted {
    stored: StoredSubscription,
    /// Set if its owner newly serves it.
    feed: Option<Arc<dyn Feed>>,
}

/// The outcome of some requests for each filter they name, in the order of first mention; `None` removes it.
#[derive(Default)]
struct Changes {
    list: Vec<(CompactString, Option<Granted>)>,
    index: HashMap<CompactString, usize>,
}

impl Changes {
    fn set(&mut self, filter: CompactString, change: Option<Granted>) {
        match self.index.get(&filter) {
            Some(&index) => self.list[index].1 = change,
            None => {
                self.index.insert(filter.clone(), self.list.len());
                self.list.push((filter, change));
            }
        }
    }

    fn get(&self, filter: &str) -> Option<&Option<Granted>> {
        self.index.get(filter).map(|&index| &self.list[index].1)
    }
}

impl Connection {
    pub(super) async fn change_subscriptions(&mut self, requests: Vec<Request>) -> Result<(), Error> {
        let (mut changes, mut replies, dialect) = (Changes::default(), Vec::new(), self.client.dialect);
        let mut room = Reservation::new(&self.broker.context);
        for request in requests {
            match request {
                Request::Subscribe(Subscribe { packet_id, filters }) => {
                    let mut results = Vec::new();
                    for (filter, options) in filters {
                        results.push(self.grant(&mut changes, &mut room, filter, options).await?);
                    }
                    if let Some(fault) = results.iter().find_map(|result| result.as_ref().err()) {
                        self.log_refusal("subscription", fault.cause());
                    }
                    dialect.subscribe_ack(&mut replies, packet_id, &results);
                }
                Request::Unsubscribe(Unsubscribe { packet_id, filters }) => {
                    let mut existed = Vec::new();
                    for filter in filters {
                        existed.push(self.exists(&changes, &filter));
                        if existed.ends_with(&[true]) {
                            self.subscription_weight -= filter::weight(&filter);
                            changes.set(filter, None);
                        }
                    }
                    dialect.unsubscribe_ack(&mut replies, packet_id, &existed);
                }
            }
        }
        self.store_changes(&changes).await?;
        // Only this task writes to the socket, so the client sees this after the subscriptions are active.
        self.client.mailbox.lock().outbound.reply(&replies);
        self.activate(changes.list).await;
        Ok(())
    }

    /// Takes up the subscriptions of a session that is resumed.
    pub(super) async fn restore_subscriptions(&mut self, subscriptions: Vec<StoredSubscription>) -> Result<(), Error> {
        let mut changes = Vec::new();
        for stored in subscriptions {
            self.has_joined_group |= filter::is_shared(&stored.filter);
            self.subscription_weight += filter::weight(&stored.filter);
            match Error::split(self.ask_owner(&stored).await)? {
                Ok(feed) => changes.push((stored.filter.clone(), Some(Granted { stored, feed }))),
                Err(refusal) => {
                    log_client!(warn, self.client, "a stored subscription is inactive for now: {refusal}");
                    let Some((owner, ask)) = self.owner_and_ask(&stored) else { continue };
                    let task =
                        FeedTask::spawn_once_served(self.client.clone(), stored.options.delivery.into(), owner, ask);
                    let subscription = Subscription { options: stored.options, route: Route::Dormant(task) };
                    self.client.subscriptions.lock().insert(stored.filter, subscription);
                }
            }
        }
        self.activate(changes).await;
        Ok(())
    }

    fn exists(&self, changes: &Changes, filter: &str) -> bool {
        changes.get(filter).map_or_else(|| self.client.subscriptions.lock().contains_key(filter), Option::is_some)
    }

    async fn grant(
        &mut self,
        changes: &mut Changes,
        room: &mut Reservation,
        filter: CompactString,
        mut options: SubscribeOptions,
    ) -> Result<Result<Qos, Fault>, Error> {
        let existed = self.exists(changes, &filter);
        let added = if existed { 0 } else { filter::weight(&filter) };
        if let Err(fault) = self.check_filter(&filter, added) {
            return Ok(Err(fault));
        }
        if !existed && let Err(refusal) = room.add(&filter, self.is_stored(&filter)) {
            return Ok(Err(refusal.into()));
        }
        if self.client.is_bridge && !filter::is_shared(&filter) {
            (options.delivery.no_local, options.delivery.retain_as_published) = (true, true);
        }
        // [MQTT-3.3.1-9], [MQTT-3.3.1-10], [MQTT-3.3.1-11]
        let earlier = changes.get(&filter).and_then(|change| change.as_ref()?.stored.replay_from.clone());
        let replays = options.retain_handling == 0 || (options.retain_handling == 1 && !existed);
        let replay_from = earlier.or(replays.then(String::new));
        let mut stored = StoredSubscription { filter: filter.clone(), options, replay_from, position: None };

        // Clients subscribe again after resuming. That must not take back the jobs they are working on.
        let served = self.client.subscriptions.lock().get(&filter).and_then(|subscription| {
            matches!(subscription.route, Route::Feed(_)).then_some(subscription.options.delivery.qos)
        });
        if served == Some(options.delivery.qos.min(Qos::AtLeastOnce)) && changes.get(&filter).is_none() {
            return Ok(Ok(options.delivery.qos.min(Qos::AtLeastOnce)));
        }
        let feed = match Error::split(self.ask_owner(&stored).await)? {
            Ok(feed) => feed,
            Err(refusal) => return Ok(Err(refusal.into())),
        };
        if let Some(feed) = &feed {
            // What an owner takes back goes to another reader, so it cannot be exactly once.
            stored.options.delivery.qos = options.delivery.qos.min(Qos::AtLeastOnce);
            stored.position = feed.position();
        }
        let qos = stored.options.delivery.qos;
        self.subscription_weight += added;
        changes.set(filter, Some(Granted { stored, feed }));
        Ok(Ok(qos))
    }

    /// `added` is the weight that it adds to the client's subscriptions.
    fn check_filter(&self, filter: &str, added: u32) -> Result<(), Fault> {
        let (topics, reader) = (filter::topics(filter), &self.client.principal);
        if let Err(refusal) = Routes::check_subscribe(reader, topics) {
            // What `deny` hides gets the code for a reason that is not revealed (MQTT 5, 3.9.3).
            return Err(match reader.reach(Action::Subscribe, topics) {
                Reach::Denied => Fault::new(Reason::UNSPECIFIED_ERROR, refusal.reason),
                _ => refusal.into(),
            });
        }
        if filter::is_shared(filter) && self.broker.context.bus.routes().owner_of(topics).is_some() {
            let cause = format!("{topics:?} cannot be shared; subscribe to it without $share");
            return Err(Fault::new(Reason::SHARED_SUBSCRIPTIONS_NOT_SUPPORTED, cause));
        }
        if self.is_stored(filter) {
            topic::check_storable(filter, "a stored or shared filter")?;
        }

        let limit = self.config.max_subscriptions.get();
        if added > 0 && self.subscription_weight.saturating_add(added) > limit {
            return Err(Fault::new(
                Reason::QUOTA_EXCEEDED,
                format!("a client has at most `mqtt.max_subscriptions`, {limit}"),
            ));
        }
        Ok(())
    }

    fn is_stored(&self, filter: &str) -> bool {
        self.client.session().is_some() || filter::is_shared(filter)
    }

    async fn ask_owner(&self, subscription: &StoredSubscription) -> Result<Option<Arc<dyn Feed>>, Error> {
        let Some((owner, ask)) = self.owner_and_ask(subscription) else { return Ok(None) };
        owner.serve(ask).await
    }

    fn owner_and_ask(&self, subscription: &StoredSubscription) -> Option<(Arc<dyn Owner>, Ask)> {
        let owner = self.broker.context.bus.routes().owner_of(&subscription.filter)?;
        let ask = Ask {
            reader: self.client.principal.clone(),
            filter: subscription.filter.to_string(),
            qos: subscription.options.delivery.qos,
            position: subscription.position,
            credit: self.client.asked_credit.map(usize::from),
        };
        Some((owner, ask))
    }

    async fn store_changes(&mut self, changes: &Changes) -> Result<(), Error> {
        let to_store = |granted: &Granted| {
            let mut stored = granted.stored.clone();
            // Only a replay that goes through the backlog is worth resuming.
            stored
                .replay_from
                .take_if(|_| stored.options.delivery.qos == Qos::AtMostOnce || !topic::is_plain(&stored.filter));
            stored
        };
        let stored = changes.list.iter().filter(|(filter, _)| self.is_stored(filter));
        let stored: Vec<_> = stored.map(|(filter, change)| (filter.clone(), change.as_ref().map(to_store))).collect();
        if stored.is_empty() {
            return Ok(());
        }
        self.has_joined_group |= stored.iter().any(|(filter, _)| filter::is_shared(filter));
        let client = self.client.clone();
        let written = self.broker.context.store.write_with(|sessions: &mut Sessions, unit| {
            Box::pin(async move { sessions.change_subscriptions(unit, &client, stored.into_iter()).await })
        });
        written.await
    }

    async fn activate(&mut self, changes: Vec<(CompactString, Option<Granted>)>) {
        let is_held = self.change_replays(|waiting| {
            if !waiting.is_empty() {
                let ends =
                    |change: &Option<Granted>| change.as_ref().is_none_or(|new| new.stored.replay_from.is_some());
                let ended =
                    foldhash::HashSet::from_iter(changes.iter().filter(|(_, c)| ends(c)).map(|(filter, _)| filter));
                waiting.retain(|replay| !ended.contains(&replay.filter));
            }
            // A shared subscription gets no retained messages, and no other `$` topic has any.
            let granted =
                changes.iter().filter_map(|(filter, change)| change.as_ref().filter(|_| topic::is_plain(filter)));
            waiting.extend(granted.filter_map(|Granted { stored, .. }| {
                let (filter, matched) = (stored.filter.clone(), stored.options.delivery.into());
                Some(Replay { filter, matched, from: stored.replay_from.clone()? })
            }));
        });
        for (filter, change) in changes {
            let old = match change {
                Some(granted) => self.start_route(granted),
                None => self.client.subscriptions.lock().remove(&filter),
            };
            old.into_iter().for_each(|old| self.stop_route(&filter, old));
        }
        // Before the replay, or a retained message could fall between it and the live ones.
        self.broker.context.settle().await;
        if is_held {
            self.request_replay_page();
        }
    }

    /// Returns the subscription that it replaces, unless the new one has taken over its route. [MQTT-3.8.4-4]
    fn start_route(&self, Granted { stored, feed }: Granted) -> Option<Subscription> {
        let StoredSubscription { filter, options, replay_from, .. } = stored;
        let (bus, client) = (&self.broker.context.bus, &self.client);
        let route = if let Some(feed) = feed {
            Route::Feed(FeedTask::spawn(client.clone(), filter.clone(), options.delivery.into(), feed))
        } else if filter::is_shared(&filter) {
            self.broker.live_groups.join(&filter, client, options.delivery);
            Route::Group
        } else {
            bus.subscribe(&filter, client.key, options.delivery, client.clone());
            Route::Bus
        };
        if replay_from.is_some() && topic::split_level(&filter).0 == STATISTICS_PREFIX {
            self.broker.send_statistics(client, &filter, &options.delivery.into());
        }
        let kind = std::mem::discriminant(&route);
        let old = client.subscriptions.lock().insert(filter, Subscription { options, route });
        old.filter(|old| std::mem::discriminant(&old.route) != kind)
    }

    pub(super) fn stop_route(&self, filter: &str, subscription: Subscription) {
        let bus = &self.broker.context.bus;
        match subscription.route {
            Route::Bus => bus.unsubscribe(filter, self.client.key),
            Route::Group => self.broker.live_groups.leave(filter, &self.client),
            Route::Feed(_) | Route::Dormant(_) => (),
        }
    }
}
