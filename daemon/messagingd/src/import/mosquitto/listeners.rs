//! Mosquitto's listeners, and who gets in at them.
//!
//! Here all listeners share the users and the TLS settings. One that would then let more in than before is left out.

use super::acl::ClientIds;
use super::conf::{Conf, Directive, flag};
use crate::import::Takeover;
use anyhow::Context;
use std::path::{Path, PathBuf};

/// Each limits who gets in, or to what, in a way that cannot be expressed.
const OBSTACLES: [&str; 3] = ["mount_point", "bind_interface", "psk_hint"];
const SECURITY_OBSTACLES: [&str; 3] = ["plugin", "auth_plugin", "clientid_prefixes"];

#[derive(Clone, PartialEq)]
pub struct Logins {
    pub password_file: Option<PathBuf>,
    pub acl_file: Option<PathBuf>,
}

pub struct Access {
    /// None if no listener was carried over.
    pub logins: Option<Logins>,
    /// Where clients without a login get in, and their ACL.
    pub anonymous: Option<(Vec<String>, Option<PathBuf>)>,
    pub has_certificate_logins: bool,
    pub has_password_logins: bool,
    pub client_ids: ClientIds,
}

struct Listener<'a> {
    conf: &'a Conf,
    /// None for the default listener.
    index: Option<usize>,
    place: String,
    port: u16,
    hosts: Vec<String>,
    /// Mosquitto opens it by itself when none is configured.
    is_implied: bool,
}

impl<'a> Listener<'a> {
    fn own(&self, name: &str) -> Option<&'a Directive> {
        self.conf.all(name).rfind(|directive| directive.listener == self.index)
    }

    fn security(&self, name: &str) -> anyhow::Result<Option<&'a Directive>> {
        let is_per_listener = flag(self.conf.all("per_listener_settings").next_back())? && name != "clientid_prefixes";
        Ok(if is_per_listener { self.own(name) } else { self.conf.all(name).next_back() })
    }

    fn logins(&self) -> anyhow::Result<Logins> {
        let file = |name| self.security(name).map(|directive| directive.map(Directive::path));
        Ok(Logins { password_file: file("password_file")?, acl_file: file("acl_file")? })
    }

    fn obstacle(&self) -> anyhow::Result<Option<String>> {
        let mut found =
            Vec::from_iter(OBSTACLES.iter().filter_map(|name| self.own(name)).chain(self.conf.all("global_plugin")));
        for name in SECURITY_OBSTACLES {
            found.extend(self.security(name)?);
        }
        found.extend(self.own("use_subject_as_username").filter(|it| it.value != "false"));
        found.extend(self.own("plugin_use"));
        if flag(self.own("require_certificate"))? && self.own("cafile").is_none() {
            return Ok(Some("it takes client certificates and has no `cafile`".into()));
        }
        Ok(found.first().map(|directive| format!("it would let more in without `{}`", directive.name)))
    }

    /// Its part of `[tls]`.
    fn tls(&self) -> anyhow::Result<Option<toml::Table>> {
        let mut files = vec![("certfile", "certificate"), ("keyfile", "key")];
        let mut table = toml::Table::new();
        if flag(self.own("require_certificate"))? {
            files.extend([("cafile", "client_ca"), ("crlfile", "client_crl")]);
            table.insert("require_client_certificate".into(), true.into());
            table.insert("certificate_logins".into(), flag(self.own("use_identity_as_username"))?.into());
        }
        table.extend(
            files.into_iter().filter_map(|(theirs, ours)| {
                Some((ours.into(), self.own(theirs)?.path().display().to_string().into()))
            }),
        );
        Ok(Some(table).filter(|table| !table.is_empty()))
    }

    fn allows_anonymous(&self) -> anyhow::Result<bool> {
        let setting = self.own("listener_allow_anonymous").or(self.security("allow_anonymous")?);
        setting.map_or(Ok(self.is_implied), Directive::is_true)
    }
}

fn find(conf: &Conf) -> anyhow::Result<Vec<Listener<'_>>> {
    let listener = |index, place: String, port: &str, host: Option<&str>| {
        let port = port.parse().ok().with_context(|| format!("{place}: {port:?} is not a port"))?;
        let mut listener =
            Listener { conf, index, place, port, hosts: Vec::from_iter(host.map(str::to_owned)), is_implied: false };
        if host.is_none() {
            let domain = listener.own("socket_domain").map(Directive::carry);
            listener.hosts.extend((domain != Some("ipv6")).then(|| "0.0.0.0".into()));
            listener
                .hosts
                .extend((domain != Some("ipv4") && Path::new("/proc/net/if_inet6").exists()).then(|| "::".into()));
        }
        anyhow::Ok(listener)
    };
    let (port, host, mut listeners) = (conf.all("port").next_back(), conf.all("bind_address").next_back(), Vec::new());
    if let Some(first) = port.or(host) {
        listeners.push(listener(
            None,
            first.line.to_string(),
            port.map_or("1883", Directive::carry),
            host.map(Directive::carry),
        )?);
    }
    for directive in conf.all("listener") {
        let mut words = directive.carry().split_whitespace();
        listeners.push(listener(
            directive.listener,
            directive.line.to_string(),
            words.next().unwrap_or_default(),
            words.next(),
        )?);
    }
    if listeners.is_empty() {
        listeners.push(Listener {
            is_implied: true,
            ..listener(None, "the default listener".into(), "1883", Some("127.0.0.1"))?
        });
    }
    Ok(listeners)
}

