//! Finds what is left of a value in a text that was cut in the middle of it: the value's start, or its end.

use std::ops::Range;

/// The start or the end of a value is masked by itself only from this length on. A shorter piece may as well be a
/// common prefix, such as `https://`.
const MIN_FRAGMENT_BYTES: usize = 12;

/// Finds where `text` has the start or the end of `pattern`, with at least [`MIN_FRAGMENT_BYTES`] of it.
pub fn fragment_spans(text: &str, pattern: &str) -> Vec<Range<usize>> {
    let common_bytes = |pairs: &mut dyn Iterator<Item = (char, char)>| -> usize {
        pairs.take_while(|(ours, theirs)| ours == theirs).map(|(same, _)| same.len_utf8()).sum()
    };
    let mut spans = Vec::new();
    if pattern.len() <= MIN_FRAGMENT_BYTES {
        return spans;
    }
    let (head, tail) = (
        &pattern[..pattern.ceil_char_boundary(MIN_FRAGMENT_BYTES)],
        &pattern[pattern.floor_char_boundary(pattern.len() - MIN_FRAGMENT_BYTES)..],
    );
    let mut from = 0;
    while let Some(start) = text[from..].find(head).map(|offset| from + offset) {
        from = start + common_bytes(&mut text[start..].chars().zip(pattern.chars()));
        spans.push(start..from);
    }
    let mut until = text.len();
    while let Some(end) = text[..until].rfind(tail).map(|start| start + tail.len()) {
        until = end - common_bytes(&mut text[..end].chars().rev().zip(pattern.chars().rev()));
        spans.push(until..end);
    }
    spans
}

/// Finds the fragments of many patterns at once, in a time that hardly grows with their number.
#[derive(Default)]
pub struct FragmentIndex {
    sorted: Vec<Vec<u8>>,
    /// Each pattern backwards, so that its end can be searched for as a start.
    sorted_backwards: Vec<Vec<u8>>,
}

impl FragmentIndex {
    pub fn new(patterns: &[String]) -> Self {
        let long = patterns.iter().filter(|pattern| pattern.len() > MIN_FRAGMENT_BYTES);
        let (mut sorted, mut sorted_backwards): (Vec<Vec<u8>>, Vec<Vec<u8>>) =
            long.map(|pattern| (pattern.bytes().collect(), pattern.bytes().rev().collect())).unzip();
        sorted.sort_unstable();
        sorted_backwards.sort_unstable();
        Self { sorted, sorted_backwards }
    }

    pub fn spans(&self, text: &str) -> Vec<Range<usize>> {
        if self.sorted.is_empty() {
            return Vec::new();
        }
        let backwards: Vec<_> = text.bytes().rev().collect();
        let ends = find_starts(&self.sorted_backwards, &backwards).into_iter();
        let ends = ends.map(|span| text.len() - span.end..text.len() - span.start);
        // The text may differ from a pattern only in the middle of a character.
        let whole_characters =
            |span: Range<usize>| text.ceil_char_boundary(span.start)..text.floor_char_boundary(span.end);
        find_starts(&self.sorted, text.as_bytes()).into_iter().chain(ends).map(whole_characters).collect()
    }
}

/// Finds where `text` has a long enough start of one of the sorted patterns.
fn find_starts(sorted: &[Vec<u8>], text: &[u8]) -> Vec<Range<usize>> {
    let (mut spans, mut start) = (Vec::new(), 0);
    while let Some(rest) = text.get(start..).filter(|rest| rest.len() >= MIN_FRAGMENT_BYTES) {
        // The pattern that shares the longest start with a text is one of the text's two neighbours in sorted order.
        let after = sorted.partition_point(|pattern| pattern.as_slice() < rest);
        let neighbours = sorted[after.saturating_sub(1)..].iter().take(2);
        let shared = neighbours.map(|pattern| pattern.iter().zip(rest).take_while(|(a, b)| a == b).count()).max();
        match shared.filter(|shared| *shared >= MIN_FRAGMENT_BYTES) {
            Some(shared) => {
                spans.push(start..start + shared);
                start += shared;
            }
            None => start += 1,
        }
    }
    spans
}
