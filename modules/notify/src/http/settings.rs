//! A user's choices: notifiers for each rule, quiet hours and addresses.

use super::{Routes, Service};
use crate::notifiers::Addressee;
use crate::preferences::{Preferences, QuietHours};
use crate::resolver::{Offer, Policy};
use crate::rulebook::Rulebook;
use crate::{Notifications, sql};
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use messaging_core::auth::Principal;
use messaging_core::http::{Caller, JsonBody, List, Path, Problem, Query, Whose};
use messaging_core::{Refusal, clock};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use utoipa::ToSchema;
use utoipa_axum::routes;

const MAX_ADDRESS_BYTES: usize = 16 << 10;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list_settings))
        .routes(routes!(get_settings, change_settings))
        .routes(routes!(get_quiet_hours, set_quiet_hours, clear_quiet_hours))
        .routes(routes!(list_notifiers))
        .routes(routes!(set_address, clear_address))
}

/// By notifier: whether it is on.
type Switches = BTreeMap<String, bool>;

fn switches(book: &Rulebook, policy: &Policy, preferences: &Preferences) -> Switches {
    book.channels.keys().map(|name| (name.clone(), preferences.is_on(policy, name))).collect()
}

#[derive(Serialize, ToSchema)]
struct RuleSettings {
    rule: String,
    description: Option<String>,
    #[schema(value_type = BTreeMap<String, bool>)]
    notifiers: Switches,
    /// Those that cannot be switched on.
    disabled: Vec<String>,
    /// Whether the user can subscribe to it.
    subscribable: bool,
    has_keys: bool,
}

/// List the settings for every rule that may concern the user
#[utoipa::path(get, path = "/api/v1/notify/settings", tag = "notify", params(Whose), responses((status = OK, body = List<RuleSettings>)))]
async fn list_settings(
    State(service): Service,
    caller: Caller,
    Query(whose): Query<Whose>,
) -> Result<Json<List<RuleSettings>>, Problem> {
    let (user, config) = (Principal::standing(service.managed_user(&caller, &whose)?, ""), service.config.load_full());
    let subscribed = sql::subscribed_rules(&mut service.context.store.read().await?, user.user.id).await?;
    let preferences = service.preferences_of(user.user.id);
    let resolvers = config
        .book
        .resolvers
        .iter()
        .filter(|(name, it)| subscribed.contains(name) || it.may_concern(&service.context.auth, &user));
    let settings = resolvers.map(|(name, resolver)| {
        let policy = resolver.policy();
        RuleSettings {
            rule: name.clone(),
            description: policy.description.clone(),
            notifiers: switches(&config.book, policy, &preferences),
            disabled: policy.disabled.iter().cloned().collect(),
            subscribable: policy.has_subscribers && resolver.check_subscribe(&user, "").is_ok(),
            has_keys: !config.rules[name].keys.is_empty(),
        }
    });
    Ok(Json(List::whole(settings.collect())))
}

/// Show which notifiers are on for a rule
#[utoipa::path(get, path = "/api/v1/notify/settings/{rule}", tag = "notify", params(("rule" = String, Path), Whose),
    responses((status = OK, body = BTreeMap<String, bool>)))]
async fn get_settings(
    State(service): Service,
    caller: Caller,
    Path(rule): Path<String>,
    Query(whose): Query<Whose>,
) -> Result<Json<Switches>, Problem> {
    let (user, config) = (service.managed_user(&caller, &whose)?, service.config.load());
    Ok(Json(switches(&config.book, config.book.resolver(&rule)?.policy(), &service.preferences_of(user.id))))
}

/// Switch notifiers on or off for a rule
///
/// Null goes back to the rule's default. Notifiers that are left out stay as they are.
#[utoipa::path(patch, path = "/api/v1/notify/settings/{rule}", tag = "notify", params(("rule" = String, Path), Whose),
    request_body = BTreeMap<String, Option<bool>>, responses((status = OK, body = BTreeMap<String, bool>)))]
async fn change_settings(
    State(service): Service,
    caller: Caller,
    Path(rule): Path<String>,
    Query(whose): Query<Whose>,
    body: JsonBody<BTreeMap<String, Option<bool>>>,
) -> Result<Json<Switches>, Problem> {
    let (user, config) = (service.managed_user(&caller, &whose)?, service.config.load_full());
    let policy = config.book.resolver(&rule)?.policy();
    for (notifier, choice) in &body.value {
        if policy.offer(&config.book.channel(notifier)?.name) == Offer::Disabled && *choice == Some(true) {
            return Err(Refusal::forbidden(format!("the rule {rule:?} has disabled the notifier {notifier:?}")).into());
        }
    }
    let changed = service.change_preferences(user.id, |preferences| {
        let choices = preferences.choices.entry(rule).or_default();
        for (notifier, choice) in body.value {
            choices.remove(&notifier);
            choices.extend(choice.map(|choice| (notifier, choice)));
        }
    });
    Ok(Json(switches(&config.book, policy, &*changed.await?)))
}

