//! Posts, and named subscriptions to their topics.

use super::{Queues, sql};
use crate::address::Address;
use crate::job::Content;
use crate::settings::seconds;
use messaging_core::auth::{self, Action, Principal};
use messaging_core::bus::{Envelope, Message, Qos};
use messaging_core::clock::{self, Millis};
use messaging_core::store::Unit;
use messaging_core::{Error, Refusal, RefusalKind};
use std::sync::Arc;

/// For each user and topic.
const MAX_SUBSCRIPTIONS: usize = 1000;

impl Queues {
    /// Returns the post's id and when it expires.
    pub async fn post(
        &mut self,
        unit: &mut Unit,
        who: Option<&Principal>,
        address: &Address,
        (text, properties): (&[u8], &[u8]),
        ttl: Option<Millis>,
    ) -> Result<(i64, Millis), Error> {
        let shelf = self.open(unit, who, Action::Publish, address).await?;
        let config = self.service.config.load();
        let [default, most] = [config.post_ttl, config.max_post_ttl].map(|span| clock::after(0, span.0));
        let ttl = ttl.unwrap_or(default.min(most));
        if !(1..=most).contains(&ttl) {
            let cause =
                format!("the time to live must be above 0 and at most `queue.max_post_ttl`, {} seconds", seconds(most));
            return Err(Refusal::invalid(cause).into());
        }
        if !str::from_utf8(text).is_ok_and(|text| !text.trim().is_empty()) {
            return Err(Refusal::invalid("a post must be UTF-8 text, and not blank").into());
        }
        unit.check_room()?;

        let expires_at = unit.now() + ttl;
        let message = Message { properties, expires_at: Some(expires_at), ..Message::new("", text, Qos::AtLeastOnce) };
        unit.emit(Envelope::new(Message { topic: address.topic(), ..message }, who.cloned().map(Arc::new)));
        let post = self.add(unit, shelf, Content::new(who, message).into()).clone();
        let (id, service, address) = (post.head.id, self.service.clone(), address.clone());
        unit.after_commit(move || service.channels.announce(&address, Some(post)));
        Ok((id, expires_at))
    }

    /// The topic's id, and the caller's subscriptions to it with the last post that each has acknowledged.
    pub async fn subscriptions(
        &mut self,
        unit: &mut Unit,
        who: &Principal,
        address: &Address,
    ) -> Result<(i64, Vec<(String, i64)>), Error> {
        let shelf = self.open(unit, Some(who), Action::Subscribe, address).await?;
        let id = self.by_shelf[&shelf].id;
        Ok((id, sql::subscriptions(&mut unit.db, id, who.user.id).await?))
    }

    /// Creates, moves or deletes a subscription. `change` gets its position if it exists, and the highest id so far,
    /// and gives the new position or `None`.
    pub async fn change_subscription(
        &mut self,
        unit: &mut Unit,
        who: &Principal,
        (address, name): (&Address, &str),
        change: impl FnOnce(Option<i64>, i64) -> Result<Option<i64>, Refusal>,
    ) -> Result<Option<i64>, Error> {
        auth::check_name(name, "subscription")?;
        let (id, all) = self.subscriptions(unit, who, address).await?;
        let old = all.iter().find(|(other, _)| other == name).map(|(_, position)| *position);
        let new = change(old, unit.last_id())?;
        if old.is_none() && new.is_some() && all.len() >= MAX_SUBSCRIPTIONS {
            let cause = format!("a user has at most {MAX_SUBSCRIPTIONS} subscriptions to a topic");
            return Err(Refusal::new(RefusalKind::Full, cause).into());
        }
        if new != old {
            sql::set_subscription(&mut unit.db, (id, who.user.id, name), new).await?;
        }
        Ok(new)
    }
}
