//! ntfy's `server.yml` and its database of users.

use super::{Role, Takeover, User, beside, read};
use anyhow::{Context, bail, ensure};
use messaging_core::auth::{self, ANONYMOUS};
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{ConnectOptions, Connection};
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use yaml_rust2::{Yaml, YamlLoader};

const EVERYONE: &str = "*";
const PROVISIONED: [&str; 3] = ["auth-users", "auth-access", "auth-tokens"];
const SETTINGS: [(&str, &str); 6] = [
    ("base-url", "base_url"),
    ("upstream-base-url", "upstream"),
    ("upstream-access-token", "upstream_token"),
    ("cache-duration", "cache_duration"),
    ("attachment-expiry-duration", "attachment_lifetime"),
    ("attachment-file-size-limit", "max_attachment_size"),
];

/// What a user may do on the topics of a pattern, in which `*` is any text.
#[derive(Clone)]
struct Rule {
    pattern: String,
    may_read: bool,
    may_write: bool,
}

impl Rule {
    /// The text before the first `*`.
    fn prefix(&self) -> &str {
        self.pattern.split('*').next().unwrap_or_default()
    }

    /// The narrowest grant that covers it.
    fn widened(&self) -> String {
        [self.prefix(), if self.pattern.contains('*') { "*" } else { "" }].concat()
    }

    fn is_expressible(&self) -> bool {
        self.widened() == self.pattern
    }

    /// ntfy compares without regard to letter case.
    fn may_cover(&self, other: &Rule) -> bool {
        match self.pattern.contains('*') {
            true => other.prefix().to_ascii_lowercase().starts_with(&self.prefix().to_ascii_lowercase()),
            false => self.pattern.eq_ignore_ascii_case(&other.pattern),
        }
    }

    fn may_overlap(&self, other: &Rule) -> bool {
        self.may_cover(other) || other.may_cover(self)
    }
}

pub async fn take_over(file: &Path, takeover: &mut Takeover) -> anyhow::Result<()> {
    let place = file.display().to_string();
    let keys = match YamlLoader::load_from_str(&read(file)?).with_context(|| place.clone())?.pop() {
        Some(Yaml::Hash(keys)) => keys,
        None | Some(Yaml::Null) => Default::default(),
        Some(_) => bail!("{place} is not a list of `key: value` lines"),
    };
    let keys =
        keys.into_iter().filter_map(|(key, value)| Some((key.into_string()?.to_lowercase().replace('_', "-"), value)));
    let mut keys = BTreeMap::from_iter(keys);
    let lists = PROVISIONED.map(|key| keys.remove(key).and_then(Yaml::into_vec).unwrap_or_default());
    let provisioned = lists.map(|list| Vec::from_iter(list.into_iter().filter_map(Yaml::into_string)));
    let mut take = |key: &str| {
        let text = keys
            .remove(key)
            .map(|value| value.as_str().map(str::to_owned).or(value.as_i64().map(|number| number.to_string())));
        text.flatten().filter(|text| !text.is_empty())
    };
    if take("database-url").is_some() {
        bail!("{place}: `database-url` is set, and only an `auth-file` can be imported");
    }
    let address = |text: &str| if text.starts_with(':') { format!("0.0.0.0{text}") } else { text.to_owned() };
    let mut listeners = Vec::from_iter(
        take("listen-http").or(Some(":80".into())).filter(|text| text != "-").map(|text| address(&text)),
    );
    if let Some(listener) = take("listen-https") {
        let (certificate, key) = take("cert-file")
            .zip(take("key-file"))
            .with_context(|| format!("{place}: `listen-https` needs `cert-file` and `key-file`"))?;
        listeners.push(format!("tls://{}", address(&listener)));
        takeover.set(&["tls", "certificate"], beside(file, &certificate).display().to_string());
        takeover.set(&["tls", "key"], beside(file, &key).display().to_string());
    }
    takeover.set(&["notify", "ntfy", "listen"], listeners.clone());
    for (theirs, ours) in SETTINGS {
        let Some(value) = take(theirs) else { continue };
        // ntfy's K, M and G are powers of 1,024.
        let is_binary_size = ours.ends_with("size") && value.ends_with(['k', 'K', 'm', 'M', 'g', 'G']);
        takeover.set(&["notify", "ntfy", ours], if is_binary_size { format!("{value}iB") } else { value });
    }

    let (auth_file, default_access) = (take("auth-file"), take("auth-default-access").map(|text| text.to_lowercase()));
    let access = default_access.as_deref().map_or(Some((true, true)), permission);
    let (may_read, may_write) = access.with_context(|| {
        format!("{place}: `auth-default-access` is none of read-write, read-only, write-only and deny-all")
    })?;
    let mut shared = vec![Rule { pattern: "*".into(), may_read, may_write }];
    match auth_file {
        Some(auth_file) => {
            let file = beside(file, &auth_file);
            take_users(&file, &provisioned, &mut shared, takeover)
                .await
                .with_context(|| format!("cannot import {}", file.display()))?;
        }
        None => takeover.note(
            &place,
            "there is no `auth-file`, so there are no users. If ntfy's environment names one, add it and import again",
        ),
    }
    let anonymous = role(&shared, &place, takeover);
    if !anonymous.publish.is_empty() || !anonymous.subscribe.is_empty() {
        takeover.roles.insert(ANONYMOUS.into(), Role { listeners, ..anonymous });
    }
    keys.keys().for_each(|key| takeover.note(&place, format_args!("`{key}` was not carried over")));
    Ok(())
}

