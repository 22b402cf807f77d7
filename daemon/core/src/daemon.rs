//! Starting and stopping the whole.

use crate::auth::{ADMIN, Accounts, Auth, JwtLogins, UserChange};
use crate::bus::{Budget, Bus};
use crate::config::{Address, HTTP, Plan, Port};
use crate::data_dir::{self, DataDir};
use crate::listen::Listener;
use crate::module::Built;
use crate::retained::Retained;
use crate::store::{self, IdempotencyKeys, Keepers, Location, Runner, Store, Vacuum};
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
        let context = Arc::new(Context {
            bus: Bus::default(),
            auth: Auth::new(plan.roles(), plan.jwt.map(|verifier| JwtLogins { verifier, store: store.clone() })),
            store,
            budget: Budget::new(&plan.config.limits),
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
        setup.add_keeper(Accounts(context.auth.clone()));
        setup.add_keeper(IdempotencyKeys::default());
        setup.add_keeper(Retained::default());
        setup.add_keeper(Vacuum::new(context.store.clone()));
        let (modules, module_ports): (Vec<_>, Vec<_>) =
            plan.modules.into_iter().map(|module| ((module.build)(module.config, &mut setup), module.ports)).unzip();
        let runner = Runner::start(context.store.clone(), context.bus.clone(), setup.keepers).await;
        let writer = tokio::spawn(runner.context("cannot load the stored state")?.run());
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
        let mut config = plan.config;
        (config.data_dir, config.http.allowed_origins) = (old.data_dir.clone(), old.http.allowed_origins.clone());
        context.budget.resize(&config.limits);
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

/// Makes the user `admin` and its token on the first start, and replaces the token if its file was deleted.
async fn ensure_admin(context: &Context, folder: &DataDir) -> anyhow::Result<bool> {
    if context.auth.user_count() > 0 && folder.file(data_dir::ADMIN_TOKEN).exists() {
        return Ok(false);
    }
    let token = context.store.write_with(|accounts: &mut Accounts, unit| {
        Box::pin(async move {
            let change = UserChange { roles: Some(vec![ADMIN.into()]), ..UserChange::default() };
            let (admin, _) = accounts.put_user(unit, ADMIN, change).await?;
            for old in admin.tokens.iter().filter(|token| token.label.as_deref() == Some(data_dir::ADMIN_TOKEN)) {
                accounts.revoke_token(unit, ADMIN, old.id).await?;
            }
            Ok(accounts.add_token(unit, ADMIN, Some(data_dir::ADMIN_TOKEN.into())).await?.1)
        })
    });
    folder.write(data_dir::ADMIN_TOKEN, &format!("{}\n", token.await.context("cannot create the user admin")?))?;
    Ok(true)
}
