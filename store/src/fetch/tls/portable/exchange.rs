//! Ephemeral Diffie-Hellman on P-256, which RFC 8446 requires of every server, and on P-384.

use std::marker::PhantomData;

use p256::NistP256;
use p256::elliptic_curve::ecdh::EphemeralSecret;
use p256::elliptic_curve::sec1::{FromSec1Point, ModulusSize, ToSec1Point};
use p256::elliptic_curve::{CurveArithmetic, Generate, PublicKey};
use p384::NistP384;
use rustls::crypto::{ActiveKeyExchange, SharedSecret, SupportedKxGroup};
use rustls::{Error, NamedGroup, PeerMisbehaved};

pub static GROUPS: [&dyn SupportedKxGroup; 2] =
    [&Group::<NistP256>(NamedGroup::secp256r1, PhantomData), &Group::<NistP384>(NamedGroup::secp384r1, PhantomData)];

/// A curve whose points can be read and written as SEC 1 encodes them.
pub trait Curve:
    CurveArithmetic<AffinePoint: FromSec1Point<Self> + ToSec1Point<Self>, FieldBytesSize: ModulusSize>
{
}

impl Curve for NistP256 {}
impl Curve for NistP384 {}

#[derive(Debug)]
struct Group<C>(NamedGroup, PhantomData<C>);

impl<C: Curve> SupportedKxGroup for Group<C> {
    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, Error> {
        let secret = EphemeralSecret::<C>::try_generate().map_err(|_| Error::FailedToGetRandomBytes)?;
        let share = secret.public_key().to_sec1_point(false).as_bytes().to_vec();
        Ok(Box::new(Exchange { group: self.0, secret, share }))
    }

    fn name(&self) -> NamedGroup {
        self.0
    }
}

struct Exchange<C: Curve> {
    group: NamedGroup,
    secret: EphemeralSecret<C>,
    share: Vec<u8>,
}

impl<C: Curve> ActiveKeyExchange for Exchange<C> {
    fn complete(self: Box<Self>, peer: &[u8]) -> Result<SharedSecret, Error> {
        // TLS allows only uncompressed points, which start as ours does. Parsing refuses one that is off the curve.
        let point = PublicKey::from_sec1_bytes(peer).ok().filter(|_| peer.first() == self.share.first());
        let shared = self.secret.diffie_hellman(&point.ok_or(PeerMisbehaved::InvalidKeyShare)?);
        Ok(shared.raw_secret_bytes().as_slice().into())
    }

    fn pub_key(&self) -> &[u8] {
        &self.share
    }

    fn group(&self) -> NamedGroup {
        self.group
    }
}
