//! Resolves references inside the schema, and gives each target a name in `$defs`.

use percent_encoding::percent_decode_str;
use serde_json::Value;

use super::Upgrader;
use crate::{
    json::join_pointer,
    schema::{
        SchemaProblem,
        tree::{self, DEFS_PREFIX},
    },
    text::clip,
};

impl Upgrader<'_> {
    /// Records every `$id` and anchor at or below `value` in `labels`.
    pub fn index_labels(&mut self, value: &Value, at: &str) {
        match value {
            Value::Object(fields) => {
                for (key, field) in fields {
                    let label = match (key.as_str(), field) {
                        ("$id" | "id", Value::String(id)) => id.trim_end_matches('#').to_owned(),
                        ("$anchor" | "$dynamicAnchor", Value::String(anchor)) => format!("#{anchor}"),
                        _ => {
                            self.index_labels(field, &join_pointer(at, key));
                            continue;
                        }
                    };
                    self.labels.entry(label).or_insert_with(|| at.into());
                }
            }
            Value::Array(items) => {
                items.iter().enumerate().for_each(|(i, item)| self.index_labels(item, &format!("{at}/{i}")))
            }
            _ => {}
        }
    }

    /// Resolves a `$ref`, queues its target to be copied into `$defs`, and returns the new reference.
    pub fn reference(&mut self, uri: &str, at: &str) -> Result<String, SchemaProblem> {
        let shown = clip(uri, 200);
        let (document, fragment) = uri.split_once('#').unwrap_or((uri, ""));
        let fragment = percent_decode_str(fragment).decode_utf8_lossy();
        let base = match self.labels.get(document) {
            _ if document.is_empty() => self.enclosing_document(at),
            Some(base) => base,
            None => {
                let message = format!("`{shown}` is outside this schema, and nothing is ever fetched");
                return Err(SchemaProblem::new(
                    at,
                    message,
                    "copy it under `$defs`, and refer to it as `#/$defs/NAME`",
                ));
            }
        };
        let pointers = match self.labels.get(&format!("#{fragment}")) {
            Some(anchored) => vec![anchored.clone()],
            None => vec![format!("{base}{fragment}"), fragment.into_owned()],
        };
        let source = self.source;
        let Some((target, pointer)) = pointers.into_iter().find_map(|at| Some((source.pointer(&at)?, at))) else {
            let hint = "a reference starts at the schema's own root, as in `#/$defs/NAME`";
            return Err(SchemaProblem::new(at, format!("`{shown}` leads nowhere"), hint));
        };
        let name = self.names_by_pointer.entry(pointer).or_insert_with_key(|pointer| {
            let last = pointer.rsplit('/').next().unwrap_or_default();
            let mut name: String = last.chars().filter(|c| tree::is_key_character(*c)).collect();
            if name.is_empty() {
                name.push_str("schema");
            }
            while !self.names.insert(name.clone()) {
                name = format!("{name}_{}", self.targets.len());
            }
            self.targets.push((name.clone(), pointer.clone(), target));
            name
        });
        Ok(format!("{DEFS_PREFIX}{name}"))
    }

    /// The pointer of the nearest schema around `at` that has an `$id`.
    fn enclosing_document<'p>(&self, at: &'p str) -> &'p str {
        let has_id = |outer: &&str| {
            let id = self.source.pointer(outer).and_then(|schema| schema["$id"].as_str());
            id.is_some_and(|id| !id.starts_with('#'))
        };
        at.rmatch_indices('/').map(|(end, _)| &at[..end]).find(has_id).unwrap_or_default()
    }
}
