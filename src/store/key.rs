//! Idempotency keys, as calls claim them and as they are stored.

use std::time::Duration;

/// The lifetime of a key that never expires. It is about 30,000 years, so that sums of times cannot overflow.
pub const FOR_GOOD: Duration = Duration::from_millis(1_000_000_000_000_000);

/// A key in its scope, and what was sent under it. Both are HMACs.
#[derive(Debug, Clone)]
pub struct Key {
    pub id: String,
    pub fingerprint: String,
}

/// The key that binds all the calls of a turn.
pub struct TurnKey {
    pub key: Key,
    /// An HMAC of the project and the end user, the only ones who may post the turn again.
    pub principal: String,
}

/// A key that comes from a call's arguments: a business key, or the key of a write whose client can send none.
pub struct DerivedKey {
    pub key: Key,
    /// How long a call that took effect holds it.
    pub lifetime: Duration,
    /// The call that this one repeats on purpose. If that call holds the key and has ended, this one takes it over.
    pub replaces: Option<String>,
}

/// A key that an upstream has as it was sent, and for whom it was sent.
pub struct PlainKey {
    pub key: Key,
    pub project: String,
    pub on_behalf_of: Option<String>,
}

#[derive(Clone)]
pub struct KeyRow {
    pub fingerprint: String,
    /// The call that holds the key. A turn's own key has none.
    pub invocation_id: Option<String>,
    /// Set for a turn's own key.
    pub principal: Option<String>,
    /// Set for a derived key whose call has ended and is not in doubt.
    pub ended_ago: Option<Duration>,
}

impl KeyRow {
    /// A business key that a migration restored from its record has no fingerprint, so no call can be told to match it.
    pub fn is_restored(&self) -> bool {
        self.fingerprint.is_empty()
    }
}

impl DerivedKey {
    /// Whether a claim would take the key from its holder.
    pub fn can_take(&self, row: &KeyRow) -> bool {
        row.ended_ago.is_some_and(|ago| ago >= self.lifetime || row.invocation_id == self.replaces)
    }
}
