//! The difference between two definitions, for a person to review.

use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;

use crate::json::join_pointer;

#[derive(Debug, Clone, PartialEq, Serialize, ToSchema)]
#[schema(as = DefinitionChange)]
pub struct Change {
    /// A JSON pointer into the definition.
    pub path: String,
    /// Absent for what has been added.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub before: Option<Value>,
    /// Absent for what has been removed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub after: Option<Value>,
}

/// It is empty if the two say the same. Servers build some lists from sets, whose order changes with each start.
pub fn changes(before: &Value, after: &Value) -> Vec<Change> {
    let mut found = Vec::new();
    compare("", Some(before), Some(after), &mut found);
    found
}

fn compare(path: &str, before: Option<&Value>, after: Option<&Value>, found: &mut Vec<Change>) {
    let is_set = ["/required", "/enum", "/type"].iter().any(|keyword| path.ends_with(keyword));
    let sorted = |items: &[Value]| std::collections::BTreeSet::from_iter(items.iter().map(Value::to_string));
    match (before, after) {
        _ if before == after => {}
        (Some(Value::Object(before)), Some(Value::Object(after))) => {
            for key in after.keys().chain(before.keys().filter(|key| !after.contains_key(*key))) {
                compare(&join_pointer(path, key), before.get(key), after.get(key), found);
            }
        }
        (Some(Value::Array(before)), Some(Value::Array(after))) if is_set && sorted(before) == sorted(after) => {}
        (Some(Value::Array(before)), Some(Value::Array(after))) if !is_set => {
            for position in 0..before.len().max(after.len()) {
                compare(&format!("{path}/{position}"), before.get(position), after.get(position), found);
            }
        }
        _ => found.push(Change { path: path.into(), before: before.cloned(), after: after.cloned() }),
    }
}

#[cfg(test)]
mod tests {
    use proptest::{
        collection::{btree_map, vec},
        prelude::*,
    };
    use serde_json::json;

    use super::*;

    fn values() -> impl Strategy<Value = Value> {
        prop_oneof![Just(Value::Null), (0..3).prop_map(Value::from)].prop_recursive(3, 20, 3, |inner| {
            let object = btree_map("[ab/]", inner.clone(), 0..3).prop_map(Value::from_iter);
            prop_oneof![vec(inner, 0..3).prop_map(Value::from), object]
        })
    }

    #[test]
    fn the_order_of_keys_and_of_sets_is_no_change() {
        let before = json!({"required": ["a", "b"], "properties": {"a": {}, "b": {"enum": [1, 2]}}});
        assert_eq!(
            changes(&before, &json!({"properties": {"b": {"enum": [2, 1]}, "a": {}}, "required": ["b", "a"]})),
            []
        );
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn every_difference_is_shown_and_truly(before in values(), after in values()) {
            let found = changes(&before, &after);
            prop_assert_eq!(found.is_empty(), before == after);
            for Change { path, before: old, after: new } in &found {
                prop_assert_eq!((before.pointer(path), after.pointer(path)), (old.as_ref(), new.as_ref()));
            }
        }
    }
}
