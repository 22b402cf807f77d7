//! Where a request comes from: keeps pages on other origins out, and sees through trusted proxies.

use super::Problem;
use crate::config::Config;
use crate::listen::Peer;
use axum::Router;
use axum::http::uri::Authority;
use axum::http::{HeaderValue, Request, StatusCode, header};
use std::net::{IpAddr, SocketAddr};
use tower_http::cors::{AllowHeaders, AllowMethods, CorsLayer};

/// Each proxy adds the address that it was reached from, so the list is true from its end for as long as they are trusted.
pub(super) fn behind_proxies<B>(config: &Config, request: &Request<B>, mut peer: Peer) -> Peer {
    let lists = request.headers().get_all("x-forwarded-for").iter().rev();
    let mut hops = lists.flat_map(|list| list.to_str().unwrap_or_default().rsplit(',')).map(str::trim);
    let parse = |hop: &str| hop.parse().ok().or_else(|| Some(SocketAddr::new(hop.parse().ok()?, 0)));
    while config.trusted_proxies.contains(peer.address.ip())
        && let Some(address) = hops.next().and_then(parse)
    {
        peer.address = address;
    }
    peer
}

/// Refuses a request from a page that is neither ours nor listed.
pub(super) fn check<B>(config: &Config, request: &Request<B>, peer: Peer) -> Result<Peer, Problem> {
    let text = |name| request.headers().get(name).map(|value: &HeaderValue| value.to_str().unwrap_or("?"));
    let (origin, host) = (text(header::ORIGIN), text(header::HOST).unwrap_or_default());
    let mut listed = config.http.allowed_origins.iter().chain(&config.public_url);
    if let Some(origin) = origin {
        if listed.any(|url| url.origin.eq_ignore_ascii_case(origin)) {
            return Ok(peer);
        }
        // The scheme is left out: behind a proxy, we cannot see ours.
        if !origin.split_once("://").is_some_and(|(_, authority)| authority.eq_ignore_ascii_case(host)) {
            let detail = format!("the origin {origin:?} is not in `http.allowed_origins`");
            tracing::warn!(address = %peer.address, "a request was refused: {detail}");
            return Err(Problem::new(StatusCode::FORBIDDEN, "origin_not_allowed", detail));
        }
    }
    // Any site can point its own name at this address and so become our origin. It has no login, though.
    let from_browser = origin.is_some() || text(header::USER_AGENT).is_some_and(|agent| agent.starts_with("Mozilla"));
    Ok(Peer {
        may_be_anonymous: peer.may_be_anonymous && (!from_browser || peer.is_secure || is_own_name(config, host)),
        ..peer
    })
}

/// Whether the host is one that no stranger can have registered.
fn is_own_name(config: &Config, host: &str) -> bool {
    let name_of = |authority: &str| Some(authority.parse::<Authority>().ok()?.host().to_lowercase());
    let Some(name) = name_of(host) else { return false };
    let public = config.public_url.as_ref().and_then(|url| name_of(url.origin.split_once("://")?.1));
    let private = [".localhost", ".local", ".lan", ".internal", ".home.arpa"];
    !name.contains('.')
        || name.parse::<IpAddr>().is_ok()
        || private.iter().any(|suffix| name.ends_with(suffix))
        || public == Some(name)
}

/// Lets the browser show our answers to pages on the listed origins.
pub(super) fn allow_listed_origins(router: Router, config: &Config) -> Router {
    let origins = config.http.allowed_origins.iter().filter_map(|url| HeaderValue::from_str(&url.origin).ok());
    match Vec::from_iter(origins) {
        origins if origins.is_empty() => router,
        origins => router.layer(
            CorsLayer::new()
                .allow_origin(origins)
                .allow_methods(AllowMethods::mirror_request())
                .allow_headers(AllowHeaders::mirror_request()),
        ),
    }
}
