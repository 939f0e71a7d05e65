//! Tests that converted schemas obey their provider's rules, and that arguments written for them map back.

use proptest::prelude::*;
use serde_json::{Value, json};

use super::{SchemaTarget, loose, strict};
use crate::{
    json::JsonText,
    schema::Bounds,
    schema::{Parameters, key_alias},
    testing::{object_with_instance, seeded},
};

/// Checks a subschema against the providers' rules.
fn check(node: &Value, target: SchemaTarget, is_strict: bool) {
    let Some(keywords) = node.as_object() else { return };
    let has = |keyword: &str| keywords.contains_key(keyword);
    assert!(!["allOf", "oneOf", "const", "not"].into_iter().any(has), "{node}");
    assert!(!keywords.keys().any(|keyword| keyword.starts_with("x-")), "{node}");
    assert!(node["type"] != "array" || has("items"), "{node}");
    assert!(!has("$ref") || keywords.len() == 1 && target != SchemaTarget::Gemini, "{node}");
    let names: Vec<_> = node["properties"].as_object().into_iter().flatten().map(|(name, _)| name.as_str()).collect();
    if target == SchemaTarget::Anthropic {
        assert!(
            names.iter().all(|name| name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))),
            "{node}"
        );
    }
    if is_strict {
        assert!(["type", "anyOf", "$ref"].into_iter().any(has) && !has("minLength") && !has("pattern"), "{node}");
        assert!(!has("properties") || node["additionalProperties"] == false, "{node}");
        match target {
            SchemaTarget::Openai => assert!(!has("properties") || node["required"] == json!(names), "{node}"),
            _ => assert!(!["$ref", "maximum", "exclusiveMinimum", "multipleOf"].into_iter().any(has), "{node}"),
        }
    }
    let named = ["properties", "$defs"].into_iter().filter_map(|it| node[it].as_object()).flat_map(|map| map.values());
    let listed = node["anyOf"].as_array().into_iter().flatten();
    let children = named.chain(listed).chain([&node["items"], &node["additionalProperties"]]);
    children.for_each(|child| check(child, target, is_strict));
}

/// The value as a model writes it for a converted schema: under aliases, and with null for each absent required key.
fn as_written(value: &Value, schema: &Value) -> Value {
    let branches = || std::iter::once(schema).chain(schema["anyOf"].as_array().into_iter().flatten());
    let part = |keyword: &str| branches().find(|it| it.get(keyword).is_some()).unwrap_or(&Value::Null);
    match value {
        Value::Array(items) => items.iter().map(|item| as_written(item, &part("items")["items"])).collect(),
        Value::Object(fields) => {
            let (schema, mut written) = (part("properties"), json!({}));
            for name in schema["required"].as_array().into_iter().flatten() {
                written[name.as_str().unwrap()] = Value::Null;
            }
            for (name, field) in fields {
                let name =
                    key_alias(name).filter(|alias| schema["properties"].get(alias).is_some()).unwrap_or(name.clone());
                written[&name] = as_written(field, &schema["properties"][&name]);
            }
            written
        }
        scalar => scalar.clone(),
    }
}

#[test]
fn a_root_union_offers_every_branch_and_requires_what_they_share() {
    let branch = |name: &str| json!({"required": ["id", name], "properties": {"id": {"type": "integer"}, name: {}}});
    let converted = loose(&json!({"oneOf": [branch("a"), branch("b")]}), SchemaTarget::Openai).unwrap();
    assert_eq!(converted["properties"].as_object().unwrap().keys().collect::<Vec<_>>(), ["id", "a", "b"]);
    assert_eq!((&converted["type"], &converted["required"]), (&json!("object"), &json!(["id"])));
}

#[test]
fn a_reference_that_only_reaches_the_description_is_written_out_and_leaves_no_definition() {
    let by_size = json!({"type": "object", "propertyNames": {"$ref": "#/$defs/Size"}});
    let schema = json!({"properties": {"stock": by_size}, "$defs": {"Size": {"enum": ["S", "M"]}}});
    let (parameters, _) = Parameters::compile(schema).unwrap();
    let stock = json!({"type": "object", "description": r#"(propertyNames: {"enum":["S","M"]})"#});
    let expected = json!({"type": "object", "properties": {"stock": stock}});
    let mut converted = loose(parameters.visible(), SchemaTarget::Openai).unwrap();
    converted.as_object_mut().unwrap().shift_remove("additionalProperties");
    assert_eq!(converted, expected);

    let (parameters, _) = Parameters::compile(json!({"type": "object", "propertyNames": {"$ref": "#"}})).unwrap();
    assert_eq!(loose(parameters.visible(), SchemaTarget::Openai).unwrap().get("$defs"), None);
}

#[test]
fn only_an_outcome_that_can_apply_offers_its_properties() {
    for (condition, offered) in
        [(None, ""), (Some(json!(true)), "a"), (Some(json!(false)), "b"), (Some(json!({})), "ab")]
    {
        let mut schema = json!({"then": {"properties": {"a": {}}}, "else": {"properties": {"b": {}}}});
        schema.as_object_mut().unwrap().extend(condition.map(|condition| ("if".into(), condition)));
        let converted = loose(&schema, SchemaTarget::Openai).unwrap();
        assert_eq!(converted["properties"].as_object().unwrap().keys().cloned().collect::<String>(), offered);
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn every_form_obeys_its_provider_and_its_arguments_map_back((schema, arguments) in object_with_instance()) {
        let (parameters, _) = Parameters::compile(schema).unwrap();
        for target in [SchemaTarget::Openai, SchemaTarget::Anthropic, SchemaTarget::Gemini] {
            let loose_form = loose(parameters.visible(), target).unwrap();
            let strict = strict(&loose_form, target, false).map(|(schema, _)| (schema, true));
            for (converted, is_strict) in strict.into_iter().chain([(loose_form, false)]) {
                prop_assert!(converted["type"] == "object" && converted.get("anyOf").is_none());
                check(&converted, target, is_strict);
                let written = as_written(&arguments, &converted);
                prop_assert!(jsonschema::is_valid(&converted, &written), "{written} for {converted}");
                let accepted = parameters.accept(JsonText::of(&written).view(), Bounds::generous(64), &mut Vec::new());
                prop_assert_eq!(&accepted.unwrap(), &arguments);
            }
        }
    }
}
