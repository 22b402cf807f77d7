//! What an admin asks about rules and deliveries.

use super::{Routes, Service};
use crate::explain;
use crate::keeper::Pipeline;
use crate::sql::{self, State as DeliveryState};
use crate::tally::Tally;
use axum::Json;
use axum::extract::State;
use messaging_core::Refusal;
use messaging_core::clock::Time;
use messaging_core::http::{Admin, JsonBody, List, Paging, Path, Problem, Query, Whose};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_rules))
        .routes(routes!(test_rule))
        .routes(routes!(explain_to_admin))
        .routes(routes!(list_deliveries))
        .routes(routes!(retry_deliveries))
}

#[derive(Serialize, ToSchema)]
struct RuleView {
    name: String,
    description: Option<String>,
    on: String,
    when: Option<String>,
    to: Vec<String>,
    active: Vec<String>,
    #[serde(flatten)]
    tally: Tally,
}

/// List rules, with what they have seen since the start
#[utoipa::path(get, path = "/api/v1/notify/rules", tag = "notify", responses((status = OK, body = List<RuleView>)))]
async fn list_rules(State(service): Service, _: Admin) -> Json<List<RuleView>> {
    let (config, tallies) = (service.config.load_full(), service.tallies_of_all_nodes().await);
    let views = config.rules.iter().map(|(name, table)| RuleView {
        name: name.clone(),
        description: table.description.clone(),
        on: table.on.clone(),
        when: table.when.clone(),
        to: table.to.clone(),
        active: table.active.clone(),
        tally: tallies.get(name).cloned().unwrap_or_default(),
    });
    Json(List::whole(views.collect()))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Sample {
    /// By default the rule's filter, with each wildcard's name in its place.
    topic: Option<String>,
    /// A string is the payload itself; anything else is sent as JSON.
    payload: Option<Value>,
}

/// Show what a rule would do with an event, without sending anything
#[utoipa::path(post, path = "/api/v1/notify/rules/{rule}/test", tag = "notify", params(("rule" = String, Path)), request_body = Sample,
    responses((status = OK, body = Object)))]
async fn test_rule(
    State(service): Service,
    _: Admin,
    Path(rule): Path<String>,
    body: JsonBody<Sample>,
) -> Result<Json<Value>, Problem> {
    let payload = body
        .value
        .payload
        .map_or("{}".into(), |payload| payload.as_str().map_or_else(|| payload.to_string(), String::from));
    Ok(Json(explain::try_rule(&service, &rule, body.value.topic, &payload).await?))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct OfRule {
    rule: Option<String>,
}

/// Say why a user did or did not get the latest events
#[utoipa::path(get, path = "/api/v1/notify/explain", tag = "notify", params(Whose, OfRule, Paging), responses((status = OK, body = Object)))]
async fn explain_to_admin(
    State(service): Service,
    Admin(caller): Admin,
    Query(whose): Query<Whose>,
    Query(of): Query<OfRule>,
    Query(paging): Query<Paging>,
) -> Result<Json<List<Value>>, Problem> {
    let (user, before) =
        (whose.find(&service.context, &caller, |_| Ok(()))?, Some(paging.before()?).filter(|&id| id < i64::MAX));
    let (items, next) = explain::explain(&service, &user, of.rule.as_deref(), before, paging.limit()?).await?;
    Ok(Json(List { items, next: next.map(|id| id.to_string()) }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct InState {
    #[param(inline)]
    state: Option<DeliveryState>,
}

#[derive(Serialize, ToSchema)]
struct DeliveryView {
    id: i64,
    time: Time,
    rule: Option<String>,
    title: Option<String>,
    notifier: String,
    /// Null for a place.
    user: Option<String>,
    #[schema(inline)]
    state: DeliveryState,
    attempts: i64,
    next_attempt: Option<Time>,
    reason: Option<String>,
}

/// List deliveries, newest first
///
/// What goes straight into an inbox is not listed.
#[utoipa::path(get, path = "/api/v1/notify/deliveries", tag = "notify", params(InState, Whose, Paging), responses((status = OK, body = List<DeliveryView>)))]
async fn list_deliveries(
    State(service): Service,
    Admin(caller): Admin,
    Query(InState { state }): Query<InState>,
    Query(whose): Query<Whose>,
    Query(paging): Query<Paging>,
) -> Result<Json<List<DeliveryView>>, Problem> {
    let (context, limit) = (&service.context, paging.limit()?);
    let user = whose.user.is_some().then(|| whose.find(context, &caller, |_| Ok(()))).transpose()?;
    let db = &mut context.store.read().await?;
    let rows = sql::delivery_log(db, (state, user.map(|user| user.id)), paging.before()?, limit + 1).await?;
    let entries = sql::entries(db, rows.iter().map(|row| row.event_id)).await?;
    let views = rows.into_iter().map(|row| {
        let entry: Value =
            entries.get(&row.event_id).and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default();
        let [rule, title] = ["rule", "title"].map(|field| entry[field].as_str().map(String::from));
        let user =
            context.auth.user_by_id(row.user_id).map(|user| user.name.to_string()).filter(|name| !name.is_empty());
        let sql::Delivery { id, notifier, state, attempts, reason, .. } = row;
        DeliveryView {
            id,
            time: Time(row.changed_at),
            rule,
            title,
            notifier,
            user,
            state,
            attempts,
            next_attempt: row.due_at.map(Time),
            reason,
        }
    });
    Ok(Json(List::page(views.collect(), limit, |view: &DeliveryView| view.id)))
}

/// Without either field: all that have failed.
#[derive(Clone, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Retry {
    ids: Option<Vec<i64>>,
    notifier: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct Retried {
    retried: usize,
}

/// Try failed deliveries again
#[utoipa::path(post, path = "/api/v1/notify/deliveries/retry", tag = "notify", request_body = Retry, responses((status = OK, body = Retried)))]
async fn retry_deliveries(State(service): Service, _: Admin, body: JsonBody<Retry>) -> Result<Json<Retried>, Problem> {
    body.value.notifier.as_ref().map(|name| service.config.load().book.channel(name).map(drop)).transpose()?;
    let (mut retried, mut next) = (0, Some(0));
    while let Some(after) = next {
        let Retry { ids, notifier } = body.value.clone();
        let slice = service.context.store.write_with(move |pipeline: &mut Pipeline, unit| {
            Box::pin(async move { Ok(pipeline.retry(unit, ids.as_deref(), notifier.as_deref(), after).await?) })
        });
        let slice = slice.await?;
        (retried, next) = (retried + slice.len(), slice.into_iter().max());
    }
    match body.value.ids {
        Some(ids) if retried == 0 && !ids.is_empty() => {
            Err(Refusal::not_found("none of these is a failed delivery").into())
        }
        _ => Ok(Json(Retried { retried })),
    }
}
