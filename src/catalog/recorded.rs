//! This replica's copy of the last good revisions in the store, and the changes that pass between the two.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    location::{Location, SkillId},
    revision::Revision,
};
use crate::store::revisions::LastGood;

/// A revision to record as its skill's last good one.
pub struct RevisionUpdate {
    pub id: SkillId,
    /// Identifies the directory that is mounted at the skill's root.
    pub volume: String,
    pub revision: Revision,
}

/// What one exchange with the store achieved.
pub struct SyncReport {
    /// The revision that was recorded for each of these skills.
    pub written: Vec<(SkillId, String)>,
    /// The skills whose rows were deleted.
    pub deleted: BTreeSet<SkillId>,
    /// Every row in the store afterwards, if the exchange read them.
    pub rows: Option<Vec<(SkillId, LastGood)>>,
}

#[derive(Default)]
pub struct RecordedRevisions {
    rows: BTreeMap<SkillId, LastGood>,
    /// The skills whose rows have yet to be deleted from the store.
    to_delete: BTreeSet<SkillId>,
    has_read: bool,
}

impl RecordedRevisions {
    /// Whether the store has been read. Until it has, a missing row means nothing.
    pub fn has_read(&self) -> bool {
        self.has_read
    }

    pub fn get(&self, id: &SkillId) -> Option<&LastGood> {
        self.rows.get(id)
    }

    pub fn rows(&self) -> impl Iterator<Item = (&SkillId, &LastGood)> {
        self.rows.iter()
    }

    pub fn of_source(&self, source: &Location) -> impl Iterator<Item = (&SkillId, &LastGood)> {
        self.rows.range(SkillId::whole(source.clone())..).take_while(move |(id, _)| id.source == *source)
    }

    pub fn to_delete(&self) -> &BTreeSet<SkillId> {
        &self.to_delete
    }

    /// Has the skill's row deleted from the store, so that no replica brings the skill back.
    pub fn forget(&mut self, id: SkillId) {
        self.rows.remove(&id);
        self.to_delete.insert(id);
    }

    pub fn forget_if_known(&mut self, id: &SkillId) {
        if self.rows.contains_key(id) {
            self.forget(id.clone());
        }
    }

    pub fn confirm_deleted(&mut self, deleted: &BTreeSet<SkillId>) {
        self.to_delete.retain(|id| !deleted.contains(id));
    }

    /// Takes in what the store holds, except for the rows that are about to be deleted.
    pub fn replace(&mut self, rows: Vec<(SkillId, LastGood)>) {
        self.rows = rows.into_iter().filter(|(id, _)| !self.to_delete.contains(id)).collect();
        self.has_read = true;
    }
}
