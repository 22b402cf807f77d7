//! A message's buttons, from JSON or from the short form `view, Open, https://example.org; http, …`.

use super::message::{is_default, random_word};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use std::collections::BTreeMap;

const MAX_ACTIONS: usize = 3;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Action {
    id: String,
    action: String,
    label: String,
    clear: bool,
    #[serde(skip_serializing_if = "is_default")]
    url: String,
    #[serde(skip_serializing_if = "is_default")]
    method: String,
    #[serde(skip_serializing_if = "is_default")]
    headers: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "is_default")]
    body: String,
    #[serde(skip_serializing_if = "is_default")]
    intent: String,
    #[serde(skip_serializing_if = "is_default")]
    extras: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "is_default")]
    value: String,
}

pub fn parse(text: &str) -> Result<Vec<Action>, String> {
    let mut actions = if text.starts_with('[') {
        from_json(text).map_err(|error| error.to_string())?
    } else {
        from_short_form(text)?
    };
    if actions.len() > MAX_ACTIONS {
        return Err(format!("only {MAX_ACTIONS} actions allowed"));
    }
    for action in &mut actions {
        (action.id, action.action, action.method) =
            (random_word::<10>(), action.action.to_lowercase(), action.method.to_uppercase());
        let problem = match action.action.as_str() {
            "view" | "http" | "broadcast" | "copy" if action.label.is_empty() => "an action needs a label",
            "view" | "http" if action.url.is_empty() => "this action needs a url",
            "copy" if action.value.is_empty() => "this action needs a value",
            "http" if matches!(&*action.method, "GET" | "HEAD") && !action.body.is_empty() => {
                "a GET or HEAD has no body"
            }
            "view" | "http" | "broadcast" | "copy" => continue,
            _ => "an action is view, http, broadcast or copy",
        };
        return Err(problem.into());
    }
    Ok(actions)
}

fn from_json(text: &str) -> serde_json::Result<Vec<Action>> {
    let without_nulls = |mut fields: Map<String, Value>| {
        fields.retain(|_, value| !value.is_null());
        serde_json::from_value(fields.into())
    };
    serde_json::from_str::<Vec<_>>(text)?.into_iter().map(without_nulls).collect()
}

fn from_short_form(mut rest: &str) -> Result<Vec<Action>, String> {
    let (mut actions, mut action, mut place) = (Vec::new(), Action::default(), 0);
    while !rest.is_empty() {
        let is_key = |key: &str| {
            !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '.' | '_'))
        };
        let keyed = rest
            .split_once('=')
            .map(|(key, value)| (key.trim_end(), value.trim_start()))
            .filter(|(key, _)| is_key(key));
        let (key, start) = keyed.unwrap_or(("", rest));
        let (value, after) = split_value(start)?;
        action.set(key, place, value)?;
        place += 1;
        rest = after.get(1..).unwrap_or_default().trim_start();
        if !after.starts_with(',') || rest.is_empty() {
            place = 0;
            actions.push(std::mem::take(&mut action));
        }
    }
    Ok(actions)
}

/// A value, which may be in quotes, and what follows from its comma or semicolon on.
fn split_value(text: &str) -> Result<(String, &str), String> {
    let Some(quote) = text.chars().next().filter(|c| matches!(c, '"' | '\'')) else {
        let (value, after) = text.split_at(text.find([',', ';']).unwrap_or(text.len()));
        return Ok((value.trim().into(), after));
    };
    let end =
        text.match_indices(quote).map(|(index, _)| index).find(|&index| index > 0 && !text[..index].ends_with('\\'));
    let end = end.ok_or("a quote is not closed")?;
    match text[end + 1..].trim_start() {
        after if after.is_empty() || after.starts_with([',', ';']) => {
            Ok((text[1..end].replace(&format!("\\{quote}"), &quote.to_string()), after))
        }
        _ => Err("a comma or semicolon must follow a closing quote".into()),
    }
}

impl Action {
    fn set(&mut self, key: &str, place: usize, value: String) -> Result<(), String> {
        let field = match (key.to_lowercase().as_str(), place, self.action.to_lowercase().as_str()) {
            ("action", ..) | ("", 0, _) => &mut self.action,
            ("label", ..) | ("", 1, _) => &mut self.label,
            ("url", ..) | ("", 2, "view" | "http") => &mut self.url,
            ("value", ..) | ("", 2, "copy") => &mut self.value,
            ("method", ..) => &mut self.method,
            ("body", ..) => &mut self.body,
            ("intent", ..) => &mut self.intent,
            ("clear", ..) => {
                self.clear = super::request::parse_flag(&value).ok_or("`clear` is true or false")?;
                return Ok(());
            }
            _ => match key.split_once('.') {
                Some(("headers", name)) => self.headers.entry(name.into()).or_default(),
                Some(("extras", name)) => self.extras.entry(name.into()).or_default(),
                _ => return Err(format!("{:?} is unknown", if key.is_empty() { &value } else { key })),
            },
        };
        *field = value;
        Ok(())
    }
}
