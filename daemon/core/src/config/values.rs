//! The kinds of value that the configuration is made of.

use serde::de::{self, Deserialize, Deserializer, SeqAccess, Visitor};
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::time::Duration;

/// A duration such as `"30s"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span(pub Duration);

/// The longest duration. It keeps every sum of a time and a duration in range.
const MAX_SPAN: Duration = Duration::from_secs(u32::MAX as u64);

impl Span {
    pub const fn from_secs(seconds: u64) -> Self {
        Span(Duration::from_secs(seconds))
    }

    pub fn seconds(self) -> u32 {
        self.0.as_secs() as u32
    }
}

impl<'de> Deserialize<'de> for Span {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // Lower case, because `5M` would otherwise be five months.
        let parse = |text: &str| match humantime::parse_duration(&text.trim().to_lowercase()) {
            Ok(duration) if duration > MAX_SPAN => Err("it is longer than 136 years".into()),
            result => result.map(Span).map_err(|error| error.to_string()),
        };
        deserializer
            .deserialize_str(Text { expected: "a duration in quotes, such as \"30s\", \"5m\" or \"7d\"", parse })
    }
}

/// A number of bytes such as `"16MiB"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub u64);

impl Size {
    pub const fn mib(count: u64) -> Self {
        Size(count << 20)
    }

    pub fn bytes(self) -> usize {
        self.0.try_into().unwrap_or(usize::MAX)
    }
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let parse = |text: &str| match text.trim().parse::<bytesize::ByteSize>()?.as_u64() {
            0 => Err("it must be more than zero".into()),
            bytes => Ok(Size(bytes)),
        };
        deserializer.deserialize_str(Text { expected: "a size in quotes, such as \"64KiB\" or \"16MiB\"", parse })
    }
}

/// One address or a list of them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Addresses(pub Vec<Address>);

impl Addresses {
    pub fn loopback(port: u16) -> Self {
        Addresses(vec![Address { socket: ([127, 0, 0, 1], port).into(), is_tls: false, is_proxied: false }])
    }
}

/// Where to listen, and what comes before the protocol there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub socket: SocketAddr,
    pub is_tls: bool,
    /// Each connection starts with a PROXY header.
    pub is_proxied: bool,
}

const SCHEMES: [(&str, bool, bool); 4] =
    [("", false, false), ("tls://", true, false), ("proxy://", false, true), ("proxy+tls://", true, true)];

impl Address {
    pub fn is_plain(&self) -> bool {
        !self.is_tls && !self.is_proxied
    }

    /// Where it can be reached from this machine.
    pub fn reachable(&self) -> SocketAddr {
        match self.socket.ip() {
            IpAddr::V4(ip) if ip.is_unspecified() => (Ipv4Addr::LOCALHOST, self.socket.port()).into(),
            IpAddr::V6(ip) if ip.is_unspecified() => (Ipv6Addr::LOCALHOST, self.socket.port()).into(),
            _ => self.socket,
        }
    }

    pub fn url(&self) -> String {
        format!("{}://{}", if self.is_tls { "https" } else { "http" }, self.reachable())
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = SCHEMES.iter().find(|scheme| (scheme.1, scheme.2) == (self.is_tls, self.is_proxied));
        write!(formatter, "{}{}", scheme.map_or("", |scheme| scheme.0), self.socket)
    }
}

impl std::str::FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (scheme, rest) = text.trim().split_at(text.trim().find("://").map_or(0, |index| index + 3));
        let known = SCHEMES.iter().find(|known| known.0.eq_ignore_ascii_case(scheme));
        let &(_, is_tls, is_proxied) =
            known.ok_or_else(|| format!("{scheme} is none of tls://, proxy:// and proxy+tls://"))?;
        // `localhost` has two addresses, and most clients try the IPv4 one.
        let found = rest.to_socket_addrs().map_err(|error| error.to_string())?.min_by_key(SocketAddr::is_ipv6);
        Ok(Address { socket: found.ok_or("the name has no address")?, is_tls, is_proxied })
    }
}

impl<'de> Deserialize<'de> for Address {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_str(Text {
            expected: "an address with a port, such as \"127.0.0.1:1883\"",
            parse: |text: &str| text.parse(),
        })
    }
}

impl<'de> Deserialize<'de> for Addresses {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct OneOrMany;
        impl<'de> Visitor<'de> for OneOrMany {
            type Value = Vec<Address>;

            fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str("an address in quotes, such as \"127.0.0.1:1883\", or a list of them")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
                Ok(vec![Address::deserialize(de::value::StrDeserializer::new(text))?])
            }

            fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Self::Value, A::Error> {
                Vec::deserialize(de::value::SeqAccessDeserializer::new(list))
            }
        }
        deserializer.deserialize_any(OneOrMany).map(Addresses)
    }
}

/// A list of IP addresses and ranges.
#[derive(Clone, Debug, Default, serde::Deserialize)]
pub struct Networks(Vec<Network>);

#[derive(Clone, Debug)]
struct Network(ipnet::IpNet);

impl Networks {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        self.0.iter().any(|network| network.0.contains(&address.to_canonical()))
    }
}

impl<'de> Deserialize<'de> for Network {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let parse = |text: &str| {
            let range = text.trim().parse::<IpAddr>().map(Into::into).or_else(|_| text.trim().parse());
            range.map(Network).map_err(|error| error.to_string())
        };
        deserializer.deserialize_str(Text { expected: "an IP address, or a range such as \"192.168.1.0/24\"", parse })
    }
}

/// A string that `parse` turns into a value; any other input is told what was expected.
pub(super) struct Text<F> {
    pub expected: &'static str,
    pub parse: F,
}

impl<T, F: FnOnce(&str) -> Result<T, String>> Visitor<'_> for Text<F> {
    type Value = T;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.expected)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        (self.parse)(text)
            .map_err(|cause| E::custom(format!("bad value {text:?} ({cause}); expected {}", self.expected)))
    }
}

/// One of some words, in any letter case.
pub fn one_of<'de, D: Deserializer<'de>, T: Copy>(deserializer: D, choices: &[(&str, T)]) -> Result<T, D::Error> {
    let text = String::deserialize(deserializer)?;
    let found = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(text.trim()));
    found.map(|(_, value)| *value).ok_or_else(|| {
        let words = Vec::from_iter(choices.iter().map(|(word, _)| word.to_lowercase()));
        de::Error::custom(format!("bad value {text:?}{}", super::nearest(&text, words.iter().map(String::as_str))))
    })
}

/// An `http` or `https` URL.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WebAddress {
    /// Scheme, host and port, as a browser sends them in `Origin`.
    pub origin: String,
    /// Without a slash at its end.
    pub path: String,
}

impl fmt::Display for WebAddress {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}{}", self.origin, self.path)
    }
}

impl<'de> Deserialize<'de> for WebAddress {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let parse = |text: &str| {
            let url = text.trim().parse::<axum::http::Uri>().map_err(|error| error.to_string())?;
            let (Some(scheme @ ("http" | "https")), Some(host)) = (url.scheme_str(), url.host()) else {
                return Err("it must start with http:// or https://".into());
            };
            let port = url.port_u16().filter(|&port| port != if scheme == "http" { 80 } else { 443 });
            let port = port.map(|port| format!(":{port}")).unwrap_or_default();
            let origin = format!("{scheme}://{}{port}", host.to_lowercase());
            Ok(WebAddress { origin, path: url.path().trim_end_matches('/').into() })
        };
        deserializer.deserialize_str(Text { expected: "a URL such as \"https://messaging.example.org\"", parse })
    }
}
