//! SQS's errors. Clients switch on their names.

use axum::http::{HeaderName, StatusCode, header};
use axum::response::{IntoResponse, Response};
use messaging_core::{Error, Refusal, RefusalKind, StoreError};

pub type Result<T> = std::result::Result<T, SqsError>;

/// Spelled as on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(clippy::enum_variant_names, reason = "they are sent as they are spelled")]
pub enum Name {
    AccessDeniedException,
    BatchEntryIdsNotDistinct,
    BatchRequestTooLong,
    EmptyBatchRequest,
    IncompleteSignature,
    InvalidAction,
    InvalidAttributeName,
    InvalidAttributeValue,
    InvalidBatchEntryId,
    InvalidClientTokenId,
    InvalidMessageContents,
    InvalidParameterValue,
    MessageNotInflight,
    MissingAuthenticationToken,
    MissingParameter,
    OverLimit,
    QueueDoesNotExist,
    QueueNameExists,
    ReceiptHandleIsInvalid,
    ResourceNotFoundException,
    ServiceUnavailable,
    SignatureDoesNotMatch,
    TooManyEntriesInBatchRequest,
    UnsupportedOperation,
}

impl Name {
    pub fn because(self, cause: impl Into<String>) -> SqsError {
        SqsError::Named(self, cause.into())
    }

    /// Its name in the older Query protocol, which SDKs still report as the error's code.
    pub fn query_code(self) -> String {
        use Name::*;
        match self {
            AccessDeniedException => "AccessDenied".into(),
            QueueNameExists => "QueueAlreadyExists".into(),
            QueueDoesNotExist => "AWS.SimpleQueueService.NonExistentQueue".into(),
            BatchEntryIdsNotDistinct
            | BatchRequestTooLong
            | EmptyBatchRequest
            | InvalidBatchEntryId
            | MessageNotInflight
            | TooManyEntriesInBatchRequest
            | UnsupportedOperation => format!("AWS.SimpleQueueService.{self:?}"),
            _ => format!("{self:?}"),
        }
    }

    fn status(self) -> StatusCode {
        use Name::*;
        match self {
            AccessDeniedException
            | InvalidClientTokenId
            | MissingAuthenticationToken
            | OverLimit
            | SignatureDoesNotMatch => StatusCode::FORBIDDEN,
            ServiceUnavailable => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::BAD_REQUEST,
        }
    }
}

#[derive(Clone, Debug)]
pub enum SqsError {
    Named(Name, String),
    Store(StoreError),
}

impl SqsError {
    pub fn into_parts(self) -> (Name, String) {
        match self {
            SqsError::Named(name, cause) => (name, cause),
            SqsError::Store(error) => (Name::ServiceUnavailable, Error::from(error).to_string()),
        }
    }
}

impl From<Refusal> for SqsError {
    fn from(refusal: Refusal) -> Self {
        let name = match refusal.kind {
            RefusalKind::Invalid | RefusalKind::TooLarge => Name::InvalidParameterValue,
            RefusalKind::Forbidden => Name::AccessDeniedException,
            RefusalKind::NotFound => Name::QueueDoesNotExist,
            RefusalKind::Conflict => Name::UnsupportedOperation,
            RefusalKind::Full => Name::OverLimit,
            RefusalKind::DiskFull => Name::ServiceUnavailable,
        };
        name.because(refusal.reason)
    }
}

impl From<Error> for SqsError {
    fn from(error: Error) -> Self {
        match error {
            Error::Refused(refusal) => refusal.into(),
            Error::Store(error) => SqsError::Store(error),
        }
    }
}

impl IntoResponse for SqsError {
    fn into_response(self) -> Response {
        let (name, cause) = self.into_parts();
        let fault = if name.status().is_server_error() { "Receiver" } else { "Sender" };
        let headers = [
            (header::CONTENT_TYPE, super::CONTENT_TYPE.to_owned()),
            (HeaderName::from_static("x-amzn-query-error"), format!("{};{fault}", name.query_code())),
        ];
        let body = serde_json::json!({"__type": format!("com.amazonaws.sqs#{name:?}"), "message": cause});
        (name.status(), headers, body.to_string()).into_response()
    }
}
