//! Tests of compiling schemas, and of decoding and accepting arguments.

use proptest::prelude::*;
use serde_json::{Value, json};

use super::{Bounds, OutputSchema, Parameters, Rejection, decode};
use crate::{
    json::{JsonText, TreeSize},
    testing::{object_with_instance, seeded},
};

fn accept(schema: &Value, arguments: &Value) -> Result<Value, String> {
    let (parameters, _) = Parameters::compile(schema.clone()).unwrap();
    let bounds = Bounds { nesting: 64, room: TreeSize { values: 1000, bytes: 1 << 20 } };
    match parameters.accept(JsonText::of(arguments).view(), bounds, &mut Vec::new()) {
        Ok(accepted) => Ok(accepted.view().to_value()),
        Err(Rejection::Invalid(failure)) => Err(failure.message),
        Err(Rejection::NoRoom) => Err("no room".into()),
    }
}

#[test]
fn older_dialects_keep_their_meaning() {
    let schema = json!({
        "definitions": {"size": {"type": "integer", "minimum": 0, "exclusiveMinimum": true}},
        "properties": {
            "size": {"$ref": "#/definitions/size"},
            "pair": {"type": "array", "items": [{"type": "integer"}, {"type": "string"}]},
            "note": {"type": "string", "nullable": true},
        },
    });
    let sent = json!({"size": "1", "pair": ["2", "3"], "note": null});
    assert_eq!(accept(&schema, &sent), Ok(json!({"size": 1, "pair": [2, "3"], "note": null})));
    assert!(accept(&schema, &json!({"size": 0})).is_err());
}

