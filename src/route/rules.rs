//! The rules that a request sets, and that a skill must pass to be a candidate.

use crate::skill::{Level, Skill};

/// A rule whose field is `None` is skipped. Names are compared without regard to case.
#[derive(Default, PartialEq)]
pub struct RouteRules {
    /// The names of the entities that the agent knows. They must include all of a skill's `requires_entities`.
    pub entities: Option<Vec<String>>,
    /// The state of the conversation. It must be one of a skill's `requires_state`, if the skill lists any.
    pub state: Option<String>,
    /// A skill must have at least one of these tags, unless the list is empty.
    pub tags: Option<Vec<String>>,
    pub max_cost: Option<Level>,
}

impl RouteRules {
    /// Whether the skill passes every rule.
    pub fn allows(&self, skill: &Skill) -> bool {
        let has = |list: &[String], word: &String| list.iter().any(|own| own.to_lowercase() == word.to_lowercase());
        self.entities.iter().all(|known| skill.requires_entities.iter().all(|entity| has(known, entity)))
            && self.state.iter().all(|state| skill.requires_state.is_empty() || has(&skill.requires_state, state))
            && self.tags.iter().all(|tags| tags.is_empty() || tags.iter().any(|tag| has(&skill.tags, tag)))
            && self.max_cost.is_none_or(|ceiling| skill.cost <= ceiling)
    }
}
