//! Tests of reading YAML.

use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;

#[track_caller]
fn check(text: &str, expected: Value) {
    assert_eq!(parse(&decode(text.into()).unwrap(), 8).unwrap(), expected);
}

#[track_caller]
fn refuses(text: &str, line: usize, words: &str) {
    let error = parse(text, 8).unwrap_err();
    assert!(error.message.contains(words) && error.line == Some(line), "{error}");
}

#[test]
fn reads_files_as_editors_save_them() {
    check("\u{feff}a: |\r\n  one\r\n  two\r\n", json!({"a": "one\ntwo\n"}));
    check("a: 1\rb: 2\r", json!({"a": 1, "b": 2}));
    check("---\na: 1\n---\n# the end\n", json!({"a": 1}));
    check("# nothing\n", Value::Null);
    check("", Value::Null);
    check("1: a\ntrue: b\n1.10: c\n", json!({"1": "a", "true": "b", "1.10": "c"}));
}

#[test]
fn names_the_encoding_as_the_cause() {
    let utf16: Vec<u8> = "a: 1".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [[&[0xff, 0xfe], &utf16[..]].concat(), utf16, b"a: caf\xe9".into()] {
        assert!(decode(bytes).unwrap_err().message.contains("UTF-16 or another encoding"));
    }
    assert!(decode("a: 1\nb: x\0y".into()).unwrap_err().to_string().starts_with("line 2: the file holds a NUL"));
}

#[test]
fn numbers_keep_their_digits() {
    let digits = "[18446744073709551617,-9223372036854775809,1.10,1234567890123456789012345678901234567890123]";
    assert_eq!(parse(digits, 8).unwrap().to_string(), digits);
    check("[0x1F, 007, '1']", json!([31, "007", "1"]));
}

#[test]
fn applies_merges_under_a_mappings_own_keys() {
    check(
        "a: &a {x: 1, y: 1}\nb: &b {<<: *a, y: 2}\nc: {<<: [*b, {x: 3, z: 3}]}",
        json!({"a": {"x": 1, "y": 1}, "b": {"y": 2, "x": 1}, "c": {"y": 2, "x": 1, "z": 3}}),
    );
    refuses("a: 1\n<<: text", 2, "`<<` takes a mapping");
}

#[test]
fn refuses_what_could_be_read_two_ways() {
    refuses("a: 1\nb:\n  c: 1\n  'c': 2", 4, "`c` is already set on line 3");
    refuses("a: 1\n---\nb: 2", 3, "a second document");
    refuses("a: {{ params.x }}", 1, "put quotes around");
    refuses("a:\n\u{a0}\u{a0}b: 1", 2, "no-break");
    refuses("a:\n\tb: 1", 2, "not tabs");
    refuses("a: 1\nb: !env X", 2, "tags are not supported");
}

#[test]
fn refuses_deep_nesting_in_any_style() {
    assert!(parse(&format!("{}{}", "[".repeat(8), "]".repeat(8)), 8).is_ok());
    check(&format!("a: x {}", "[".repeat(100)), json!({"a": format!("x {}", "[".repeat(100))}));
    for unit in ["[", "{a: ", "- ", "[\"]\", "] {
        refuses(&unit.repeat(200_000), 1, "`limits.nesting`");
    }
    refuses("a: &a [[[[1]]]]\nb: [[[[*a]]]]", 2, "`limits.nesting`");
    refuses("a: &a [*a]", 1, "`limits.nesting`");
}

#[test]
fn refuses_aliases_that_multiply() {
    let level = |n: usize| format!("l{n}: &l{n} [{}]\n", format!("*l{}, ", n - 1).repeat(20));
    refuses(&format!("l0: &l0 x\n{}", (1..7).map(level).collect::<String>()), 5, "aliases expand");
    refuses(&format!("a: &a {}\nb: [{}]", "x".repeat(100_000), "*a, ".repeat(100)), 2, "aliases expand");
}

