//! An example module: boards of notes, each of which one reader takes down.
//!
//! - It owns `$notes`. A publish to `$notes/BOARD` pins a note, or is refused.
//! - In the same commit, it adds a publish to `notes/BOARD` that says who pinned one.
//! - A subscription to `$notes/BOARD` is served by pull. A note stays until its reader acknowledges it.

mod feed;
mod keeper;
mod sql;

use keeper::Boards;
use messaging_core::auth::Grant;
use messaging_core::{Module, Setup};
use serde::Deserialize;
use std::sync::Arc;
use tokio::sync::watch;

const PREFIX: &str = "$notes";

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The most notes on one board.
    board_limit: i64,
}

impl Default for Config {
    fn default() -> Self {
        Config { board_limit: 100 }
    }
}

pub struct Notes;

impl Module for Notes {
    const NAME: &'static str = "notes";
    const PREFIXES: &'static [&'static str] = &[PREFIX];
    const GRANTS: &'static [Grant] = &[Grant { role: "member", publish: &["$notes/+"], subscribe: &["$notes/+"] }];
    type Config = Config;

    fn build(config: Config, setup: &mut Setup) -> Arc<Self> {
        let (changed, changes) = watch::channel(());
        setup.add_keeper(Boards::new(config.board_limit, changed));
        setup.own::<Boards>(PREFIX, Arc::new(feed::Desk { store: setup.context.store.clone(), changes }));
        Arc::new(Notes)
    }
}
