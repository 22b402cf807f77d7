//! Starting and stopping the whole.

use crate::auth::{ADMIN, Accounts, Auth, JwtLogins, UserChange};
use crate::bus::{Budget, Bus};
use crate::cluster::{Cluster, Members};
use crate::config::{Address, HTTP, Plan, Port};
use crate::data_dir::{self, DataDir};
use crate::listen::Listener;
use crate::module::Built;
use crate::retained::Retained;
use crate::store::{self, IdempotencyKeys, Keepers, Location, Runner, Store, Vacuum};
use crate::transfer::Transfers;
use crate::{Context, Setup, http};
use anyhow::{Context as _, bail};
use arc_swap::ArcSwap;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;
use tokio::task::JoinHandle;

/// How long connections get to say goodbye.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Daemon {
    pub context: Arc<Context>,
    /// This start wrote `admin.token`.
    pub is_first_start: bool,
    modules: Vec<Arc<dyn Built>>,
    writer: JoinHandle<()>,
    folder: DataDir,
    /// The settings that hold until a restart.
    fixed: BTreeMap<String, Vec<u8>>,
}

impl Daemon {
    pub async fn start(plan: Plan) -> anyhow::Result<Self> {
        // In this order, a second daemon hears of the first and not of its ports, and a failed start creates nothing.
        let path = &plan.config.data_dir;
        let folder = path.exists().then(|| DataDir::lock(path)).transpose()?;
        let mut listeners = plan.ports.iter().copied().map(Listener::bind).collect::<Result<Vec<_>, _>>()?;
        let folder = folder.map_or_else(|| DataDir::lock(path), Ok)?;
        let ports: Vec<_> = listeners
            .iter()
            .map(|listener| Port {
                address: Address { socket: listener.bound, ..listener.port.address },
                ..listener.port
            })
            .collect();

        check_not_emptied(&plan.database, &folder)?;
        let store = Store::open(&plan.database, plan.config.store.clone()).await?;
        folder.make_private().with_context(|| format!("cannot make {} private", path.display()))?;
        let (bus, budget, roles) = (Bus::default(), Budget::new(&plan.config.limits), plan.roles());
        let cluster = plan
            .config
            .cluster
            .as_ref()
            .map(|config| Cluster::new(config, plan.shared, store.clone(), &bus, budget.clone()));
        check_migrated(&plan.database, &store, &folder).await?;
        let context = Arc::new(Context {
            bus,
            cluster,
            auth: Auth::new(roles, plan.jwt.map(|verifier| JwtLogins { verifier, store: store.clone() })),
            store,
            budget,
            transfers: Transfers::new(plan.config.limits.all_transfers.bytes()),
            answers: Default::default(),
            config: ArcSwap::from_pointee(plan.config),
            tls: Default::default(),
            reload_warning: Default::default(),
            ports,
            tasks: Default::default(),
            stopping: Default::default(),
        });

        plan.tls.into_iter().for_each(|identity| context.tls.replace(identity));
        context.bus.routes_mut().reserved = plan.prefixes;
        let mut setup = Setup { context: context.clone(), keepers: Keepers::default() };
        context.cluster.iter().for_each(|cluster| setup.add_keeper(Members::new(cluster.clone())));
        setup.add_keeper(Accounts(context.auth.clone()));
        setup.add_keeper(IdempotencyKeys::default());
        setup.add_keeper(Retained::default());
        setup.add_keeper(Vacuum::new(context.store.clone()));
        let (modules, module_ports): (Vec<_>, Vec<_>) =
            plan.modules.into_iter().map(|module| ((module.build)(module.config, &mut setup), module.ports)).unzip();
        let runner =
            Runner::start(context.store.clone(), context.bus.clone(), setup.keepers, context.cluster.clone()).await;
        let writer = tokio::spawn(Box::new(runner.context("cannot load the stored state")?).run());
        if let Some((cluster, access)) = context.cluster.as_ref().zip(plan.nats) {
            cluster.start(access, &context).await?;
        }
        let is_first_start = ensure_admin(&context, &folder).await?;

        for (module, own) in modules.iter().zip(module_ports) {
            module.clone().start(listeners.extract_if(.., |listener| own.contains(&listener.port)).collect());
        }
        debug_assert!(listeners.iter().all(|listener| listener.port.name == HTTP));
        http::serve(&context, &modules, listeners, &folder);
        let lines: String = context.ports.iter().map(|port| format!("{} {}\n", port.name, port.address)).collect();
        // A daemon on a full disk must still start, so that backlogs can drain.
        if let Err(error) = folder.write(data_dir::LISTENERS, &lines) {
            tracing::warn!("{error:#}");
        }
        Ok(Daemon { context, is_first_start, modules, writer, folder, fixed: plan.fixed })
    }