#[test]
fn a_reference_outside_the_schema_is_refused() {
    for reference in ["https://schemas.example/a.json", "file:///a.json", "#/$defs/absent"] {
        assert!(Parameters::compile(json!({"properties": {"a": {"$ref": reference}}})).is_err(), "{reference}");
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn valid_arguments_are_left_alone((schema, arguments) in object_with_instance()) {
        prop_assert_eq!(accept(&schema, &arguments), Ok(arguments));
    }

    #[test]
    fn values_sent_as_strings_come_back((schema, arguments) in object_with_instance()) {
        let mut sent = arguments.clone();
        for (name, value) in sent.as_object_mut().unwrap() {
            if schema["properties"][name]["type"].as_str().is_some_and(|kind| kind != "string") {
                *value = value.to_string().into();
            }
        }
        prop_assert_eq!(accept(&schema, &sent), Ok(arguments));
    }

    #[test]
    fn normalizing_twice_changes_nothing_more((schema, _) in object_with_instance(), (_, any) in object_with_instance()) {
        if let Ok(once) = accept(&schema, &any) {
            prop_assert_eq!(accept(&schema, &once), Ok(once));
        }
    }

    #[test]
    fn no_prefix_of_an_object_is_accepted((_, arguments) in object_with_instance(), is_fenced: bool) {
        let (fence, whole) = (if is_fenced { "```json\n" } else { "" }, arguments.to_string());
        let read = |text: &str| decode(Value::from(format!("{fence}{text}")).into(), 64, &mut Vec::new()).map(|it| it.view().to_value()).ok();
        prop_assert_eq!(read(&whole), Some(arguments));
        for (end, _) in whole.char_indices().skip(1) {
            prop_assert_eq!(read(&whole[..end]), None);
        }
    }
}

#[test]
fn a_stray_schema_warns_beside_properties_and_is_refused_in_their_place() {
    let stray = json!({"type": "object"});
    assert_eq!(Parameters::compile(json!({"properties": {"a": {}}, "results": stray})).unwrap().1.len(), 1);
    assert!(Parameters::compile(json!({"type": "object", "results": stray})).is_err());
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn an_accepted_number_is_within_its_bounds_as_a_double(
        written in "0\\.9{14,19}[0-9]|0\\.[0-9]{1,20}|[1-9]e-3[0-4][0-9]|9\\.9{14,19}e-1",
    ) {
        let schema = json!({"properties": {"n": {"exclusiveMinimum": 0, "exclusiveMaximum": 1}}});
        let (sent, double) = (json!({"n": written.parse::<Value>().unwrap()}), written.parse::<f64>().unwrap());
        prop_assert_eq!(accept(&schema, &sent).ok(), (0.0 < double && double < 1.0).then_some(sent));
    }
}

#[test]
fn normalizing_needs_as_much_room_as_it_adds() {
    for (property, sent) in [
        (json!({"items": {"properties": {"tags": {"default": ["a", "b"]}}}}), json!([{"x": 1}, {"x": 2}])),
        (json!({"properties": {"a": {"default": {}, "properties": {"b": {"default": 1}}}}}), json!({})),
        (json!({"type": "array"}), json!("[{},{},[1]]")),
        (json!({"enum": ["a much longer word"], "x-aliases": {"a much longer word": ["w"]}}), json!("w")),
        (json!({"type": "integer"}), "1e300".parse().unwrap()),
    ] {
        let (parameters, _) = Parameters::compile(json!({"properties": {"p": property}})).unwrap();
        let sent = JsonText::of(&json!({"p": sent}));
        let accept = |values, bytes| {
            let (bounds, mut repairs) = (Bounds { nesting: 64, room: TreeSize { values, bytes } }, Vec::new());
            let outcome = parameters.accept(sent.view(), bounds, &mut repairs);
            assert_eq!(repairs.is_empty(), matches!(outcome, Err(Rejection::NoRoom)), "{sent:?}");
            outcome.ok()
        };
        let (before, after) = (sent.view().tree_size(), accept(99, 9999).unwrap().view().tree_size());
        let (values, bytes) = (after.values - before.values, after.bytes - before.bytes);
        // A comma is counted for each new entry, although the first in an object has none.
        assert!(accept(values, bytes + 2).is_some(), "{sent:?}");
        assert!(accept(values, bytes - 1).is_none(), "{sent:?}");
        assert!(values == 0 || accept(values - 1, 9999).is_none(), "{sent:?}");
    }
}

#[test]
fn an_object_is_too_long_only_if_dropping_cannot_shorten_it_enough() {
    let properties = json!({"a": {"type": "integer"}, "b": {"type": "integer"}, "c": {"x-hidden": true}});
    let schema = json!({"maxProperties": 1, "properties": properties});
    assert_eq!(accept(&schema, &json!({"a": "1", "b": null, "c": 3})), Ok(json!({"a": 1})));
    let message = "The arguments object must have at most 1 property; got 2. Correct it and call again.";
    assert_eq!(accept(&schema, &json!({"a": "1", "b": "2"})), Err(message.into()));
}

#[test]
fn only_backtracking_recursion_and_great_size_make_a_schema_costly() {
    let many = Value::from_iter((0..2000).map(|n| (format!("p{n}"), json!({}))));
    for (property, is_costly) in [
        (json!({"type": "array", "uniqueItems": true, "items": {"pattern": "^(a+)+\\b$"}}), false),
        (json!({"not": {"pattern": "(a+)\\1"}}), true),
        (json!({"patternProperties": {"^(?!x)": {}}}), true),
        (json!({"items": {"$ref": "#"}}), true),
        (json!({"properties": many}), true),
    ] {
        let schema = json!({"properties": {"p": property}});
        assert_eq!(Parameters::compile(schema.clone()).unwrap().0.is_costly(), is_costly, "{schema}");
        assert_eq!(OutputSchema::compile(schema).unwrap().is_costly(), is_costly);
    }
}

#[test]
fn a_value_with_too_many_bad_members_to_list_is_told_the_keyword() {
    let schema = OutputSchema::compile(json!({"properties": {"rows": {"unevaluatedItems": false}}})).unwrap();
    let failure = schema.check(JsonText::of(&json!({"rows": vec![0; 20_000]})).view()).unwrap_err();
    assert!(
        failure.message.contains("`rows` does not satisfy its schema's `unevaluatedItems`."),
        "{}",
        failure.message
    );
}
