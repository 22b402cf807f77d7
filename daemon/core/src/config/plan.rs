//! A whole configuration, read and checked, with nothing started yet.

use super::{Config, Review, Source, Table};
use crate::auth::{self, ADMIN, ANONYMOUS, Grant, Roles, Verifier};
use crate::module::{ModuleKind, Planned};
use crate::store::Location;
use anyhow::{Context, bail};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

pub(crate) const HTTP: &str = "http";

/// An address to listen on, and the table that asks for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Port {
    /// The table's path, such as `mqtt`.
    pub name: &'static str,
    pub address: SocketAddr,
}

impl Port {
    /// An address at which it can be reached from this machine.
    pub fn reachable(&self) -> SocketAddr {
        match self.address.ip() {
            IpAddr::V4(ip) if ip.is_unspecified() => (Ipv4Addr::LOCALHOST, self.address.port()).into(),
            IpAddr::V6(ip) if ip.is_unspecified() => (Ipv6Addr::LOCALHOST, self.address.port()).into(),
            _ => self.address,
        }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.reachable())
    }
}

pub struct Plan {
    pub config: Config,
    /// The SQLite file in the data folder, unless it is set otherwise before the start.
    pub database: Location,
    pub ports: Vec<Port>,
    /// What is allowed, but probably a mistake.
    pub warnings: Vec<String>,
    pub(crate) modules: Vec<Planned>,
    pub(crate) prefixes: Vec<&'static str>,
    pub(crate) jwt: Option<Verifier>,
    grants: Vec<Grant>,
}

impl Plan {
    pub fn new(source: &Source, kinds: &[ModuleKind]) -> anyhow::Result<Self> {
        let mut root = source.parse()?;
        let whole = root.clone();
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
        let http = config.http.listen.0.iter().map(|&address| Port { name: HTTP, address });
        let ports = http.chain(modules.iter().flat_map(|module| module.ports.iter().copied())).collect();
        let database = Location::Sqlite(config.data_dir.join(crate::data_dir::DATABASE));
        let grants = kinds.iter().flat_map(|kind| kind.grants).copied().collect();
        let prefixes = kinds.iter().flat_map(|kind| kind.prefixes).copied().collect();
        let mut plan = Plan { config, database, ports, warnings: Vec::new(), modules, prefixes, jwt: None, grants };
        plan.check_ports(&whole)?;
        plan.check_roles(&whole)?;
        let jwt = plan.config.auth.jwt.as_ref().map(|jwt| jwt.verifier(source, &plan.roles())).transpose();
        plan.jwt = jwt.map_err(|error| whole.error_at(&["auth", "jwt"], &format!("`auth.jwt`: {error:#}")))?;
        let roles = Vec::from_iter(plan.roles().names().map(str::to_owned));
        for module in &mut plan.modules {
            let (config, ports, warnings, roles) = (&plan.config, &plan.ports, &mut plan.warnings, roles.clone());
            let mut review = Review { config, ports, roles, module: module.name, source, whole: &whole, warnings };
            (module.prepare)(&mut module.config, &mut review)?;
        }
        Ok(plan)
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
            let overlaps = |other: &SocketAddr| {
                let any = address.ip().is_unspecified() || other.ip().is_unspecified();
                let same_host = address.ip() == other.ip() || (any && address.is_ipv4() == other.is_ipv4());
                same_host && address.port() == other.port() && address.port() != 0
            };
            if let Some(first) = self.ports[..index].iter().find(|port| overlaps(&port.address)) {
                let message = format!("`{name}.listen` uses {address}, and `{}.listen` has that port", first.name);
                bail!(whole.error_at(&Vec::from_iter(name.split('.').chain(["listen"])), &message));
            }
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
                    let unknown = listeners.0.iter().find(|&&at| !self.ports.iter().any(|port| port.address == at));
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
