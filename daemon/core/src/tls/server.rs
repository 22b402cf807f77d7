//! TLS on listeners, with files that are read again when they change.

use super::{HAS_VERSIONS, certificates, private_key, provider};
use crate::Context;
use crate::clock::{self, Millis, Time};
use crate::listen::{Peer, Stream};
use anyhow::{Context as _, anyhow, bail, ensure};
use parking_lot::Mutex;
use rustls::pki_types::CertificateRevocationListDer;
use rustls::pki_types::pem::PemObject;
use rustls::server::WebPkiClientVerifier;
use rustls::{Error, PeerIncompatible, RootCertStore, ServerConfig, SignatureAlgorithm};
use serde::Deserialize;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;

/// The files are looked at before a handshake, at most this often.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);
const VERSION_1: &str =
    "the certificate is X.509 version 1; sign it again with an extension, such as basicConstraints=CA:FALSE";
const WARN_BEFORE_EXPIRY: Millis = 7 * 24 * 3_600_000;

/// The `[tls]` table. Its paths are absolute once the configuration is loaded.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TlsConfig {
    pub(crate) certificate: PathBuf,
    pub(crate) key: PathBuf,
    pub(crate) client_ca: Option<PathBuf>,
    pub(crate) client_crl: Option<PathBuf>,
    #[serde(default)]
    require_client_certificate: bool,
    #[serde(default = "yes")]
    certificate_logins: bool,
}

fn yes() -> bool {
    true
}

/// The texts of the certificate, the key, the clients' authorities and their revocations.
type Files = [Option<String>; 4];

/// What the files make, while they are good.
#[derive(Clone)]
pub(crate) struct Identity {
    config: TlsConfig,
    files: Files,
    server: Arc<ServerConfig>,
    is_rsa: bool,
    expires_at: Millis,
}

impl TlsConfig {
    fn read(&self) -> anyhow::Result<Files> {
        let read = |path: Option<&PathBuf>| {
            let text = path
                .map(|path| std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display())));
            text.transpose().map(|text| text.map(|text| text.trim_start_matches('\u{feff}').to_owned()))
        };
        Ok([
            read(Some(&self.certificate))?,
            read(Some(&self.key))?,
            read(self.client_ca.as_ref())?,
            read(self.client_crl.as_ref())?,
        ])
    }

    pub(crate) fn load(&self) -> anyhow::Result<Identity> {
        let files = self.read()?;
        let [chain, key, authorities, revocations] = files.each_ref().map(Option::as_deref);
        let chain = certificates(chain.unwrap_or_default()).with_context(|| self.certificate.display().to_string())?;
        let key = private_key(key.unwrap_or_default()).with_context(|| self.key.display().to_string())?;
        let expires_at = x509_parser::parse_x509_certificate(&chain[0])
            .context("bad certificate")?
            .1
            .validity()
            .not_after
            .timestamp()
            * 1000;
        let is_rsa =
            provider().key_provider.load_private_key(key.clone_key()).context("the key cannot be used")?.algorithm()
                == SignatureAlgorithm::RSA;

        let builder =
            ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions().expect(HAS_VERSIONS);
        let builder = match authorities {
            None if self.require_client_certificate || revocations.is_some() => {
                bail!("`require_client_certificate` and `client_crl` need `client_ca`")
            }
            None => builder.with_no_client_auth(),
            Some(pem) => {
                let (mut roots, lists) = (RootCertStore::empty(), revocations.unwrap_or_default().as_bytes());
                certificates(pem)
                    .context("`client_ca`")?
                    .into_iter()
                    .try_for_each(|root| roots.add(root))
                    .context("`client_ca`")?;
                let lists: Vec<_> = CertificateRevocationListDer::pem_slice_iter(lists)
                    .collect::<Result<_, _>>()
                    .context("`client_crl`")?;
                ensure!(revocations.is_none() || !lists.is_empty(), "`client_crl` holds no revocation list in PEM");
                let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider())
                    .with_crls(lists)
                    .only_check_end_entity_revocation()
                    .enforce_revocation_expiration();
                let verifier =
                    if self.require_client_certificate { verifier } else { verifier.allow_unauthenticated() };
                builder.with_client_cert_verifier(verifier.build().context("`client_crl`")?)
            }
        };
        let server = builder.with_single_cert(chain, key).map_err(|error| match error {
            Error::InconsistentKeys(_) => {
                anyhow!("the key {} does not match the certificate {}", self.key.display(), self.certificate.display())
            }
            error if is_version_1(&error) => anyhow!("{}: {VERSION_1}", self.certificate.display()),
            error => anyhow!("the certificate {} cannot be used: {error}", self.certificate.display()),
        })?;
        Ok(Identity { config: self.clone(), files, server: Arc::new(server), is_rsa, expires_at })
    }
}

