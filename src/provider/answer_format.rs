//! Writes the schema of an answer in the form that a provider can hold its model to.

use serde_json::Value;

use super::{
    Provider, StrictBudget,
    convert::{self, SchemaTarget},
};
use crate::schema::{key_alias, tree};

/// It only guides the model. The answer is always checked against the schema that this was made from.
pub struct AnswerFormat {
    pub schema: Value,
    /// Whether the provider can enforce all of `schema`.
    pub is_strict: bool,
}

impl AnswerFormat {
    /// Returns `None` if the provider would refuse the schema, or if an answer in the converted form could not fit it.
    pub fn new(provider: Provider, schema: &Value) -> Option<Self> {
        let mut schema = convert::without_extensions(schema);
        if provider == Provider::Openai {
            remove_patterns(&mut schema);
        }
        let schema = &schema;
        let properties = tree::descendants(schema).into_iter().filter_map(|node| node["properties"].as_object());
        let has_renamed_key = properties.flat_map(|it| it.keys()).any(|key| key_alias(key).is_some());
        let lists_properties = schema["properties"].as_object().is_some_and(|listed| !listed.is_empty());
        if has_renamed_key || schema["type"] != "object" || !lists_properties {
            // The conversion is made for tools, and would change such a schema. Servers of open models take it as it
            // is, and their models need it most.
            return (provider == Provider::Openai).then(|| Self { schema: schema.clone(), is_strict: false });
        }
        let strict = |target| convert::strict(&convert::loose(schema, target).ok()?, target, false);
        if provider == Provider::Anthropic {
            let (schema, usage) = strict(SchemaTarget::Anthropic)?;
            return StrictBudget::of(provider).spend(usage).map(|()| Self { schema, is_strict: true });
        }
        // In OpenAI's strict mode a model writes null for an optional property, which the schema itself would refuse.
        match strict(SchemaTarget::OpenaiResponses).filter(|(_, usage)| usage.optionals == 0) {
            Some((schema, _)) => Some(Self { schema, is_strict: true }),
            None => Some(Self { schema: convert::loose(schema, SchemaTarget::OpenaiChat).ok()?, is_strict: false }),
        }
    }
}

/// llama.cpp enforces nothing of a schema that has a pattern with an escape such as `\d`, and then fails the request.
fn remove_patterns(schema: &mut Value) {
    let Some(keywords) = schema.as_object_mut() else { return };
    keywords.shift_remove("pattern");
    tree::children_mut(keywords).into_iter().for_each(remove_patterns);
}
