//! Finds characters that a model reads and a reviewer cannot see, except where a script or an emoji needs them.

use std::ops::Range;

const FLAG: char = '\u{1F3F4}';
const FLAG_END: char = '\u{E007F}';

/// Unicode's default-ignorable code points, and the annotation marks.
pub fn is_invisible(c: char) -> bool {
    matches!(u32::from(c),
        0xAD | 0x34F | 0x61C | 0x115F | 0x1160 | 0x17B4 | 0x17B5 | 0x180B..=0x180F | 0x200B..=0x200F | 0x202A..=0x202E
        | 0x2060..=0x206F | 0x3164 | 0xFE00..=0xFE0F | 0xFEFF | 0xFFA0 | 0xFFF0..=0xFFFB | 0x1BCA0..=0x1BCA3
        | 0x1D173..=0x1D17A | 0xE0000..=0xE0FFF)
}

/// The first run of invisible characters that has no honest reason to be there.
pub fn find(text: &str) -> Option<Range<usize>> {
    if text.is_ascii() {
        return None;
    }
    let mut has_right_to_left = None;
    let mut end = if text.starts_with('\u{feff}') { '\u{feff}'.len_utf8() } else { 0 };
    loop {
        let start = end + text[end..].find(is_invisible)?;
        end = text[start..].find(|c| !is_invisible(c)).map_or(text.len(), |length| start + length);
        let (before, after) =
            (text[..start].chars().next_back().unwrap_or(' '), text[end..].chars().next().unwrap_or(' '));
        let run: Vec<char> = text[start..end].chars().take(8).collect();
        let right_to_left = *has_right_to_left.get_or_insert_with(|| text.contains(is_right_to_left));
        // A longer run can spell something out, whatever it is made of.
        let is_honest = match run[..] {
            [ref tags @ .., FLAG_END] if before == FLAG => names_a_flag(tags),
            [only] => is_needed_here(only, before, after, right_to_left),
            [first, second] => [first, second].iter().all(|c| is_needed_here(*c, before, after, right_to_left)),
            _ => false,
        };
        if !is_honest {
            return Some(start..end);
        }
    }
}

/// Whether an invisible character has an ordinary use between these neighbours.
fn is_needed_here(invisible: char, before: char, after: char, right_to_left: bool) -> bool {
    let beside = |wanted: fn(char) -> bool| wanted(before) || wanted(after);
    match u32::from(invisible) {
        // Joiners shape Arabic and Indic letters, and build emoji.
        0x200C => beside(uses_joiners),
        0x200D => beside(uses_joiners) || is_symbol(before) && is_symbol(after),
        // The emoji and text selectors, which also get left behind when an emoji is deleted.
        0xFE0E | 0xFE0F => true,
        0xFE00..=0xFE0D | 0xE0100..=0xE01EF => is_ideograph(before) || is_symbol(before) || uses_joiners(before),
        // Thai, Lao, Tibetan, Myanmar and Khmer mark the ends of words this way.
        0x200B | 0x2060 => beside(|c| matches!(u32::from(c), 0xE00..=0x109F | 0x1780..=0x17FF)),
        0x180B..=0x180F => matches!(u32::from(before), 0x1800..=0x18AF),
        0xAD => before.is_alphabetic() && after.is_alphabetic(),
        // Right-to-left text needs direction marks, embeddings and isolates, but not the overrides.
        0x61C | 0x200E | 0x200F | 0x202A..=0x202C | 0x2066..=0x2069 => right_to_left,
        _ => false,
    }
}

/// England, Scotland and Wales are the only flags that are spelled in tag characters.
fn names_a_flag(tags: &[char]) -> bool {
    let spells =
        |name: &str| name.bytes().map(|letter| 0xE0000 + u32::from(letter)).eq(tags.iter().map(|c| u32::from(*c)));
    ["gbeng", "gbsct", "gbwls"].into_iter().any(spells)
}

fn uses_joiners(c: char) -> bool {
    is_right_to_left(c) || matches!(u32::from(c), 0x900..=0x109F | 0x1780..=0x18AF | 0x1B00..=0x1BFF)
}

fn is_right_to_left(c: char) -> bool {
    matches!(u32::from(c), 0x590..=0x8FF | 0xFB1D..=0xFDFF | 0xFE70..=0xFEFC | 0x1E900..=0x1E95F) && !is_invisible(c)
}

fn is_symbol(c: char) -> bool {
    matches!(u32::from(c), 0x2190..=0x2BFF | 0x1F000..=0x1FAFF)
}

fn is_ideograph(c: char) -> bool {
    matches!(u32::from(c), 0x3400..=0x9FFF | 0xF900..=0xFAFF | 0x20000..=0x3FFFF)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn tags(text: &str) -> String {
        text.chars().filter_map(|c| char::from_u32(0xE0000 + u32::from(c))).collect()
    }

    #[test]
    fn passes_emoji_and_scripts_that_need_them() {
        for text in [
            "\u{feff}starts with a mark",
            "👩\u{200d}💻 ❤\u{fe0f}\u{200d}🔥 1\u{fe0f}\u{20e3} 👩🏽\u{200d}⚕\u{fe0f}",
            &format!("{FLAG}{}{FLAG_END}", tags("gbsct")),
            "می\u{200c}خواهم",
            "क्\u{200d}ष",
            "שלום \u{2066}abc\u{2069}\u{200f}",
            "สวัสดี\u{200b}ครับ",
            "葛\u{e0100}城",
            "Donau\u{ad}schiff",
        ] {
            assert_eq!(find(text), None, "{text:?}");
        }
    }

    #[test]
    fn finds_what_only_hides() {
        for text in [
            "a\u{200b}b",
            "a\u{200d}b",
            "库\u{200c}存",
            "a\u{feff}b",
            "abc\u{2066}",
            "שלום \u{202e}abc",
            "😀\u{fe01}\u{fe02}\u{fe03}",
            "👩\u{200d}\u{200d}\u{200d}💻",
            &format!("{FLAG}{}{FLAG_END}", tags("sayhi")),
        ] {
            assert!(find(text).is_some(), "{text:?}");
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn tag_text_is_found_in_any_company(before in "\\PC{0,4}", message in "[ -~]{1,9}", after in "\\PC{0,4}") {
            let text = format!("{before}{}{after}", tags(&message));
            prop_assert!(find(&text).is_some_and(|found| text[found].chars().all(is_invisible)));
        }
    }
}
