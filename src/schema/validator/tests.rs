//! Tests that text, trees and the replaced keywords get the verdicts that the `jsonschema` crate gives on its own.

use proptest::{prelude::*, sample::select};
use serde_json::{Map, Value, json};

use super::Validator;
use crate::{
    json::JsonText,
    schema::{
        OutputSchema,
        instance::Instance,
        violations::{Fault, Violations},
    },
    testing::{object_with_instance, seeded},
};

const KEYS: [&str; 4] = ["a", "b", "admin", "q\"库"];

/// Numbers of which many are equal, or differ only past the digits of a double.
fn numbers() -> impl Strategy<Value = Value> {
    let special = "0 -0 0.0 0e5 1 1.0 1e0 10e-1 0.1e1 0.1 0.10 1e-1 -1 -1.0 2.5 25e-1 100 1e2 1E+2 0.3 0.03 1e400 1e-300 \
        1000000000000000000000001 1000000000000000000000002 1.000000000000000000000001e24 0.30000000000000000001";
    let written = prop_oneof![
        2 => select(Vec::from_iter(special.split_whitespace())).prop_map(String::from),
        1 => r"-?(0|[1-9][05]{0,2})(\.[025]{1,3})?(e-?[0-3])?",
    ];
    written.prop_map(|written| written.parse().unwrap())
}

fn values() -> impl Strategy<Value = Value> {
    let other = select(vec![json!(null), json!(true), json!(false), json!(""), json!("1"), json!("admin\n库")]);
    prop_oneof![numbers(), other].prop_recursive(3, 16, 4, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
            prop::collection::vec((select(&KEYS[..]), inner), 0..4).prop_map(Value::from_iter),
        ]
    })
}

