//! The secrets, settings and context that the templates of a collection's `from` are rendered with.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use crate::{config::Limits, executor::Context, json::JsonText, skill::Skill, template::TemplateScope, trust::Grants};

#[derive(Clone, Default, PartialEq)]
pub struct OperatorValues {
    pub secrets: BTreeMap<String, String>,
    pub settings: Map<String, Value>,
    /// Who is asking. It is null unless these are the values of a call whose headers read that.
    pub context: JsonText,
}

impl OperatorValues {
    pub fn of_call(context: &Context, reads_context: bool) -> Self {
        let who = if reads_context { context.who_is_asking() } else { JsonText::NULL };
        Self { secrets: context.secrets.clone(), settings: context.settings.clone(), context: who }
    }

    /// The values with which a source is asked for its definitions, which serves no project. `tokens` are those of its
    /// secrets from `oauth`.
    pub fn for_listing(grants: &Grants, stand_in: &Skill, tokens: &BTreeMap<String, String>) -> Self {
        let mut secrets = grants.secrets_for_listing(stand_in).lasting;
        secrets.extend(tokens.clone());
        Self { secrets, settings: grants.settings_for_import(stand_in), context: JsonText::NULL }
    }

    pub fn scope(&self, limits: &Limits) -> TemplateScope<'static> {
        self.scope_with(self.context.clone(), limits)
    }

    pub fn scope_with(&self, context: JsonText, limits: &Limits) -> TemplateScope<'static> {
        let (secrets, settings) = (JsonText::of(&self.secrets), JsonText::of(&self.settings));
        TemplateScope::new([("secrets", secrets), ("settings", settings), ("context", context)], limits)
    }
}
