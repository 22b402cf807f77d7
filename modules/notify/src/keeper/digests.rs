//! Turning the events that were gathered for a user or a place into one.

use super::fanout::{Notice, inbox_entry};
use super::{Pipeline, Progress, SLICE, sql};
use crate::preferences::Decision;
use crate::record::{Recipients, Record};
use messaging_core::StoreError;
use messaging_core::store::Unit;
use std::collections::BTreeMap;

/// More events make several digests, so that each stays within what a phone or a room takes.
const EVENTS_PER_DIGEST: usize = 100;
const MAX_LISTED_PAYLOAD_BYTES: usize = 4096;
/// The events that one commit reads for digests.
const EVENTS_PER_COMMIT: usize = 2 * EVENTS_PER_DIGEST;

impl Pipeline {
    pub(super) async fn send_digests(&mut self, unit: &mut Unit) -> Result<(), StoreError> {
        let (config, context, now) = (self.service.config.load_full(), self.service.context.clone(), unit.now());
        let rows = sql::due_gathered(&mut unit.db, now, SLICE).await?;
        let lists = Vec::from_iter(
            rows.chunk_by(|a, b| (a.1, a.2, &a.3) == (b.1, b.2, &b.3)).flat_map(|all| all.chunks(EVENTS_PER_DIGEST)),
        );
        // The end of a slice may have cut the last list short.
        let whole = lists.len() - usize::from(rows.len() == SLICE);
        // Those who have the same events share one digest.
        let (mut alike, mut events, mut last) = (BTreeMap::<Vec<i64>, Vec<_>>::new(), 0, None);
        for list in &lists[..whole] {
            let ids = Vec::from_iter(list.iter().map(|row| row.4));
            events += if alike.contains_key(&ids) { 0 } else { ids.len() };
            if events > EVENTS_PER_COMMIT {
                break;
            }
            alike.entry(ids).or_default().push((list[0].2, &list[0].3));
            last = list.last();
        }
        let Some(last) = last else { return Ok(()) };
        sql::delete_gathered_through(&mut unit.db, last).await?;

        for (ids, addressees) in alike {
            let found = crate::sql::records(&mut unit.db, ids.iter().copied()).await?;
            let mut events =
                Vec::from_iter(ids.iter().filter_map(|id| found.get(id)).map(|event| Record::clone(event)));
            let Some(mut record) = events.last().cloned() else { continue };
            let Ok(resolver) = config.book.resolver(&record.facts.rule) else { continue };
            for event in &mut events {
                event.facts.payload.take_if(|payload| payload.len() > MAX_LISTED_PAYLOAD_BYTES);
                record.facts.hops = record.facts.hops.max(event.facts.hops);
            }
            let users =
                Vec::from_iter(addressees.iter().filter(|it| it.0 != 0).filter_map(|it| context.auth.user_by_id(it.0)));
            record.recipients =
                Recipients { users: users.iter().map(|user| user.id).collect(), ..Recipients::default() };
            record.events = events;
            record.content = resolver.digest(&record, &record.variables(&context.public_url()).into());

            let (id, policy) = (unit.next_id(), resolver.policy());
            let entry = inbox_entry(&self.service, &config.book, policy, &record);
            self.notify(unit, &config.book, &Notice { id, policy, record: &record, entry: &entry }, &users);
            for place in addressees.iter().filter_map(|it| config.book.channels.get(it.1)) {
                self.add_delivery(unit, id, place, 0, Decision::Send);
            }
            self.store_event(
                unit,
                id,
                &record,
                &Progress { is_done: true, recipients: users.len(), ..Progress::default() },
                entry,
            );
        }
        Ok(())
    }
}