fn number_keywords() -> impl Strategy<Value = Value> {
    let bound = select(vec!["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "const"]);
    let divisor = select(vec!["1", "3", "0.1", "0.25", "1e-2", "5e1", "8", "1000000000000000000000001"]);
    prop_oneof![
        (bound, numbers()).prop_map(|(keyword, limit)| json!({keyword: limit})),
        divisor.prop_map(|divisor| json!({"multipleOf": divisor.parse::<Value>().unwrap()})),
    ]
}

fn schemas() -> impl Strategy<Value = Value> {
    let plain = json!([
        {"type": "integer"}, {"type": ["string", "null"]}, {"type": "array"}, {"type": "object"}, {"uniqueItems": true},
        {"maxItems": 1}, {"minItems": 2}, {"maxProperties": 1}, {"minLength": 1}, {"maxLength": 6},
        {"required": ["a"]}, {"required": ["b", "q\"库"]}, {"dependentRequired": {"a": ["admin"]}},
        {"pattern": "^(?!admin)"}, {"pattern": "(?<!a)d|^1$"}, {"pattern": "^\\d$"},
        {"additionalProperties": false}, {"unevaluatedProperties": false}, {"unevaluatedItems": false},
    ]);
    let leaf = prop_oneof![
        4 => select(plain.as_array().unwrap().clone()),
        1 => number_keywords(),
        1 => prop::collection::vec(values(), 1..4).prop_map(|options| json!({"enum": options})),
    ];
    leaf.prop_recursive(3, 16, 3, |inner| {
        let one = "items contains not if then else additionalProperties propertyNames unevaluatedProperties";
        let (list, named) = (vec!["allOf", "anyOf", "oneOf", "prefixItems"], vec!["properties", "dependentSchemas"]);
        let keyword = prop_oneof![
            inner.clone(),
            (select(Vec::from_iter(one.split(' '))), inner.clone()).prop_map(|(name, it)| json!({name: it})),
            (select(list), prop::collection::vec(inner.clone(), 1..3)).prop_map(|(name, it)| json!({name: it})),
            (select(named), select(&KEYS[..]), inner.clone()).prop_map(|(name, key, it)| json!({name: {key: it}})),
            (select(vec!["^a", "^(?!admin)"]), inner).prop_map(|(key, it)| json!({"patternProperties": {key: it}})),
        ];
        let merge = |parts: Vec<Value>| Map::from_iter(parts.iter().flat_map(|it| it.as_object().unwrap().clone()));
        prop::collection::vec(keyword, 1..4).prop_map(move |parts| merge(parts).into())
    })
}

fn assert_same_verdicts(schema: &Value, values: &[Value]) {
    let (library, own) = (jsonschema::draft202012::new(schema).unwrap(), Validator::new(schema, false).unwrap());
    for value in values {
        let text = JsonText::of(value);
        let verdicts = [Instance::Tree(value), Instance::Text(text.view())].map(|instance| own.is_valid(instance));
        assert_eq!(verdicts, [library.is_valid(value); 2], "{value} against {schema}");
    }
}

/// The same value with its keys in the opposite order, and its integers written with a fraction.
fn rewritten(value: &Value) -> Value {
    match value {
        Value::Number(number) if number.is_i64() => format!("{number}.00").parse().unwrap(),
        Value::Array(items) => items.iter().map(rewritten).collect(),
        Value::Object(fields) => fields.iter().rev().map(|(key, field)| (key.clone(), rewritten(field))).collect(),
        other => other.clone(),
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_schema_gives_the_verdict_of_the_library(schema in schemas(), values in prop::collection::vec(values(), 16)) {
        assert_same_verdicts(&schema, &values);
    }

    #[test]
    fn references_give_the_verdict_of_the_library(
        (schema, valid) in object_with_instance(),
        (_, other) in object_with_instance(),
    ) {
        assert_same_verdicts(&schema, &[valid, other]);
    }

    #[test]
    fn numbers_are_compared_and_divided_as_the_library_does(
        schema in number_keywords(),
        numbers in prop::collection::vec(numbers(), 24),
    ) {
        assert_same_verdicts(&schema, &numbers);
    }

    #[test]
    fn items_are_unique_when_the_library_says_so(
        items in prop::collection::vec(values(), 1..5),
        numbers in prop::collection::vec(numbers(), 2..6),
    ) {
        let with_twin = items.iter().cloned().chain([rewritten(&items[0])]).collect();
        assert_same_verdicts(&json!({"uniqueItems": true}), &[items.into(), numbers.into(), with_twin]);
    }

    #[test]
    fn text_gets_the_same_messages_as_a_tree(schema in schemas(), values in prop::collection::vec(values(), 8)) {
        let graph = OutputSchema::compile(schema).unwrap().graph;
        for value in values.iter().filter(|value| !graph.is_valid(0, *value)) {
            let sentences = |instance| Violations::of(&graph, Fault::Invalid, instance, 10_000_000).sentences();
            let text = JsonText::of(value);
            prop_assert_eq!(sentences(Instance::Text(text.view())), sentences(value.into()));
        }
    }
}

/// The library reads such a number as zero when it compares it to a limit of `0.0`.
#[test]
fn a_number_too_small_for_a_double_is_still_above_zero() {
    let tiny: Value = "1e-400".parse().unwrap();
    let is_valid = |schema| Validator::new(&schema, false).unwrap().is_valid(Instance::Tree(&tiny));
    assert!(!is_valid(json!({"maximum": 0.0})) && is_valid(json!({"exclusiveMinimum": 0.0})));
}

#[test]
fn fields_are_found_anywhere_in_a_wide_object() {
    let wide =
        |last: Value| Value::from_iter((0..100).map(|n| (format!("k{n}"), json!(n))).chain([("z".into(), last)]));
    for schema in [
        json!({"required": ["k0", "k99", "z"], "properties": {"z": {"type": "string"}}}),
        json!({"dependentRequired": {"k98": ["k97"]}, "dependentSchemas": {"k96": {"required": ["absent"]}}}),
        json!({"oneOf": [{"properties": {"z": {"const": "a"}}}, {"properties": {"z": {"const": "b"}}}]}),
        json!({"const": rewritten(&wide(json!(1)))}),
    ] {
        assert_same_verdicts(&schema, &[wide(json!("a")), wide(json!(1))]);
    }
}
