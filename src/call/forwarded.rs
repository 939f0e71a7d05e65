//! The key that a skill passes on to its upstream.
//!
//! An upstream sees one client, the gateway, so it would take two callers' `order-1` for one write. A forwarded key is
//! the same for each retry of one write, differs between any two writes, and says nothing about either. It has the form
//! of a UUID, which some services insist on.

use std::collections::HashMap;

use uuid::{Builder, Uuid};

use super::{CallPath, Origin};
use crate::store::{DerivedKey, FOR_GOOD, Key, PlainKey, Store};

#[derive(Clone)]
pub enum Forwarded {
    Opaque(String),
    /// The key as an upstream already has it, from a write that was unsettled when the database was migrated.
    Plain(String),
}

/// The keys of those writes, by their ids.
pub struct PlainlyForwarded(HashMap<String, PlainKey>);

impl PlainlyForwarded {
    pub async fn load(store: &Store) -> anyhow::Result<Self> {
        Ok(Self(store.plainly_forwarded_keys().await?.into_iter().map(|it| (it.key.id.clone(), it)).collect()))
    }

    fn find(&self, key: &Key) -> Option<&PlainKey> {
        self.0.get(&key.id).filter(|plain| plain.key.fingerprint == key.fingerprint)
    }
}

impl Forwarded {
    pub fn as_str(&self) -> &str {
        let (Self::Opaque(key) | Self::Plain(key)) = self;
        key
    }
}

impl CallPath {
    /// `key` already stands for the caller, the skill, the arguments and the position in a turn.
    pub(super) fn forward_sent(&self, origin: &Origin, key: &Key, as_sent: impl FnOnce() -> String) -> Forwarded {
        let is_theirs = |it: &PlainKey| *it.project == *origin.caller.project && it.on_behalf_of == origin.on_behalf_of;
        if self.plainly_forwarded.find(key).is_some_and(is_theirs) {
            return Forwarded::Plain(as_sent());
        }
        let principal = self.keys.principal(origin);
        as_uuid(self.keys.digest(|mac| mac.text("forwarded").text(&key.id).text(&key.fingerprint).text(&principal)))
    }

    /// A key that expires serves one write after another, so each gets a random key. The store keeps it for a retry.
    pub(super) fn forward_derived(&self, DerivedKey { key, lifetime, .. }: &DerivedKey) -> Forwarded {
        match *lifetime {
            FOR_GOOD => self.forward_again(key, key.id.clone()),
            _ => as_uuid(self.keys.digest(|mac| mac.text("forwarded once").text(&Uuid::now_v7().to_string()))),
        }
    }

    /// `forwarded` is the key that an earlier try under this derived key had.
    pub(super) fn forward_again(&self, key: &Key, forwarded: String) -> Forwarded {
        let was_plain = forwarded == key.id && self.plainly_forwarded.find(key).is_some();
        if was_plain { Forwarded::Plain(forwarded) } else { Forwarded::Opaque(forwarded) }
    }

    /// `place` is a step's number with its item, or a nested call's number.
    pub(super) fn forward_to_child(&self, parent: &Forwarded, place: &str, skill: &str) -> Forwarded {
        match parent {
            Forwarded::Plain(key) => Forwarded::Plain(format!("{key}#{place}")),
            Forwarded::Opaque(key) => {
                as_uuid(self.keys.digest(|mac| mac.text("child").text(key).text(place).text(skill)))
            }
        }
    }
}

fn as_uuid(digest: [u8; 32]) -> Forwarded {
    let bytes = *digest.first_chunk().expect("a digest is longer than a UUID");
    Forwarded::Opaque(Builder::from_random_bytes(bytes).into_uuid().to_string())
}
