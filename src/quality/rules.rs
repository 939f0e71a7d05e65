//! Checks the operator's policies and budgets against the skills that there are.

use crate::{
    catalog::Catalog,
    config::Globs,
    rules::{Rule, UNKNOWN_PARAMETER},
    skill::{Diagnostic, Skill, tool_name},
    template::RuleExpression,
    text::nearest,
};

pub const MATCHES_NOTHING: &str = "rule-matches-nothing";

/// Finds what keeps a rule from applying as it was meant to, other than on single skills, which report that themselves.
pub fn problems(rule: &Rule, catalog: &Catalog) -> Vec<Diagnostic> {
    unmatched_patterns(rule, catalog).chain(unknown_optional_parameters(rule, catalog)).collect()
}

fn unmatched_patterns(rule: &Rule, catalog: &Catalog) -> impl Iterator<Item = Diagnostic> {
    let names = || catalog.entries().iter().map(|entry| entry.name.as_str());
    let matches_a_skill =
        move |globs: Globs| names().any(|name| globs.matches(name) || globs.matches(&tool_name(name)));
    let is_unmatched =
        move |pattern: &&String| !Rule::names_own_tools(pattern) && !Globs::new([pattern]).is_ok_and(matches_a_skill);
    rule.skills.patterns().iter().filter(is_unmatched).map(move |pattern| {
        let near = nearest(pattern, names(), 1).pop();
        Diagnostic::warning(MATCHES_NOTHING, format!("{rule} names `{pattern}`, which matches no skill"))
            .hint(near.map_or("correct it, or remove it".into(), |near| format!("did you mean `{near}`?")))
    })
}

/// A parameter that the expression can do without is no mistake, unless not one of the rule's skills has it.
fn unknown_optional_parameters(rule: &Rule, catalog: &Catalog) -> impl Iterator<Item = Diagnostic> {
    let loaded = catalog.entries().iter().filter_map(|entry| entry.serving.as_deref().or(entry.newest.as_deref()));
    let covered: Vec<&Skill> = loaded.filter(|skill| rule.covers_skill(skill)).collect();
    let optional = rule.expression.iter().flat_map(RuleExpression::paths).filter(|path| path.is_optional);
    optional.filter(move |path| !covered.is_empty() && covered.iter().all(|skill| skill.lacks(path))).map(move |path| {
        Diagnostic::warning(UNKNOWN_PARAMETER, format!("{rule} reads `{path}`, which none of its skills has"))
            .hint("correct the name")
    })
}
