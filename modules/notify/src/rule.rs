//! The resolver that a `[notify.rules.NAME]` table describes.

use crate::config::RuleTable;
use crate::notifiers::Templates;
use crate::record::{CONTENT_VARIABLES, Content, EVENT_VARIABLES, Priority, Recipients, Record};
use crate::resolver::{Event, Fault, Policy, Resolver};
use crate::template::{Escape, Template, shortened, sole_expression};
use messaging_core::auth::{self, Action, Auth, Principal};
use messaging_core::bus::EVENTS_PREFIX;
use messaging_core::config::{Review, Span, nearest};
use messaging_core::{Refusal, clock, topic};
use minijinja::Value;
use std::collections::BTreeMap;

pub const MAX_KEY_BYTES: usize = 512;
const MAX_KEYS: usize = 100;
const MAX_TITLE_CHARS: usize = 500;
/// Of a payload that stands in for a body, and of an event's line in a digest.
const EXCERPT_CHARS: usize = 300;
/// No message there passes the writer.
const UNHEARD_PREFIXES: [&str; 6] = ["$SYS", "$share", "$queue", "$mailbox", "$feed", "$relay"];

pub struct Rule {
    policy: Policy,
    /// The name of each level of the filter, if it has one.
    names: Vec<Option<String>>,
    when: Option<Template>,
    users: Vec<Template>,
    /// `None` if a template names them.
    fixed_users: Option<Vec<String>>,
    roles: Vec<String>,
    has_audience: bool,
    actor: Option<Template>,
    keys: Vec<Template>,
    /// For each key, the level that it is, if it is just a wildcard.
    key_levels: Vec<Option<usize>>,
    per: Option<Template>,
    title: Option<Template>,
    body: Option<Template>,
    url: Option<Template>,
    priority: Priority,
    tags: Vec<Template>,
    digest_title: Option<Template>,
    digest_body: Option<Template>,
}

/// The filter in MQTT's grammar, and each level's name.
pub fn parse_filter(on: &str) -> Result<(String, Vec<Option<String>>), String> {
    let (mut levels, mut names) = (Vec::new(), Vec::new());
    for level in on.split('/') {
        let inner = level.strip_prefix('{').and_then(|level| level.strip_suffix('}'));
        let name = inner.map(|inner| inner.strip_suffix('#').unwrap_or(inner).to_owned());
        let is_word =
            |name: &str| name.starts_with(char::is_alphabetic) && name.chars().all(|c| c.is_alphanumeric() || c == '_');
        match &name {
            None if !level.contains(['{', '}']) => (),
            Some(name) if names.contains(&Some(name.clone())) || ["payload", "topic"].contains(&name.as_str()) => {
                return Err(format!("the name `{name}` is taken"));
            }
            Some(name) if is_word(name) => (),
            _ => return Err("a named wildcard is a whole level, such as {device}, or {rest#} at the end".into()),
        }
        levels.push(inner.map_or(level, |inner| if inner.ends_with('#') { "#" } else { "+" }));
        names.push(name);
    }
    let filter = levels.join("/");
    topic::check_filter(&filter).map_err(|refusal| refusal.reason)?;
    match UNHEARD_PREFIXES.contains(&levels[0]) {
        true => Err(format!("a rule cannot take messages under {}; what happens there is under $events", levels[0])),
        false => Ok((filter, names)),
    }
}

