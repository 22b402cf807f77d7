//! Changes to what is a user's own: preferences, subscriptions and the inbox.

use super::{NAME, Pipeline, PipelineNote, sql};
use crate::preferences::Preferences;
use messaging_core::store::Unit;
use messaging_core::{Error, Refusal, RefusalKind};
use std::sync::Arc;

const MAX_SUBSCRIPTIONS: i64 = 100_000;

impl Pipeline {
    fn check_exists(&self, user_id: i64) -> Result<(), Refusal> {
        self.service
            .context
            .auth
            .user_by_id(user_id)
            .map(drop)
            .ok_or_else(|| Refusal::not_found("the user was removed"))
    }

    /// Changes take turns in the writer, so none undoes another.
    pub async fn change_preferences(
        &mut self,
        unit: &mut Unit,
        user_id: i64,
        change: impl FnOnce(&mut Preferences),
    ) -> Result<Arc<Preferences>, Error> {
        self.check_exists(user_id)?;
        let mut preferences = Preferences::clone(&self.service.preferences_of(user_id));
        change(&mut preferences);
        preferences.choices.retain(|_, choices| !choices.is_empty());
        self.write(unit).await?;
        sql::save_preferences(&mut unit.db, user_id, &preferences).await?;
        // Their workers look again at whether these still have to wait.
        let now = unit.now();
        self.unwritten.notifiers.extend(sql::release_held(&mut unit.db, user_id, now).await?);
        unit.tell(NAME, || PipelineNote::Preferences(user_id, Some(crate::record::to_json(&preferences))));
        let preferences = Arc::new(preferences);
        self.service.preferences.write().insert(user_id, preferences.clone());
        Ok(preferences)
    }

    /// Returns whether it is new.
    pub async fn subscribe(
        &mut self,
        unit: &mut Unit,
        (rule, key): (&str, &str),
        user_id: i64,
        by_manager: bool,
    ) -> Result<bool, Error> {
        self.check_exists(user_id)?;
        let exists = crate::sql::subscribers(&mut unit.db, rule, key, user_id - 1, 1)
            .await?
            .first()
            .is_some_and(|it| it.0 == user_id);
        if !exists {
            unit.check_room()?;
            if sql::count_subscriptions(&mut unit.db, user_id).await? >= MAX_SUBSCRIPTIONS {
                return Err(Refusal::new(
                    RefusalKind::Full,
                    format!("a user has at most {MAX_SUBSCRIPTIONS} subscriptions"),
                )
                .into());
            }
        }
        sql::subscribe(&mut unit.db, (rule, key), user_id, by_manager).await?;
        Ok(!exists)
    }

    /// Gives these entries a state, or else all up to an id. Returns how many are unread then.
    pub async fn mark(
        &mut self,
        unit: &mut Unit,
        user_id: i64,
        (ids, through): (Option<Vec<i64>>, i64),
        state: u8,
    ) -> Result<i64, Error> {
        self.write(unit).await?;
        sql::mark(&mut unit.db, user_id, (ids, through), state).await?;
        Ok(crate::sql::count_unread(&mut unit.db, user_id).await?)
    }
}
