//! Mosquitto's ACL file as roles.

use super::conf::{self, Line, split_word};
use crate::import::{Role, Takeover};
use anyhow::{anyhow, bail, ensure};
use messaging_core::topic;
use std::collections::BTreeMap;
use std::path::Path;

#[derive(Default)]
pub struct Acl {
    pub anonymous: Role,
    /// The patterns, for those with a login.
    pub everybody: Role,
    /// Each with the line that first names them.
    pub users: BTreeMap<String, (String, Role)>,
}

/// What `%c` stands for.
pub enum ClientIds {
    Chosen,
    UserNames,
}

#[derive(Clone, Copy, PartialEq)]
enum Access {
    Read,
    Write,
    Both,
    Deny,
}

impl Acl {
    /// Without a file, everybody may do everything.
    pub fn read(file: Option<&Path>, client_ids: &ClientIds, takeover: &mut Takeover) -> anyhow::Result<Self> {
        let Some(file) = file else {
            let role = Role {
                publish: ["#".into()].into(),
                subscribe: ["#".into(), "$SYS/broker/#".into()].into(),
                ..Role::default()
            };
            return Ok(Acl { anonymous: role.clone(), everybody: role, users: BTreeMap::new() });
        };
        let (mut acl, mut user) = (Acl::default(), None);
        for line in conf::lines(file)? {
            let (word, rest) = split_word(&line.text);
            if word == "user" && !rest.is_empty() {
                user = Some(rest.to_owned());
                acl.users.entry(rest.into()).or_insert((line.to_string(), Role::default()));
                continue;
            }
            // A line that is misread could be a denial, so none is passed over.
            ensure!(word == "topic" || word == "pattern", "{line}: expected `user NAME`, `topic` or `pattern`");
            let (access, filter) = parse_rule(&line, rest)?;
            let mut note = |text: &str| takeover.note(&line, text);
            match user.as_ref().and_then(|name| acl.users.get_mut(name)) {
                _ if word == "pattern" => {
                    add(&mut acl.everybody, access, filter, Some(client_ids), &mut note);
                    // Mosquitto passes over a pattern with %u for a client without a name.
                    if !filter.contains("%u") && (access == Access::Deny || !filter.contains("%c")) {
                        add(&mut acl.anonymous, access, filter, Some(&ClientIds::Chosen), &mut note);
                    } else if !filter.contains("%u") {
                        note("a client without a login gets nothing by a pattern with %c");
                    }
                }
                Some((_, role)) => add(role, access, filter, None, &mut note),
                None => add(&mut acl.anonymous, access, filter, None, &mut note),
            }
        }
        Ok(acl)
    }
}

fn parse_rule<'a>(line: &Line, text: &'a str) -> anyhow::Result<(Access, &'a str)> {
    let (access, filter) = match split_word(text) {
        (_, "") => (Access::Both, text),
        (word, filter) => match word.as_str() {
            "read" => (Access::Read, filter),
            "write" => (Access::Write, filter),
            "readwrite" => (Access::Both, filter),
            "deny" => (Access::Deny, filter),
            _ => bail!("{line}: the access must be read, write, readwrite or deny"),
        },
    };
    ensure!(!filter.contains(char::REPLACEMENT_CHARACTER), "{line}: the topic is not UTF-8");
    topic::check_filter(filter).map_err(|refusal| anyhow!("{line}: {refusal}"))?;
    Ok((access, filter))
}

/// `client_ids` is given for a pattern.
fn add(role: &mut Role, access: Access, filter: &str, client_ids: Option<&ClientIds>, note: &mut impl FnMut(&str)) {
    // In our grants these two characters have a meaning. `{client}` misses some ids, which a denial must not.
    let is_inexpressible = |level: &str| {
        level.contains(['*', '{']) || (access == Access::Deny && client_ids.is_some() && level.contains("%c"))
    };
    if filter.split('/').any(is_inexpressible) {
        match access {
            Access::Deny => note("this denial was widened, with + for each level that has *, { or %c"),
            _ => return note("this grant was left out: its topic has * or {"),
        }
    }
    let mut filter =
        Vec::from_iter(filter.split('/').map(|level| if is_inexpressible(level) { "+" } else { level })).join("/");
    if let Some(client_ids) = client_ids {
        filter = filter
            .replace("%u", "{user}")
            .replace("%c", if matches!(client_ids, ClientIds::UserNames) { "{user}" } else { "{client}" });
    }
    if access == Access::Deny {
        role.deny.insert(filter);
        return;
    }
    // Other topics with a $ are queues, rooms and the like here.
    if !topic::is_plain(&filter) {
        filter = match (topic::split_level(&filter), access) {
            (("$SYS", Some("#")), Access::Read | Access::Both) => "$SYS/broker/#".into(),
            (("$SYS", Some(rest)), Access::Read | Access::Both) if rest.starts_with("broker/") => filter.clone(),
            _ => {
                return note(
                    "this grant was left out: of the topics with a $, only reading $SYS/broker is carried over",
                );
            }
        };
    }
    if access != Access::Read && topic::is_plain(&filter) {
        role.publish.insert(filter.clone());
    }
    if access != Access::Write {
        role.subscribe.insert(filter);
    }
}
