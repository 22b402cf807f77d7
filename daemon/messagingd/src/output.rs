//! What commands print.

use clap::Args;
use serde_json::Value;
use std::io::{self, Write};

/// Standard output was closed by its reader.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
pub struct Closed;

pub fn write(bytes: &[u8]) -> anyhow::Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(bytes).and_then(|()| out.flush()).map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => Closed.into(),
        _ => error.into(),
    })
}

pub fn line(text: impl std::fmt::Display) -> anyhow::Result<()> {
    write(format!("{text}\n").as_bytes())
}

#[derive(Args, Clone, Copy)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

impl Format {
    /// Prints items as a table of these fields.
    pub fn list(self, items: &[Value], fields: &[&str]) -> anyhow::Result<()> {
        if self.json {
            return line(serde_json::to_string_pretty(items)?);
        }
        write(table(items, fields, "").as_bytes())
    }

    /// Prints one thing, a field on each line.
    pub fn item(self, item: &Value) -> anyhow::Result<()> {
        if self.json { line(format_args!("{item:#}")) } else { write(fields(item, "").as_bytes()) }
    }
}

fn fields(item: &Value, indent: &str) -> String {
    let (entries, deeper) = (|| item.as_object().into_iter().flatten(), format!("{indent}  "));
    let width = entries().map(|(name, _)| name.len()).max().unwrap_or_default() + 1;
    let field = |(name, value): (&String, &Value)| {
        let name = format!("{}:", name.replace('_', " "));
        match (value, value.get(0).and_then(Value::as_object)) {
            (Value::Object(_), _) => format!("{indent}{name}\n{}", fields(value, &deeper)),
            (Value::Array(items), Some(first)) => {
                format!("{indent}{name}\n{}", table(items, &Vec::from_iter(first.keys().map(String::as_str)), &deeper))
            }
            _ => format!("{indent}{name:width$} {}\n", cell(value)),
        }
    };
    entries().map(field).collect()
}

fn table(items: &[Value], fields: &[&str], indent: &str) -> String {
    let mut rows = vec![Vec::from_iter(fields.iter().map(|field| field.replace('_', " ").to_uppercase()))];
    rows.extend(items.iter().map(|item| fields.iter().map(|field| cell(&item[field])).collect()));
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or_default();
    let widths = Vec::from_iter((0..fields.len()).map(width));
    let row = |row: &Vec<String>| {
        let cells: String = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        format!("{indent}{}\n", cells.trim_end())
    };
    rows.iter().map(row).collect()
}

fn cell(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::Bool(yes) => if *yes { "yes" } else { "no" }.into(),
        Value::String(text) => printable(text),
        Value::Array(items) if items.is_empty() => "-".into(),
        Value::Array(items) => Vec::from_iter(items.iter().map(cell)).join(", "),
        other => other.to_string(),
    }
}

/// Others' text, in a form that cannot steer the terminal.
pub fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_default().to_string() } else { c.into() }).collect()
}
