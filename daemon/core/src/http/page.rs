//! Lists that come in pages.

use crate::Refusal;
use serde::{Deserialize, Serialize};
use std::str::FromStr;
use utoipa::{IntoParams, ToSchema};

const DEFAULT_LIMIT: usize = 100;
const MAX_LIMIT: usize = 1000;

#[derive(Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Paging {
    /// The `next` of the page before.
    pub after: Option<String>,
    /// How many items at most. 100 by default.
    #[param(minimum = 1, maximum = 1000)]
    limit: Option<usize>,
}

impl Paging {
    pub fn limit(&self) -> Result<usize, Refusal> {
        match self.limit.unwrap_or(DEFAULT_LIMIT) {
            limit @ 1..=MAX_LIMIT => Ok(limit),
            _ => Err(Refusal::invalid(format!("`limit` must be from 1 to {MAX_LIMIT}"))),
        }
    }

    /// The cursor as the type that this list is ordered by; that type's default on the first page.
    pub fn after<T: FromStr + Default>(&self) -> Result<T, Refusal> {
        let Some(text) = self.after.as_deref().filter(|text| !text.is_empty()) else { return Ok(T::default()) };
        let cursor = text.parse().ok().filter(|_| !text.contains('\0'));
        cursor.ok_or_else(|| Refusal::invalid(format!("`after` is {text:?}, which is no cursor of this list")))
    }

    /// The cursor of a list that is ordered by falling ids.
    pub fn before(&self) -> Result<i64, Refusal> {
        Ok(Some(self.after()?).filter(|&id| id > 0).unwrap_or(i64::MAX))
    }
}

#[derive(Serialize, ToSchema)]
pub struct List<T> {
    pub items: Vec<T>,
    /// Give it as `after` to get the next page; null on the last.
    pub next: Option<String>,
}

impl<T> List<T> {
    /// Makes a page of up to `limit + 1` items; the extra one only shows that there is more.
    pub fn page<C: ToString>(mut items: Vec<T>, limit: usize, cursor: impl Fn(&T) -> C) -> Self {
        let more = items.len() > limit;
        items.truncate(limit);
        List { next: items.last().filter(|_| more).map(|last| cursor(last).to_string()), items }
    }

    pub fn whole(items: Vec<T>) -> Self {
        List { items, next: None }
    }
}