/// Whether it reads, and whether it writes.
fn permission(text: &str) -> Option<(bool, bool)> {
    match text.trim().to_lowercase().as_str() {
        "read-write" | "rw" => Some((true, true)),
        "read-only" | "read" | "ro" => Some((true, false)),
        "write-only" | "write" | "wo" => Some((false, true)),
        "deny-all" | "deny" | "none" => Some((false, false)),
        _ => None,
    }
}

/// Puts the rules for everyone in front of `shared`.
async fn take_users(
    file: &Path,
    provisioned: &[Vec<String>; 3],
    shared: &mut Vec<Rule>,
    takeover: &mut Takeover,
) -> anyhow::Result<()> {
    let (place, mut db) =
        (file.display().to_string(), SqliteConnectOptions::new().filename(file).read_only(true).connect().await?);
    let users: Vec<(String, String, String)> =
        sqlx::query_as("SELECT user, pass, role FROM user WHERE deleted IS NULL ORDER BY user")
            .fetch_all(&mut db)
            .await?;
    // In ntfy's own order: the first that matches decides.
    let sql = "SELECT u.user, topic, read, write FROM user_access JOIN user u ON u.id = user_id ORDER BY length(topic) DESC, write DESC, topic";
    let grants: Vec<(String, String, bool, bool)> = sqlx::query_as(sql).fetch_all(&mut db).await?;
    let sql = "SELECT u.user, token, expires FROM user_token JOIN user u ON u.id = user_id ORDER BY token";
    let tokens: Vec<(String, String, i64)> = sqlx::query_as(sql).fetch_all(&mut db).await?;
    db.close().await?;

    let (mut rules, mut tokens_by_user) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
    for (user, topic, may_read, may_write) in grants {
        rules.entry(user).or_default().push(Rule {
            pattern: topic.replace(r"\_", "_").replace('%', "*"),
            may_read,
            may_write,
        });
    }
    // ntfy copies these into the database when it starts.
    for (key, entry) in
        PROVISIONED.into_iter().zip(provisioned).flat_map(|(key, list)| list.iter().map(move |entry| (key, entry)))
    {
        let is_stored = match (key, &Vec::from_iter(entry.split(':').map(str::trim))[..]) {
            ("auth-users", [name, hash, kind]) => users.iter().any(|it| [&it.0, &it.1, &it.2] == [name, hash, kind]),
            ("auth-tokens", [name, token, ..]) => tokens.iter().any(|it| [&it.0, &it.1] == [name, token]),
            ("auth-access", [name, pattern, access]) => {
                let own = rules.get(if *name == "everyone" { EVERYONE } else { name }).into_iter().flatten();
                own.into_iter()
                    .any(|it| it.pattern == *pattern && Some((it.may_read, it.may_write)) == permission(access))
            }
            _ => false,
        };
        ensure!(is_stored, "an entry of `{key}` is not in the database yet; restart ntfy first");
    }
    for (user, token, expires) in tokens {
        match expires {
            0 => tokens_by_user.entry(user).or_default().push(token),
            _ => takeover
                .note(&place, format_args!("a token of {user:?} was left out: it expires, and here it would not")),
        }
    }
    shared.splice(..0, rules.remove(EVERYONE).unwrap_or_default());
    for (name, hash, kind) in users.into_iter().filter(|(name, ..)| name != EVERYONE) {
        // Each has a role of their own, so that a later import changes their rights through the configuration alone.
        let (own, role_name) = (rules.remove(&name).unwrap_or_default(), format!("ntfy-{name}"));
        let rules = if kind == "admin" {
            vec![Rule { pattern: "*".into(), may_read: true, may_write: true }]
        } else {
            [own, shared.clone()].concat()
        };
        let role = role(&rules, &place, takeover);
        takeover.roles.extend(auth::check_name(&role_name, "role").ok().map(|()| (role_name.clone(), role)));
        let tokens = tokens_by_user.remove(&name).unwrap_or_default();
        takeover.users.push(User {
            place: place.clone(),
            name,
            password_hash: Some(hash),
            roles: vec![role_name],
            tokens,
        });
    }
    Ok(())
}

