//! Applies the admins' switches to the catalog's entries, and keeps the pinned revisions ready to serve.
//!
//! The mounts are read and their revisions promoted as if there were no switches, so a skill that is enabled or unpinned
//! serves its newest revision at once.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use tokio::time::Instant;

use super::{
    job::{Job, RetryTimer},
    links::StepTarget,
    revision::Revision,
    skill_state::SkillState,
    source::Sources,
    stages::StageRunner,
    view::{CatalogEntry, StagedEntries, Status},
};
use crate::{
    skill::{Diagnostic, Skill, collection_name, tool_name},
    store::switches::{Disablement, PinnedRevision, Switches},
};

/// While a newly pinned revision is brought back, what served before goes on for at most this long. Most take less, so
/// callers see no gap. After that the skill is `preparing`, because its admin wants the other revision stopped.
const HANDOVER: Duration = Duration::from_secs(1);

/// Both maps are by tool name, which is what makes a skill the same for its callers.
#[derive(Default)]
pub struct Switchboard {
    disabled: HashMap<String, Arc<Disablement>>,
    pinned: BTreeMap<String, PinState>,
}

struct PinState {
    pin: Arc<PinnedRevision>,
    /// It is `None` until the revision has been loaded and prepared on this replica.
    revision: Option<Revision>,
    restore: Option<Job<anyhow::Result<Revision>>>,
    retry: RetryTimer,
    /// Why the last attempt to restore failed. It stays set during the next attempt.
    error: Option<String>,
    handover: Option<Handover>,
}

struct Handover {
    until: Instant,
    /// The revision that was pinned before. If there was none, the newest one goes on serving.
    earlier: Option<Revision>,
}

impl Switchboard {
    /// Takes in the store's switches. Before the gateway `is_ready` nothing has served, so nothing is handed over.
    pub fn replace(&mut self, switches: &Switches, is_ready: bool) {
        self.disabled = switches.disabled.iter().map(|it| (tool_name(&it.name), Arc::new(it.clone()))).collect();
        let mut before = std::mem::take(&mut self.pinned);
        for pin in &switches.pinned {
            let (tool, pin) = (tool_name(&pin.kept.name), Arc::new(pin.clone()));
            let state = match before.remove(&tool) {
                Some(same) if same.pin.kept == pin.kept => PinState { pin, ..same },
                other => {
                    let has_served = is_ready && other.as_ref().is_none_or(|it| it.revision.is_some());
                    let (until, earlier) = (Instant::now() + HANDOVER, other.and_then(|it| it.revision));
                    let handover = has_served.then_some(Handover { until, earlier });
                    PinState { pin, revision: None, restore: None, retry: RetryTimer::default(), error: None, handover }
                }
            };
            self.pinned.insert(tool, state);
        }
    }

    /// Moves each pinned revision on as far as it can go without waiting. Returns whether any has moved.
    pub fn advance(&mut self, sources: &Sources, runner: &StageRunner) -> bool {
        let waiting = self.pinned.values_mut().filter(|state| state.revision.is_none());
        waiting.fold(false, |changed, state| state.advance(sources, runner) | changed)
    }

    /// Returns whether the operator has granted or withdrawn anything that a pinned revision declares.
    pub fn check_grants(&mut self, runner: &StageRunner) -> bool {
        let revisions = self.pinned.values_mut().filter_map(|state| state.revision.as_mut());
        revisions.fold(false, |changed, revision| runner.check_grants(revision) | changed)
    }

    pub fn reset_retries(&mut self) {
        self.pinned.values_mut().for_each(|state| state.retry = RetryTimer::default());
    }

    /// Whether a first attempt to bring back a pinned revision is under way.
    pub fn is_restoring(&self) -> bool {
        self.pinned.values().any(|state| state.revision.is_none() && state.error.is_none())
    }

    pub fn revisions_in_use(&self) -> impl Iterator<Item = &Arc<Skill>> {
        self.pinned.values().filter_map(PinState::serving).map(|revision| &revision.skill)
    }

    pub fn is_pinned(&self, skill: &Skill) -> bool {
        self.pinned.contains_key(&skill.tool_name)
    }

    /// What a pipeline finds in place of the newest revision of this step, if a switch decides that.
    pub fn step_target(&self, step: &SkillState, follows_pins: bool) -> Option<StepTarget> {
        let tool = tool_name(&step.name);
        let collection = step.id.member.as_ref().and(collection_name(&step.name)).map(tool_name);
        if step.is_disabled() || [&tool].into_iter().chain(&collection).any(|it| self.disabled.contains_key(it)) {
            return Some(StepTarget::Disabled);
        }
        let state = self.pinned.get(&tool).filter(|_| follows_pins)?;
        Some(match (&state.revision, &state.error) {
            (Some(revision), _) => StepTarget::Serving(revision.skill.clone()),
            (None, None) => StepTarget::Preparing,
            (None, Some(_)) => StepTarget::Unavailable(None),
        })
    }

