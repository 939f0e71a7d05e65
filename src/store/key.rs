//! An idempotency key, as it is sent and as it is stored.

/// A key in its scope, and what was sent under it. Both are HMACs.
#[derive(Debug, Clone)]
pub struct Key {
    pub id: String,
    pub fingerprint: String,
}

#[derive(Clone)]
pub struct KeyRow {
    pub fingerprint: String,
    /// The call that holds the key. A turn's own key has none.
    pub invocation_id: Option<String>,
}
