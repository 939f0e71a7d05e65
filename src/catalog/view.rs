//! The immutable catalog that calls and listings read.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    held_definition::HeldDefinition,
    links::{Linker, StepTarget},
    location::Member,
};
use crate::{
    skill::{Diagnostic, Skill, collection_name, manifest, tool_name},
    store::switches::{Disablement, PinnedRevision},
    trust::Caller,
};

/// An immutable view of every skill.
#[derive(Default)]
pub struct Catalog {
    entries: Vec<CatalogEntry>,
    problems: Vec<Problem>,
    /// Positions in `entries`, by name and by tool name.
    positions: HashMap<String, usize>,
    serving: Vec<Arc<Skill>>,
    sensitive_names: BTreeSet<String>,
    /// The catalog of each caller who is excepted from a pinned revision, by the caller's name.
    staged: BTreeMap<String, Arc<Catalog>>,
    /// Whether the gate has made it, to try a revision that does not serve.
    is_trial: bool,
}

/// The entries that some callers get in place of everyone's.
pub(super) struct StagedEntries {
    pub callers: Vec<String>,
    pub entries: Vec<CatalogEntry>,
}

/// One skill as the catalog lists it, whether or not it serves.
#[derive(Clone)]
pub struct CatalogEntry {
    pub name: String,
    pub tool_name: String,
    /// Where the skill's source is: the root's label, and the path below it.
    pub path: String,
    /// Tells apart the entries that share a `path`.
    pub(super) member: Member,
    pub status: Status,
    /// What the skill's author should know, with the errors first.
    pub diagnostics: Vec<Diagnostic>,
    /// The revision that serves, if any does. While a newer one is `Preparing`, the old one still serves.
    pub serving: Option<Arc<Skill>>,
    /// The mount's revision, if it has loaded, whatever keeps it from serving.
    pub newest: Option<Arc<Skill>>,
    pub held: Option<Arc<HeldDefinition>>,
    pub switches: EntrySwitches,
}

/// The switches that admins have set on one skill.
#[derive(Clone, Default, PartialEq, Serialize, ToSchema)]
#[schema(as = Switches)]
pub struct EntrySwitches {
    /// It is null for a skill that only its manifest disables.
    #[schema(value_type = Option<Disablement>)]
    pub disabled: Option<Arc<Disablement>>,
    #[schema(value_type = Option<PinnedRevision>)]
    pub pinned: Option<Arc<PinnedRevision>>,
    /// While either is set, the revision that would serve without it.
    pub newest_revision: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema, strum::Display, strum::VariantArray)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[schema(as = SkillStatus)]
pub enum Status {
    Ready,
    Preparing,
    /// An older revision serves.
    Stale,
    Unavailable,
    /// An admin or its manifest has switched it off.
    Disabled,
    /// The revision that an admin has chosen serves.
    Pinned,
}

/// Something wrong with a skill directory or a git source as a whole.
#[derive(Debug, Clone, PartialEq, Serialize, ToSchema)]
pub struct Problem {
    pub root: String,
    pub message: String,
}

impl CatalogEntry {
    /// The entry of a skill that has no source on the mounts.
    pub(super) fn without_source(name: &str, member: Member) -> Self {
        Self {
            name: name.into(),
            tool_name: tool_name(name),
            path: String::new(),
            member,
            status: Status::Unavailable,
            diagnostics: Vec::new(),
            serving: None,
            newest: None,
            held: None,
            switches: EntrySwitches::default(),
        }
    }

    pub fn is_disabled_by_manifest(&self) -> bool {
        self.diagnostics.iter().any(|diagnostic| diagnostic.rule == manifest::DISABLED)
    }

    /// The name of the collection that it is a member of.
    pub fn collection(&self) -> Option<&str> {
        self.member.as_ref().and(collection_name(&self.name))
    }
}

impl PartialEq for CatalogEntry {
    fn eq(&self, other: &Self) -> bool {
        self.serving.as_ref().map(Arc::as_ptr) == other.serving.as_ref().map(Arc::as_ptr)
            && (&self.name, &self.path, &self.member, self.status)
                == (&other.name, &other.path, &other.member, other.status)
            && (&self.diagnostics, &self.held, &self.switches) == (&other.diagnostics, &other.held, &other.switches)
    }
}

