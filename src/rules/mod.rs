//! The operator's rules on calls: policies, which refuse a call or have a person approve it, and budgets.
//!
//! This module only says what a rule makes of a call. The call path acts on that, and the store keeps the spending.

mod budget;
mod facts;
mod policy;

use std::{collections::HashSet, fmt};

use anyhow::{Context, ensure};
pub use budget::{Budget, tokens_are_spent};
pub use facts::{Asking, Facts};
pub use policy::{Policy, PolicyMatch};

use crate::{
    config::{Config, Globs},
    json::JsonText,
    principal::Principal,
    skill::{Diagnostic, Run, Skill},
    template::RuleExpression,
};

/// The rule of the diagnostic for an expression that names a parameter which its skill lacks.
pub const UNKNOWN_PARAMETER: &str = "rule-unknown-parameter";
const MAX_NAME_CHARS: usize = 100;

#[derive(Default)]
pub struct Rules {
    pub policies: Vec<Policy>,
    /// Those that count tokens are among them.
    pub budgets: Vec<Budget>,
}

/// What policies and budgets have alike: a name, the calls that they cover, and an expression.
pub struct Rule {
    /// `policy` or `budget`.
    kind: &'static str,
    pub name: String,
    pub skills: Globs,
    pub projects: Globs,
    pub callers: Globs,
    pub expression: Option<RuleExpression>,
}

/// A call as the rules see it.
#[derive(Clone, Copy)]
pub struct RuledCall<'a> {
    pub skill: &'a Skill,
    /// The package whose script or file a built-in tool is asked for. For any other call it is `skill`.
    pub owner: &'a Skill,
    /// The normalized arguments.
    pub arguments: &'a JsonText,
}

impl Rules {
    /// `skillgate eval` has none, because it scores skills with no end user and a database of its own.
    pub fn new(config: &Config) -> anyhow::Result<Self> {
        let wrong = |setting: &str, name: &str| format!("the `{setting}` entry `{name}` is wrong");
        let policies = config.policies.iter().map(|it| Policy::new(it).with_context(|| wrong("policies", &it.name)));
        let budgets =
            config.budgets.iter().map(|it| Budget::new(it, config).with_context(|| wrong("budgets", &it.name)));
        let rules = Self { policies: policies.collect::<Result<_, _>>()?, budgets: budgets.collect::<Result<_, _>>()? };
        let mut names = HashSet::new();
        for rule @ Rule { kind, name, .. } in rules.all() {
            // The name stands in the labels of metrics, which are written as they are.
            let is_plain = !name.contains(|c: char| c.is_control() || "\"\\".contains(c));
            ensure!(
                is_plain && name.contains(char::is_alphanumeric) && name.chars().count() <= MAX_NAME_CHARS,
                "the {kind} name `{name}` must be one line of up to {MAX_NAME_CHARS} characters, with no `\"` or `\\`"
            );
            for (key, globs) in [("skills", &rule.skills), ("projects", &rule.projects), ("callers", &rule.callers)] {
                let has_bare_comma = |pattern: &String| pattern.contains(',') && !pattern.contains('{');
                ensure!(
                    !globs.patterns().is_empty() && !globs.patterns().iter().any(has_bare_comma),
                    "{rule} would cover no call; write its `{key}` as a list, such as [one, other]"
                );
            }
            ensure!(names.insert((kind, name)), "more than one {kind} is named `{name}`");
        }
        Ok(if config.is_evaluation { Self::default() } else { rules })
    }

    pub fn all(&self) -> impl Iterator<Item = &Rule> {
        self.policies.iter().map(|policy| &policy.rule).chain(self.budgets.iter().map(|budget| &budget.rule))
    }

    pub fn check_skill(&self, skill: &Skill) -> Vec<Diagnostic> {
        self.all().filter_map(|rule| rule.check_skill(skill)).collect()
    }
}

impl Rule {
    pub fn source(&self) -> Option<String> {
        self.expression.as_ref().map(|expression| expression.source().into())
    }

    pub fn covers(&self, skill: &Skill, principal: Principal) -> bool {
        self.covers_skill(skill) && self.projects.matches(principal.project) && self.callers.matches(principal.caller)
    }

    /// The tool name and the collection's name count too, since a guard must not be lost for naming the skill as a
    /// model sees it, or as its directory does.
    pub fn covers_skill(&self, Skill { name, tool_name, run, function, .. }: &Skill) -> bool {
        if matches!(run, Run::Builtin) {
            return self.skills.patterns().iter().any(|pattern| Self::names_own_tool(pattern, name));
        }
        self.skills.matches(name)
            || (tool_name != name && self.skills.matches(tool_name))
            || function.as_ref().is_some_and(|function| self.skills.patterns().contains(&function.collection.name))
    }

    /// The gateway's own tools have other parameters than any skill, so `*` leaves them out. `skillgate_*` does not.
    pub fn names_own_tool(pattern: &str, tool: &str) -> bool {
        pattern.starts_with("skillgate")
            && pattern.strip_suffix('*').map_or(pattern == tool, |start| tool.starts_with(start))
    }

    /// Warns if the rule names a parameter that this skill lacks, and so fails on its calls.
    pub fn check_skill(&self, skill: &Skill) -> Option<Diagnostic> {
        let paths = self.expression.as_ref().filter(|_| self.covers_skill(skill))?.paths();
        let path = paths.iter().find(|path| !path.is_optional && skill.lacks(path))?;
        let message = format!("{self} reads `{path}`, which is not a parameter, so it stops this skill's calls");
        let hint = format!(
            "correct the name, narrow the {}'s `skills`, or provide for it with `is defined` or `default`",
            self.kind
        );
        Some(Diagnostic::warning(UNKNOWN_PARAMETER, message).hint(hint))
    }
}

impl RuledCall<'_> {
    pub fn is_covered_by(self, rule: &Rule, principal: Principal) -> bool {
        let is_for_package = !std::ptr::eq(self.skill, self.owner);
        rule.covers(self.owner, principal) || (is_for_package && rule.covers(self.skill, principal))
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "the {} `{}`", self.kind, self.name)
    }
}

fn compile(
    key: &str,
    source: Option<&str>,
    compile: fn(&str) -> Result<RuleExpression, String>,
) -> anyhow::Result<Option<RuleExpression>> {
    source.map(compile).transpose().map_err(|problem| anyhow::anyhow!("in `{key}`, {problem}"))
}
