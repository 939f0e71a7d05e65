//! Turns what a model sent as arguments into an object. A code fence, trailing prose or a second encoding is removed,
//! while JSON that is broken or cut off is refused.

use serde::de::IgnoredAny;
use serde_json::json;

use super::{Repair, types::Types, violations::Violations};
use crate::{
    envelope::Failure,
    json::{self, JsonKind, JsonText},
};

const FENCE: &str = "```";

/// Turns what a model sent (an object, JSON text, nothing) into an object.
pub fn decode(sent: JsonText, max_nesting: usize, repairs: &mut Vec<Repair>) -> Result<JsonText, Failure> {
    let mut rules = Vec::new();
    let mut value = sent;
    // The first round undoes the provider's own encoding of arguments as text. A second is needed only when the model
    // encoded them again.
    for round in 0..2 {
        let Some(text) = value.view().as_text() else { break };
        if round == 1 {
            rules.push("encoded_twice");
        }
        value = parse(text.trim(), max_nesting, &mut rules).map_err(refusal)?;
    }
    let arguments = match value.view().kind() {
        JsonKind::Object => value,
        JsonKind::Null => json!({}).into(),
        kind => {
            // A long array is not built only to be named.
            let sample = if kind == JsonKind::Array { json!([]) } else { value.view().to_value() };
            let got = Types::of(&sample).in_words();
            return Err(refusal(format!("The arguments must be a JSON object; got {got}.")));
        }
    };
    repairs.extend(rules.into_iter().map(|rule| Repair { path: String::new(), rule: rule.into() }));
    Ok(arguments)
}

/// Parses JSON text, and adds the name of each repair that it makes to `rules`.
fn parse(text: &str, max_nesting: usize, rules: &mut Vec<&'static str>) -> Result<JsonText, String> {
    if text.is_empty() || text == "null" {
        rules.push("empty_arguments");
        return Ok(JsonText::NULL);
    }
    JsonText::read(text.as_bytes(), max_nesting).or_else(|error| {
        let (object, rule) = extract_object(text).ok_or_else(|| explain(&error))?;
        rules.push(rule);
        JsonText::read(object.as_bytes(), max_nesting).map_err(|error| explain(&error))
    })
}

/// Finds the one object in a code fence or before prose, and returns its text with the name of that repair.
fn extract_object(text: &str) -> Option<(&str, &'static str)> {
    let (before, rest) = text.split_at(text.find('{')?);
    let fenced = before.contains(FENCE);
    if !(before.is_empty() || fenced && is_prose(before)) {
        return None;
    }
    let mut values = serde_json::Deserializer::from_str(rest).into_iter::<IgnoredAny>();
    if values.next()?.is_err() {
        // The object is broken. The caller parses it again, and so learns the reason.
        return Some((rest.trim_end_matches('`').trim_end(), "code_fence"));
    }
    let (object, after) = rest.split_at(values.byte_offset());
    // After a comma or a quote, the model may have closed the object too early and gone on with its fields.
    let ended = is_prose(after) && !after.trim_start().starts_with([',', '"', '\'', ':']);
    ended.then_some((object, if fenced { "code_fence" } else { "trailing_text" }))
}

fn is_prose(text: &str) -> bool {
    !text.contains(['{', '}', '[', ']']) && !text.contains("\":")
}

/// Says why the text was refused. The parser's messages give a position but never the text, which may be sensitive.
fn explain(error: &json::Error) -> String {
    match error {
        json::Error::Invalid(error) if error.is_eof() => {
            "The arguments are truncated: their JSON ends before it is complete, so nothing ran. If they were too long, \
             split the work over several calls."
                .into()
        }
        json::Error::Invalid(error) => format!("The arguments are not one valid JSON object: {error}."),
        json::Error::TooDeep(_) => format!("The arguments' JSON was refused: {error}."),
    }
}

fn refusal(message: String) -> Failure {
    Violations::single(message).into_refusal()
}
