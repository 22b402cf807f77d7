//! `import`: another server's settings become a configuration to review, and its users ours.
//!
//! Where a right cannot be expressed, less is granted, and a note says so.

mod mosquitto;
mod ntfy;
mod retained;
mod upload;

use crate::{Options, output};
use anyhow::{Context, ensure};
use clap::{Args, Subcommand};
use messaging_core::config::{Plan, Source};
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

#[derive(Subcommand)]
pub enum Command {
    /// Take over listeners, bridges, passwords and the ACL from a mosquitto.conf
    Mosquitto {
        #[command(flatten)]
        files: Files,
        #[command(flatten)]
        broker: retained::Broker,
    },
    /// Take over the listener, users, tokens and grants from ntfy's server.yml
    Ntfy(Files),
}

#[derive(Args)]
pub struct Files {
    /// The other server's configuration file
    conf: PathBuf,
    /// Write the new configuration here instead of to standard output
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

#[derive(Clone, Default, Serialize)]
struct Role {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    listeners: Vec<String>,
    publish: BTreeSet<String>,
    subscribe: BTreeSet<String>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    deny: BTreeSet<String>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    deny_publish: BTreeSet<String>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    deny_subscribe: BTreeSet<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    deny_any_case: bool,
}

#[derive(Serialize)]
struct User {
    /// Where it was found.
    #[serde(skip)]
    place: String,
    name: String,
    password_hash: Option<String>,
    roles: Vec<String>,
    tokens: Vec<String>,
}

/// What the other server's files come to.
#[derive(Default)]
struct Takeover {
    settings: toml::Table,
    roles: BTreeMap<String, Role>,
    users: Vec<User>,
    notes: BTreeSet<String>,
    /// A password alone got nobody in.
    needs_certificates: bool,
}

impl Takeover {
    fn note(&mut self, place: impl Display, text: impl Display) {
        // A file may be read twice, and a rule be part of many roles.
        self.notes.insert(output::printable(&format!("{place}: {text}")));
    }

    fn entry(&mut self, path: &[&str]) -> toml::map::Entry<'_, String, toml::Value> {
        let (key, tables) = path.split_last().expect("a path has a key");
        let table = tables.iter().fold(&mut self.settings, |table, name| {
            table.entry(*name).or_insert(toml::Table::new().into()).as_table_mut().expect("no key is also a table")
        });
        table.entry(*key)
    }

    fn set(&mut self, path: &[&str], value: impl Into<toml::Value>) {
        *self.entry(path).or_insert(false.into()) = value.into();
    }

    fn add(&mut self, path: &[&str], value: impl Into<toml::Value>) {
        let list = self.entry(path).or_insert(toml::Value::Array(Vec::new())).as_array_mut().expect("it is a list");
        list.extend(Some(value.into()).filter(|value| !list.contains(value)));
    }

    fn configuration(&mut self, origin: &Path) -> anyhow::Result<String> {
        if !self.roles.is_empty() {
            self.set(&["roles"], toml::Value::try_from(&self.roles)?);
        }
        let origin = output::printable(&origin.display().to_string());
        let notes: String = self.notes.iter().map(|note| format!("# {note}\n")).collect();
        Ok(format!(
            "# Made by `messagingd import` from {origin}.\n#\n{notes}\n{}",
            toml::to_string_pretty(&self.settings)?
        ))
    }
}

/// A file as text. What is not UTF-8, such as an old comment, becomes U+FFFD.
fn read(file: &Path) -> anyhow::Result<String> {
    let bytes = std::fs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
    ensure!(!bytes.contains(&0), "{} is not UTF-8 text; save it as that", file.display());
    Ok(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').to_owned())
}

/// A path that a configuration file names.
fn beside(file: &Path, path: &str) -> PathBuf {
    file.parent().unwrap_or(file).join(path)
}

impl Command {
    pub async fn run(self, options: &Options) -> anyhow::Result<()> {
        let (Command::Mosquitto { files, .. } | Command::Ntfy(files)) = &self;
        let (conf, plan, mut takeover) = (std::path::absolute(&files.conf)?, options.outline()?, Takeover::default());
        takeover.set(&["data_dir"], plan.config.data_dir.display().to_string());
        let (messages, shortfall) = match &self {
            Command::Mosquitto { broker, .. } => {
                mosquitto::take_over(&conf, &mut takeover)?;
                broker.retained_messages().await?
            }
            Command::Ntfy(_) => ntfy::take_over(&conf, &mut takeover).await.map(|()| Default::default())?,
        };
        keep_http_listeners(&plan, &mut takeover);
        let text = takeover.configuration(&conf)?;
        takeover.notes.iter().for_each(|note| eprintln!("note: {note}"));
        match &files.output {
            Some(file) => write_new(file, &text)?,
            None => output::write(text.as_bytes())?,
        }
        let source = Source::from_text(files.output.clone().unwrap_or("(the new configuration)".into()), text);
        if let Err(error) = Plan::new(&source, messagingd::MODULES) {
            eprintln!("note: mend this before you use it: {error:#}");
        }
        upload::upload(options, plan, &takeover.users, &messages).await?;
        shortfall.map_or(Ok(()), |shortfall| Err(anyhow::anyhow!(shortfall)))
    }
}

/// Those of the present configuration stay if they are on loopback, free, and no way around a client certificate.
fn keep_http_listeners(plan: &Plan, takeover: &mut Takeover) {
    let lists = [&["http", "listen"][..], &["mqtt", "listen"], &["notify", "ntfy", "listen"]];
    let find = |path: &[&str]| {
        path[1..].iter().try_fold(takeover.settings.get(path[0])?, |value, key| value.get(key))?.as_array()
    };
    let taken = Vec::from_iter(
        lists
            .into_iter()
            .filter_map(find)
            .flatten()
            .filter_map(|address| Some(address.as_str()?.rsplit_once(':')?.1.to_owned())),
    );
    let is_open = !takeover.needs_certificates;
    let kept = plan.config.http.listen.0.iter().filter(|it| {
        is_open && it.is_plain() && it.socket.ip().is_loopback() && !taken.contains(&it.socket.port().to_string())
    });
    takeover.entry(&["http", "listen"]).or_insert(toml::Value::Array(Vec::new()));
    kept.for_each(|address| takeover.add(&["http", "listen"], address.to_string()));
}

/// Private, since it may hold a bridge's password. An admin's edits are not overwritten.
fn write_new(file: &Path, text: &str) -> anyhow::Result<()> {
    if let Ok(existing) = std::fs::read(file) {
        ensure!(existing == text.as_bytes(), "{} exists with other contents; move it away first", file.display());
        return Ok(());
    }
    let created = std::fs::File::options().write(true).create_new(true).mode(0o600).open(file);
    created
        .and_then(|mut output| output.write_all(text.as_bytes()))
        .with_context(|| format!("cannot write {}", file.display()))
}
