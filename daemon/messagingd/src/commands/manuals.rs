//! Man pages and shell completions, made from the command line's own definition and the shipped configuration.

use crate::{Cli, output};
use clap::CommandFactory;
use clap_mangen::roff::{Roff, bold, roman};
use std::path::Path;

const CONFIGURATION: &str = include_str!("../../../../etc/messaging.toml");

pub fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "messagingd", &mut script);
    output::write(&script)
}

pub fn write_pages(folder: &Path) -> anyhow::Result<()> {
    std::fs::create_dir_all(folder)?;
    let more = "The configuration is described in messaging.toml(5), and all else in /usr/share/doc/messagingd/docs.";
    clap_mangen::generate_to(Cli::command().after_long_help(more), folder)?;
    Ok(std::fs::write(folder.join("messaging.toml.5"), configuration_page().render())?)
}

fn configuration_page() -> Roff {
    let mut page = Roff::new();
    page.control("TH", ["messaging.toml", "5"]);
    page.control("SH", ["NAME"]).text([roman("messaging.toml - the configuration of messagingd")]);
    page.control("SH", ["SYNOPSIS"]).text([bold("/etc/messaging.toml")]);
    page.control("SH", ["DESCRIPTION"]);
    for line in CONFIGURATION.lines() {
        let line = line.strip_prefix('#').unwrap_or(line);
        // As in the file: a default has no space before it, and an example is a key or a table.
        let is_setting = |text: &str| text.starts_with('[') || text.split(' ').nth(1) == Some("=");
        match line.strip_prefix(' ') {
            _ if line.is_empty() => page.control("PP", []),
            Some(prose) if !is_setting(prose) => page.text([roman(prose)]),
            Some(example) => page.control("br", []).text([roman(example)]).control("br", []),
            None => page.control("br", []).text([bold(line)]).control("br", []),
        };
    }
    page.control("SH", ["SEE ALSO"]).text([bold("messagingd"), roman("(1)")]);
    page
}
