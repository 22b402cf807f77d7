//! The trait that every module implements, and what the core gives it.

use crate::StoreError;
use crate::auth::{Auth, Grant};
use crate::bus::{Budget, Bus, Courier, Envelope, Message, Owner, Qos};
use crate::cluster::Cluster;
use crate::config::{Addresses, Config, HTTP, Port, Review, Table};
use crate::http::Answers;
use crate::listen::Listener;
use crate::metrics::Metrics;
use crate::store::{Keeper, Keepers, Store, Urgency};
use crate::tls::Tls;
use crate::transfer::Transfers;
use arc_swap::{ArcSwap, Guard};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use std::any::{Any, TypeId};
use std::fmt::Debug;
use std::sync::Arc;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use utoipa_axum::router::OpenApiRouter;

/// The shared services.
pub struct Context {
    pub(crate) config: ArcSwap<Config>,
    pub(crate) tls: Tls,
    /// What the last reload has left undone.
    pub(crate) reload_warning: Mutex<Option<String>>,
    /// The addresses that were bound.
    pub ports: Vec<Port>,
    pub bus: Bus,
    pub store: Store,
    pub auth: Auth,
    pub budget: Arc<Budget>,
    pub transfers: Arc<Transfers>,
    pub(crate) answers: Answers,
    pub cluster: Option<Cluster>,
    /// The daemon waits for these tasks before it closes the store.
    pub tasks: TaskTracker,
    pub stopping: CancellationToken,
}

impl Context {
    /// As it was last loaded.
    pub fn config(&self) -> Guard<Arc<Config>> {
        self.config.load()
    }

    /// Where a listener is, as a URL for this machine.
    pub fn url_of(&self, listener: &str) -> Option<String> {
        self.ports.iter().find(|port| port.name == listener).map(|port| port.address.url())
    }

    /// What links to the daemon start with.
    pub fn public_url(&self) -> String {
        self.config().public_url.as_ref().map(ToString::to_string).or_else(|| self.url_of(HTTP)).unwrap_or_default()
    }

    /// The console's address with a sign-in link. After `#`, the link reaches no server's log.
    pub fn link_url(&self, link: &str) -> Option<String> {
        Some(self.public_url()).filter(|url| !url.is_empty()).map(|url| format!("{url}/#link={link}"))
    }

    /// Publishes an event of the daemon's at QoS 0. `payload` is called only if somebody wants it.
    pub fn announce(&self, topic: &str, payload: impl FnOnce() -> String) {
        let routes = self.bus.routes();
        let is_kept = routes.is_kept(&Message::new(topic, b"", Qos::AtMostOnce));
        if !is_kept && !routes.has_live_subscriber(topic) {
            return;
        }
        let payload = payload();
        let message = Message::new(topic, payload.as_bytes(), Qos::AtMostOnce);
        Courier::new(&routes, None).deliver_now(message);
        if is_kept {
            let message = Envelope::new(message, None);
            self.store.submit(
                message.size(),
                Urgency::Soon,
                |writer| Box::pin(async { Ok(writer.keep(message)?) }),
                drop,
            );
        }
    }

    /// In a cluster, waits until this node knows what the others have committed. Call it before serving a login or a
    /// request from memory.
    pub async fn catch_up(&self) -> Result<(), StoreError> {
        match &self.cluster {
            Some(cluster) => Box::pin(self.store.catch_up(cluster.timeout())).await,
            None => Ok(()),
        }
    }

    /// In a cluster, waits until the others know this node's subscriptions and other adverts.
    pub async fn settle(&self) {
        if let Some(cluster) = &self.cluster {
            Box::pin(cluster.settle()).await;
        }
    }

    /// Why stored writes are being turned away, if they are.
    pub fn problem(&self) -> Option<String> {
        let is_silent = self.cluster.as_ref().is_some_and(|cluster| self.store.silence() > cluster.timeout());
        self.store.problem().or_else(|| is_silent.then(|| "PostgreSQL does not answer".into()))
    }

    /// Runs a task that has nothing to finish, until it ends or the daemon stops.
    pub fn spawn_until_stop(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(self.stopping.clone().run_until_cancelled_owned(task));
    }
}

/// Where a module that is being built joins the bus and the writer.
pub struct Setup {
    pub context: Arc<Context>,
    pub(crate) keepers: Keepers,
}

impl Setup {
    pub fn add_keeper(&mut self, keeper: impl Keeper) {
        self.keepers.add(keeper);
    }

    /// Publishes under one of [`Module::PREFIXES`] become requests to the keeper `K`, and subscriptions there go to
    /// `owner`.
    pub fn own<K: Keeper>(&mut self, prefix: &'static str, owner: Arc<dyn Owner>) {
        self.context.auth.add_owner(prefix, owner.clone());
        self.context.bus.routes_mut().add_owner(prefix, owner, TypeId::of::<K>());
    }
}

