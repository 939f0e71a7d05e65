//! Hides secrets and the values of sensitive arguments in text and JSON, by searching for them.

mod encodings;
mod fragments;
mod json;

use std::{borrow::Cow, collections::HashSet, iter::Peekable, ops::Range};

use aho_corasick::{AhoCorasick, AhoCorasickKind, MatchKind};
use encodings::for_each_encoding;
use fragments::{FragmentIndex, fragment_spans};

use crate::{file_info, text::MASK};

/// A value with fewer characters is masked only as a whole string or between quotes.
const MIN_WORD_CHARS: usize = 3;

/// A value with fewer characters is not masked inside a longer word or number.
const MIN_SUBSTRING_CHARS: usize = 6;

/// This many of the longest patterns are searched for one by one, and the rest with an Aho-Corasick automaton. So the
/// usual call builds no automaton, and a huge value does not cost many times its size in memory.
const MAX_DIRECT_PATTERNS: usize = 16;

/// The time to build an automaton grows with the square of its patterns, so more than this are split over several.
const PATTERNS_PER_AUTOMATON: usize = 2048;

/// What a pattern takes for each of its bytes, in the automaton and in the index of fragments.
const AUTOMATON_BYTES: usize = 40;
/// What a value takes beside its text, in the copies of the sets that hold it.
const VALUE_BYTES: usize = 800;

/// Replaces given values with `***` wherever they appear. A mask without values costs nothing.
#[derive(Default)]
pub struct Mask {
    values: HashSet<String>,
    /// The patterns that are searched for one by one, longest first. A pattern is one encoding of a value.
    longest_patterns: Vec<String>,
    /// These search for the remaining patterns.
    automata: Vec<AhoCorasick>,
    /// Searches for the starts and the ends of the remaining patterns.
    fragments: FragmentIndex,
    exemptions: HashSet<MaskExemption>,
}

/// Something that a mask leaves as it is, although it matches.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum MaskExemption {
    /// A string that equals this text, although a masked value is inside it.
    Text(String),
    /// A field with this name and this text, although the text equals a masked value.
    Field { name: String, text: String },
}

/// How long the mask in a value's place is.
#[derive(Clone, Copy, PartialEq)]
pub enum MaskLength {
    Usual,
    /// One asterisk for each byte, so that nothing after it moves.
    OfValue,
}

impl Mask {
    pub fn new(values: impl IntoIterator<Item = String>) -> Self {
        let values: HashSet<_> = values.into_iter().filter(|value| !value.trim().is_empty()).collect();
        let mut longest_patterns = Vec::new();
        values.iter().for_each(|value| for_each_encoding(value, |pattern| longest_patterns.push(pattern)));
        longest_patterns.sort_unstable_by(|a, b| b.len().cmp(&a.len()).then_with(|| a.cmp(b)));
        longest_patterns.dedup();

        let others = longest_patterns.split_off(longest_patterns.len().min(MAX_DIRECT_PATTERNS));
        let build = |patterns| {
            let mut builder = AhoCorasick::builder();
            builder.match_kind(MatchKind::LeftmostLongest).kind(Some(AhoCorasickKind::NoncontiguousNFA));
            builder.build(patterns).expect("the limit on sensitive values is far below that of an automaton")
        };
        let (automata, fragments) =
            (others.chunks(PATTERNS_PER_AUTOMATON).map(build).collect(), FragmentIndex::new(&others));
        Self { values, longest_patterns, automata, fragments, exemptions: HashSet::new() }
    }

