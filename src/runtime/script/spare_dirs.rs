//! Keeps the copies of large skills that a run has finished with. The next run copies only the files that the last one
//! touched.

use std::{
    collections::{HashSet, VecDeque},
    sync::Mutex,
};

use super::work_dir::{FileOrigin, WorkDir};
use crate::skill::Skill;

/// A copy of a skill with more files or more bytes than these is kept for the next run.
const SMALL_SKILL_FILES: usize = 100;
const SMALL_SKILL_BYTES: u64 = 1024 * 1024;
/// The most copies that are kept, of all skills together.
const MAX_SPARE_DIRS: usize = 16;

/// A copy serves one project, as the skill's `data_dir` does, because a script could leave marks on its directories.
#[derive(Default)]
pub struct SpareDirs(Mutex<VecDeque<(String, WorkDir)>>);

impl SpareDirs {
    pub fn take(&self, skill: &Skill, project: &str) -> Option<WorkDir> {
        let mut spares = self.0.lock().unwrap();
        let index = spares.iter().position(|(owner, dir)| owner == project && dir.skill.revision == skill.revision)?;
        spares.remove(index).map(|(_, dir)| dir)
    }

    /// Clears a run's files out of its directory and keeps that, or else deletes it. This blocks.
    pub fn offer(&self, mut dir: WorkDir, project: String) {
        let bundled = dir.placed.values().filter(|file| matches!(file.origin, FileOrigin::Bundled));
        let is_large = bundled.clone().count() > SMALL_SKILL_FILES
            || bundled.map(|file| file.stamp.size).sum::<u64>() > SMALL_SKILL_BYTES;
        if is_large && dir.keep_only(|_| true).is_ok() {
            let mut spares = self.0.lock().unwrap();
            spares.push_front((project, dir));
            spares.truncate(MAX_SPARE_DIRS);
        }
    }

    pub fn retain(&self, live_revisions: &HashSet<String>) {
        self.0.lock().unwrap().retain(|(_, dir)| live_revisions.contains(&dir.skill.revision));
    }
}
