//! A provider of cryptography for rustls that runs on any CPU.
//!
//! Every primitive is RustCrypto's, and these modules only fit them to rustls's traits. It serves a client with no
//! certificate of its own, so it never signs, and its only secrets are those of one connection.

mod exchange;
mod hashes;
mod records;
mod signatures;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use aes_gcm::{Aes128Gcm, Aes256Gcm};
use chacha20poly1305::ChaCha20Poly1305;
use rustls::crypto::{
    CipherSuiteCommon, CryptoProvider, GetRandomFailed, KeyExchangeAlgorithm, KeyProvider, SecureRandom,
};
use rustls::pki_types::PrivateKeyDer;
use rustls::sign::SigningKey;
use rustls::{CipherSuite, Error, SupportedCipherSuite, Tls12CipherSuite, Tls13CipherSuite};

use self::hashes::{SHA256, SHA384};
use self::records::Cipher;
use self::signatures::{ECDSA_SCHEMES, RSA_SCHEMES};

pub fn provider() -> CryptoProvider {
    CryptoProvider {
        cipher_suites: SUITES.to_vec(),
        kx_groups: exchange::GROUPS.to_vec(),
        signature_verification_algorithms: signatures::ALGORITHMS,
        secure_random: &SystemRandom,
        key_provider: &NoKeys,
    }
}

/// How many full records an AES-GCM key may encrypt, by section 5.5 of RFC 8446.
const GCM_RECORDS: u64 = 1 << 24;
const CHACHA: Cipher<ChaCha20Poly1305> = Cipher::new(0, u64::MAX);
const AES_128: Cipher<Aes128Gcm> = Cipher::new(8, GCM_RECORDS);
const AES_256: Cipher<Aes256Gcm> = Cipher::new(8, GCM_RECORDS);

macro_rules! common {
    ($suite:ident, $cipher:ident, $hash:ident) => {
        CipherSuiteCommon {
            suite: CipherSuite::$suite,
            hash_provider: &$hash,
            confidentiality_limit: $cipher.most_records,
        }
    };
}

macro_rules! tls13 {
    ($suite:ident, $cipher:ident, $hash:ident) => {
        SupportedCipherSuite::Tls13(&Tls13CipherSuite {
            common: common!($suite, $cipher, $hash),
            hkdf_provider: &rustls::crypto::tls13::HkdfUsingHmac(&$hash),
            aead_alg: &$cipher,
            quic: None,
        })
    };
}

macro_rules! tls12 {
    ($suite:ident, $schemes:ident, $cipher:ident, $hash:ident) => {
        SupportedCipherSuite::Tls12(&Tls12CipherSuite {
            common: common!($suite, $cipher, $hash),
            prf_provider: &rustls::crypto::tls12::PrfUsingHmac(&$hash),
            kx: KeyExchangeAlgorithm::ECDHE,
            sign: $schemes,
            aead_alg: &$cipher,
        })
    };
}

/// ChaCha20 comes first, since it is the fastest on a CPU with no instructions for AES.
static SUITES: [SupportedCipherSuite; 9] = [
    tls13!(TLS13_CHACHA20_POLY1305_SHA256, CHACHA, SHA256),
    tls13!(TLS13_AES_128_GCM_SHA256, AES_128, SHA256),
    tls13!(TLS13_AES_256_GCM_SHA384, AES_256, SHA384),
    tls12!(TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256, ECDSA_SCHEMES, CHACHA, SHA256),
    tls12!(TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256, RSA_SCHEMES, CHACHA, SHA256),
    tls12!(TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256, ECDSA_SCHEMES, AES_128, SHA256),
    tls12!(TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256, RSA_SCHEMES, AES_128, SHA256),
    tls12!(TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384, ECDSA_SCHEMES, AES_256, SHA384),
    tls12!(TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384, RSA_SCHEMES, AES_256, SHA384),
];

#[derive(Debug)]
struct SystemRandom;

impl SecureRandom for SystemRandom {
    fn fill(&self, bytes: &mut [u8]) -> Result<(), GetRandomFailed> {
        getrandom::fill(bytes).map_err(|_| GetRandomFailed)
    }
}

#[derive(Debug)]
struct NoKeys;

impl KeyProvider for NoKeys {
    fn load_private_key(&self, _: PrivateKeyDer<'static>) -> Result<Arc<dyn SigningKey>, Error> {
        Err(Error::General("onecopy does not use client certificates".into()))
    }
}
