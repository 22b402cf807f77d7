//! The configuration's text with the environment laid over it, and errors that say where a value came from.

use anyhow::{Context, anyhow};
use serde::de::{DeserializeOwned, IntoDeserializer};
use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

const SYSTEM_FILE: &str = "/etc/messaging.toml";
const ENVIRONMENT_PREFIX: &str = "MESSAGING_";
/// Other variables without `__` are not ours: Kubernetes sets `MESSAGING_PORT` for a service of that name.
const TOP_LEVEL_VARIABLES: [&str; 3] = ["DATA_DIR", "PUBLIC_URL", "TRUSTED_PROXIES"];

/// Where a configuration comes from.
#[derive(Default)]
pub struct Source {
    file: Option<PathBuf>,
    text: String,
    /// Each variable's name, and its setting as a line of TOML. Blanks in front put that line's offsets after
    /// those of the file and of the variables before it, so that an offset tells where an error is.
    variables: Vec<(String, String)>,
}

impl Source {
    /// The given file, else the system's if it exists, else nothing; and this process's environment.
    pub fn find(file: Option<&Path>) -> anyhow::Result<Self> {
        let file = file.or_else(|| Some(Path::new(SYSTEM_FILE)).filter(|path| path.exists()));
        let source = file.map(Source::from_file).transpose()?.unwrap_or_default();
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        Ok(source.with_environment(std::env::vars_os().map(|(name, value)| (text(name), text(value)))))
    }

    pub fn from_file(file: &Path) -> anyhow::Result<Self> {
        let text = std::fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?;
        Ok(Source::from_text(std::path::absolute(file)?, text))
    }

    pub fn from_text(file: PathBuf, text: String) -> Self {
        Source { file: Some(file), text, variables: Vec::new() }
    }

    pub fn with_environment(mut self, environment: impl IntoIterator<Item = (String, String)>) -> Self {
        for (name, value) in environment {
            let Some(key) = name.strip_prefix(ENVIRONMENT_PREFIX) else { continue };
            if !key.contains("__") && !TOP_LEVEL_VARIABLES.contains(&key) {
                continue;
            }
            let quoted = |text: &str| toml::Value::from(text).to_string();
            let key = key.to_lowercase().split("__").map(quoted).collect::<Vec<_>>().join(".");
            let value = if DeValue::parse(&value).is_ok() { value } else { quoted(&value) };
            let start = self.variables.last().map_or(self.text.len(), |(_, line)| line.len()) + 1;
            self.variables.push((name, format!("{}{key} = {value}", " ".repeat(start))));
        }
        self
    }

    pub fn file(&self) -> Option<&Path> {
        self.file.as_deref()
    }

    /// Relative paths start at the file's folder.
    pub fn resolve(&self, path: &Path) -> std::io::Result<PathBuf> {
        std::path::absolute(self.file.as_deref().and_then(Path::parent).unwrap_or(Path::new("")).join(path))
    }

    /// `data_dir`, as far as a file with mistakes still tells.
    pub fn data_dir(&self) -> Option<PathBuf> {
        let mut texts = self.variables.iter().rev().map(|(_, line)| line).chain([&self.text]);
        let path = texts.find_map(|text| {
            Some(DeTable::parse_recoverable(text).0.get_ref().get("data_dir")?.get_ref().as_str()?.to_owned())
        })?;
        self.resolve(path.as_ref()).ok()
    }

    pub(crate) fn parse(&self) -> anyhow::Result<Table<'_>> {
        let parse = |text| DeTable::parse(text).map_err(|error| self.error(error.span(), error.message()));
        let mut root = parse(&self.text)?;
        for (_, line) in &self.variables {
            overlay(root.get_mut(), parse(line)?.into_inner());
        }
        Ok(Table { source: self, entries: root, taken: Vec::new() })
    }

    fn error(&self, span: Option<Range<usize>>, message: &str) -> anyhow::Error {
        let offset = span.map_or(0, |span| span.start);
        let variable = self.variables.iter().find(|(_, line)| offset > self.text.len() && offset <= line.len());
        match (variable, &self.file) {
            (Some((name, _)), _) => anyhow!("{name}: {message}"),
            (None, Some(file)) => {
                let line = self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1;
                anyhow!("{}:{line}: {message}", file.display())
            }
            (None, None) => anyhow!("{message}"),
        }
    }
}