    /// Applies a configuration that was read again, to open connections too. A bad one changes nothing.
    pub fn reload(&self, plan: anyhow::Result<Plan>) {
        let warning = match plan {
            Ok(plan) => {
                let changed = plan
                    .fixed
                    .keys()
                    .chain(self.fixed.keys())
                    .filter(|key| plan.fixed.get(*key) != self.fixed.get(*key));
                let changed = Vec::from_iter(BTreeSet::from_iter(changed.map(|key| format!("`{key}`")))).join(", ");
                self.apply(plan);
                tracing::info!("the settings were reloaded");
                Some(format!("a restart is needed for the change to {changed}"))
                    .filter(|_| !changed.is_empty())
                    .inspect(|text| tracing::warn!("{text}"))
            }
            Err(error) => Some(format!("the configuration was not reloaded, and the old settings stay: {error:#}"))
                .inspect(|text| tracing::error!("{text}")),
        };
        *self.context.reload_warning.lock() = warning;
    }

    fn apply(&self, plan: Plan) {
        let (context, old) = (&self.context, self.context.config());
        context.auth.set_roles(plan.roles());
        if context.cluster.is_some() {
            drop(context.store.write_with(|members: &mut Members, unit| {
                Box::pin(async { Ok(members.set_settings(unit, plan.shared).await?) })
            }));
        }
        let mut config = plan.config;
        config.cluster = old.cluster.clone();
        (config.data_dir, config.http.allowed_origins) = (old.data_dir.clone(), old.http.allowed_origins.clone());
        context.budget.resize(&config.limits);
        context.transfers.resize(config.limits.all_transfers.bytes());
        context.store.configure(config.store.clone());
        context.config.store(Arc::new(config));
        plan.tls.into_iter().for_each(|identity| context.tls.replace(identity));
        for planned in plan.modules {
            if let Some(module) = self.modules.iter().find(|module| module.name() == planned.name) {
                module.clone().reload(planned.config);
            }
        }
    }

    /// Closes every connection, commits what is left, and closes the database.
    pub async fn stop(self) {
        self.context.stopping.cancel();
        self.modules.iter().for_each(|module| module.stop());
        self.context.tasks.close();
        if tokio::time::timeout(STOP_TIMEOUT, self.context.tasks.wait()).await.is_err() {
            tracing::warn!(connections = self.context.tasks.len(), "some connections did not close in time");
        }
        self.context.store.stop();
        if let Err(error) = self.writer.await {
            tracing::error!(%error, "the writer failed");
        }
        for name in [data_dir::LISTENERS, data_dir::SOCKET] {
            let _ = std::fs::remove_file(self.folder.file(name));
        }
    }
}

/// SQLite takes an empty file for a new database, but next to an admin token it once held data.
fn check_not_emptied(database: &Location, folder: &DataDir) -> anyhow::Result<()> {
    if let Location::Sqlite(path) = database
        && path.metadata().is_ok_and(|file| file.len() == 0)
        && folder.file(data_dir::ADMIN_TOKEN).exists()
    {
        bail!(store::Damaged::new(path, "it is empty"));
    }
    Ok(())
}

/// A node that started on an empty database would leave its old data behind, and `migrate` could no longer copy it.
async fn check_migrated(database: &Location, store: &Store, folder: &DataDir) -> anyhow::Result<()> {
    let file = folder.file(data_dir::DATABASE);
    if matches!(database, Location::Postgres(_))
        && file.exists()
        && store.read().await?.fetch_number("SELECT last_id FROM counter", []).await? == Some(0)
    {
        bail!(
            "PostgreSQL holds no data yet. Copy {} into it with `messagingd migrate`, or move that file away",
            file.display()
        );
    }
    Ok(())
}

/// Makes the user `admin` and its token on the first start, and replaces the token if its file was deleted.
async fn ensure_admin(context: &Context, folder: &DataDir) -> anyhow::Result<bool> {
    let has_token = match (std::fs::read(folder.file(data_dir::ADMIN_TOKEN)), &context.cluster) {
        // The data folder may be older than the database.
        (Ok(token), Some(_)) => context.auth.login_with_token(token.trim_ascii()).await.is_ok(),
        _ => folder.file(data_dir::ADMIN_TOKEN).exists(),
    };
    if context.auth.user_count() > 0 && has_token {
        return Ok(false);
    }
    let node = context.cluster.as_ref().map(|cluster| format!(" of {}", cluster.node_name()));
    let label = Some(format!("{}{}", data_dir::ADMIN_TOKEN, node.unwrap_or_default()));
    let token = context.store.write_with(|accounts: &mut Accounts, unit| {
        Box::pin(async move {
            let change = UserChange { roles: Some(vec![ADMIN.into()]), ..UserChange::default() };
            let (admin, _) = accounts.put_user(unit, ADMIN, change).await?;
            for old in admin.tokens.iter().filter(|token| token.label == label) {
                accounts.revoke_token(unit, ADMIN, old.id).await?;
            }
            Ok(accounts.add_token(unit, ADMIN, label).await?.1)
        })
    });
    folder.write(data_dir::ADMIN_TOKEN, &format!("{}\n", token.await.context("cannot create the user admin")?))?;
    Ok(true)
}
