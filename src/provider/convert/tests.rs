//! Tests that converted schemas obey their provider's rules, and that arguments written for them map back.

use proptest::{prelude::*, sample::subsequence};
use serde_json::{Value, json};

use super::{SchemaTarget, loose, reduce_root, strict};
use crate::{
    json::JsonText,
    schema::Bounds,
    schema::{Parameters, key_alias},
    testing::{object_with_instance, seeded},
};

const TARGETS: [SchemaTarget; 5] = {
    use SchemaTarget::*;
    [OpenaiChat, OpenaiResponses, Anthropic, Bedrock, Gemini]
};

/// Checks a subschema against the providers' rules.
fn check(node: &Value, target: SchemaTarget, is_strict: bool) {
    let Some(keywords) = node.as_object() else { return };
    let has = |keyword: &str| keywords.contains_key(keyword);
    assert!(!["allOf", "oneOf", "const", "not"].into_iter().any(has), "{node}");
    assert!(!keywords.keys().any(|keyword| keyword.starts_with("x-")), "{node}");
    assert!(node["type"] != "array" || has("items"), "{node}");
    assert!(!has("$ref") || keywords.len() == 1 && target.follows_references(), "{node}");
    assert!(!has("pattern") && node["maximum"] != u64::MAX, "{node}");
    let names: Vec<_> = node["properties"].as_object().into_iter().flatten().map(|(name, _)| name.as_str()).collect();
    if target.is_anthropic() {
        assert!(
            names.iter().all(|name| name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))),
            "{node}"
        );
    }
    if is_strict {
        assert!(["type", "anyOf", "$ref"].into_iter().any(has) && !has("minLength"), "{node}");
        assert!(!has("properties") || node["additionalProperties"] == false, "{node}");
        if target.is_openai() {
            assert!(!has("properties") || node["required"] == json!(names), "{node}");
        } else {
            assert!(!["$ref", "maximum", "exclusiveMinimum", "multipleOf"].into_iter().any(has), "{node}");
            assert!(!has("enum") || node["type"].is_string(), "{node}");
            assert!(!has("anyOf") || !has("type"), "{node}");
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
    let converted = loose(&json!({"oneOf": [branch("a"), branch("b")]}), SchemaTarget::OpenaiResponses).unwrap();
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
    let mut converted = loose(parameters.visible(), SchemaTarget::OpenaiResponses).unwrap();
    converted.as_object_mut().unwrap().shift_remove("additionalProperties");
    assert_eq!(converted, expected);

    let (parameters, _) = Parameters::compile(json!({"type": "object", "propertyNames": {"$ref": "#"}})).unwrap();
    assert_eq!(loose(parameters.visible(), SchemaTarget::OpenaiResponses).unwrap().get("$defs"), None);
}

#[test]
fn only_an_outcome_that_can_apply_offers_its_properties() {
    for (condition, offered) in
        [(None, ""), (Some(json!(true)), "a"), (Some(json!(false)), "b"), (Some(json!({})), "ab")]
    {
        let mut schema = json!({"then": {"properties": {"a": {}}}, "else": {"properties": {"b": {}}}});
        schema.as_object_mut().unwrap().extend(condition.map(|condition| ("if".into(), condition)));
        let converted = loose(&schema, SchemaTarget::OpenaiResponses).unwrap();
        assert_eq!(converted["properties"].as_object().unwrap().keys().cloned().collect::<String>(), offered);
    }
}

/// A required property's schema in the loose and in the strict form.
fn forms(property: Value, target: SchemaTarget) -> [Value; 2] {
    let loose_form = loose(&json!({"properties": {"a": property}, "required": ["a"]}), target).unwrap();
    let strict_form = strict(&loose_form, target, false).map(|(schema, _)| schema).unwrap_or_default();
    [loose_form, strict_form].map(|form| form["properties"]["a"].clone())
}

#[test]
fn a_pattern_is_sent_only_to_the_engines_that_compile_it() {
    let (everywhere, nowhere) = ([true; 4], [false; 4]);
    let (not_for_chat, not_for_strict) = ([false, true, true, true], [true, true, true, false]);
    let only_for_responses_and_loose = [false, true, true, false];
    for (patterns, expected) in [
        (r"^[A-Z]-[0-9]+$ ^(a|b)?[^c]*$ ^[a-z0-9_-]{1,100}$", everywhere),
        (r"^\d{4}-\d{2}$ [a-z] ^a$|^b$ ^(?:a|\.)+?$ ^[\w.-]{2,}\/\x00$", not_for_chat),
        (r"^[a-z]{1,101}$ ^.{5}$ ^[^a]{2}$ ^(a|b){0,7}$ ^[一-龥]{2}$", not_for_strict),
        (r"^\S{2}$ ^[\s\S]{1,9}$", only_for_responses_and_loose),
        (r"^(?!admin).+$ ^(?=a) (?<!a)b ^(a)\1$ \bb ^\p{L}$ ^[\pL]$ ^[^\0]*$ ^\u0041$ ^\x{41}$ \Aa\z", nowhere),
        (r"(?i)a ^(?i:a)$ ^(?<n>a)$ ^(?P<n>a)$ ^[\w-.]$ ^[^]$ ^[]a]$ ^[[:alpha:]]$ ^[a&&b]$ ^a++$ ^*a", nowhere),
        (r"^a{1001}$ ^(a{40}){40}$ ^a{1,99999999999}$", nowhere),
    ] {
        for pattern in patterns.split(' ') {
            let forms = |target| forms(json!({"type": "string", "pattern": pattern}), target);
            let ([chat, strict_chat], [responses, strict_responses], [anthropic, strict_anthropic]) =
                (forms(TARGETS[0]), forms(TARGETS[1]), forms(TARGETS[2]));
            assert_eq!((&chat, &responses), (&strict_chat, &strict_responses));
            for (form, is_kept) in [chat, responses, anthropic, strict_anthropic].into_iter().zip(expected) {
                let described = json!({"type": "string", "description": format!("(pattern: {})", json!(pattern))});
                assert_eq!(form, if is_kept { json!({"type": "string", "pattern": pattern}) } else { described });
            }
        }
    }
}

#[test]
fn a_number_that_a_provider_cannot_hold_moves_to_the_description() {
    for (keyword, value) in [
        ("maximum", "9223372036854775807"),
        ("minimum", "-9007199254740992"),
        ("exclusiveMaximum", "1e+400"),
        ("default", "18446744073709551615"),
        ("enum", "[1,18446744073709551615]"),
        ("examples", "[18446744073709551615]"),
    ] {
        let property = json!({"type": "integer", keyword: value.parse::<Value>().unwrap()});
        for target in TARGETS {
            let expected = json!({"type": "integer", "description": format!("({keyword}: {value})")});
            assert_eq!(forms(property.clone(), target)[0], expected);
        }
    }
    let largest = json!({"type": "integer", "maximum": 9_007_199_254_740_991_u64});
    assert_eq!(forms(largest.clone(), SchemaTarget::OpenaiChat), [largest.clone(), largest]);
    let long = json!({"type": "string", "maxLength": 2000});
    assert_eq!(forms(long.clone(), SchemaTarget::OpenaiChat)[0]["description"], "(maxLength: 2000)");
    assert_eq!(forms(long.clone(), SchemaTarget::OpenaiResponses)[0], long);
}

#[test]
fn anthropics_strict_enums_have_one_type_each() {
    let text = json!({"type": "string", "enum": ["a"]});
    for (property, expected) in [
        (
            json!({"type": ["string", "null"], "enum": ["a", null], "description": "d", "pattern": "^a$"}),
            json!({"description": "d", "anyOf": [text, {"type": "null"}]}),
        ),
        (json!({"enum": ["a", 1]}), json!({"anyOf": [{"type": "integer", "enum": [1]}, text]})),
        (json!({"type": ["string", "null"], "enum": ["a"]}), text.clone()),
        (json!({"type": "string", "enum": ["a", null]}), text.clone()),
        (json!({"type": "number", "enum": [1, 2.5]}), json!({"type": "number", "enum": [1, 2.5]})),
        (json!({"type": "string", "enum": [1]}), Value::Null),
    ] {
        assert_eq!(forms(property, SchemaTarget::Anthropic)[1], expected);
    }
}

fn scalars() -> Vec<Value> {
    vec![json!("a"), json!("1"), json!(1), json!(2.0), json!(2.5), json!(true), Value::Null]
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn splitting_an_enum_by_type_changes_no_verdict(
        types in subsequence(vec!["string", "integer", "number", "boolean", "null"], 1..4),
        options in subsequence(scalars(), 1..5),
    ) {
        let property = json!({"type": types, "enum": options});
        let allowed = |schema: &Value| Vec::from_iter(scalars().into_iter().filter(|it| jsonschema::is_valid(schema, it)));
        let [_, split] = forms(property.clone(), SchemaTarget::Anthropic);
        check(&split, SchemaTarget::Anthropic, true);
        prop_assert_eq!(if split.is_null() { Vec::new() } else { allowed(&split) }, allowed(&property));
    }

    #[test]
    fn every_form_obeys_its_provider_and_its_arguments_map_back((schema, arguments) in object_with_instance()) {
        let (parameters, _) = Parameters::compile(schema).unwrap();
        for target in TARGETS {
            let mut loose_form = loose(parameters.visible(), target).unwrap();
            let strict = strict(&loose_form, target, false).map(|(schema, _)| (schema, true));
            if target == SchemaTarget::Bedrock {
                reduce_root(&mut loose_form);
                let mut keywords = loose_form.as_object().unwrap().keys();
                prop_assert!(keywords.all(|keyword| ["type", "properties", "required"].contains(&keyword.as_str())));
            }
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
