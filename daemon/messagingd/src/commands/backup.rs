//! `backup`, `restore` and `migrate`.

use crate::{Options, output};
use bytesize::ByteSize;
use indicatif::{ProgressBar, ProgressStyle};
use messaging_core::store;
use std::path::{Path, PathBuf};

const BYTES: &str = "{bytes} of {total_bytes}";

pub async fn backup(options: &Options, file: &Path) -> anyhow::Result<()> {
    let size = store::backup(&own_folder(options)?, file, progress_bar(BYTES)).await?;
    output::line(format_args!("Wrote {} ({}).", file.display(), ByteSize(size)))
}

pub async fn restore(options: &Options, file: &Path) -> anyhow::Result<()> {
    let replaced = store::restore(&own_folder(options)?, file, progress_bar(BYTES)).await?;
    output::line(format_args!("Restored {}.", file.display()))?;
    replaced.map_or(Ok(()), |old| output::line(format_args!("The database that it replaces is now {}.", old.display())))
}

pub async fn migrate(options: &Options) -> anyhow::Result<()> {
    let (tables, rows) = store::migrate(&options.plan()?.0, progress_bar("{percent}%")).await?;
    output::line(format_args!(
        "Copied and verified {rows} rows in {tables} tables. The SQLite database is unchanged. Start the nodes now."
    ))
}

fn own_folder(options: &Options) -> anyhow::Result<PathBuf> {
    let config = options.outline()?.config;
    anyhow::ensure!(config.cluster.is_none(), "a cluster's data is in PostgreSQL; use `pg_dump` and `pg_restore`");
    Ok(config.data_dir)
}

/// It shows only in a terminal, and until it is dropped.
fn progress_bar(figures: &str) -> impl FnMut(u64, u64) + use<> {
    let style = ProgressStyle::with_template(&format!("{{wide_bar}} {figures}, {{eta}} left"));
    let bar = ProgressBar::no_length().with_style(style.expect("the template is well formed"));
    move |done, total| {
        bar.set_length(total);
        bar.set_position(done);
    }
}
