//! `relay`.

use crate::api::Api;
use crate::output::{self, Format};
use clap::Subcommand;
use reqwest::Method;

#[derive(Subcommand)]
pub enum Command {
    /// Show the stream's position, gap and counts
    Status(Format),
    /// Give up on the missing events, and go on with the first that waits
    Skip,
    /// Forget the checkpoint, so that the next source starts at 1 with an empty graph
    Reset,
}

impl Command {
    pub async fn run(self, api: &Api) -> anyhow::Result<()> {
        let (action, done) = match self {
            Command::Status(format) => return format.item(&api.json(api.request(Method::GET, &["relay"])?).await?),
            Command::Skip => ("skip", "Skipped the gap."),
            Command::Reset => ("reset", "The next source starts at 1."),
        };
        api.send(api.request(Method::POST, &["relay", action])?).await?;
        output::line(done)
    }
}