pub fn take_over(conf: &Conf, takeover: &mut Takeover) -> anyhow::Result<Access> {
    takeover.set(&["mqtt", "listen"], toml::Value::Array(Vec::new()));
    let mut usable = Vec::new();
    for listener in find(conf)? {
        match listener.obstacle()?.or((listener.port == 0).then(|| "it is a Unix socket".into())) {
            Some(cause) => takeover.note(&listener.place, format_args!("this listener was left out: {cause}")),
            None => usable.push((listener.logins()?, listener)),
        }
    }
    let reference = usable.iter().find(|(logins, _)| logins.password_file.is_some()).or(usable.first());
    let logins = reference.map(|(logins, _)| logins.clone());
    let (mut access, mut first_tls) = (
        Access {
            logins,
            anonymous: None,
            has_certificate_logins: false,
            has_password_logins: false,
            client_ids: ClientIds::Chosen,
        },
        None,
    );
    takeover.needs_certificates = !usable.is_empty();
    for (logins, listener) in usable {
        let (tls, allows_anonymous) = (listener.tls()?, listener.allows_anonymous()?);
        let is_open = allows_anonymous && logins.acl_file.is_none();
        let names_users = tls.as_ref().is_some_and(|tls| tls.get("certificate_logins") == Some(&true.into()));
        if Some(&logins) != access.logins.as_ref() && (!is_open || names_users) {
            takeover
                .note(&listener.place, "this listener was left out: it has other users or another ACL than the first");
            continue;
        }
        if tls.is_some() && tls.as_ref() != Some(first_tls.get_or_insert_with(|| tls.clone().unwrap_or_default())) {
            takeover.note(&listener.place, "this listener was left out: it has other TLS settings than the first");
            continue;
        }
        let takes_certificates = tls.as_ref().is_some_and(|tls| tls.contains_key("client_ca"));
        if takes_certificates {
            takeover.note(
                &listener.place,
                "client certificates must now be X.509 version 3, and a revocation list version 2",
            );
        }
        takeover.needs_certificates &= takes_certificates;
        access.has_password_logins |= !names_users;
        let scheme = if tls.is_some() { "tls://" } else { "" };
        let address = |host: &String| {
            if host.contains(':') {
                format!("{scheme}[{host}]:{}", listener.port)
            } else {
                format!("{scheme}{host}:{}", listener.port)
            }
        };
        let addresses = Vec::from_iter(listener.hosts.iter().map(address));
        let is_web =
            listener.own("protocol").is_some_and(|protocol| protocol.carry().eq_ignore_ascii_case("websockets"));
        addresses
            .iter()
            .for_each(|address| takeover.add(&[if is_web { "http" } else { "mqtt" }, "listen"], address.as_str()));
        if is_web {
            takeover.note(
                &listener.place,
                "this is now an HTTP listener: MQTT is at the path /mqtt, for pages in `http.allowed_origins`",
            );
        }
        if names_users {
            access.has_certificate_logins = true;
            takeover.note(&listener.place, "a certificate logs in only as a user who exists; add those whom the ACL does not name, with the role mosquitto");
        }
        let takes_names_as_ids = flag(listener.own("use_username_as_clientid"))?;
        if takes_names_as_ids {
            access.client_ids = ClientIds::UserNames;
            takeover
                .note(&listener.place, "clients keep their own ids, and %c in the ACL now stands for the user's name");
        }
        if allows_anonymous && logins.password_file.is_some() {
            takeover.note(&listener.place, "an unknown user name now counts as no login, and is no longer refused");
        }
        // There, a client with a certificate always has a name, and one without a name has no id.
        if allows_anonymous && !names_users && !takes_names_as_ids {
            match access.anonymous.get_or_insert((Vec::new(), logins.acl_file.clone())) {
                (open, acl_file) if *acl_file == logins.acl_file => open.extend(addresses),
                _ => takeover.note(
                    &listener.place,
                    "this listener now needs a login: an earlier one gives clients without a login other rights",
                ),
            }
        }
    }
    first_tls.into_iter().for_each(|tls| takeover.set(&["tls"], tls));
    Ok(access)
}
