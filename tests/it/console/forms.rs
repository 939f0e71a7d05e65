//! Forms keep what was typed, and "Try it" can send any value.

use super::reading::encoded;
use crate::support::*;

const TYPED: &str = "\"></textarea><b id=injected>&amp; 退款";

#[track_caller]
fn assert_kept(page: &Reply, fields: &[(&str, &str)]) {
    assert!(page.text.contains("role=\"alert\"") && !page.text.contains("<b id=injected>"), "{}", page.words());
    for (name, value) in fields {
        assert_eq!(page.field(name), *value, "{name}");
    }
}

#[test]
fn every_form_that_fails_keeps_what_was_typed() {
    let site = Site::new();
    site.echo("typed", "parameters: [{name: n, type: integer}, {name: memo}, {name: list, type: array}]");
    let gateway = site.python("ship", "", "os._exit(1)").echo("ask", "confirmation_required: true").closed().start();
    let call = format!("/ui/invocations/{}", gateway.run("ship").id());
    let approval = format!("/ui/approvals/{}", text(&gateway.run("ask")["error"]["details"]["approval_id"]));
    let long = TYPED.repeat(60);
    let posted: [(String, &[_]); 7] = [
        (format!("{call}/resolve"), &[("outcome", "applied"), ("note", TYPED), ("data", "{oops")]),
        (format!("{call}/feedback"), &[("rating", "bad"), ("expected_skill", TYPED)]),
        (approval, &[("note", &*long)]),
        ("/ui/skills/typed".into(), &[("arg.n", TYPED), ("arg.memo", "\n a\nb "), ("arg.list", "[1,")]),
        ("/ui/skills/typed".into(), &[("arg.n", "1"), ("arg.memo", TYPED), ("as.memo", "json")]),
        ("/ui/skills/typed".into(), &[("arg.memo", TYPED), ("as.memo", "empty")]),
        ("/ui/skills/ask".into(), &[("arguments", TYPED)]),
    ];
    for (action, fields) in &posted {
        assert_kept(&gateway.admin().submit(action, &[*fields, &[("choice", "deny")]].concat()), fields);
    }
    let searches: [(_, &[_]); 5] = [
        ("audit", &[("skill", TYPED), ("since", "soon"), ("status", "timeout"), ("outcome", "failed")]),
        ("audit", &[("argument", TYPED.split('=').next().unwrap()), ("caller", "ann"), ("cached", "true")]),
        ("feedback", &[("rating", "bad"), ("given_by", TYPED), ("since", "soon")]),
        ("routing", &[("query", TYPED), ("threshold", "high"), ("tags", "a, b")]),
        ("routing", &[("query", TYPED), ("expected_skill", "none such")]),
    ];
    for (page, fields) in searches {
        assert_kept(&gateway.get(&format!("/ui/{page}?{}", encoded(fields))), fields);
    }

    // These two have no page to come back to.
    says!(gateway.admin().submit("/ui/invocations/gone/feedback", &[("note", TYPED)]).words(), "Not found", TYPED);
    let signed_out = gateway.without("authorization").post_raw(&format!("{call}/feedback"), "note=x");
    assert_eq!(signed_out.status, 401);
    says!(signed_out.words(), "reload this one to send the form again");
}

#[test]
fn the_form_sends_combined_schemas_lines_null_and_the_empty_string_as_typed() {
    let site = Site::new();
    let schema = "
        parameters:
          $defs: {code: {type: string}}
          properties:
            memo: {type: string}
            zip: {anyOf: [{type: string}, {type: 'null'}], default: none}
            either: {anyOf: [{type: string}, {type: integer}]}
            list: {anyOf: [{type: array, items: {type: integer}}, {type: 'null'}], default: [0]}
            code: {allOf: [{$ref: '#/$defs/code'}]}
            size: {enum: ['1', 1, '', null, big], default: big}
          allOf: [{properties: {count: {type: integer}}}]
          anyOf: [{properties: {email: {type: string}}}, {properties: {phone: {type: string}}}]";
    let gateway = site.echo("echo", schema).closed().start();
    let cases: [(&[_], _); 10] = [
        (&[("arg.memo", " one\r\n\r\ntwo\r\n")], json!({"memo": " one\n\ntwo\n"})),
        (
            &[("arg.memo", "null"), ("arg.zip", "00501"), ("arg.code", "12")],
            json!({"memo": "null", "zip": "00501", "code": "12"}),
        ),
        (
            &[("as.memo", "empty"), ("as.zip", "null"), ("as.list", "null")],
            json!({"memo": "", "zip": null, "list": null}),
        ),
        (&[("arg.memo", r#""a\r\tb""#), ("as.memo", "json")], json!({"memo": "a\r\tb"})),
        (&[("arg.either", "12"), ("arg.list", "[1,\r\n 2]")], json!({"either": 12, "list": [1, 2]})),
        (&[("arg.either", "12"), ("as.either", "text")], json!({"either": "12"})),
        (&[("arg.size", "\"1\"")], json!({"size": "1"})),
        (&[("arg.size", "1")], json!({"size": 1})),
        (&[("as.size", "empty"), ("arg.memo", "")], json!({"size": ""})),
        (&[("arg.count", "3"), ("arg.phone", "5550100")], json!({"count": 3, "phone": "5550100"})),
    ];
    for (fields, expected) in cases {
        let page = gateway.admin().submit("/ui/skills/echo", fields);
        let record = &gateway.audit("limit=1")[0];
        assert_eq!(record["arguments"], expected, "{}", page.words());
        // A control that is missing from the page could not have been filled in.
        fields.iter().for_each(|(name, value)| assert_eq!(page.field(name), value.replace("\r\n", "\n")));
        expected.as_object().unwrap().iter().for_each(|(name, it)| assert_eq!(record["result"].get(name), Some(it)));
    }
}
