//! The end users' credentials that a worker has been given.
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
        // Code may print a token without the scheme in front of it.
        for token in credentials.iter().filter_map(|it| it.rsplit(' ').next()).filter(|it| it.len() >= MIN_BYTES) {
            self.0.retain(|known| known != token);
            self.0.push_back(token.into());
            while self.0.len() > MAX_CREDENTIALS || self.0.iter().map(String::len).sum::<usize>() > MAX_BYTES {
                self.0.pop_front();
            }
        }
    }

    pub fn masked(&self, mut output: String) -> String {
        // Building a mask takes far longer than searching for each token as it is.
        let found = Vec::from_iter(self.0.iter().filter(|token| output.contains(*token)).cloned());
        if !found.is_empty() {
            Mask::new(found).excerpt(&mut output);
        }
        output
    }
}
