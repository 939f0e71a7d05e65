//! Checks of the JSON scanner, and of what is read with it: the JSON in a model's answer, and cursors.

use std::{fmt::Display, str::FromStr, sync::LazyLock};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use serde_json::{Value, json};

use super::group::{Group, Parser};
use crate::{
    json::{self, JsonText, JsonView, MAX_NESTING},
    model::answer,
    schema::OutputSchema,
    store::{
        FollowCursor,
        feed::{EventPlace, FeedCursor},
    },
};

pub const GROUP: Group = Group(&[
    Parser {
        check: scanner,
        seeds: &[
            include_bytes!("../../examples/collections/holidays/data/de.json"),
            br#"{"a": [1.50, -0, 2E+400, true, null, {}], "\u0061": "\ud83d\ude00\ud83d\/\n", "b": {"c": [[]]}}"#,
            br#"{"$serde_json::private::Number": "1", "b": {"$serde_json::private::RawValue": "[1]"}}"#,
        ],
    },
    Parser {
        check: model_answer,
        seeds: &[br#"{"a": ["}", "\"]"]}"#, b"Here:\n```json\n[1, {}]\n```\nDone.", b"See [1]: it is [1]."],
    },
    Parser {
        check: cursors,
        seeds: &[
            br#"{"write_number": 7, "id": "a"}"#,
            br#"{"feed": "a+", "position": {"listed": {"next": 9, "pending": [7]}}}"#,
            br#"{"listed": [1, []], "partly_listed": {"snapshot": [2, [1]], "last_write_number": 1, "last_id": "a"}}"#,
        ],
    },
]);

/// Checks that the scanner accepts what serde_json does, and finds the same values.
fn scanner(bytes: &[u8]) -> Option<()> {
    let (text, tree) = (JsonText::read(bytes, 16).ok(), json::parse(bytes, 16).ok());
    assert_eq!(text.as_ref().map(JsonText::json), tree.as_ref().map(Value::to_string).as_deref());
    let (text, tree) = (text?, tree?);
    assert_eq!(text.view().to_value(), tree);
    assert_eq!(json::pretty(text.view(), 1 << 24), format!("{tree:#}"));
    let leaves = compare_parts(text.view(), &tree);
    assert_eq!(text.view().scalars().filter(|scalar| !scalar.is_key).count(), leaves);
    Some(())
}

/// Returns the number of values in it that are neither arrays nor objects.
fn compare_parts(view: JsonView, tree: &Value) -> usize {
    assert_eq!((view.json(), view.as_text().as_deref()), (&*tree.to_string(), tree.as_str()));
    match tree {
        Value::Array(items) => {
            assert_eq!(view.items().count(), items.len());
            view.items().zip(items).map(|(view, item)| compare_parts(view, item)).sum()
        }
        Value::Object(fields) => fields.iter().map(|(key, field)| compare_parts(view.get(key).unwrap(), field)).sum(),
        _ => 1,
    }
}

/// Checks that a value is found again in a fence and among prose, and that no part of it is found once it is cut off.
fn model_answer(bytes: &[u8]) -> Option<()> {
    static SCHEMA: LazyLock<OutputSchema> =
        LazyLock::new(|| OutputSchema::compile(json!({"type": ["object", "array"]})).unwrap());
    let read = |text: &str| answer::read(text, &SCHEMA, MAX_NESTING).ok();
    let value = read(str::from_utf8(bytes).ok()?)?;
    let json = value.json();
    for text in [json.into(), format!("```json\n{json}\n```"), format!("It's \"this: {json}. Anything else?")] {
        assert_eq!(read(&text).as_ref(), Some(&value), "{text}");
    }
    for end in [json.len() - 1, json.floor_char_boundary(json.len() / 2)] {
        assert_eq!(read(&format!("```json\n{}", &json[..end])), None);
    }
    Some(())
}

/// Checks that a cursor of any kind is written in a form that reads back the same.
fn cursors(bytes: &[u8]) -> Option<()> {
    fn round_trip<Cursor: FromStr + Display>(text: &str) -> Option<()> {
        let written = text.parse::<Cursor>().ok()?.to_string();
        assert_eq!(written.parse::<Cursor>().ok().map(|cursor| cursor.to_string()), Some(written));
        Some(())
    }
    let text = BASE64_URL_SAFE_NO_PAD.encode(bytes);
    round_trip::<FollowCursor>(&text).or(round_trip::<FeedCursor>(&text)).or(round_trip::<EventPlace>(&text))
}
