//! Hiding secrets and sensitive arguments in text and JSON.

use std::{borrow::Cow, collections::HashSet, fmt::Write, mem, ops::Range};

use aho_corasick::{AhoCorasick, AhoCorasickKind, MatchKind};
use percent_encoding::{AsciiSet, utf8_percent_encode};
use serde_json::{Map, Value};

use crate::{
    envelope::Failure,
    text::{MASK, RESERVED},
};

/// A value with fewer characters is masked only as a whole string or between quotes.
const WORD_CHARS: usize = 3;

/// A value with fewer characters is not masked inside a longer word or number.
const ANYWHERE_CHARS: usize = 6;

/// A shorter piece of a value may as well be a common prefix, such as `https://`.
const FRAGMENT_BYTES: usize = 12;
/// This many of the longest forms are searched for one by one. That spares the usual call from building an automaton,
/// and a huge value from costing many times its size.
const SEARCHED_SINGLY: usize = 16;

const RESERVED_IN_PATHS: &AsciiSet = &RESERVED.remove(b'/');

/// Details that the gateway writes and clients act on.
const OWN_DETAILS: [&str; 3] = ["retry_after_ms", "approval_id", "invocation_id"];

/// Replaces given values with `***` wherever they appear. Free when there are none.
#[derive(Default)]
pub struct Mask {
    values: HashSet<String>,
    longest: Vec<String>,
    others: Option<AhoCorasick>,
    spared: HashSet<Spared>,
}

/// What a mask leaves as it is.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Spared {
    /// This whole text, although a value is inside it.
    Text(String),
    /// A field with this name and text, although that equals a value.
    Field { name: String, text: String },
}

impl Mask {
    pub fn new(values: impl IntoIterator<Item = String>) -> Self {
        let values: HashSet<_> = values.into_iter().filter(|value| !value.trim().is_empty()).collect();
        let mut longest: Vec<_> = values.iter().flat_map(|value| forms(value)).collect();
        longest.sort_unstable_by(|a, b| b.len().cmp(&a.len()).then_with(|| a.cmp(b)));
        longest.dedup();

        let mut others = None;
        if longest.len() > SEARCHED_SINGLY {
            let mut builder = AhoCorasick::builder();
            builder.match_kind(MatchKind::LeftmostLongest).kind(Some(AhoCorasickKind::NoncontiguousNFA));
            others = builder.build(&longest[SEARCHED_SINGLY..]).ok();
            if others.is_some() {
                longest.truncate(SEARCHED_SINGLY);
            }
        }
        Self { values, longest, others, spared: HashSet::new() }
    }

    pub fn sparing(self, spared: impl IntoIterator<Item = Spared>) -> Self {
        Self { spared: spared.into_iter().collect(), ..self }
    }

    pub fn finds_in(&self, text: &str) -> bool {
        matches!(self.within(text), Cow::Owned(_))
    }

    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    pub fn text(&self, text: &mut String) {
        if self.values.contains(text) {
            *text = MASK.into();
        } else if let Cow::Owned(masked) = self.within(text)
            && !self.spared.contains(&Spared::Text(text.clone()))
        {
            *text = masked;
        }
    }

    /// For text that may have been cut in the middle of a value, as logs and messages are.
    pub fn excerpt(&self, text: &mut String) {
        self.text(text);
        for form in &self.longest {
            if let Cow::Owned(masked) = replace(text, ends(text, form)) {
                *text = masked;
            }
        }
    }

    pub fn value(&self, value: &mut Value) {
        match value {
            _ if self.is_empty() => {}
            Value::String(text) => self.text(text),
            Value::Number(number) if self.values.contains(number.as_str()) => *value = MASK.into(),
            Value::Array(items) => items.iter_mut().for_each(|item| self.value(item)),
            Value::Object(fields) => {
                fields.iter_mut().filter(|(name, field)| !self.spares(name, field)).for_each(|(_, it)| self.value(it));
                self.keys(fields);
            }
            _ => {}
        }
    }

