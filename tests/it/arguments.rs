//! Normalizing and validating what a model sends.

use crate::support::*;

const STOCK: &str = "
    parameters:
      type: object
      required: [sku, count]
      additionalProperties: false
      properties:
        sku: {type: string, pattern: '^[A-Z]-[0-9]+$'}
        count: {type: integer, minimum: 1}
        priority: {enum: [high, low], default: low, x-aliases: {high: [urgent, 加急]}}
        timezone: {type: string, default: UTC, x-hidden: true}
        stores: {type: array, items: {type: integer}}
        note: {type: string}
        day: {type: integer}";

#[test]
fn all_violations_are_reported_at_once() {
    let gateway = Site::new().echo("stock", STOCK).start();
    let reply = gateway.call("stock", json!({"count": 0, "priority": "asap", "stores": [1, "x"], "nots": "hi"}));
    let message = reply.fails(422, "invalid_arguments");
    says!(message, r#"`priority` must be one of "high", "low"; got "asap""#, "`sku`", "`count`", "`nots`");
    has!(reply["error"], {"retryable": false, "details": {"missing": ["sku"]}});
    says!(each(&reply["error"]["details"]["violations"], "/path"), "/count", "/priority", "/stores/1");
    has!(gateway.record(&reply), {"status": "invalid_arguments", "executed": false, "arguments": {"priority": "asap"}});
}

#[test]
fn each_repair_is_made_and_recorded() {
    let gateway = Site::new().echo("stock", STOCK).start();
    let check = |name: &str, sent: Value, expected: Value, rule: &str| {
        let mut arguments = json!({"sku": "A-1", "count": 1});
        arguments[name] = sent.clone();
        let reply = gateway.call("stock", arguments);
        assert_eq!(reply.data()[name].to_string(), expected.to_string(), "{sent}");
        let record = gateway.record(&reply);
        assert!(items(&record["repairs"]).contains(&json!({"path": format!("/{name}"), "rule": rule})), "{record}");
        assert_eq!(record["arguments"][name], sent);
    };
    check("priority", json!("加急"), json!("high"), "alias");
    check("priority", json!("HIGH"), json!("high"), "enum_case");
    check("priority", json!(null), json!("low"), "default");
    check("timezone", json!("Asia/Tokyo"), json!("UTC"), "hidden_dropped");
    check("count", json!("7"), json!(7), "parsed_string");
    check("count", parse("7.0"), json!(7), "whole_number");
    check("stores", json!("[1, \"2\"]"), json!([1, 2]), "parsed_string");
    check("note", json!(null), json!(null), "null_dropped");
    check("day", json!(""), json!(null), "empty_string_dropped");
    for note in ["", "[1]", "7", "null"] {
        assert_eq!(gateway.call("stock", json!({"sku": "A-1", "count": 1, "note": note})).data()["note"], note);
    }
    assert!(!gateway.get("/tools").text.contains("timezone"));
}

#[test]
fn wrapped_arguments_are_unwrapped_and_truncated_ones_never_are() {
    let gateway = Site::new().echo("echo", "").start();
    for (sent, expected, rule) in [
        (" ", json!({}), "empty_arguments"),
        (r#""{\"a\": 1}""#, json!({"a": 1}), "encoded_twice"),
        ("```json\n{\"a\": 1}\n```", json!({"a": 1}), "code_fence"),
        ("{\"a\": 1} I hope that helps.", json!({"a": 1}), "trailing_text"),
    ] {
        let reply = gateway.call("echo", sent.into());
        assert_eq!(reply.data(), expected);
        has!(gateway.record(&reply), {"repairs": [{"rule": rule}]});
    }
    has!(gateway.record(&gateway.run("functions.echo")), {"status": "success", "repairs": [{"rule": "name_prefix"}]});
    for cut in [r#"{"ids": [1, 2"#, "```json\n{\"a\": \"b"] {
        says!(gateway.call("echo", cut.into()).fails(422, "invalid_arguments"), "truncated");
    }
    gateway.call("echo", r#"{"a": 1} {"a": 2}"#.into()).fails(422, "invalid_arguments");
}

#[test]
fn a_dry_run_returns_the_normalized_arguments_and_runs_nothing() {
    let site = Site::new();
    let gateway =
        site.python("order", "readonly: false\nparameters: [{name: n, type: integer, default: 2}]", "effect()").start();
    let reply = gateway.post("/invoke", json!({"skill": "order", "dry_run": true}));
    assert_eq!(reply.data(), json!({"n": 2}));
    has!(gateway.record(&reply), {"executed": false});
    assert!(site.effects().is_empty());
}

#[test]
fn a_default_that_breaks_its_schema_warns_and_is_not_applied() {
    let gateway = Site::new().echo("page", "parameters: [{name: size, type: integer, minimum: 1, default: 0}]").start();
    has!(gateway.skill("page"), {"status": "ready", "diagnostics": [{"severity": "warning", "file": "skill.yaml"}]});
    assert_eq!(gateway.run("page").data(), json!({}));
}

#[test]
fn awkward_values_survive_the_whole_way() {
    let site = Site::new();
    site.python("echo", "", "print('a\\0b 库存'); return params").env("LANG", "C");
    let gateway = site.start();
    let sent =
        r#"{"z\u0000":"a\u0000b","库存":"充足😀","id":9007199254740993,"big":18446744073709551617,"u":"\\u0000"}"#;
    let call = || gateway.key("k").post_raw("/invoke", format!(r#"{{"skill": "echo", "arguments": {sent}}}"#));
    let (first, replay) = (call(), call());
    let record = gateway.record(&first);
    for seen in [&first.text, &replay.text, &record["arguments"].to_string(), &record["result"].to_string()] {
        says!(seen, sent);
    }
    assert_eq!(record["logs"], "a\u{FFFD}b 库存\n");
    assert_eq!(items(&gateway.audit("arg.big=18446744073709551617&arg.库存=充足😀")).len(), 2);
    assert!(items(&gateway.audit("arg.big=18446744073709551616")).is_empty());
}

#[test]
fn half_a_surrogate_pair_is_replaced_in_a_request_and_in_a_result() {
    let gateway = Site::new().python("half", "", "return {'s': 'a\\ud800'} | params").start();
    let sent = gateway.post_raw("/invoke", r#"{"skill": "half", "arguments": {"s": "\ud800\ud83d\ude00\\ud800"}}"#);
    assert_eq!(sent.data()["s"], "\u{FFFD}😀\\ud800");
    has!(gateway.record(&gateway.run("half")), {"result": {"s": "a\u{FFFD}"}});
}

#[test]
fn a_number_must_also_be_valid_as_the_double_that_the_skill_gets() {
    let keys = "
        readonly: false
        parameters:
          rate: {type: number, exclusiveMinimum: 0, exclusiveMaximum: 1}
          id: {type: number, exclusiveMinimum: 9007199254740992}
          weights: {type: array, uniqueItems: true}
          count: {type: integer}
          any: {}";
    let site = Site::new();
    let gateway = site.python("python", keys, "effect(); return params").start();
    let call = |arguments: &str| gateway.key(&fastrand::u64(..).to_string()).call("python", parse(arguments));
    for (arguments, name, reason) in [
        (r#"{"rate": 1e-400}"#, "`rate`", "too close to zero"),
        (r#"{"rate": "1e-400"}"#, "`rate`", "too close to zero"),
        (r#"{"id": 1e400}"#, "`id`", "too large"),
        (r#"{"any": {"deep": [-1.8e308]}}"#, "`any.deep[0]`", "too large"),
        (r#"{"rate": 0.99999999999999999999}"#, "`rate` must be less than 1", "double"),
        (r#"{"id": 9007199254740993.0}"#, "`id` must be greater than", "double"),
        (r#"{"weights": [0.1, 0.10000000000000000001]}"#, "`weights`", "double"),
    ] {
        says!(call(arguments).fails(422, "invalid_arguments"), name, reason);
    }
    assert!(site.effects().is_empty());
    let exact = r#"{"rate":5e-324,"id":9007199254740993,"weights":[0.0,1.5]}"#;
    assert_eq!(call(exact).data().to_string(), exact);
    assert_eq!(
        call(r#"{"rate": 0.33333333333333333333, "any": 0e-400}"#).data(),
        json!({"rate": 1.0 / 3.0, "any": 0.0})
    );
    assert_eq!(call(r#"{"count": 1e400}"#).data()["count"].to_string(), format!("1{}", "0".repeat(400)));
}

#[test]
fn a_default_that_a_double_cannot_hold_warns_and_is_not_applied() {
    let gateway = Site::new().echo("page", "parameters: {rate: {exclusiveMinimum: 0, default: 1.0e-400}}").start();
    has!(gateway.skill("page"), {"status": "ready", "diagnostics": [{"severity": "warning"}]});
    assert_eq!(gateway.run("page").data(), json!({}));
}

#[test]
fn the_short_forms_refuse_an_undeclared_argument_and_name_the_declared_ones() {
    let site = Site::new();
    site.python("list", "parameters: [{name: user}, {name: limit}, {name: zone, hidden: true}]", "effect()");
    site.python("named", "parameters: {user: str, limit: int}", "effect()").python(
        "none",
        "parameters: []",
        "effect()",
    );
    let gateway = site.echo("any", "").echo("schema", "parameters: {type: object, properties: {user: {}}}").start();
    let sent = json!({"user": "ada", "include_deleted": true});
    for skill in ["list", "named"] {
        let message = gateway.call(skill, sent.clone()).fails(422, "invalid_arguments");
        says!(message, "`include_deleted` is not a known", "`user`, `limit`");
        assert!(!message.contains("zone"), "{message}");
        says!(gateway.call(skill, json!({"usr": "ada"})).fails(422, "invalid_arguments"), "`user`, `limit`");
    }
    gateway.call("none", sent.clone()).fails(422, "invalid_arguments");
    assert!(site.effects().is_empty());
    gateway.call("list", json!({"user": "ada", "idempotency_key": "k"})).data();
    for skill in ["any", "schema"] {
        assert_eq!(gateway.call(skill, sent.clone()).data(), sent);
    }
}

mod system {
    use super::*;

    #[test]
    #[ignore = "needs Node; run with `cargo test-system`"]
    fn node_gets_the_number_that_was_validated_and_a_command_its_digits() {
        programs::require("node");
        let (site, keys) = (Site::new(), "parameters: {n: {type: number, exclusiveMinimum: 9007199254740992}}");
        site.manifest("node", keys).file("node/run.js", "exports.run = ({n}) => [n > 9007199254740992, String(n)]");
        let gateway = site.shell("command", keys, "cat").start();
        let call = |skill: &str, number: &str| gateway.call(skill, json!({"n": parse(number)}));
        assert_eq!(call("node", "9007199254740993").data(), json!([true, "9007199254740993"]));
        for number in ["9007199254740992.5", "9.007199254740993e15", "1e400"] {
            call("node", number).fails(422, "invalid_arguments");
        }
        assert_eq!(call("command", "12345678901234567890.12").data()["n"].to_string(), "12345678901234567890.12");
    }
}

#[test]
fn a_number_becomes_a_string_only_where_no_number_is_allowed() {
    let schema = "
        parameters:
          type: object
          properties:
            code: {type: string}
            codes: {type: array, items: {properties: {id: {anyOf: [{type: string}, {type: 'null'}]}}}}
            size: {enum: ['8', '8.5']}
            either: {anyOf: [{type: string}, {type: integer}]}
            lists: {anyOf: [{items: {type: string}}, {items: {type: integer}}]}
            pay:
              oneOf:
                - {properties: {by: {const: card}, id: {type: string}}}
                - {properties: {by: {const: cash}, id: {type: integer}}}";
    let gateway = Site::new().echo("quote", schema).start();
    let send =
        |arguments: &str| gateway.post_raw("/invoke", format!(r#"{{"skill": "quote", "arguments": {arguments}}}"#));
    for digits in ["600519", "1.50", "-0", "-0.0", "123456789012345678901234567890"] {
        let reply = send(&format!(r#"{{"code": {digits}}}"#));
        assert_eq!(reply.data(), json!({"code": digits}));
        has!(gateway.record(&reply), {"repairs": [{"path": "/code", "rule": "number_to_string"}]});
    }
    for code in ["12E3", "12e3", "12e+3", "1.5e-7"] {
        send(&format!(r#"{{"code": {code}}}"#)).fails(422, "invalid_arguments");
        send(&format!(r#"{{"codes": [{{"id": {code}}}]}}"#)).fails(422, "invalid_arguments");
    }
    for (sent, expected) in [
        (json!({"codes": [{"id": 7}, {"id": null}]}), json!({"codes": [{"id": "7"}, {"id": null}]})),
        (json!({"size": 8.5}), json!({"size": "8.5"})),
        (json!({"either": 7}), json!({"either": 7})),
        (json!({"lists": [1, "2"]}), json!({"lists": [1, 2]})),
        (json!({"pay": {"by": "card", "id": 7}}), json!({"pay": {"by": "card", "id": "7"}})),
        (json!({"pay": {"by": "cash", "id": 7}}), json!({"pay": {"by": "cash", "id": 7}})),
    ] {
        assert_eq!(gateway.call("quote", sent).data(), expected);
    }
    for sent in [json!({"either": 1.5}), json!({"size": 9}), json!({"code": true})] {
        gateway.call("quote", sent).fails(422, "invalid_arguments");
    }
}

#[test]
fn patterns_are_in_javascripts_dialect_in_arguments_keys_and_output() {
    let pattern = r"^[\w-.]+$";
    let properties = json!({
        "file": {"type": "string", "pattern": pattern},
        "counts": {"patternProperties": {pattern: {"type": "integer"}}, "additionalProperties": false},
        "names": {"propertyNames": {"pattern": pattern}},
        "search": {"type": "string", "format": "regex"},
    });
    let output = json!({"properties": {"note": {"pattern": "^{[^]*}$"}}});
    let keys = format!("parameters: {}\noutput: {output}", json!({"type": "object", "properties": properties}));
    let gateway = Site::new().echo("files", &keys).start();
    let sent = json!({"file": "a-b.c", "counts": {"a.b": "1"}, "names": {"a-b": 1}, "search": pattern, "note": "{\n}"});
    has!(gateway.call("files", sent).data(), {"counts": {"a.b": 1}});
    says!(gateway.call("files", json!({"file": "a/b"})).fails(422, "invalid_arguments"), pattern);
    gateway.call("files", json!({"counts": {"é": 1}})).fails(422, "invalid_arguments");
    says!(gateway.call("files", json!({"names": {"é": 1}})).fails(422, "invalid_arguments"), pattern);
    gateway.call("files", json!({"note": "a"})).fails(502, "invalid_output");
    for options in ["", "&strict=true"] {
        let tools = gateway.get(&format!("/tools?builtins=false{options}")).ok();
        let file = &tools["tools"][0]["function"]["parameters"]["properties"]["file"];
        has!(file, {"pattern": null});
        says!(file["description"], "w-.]+$");
    }
}
