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

#[derive(Clone, Copy)]
pub(super) enum RouteRule {
    Entities,
    State,
    Tags,
    MaxCost,
}

impl RouteRules {
    /// Whether the skill passes every rule.
    pub fn allows(&self, skill: &Skill) -> bool {
        self.broken_by(skill).next().is_none()
    }

    pub(super) fn broken_by(&self, skill: &Skill) -> impl Iterator<Item = RouteRule> {
        let has = |list: &[String], word: &String| list.iter().any(|own| own.to_lowercase() == word.to_lowercase());
        let passes = move |rule: &RouteRule| match rule {
            RouteRule::Entities => {
                self.entities.iter().all(|known| skill.requires_entities.iter().all(|entity| has(known, entity)))
            }
            RouteRule::State => {
                self.state.iter().all(|state| skill.requires_state.is_empty() || has(&skill.requires_state, state))
            }
            RouteRule::Tags => {
                self.tags.iter().all(|tags| tags.is_empty() || tags.iter().any(|tag| has(&skill.tags, tag)))
            }
            RouteRule::MaxCost => self.max_cost.is_none_or(|ceiling| skill.cost <= ceiling),
        };
        [RouteRule::Entities, RouteRule::State, RouteRule::Tags, RouteRule::MaxCost]
            .into_iter()
            .filter(move |rule| !passes(rule))
    }
}
