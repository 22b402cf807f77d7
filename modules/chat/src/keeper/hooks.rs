//! Incoming webhooks. Each posts in one room as the moderator who made it, for as long as they are one.

use super::{Draft, Rooms, sql};
use messaging_core::auth::{self, Action, Principal};
use messaging_core::store::{Unit, digest};
use messaging_core::{Error, Refusal, RefusalKind};
use serde::{Deserialize, Serialize};

const MAX_HOOKS: usize = 1000;

#[derive(Serialize, Deserialize, utoipa::ToSchema)]
#[schema(as = ChatWebhook)]
pub struct Hook {
    pub id: i64,
    pub name: String,
    /// Only when it is created. Whoever knows it can post.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
}

impl Rooms {
    pub async fn add_hook(
        &mut self,
        unit: &mut Unit,
        who: &Principal,
        room: &str,
        name: &str,
        secret: &str,
    ) -> Result<i64, Error> {
        let record = self.open(who, Action::Manage, room)?;
        auth::check_name(name, "webhook")?;
        if sql::hooks(&mut unit.db, record.id).await?.len() >= MAX_HOOKS {
            return Err(Refusal::new(RefusalKind::Full, format!("a room has at most {MAX_HOOKS} webhooks")).into());
        }
        let id = unit.next_id();
        sql::add_hook(&mut unit.db, id, (record.id, who.user.id), name, digest(&[secret.as_bytes()])).await?;
        Ok(id)
    }

    pub async fn delete_hook(&mut self, unit: &mut Unit, who: &Principal, room: &str, id: i64) -> Result<(), Error> {
        match sql::delete_hook(&mut unit.db, self.open(who, Action::Manage, room)?.id, id).await? {
            true => Ok(()),
            false => Err(Refusal::not_found(format!("the room {room:?} has no webhook {id}")).into()),
        }
    }

    pub async fn post_by_hook(&mut self, unit: &mut Unit, secret: &str, text: String) -> Result<(), Error> {
        let missing = || Refusal::not_found("there is no such webhook");
        let (room, user, name) =
            sql::find_hook(&mut unit.db, digest(&[secret.as_bytes()])).await?.ok_or_else(missing)?;
        let who = Principal::standing(self.chat.context.auth.user_by_id(user).ok_or_else(missing)?, "");
        self.open(&who, Action::Manage, &room)
            .map_err(|_| Refusal::forbidden("the webhook's creator no longer moderates its room"))?;
        self.post(unit, Some(&who), &room, Draft { text, hook: Some(name), ..Draft::default() }).await.map(drop)
    }
}
