//! Idempotency keys, and the order of writes.

use crate::support::*;

fn refunds(keys: &str) -> Gateway {
    Site::new().python("refund", &format!("readonly: false\n{keys}"), "effect(); return params").start()
}

#[test]
fn twelve_concurrent_calls_under_one_key_run_once() {
    let site = Site::new();
    site.python("refund", "readonly: false\nconcurrency: 12", "effect(); time.sleep(0.2); return os.getpid()");
    let gateway = site.set(json!({"calls": {"key_wait": "80s"}})).start();
    let replies = together(12, |_| gateway.key("k").run("refund"));
    assert_eq!(site.effects().len(), 1);
    assert!(replies.iter().all(|reply| reply.data() == replies[0].data()));
    assert_eq!(replies.iter().filter(|reply| reply.header("idempotent-replayed") == Some("true")).count(), 11);
    let first = &gateway.audit("executed=true")[0]["id"];
    assert_eq!(each(&gateway.audit("executed=false"), "/replay_of"), json!(vec![first; 11]));
}

#[test]
fn a_write_needs_a_key_from_the_header_the_body_or_an_argument() {
    let gateway = refunds("");
    says!(gateway.run("refund").fails(400, "idempotency_key_required"), "Idempotency-Key");
    gateway.key("k 1").call("refund", json!({"a": 1, "b": 2})).data();
    for repeat in [
        gateway.key("\"k 1\"").call("refund", json!({"b": 2, "a": 1})),
        gateway.post("/invoke", json!({"skill": "refund", "arguments": {"a": 1, "b": 2}, "idempotency_key": "k 1"})),
        gateway.call("refund", json!({"a": 1, "b": 2, "idempotency_key": "k 1"})),
    ] {
        has!(repeat, {"data": {"a": 1, "b": 2}, "meta": {"replayed": true}});
    }
    gateway.key(&"k".repeat(256)).run("refund").fails(400, "invalid_request");
    assert_eq!(gateway.site.effects().len(), 1);
}

#[test]
fn a_key_cannot_serve_other_arguments_or_another_skill() {
    let gateway = refunds("");
    gateway.site.echo("echo", "");
    gateway.reload();
    gateway.key("k").call("refund", json!({"order": 81})).data();
    gateway.key("k").call("refund", json!({"order": 82})).fails(422, "idempotency_key_reused");
    gateway.key("k").call("echo", json!({"order": 81})).fails(422, "idempotency_key_reused");
    assert_eq!(gateway.site.effects().len(), 1);
}

#[test]
fn a_result_outlives_its_skill_and_its_gateway() {
    let gateway = refunds("");
    let first = gateway.key("k").call("refund", json!({"z": "a\0b", "a": parse("18446744073709551617")}));
    fs::remove_dir_all(gateway.site.path("skills/refund")).unwrap();
    let gateway = gateway.restart();
    gateway.run("refund").fails(404, "unknown_skill");
    let again = gateway.key("k").call("refund", first.data());
    assert_eq!((again.data().to_string(), again.id()), (first.data().to_string(), first.id()));
}

#[test]
fn a_refusal_or_a_failed_read_leaves_its_key_free_and_a_failed_write_does_not() {
    let site = Site::new();
    let body = "effect(); return {'success': os.path.exists(OUT + '/gate')}";
    site.python("read", "readonly: true", body);
    let gateway = site.python("write", "readonly: false\nparameters: [{name: n, type: integer}]", body).start();
    gateway.key("w").call("write", json!({"n": "many"})).fails(422, "invalid_arguments");
    gateway.key("w").run("write").fails(200, "skill_error");
    gateway.key("r").run("read").fails(200, "skill_error");
    site.open_gate();
    has!(gateway.key("w").run("write"), {"success": false, "meta": {"replayed": true}});
    has!(gateway.key("r").run("read"), {"success": true, "meta": {"replayed": false}});
    has!(gateway.key("r").run("read"), {"success": true, "meta": {"replayed": true}});
    assert_eq!(site.effects().len(), 3);
}

#[test]
fn a_repeat_of_a_running_call_is_in_progress() {
    let site = Site::new();
    let gateway =
        site.python("refund", "readonly: false", "gate()").set(json!({"calls": {"key_wait": "50ms"}})).start();
    let id = gateway.key("k").start("refund", json!({}));
    let repeat = gateway.key("k").run("refund");
    repeat.fails(409, "in_progress");
    has!(repeat["error"], {"retryable": true, "details": {"invocation_id": id}});
}

#[test]
fn a_declared_key_argument_is_hidden_and_filled_in() {
    let gateway = refunds("parameters: [{name: idempotency_key, type: string, required: true}]");
    assert!(!gateway.get("/tools").text.contains("idempotency_key"));
    let reply = gateway.key("k").run("refund");
    assert_eq!(reply.data(), json!({"idempotency_key": text(&gateway.record(&reply)["forwarded_key"])}));
}

