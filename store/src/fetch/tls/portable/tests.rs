//! The provider against certificates from OpenSSL, and against Graviola, which shares none of its code.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::ServerCertVerifier;
use rustls::crypto::CryptoProvider;
use rustls::crypto::cipher::{
    AeadKey, InboundOpaqueMessage, OutboundPlainMessage, Tls12AeadAlgorithm, Tls13AeadAlgorithm,
};
use rustls::pki_types::{PrivateKeyDer, UnixTime};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{CertificateError, ContentType, Error, PeerMisbehaved, ProtocolVersion, RootCertStore};
use rustls::{ServerConfig, ServerConnection, SignatureAlgorithm, StreamOwned};
use ureq::tls::Certificate;

use super::super::{graviola, trusting};
use super::{AES_256, CHACHA, provider};

fn read(name: &str) -> Vec<u8> {
    fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("src/fetch/tls/portable/certificates").join(name)).unwrap()
}

/// Verifies what a server presents as `host`, when only `trusted` is trusted.
fn verify(presented: &[u8], host: &str, trusted: &[u8]) -> Result<(), Error> {
    let mut roots = RootCertStore::empty();
    roots.add(trusted.into()).unwrap();
    let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), provider().into()).build().unwrap();
    verifier.verify_server_cert(&presented.into(), &[], &host.try_into().unwrap(), &[], UnixTime::now()).map(drop)
}

const BAD_SIGNATURE: Result<(), Error> = Err(Error::InvalidCertificate(CertificateError::BadSignature));

#[test]
fn every_kind_of_signature_is_verified() {
    for kind in ["p256", "p384", "rsa", "rsa-pss"] {
        for hash in ["sha256", "sha384", "sha512"] {
            let genuine = read(&format!("{kind}-{hash}.der"));
            assert_eq!(verify(&genuine, "127.0.0.1", &genuine), Ok(()), "{kind} {hash}");

            let mut renamed = genuine.clone();
            renamed[genuine.windows(4).position(|bytes| bytes == [127, 0, 0, 1]).unwrap() + 3] = 2;
            assert_eq!(verify(&renamed, "127.0.0.2", &genuine), BAD_SIGNATURE, "{kind} {hash}");
        }
    }
}

#[test]
fn an_rsa_key_has_2048_to_8192_bits() {
    for (key, wanted) in [("rsa2040", BAD_SIGNATURE), ("rsa", Ok(())), ("rsa8192", Ok(())), ("rsa8200", BAD_SIGNATURE)]
    {
        let certificate = read(&format!("{key}-sha256.der"));
        assert_eq!(verify(&certificate, "127.0.0.1", &certificate), wanted, "{key}");
    }
}

#[test]
fn key_shares_are_fresh_and_must_be_whole_points_of_the_curve() {
    for group in provider().kx_groups {
        let share = group.start().unwrap().pub_key().to_vec();
        assert_ne!(share, group.start().unwrap().pub_key());
        let mut off_curve = share.clone();
        *off_curve.last_mut().unwrap() ^= 1;
        let compressed = [&[2], &share[1..=share.len() / 2]].concat();
        for bad in [&off_curve[..], &compressed, &[0], &[]] {
            assert_eq!(group.start().unwrap().complete(bad).err(), Some(PeerMisbehaved::InvalidKeyShare.into()));
        }
    }
}

