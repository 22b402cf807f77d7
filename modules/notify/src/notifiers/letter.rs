//! One notification for one notifier, and the templates that give its text.

use super::Channel;
use crate::Notifications;
use crate::config::{Kind, TemplateTable};
use crate::record::{CONTENT_VARIABLES, EVENT_VARIABLES, Record};
use crate::resolver::Policy;
use crate::template::{Escape, JsonTemplate, Template};
use messaging_core::auth::User;
use messaging_core::config::Review;
use minijinja::Value;
use serde::Serialize;
use std::sync::{Arc, OnceLock};

const RECIPIENT_VARIABLES: &[&str] = &["delivery_id", "user", "display_name", "address", "unsubscribe_url"];

/// All recipients share one inbox entry, so it cannot name them.
pub(super) fn known_variables(kind: Kind, wildcards: &[String]) -> Vec<&str> {
    let own = if kind == Kind::Inbox { &[] } else { RECIPIENT_VARIABLES };
    [EVENT_VARIABLES, CONTENT_VARIABLES, own].concat().into_iter().chain(wildcards.iter().map(String::as_str)).collect()
}

pub struct Templates {
    title: Option<Template>,
    body: Option<Template>,
    html: Option<Template>,
    json: Option<JsonTemplate>,
}

impl Templates {
    pub fn new(
        table: &TemplateTable,
        kind: Kind,
        wildcards: &[String],
        path: &[&str],
        review: &Review<'_>,
    ) -> anyhow::Result<Self> {
        let (known, error) =
            (known_variables(kind, wildcards), |key, cause| review.error(&[path, &[key]].concat(), cause));
        let text = |key, source: &Option<String>, escape| {
            source
                .as_deref()
                .map(|source| Template::new(source, escape, &known))
                .transpose()
                .map_err(|cause| error(key, cause))
        };
        let json = match (&table.json, kind) {
            (None, _) => Ok(None),
            (Some(serde_json::Value::String(text)), _) if crate::template::sole_expression(text).is_none() => {
                Err(r#"write it as a table whose strings are templates, such as { text = "{{ title }}" }"#.into())
            }
            (Some(source), Kind::Webhook | Kind::Publish) => JsonTemplate::new(source, Escape::Text, &known).map(Some),
            (Some(source), Kind::Slack) => JsonTemplate::new(source, Escape::Slack, &known).map(Some),
            _ => Err(format!("a notifier of the type {:?} sends no JSON", kind.name())),
        };
        if table.html.is_some() && kind != Kind::Email {
            return Err(error("html", "only a notifier of the type \"email\" sends HTML".into()));
        }
        Ok(Templates {
            title: text("title", &table.title, Escape::Line)?,
            body: text("body", &table.body, Escape::Text)?,
            html: text("html", &table.html, Escape::Html)?,
            json: json.map_err(|cause| error("json", cause))?,
        })
    }
}

/// What goes out.
#[derive(Serialize)]
pub struct Parcel {
    pub to: String,
    pub title: String,
    pub body: String,
    /// A template gave the body, so the notifier adds no title or link to it.
    #[serde(skip)]
    pub has_own_body: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub html: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub json: Option<serde_json::Value>,
}

pub struct Letter<'a> {
    pub service: &'a Notifications,
    pub record: &'a Record,
    /// `None` for a place.
    pub user: Option<Arc<User>>,
    channel: &'a Channel,
    rule_templates: Option<&'a Templates>,
    delivery_id: i64,
    variables: OnceLock<Value>,
}

impl<'a> Letter<'a> {
    pub fn new(
        service: &'a Notifications,
        channel: &'a Channel,
        policy: Option<&'a Policy>,
        record: &'a Record,
        user: Option<Arc<User>>,
        delivery_id: i64,
    ) -> Self {
        let rule_templates = policy.and_then(|policy| policy.templates.get(&channel.name));
        Letter { service, record, user, channel, rule_templates, delivery_id, variables: OnceLock::new() }
    }

    pub fn notifier(&self) -> &str {
        &self.channel.name
    }

    pub fn id(&self) -> String {
        self.service.delivery_name(self.delivery_id)
    }

    /// The hop count of what is sent.
    pub fn hops(&self) -> u8 {
        if self.user.is_some() { self.record.hops_to_person() } else { self.record.facts.hops + 1 }
    }

    pub fn address(&self) -> Option<String> {
        self.service.preferences_of(self.user.as_ref()?.id).addresses.get(&self.channel.name).cloned()
    }

    pub fn unsubscribe_url(&self) -> Option<String> {
        Some(self.service.unsubscribe_url(self.user.as_ref()?.id, &self.record.facts.rule, &self.channel.name))
    }

    pub fn variables(&self) -> &Value {
        self.variables.get_or_init(|| {
            let mut variables = self.record.variables(&self.service.context.public_url());
            if self.channel.kind != Kind::Inbox {
                let name = self.user.as_ref().map(|user| user.name.to_string());
                let display_name = self.user.as_ref().and_then(|user| user.display_name()).or(name.clone());
                let values = [Some(self.id()), name, display_name, self.address(), self.unsubscribe_url()];
                for (name, value) in RECIPIENT_VARIABLES.iter().zip(values) {
                    // A wildcard of the same name gives way only to a value.
                    if value.is_some() || !variables.contains_key(*name) {
                        variables.insert(name.to_string(), value.into());
                    }
                }
            }
            variables.into()
        })
    }

    /// Each part from the rule's template for this notifier, else from the notifier's, else from the event.
    pub(super) fn fill(&self) -> Result<Parcel, String> {
        let layers = || self.rule_templates.into_iter().chain([&self.channel.templates]);
        let text = |key: &str, part: fn(&Templates) -> Option<&Template>| {
            let rendered = layers().find_map(part).map(|template| template.render_leniently(self.variables()));
            rendered.transpose().map_err(|cause| format!("the template `{key}`: {cause}"))
        };
        let (content, body) = (&self.record.content, text("body", |it| it.body.as_ref())?);
        let json = layers().find_map(|it| it.json.as_ref()).map(|template| template.render(self.variables()));
        Ok(Parcel {
            to: String::new(),
            title: text("title", |it| it.title.as_ref())?.unwrap_or_else(|| content.title.clone()),
            has_own_body: body.is_some(),
            body: body.unwrap_or_else(|| content.body.clone()),
            html: text("html", |it| it.html.as_ref())?,
            json: json.transpose().map_err(|cause| format!("the template `json`: {cause}"))?,
        })
    }
}

/// The parts that are not empty, with this between them.
pub fn joined(parts: &[Option<&str>], between: &str) -> String {
    Vec::from_iter(parts.iter().flatten().copied().filter(|part| !part.is_empty())).join(between)
}
