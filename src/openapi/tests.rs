//! Whatever a document holds, each operation gives a schema that compiles, or a reason.

use percent_encoding::{percent_decode_str, utf8_percent_encode};
use proptest::{
    collection::{btree_map, vec},
    prelude::*,
    sample::select,
};
use serde_json::{Map, Value, json};

use super::*;
use crate::{json::JsonText, schema::Parameters, text::RESERVED};

fn read(document: Value) -> Vec<(String, Result<Value, String>)> {
    let (empty, document_source) = (Map::new, DocumentSource::File("api.json".into()));
    let url = Some("http://127.0.0.1:9".into());
    let service = Service {
        document: document_source,
        url,
        headers: empty(),
        security: empty(),
        variables: empty(),
        arguments: empty(),
    };
    let excerpts = Documents::new(Documents::address_of("api.json"), document).unwrap().excerpts().unwrap();
    excerpts
        .into_iter()
        .map(|(name, excerpt)| (name, Operation::read(&excerpt, &service).map(|it| it.parameters)))
        .collect()
}

/// Schemas with the keywords of every version, often with values of the wrong type.
fn schemas() -> impl Strategy<Value = Value> {
    let keywords = "type format enum required nullable readOnly default minimum exclusiveMinimum minLength multipleOf pattern \
        example description x-hidden discriminator uniqueItems const";
    let values = ["string", "object", "array", "file", "date", "binary", "(", ""].map(Value::from).into_iter();
    let values = values.chain([
        json!(true),
        json!(0),
        json!(-1.5),
        json!([]),
        json!(["a", "a"]),
        json!([1]),
        json!({}),
        Value::Null,
    ]);
    let plain = btree_map(select(Vec::from_iter(keywords.split_whitespace())), select(Vec::from_iter(values)), 0..4)
        .prop_map(Value::from_iter);
    plain.clone().prop_recursive(3, 16, 3, move |inner| {
        let property = prop_oneof![inner.clone(), Just(json!({"$ref": "#/components/schemas/Node"}))];
        let parts = prop_oneof![
            (Just("properties"), btree_map("[ab]|id|body", property.clone(), 0..3).prop_map(Value::from_iter)),
            (select(vec!["allOf", "oneOf", "anyOf"]), vec(inner, 0..3).prop_map(Value::from)),
            (select(vec!["items", "additionalProperties"]), property),
        ];
        (plain.clone(), parts).prop_map(|(mut schema, (keyword, value))| {
            schema[keyword] = value;
            schema
        })
    })
}

#[test]
fn where_every_operation_leads_to_every_schema_the_farthest_are_left_open() {
    let schema = |number: usize| {
        let next = json!({"$ref": format!("#/components/schemas/S{}", (number + 1) % 400)});
        (format!("S{number}"), json!({"type": "object", "description": "x".repeat(1000), "properties": {"next": next}}))
    };
    let body = json!({"content": {"application/json": {"schema": {"$ref": "#/components/schemas/S0"}}}});
    let schemas = Value::from_iter((0..400).map(schema));
    let read = read(
        json!({"openapi": "3.0.0", "paths": {"/a": {"post": {"requestBody": body}}}, "components": {"schemas": schemas}}),
    );
    let defs = read[0].1.as_ref().unwrap()["$defs"].as_object().unwrap();
    assert!((200..300).contains(&defs.len()));
    assert_eq!(defs.values().next_back(), Some(&json!({"type": "object", "additionalProperties": true})));
}

#[test]
fn a_body_keeps_what_it_inherits_when_its_schemas_are_shortened() {
    let reference = |name: &str| json!({"$ref": format!("#/{name}")});
    let body = json!({"content": {"application/json": {"schema": reference("child")}}});
    let parameters = |description: String| {
        let document = json!({
            "openapi": "3.0.0", "paths": {"/a": {"post": {"requestBody": body}}},
            "child": {"properties": {"large": reference("large")}, "allOf": [reference("parent")]},
            "large": {"description": "x".repeat(300_000)},
            "parent": {"allOf": [reference("entity")], "description": description},
            "entity": {"properties": {"id": {"type": "string"}}},
        });
        read(document).remove(0).1.unwrap()
    };
    assert_eq!(parameters(String::new())["properties"]["id"]["type"], "string");
    assert_eq!(parameters("x".repeat(300_000))["additionalProperties"], true);
}

#[test]
fn the_fields_beside_a_path_items_reference_count() {
    let alias = json!({"$ref": "#/item", "post": {}, "parameters": [{"name": "tenant", "in": "query"}]});
    let item = json!({"get": {}, "parameters": [{"name": "page", "in": "query"}]});
    let operations = read(json!({"openapi": "3.0.0", "paths": {"/a": alias}, "item": item}));
    assert_eq!(Vec::from_iter(operations.iter().map(|(name, _)| name)), ["post_a", "get_a"]);
    assert!(operations.iter().all(|(_, it)| it.as_ref().unwrap()["properties"] == json!({"page": {}, "tenant": {}})));
}

#[test]
fn a_small_document_that_would_expand_without_bound_is_refused() {
    let body = json!({"description": "x".repeat(100_000), "content": {}});
    let operation = |number| (format!("/{number}"), json!({"post": {"requestBody": {"$ref": "#/body"}}}));
    let document = json!({"openapi": "3.0.0", "body": body, "paths": Value::from_iter((0..4000).map(operation))});
    assert!(Documents::new(Documents::address_of("a"), document).unwrap().excerpts().unwrap_err().contains("8 MiB"));
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn any_schema_gives_parameters_that_compile(
        (node, body, parameter) in (schemas(), schemas(), schemas()),
        version in select(vec!["3.0.3", "3.1.0"]),
        media_type in select(vec!["application/json", "multipart/form-data", "application/x-www-form-urlencoded", "*/*", "text/plain"]),
    ) {
        let operation = json!({"parameters": [{"name": "id", "in": "query", "schema": parameter}], "requestBody": {"content": {media_type: {"schema": body}}}});
        let document = json!({"openapi": version, "paths": {"/{id}": {"post": operation}}, "components": {"schemas": {"Node": node}}});
        let parameters = read(document).remove(0).1.unwrap();
        let compiled = Parameters::compile(parameters.clone());
        prop_assert!(compiled.is_ok(), "{:?} in {parameters}", compiled.err());
    }

    #[test]
    fn no_two_operations_share_a_name(paths in btree_map("/[a{}/_]{0,3}", select(vec![None, Some("a"), Some("get_a"), Some("get:a")]), 1..8)) {
        let paths = Value::from_iter(paths.into_iter().map(|(path, id)| (path, json!({"get": {"operationId": id}}))));
        let names = Vec::from_iter(read(json!({"swagger": "2.0", "paths": paths})).into_iter().map(|(name, _)| name.replace(':', "_")));
        prop_assert_eq!(std::collections::HashSet::<_>::from_iter(&names).len(), names.len());
    }

    #[test]
    fn a_list_in_a_query_comes_back_item_for_item(items in vec("[a,&=%+# é]{1,4}", 1..4), explode: bool) {
        let (style, list) = (Style::of(&json!({"explode": explode}), true).unwrap(), JsonText::of(&items));
        let fields = style.fields("k", list.view(), &|text| utf8_percent_encode(text, RESERVED).to_string());
        let read = fields.iter().flat_map(|(_, value)| value.split(',')).map(|item| percent_decode_str(item).decode_utf8_lossy());
        prop_assert_eq!(Vec::from_iter(read), items);
    }
}
