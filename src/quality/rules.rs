//! Checks the operator's policies and budgets against the skills that there are.

use std::{
    collections::HashSet,
    sync::{Arc, LazyLock},
};

use crate::{
    builtin,
    catalog::{Catalog, Loader},
    config::{Config, Globs},
    rules::{Rule, UNKNOWN_PARAMETER},
    settings::{LiveSettings, Settings},
    skill::{Diagnostic, Skill, tool_name},
    template::{
        RuleExpression,
        rule::{ReadPath, SETTINGS},
    },
    text::nearest,
};

static OWN_TOOLS: LazyLock<Vec<Arc<Skill>>> = LazyLock::new(builtin::tools);

/// Finds what keeps a rule from applying as it was meant to, other than on single skills, which report that themselves.
pub fn problems(rule: &Rule, catalog: &Catalog, config: &Config) -> Vec<Diagnostic> {
    let of_own_tools = OWN_TOOLS.iter().filter_map(|tool| rule.check_skill(tool));
    let of_names = unmatched_patterns(rule, catalog).chain(unknown_optional_parameters(rule, catalog));
    of_names.chain(of_own_tools).chain(unknown_settings(rule, config)).collect()
}

/// Logs each way in which a rule does not fit the skills, when it first appears. A guard whose skill has been renamed
/// would otherwise be lost without a word.
pub async fn log_problems(settings: LiveSettings, loader: Arc<Loader>) {
    let (mut new_catalog, mut new_settings, mut reported) = (loader.changes(), settings.changes(), HashSet::new());
    loader.ready().await;
    loop {
        let (catalog, in_effect) = (loader.catalog(), settings.current());
        let Settings { rules, config, .. } = &*in_effect;
        let of_rules = rules.all().flat_map(|rule| problems(rule, &catalog, config)).map(|it| (None, it));
        let of_skills = catalog
            .serving()
            .flat_map(|skill| rules.check_skill(skill).into_iter().map(|problem| (Some(skill.name.clone()), problem)));
        let found: HashSet<_> = of_rules.chain(of_skills).map(|(skill, problem)| (skill, problem.message)).collect();
        for (skill, problem) in found.difference(&reported) {
            tracing::warn!(skill, problem, "a rule does not fit the skills");
        }
        reported = found;
        drop((catalog, in_effect));
        tokio::select! {
            Ok(()) = new_catalog.changed() => {}
            Ok(()) = new_settings.changed() => {}
            else => return,
        }
    }
}

fn unmatched_patterns(rule: &Rule, catalog: &Catalog) -> impl Iterator<Item = Diagnostic> {
    let names = || catalog.entries().iter().map(|entry| entry.name.as_str());
    let matches_a_skill =
        move |globs: Globs| names().any(|name| globs.matches(name) || globs.matches(&tool_name(name)));
    let is_unmatched = move |pattern: &&String| {
        !OWN_TOOLS.iter().any(|tool| Rule::names_own_tool(pattern, &tool.name))
            && catalog.entries().iter().all(|entry| entry.collection() != Some(pattern.as_str()))
            && !Globs::new([pattern]).is_ok_and(matches_a_skill)
    };
    rule.skills.patterns().iter().filter(is_unmatched).map(move |pattern| {
        let near = nearest(pattern, names().chain(OWN_TOOLS.iter().map(|tool| tool.name.as_str())), 1).pop();
        Diagnostic::warning("rule-matches-nothing", format!("{rule} names `{pattern}`, which matches no skill"))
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

fn unknown_settings(rule: &Rule, config: &Config) -> impl Iterator<Item = Diagnostic> {
    let is_unknown = |path: &&ReadPath| match &path.names[..] {
        [root, name, ..] if root == SETTINGS => config.settings.iter().all(|entry| !entry.values.contains_key(name)),
        _ => false,
    };
    let required = rule.expression.iter().flat_map(RuleExpression::paths).filter(|path| !path.is_optional);
    required.filter(is_unknown).map(move |path| {
        Diagnostic::warning("rule-unknown-setting", format!("{rule} reads `{path}`, which no entry of `settings` has"))
            .hint("correct the name, or add the setting")
    })
}
