//! The OAuth tokens that one call must keep out of its children's records.

use std::sync::{Arc, Mutex};

/// Its clones share the tokens, so that a child can mask one that its parent got after the first child had started.
#[derive(Clone)]
pub struct UsedTokens(Option<Arc<Mutex<Vec<String>>>>);

impl UsedTokens {
    /// A call with no secret from `oauth` pays nothing for this.
    pub fn new(has_oauth: bool) -> Self {
        Self(has_oauth.then(Arc::default))
    }

    pub fn add(&self, tokens: &[String]) {
        self.0.iter().for_each(|used| used.lock().unwrap().extend_from_slice(tokens));
    }

    pub fn to_vec(&self) -> Vec<String> {
        self.0.as_ref().map(|used| used.lock().unwrap().clone()).unwrap_or_default()
    }
}
