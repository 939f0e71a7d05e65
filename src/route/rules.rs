//! The rules that a skill must pass before it can be a candidate. One whose field is absent is skipped.

use crate::skill::{Level, Skill};

#[derive(Default, PartialEq)]
pub struct Rules {
    /// The names of what is known. A skill needs all of its `requires_entities`.
    pub entities: Option<Vec<String>>,
    pub state: Option<String>,
    /// A skill needs any one of them.
    pub tags: Option<Vec<String>>,
    pub max_cost: Option<Level>,
}

impl Rules {
    pub fn admit(&self, skill: &Skill) -> bool {
        let has = |list: &[String], word: &String| list.iter().any(|own| own.to_lowercase() == word.to_lowercase());
        self.entities.iter().all(|known| skill.requires_entities.iter().all(|entity| has(known, entity)))
            && self.state.iter().all(|state| skill.requires_state.is_empty() || has(&skill.requires_state, state))
            && self.tags.iter().all(|tags| tags.is_empty() || tags.iter().any(|tag| has(&skill.tags, tag)))
            && self.max_cost.is_none_or(|ceiling| skill.cost <= ceiling)
    }
}
