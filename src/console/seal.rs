//! Encrypts the values that the console hands to a browser, which can send them back but neither read nor alter them.

use std::{sync::Arc, time::Duration};

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use chrono::Utc;

use crate::gateway::Gateway;

/// How long an encrypted value is accepted, and so how long a session or a form lasts.
pub const LIFETIME: Duration = Duration::from_hours(12);

/// The console's key. Every replica derives the same one, so each can decrypt what another has encrypted.
#[derive(Clone)]
pub struct Seal {
    cipher: Arc<LessSafeKey>,
}

impl Seal {
    pub fn new(gateway: &Gateway) -> Self {
        Self::with_secret(&gateway.calls.secret_for("console"))
    }

    pub fn with_secret(secret: &[u8; 32]) -> Self {
        let key = UnboundKey::new(&AES_256_GCM, secret).expect("the key has 256 bits");
        Self { cipher: Arc::new(LessSafeKey::new(key)) }
    }

    /// Encrypts `text` together with its expiry time. The result decrypts only under the same `purpose`.
    pub fn encrypt(&self, purpose: &str, text: &str) -> String {
        let (mut nonce, expires) = ([0; NONCE_LEN], (Utc::now() + LIFETIME).timestamp());
        getrandom::fill(&mut nonce).expect("the system has random numbers");
        let mut sealed = format!("{expires} {text}").into_bytes();
        let outcome =
            self.cipher.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(purpose), &mut sealed);
        outcome.expect("the text fits in a request");
        BASE64.encode([&nonce[..], &sealed].concat())
    }

    /// Returns `None` if the value was altered, has expired or was encrypted for another purpose.
    pub fn decrypt(&self, purpose: &str, sealed: &str) -> Option<String> {
        let mut bytes = BASE64.decode(sealed).ok()?;
        let (nonce, sealed) = bytes.split_first_chunk_mut()?;
        let plain = self.cipher.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(purpose), sealed).ok()?;
        let (expires, text) = str::from_utf8(plain).ok()?.split_once(' ')?;
        (Utc::now().timestamp() < expires.parse().ok()?).then(|| text.into())
    }
}