#[test]
fn keys_belong_to_a_caller_and_business_keys_to_a_project() {
    let site = Site::new();
    site.python("pay", "readonly: false", "effect('pay')").closed();
    let keys = "readonly: false\nidempotency: {by: [order]}\nparameters: [{name: order, type: integer}, {name: sum}]";
    let gateway = site.python("refund", keys, "effect(context['project'])").start();
    let callers = [("a", "shop"), ("b", "shop"), ("c", "bank")];
    let callers = callers.map(|(name, project)| gateway.caller(name, &format!("--role agent --project {project}")));
    for (caller, order) in callers.iter().zip([json!(81), json!("81"), json!(81)]) {
        caller.key("k").run("pay").data();
        caller.call("refund", json!({"order": order})).data();
    }
    assert_eq!(site.effects(), ["pay", "shop", "pay", "pay", "bank"]);
    let other_sum = callers[0].key("new").call("refund", json!({"order": 81, "sum": "5"}));
    says!(other_sum.fails(422, "idempotency_key_reused"), "`order`");
    says!(callers[0].run("refund").fails(422, "invalid_arguments"), "`order`");
}

#[test]
fn writes_run_one_at_a_time_unless_they_state_a_concurrency() {
    let site = Site::new();
    site.python("serial", "readonly: false", "effect('in'); time.sleep(0.03); effect('out')");
    let meet = "
        open(f\"{OUT}/{params['n']}\", 'w').close()
        for other in range(3): gate(other)";
    let gateway = site.python("wide", "readonly: false\nconcurrency: 3", meet).start();
    together(5, |n| gateway.key(&format!("s{n}")).run("serial").data());
    assert_eq!(site.effects(), ["in", "out"].repeat(5));
    together(3, |n| gateway.key(&format!("w{n}")).call("wide", json!({"n": n})).data());
}

#[test]
fn a_changed_fingerprint_key_cannot_make_the_gateway_forget_its_keys() {
    let site = Site::new();
    site.set(json!({"fingerprint_key": "first"})).start().stop();
    says!(site.set(json!({"fingerprint_key": "second"})).cli(&["serve"]).unwrap_err(), "set the original");
}

#[test]
fn a_sent_key_binds_beside_a_business_key_which_a_retryable_failure_frees() {
    let site = Site::new();
    let keys = "readonly: false\nidempotency: {by: [order]}\nparameters: [{name: order, type: [integer, string]}]";
    let body = "effect(); return {'success': os.path.exists(OUT + '/gate'), 'retryable': True}";
    let gateway = site.python("refund", keys, body).start();
    let refund = |key, order: Value| gateway.key(key).call("refund", json!({"order": order}));
    has!(refund("a", 81.into())["error"], {"details": {"retry_under_new_key": true}});
    site.open_gate();
    has!(refund("a", 81.into()), {"success": false, "meta": {"replayed": true}});
    has!(refund("b", 81.into()), {"success": true, "meta": {"replayed": false}});
    refund("b", 82.into()).fails(422, "idempotency_key_reused");
    refund("c", "81".into()).fails(422, "idempotency_key_reused");
    fs::remove_dir_all(site.path("skills/refund")).unwrap();
    gateway.reload();
    has!(refund("b", 81.into()), {"success": true, "meta": {"replayed": true}});
    assert_eq!(site.effects().len(), 2);
}

#[test]
fn a_key_replays_only_for_the_project_and_end_user_of_its_first_call() {
    let site = Site::new();
    let gateway = site.python("pay", "readonly: false", "effect(); return 'private'").closed().start();
    let backend = gateway.caller("backend", "--role agent --project shop");
    let ada = backend.with("x-on-behalf-of", "ada");
    let turn = [("pay", json!({})), ("pay", json!({}))];
    ada.key("call").run("pay").data();
    ada.key("turn").turn(&turn).ok();
    let is_refused = |other: Client| {
        for reply in [other.key("call").run("pay"), other.key("turn").turn(&turn)] {
            reply.fails(422, "idempotency_key_reused");
            assert!(!reply.text.contains("private") && reply["error"]["details"] == json!({}), "{}", reply.text);
        }
    };
    is_refused(backend.with("x-on-behalf-of", "bob"));
    is_refused(backend.clone());
    has!(ada.key("call").run("pay"), {"data": "private", "meta": {"replayed": true}});
    site.cli(&["keys", "revoke", "backend"]).unwrap();
    is_refused(gateway.caller("backend", "--role agent --project bank").with("x-on-behalf-of", "ada"));
    assert_eq!(site.effects().len(), 3);
}

#[test]
fn a_business_key_lasts_for_good_once_its_write_has_taken_effect() {
    let site = Site::new();
    let keys = "readonly: false\nidempotency: {by: [order]}\nparameters: [{name: order}]\noutput: {type: object}";
    let body =
        "effect(params['order']); return {'paid': {}, 'garbled': 1, 'failed': {'success': False}}[params['order']]";
    site.set(json!({"retention": {"keys": "100ms", "interval": "20ms"}}));
    let gateway = site.python("refund", keys, body).start();
    let refund = |client: &Client, order| client.call("refund", json!({"order": order}));
    ["paid", "garbled", "failed"].into_iter().for_each(|order| drop(refund(&gateway, order)));
    eventually("the key of the failure has expired", || refund(&gateway, "failed")["meta"]["replayed"] == false);
    for order in ["paid", "garbled"] {
        has!(refund(&gateway, order), {"meta": {"replayed": true}});
    }

    site.set(json!({"retention": {"records": "1ms"}}));
    let gateway = gateway.restart();
    eventually("the records are deleted", || items(&gateway.audit("")).is_empty());
    refund(&gateway, "paid").fails(409, "repeated_call");
    assert_eq!(site.effects(), ["paid", "garbled", "failed", "failed"]);

    site.manifest("refund", &keys.replace("[order]}", "[order], for: 1ms}"));
    gateway.reload();
    has!(refund(&gateway, "paid"), {"success": true, "meta": {"replayed": false}});
}
