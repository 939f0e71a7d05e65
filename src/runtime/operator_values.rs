//! The secrets and settings that the templates of a collection's `from` are rendered with.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use crate::{config::Limits, executor::Context, json::JsonText, skill::Skill, template::TemplateScope, trust::Grants};

#[derive(Clone, Default, PartialEq)]
pub struct OperatorValues {
    pub secrets: BTreeMap<String, String>,
    pub settings: Map<String, Value>,
}

impl OperatorValues {
    pub fn of_call(context: &Context) -> Self {
        Self { secrets: context.secrets.clone(), settings: context.settings.clone() }
    }

    /// The values with which a source is asked for its definitions, which serves no project.
    pub fn for_listing(grants: &Grants, stand_in: &Skill) -> Self {
        Self { secrets: grants.secrets_for_import(stand_in), settings: grants.settings_for_import(stand_in) }
    }

    pub fn scope(&self, limits: &Limits) -> TemplateScope<'static> {
        self.scope_with(JsonText::NULL, limits)
    }

    pub fn scope_with(&self, context: JsonText, limits: &Limits) -> TemplateScope<'static> {
        let (secrets, settings) = (JsonText::of(&self.secrets), JsonText::of(&self.settings));
        TemplateScope::new([("secrets", secrets), ("settings", settings), ("context", context)], limits)
    }
}
