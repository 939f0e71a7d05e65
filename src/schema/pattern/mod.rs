//! Matches patterns that have a look-around or a backreference, within the validation's budget of work.
//!
//! The `jsonschema` crate uses `fancy-regex` for these. Its limit starts anew for each string, and does not count the
//! text that a look-around reads, so it bounds neither a long list nor a long string. Here its parser is used, so that a
//! pattern means the same, with a matcher that counts every step.

mod backtrack;
mod program;
#[cfg(test)]
mod tests;

use fancy_regex::{Assertion, Expr, LookAround};
use regex::Regex;

use self::program::Program;
use super::work::{self, TooMuchWork};

/// The most steps for one key of an object. It keeps `fancy-regex` short of its own limits, past which the crate would
/// guess at the outcome.
const MAX_KEY_STEPS: usize = 500_000;

/// Whether a pattern needs more than an automaton, so that its cost may be far from linear.
pub fn backtracks(source: &str) -> bool {
    parse(source).is_some_and(|expr| !is_regular(&expr))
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
            None => Matcher::Backtracking(Program::compile(&expr)?),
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
        Some(Self { source: source.into(), program: Program::compile(&parse(source)?)? })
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

fn parse(source: &str) -> Option<Expr> {
    Some(Expr::parse_tree(&jsonschema_regex::to_rust_regex(source).ok()?).ok()?.expr)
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
    let compile = |anchor: &str, parts: &[Expr]| {
        let mut written = String::from(anchor);
        for part in parts {
            is_regular(part).then(|| part.to_str(&mut written, 2))?;
        }
        Regex::new(&written).ok()
    };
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
