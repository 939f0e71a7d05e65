//! Writes the reference pages that come from the code. With `INSTA_UPDATE=always`, a page that differs is rewritten.
//!
//! Programs are written against what these pages list, so a page may grow, but nothing in it may go or change its
//! meaning.

mod api;
mod cli;
mod manifest_keys;
mod settings;

use crate::support::*;

/// Fails unless the page of `docs/reference` is this text. `source` says where its sentences are edited.
#[track_caller]
fn assert_page(name: &str, source: &str, text: &str) {
    let text = format!("<!-- Generated from {source}. docs/project/testing.md says how. -->\n{}\n", text.trim_end());
    let path = format!("{ROOT}/docs/reference/{name}");
    if std::env::var("INSTA_UPDATE").as_deref() == Ok("always") {
        fs::write(&path, &text).unwrap();
    }
    let stored = fs::read_to_string(&path).unwrap_or_default();
    let difference = similar::TextDiff::from_lines(&stored, &text).unified_diff().to_string();
    assert!(stored == text, "{name} is out of date; run this test with INSTA_UPDATE=always\n{difference}");
}

/// A Markdown table, or nothing if it has no rows. The first cell of a row names something, and the last describes it.
fn table<const N: usize>(header: [&str; N], rows: &[[String; N]]) -> String {
    if rows.is_empty() {
        return String::new();
    }
    let rows: String =
        rows.iter().map(|row| format!("| {} |\n", row.each_ref().map(|it| cell(it)).join(" | "))).collect();
    format!("| {} |\n|{}\n{rows}\n", header.join(" | "), "---|".repeat(N))
}

/// Text on one line, in which nothing is taken for the end of the cell or for HTML.
fn cell(text: &str) -> String {
    let line = text.split_whitespace().collect::<Vec<_>>().join(" ").replace('|', "\\|");
    let escape = |(index, part): (usize, &str)| match index % 2 {
        0 => part.replace('<', "&lt;").replace('*', "\\*"),
        _ => part.to_owned(),
    };
    line.split('`').enumerate().map(escape).collect::<Vec<_>>().join("`")
}

/// The values that a JSON Schema allows, in a few words. A `$ref` is looked up in `document`.
fn kind_of(schema: &Value, document: &Value) -> String {
    let mut kinds = Vec::new();
    for choice in choices(schema, document) {
        if let Some(values) = choice["enum"].as_array() {
            kinds.extend(values.iter().map(|value| format!("`{}`", value.to_string().trim_matches('"'))));
        } else {
            let types = choice["type"].as_array().map_or(std::slice::from_ref(&choice["type"]), Vec::as_slice);
            kinds.extend(types.iter().filter_map(Value::as_str).filter(|it| *it != "null").map(String::from));
        }
    }
    kinds.dedup();
    if kinds.is_empty() { "any".into() } else { kinds.join(", ") }
}

/// The schema, what it refers to, and each of its alternatives.
fn choices<'a>(schema: &'a Value, document: &'a Value) -> Vec<&'a Value> {
    let target = schema["$ref"].as_str().map(|pointer| document.pointer(&pointer[1..]).unwrap());
    let alternatives = ["anyOf", "oneOf", "allOf"].into_iter().filter_map(|key| schema[key].as_array()).flatten();
    [schema].into_iter().chain(target.into_iter().chain(alternatives).flat_map(|it| choices(it, document))).collect()
}

/// The properties of a schema and of its alternatives.
fn properties<'a>(schema: &'a Value, document: &'a Value) -> Vec<(&'a String, &'a Value)> {
    choices(schema, document).into_iter().filter_map(|it| it["properties"].as_object()).flatten().collect()
}

fn description_of(schema: &Value, document: &Value) -> String {
    choices(schema, document).into_iter().find_map(|it| it["description"].as_str()).unwrap_or_default().into()
}