    /// About how much memory a mask of these values takes, without building it.
    pub fn size_for<'a>(values: impl Iterator<Item = &'a String> + Clone) -> usize {
        let mut lengths = Vec::new();
        values.clone().for_each(|value| for_each_encoding(value, |pattern| lengths.push(pattern.len())));
        lengths.sort_unstable_by(|a, b| b.cmp(a));
        let (direct, others) = lengths.split_at(lengths.len().min(MAX_DIRECT_PATTERNS));
        let own: usize = values.map(|value| 2 * value.len() + VALUE_BYTES).sum();
        own + direct.iter().sum::<usize>() + AUTOMATON_BYTES * others.iter().sum::<usize>()
    }

    /// Replaces the mask's exemptions.
    pub fn with_exemptions(self, exemptions: impl IntoIterator<Item = MaskExemption>) -> Self {
        Self { exemptions: exemptions.into_iter().collect(), ..self }
    }

    /// Whether the search finds a value inside `text`. Exemptions are not considered.
    pub fn finds_in(&self, text: &str) -> bool {
        matches!(self.mask_matches(text), Cow::Owned(_))
    }

    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    pub fn values(&self) -> impl Iterator<Item = &String> {
        self.values.iter()
    }

    /// Masks as much of the start of a long text as no later part can change, and returns that with how many bytes of
    /// `text` it stands for. Pass the rest again, with the next part after it.
    pub fn start_of_stream(&self, text: &str, is_last: bool, length: MaskLength) -> (String, usize) {
        // A match is judged by the characters around it, so one of those is held back too.
        let held_back = self.longest_patterns.first().map_or(0, String::len) + char::MAX_LEN_UTF8;
        let limit = if is_last { text.len() } else { text.floor_char_boundary(text.len().saturating_sub(held_back)) };
        if is_last && length == MaskLength::Usual && self.values.contains(text) {
            return (MASK.into(), text.len());
        }
        let stars = |count: usize| if length == MaskLength::OfValue { "*".repeat(count) } else { String::new() };
        let (mut masked, mut done) = (String::new(), 0);
        let mut spans = self.spans(text).take_while(|span| span.start < limit).peekable();
        while let Some(first) = spans.next() {
            // Overlapping values become one mask.
            let mut furthest = first.clone();
            while let Some(next) = spans.next_if(|next| next.start < furthest.end) {
                furthest = if next.end > furthest.end { next } else { furthest };
            }
            masked.push_str(&text[done..first.start]);
            if furthest.end > limit {
                // More may overlap with it. The last of them is left for the next round, which writes the mask for all.
                return (masked + &stars(furthest.start - first.start), furthest.start);
            }
            masked.push_str(&if length == MaskLength::Usual { MASK.into() } else { stars(furthest.end - first.start) });
            done = furthest.end;
        }
        (masked + &text[done..limit], limit)
    }

    /// Masks the values in a complete text.
    pub fn text(&self, text: &mut String) {
        if let Some(masked) = self.masked_text(text) {
            *text = masked;
        }
    }

    fn masked_text(&self, text: &str) -> Option<String> {
        if self.values.contains(text) {
            return Some(MASK.into());
        }
        // The gateway made a file's id, and a short value that is inside it by chance must not spoil it for a replay.
        let is_file_id = file_info::id_in(text).is_some();
        let (Cow::Owned(masked), false) = (self.mask_matches(text), is_file_id) else { return None };
        (!self.exemptions.contains(&MaskExemption::Text(text.into()))).then_some(masked)
    }

    /// Masks a text that may have been cut in the middle of a value, as logs and messages are. Besides whole values, it
    /// masks a long start or end of any of them.
    pub fn excerpt(&self, text: &mut String) {
        self.text(text);
        for pattern in &self.longest_patterns {
            if let Cow::Owned(masked) = mask_spans(text, sorted(fragment_spans(text, pattern))) {
                *text = masked;
            }
        }
        if let Cow::Owned(masked) = mask_spans(text, sorted(self.fragments.spans(text))) {
            *text = masked;
        }
    }

    /// Returns `text` with every match masked. The result is borrowed exactly when nothing matched.
    fn mask_matches<'a>(&self, text: &'a str) -> Cow<'a, str> {
        mask_spans(text, self.spans(text))
    }

    /// The matches, in the order of their starts.
    fn spans<'a>(&'a self, text: &'a str) -> impl Iterator<Item = Range<usize>> + 'a {
        let direct = self.longest_patterns.iter().filter(|it| it.len() <= text.len() && text.contains(it.as_str()));
        let mut searches: Vec<Peekable<Box<dyn Iterator<Item = Range<usize>>>>> = Vec::new();
        for pattern in direct {
            let matches = text.match_indices(pattern).map(|(start, pattern)| start..start + pattern.len());
            searches.push(Iterator::peekable(Box::new(matches)));
        }
        for automaton in self.automata.iter().filter(|it| it.min_pattern_len() <= text.len() && it.is_match(text)) {
            searches.push(Iterator::peekable(Box::new(automaton.find_iter(text).map(|found| found.range()))));
        }
        // The searches are merged as they go, since a list of all their matches could take many times the text's size.
        let earliest = move || {
            let next = searches.iter_mut().filter_map(|search| Some((search.peek()?.start, search)));
            next.min_by_key(|(start, _)| *start)?.1.next()
        };
        std::iter::from_fn(earliest).filter(move |span| is_real_match(text, span))
    }
}

