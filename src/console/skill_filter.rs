//! The filter of the list of skills. It finds a skill by words in any order, and forgives a typo.
//!
//! The router is no use here. It knows only the skills that serve, and ranks them where a filter has to leave some out.

use std::collections::HashSet;

use crate::route::terms;

/// The rest of a longer filter is ignored.
const MAX_WORDS: usize = 16;
const MAX_WORD_CHARS: usize = 128;

/// What the filter looks at in one skill, in lower case.
pub struct SkillText {
    name: String,
    /// The name, the name split into words, and everything else.
    all: String,
}

impl SkillText {
    pub fn new<'a>(name: &str, others: impl IntoIterator<Item = &'a str>) -> Self {
        let name = format!("{} {}", name.to_lowercase(), terms::split_name(name));
        Self { all: others.into_iter().fold(name.clone(), |all, text| all + " " + &text.to_lowercase()), name }
    }
}

/// Returns the positions of the skills that have every word of the filter. Those with more of them in their names come
/// first, and the order is otherwise kept.
pub fn matching(filter: &str, skills: &[SkillText]) -> Vec<usize> {
    let filter = filter.to_lowercase();
    let vocabulary: HashSet<_> = skills.iter().flat_map(|skill| words(&skill.all)).collect();
    let mut wanted: Vec<_> = words(&filter).flat_map(characters_if_unspaced).take(MAX_WORDS).collect();
    // Words such as "the" count only when there are no others.
    if wanted.iter().any(|word| !terms::of(word).is_empty()) {
        wanted.retain(|word| !terms::of(word).is_empty());
    }
    // A filter of punctuation alone is looked for as it is.
    if wanted.is_empty() {
        wanted.push(filter.trim());
    }
    let spellings: Vec<_> = wanted.iter().map(|word| spellings(word, &vocabulary)).collect();
    let hits = |text: &str| {
        let has = |(word, others): &(&&str, &HashSet<&str>)| {
            text.contains(**word) || words(text).any(|it| others.contains(it))
        };
        wanted.iter().zip(&spellings).filter(has).count()
    };
    let mut found: Vec<_> = (0..skills.len()).filter(|at| hits(&skills[*at].all) == wanted.len()).collect();
    let whole = filter.trim();
    found.sort_by_cached_key(|at| (!skills[*at].name.contains(whole), std::cmp::Reverse(hits(&skills[*at].name))));
    found
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|character: char| !character.is_alphanumeric()).filter(|word| !word.is_empty())
}

/// A script without spaces does not show where its words end, so each of its characters is looked for by itself.
fn characters_if_unspaced(word: &str) -> Vec<&str> {
    let is_boundary = |(at, character): &(usize, char)| {
        *at == 0 || terms::is_unspaced(*character) || word[..*at].ends_with(terms::is_unspaced)
    };
    let starts: Vec<_> = word.char_indices().filter(is_boundary).map(|(at, _)| at).chain([word.len()]).collect();
    starts.windows(2).map(|pair| &word[pair[0]..pair[1]]).collect()
}

/// The words of the skills that count as `wanted`: its inflections, and if no skill has it as typed, those that it may
/// be a misspelling of. So "cart" finds no "card" while there is a cart, and a number is never guessed at.
fn spellings<'a>(wanted: &str, vocabulary: &HashSet<&'a str>) -> HashSet<&'a str> {
    let (length, stem) = (wanted.chars().count(), terms::of(wanted));
    let typos = match length {
        _ if vocabulary.iter().any(|word| word.contains(wanted)) || wanted.contains(char::is_numeric) => 0,
        4..8 => 1,
        8..=MAX_WORD_CHARS => 2,
        _ => 0,
    };
    let is_misspelt = |word: &str| {
        // The filter may be only the start of a word, as "invetor" is of "inventory".
        let ends = word.char_indices().map(|(at, _)| at).chain([word.len()]).skip(length - typos).take(2 * typos + 1);
        let mut ends = ends.filter(|end| *end == word.len() || length >= 6);
        typos > 0 && ends.any(|end| strsim::osa_distance(wanted, &word[..end]) <= typos)
    };
    let is_inflection =
        |word: &str| !stem.is_empty() && word.chars().next() == wanted.chars().next() && terms::of(word) == stem;
    vocabulary.iter().copied().filter(|word| is_inflection(word) || is_misspelt(word)).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SKILLS: [(&str, &str); 6] = [
        ("billing:addCard", "Stores a payment card."),
        ("cart:check", "Checks that the inventory has all that is in a cart."),
        ("inventory:query:stock", "查询商品库存"),
        ("orders:refund", "Pays an order back."),
        ("report-81", "Written in C++."),
        ("report-82", ""),
    ];

    fn found(filter: &str) -> Vec<&'static str> {
        let texts = SKILLS.map(|(name, description)| SkillText::new(name, [description]));
        matching(filter, &texts).into_iter().map(|position| SKILLS[position].0).collect()
    }

    #[test]
    fn words_match_in_any_order_and_form() {
        for filter in ["refund order", "Refunding the ORDERS", "orders:refund", "orders__refund", "ref pays"] {
            assert_eq!(found(filter), ["orders:refund"], "{filter}");
        }
        assert_eq!(found("card add"), ["billing:addCard"]);
        assert_eq!(found("库存查询"), ["inventory:query:stock"]);
        assert_eq!(found("inventory"), ["inventory:query:stock", "cart:check"]);
        assert_eq!(found("++"), ["report-81"]);
        assert_eq!(found(" ").len(), SKILLS.len());
        assert!(found("refund cart").is_empty() && found("???").is_empty());
    }

    #[test]
    fn a_typo_is_forgiven_only_where_nothing_is_spelt_so() {
        assert_eq!(found("refnud"), ["orders:refund"]);
        assert_eq!(found("invetor stok"), ["inventory:query:stock"]);
        assert_eq!(found("cart"), ["cart:check"]);
        assert_eq!(found("report 81"), ["report-81"]);
        assert!(found("report 83").is_empty());
    }

    proptest! {
        #[test]
        fn any_name_finds_its_own_skill(name in "\\PC{0,30}", other in "\\PC{0,30}") {
            let skills = [SkillText::new(&other, []), SkillText::new(&name, [&*other])];
            prop_assert!(matching(&name, &skills).contains(&1));
        }
    }
}
