//! Requests to other servers. An address that the admin did not write must be public, or be allowed by them.

use crate::notifiers::Failure;
use messaging_core::config::Networks;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::header::{HeaderMap, LOCATION};
use reqwest::{Client, StatusCode, Url, redirect};
use rustls::pki_types::CertificateDer;
use std::error::Error;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

const TIMEOUT: Duration = Duration::from_secs(20);
const MAX_REDIRECTS: usize = 5;

pub fn is_web_url(text: &str) -> bool {
    Url::parse(text).is_ok_and(|url| matches!(url.scheme(), "http" | "https"))
}

/// The IANA special-purpose registries (RFC 6890), and the ways to wrap an IPv4 address in an IPv6 one.
pub fn is_public(address: IpAddr) -> bool {
    let wrapped = |bits: u128| is_public(Ipv4Addr::from_bits(bits as u32).into());
    match address.to_canonical() {
        IpAddr::V4(address) => !matches!(
            address.octets(),
            [0 | 10 | 127 | 224.., ..]
                | [100, 64..=127, ..]
                | [169, 254, ..]
                | [172, 16..=31, ..]
                | [192, 168, ..]
                | [192, 0, 0 | 2, _]
                | [192, 88, 99, _]
                | [198, 18 | 19, ..]
                | [198, 51, 100, _]
                | [203, 0, 113, _]
        ),
        IpAddr::V6(address) => match address.segments() {
            [0x64, 0xff9b, 0, 0, 0, 0, ..] => wrapped(address.to_bits()),
            [0x2002, ..] => wrapped(address.to_bits() >> 80),
            [0x2001, ..0x200 | 0xdb8, ..] | [0x3fff, ..0x1000, ..] => false,
            [first, ..] => first & 0xe000 == 0x2000,
        },
    }
}

#[derive(Debug)]
struct Forbidden(IpAddr);

impl std::fmt::Display for Forbidden {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{} is not a public address, nor in `notify.allowed_networks`", self.0)
    }
}

impl Error for Forbidden {}

#[derive(Clone)]
struct Guard(Networks);

impl Guard {
    fn check(&self, address: IpAddr) -> Result<(), Forbidden> {
        if is_public(address) || self.0.contains(address) { Ok(()) } else { Err(Forbidden(address)) }
    }
}

/// The client connects to the very addresses that were checked, so a name cannot change in between.
impl Resolve for Guard {
    fn resolve(&self, name: Name) -> Resolving {
        let guard = self.clone();
        Box::pin(async move {
            let found = tokio::net::lookup_host((name.as_str(), 0)).await?;
            let (allowed, others): (Vec<_>, Vec<_>) = found.partition(|address| guard.check(address.ip()).is_ok());
            match others.first() {
                Some(address) if allowed.is_empty() => Err(Forbidden(address.ip()).into()),
                _ => Ok(Box::new(allowed.into_iter()) as Addrs),
            }
        })
    }
}

pub struct Web {
    guard: Guard,
    authorities: Vec<CertificateDer<'static>>,
    /// Made on first use, since loading the system's authorities takes time and memory. The first is guarded.
    clients: [OnceLock<Result<Client, String>>; 2],
}

pub struct Post {
    pub url: Url,
    /// The admin wrote its host.
    pub is_trusted: bool,
    pub headers: HeaderMap,
    /// Headers that go to no other origin than the URL's.
    pub credentials: HeaderMap,
    pub body: Vec<u8>,
}

impl Web {
    pub fn new(allowed: Networks, authorities: Vec<CertificateDer<'static>>) -> Self {
        Web { guard: Guard(allowed), authorities, clients: Default::default() }
    }

    /// Refuses an address that stands in the URL itself. A name is checked when it is resolved.
    pub fn check(&self, url: &Url) -> Result<(), String> {
        let address = url.host_str().and_then(|host| host.trim_matches(['[', ']']).parse().ok());
        address.map_or(Ok(()), |address| self.guard.check(address)).map_err(|forbidden| forbidden.to_string())
    }

    fn client(&self, is_trusted: bool) -> Result<&Client, Failure> {
        let build = || {
            let builder = Client::builder()
                .tls_backend_preconfigured(messaging_core::tls::client_config(&self.authorities))
                .user_agent(concat!("messagingd/", env!("CARGO_PKG_VERSION")))
                .redirect(redirect::Policy::none())
                .no_proxy()
                .timeout(TIMEOUT);
            let builder = if is_trusted { builder } else { builder.dns_resolver(Arc::new(self.guard.clone())) };
            builder.build().map_err(|error| error.to_string())
        };
        self.clients[usize::from(is_trusted)].get_or_init(build).as_ref().map_err(Failure::lasting)
    }

    /// Follows redirects itself: the library would turn some into a GET without the body, and check no address.
    pub async fn post(&self, post: Post) -> Result<(), Failure> {
        let mut url = post.url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let is_home = url.origin() == post.url.origin();
            let is_trusted = post.is_trusted && is_home;
            if !is_trusted {
                self.check(&url).map_err(Failure::lasting)?;
            }
            let request =
                self.client(is_trusted)?.post(url.clone()).headers(post.headers.clone()).body(post.body.clone());
            let request = if is_home { request.headers(post.credentials.clone()) } else { request };
            let response = request.send().await.map_err(describe)?;
            let (status, location) = (response.status(), response.headers().get(LOCATION));
            let next = location
                .and_then(|location| url.join(location.to_str().ok()?).ok())
                .filter(|next| is_web_url(next.as_str()));
            match (status.as_u16(), next) {
                (200..=299 | 303, _) => return Ok(()),
                (301 | 302 | 307 | 308, Some(next)) if next.scheme() == "https" || url.scheme() == "http" => url = next,
                _ => {
                    return Err(Failure {
                        cause: format!("the server answered {status}"),
                        is_lasting: status == StatusCode::GONE,
                        status: Some(status.as_u16()),
                    });
                }
            }
        }
        Err(Failure::passing(format!("there were more than {MAX_REDIRECTS} redirects")))
    }
}

/// Without the URL, which may hold a secret.
fn describe(error: reqwest::Error) -> Failure {
    let error = anyhow::Error::from(error.without_url());
    Failure { cause: error.root_cause().to_string(), is_lasting: error.root_cause().is::<Forbidden>(), status: None }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_public_addresses_are_public_in_whatever_form() {
        let private = "0.0.0.0 10.1.2.3 100.64.0.1 127.9.9.9 169.254.169.254 172.31.0.1 192.168.0.1 192.0.0.8 198.18.0.1 224.0.0.1 \
            255.255.255.255 :: ::1 ::ffff:10.0.0.1 ::127.0.0.1 64:ff9b::7f00:1 64:ff9b:1::1 2002:a00:1:: 2001::1 2001:db8::1 \
            fd00:ec2::254 fe80::1 ff02::1";
        let public =
            "1.1.1.1 100.128.0.1 172.32.0.1 223.255.255.1 ::ffff:8.8.8.8 64:ff9b::808:808 2001:4860::1 2a00::1";
        for (list, expected) in [(private, false), (public, true)] {
            for address in list.split_whitespace() {
                assert_eq!(is_public(address.parse().unwrap()), expected, "{address}");
            }
        }
    }
}
