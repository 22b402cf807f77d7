//! The lines of Mosquitto's files.

use crate::import::{beside, read};
use anyhow::{Context, bail, ensure};
use std::cell::Cell;
use std::fmt;
use std::path::{Path, PathBuf};

const MAX_INCLUDE_DEPTH: usize = 8;

/// A line that is neither blank nor a comment, without the spaces around it.
pub struct Line {
    file: PathBuf,
    number: usize,
    pub text: String,
}

impl fmt::Display for Line {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.file.display(), self.number)
    }
}

pub fn lines(file: &Path) -> anyhow::Result<Vec<Line>> {
    let text = read(file)?;
    let lines = (1..).zip(text.lines().map(str::trim)).filter(|(_, text)| !text.is_empty() && !text.starts_with('#'));
    let lines = Vec::from_iter(lines.map(|(number, text)| Line { file: file.into(), number, text: text.into() }));
    ensure!(
        !text.trim_end().replace("\r\n", "").contains('\r'),
        "{} has lines that end in a lone CR; save it with LF or CRLF",
        file.display()
    );
    Ok(lines)
}

/// The first word in lower case, and the rest.
pub fn split_word(text: &str) -> (String, &str) {
    let (word, rest) = text.split_once([' ', '\t']).unwrap_or((text, ""));
    (word.to_lowercase(), rest.trim_start())
}

pub struct Directive {
    pub line: Line,
    pub name: String,
    pub value: String,
    /// The indexes of the `listener` and the `connection` that it comes after.
    pub listener: Option<usize>,
    pub bridge: Option<usize>,
    pub is_carried: Cell<bool>,
}

impl Directive {
    /// Its value, which from now on counts as carried over.
    pub fn carry(&self) -> &str {
        self.is_carried.set(true);
        &self.value
    }

    pub fn path(&self) -> PathBuf {
        beside(&self.line.file, self.carry())
    }

    pub fn is_true(&self) -> anyhow::Result<bool> {
        match self.carry().to_lowercase().as_str() {
            "true" | "1" => Ok(true),
            "false" | "0" => Ok(false),
            _ => bail!("{}: `{}` must be true or false", self.line, self.name),
        }
    }
}

/// All directives, in the order that Mosquitto reads them.
#[derive(Default)]
pub struct Conf(pub Vec<Directive>);

impl Conf {
    pub fn read(&mut self, file: &Path, depth: usize) -> anyhow::Result<()> {
        for line in lines(file)? {
            let ((name, value), index) = (split_word(&line.text), Some(self.0.len()));
            let (listener, bridge) = self.0.last().map_or((None, None), |last| (last.listener, last.bridge));
            let (listener, bridge) =
                (if name == "listener" { index } else { listener }, if name == "connection" { index } else { bridge });
            let directive = Directive { value: value.into(), name, line, listener, bridge, is_carried: false.into() };
            if directive.name != "include_dir" {
                self.0.push(directive);
                continue;
            }
            ensure!(depth < MAX_INCLUDE_DEPTH, "{}: folders include each other", directive.line);
            let entries = std::fs::read_dir(directive.path())
                .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
            let mut files: Vec<PathBuf> =
                entries.with_context(|| format!("{}: cannot read {}", directive.line, directive.value))?;
            files.retain(|file| file.extension().is_some_and(|extension| extension == "conf"));
            files.sort_by_key(|file| (file.as_os_str().to_ascii_lowercase(), file.clone()));
            files.iter().try_for_each(|file| self.read(file, depth + 1))?;
        }
        Ok(())
    }

    pub fn all<'a>(&'a self, name: &str) -> impl DoubleEndedIterator<Item = &'a Directive> {
        self.0.iter().filter(move |directive| directive.name == name)
    }
}

/// An absent flag is false.
pub fn flag(directive: Option<&Directive>) -> anyhow::Result<bool> {
    directive.map_or(Ok(false), Directive::is_true)
}
