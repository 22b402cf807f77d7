//! The `?user=` of routes that are about the caller unless it names somebody else.

use super::{Caller, Problem};
use crate::auth::{self, LoginError, User};
use crate::{Context, Refusal};
use serde::Deserialize;
use std::sync::Arc;

#[derive(Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Whose {
    /// Another user than the caller, for those who have the right.
    pub user: Option<String>,
}

impl Whose {
    /// `check` is given the name first, so that a refusal does not tell who exists.
    pub fn find(
        &self,
        context: &Context,
        caller: &Caller,
        check: impl FnOnce(&str) -> Result<(), Refusal>,
    ) -> Result<Arc<User>, Problem> {
        let name = match &self.user {
            Some(name) => name,
            None if caller.principal.is_anonymous() => return Err(LoginError::Required.into()),
            None => caller.principal.user.name.as_str(),
        };
        auth::check_name(name, "user").and_then(|()| check(name))?;
        Ok(context.auth.user_by_name(name).ok_or_else(|| auth::no_such_user(name))?)
    }
}
