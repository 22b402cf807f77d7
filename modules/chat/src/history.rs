//! Reading a room's past, as far as its settings show it.

use crate::event::{Event, Kind};
use crate::room::Room;
use crate::settings::History;
use crate::{Chat, sql};
use messaging_core::auth::{Action, Principal};
use messaging_core::store::Db;
use messaging_core::{Error, Refusal, StoreError, clock};

const MAX_SEARCH_BYTES: usize = 512;

/// The last position that is kept from a reader, or 0. History ends where they `arrived`, and retention nowhere.
pub async fn hidden_through(db: &mut Db, room: &Room, arrived: Option<i64>) -> Result<i64, StoreError> {
    let (record, now) = (room.record.load_full(), clock::now());
    let unshown = match record.settings.history {
        History::Last(count) => sql::before_last(db, record.id, count).await?,
        History::None => Some(room.live.lock().last).filter(|&last| last > record.id),
        _ => sql::last_before(db, record.id, record.settings.shown_from(now)).await?,
    };
    let expired = sql::last_before(db, record.id, record.settings.kept_from(now)).await?;
    // Read last: rows are deleted only after the record says so.
    let record = room.record();
    let hidden = [unshown.min(arrived.or(unshown)), expired, Some(record.expired)].into_iter().flatten().max();
    // A clear stands for all that came before it, and a room's first position is no event.
    Ok(hidden.filter(|&position| position >= record.cleared && position > record.id).unwrap_or_default())
}

/// The positions of the messages that history shows: after the first, and through the second.
pub async fn shown(db: &mut Db, room: &Room) -> Result<(i64, i64), StoreError> {
    let last = room.live.lock().last;
    Ok((hidden_through(db, room, None).await?.max(room.record().gone_through()), last))
}

#[derive(Default)]
pub struct Selection {
    pub before: Option<i64>,
    pub after: Option<i64>,
    pub words: Option<String>,
    pub reply_to: Option<i64>,
    pub limit: usize,
}

impl Chat {
    /// Messages, oldest first, and the id to go on from if there are more: forward with `after`, else backward.
    pub(crate) async fn messages(
        &self,
        who: &Principal,
        room: &Room,
        selection: Selection,
    ) -> Result<(Vec<Event>, Option<i64>), Error> {
        let Selection { before, after, words, reply_to, limit } = selection;
        let filter = match (words.as_deref(), reply_to) {
            (Some(_), Some(_)) => return Err(Refusal::invalid("give `q` or `reply_to`, not both").into()),
            (Some(words), _) if words.trim().is_empty() || words.len() > MAX_SEARCH_BYTES || words.contains('\0') => {
                return Err(Refusal::invalid(format!("`q` must be words, in up to {MAX_SEARCH_BYTES} bytes")).into());
            }
            (Some(words), _) => sql::Filter::Words(words),
            (_, Some(id)) => sql::Filter::RepliesTo(id),
            _ => sql::Filter::All,
        };
        let db = &mut self.context.store.read().await?;
        let (hidden, last) = shown(db, room).await?;
        // After `last` was read, so that nothing said since their removal is in the range.
        room.record().check(who, Action::Subscribe)?;
        let range = (after.unwrap_or_default().max(hidden), before.map_or(last, |id| last.min(id.saturating_sub(1))));
        let room_id = room.record().id;
        let mut messages = sql::messages(db, room_id, filter, range, after.is_some(), limit + 1).await?;
        let has_more = messages.len() > limit;
        messages.truncate(limit);
        let next = messages.last().filter(|_| has_more).map(|message| message.id);
        messages.sort_unstable_by_key(|message| message.id);
        let auth = &self.context.auth;
        Ok((messages.iter().map(|it| Event::of_message(auth, Kind::Message, it.id, it)).collect(), next))
    }
}
