//! Decides what becomes of a keyword that JSON Schema does not define: it is kept, warned of, or an error.

use serde_json::Value;

use super::{PLAIN_KEYWORDS, Upgrader, quoted};
use crate::{
    schema::SchemaProblem,
    text::{clip, did_you_mean},
};

/// Unknown keywords are warned of until a schema has this many warnings.
const MAX_WARNINGS: usize = 100;
/// The keywords that keep a value or a property from being seen. A misspelling of one is an error, not a warning.
pub const PROTECTIVE_KEYWORDS: [&str; 2] = ["x-sensitive", "x-hidden"];

impl Upgrader<'_> {
    /// Returns the name under which to keep a keyword that JSON Schema does not define, or `None` to drop it.
    pub fn extension<'k>(
        &mut self,
        keyword: &'k str,
        value: &Value,
        has_properties: bool,
        at: &str,
    ) -> Result<Option<&'k str>, SchemaProblem> {
        let fold = |word: &str| word.replace(['-', '_'], "").to_lowercase();
        let folded = fold(&clip(keyword, 64));
        let (bare, shown) = (folded.trim_start_matches('x'), clip(keyword, 64));
        for protective in PROTECTIVE_KEYWORDS {
            match strsim::damerau_levenshtein(bare, &protective[2..]) {
                0 if quoted::flag(value).is_some() => return Ok(Some(protective)),
                // A schema must never load with a protection lost to a typing mistake.
                0..=2 => {
                    let message = format!("`{shown}` has no effect as it is written");
                    return Err(SchemaProblem::new(at, message, format!("write `{protective}: true`")));
                }
                _ => {}
            }
        }
        if matches!(bare, "aliases" | "alias") {
            return Ok(Some("x-aliases"));
        }
        if keyword.starts_with("x-") {
            return Ok(Some(keyword));
        }
        let message = format!("`{shown}` is not a JSON Schema keyword, so it has no effect");
        if ["type", "description", "enum", "$ref"]
            .iter()
            .chain(&PROTECTIVE_KEYWORDS)
            .any(|key| value.get(key).is_some())
        {
            let problem = SchemaProblem::new(at, message, "if it is a property, put it under `properties`");
            // Beside `properties`, such a keyword is more likely another tool's annotation than a misplaced property,
            // and the schema still checks something. So it is only warned of, unless it holds a protective keyword.
            if !has_properties || PROTECTIVE_KEYWORDS.iter().any(|protective| value.get(protective).is_some()) {
                return Err(problem);
            }
            self.warnings.push(problem);
            return Ok(None);
        }
        let is_fatal = folded.len() >= 8 && strsim::damerau_levenshtein(&folded, "properties") <= 2;
        // Finding the nearest keyword is slow, so it is not done for a warning that nobody will see.
        if !is_fatal && self.warnings.len() >= MAX_WARNINGS {
            return Ok(None);
        }
        let known = PLAIN_KEYWORDS.split(' ').chain(["properties", "additionalProperties", "items", "anyOf", "oneOf"]);
        let hint = did_you_mean(keyword, known).unwrap_or("remove it, or start its name with `x-`".into());
        let problem = SchemaProblem::new(at, message, hint);
        if is_fatal {
            return Err(problem);
        }
        self.warnings.push(problem);
        Ok(None)
    }
}
