//! Results that are too large for a model.

use crate::support::*;

const ROWS: &str = "return {'rows': [{'id': n, 'name': '测' * 20} for n in range(params['n'])]}";

#[test]
fn a_model_gets_a_digest_and_pages_through_the_whole() {
    let gateway = Site::new().python("rows", "readonly: true", ROWS).start();
    let turn = gateway.turn(&[("rows", json!({"n": 3000}))]).ok();
    let (digest, whole) = (text(&turn["messages"][0]["content"]), &turn["results"][0]);
    let id = text(&whole["meta"]["invocation_id"]);
    assert!(digest.chars().count() <= 500, "{digest}");
    says!(digest, "3000", "rows", id, "skillgate_read_result");

    let gateway = gateway.restart();
    let (mut rows, mut offset) = (Vec::new(), json!(0));
    while !offset.is_null() {
        let read = ("skillgate_read_result", json!({"invocation_id": id, "pointer": "/rows", "offset": offset}));
        let shown = gateway.turn(&[read]).ok()["messages"][0]["content"].take();
        assert!(text(&shown).chars().count() <= 20_000);
        let page = parse(text(&shown));
        rows.extend_from_slice(items(&page["value"]));
        offset = page["next_offset"].clone();
    }
    assert_eq!(json!({"rows": rows}), whole["data"]);
    assert_eq!(gateway.get(&format!("/invocations/{id}/result")).data(), whole["data"]);
    let wrong = gateway.call("skillgate_read_result", json!({"invocation_id": id, "pointer": "/row"}));
    says!(wrong["error"]["message"], "rows");
}

#[test]
fn a_skill_can_set_its_own_limit_and_a_single_call_gets_everything() {
    let gateway = Site::new().python("rows", "readonly: true\nresult_chars: 600", ROWS).start();
    says!(gateway.turn(&[("rows", json!({"n": 30}))])["messages"], "skillgate_read_result");
    assert_eq!(items(&gateway.call("rows", json!({"n": 30})).data()["rows"]).len(), 30);
}

#[test]
fn only_its_caller_can_page_through_a_result() {
    let gateway = Site::new().python("rows", "readonly: true", ROWS).closed().start();
    let [own, other] = ["own", "other"].map(|name| gateway.caller(name, "--role agent"));
    let arguments = json!({"invocation_id": own.call("rows", json!({"n": 3000})).id()});
    own.call("skillgate_read_result", arguments.clone()).data();
    other.call("skillgate_read_result", arguments).fails(404, "not_found");
}

#[test]
fn a_writes_large_result_stays_as_long_as_its_record() {
    let site = Site::new();
    site.set(json!({"retention": {"results": "1ms", "keys": "1ms", "interval": "20ms"}}));
    let gateway = site.python("read", "readonly: true", ROWS).python("write", "readonly: false", ROWS).start();
    let [written, read] = ["write", "read"].map(|skill| gateway.key(skill).call(skill, json!({"n": 3000})));
    let result = |reply: &Reply| gateway.get(&format!("/invocations/{}/result", reply.id()));
    eventually("the read's result is deleted", || result(&read).status == 404);
    assert_eq!(result(&written).data(), written.data());

    let _gateway = site.set(json!({"retention": {"records": "1ms"}})).start();
    eventually("it goes with its record", || site.sql("SELECT name FROM attachments").is_empty());
}
