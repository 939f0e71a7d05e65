//! What a rule's expression sees of one call.

use serde_json::{Map, Value};

use crate::{
    amount::Amount,
    config::Limits,
    json::{JsonText, json_text},
    principal::Principal,
    skill::Skill,
    template::{RuleExpression, TemplateScope, rule},
};

pub struct Facts<'a> {
    skill: &'a Skill,
    scope: TemplateScope<'static>,
}

/// Who makes a call, as `context` shows it.
#[derive(Clone, Copy)]
pub struct Asking<'a> {
    pub principal: Principal<'a>,
    pub claims: &'a JsonText,
    pub conversation_id: Option<&'a str>,
}

impl<'a> Facts<'a> {
    pub fn new(
        skill: &'a Skill,
        arguments: JsonText,
        asking: Asking,
        settings: &Map<String, Value>,
        limits: &Limits,
    ) -> Self {
        let (Asking { principal, claims, conversation_id }, settings) = (asking, JsonText::of(settings));
        let context = json_text!({
            "caller": principal.caller, "project": principal.project, "on_behalf_of": principal.on_behalf_of,
            "claims": claims, "conversation_id": conversation_id, "settings": settings,
        });
        let roots = [(rule::PARAMS, arguments), (rule::CONTEXT, context), (rule::SETTINGS, settings)];
        Self { skill, scope: TemplateScope::new(roots, limits) }
    }

    /// An error says why the condition cannot be evaluated. Every guard takes that for a yes.
    pub fn holds(&self, condition: &RuleExpression) -> Result<bool, String> {
        // A misspelled name by itself, as in `params.forse`, would otherwise be false for ever.
        let is_mistake = |path: &&rule::ReadPath| {
            !path.is_optional
                && path.parameter().is_some()
                && path.find_in(&self.scope).is_none()
                && self.skill.lacks(path)
        };
        match condition.paths().iter().find(is_mistake) {
            Some(path) => Err(format!("`{path}` is not a parameter of the skill")),
            None => condition.holds(&self.scope),
        }
    }

    /// Whether the condition holds for some arguments, when only the other facts are known.
    pub fn may_hold(&self, condition: &RuleExpression) -> bool {
        condition.reads(&[rule::PARAMS]) || self.holds(condition) != Ok(false)
    }

    pub fn amount(&self, sum: &RuleExpression) -> Result<Amount, String> {
        sum.amount(&self.scope)
    }

    /// The values that an expression reads among the arguments. Where a mask has replaced a whole object, that is the
    /// value for each path below it.
    pub fn arguments_read_by(&self, expression: &RuleExpression) -> impl Iterator<Item = JsonText> {
        let paths = expression.paths().iter().filter(|path| path.names[0] == rule::PARAMS);
        paths.filter_map(|path| {
            let above = |depth: usize| rule::ReadPath { names: path.names[..depth].into(), is_optional: true };
            let whole = (2..path.names.len()).filter_map(|depth| above(depth).find_in(&self.scope));
            path.find_in(&self.scope).or_else(|| whole.into_iter().find(|value| !value.view().is_object()))
        })
    }
}
