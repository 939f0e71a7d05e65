//! Resolves a name to a skill that the caller may use, or to an error that says what to do instead.

use std::{sync::Arc, time::Duration};

use crate::{
    catalog::{Catalog, CatalogEntry, Status},
    envelope::{Code, Failure},
    skill::Skill,
    text,
    trust::{Caller, Role},
};

/// Finds the revision that serves under a name or a tool name.
pub fn skill(catalog: &Catalog, caller: &Caller, name: &str) -> Result<Arc<Skill>, Failure> {
    let entry = match catalog.find(name) {
        Some(entry) => allow(caller, &entry.name).map(|()| entry)?,
        None => unloaded_collection(catalog, caller, name).ok_or_else(|| unknown(catalog, caller, name))?,
    };
    entry.serving.clone().ok_or_else(|| {
        let name = &entry.name;
        if entry.status == Status::Preparing {
            let message = format!("`{name}` is still being prepared. Try again shortly.");
            return Failure::new(Code::SkillUnavailable, message)
                .retryable(true)
                .with_retry_after(Duration::from_secs(2));
        }
        if entry.status == Status::Disabled {
            return disabled(name);
        }
        let cause = entry.diagnostics.iter().find(|diagnostic| diagnostic.is_error());
        let cause = cause.map(|cause| format!(": {}", text::clip(cause.message.trim_end_matches('.'), 300)));
        let message = format!(
            "`{name}` is unavailable{}. Its operator has to fix that, so do not call it again for now.",
            cause.unwrap_or_default()
        );
        Failure::new(Code::SkillUnavailable, message)
    })
}

/// The collection that this name would be a member of, if it has no members yet. Its own entry then says why, which
/// helps more than to hear that the skill does not exist.
fn unloaded_collection<'a>(catalog: &'a Catalog, caller: &Caller, name: &str) -> Option<&'a CatalogEntry> {
    let (collection, member) = name.rsplit_once(':').or_else(|| name.rsplit_once("__"))?;
    let entry = catalog.find(collection)?;
    let is_unloaded = matches!(entry.status, Status::Preparing | Status::Unavailable)
        && entry.serving.is_none()
        && catalog.entries().iter().all(|other| other.collection() != Some(&entry.name));
    (is_unloaded && caller.allows(&format!("{}:{member}", entry.name))).then_some(entry)
}

/// Refuses a skill that has been disabled since a call took its `own` catalog. The gate tries a disabled skill's new
/// revision all the same, so that nothing untried serves once it is enabled.
pub fn require_enabled(own: &Catalog, newest: &Catalog, skill: &Skill) -> Result<(), Failure> {
    let may_differ = !std::ptr::eq(own, newest) && !own.is_trial();
    let is_disabled = may_differ && newest.find(&skill.name).is_some_and(|entry| entry.status == Status::Disabled);
    if is_disabled { Err(disabled(&skill.name)) } else { Ok(()) }
}

fn disabled(name: &str) -> Failure {
    let message = format!("`{name}` has been switched off by its operator, so do not call it again for now.");
    Failure::new(Code::SkillUnavailable, message).retryable(false).with("disabled", true)
}

/// Refuses a skill that is not on the caller's allow list.
pub fn allow(caller: &Caller, skill: &str) -> Result<(), Failure> {
    if caller.allows(skill) {
        return Ok(());
    }
    Err(Failure::new(
        Code::Forbidden,
        format!("You are not allowed to use `{skill}`. Use one of the listed tools instead."),
    ))
}

/// Checks every step of a pipeline against the allow list before it starts, so that it does not stop halfway.
pub fn allow_steps(caller: &Caller, skill: &Skill) -> Result<(), Failure> {
    skill.links.revisions.keys().try_for_each(|step| allow(caller, step))
}

/// The skills that a pipeline cannot succeed without, at any depth. What would refuse one of them can refuse the
/// pipeline before it starts.
pub fn certain_steps<'a>(skill: &'a Skill, catalog: &'a Catalog) -> Vec<&'a Skill> {
    let (mut found, mut pending) = (Vec::<&Skill>::new(), Vec::from_iter(skill.pipeline()));
    while let Some(pipeline) = pending.pop() {
        // An error branch ends the pipeline, so neither its step nor any later one is certain.
        let steps = pipeline.steps.iter().take_while(|step| step.error_branch.is_empty());
        for step in steps.filter(|step| step.when.is_none() && step.for_each.is_none()) {
            let entry = catalog.find(&step.skill).or_else(|| catalog.find(step.skill.rsplit_once('@')?.0));
            let target = entry.and_then(|entry| entry.serving.as_deref());
            if let Some(target) = target.filter(|target| found.iter().all(|known| known.name != target.name)) {
                found.push(target);
                pending.extend(target.pipeline());
            }
        }
    }
    found
}

/// Whether the caller may know of a skill. A new tool's very name is text that nobody has reviewed.
pub fn may_see(caller: &Caller, entry: &CatalogEntry) -> bool {
    caller.allows(&entry.name) && (caller.has(Role::Auditor) || entry.held.as_ref().is_none_or(|held| !held.is_new))
}

/// Whether to offer a skill to this caller's model.
pub fn may_call(caller: &Caller, skill: &Skill) -> bool {
    caller.allows(&skill.name) && skill.links.revisions.keys().all(|step| caller.allows(step))
}

/// The error for a name that no skill has. It suggests only skills that the caller may use.
pub fn unknown(catalog: &Catalog, caller: &Caller, name: &str) -> Failure {
    let allowed = catalog.serving().filter(|skill| caller.allows(&skill.name));
    // Suggest names in the spelling that the caller seems to use.
    let near =
        text::nearest(name, allowed.map(|skill| if name.contains(':') { &*skill.name } else { &*skill.tool_name }), 3);
    let advice = match near.as_slice() {
        [] => "Use one of the listed tools.".into(),
        near => format!("Did you mean `{}`?", near.join("` or `")),
    };
    let message = format!("There is no skill named `{}`. {advice}", text::clip(name, 100));
    Failure::new(Code::UnknownSkill, message).with("suggestions", near)
}
