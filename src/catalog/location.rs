//! How the catalog identifies a root, a source under it, and a skill of that source.

use std::path::PathBuf;

/// A directory that is scanned for sources: a configured one, or a git checkout.
#[derive(Debug, Clone)]
pub struct Root {
    /// Names the root in the store and in messages, and is the same on every replica.
    pub label: String,
    pub path: PathBuf,
    pub is_git: bool,
}

/// A path under one of the roots. A source is identified by its location.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Location {
    /// The root's position among the roots.
    pub root: usize,
    /// The path relative to the root.
    pub path: String,
}

impl Location {
    /// The root's label and the path, as messages and `GET /skills` show them.
    pub fn display(&self, roots: &[Root]) -> String {
        format!("{}/{}", roots[self.root].label, self.path).trim_end_matches('/').to_owned()
    }
}

/// Which of a source's skills is meant. `None` is the skill that the source as a whole stands for.
pub type Member = Option<String>;

/// Identifies a skill through all its revisions. Its name cannot, because an edit may change that, and because
/// several skills may ask for the same one.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SkillId {
    pub source: Location,
    pub member: Member,
}

impl SkillId {
    /// The skill that the source as a whole stands for. It sorts before any other skill of that source.
    pub fn whole(source: Location) -> Self {
        Self { source, member: None }
    }
}
