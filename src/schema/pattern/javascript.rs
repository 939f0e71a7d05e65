//! Translates a pattern in JavaScript's dialect into the syntax of `fancy-regex`.
//!
//! A pattern that JavaScript accepts with the `u` flag has the meaning that it has there, so it reads whole characters.
//! The looser forms that it accepts only without the flag (Annex B of ECMA-262) are read too. So are a few forms that
//! Python code writes and that JavaScript refuses or takes for plain letters: `(?i)`, `(?P<name>`, `\A`, `\z` and `\Z`.

use super::class::{Class, NOTHING};

/// `fancy-regex` nests no deeper, and this bounds the recursion here.
const MAX_DEPTH: usize = 64;
/// A class of surrogates can stand for a thousand ranges, so the translation needs a bound of its own.
const MAX_TRANSLATED_BYTES: usize = 16 << 20;

const DIGIT: &str = "0-9";
const WORD: &str = "0-9A-Z_a-z";
const SPACE: &str = r"\u{9}-\u{d}\u{20}\u{a0}\u{1680}\u{2000}-\u{200a}\u{2028}\u{2029}\u{202f}\u{205f}\u{3000}\u{feff}";
const ANY_BUT_LINE_END: &str = r"[^\n\r\u{2028}\u{2029}]";

/// Returns `None` for a pattern that is not in this dialect.
pub fn translate(source: &str) -> Option<String> {
    // Whether `\1` and `\k` refer to a group depends on the groups that come after them, so those are found first.
    let (groups, _) = Translator::run(source, &[])?;
    Some(Translator::run(source, &groups)?.1)
}

/// The name of a capturing group, if it has one.
type GroupName<'a> = Option<&'a str>;

struct Translator<'a> {
    rest: &'a str,
    /// Every capturing group of the pattern, in order.
    all_groups: &'a [GroupName<'a>],
    /// The capturing groups that have been opened so far.
    opened: Vec<GroupName<'a>>,
    dot_matches_all: bool,
    depth: usize,
}

/// A translated part of a pattern.
struct Part {
    text: String,
    width: Width,
}

#[derive(Clone, Copy, PartialEq)]
enum Width {
    /// The part may read characters.
    Reading,
    /// The part reads nothing, but may have a quantifier, as a look-ahead may.
    Empty,
    /// The part reads nothing, and may have no quantifier.
    Assertion,
}

impl Part {
    fn new(text: impl Into<String>, width: Width) -> Option<Self> {
        Some(Self { text: text.into(), width })
    }
}

