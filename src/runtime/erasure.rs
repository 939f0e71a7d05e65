//! Removes what the runtime keeps for one end user: sessions with MCP servers, and local servers' data directories.

use std::fs;

use super::{Runtime, dirs};
use crate::store::erasure::EndUser;

/// The file among the data directories that holds the time of the last erasure which was applied to them. Applying one
/// again would delete what its user has stored since. It is there because replicas may share just those directories.
const LAST_ERASURE_FILE: &str = ".last-erasure";

impl Runtime {
    /// Ends the user's sessions, and deletes the directories that the user has with these callers. This blocks.
    pub fn forget_user(&self, EndUser { project, on_behalf_of }: &EndUser, callers: &[String]) {
        self.mcp.sessions.end_those_of(project, on_behalf_of);
        let owners = callers.iter().map(|caller| dirs::personal_owner(caller, Some(on_behalf_of)));
        self.launcher.dirs.delete_personal_data(project, &Vec::from_iter(owners));
    }

    pub fn last_erasure_ms(&self) -> i64 {
        let text = fs::read_to_string(self.launcher.dirs.data.join(LAST_ERASURE_FILE));
        text.ok().and_then(|text| text.parse().ok()).unwrap_or_default()
    }

    /// This blocks.
    pub fn note_erasures_until(&self, before_ms: i64) {
        let path = self.launcher.dirs.data.join(LAST_ERASURE_FILE);
        let draft = path.with_extension(fastrand::u64(..).to_string());
        let noted = fs::write(&draft, before_ms.max(self.last_erasure_ms()).to_string());
        if let Err(error) = noted.and_then(|()| fs::rename(&draft, path)) {
            tracing::warn!(%error, "cannot note an erasure in the state directory; the next start will repeat it there");
        }
    }
}
