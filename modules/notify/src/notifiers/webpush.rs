//! Web Push (RFC 8030), encrypted for each browser (RFC 8291) and signed by the daemon (RFC 8292).
//!
//! A user's address is the JSON list of their browsers' subscriptions.

use super::{Addressee, Failure, Letter, Notifier, Parcel, Reading, Sent};
use crate::Notifications;
use crate::record::Priority;
use crate::service::hmac;
use crate::web::{Post, Web, is_web_url};
use async_trait::async_trait;
use aws_lc_rs::aead::{AES_128_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use aws_lc_rs::agreement::{self, ECDH_P256, PrivateKey, UnparsedPublicKey};
use aws_lc_rs::error::Unspecified;
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use hmac::Mac;
use messaging_core::{auth, clock};
use reqwest::Url;
use reqwest::header::{HeaderMap, HeaderName};
use serde::{Deserialize, Serialize};
use serde_json::json;

const AT_ONCE: usize = 16;
const MAX_DEVICES: usize = 20;
/// Push services take 4,096 bytes with the header, the padding mark and the tag.
const MAX_MESSAGE_BYTES: usize = 3993;
const RECORD_SIZE: u32 = 4096;
const MAX_URL_BYTES: usize = 1000;
const TTL_SECONDS: u32 = 3 * 24 * 3600;
const SIGNATURE_SECONDS: i64 = 12 * 3600;

pub struct WebPush {
    /// Whom a push service can contact.
    contact: Option<String>,
    web: Web,
}

#[derive(Serialize, Deserialize)]
struct Device {
    endpoint: String,
    keys: Keys,
    /// The id of the browser's session.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    session: Option<i64>,
}

#[derive(Serialize, Deserialize)]
struct Keys {
    p256dh: String,
    auth: String,
}

fn devices(address: Option<&String>) -> Vec<Device> {
    address.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
}

fn signing_key(service: &Notifications) -> Result<EcdsaKeyPair, Unspecified> {
    let secret = service.key_for("web push");
    let public = PrivateKey::from_private_key(&ECDH_P256, &secret)?.compute_public_key()?;
    Ok(EcdsaKeyPair::from_private_key_and_public_key(&ECDSA_P256_SHA256_FIXED_SIGNING, &secret, public.as_ref())?)
}

/// HKDF with SHA-256, for at most one block.
fn derive(salt: &[u8], material: &[u8], purpose: &[u8]) -> [u8; 32] {
    let key = hmac(salt).chain_update(material).finalize().into_bytes();
    hmac(&key).chain_update(purpose).chain_update([1]).finalize().into_bytes().into()
}

impl Keys {
    fn encrypt(&self, message: &[u8]) -> Result<Vec<u8>, Unspecified> {
        let decode = |text: &str| URL_SAFE_NO_PAD.decode(text.trim_end_matches('=')).map_err(|_| Unspecified);
        let (theirs, secret, own, salt) =
            (decode(&self.p256dh)?, decode(&self.auth)?, PrivateKey::generate(&ECDH_P256)?, auth::random_bytes::<16>());
        let public = own.compute_public_key()?;
        let purpose = [b"WebPush: info\0", &theirs[..], public.as_ref()].concat();
        let material = agreement::agree(&own, UnparsedPublicKey::new(&ECDH_P256, &theirs), Unspecified, |shared| {
            Ok(derive(&secret, shared, &purpose))
        })?;
        let key = UnboundKey::new(&AES_128_GCM, &derive(&salt, &material, b"Content-Encoding: aes128gcm\0")[..16])?;
        let nonce = Nonce::try_assume_unique_for_key(&derive(&salt, &material, b"Content-Encoding: nonce\0")[..12])?;
        // The 2 marks the last record.
        let mut record = [message, &[2]].concat();
        LessSafeKey::new(key).seal_in_place_append_tag(nonce, Aad::empty(), &mut record)?;
        Ok([&salt[..], &RECORD_SIZE.to_be_bytes(), &[public.as_ref().len() as u8], public.as_ref(), &record].concat())
    }
}

impl WebPush {
    pub(super) fn new(reading: &Reading<'_>) -> anyhow::Result<Self> {
        let contact = reading.table.from.as_ref().map(|from| from.parse::<lettre::message::Mailbox>());
        let contact = contact.transpose().map_err(|cause| reading.error("from", cause))?;
        Ok(WebPush {
            contact: contact.map(|it| format!("mailto:{}", it.email)),
            web: Web::new(reading.allowed_networks.clone(), Vec::new()),
        })
    }

    fn authorization(&self, service: &Notifications, url: &Url) -> Result<String, Unspecified> {
        let contact = self.contact.clone().unwrap_or_else(|| service.context.public_url());
        let claims = json!({"aud": url.origin().ascii_serialization(), "exp": clock::now() / 1000 + SIGNATURE_SECONDS, "sub": contact});
        let signed = [json!({"typ": "JWT", "alg": "ES256"}), claims]
            .map(|part| URL_SAFE_NO_PAD.encode(part.to_string()))
            .join(".");
        let key = signing_key(service)?;
        let signature = URL_SAFE_NO_PAD.encode(key.sign(&SystemRandom::new(), signed.as_bytes())?);
        Ok(format!("vapid t={signed}.{signature}, k={}", URL_SAFE_NO_PAD.encode(key.public_key())))
    }

    async fn send_to(&self, device: &Device, letter: &Letter<'_>, message: &str) -> Result<(), Failure> {
        let (url, unusable) =
            (Url::parse(&device.endpoint).map_err(Failure::lasting)?, |_| Failure::lasting("a key cannot be used"));
        let urgency = match letter.record.content.priority {
            Priority::Min | Priority::Low => "low",
            Priority::Default => "normal",
            Priority::High | Priority::Urgent => "high",
        };
        let headers = [
            ("content-type", "application/octet-stream".into()),
            ("content-encoding", "aes128gcm".into()),
            ("ttl", TTL_SECONDS.to_string()),
            ("urgency", urgency.into()),
            ("authorization", self.authorization(letter.service, &url).map_err(unusable)?),
        ];
        let headers = headers
            .into_iter()
            .filter_map(|(name, value)| Some((HeaderName::from_static(name), value.try_into().ok()?)));
        let body = device.keys.encrypt(message.as_bytes()).map_err(unusable)?;
        self.web
            .post(Post { url, is_trusted: false, headers: HeaderMap::new(), credentials: headers.collect(), body })
            .await
    }

    async fn forget(&self, letter: &Letter<'_>, endpoint: String) -> Result<(), Failure> {
        let (notifier, user_id) = (letter.notifier().to_owned(), letter.user.as_ref().map_or(0, |user| user.id));
        let changed = letter.service.change_preferences(user_id, move |preferences| {
            let mut rest = devices(preferences.addresses.remove(&notifier).as_ref());
            rest.retain(|device| device.endpoint != endpoint);
            preferences.addresses.extend((!rest.is_empty()).then(|| (notifier, json!(rest).to_string())));
        });
        changed.await.map(drop).map_err(Failure::passing)
    }
}

#[async_trait]
impl Notifier for WebPush {
    fn addressee(&self) -> Addressee {
        Addressee::OwnAddress
    }

    fn check_address(&self, address: &str) -> Result<(), String> {
        let devices: Vec<Device> = serde_json::from_str(address)
            .map_err(|error| format!("it is no JSON list of push subscriptions: {error}"))?;
        if !(1..=MAX_DEVICES).contains(&devices.len()) {
            return Err(format!("it must have 1 to {MAX_DEVICES} devices"));
        }
        devices.iter().try_for_each(|device| {
            device.keys.encrypt(b"").map_err(|_| "its keys are not those of a push subscription")?;
            self.web.check(
                &Url::parse(&device.endpoint)
                    .ok()
                    .filter(|url| is_web_url(url.as_str()))
                    .ok_or("an endpoint is no http or https URL")?,
            )
        })
    }

    fn without(&self, address: &str, sessions: auth::SignOut) -> Option<String> {
        let mut rest = devices(Some(&address.into()));
        match rest.extract_if(.., |device| device.session.is_some_and(|id| sessions.includes(id))).count() {
            0 => Some(address.into()),
            _ => (!rest.is_empty()).then(|| json!(rest).to_string()),
        }
    }

    fn public_key(&self, service: &Notifications) -> Option<String> {
        signing_key(service).ok().map(|key| URL_SAFE_NO_PAD.encode(key.public_key()))
    }

    fn at_once(&self) -> usize {
        AT_ONCE
    }

    fn compose(&self, letter: &Letter<'_>, parcel: &mut Parcel) -> Result<(), String> {
        let url = letter.record.content.url.as_deref().filter(|url| json!(url).to_string().len() <= MAX_URL_BYTES);
        let cut = |text: &str, bytes: usize| {
            if text.len() > bytes { format!("{}…", &text[..text.floor_char_boundary(bytes)]) } else { text.into() }
        };
        // Escapes make JSON longer than its text by any amount.
        let lengths = std::iter::successors(Some(MAX_MESSAGE_BYTES), |&bytes| (bytes > 0).then_some(bytes * 7 / 8));
        let mut messages = lengths.map(|bytes| json!({"id": letter.id(), "title": cut(&parcel.title, bytes), "body": cut(&parcel.body, bytes), "url": url}));
        parcel.json = messages.find(|message| message.to_string().len() <= MAX_MESSAGE_BYTES);
        Ok(())
    }

    async fn send(&self, letter: &Letter<'_>, parcel: Parcel) -> Result<Sent, Failure> {
        let (devices, message) = (devices(letter.address().as_ref()), parcel.json.unwrap_or_default().to_string());
        let outcomes =
            futures_util::future::join_all(devices.iter().map(|device| self.send_to(device, letter, &message))).await;
        let (mut has_reached_one, mut failure) = (false, None);
        for (device, outcome) in devices.into_iter().zip(outcomes) {
            match outcome {
                Ok(()) => has_reached_one = true,
                Err(Failure { status: Some(404 | 410), .. }) => self.forget(letter, device.endpoint).await?,
                Err(other) => failure = failure.filter(|it: &Failure| !it.is_lasting).or(Some(other)),
            }
        }
        // A device that gets it again knows it by its id.
        match failure.filter(|failure| !has_reached_one || !failure.is_lasting) {
            Some(failure) => Err(failure),
            None if has_reached_one => Ok(Sent::Done),
            None => Err(Failure::lasting("the user's push subscriptions have ended")),
        }
    }
}
