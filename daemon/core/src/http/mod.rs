//! The HTTP server, the core's routes, and the pieces that modules build theirs from.

mod answers;
mod caller;
mod extract;
mod import;
mod metrics;
mod openapi;
mod origin;
mod page;
mod problem;
mod publish;
mod retained;
mod rights;
mod session;
mod status;
pub mod stream;
mod subscribe;
mod tokens;
mod upload;
mod users;
mod whose;

pub(crate) use answers::Answers;
pub use caller::{Admin, Caller, Connection};
pub use extract::{
    Body, JsonBody, OpenBody, Path, Query, check_json_size, parse_json, parse_json_around, present, wait_time,
};
pub use page::{List, Paging};
pub use problem::Problem;
pub use subscribe::Payload;
pub use whose::Whose;

use crate::Context;
use crate::data_dir::{self, DataDir};
use crate::listen::{self, Listener, Peer, Stream};
use crate::module::Built;
use crate::store::HOPS;
use crate::transfer::OWN_BYTES;
use axum::Router;
use axum::http::{Method, Request, StatusCode, Uri};
use axum::response::IntoResponse;
use hyper::body::{Body as _, Incoming};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;
use tokio::net::UnixListener;
use tokio_util::sync::CancellationToken;
use tower_http::catch_panic::CatchPanicLayer;
use tower_service::Service;
use utoipa_axum::router::OpenApiRouter;

/// Carries a chain's hop count through a webhook, which may lead back to this daemon.
pub const HOPS_HEADER: &str = "messaging-hops";
/// Also how long an idle connection stays open.
const HEADER_TIMEOUT: Duration = Duration::from_secs(75);

pub(crate) fn serve(context: &Arc<Context>, modules: &[Arc<dyn Built>], listeners: Vec<Listener>, folder: &DataDir) {
    let own = [
        publish::routes(),
        subscribe::routes(),
        retained::routes(),
        users::routes(),
        tokens::routes(),
        import::routes(),
        session::routes(),
        rights::routes(),
    ];
    let own = own.into_iter().fold(OpenApiRouter::new(), OpenApiRouter::merge).with_state(context.clone());
    let all = modules.iter().fold(own, |all, module| all.merge(module.clone().routes()));
    let router = openapi::finish(all.merge(status::routes(context, modules)))
        .fallback(async |uri: Uri| {
            let detail = format!("there is no route {:?}; /api/v1/openapi.json lists them", uri.path());
            Problem::new(StatusCode::NOT_FOUND, "not_found", detail)
        })
        .method_not_allowed_fallback(async |method: Method| {
            Problem::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", format!("this route takes no {method}"))
        })
        .layer(CatchPanicLayer::custom(|_| {
            Problem::internal("the request failed; the log has the cause").into_response()
        }));
    if !listeners.iter().any(|listener| listener.port.address.is_plain())
        && let Err(error) = serve_commands(context, router.clone(), folder)
    {
        tracing::warn!(%error, "cannot listen on {} in the data folder, so commands need --url", data_dir::SOCKET);
    }
    for listener in listeners {
        serve_router(context, listener, router.clone());
    }
}

/// A command can show no certificate and knows no name for the daemon's, so it comes in through the data folder.
fn serve_commands(context: &Arc<Context>, router: Router, folder: &DataDir) -> std::io::Result<()> {
    let (path, shared) = (folder.file(data_dir::SOCKET), context.clone());
    let _ = std::fs::remove_file(&path);
    let (listener, here) = (UnixListener::bind(path)?, ([127, 0, 0, 1], 0).into());
    let peer = Peer { may_be_anonymous: false, ..Peer::new(here, here) };
    let serve = move |(socket, _)| {
        drop(shared.tasks.spawn(serve_connection(shared.clone(), router.clone(), Stream::over(socket), peer)))
    };
    context.spawn_until_stop(listen::keep_accepting(move |cx| listener.poll_accept(cx).map_ok(&serve)));
    Ok(())
}

/// Serves HTTP on a listener, behind the check of origins.
pub fn serve_router(context: &Arc<Context>, listener: Listener, router: Router) {
    let (shared, router) = (context.clone(), origin::allow_listed_origins(router, &context.config()));
    listener.serve(context, move |stream, peer| {
        shared.tasks.spawn(serve_connection(shared.clone(), router.clone(), stream, peer));
    });
}

async fn serve_connection(context: Arc<Context>, router: Router, stream: Stream, peer: Peer) {
    let upload = Arc::new(Mutex::new(upload::Upload { transfer: context.transfers.begin(), is_unread: false }));
    let (own, too_slow) = (&Connection { context: context.clone(), peer, upload }, &CancellationToken::new());
    let service = hyper::service::service_fn(|mut request: Request<Incoming>| {
        own.upload.lock().is_unread = !request.body().is_end_stream();
        let hops = request.headers().get(HOPS_HEADER).and_then(|value| value.to_str().ok()?.parse().ok());
        let (context, path) = (&context, request.uri().path());
        // These tell what is wrong.
        let (is_probe, is_report) =
            (matches!(path, "/healthz" | "/readyz"), matches!(path, "/api/v1/status" | "/metrics"));
        let answer =
            origin::check(&context.config(), &request, origin::behind_proxies(&context.config(), &request, peer)).map(
                |peer| {
                    request.extensions_mut().insert(Connection { peer, ..own.clone() });
                    router.clone().call(request)
                },
            );
        Box::pin(async move {
            let mut answer = match answer {
                Ok(answer) => match if is_probe { Ok(()) } else { context.catch_up().await } {
                    Err(error) if !is_report => Problem::from(error).into_response(),
                    _ => HOPS.scope(hops.unwrap_or_default(), answer).await?,
                },
                Err(problem) => problem.into_response(),
            };
            own.end_upload(&mut answer);
            let limit = context.config().limits.all_transfers.bytes();
            Ok::<_, Infallible>(context.answers.hold(answer, limit, too_slow).await)
        })
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT).max_header_size(OWN_BYTES);
    let mut connection = builder.serve_connection(TokioIo::new(stream), service).with_upgrades();
    let result = match context.stopping.run_until_cancelled(too_slow.run_until_cancelled(&mut connection)).await {
        Some(Some(result)) => result,
        Some(None) => {
            return tracing::warn!(address = %peer.address, "an unread HTTP answer was cut off at `limits.all_transfers`");
        }
        None => {
            Pin::new(&mut connection).graceful_shutdown();
            (&mut connection).await
        }
    };
    if let Err(error) = result {
        tracing::debug!(address = %peer.address, %error, "an HTTP connection failed");
    }
    let is_unread = own.upload.lock().is_unread;
    if let Some(parts) = connection.into_parts().filter(|_| is_unread) {
        Box::pin(parts.io.into_inner().close_with(&context, b"")).await;
    }
}
