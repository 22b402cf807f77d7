//! The last retained message of each plain topic. They are on disk only.

mod sql;

use crate::auth::{Action, Principal};
use crate::bus::Envelope;
use crate::clock::Millis;
use crate::store::{Keeper, Store, Unit, Writer};
use crate::{Error, StoreError, topic};
use async_trait::async_trait;
use compact_str::CompactString;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// A page ends once it holds this much.
pub const PAGE_BYTES: usize = 512 << 10;

/// Some of the retained messages that match a filter, in the order of their topics.
#[derive(Default)]
pub struct Page {
    pub messages: Vec<Envelope>,
    /// Where the next page starts. A page may be empty and still have a next one.
    pub next: Option<String>,
}

/// Reads what `reader` may read, from the topic `from` on; the empty string is the start.
///
/// It runs in the writer, so that a page has its place in the order of the stored messages.
pub async fn page(writer: &mut Writer, reader: &Principal, filter: &str, from: &str) -> Result<Page, StoreError> {
    read_page(writer, filter, from, |topic| reader.may(Action::Subscribe, topic)).await
}

/// [`page`] as a unit of its own.
pub async fn read(store: &Store, reader: Arc<Principal>, filter: String, from: String) -> Result<Page, Error> {
    store.write(0, |writer| Box::pin(async move { Ok(page(writer, &reader, &filter, &from).await?) })).await
}

/// Deletes one page of the messages that `manager` manages, and returns that page.
pub async fn clear(writer: &mut Writer, manager: &Principal, filter: &str, from: &str) -> Result<Page, StoreError> {
    let page = read_page(writer, filter, from, |topic| manager.may(Action::Manage, topic)).await?;
    sql::clear(&mut writer.unit.db, page.messages.iter()).await?;
    Ok(page)
}

/// Retains the messages whose topics have no value, and returns those topics.
pub(crate) async fn add_missing(
    writer: &mut Writer,
    messages: impl Iterator<Item = &Envelope>,
) -> Result<BTreeSet<String>, StoreError> {
    let (retained, unit) = writer.keeper::<Retained>();
    retained.flush(unit).await?;
    sql::add_missing(&mut unit.db, messages).await
}

pub async fn count(store: &Store) -> Result<i64, StoreError> {
    sql::count(&mut store.read().await?).await
}

async fn read_page(
    writer: &mut Writer,
    filter: &str,
    from: &str,
    admit: impl Fn(&str) -> bool,
) -> Result<Page, StoreError> {
    let (retained, unit) = writer.keeper::<Retained>();
    retained.flush(unit).await?;
    let ((first, end), like) = (range(filter), sieve(filter));
    let from = from.max(first);
    let stop = if like.is_some() { sql::sieve_end(&mut unit.db, from, &end).await? } else { None };
    let rows = sql::scan(&mut unit.db, from, stop.as_ref().unwrap_or(&end), like.as_deref().unwrap_or("%")).await?;
    let next = rows.get(sql::SCAN_ROWS - 1).map(|(topic, _)| successor(topic)).or(stop);
    let (mut page, mut bytes) = (Page { messages: Vec::new(), next }, 0);
    for (topic, stored) in rows {
        if !topic::matches(filter, &topic) || !admit(&topic) {
            continue;
        }
        if bytes >= PAGE_BYTES {
            page.next = Some(topic);
            break;
        }
        let stored = match stored {
            Some(small) => small,
            None => sql::message(&mut unit.db, &topic).await?,
        };
        let message = Envelope::decode(&mut &stored[..])?;
        if !message.is_expired(unit.now()) {
            bytes += message.size();
            page.messages.push(message);
        }
    }
    Ok(page)
}

/// The topics that can match a filter lie from the first up to but without the second.
fn range(filter: &str) -> (&str, String) {
    match filter.find(['+', '#']) {
        None => (filter, successor(filter)),
        // The last character is a non-character, which no topic has.
        Some(0) => ("", char::MAX.into()),
        // `a/#` matches `a` too, and `0` follows `/`.
        Some(wildcard) => (&filter[..wildcard - 1], format!("{}0", &filter[..wildcard - 1])),
    }
}

/// A `LIKE` pattern that lets at least the filter's topics through, if the filter has text that its range leaves out.
fn sieve(filter: &str) -> Option<String> {
    let (_, rest) = filter.split_once('+').filter(|_| filter.len() <= topic::MAX_STORED_BYTES)?;
    let escaped = filter.trim_end_matches("/#").replace('\\', r"\\").replace('%', r"\%").replace('_', r"\_");
    rest.contains(|c| !matches!(c, '/' | '+' | '#')).then(|| escaped.replace('+', "%") + "%")
}

/// The least topic after this one, since none contains NUL.
pub(crate) fn successor(topic: &str) -> String {
    format!("{topic}\x01")
}

#[derive(Default)]
pub(crate) struct Retained {
    changed: BTreeMap<CompactString, Arc<Envelope>>,
}

#[async_trait]
impl Keeper for Retained {
    async fn load(&mut self, _unit: &mut Unit) -> Result<(), StoreError> {
        self.changed.clear();
        Ok(())
    }

    fn keep(&mut self, unit: &mut Unit, message: &Arc<Envelope>) {
        let view = message.view();
        if view.retain && topic::is_plain(view.topic) {
            self.changed.insert(view.topic.into(), message.clone());
            if let Some(time) = view.expires_at {
                unit.wake_at::<Self>(time);
            }
        }
    }

    async fn flush(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        if self.changed.is_empty() {
            return Ok(());
        }
        // [MQTT-3.3.1-6]
        let (cleared, set): (Vec<_>, Vec<_>) =
            std::mem::take(&mut self.changed).into_values().partition(|message| message.view().payload.is_empty());
        sql::clear(&mut unit.db, cleared.iter().map(Arc::as_ref)).await?;
        sql::set(&mut unit.db, &set).await
    }

    async fn handle_deadline(&mut self, unit: &mut Unit) -> Result<Option<Millis>, StoreError> {
        let now = unit.now();
        sql::expire(&mut unit.db, now).await
    }
}
