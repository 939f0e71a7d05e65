//! Small operations on users' text, which count characters and never bytes.

use std::borrow::Cow;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC};
use regex::Regex;

/// The text that is shown in place of a secret or sensitive value.
pub const MASK: &str = "***";
/// The characters to percent-encode in one component of a URL: all but those that RFC 3986 calls unreserved.
pub const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// Whether `word` is in `words`, a list that is separated by whitespace.
pub fn is_in(words: &str, word: &str) -> bool {
    words.split_whitespace().any(|listed| listed == word)
}

/// Puts a text on one line, with one space between its words and none around them.
pub fn single_spaced(text: &str) -> String {
    Vec::from_iter(text.split_whitespace()).join(" ")
}

/// Cuts `text` to at most `max_chars` characters, of which the last is an ellipsis if anything was cut.
pub fn clip(text: &str, max_chars: usize) -> Cow<'_, str> {
    let mut starts = text.char_indices().map(|(start, _)| start).skip(max_chars.saturating_sub(1));
    match (starts.next(), starts.next()) {
        (Some(end), Some(_)) => format!("{}…", &text[..end]).into(),
        _ => text.into(),
    }
}

/// Returns up to `limit` of the `names` that `wanted` may be a misspelling of, the likeliest first.
pub fn nearest<'a>(wanted: &str, names: impl IntoIterator<Item = &'a str>, limit: usize) -> Vec<&'a str> {
    let fold = |name: &str| name.chars().filter(|c| c.is_alphanumeric()).take(128).collect::<String>().to_lowercase();
    let wanted = fold(wanted);
    let mut scored: Vec<_> = names
        .into_iter()
        .map(|name| {
            let folded = fold(name);
            let similarity = strsim::normalized_damerau_levenshtein(&wanted, &folded);
            // A dropped or an added prefix is far by edit distance, but a common mistake.
            let overlaps =
                wanted.len().min(folded.len()) >= 4 && (folded.contains(&wanted) || wanted.contains(&folded));
            (if overlaps { similarity.max(0.7) } else { similarity }, name)
        })
        .filter(|(similarity, _)| *similarity >= 0.6)
        .collect();
    scored.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(b.1)));
    scored.into_iter().take(limit).map(|(_, name)| name).collect()
}

/// A hint that suggests the one of `names` that `wanted` is most likely a misspelling of, if there is one.
pub fn did_you_mean<'a>(wanted: &str, names: impl IntoIterator<Item = &'a str>) -> Option<String> {
    nearest(wanted, names, 1).first().map(|near| format!("did you mean `{near}`?"))
}

/// Compiles a regular expression that is written in the source.
pub fn pattern(source: &str) -> Regex {
    Regex::new(source).expect("the pattern is valid")
}

/// The first of `stem`, `stem_2`, `stem_3` and so on that is free.
pub fn first_free_name(stem: &str, is_free: impl FnMut(&String) -> bool) -> String {
    let numbered = (2..).map(|number| format!("{stem}_{number}"));
    [stem.to_owned()].into_iter().chain(numbered).find(is_free).expect("the names never end")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clips_at_characters() {
        assert_eq!(clip("测测测", 3), "测测测");
        assert_eq!(clip("a测测测", 3), "a测…");
    }

    #[test]
    fn suggests_similar_names_but_not_unrelated_ones() {
        let names = ["inventory:query:stock", "date_utils", "weekly-report"];
        assert_eq!(nearest("weekly.report", names, 3), ["weekly-report"]);
        assert_eq!(nearest("stock", names, 3), ["inventory:query:stock"]);
        assert!(nearest("refund", names, 3).is_empty());
    }
}