impl<'a> Translator<'a> {
    fn run(source: &'a str, all_groups: &'a [GroupName<'a>]) -> Option<(Vec<GroupName<'a>>, String)> {
        let mut translator = Self { rest: source, all_groups, opened: Vec::new(), dot_matches_all: false, depth: 0 };
        let whole = translator.alternatives()?;
        translator.rest.is_empty().then_some((translator.opened, whole.text))
    }

    /// Reads up to a closing parenthesis, or to the end of the pattern.
    fn alternatives(&mut self) -> Option<Part> {
        let mut whole = Part { text: String::new(), width: Width::Empty };
        while !self.rest.is_empty() && !self.rest.starts_with(')') {
            if self.eat("|") {
                whole.text.push('|');
                continue;
            }
            let term = self.term()?;
            whole.text += &term.text;
            if term.width == Width::Reading {
                whole.width = Width::Reading;
            }
            if whole.text.len() > MAX_TRANSLATED_BYTES {
                return None;
            }
        }
        Some(whole)
    }

    /// Reads an atom with its quantifier.
    fn term(&mut self) -> Option<Part> {
        if self.quantifier().is_some() {
            return None;
        }
        let atom = self.atom()?;
        let Some((min, max)) = self.quantifier() else { return Some(atom) };
        let lazy = if self.eat("?") { "?" } else { "" };
        let Part { text, width } = atom;
        match (width, max) {
            (Width::Assertion, _) => None,
            (_, Some(max)) if max < min => None,
            // `fancy-regex` repeats nothing that is empty. JavaScript runs such a part only as often as it must.
            (Width::Empty, _) if min == 0 => Part::new(format!("(?:{NOTHING}{text})?"), Width::Reading),
            (Width::Empty, _) => Part::new(text, width),
            (Width::Reading, Some(max)) => Part::new(format!("{text}{{{min},{max}}}{lazy}"), width),
            (Width::Reading, None) => Part::new(format!("{text}{{{min},}}{lazy}"), width),
        }
    }

    /// Reads the least and the most rounds. A brace that does not open such a count is left, as a plain character.
    fn quantifier(&mut self) -> Option<(u32, Option<u32>)> {
        for (sign, counts) in [("*", (0, None)), ("+", (1, None)), ("?", (0, Some(1)))] {
            if self.eat(sign) {
                return Some(counts);
            }
        }
        let (min, rest) = leading_number(self.rest.strip_prefix('{')?)?;
        let (max, rest) = match rest.strip_prefix(',') {
            Some(rest) => leading_number(rest).map_or((None, rest), |(max, rest)| (Some(max), rest)),
            None => (Some(min), rest),
        };
        self.rest = rest.strip_prefix('}')?;
        Some((min, max))
    }

    fn atom(&mut self) -> Option<Part> {
        let assertions =
            [("^", "^"), ("$", "$"), (r"\b", r"\b"), (r"\B", r"\B"), (r"\A", r"\A"), (r"\z", r"\z"), (r"\Z", r"\z")];
        if let Some((_, translated)) = assertions.into_iter().find(|(written, _)| self.eat(written)) {
            return Part::new(translated, Width::Assertion);
        }
        if self.eat("(") {
            return self.group();
        }
        if self.eat(".") {
            return Part::new(if self.dot_matches_all { "(?s:.)" } else { ANY_BUT_LINE_END }, Width::Reading);
        }
        if self.has_named_groups() && self.eat(r"\k") {
            self.expect("<")?;
            return self.named_backreference('>');
        }
        if let Some((number, rest)) = self.rest.strip_prefix('\\').and_then(leading_number)
            && !self.rest.starts_with(r"\0")
            && number as usize <= self.all_groups.len()
        {
            self.rest = rest;
            return Part::new(backreference(number as usize), Width::Reading);
        }
        let class = self.one_character()?;
        Part::new(self.with_second_half(class).to_string(), Width::Reading)
    }

    /// Reads a group, whose opening parenthesis has been read.
    fn group(&mut self) -> Option<Part> {
        let outer_dot = self.dot_matches_all;
        let looks = [("?=", Width::Empty), ("?!", Width::Empty), ("?<=", Width::Assertion), ("?<!", Width::Assertion)];
        let look = looks.into_iter().find(|(opening, _)| self.eat(opening));
        let opening = if let Some((opening, _)) = look {
            opening.to_owned()
        } else if self.eat("?P=") {
            return self.named_backreference(')');
        } else if self.eat("?<") || self.eat("?P<") {
            let name = self.name('>')?;
            self.opened.push(Some(name));
            String::new()
        } else if self.eat("?") {
            let flags = self.flags();
            if !flags.is_empty() && self.eat(")") {
                return Part::new(format!("(?{flags})"), Width::Assertion);
            }
            self.expect(":")?;
            format!("?{flags}:")
        } else {
            self.opened.push(None);
            String::new()
        };
        self.depth += 1;
        let inner = if self.depth < MAX_DEPTH { self.alternatives()? } else { return None };
        (self.depth, self.dot_matches_all) = (self.depth - 1, outer_dot);
        self.expect(")")?;
        Part::new(format!("({opening}{})", inner.text), look.map_or(inner.width, |(_, width)| width))
    }

    /// Reads flags such as `i` or `m-s`.
    fn flags(&mut self) -> &'a str {
        let length = self.rest.find(|flag| !"ims-".contains(flag)).unwrap_or(self.rest.len());
        let flags;
        (flags, self.rest) = self.rest.split_at(length);
        if let Some(at) = flags.find('s') {
            self.dot_matches_all = !flags[..at].contains('-');
        }
        flags
    }

