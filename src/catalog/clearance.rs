//! What a prepared revision must pass among the other skills before it replaces the good one: a pipeline has to
//! link, and the gate has to agree.

use std::{collections::HashMap, sync::Arc};

use futures_util::future::BoxFuture;

use super::{
    ledger::Ledger,
    links::{Linker, Target},
    names::{Names, Sources},
    source::{Clearance, Latest, Source},
    stages::Stages,
    view::Catalog,
};
use crate::skill::{Diagnostic, Skill, tool_name};

/// Judges a revision by what it does.
pub trait Gate: Send + Sync {
    /// An error holds `new` back. `old` is the revision that it would replace.
    fn review(&self, live: Arc<Catalog>, old: Option<Arc<Skill>>, new: Arc<Skill>) -> BoxFuture<'_, Vec<Diagnostic>>;
}

/// Promotes every revision that is clear, and marks those that the gate has to see.
pub fn promote(sources: &mut Sources, names: &Names, ledger: &Ledger, stages: &Stages, is_ready: bool) {
    let gate = &stages.config.gate;
    // One pipeline may be waiting for another, so this goes on until nothing moves.
    loop {
        let has_pipelines = sources.values().filter_map(Source::uncleared).any(|new| new.skill.pipeline().is_some());
        let targets = if has_pipelines { targets(sources, names) } else { HashMap::new() };
        let is_loading = sources.values().any(|source| source.is_capturing() && source.good.is_none());
        for (place, source) in sources.iter_mut() {
            let Some(new) = source.uncleared() else { continue };
            let may_hold = new.skill.cases_file().is_some() || gate.hold_breaking || gate.hold_regressions;
            let replaces_recorded = ledger.last_good(place).is_some_and(|last| last.digest != new.digest);
            // A linker of its own, since what is known of the others depends on which pipeline is new.
            source.clearance = match Linker::new(&targets, is_loading, stages.config.limits.call_depth).link(&new.skill)
            {
                Err(errors) => Clearance::Unlinked(errors),
                Ok(_) if !gate.enabled => Clearance::Clear,
                // After a start, the revision that it would replace has to come back from the store first.
                Ok(_) if may_hold && replaces_recorded && source.may_restore() => Clearance::Undecided,
                Ok(_) if source.good.is_some() || is_ready => Clearance::Due,
                Ok(_) => Clearance::Clear,
            };
        }
        if !names.promote(sources, ledger) || !has_pipelines {
            return;
        }
    }
}

fn targets(sources: &Sources, names: &Names) -> HashMap<String, Target> {
    let target = |source: &Source| match source.good.as_ref().filter(|good| good.is_granted()) {
        Some(good) => (good.skill.tool_name.clone(), Target::Serving(good.skill.clone())),
        None if matches!(source.latest, Latest::Preparing) || source.is_restoring() || source.is_under_review() => {
            (tool_name(&source.name), Target::Preparing)
        }
        None => (tool_name(&source.name), Target::Unavailable(source.newest().map(|newest| newest.skill.clone()))),
    };
    // Of several with one name the last stays, which is the one that serves.
    let mut ranked: Vec<_> = sources.iter().collect();
    ranked.sort_by_key(|(place, source)| (source.good.is_some(), names.is_holder(place, source)));
    ranked.into_iter().map(|(_, source)| target(source)).collect()
}
