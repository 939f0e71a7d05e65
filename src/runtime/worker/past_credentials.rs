//! The end users' credentials that a worker may have seen.
//!
//! Code that one call has left running may print during the next, which can be another user's. That call's own mask
//! does not know the earlier credential, so the worker's output is searched for those here.

use std::collections::VecDeque;

use crate::trust::Mask;

const MAX_CREDENTIALS: usize = 1024;
const MAX_BYTES: usize = 1 << 20;
/// A caller chooses its credential, and with a short one could blank ordinary words in other users' logs.
const MIN_BYTES: usize = 8;

/// The latest last. They are in memory for no longer than the worker, which may hold them too.
#[derive(Default)]
pub struct PastCredentials(VecDeque<String>);

impl PastCredentials {
    pub fn remember(&mut self, credentials: &[String]) {
        for credential in credentials.iter().filter(|credential| credential.len() >= MIN_BYTES) {
            self.0.retain(|known| known != credential);
            self.0.push_back(credential.clone());
            while self.0.len() > MAX_CREDENTIALS || self.0.iter().map(String::len).sum::<usize>() > MAX_BYTES {
                self.0.pop_front();
            }
        }
    }

    pub fn masked(&self, mut output: String) -> String {
        // Building a mask takes long. Escaping for a URL or for JSON leaves letters and digits as they are, so only a
        // credential whose longest run of those is there gets one.
        let may_be_there = |credential: &&String| {
            let runs = credential.split(|c: char| !c.is_ascii_alphanumeric());
            !output.is_empty() && runs.max_by_key(|run| run.len()).is_some_and(|run| output.contains(run))
        };
        let found = Vec::from_iter(self.0.iter().filter(may_be_there).cloned());
        if !found.is_empty() {
            Mask::new(found).excerpt(&mut output);
        }
        output
    }
}
