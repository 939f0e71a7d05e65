//! Matches the patterns that the `jsonschema` crate would misread, or would match with no bound on its work.
//!
//! The crate knows only a part of JavaScript's dialect, so `javascript` translates patterns. For a look-around or a
//! backreference the crate uses `fancy-regex`, whose limit starts anew for each string, and does not count the text
//! that a look-around reads. So it bounds neither a long list nor a long string. Here only its parser is used, with a
//! matcher that counts every step.

mod backtrack;
mod class;
mod javascript;
mod program;
#[cfg(test)]
mod tests;

use fancy_regex::{Assertion, Expr, LookAround};
use regex::Regex;

use self::program::{Program, Rounds};
use super::work::{self, TooMuchWork};

/// The most steps for one key of an object. It keeps `fancy-regex` short of its own limits, past which the crate would
/// guess at the outcome.
const MAX_KEY_STEPS: usize = 500_000;

/// Whether a pattern needs more than an automaton, so that its cost may be far from linear.
pub fn backtracks(source: &str) -> bool {
    parse(source).is_some_and(|expr| !is_regular(&expr))
}

/// Whether a pattern of `patternProperties` needs more than an automaton.
pub fn backtracks_on_keys(source: &str) -> bool {
    for_keys(source).and_then(|translated| parse_translated(&translated)).is_some_and(|expr| !is_regular(&expr))
}

/// Whether the crate can be left to match a pattern, because it reads it as JavaScript does, and in linear time.
pub fn suits_crate(source: &str) -> bool {
    let Some(translated) = javascript::translate(source) else { return !backtracks(source) };
    let meaning = |translated: &str| regex_syntax::parse(translated).ok();
    let crates = jsonschema_regex::to_rust_regex(source).ok().and_then(|translated| meaning(&translated));
    crates.is_some_and(|crates| !crates.properties().look_set().contains_word() && Some(crates) == meaning(&translated))
}

/// A pattern of `patternProperties` in the syntax of `fancy-regex`, with which the crate matches keys. That library has
/// no `\b` that knows only ASCII words, so look-arounds take its place.
pub fn for_keys(source: &str) -> Option<String> {
    let spelled_out = |form: &str| form.replace('W', "[0-9A-Z_a-z]");
    let (boundary, no_boundary) =
        (spelled_out("(?:(?<=W)(?!W)|(?<!W)(?=W))"), spelled_out("(?:(?<=W)(?=W)|(?<!W)(?!W))"));
    Some(replace_boundaries(&translate(source)?, &boundary, &no_boundary))
}

/// The automaton of a pattern, if it needs nothing more.
pub fn automaton(source: &str) -> Option<Regex> {
    compile("", &[parse(source)?])
}

pub fn is_valid(source: &str) -> bool {
    Pattern::new(source).is_some()
}

/// The value of a `pattern` keyword.
#[derive(Debug)]
pub struct Pattern {
    source: String,
    matcher: Matcher,
}

#[derive(Debug)]
enum Matcher {
    /// Automata, each with the answer that it must give. They take linear time on any text.
    Automata(Vec<(Regex, bool)>),
    Backtracking(Program),
}

impl Pattern {
    /// Returns `None` for a pattern that is invalid, or that uses another dialect's recursion or control verbs.
    pub fn new(source: &str) -> Option<Self> {
        let expr = parse(source)?;
        let matcher = match automata(&expr) {
            Some(automata) => Matcher::Automata(automata),
            None => Matcher::Backtracking(Program::compile(&expr, Rounds::AsInJavaScript)?),
        };
        Some(Self { source: source.into(), matcher })
    }

    pub fn is_match(&self, text: &str) -> bool {
        match &self.matcher {
            Matcher::Automata(automata) => automata.iter().all(|(regex, expected)| {
                work::spend_on(text);
                regex.is_match(text) == *expected
            }),
            Matcher::Backtracking(program) => run(program, &self.source, text, work::left()),
        }
    }
}

/// A pattern of `patternProperties`. The crate offers no way to match those for it, so each key is first matched here
/// only to learn the cost. `fancy-regex` tries the same alternatives in the same order, or skips some, so it then does
/// about as much work at most.
#[derive(Debug)]
pub struct KeyPattern {
    source: String,
    program: Program,
}

