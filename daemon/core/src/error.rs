//! The two ways an operation fails: it is refused, or the store does.

use std::sync::Arc;

/// Why a request was refused. Each protocol maps the kind to its own code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RefusalKind {
    Invalid,
    Forbidden,
    NotFound,
    Conflict,
    TooLarge,
    /// A limit on what may be kept is reached.
    Full,
    DiskFull,
}

/// A request that was turned down and changed nothing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{reason}")]
pub struct Refusal {
    pub kind: RefusalKind,
    pub reason: String,
}

impl Refusal {
    pub fn new(kind: RefusalKind, reason: impl Into<String>) -> Self {
        Refusal { kind, reason: reason.into() }
    }

    pub fn invalid(reason: impl Into<String>) -> Self {
        Self::new(RefusalKind::Invalid, reason)
    }

    pub fn forbidden(reason: impl Into<String>) -> Self {
        Self::new(RefusalKind::Forbidden, reason)
    }

    pub fn not_found(reason: impl Into<String>) -> Self {
        Self::new(RefusalKind::NotFound, reason)
    }

    pub fn conflict(reason: impl Into<String>) -> Self {
        Self::new(RefusalKind::Conflict, reason)
    }
}

/// The database failed. A write that ends this way may or may not have happened.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct StoreError(Arc<str>);

impl StoreError {
    pub fn new(cause: impl ToString) -> Self {
        StoreError(cause.to_string().into())
    }
}

impl From<sqlx::Error> for StoreError {
    fn from(error: sqlx::Error) -> Self {
        // Its own text adds a line number in the server's source.
        error.as_database_error().map_or_else(|| Self::new(&error), |error| Self::new(error.message()))
    }
}

impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> Self {
        Self::new(error)
    }
}

impl From<postcard::Error> for StoreError {
    fn from(error: postcard::Error) -> Self {
        Self::new(format_args!("another node is not understood: {error}"))
    }
}

impl From<bytes::TryGetError> for StoreError {
    fn from(error: bytes::TryGetError) -> Self {
        Self::new(format_args!("a stored record is cut short: {error}"))
    }
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("the store failed: {0}")]
    Store(#[from] StoreError),
}

impl Error {
    /// A stable name for the kind of error.
    pub fn code(&self) -> &'static str {
        let Error::Refused(refusal) = self else { return "store_failed" };
        match refusal.kind {
            RefusalKind::Invalid => "invalid",
            RefusalKind::Forbidden => "forbidden",
            RefusalKind::NotFound => "not_found",
            RefusalKind::Conflict => "conflict",
            RefusalKind::TooLarge => "too_large",
            RefusalKind::Full => "full",
            RefusalKind::DiskFull => "disk_full",
        }
    }

    /// Separates a refusal, which concerns one unit, from a failure, which ends the whole commit.
    pub fn split<T>(result: Result<T, Error>) -> Result<Result<T, Refusal>, StoreError> {
        match result {
            Ok(value) => Ok(Ok(value)),
            Err(Error::Refused(refusal)) => Ok(Err(refusal)),
            Err(Error::Store(error)) => Err(error),
        }
    }
}