    /// Masks the message and the details.
    pub fn failure(&self, failure: &mut Failure) {
        self.excerpt(&mut failure.message);
        let details = failure.details.iter_mut().filter(|(name, _)| !OWN_DETAILS.contains(&name.as_str()));
        details.for_each(|(_, detail)| self.value(detail));
        let violations = failure.details.get_mut("violations").and_then(Value::as_array_mut).into_iter().flatten();
        for violation in violations {
            if let Some(Value::String(message)) = violation.get_mut("message") {
                self.excerpt(message);
            }
        }
    }

    fn spares(&self, name: &str, field: &Value) -> bool {
        let text = field.as_str().or(field.as_number().map(|number| number.as_str()));
        text.filter(|text| !self.spared.is_empty() && self.values.contains(*text))
            .is_some_and(|text| self.spared.contains(&Spared::Field { name: name.into(), text: text.into() }))
    }

    fn keys(&self, fields: &mut Map<String, Value>) {
        if !fields.keys().any(|key| self.finds_in(key)) {
            return;
        }
        for (position, (key, field)) in mem::take(fields).into_iter().enumerate() {
            let mut key = self.within(&key).into_owned();
            // Two keys that mask alike must not lose a field.
            while fields.contains_key(&key) {
                _ = write!(key, " ({})", position + 1);
            }
            fields.insert(key, field);
        }
    }

    fn within<'a>(&self, text: &'a str) -> Cow<'a, str> {
        let singly = self.longest.iter().filter(|form| form.len() <= text.len());
        let singly = singly.flat_map(|form| text.match_indices(form).map(|(start, form)| start..start + form.len()));
        let others = self.others.iter().flat_map(|others| others.find_iter(text).map(|found| found.range()));
        replace(text, singly.chain(others).filter(|span| stands_out(text, span)).collect())
    }
}

fn replace(text: &str, mut spans: Vec<Range<usize>>) -> Cow<'_, str> {
    if spans.is_empty() {
        return text.into();
    }
    spans.sort_unstable_by_key(|span| span.start);

    let (mut masked, mut end) = (String::new(), 0);
    for span in spans {
        // Overlapping values become one mask, so that no part of either is left.
        if span.start >= end {
            masked.push_str(&text[end..span.start]);
            masked.push_str(MASK);
        }
        end = end.max(span.end);
    }
    (masked + &text[end..]).into()
}

/// Where `text` has a long start or end of `form`.
fn ends(text: &str, form: &str) -> Vec<Range<usize>> {
    let shared = |pairs: &mut dyn Iterator<Item = (char, char)>| -> usize {
        pairs.take_while(|(ours, theirs)| ours == theirs).map(|(same, _)| same.len_utf8()).sum()
    };
    let mut spans = Vec::new();
    if form.len() <= FRAGMENT_BYTES {
        return spans;
    }
    let (head, tail) = (
        &form[..form.ceil_char_boundary(FRAGMENT_BYTES)],
        &form[form.floor_char_boundary(form.len() - FRAGMENT_BYTES)..],
    );
    let mut from = 0;
    while let Some(start) = text[from..].find(head).map(|offset| from + offset) {
        from = start + shared(&mut text[start..].chars().zip(form.chars()));
        spans.push(start..from);
    }
    let mut until = text.len();
    while let Some(end) = text[..until].rfind(tail).map(|start| start + tail.len()) {
        until = end - shared(&mut text[..end].chars().rev().zip(form.chars().rev()));
        spans.push(until..end);
    }
    spans
}

/// Whether a match is the value itself, and not by chance a piece of other text.
fn stands_out(text: &str, span: &Range<usize>) -> bool {
    let found = &text[span.clone()];
    let (before, after) = (text[..span.start].chars().next_back(), text[span.end..].chars().next());
    let continues = |a: Option<char>, b: Option<char>| {
        a.zip(b).is_some_and(|(a, b)| {
            (a.is_ascii_digit() && b.is_ascii_digit()) || (a.is_ascii_alphabetic() && b.is_ascii_alphabetic())
        })
    };
    match found.chars().take(ANYWHERE_CHARS).count() {
        ANYWHERE_CHARS => true,
        WORD_CHARS.. => !continues(before, found.chars().next()) && !continues(found.chars().next_back(), after),
        // Two characters of Chinese are a whole name.
        _ => found.len() >= ANYWHERE_CHARS || (before == after && matches!(before, Some('"' | '\'' | '`'))),
    }
}

