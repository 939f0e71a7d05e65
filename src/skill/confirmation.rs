//! Reads `confirmation_required`, which is a flag or a condition.

use std::sync::Arc;

use serde_json::Value;

use super::{
    Diagnostic, Skill,
    fields::{self, ManifestFields},
    keys::ManifestKey,
};
use crate::{template::RuleExpression, text::nearest};

const KEY: ManifestKey = ManifestKey::ConfirmationRequired;

/// The skill's `parameters` must be set already.
pub fn apply(fields: &mut ManifestFields, skill: &mut Skill) {
    let Some(field) = fields.get(KEY).filter(|field| is_condition(field.value)) else {
        let accepted = "true, false or a condition such as params.amount > 200";
        skill.confirmation_required = fields.read(KEY, accepted, fields::flag) == Some(true);
        return;
    };
    match read_condition(field.value.as_str().unwrap_or_default(), skill) {
        Ok(condition) => skill.confirmation_when = Some(Arc::new(condition)),
        Err(error) => fields.report(field.locate(error, &[])),
    }
}

/// One word is a misspelled flag sooner than a condition.
fn is_condition(value: &Value) -> bool {
    value.as_str().is_some_and(|text| text.trim().contains(|c: char| !c.is_alphanumeric()))
}

fn read_condition(source: &str, skill: &Skill) -> Result<RuleExpression, Diagnostic> {
    let invalid = |problem: String| {
        Diagnostic::error("invalid-condition", format!("in `confirmation_required`, {problem}"))
            .hint("write true, false or a condition such as params.amount > 200")
    };
    let condition = RuleExpression::compile(source).map_err(invalid)?;
    if condition.paths().is_empty() {
        return Err(invalid("the condition reads neither `params`, `context` nor `settings`".into()));
    }
    let Some(path) = condition.paths().iter().find(|path| skill.lacks(path)) else { return Ok(condition) };
    let declared = skill.parameters.visible_names();
    let near = nearest(&path.names[1], declared, 1).pop().filter(|near| *near != path.names[1]);
    let message = format!("`confirmation_required` reads `{path}`, which is not a parameter");
    Err(Diagnostic::error("invalid-condition", message)
        .hint(near.map_or("name an argument that `parameters` declares".into(), |it| format!("did you mean `{it}`?"))))
}
