//! The connected clients as an admin sees them, on all nodes of a cluster.

use crate::Broker;
use crate::client::Client;
use crate::codec::{Fault, Reason, SubscribeOptions};
use crate::statistics::Traffic;
use messaging_core::clock;
use messaging_core::cluster::Channel;
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use std::time::Duration;
use utoipa::ToSchema;

const CLOSE_CHECKS: usize = 100;
const CLOSE_CHECK_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Serialize, Deserialize, ToSchema)]
pub struct MqttSubscription {
    filter: String,
    qos: u8,
    no_local: bool,
    retain_as_published: bool,
    identifier: Option<u32>,
}

impl MqttSubscription {
    pub fn new(filter: &str, SubscribeOptions { delivery, .. }: SubscribeOptions) -> Self {
        MqttSubscription {
            filter: filter.into(),
            qos: delivery.qos as u8,
            no_local: delivery.no_local,
            retain_as_published: delivery.retain_as_published,
            identifier: delivery.identifier.map(u32::from),
        }
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct MqttClient {
    client_id: String,
    /// Null without a login.
    user: Option<String>,
    /// Only in a cluster.
    #[serde(skip_serializing_if = "Option::is_none")]
    node: Option<String>,
    address: String,
    version: String,
    transport: String,
    #[schema(format = DateTime)]
    connected_at: String,
    /// Seconds.
    keep_alive: u16,
    stored_session: bool,
    /// Messages that were sent and are not acknowledged.
    in_flight: usize,
    buffered_bytes: usize,
    dropped: u64,
    /// Only when one client is asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    subscriptions: Option<Vec<MqttSubscription>>,
    #[serde(skip)]
    pub number: i64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Search {
    pub user_id: Option<i64>,
    pub client_id: Option<String>,
    pub after: i64,
    pub limit: usize,
}

#[derive(Serialize, Deserialize)]
pub enum Question {
    Find(Search),
    Close(i64),
    Traffic,
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    /// Each one's number and JSON.
    Found(Vec<(i64, String)>),
    Closed,
    Traffic(Traffic),
}

pub struct Census(pub Arc<Broker>);

impl Channel for Census {
    const NAME: &'static str = "mqtt.clients";
    type Key = ();
    type Value = ();
    type Signal = Question;
    type Answer = Answer;

    fn handle_advert(&self, _node: i64, (): (), _: Option<()>) {}

    fn handle_signal(&self, _node: i64, question: Question) -> Answer {
        let json = |client: MqttClient| Some((client.number, serde_json::to_string(&client).ok()?));
        match question {
            Question::Find(search) => Answer::Found(self.0.find_here(&search).into_iter().filter_map(json).collect()),
            Question::Close(number) => {
                self.0.close_here(number);
                Answer::Closed
            }
            Question::Traffic => Answer::Traffic(self.0.traffic()),
        }
    }
}

impl Broker {
    /// It orders the list, and tells a connection from others. In a cluster, where every client has a session, that
    /// one's id does.
    fn number_of(&self, client: &Client) -> i64 {
        if self.context.cluster.is_some() { client.session().unwrap_or_default() } else { client.key }
    }

    fn view(&self, client: &Client, with_subscriptions: bool) -> MqttClient {
        let subscriptions = with_subscriptions.then(|| {
            let mut all = Vec::from_iter(
                client.subscriptions.lock().iter().map(|(filter, it)| MqttSubscription::new(filter, it.options)),
            );
            all.sort_unstable_by(|a, b| a.filter.cmp(&b.filter));
            all
        });
        let outbound = &client.mailbox.lock().outbound;
        MqttClient {
            client_id: client.id().into(),
            user: (!client.principal.is_anonymous()).then(|| client.principal.user.name.to_string()),
            node: self.context.cluster.as_ref().map(|cluster| cluster.node_name().into()),
            address: client.peer.address.to_string(),
            version: client.dialect.version.name().into(),
            transport: if client.is_websocket { "websocket" } else { "tcp" }.into(),
            connected_at: clock::rfc3339(client.connected_at),
            keep_alive: client.keep_alive,
            stored_session: client.session().is_some() && client.is_lasting,
            in_flight: outbound.in_flight(),
            buffered_bytes: outbound.buffered(),
            dropped: outbound.dropped,
            subscriptions,
            number: self.number_of(client),
        }
    }

    fn find_here(&self, Search { user_id, client_id, after, limit }: &Search) -> Vec<MqttClient> {
        let mut clients = self.clients();
        clients.retain(|client| {
            let is_named = client_id.as_ref().is_none_or(|id| id == client.id());
            is_named && user_id.is_none_or(|id| id == client.principal.user.id) && self.number_of(client) > *after
        });
        clients.sort_unstable_by_key(|client| self.number_of(client));
        clients.iter().take(*limit).map(|client| self.view(client, client_id.is_some())).collect()
    }

    fn close_here(&self, number: i64) -> Option<Arc<Client>> {
        let client = self.clients().into_iter().find(|client| self.number_of(client) == number)?;
        client.close(Fault::new(Reason::ADMINISTRATIVE_ACTION, "an admin disconnected the client"));
        Some(client)
    }

    pub(crate) async fn ask_others(&self, question: Question) -> Vec<Answer> {
        match &self.context.cluster {
            Some(cluster) => cluster.ask::<Census>(&question).await,
            None => Vec::new(),
        }
    }

    pub(crate) async fn find_clients(&self, search: Search) -> Vec<MqttClient> {
        let mut found = self.find_here(&search);
        for answer in self.ask_others(Question::Find(search.clone())).await {
            let Answer::Found(others) = answer else { continue };
            let client =
                |(number, json): (i64, String)| Some(MqttClient { number, ..serde_json::from_str(&json).ok()? });
            found.extend(others.into_iter().filter_map(client));
        }
        found.sort_unstable_by_key(|client| client.number);
        found.truncate(search.limit);
        found
    }

    /// Returns once it has let go of its session.
    pub(crate) async fn close_client(&self, client: MqttClient) {
        if let Some(client) = self.close_here(client.number) {
            return client.wait_until_gone().await;
        }
        self.ask_others(Question::Close(client.number)).await;
        let search = Search { user_id: None, client_id: Some(client.client_id), after: client.number - 1, limit: 1 };
        for _ in 0..CLOSE_CHECKS {
            if !self.find_clients(search.clone()).await.iter().any(|found| found.connected_at == client.connected_at) {
                break;
            }
            tokio::time::sleep(CLOSE_CHECK_INTERVAL).await;
        }
    }
}
