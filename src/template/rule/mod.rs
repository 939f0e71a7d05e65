//! The expression of a rule: a condition for an approval, a policy's `when`, or a budget's `sum`.
//!
//! It is Jinja, except that numbers are exact and that only like values have an order. The engine by itself finds
//! `none > 200` false, and such an answer would let a call past its guard.

mod checks;
mod numbers;
mod rewrite;
mod shortcut;
#[cfg(test)]
mod tests;

use std::{fmt, sync::LazyLock};

use minijinja::{Environment, ErrorKind, value::Value as Jinja};
use shortcut::Shortcut;

use super::{ENGINE, Error, TemplateScope};
use crate::{
    amount::Amount,
    json::JsonText,
    text::{clip, did_you_mean},
    usage::{HOW_TO_BUDGET, TOKEN_FIELDS},
};

pub const PARAMS: &str = "params";
pub const CONTEXT: &str = "context";
pub const SETTINGS: &str = "settings";
pub const USAGE: &str = "usage";
const CONTEXT_FIELDS: [&str; 6] = ["caller", "project", "on_behalf_of", "claims", "conversation_id", SETTINGS];

static RULE_ENGINE: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut engine = ENGINE.clone();
    checks::add_to(&mut engine);
    numbers::add_to(&mut engine);
    engine
});

pub struct RuleExpression {
    source: String,
    compiled: minijinja::Expression<'static, 'static>,
    shortcut: Option<Shortcut>,
    paths: Vec<ReadPath>,
}

/// A value that an expression reads, such as `params.order.amount`.
#[derive(Debug, PartialEq)]
pub struct ReadPath {
    /// The variable, and then each key below it.
    pub names: Vec<String>,
    /// Whether the expression provides for its absence, as with `is defined` or `default`.
    pub is_optional: bool,
}

impl RuleExpression {
    /// Compiles an expression, with or without `{{ }}` around it. The error says what is wrong, and often what to
    /// write.
    pub fn compile(source: &str) -> Result<Self, String> {
        Self::compile_with(source, check_names)
    }

    /// The same for a budget's `sum`, which may count tokens in place of something that is known before the call.
    pub fn compile_sum(source: &str) -> Result<Self, String> {
        let sum =
            Self::compile_with(source, |path| match &path.names.iter().map(String::as_str).collect::<Vec<_>>()[..] {
                [USAGE, field] if TOKEN_FIELDS.contains(field) => Ok(()),
                names if check_names(path).is_err() && names.iter().any(|it| *it == USAGE || it.contains("token")) => {
                    Err(format!("`{path}` is not defined; {HOW_TO_BUDGET}"))
                }
                _ => check_names(path),
            })?;
        match sum.reads(&[USAGE]) && sum.paths.iter().any(|path| path.names[0] != USAGE) {
            true => Err("a sum that reads `usage` can read nothing else".into()),
            false => Ok(sum),
        }
    }

    fn compile_with(source: &str, check_names: fn(&ReadPath) -> Result<(), String>) -> Result<Self, String> {
        let source = source.trim();
        let source = source.strip_prefix("{{").and_then(|rest| rest.strip_suffix("}}")).unwrap_or(source).trim();
        let advice = match source {
            _ if source.contains("{{") => "; put `{{ }}` around all of it, or leave them out",
            _ if source.contains("&&") || source.contains("||") => "; write `and` and `or`",
            _ => "",
        };
        let invalid = |error: minijinja::Error| Error::from_engine(source, &error).to_string() + advice;
        let tree = minijinja::machinery::parse_expr(source).map_err(invalid)?;
        let (rewritten, paths) = rewrite::rewrite(&tree)?;
        paths.iter().try_for_each(check_names)?;
        Ok(Self {
            source: source.into(),
            compiled: RULE_ENGINE.compile_expression_owned(rewritten).map_err(invalid)?,
            shortcut: Shortcut::of(&tree),
            paths,
        })
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    pub fn paths(&self) -> &[ReadPath] {
        &self.paths
    }

    /// Whether its value can depend on the one at this path.
    pub fn reads(&self, names: &[&str]) -> bool {
        self.paths.iter().any(|path| path.names.iter().zip(names).all(|(read, name)| read == name))
    }

    /// Evaluates it as a condition. An error says why that failed, and quotes neither the source nor a value, since it
    /// goes to the caller.
    pub fn holds(&self, scope: &TemplateScope) -> Result<bool, String> {
        let decided = self.shortcut.as_ref().and_then(|shortcut| shortcut.holds(scope));
        decided.map_or_else(|| self.evaluate(scope, |value| Ok(value.is_true())), Ok)
    }

    /// Evaluates it as a number, which may be written as text. An error is like one of `holds`.
    pub fn amount(&self, scope: &TemplateScope) -> Result<Amount, String> {
        numbers::amount_of(&self.evaluate(scope, |value| scope.export(&value))?)
    }

    fn evaluate<T>(
        &self,
        scope: &TemplateScope,
        convert: impl FnOnce(Jinja) -> Result<T, minijinja::Error>,
    ) -> Result<T, String> {
        let evaluated = scope.evaluate(&self.source, |context| Ok(self.compiled.eval(context).and_then(convert)));
        evaluated.map_err(|error| error.to_string())?.map_err(|error| match (error.kind(), error.detail()) {
            (ErrorKind::UndefinedError, _) => self.describe_absent(scope),
            (_, Some(detail)) if let Some(own) = detail.strip_prefix(checks::OWN_ERROR) => own.into(),
            (kind, _) => kind.to_string(),
        })
    }

    fn describe_absent(&self, scope: &TemplateScope) -> String {
        let absent = self.paths.iter().find(|path| !path.is_optional && path.find_in(scope).is_none());
        absent.map_or("a value is missing".into(), |path| format!("`{path}` is missing"))
    }
}

impl fmt::Debug for RuleExpression {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.source.fmt(formatter)
    }
}

impl ReadPath {
    /// The names below `params`, if it starts there.
    pub fn parameter(&self) -> Option<&[String]> {
        self.names.split_first().filter(|(root, below)| *root == PARAMS && !below.is_empty()).map(|(_, below)| below)
    }

    pub fn find_in(&self, scope: &TemplateScope) -> Option<JsonText> {
        let root = scope.get(&self.names[0])?;
        self.names[1..].iter().try_fold(root.view(), |value, name| value.get(name)).map(|value| root.slice(value))
    }
}

impl fmt::Display for ReadPath {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&clip(&self.names.join("."), 100))
    }
}

fn check_names(path: &ReadPath) -> Result<(), String> {
    let advice = |wrong: &str, known: &[&str], otherwise: String| {
        did_you_mean(wrong, known.iter().copied()).unwrap_or(otherwise)
    };
    match &path.names.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [CONTEXT, field, ..] if !CONTEXT_FIELDS.contains(field) => {
            let advice = advice(field, &CONTEXT_FIELDS, format!("it has {}", CONTEXT_FIELDS.join(", ")));
            Err(format!("`context` has no `{}`; {advice}", clip(field, 60)))
        }
        [PARAMS | CONTEXT | SETTINGS, ..] | [] => Ok(()),
        ["null" | "nil"] => Err("write `none` for null".into()),
        [root, ..] => {
            let root = clip(root, 60);
            let otherwise = format!("an argument is `params.{root}`, and text needs quotes");
            Err(format!("`{root}` is not defined; {}", advice(&root, &[PARAMS, CONTEXT, SETTINGS], otherwise)))
        }
    }
}