#[test]
fn knows_where_and_how_a_value_was_written() {
    let document = YamlDocument::parse("# top\nversion: 0x10\nlist:\n  - a\n  - name: b\n    type: c\n", 8).unwrap();
    assert_eq!(document.source(&["version"]), Some("0x10"));
    assert_eq!(document.line(&["list", "1", "type"]), Some(6));
    assert_eq!(document.line(&["list", "1", "absent"]), Some(5));
    assert_eq!(document.line(&["absent"]), None);
}

#[test]
fn a_fence_is_ignored_around_the_document_and_kept_inside_a_value() {
    check("# skill.yaml\n```yaml\na: |+\n  ```sh\n  ls\n  ```\n```\n\n", json!({"a": "```sh\nls\n```\n"}));
    check("```\na: |\n  ```\n", json!({"a": "```\n"}));
    check("a: |\n  ~~~\n", json!({"a": "~~~\n"}));
    check("  ```yml\n  a: b\n  ```", json!({"a": "b"}));
    check("~~~: 1", json!({"~~~": 1}));
    check("```yaml\n```", Value::Null);
    check("```", Value::Null);
    refuses("```yaml\na: 1\na: 2\n```", 3, "already set on line 2");
}

#[test]
fn names_a_fence_with_text_beside_it_as_the_cause() {
    refuses("Here it is:\n```yaml\na: 1\n```", 2, "Markdown fence");
    refuses("Here it is\n\n~~~yaml\na: 1\n~~~", 3, "Markdown fence");
    refuses("```yaml\na: 1\n```\nSave it as skill.yaml.", 3, "Markdown fence");
    refuses("```yaml\na: 1\n```\n```yaml\nb: 1\n```", 3, "Markdown fence");
}

fn values() -> impl Strategy<Value = Value> {
    let text = r#"[a-z测 :#\[\]{}'"&*!|>,\n-]{0,8}"#;
    let leaf = prop_oneof![
        any::<Option<bool>>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        text.prop_map(Value::from)
    ];
    leaf.prop_recursive(4, 24, 4, move |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
            prop::collection::vec((text, inner), 0..4).prop_map(Value::from_iter),
        ]
    })
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn json_and_block_yaml_give_the_same_value(value in values()) {
        prop_assert_eq!(&parse(&value.to_string(), 8).unwrap(), &value);
        let block: serde_yaml::Value = serde_yaml::from_str(&value.to_string()).unwrap();
        let saved = format!("\u{feff}{}", serde_yaml::to_string(&block).unwrap().replace('\n', "\r\n"));
        prop_assert_eq!(parse(&decode(saved.into()).unwrap(), 8).unwrap(), value);
    }

    #[test]
    fn a_fence_changes_no_value_and_moves_each_line_by_its_own(
        value in values(),
        opening in r"((```|````|~~~) ?(yaml|YML|json)? ?\n)?",
        closing in r"((```|````|~~~) ?\n{0,2})?",
        line_end in "\r?\n",
    ) {
        let block: serde_yaml::Value = serde_yaml::from_str(&value.to_string()).unwrap();
        let block = serde_yaml::to_string(&std::collections::BTreeMap::from([("a", block)])).unwrap();
        let saved = format!("\u{feff}{opening}{block}{closing}").replace('\n', &line_end);
        let document = YamlDocument::parse(&decode(saved.into()).unwrap(), 8).unwrap();
        prop_assert_eq!(document.line(&["a"]), Some(1 + opening.lines().count()));
        prop_assert_eq!(document.value, json!({"a": value}));
    }

    #[test]
    fn any_text_gives_a_shallow_value_or_an_error(text in r"(\[|\]|\{|\}|: |- |\? |, |\n|  |&a |\*a |<<|a|测|'|!|\||#|---|```|~~~){0,30}") {
        match parse(&text, 4) {
            Ok(value) => prop_assert!(crate::json::parse(value.to_string().as_bytes(), 4).is_ok()),
            Err(error) => prop_assert!(error.line.is_none_or(|line| line <= text.lines().count() + 1)),
        }
    }
}
