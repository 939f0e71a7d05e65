//! Values within the limits that would take unbounded time or memory to validate naively.

use crate::support::*;

/// A pattern that takes exponential time on [`unlucky`] strings.
const EXPONENTIAL: &str = "^(a|aa|(?=a)a)+$";

fn unlucky(length: usize) -> String {
    "a".repeat(length) + "!"
}

/// Adds a skill whose one parameter, `value`, has this schema.
fn takes(site: &Site, name: &str, schema: Value) {
    let parameters = json!({"type": "object", "properties": {"value": schema}});
    site.python(name, &format!("readonly: true\nparameters: {parameters}"), "effect(); return 'ran'");
}

fn gateway_taking(schema: Value) -> (Site, Gateway) {
    let site = Site::new();
    takes(&site, "check", schema);
    let gateway = site.start();
    (site, gateway)
}

fn refusal(gateway: &Gateway, skill: &str, value: Value) -> String {
    gateway.call(skill, json!({"value": value})).fails(422, "invalid_arguments")
}

#[test]
fn long_integers_are_checked_for_uniqueness() {
    let (site, gateway) = gateway_taking(json!({"type": "array", "uniqueItems": true}));
    let mut integers: Vec<_> = (0..30_000).map(|n| parse(&format!("1{n:024}"))).collect();
    assert_eq!(gateway.call("check", json!({"value": integers})).data(), "ran");
    integers.push(parse("1.000000000000000000029999e24"));
    says!(refusal(&gateway, "check", integers.into()), "`value` must not hold the same item twice");
    assert_eq!(site.effects().len(), 1);
}

#[test]
fn an_unlucky_string_is_refused_under_any_keyword() {
    let (site, pattern, text) = (Site::new(), json!({"pattern": EXPONENTIAL}), unlucky(60));
    let keyed = json!({&text: 1});
    let cases = [
        ("plain", pattern.clone(), json!(text)),
        ("negated", json!({"not": pattern}), json!(text)),
        ("exclusive", json!({"oneOf": [pattern, {"type": "string"}]}), json!(text)),
        ("conditional", json!({"if": pattern, "then": false}), json!(text)),
        ("names", json!({"propertyNames": pattern}), keyed.clone()),
        ("keys", json!({"patternProperties": {EXPONENTIAL: false}}), keyed.clone()),
        ("rest", json!({"not": {"patternProperties": {EXPONENTIAL: {}}, "unevaluatedProperties": false}}), keyed),
    ];
    cases.iter().for_each(|(name, schema, _)| takes(&site, name, schema.clone()));
    let gateway = site.start();
    for (name, _, value) in cases {
        says!(refusal(&gateway, name, value), "too much work to check against the pattern", EXPONENTIAL);
    }
    assert_eq!(site.effects().len(), 0);
    assert_eq!(gateway.call("negated", json!({"value": unlucky(5)})).data(), "ran");
}

#[test]
fn the_bound_on_patterns_is_for_the_whole_call() {
    let (_site, gateway) = gateway_taking(json!({"items": {"not": {"pattern": EXPONENTIAL}}}));
    assert_eq!(gateway.call("check", json!({"value": [unlucky(9)]})).data(), "ran");
    says!(refusal(&gateway, "check", json!(vec![unlucky(9); 100_000])), "too much work", EXPONENTIAL);
}

#[test]
fn a_look_ahead_that_rereads_a_long_string_is_refused() {
    let (_site, gateway) = gateway_taking(json!({"pattern": "(?=.*[0-9])[a-z]"}));
    says!(refusal(&gateway, "check", json!("a".repeat(500_000))), "too much work", "(?=.*[0-9])[a-z]");
}

