//! Subscriptions to a rule, or to one of its keys.

use super::{Routes, Service};
use crate::keeper::{self, Pipeline};
use crate::rule::MAX_KEY_BYTES;
use crate::{inbox, sql};
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use messaging_core::auth::{self, Action};
use messaging_core::http::{Caller, List, Paging, Path, Problem, Query, Whose};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

pub fn routes() -> Routes {
    Routes::new().routes(routes!(list_subscriptions)).routes(routes!(subscribe_to_rule, unsubscribe_from_rule))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Key {
    /// One of the keys that the rule computes. Without it: the rule as a whole.
    #[serde(default)]
    key: String,
}

impl Key {
    fn checked(self) -> Result<String, Problem> {
        match self.key.len() <= MAX_KEY_BYTES && !self.key.contains(char::is_control) {
            true => Ok(self.key.trim().into()),
            false => {
                Err(Problem::invalid(format!("a key has at most {MAX_KEY_BYTES} bytes and no control characters")))
            }
        }
    }
}

#[derive(Serialize, ToSchema)]
struct RuleSubscription {
    rule: String,
    /// Null for the rule as a whole.
    key: Option<String>,
    user: String,
}

impl RuleSubscription {
    fn new(user: &str, (rule, key): (String, String)) -> Self {
        RuleSubscription { rule, key: Some(key).filter(|key| !key.is_empty()), user: user.into() }
    }
}

/// List subscriptions
#[utoipa::path(get, path = "/api/v1/notify/subscriptions", tag = "notify", params(Whose, Paging), responses((status = OK, body = List<RuleSubscription>)))]
async fn list_subscriptions(
    State(service): Service,
    caller: Caller,
    Query(whose): Query<Whose>,
    Query(paging): Query<Paging>,
) -> Result<Json<List<RuleSubscription>>, Problem> {
    let (user, limit, after) = (service.managed_user(&caller, &whose)?, paging.limit()?, paging.after::<String>()?);
    let after = after.split_once('/').unwrap_or_default();
    let rows = sql::subscriptions(&mut service.context.store.read().await?, user.id, after, limit + 1).await?;
    let List { items, next } = List::page(rows, limit, |(rule, key)| format!("{rule}/{key}"));
    Ok(Json(List { items: items.into_iter().map(|row| RuleSubscription::new(&user.name, row)).collect(), next }))
}

/// Subscribe
///
/// Users subscribe themselves only to what they may read. Who manages a user's inbox subscribes them to anything.
#[utoipa::path(put, path = "/api/v1/notify/subscriptions/{rule}", tag = "notify", params(("rule" = String, Path), Key, Whose),
    responses((status = OK, body = RuleSubscription), (status = CREATED, body = RuleSubscription)))]
async fn subscribe_to_rule(
    State(service): Service,
    caller: Caller,
    Path(rule): Path<String>,
    Query(key): Query<Key>,
    Query(whose): Query<Whose>,
) -> Result<(StatusCode, Json<RuleSubscription>), Problem> {
    let (user, key, config) = (service.managed_user(&caller, &whose)?, key.checked()?, service.config.load_full());
    let resolver = config.book.resolver(&rule)?;
    if !resolver.policy().has_subscribers {
        return Err(Problem::invalid(format!("the rule {rule:?} has no \"subscribers\" among its recipients")));
    }
    let by_manager = whose.user.is_some() && caller.principal.may(Action::Manage, &inbox::topic_of(&user.name));
    match resolver.check_subscribe(&caller.principal, &key) {
        Err(refusal) if by_manager && refusal.kind == messaging_core::RefusalKind::Forbidden => (),
        checked => checked?,
    }
    let view = RuleSubscription::new(&user.name, (rule.clone(), key.clone()));
    let is_new = service.context.store.write_with(move |pipeline: &mut Pipeline, unit| {
        Box::pin(async move { pipeline.subscribe(unit, (&rule, &key), user.id, by_manager).await })
    });
    Ok((if is_new.await? { StatusCode::CREATED } else { StatusCode::OK }, Json(view)))
}

/// Unsubscribe
#[utoipa::path(delete, path = "/api/v1/notify/subscriptions/{rule}", tag = "notify", params(("rule" = String, Path), Key, Whose),
    responses((status = NO_CONTENT)))]
async fn unsubscribe_from_rule(
    State(service): Service,
    caller: Caller,
    Path(rule): Path<String>,
    Query(key): Query<Key>,
    Query(whose): Query<Whose>,
) -> Result<StatusCode, Problem> {
    let (user, key) = (service.managed_user(&caller, &whose)?, key.checked()?);
    auth::check_name(&rule, "rule")?;
    let done = service.context.store.write(0, |writer| {
        Box::pin(async move { Ok(keeper::sql::unsubscribe(&mut writer.unit.db, (&rule, &key), user.id).await?) })
    });
    done.await?;
    Ok(StatusCode::NO_CONTENT)
}
