//! Reads and edits the keywords of a subschema, for every step of a conversion.

use serde_json::{Map, Value};

use crate::{
    json::one_or_many,
    schema::tree,
    text::{clip, is_in},
};

/// The keywords of one subschema, with their values.
pub type Keywords = Map<String, Value>;

/// The keywords that give a schema its shape, which every form keeps.
pub const STRUCTURAL_KEYWORDS: &str =
    "type description enum items anyOf properties additionalProperties required $ref $defs";

/// Copies a schema without its `x-*` keywords, which only the gateway reads, and without `$comment`, `$anchor`,
/// `$schema` and `$id`.
pub fn without_extensions(schema: &Value) -> Value {
    let mut schema = schema.clone();
    let mut pending = vec![&mut schema];
    while let Some(next) = pending.pop() {
        if let Value::Object(node) = next {
            node.retain(|keyword, _| !keyword.starts_with("x-") && !is_in("$comment $anchor $schema $id", keyword));
            pending.extend(tree::children_mut(node));
        }
    }
    schema
}

/// Removes the keywords that `is_moved` picks, and lists them in the description so that the model still sees them.
pub fn move_to_description(node: &mut Keywords, is_moved: impl Fn(&str, &Value) -> bool) {
    let mut moved = Vec::new();
    node.retain(|keyword, value| {
        let stays = !is_moved(keyword, value);
        if !stays && !value.is_null() {
            moved.push(format!("{keyword}: {}", clip(&value.to_string(), 200)));
        }
        stays
    });
    if !moved.is_empty() {
        append_to_description(node, &format!("({})", moved.join(", ")));
    }
}

pub fn append_to_description(node: &mut Keywords, text: &str) {
    let said = node.get("description").and_then(Value::as_str).unwrap_or_default();
    node.insert("description".into(), format!("{said} {text}").trim().into());
}

/// The names that a `type` or a `required` keyword lists.
pub fn listed_names<'a>(node: &'a Keywords, keyword: &str) -> Vec<&'a str> {
    let listed = node.get(keyword).map_or(&[][..], one_or_many);
    listed.iter().filter_map(Value::as_str).collect()
}

/// Writes type names as the value of a `type` keyword.
pub fn type_keyword(names: Vec<&str>) -> Value {
    if let [only] = names[..] { only.into() } else { names.into() }
}
