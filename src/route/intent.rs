//! Builds the JSON schema in which a model declares the call that it means to make, to one of some skills.

use serde_json::{Map, Value, json};

use crate::{
    schema::tree::{self, DEFS_PREFIX},
    skill::Skill,
    text::clip,
};

/// Returns the schema of `{skill, reason, arguments}`, an object that `/invoke` takes as it is.
///
/// No argument is required, or a model would invent those that the user has not given; a dry run names them instead.
/// The root is a plain object, because providers refuse alternatives there.
pub fn schema<'a>(skills: impl Iterator<Item = &'a Skill>) -> Value {
    let (mut names, mut alternatives, mut definitions) = (Vec::new(), Vec::new(), Map::new());
    for (number, skill) in skills.enumerate() {
        let mut schema = crate::provider::without_extensions(skill.parameters.visible());
        rename_references(&mut schema, number);
        let Value::Object(mut schema) = schema else { continue };
        if let Some(Value::Object(own)) = schema.shift_remove("$defs") {
            definitions.extend(own.into_iter().map(|(name, schema)| (format!("{name}_{number}"), schema)));
        }
        let needed = schema.shift_remove("required").map(|names| format!(" It needs {names}.")).unwrap_or_default();
        let description = format!("For {}: {}{needed}", skill.name, clip(&skill.description, 200));
        schema.insert("description".into(), description.into());
        names.push(&skill.name);
        alternatives.push(schema);
    }
    let mut schema = json!({
        "type": "object",
        "properties": {
            "skill": {"type": "string", "enum": names},
            "reason": {"type": "string", "description": "Why this skill fits the request, in one sentence."},
            "arguments": {"description": "Leave out what the user has not said.", "anyOf": alternatives},
        },
        "required": ["skill", "reason", "arguments"],
        "additionalProperties": false,
    });
    if !definitions.is_empty() {
        schema["$defs"] = definitions.into();
    }
    schema
}

/// Appends the skill's `number` to each `$ref`. The `$defs` of all the skills are merged, and two of them may use the
/// same name.
fn rename_references(schema: &mut Value, number: usize) {
    if let Some(name) = tree::referenced(schema) {
        schema["$ref"] = format!("{DEFS_PREFIX}{name}_{number}").into();
    }
    let children = schema.as_object_mut().map(tree::children_mut).unwrap_or_default();
    children.into_iter().for_each(|child| rename_references(child, number));
}
