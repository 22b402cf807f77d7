//! `backup` and `restore`.

use crate::{Options, output};
use bytesize::ByteSize;
use indicatif::{ProgressBar, ProgressStyle};
use messaging_core::store;
use std::path::Path;

pub async fn backup(options: &Options, file: &Path) -> anyhow::Result<()> {
    let size = store::backup(&options.outline()?.config.data_dir, file, progress_bar()).await?;
    output::line(format_args!("Wrote {} ({}).", file.display(), ByteSize(size)))
}

pub async fn restore(options: &Options, file: &Path) -> anyhow::Result<()> {
    let replaced = store::restore(&options.outline()?.config.data_dir, file, progress_bar()).await?;
    output::line(format_args!("Restored {}.", file.display()))?;
    replaced.map_or(Ok(()), |old| output::line(format_args!("The database that it replaces is now {}.", old.display())))
}

/// It shows only in a terminal, and until it is dropped.
fn progress_bar() -> impl FnMut(u64, u64) {
    let style = ProgressStyle::with_template("{wide_bar} {bytes} of {total_bytes}, {eta} left");
    let bar = ProgressBar::no_length().with_style(style.expect("the template is well formed"));
    move |done, total| {
        bar.set_length(total);
        bar.set_position(done);
    }
}
