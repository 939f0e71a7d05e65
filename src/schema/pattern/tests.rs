//! Tests that patterns match what JavaScript and `fancy-regex` match, and stop when they cost too much.

use proptest::{prelude::*, sample::select};
use serde_json::json;

use super::*;
use crate::{json::JsonText, schema::OutputSchema, testing::seeded};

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
        let translated = for_keys(&source).unwrap();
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

/// Pieces of patterns, among them every form that JavaScript accepts only without the `u` flag.
const PIECES: &str = r"
    a b A 1 _ - é 库 . ^ $ | * + ? *? +? {2} {1,} {0,2} {,2} { } ] [ [^ [] [^] [[] [a-] [-a] [\w-.] [\d-a] [a-\s]
    [^\W1] [+--] [a&&b] [~~] [\b] [\B] [\c1] [\c] [\1] [\-] && -- ( ( ) ) ) (?: (?= (?! (?<= (?<! (?<n> (a) (a|b)
    (a*) () \k<n> \k \1 \2 \8 \0 \01 \101 \400 \d \D \w \W \s \S \b \B \- \_ \/ \< \> \é \a \e \h \cJ \c \x41 \x4
    \u0061 \u00 \n \v \\ \uD83D\uDE00 [\uD83D\uDE00-\uD83D\uDE4F] \p{L} \P{Ll} [\p{Script=Han}\d] \u{e9}";

fn javascript_patterns() -> impl Strategy<Value = String> {
    let pieces: Vec<_> = PIECES.split_whitespace().chain([" ", r"\ "]).collect();
    let run = move || prop::collection::vec(select(pieces.clone()), 1..4).prop_map(|pieces| pieces.concat());
    let forms = [
        "LR",
        "^LR$",
        "[L]R",
        "^[^LR]+$",
        "^(?:L|R)+$",
        r"^(?:(L)|R)*\1$",
        r"(?<n>L)R\k<n>",
        "(?=L)*R",
        "(?<=L)R",
        r"^(L)?\1R",
    ];
    (select(forms.to_vec()), run(), run()).prop_map(|(form, left, right)| {
        form.chars()
            .map(|it| {
                if it == 'L' {
                    left.clone()
                } else if it == 'R' {
                    right.clone()
                } else {
                    it.into()
                }
            })
            .collect()
    })
}

fn javascript_texts() -> impl Strategy<Value = Vec<String>> {
    let characters: Vec<_> = "aaaabbA11_-.é库٣ \n\r\u{85}\u{FEFF}\u{1}\u{8}\0{}[]&~,\\kce<😀".chars().collect();
    prop::collection::vec(prop::collection::vec(select(characters), 0..4).prop_map(String::from_iter), 40)
}

/// What the pattern says of each text as a `pattern`, as a key of `patternProperties`, and by backtracking.
fn verdicts(source: &str, texts: &[String]) -> Option<Vec<[bool; 3]>> {
    let compile = |schema| OutputSchema::compile(schema).ok();
    let (on_text, on_key) =
        (compile(json!({"pattern": source}))?, compile(json!({"patternProperties": {source: false}}))?);
    let program = Program::compile(&parse(source)?, Rounds::AsInJavaScript)?;
    let passes = |schema: &OutputSchema, value| schema.check(JsonText::from(value).view()).is_ok();
    let verdict = |text: &String| {
        let by_backtracking = backtrack::search(&program, text, usize::MAX).unwrap().0;
        let for_key = !passes(&on_key, json!({text: 1}));
        // Keys are matched by `fancy-regex`, in which a group keeps its match from an earlier round of a loop.
        let for_key =
            if javascript::translate(source).is_some_and(|it| it.contains("(?(")) { by_backtracking } else { for_key };
        [passes(&on_text, json!(text)), for_key, by_backtracking]
    };
    Some(texts.iter().map(verdict).collect())
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_pattern_means_the_same_wherever_it_stands(source in javascript_patterns(), texts in javascript_texts()) {
        if javascript::translate(&source).is_some() {
            for (text, [first, second, third]) in texts.iter().zip(verdicts(&source, &texts).unwrap()) {
                prop_assert_eq!([second, third], [first, first], "{:?}", text);
            }
        }
    }
}

#[test]
fn each_form_of_the_dialect_matches_what_it_should() {
    for (source, matching, other) in [
        (r"^[\w-.]+$", "a-b.c", "a/b"),
        (r"^\-\_\ \<$", "-_ <", "-_ "),
        ("^{a}]x{,2}$", "{a}]x{,2}", "{a}]x"),
        ("^[[]a[^]$|[]", "[a\n", "[a"),
        ("^[a&&b~~+--]+$", "&~,", "c"),
        (r"^\cJ\0\101\u00e9$", "\n\0Aé", "cJ"),
        (r"^\uD83D\uDE00.$", "😀😀", "😀"),
        (r"^(?:[\uD800-\uDBFF][\uDC00-\uDFFF])+$", "😀𐀀", "库"),
        (r"^\uD83D[\uDE00-\uDE4F]$", "😀", "🚀"),
        (r#"^(?<$q>['"])a\k<$q>$"#, "'a'", "'a\""),
        (r"(?<!\d{2,})x", "1x", "12x"),
        (r"^[\p{L}\_]+\P{Cs}$", "库_é1", "11"),
        (r"^\d\w\s$", "1a\u{FEFF}", "٣a "),
        (r"a\b", "aé", "ab"),
        ("^.$", "\u{85}", "\r"),
        ("a$", "a", "a\n"),
        (r"^(?:(a)|b)*\1$", "ab", "aba"),
        (r"(?i)^[\w-.]b$", "-B", "/B"),
        (r"(?s)\A(?P<n>.)(?P=n)\z", "\n\n", "ab"),
        (r"^\x{41}\pL\Z", "Aé", "AéZ"),
        ("(?x) ^ a b # a comment", "ab", "a b"),
    ] {
        let found = verdicts(source, &[matching.into(), other.into()]);
        assert_eq!(found, Some(vec![[true; 3], [false; 3]]), "{source}");
    }
    for source in
        ["(", "[a", "[b-a]", "*a", "a{2,1}", r"\p{Nothing}", r"(?<n>a)\k<m>", "a\\", "(a(?1))", &"(".repeat(100_000)]
    {
        assert_eq!(verdicts(source, &[]), None, "{}", crate::text::clip(source, 20));
    }
}

mod system {
    use std::process::Command;

    use proptest::{strategy::ValueTree, test_runner::TestRunner};

    use super::*;

    /// Prints each pattern's verdicts, with the `u` flag if the pattern allows it. A verdict is null where the gateway
    /// differs on purpose: it always reads whole characters, and always knows `\p{..}` and `\u{..}`.
    const ORACLE: &str = r#"
        const compile = (source, flags) => { try { return new RegExp(source, flags) } catch {} };
        console.log(JSON.stringify(JSON.parse(fs.readFileSync(process.argv[1])).map(([source, texts]) => {
            const regex = compile(source, "u") ?? (/\\[pPu]\{|\\uD8/.test(source) ? undefined : compile(source, ""));
            // V8 tries an empty match between the halves of a character too, which the standard does not.
            const isComparable = (text) =>
                !text.includes("😀") || (regex.unicode && !/\\B|\(\?<?[!=]|\\[1k]/.test(source));
            return regex ? texts.map((text) => (isComparable(text) ? regex.test(text) : null)) : null;
        })));"#;

    #[test]
    #[ignore = "needs Node; run with `cargo test-system`"]
    fn generated_patterns_match_what_node_matches() {
        let (mut runner, strategy) = (TestRunner::new(seeded()), (javascript_patterns(), javascript_texts()));
        let count = std::env::var("PATTERN_CASES").map_or(1500, |count| count.parse().unwrap());
        let cases: Vec<_> = (0..count).map(|_| strategy.new_tree(&mut runner).unwrap().current()).collect();
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, json!(cases).to_string()).unwrap();
        let printed =
            Command::new("node").args(["-e", ORACLE]).arg(file.path()).output().expect("this test needs Node");
        let expected: Vec<Option<Vec<Option<bool>>>> = serde_json::from_slice(&printed.stdout).unwrap();
        assert!(expected.iter().flatten().count() > count / 3, "too few of the patterns are valid");
        let mut differences = Vec::new();
        for ((source, texts), expected) in cases.iter().zip(expected).filter_map(|(case, it)| Some((case, it?))) {
            let Some(found) = verdicts(source, texts) else {
                differences.push(format!("{source} is refused"));
                continue;
            };
            let mut each = texts.iter().zip(found).zip(expected);
            let differing = each.find(|((_, found), expected)| expected.is_some_and(|it| *found != [it; 3]));
            differences.extend(differing.map(|((text, found), _)| format!("{source} on {text:?} gives {found:?}")));
        }
        assert!(differences.is_empty(), "{}", differences.join("\n"));
    }
}
