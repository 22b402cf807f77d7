//! The `[chat]` table.

use messaging_core::config::{Size, Span};
use serde::Deserialize;
use std::num::NonZeroU32;

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub(crate) poll_interval: Span,
    pub(crate) max_text_size: Size,
    pub(crate) post_burst: NonZeroU32,
    pub(crate) posts_per_second: NonZeroU32,
    pub(crate) max_rooms: NonZeroU32,
}

impl Default for Config {
    fn default() -> Self {
        Config {
            poll_interval: Span::from_secs(5),
            max_text_size: Size(32 << 10),
            post_burst: const { NonZeroU32::new(500).unwrap() },
            posts_per_second: const { NonZeroU32::new(20).unwrap() },
            max_rooms: const { NonZeroU32::new(100_000).unwrap() },
        }
    }
}