    /// Turns the entries that the mounts give into everyone's, and into those of the callers who are excepted from a pin.
    pub fn apply(&self, entries: Vec<CatalogEntry>) -> (Vec<CatalogEntry>, Vec<StagedEntries>) {
        let mut exceptions: BTreeMap<&String, Vec<&String>> = BTreeMap::new();
        for (tool, state) in &self.pinned {
            state.pin.except.iter().for_each(|caller| exceptions.entry(caller).or_default().push(tool));
        }
        // The callers who are excepted from the same pins share one catalog.
        let mut audiences: BTreeMap<Vec<&String>, Vec<String>> = BTreeMap::new();
        exceptions.into_iter().for_each(|(caller, tools)| audiences.entry(tools).or_default().push(caller.clone()));
        let stage =
            |(tools, callers): (Vec<_>, _)| StagedEntries { callers, entries: self.switched(entries.clone(), &tools) };
        let staged = audiences.into_iter().map(stage).collect();
        (self.switched(entries, &[]), staged)
    }

    /// `excepted` holds the sorted tool names of the pins that do not apply.
    fn switched(&self, mut entries: Vec<CatalogEntry>, excepted: &[&String]) -> Vec<CatalogEntry> {
        for (tool, state) in &self.pinned {
            // Of several skills with one name, the pin takes the place of the one that serves.
            let named = (0..entries.len()).filter(|at| entries[*at].tool_name == *tool);
            let position = named.min_by_key(|at| entries[*at].serving.is_none()).unwrap_or_else(|| {
                let mut entry = state.entry_without_source();
                // The members of a collection that its manifest disables are not listed, and one entry stands for all.
                if entries.iter().any(|it| it.status == Status::Disabled && entry.collection() == Some(&it.name)) {
                    (entry.status, entry.diagnostics) = (Status::Disabled, Vec::new());
                }
                entries.push(entry);
                entries.len() - 1
            });
            let entry = &mut entries[position];
            entry.switches.pinned = Some(state.pin.clone());
            entry.switches.newest_revision = entry.serving.as_ref().map(|skill| skill.revision.clone());
            if entry.status != Status::Disabled && excepted.binary_search(&tool).is_err() {
                state.serve_in(entry);
            }
        }
        for entry in entries.iter_mut().filter(|_| !self.disabled.is_empty()) {
            let of_collection = || self.disabled.get(&tool_name(entry.collection()?));
            let Some(disablement) = self.disabled.get(&entry.tool_name).or_else(of_collection) else { continue };
            let (serving, switches) = (entry.serving.take(), &mut entry.switches);
            if switches.pinned.is_none() {
                switches.newest_revision = serving.as_ref().map(|skill| skill.revision.clone());
            }
            (entry.status, switches.disabled) = (Status::Disabled, Some(disablement.clone()));
            entry.newest = entry.newest.take().or(serving);
        }
        entries
    }
}

impl PinState {
    fn advance(&mut self, sources: &Sources, runner: &StageRunner) -> bool {
        let kept = &self.pin.kept;
        let mut last_good = sources.skills().filter_map(|(_, skill)| skill.last_good.as_ref());
        let at_hand = last_good.find(|good| good.skill.name == kept.name && good.is(&kept.digest, &kept.revision));
        match at_hand.cloned().map(Ok).or_else(|| Job::take_finished(&mut self.restore)) {
            Some(Ok(revision)) if revision.is(&kept.digest, &kept.revision) => {
                (self.revision, self.restore, self.error, self.handover) = (Some(revision), None, None, None);
            }
            Some(failed) => {
                self.error = Some(failed.err().map_or("its definition is gone".into(), |error| format!("{error:#}")));
                self.handover = None;
                self.retry.fail_transiently();
            }
            None => {
                if self.restore.is_none() && !self.retry.is_waiting() {
                    self.restore = Some(runner.restore(kept.clone()));
                }
                return self.handover.take_if(|handover| handover.until <= Instant::now()).is_some();
            }
        }
        true
    }

    fn serving(&self) -> Option<&Revision> {
        self.revision.as_ref().or_else(|| self.handover.as_ref()?.earlier.as_ref())
    }

    /// The newest revision never stands in for a pinned one that cannot serve, since it may be what was rolled back.
    fn serve_in(&self, entry: &mut CatalogEntry) {
        if self.handover.as_ref().is_none_or(|handover| handover.earlier.is_some()) {
            entry.serving = self.serving().filter(|it| it.is_granted()).map(|revision| revision.skill.clone());
        }
        let not_restored = self.error.iter().map(|error| {
            Diagnostic::error("not-restored", format!("the pinned revision cannot be restored: {error}"))
                .hint("pin another revision, or unpin the skill")
        });
        let objections = self.revision.iter().flat_map(Revision::objections).cloned();
        let news: Vec<_> = not_restored.chain(objections).filter(|it| !entry.diagnostics.contains(it)).collect();
        entry.diagnostics.splice(..0, news);
        entry.diagnostics.sort_by_key(|diagnostic| !diagnostic.is_error());
        entry.status = match (&self.revision, &self.error, &entry.serving) {
            (None, None, _) => Status::Preparing,
            (.., Some(_)) => Status::Pinned,
            (.., None) => Status::Unavailable,
        };
    }

    fn entry_without_source(&self) -> CatalogEntry {
        let kept = &self.pin.kept;
        let warning = Diagnostic::warning("not-on-mount", "the skill is on no mount, and has only its pinned revision");
        CatalogEntry {
            diagnostics: vec![warning.hint("unpin it to remove it")],
            ..CatalogEntry::without_source(&kept.name, Some(kept.member.clone()).filter(|member| !member.is_empty()))
        }
    }
}
