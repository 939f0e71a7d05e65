//! Decides where a local server's standard error goes.
//!
//! A server does not say which call a line is about. What it prints while one call runs goes into that call's record. What
//! it prints during several calls, or none, goes to the gateway's log, so that no record has another call's output.
//! So does all that a shared server prints, since it may still be at work on an earlier call of another principal.

use std::collections::{HashMap, HashSet};

use crate::{runtime::capture::Excerpt, trust::Mask};

/// Once the values to mask are larger than this together, the output is withheld instead.
const MAX_MASKED_BYTES: usize = 64 * 1024;

pub struct ServerLog {
    collection: String,
    is_shared: bool,
    /// The secrets, and every sensitive argument so far, since the server may print one at any later time.
    masked: HashSet<String>,
    masked_bytes: usize,
    limit: u64,
    /// The logs of each call in progress.
    calls: HashMap<u64, Excerpt>,
    /// What belongs to no one call, and has not been written yet.
    unowned: Excerpt,
}

impl ServerLog {
    pub fn new(collection: String, is_shared: bool, secrets: HashSet<String>, limit: u64) -> Self {
        Self {
            collection,
            is_shared,
            masked: secrets,
            masked_bytes: 0,
            limit,
            calls: HashMap::new(),
            unowned: Excerpt::of_logs(limit),
        }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        let is_alone = self.calls.len() == 1 && !self.is_shared;
        self.calls.values_mut().next().filter(|_| is_alone).unwrap_or(&mut self.unowned).push(bytes);
    }

    pub fn call_started(&mut self, id: u64, sensitive: Vec<String>) {
        for value in sensitive.into_iter().filter(|value| !self.masked.contains(value)).collect::<Vec<_>>() {
            self.masked_bytes = self.masked_bytes.saturating_add(value.len());
            self.masked.extend((self.masked_bytes <= MAX_MASKED_BYTES).then_some(value));
        }
        self.calls.insert(id, Excerpt::of_logs(self.limit));
    }

    pub fn call_ended(&mut self, id: u64) -> String {
        self.calls.remove(&id).map(|mut logs| self.mask(logs.take_text())).unwrap_or_default()
    }

    pub fn has_unowned(&self) -> bool {
        self.unowned.kept_bytes() > 0
    }

    /// Writes what belongs to no call to the gateway's log, and returns it with the secrets masked.
    pub fn flush(&mut self) -> String {
        let output = self.unowned.take_text();
        let (collection, output) = (self.collection.as_str(), self.mask(output));
        if !output.trim().is_empty() {
            tracing::info!(collection, output = output.trim_end(), "an MCP server printed");
        }
        output
    }

    fn mask(&self, mut output: String) -> String {
        match output.len() {
            0 => {}
            bytes if self.masked_bytes > MAX_MASKED_BYTES => {
                output = format!("[{bytes} bytes withheld, since they may hold a sensitive argument]")
            }
            _ => Mask::new(self.masked.iter().cloned()).excerpt(&mut output),
        }
        output
    }
}
