//! Encrypts and decrypts records.
//!
//! | Version | A record's payload | Defined in |
//! |---|---|---|
//! | TLS 1.3 | The encrypted content and its type, then the tag | RFC 8446, section 5.2 |
//! | TLS 1.2 | With AES-GCM, the nonce's last 8 bytes. Then the encrypted content, and the tag | RFC 5288 and RFC 7905 |

use std::marker::PhantomData;

use aes_gcm::aead::consts::{U12, U16};
use aes_gcm::aead::{AeadInOut, KeyInit};
use rustls::crypto::cipher::{
    AeadKey, InboundOpaqueMessage, InboundPlainMessage, Iv, KeyBlockShape, MessageDecrypter, MessageEncrypter,
    NONCE_LEN, Nonce, OutboundOpaqueMessage, OutboundPlainMessage, PrefixedPayload, Tls12AeadAlgorithm,
    Tls13AeadAlgorithm, UnsupportedOperationError, make_tls12_aad, make_tls13_aad,
};
use rustls::{ConnectionTrafficSecrets, ContentType, Error, ProtocolVersion};

const TAG_LEN: usize = 16;
const MOST_CONTENT: usize = 1 << 14;

pub trait Aead: AeadInOut<NonceSize = U12, TagSize = U16> + KeyInit + Send + Sync + 'static {}

impl<A: AeadInOut<NonceSize = U12, TagSize = U16> + KeyInit + Send + Sync + 'static> Aead for A {}

pub struct Cipher<A> {
    /// How many bytes of its nonce a TLS 1.2 record carries.
    explicit: usize,
    pub most_records: u64,
    aead: PhantomData<A>,
}

impl<A> Cipher<A> {
    pub const fn new(explicit: usize, most_records: u64) -> Self {
        Self { explicit, most_records, aead: PhantomData }
    }
}

/// The keys for one direction of a connection.
struct Keys<A> {
    aead: A,
    iv: Iv,
}

impl<A: Aead> Keys<A> {
    fn new(key: &AeadKey, iv: Iv) -> Self {
        Self { aead: A::new_from_slice(key.as_ref()).expect("rustls derives a key of the length that it is told"), iv }
    }

    /// Encrypts `payload` from `start` on, and appends the tag.
    fn seal(&self, nonce: Nonce, aad: &[u8], payload: &mut PrefixedPayload, start: usize) -> Result<(), Error> {
        let tag = self.aead.encrypt_inout_detached(&nonce.0.into(), aad, (&mut payload.as_mut()[start..]).into());
        payload.extend_from_slice(&tag.map_err(|_| Error::EncryptError)?);
        Ok(())
    }

    /// Checks the tag at the end of `sealed`, and decrypts what is before it.
    fn open(&self, nonce: Nonce, aad: &[u8], sealed: &mut [u8]) -> Result<(), Error> {
        let (text, tag) = sealed.split_last_chunk_mut::<TAG_LEN>().ok_or(Error::DecryptError)?;
        self.aead
            .decrypt_inout_detached(&nonce.0.into(), aad, text.into(), &(*tag).into())
            .map_err(|_| Error::DecryptError)
    }
}

impl<A: Aead> Tls13AeadAlgorithm for Cipher<A> {
    fn encrypter(&self, key: AeadKey, iv: Iv) -> Box<dyn MessageEncrypter> {
        Box::new(Tls13(Keys::<A>::new(&key, iv)))
    }

    fn decrypter(&self, key: AeadKey, iv: Iv) -> Box<dyn MessageDecrypter> {
        Box::new(Tls13(Keys::<A>::new(&key, iv)))
    }

    fn key_len(&self) -> usize {
        A::key_size()
    }

    fn extract_keys(&self, _: AeadKey, _: Iv) -> Result<ConnectionTrafficSecrets, UnsupportedOperationError> {
        Err(UnsupportedOperationError)
    }
}

struct Tls13<A>(Keys<A>);

impl<A: Aead> MessageEncrypter for Tls13<A> {
    fn encrypt(&mut self, message: OutboundPlainMessage<'_>, sequence: u64) -> Result<OutboundOpaqueMessage, Error> {
        let length = self.encrypted_payload_len(message.payload.len());
        let mut payload = PrefixedPayload::with_capacity(length);
        payload.extend_from_chunks(&message.payload);
        payload.extend_from_slice(&[message.typ.into()]);
        self.0.seal(Nonce::new(&self.0.iv, sequence), &make_tls13_aad(length), &mut payload, 0)?;
        // Every encrypted record of TLS 1.3 poses as application data of TLS 1.2.
        Ok(OutboundOpaqueMessage::new(ContentType::ApplicationData, ProtocolVersion::TLSv1_2, payload))
    }

