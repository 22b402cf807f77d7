//! Checking AWS Signature Version 4.

use super::error::{Name, Result, SqsError};
use crate::QueueService;
use axum::http::header;
use axum::http::request::Parts;
use hmac::{Hmac, KeyInit, Mac};
use messaging_core::auth::Principal;
use messaging_core::clock;
use messaging_core::listen::Peer;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode, utf8_percent_encode};
use sha2::{Digest, Sha256};

const ALGORITHM: &str = "AWS4-HMAC-SHA256";
const MAX_CLOCK_SKEW: i64 = 15 * 60_000;
const DEFAULT_REGION: &str = "us-east-1";
/// All but RFC 3986's unreserved characters.
pub const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

/// The fields of an `Authorization` header.
pub struct Signed<'a> {
    access_key: &'a str,
    /// `DATE/REGION/SERVICE/aws4_request`
    scope: &'a str,
    headers: &'a str,
    signature: Vec<u8>,
}

impl<'a> Signed<'a> {
    pub fn parse(header: &'a str) -> Option<Self> {
        let fields = header.strip_prefix(ALGORITHM)?;
        let field = |name| fields.split(',').find_map(|field| field.trim().strip_prefix(name));
        let (access_key, scope) = field("Credential=")?.split_once('/')?;
        Some(Signed {
            access_key,
            scope,
            headers: field("SignedHeaders=")?,
            signature: hex::decode(field("Signature=")?).ok()?,
        })
    }

    fn matches(&self, secret: &str, parts: &Parts, time: &str, body: &[u8]) -> bool {
        let request = hex::encode(Sha256::digest(canonical_request(parts, self.headers, body)));
        let sign =
            |key: &[u8], text: &str| Hmac::<Sha256>::new_from_slice(key).expect("any key will do").chain_update(text);
        let key = self
            .scope
            .split('/')
            .fold(format!("AWS4{secret}").into_bytes(), |key, part| sign(&key, part).finalize().into_bytes().to_vec());
        sign(&key, &format!("{ALGORITHM}\n{time}\n{}\n{request}", self.scope)).verify_slice(&self.signature).is_ok()
    }
}

fn canonical_request(parts: &Parts, signed_headers: &str, body: &[u8]) -> Vec<u8> {
    let path =
        Vec::from_iter(parts.uri.path().split('/').map(|segment| utf8_percent_encode(segment, RESERVED).to_string()));
    let encode = |text: &str| percent_encode(&Vec::from_iter(percent_decode_str(text)), RESERVED).to_string();
    let pairs = parts.uri.query().unwrap_or_default().split('&').filter(|pair| !pair.is_empty());
    let mut query = Vec::from_iter(
        pairs.map(|pair| pair.split_once('=').unwrap_or((pair, ""))).map(|(k, v)| (encode(k), encode(v))),
    );
    query.sort();
    let query = Vec::from_iter(query.iter().map(|(name, value)| format!("{name}={value}")));
    let mut text = format!("{}\n{}\n{}\n", parts.method, path.join("/"), query.join("&")).into_bytes();
    for name in signed_headers.split(';') {
        let words = |value: &axum::http::HeaderValue| {
            Vec::from_iter(value.as_bytes().split(u8::is_ascii_whitespace).filter(|word| !word.is_empty())).join(&b' ')
        };
        let values = Vec::from_iter(parts.headers.get_all(name).iter().map(words)).join(&b',');
        text.extend([name.as_bytes(), b":", &values, b"\n"].concat());
    }
    text.extend(format!("\n{signed_headers}\n{}", hex::encode(Sha256::digest(body))).bytes());
    text
}

/// Who a request says it is from. It is read before the body, so that a stranger's body is never buffered.
pub struct Claim<'a> {
    who: Principal,
    signed: Option<Signed<'a>>,
    /// `None` for a caller who gets in without a login.
    secret: Option<String>,
}

fn refuse(peer: &Peer, name: Name, cause: &str) -> SqsError {
    tracing::warn!(address = %peer.address, "an SQS request was refused: {cause}");
    name.because(cause)
}

impl<'a> Claim<'a> {
    pub fn read(service: &QueueService, parts: &'a Parts, peer: &Peer) -> Result<Self> {
        let auth = &service.context.auth;
        let malformed =
            || refuse(peer, Name::IncompleteSignature, "the Authorization header is not a Signature Version 4");
        let header = parts.headers.get(header::AUTHORIZATION);
        let signed =
            header.map(|header| header.to_str().ok().and_then(Signed::parse).ok_or_else(malformed)).transpose()?;
        let key = signed.as_ref().and_then(|signed| service.credentials.get(signed.access_key));
        if let Some((user, secret)) = key.and_then(|(user_id, secret)| Some((auth.user_by_id(user_id)?, secret))) {
            return Ok(Claim { who: Principal::standing(user, ""), signed, secret: Some(secret) });
        }
        // SDKs insist on some key, even for an open listener.
        match (auth.without_secret(peer), &signed) {
            (Ok(who), _) => Ok(Claim { who, signed, secret: None }),
            (_, Some(_)) => Err(refuse(
                peer,
                Name::InvalidClientTokenId,
                "the access key is unknown; `messagingd queue credentials USER` prints one",
            )),
            (_, None) => Err(refuse(peer, Name::MissingAuthenticationToken, "the request is not signed")),
        }
    }

    /// Returns the caller and the region that they name.
    pub fn verify(self, parts: &Parts, body: &[u8], peer: &Peer) -> Result<(Principal, String)> {
        let scope = Vec::from_iter(self.signed.iter().flat_map(|signed| signed.scope.split('/')));
        let region =
            scope.get(1).copied().filter(|region| super::is_identifier(region)).unwrap_or(DEFAULT_REGION).to_owned();
        let (Some(signed), Some(secret)) = (&self.signed, &self.secret) else { return Ok((self.who, region)) };
        let time = parts.headers.get("x-amz-date").and_then(|value| value.to_str().ok()).unwrap_or_default();
        let is_signed = |name| signed.headers.split(';').any(|signed| signed == name);
        let (Ok(sent), true) = (time.parse::<jiff::Timestamp>(), is_signed("host") && is_signed("x-amz-target")) else {
            return Err(refuse(
                peer,
                Name::IncompleteSignature,
                "a signature needs X-Amz-Date, and must cover Host and X-Amz-Target",
            ));
        };
        let cause = if !matches!(scope[..], [date, _, "sqs", "aws4_request"] if Some(date) == time.get(..8)) {
            "the credential's scope must be DATE/REGION/sqs/aws4_request, with the request's date"
        } else if (sent.as_millisecond() - clock::now()).abs() > MAX_CLOCK_SKEW {
            "Signature expired: the request's time is more than 15 minutes from the daemon's"
        } else if !signed.matches(secret, parts, time, body) {
            "the signature does not match; check the secret key, and that no proxy changes the Host header"
        } else {
            return Ok((self.who, region));
        };
        Err(refuse(peer, Name::SignatureDoesNotMatch, cause))
    }
}
