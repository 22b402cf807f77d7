//! Errors with ntfy's codes, whose first three digits are the HTTP status.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use messaging_core::http::Problem;
use messaging_core::{Error, Refusal, RefusalKind, StoreError};

#[derive(Debug)]
pub struct NtfyError {
    code: u32,
    text: String,
}

impl NtfyError {
    pub fn new(code: u32, text: impl Into<String>) -> Self {
        NtfyError { code, text: text.into() }
    }

    pub fn invalid(code: u32, cause: &str) -> Self {
        NtfyError::new(code, format!("invalid request: {cause}"))
    }

    pub fn not_found() -> Self {
        NtfyError::new(40401, "page not found")
    }

    pub fn unauthorized() -> Self {
        NtfyError::new(40101, "unauthorized")
    }

    pub fn forbidden() -> Self {
        NtfyError::new(40301, "forbidden")
    }
}

impl std::fmt::Display for NtfyError {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.text)
    }
}

impl From<Problem> for NtfyError {
    fn from(Problem { status, detail, .. }: Problem) -> Self {
        match status {
            401 => NtfyError::unauthorized(),
            403 => NtfyError::forbidden(),
            400 => NtfyError::invalid(40000, &detail),
            429 => NtfyError::new(42909, format!("limit reached: {detail}")),
            _ => NtfyError::new(u32::from(status) * 100 + 1, detail),
        }
    }
}

impl From<Error> for NtfyError {
    fn from(error: Error) -> Self {
        Problem::from(error).into()
    }
}

impl From<StoreError> for NtfyError {
    fn from(error: StoreError) -> Self {
        Problem::from(error).into()
    }
}

impl From<NtfyError> for Error {
    fn from(error: NtfyError) -> Self {
        Refusal::new(if error.code / 100 == 413 { RefusalKind::TooLarge } else { RefusalKind::Invalid }, error.text)
            .into()
    }
}

impl IntoResponse for NtfyError {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16((self.code / 100) as u16).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        (status, Json(serde_json::json!({"code": self.code, "http": status.as_u16(), "error": self.text})))
            .into_response()
    }
}