#[test]
fn ordinary_look_aheads_work_on_long_strings_and_long_lists() {
    let rules = ["^(?!admin).+$", r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d).{8,}$", r"^((?!\.\.).)*$", r"^(?!(.)\1)"];
    let text = json!({"allOf": rules.map(|pattern| json!({"pattern": pattern}))});
    let keys = json!({"patternProperties": {rules[0]: {"type": "integer"}}, "additionalProperties": false});
    let (_site, gateway) = gateway_taking(json!({"properties": {"texts": {"items": text}, "keys": keys}}));
    let mut texts = vec!["Passw0rd".to_owned(); 20_000];
    texts.push("Passw0rd".repeat(30_000));
    let keys = Value::from_iter((0..20_000).map(|n| (format!("user{n}"), n)));
    assert_eq!(gateway.call("check", json!({"value": {"texts": texts, "keys": keys}})).data(), "ran");
    let message = refusal(&gateway, "check", json!({"texts": ["Passw0rd", "adminPassw0rd"]}));
    says!(message, r#"`value.texts[1]` must match the pattern ^(?!admin).+$; got "adminPassw0rd""#);
    says!(refusal(&gateway, "check", json!({"keys": {"admin": 1}})), "`value.keys` must not have `admin`");
}

#[test]
fn numbers_with_many_digits_or_large_exponents_are_compared_exactly() {
    let (_site, gateway) = gateway_taking(json!({"items": {"minimum": 0.5, "multipleOf": 0.25}}));
    let long = parse(&"7".repeat(990));
    let mut numbers = [vec![long; 500], vec![parse("3e300"); 20_000]].concat();
    assert_eq!(gateway.call("check", json!({"value": numbers})).data(), "ran");
    numbers.push(parse(&format!("0.4{}", "9".repeat(990))));
    says!(refusal(&gateway, "check", numbers.into()), "`value[20500]` must be at least 0.5", "a multiple of 0.25");
}

#[test]
fn a_recursive_union_is_not_exponential_in_depth() {
    let again = json!({"$ref": "#/properties/value"});
    let branch = |name: &str| json!({"type": "object", "properties": {"next": again}, "required": [name]});
    let (_site, gateway) = gateway_taking(json!({"oneOf": [branch("a"), branch("b"), {"type": "null"}]}));
    let nested = |last| (0..50).fold(last, |next: Value, _| json!({"next": next, "b": 1}));
    assert_eq!(gateway.call("check", json!({"value": nested(json!(null))})).data(), "ran");
    says!(refusal(&gateway, "check", nested(json!(7))), "`value.next.next.", "must be one of: an object with `a`");
}

#[test]
fn a_violation_is_found_behind_a_long_list_that_is_deeply_nested() {
    let list = json!({"type": "array", "items": {"$ref": "#/properties/value"}});
    let (_site, gateway) = gateway_taking(json!({"anyOf": [list, {"type": "integer"}]}));
    let nested = parse(&format!("{}{}null{}", "[".repeat(55), "1,".repeat(40_000), "]".repeat(55)));
    let message = refusal(&gateway, "check", nested);
    says!(message, "[0][40000]` must be an integer or an array; got null. Correct it and call again.");
}

#[test]
fn a_list_that_is_too_long_is_refused_before_its_defaults_are_filled_in() {
    let item = json!({"required": ["note"], "properties": {"note": {"default": "x".repeat(10_000)}}});
    let (_site, gateway) = gateway_taking(json!({"type": "array", "maxItems": 10, "items": item}));
    let reply = gateway.call("check", json!({"value": vec![json!({}); 200_000]}));
    let message = "`value` must have at most 10 items; got 200000. Correct it and call again.";
    assert_eq!(reply.fails(422, "invalid_arguments"), message);
    assert!(!gateway.record(&reply)["repairs"].to_string().contains("default"));
    assert_eq!(gateway.call("check", json!({"value": vec![json!({}); 10]})).data(), "ran");
}

#[test]
fn a_large_result_is_checked_and_its_violation_is_located() {
    let row = json!({"required": ["id"], "properties": {"id": {"type": "integer"}}});
    let output = json!({"properties": {"rows": {"type": "array", "uniqueItems": true, "items": row}}});
    let body = "return {'rows': [{'id': n} for n in range(40000)] + [params]}";
    let gateway = Site::new().python("rows", &format!("readonly: true\noutput: {output}"), body).start();
    assert_eq!(gateway.call("rows", json!({"id": -1})).status, 200);
    let reply = gateway.call("rows", json!({"id": "x"}));
    says!(reply.fails(502, "invalid_output"), r#"`rows[40000].id` must be an integer; got "x""#);
    has!(reply["error"]["details"], {"violations": [{"path": "/rows/40000/id"}]});
}

#[test]
fn an_unlucky_result_is_withheld() {
    let keys = format!("readonly: true\noutput: {}", json!({"not": {"pattern": EXPONENTIAL}}));
    let gateway = Site::new().python("text", &keys, "return 'a' * 60 + '!'").start();
    says!(gateway.run("text").fails(502, "invalid_output"), "could not be checked", "too much work", EXPONENTIAL);
}