/// A value as itself, and as it looks inside JSON, a Python `repr` and a URL.
fn forms(value: &str) -> Vec<String> {
    if value.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte)) {
        return vec![value.into()];
    }
    let quoted = Value::from(value).to_string();
    let json = &quoted[1..quoted.len() - 1];
    let mut ascii_json = String::new();
    for unit in json.encode_utf16() {
        match u8::try_from(unit) {
            Ok(byte) if byte < 0x7F => ascii_json.push(byte.into()),
            _ => _ = write!(ascii_json, "\\u{unit:04x}"),
        }
    }
    let in_url = utf8_percent_encode(value, RESERVED).to_string();
    vec![
        value.into(),
        json.into(),
        ascii_json,
        json.replace("\\\"", "\"").replace('\'', "\\'"),
        json.replace("\\\"", "\""),
        utf8_percent_encode(value, RESERVED_IN_PATHS).to_string(),
        url::form_urlencoded::byte_serialize(value.as_bytes()).collect(),
        in_url.replace("%20", "+"),
        in_url,
    ]
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::envelope::Code;

    fn mask(values: &[&str]) -> Mask {
        Mask::new(values.iter().map(ToString::to_string))
    }

    #[track_caller]
    fn check(values: &[&str], text: &str, expected: &str) {
        let mut text = text.to_string();
        mask(values).text(&mut text);
        assert_eq!(text, expected);
    }

    #[test]
    fn masks_escaped_and_encoded_forms() {
        let value = &["p\"a ss/密"];
        check(value, r#"p"a ss/密 p\"a ss/密 p\"a ss/\u5bc6"#, "*** *** ***");
        check(value, "?a=p%22a%20ss%2F%E5%AF%86&b=p%22a+ss%2F%E5%AF%86/p%22a%20ss/%E5%AF%86", "?a=***&b=***/***");
    }

    #[test]
    fn masks_what_is_left_of_a_value_that_was_cut() {
        let mut text = "got sk-0123456789abc… and [cut] 89abcdefghij密码, but sk-0".to_string();
        mask(&["sk-0123456789abcdefghij密码"]).excerpt(&mut text);
        assert_eq!(text, "got ***… and [cut] ***, but sk-0");
    }

    #[test]
    fn leaves_nothing_of_overlapping_values() {
        check(&["abcdefgh", "efghijkl", "abcdef"], "<abcdefghijkl>", "<***>");
    }

    #[test]
    fn a_short_value_does_not_shred_other_text() {
        check(&["a", "", " "], "a cat sat, got \"a\"", "a cat sat, got \"***\"");
        check(&["a"], "a", "***");
        check(&["1234"], "order 9912345, pin1234, 密码1234。", "order 9912345, pin***, 密码***。");
        check(&["张三"], "你好张三先生", "你好***先生");
    }

    #[test]
    fn masks_keys_and_numbers_and_keeps_every_field() {
        let mut value = json!({"token-one": 1, "token-two": [4321, 43210], "note": "a token-one"});
        mask(&["token-one", "token-two", "4321"]).value(&mut value);
        assert_eq!(value, json!({"***": 1, "*** (2)": ["***", 43210], "note": "a ***"}));
    }

    #[test]
    fn a_value_cannot_hide_what_clients_act_on() {
        let failure = Failure::new(Code::Timeout, "pin 1000").with("may_have_run", true).with("retry_after_ms", 1000);
        let mut masked = failure.clone();
        mask(&["1000", "may_have_run", "true"]).failure(&mut masked);
        assert_eq!((masked.message.as_str(), masked.details), ("pin ***", failure.details));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn no_value_survives(values in prop::collection::vec("[ab\"é密]{6,12}", 1..30), filler in "[ab é]{0,5}") {
            let mut text = values.join(&filler);
            Mask::new(values.clone()).text(&mut text);
            prop_assert!(values.iter().all(|value| !text.contains(value)), "{text}");
        }
    }
}
