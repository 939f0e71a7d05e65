//! Decides where a local server's standard error goes.
//!
//! A server does not say which call a line is about. What it prints while one call runs goes into that call's record. What
//! it prints during several calls, or none, goes to the gateway's log, so that no record has another call's output.

use std::collections::HashMap;

use crate::{runtime::capture::Excerpt, trust::Mask};

pub struct ServerLog {
    collection: String,
    mask: Mask,
    limit: u64,
    /// The logs of each call in progress.
    calls: HashMap<u64, Excerpt>,
    /// What belongs to no one call, and has not been written yet.
    unowned: Excerpt,
    /// Set once the server has been given a sensitive argument, which it might print at any later time.
    knows_sensitive: bool,
}

impl ServerLog {
    pub fn new(collection: String, mask: Mask, limit: u64) -> Self {
        Self { collection, mask, limit, calls: HashMap::new(), unowned: excerpt(limit), knows_sensitive: false }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        let is_alone = self.calls.len() == 1;
        self.calls.values_mut().next().filter(|_| is_alone).unwrap_or(&mut self.unowned).push(bytes);
    }

    pub fn call_started(&mut self, id: u64, is_sensitive: bool) {
        self.knows_sensitive |= is_sensitive;
        self.calls.insert(id, excerpt(self.limit));
    }

    pub fn call_ended(&mut self, id: u64) -> String {
        self.calls.remove(&id).map(|mut logs| logs.take_text()).unwrap_or_default()
    }

    pub fn has_unowned(&self) -> bool {
        self.unowned.kept_bytes() > 0
    }

    /// Writes what belongs to no call to the gateway's log, and returns it with the secrets masked.
    pub fn flush(&mut self) -> String {
        let (collection, mut output) = (self.collection.as_str(), self.unowned.take_text());
        self.mask.excerpt(&mut output);
        if self.knows_sensitive && !output.is_empty() {
            output = format!("[{} bytes withheld, since they may hold a sensitive argument]", output.len());
        }
        if !output.trim().is_empty() {
            tracing::info!(collection, output = output.trim_end(), "an MCP server printed");
        }
        output
    }
}

pub fn excerpt(limit: u64) -> Excerpt {
    Excerpt::new(limit, "limits.logs")
}
