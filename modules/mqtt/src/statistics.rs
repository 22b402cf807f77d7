//! The broker's counters, and Mosquitto's `$SYS` topics made from them.

use crate::Broker;
use crate::census::{Answer, Question};
use crate::client::Client;
use crate::outbound::Delivery;
use crate::sessions::{LongBacklog, Sessions, sql};
use messaging_core::auth::Action;
use messaging_core::bus::{Matched, Message, Qos};
use messaging_core::metrics::Metrics;
use messaging_core::{Error, retained, topic};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use tokio::sync::Notify;

#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub fn add(&self, amount: usize) {
        if amount > 0 {
            self.0.fetch_add(amount as u64, Ordering::Relaxed);
        }
    }

    fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

#[derive(Default)]
pub struct Statistics {
    pub bytes_received: Counter,
    bytes_sent: Counter,
    pub messages_received: Counter,
    messages_sent: Counter,
    pub messages_refused: Counter,
    /// By a cap on backlogs, and for connections that have ended.
    pub messages_dropped: Arc<Counter>,
    pub most_clients: AtomicU64,
    /// New subscribers that wait for the current values.
    newcomers: Mutex<Vec<(Arc<Client>, String, Matched)>>,
    newcomer_arrived: Notify,
}

impl Statistics {
    #[inline]
    pub fn count_sent(&self, bytes: usize, messages: u32) {
        self.bytes_sent.add(bytes);
        self.messages_sent.add(messages as usize);
    }
}

/// What each node counts for itself.
#[derive(Serialize, Deserialize)]
pub struct Traffic {
    clients: u64,
    subscriptions: u64,
    messages_received: u64,
    messages_sent: u64,
    messages_refused: u64,
    messages_dropped: u64,
    bytes_received: u64,
    bytes_sent: u64,
}

impl Traffic {
    fn add(&mut self, other: &Traffic) {
        self.clients += other.clients;
        self.subscriptions += other.subscriptions;
        self.messages_received += other.messages_received;
        self.messages_sent += other.messages_sent;
        self.messages_refused += other.messages_refused;
        self.messages_dropped += other.messages_dropped;
        self.bytes_received += other.bytes_received;
        self.bytes_sent += other.bytes_sent;
    }
}

#[derive(Serialize)]
pub struct Report {
    #[serde(flatten)]
    traffic: Traffic,
    stored_sessions: u64,
    offline_sessions: u64,
    queued_messages: u64,
    long_backlogs: Vec<LongBacklog>,
    #[serde(skip)]
    retained: u64,
}

impl Report {
    pub fn add_metrics(&self, metrics: &mut Metrics) {
        metrics.gauge("clients", "Connected clients", self.traffic.clients);
        metrics.gauge("subscriptions", "Their subscriptions", self.traffic.subscriptions);
        metrics.gauge("stored_sessions", "Stored sessions", self.stored_sessions);
        metrics.gauge("offline_sessions", "Stored sessions without a connection", self.offline_sessions);
        metrics.gauge("queued_messages", "Messages in their backlogs", self.queued_messages);
        metrics.counter("received_messages", "Messages from clients", self.traffic.messages_received);
        metrics.counter("sent_messages", "Messages to clients", self.traffic.messages_sent);
        metrics.counter("refused_messages", "Publishes that were refused", self.traffic.messages_refused);
        metrics.counter(
            "dropped_messages",
            "Messages dropped for slow readers and by `max_backlog`",
            self.traffic.messages_dropped,
        );
        metrics.counter("received_bytes", "Bytes from clients", self.traffic.bytes_received);
        metrics.counter("sent_bytes", "Bytes to clients", self.traffic.bytes_sent);
    }
}

type Reading = fn(&Report, &Broker) -> String;

