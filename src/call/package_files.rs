//! The guard on the files and scripts of a package, which built-in tools reach without a call of the package itself.

use std::path::Path;

use super::{draft::Draft, invocation::Invocation, rule_check::RuleCheck};
use crate::{
    builtin::PackageFile,
    catalog::Status,
    envelope::{Code, Failure},
    json::JsonText,
    rules::RuledCall,
    skill::Skill,
};

/// `tool` is the built-in tool that is called for the file, with `arguments`.
pub async fn check(
    rules: &RuleCheck,
    invocation: &Invocation,
    draft: &mut Draft,
    tool: &Skill,
    arguments: &JsonText,
    file: &PackageFile,
) -> Result<(), Failure> {
    check_inner_skills(rules, invocation, file)?;
    // A script's call meets all the rules of its package. Reading a file runs nothing, so it can only be denied.
    if tool.is_possible_write() {
        return Ok(());
    }
    let call = RuledCall { skill: tool, owner: &file.package, arguments };
    let Some(denial) = rules.find_denial(invocation, call).await? else { return Ok(()) };
    draft.record.policies = vec![denial.policy.rule.name.clone()];
    Err(denial.refusal(&file.package.name, "The file has not been read."))
}

/// A package's files include those of the skills inside it, which must not be a way around their guards.
fn check_inner_skills(
    rules: &RuleCheck,
    Invocation { catalog, origin, .. }: &Invocation,
    PackageFile { package, path }: &PackageFile,
) -> Result<(), Failure> {
    let Some(outer) = catalog.find(&package.name).map(|entry| Path::new(&entry.path)) else { return Ok(()) };
    let file = outer.join(path);
    for inner in catalog.entries().iter().filter(|it| Path::new(&it.path) != outer && file.starts_with(&it.path)) {
        // Nobody knows the guards of a skill whose manifest does not load, and one that is disabled must not run at all.
        let is_guarded = |skill: &Skill| {
            rules.may_stop(skill, origin)
                || origin.settings.rules.budgets.iter().any(|it| it.rule.covers(skill, origin.principal()))
        };
        let loaded = inner.serving.as_deref().or(inner.newest.as_deref()).filter(|_| inner.status != Status::Disabled);
        if Path::new(&inner.path).starts_with(outer)
            && (!origin.caller.allows(&inner.name) || loaded.is_none_or(is_guarded))
        {
            let message = format!(
                "That file belongs to another skill inside `{}`, which has guards of its own.",
                package.tool_name
            );
            return Err(Failure::new(Code::Forbidden, message + " Use that skill itself, if it is listed."));
        }
    }
    Ok(())
}