impl Catalog {
    /// Builds the catalog that follows this one. Returns `None` if it would say the same.
    pub(super) fn successor(
        &self,
        entries: Vec<CatalogEntry>,
        staged_entries: Vec<StagedEntries>,
        problems: Vec<Problem>,
        call_depth: usize,
    ) -> Option<Self> {
        let mut staged = BTreeMap::new();
        for StagedEntries { callers, entries } in staged_entries {
            let old = self.staged.get(&callers[0]);
            let entries = old.map_or(self, Arc::as_ref).arranged(entries, call_depth);
            let same = old.filter(|old| old.entries == entries && old.problems == problems).cloned();
            let catalog = same.unwrap_or_else(|| self.with_entries(entries, problems.clone()).into());
            staged.extend(callers.into_iter().map(|caller| (caller, catalog.clone())));
        }
        let entries = self.arranged(entries, call_depth);
        let addresses = |staged: &BTreeMap<String, Arc<Self>>| {
            Vec::from_iter(staged.iter().map(|(caller, catalog)| (caller.clone(), Arc::as_ptr(catalog))))
        };
        let is_same =
            entries == self.entries && problems == self.problems && addresses(&staged) == addresses(&self.staged);
        (!is_same).then(|| Self { staged, ..self.with_entries(entries, problems) })
    }

    fn arranged(&self, mut entries: Vec<CatalogEntry>, call_depth: usize) -> Vec<CatalogEntry> {
        self.link(&mut entries, call_depth);
        entries.sort_by(|a, b| (&a.name, a.serving.is_none()).cmp(&(&b.name, b.serving.is_none())));
        entries
    }

    fn with_entries(&self, entries: Vec<CatalogEntry>, problems: Vec<Problem>) -> Self {
        let mut positions = HashMap::new();
        // A name leads to the skill that serves under it, whatever else claims it.
        for serves in [true, false] {
            for (position, entry) in entries.iter().enumerate().filter(|(_, e)| e.serving.is_some() == serves) {
                positions.entry(entry.name.clone()).or_insert(position);
                positions.entry(entry.tool_name.clone()).or_insert(position);
            }
        }
        let mut serving: Vec<_> = entries.iter().filter_map(|entry| entry.serving.clone()).collect();
        serving.sort_by(|a, b| a.tool_name.cmp(&b.tool_name));
        let declared = serving.iter().flat_map(|skill| skill.sensitive_names());
        let sensitive_names =
            declared.map(|name| name.to_lowercase()).chain(self.sensitive_names.iter().cloned()).collect();
        Self { entries, problems, positions, serving, sensitive_names, staged: BTreeMap::new(), is_trial: false }
    }

    /// The catalog as this caller gets it. That is this one, unless the caller is excepted from a pinned revision.
    pub fn for_caller(self: Arc<Self>, caller: &Caller) -> Arc<Self> {
        self.staged.get(&*caller.name).cloned().unwrap_or(self)
    }

    /// Whether `other` is this catalog, or what some caller gets in its place.
    pub fn includes(&self, other: &Self) -> bool {
        self.staged.values().map(Arc::as_ref).chain([self]).any(|catalog| std::ptr::eq(catalog, other))
    }

    pub fn is_trial(&self) -> bool {
        self.is_trial
    }

    /// The catalog as it would be if `skill` served, so that the gate can try it. `None` if nothing would differ.
    pub fn with(&self, skill: &Arc<Skill>, call_depth: usize) -> Option<Self> {
        let others = self.entries.iter().filter(|entry| entry.tool_name != skill.tool_name).cloned();
        let entry = CatalogEntry {
            status: Status::Ready,
            serving: Some(skill.clone()),
            ..CatalogEntry::without_source(&skill.name, None)
        };
        let trial = self.successor(others.chain([entry]).collect(), Vec::new(), Vec::new(), call_depth)?;
        Some(Self { is_trial: true, ..trial })
    }

