//! Decides when a prepared revision replaces its skill's last good one. A pipeline has to link to its steps, the gate
//! has to agree, and a new name has to be free.

use std::{collections::HashMap, sync::Arc};

use futures_util::future::BoxFuture;

use super::{
    links::{Linker, StepTarget},
    names::NameTable,
    recorded::RecordedRevisions,
    skill_state::{Latest, Promotion, SkillState},
    source::Sources,
    switchboard::Switchboard,
    view::Catalog,
};
use crate::{
    config::Config,
    skill::{Diagnostic, Skill, tool_name},
};

/// Judges a new revision by how it behaves, before it may serve.
pub trait Gate: Send + Sync {
    /// An error among the findings holds `new` back. `old` is the revision that it would replace.
    fn review(&self, live: Arc<Catalog>, old: Option<Arc<Skill>>, new: Arc<Skill>) -> BoxFuture<'_, Vec<Diagnostic>>;
}

/// Promotes every candidate that has passed its checks, and marks those that the gate has to see. Until the loader
/// `is_ready`, a skill with no earlier revision skips the gate.
pub fn promote(
    sources: &mut Sources,
    names: &NameTable,
    recorded: &RecordedRevisions,
    switchboard: &Switchboard,
    config: &Config,
    is_ready: bool,
) {
    let gate = &config.gate;
    // One pipeline may be waiting for another, so this goes on until nothing more is promoted.
    loop {
        let has_pipelines =
            sources.skills().filter_map(|(_, it)| it.unchecked_candidate()).any(|new| new.skill.pipeline().is_some());
        let [everyones, newest] = [true, false].map(|follows_pins| match has_pipelines {
            true => step_targets(sources, names, |step| switchboard.step_target(step, follows_pins)),
            false => HashMap::new(),
        });
        let is_loading = sources.skills().any(|(source, skill)| source.is_loading() && skill.last_good.is_none());
        for skill in sources.skills_mut() {
            let Some(new) = skill.unchecked_candidate() else { continue };
            let gate_may_hold = new.skill.cases_file().is_some() || gate.hold_breaking || gate.hold_regressions;
            let replaces_recorded = recorded.get(&skill.id).is_some_and(|row| !new.is_recorded_as(row));
            // Only excepted callers get a new revision of a pinned pipeline, and they get the newest steps too.
            let targets = if switchboard.is_pinned(&new.skill) { &newest } else { &everyones };
            // Each candidate gets its own linker, because what a linker caches depends on which pipeline is new.
            skill.promotion = match Linker::new(targets, is_loading, config.limits.call_depth).link(&new.skill) {
                Err(errors) => Promotion::Unlinked(errors),
                Ok(_) if !gate.enabled => Promotion::Allowed,
                // After a start, the revision that it would replace has to come back from the store first.
                Ok(_) if gate_may_hold && replaces_recorded && skill.may_restore() => Promotion::Undecided,
                Ok(_) if skill.last_good.is_some() || is_ready => Promotion::AwaitingGate,
                Ok(_) => Promotion::Allowed,
            };
        }
        if !promote_allowed(sources, names, recorded) || !has_pipelines {
            return;
        }
    }
}

/// Returns whether any candidate was promoted. A skill that was renamed to a taken name keeps its old revision.
fn promote_allowed(sources: &mut Sources, names: &NameTable, recorded: &RecordedRevisions) -> bool {
    let is_allowed = |skill: &&SkillState| {
        skill.candidate().is_some() && skill.may_promote() && names.rival(skill, sources, recorded).is_none()
    };
    let ids: Vec<_> = sources.skills().map(|(_, skill)| skill).filter(is_allowed).map(|it| it.id.clone()).collect();
    for id in &ids {
        sources.skill_mut(id).into_iter().for_each(SkillState::promote);
    }
    !ids.is_empty()
}

/// What a pipeline's step would find under each tool name.
fn step_targets(
    sources: &Sources,
    names: &NameTable,
    switched: impl Fn(&SkillState) -> Option<StepTarget>,
) -> HashMap<String, StepTarget> {
    let target = |skill: &SkillState| match skill.last_good.as_ref().filter(|good| good.is_granted()) {
        Some(good) => (good.skill.tool_name.clone(), StepTarget::Serving(good.skill.clone())),
        None if matches!(skill.latest, Latest::Preparing) || skill.is_restoring() || skill.is_under_review() => {
            (tool_name(&skill.name), StepTarget::Preparing)
        }
        None => (tool_name(&skill.name), StepTarget::Unavailable(skill.newest().map(|newest| newest.skill.clone()))),
    };
    // Of several skills with one name the map keeps the last, so the one that serves is sorted last.
    let mut ranked: Vec<_> = sources.skills().map(|(_, skill)| skill).collect();
    ranked.sort_by_key(|skill| (skill.last_good.is_some(), names.is_holder(skill)));
    let as_switched = |skill| switched(skill).map_or_else(|| target(skill), |it| (tool_name(&skill.name), it));
    ranked.into_iter().map(as_switched).collect()
}
