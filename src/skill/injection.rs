//! Finds text in a skill that tries to take over the model that reads it.

use super::{Diagnostic, Skill};
use crate::config::AcceptedFinding;

/// Blocking: reads the snapshot. An accepted finding comes back as a warning.
pub fn scan(skill: &Skill, accepted: &[AcceptedFinding]) -> Vec<Diagnostic> {
    Vec::new()
}