    /// Links each pipeline to the revisions of its steps that serve. One that cannot be linked stops serving.
    fn link(&self, entries: &mut [CatalogEntry], call_depth: usize) {
        let is_pipeline = |entry: &CatalogEntry| entry.serving.as_ref().is_some_and(|skill| skill.pipeline().is_some());
        if !entries.iter().any(is_pipeline) {
            return;
        }
        let mut targets = HashMap::new();
        for entry in &*entries {
            let idle = match entry.status {
                Status::Preparing => StepTarget::Preparing,
                Status::Disabled => StepTarget::Disabled,
                _ => StepTarget::Unavailable(None),
            };
            match &entry.serving {
                Some(skill) => _ = targets.insert(entry.tool_name.clone(), StepTarget::Serving(skill.clone())),
                None => _ = targets.entry(entry.tool_name.clone()).or_insert(idle),
            }
        }
        let mut linker = Linker::new(&targets, false, call_depth);
        for entry in entries.iter_mut().filter(|entry| is_pipeline(entry)) {
            match linker.link(&entry.serving.take().expect("it is a pipeline that serves")) {
                Ok(linked) => {
                    // An unchanged pipeline keeps its `Arc`, or every scan would look like a change.
                    let is_same = |old: &Arc<Skill>| {
                        (&old.revision, &old.links.revisions) == (&linked.revision, &linked.links.revisions)
                    };
                    let old = self.find(&entry.name).and_then(|old| old.serving.clone());
                    entry.serving = old.filter(is_same).or(Some(linked));
                }
                Err(errors) => {
                    let is_waiting = errors.iter().all(|error| error.is_transient);
                    entry.status = if is_waiting { Status::Preparing } else { Status::Unavailable };
                    entry.diagnostics.retain(|diagnostic| !errors.contains(diagnostic));
                    entry.diagnostics.splice(..0, errors);
                }
            }
        }
    }

    /// Finds a skill by its name or by its tool name.
    pub fn find(&self, name: &str) -> Option<&CatalogEntry> {
        self.positions.get(name).map(|position| &self.entries[*position])
    }

    /// Every skill, sorted by name. Of several with one name, the one that serves is first.
    pub fn entries(&self) -> &[CatalogEntry] {
        &self.entries
    }

    pub fn problems(&self) -> &[Problem] {
        &self.problems
    }

    /// The skills that serve, sorted by tool name.
    pub fn serving(&self) -> impl Iterator<Item = &Arc<Skill>> {
        self.serving.iter()
    }

    /// The `x-sensitive` argument names, in lower case, of all the skills that have served. Removed skills
    /// count too, because models go on calling them.
    pub fn sensitive_names(&self) -> &BTreeSet<String> {
        &self.sensitive_names
    }

    /// Whether the same revisions serve in both catalogs.
    pub fn serves_as(&self, other: &Self) -> bool {
        self.serving().map(Arc::as_ptr).eq(other.serving().map(Arc::as_ptr))
    }

    /// Logs what differs from `before`, so that an error is logged once however long it lasts.
    pub(super) fn log_changes(&self, before: &Self, is_starting: bool) {
        let mut old: HashMap<_, _> = before.entries.iter().map(|entry| ((&entry.path, &entry.member), entry)).collect();
        for entry in &self.entries {
            if old.remove(&(&entry.path, &entry.member)) == Some(entry) || entry.status == Status::Preparing {
                continue;
            }
            let (skill, path, status) = (entry.name.as_str(), entry.path.as_str(), entry.status);
            let revision = entry.serving.as_ref().map(|skill| skill.revision.as_str());
            let cause = entry.diagnostics.first().map(Diagnostic::to_string);
            let warnings = entry.diagnostics.len();
            match status {
                Status::Ready if is_starting && warnings == 0 => {
                    tracing::debug!(skill, revision, warnings, "skill is live")
                }
                Status::Ready => tracing::info!(skill, revision, warnings, cause, "skill is live"),
                Status::Disabled | Status::Pinned => tracing::info!(skill, revision, "skill is {status}"),
                _ => tracing::warn!(skill, path, %status, revision, cause, "skill did not load"),
            }
        }
        // The entry that stood in for a new collection gives way to its members, which is no removal.
        let paths: HashSet<_> = self.entries.iter().map(|entry| &entry.path).collect();
        old.retain(|(path, member), _| member.is_some() || !paths.contains(path));
        old.into_values().for_each(|entry| tracing::info!(skill = entry.name, path = entry.path, "skill was removed"));
        for problem in self.problems.iter().filter(|problem| !before.problems.contains(problem)) {
            tracing::warn!(root = problem.root, cause = problem.message, "problem with a skill directory");
        }
    }
}
