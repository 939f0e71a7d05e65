//! Finds the JSON in a model's answer, which may stand in a code fence or among prose.
//!
//! It never takes a part of a larger value and never mends one, because a list that has lost its end looks valid.

use serde_json::Value;

use crate::{
    envelope::{Code, Failure},
    json::JsonText,
    schema::OutputSchema,
};

/// The answer's value, if it fits the schema. Otherwise the failure's message says what is wrong.
pub fn read(text: &str, schema: &OutputSchema, max_nesting: usize) -> Result<JsonText, Failure> {
    let (text, parse) = (text.trim(), |json: &str| JsonText::read(json.as_bytes(), max_nesting));
    let whole = parse(text).ok().or_else(|| parse(only_fence(text)?).ok());
    let check = |value: JsonText| schema.check_answer(value.view()).map(|()| value);
    // A model that is asked for one string often leaves out the quotes.
    if schema.schema()["type"] == "string" || is_choice_of_texts(schema.schema()) {
        return check(whole.filter(|it| it.view().as_text().is_some()).unwrap_or_else(|| JsonText::of(text)));
    } else if let Some(value) = whole {
        return check(value);
    }
    let wrong = |problem: &str| Failure::new(Code::InvalidOutput, problem);
    let spans = bracketed(text).ok_or_else(|| wrong("The answer's JSON is not complete."))?;
    let longest = spans.iter().max_by_key(|span| span.len()).ok_or_else(|| wrong("The answer has no JSON value."))?;
    let value = check(parse(longest).map_err(|error| wrong(&format!("The answer is not valid JSON: {error}.")))?)?;
    let mut others = spans.iter().filter_map(|span| parse(span).ok()).filter(|other| *other != value);
    match others.any(|other| schema.check_answer(other.view()).is_ok()) {
        true => Err(wrong("The answer has more than one JSON value.")),
        false => Ok(value),
    }
}

fn is_choice_of_texts(schema: &Value) -> bool {
    schema["enum"].as_array().is_some_and(|options| options.iter().all(Value::is_string))
}

/// The content of a text's code fence, if it has exactly one and no bracket outside it.
fn only_fence(text: &str) -> Option<&str> {
    let (before, rest) = text.split_once("```")?;
    let (content, after) = rest.split_once('\n')?.1.rsplit_once("```")?;
    (!before.contains(['{', '[']) && !after.contains(['{', '['])).then_some(content)
}

/// The outermost parts of a text that are in brackets or braces. Returns `None` if one of them is never closed.
fn bracketed(text: &str) -> Option<Vec<&str>> {
    let (mut spans, mut start, mut depth, mut is_in_string) = (Vec::new(), 0, 0_usize, false);
    let mut bytes = text.bytes().enumerate();
    while let Some((at, byte)) = bytes.next() {
        match (byte, is_in_string) {
            (b'\\', true) => _ = bytes.next(),
            (b'"', _) if depth > 0 => is_in_string = !is_in_string,
            (b'{' | b'[', false) => (start, depth) = (if depth == 0 { at } else { start }, depth + 1),
            (b'}' | b']', false) if depth > 0 => {
                depth -= 1;
                spans.extend((depth == 0).then(|| &text[start..=at]));
            }
            _ => {}
        }
    }
    (depth == 0).then_some(spans)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn read_as(schema: Value, text: &str) -> Option<String> {
        read(text, &OutputSchema::compile(schema).unwrap(), 64).ok().map(|value| value.json().into())
    }

    #[test]
    fn only_a_whole_value_that_is_the_only_one_is_taken() {
        for (text, expected) in [
            ("See [note] for {it}: {\"a\": 1.50}.", Some(r#"{"a":1.50}"#)),
            ("{\"a\": 1} is it. Again: {\"a\":1}", Some(r#"{"a":1}"#)),
            ("```json {\"a\": 1} ```", Some(r#"{"a":1}"#)),
            ("Either {\"a\": 1} or {\"a\": 22}", None),
            ("```\n{\"a\": 1}\n```\nNo, it is {\"a\": 2}", None),
            ("{\"b\": {\"a\": 1},}", None),
            ("{\"a\": 1}, and then {\"a\": ", None),
        ] {
            let schema = json!({"type": "object", "required": ["a"]});
            assert_eq!(read_as(schema, text).as_deref(), expected, "{text}");
        }
    }

    #[test]
    fn a_scalar_may_be_bare_or_fenced() {
        assert_eq!(read_as(json!({"enum": ["spam", "ham"]}), "spam\n").unwrap(), r#""spam""#);
        assert_eq!(read_as(json!({"type": "string"}), r#""a\nb""#).unwrap(), r#""a\nb""#);
        assert_eq!(read_as(json!({"type": "string"}), "42").unwrap(), r#""42""#);
        assert_eq!(read_as(json!({"type": "integer"}), "It is:\r\n```json\r\n42\r\n```").unwrap(), "42");
        assert_eq!(read_as(json!({"type": "integer"}), "Not 41, but 42"), None);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_value_is_found_in_any_wrapping_and_no_start_of_it_passes_for_one(
            items in prop::collection::vec(prop::collection::vec(r#"[\]\[{}"\\`\né]{0,6}"#, 0..3), 0..4),
            before in "[a-z :\"\n]{0,12}",
            after in "[a-z .\"\n]{0,12}",
            fence in prop::sample::select(&[("", ""), ("\n```json\n", "\n```\n"), ("`", "`")][..]),
            kept in 0.0..1.0,
        ) {
            let (json, schema) = (format!("{:#}", json!(items)), || json!({"type": "array"}));
            let wrapped = format!("{before} x{}{json}{}{after}", fence.0, fence.1);
            prop_assert_eq!(read_as(schema(), &wrapped), Some(json!(items).to_string()));
            let start = &json[..json.floor_char_boundary((json.len() as f64 * kept) as usize)];
            prop_assert_eq!(read_as(schema(), &format!("{before}{}{start}", fence.0)), None);
        }
    }
}
