//! The certificates that HTTPS trusts, and the cryptography that it runs on.
//!
//! rustls speaks the protocol and verifies certificates on every CPU. Only the primitives under it differ.

mod portable;

use anyhow::{Result, ensure};
use rustls::crypto::CryptoProvider;
use ureq::tls::{Certificate, RootCerts, TlsConfig};

pub fn config() -> Result<TlsConfig> {
    let found = rustls_native_certs::load_native_certs().certs;
    let roots: Vec<_> = found.iter().map(|der| Certificate::from_der(der).to_owned()).collect();
    ensure!(
        !roots.is_empty(),
        "this system has no trusted certificates; install ca-certificates, or set SSL_CERT_FILE"
    );
    Ok(trusting(&roots, graviola().unwrap_or_else(portable::provider)))
}

fn trusting(roots: &[Certificate<'static>], provider: CryptoProvider) -> TlsConfig {
    TlsConfig::builder()
        .root_certs(RootCerts::new_with_certs(roots))
        .unversioned_rustls_crypto_provider(provider.into())
        .build()
}

// Graviola is preferred for its formally verified arithmetic and its post-quantum key exchange, but it panics on a CPU
// that lacks any of these instructions.

#[cfg(target_arch = "x86_64")]
fn graviola() -> Option<CryptoProvider> {
    use std::arch::is_x86_feature_detected as has;
    let arithmetic = has!("adx") && has!("bmi1") && has!("bmi2") && has!("avx") && has!("avx2");
    (arithmetic && has!("aes") && has!("pclmulqdq")).then(rustls_graviola::default_provider)
}

#[cfg(target_arch = "aarch64")]
fn graviola() -> Option<CryptoProvider> {
    use std::arch::is_aarch64_feature_detected as has;
    (has!("neon") && has!("aes") && has!("pmull") && has!("sha2")).then(rustls_graviola::default_provider)
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn graviola() -> Option<CryptoProvider> {
    None
}