fn sorted(mut spans: Vec<Range<usize>>) -> impl Iterator<Item = Range<usize>> {
    spans.sort_unstable_by_key(|span| span.start);
    spans.into_iter()
}

/// The spans must be in the order of their starts.
fn mask_spans(text: &str, spans: impl Iterator<Item = Range<usize>>) -> Cow<'_, str> {
    let mut spans = spans.peekable();
    if spans.peek().is_none() {
        return text.into();
    }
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

/// Whether a match is the value itself, and not by chance a piece of other text. The shorter the match, the more its
/// surroundings must set it apart.
fn is_real_match(text: &str, span: &Range<usize>) -> bool {
    let found = &text[span.clone()];
    let (before, after) = (text[..span.start].chars().next_back(), text[span.end..].chars().next());
    let continues = |a: Option<char>, b: Option<char>| {
        a.zip(b).is_some_and(|(a, b)| {
            (a.is_ascii_digit() && b.is_ascii_digit()) || (a.is_ascii_alphabetic() && b.is_ascii_alphabetic())
        })
    };
    match found.chars().take(MIN_SUBSTRING_CHARS).count() {
        MIN_SUBSTRING_CHARS => true,
        MIN_WORD_CHARS.. => !continues(before, found.chars().next()) && !continues(found.chars().next_back(), after),
        // The length in bytes lets two Chinese characters through, which can be a whole name.
        _ => found.len() >= MIN_SUBSTRING_CHARS || (before == after && matches!(before, Some('"' | '\'' | '`'))),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::envelope::{Code, Failure};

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
    fn finds_values_in_every_automaton() {
        let mask = Mask::new((0..2 * PATTERNS_PER_AUTOMATON + 100).map(|number| format!("value-{number:05}")));
        let mut text = "value-00000, value-02500 and value-04195, not value-09999".to_owned();
        mask.text(&mut text);
        assert_eq!(text, "***, *** and ***, not value-09999");
    }

    #[test]
    fn leaves_nothing_of_overlapping_values() {
        check(&["abcdefgh", "efghijkl", "abcdef"], "<abcdefghijkl>", "<***>");
    }

    #[test]
    fn a_short_value_is_not_masked_inside_other_words() {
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
        fn a_value_that_was_cut_is_masked_however_many_values_there_are(
            values in prop::collection::vec("[a-z密码]{30,40}", 1..40),
            chosen: prop::sample::Index,
            kept in 12..30_usize,
        ) {
            let value: Vec<_> = chosen.get(&values).chars().collect();
            let (start, end) = (String::from_iter(&value[..kept]), String::from_iter(&value[value.len() - kept..]));
            let mut text = format!("<{start}> <{end}>");
            Mask::new(values.clone()).excerpt(&mut text);
            prop_assert_eq!(text, "<***> <***>");
        }

        #[test]
        fn a_stream_is_masked_as_the_whole_text_is_wherever_it_is_cut(
            parts in prop::collection::vec(prop::sample::select(vec!["token-密码-1", "-other-token", "-密码-1", "token-", " ", "x"]), 0..30),
            piece in 1..40_usize,
        ) {
            let (mask, text) = (mask(&["token-密码-1", "密码-1-other", "other-token"]), Vec::from_iter(parts.concat().chars()));
            let stream = |length| {
                let (mut streamed, mut pending) = (String::new(), String::new());
                for (read, piece) in text.chunks(piece).enumerate().map(|(number, it)| ((number + 1) * piece, it)) {
                    pending.extend(piece);
                    let (masked, used) = mask.start_of_stream(&pending, read >= text.len(), length);
                    streamed += &masked;
                    pending.drain(..used);
                    // What waits is one match and the text that a later one could start in.
                    assert!(pending.len() <= 2 * (mask.longest_patterns[0].len() + char::MAX_LEN_UTF8), "{pending}");
                }
                streamed
            };
            let (mut whole, same_length) = (parts.concat(), stream(MaskLength::OfValue));
            prop_assert_eq!(same_length.len(), whole.len());
            mask.text(&mut whole);
            prop_assert_eq!(same_length.replace('*', ""), whole.replace('*', ""));
            prop_assert_eq!(stream(MaskLength::Usual), whole);
        }

        #[test]
        fn no_value_survives(values in prop::collection::vec("[ab\"é密]{6,12}", 1..30), filler in "[ab é]{0,5}") {
            let mut text = values.join(&filler);
            Mask::new(values.clone()).text(&mut text);
            prop_assert!(values.iter().all(|value| !text.contains(value)), "{text}");
        }
    }
}