pub trait Module: Send + Sync + Sized + 'static {
    /// Also the name of its table in the configuration.
    const NAME: &'static str;
    /// The `$` prefixes that it owns. They stay reserved while it is switched off.
    const PREFIXES: &'static [&'static str] = &[];
    const GRANTS: &'static [Grant] = &[];
    /// Keys and tables that a reload does not apply, besides `enabled` and every `listen`.
    const RESTART_KEYS: &'static [&'static str] = &[];
    type Config: DeserializeOwned + Debug + Send + 'static;

    /// Its `listen` keys, each with the path of the table it is in. All are bound before anything starts.
    fn ports(_config: &Self::Config) -> Vec<(&'static str, &Addresses)> {
        Vec::new()
    }

    /// Finishes reading its table: loads the files that it names, and checks what spans several keys.
    fn prepare(_config: &mut Self::Config, _review: &mut Review<'_>) -> anyhow::Result<()> {
        Ok(())
    }

    /// The writer is not running yet.
    fn build(config: Self::Config, setup: &mut Setup) -> Arc<Self>;

    /// Routes with their whole paths.
    fn routes(self: Arc<Self>) -> OpenApiRouter {
        OpenApiRouter::new()
    }

    /// Called once the keepers are loaded.
    fn start(self: Arc<Self>, _listeners: Vec<Listener>) {}

    /// Takes over a configuration that was read again. Its listeners stay as they are.
    fn reload(self: Arc<Self>, _config: Self::Config) {}

    /// Its part of `messagingd status`. What is wrong goes in a list under `warnings`.
    fn status(&self) -> impl Future<Output = serde_json::Value> + Send {
        async { serde_json::json!({}) }
    }

    fn metrics(&self, _metrics: &mut Metrics) -> impl Future<Output = ()> + Send {
        async {}
    }

    /// Tells its tasks to finish, where [`Context::stopping`] alone does not. The store still works.
    fn stop(&self) {}
}

/// An entry in the binary's list of modules.
#[derive(Clone, Copy)]
pub struct ModuleKind {
    pub(crate) name: &'static str,
    pub(crate) prefixes: &'static [&'static str],
    pub(crate) grants: &'static [Grant],
    pub(crate) restart_keys: &'static [&'static str],
    pub(crate) plan: fn(&Table<'_>) -> anyhow::Result<Planned>,
}

impl ModuleKind {
    pub const fn of<M: Module>() -> Self {
        ModuleKind {
            name: M::NAME,
            prefixes: M::PREFIXES,
            grants: M::GRANTS,
            restart_keys: M::RESTART_KEYS,
            plan: plan::<M>,
        }
    }

    pub fn name(&self) -> &'static str {
        self.name
    }
}

/// A [`Module::Config`].
type AnyConfig = Box<dyn Any + Send>;

const OWN_CONFIG: &str = "a module is given its own configuration";

/// A module whose configuration is read.
pub(crate) struct Planned {
    pub name: &'static str,
    pub ports: Vec<Port>,
    pub description: String,
    pub config: AnyConfig,
    pub prepare: fn(&mut AnyConfig, &mut Review<'_>) -> anyhow::Result<()>,
    pub build: fn(AnyConfig, &mut Setup) -> Arc<dyn Built>,
}

fn plan<M: Module>(table: &Table<'_>) -> anyhow::Result<Planned> {
    let config: M::Config = table.read()?;
    let ports = M::ports(&config).into_iter();
    let ports = ports.flat_map(|(name, list)| list.0.iter().map(move |&address| Port { name, address })).collect();
    Ok(Planned {
        name: M::NAME,
        ports,
        description: format!("{config:?}"),
        config: Box::new(config),
        prepare: |config, review| M::prepare(config.downcast_mut().expect(OWN_CONFIG), review),
        build: |config, setup| M::build(*config.downcast().expect(OWN_CONFIG), setup),
    })
}

/// [`Module`] without its types.
pub(crate) trait Built: Send + Sync {
    fn name(&self) -> &'static str;
    fn routes(self: Arc<Self>) -> OpenApiRouter;
    fn start(self: Arc<Self>, listeners: Vec<Listener>);
    fn reload(self: Arc<Self>, config: AnyConfig);
    fn status(&self) -> BoxFuture<'_, serde_json::Value>;
    fn metrics<'a>(&'a self, metrics: &'a mut Metrics) -> BoxFuture<'a, ()>;
    fn stop(&self);
}

impl<M: Module> Built for M {
    fn name(&self) -> &'static str {
        M::NAME
    }

    fn routes(self: Arc<Self>) -> OpenApiRouter {
        Module::routes(self)
    }

    fn start(self: Arc<Self>, listeners: Vec<Listener>) {
        Module::start(self, listeners);
    }

    fn reload(self: Arc<Self>, config: AnyConfig) {
        Module::reload(self, *config.downcast().expect(OWN_CONFIG));
    }

    fn status(&self) -> BoxFuture<'_, serde_json::Value> {
        Box::pin(Module::status(self))
    }

    fn metrics<'a>(&'a self, metrics: &'a mut Metrics) -> BoxFuture<'a, ()> {
        Box::pin(Module::metrics(self, metrics))
    }

    fn stop(&self) {
        Module::stop(self);
    }
}
