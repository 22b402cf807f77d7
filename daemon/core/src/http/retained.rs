//! Listing and clearing retained messages.

use super::subscribe::{Delivery, filter_from_query};
use super::{Caller, List, Paging, Problem, Query};
use crate::auth::Action;
use crate::bus::Routes;
use crate::{Context, retained, topic};
use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

/// A page ends early once it holds this much.
const PAGE_BYTES: usize = 4 << 20;

pub(super) fn routes() -> OpenApiRouter<Arc<Context>> {
    OpenApiRouter::new().routes(routes!(list_retained, clear_retained))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Filter {
    /// A topic filter; write `#` as `%23`.
    filter: String,
}

/// List retained messages
#[utoipa::path(get, path = "/api/v1/retained", tag = "bus", params(Filter, Paging),
    responses((status = OK, body = List<Delivery>)))]
async fn list_retained(
    State(context): State<Arc<Context>>,
    caller: Caller,
    Query(Filter { filter }): Query<Filter>,
    Query(paging): Query<Paging>,
) -> Result<Response, Problem> {
    let (filter, limit, after) = (filter_from_query(&filter), paging.limit()?, paging.after::<String>()?);
    Routes::check_subscribe(&caller.principal, &filter)?;
    let (mut messages, mut bytes, mut next) = (Vec::new(), 0, Some(retained::successor(&after)));
    while let Some(from) = next.take_if(|_| messages.len() <= limit && bytes < PAGE_BYTES) {
        let page = retained::read(&context.store, caller.principal.clone(), filter.clone(), from).await?;
        bytes += page.messages.iter().map(|message| message.size()).sum::<usize>();
        messages.extend(page.messages);
        next = page.next;
    }
    let items = messages.iter().map(|message| Delivery::new(message.view(), true)).collect();
    let mut list = List::page(items, limit, |item: &Delivery<'_>| item.topic);
    list.next = list.next.or(next.and(list.items.last()).map(|last| last.topic.into()));
    Ok(Json(list).into_response())
}

#[derive(Serialize, ToSchema)]
struct Cleared {
    cleared: usize,
}

/// Clear retained messages in bulk
///
/// Clears those under the filter that the caller may manage. Subscribers are not told.
#[utoipa::path(delete, path = "/api/v1/retained", tag = "bus", params(Filter), responses((status = OK, body = Cleared)))]
async fn clear_retained(
    State(context): State<Arc<Context>>,
    caller: Caller,
    Query(Filter { filter }): Query<Filter>,
) -> Result<Json<Cleared>, Problem> {
    let filter = filter_from_query(&filter);
    topic::check_filter(&filter)?;
    caller.principal.check_reach(Action::Manage, &filter)?;
    let (mut cleared, mut next) = (0, Some(String::new()));
    while let Some(from) = next {
        let (manager, filter) = (caller.principal.clone(), filter.clone());
        let page = context
            .store
            .write(0, |writer| Box::pin(async move { Ok(retained::clear(writer, &manager, &filter, &from).await?) }));
        let page = page.await?;
        (cleared, next) = (cleared + page.messages.len(), page.next);
    }
    Ok(Json(Cleared { cleared }))
}
