//! The connection to NATS, which carries the links' chunks.

use super::Cluster;
use super::stream::Header;
use crate::Context;
use crate::auth::Auth;
use crate::bus::Bus;
use crate::config::NatsAccess;
use anyhow::Context as _;
use async_nats::connection::State;
use async_nats::{Client, Event};
use futures_util::StreamExt;
use std::time::{Duration, Instant};

const TICK: Duration = Duration::from_millis(100);
/// Larger chunks gain nothing, and keep the reading task from others for longer.
const MAX_CHUNK_BYTES: usize = 128 << 10;
const PING_INTERVAL: Duration = Duration::from_secs(2);
const RECONNECT_PAUSE: Duration = Duration::from_millis(250);

impl Cluster {
    /// A server that is away does not fail this, since a node works without it.
    pub(crate) async fn start(
        &self,
        NatsAccess { servers, options }: NatsAccess,
        context: &Context,
    ) -> anyhow::Result<()> {
        let cluster = self.clone();
        let options = options.name(format!("messagingd {}", self.0.name)).ping_interval(PING_INTERVAL);
        let options =
            options.retry_on_initial_connect().reconnect_delay_callback(|tries| RECONNECT_PAUSE * u32::from(tries > 1));
        let options = options.event_callback(move |event| {
            cluster.handle_event(event);
            async {}
        });
        let (client, cluster, bus) =
            (options.connect(servers).await.context("cannot connect to NATS")?, self.clone(), context.bus.clone());
        let auth = context.auth.clone();
        context.spawn_until_stop(async move {
            tokio::select! {
            () = cluster.receive(&client, &bus) => (),
            () = cluster.send(&client) => (),
                () = cluster.watch_isolation(&auth) => (),
            }
        });
        // So that the first client's messages reach the others' subscribers.
        self.settle().await;
        Ok(())
    }

    fn handle_event(&self, event: Event) {
        let problem = match event {
            Event::Connected => None,
            Event::Disconnected => Some("the connection was lost".into()),
            Event::ServerError(error) => Some(error.to_string()),
            Event::ClientError(error) if error.to_string().ends_with("IO error") => {
                Some("no connection; check its address, and that its certificate is trusted and for that name".into())
            }
            Event::ClientError(error) => Some(error.to_string()),
            _ => return,
        };
        if std::mem::replace(&mut *self.0.nats_problem.lock(), problem.clone()) != problem {
            match problem {
                Some(cause) => tracing::warn!(?cause, "NATS is away, so live messages stay on this node"),
                None => tracing::info!("NATS is connected"),
            }
        }
        self.0.has_output.notify_one();
    }

    /// While PostgreSQL is away for all, nothing changes and live traffic goes on. Others who have it drop their links.
    async fn watch_isolation(&self, auth: &Auth) {
        loop {
            let has_lost_postgres = self.0.roster.borrow().nodes.is_empty() || self.0.store.silence() > self.0.timeout;
            auth.set_cut_off(has_lost_postgres && !self.out_of_reach().is_empty());
            tokio::time::sleep(TICK).await;
        }
    }

    fn subject_of(&self, node: i64) -> String {
        format!("messaging.{}.{node}", self.0.prefix.lock())
    }

    async fn receive(&self, client: &Client, bus: &Bus) {
        let mut roster = self.roster();
        loop {
            let own = roster.borrow_and_update().own;
            let Ok(mut chunks) = client.subscribe(self.subject_of(own)).await else { return };
            let read = async {
                while let Some(chunk) = chunks.next().await {
                    let mut bytes = &chunk.payload[..];
                    let Some(header) = Header::take(&mut bytes) else { continue };
                    match self.0.links.load().get(&header.from).filter(|link| link.own == header.to) {
                        Some(link) => link.handle_chunk(self, bus, &header, bytes),
                        // It has just joined.
                        None => self.0.store.look_soon(),
                    }
                    if bytes.len() > MAX_CHUNK_BYTES / 2 {
                        tokio::task::yield_now().await;
                    }
                }
            };
            tokio::select! {
                () = read => return,
                _ = async { roster.wait_for(|roster| roster.own != own).await.is_ok() } => (),
            }
        }
    }

    async fn send(&self, client: &Client) {
        let mut tick = tokio::time::interval(TICK);
        tick.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            for link in self.0.links.load_full().values() {
                link.watch(self, Instant::now());
                if client.connection_state() != State::Connected {
                    continue;
                }
                let size = client.max_payload().clamp(2 * Header::BYTES, MAX_CHUNK_BYTES);
                for chunk in link.poll_chunks(size, Instant::now()) {
                    // What is not sent now is not acknowledged, and goes again.
                    if tokio::time::timeout(TICK, client.publish(self.subject_of(link.node), chunk)).await.is_err() {
                        break;
                    }
                }
            }
            tokio::select! {
                () = self.0.has_output.notified() => (),
                _ = tick.tick() => (),
            }
        }
    }
}
