//! Takes a JSON Web Token apart and checks its signature.
//!
//! `jsonwebtoken::decode` cannot be used, because it refuses the header of an algorithm that it lacks, such as ES512.

use aws_lc_rs::signature::{ECDSA_P521_SHA512_FIXED, UnparsedPublicKey};
use base64::prelude::*;
use jsonwebtoken::{AlgorithmFamily, DecodingKey};
use serde_json::Value;

use crate::text::clip;

/// A signature algorithm that works with a public key.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Algorithm {
    Library(jsonwebtoken::Algorithm),
    Es512,
}

impl Algorithm {
    /// Reads the `alg` of a token or of a key. `none` and the algorithms with a shared secret give `None`.
    pub fn parse(name: &str) -> Option<Self> {
        let algorithm = match name {
            "ES512" => Self::Es512,
            // This is the newer name for EdDSA on the only curve that the library has.
            "Ed25519" => Self::Library(jsonwebtoken::Algorithm::EdDSA),
            _ => Self::Library(name.parse().ok()?),
        };
        (algorithm.family() != AlgorithmFamily::Hmac).then_some(algorithm)
    }

    pub fn family(self) -> AlgorithmFamily {
        match self {
            Self::Library(algorithm) => algorithm.family(),
            Self::Es512 => AlgorithmFamily::Ec,
        }
    }
}

/// A token that is well formed. Nothing in it can be trusted until [`Self::is_signed_by`] has said so.
pub struct Token<'a> {
    pub algorithm: Algorithm,
    pub key_id: Option<String>,
    pub claims: Value,
    /// The header and the claims as they were sent, which is what the signature covers.
    message: &'a str,
    signature: &'a str,
}

impl<'a> Token<'a> {
    /// The error completes the sentence "The token is refused: ...".
    pub fn parse(text: &'a str) -> Result<Self, String> {
        const MALFORMED: &str = "it is not a signed JWT";
        let (message, signature) = text.rsplit_once('.').ok_or(MALFORMED)?;
        let (header, claims) = message.split_once('.').ok_or(MALFORMED)?;
        let header = decode_object(header).ok_or(MALFORMED)?;
        let name = header["alg"].as_str().ok_or(MALFORMED)?;
        let algorithm = Algorithm::parse(name).ok_or_else(|| {
            format!("its algorithm is {:?}, and only RSA, ECDSA and EdDSA signatures are accepted", clip(name, 20))
        })?;
        // `crit` lists extensions that a reader must understand, and the gateway knows none.
        if header.get("crit").is_some() {
            return Err("its header has `crit`, and the gateway supports no extension".into());
        }
        let claims = decode_object(claims).ok_or("its claims are not JSON")?;
        Ok(Self { algorithm, key_id: header["kid"].as_str().map(String::from), claims, message, signature })
    }

    pub fn is_signed_by(&self, key: &DecodingKey) -> bool {
        let message = self.message.as_bytes();
        match self.algorithm {
            Algorithm::Library(algorithm) => {
                jsonwebtoken::crypto::verify(self.signature, message, key, algorithm).unwrap_or(false)
            }
            Algorithm::Es512 => match (key.try_get_as_bytes(), BASE64_URL_SAFE_NO_PAD.decode(self.signature)) {
                (Ok(point), Ok(signature)) => {
                    UnparsedPublicKey::new(&ECDSA_P521_SHA512_FIXED, point).verify(message, &signature).is_ok()
                }
                _ => false,
            },
        }
    }
}

fn decode_object(part: &str) -> Option<Value> {
    serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(part).ok()?).ok().filter(Value::is_object)
}

#[cfg(test)]
mod tests {
    use aws_lc_rs::{
        rand::SystemRandom,
        signature::{ECDSA_P521_SHA512_FIXED_SIGNING, EcdsaKeyPair, KeyPair},
    };
    use proptest::prelude::*;

    use super::*;

    fn message(header: &str) -> String {
        [header, r#"{"sub":"7"}"#].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part)).join(".")
    }

    #[test]
    fn a_header_that_asks_for_less_than_a_public_key_signature_is_refused() {
        assert!(Token::parse(&format!("{}.AA", message(r#"{"alg":"RS256"}"#))).is_ok());
        for header in [r#"{"alg":"none"}"#, r#"{"alg":"HS256"}"#, r#"{"alg":"RS256","crit":["b64"]}"#, "{}", "[]"] {
            assert!(Token::parse(&format!("{}.AA", message(header))).is_err(), "{header}");
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_token_with_one_character_changed_is_not_signed(place: prop::sample::Index, other in "[A-Za-z0-9_.=é-]") {
            let pair = EcdsaKeyPair::generate(&ECDSA_P521_SHA512_FIXED_SIGNING).unwrap();
            let key = DecodingKey::from_ec_der(pair.public_key().as_ref());
            let message = message(r#"{"alg":"ES512"}"#);
            let signature = pair.sign(&SystemRandom::new(), message.as_bytes()).unwrap();
            let token = format!("{message}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature));
            let (mut changed, place) = (token.clone(), place.index(token.len()));
            changed.replace_range(place..=place, &other);
            prop_assert_eq!(Token::parse(&changed).is_ok_and(|it| it.is_signed_by(&key)), changed == token);
        }
    }
}
