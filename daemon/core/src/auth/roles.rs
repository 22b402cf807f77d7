//! Roles, and the rights that a user has through them.

use super::pattern::{Names, Pattern, TopicSet};
use crate::config::Addresses;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

pub const ADMIN: &str = "admin";
pub const ANONYMOUS: &str = "anonymous";
const BUILT_IN: [&str; 5] = [ADMIN, "device", "worker", "ntfy", "member"];
const CORE_GRANTS: &[Grant] = &[Grant { role: "device", publish: &["#"], subscribe: &["#"] }];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Publish,
    Subscribe,
    Manage,
}

/// What a module adds to a built-in role.
#[derive(Clone, Copy)]
pub struct Grant {
    pub role: &'static str,
    pub publish: &'static [&'static str],
    pub subscribe: &'static [&'static str],
}

/// A `[roles.NAME]` table.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Role {
    publish: Vec<Pattern>,
    subscribe: Vec<Pattern>,
    manage: Vec<Pattern>,
    deny: Vec<Pattern>,
    deny_publish: Vec<Pattern>,
    deny_subscribe: Vec<Pattern>,
    deny_any_case: bool,
    /// Where clients without a login get in. Only the role `anonymous` has it.
    #[serde(skip_serializing)]
    pub listeners: Option<Addresses>,
}

pub(crate) struct Roles(BTreeMap<String, Role>);

impl Roles {
    /// A configured role takes the place of a built-in one of the same name.
    pub fn new(configured: &BTreeMap<String, Role>, module_grants: &[Grant]) -> Self {
        let mut roles: BTreeMap<_, _> = BUILT_IN.map(|name| (name.to_owned(), Role::default())).into();
        let parse = |text: &&str| Pattern::try_from(text.to_string()).expect("built-in grants are well formed");
        for grant in CORE_GRANTS.iter().chain(module_grants) {
            let role = roles.entry(grant.role.into()).or_default();
            role.publish.extend(grant.publish.iter().map(parse));
            role.subscribe.extend(grant.subscribe.iter().map(parse));
        }
        roles.extend(configured.clone());
        for role in roles.values_mut() {
            let denials = role.deny.iter_mut().chain(&mut role.deny_publish).chain(&mut role.deny_subscribe);
            denials.for_each(|pattern| pattern.ignores_case = role.deny_any_case);
        }
        Roles(roles)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub fn get(&self, name: &str) -> Option<&Role> {
        self.0.get(name)
    }

    /// A name that is no longer a role grants nothing.
    pub(super) fn rights(&self, names: &[String]) -> Rights {
        let roles = || names.iter().filter_map(|name| self.0.get(name));
        let all = |list: fn(&Role) -> &Vec<Pattern>| roles().flat_map(list).cloned().collect();
        Rights {
            admin: names.iter().any(|name| name == ADMIN),
            grants: [all(|role| &role.publish), all(|role| &role.subscribe), all(|role| &role.manage)],
            denials: [all(|role| &role.deny_publish), all(|role| &role.deny_subscribe), Vec::new()]
                .map(|own| [own, all(|role| &role.deny)].concat()),
        }
    }
}

/// How much of a filter somebody may read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    Some,
    /// No grant meets it.
    None,
    /// Grants meet it, but `deny` takes all of that away.
    Denied,
}

#[derive(Default)]
pub(super) struct Rights {
    pub admin: bool,
    /// Both by [`Action`].
    grants: [Vec<Pattern>; 3],
    denials: [Vec<Pattern>; 3],
}

impl Rights {
    #[inline]
    pub fn allow(&self, action: Action, topic: &str, names: Names<'_>) -> bool {
        let any = |patterns: &[Pattern]| patterns.iter().any(|pattern| pattern.matches(topic, names));
        (self.admin || any(&self.grants[action as usize])) && !any(&self.denials[action as usize])
    }

    pub fn reach(&self, action: Action, filter: &str, names: Names<'_>) -> Reach {
        let wanted = TopicSet::of_filter(filter);
        let granted: Vec<_> = match self.admin {
            true => vec![wanted],
            false => self.grants[action as usize].iter().filter_map(|g| g.topics(names)?.intersect(&wanted)).collect(),
        };
        let denied = |set: &TopicSet| {
            self.denials[action as usize].iter().any(|deny| deny.topics(names).is_some_and(|d| d.covers(set)))
        };
        match granted.iter().all(denied) {
            true if granted.is_empty() => Reach::None,
            true => Reach::Denied,
            false => Reach::Some,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::topic;
    use proptest::prelude::*;

    fn path(levels: &'static [&'static str]) -> impl Strategy<Value = String> {
        prop::collection::vec(prop::sample::select(levels), 1..4).prop_map(|levels| levels.join("/"))
    }

    fn grants() -> impl Strategy<Value = Vec<String>> {
        let grants = prop::collection::vec(path(&["a", "ana", "$s", "+", "#", "{user}", "{client}"]), 0..4);
        grants.prop_map(|grants| grants.into_iter().filter(|grant| topic::check_filter(grant).is_ok()).collect())
    }

    proptest! {
        #[test]
        fn a_user_may_what_one_role_grants_and_none_denies(
            lists in [grants(), grants(), grants(), grants()],
            topics in prop::collection::vec(path(&["a", "ana", "phone", "$s"]), 30),
        ) {
            let role = |allow, deny| serde_json::json!({"publish": allow, "deny": deny});
            let roles = serde_json::json!({"x": role(&lists[0], &lists[1]), "y": role(&lists[2], &lists[3])});
            let rights = Roles::new(&serde_json::from_value(roles).unwrap(), &[]).rights(&["x".into(), "y".into()]);
            let names = Names { user: Some("ana"), client: Some("phone") };
            for topic in topics {
                let filled = |grant: &String| grant.replace("{user}", "ana").replace("{client}", "phone");
                let has = |list: usize| lists[list].iter().any(|grant| topic::matches(&filled(grant), &topic));
                let expected = (has(0) || has(2)) && !has(1) && !has(3);
                prop_assert_eq!(rights.allow(Action::Publish, &topic, names), expected, "{}", topic);
                prop_assert!(!rights.allow(Action::Subscribe, &topic, names));
            }
        }
    }
}