struct State {
    identity: Arc<Identity>,
    looked_at: Instant,
    /// Why the files as they are now are not in use.
    problem: Option<String>,
}

#[derive(Default)]
pub(crate) struct Tls(Mutex<Option<State>>);

impl Tls {
    pub fn replace(&self, identity: Identity) {
        *self.0.lock() = Some(State { identity: Arc::new(identity), looked_at: Instant::now(), problem: None });
    }

    fn current(&self) -> Option<(Arc<Identity>, Option<String>)> {
        let mut guard = self.0.lock();
        let state = guard.as_mut()?;
        if state.looked_at.elapsed() >= LOOK_INTERVAL {
            let Identity { config, files, .. } = &*state.identity;
            let renewed = config.read().and_then(|now| (now != *files).then(|| config.load()).transpose());
            let problem =
                renewed.as_ref().err().map(|cause| format!("the last good TLS certificate stays in use: {cause:#}"));
            problem.iter().filter(|_| problem != state.problem).for_each(|problem| tracing::error!("{problem}"));
            if let Ok(Some(identity)) = renewed {
                tracing::info!(expires_at = %Time(identity.expires_at), "the TLS files have changed, and are in use");
                state.identity = Arc::new(identity);
            }
            (state.looked_at, state.problem) = (Instant::now(), problem);
        }
        Some((state.identity.clone(), state.problem.clone()))
    }

    pub fn expires_at(&self) -> Option<Millis> {
        Some(self.current()?.0.expires_at)
    }

    pub fn warnings(&self) -> Vec<String> {
        let Some((identity, problem)) = self.current() else { return Vec::new() };
        let is_ending = identity.expires_at < clock::now() + WARN_BEFORE_EXPIRY;
        problem
            .into_iter()
            .chain(is_ending.then(|| format!("the TLS certificate is valid only until {}", Time(identity.expires_at))))
            .collect()
    }

    pub async fn accept(
        &self,
        context: &Context,
        socket: TcpStream,
        peer: &mut Peer,
    ) -> anyhow::Result<Option<Stream>> {
        let (identity, _) = self.current().context("`[tls]` is missing")?;
        let stream = TlsAcceptor::from(identity.server.clone())
            .accept(socket)
            .await
            .map_err(|error| identity.explain(&error))?;
        peer.is_secure = true;
        let presented = stream
            .get_ref()
            .1
            .peer_certificates()
            .and_then(<[_]>::first)
            .filter(|_| identity.config.certificate_logins);
        if let Some(certificate) = presented {
            let (_, certificate) =
                x509_parser::parse_x509_certificate(certificate).context("bad client certificate")?;
            let name =
                certificate.subject().iter_common_name().next().and_then(|name| name.as_str().ok()).unwrap_or_default();
            peer.certified = context.auth.user_by_name(name).and_then(|user| user.id.try_into().ok());
            if peer.certified.is_none() {
                tracing::warn!(?name, address = %peer.address, "a client certificate's common name is no user's, so it is no login");
            }
        }
        Ok(Some(Stream::over(stream)))
    }
}

/// The library has no name of its own for this.
fn is_version_1(error: &Error) -> bool {
    format!("{error:?}").contains("UnsupportedCertVersion")
}

impl Identity {
    fn explain(&self, error: &std::io::Error) -> anyhow::Error {
        use PeerIncompatible::{
            NoCipherSuitesInCommon, NoSignatureSchemesInCommon, SupportedVersionsExtensionRequired, Tls12NotOffered,
        };
        let cause = match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(Error::PeerIncompatible(NoCipherSuitesInCommon | NoSignatureSchemesInCommon)) if !self.is_rsa => {
                "the client offers nothing that fits the certificate's key type, which is EC; a device with only RSA suites needs an RSA key"
            }
            Some(Error::PeerIncompatible(NoCipherSuitesInCommon | NoSignatureSchemesInCommon)) => {
                "the client offers no suite with ECDHE and AES-GCM or ChaCha20 that fits the certificate's key type, which is RSA"
            }
            Some(Error::PeerIncompatible(Tls12NotOffered | SupportedVersionsExtensionRequired)) => {
                "the client speaks neither TLS 1.2 nor 1.3"
            }
            Some(Error::InvalidMessage(_)) => "the client does not speak TLS",
            Some(Error::NoCertificatesPresented) => {
                "the client has no certificate, and `tls.require_client_certificate` is set"
            }
            Some(error) if is_version_1(error) => VERSION_1,
            Some(Error::InvalidCertificate(_)) => "the client's certificate is not accepted",
            Some(Error::AlertReceived(_)) => "the client gave up; it may not trust the certificate or its name",
            _ => "the connection ended",
        };
        anyhow!("the TLS handshake failed: {cause} ({error})")
    }
}