    fn name(&mut self, end: char) -> Option<&'a str> {
        let name;
        (name, self.rest) = self.rest.split_once(end)?;
        let is_name =
            name.chars().all(|letter| letter.is_alphanumeric() || "_$".contains(letter) || !letter.is_ascii());
        (is_name && name.starts_with(|first: char| !first.is_ascii_digit())).then_some(name)
    }

    fn has_named_groups(&self) -> bool {
        self.all_groups.iter().any(Option::is_some)
    }

    /// Groups in different alternatives may share a name, and then only one of them has matched.
    fn named_backreference(&mut self, end: char) -> Option<Part> {
        let name = self.name(end)?;
        let groups = if self.all_groups.is_empty() { &self.opened } else { self.all_groups };
        let numbers = (1..).zip(groups).filter(|(_, group)| **group == Some(name));
        let each: String = numbers.map(|(number, _)| backreference(number)).collect();
        Part::new(format!("(?:{each})"), Width::Reading).filter(|_| !each.is_empty())
    }

    /// Reads a class in brackets, an escape or a plain character.
    fn one_character(&mut self) -> Option<Class> {
        if self.eat("[") { self.bracketed() } else { self.member(false) }
    }

    /// Without the `u` flag, a character past U+FFFF is matched as two halves, as in `\uD83D[\uDE00-\uDE4F]`. Text here
    /// has only whole characters, so two such classes in a row become one.
    fn with_second_half(&mut self, first: Class) -> Class {
        let before = self.rest;
        let may_follow = first.is_first_halves() && self.rest.starts_with(['[', '\\']);
        let joined = may_follow.then(|| first.joined_with(&self.one_character()?)).flatten();
        joined.unwrap_or_else(|| {
            self.rest = before;
            first
        })
    }

    fn bracketed(&mut self) -> Option<Class> {
        let mut class = Class::default();
        class.is_negated = self.eat("^");
        while !self.eat("]") {
            let first = self.member(true)?;
            if self.rest.starts_with("-]") || !self.eat("-") {
                class.add(first);
                continue;
            }
            let last = self.member(true)?;
            match (first.only_code(), last.only_code()) {
                (Some(first), Some(last)) => class.add(Class::range(first, last)?),
                // A set such as `\w` cannot be the end of a range, so the hyphen stands for itself.
                _ => [first, Class::of('-'), last].into_iter().for_each(|member| class.add(member)),
            }
        }
        Some(class)
    }

    /// Reads an escape or a plain character.
    fn member(&mut self, is_in_class: bool) -> Option<Class> {
        let character = self.next()?;
        if character != '\\' {
            return Some(Class::of(character));
        }
        let after_backslash = self.rest;
        let escaped = self.next()?;
        let code = match escaped {
            'd' | 'D' => return Some(Class::set(DIGIT, escaped == 'D')),
            'w' | 'W' => return Some(Class::set(WORD, escaped == 'W')),
            's' | 'S' => return Some(Class::set(SPACE, escaped == 'S')),
            'p' | 'P' if self.rest.starts_with(['{', 'C', 'L', 'M', 'N', 'P', 'S', 'Z']) => {
                return self.property(escaped == 'P');
            }
            'k' if self.has_named_groups() => return None,
            'b' => Some(0x08),
            't' => Some(0x09),
            'n' => Some(0x0A),
            'v' => Some(0x0B),
            'f' => Some(0x0C),
            'r' => Some(0x0D),
            'c' => match self.next() {
                Some(letter @ ('a'..='z' | 'A'..='Z')) => Some(u32::from(letter) % 32),
                Some(other @ ('0'..='9' | '_')) if is_in_class => Some(u32::from(other) % 32),
                _ => {
                    self.rest = after_backslash;
                    Some('\\'.into())
                }
            },
            '0'..='7' => {
                let most = if escaped <= '3' { 3 } else { 2 };
                let length =
                    after_backslash.bytes().take(most).take_while(|digit| matches!(digit, b'0'..=b'7')).count();
                self.rest = &after_backslash[length..];
                u32::from_str_radix(&after_backslash[..length], 8).ok()
            }
            'x' => self.hex_in_braces().or_else(|| self.hex(2)),
            'u' => self.hex_in_braces().or_else(|| self.code_units()),
            'U' => self.hex(8),
            _ => None,
        };
        code.map_or(Some(Class::of(escaped)), |code| Class::range(code, code))
    }

    /// Reads the name of a Unicode property. `fancy-regex` refuses the pattern later if there is no such property.
    fn property(&mut self, is_negated: bool) -> Option<Class> {
        let name;
        (name, self.rest) = if self.eat("{") { self.rest.split_once('}')? } else { self.rest.split_at(1) };
        if !name.chars().all(|letter| letter.is_ascii_alphanumeric() || "_=".contains(letter)) {
            return None;
        }
        // No text holds a surrogate, and the `regex` crate has no table of them.
        let is_surrogates = matches!(name.rsplit('=').next(), Some("Cs" | "Surrogate"));
        let members = if is_surrogates { NOTHING.into() } else { format!(r"\p{{{name}}}") };
        Some(Class::set(&members, is_negated))
    }

    /// Reads the four digits after `\u`, and the next escape too if the two are the halves of one character.
    fn code_units(&mut self) -> Option<u32> {
        let first = self.hex(4)?;
        let before = self.rest;
        let second = self.expect(r"\u").and_then(|()| self.hex(4));
        second.and_then(|second| super::class::join_halves(first, second)).or_else(|| {
            self.rest = before;
            Some(first)
        })
    }

    fn hex(&mut self, length: usize) -> Option<u32> {
        let code = parse_hex(self.rest.get(..length)?)?;
        self.rest = &self.rest[length..];
        Some(code)
    }

    fn hex_in_braces(&mut self) -> Option<u32> {
        let inside = self.rest.strip_prefix('{')?;
        let (digits, rest) = inside.split_at(inside.bytes().take_while(u8::is_ascii_hexdigit).count());
        let code = parse_hex(digits)?;
        self.rest = rest.strip_prefix('}')?;
        Some(code)
    }

    fn next(&mut self) -> Option<char> {
        let character = self.rest.chars().next()?;
        self.rest = &self.rest[character.len_utf8()..];
        Some(character)
    }

    /// Moves past `text` if it comes next.
    fn eat(&mut self, text: &str) -> bool {
        self.expect(text).is_some()
    }

    fn expect(&mut self, text: &str) -> Option<()> {
        self.rest = self.rest.strip_prefix(text)?;
        Some(())
    }
}

/// In JavaScript, a reference to a group that has not matched matches the empty text.
fn backreference(number: usize) -> String {
    format!(r"(?({number})\{number})")
}

/// Splits the decimal digits off the start of `text`. A number that is too large becomes the largest one.
fn leading_number(text: &str) -> Option<(u32, &str)> {
    let (digits, rest) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
    (!digits.is_empty()).then(|| (digits.parse().unwrap_or(u32::MAX), rest))
}

fn parse_hex(digits: &str) -> Option<u32> {
    u32::from_str_radix(digits, 16).ok().filter(|code| !digits.starts_with('+') && *code <= u32::from(char::MAX))
}