fn role(rules: &[Rule], place: &str, takeover: &mut Takeover) -> Role {
    let mut notes = BTreeSet::new();
    let (publish, deny_publish) = flatten(rules, |rule| rule.may_write, &mut notes);
    let (subscribe, deny_subscribe) = flatten(rules, |rule| rule.may_read, &mut notes);
    notes.into_iter().for_each(|note| takeover.note(place, note));
    let deny_any_case = !deny_publish.is_empty() || !deny_subscribe.is_empty();
    Role { publish, subscribe, deny_publish, deny_subscribe, deny_any_case, ..Role::default() }
}

/// The grants and denials of one action. There the first rule that matches decides, and here a denial always wins.
fn flatten(
    rules: &[Rule],
    allows: impl Fn(&Rule) -> bool,
    notes: &mut BTreeSet<String>,
) -> (BTreeSet<String>, BTreeSet<String>) {
    let is_reached = |&(index, rule): &(usize, &Rule)| {
        !rules[..index].iter().any(|earlier| earlier.is_expressible() && earlier.may_cover(rule))
    };
    let reached = Vec::from_iter(rules.iter().enumerate().filter(is_reached).map(|(_, rule)| rule));
    let (mut grants, mut denials) = (BTreeSet::new(), BTreeSet::new());
    for (index, rule) in reached.iter().enumerate() {
        let granting = |others: &[&Rule]| {
            others
                .iter()
                .find(|other| allows(other) && other.is_expressible() && other.may_overlap(rule))
                .map(|other| other.pattern.clone())
        };
        if allows(rule) && rule.is_expressible() {
            grants.insert(format!("$ntfy/{}", rule.pattern));
        } else if allows(rule) {
            notes.insert(format!("the grant on {:?} was left out: a * can only end a name", rule.pattern));
        } else if granting(&reached[index..]).is_some() {
            denials.insert(format!("$ntfy/{}", rule.widened()));
            notes.extend(
                (!rule.is_expressible())
                    .then(|| format!("the denial of {:?} was widened to {:?}", rule.pattern, rule.widened())),
            );
            notes.extend(
                granting(&reached[..index])
                    .map(|lost| format!("the denial of {:?} now wins over the grant on {lost:?}", rule.pattern)),
            );
        }
    }
    (grants, denials)
}