impl Rule {
    pub fn new(
        name: &str,
        table: &RuleTable,
        templates: BTreeMap<String, Templates>,
        review: &Review<'_>,
    ) -> anyhow::Result<Self> {
        let error = |key: &str, cause: String| review.error(&["rules", name, key], cause);
        auth::check_name(name, "rule").map_err(|refusal| review.error(&["rules", name], refusal))?;
        let (filter, names) = parse_filter(&table.on).map_err(|cause| error("on", cause))?;
        let prefix = topic::split_level(&filter).0;
        if !topic::is_plain(prefix) && !review.prefixes.iter().chain([&EVENTS_PREFIX]).any(|known| *known == prefix) {
            return Err(error(
                "on",
                format!(
                    "nothing is published under {prefix}{}",
                    nearest(prefix, review.prefixes.iter().copied().chain([EVENTS_PREFIX]))
                ),
            ));
        }
        if table.url.as_ref().is_some_and(|url| !url.starts_with('{') && !url.to_lowercase().starts_with("http")) {
            return Err(error("url", "it must start with http://, https:// or {{ public_url }}".into()));
        }
        if table.digest.is_none() && table.digest_title.as_ref().or(table.digest_body.as_ref()).is_some() {
            return Err(error("digest_title", "this and `digest_body` need `digest`".into()));
        }
        let known = Vec::from_iter(EVENT_VARIABLES.iter().copied().chain(names.iter().flatten().map(String::as_str)));
        let known_to_digest = [&known, CONTENT_VARIABLES].concat();
        let compile = |key: &str, source: &str, escape| {
            let known = if key.starts_with("digest") { &known_to_digest } else { &known };
            Template::new(source, escape, known).map_err(|cause| error(key, cause))
        };
        let optional =
            |key, source: &Option<String>, escape| source.as_deref().map(|it| compile(key, it, escape)).transpose();
        let list = |key, sources: &[String]| {
            sources.iter().map(|it| compile(key, it, Escape::Names)).collect::<anyhow::Result<_>>()
        };
        let span = |key, span: Option<Span>| match span.map(|span| clock::after(0, span.0)) {
            Some(0) => Err(error(key, "it must be more than zero".into())),
            time => Ok(time),
        };

        let (mut users, mut roles, mut has_subscribers, mut has_audience) = (Vec::new(), Vec::new(), false, false);
        for entry in &table.to {
            let (kind, rest) = entry.split_once(':').unwrap_or((entry, ""));
            match (kind.trim().to_lowercase().as_str(), rest.trim()) {
                ("user", user) if !user.contains('{') && user.contains(", ") => {
                    return Err(error("to", "give each user an entry of their own".into()));
                }
                ("user", user) if !user.is_empty() => users.push(user.to_owned()),
                ("role", role) if review.roles.iter().any(|known| known == role) => roles.push(role.to_owned()),
                ("role", role) => {
                    let hint = nearest(role, review.roles.iter().map(String::as_str));
                    return Err(error("to", format!("there is no role {role:?}, so it can reach nobody{hint}")));
                }
                ("subscribers", "") => has_subscribers = true,
                ("audience" | "members" | "followers", "") if !topic::is_plain(&filter) => has_audience = true,
                ("audience" | "members" | "followers", "") => {
                    return Err(error("to", "a plain topic has no audience; a chat room or a feed has".into()));
                }
                _ => {
                    return Err(error(
                        "to",
                        format!("{entry:?} is none of user:NAME, role:NAME, subscribers and audience"),
                    ));
                }
            }
        }
        let level_of =
            |key: &String| names.iter().position(|name| name.is_some() && name.as_deref() == sole_expression(key));
        let when = table.when.as_deref().map(|when| Template::condition(when, &known)).transpose();
        Ok(Rule {
            policy: Policy {
                name: name.into(),
                description: table.description.clone(),
                filter,
                has_subscribers,
                active: table.active.iter().cloned().collect(),
                disabled: table.disabled.iter().cloned().collect(),
                cooldown: span("cooldown", table.cooldown)?,
                delay: span("delay", table.delay)?,
                is_delay_conditional: table.delay.is_some() && table.when.is_some(),
                silent_for: span("silent_for", table.silent_for)?,
                digest: span("digest", table.digest)?,
                templates,
            },
            when: when.map_err(|cause| error("when", cause))?,
            users: list("to", &users)?,
            fixed_users: Some(users).filter(|users| !users.iter().any(|user| user.contains('{'))),
            roles,
            has_audience,
            actor: optional("actor", &table.actor, Escape::Line)?,
            keys: list("keys", &table.keys)?,
            key_levels: table.keys.iter().map(level_of).collect(),
            per: optional("per", &table.per, Escape::Line)?,
            title: optional("title", &table.title, Escape::Line)?,
            body: optional("body", &table.body, Escape::Text)?,
            url: optional("url", &table.url, Escape::Url)?,
            priority: table.priority,
            tags: list("tags", &table.tags)?,
            digest_title: optional("digest_title", &table.digest_title, Escape::Line)?,
            digest_body: optional("digest_body", &table.digest_body, Escape::Text)?,
            names: names.clone(),
        })
    }

