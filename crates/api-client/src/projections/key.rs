//! The keys that a `podCertificate` can ask for, and the two ways of proving to the API server that the node has one.
//!
//! `ring` signs what it can. It makes no RSA keys, has no P-521, and pairs P-384 only with SHA-384.

use keelet_model::Failure;
use p521::{
    ecdsa::signature::{Signer as _, hazmat::PrehashSigner},
    elliptic_curve::{Generate, common::getrandom::SysRng},
    pkcs8::{EncodePrivateKey, EncodePublicKey},
};
use rcgen::{KeyPair, PublicKeyData, SigningKey};
use ring::{digest, rand::SystemRandom, signature::RSA_PSS_SHA256};
use yasna::{Tag, models::ObjectIdentifier};

const SHA256_WITH_RSA: &[u64] = &[1, 2, 840, 113_549, 1, 1, 11];
const ECDSA_WITH_SHA256: &[u64] = &[1, 2, 840, 10_045, 4, 3, 2];
const ECDSA_WITH_SHA384: &[u64] = &[1, 2, 840, 10_045, 4, 3, 3];
const ECDSA_WITH_SHA512: &[u64] = &[1, 2, 840, 10_045, 4, 3, 4];
const ED25519: &[u64] = &[1, 3, 101, 112];

pub(super) struct Key {
    /// The private key.
    pub(super) pkcs8: Vec<u8>,
    /// As a SubjectPublicKeyInfo.
    pub(super) public: Vec<u8>,
    /// The object identifier of its signatures.
    algorithm: &'static [u64],
    signer: Signer,
}

enum Signer {
    Ring(Box<KeyPair>),
    P384(Box<p384::ecdsa::SigningKey>),
    P521(Box<p521::ecdsa::SigningKey>),
}

impl Key {
    /// This blocks.
    pub(super) fn generate(key_type: &str) -> Result<Self, Failure> {
        match key_type {
            "RSA3072" => Self::rsa(3072),
            "RSA4096" => Self::rsa(4096),
            "ECDSAP256" => Self::of_ring(KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256), ECDSA_WITH_SHA256),
            "ECDSAP384" => {
                let key = p384::ecdsa::SigningKey::try_generate().map_err(Failure::failed)?;
                Self::encoded(&key, key.verifying_key(), ECDSA_WITH_SHA384, Signer::P384(Box::new(key.clone())))
            }
            "ECDSAP521" => {
                let key = p521::ecdsa::SigningKey::try_generate().map_err(Failure::failed)?;
                Self::encoded(&key, key.verifying_key(), ECDSA_WITH_SHA512, Signer::P521(Box::new(key.clone())))
            }
            "ED25519" => Self::ed25519(),
            other => Err(Failure::failed(format_args!("podCertificate.keyType: {other:?} is not known"))),
        }
    }

    /// A PKCS #10 request that has no subject and no attributes.
    pub(super) fn stub_request(&self) -> Result<Vec<u8>, Failure> {
        let content = yasna::construct_der(|writer| {
            writer.write_sequence(|fields| {
                fields.next().write_u8(0);
                fields.next().write_sequence(|_| {});
                fields.next().write_der(&self.public);
                fields.next().write_tagged_implicit(Tag::context(0), |attributes| attributes.write_set(|_| {}));
            })
        });
        let signature = self.sign(&content)?;
        Ok(yasna::construct_der(|writer| {
            writer.write_sequence(|fields| {
                fields.next().write_der(&content);
                fields.next().write_sequence(|algorithm| {
                    algorithm.next().write_oid(&ObjectIdentifier::from_slice(self.algorithm));
                    if self.algorithm == SHA256_WITH_RSA {
                        algorithm.next().write_null();
                    }
                });
                fields.next().write_bitvec_bytes(&signature, signature.len() * 8);
            })
        }))
    }

    /// `proofOfPossession`, which is over SHA-256 whatever the curve, and for RSA with PSS.
    pub(super) fn prove(&self, message: &[u8]) -> Result<Vec<u8>, Failure> {
        let hash = digest::digest(&digest::SHA256, message);
        match &self.signer {
            Signer::Ring(_) if self.algorithm == SHA256_WITH_RSA => {
                let key = ring::rsa::KeyPair::from_pkcs8(&self.pkcs8).map_err(Failure::failed)?;
                let mut signature = vec![0; key.public().modulus_len()];
                key.sign(&RSA_PSS_SHA256, &SystemRandom::new(), message, &mut signature).map_err(Failure::failed)?;
                Ok(signature)
            }
            Signer::Ring(_) => self.sign(message),
            Signer::P384(key) => bytes::<p384::ecdsa::DerSignature>(key.sign_prehash(hash.as_ref())),
            // The signer takes no hash under half the curve's size. Leading zeros leave the number as it is.
            Signer::P521(key) => {
                bytes::<p521::ecdsa::DerSignature>(key.sign_prehash(&[&[0; 32], hash.as_ref()].concat()))
            }
        }
    }

    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, Failure> {
        match &self.signer {
            Signer::Ring(key) => key.sign(message).map_err(Failure::failed),
            Signer::P384(key) => bytes::<p384::ecdsa::DerSignature>(key.try_sign(message)),
            Signer::P521(key) => bytes::<p521::ecdsa::DerSignature>(key.try_sign(message)),
        }
    }

    fn rsa(bits: usize) -> Result<Self, Failure> {
        let key = rsa::PrivateKey::new(&mut SysRng, bits).map_err(Failure::failed)?;
        Self::of_ring(KeyPair::try_from(key.to_pkcs8_der().map_err(Failure::failed)?.as_bytes()), SHA256_WITH_RSA)
    }

    /// `ring` would write version 2 of PKCS #8, which OpenSSL 3.0 does not read.
    fn ed25519() -> Result<Self, Failure> {
        let seed: [u8; 32] = ring::rand::generate(&SystemRandom::new()).map_err(Failure::failed)?.expose();
        let pkcs8 = yasna::construct_der(|writer| {
            writer.write_sequence(|fields| {
                fields.next().write_u8(0);
                fields
                    .next()
                    .write_sequence(|algorithm| algorithm.next().write_oid(&ObjectIdentifier::from_slice(ED25519)));
                fields.next().write_bytes(&yasna::construct_der(|key| key.write_bytes(&seed)));
            })
        });
        Self::of_ring(KeyPair::try_from(pkcs8), ED25519)
    }

    fn of_ring(key: Result<KeyPair, rcgen::Error>, algorithm: &'static [u64]) -> Result<Self, Failure> {
        let key = key.map_err(Failure::failed)?;
        let (pkcs8, public) = (key.serialize_der(), key.subject_public_key_info());
        Ok(Self { pkcs8, public, algorithm, signer: Signer::Ring(Box::new(key)) })
    }

    fn encoded(
        private: &impl EncodePrivateKey,
        public: &impl EncodePublicKey,
        algorithm: &'static [u64],
        signer: Signer,
    ) -> Result<Self, Failure> {
        let pkcs8 = private.to_pkcs8_der().map_err(Failure::failed)?.as_bytes().to_vec();
        Ok(Self { pkcs8, public: public.to_public_key_der().map_err(Failure::failed)?.into_vec(), algorithm, signer })
    }
}

fn bytes<S: AsRef<[u8]>>(signature: Result<S, p521::ecdsa::Error>) -> Result<Vec<u8>, Failure> {
    signature.map(|signature| signature.as_ref().to_vec()).map_err(Failure::failed)
}
