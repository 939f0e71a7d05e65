//! The form of an `output` schema that MCP clients are given.
//!
//! A client checks each result against it with a validator of its own, and throws the result away if that fails, even
//! after a write. So this form accepts all that the gateway does: it keeps only the keywords that every validator reads
//! alike.

use serde_json::{Value, json};

use super::keywords::{Keywords, move_to_description, without_extensions};
use crate::{schema::tree, text::is_in};

/// The only field of a structured result that stands for one which cannot be given as it is.
pub const TEXT_FIELD: &str = "skillgate_text";

const KEPT_KEYWORDS: &str = "type title description default examples deprecated enum const properties required \
    additionalProperties items anyOf allOf $ref $defs minimum maximum minLength maxLength minItems maxItems";
/// The gateway does not check a result's formats, and validators differ on patterns and round numbers to floats.
const DESCRIBED_KEYWORDS: &str = "format pattern multipleOf exclusiveMinimum exclusiveMaximum uniqueItems prefixItems";
/// At the root, these would refuse a result that has only `TEXT_FIELD`.
const DROPPED_AT_ROOT: &str = "enum const anyOf allOf $ref";
/// References can go round in a circle, so the search for the root's fields ends after this many parts.
const MAX_ROOT_PARTS: usize = 200;
/// JavaScript finds these in every object, so its validators check them even where they are absent.
const INHERITED_KEYS: &str =
    "constructor toString toLocaleString valueOf hasOwnProperty isPrototypeOf propertyIsEnumerable __proto__";

pub fn listed_output(schema: &Value) -> Value {
    let mut schema = without_extensions(schema);
    loosen(&mut schema);
    let (mut fields, mut parts_left) = (Keywords::new(), MAX_ROOT_PARTS);
    collect_fields(&schema, &schema["$defs"], true, &mut parts_left, &mut fields);
    if let Value::Object(root) = &mut schema {
        root.retain(|keyword, _| !is_in(DROPPED_AT_ROOT, keyword));
        move_to_description(root, |keyword, _| keyword == "required");
    }
    let description = "Stands in place of the other fields, as when the result is too large and this is its outline.";
    // Where there are `properties`, FastMCP's client gives a program those alone. So a free-form result must not get
    // any.
    if fields.is_empty() {
        schema["patternProperties"] = json!({format!("^{TEXT_FIELD}$"): {"description": description}});
    } else {
        fields.insert(TEXT_FIELD.into(), json!({"description": description}));
        schema["properties"] = fields.into();
    }
    let defs = schema["$defs"].take();
    tree::with_defs(schema, &defs)
}

/// Gathers the fields of a root and of the parts that it is made of. A field of a part that need not apply has no
/// rules.
fn collect_fields(part: &Value, defs: &Value, applies: bool, parts_left: &mut usize, fields: &mut Keywords) {
    let Some(left) = parts_left.checked_sub(1) else { return };
    *parts_left = left;
    for (name, field) in part["properties"].as_object().into_iter().flatten() {
        fields.entry(name).or_insert_with(|| if applies { field.clone() } else { json!({}) });
    }
    let list = |keyword: &str| part[keyword].as_array().into_iter().flatten();
    let always = tree::referenced(part).map(|name| &defs[name]).into_iter().chain(list("allOf"));
    for (inner, applies) in always.map(|inner| (inner, applies)).chain(list("anyOf").map(|inner| (inner, false))) {
        collect_fields(inner, defs, applies, parts_left, fields);
    }
}

fn loosen(schema: &mut Value) {
    let Value::Object(node) = schema else {
        // Clients of the legacy revisions refuse a whole list of tools in which a property's schema is a boolean.
        *schema = json!({});
        return;
    };
    // These two keywords cover only what their neighbours leave, and those are taken out.
    for (neighbour, dependent) in [("prefixItems", "items"), ("patternProperties", "additionalProperties")] {
        if node.contains_key(neighbour) {
            node.shift_remove(dependent);
        }
    }
    // JavaScript's validators do not count this key among the declared ones.
    if node.get("properties").is_some_and(|properties| properties.get("__proto__").is_some()) {
        node.shift_remove("additionalProperties");
    }
    // Once its branches are looser, a value may fit more than one.
    if let Some(branches) = node.shift_remove("oneOf") {
        node.entry("anyOf").or_insert(branches);
    }
    move_to_description(node, |keyword, _| is_in(DESCRIBED_KEYWORDS, keyword));
    node.retain(|keyword, value| is_in(KEPT_KEYWORDS, keyword) && (keyword != "enum" || *value != json!([])));
    if let Some(Value::Object(properties)) = node.get_mut("properties") {
        properties.iter_mut().filter(|(key, _)| is_in(INHERITED_KEYS, key)).for_each(|(_, it)| *it = json!({}));
    }
    loosen_children(node);
}

/// A boolean stays under `additionalProperties`, where every client takes it, and generates its types by it.
fn loosen_children(node: &mut Keywords) {
    let is_open = node.get("additionalProperties").and_then(Value::as_bool);
    tree::children_mut(node).into_iter().for_each(loosen);
    node.extend(is_open.map(|is_open| ("additionalProperties".into(), is_open.into())));
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::select};

    use super::*;
    use crate::{json::JsonText, schema::OutputSchema};

    fn schemas() -> impl Strategy<Value = Value> {
        let leaf = select(vec![
            json!(true),
            json!(false),
            json!({"type": "string", "format": "date-time"}),
            json!({"type": "string", "pattern": "^(?<year>\\d{4})"}),
            json!({"type": "number", "multipleOf": 0.1}),
            json!({"type": ["integer", "null"], "minimum": 0}),
            json!({"format": "email"}),
        ]);
        leaf.prop_recursive(3, 12, 2, |inner| {
            (inner.clone(), inner, 0..8).prop_map(|(a, b, shape)| match shape {
                0 => json!({"oneOf": [a, b]}),
                1 => json!({"not": a, "anyOf": [b]}),
                2 => json!({"prefixItems": [a], "items": b}),
                3 => json!({"patternProperties": {"^a": a}, "additionalProperties": b}),
                4 => json!({"if": a, "else": b}),
                5 => json!({"allOf": [a], "unevaluatedProperties": b}),
                6 => json!({"items": a, "contains": b}),
                _ => json!({"properties": {"a": a}, "required": ["a"], "additionalProperties": b}),
            })
        })
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_strict_validator_of_either_draft_takes_what_the_gateway_takes(field in schemas(), root in schemas()) {
            let declared = json!({"type": "object", "properties": {"a": field}, "required": ["a"], "anyOf": [root]});
            let Ok(declared) = OutputSchema::compile(declared) else { return Ok(()) };
            let scalars = [json!("2026-01-01T10:00:00"), json!(0.3), json!(3), Value::Null];
            let values = scalars.iter().flat_map(|it| [it.clone(), json!([it]), json!([it, 3]), json!({"a": it, "b": 3})]);
            let accepted = values.map(|it| json!({"a": it})).filter(|it| declared.check(JsonText::of(it).view()).is_ok());
            let listed = listed_output(declared.schema());
            for result in accepted.chain([json!({TEXT_FIELD: "An outline."})]) {
                for draft in [jsonschema::Draft::Draft7, jsonschema::Draft::Draft202012] {
                    let client = jsonschema::options().with_draft(draft).should_validate_formats(true).build(&listed).unwrap();
                    prop_assert!(client.is_valid(&result), "{} refuses {}", listed, result);
                }
            }
        }
    }
}
