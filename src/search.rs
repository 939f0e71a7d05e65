//! Lexical search over skills.

use std::sync::Arc;

use crate::skill::Skill;

pub struct Index {}

impl Index {
    pub fn new(skills: impl IntoIterator<Item = Arc<Skill>>) -> Self {
        Self {}
    }

    /// The best matches among the skills that `keep` accepts, best first.
    pub fn search(&self, query: &str, limit: usize, keep: impl Fn(&Skill) -> bool) -> Vec<Arc<Skill>> {
        todo!()
    }
}
