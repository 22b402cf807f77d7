//! Errors as RFC 9457 problems.

use crate::auth::LoginError;
use crate::{Error, Refusal, RefusalKind, StoreError};
use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use utoipa::ToSchema;

pub(super) const MEDIA_TYPE: &str = "application/problem+json";

#[derive(Debug, Serialize, ToSchema)]
pub struct Problem {
    r#type: &'static str,
    title: &'static str,
    pub status: u16,
    /// A stable name for the kind of error.
    code: &'static str,
    /// The cause, in a sentence.
    pub detail: String,
}

impl Problem {
    pub fn new(status: StatusCode, code: &'static str, detail: impl Into<String>) -> Self {
        let title = status.canonical_reason().unwrap_or_default();
        Problem { r#type: "about:blank", title, status: status.as_u16(), code, detail: detail.into() }
    }

    pub fn invalid(detail: impl Into<String>) -> Self {
        Refusal::invalid(detail).into()
    }

    pub fn internal(detail: impl Into<String>) -> Self {
        Problem::new(StatusCode::INTERNAL_SERVER_ERROR, "internal", detail)
    }
}

impl From<Refusal> for Problem {
    fn from(refusal: Refusal) -> Self {
        Error::from(refusal).into()
    }
}

impl From<StoreError> for Problem {
    fn from(error: StoreError) -> Self {
        Error::from(error).into()
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let status = match &error {
            Error::Refused(refusal) => match refusal.kind {
                RefusalKind::Invalid => StatusCode::BAD_REQUEST,
                RefusalKind::Forbidden => StatusCode::FORBIDDEN,
                RefusalKind::NotFound => StatusCode::NOT_FOUND,
                RefusalKind::Conflict => StatusCode::CONFLICT,
                RefusalKind::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
                RefusalKind::Full => StatusCode::TOO_MANY_REQUESTS,
                RefusalKind::DiskFull => StatusCode::INSUFFICIENT_STORAGE,
            },
            Error::Store(_) => StatusCode::SERVICE_UNAVAILABLE,
        };
        Problem::new(status, error.code(), error.to_string())
    }
}

impl From<LoginError> for Problem {
    fn from(error: LoginError) -> Self {
        match error {
            LoginError::CutOff => StoreError::new(error).into(),
            LoginError::Throttled => Problem::new(StatusCode::TOO_MANY_REQUESTS, "too_many_logins", error.for_client()),
            _ => Problem::new(StatusCode::UNAUTHORIZED, "unauthorized", error.for_client()),
        }
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let advice = match status {
            // Not Basic: a browser would remember that login and send it along for other pages.
            StatusCode::UNAUTHORIZED => Some([(header::WWW_AUTHENTICATE, "Bearer realm=\"messagingd\"")]),
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => Some([(header::RETRY_AFTER, "1")]),
            _ => None,
        };
        (status, advice, [(header::CONTENT_TYPE, HeaderValue::from_static(MEDIA_TYPE))], Json(self)).into_response()
    }
}
