//! Tests that patterns match what `fancy-regex` matches, and stop when they cost too much.

use proptest::{prelude::*, sample::select};

use super::*;
use crate::testing::seeded;

fn patterns() -> impl Strategy<Value = String> {
    let character = select(vec!["a", "b", "库", ".", r"\d", r"\w", r"\s", "[^a]", "[a-c库]", "(?i:A)"]);
    let counts = || select(vec!["*", "+", "?", "{2}", "{1,3}", "{2,}", "*?", "+?", "??", "{0,2}?"]);
    let leaf = prop_oneof![
        3 => character.clone().prop_map(String::from),
        3 => (character, counts()).prop_map(|(character, count)| format!("{character}{count}")),
        1 => select(vec!["^", "$", r"\b", r"\B", "(?<=a)", "(?<!b库)", "(?<=a|bb)", "(?<!^a+)"]).prop_map(String::from),
    ];
    let body = leaf.prop_recursive(3, 12, 3, move |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 2..4).prop_map(|parts| parts.concat()),
            (inner.clone(), inner.clone()).prop_map(|(left, right)| format!("(?:{left}|{right})")),
            (inner.clone(), counts()).prop_map(|(part, count)| format!("(?:{part}.?){count}")),
            (select(vec!["(?=", "(?!"]), inner).prop_map(|(open, part)| format!("{open}{part})")),
        ]
    });
    let forms =
        select(vec!["LR", "^LR$", "^(?!L)R", "^(?=L)(?=.*b)R$", r"(L)R\1", r"^(?:(L)|b)\1R", r"(?<x>L)\k<x>R$"]);
    (forms, body.clone(), body).prop_map(|(form, left, right)| form.replace('R', &right).replace('L', &left))
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn both_matchers_agree_with_the_library_and_pay_for_its_work(
        source in patterns(),
        texts in prop::collection::vec("[aaabb库1 A\n]{0,7}", 24),
    ) {
        let (pattern, key_pattern) = (Pattern::new(&source).unwrap(), KeyPattern::new(&source).unwrap());
        let paid_for = |text: String| Some((backtrack::search(&key_pattern.program, &text, 20_000)?, text));
        let outcomes: Vec<_> = texts.into_iter().filter_map(paid_for).collect();
        // `KeyPattern` relies on the library backtracking no more often than was paid for.
        let most_paid = outcomes.iter().map(|((_, steps), text)| steps + text.len()).max().unwrap_or(0);
        let translated = jsonschema_regex::to_rust_regex(&source).unwrap();
        let library = fancy_regex::RegexBuilder::new(&translated).backtrack_limit(most_paid).build().unwrap();
        for ((is_match, _), text) in outcomes {
            let expected = library.is_match(&text).unwrap();
            prop_assert_eq!((is_match, pattern.is_match(&text)), (expected, expected), "{:?}", text);
        }
    }
}

#[test]
fn look_aheads_at_the_start_need_no_backtracking() {
    for source in ["^(?!admin).+$", r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d).{8,}$", "(?=.{1,64}$)^([a-z]+)*$"] {
        assert!(matches!(Pattern::new(source).unwrap().matcher, Matcher::Automata(_)), "{source}");
    }
}

#[test]
fn text_that_a_look_ahead_reads_is_paid_for() {
    let (pattern, text) = (Pattern::new("(?=.*x)y").unwrap(), "a".repeat(1000));
    let reason = TooMuchWork { pattern: Some("(?=.*x)y".into()) };
    assert_eq!(work::within(100_000, || pattern.is_match(&text)), Err(reason));
    assert_eq!(work::within(100_000, || pattern.is_match(&text[..100])), Ok(false));
}

#[test]
fn a_match_that_needs_too_large_a_stack_is_stopped() {
    let pattern = Pattern::new("^((?!admin).)*$").unwrap();
    assert_eq!(work::within(usize::MAX - 1, || pattern.is_match(&"b".repeat(100_000))), Ok(true));
    assert!(work::within(usize::MAX - 1, || pattern.is_match(&"b".repeat(1_100_000))).is_err());
}
