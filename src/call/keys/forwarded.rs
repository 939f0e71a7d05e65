//! The key that a skill passes on to its upstream.
//!
//! An upstream sees one client, the gateway, so it would take two callers' `order-1` for one write. A forwarded key is
//! the same for each retry of one write, differs between any two writes, and says nothing about either. It has the form
//! of a UUID, which some services insist on.

use std::collections::HashMap;

use uuid::Builder;

use crate::store::{PlainlyForwardedKey, Store, StoredKey};

#[derive(Clone)]
pub enum ForwardedKey {
    Opaque(String),
    /// The key exactly as it was sent. Keys were forwarded so before the migration `0006_write_keys.sql`, and a write
    /// that was unsettled at that migration must be retried under the key that its upstream already has.
    Plain(String),
}

impl ForwardedKey {
    pub fn from_digest(digest: [u8; 32]) -> Self {
        let bytes = *digest.first_chunk().expect("a digest is longer than a UUID");
        Self::Opaque(Builder::from_random_bytes(bytes).into_uuid().to_string())
    }

    pub fn as_str(&self) -> &str {
        let (Self::Opaque(key) | Self::Plain(key)) = self;
        key
    }
}

/// The stored keys that must be forwarded as `ForwardedKey::Plain`, by their ids.
pub struct PlainlyForwarded(HashMap<String, PlainlyForwardedKey>);

impl PlainlyForwarded {
    pub async fn load(store: &Store) -> anyhow::Result<Self> {
        Ok(Self(store.plainly_forwarded_keys().await?.into_iter().map(|it| (it.key.id.clone(), it)).collect()))
    }

    pub fn find(&self, key: &StoredKey) -> Option<&PlainlyForwardedKey> {
        self.0.get(&key.id).filter(|plain| plain.key.fingerprint == key.fingerprint)
    }
}
