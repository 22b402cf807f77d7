//! `mosquitto.conf`, with the password file and the ACL that it names.

mod acl;
mod bridges;
mod conf;
mod listeners;

use super::{Role, Takeover, User};
use acl::Acl;
use conf::{Conf, Line};
use messaging_core::auth::{self, ANONYMOUS};
use std::collections::BTreeMap;
use std::path::Path;

/// What every user has.
const SHARED_ROLE: &str = "mosquitto";

pub fn take_over(file: &Path, takeover: &mut Takeover) -> anyhow::Result<()> {
    let mut conf = Conf::default();
    conf.read(file, 0)?;
    let access = listeners::take_over(&conf, takeover)?;
    if let Some((listeners, file)) = access.anonymous {
        let acl = Acl::read(file.as_deref(), &access.client_ids, takeover)?;
        takeover.roles.insert(ANONYMOUS.into(), Role { listeners, ..acl.anonymous });
    }
    if let Some(logins) = access.logins {
        let acl = Acl::read(logins.acl_file.as_deref(), &access.client_ids, takeover)?;
        // Where only certificates name users, a password must not become a second way in.
        let passwords = logins
            .password_file
            .as_deref()
            .filter(|_| access.has_password_logins)
            .map(conf::lines)
            .transpose()?
            .unwrap_or_default();
        take_users(&passwords, acl, access.has_certificate_logins, takeover);
    }
    bridges::take_over(&conf, takeover)?;
    take_limits(&conf, takeover);
    for directive in conf.0.iter().filter(|directive| !directive.is_carried.get()) {
        takeover.note(&directive.line, format_args!("`{}` was not carried over", directive.name));
    }

    Ok(())
}

fn take_users(passwords: &[Line], mut acl: Acl, has_certificate_logins: bool, takeover: &mut Takeover) {
    let mut found = BTreeMap::new();
    for line in passwords {
        // A line may be a password, so none of it is shown.
        let (name, hash) = line.text.split_once(':').map_or(("", ""), |(name, hash)| (name.trim(), hash.trim()));
        let cause = match auth::check_name(name, "user") {
            _ if hash.is_empty() => "it is not NAME:HASH".into(),
            Err(refusal) => refusal.reason,
            _ if name.contains(char::REPLACEMENT_CHARACTER) => "the name is not UTF-8".into(),
            _ if !["$6$", "$7$", "$argon2id$"].iter().any(|scheme| hash.starts_with(scheme)) => {
                "the password is not hashed; `mosquitto_passwd -U` hashes a file that has only such lines".into()
            }
            _ => match found.get_mut(name) {
                None => {
                    found.insert(name.to_owned(), (line.to_string(), Some(hash)));
                    continue;
                }
                Some((_, first)) if *first == Some(hash) => continue,
                Some((place, first)) => {
                    *first = None;
                    format!("the name is also at {place}, and neither password counts")
                }
            },
        };
        takeover.note(line, format_args!("this line was left out: {cause}"));
    }
    found.retain(|_, (_, hash)| hash.is_some());
    for (name, (place, _)) in &acl.users {
        match has_certificate_logins {
            true => _ = found.entry(name.clone()).or_insert((place.clone(), None)),
            false if !found.contains_key(name) => {
                takeover.note(place, format_args!("{name:?} has no password, and was left out"))
            }
            false => (),
        }
    }
    takeover.roles.insert(SHARED_ROLE.into(), acl.everybody);
    for (name, (place, hash)) in found {
        // They have it even if it is not configured, so that a later import needs to change the configuration alone.
        let own_name = format!("{SHARED_ROLE}-{name}");
        let own = acl.users.remove(&name).filter(|_| auth::check_name(&own_name, "role").is_ok());
        takeover.roles.extend(own.map(|(_, role)| (own_name.clone(), role)));
        let roles = vec![SHARED_ROLE.to_owned(), own_name];
        takeover.users.push(User { place, name, password_hash: hash.map(str::to_owned), roles, tokens: Vec::new() });
    }
}

fn take_limits(conf: &Conf, takeover: &mut Takeover) {
    let last = |name| conf.all(name).next_back();
    for (name, key, unit) in [("max_packet_size", "max_packet_size", "B"), ("max_keepalive", "max_keep_alive", "s")] {
        if let Some(directive) = last(name).filter(|it| it.value.parse::<u32>().is_ok_and(|number| number > 0)) {
            takeover.set(&["mqtt", key], format!("{}{unit}", directive.carry()));
        }
    }
    if let Some(directive) = last("persistent_client_expiration") {
        // There, `m` is a month of 30 days.
        let months = directive.value.strip_suffix('m').and_then(|count| count.parse::<u16>().ok());
        takeover.set(
            &["mqtt", "max_session_expiry"],
            months.map_or(directive.carry().into(), |count| format!("{}d", u32::from(count) * 30)),
        );
    }
}
