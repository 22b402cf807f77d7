//! TLS, with rustls.

mod client;
mod server;

pub use client::{certificates, client_config, client_config_with_identity, private_key};
pub use server::TlsConfig;
pub(crate) use server::{Identity, Tls};

use rustls::crypto::{CryptoProvider, aws_lc_rs};
use std::sync::Arc;

const HAS_VERSIONS: &str = "the provider has TLS 1.2 and 1.3";

fn provider() -> Arc<CryptoProvider> {
    Arc::new(aws_lc_rs::default_provider())
}