    fn encrypted_payload_len(&self, content: usize) -> usize {
        content + 1 + TAG_LEN
    }
}

impl<A: Aead> MessageDecrypter for Tls13<A> {
    fn decrypt<'a>(
        &mut self,
        mut message: InboundOpaqueMessage<'a>,
        sequence: u64,
    ) -> Result<InboundPlainMessage<'a>, Error> {
        let length = message.payload.len();
        self.0.open(Nonce::new(&self.0.iv, sequence), &make_tls13_aad(length), &mut message.payload)?;
        message.payload.truncate(length - TAG_LEN);
        message.into_tls13_unpadded_message()
    }
}

impl<A: Aead> Tls12AeadAlgorithm for Cipher<A> {
    fn encrypter(&self, key: AeadKey, fixed: &[u8], extra: &[u8]) -> Box<dyn MessageEncrypter> {
        let iv = Iv::copy(&[fixed, extra].concat());
        Box::new(Tls12 { keys: Keys::<A>::new(&key, iv), explicit: self.explicit })
    }

    fn decrypter(&self, key: AeadKey, fixed: &[u8]) -> Box<dyn MessageDecrypter> {
        let mut iv = [0; NONCE_LEN];
        iv[..fixed.len()].copy_from_slice(fixed);
        Box::new(Tls12 { keys: Keys::<A>::new(&key, iv.into()), explicit: self.explicit })
    }

    fn key_block_shape(&self) -> KeyBlockShape {
        KeyBlockShape {
            enc_key_len: A::key_size(),
            fixed_iv_len: NONCE_LEN - self.explicit,
            explicit_nonce_len: self.explicit,
        }
    }

    fn extract_keys(
        &self,
        _: AeadKey,
        _: &[u8],
        _: &[u8],
    ) -> Result<ConnectionTrafficSecrets, UnsupportedOperationError> {
        Err(UnsupportedOperationError)
    }
}

struct Tls12<A> {
    keys: Keys<A>,
    explicit: usize,
}

impl<A: Aead> MessageEncrypter for Tls12<A> {
    fn encrypt(&mut self, message: OutboundPlainMessage<'_>, sequence: u64) -> Result<OutboundOpaqueMessage, Error> {
        let (nonce, length) = (Nonce::new(&self.keys.iv, sequence), message.payload.len());
        let mut payload = PrefixedPayload::with_capacity(self.encrypted_payload_len(length));
        payload.extend_from_slice(&nonce.0[NONCE_LEN - self.explicit..]);
        payload.extend_from_chunks(&message.payload);
        let aad = make_tls12_aad(sequence, message.typ, message.version, length);
        self.keys.seal(nonce, &aad, &mut payload, self.explicit)?;
        Ok(OutboundOpaqueMessage::new(message.typ, message.version, payload))
    }

    fn encrypted_payload_len(&self, content: usize) -> usize {
        self.explicit + content + TAG_LEN
    }
}

impl<A: Aead> MessageDecrypter for Tls12<A> {
    fn decrypt<'a>(
        &mut self,
        mut message: InboundOpaqueMessage<'a>,
        sequence: u64,
    ) -> Result<InboundPlainMessage<'a>, Error> {
        let length = message.payload.len().checked_sub(self.explicit + TAG_LEN).ok_or(Error::DecryptError)?;
        if length > MOST_CONTENT {
            return Err(Error::PeerSentOversizedRecord);
        }
        let aad = make_tls12_aad(sequence, message.typ, message.version, length);
        let (carried, sealed) = message.payload.split_at_mut(self.explicit);
        // With AES-GCM the sender chooses the nonce's last 8 bytes, which replace those that hold the sequence number.
        let mut nonce = Nonce::new(&self.keys.iv, sequence);
        nonce.0[NONCE_LEN - self.explicit..].copy_from_slice(carried);
        self.keys.open(nonce, &aad, sealed)?;
        Ok(message.into_plain_message_range(self.explicit..self.explicit + length))
    }
}
