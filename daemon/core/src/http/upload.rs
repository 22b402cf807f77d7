//! Reading a request's body, within the bounds on its memory and its time.

use super::{Connection, Problem};
use crate::transfer::Transfer;
use crate::{Refusal, RefusalKind};
use axum::body::{Body, HttpBody};
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::Response;
use futures_util::StreamExt;
use std::time::Duration;
use tokio::time::{Instant, timeout_at};

/// The longest silence in the middle of a body, and how far it may fall behind the slowest pace.
const TIMEOUT: Duration = Duration::from_secs(60);
const TIME_PER_BYTE: Duration = Duration::from_millis(1);

/// The body of a connection's current request.
pub struct Upload {
    pub transfer: Transfer,
    pub is_unread: bool,
}

impl Connection {
    /// Reads up to `limit` bytes, which is called `name` in a refusal. They count until the request is answered.
    pub async fn read_body(&self, body: Body, (name, limit): (&str, usize)) -> Result<Vec<u8>, Problem> {
        let check = |size: usize| match size > limit {
            true => Err(Refusal::new(RefusalKind::TooLarge, format!("the body is over {name}, {limit} bytes"))),
            false => Ok(()),
        };
        check(body.size_hint().lower().try_into().unwrap_or(usize::MAX))?;
        let (mut chunks, mut body, start) = (body.into_data_stream(), Vec::new(), Instant::now());
        let stalled = |_| Problem::new(StatusCode::REQUEST_TIMEOUT, "timeout", "the body arrives too slowly");
        let deadline = |size: usize| Instant::now().min(start + TIME_PER_BYTE.mul_f64(size as f64)) + TIMEOUT;
        while let Some(chunk) = timeout_at(deadline(body.len()), chunks.next()).await.map_err(stalled)? {
            body.extend_from_slice(&chunk.map_err(|error| Problem::invalid(format!("cannot read the body: {error}")))?);
            check(body.len())?;
            self.upload.lock().transfer.hold(body.len())?;
        }
        self.upload.lock().is_unread = false;
        Ok(body)
    }

    /// The rest of a refused body is not waited for, so the client must not send another request behind it.
    pub(super) fn end_upload(&self, answer: &mut Response) {
        let mut upload = self.upload.lock();
        let _ = upload.transfer.hold(0);
        if upload.is_unread && !answer.status().is_success() {
            answer.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
    }
}
