//! TLS to other servers.

use anyhow::{Context, ensure};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};

pub fn certificates(pem: &str) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let found: Vec<_> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<_, _>>().context("bad PEM")?;
    ensure!(!found.is_empty(), "it holds no certificate in PEM");
    Ok(found)
}

/// Trusts these authorities, or without any those of the system.
pub fn client_config(authorities: &[CertificateDer<'static>]) -> ClientConfig {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match authorities {
        [] => rustls_native_certs::load_native_certs().certs,
        own => own.to_vec(),
    });
    ClientConfig::builder_with_provider(super::provider())
        .with_safe_default_protocol_versions()
        .expect(super::HAS_VERSIONS)
        .with_root_certificates(roots)
        .with_no_client_auth()
}
