use proptest::{prelude::*, sample::select};
use serde_json::json;

use super::*;
use crate::yaml::{normalize, parse};

const NESTING: usize = 32;

#[test]
fn an_item_is_written_like_those_before_it() {
    for (before, after) in [
        ("l:\n- a # one\n# next\nz: 1\n", "l:\n- a # one\n- \"n\"\n# next\nz: 1\n"),
        ("l:\n    - a\n      # about a\n", "l:\n    - a\n      # about a\n    - \"n\"\n"),
        ("l: [a, b] # two", "l: [a, b, \"n\"] # two"),
        ("l: []\n", "l: [\"n\"]\n"),
        ("l: [\n  a # one\n]\n", "l: [\n  a, # one\n  \"n\"\n]\n"),
        ("l: [\n  a,\n]\n", "l: [\n  a,\n  \"n\",\n]\n"),
        ("l: # none\nz: 1\n", "l: # none\n  - \"n\"\nz: 1\n"),
        ("l: a\n", "l: [\"a\", \"n\"]\n"),
        ("\u{feff}测: 1\r\nm:\r\n    k: 2", "\u{feff}测: 1\r\nm:\r\n    k: 2\r\nl:\r\n    - \"n\""),
        ("d: |\n  text", "l:\n  - \"n\"\nd: |\n  text"),
        ("{\"d\": 1}", "{\"d\": 1, \"l\": [\"n\"]}"),
        ("# later\n", "# later\nl:\n  - \"n\"\n"),
        ("```yaml\nd: 1\n```\n", "```yaml\nd: 1\nl:\n  - \"n\"\n```\n"),
        ("x: &x [a]\nl: *x\n", "x: &x [a]\nl: [\"a\", \"n\"]\n"),
        ("x: &x {l: [a]}\n<<: *x\n", "x: &x {l: [a]}\n<<: *x\nl:\n  - \"a\"\n  - \"n\"\n"),
    ] {
        assert_eq!(append(before, &["l"], json!("n"), NESTING).unwrap(), after);
    }
    let cases = append("- q: a\n  r: b\n", &[], json!({"q": "c", "r": "d"}), NESTING).unwrap();
    assert_eq!(cases, "- q: a\n  r: b\n- q: \"c\"\n  r: \"d\"\n");
}

#[test]
fn a_value_is_replaced_and_its_comment_stays() {
    for (before, after) in [
        ("d: old # why\nz: 1\n", "d: \"n\" # why\nz: 1\n"),
        ("d: >- # why\n  old\n  text\n\nz: 1\n", "d: \"n\" # why\n\nz: 1\n"),
        ("d:\nz: 1\n", "d: \"n\"\nz: 1\n"),
    ] {
        assert_eq!(set(before, &["d"], json!("n"), NESTING).unwrap(), after);
    }
}

#[test]
fn an_edit_that_would_change_something_else_is_refused() {
    for (text, cause) in [("l: &x [a]\nm: *x\n", "alias"), ("l: [a]\rm: 1\r", "carriage"), ("l: [a\n", "line 2")] {
        let error = append(text, &["l"], json!("n"), NESTING).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

/// The ways in which people write the entry `l`, or leave it out. `~` stands for one step of indentation.
const LISTS: [&str; 13] = [
    "",
    "l:\n",
    "l: # 空\n",
    "l: []\n",
    "l: [a, 'b # c'] # d\n",
    "l: [\n~a, # b\n~\"测\"\n~]\n",
    "l: [\n~a,\n~]\n",
    "l: [a,\n~b]\n",
    "l:\n- a\n- b # c\n",
    "l:\n~# - x\n~- a\n\n~-   \"b\n~~~c\"\n",
    "l:\n~- |\n~~~a\n~- b\n",
    "l:\n~-\n~~a\n",
    "l: &own\n~- k: v\n",
];
const OTHERS: [&str; 9] = [
    "K: plain 文字\n",
    "K: 'it''s' # comment\n",
    "# l: [commented]\n",
    "\n",
    "K: >\n~folded\n~# text\n\n",
    "K: |+\n~kept\n\n",
    "K:\n~l: [inner]\n~# deeper\n",
    "K: {l: [1], m: }\n",
    "K: two\n~lines\n",
];

proptest! {
    #![proptest_config(ProptestConfig { cases: 1024, ..crate::testing::seeded() })]

    #[test]
    fn appending_any_text_only_inserts_and_reads_back(
        (list, others) in (select(&LISTS[..]), prop::collection::vec(select(&OTHERS[..]), 0..5)),
        (position, step, is_nested) in (0..5usize, select(vec!["  ", "   ", "    "]), any::<bool>()),
        (bom, newline, is_cut) in (select(vec!["", "\u{feff}"]), select(vec!["\n", "\r\n"]), any::<bool>()),
        item in prop_oneof![any::<String>(), "[-:#&*!|>'\"%@`\\[\\]{},\\\\ \n\r\t\u{85}\u{2028}\u{feff}\u{1b}a]{0,8}"],
    ) {
        let mut entries: Vec<_> = others.iter().zip(0..).map(|(it, n)| it.replace('K', &format!("k{n}"))).collect();
        entries.insert(position.min(entries.len()), list.into());
        let mut text = entries.concat();
        if is_nested {
            text = format!("top:\n{}", String::from_iter(text.lines().map(|line| format!("~{line}\n"))));
        }
        let text = format!("first: 1\n{text}").replace('~', step);
        let text = bom.to_owned() + &(if is_cut { text.trim_end() } else { &text }).replace('\n', newline);
        let path = if is_nested { &["top", "l"][..] } else { &["l"] };

        let edited = append(&text, path, json!(item), NESTING).map_err(|error| TestCaseError::fail(format!("{error}: {text:?}")))?;
        let mut wanted = parse(&normalize(&text), NESTING).unwrap();
        let list = if is_nested { &mut wanted["top"]["l"] } else { &mut wanted["l"] };
        *list = list.as_array().into_iter().flatten().cloned().chain([json!(item)]).collect();
        prop_assert_eq!(parse(&normalize(&edited), NESTING).unwrap(), wanted);

        let mut kept = edited.chars();
        prop_assert!(text.chars().all(|old| kept.any(|new| new == old)), "{edited:?} has lost a part of {text:?}");
        prop_assert_eq!(edited.starts_with('\u{feff}'), !bom.is_empty());
        prop_assert_eq!(edited.ends_with('\n'), text.ends_with('\n'));
        if text.contains('\n') {
            prop_assert!(!edited.replace(newline, "").contains(['\r', '\n']), "{edited:?} mixes line ends");
        }
    }
}