impl KeyPattern {
    pub fn new(source: &str) -> Option<Self> {
        let program = Program::compile(&parse_translated(&for_keys(source)?)?, Rounds::AsInFancyRegex)?;
        Some(Self { source: source.into(), program })
    }

    pub fn pay_for(&self, key: &str) {
        // `fancy-regex` may try every start in the key, even for a pattern that begins with `^`.
        work::spend(key.len());
        run(&self.program, &self.source, key, MAX_KEY_STEPS.saturating_sub(key.len()).min(work::left()));
    }
}

fn run(program: &Program, source: &str, text: &str, max_steps: usize) -> bool {
    let Some((is_match, steps)) = backtrack::search(program, text, max_steps) else {
        work::stop(TooMuchWork { pattern: Some(source.into()) })
    };
    work::spend(steps);
    is_match
}

/// A pattern in the syntax of `fancy-regex`. One that JavaScript refuses may still be in the dialect of Rust's `regex`,
/// which pydantic uses, as one with `(?x)` is. The crate's own translation reads those.
fn translate(source: &str) -> Option<String> {
    javascript::translate(source).or_else(|| Some(jsonschema_regex::to_rust_regex(source).ok()?.into()))
}

fn parse(source: &str) -> Option<Expr> {
    parse_translated(&translate(source)?)
}

fn parse_translated(translated: &str) -> Option<Expr> {
    Some(Expr::parse_tree(translated).ok()?.expr)
}

/// Replaces each `\b` and each `\B` in a translated pattern, except in forms such as `\b{start-half}`.
fn replace_boundaries(translated: &str, boundary: &str, no_boundary: &str) -> String {
    let (mut replaced, mut characters) = (String::new(), translated.chars().peekable());
    while let Some(character) = characters.next() {
        match characters.next_if(|_| character == '\\') {
            Some('b') if characters.peek() != Some(&'{') => replaced += boundary,
            Some('B') => replaced += no_boundary,
            escaped => replaced.extend([character].into_iter().chain(escaped)),
        }
    }
    replaced
}

/// One automaton for `parts` in a row, after `anchor`. Returns `None` unless they are all regular.
fn compile(anchor: &str, parts: &[Expr]) -> Option<Regex> {
    let mut written = String::from(anchor);
    for part in parts {
        is_regular(part).then(|| part.to_str(&mut written, 2))?;
    }
    // JavaScript's words have only ASCII letters.
    Regex::new(&replace_boundaries(&written, r"(?-u:\b)", r"(?-u:\B)")).ok()
}

/// Whether `Expr::to_str` can write the expression for the `regex` crate. It panics on any other.
fn is_regular(expr: &Expr) -> bool {
    match expr {
        Expr::Assertion(assertion) => !matches!(
            assertion,
            Assertion::EndTextIgnoreTrailingNewlines { .. }
                | Assertion::LeftWordHalfBoundary
                | Assertion::RightWordHalfBoundary
        ),
        Expr::Empty | Expr::Any { .. } | Expr::Literal { .. } | Expr::Delegate { .. } => true,
        Expr::Concat(_) | Expr::Alt(_) | Expr::Group(_) | Expr::Repeat { .. } => expr.children_iter().all(is_regular),
        _ => false,
    }
}

/// Turns a pattern into automata, if it is regular or has only look-aheads at its very start. The latter is the form of
/// a password rule and of `^(?!admin).+$`, where each look-ahead is simply one more test of the whole text.
fn automata(expr: &Expr) -> Option<Vec<(Regex, bool)>> {
    if is_regular(expr) {
        return Some(vec![(compile("", std::slice::from_ref(expr))?, true)]);
    }
    let Expr::Concat(parts) = expr else { return None };
    let (mut automata, mut is_anchored, mut rest) = (Vec::new(), false, &parts[..]);
    while let [first, after @ ..] = rest {
        match first {
            Expr::Assertion(Assertion::StartText) => is_anchored = true,
            Expr::LookAround(inner, kind @ (LookAround::LookAhead | LookAround::LookAheadNeg)) => {
                automata.push((compile("^", std::slice::from_ref(inner))?, *kind == LookAround::LookAhead));
            }
            _ => break,
        }
        rest = after;
    }
    automata.push((compile("^", rest)?, true));
    is_anchored.then_some(automata)
}
