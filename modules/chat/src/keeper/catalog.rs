//! Creating, changing and deleting rooms.

use super::{NAME, RoomNote, Rooms, sql};
use crate::event::{Event, Kind};
use crate::room::{self, Members, Record};
use crate::settings::Changes;
use messaging_core::auth::{self, Action, Principal};
use messaging_core::store::Unit;
use messaging_core::{Error, Refusal, RefusalKind};
use std::sync::Arc;

impl Rooms {
    /// Creates a room or changes it. Returns whether it is new.
    pub async fn configure(
        &mut self,
        unit: &mut Unit,
        who: &Principal,
        name: &str,
        changes: Changes,
    ) -> Result<bool, Error> {
        auth::check_name(name, "room")?;
        let (present, topic) = (self.records.get(name).cloned(), room::topic_of(name));
        if !who.may(Action::Manage, &topic) {
            who.check(Action::Publish, &topic)?;
        }
        let mut record = match &present {
            Some(record) if record.admits(who) => Record::clone(record),
            Some(_) => return Err(Refusal::forbidden(format!("the name {name:?} is not yours to use")).into()),
            None => self.new_record(unit, name)?,
        };
        record.settings = changes.applied_to(&record.settings)?;
        record.members = Arc::new(self.changed_members(&record.members, &changes)?);
        match present.clone() {
            // An application may make sure of its room at every start, as any of its users.
            Some(old) if (&old.settings, &old.members) == (&record.settings, &record.members) => return Ok(false),
            Some(old) => {
                old.check(who, Action::Manage)?;
                // A longer retention must not bring back what has expired and is not deleted yet.
                record.expired = self.expire(unit, old).await?.expired;
            }
            None => {
                record.id = unit.next_id();
                Arc::make_mut(&mut record.members).extend((!who.is_anonymous()).then_some((who.user.id, true)));
            }
        }
        self.expiries.remove(name);
        let record = self.save(unit, record).await?;
        self.expire(unit, record).await?;
        Ok(present.is_none())
    }

    fn new_record(&self, unit: &Unit, name: &str) -> Result<Record, Refusal> {
        let limit = self.chat.config.load().max_rooms.get() as usize;
        if self.records.len() >= limit {
            return Err(Refusal::new(RefusalKind::Full, format!("there are `chat.max_rooms`, {limit}, rooms")));
        }
        unit.check_room()?;
        Ok(Record { name: name.into(), topic: room::topic_of(name), created_at: unit.now(), ..Record::default() })
    }

    fn user_id(&self, name: &str) -> Result<i64, Refusal> {
        Ok(self.chat.context.auth.user_by_name(name).ok_or_else(|| auth::no_such_user(name))?.id)
    }

    fn changed_members(&self, old: &Members, changes: &Changes) -> Result<Members, Refusal> {
        let ids = |names: &Option<Vec<String>>, only_moderators: bool| match names {
            Some(names) => names.iter().map(|name| self.user_id(name)).collect(),
            None => Ok(Vec::from_iter(
                old.iter().filter(|(_, moderates)| **moderates || !only_moderators).map(|(id, _)| *id),
            )),
        };
        let (members, moderators): (Result<_, Refusal>, _) =
            (ids(&changes.members, false), ids(&changes.moderators, true));
        Ok(members?.into_iter().map(|id| (id, false)).chain(moderators?.into_iter().map(|id| (id, true))).collect())
    }

    /// Adds a member, who `moderates` or not, or with `None` removes one. Anybody may leave.
    pub async fn set_member(
        &mut self,
        unit: &mut Unit,
        who: &Principal,
        (name, user): (&str, &str),
        moderates: Option<bool>,
    ) -> Result<(), Error> {
        let is_leaving = moderates.is_none() && who.user.name == user;
        let record = self.open(who, if is_leaving { Action::Subscribe } else { Action::Manage }, name)?;
        let (mut record, user) = (Record::clone(&record), self.user_id(user)?);
        let members = Arc::make_mut(&mut record.members);
        match moderates {
            Some(moderates) => members.insert(user, moderates),
            None => members.remove(&user),
        };
        Ok(self.save(unit, record).await.map(drop)?)
    }

    pub async fn delete(&mut self, unit: &mut Unit, who: &Principal, name: &str) -> Result<(), Error> {
        let (record, position) = (self.open(who, Action::Manage, name)?, unit.next_id());
        self.discard(unit, &record, position).await?;
        sql::delete_room(&mut unit.db, record.id).await?;
        self.records.remove(name);
        let (chat, event) = (self.chat.clone(), Event::of_change(Kind::Deleted, position, None, unit.now()));
        unit.tell(NAME, || RoomNote::Deleted(name.into(), event.clone()));
        unit.after_commit(move || chat.show_deletion(&record, event));
        Ok(())
    }

    /// Moves the caller's read marker forward, to a message or else to the present.
    pub async fn mark_read(
        &mut self,
        unit: &mut Unit,
        who: &Principal,
        name: &str,
        id: Option<i64>,
    ) -> Result<(), Error> {
        let record = self.open(who, Action::Subscribe, name)?;
        let position = id.unwrap_or(unit.last_id());
        if who.is_anonymous() || !(0..=unit.last_id()).contains(&position) {
            return Err(Refusal::invalid("a read marker needs a login, and the `id` of a message").into());
        }
        Ok(sql::mark_read(&mut unit.db, record.id, who.user.id, position).await?)
    }
}
