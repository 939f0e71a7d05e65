use serde_json::{Value, json};

use super::*;
use crate::{config::Config, template::Expression};

fn scope_of(params: &str) -> TemplateScope<'static> {
    let context = JsonText::of(&json!({"on_behalf_of": "ann", "claims": null}));
    let roots =
        [(PARAMS, JsonText::read(params.as_bytes(), 8).unwrap()), (CONTEXT, context), (SETTINGS, json!({}).into())];
    TemplateScope::new(roots, &Config::defaults().limits)
}

fn holds(source: &str, params: &str) -> Result<bool, String> {
    RuleExpression::compile(source).unwrap().holds(&scope_of(params))
}

#[test]
fn numbers_compare_exactly_even_as_text() {
    for (amount, is_above) in [
        ("200", false),
        ("200.00", false),
        ("2.01e2", true),
        ("200.000000000000000001", true),
        (r#""201""#, true),
        (r#""99.5""#, false),
        ("1e90", true),
    ] {
        let params = format!(r#"{{"amount": {amount}}}"#);
        for source in ["params.amount > 200", "200 < params.amount < 1e95", "[params.amount] | select('>', 200) | list"]
        {
            assert_eq!(holds(source, &params), Ok(is_above), "{source} with {amount}");
        }
    }
    assert_eq!(holds("params.a > params.b", r#"{"a": "1000", "b": "200"}"#), Ok(true));
    assert_eq!(holds("params.day >= '2027-01-01'", r#"{"day": "2026-12-31"}"#), Ok(false));
}

#[test]
fn a_value_that_is_no_number_fails_a_comparison_either_way_round() {
    for amount in ["null", "true", "[500]", "{}", r#""a lot""#, r#""1,000""#, "1e400"] {
        for source in ["params.amount > 200", "params.amount < 200", "params.amount > '200'", "params.amount * 2 > 1"] {
            let problem = holds(source, &format!(r#"{{"amount": {amount}}}"#)).unwrap_err();
            assert!(problem.starts_with("it needs a number"), "{source} with {amount}: {problem}");
        }
    }
}

#[test]
fn a_missing_value_fails_unless_the_expression_asks_whether_it_is_there() {
    assert_eq!(holds("params.amount > 200", "{}"), Err("`params.amount` is missing".into()));
    assert_eq!(holds("params.items | sum > 200", "{}"), Err("`params.items` is missing".into()));
    assert_eq!(holds("params.user != context.on_behalf_of", "{}"), Err("`params.user` is missing".into()));
    assert_eq!(holds("'staff' not in context.claims.groups", "{}"), Err("`context.claims.groups` is missing".into()));
    assert_eq!(holds("settings.frozen", "{}"), Err("`settings.frozen` is missing".into()));
    for source in ["params.force", "params.n is defined and params.n > 1", "params.n | default(0) > 1", "'n' in params"]
    {
        assert_eq!(holds(source, "{}"), Ok(false), "{source}");
    }
}

#[test]
fn null_and_missing_values_make_no_condition_false_by_accident() {
    let params = r#"{"amount": null, "items": null, "user": null, "n": 900}"#;
    for source in [
        "params.amount | int > 200",
        "params.amount | float > 200",
        "params.items | map(attribute='amount') | sum > 200",
        "params.items | selectattr('amount', 'gt', 200) | list",
        "params.user != context.claims",
        "params.user | string != 'none'",
        "params.absent is eq('x')",
        "settings.frozen or params.n < 200",
        "context.claims.suspended or params.n < 200",
        "params.user not in [context.claims, 'shared']",
        "[params] | rejectattr('user', 'eq', context.claims) | list",
        "not (params.user == params.amount == context.claims)",
        "[params.amount] | map('int') | sum > 200",
        "params.absent is divisibleby(5)",
        "params.user is endingwith('@evil')",
        "context[params.n | string]",
        "params.n in params.items",
        "params.n > 200 if settings.strict else false",
        "[] | max > 200",
    ] {
        assert!(holds(source, params).is_err(), "{source}");
    }
    for source in [
        "params.user != none",
        "params.user not in [none, '']",
        "params.user in ['mallory']",
        "'finance' in (context.claims.groups or [])",
        "params.n > (settings.limit or 1000)",
        "params.force | bool",
        "params.amount | int(0) > 200",
        "'200.9' | int > 200",
        "context[params.n | string] | default(false)",
        "params.force and context.claims.role != 'admin'",
        "context.claims and context.claims.suspended",
        "settings.frozen | default(false)",
        "params.amount | default(0, true) > 200",
    ] {
        assert_eq!(holds(source, params), Ok(false), "{source}");
    }
}

#[test]
fn arithmetic_is_exact() {
    let scope =
        scope_of(r#"{"n": 3, "price": 0.1, "text": "5", "lines": [{"sum": 0.1}, {"sum": "0.2"}], "total": 100.10}"#);
    for (source, amount) in [
        ("params.n * params.price", "0.3"),
        ("params.n * params.text", "15"),
        ("params.text + params.text", "10"),
        ("params.total - 100", "0.1"),
        ("-params.price", "-0.1"),
        ("params.text / 100", "0.05"),
        ("['1000', '9', 20] | max", "1000"),
        ("(params.lines | min(attribute='sum')).sum", "0.1"),
        ("params.lines | sum(attribute='sum')", "0.3"),
        ("params.lines | map(attribute='sum') | sum", "0.3"),
    ] {
        assert_eq!(RuleExpression::compile(source).unwrap().amount(&scope).unwrap().to_string(), amount, "{source}");
    }
}

#[test]
fn a_mistake_is_found_when_it_is_compiled() {
    for (source, problem) in [
        ("amount > 200", "an argument is `params.amount`"),
        ("param.amount > 200", "did you mean `params`?"),
        ("context.on_behalf == 'x'", "did you mean `on_behalf_of`?"),
        ("params.a | lenght > 1", "there is no filter `lenght`"),
        ("params.a is big", "there is no test `big`"),
        ("params.a.startswith('x')", "use a filter or a test"),
        ("params.a >", "syntax error"),
        ("params.a == null", "write `none`"),
        ("params.a && params.b", "write `and`"),
        (&format!("{}1{}", "1 < (".repeat(20), ") < 2".repeat(20)), "too long"),
    ] {
        let error = RuleExpression::compile(source).unwrap_err();
        assert!(error.contains(problem), "{source}: {error}");
    }
    let long_row = Vec::from_iter((0..100).map(|n| format!("params.n == {n}"))).join(" or ");
    assert_eq!(holds(&format!("{{{{ {long_row} }}}}"), r#"{"n": 99}"#), Ok(true));
}

#[test]
fn it_lists_what_it_reads() {
    let source = "params['unit price'] > 1 and params.a.b is defined and params.a.b.c and params.list[0].x";
    let paths = RuleExpression::compile(source).unwrap().paths;
    assert_eq!(
        Vec::from_iter(paths.iter().map(|path| (path.to_string(), path.is_optional))),
        [("params.unit price", false), ("params.a.b", true), ("params.a.b.c", true), ("params.list", false)]
            .map(|(path, is_optional)| (path.to_owned(), is_optional))
    );
}

fn random_number(random: &mut fastrand::Rng, depth: u32) -> String {
    let inner = |random: &mut fastrand::Rng| random_number(random, depth.saturating_sub(1));
    match random.u32(..if depth == 0 { 5 } else { 11 }) {
        0 => random.i32(-9..10).to_string(),
        1 => "params.n".into(),
        2 => r#"params["a\"b"]"#.into(),
        3 => "params.list[1:] | length".into(),
        4 => "{'k': params.list[-1]}.k".into(),
        5 => format!("({})", inner(random)),
        6 => format!("({} if {} else 2)", inner(random), random_condition(random, depth - 1)),
        7 => format!("[{}, 0.5] | max", inner(random)),
        _ => format!("{} {} {}", inner(random), random.choice(["+", "-", "*"]).unwrap(), inner(random)),
    }
}

fn random_condition(random: &mut fastrand::Rng, depth: u32) -> String {
    let inner = |random: &mut fastrand::Rng| random_condition(random, depth.saturating_sub(1));
    let link = |random: &mut fastrand::Rng| {
        format!("{} {}", random.choice(["<", "<=", ">", ">=", "==", "!="]).unwrap(), random_number(random, depth))
    };
    match random.u32(..if depth == 0 { 4 } else { 8 }) {
        0 => format!("{} {}", random_number(random, depth), link(random)),
        1 => format!("{} {} {}", random_number(random, depth), link(random), link(random)),
        2 => format!("{} not in params.list", random_number(random, depth)),
        3 => random
            .choice([r#"params.text ~ '\n' == "é\\\n""#, "params.n is not odd", "none is none", "true"])
            .unwrap()
            .into(),
        4 => format!("not {}", inner(random)),
        5 => format!("({})", inner(random)),
        _ => format!("{} {} {}", inner(random), random.choice(["and", "or"]).unwrap(), inner(random)),
    }
}

#[test]
fn where_the_engine_is_exact_the_rewritten_expression_agrees_with_it() {
    let mut random = fastrand::Rng::with_seed(23);
    for _ in 0..1500 {
        let params = json!({"n": random.i32(-5..5), "a\"b": random.i32(0..4), "list": [1, 2, 3], "text": "é\\"});
        let (source, scope) = (random_condition(&mut random, 3), scope_of(&params.to_string()));
        let plain = Expression::compile(&source).unwrap().evaluate(&scope).unwrap().unwrap().view().to_value();
        assert_eq!(RuleExpression::compile(&source).unwrap().holds(&scope).map(Value::from), Ok(plain), "{source}");
    }
}

#[test]
fn a_shortcut_gives_the_engines_answer_or_none() {
    let params =
        r#"{"n": 7, "m": -0, "x": 7.0, "big": 9223372036854775808, "t": "ann", "e": "\u00e9", "d": "7", "no": null}"#;
    let paths = ["n", "m", "x", "big", "t", "e", "d", "no", "absent", "no.below"].map(|name| format!("params.{name}"));
    let others = ["context.on_behalf_of", "settings.absent", "0", "7", "7.0", "true", "none", "'ann'", "'é'", "'7'"];
    let operands = Vec::from_iter(paths.iter().map(String::as_str).chain(others));
    let (mut random, scope, mut decided) = (fastrand::Rng::with_seed(23), scope_of(params), 0);
    for _ in 0..10_000 {
        let mut pick = |choices: &[&'static str]| *random.choice(choices).unwrap();
        let [first, second] = [(); 2].map(|()| pick(&["==", "!=", "<", "<=", ">", ">=", "in", "+"]));
        let logic = pick(&["and", "or"]);
        let [a, b, c, d] = [(); 4].map(|()| random.choice(&operands).unwrap());
        let mut expression = RuleExpression::compile(&format!("{a} {first} {b} {logic} {c} {second} {d}")).unwrap();
        if let Some(holds) = expression.shortcut.take().and_then(|shortcut| shortcut.holds(&scope)) {
            assert_eq!(expression.holds(&scope), Ok(holds), "{expression:?}");
            decided += 1;
        }
    }
    assert!(decided > 200, "{decided}");
}