    fn label(&self) -> &str {
        self.policy.description.as_deref().unwrap_or(&self.policy.name)
    }
}

fn render(key: &str, template: &Template, event: &Event<'_>) -> Result<String, Fault> {
    template.render(&event.variables).map_err(|cause| format!("`{key}`: {cause}"))
}

/// The text without what is missing from it.
fn render_anyway(key: &str, template: &Template, event: &Event<'_>, faults: &mut Vec<Fault>) -> String {
    render(key, template, event).unwrap_or_else(|fault| {
        faults.push(fault);
        template.render_leniently(&event.variables).unwrap_or_default()
    })
}

/// The names that the templates give. Half a name would be another's, so a template that fails gives none.
fn render_names(key: &str, templates: &[Template], event: &Event<'_>, faults: &mut Vec<Fault>) -> Vec<String> {
    let texts = templates.iter().filter_map(|it| render(key, it, event).map_err(|fault| faults.push(fault)).ok());
    texts
        .flat_map(|text| Vec::from_iter(text.lines().map(str::trim).filter(|name| !name.is_empty()).map(String::from)))
        .collect()
}

impl Resolver for Rule {
    fn policy(&self) -> &Policy {
        &self.policy
    }

    fn wildcards(&self, topic: &str) -> BTreeMap<String, String> {
        let levels = topic.splitn(self.names.len(), '/').chain([""]);
        self.names.iter().zip(levels).filter_map(|(name, level)| Some((name.clone()?, level.into()))).collect()
    }

    fn accepts(&self, event: &Event<'_>) -> Result<bool, Fault> {
        self.when.as_ref().map_or(Ok(true), |when| Ok(!render("when", when, event)?.is_empty()))
    }

    fn key(&self, event: &Event<'_>) -> Result<String, Fault> {
        let first_key = self.keys.first().filter(|_| self.policy.has_timers());
        self.per.as_ref().or(first_key).map_or_else(|| Ok(event.facts.topic.clone()), |key| render("per", key, event))
    }

    fn recipients(&self, event: &Event<'_>, faults: &mut Vec<Fault>) -> Recipients {
        let mut users = Vec::new();
        for name in render_names("to", &self.users, event, faults) {
            match event.auth.user_by_name(&name) {
                Some(user) => users.push(user.id),
                None if faults.len() < MAX_KEYS => {
                    faults.push(format!("`to`: there is no user {:?}", shortened(&name, 128)))
                }
                None => (),
            }
        }
        users.sort_unstable();
        users.dedup();
        let mut keys = Vec::new();
        if self.policy.has_subscribers {
            keys = render_names("keys", &self.keys, event, faults);
            keys.retain(|key| key.len() <= MAX_KEY_BYTES);
            if keys.len() > MAX_KEYS {
                faults.push(format!("`keys`: there are more than {MAX_KEYS}"));
                keys.truncate(MAX_KEYS);
            }
            keys.push(String::new());
        }
        let actor = render_names("actor", self.actor.as_slice(), event, faults);
        let actor = actor.first().and_then(|name| event.auth.user_by_name(name));
        Recipients {
            users,
            roles: self.roles.clone(),
            keys,
            audience: self.has_audience,

            actor: actor.map(|user| user.id),
        }
    }

