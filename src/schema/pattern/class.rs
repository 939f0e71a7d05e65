//! A set of characters in a JavaScript pattern, and how it is written for `fancy-regex`.

use std::{fmt, ops::RangeInclusive};

/// A class that no character is in.
pub const NOTHING: &str = r"[^\u{0}-\u{10ffff}]";
const EVERYTHING: &str = r"[\u{0}-\u{10ffff}]";

/// UTF-16 writes a character past U+FFFF as one code from each of these ranges, which are called surrogates.
const FIRST_HALVES: RangeInclusive<u32> = 0xD800..=0xDBFF;
const SECOND_HALVES: RangeInclusive<u32> = 0xDC00..=0xDFFF;
/// Two classes of halves are joined only if that gives at most this many ranges.
const MAX_JOINED_RANGES: usize = 4096;

#[derive(Default)]
pub struct Class {
    /// The first and the last code of each range. They may be surrogates, which no `char` can be.
    ranges: Vec<(u32, u32)>,
    /// The members that stand for a whole set, such as `\w`, already translated.
    sets: String,
    pub is_negated: bool,
}

impl Class {
    pub fn of(character: char) -> Self {
        Self { ranges: vec![(character.into(), character.into())], ..Self::default() }
    }

    /// Returns `None` if the ends are out of order.
    pub fn range(first: u32, last: u32) -> Option<Self> {
        // In `[\uD83D\uDE00-\uDE4F]`, both ends share the first half.
        let first_half = first.checked_sub(0x10000).map(|offset| FIRST_HALVES.start() + (offset >> 10));
        let last = first_half.and_then(|half| join_halves(half, last)).unwrap_or(last);
        (first <= last).then(|| Self { ranges: vec![(first, last)], ..Self::default() })
    }

    /// A set whose `members` are written as between brackets, or else all that is not in that set.
    pub fn set(members: &str, is_negated: bool) -> Self {
        Self { sets: if is_negated { format!("[^{members}]") } else { members.into() }, ..Self::default() }
    }

    /// Adds the members of a class that is not negated.
    pub fn add(&mut self, other: Self) {
        self.ranges.extend(other.ranges);
        self.sets += &other.sets;
    }

    /// The code of the class's one member, if it has no other.
    pub fn only_code(&self) -> Option<u32> {
        match self.ranges[..] {
            [(first, last)] if first == last && self.sets.is_empty() && !self.is_negated => Some(first),
            _ => None,
        }
    }

    pub fn is_first_halves(&self) -> bool {
        self.is_within(&FIRST_HALVES)
    }

    /// The characters whose first half is in this class, and whose second half is in `second`.
    pub fn joined_with(&self, second: &Self) -> Option<Self> {
        let halves = self.ranges.iter().flat_map(|&(first, last)| first..=last);
        let mut joined = Self::default();
        for (half, &(first, last)) in halves.flat_map(|half| second.ranges.iter().map(move |range| (half, range))) {
            let (first, last) = (join_halves(half, first)?, join_halves(half, last)?);
            match joined.ranges.last_mut() {
                Some((_, end)) if *end + 1 == first => *end = last,
                _ => joined.ranges.push((first, last)),
            }
            if joined.ranges.len() > MAX_JOINED_RANGES {
                return None;
            }
        }
        second.is_within(&SECOND_HALVES).then_some(joined)
    }

    fn is_within(&self, codes: &RangeInclusive<u32>) -> bool {
        let is_within = |(first, last): &(u32, u32)| codes.contains(first) && codes.contains(last);
        !self.is_negated && self.sets.is_empty() && !self.ranges.is_empty() && self.ranges.iter().all(is_within)
    }

    /// The ranges without their surrogates.
    fn characters(&self) -> impl Iterator<Item = (u32, u32)> {
        let around = |&(first, last): &(u32, u32)| {
            [(first, last.min(FIRST_HALVES.start() - 1)), (first.max(SECOND_HALVES.end() + 1), last)]
        };
        self.ranges.iter().flat_map(around).filter(|(first, last)| first <= last)
    }
}

impl fmt::Display for Class {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        if self.sets.is_empty() && self.characters().next().is_none() {
            return formatter.write_str(if self.is_negated { EVERYTHING } else { NOTHING });
        }
        if let Some(code) = self.only_code() {
            return write!(formatter, r"\u{{{code:x}}}");
        }
        write!(formatter, "[{}{}", if self.is_negated { "^" } else { "" }, self.sets)?;
        self.characters().try_for_each(|(first, last)| write!(formatter, r"\u{{{first:x}}}-\u{{{last:x}}}"))?;
        formatter.write_str("]")
    }
}

/// The character that two surrogates stand for, if that is what they are.
pub fn join_halves(first: u32, second: u32) -> Option<u32> {
    (FIRST_HALVES.contains(&first) && SECOND_HALVES.contains(&second))
        .then(|| 0x10000 + ((first - FIRST_HALVES.start()) << 10) + (second - SECOND_HALVES.start()))
}