fn overlay<'a>(base: &mut DeTable<'a>, top: DeTable<'a>) {
    for (key, value) in top {
        match (base.get_mut(key.get_ref().as_ref()).map(Spanned::get_mut), value.get_ref()) {
            (Some(DeValue::Table(base)), DeValue::Table(top)) => overlay(base, top.clone()),
            _ => drop(base.insert(key, value)),
        }
    }
}

/// A table of the configuration that is not yet read into its type.
#[derive(Clone)]
pub(crate) struct Table<'a> {
    source: &'a Source,
    entries: Spanned<DeTable<'a>>,
    /// Keys that were read apart, and so are valid too.
    taken: Vec<&'static str>,
}

impl<'a> Table<'a> {
    fn take(&mut self, key: &'static str) -> Option<Spanned<DeValue<'a>>> {
        self.taken.push(key);
        self.entries.get_mut().remove(key)
    }

    /// Splits off a table; an empty one if it is missing.
    pub fn take_table(&mut self, key: &'static str) -> anyhow::Result<Table<'a>> {
        let entries = match self.take(key).map(|value| (value.span(), value.into_inner())) {
            None => Spanned::new(0..0, DeTable::new()),
            Some((span, DeValue::Table(entries))) => Spanned::new(span, entries),
            Some((span, _)) => return Err(self.source.error(Some(span), &format!("`{key}` must be a table: [{key}]"))),
        };
        Ok(Table { source: self.source, entries, taken: Vec::new() })
    }

    pub fn take_value<T: DeserializeOwned>(&mut self, key: &'static str) -> anyhow::Result<Option<T>> {
        let value = self.take(key).map(|value| T::deserialize(value.into_deserializer()));
        value.transpose().map_err(|error| self.source.error(error.span(), error.message()))
    }

    pub fn read<T: DeserializeOwned>(&self) -> anyhow::Result<T> {
        T::deserialize(self.entries.clone().into_deserializer()).map_err(|error| {
            let message = self.explain_unknown_key(&error).unwrap_or_else(|| error.message().into());
            self.source.error(error.span(), &message)
        })
    }

    /// By the dotted path of each key that is set: a digest of its value.
    pub fn digests(&self) -> BTreeMap<String, Vec<u8>> {
        fn add(path: &str, value: &toml::Value, digests: &mut BTreeMap<String, Vec<u8>>) {
            match value.as_table() {
                Some(table) => table.iter().for_each(|(key, value)| add(&format!("{path}.{key}"), value, digests)),
                None => drop(digests.insert(path[1..].into(), crate::store::digest(&[value.to_string().as_bytes()]))),
            }
        }
        let mut digests = BTreeMap::new();
        self.read().iter().for_each(|root| add("", root, &mut digests));
        digests
    }

    /// An error at the key with this path, or as near to it as the configuration goes.
    pub fn error_at(&self, path: &[&str], message: &str) -> anyhow::Error {
        let (mut table, mut span) = (Some(self.entries.get_ref()), self.entries.span());
        for key in path {
            let Some(value) = table.and_then(|table| table.get(*key)) else { break };
            (table, span) = (value.get_ref().as_table(), value.span());
        }
        self.source.error(Some(span), message)
    }

    /// Rewrites serde's "unknown field `x`, expected one of `a`, `b`".
    fn explain_unknown_key(&self, error: &toml::de::Error) -> Option<String> {
        let mut names = error.message().strip_prefix("unknown field ")?.split('`').skip(1).step_by(2);
        let unknown = names.next()?;
        let is_own = self.entries.get_ref().keys().any(|key| Some(key.span()) == error.span());
        let valid = names.chain(self.taken.iter().copied().filter(|_| is_own));
        Some(format!("unknown key `{unknown}`{}", nearest(unknown, valid)))
    }
}

/// The end of a sentence about an unknown name: the valid one it is closest to, or else all of them.
pub fn nearest<'a>(unknown: &str, valid: impl IntoIterator<Item = &'a str>) -> String {
    let (unknown, mut valid) = (unknown.to_lowercase(), Vec::from_iter(valid));
    let likeness = |name: &str| strsim::jaro_winkler(&unknown, name);
    valid.sort_by(|a, b| likeness(b).total_cmp(&likeness(a)));
    match valid.first() {
        Some(best) if likeness(best) > 0.8 => format!("; did you mean `{best}`?"),
        Some(_) => format!("; expected one of `{}`", valid.join("`, `")),
        None => String::new(),
    }
}
