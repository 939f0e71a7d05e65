//! What refusals, replays and cache hits add to the database.

use crate::support::*;

const TEXT: &str = "return {'text': 'x' * 100_000, 'pin': params.get('pin')}";

fn longest_arguments(site: &Site) -> usize {
    let lengths = site.sql("SELECT CAST(length(CAST(arguments AS text)) AS text) FROM invocations WHERE NOT executed");
    lengths.iter().map(|length| length.parse().unwrap()).max().unwrap()
}

#[test]
fn a_call_that_does_not_run_keeps_only_the_short_fields_of_long_arguments() {
    let site = Site::new();
    let schema =
        "parameters: {type: object, properties: {order: {type: integer}, pin: {type: string, x-sensitive: true}}}";
    let gateway = site.echo("echo", schema).closed().start();
    let pin = "a-sensitive-value-".repeat(30);
    let arguments = |order: Value| json!({"text": format!("{pin}{}", "x".repeat(500_000)), "order": order, "pin": pin});

    let forbidden = gateway.caller("auditor", "--role auditor").call("echo", arguments(81.into()));
    forbidden.fails(403, "forbidden");
    gateway.call("echo", arguments("many".into())).fails(422, "invalid_arguments");
    gateway.call("nothing", Value::from_iter((0..50_000).map(|n| (format!("k{n}"), n)))).fails(404, "unknown_skill");
    let record = gateway.record(&forbidden);
    has!(record, {"arguments_are_cut": true, "arguments": {"order": 81, "pin": "***"}});
    assert!(!record.to_string().contains("a-sensitive"), "{record}");
    says!(record["arguments"]["text"], "(string of 500", "bytes)");
    assert_eq!(each(&gateway.audit("arg.order=81"), "/id"), json!([forbidden.id()]));
    says!(gateway.post(&format!("/invocations/{}/replay", forbidden.id()), Value::Null)["error"], "cannot be replayed");

    let long = json!({"text": "x".repeat(500_000)});
    let ran = gateway.key("k").call("echo", long.clone());
    assert_eq!(gateway.key("k").call("echo", long.clone()).data(), long);
    has!(gateway.record(&ran), {"arguments": long, "arguments_are_cut": null});
    assert!(longest_arguments(&site) < 16 * 1024);
}

#[test]
fn cache_hits_name_the_stored_result_and_each_can_be_read_and_replayed() {
    let site = Site::new();
    let schema = "parameters: [{name: pin, type: string, sensitive: true}]";
    let gateway = site.python("text", &format!("readonly: true\ncache: 10m\n{schema}"), TEXT).start();
    let call = |gateway: &Gateway, key: usize| gateway.key(&key.to_string()).call("text", json!({"pin": "secret-pin"}));
    let replies = together(6, |key| call(&gateway, key));
    assert_eq!(site.sql("SELECT invocation_id FROM attachments").len(), 1);

    let (gateway, stored) = (gateway.restart(), json!({"text": "x".repeat(100_000), "pin": "***"}));
    for (key, reply) in replies.iter().enumerate() {
        has!(reply.data(), {"pin": "secret-pin"});
        assert_eq!(gateway.get(&format!("/invocations/{}/result", reply.id())).data(), stored);
        assert_eq!(call(&gateway, key).data(), stored);
    }
    let replay = gateway.audit("limit=1")[0]["id"].take();
    assert_eq!(gateway.get(&format!("/invocations/{}/result", text(&replay))).data(), stored);
}

#[test]
fn long_extra_fields_and_errors_are_stored_once_and_every_call_gets_them_whole() {
    let site = Site::new();
    site.set(json!({"limits": {"result": "200 KiB"}}));
    let code = "return {'success': params['ok'], 'error': 'No.', 'data': 1, 'page': 2, 'trace': 'x' * 150_000}";
    let gateway = site
        .python("read", "readonly: true\ncache: 10m", code)
        .python("other", "readonly: true", code)
        .python("write", "readonly: false", code)
        .start();
    let (ok, whole) = (json!({"ok": true}), json!({"page": 2, "trace": "x".repeat(150_000)}));
    let replies = ["first", "hit", "hit"].map(|key| gateway.key(key).call("read", ok.clone()));
    replies.iter().for_each(|reply| has!(reply, {"meta": {"extra": whole}}));
    has!(gateway.record(&replies[1]), {"extra_is_cut": true, "extra": {"page": 2}});
    for _ in 0..3 {
        let failed = gateway.key("failed").call("write", json!({"ok": false}));
        has!(failed, {"error": {"details": {"extra": whole}}});
    }
    has!(gateway.audit("limit=1"), [{"error": {"details": {"output_is_cut": true}}}]);
    let long = "SELECT skill FROM invocations WHERE length(CAST(coalesce(extra, error) AS text)) > 16000 ORDER BY id";
    assert_eq!(site.sql(long), ["read", "write"]);

    // The turn has room for one of its results, so the other is read from its record. The second turn is a replay.
    for _ in 0..2 {
        let turn =
            gateway.key("turn").turn(&[("other", ok.clone()), ("nothing", json!({})), ("read", ok.clone())]).ok();
        has!(turn["results"], [{"meta": {"extra": whole}}, {}, {"meta": {"cached": true, "extra": whole}}]);
    }
}

#[test]
fn retention_spares_a_result_while_a_hit_that_names_it_can_be_replayed() {
    let site = Site::new();
    let gateway =
        site.python("text", "readonly: true\ncache: 10m", TEXT).python("other", "readonly: true", TEXT).start();
    gateway.run("text").data();
    let hit = gateway.key("k").run("text");
    has!(hit, {"meta": {"cached": true}});
    let other = gateway.run("other");

    site.set(json!({"retention": {"results": "1ms", "records": "1ms", "interval": "20ms"}}));
    let gateway = gateway.restart();
    eventually("the other record is deleted", || gateway.get(&format!("/invocations/{}", other.id())).status == 404);
    assert_eq!(gateway.key("k").run("text").data(), hit.data());

    site.sql("DELETE FROM idempotency_keys");
    eventually("the result goes with the hit", || site.sql("SELECT name FROM attachments").is_empty());
}
