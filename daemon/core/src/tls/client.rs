//! TLS to other servers.

use anyhow::{Context, ensure};
use rustls::client::WantsClientCert;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ConfigBuilder, RootCertStore};

pub fn certificates(pem: &str) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let found: Vec<_> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<_, _>>().context("bad PEM")?;
    ensure!(!found.is_empty(), "it holds no certificate in PEM");
    Ok(found)
}

pub fn private_key(pem: &str) -> anyhow::Result<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_slice(pem.as_bytes()).context("it holds no private key in PEM, or one with a passphrase")
}

fn trusting(authorities: &[CertificateDer<'static>]) -> ConfigBuilder<ClientConfig, WantsClientCert> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match authorities {
        [] => rustls_native_certs::load_native_certs().certs,
        own => own.to_vec(),
    });
    ClientConfig::builder_with_provider(super::provider())
        .with_safe_default_protocol_versions()
        .expect(super::HAS_VERSIONS)
        .with_root_certificates(roots)
}

/// Trusts these authorities, or without any those of the system.
pub fn client_config(authorities: &[CertificateDer<'static>]) -> ClientConfig {
    trusting(authorities).with_no_client_auth()
}

/// As [`client_config`], with a certificate and key in PEM to show.
pub fn client_config_with_identity(
    authorities: &[CertificateDer<'static>],
    chain: &str,
    key: &str,
) -> anyhow::Result<ClientConfig> {
    Ok(trusting(authorities).with_client_auth_cert(certificates(chain)?, private_key(key)?)?)
}
