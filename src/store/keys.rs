//! The kinds of idempotency key, as calls claim them and as they are stored.
//!
//! A *sent* key comes from the client, a *turn* key binds all the calls of one turn, and a *derived* key is computed
//! from a call's arguments. All three are rows of `idempotency_keys`. The *forwarded* key is the one that a skill
//! passes on to its upstream, and is stored in the call's record.

use std::time::Duration;

use super::{Result, Store};

/// The lifetime of a key that never expires. It is about 30,000 years, so that sums of times cannot overflow.
pub const FOREVER: Duration = Duration::from_millis(1_000_000_000_000_000);

/// An idempotency key in the form in which the database holds it.
#[derive(Debug, Clone)]
pub struct StoredKey {
    /// An HMAC of the key and its scope.
    pub id: String,
    /// An HMAC of what was sent under the key, which tells a retry from another request that reuses the key.
    pub fingerprint: String,
}

/// The key that binds all the calls of a turn.
#[derive(Clone)]
pub struct TurnKey {
    pub key: StoredKey,
    /// An HMAC of the principal, who alone may post the turn again.
    pub principal: String,
}

/// A key that comes from a call's arguments: a business key, or the key of a write whose client can send none.
pub struct StoredDerivedKey {
    pub key: StoredKey,
    /// How long a call that took effect holds the key.
    pub lifetime: Duration,
    /// The call that this one repeats on purpose. If that call holds the key and has ended, this one takes it over.
    pub replaces: Option<String>,
}

/// A key that reached an upstream exactly as its client sent it, with the project and the end user that it was sent
/// for.
pub struct PlainlyForwardedKey {
    pub key: StoredKey,
    pub project: String,
    pub on_behalf_of: Option<String>,
}

/// What a lookup finds for a key that is held and has not expired.
#[derive(Clone)]
pub struct KeyRow {
    pub fingerprint: String,
    /// The call that holds the key. A turn's own key has none.
    pub invocation_id: Option<String>,
    /// The [`TurnKey::principal`] of a turn's own key. Other keys have none.
    pub principal: Option<String>,
    /// How long ago the holder ended. Only a derived key has it, and only once its call has ended and is not in doubt.
    pub ended_ago: Option<Duration>,
}

impl KeyRow {
    /// Whether this is a business key that a migration restored from its record. Such a key has no fingerprint, so no
    /// call can be shown to match it.
    pub fn is_restored(&self) -> bool {
        self.fingerprint.is_empty()
    }
}

impl StoredDerivedKey {
    /// Whether a claim would take the key from its holder.
    pub fn can_take(&self, row: &KeyRow) -> bool {
        row.ended_ago.is_some_and(|ago| ago >= self.lifetime || row.invocation_id == self.replaces)
    }
}

impl Store {
    /// The keys of the writes that were unsettled when a migration made forwarded keys opaque. Nothing adds to them.
    pub async fn plainly_forwarded_keys(&self) -> Result<Vec<PlainlyForwardedKey>> {
        let sql = "SELECT key_id, fingerprint, project, on_behalf_of FROM plainly_forwarded_keys";
        let rows: Vec<_> = with_pool!(self, read, |pool| sqlx::query_as(sql).fetch_all(pool).await)?;
        let key = |(id, fingerprint, project, on_behalf_of)| PlainlyForwardedKey {
            key: StoredKey { id, fingerprint },
            project,
            on_behalf_of,
        };
        Ok(rows.into_iter().map(key).collect())
    }
}