    fn content(&self, event: &Event<'_>, faults: &mut Vec<Fault>) -> Result<Content, Fault> {
        let (topic, is_watchdog) = (&event.facts.topic, self.policy.silent_for.is_some());
        let title = match &self.title {
            // A report is a sign of life whatever it says.
            Some(title) if is_watchdog => render_anyway("title", title, event, faults),
            Some(title) => render("title", title, event)?,
            None if is_watchdog => format!("{topic} is silent"),
            None => format!("{}: {topic}", self.label()),
        };
        let body = match (&self.body, &event.facts.payload) {
            (Some(body), _) => render_anyway("body", body, event, faults),
            (None, Some(payload)) if self.title.is_none() => shortened(
                event.payload_field("message").or_else(|| event.payload_field("text")).as_ref().unwrap_or(payload),
                EXCERPT_CHARS,
            ),
            _ => String::new(),
        };
        let url = self.url.as_ref().and_then(|url| render("url", url, event).map_err(|fault| faults.push(fault)).ok());
        let mut url = url.filter(|url| !url.is_empty());
        if url.take_if(|url| !crate::web::is_web_url(url)).is_some() {
            faults.push("`url`: it is no http or https URL".into());
        }
        let title = shortened(if title.is_empty() { self.label() } else { &title }, MAX_TITLE_CHARS);
        Ok(Content { title, body, url, priority: self.priority, tags: render_names("tags", &self.tags, event, faults) })
    }

    fn digest(&self, digest: &Record, variables: &Value) -> Content {
        let own = |template: &Option<Template>| template.as_ref()?.render_leniently(variables).ok();
        let line = |event: &Record| {
            let Content { title, body, .. } = &event.content;
            let text =
                if body.is_empty() { title.clone() } else { format!("{title}: {}", crate::template::one_line(body)) };
            format!("- {}", shortened(&text, EXCERPT_CHARS))
        };
        let (events, mut content) = (&digest.events, digest.content.clone());
        if events.len() > 1 {
            content.title = format!("{} ({})", self.label(), events.len());
            content.body = Vec::from_iter(events.iter().map(line)).join("\n");
            content.url.take_if(|url| events.iter().any(|event| event.content.url.as_ref() != Some(url)));
        }
        Content {
            title: own(&self.digest_title).unwrap_or(content.title),
            body: own(&self.digest_body).unwrap_or(content.body),
            ..content
        }
    }

    fn check_subscribe(&self, user: &Principal, key: &str) -> Result<(), Refusal> {
        let narrowed = |level: &Option<usize>| {
            let levels = self.policy.filter.split('/').enumerate();
            Vec::from_iter(levels.map(|(index, text)| if Some(index) == *level { key } else { text })).join("/")
        };
        let check = |filter: String| match topic::has_wildcard(&filter) {
            true => user.check_reach(Action::Subscribe, &filter),
            false if user.is_let_in(&filter) => user.check(Action::Subscribe, &filter),
            false => Err(Refusal::forbidden(format!("the user {:?} may not subscribe to {filter:?}", user.user.name))),
        };
        let levels = if key.is_empty() { &[None][..] } else { &self.key_levels };
        let no_keys = || Err(Refusal::invalid(format!("the rule {:?} has no keys; leave `key` out", self.policy.name)));
        levels.iter().map(narrowed).map(check).reduce(Result::or).unwrap_or_else(no_keys)
    }

    fn may_concern(&self, auth: &Auth, user: &Principal) -> bool {
        let id = user.user.id;
        self.has_audience
            || self.fixed_users.as_ref().is_none_or(|names| names.iter().any(|name| *name == *user.user.name))
            || self.roles.iter().any(|role| auth.members(role, id - 1, 1) == [id])
            || (self.policy.has_subscribers && self.check_subscribe(user, "").is_ok())
    }
}
