//! All rules and notifiers, compiled and checked against each other.

use crate::config::{Config, Kind, NotifierTable, RuleTable};
use crate::notifiers::{Channel, INBOX, Templates};
use crate::resolver::{Offer, Policy, Resolver};
use crate::rule::{self, Rule};
use messaging_core::Refusal;
use messaging_core::bus::{Entry, FilterMap, MAX_HOPS, Options};
use messaging_core::clock;
use messaging_core::config::{Review, nearest};
use std::collections::BTreeMap;
use std::sync::Arc;

#[derive(Default)]
pub struct Rulebook {
    pub resolvers: BTreeMap<String, Arc<dyn Resolver>>,
    pub filters: Arc<FilterMap<Arc<dyn Resolver>>>,
    pub channels: BTreeMap<String, Channel>,
}

impl std::fmt::Debug for Rulebook {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_list().entries(self.resolvers.keys()).finish()
    }
}

impl Rulebook {
    pub fn new(config: &Config, review: &mut Review<'_>) -> anyhow::Result<Self> {
        let wildcards = |table: &RuleTable| rule::parse_filter(&table.on).unwrap_or_default().1.into_iter().flatten();
        let all_wildcards = Vec::from_iter(config.rules.values().flat_map(wildcards));
        let (mut book, mut filters, built_in) = (Rulebook::default(), FilterMap::default(), NotifierTable::default());
        for (name, table) in
            [(INBOX, &built_in)].into_iter().chain(config.notifiers.iter().map(|(name, it)| (name.as_str(), it)))
        {
            if (name == INBOX) != (table.kind == Kind::Inbox) {
                return Err(review
                    .error(&["notifiers", name, "type"], "only the built-in notifier `inbox` has the type \"inbox\""));
            }
            book.channels
                .insert(name.into(), Channel::new(name, table, &all_wildcards, &config.allowed_networks, review)?);
        }
        for (key, (name, table)) in (0..).zip(&config.rules) {
            let (mut templates, own_wildcards) = (BTreeMap::new(), Vec::from_iter(wildcards(table)));
            let named = [
                ("active", &table.active),
                ("disabled", &table.disabled),
                ("templates", &table.templates.keys().cloned().collect()),
            ];
            for (key, notifier) in named.iter().flat_map(|(key, names)| names.iter().map(move |name| (key, name))) {
                book.channel(notifier).map_err(|refusal| review.error(&["rules", name, key], refusal))?;
            }
            for (notifier, parts) in &table.templates {
                let (path, kind) = (["rules", name, "templates", notifier], book.channels[notifier].kind);
                templates.insert(notifier.clone(), Templates::new(parts, kind, &own_wildcards, &path, review)?);
            }
            let rule: Arc<dyn Resolver> = Arc::new(Rule::new(name, table, templates, review)?);
            book.check(rule.policy(), table, config, review)?;
            filters.insert(&rule.policy().filter, Entry { key, options: Options::default(), value: rule.clone() });
            book.resolvers.insert(name.clone(), rule);
        }
        Ok(Rulebook { filters: Arc::new(filters), ..book })
    }

    fn check(
        &self,
        policy: &Policy,
        table: &RuleTable,
        config: &Config,
        review: &mut Review<'_>,
    ) -> anyhow::Result<()> {
        let path = |key| ["rules", &policy.name, key];
        let usable = || self.channels.values().filter(|channel| policy.offer(&channel.name) != Offer::Disabled);
        let active = || usable().filter(|channel| policy.offer(&channel.name) == Offer::Active);
        let mistake = match policy.active.intersection(&policy.disabled).next() {
            Some(both) => Some(("disabled", format!("{both:?} is in `active` too"))),
            None if usable().next().is_none() => {
                Some(("disabled", "the rule can reach nobody: every notifier is disabled".into()))
            }
            None if table.to.is_empty() && !active().any(Channel::is_place) => Some((
                "to",
                "the rule can reach nobody: name recipients here, or make a notifier active that addresses a place"
                    .into(),
            )),
            None if policy.delay.is_some() && policy.silent_for.is_some() => {
                Some(("delay", "a rule has this or `silent_for`, not both".into()))
            }
            None if policy.digest >= Some(clock::after(0, config.lifetime.0)) => {
                Some(("digest", "it must be shorter than `notify.lifetime`".into()))
            }
            None => None,
        };
        if let Some((key, cause)) = mistake {
            return Err(review.error(&path(key), cause));
        }
        if policy.active.is_empty() {
            review.warn(&path("active"), "no notifier is active, so the rule reaches nobody until they switch one on");
        }
        for channel in active() {
            if channel
                .notifier
                .output(review.config, review.ports)
                .is_some_and(|output| overlaps(&output, &policy.filter))
            {
                let cause = format!(
                    "what {:?} sends can trigger this rule again; such a loop is cut after {MAX_HOPS} hops",
                    channel.name
                );
                review.warn(&path("active"), cause);
            }
        }
        Ok(())
    }

    pub fn resolver(&self, name: &str) -> Result<&dyn Resolver, Refusal> {
        let missing = || Refusal::not_found(format!("there is no rule {name:?}"));
        self.resolvers.get(name).map(Arc::as_ref).ok_or_else(missing)
    }

    pub fn channel(&self, name: &str) -> Result<&Channel, Refusal> {
        let hint = || nearest(name, self.channels.keys().map(String::as_str));
        self.channels.get(name).ok_or_else(|| Refusal::invalid(format!("there is no notifier {name:?}{}", hint())))
    }
}

/// Whether some topic matches both filters.
fn overlaps(one: &str, other: &str) -> bool {
    let (mut ones, mut others) = (one.split('/'), other.split('/'));
    one.starts_with('$') == other.starts_with('$')
        && loop {
            match (ones.next(), others.next()) {
                (Some("#"), _) | (_, Some("#")) | (None, None) => break true,
                (Some(a), Some(b)) if a == b || a == "+" || b == "+" => (),
                _ => break false,
            }
        }
}
