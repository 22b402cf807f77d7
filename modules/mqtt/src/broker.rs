//! The broker's shared state: who is connected.

use crate::Config;
use crate::bridge::Bridge;
use crate::client::Client;
use crate::codec::{Fault, Reason};
use crate::live_groups::LiveGroups;
use crate::sessions::{Cap, Sessions};
use crate::statistics::Statistics;
use arc_swap::ArcSwap;
use dashmap::DashMap;
use messaging_core::Context;
use messaging_core::auth::{Action, LoginError, Principal};
use messaging_core::store::Urgency;
use messaging_core::transfer::Transfers;
use serde_json::json;
use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

const LARGE_CONNECTS_BYTES: usize = 16 << 20;

pub struct Broker {
    pub(crate) context: Arc<Context>,
    pub(crate) config: ArcSwap<Config>,
    clients: DashMap<Name, Arc<Client>>,
    /// Clients without a login have a bound of their own, so that they cannot use up the others'.
    pub(crate) large_connects: Arc<Transfers>,
    pub(crate) live_groups: LiveGroups,
    pub(crate) statistics: Statistics,
    pub(crate) bridges: Vec<Arc<Bridge>>,
    pub(crate) started: Instant,
}

/// A user id and a client id together.
struct Name(Arc<Principal>);

impl Hash for Name {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.0.user.id, &self.0.client).hash(state);
    }
}

impl PartialEq for Name {
    fn eq(&self, other: &Self) -> bool {
        self.0.is_same_client(Some(&other.0))
    }
}

impl Eq for Name {}

pub fn shutting_down() -> Fault {
    Fault::new(Reason::SERVER_SHUTTING_DOWN, "the daemon is stopping")
}

impl Broker {
    pub(crate) fn new(context: Arc<Context>, mut config: Config) -> Self {
        let bridges =
            std::mem::take(&mut config.bridges).into_iter().map(|(name, table)| Bridge::new(name, table)).collect();
        let ((clients, statistics), live_groups) = (Default::default(), LiveGroups::new(&context));
        Broker {
            large_connects: Transfers::new(LARGE_CONNECTS_BYTES),
            context,
            config: ArcSwap::from_pointee(config),
            clients,
            live_groups,
            statistics,
            bridges,
            started: Instant::now(),
        }
    }

    pub(crate) fn cap(&self) -> Option<Cap> {
        self.config
            .load()
            .max_backlog
            .map(|length| Cap { length: length.get().into(), dropped: self.statistics.messages_dropped.clone() })
    }

    pub(crate) fn clients(&self) -> Vec<Arc<Client>> {
        self.clients.iter().map(|entry| entry.value().clone()).collect()
    }

    /// Takes over from a connection of the same client, and waits until that has let go. [MQTT-3.1.4-3]
    pub(crate) async fn register(&self, client: &Arc<Client>) {
        if let Some(previous) = self.clients.insert(Name(client.principal.clone()), client.clone()) {
            let cause = format!("another connection with this client id came from {}", client.peer.address);
            previous.close(Fault::new(Reason::SESSION_TAKEN_OVER, cause));
            previous.wait_until_gone().await;
        }
        self.statistics.most_clients.fetch_max(self.clients.len() as u64, Ordering::Relaxed);
        // Either may have gone through the list just before this client was on it.
        self.check_login(client);
        if self.context.stopping.is_cancelled() {
            client.close(shutting_down());
        }
    }

    pub(crate) fn unregister(&self, client: &Client) {
        self.clients.remove_if(&Name(client.principal.clone()), |_, listed| listed.key == client.key);
        client.gone.close();
    }

    fn check_login(&self, client: &Client) {
        match self.context.auth.check_again(&client.principal, &client.peer) {
            Ok(()) => (),
            Err(error @ LoginError::CutOff) => client.close(Fault::new(Reason::UNSPECIFIED_ERROR, error.for_client())),
            Err(_) => client.close(Fault::new(Reason::NOT_AUTHORIZED, "the login was revoked")),
        }
    }

    /// Applies changes of users, tokens and roles to those who are connected.
    pub(crate) async fn follow_logins(self: Arc<Self>) {
        let mut changes = self.context.auth.changes();
        while changes.changed().await.is_ok() {
            for client in self.clients() {
                self.check_login(&client);
                // A client that is being closed may read nothing, but its user still has the right to their backlog.
                let reader = Principal::standing(client.principal.user.clone(), client.id());
                if client.mailbox.lock().outbound.buffered() > 0 {
                    client.post(|mailbox| mailbox.outbound.withdraw(|topic| reader.may(Action::Subscribe, topic)));
                }
            }
            self.context.store.submit(
                0,
                Urgency::Soon,
                |writer| {
                    writer.keeper::<Sessions>().0.handle_changed_rights();
                    Box::pin(async { Ok(()) })
                },
                drop,
            );
        }
    }

    /// Publishes `$events/mqtt/EVENT`.
    pub(crate) fn announce(&self, client: &Client, event: &str, cause: Option<&str>) {
        self.context.announce(&format!("$events/mqtt/{event}"), || {
            let user = Some(client.principal.user.name.as_str()).filter(|name| !name.is_empty());
            json!({"client_id": client.id(), "user": user, "address": client.peer.address.to_string(), "cause": cause})
                .to_string()
        });
    }
}