/// Show quiet hours, or null
#[utoipa::path(get, path = "/api/v1/notify/quiet-hours", tag = "notify", params(Whose), responses((status = OK, body = Option<QuietHours>)))]
async fn get_quiet_hours(
    State(service): Service,
    caller: Caller,
    Query(whose): Query<Whose>,
) -> Result<Json<Option<QuietHours>>, Problem> {
    Ok(Json(service.preferences_of(service.managed_user(&caller, &whose)?.id).quiet_hours.clone()))
}

/// Set quiet hours
///
/// They hold back all but urgent notifications until they end.
#[utoipa::path(put, path = "/api/v1/notify/quiet-hours", tag = "notify", params(Whose), request_body = QuietHours,
    responses((status = OK, body = QuietHours)))]
async fn set_quiet_hours(
    State(service): Service,
    caller: Caller,
    Query(whose): Query<Whose>,
    body: JsonBody<QuietHours>,
) -> Result<Json<QuietHours>, Problem> {
    let (user, hours) = (service.managed_user(&caller, &whose)?, body.value.clone());
    hours.end(clock::now())?;
    service.change_preferences(user.id, |preferences| preferences.quiet_hours = Some(hours)).await?;
    Ok(Json(body.value))
}

/// Clear quiet hours
#[utoipa::path(delete, path = "/api/v1/notify/quiet-hours", tag = "notify", params(Whose), responses((status = NO_CONTENT)))]
async fn clear_quiet_hours(
    State(service): Service,
    caller: Caller,
    Query(whose): Query<Whose>,
) -> Result<StatusCode, Problem> {
    service
        .change_preferences(service.managed_user(&caller, &whose)?.id, |preferences| preferences.quiet_hours = None)
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Serialize, ToSchema)]
struct NotifierView {
    name: String,
    #[serde(rename = "type")]
    kind: &'static str,
    /// `place`, `person`, or `own_address` if each user says where.
    #[schema(value_type = String)]
    addressee: Addressee,
    address: Option<String>,
    /// Why it cannot reach the user.
    obstacle: Option<&'static str>,
    /// For Web Push: the `applicationServerKey`.
    #[serde(skip_serializing_if = "Option::is_none")]
    public_key: Option<String>,
}

/// List notifiers, with the user's addresses
#[utoipa::path(get, path = "/api/v1/notify/notifiers", tag = "notify", params(Whose), responses((status = OK, body = List<NotifierView>)))]
async fn list_notifiers(
    State(service): Service,
    caller: Caller,
    Query(whose): Query<Whose>,
) -> Result<Json<List<NotifierView>>, Problem> {
    let (user, config) = (service.managed_user(&caller, &whose)?, service.config.load());
    let views = config.book.channels.values().map(|channel| {
        let address = service.preferences_of(user.id).addresses.get(&channel.name).cloned();
        let (addressee, obstacle) =
            (channel.notifier.addressee(), channel.notifier.obstacle(&user, address.as_deref()));
        NotifierView {
            name: channel.name.clone(),
            kind: channel.kind.name(),
            addressee,
            address,
            obstacle,
            public_key: channel.notifier.public_key(&service),
        }
    });
    Ok(Json(List::whole(views.collect())))
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct OwnAddress {
    address: String,
}

fn check_address(service: &Notifications, notifier: &str, address: &str) -> Result<(), Refusal> {
    let config = service.config.load();
    let checked = match &config.book.channel(notifier)?.notifier {
        notifier if notifier.addressee() != Addressee::OwnAddress => {
            Err("the notifier takes none from its users".into())
        }
        _ if !(1..=MAX_ADDRESS_BYTES).contains(&address.len()) => {
            Err(format!("it must be 1 to {MAX_ADDRESS_BYTES} bytes long"))
        }
        notifier => notifier.check_address(address),
    };
    checked.map_err(|cause| Refusal::invalid(format!("the address was refused: {cause}")))
}

/// Say where a notifier sends to
#[utoipa::path(put, path = "/api/v1/notify/notifiers/{notifier}/address", tag = "notify", params(("notifier" = String, Path), Whose),
    request_body = OwnAddress, responses((status = OK, body = OwnAddress)))]
async fn set_address(
    State(service): Service,
    caller: Caller,
    Path(notifier): Path<String>,
    Query(whose): Query<Whose>,
    body: JsonBody<OwnAddress>,
) -> Result<Json<OwnAddress>, Problem> {
    let (user, address) = (service.managed_user(&caller, &whose)?, body.value.address.clone());
    check_address(&service, &notifier, &address)?;
    service.change_preferences(user.id, |preferences| drop(preferences.addresses.insert(notifier, address))).await?;
    Ok(Json(body.value))
}

/// Forget where a notifier sends to
#[utoipa::path(delete, path = "/api/v1/notify/notifiers/{notifier}/address", tag = "notify", params(("notifier" = String, Path), Whose),
    responses((status = NO_CONTENT)))]
async fn clear_address(
    State(service): Service,
    caller: Caller,
    Path(notifier): Path<String>,
    Query(whose): Query<Whose>,
) -> Result<StatusCode, Problem> {
    let user = service.managed_user(&caller, &whose)?;
    service.change_preferences(user.id, move |preferences| drop(preferences.addresses.remove(&notifier))).await?;
    Ok(StatusCode::NO_CONTENT)
}