#[test]
fn a_record_that_is_changed_cut_or_replayed_is_refused() {
    let (key, iv) = (|| AeadKey::from([7; 32]), [9; 12]);
    let tls13 =
        |cipher: &dyn Tls13AeadAlgorithm| (cipher.encrypter(key(), iv.into()), cipher.decrypter(key(), iv.into()));
    let tls12 = |cipher: &dyn Tls12AeadAlgorithm| {
        let (fixed, extra) = iv.split_at(cipher.key_block_shape().fixed_iv_len);
        (cipher.encrypter(key(), fixed, extra), cipher.decrypter(key(), fixed))
    };
    let (typ, version) = (ContentType::ApplicationData, ProtocolVersion::TLSv1_2);
    for (mut encrypter, mut decrypter) in [tls13(&CHACHA), tls13(&AES_256), tls12(&CHACHA), tls12(&AES_256)] {
        let mut seal = |content: &[u8], sequence| {
            let message = OutboundPlainMessage { typ, version, payload: content.into() };
            encrypter.encrypt(message, sequence).unwrap().payload.as_ref().to_vec()
        };
        let mut open = |mut record: Vec<u8>, sequence| {
            let message = decrypter.decrypt(InboundOpaqueMessage::new(typ, version, &mut record), sequence)?;
            Ok(message.payload.to_vec())
        };
        let record = seal(b"weights", 5);
        assert_eq!(open(record.clone(), 5), Ok(b"weights".to_vec()));
        assert_eq!(open(record.clone(), 6), Err(Error::DecryptError));
        // A nonce that came twice would encrypt the same content to the same bytes.
        assert_ne!(seal(b"weights", 6)[..7 + 1], record[..7 + 1]);
        for at in 0..record.len() {
            let mut changed = record.clone();
            changed[at] ^= 1;
            assert_eq!(open(changed, 5), Err(Error::DecryptError), "{at}");
            assert_eq!(open(record[..at].to_vec(), 5), Err(Error::DecryptError), "{at}");
        }
        assert_eq!(open(seal(&[1; 16385], 7), 7), Err(Error::PeerSentOversizedRecord));
    }
}

/// A body of several records.
fn body() -> Vec<u8> {
    Vec::from_iter(0..251).repeat(200)
}

/// Gets [`body`] from a server on loopback that presents a trusted `certificate` and signs with `key`.
fn get(server: CryptoProvider, certificate: &str, key: &[u8]) -> Result<Vec<u8>, ureq::Error> {
    let certificate = read(&format!("{certificate}-sha256.der"));
    let key = server.key_provider.load_private_key(PrivateKeyDer::try_from(key).unwrap().clone_key()).unwrap();
    let identity = SingleCertAndKey::from(CertifiedKey::new(vec![certificate.clone().into()], key));
    let config = ServerConfig::builder_with_provider(server.into()).with_safe_default_protocol_versions().unwrap();
    let config = Arc::new(config.with_no_client_auth().with_cert_resolver(Arc::new(identity)));
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("https://{}/", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let mut stream = StreamOwned::new(ServerConnection::new(config).unwrap(), listener.accept()?.0);
        for line in BufReader::new(&mut stream).lines() {
            if line?.is_empty() {
                break;
            }
        }
        write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", body().len())?;
        stream.write_all(&body())?;
        stream.flush()
    });
    let tls = trusting(&[Certificate::from_der(&certificate).to_owned()], provider());
    let client =
        ureq::Agent::config_builder().tls_config(tls).proxy(None).timeout_global(Some(Duration::from_secs(60)));
    client.build().new_agent().get(url).call()?.body_mut().read_to_vec()
}

/// `None` on a CPU where Graviola cannot run. `tests/old-cpus` covers those, with OpenSSL as the server.
fn peer() -> Option<CryptoProvider> {
    graviola().or_else(|| {
        eprintln!("skipped: this CPU cannot run Graviola, which is the test's server");
        None
    })
}

#[test]
fn every_suite_and_group_agrees_with_graviola() {
    let Some(peer) = peer() else { return };
    let ours = provider();
    for (suite, group) in ours.cipher_suites.iter().zip(ours.kx_groups.iter().cycle()) {
        let mut server = peer.clone();
        server.cipher_suites.retain(|other| other.suite() == suite.suite());
        server.kx_groups.retain(|other| other.name() == group.name());
        for (key, kind) in
            [("p256", SignatureAlgorithm::ECDSA), ("p384", SignatureAlgorithm::ECDSA), ("rsa", SignatureAlgorithm::RSA)]
        {
            if suite.usable_for_signature_algorithm(kind) {
                let got = get(server.clone(), key, &read(&format!("{key}.key")));
                assert!(got.unwrap_or_else(|error| panic!("{suite:?} {key}: {error}")) == body(), "{suite:?} {key}");
            }
        }
    }
}

#[test]
fn a_server_without_its_certificates_key_is_refused() {
    let Some(peer) = peer() else { return };
    for version in rustls::ALL_VERSIONS {
        let mut server = peer.clone();
        server.cipher_suites.retain(|suite| suite.version() == *version);
        let error = get(server, "p256", &read("other.key")).unwrap_err().to_string();
        assert!(error.contains("BadSignature"), "{version:?}: {error}");
    }
}
