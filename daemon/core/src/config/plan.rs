//! A whole configuration, read and checked, with nothing started yet.

use super::{Address, Config, NatsAccess, Review, Source, Table};
use crate::auth::{self, ADMIN, ANONYMOUS, Grant, Roles, Verifier};
use crate::cluster::Settings;
use crate::module::{ModuleKind, Planned};
use crate::store::Location;
use crate::tls::Identity;
use anyhow::{Context, bail};
use std::collections::BTreeMap;

pub(crate) const HTTP: &str = "http";
const RESTART_KEYS: [&str; 6] = ["cluster", "data_dir", "log.format", "http.listen", "http.allowed_origins", "auth"];

/// An address to listen on, and the table that asks for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Port {
    /// The table's path, such as `mqtt`.
    pub name: &'static str,
    pub address: Address,
}

pub struct Plan {
    pub config: Config,
    pub(crate) database: Location,
    pub(crate) nats: Option<NatsAccess>,
    pub(crate) shared: Settings,
    pub ports: Vec<Port>,
    /// What is allowed, but probably a mistake.
    pub warnings: Vec<String>,
    pub(crate) modules: Vec<Planned>,
    pub(crate) prefixes: Vec<&'static str>,
    pub(crate) jwt: Option<Verifier>,
    pub(crate) tls: Option<Identity>,
    /// By key: a digest of each setting that a reload does not apply.
    pub(crate) fixed: BTreeMap<String, Vec<u8>>,
    grants: Vec<Grant>,
}

impl Plan {
    pub fn new(source: &Source, kinds: &[ModuleKind]) -> anyhow::Result<Self> {
        let (mut plan, whole) = (Plan::outline(source, kinds)?, source.parse()?);
        plan.check_ports(&whole)?;
        plan.check_roles(&whole)?;
        let jwt = plan.config.auth.jwt.as_ref().map(|jwt| jwt.verifier(source, &plan.roles())).transpose();
        plan.jwt = jwt.map_err(|error| whole.error_at(&["auth", "jwt"], &format!("`auth.jwt`: {error:#}")))?;
        let tls = plan.config.tls.as_ref().map(|tls| tls.load()).transpose();
        plan.tls = tls.map_err(|error| whole.error_at(&["tls", "certificate"], &format!("`tls`: {error:#}")))?;
        let roles = Vec::from_iter(plan.roles().names().map(str::to_owned));
        for module in &mut plan.modules {
            let (config, ports, prefixes, warnings) = (&plan.config, &plan.ports, &plan.prefixes, &mut plan.warnings);
            let mut review = Review {
                config,
                ports,
                prefixes,
                roles: roles.clone(),
                module: module.name,
                source,
                whole: &whole,
                warnings,
            };
            (module.prepare)(&mut module.config, &mut review)?;
        }
        if let Some(cluster) = &plan.config.cluster {
            let (postgres, nats) = cluster.prepare(source, &whole)?;
            (plan.database, plan.nats) = (Location::Postgres(postgres.into()), Some(nats));
        }
        plan.fixed = whole.digests();
        plan.shared = plan.fixed.clone();
        plan.shared.retain(|key, _| !is_up_to_the_node(key));
        plan.fixed.retain(|key, _| needs_restart(key, kinds));
        Ok(plan)
    }

    /// Enough to find a daemon and its data. None of the files that the configuration names is read.
    pub fn outline(source: &Source, kinds: &[ModuleKind]) -> anyhow::Result<Self> {
        let mut root = source.parse()?;
        let mut modules = Vec::new();
        for kind in kinds {
            let mut table = root.take_table(kind.name)?;
            let enabled = table.take_value("enabled")?.unwrap_or(true);
            // A module that is switched off has its keys checked all the same.
            modules.extend(Some((kind.plan)(&table)?).filter(|_| enabled));
        }
        let mut config: Config = root.read()?;
        config.data_dir = match config.data_dir.as_os_str().is_empty() {
            true => dirs::data_dir().context("this user has no home folder; set `data_dir`")?.join("messagingd"),
            false => source.resolve(&config.data_dir)?,
        };
        if let Some(tls) = &mut config.tls {
            for path in
                [&mut tls.certificate, &mut tls.key].into_iter().chain(&mut tls.client_ca).chain(&mut tls.client_crl)
            {
                *path = source.resolve(path)?;
            }
        }
        let http = config.http.listen.0.iter().map(|&address| Port { name: HTTP, address });
        let ports = http.chain(modules.iter().flat_map(|module| module.ports.iter().copied())).collect();
        let database = Location::Sqlite(config.data_dir.join(crate::data_dir::DATABASE));
        let grants = kinds.iter().flat_map(|kind| kind.grants).copied().collect();
        let prefixes = kinds.iter().flat_map(|kind| kind.prefixes).copied().collect();
        let (warnings, fixed, shared) = Default::default();
        Ok(Plan {
            config,
            database,
            nats: None,
            shared,
            ports,
            warnings,
            modules,
            prefixes,
            jwt: None,
            tls: None,
            fixed,
            grants,
        })
    }