const TOPICS: &[(&str, Reading)] = &[
    ("$SYS/broker/version", |_, _| format!("messagingd version {}", env!("CARGO_PKG_VERSION"))),
    ("$SYS/broker/uptime", |_, broker| format!("{} seconds", broker.started.elapsed().as_secs())),
    ("$SYS/broker/clients/connected", |now, _| now.traffic.clients.to_string()),
    ("$SYS/broker/clients/active", |now, _| now.traffic.clients.to_string()),
    ("$SYS/broker/clients/disconnected", |now, _| now.offline_sessions.to_string()),
    ("$SYS/broker/clients/inactive", |now, _| now.offline_sessions.to_string()),
    ("$SYS/broker/clients/total", |now, _| (now.traffic.clients + now.offline_sessions).to_string()),
    ("$SYS/broker/clients/maximum", |_, broker| broker.statistics.most_clients.load(Ordering::Relaxed).to_string()),
    ("$SYS/broker/subscriptions/count", |now, _| now.traffic.subscriptions.to_string()),
    ("$SYS/broker/retained messages/count", |now, _| now.retained.to_string()),
    ("$SYS/broker/messages/stored", |now, _| (now.retained + now.queued_messages).to_string()),
    ("$SYS/broker/store/messages/count", |now, _| (now.retained + now.queued_messages).to_string()),
    ("$SYS/broker/messages/received", |now, _| now.traffic.messages_received.to_string()),
    ("$SYS/broker/messages/sent", |now, _| now.traffic.messages_sent.to_string()),
    ("$SYS/broker/publish/messages/received", |now, _| now.traffic.messages_received.to_string()),
    ("$SYS/broker/publish/messages/sent", |now, _| now.traffic.messages_sent.to_string()),
    ("$SYS/broker/publish/messages/dropped", |now, _| now.traffic.messages_dropped.to_string()),
    ("$SYS/broker/bytes/received", |now, _| now.traffic.bytes_received.to_string()),
    ("$SYS/broker/bytes/sent", |now, _| now.traffic.bytes_sent.to_string()),
];

impl Broker {
    pub(crate) fn traffic(&self) -> Traffic {
        let (counters, clients) = (&self.statistics, self.clients());
        let dropped: u64 = clients.iter().map(|client| client.mailbox.lock().outbound.dropped).sum();
        Traffic {
            clients: clients.len() as u64,
            subscriptions: clients.iter().map(|client| client.subscriptions.lock().len() as u64).sum(),
            messages_received: counters.messages_received.get(),
            messages_sent: counters.messages_sent.get(),
            messages_refused: counters.messages_refused.get(),
            messages_dropped: counters.messages_dropped.get() + dropped,
            bytes_received: counters.bytes_received.get(),
            bytes_sent: counters.bytes_sent.get(),
        }
    }

    pub(crate) async fn report(&self) -> Result<Report, Error> {
        let (traffic, store) = (self.traffic(), &self.context.store);
        let retained = retained::count(store).await?.unsigned_abs();
        let (stored_sessions, offline_sessions) = sql::count(&mut store.read().await?).await?;
        let backlogs = store
            .write_with(|sessions: &mut Sessions, unit| Box::pin(async { Ok(sessions.backlog_report(unit).await?) }));
        let (queued_messages, long_backlogs) = backlogs.await?;
        Ok(Report { traffic, stored_sessions, offline_sessions, queued_messages, long_backlogs, retained })
    }

    pub(crate) async fn report_of_all_nodes(&self) -> Result<Report, Error> {
        let mut report = self.report().await?;
        for answer in self.ask_others(Question::Traffic).await {
            if let Answer::Traffic(other) = answer {
                report.traffic.add(&other);
            }
        }
        Ok(report)
    }

    /// Gives a new subscription the current values, as if they were retained.
    pub(crate) fn send_statistics(&self, client: &Arc<Client>, filter: &str, matched: &Matched) {
        self.statistics.newcomers.lock().push((client.clone(), filter.into(), matched.clone()));
        self.statistics.newcomer_arrived.notify_one();
    }

    /// Publishes the values at each interval. Nothing is counted while nobody subscribes.
    pub(crate) async fn publish_statistics(self: Arc<Self>) {
        let (bus, statistics) = (&self.context.bus, &self.statistics);
        let mut interval =
            tokio::time::interval(self.config.load().statistics_interval.0.max(Duration::from_millis(100)));
        interval.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            let is_due = tokio::select! {
                _ = interval.tick() => TOPICS.iter().any(|(topic, _)| bus.routes().has_live_subscriber(topic)),
                () = statistics.newcomer_arrived.notified() => false,
            };
            let newcomers = std::mem::take(&mut *statistics.newcomers.lock());
            if !is_due && newcomers.is_empty() {
                continue;
            }
            let Ok(report) = self.report().await else { continue };
            for (topic, reading) in TOPICS {
                let value = reading(&report, &self);
                let message = Message::new(topic, value.as_bytes(), Qos::AtMostOnce);
                for (client, _, matched) in newcomers.iter().filter(|(_, filter, _)| topic::matches(filter, topic)) {
                    if client.principal.may(Action::Subscribe, topic) {
                        client.post(|mailbox| {
                            mailbox.outbound.send_live(&message, Delivery::retained(&message, matched))
                        });
                    }
                }
                if is_due {
                    bus.deliver(None, message);
                }
            }
        }
    }
}
