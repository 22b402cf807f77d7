//! What a module is given to finish reading its table: the rest of the configuration, and the files it names.

use super::{Config, Port, Source, Table};
use anyhow::Context;
use serde::Deserialize;
use std::fmt::{self, Display};
use std::path::{Path, PathBuf};

/// Text that is never printed.
#[derive(Clone, Deserialize)]
pub struct Secret(pub String);

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("(secret)")
    }
}

/// Paths of keys start inside the module's table.
pub struct Review<'a> {
    pub config: &'a Config,
    pub ports: &'a [Port],
    /// Those of all modules.
    pub prefixes: &'a [&'static str],
    pub roles: Vec<String>,
    pub(super) module: &'static str,
    pub(super) source: &'a Source,
    pub(super) whole: &'a Table<'a>,
    pub(super) warnings: &'a mut Vec<String>,
}

impl Review<'_> {
    /// An error that names the key, and its file and line.
    pub fn error(&self, path: &[&str], cause: impl Display) -> anyhow::Error {
        let path = [&[self.module], path].concat();
        self.whole.error_at(&path, &format!("`{}`: {cause:#}", path.join(".")))
    }

    pub fn warn(&mut self, path: &[&str], cause: impl Display) {
        let warning = self.error(path, cause).to_string();
        self.warnings.push(warning);
    }

    pub fn read_file(&self, path: &[&str], file: &Path) -> anyhow::Result<String> {
        self.source.read_text(file).map_err(|error| self.error(path, error))
    }

    /// The secret under a key, or in the file that its `_file` form names.
    pub fn secret(
        &self,
        path: &[&str],
        text: &Option<Secret>,
        file: &Option<PathBuf>,
    ) -> anyhow::Result<Option<String>> {
        match (text, file) {
            (Some(_), Some(_)) => Err(self.error(path, "give this key or its `_file` form, not both")),
            (_, Some(file)) => self.read_file(path, file).map(Some),
            _ => Ok(text.clone().map(|secret| secret.0)),
        }
    }
}

impl Source {
    /// A file that the configuration names, without the marks that an editor puts around the text.
    pub(crate) fn read_text(&self, file: &Path) -> anyhow::Result<String> {
        let file = self.resolve(file)?;
        let text = std::fs::read_to_string(&file).with_context(|| format!("cannot read {}", file.display()))?;
        Ok(text.trim_start_matches('\u{feff}').trim().to_owned())
    }
}
