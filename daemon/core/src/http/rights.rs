//! What roles there are, and what the caller's allow.

use super::subscribe::filter_from_query;
use super::{Admin, Caller, List, Problem, Query};
use crate::auth::{Action, Reach, Role};
use crate::{Context, topic};
use axum::Json;
use axum::extract::State;
use serde::Serialize;
use std::sync::Arc;
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

pub(super) fn routes() -> OpenApiRouter<Arc<Context>> {
    OpenApiRouter::new().routes(routes!(list_roles)).routes(routes!(own_rights))
}

#[derive(Serialize, ToSchema)]
struct NamedRole {
    name: String,
    #[serde(flatten)]
    #[schema(value_type = Object)]
    role: Role,
}

/// List roles, with their keys as in the configuration
#[utoipa::path(get, path = "/api/v1/roles", tag = "users", responses((status = OK, body = List<NamedRole>)))]
async fn list_roles(State(context): State<Arc<Context>>, _: Admin) -> Json<List<NamedRole>> {
    Json(List::whole(context.auth.roles().into_iter().map(|(name, role)| NamedRole { name, role }).collect()))
}

/// Each right is true if the caller has it on any topic of the filter.
#[derive(Serialize, ToSchema)]
struct Rights {
    filter: String,
    /// False under a module that is switched off.
    served: bool,
    publish: bool,
    subscribe: bool,
    manage: bool,
}

/// Show the caller's rights under some filters
#[utoipa::path(get, path = "/api/v1/me/rights", tag = "users", params(("filter" = Vec<String>, Query)), responses((status = OK, body = List<Rights>)))]
async fn own_rights(
    State(context): State<Arc<Context>>,
    caller: Caller,
    Query(query): Query<Vec<(String, String)>>,
) -> Result<Json<List<Rights>>, Problem> {
    let rights = |filter: String| {
        topic::check_filter(&filter)?;
        let routes = context.bus.routes();
        let served = !routes.is_request(&filter) || routes.owner_of(&filter).is_some();
        let [publish, subscribe, manage] = [Action::Publish, Action::Subscribe, Action::Manage]
            .map(|action| served && caller.principal.reach(action, &filter) == Reach::Some);
        Ok(Rights { filter, served, publish, subscribe, manage })
    };
    let filters = query.iter().filter(|(name, _)| name == "filter").map(|(_, filter)| filter_from_query(filter));
    Ok(Json(List::whole(filters.map(rights).collect::<Result<_, Problem>>()?)))
}
