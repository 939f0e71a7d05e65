//! Checks of the small languages in manifests and settings: rules' expressions, amounts and regular expressions.

use serde_json::{Value, json};

use super::{
    CONFIG,
    group::{Group, Parser, first_line_and_rest},
};
use crate::{
    amount::Amount,
    json::JsonText,
    schema::{self, OutputSchema},
    template::{
        RuleExpression, TemplateScope,
        rule::{CONTEXT, PARAMS, SETTINGS},
    },
};

pub const GROUP: Group = Group(&[
    Parser {
        check: rule,
        seeds: &[
            b"params.a > 200 or params.b == 'x'\n{\"a\": 20, \"b\": \"x\"}",
            b"{{ params.a * 1.5 - 2 >= params.b | default(0) and context.on_behalf_of != none }}\n{\"a\": \"2.5\"}",
            b"params.a | map(attribute='n') | sum in [1, 2] if params.a is defined else false\n{\"a\": [{\"n\": 1}]}",
            b"1 < params['a'][0] | abs <= 3 and not params.b[1:] | lower ~ 'c'\n{\"a\": [-2], \"b\": \"AB\"}",
        ],
    },
    Parser { check: amounts, seeds: &[b"200.10\n2.001e2", b"-0\n18446744073709551617", b"1E-7\n0.1"] },
    Parser {
        check: pattern,
        seeds: &[
            b"^(?!admin)[a-z\\d_-]{2,8}$\nuser_1",
            b"(?<=a|bb)\\b\\s+?(?:c|[^\\W])*\\.\nbb c.",
            b"(?i)(?P<n>\\u0041\\x42|\\p{L}\\cJ)\\u{1F600}?[\\ud800-\\udfff]?\\Z\nab",
        ],
    },
]);

fn scope_of(params: JsonText) -> TemplateScope<'static> {
    let context = json!({"on_behalf_of": "ann", "claims": null}).into();
    TemplateScope::new([(PARAMS, params), (CONTEXT, context), (SETTINGS, json!({}).into())], &CONFIG.limits)
}

/// Checks that a condition has the same outcome inside a larger one, which only the engine can decide. The input is the
/// expression, and the arguments on the lines after it.
fn rule(bytes: &[u8]) -> Option<()> {
    let (source, params) = first_line_and_rest(bytes)?;
    let (rule, params) = (RuleExpression::compile(source).ok()?, JsonText::read(params, 8).ok()?);
    let negated = RuleExpression::compile(&format!("not ({})", rule.source())).ok()?;
    let holds = rule.holds(&scope_of(params.clone())).ok();
    assert_eq!(holds, negated.holds(&scope_of(params.clone())).ok().map(|holds| !holds));
    _ = rule.amount(&scope_of(params));
    holds.map(drop)
}

/// Checks that two amounts read back as they are written, have the order that doubles have, and have it in a rule too.
fn amounts(bytes: &[u8]) -> Option<()> {
    let texts: [&str; 2] = str::from_utf8(bytes).ok()?.split_once('\n')?.into();
    let (a, b) = (texts[0].parse::<Amount>().ok()?, texts[1].parse::<Amount>().ok()?);
    assert_eq!(a.to_string().parse().as_ref(), Ok(&a));
    assert_eq!(&(&a + &b) - &b, a);
    let [near_a, near_b] = texts.map(|text| text.parse::<f64>().unwrap());
    assert!(near_a == near_b || (near_a < near_b) == (a < b));
    let rule = RuleExpression::compile("params.a < params.b").unwrap();
    for params in [format!(r#"{{"a": {}, "b": {}}}"#, texts[0], texts[1]), json!({"a": texts[0], "b": b}).to_string()] {
        assert_eq!(rule.holds(&scope_of(JsonText::read(params.as_bytes(), 8).unwrap())), Ok(a < b), "{params}");
    }
    Some(())
}

/// Checks that a pattern matches a value just when it matches the same text as a key. The gateway's own matchers decide
/// the former, and `fancy-regex` the latter. The input is the pattern, and the text on the lines after it.
fn pattern(bytes: &[u8]) -> Option<()> {
    let (source, text) = str::from_utf8(bytes).ok()?.split_once('\n')?;
    schema::is_valid_pattern(source).then_some(())?;
    let as_value = is_valid(json!({"pattern": source}), json!(text))?;
    let as_key = !is_valid(json!({"patternProperties": {source: false}}), json!({text: 1}))?;
    // A reference to a group that has not matched is empty in JavaScript, and fails in `fancy-regex`.
    let has_reference = source.split('\\').skip(1).any(|rest| rest.starts_with(|c| matches!(c, '1'..='9' | 'k')));
    assert!(as_value == as_key || has_reference || source.contains("(?P="), "{as_value} as a value");
    Some(())
}

/// Returns `None` if the check is too much work, which fails both a schema and its opposite.
fn is_valid(schema: Value, instance: Value) -> Option<bool> {
    let instance = JsonText::from(instance);
    let passes = |schema| OutputSchema::compile(schema).is_ok_and(|schema| schema.check(instance.view()).is_ok());
    if passes(schema.clone()) { Some(true) } else { passes(json!({"not": schema})).then_some(false) }
}
