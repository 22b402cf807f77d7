//! The module's HTTP routes.

mod admin;
mod inbox;
mod settings;
mod subscriptions;
mod unsubscribe;

use crate::Notifications;
use crate::keeper::Pipeline;
use crate::preferences::Preferences;
use axum::extract::State;
use messaging_core::Error;
use messaging_core::auth::{Action, User};
use messaging_core::http::{Caller, Problem, Whose};
use std::sync::Arc;
use utoipa_axum::router::OpenApiRouter;

type Service = State<Arc<Notifications>>;
type Routes = OpenApiRouter<Arc<Notifications>>;

pub fn routes() -> Routes {
    let all = [inbox::routes(), settings::routes(), subscriptions::routes(), unsubscribe::routes(), admin::routes()];
    all.into_iter().fold(Routes::new(), Routes::merge)
}

impl Notifications {
    /// Users manage their own settings, and those who manage their inbox do too.
    fn managed_user(&self, caller: &Caller, whose: &Whose) -> Result<Arc<User>, Problem> {
        whose.find(&self.context, caller, |name| match *caller.principal.user.name == *name {
            true => Ok(()),
            false => caller.principal.check(Action::Manage, &crate::inbox::topic_of(name)),
        })
    }

    pub(crate) async fn change_preferences(
        &self,
        user_id: i64,
        change: impl FnOnce(&mut Preferences) + Send + 'static,
    ) -> Result<Arc<Preferences>, Error> {
        self.context
            .store
            .write_with(move |pipeline: &mut Pipeline, unit| {
                Box::pin(pipeline.change_preferences(unit, user_id, change))
            })
            .await
    }
}