    /// Only the core, with no listener: for a command that works on the data of a daemon that is stopped.
    pub fn core_only(self) -> Self {
        Plan { ports: Vec::new(), modules: Vec::new(), ..self }
    }

    pub fn module_names(&self) -> Vec<&'static str> {
        self.modules.iter().map(|module| module.name).collect()
    }

    /// Every setting, to compare two plans by.
    pub fn describe(&self) -> Vec<String> {
        self.modules.iter().map(|module| module.description.clone()).chain([format!("{:?}", self.config)]).collect()
    }

    pub(crate) fn roles(&self) -> Roles {
        Roles::new(&self.config.roles, &self.grants)
    }

    fn check_ports(&self, whole: &Table<'_>) -> anyhow::Result<()> {
        for (index, Port { name, address }) in self.ports.iter().enumerate() {
            let overlaps = |other: &&Port| {
                let (own, other) = (address.socket, other.address.socket);
                let any = own.ip().is_unspecified() || other.ip().is_unspecified();
                let same_host = own.ip() == other.ip() || (any && own.is_ipv4() == other.is_ipv4());
                same_host && own.port() == other.port() && own.port() != 0
            };
            let problem = match self.ports[..index].iter().find(overlaps) {
                Some(first) => format!("and `{}.listen` has that port", first.name),
                None if address.is_tls && self.config.tls.is_none() => {
                    "which needs `[tls]` with `certificate` and `key`".into()
                }
                None if address.is_proxied && self.config.trusted_proxies.is_empty() => {
                    "which needs `trusted_proxies`".into()
                }
                None => continue,
            };
            bail!(whole.error_at(
                &Vec::from_iter(name.split('.').chain(["listen"])),
                &format!("`{name}.listen` uses {address}, {problem}")
            ));
        }
        Ok(())
    }

    fn check_roles(&self, whole: &Table<'_>) -> anyhow::Result<()> {
        for (name, role) in &self.config.roles {
            let problem = match (name.as_str(), &role.listeners) {
                (ADMIN, _) => Some("the role `admin` has every right and cannot be changed".into()),
                (ANONYMOUS, None) => Some(format!(
                    "`roles.anonymous` needs `listeners`, to say where clients without a login get in: {}",
                    self.list_ports()
                )),
                (ANONYMOUS, Some(listeners)) => {
                    let unknown =
                        listeners.0.iter().find(|at| !self.ports.iter().any(|port| port.address.socket == at.socket));
                    unknown.map(|at| format!("nothing listens on {at}; the listeners are {}", self.list_ports()))
                }
                (_, Some(_)) => Some("only the role `anonymous` has `listeners`".into()),
                (_, None) => auth::check_name(name, "role").err().map(|refusal| refusal.reason),
            };
            if let Some(problem) = problem {
                bail!(whole.error_at(&["roles", name, "listeners"], &problem));
            }
        }
        Ok(())
    }

    fn list_ports(&self) -> String {
        Vec::from_iter(self.ports.iter().map(|port| format!("\"{}\" ({})", port.address, port.name))).join(", ")
    }
}

/// Whether the nodes of a cluster have no reason to agree on it.
fn is_up_to_the_node(key: &str) -> bool {
    let (first, last) = (key.split('.').next().unwrap_or(key), key.rsplit('.').next().unwrap_or(key));
    ["data_dir", "log", "tls", "store", "limits", "trusted_proxies"].contains(&first)
        || ["listen", "listeners"].contains(&last)
        || (first == "cluster" && last != "timeout")
}

fn needs_restart(key: &str, kinds: &[ModuleKind]) -> bool {
    let is_in =
        |key: &str, table: &str| key.strip_prefix(table).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'));
    let (first, rest) = key.split_once('.').unwrap_or((key, ""));
    match kinds.iter().find(|kind| kind.name == first) {
        Some(kind) => {
            rest == "enabled"
                || rest.rsplit('.').next() == Some("listen")
                || kind.restart_keys.iter().any(|table| is_in(rest, table))
        }
        None => RESTART_KEYS.iter().any(|table| is_in(key, table)),
    }
}
