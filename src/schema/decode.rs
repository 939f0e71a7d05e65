//! From what a model sent as arguments to an object. Wrappings are removed; JSON that is broken or cut is refused.

use serde::de::IgnoredAny;
use serde_json::{Map, Value};

use super::{Repair, types::Types, violations::Violations};
use crate::{envelope::Failure, json};

const FENCE: &str = "```";

/// Turns what a model sent (an object, JSON text, nothing) into an object.
pub fn decode(sent: Value, max_nesting: usize, repairs: &mut Vec<Repair>) -> Result<Map<String, Value>, Failure> {
    let mut rules = Vec::new();
    let mut value = sent;
    // The first round is the format's own encoding, and the second a model's mistake.
    for round in 0..2 {
        let Value::String(text) = &value else { break };
        if round == 1 {
            rules.push("encoded_twice");
        }
        value = parse(text.trim(), max_nesting, &mut rules).map_err(refusal)?;
    }
    let arguments = match value {
        Value::Object(arguments) => arguments,
        Value::Null => Map::new(),
        other => {
            return Err(refusal(format!("The arguments must be a JSON object; got {}.", Types::of(&other).in_words())));
        }
    };
    repairs.extend(rules.into_iter().map(|rule| Repair { path: String::new(), rule: rule.into() }));
    Ok(arguments)
}

fn parse(text: &str, max_nesting: usize, rules: &mut Vec<&'static str>) -> Result<Value, String> {
    if text.is_empty() || text == "null" {
        rules.push("empty_arguments");
        return Ok(Value::Null);
    }
    json::parse(text.as_bytes(), max_nesting).or_else(|error| {
        let (object, rule) = unwrap(text).ok_or_else(|| explain(&error))?;
        rules.push(rule);
        json::parse(object.as_bytes(), max_nesting).map_err(|error| explain(&error))
    })
}

/// The one object in a code fence or before prose.
fn unwrap(text: &str) -> Option<(&str, &'static str)> {
    let (before, rest) = text.split_at(text.find('{')?);
    let fenced = before.contains(FENCE);
    if !(before.is_empty() || fenced && is_prose(before)) {
        return None;
    }
    let mut values = serde_json::Deserializer::from_str(rest).into_iter::<IgnoredAny>();
    if values.next()?.is_err() {
        // Parsing this part again gives the reason.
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

/// The parser's messages give a position, and never the text, which may be sensitive.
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
    Violations::whole(message).into_refusal()
}
