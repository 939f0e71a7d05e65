//! The configuration and the generators that the property tests share.

use proptest::{prelude::*, sample::select, test_runner::RngSeed};
use serde_json::{Map, Value, json};

/// A configuration with a fixed seed, so that every run tries the same cases.
pub fn seeded() -> ProptestConfig {
    ProptestConfig { cases: 128, rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Default::default() }
}

/// A JSON Schema, and a value that is valid for it.
type SchemaWithInstance = (Value, Value);

/// Generates the schema of an object, with nested members, unions and references, and a value that is valid for it.
pub fn object_with_instance() -> impl Strategy<Value = SchemaWithInstance> {
    let text = select(vec!["a", "库存", "7", "[1]", "null", "}\"{"]);
    let leaf = prop_oneof![
        text.prop_map(|text| (json!({"type": "string", "minLength": 1}), json!(text))),
        (1..99).prop_map(|number| (json!({"type": "integer", "exclusiveMinimum": 0}), json!(number))),
        select(vec![
            (json!({"type": "boolean", "x-own": 1}), json!(false)),
            (json!({"type": "number", "multipleOf": 0.5}), json!(1.5)),
            (json!({"enum": ["high", "low"]}), json!("low")),
            (json!({"const": 3}), json!(3)),
            (json!({"type": ["string", "integer"], "enum": ["high", "low"]}), json!("high")),
            (json!({"type": "integer", "maximum": u64::MAX}), json!(5)),
            (json!({"type": ["string", "integer"], "not": {"const": 0}}), json!("5")),
            (json!({"type": "string", "format": "date", "pattern": "^(?=2)"}), json!("2024-02-29")),
            (json!({"oneOf": [{"type": "integer"}, {"const": "any"}]}), json!("any")),
            (json!({"$ref": "#/$defs/size"}), json!(4)),
            (json!({"$ref": "#/$defs/tree"}), json!({"children": [{"children": []}]})),
            (json!({"type": "object", "additionalProperties": {"type": "integer"}}), json!({"any": 1})),
            (json!({"type": "array"}), json!([1, "a"])),
        ]),
    ];
    let nested = leaf.prop_recursive(3, 12, 3, |inner| {
        prop_oneof![
            object_of(inner.clone()),
            inner.clone().prop_map(|(schema, value)| (json!({"type": "array", "items": schema}), json!([value]))),
            inner.clone().prop_map(|(schema, value)| (json!({"allOf": [schema], "description": "d"}), value)),
            inner.prop_map(|(schema, value)| (json!({"anyOf": [schema, {"type": "boolean"}]}), value)),
        ]
    });
    object_of(nested).prop_map(|(mut schema, value)| {
        let children = json!({"type": "array", "items": {"$ref": "#/$defs/tree"}});
        let tree = json!({"type": "object", "required": ["children"], "properties": {"children": children}});
        schema["$defs"] = json!({"size": {"type": "integer", "maximum": 9}, "tree": tree});
        (schema, value)
    })
}

/// Generates an object of up to three properties. Some are named like keywords, and some have names that need an alias.
fn object_of(property: impl Strategy<Value = SchemaWithInstance>) -> impl Strategy<Value = SchemaWithInstance> {
    let name = select(vec!["a", "b", "type", "properties", "x-a", "filter[size]", "库存"]);
    prop::collection::btree_map(name, (property, any::<bool>(), any::<bool>()), 1..4).prop_map(|entries| {
        let (mut properties, mut required, mut value) = (Map::new(), Vec::new(), Map::new());
        for (name, ((schema, instance), is_required, is_sent)) in entries {
            properties.insert(name.into(), schema);
            required.extend(is_required.then_some(name));
            value.extend((is_required || is_sent).then(|| (name.into(), instance)));
        }
        (json!({"type": "object", "properties": properties, "required": required}), value.into())
    })
}

/// A runtime whose clock moves only when every task waits. Property tests need it because they cannot be `async`.
pub fn paused_runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap()
}
