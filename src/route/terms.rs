//! Splits text into the terms that a query and a skill can share.
//!
//! Words are split at punctuation, case changes and digits, then lowercased and stemmed. A script without spaces gives
//! each character and each pair of neighbours, which needs no dictionary.

use std::{collections::BTreeSet, sync::LazyLock};

/// Longer words are dropped. No real word is this long, but a hash or a blob of base64 can be.
const MAX_WORD_BYTES: usize = 64;

/// Calls `emit` with each term of `text`, in order.
pub fn for_each_term(text: &str, mut emit: impl FnMut(&str)) {
    let mut word = String::new();
    let mut previous = ' ';
    let mut characters = text.chars().map(to_half_width).peekable();
    while let Some(character) = characters.next() {
        let in_word = character.is_alphanumeric() && !is_unspaced(character);
        if !in_word || starts_a_word(previous, character, characters.peek()) {
            flush(&mut word, &mut emit);
        }
        if in_word {
            word.extend(character.to_lowercase());
        } else if is_unspaced(character) {
            emit(character.encode_utf8(&mut [0; 4]));
            if is_unspaced(previous) {
                emit(&String::from_iter([previous, character]));
            }
        }
        previous = character;
    }
    flush(&mut word, &mut emit);
}

pub type Terms = BTreeSet<String>;

/// Returns the distinct terms of a text.
pub fn of(text: &str) -> Terms {
    let mut terms = Terms::new();
    for_each_term(text, |term| _ = terms.insert(term.into()));
    terms
}

/// The letters and digits of a text in lower case. Two texts that have the same ones are the same request.
pub fn letters(text: &str) -> impl Iterator<Item = char> {
    text.chars().map(to_half_width).filter(|character| character.is_alphanumeric()).flat_map(char::to_lowercase)
}

pub fn is_same_request(a: &str, b: &str) -> bool {
    letters(a).eq(letters(b))
}

/// Returns an extra term for the first five letters of a long word, so that `translate` matches `translation`. It ends
/// in `*` to keep it apart from whole words.
pub fn prefix(term: &str) -> Option<String> {
    (term.len() >= 5 && term.bytes().all(|byte| byte.is_ascii_alphabetic())).then(|| format!("{}*", &term[..5]))
}

/// Whether a term is a filler word. Requests are full of these and descriptions are not, so their rarity among skills
/// makes them look more informative than they are.
pub fn is_filler(term: &str) -> bool {
    static FILLERS: LazyLock<Terms> = LazyLock::new(|| {
        of("about above after again all also always anything because been before being both but did don each ever few \
            from get give going got had has have having he hello help her here hey hi him his how if into its just \
            kindly know let like looking make may might more most much must my myself need no nor not now off once one \
            only other our out over own provide really same she should show so something specific specifically such \
            sure tell than thank their them then there these they thing those through too try up us use very want we \
            were what when where which while who whom why you your")
    });
    FILLERS.contains(term)
}

/// Turns a name such as `getHTTPStatus` into `get http status`, which a language model reads better.
pub fn split_name(name: &str) -> String {
    let (mut words, mut previous, mut characters) = (String::new(), ' ', name.chars().peekable());
    while let Some(character) = characters.next() {
        if !character.is_alphanumeric() || starts_a_word(previous, character, characters.peek()) {
            words.push(' ');
        }
        words.extend(character.to_lowercase().filter(|character| character.is_alphanumeric()));
        previous = character;
    }
    crate::text::single_spaced(&words)
}

/// Emits the word that has been collected, unless it is too long or a stop word, and clears it.
fn flush(word: &mut String, emit: &mut impl FnMut(&str)) {
    if !word.is_empty() && word.len() <= MAX_WORD_BYTES && !is_stop_word(word) {
        stem(word);
        emit(word);
    }
    word.clear();
}

/// Maps a full-width form to its ASCII character. Chinese keyboards type Latin letters and digits in those forms.
fn to_half_width(character: char) -> char {
    match character {
        '！'..='～' => char::from_u32(u32::from(character) - 0xFEE0).unwrap_or(character),
        _ => character,
    }
}

/// Whether a character is Han, kana or Hangul. These scripts are split by character, and not at spaces.
pub fn is_unspaced(character: char) -> bool {
    matches!(character, '\u{3040}'..='\u{30FF}' | '\u{3400}'..='\u{9FFF}' | '\u{AC00}'..='\u{D7AF}'
        | '\u{F900}'..='\u{FAFF}' | '\u{20000}'..='\u{323AF}')
}

/// Whether a new word starts at `character`, as at the `H`, the `S` and the `2` of `getHTTPStatus2`. The `s` of `URLs`
/// is a plural, so its `L` starts no word.
fn starts_a_word(previous: char, character: char, next: Option<&char>) -> bool {
    let ends_an_acronym = previous.is_uppercase() && next.is_some_and(|next| next.is_lowercase() && *next != 's');
    previous.is_numeric() != character.is_numeric()
        || character.is_uppercase() && (previous.is_lowercase() || ends_an_acronym)
}

/// Whether a word is dropped altogether. In a small catalog, these are rare enough to look informative.
fn is_stop_word(word: &str) -> bool {
    // The list must stay sorted for the binary search.
    const WORDS: [&str; 40] = [
        "a", "am", "an", "and", "any", "are", "as", "at", "be", "by", "can", "could", "d", "do", "does", "for", "i",
        "in", "is", "it", "ll", "m", "me", "of", "on", "or", "please", "re", "s", "some", "t", "that", "the", "this",
        "to", "ve", "was", "will", "with", "would",
    ];
    WORDS.binary_search(&word).is_ok()
}

/// Removes English inflections only: `queries`, `queried` and `querying` all become `queri`.
fn stem(word: &mut String) {
    if word.len() < 4 || !word.is_ascii() {
        return;
    }
    if word.ends_with('s') && !["ss", "us", "is"].iter().any(|ending| word.ends_with(ending)) {
        word.pop();
    }
    let root = word.strip_suffix("ing").or_else(|| word.strip_suffix("ed").filter(|root| !root.ends_with('e')));
    if let Some(root) = root.filter(|root| root.len() >= 3 && root.contains(['a', 'e', 'i', 'o', 'u', 'y'])) {
        word.truncate(root.len());
    }
    match word.as_bytes() {
        [_, _, _, .., b'e'] => _ = word.pop(),
        [_, _, .., b'y'] => word.replace_range(word.len() - 1.., "i"),
        [_, _, .., before, last] if before == last && last.is_ascii_alphabetic() => _ = word.pop(),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn terms(text: &str) -> String {
        let mut terms = Vec::new();
        for_each_term(text, |term| terms.push(term.to_owned()));
        terms.join(" ")
    }

    #[test]
    fn splits_names_in_every_style() {
        assert_eq!(terms("cart:query_stock-level.getHTTPStatus2 URLs"), "cart queri stock level get http status 2 url");
    }

    #[test]
    fn chinese_gives_characters_and_pairs_within_a_run() {
        assert_eq!(terms("查ＳＫＵ库存，好"), "查 sku 库 存 库存 好");
    }

    #[test]
    fn inflections_share_a_stem() {
        for forms in ["query queries queried querying", "ship ships shipped shipping", "price prices priced pricing"] {
            let stems: std::collections::HashSet<_> = forms.split(' ').map(terms).collect();
            assert_eq!(stems.len(), 1, "{stems:?}");
        }
        assert_eq!(terms("Is it the string that I need?"), "string need");
    }
}
