//! Bodies on their way in and out, within the bounds on their memory and their time.

use super::{Connection, Problem};
use crate::transfer::{OWN_BYTES, Transfer};
use crate::{Refusal, RefusalKind};
use axum::body::{Body, Bytes, HttpBody};
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use std::time::Duration;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

/// The longest silence in the middle of a request's body, and how far any body may fall behind the slowest pace.
const TIMEOUT: Duration = Duration::from_secs(60);
const TIME_PER_REQUEST_BYTE: Duration = Duration::from_millis(1);
const TIME_PER_ANSWER_BYTE: Duration = Duration::from_micros(50);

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
        let deadline = |size: usize| Instant::now().min(start + TIME_PER_REQUEST_BYTE.mul_f64(size as f64)) + TIMEOUT;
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

    /// Counts a large answer until it is written, and cancels `too_slow` if that takes too long.
    pub(super) async fn hold_answer(&self, answer: Response, too_slow: &CancellationToken) -> Response {
        let Some(size) = answer.size_hint().exact().map(|size| size as usize).filter(|&size| size > OWN_BYTES) else {
            return answer;
        };
        let mut transfer = self.context.transfers.begin();
        if let Err(refusal) = transfer.hold(size) {
            return Problem::from(refusal).into_response();
        }
        let ((parts, body), (_written, is_written)) = (answer.into_parts(), oneshot::channel());
        let Ok(bytes) = axum::body::to_bytes(body, size).await else {
            return Problem::internal("the answer could not be made").into_response();
        };
        let (too_slow, patience) = (too_slow.clone(), TIMEOUT + TIME_PER_ANSWER_BYTE.mul_f64(size as f64));
        tokio::spawn(async move { timeout(patience, is_written).await.map_err(|_| too_slow.cancel()) });
        Response::from_parts(parts, Bytes::from_owner(Unwritten { bytes, _transfer: transfer, _written }).into())
    }
}

struct Unwritten {
    bytes: Bytes,
    _transfer: Transfer,
    _written: oneshot::Sender<()>,
}

impl AsRef<[u8]> for Unwritten {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
