//! Tests of compiling schemas, and of decoding and accepting arguments.

use proptest::prelude::*;
use serde_json::{Value, json};

use super::{Parameters, decode};
use crate::testing::{object_with_instance, seeded};

fn accept(schema: &Value, arguments: &Value) -> Result<Value, String> {
    let (parameters, _) = Parameters::compile(schema.clone()).unwrap();
    parameters.accept(arguments.as_object().unwrap().clone(), 64, &mut Vec::new()).map_err(|failure| failure.message)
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
