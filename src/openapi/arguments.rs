//! Puts an operation's parameters and its body's properties side by side, as the arguments of one tool.

use serde_json::{Map, Value, json};

use super::placement::ValueSource;
use crate::schema::{AS_SENT_KEYWORD, IDEMPOTENCY_KEY};

pub struct Arguments<'a> {
    /// The manifest's `arguments`.
    fixed: &'a Map<String, Value>,
    is_read: bool,
    properties: Map<String, Value>,
    required: Vec<String>,
    /// The schema of the arguments that are not listed, which go into the body.
    pub others: Value,
}

impl<'a> Arguments<'a> {
    pub fn new(fixed: &'a Map<String, Value>, is_read: bool) -> Self {
        Self { fixed, is_read, properties: Map::new(), required: Vec::new(), others: false.into() }
    }

    pub fn is_fixed(&self, name: &str) -> bool {
        self.fixed.contains_key(name)
    }

    /// Offers a value to the model, unless the manifest fixes it. If its name is taken, `place` is added to that.
    pub fn add(&mut self, name: &str, place: &str, schema: Value, is_required: bool) -> ValueSource {
        if self.is_fixed(name) {
            return ValueSource::Manifest;
        }
        // The gateway fills in an argument of this name. That suits a write, but not where it names an earlier one.
        let is_reserved = name == IDEMPOTENCY_KEY && (self.is_read || place == "path");
        let mut argument = if is_reserved { format!("{name}_{place}") } else { name.into() };
        while self.properties.contains_key(&argument) {
            argument = format!("{argument}_{place}");
        }
        self.properties.insert(argument.clone(), schema);
        self.required.extend(is_required.then(|| argument.clone()));
        ValueSource::Argument(argument)
    }

    pub fn into_schema(self) -> Value {
        let Self { properties, required, others, .. } = self;
        let mut schema =
            json!({"type": "object", "properties": properties, "additionalProperties": others, AS_SENT_KEYWORD: true});
        if !required.is_empty() {
            schema["required"] = required.into();
        }
        schema
    }
}

/// Puts `text` before the description that a schema has, unless that says the same.
pub fn with_description(mut schema: Value, text: &Value) -> Value {
    if let (Some(text), true) = (text.as_str().map(str::trim).filter(|it| !it.is_empty()), schema.is_object()) {
        let own = schema["description"].as_str().map(str::trim).filter(|own| !text.contains(own));
        schema["description"] = own.map_or(text.into(), |own| format!("{text} {own}")).into();
    }
    schema
}
