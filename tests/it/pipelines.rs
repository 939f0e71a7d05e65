//! Pipelines: their steps, their checks at load, and their failures.

use crate::support::*;

fn site() -> Site {
    let site = Site::new();
    site.echo("echo", "").python(
        "pay",
        "readonly: false",
        "effect(params.get('n', context.idempotency_key)); return params",
    );
    site.python("fail", "readonly: true", "return {'success': False, 'error': 'No such order.', 'code': 'absent'}");
    site
}

/// The forwarded keys of the calls of `pay` that these steps made, which it reports as its effects.
fn keys_of(gateway: &Gateway, steps: &[&str]) -> Vec<String> {
    let records = gateway.audit("skill=pay&executed=true");
    let of_step = |step| items(&records).iter().find(|record| record["reason"] == format!("step {step}")).unwrap();
    steps.iter().map(|step| text(&of_step(step)["forwarded_key"]).into()).collect()
}

#[test]
fn steps_pass_typed_values_and_each_has_a_record() {
    let site = site();
    let keys = r#"
        parameters: [{name: ids, type: array}, {name: text, type: string}, {name: note, type: string}]
        pipeline:
          - {skill_id: echo, output_alias: first}
          - {skill_id: fail, when: params.note, output_alias: skipped}
          - skill_id: echo
            when: first.data.ids | length > 0
            for_each: "{{ first.data.ids }}"
            output_alias: each
            input_template: {id: "{{ item }}", label: "{{ index }}: {{ input.text }}", note: "{{ params.note }}"}
        returns: {each: "{{ each.data }}", skipped: ["{{ skipped.success }}", "{{ skipped.data }}"]}"#;
    site.manifest("flow", keys);
    let gateway = site.start();
    has!(gateway.skill("flow"), {"status": "ready", "kind": "read", "diagnostics": []});
    let reply = gateway.call("flow", parse(r#"{"ids": [12345678901234567890123, [true]], "text": "{{ 6 * 7 }}"}"#));
    let each_item =
        r#"[{"id": 12345678901234567890123, "label": "0: {{ 6 * 7 }}"}, {"id": [true], "label": "1: {{ 6 * 7 }}"}]"#;
    assert_eq!(reply.data(), json!({"each": parse(each_item), "skipped": [true, null]}));
    has!(each(&gateway.audit(&format!("parent_id={}", reply.id())), "/reason"), ["step 3[1]", "step 3[0]", "step 1"]);
}

#[test]
fn independent_reads_run_at_once_and_writes_in_order() {
    let site = site();
    site.python("meet", "readonly: true", "effect('met'); gate(); return 1");
    let keys = r#"
        pipeline:
          - {skill_id: meet}
          - {skill_id: meet, for_each: [1, 2]}
          - {skill_id: pay, for_each: [3, 2, 1], input_template: {n: "{{ item }}"}}
          - {skill_id: pay}"#;
    site.manifest("flow", keys);
    let gateway = site.start();
    gateway.run("flow").fails(400, "idempotency_key_required");
    let id = gateway.key("k").start("flow", json!({}));
    assert_eq!(site.await_effects(3), ["met"; 3]);
    site.open_gate();
    has!(gateway.ended(&id), {"status": "success"});
    has!(gateway.key("k").run("flow"), {"success": true, "meta": {"replayed": true}});
    assert_eq!(site.effects()[3..], ["3", "2", "1", &keys_of(&gateway, &["4"])[0]]);
}

#[test]
fn a_failed_step_ends_in_its_error_branch_or_names_the_writes() {
    let site = site();
    let branch =
        r#"[{skill_id: echo, input_template: {why: "{{ error.details.skill_code }}", ok: "{{ a.success }}"}}]"#;
    site.manifest(
        "saved",
        &format!("pipeline: [{{skill_id: fail, output_alias: a, error_branch: {branch}}}, {{skill_id: fail}}]"),
    );
    site.manifest("inner", "pipeline: [{skill_id: pay}]");
    site.manifest("half", "pipeline: [{skill_id: inner}, {skill_id: fail}, {skill_id: pay}]");
    site.manifest("early", "pipeline: [{skill_id: fail}, {skill_id: pay}]");
    let gateway = site.start();
    assert_eq!(gateway.run("saved").data(), json!({"why": "absent", "ok": false}));

    let reply = gateway.key("k").run("half");
    says!(
        reply.fails(200, "skill_error"),
        "Step 2 (`fail`)",
        "No such order.",
        "1 write, by `pay`",
        "Do not call `half` again"
    );
    has!(reply["error"], {"retryable": false, "details": {"step": {"number": "2"}, "writes": [{"skill": "pay"}]}});
    has!(gateway.key("k").run("half")["meta"], {"replayed": true});
    assert_eq!(site.effects(), keys_of(&gateway, &["1"]));

    // With no write started, the key is free for another try.
    has!(gateway.key("e").run("early")["error"], {"details": {"writes": []}});
    site.code("fail", "return 1");
    gateway.reload();
    gateway.key("e").run("early").data();
}

#[test]
fn doubt_skips_the_error_branch_and_keeps_the_key() {
    let site = site();
    site.python("crash", "readonly: false", "os._exit(1)");
    site.manifest("flow", "pipeline: [{skill_id: pay}, {skill_id: crash, error_branch: [{skill_id: pay}]}]");
    let gateway = site.start();
    let reply = gateway.key("k").run("flow");
    has!(reply["error"], {"code": "skill_crashed", "retryable": false, "details": {"may_have_run": true, "invocation_id": reply.id()}});
    let resolve =
        |id: &str| gateway.post(&format!("/invocations/{id}/resolve"), json!({"outcome": "not_applied", "note": "n"}));
    resolve(text(&reply["error"]["details"]["step"]["invocation_id"])).ok();
    says!(resolve(reply.id()).fails(400, "invalid_request"), "has written");
    gateway.key("k").run("flow").fails(502, "skill_crashed");
    assert_eq!(site.effects().len(), 1);
}

#[test]
fn a_pipeline_that_lost_its_gateway_never_resumes() {
    let site = site();
    site.python("wait", "readonly: true", "effect('waits'); gate()").set(json!({"calls": {"lease": "2s"}}));
    site.manifest("flow", "pipeline: [{skill_id: pay}, {skill_id: wait}, {skill_id: pay}]");
    let gateway = site.start();
    let id = gateway.key("k").start("flow", json!({}));
    site.await_effects(2);
    drop(gateway);
    site.open_gate();
    let gateway = site.start();
    has!(gateway.ended(&id), {"status": "outcome_unknown"});
    gateway.key("k").run("flow").fails(409, "outcome_unknown");
    assert_eq!(site.effects().len(), 2);
}

#[test]
fn a_for_each_that_cannot_run_whole_runs_nothing() {
    let site = site();
    site.manifest("flow", r#"pipeline: [{skill_id: pay, for_each: params.all, input_template: {n: "{{ item.n }}"}}]"#);
    let gateway = site.set(json!({"limits": {"for_each": 2}})).start();
    let call = |all: Value| gateway.key("k").call("flow", json!({"all": all}));
    says!(call(json!("ab")).fails(200, "skill_error"), "Step 1", "needs a list");
    says!(call(json!([1, 2, 3])).fails(413, "too_large"), "limits.for_each");
    says!(call(json!([{"n": 1}, {}])).fails(200, "skill_error"), "item.n", "not defined");
    assert_eq!((call(json!([])).data(), site.effects().len()), (json!([]), 0));
}

#[test]
fn each_mistake_is_reported_with_its_step_and_line() {
    let site = site();
    site.echo("needy", "parameters: [{name: sku, type: string, required: true}]");
    site.manifest("other", "pipeline: [{skill_id: cycle}]");
    let mistakes = [
        ("unknown", "{skill_id: ecko}", "unknown-skill", "did you mean `echo`"),
        ("cycle", "{skill_id: other}", "pipeline-cycle", "→"),
        ("alias", "{skill_id: echo, when: frist.data}", "unknown-alias", "did you mean `first`"),
        ("envelope", "{skill_id: echo, when: first.skus}", "unknown-alias", "first.data.skus"),
        ("template", "{skill_id: echo, input_template: {a: '{{ 1 + }}'}}", "invalid-template", "syntax"),
        ("argument", "{skill_id: needy, input_template: {}}", "missing-argument", "`sku`"),
        ("extra", "{skill_id: needy, input_template: {sku: a, all: true}}", "unknown-argument", "`all`"),
        ("key", "{skill_id: pay, wen: 'false'}", "invalid-pipeline", "`wen`"),
        ("twice", "{skill_id: echo, output_alias: first}", "invalid-pipeline", "taken"),
        ("liar", "{skill_id: pay}\nreadonly: true", "read-calls-write", "readonly"),
    ];
    for (name, step, ..) in mistakes {
        site.manifest(name, &format!("pipeline:\n  - {{skill_id: echo, output_alias: first}}\n  - {step}"));
    }
    let gateway = site.start();
    for (name, _, rule, words) in mistakes {
        let skill = gateway.skill(name);
        has!(skill, {"status": "unavailable", "diagnostics": [{"rule": rule, "file": "skill.yaml", "line": 3}]});
        says!(skill["diagnostics"], "step 2", words);
    }
}

#[test]
fn a_pipeline_follows_its_steps_and_survives_a_bad_edit() {
    let site = site();
    site.manifest("inner", "pipeline: [{skill_id: late}]");
    site.manifest("outer", "pipeline: [{skill_id: inner}]");
    let gateway = site.start();
    gateway.run("outer").fails(503, "skill_unavailable");
    site.echo("late", "");
    has!(gateway.until("outer", "ready"), {"kind": "read"});
    site.python("late", "readonly: false", "return 1");
    eventually("it is a write", || gateway.skill("outer")["kind"] == "write");

    site.manifest("inner", "pipeline: [{skill_id: absent}]");
    gateway.until("inner", "stale");
    let gateway = gateway.restart();
    gateway.until("inner", "stale");
    assert_eq!(gateway.key("k").run("outer").data(), 1);
    fs::remove_dir_all(site.path("skills/late")).unwrap();
    gateway.until("outer", "unavailable");
}

#[test]
fn one_run_uses_one_catalog() {
    let site = site();
    site.python("wait", "", "effect(); gate()").python("last", "readonly: true", "return 'old'");
    site.manifest("flow", "pipeline: [{skill_id: wait}, {skill_id: last}]");
    let gateway = site.start();
    let id = gateway.start("flow", json!({}));
    site.await_effects(1);
    site.code("last", "return 'new'");
    gateway.reload();
    site.open_gate();
    assert_eq!([gateway.ended(&id)["result"].take(), gateway.run("flow").data()], ["old", "new"]);
}

#[test]
fn the_guards_of_its_steps_hold_for_a_pipeline() {
    let site = site();
    let pin = "parameters: [{name: pin, type: string, sensitive: true}]";
    site.python(
        "wire",
        &format!("readonly: false\nconfirmation_required: true\nrisk: high\n{pin}"),
        "effect(); return params",
    );
    site.manifest("flow", r#"pipeline: [{skill_id: echo}, {skill_id: wire, for_each: [1, 2], input_template: {pin: "{{ params['code'] }}"}}]"#);
    let gateway = site.start();
    let call = |client: &Client| client.key("k").call("flow", json!({"code": "73519"}));
    says!(call(&gateway.with("x-allow-skills", "flow, echo")).fails(403, "forbidden"), "wire");
    assert!(!gateway.with("x-allow-skills", "flow, echo").get("/tools").text.contains("flow"));
    let approve = || {
        let pending = call(&gateway);
        pending.fails(428, "confirmation_required");
        let path = format!("/approvals/{}/approve", text(&pending["error"]["details"]["approval_id"]));
        has!(gateway.post(&path, Value::Null).ok(), {"risk": "high", "arguments": {"code": "***"}});
    };
    approve();
    // An approval is for the steps as they were.
    site.code("wire", "effect('new'); return params");
    gateway.reload();
    approve();
    has!(call(&gateway).data(), [{"pin": "73519"}, {"pin": "73519"}]);
    assert_eq!(site.effects(), ["new", "new"]);
    has!(each(&gateway.audit("skill=wire"), "/approval/decided_by"), ["local", "local"]);
    assert!(!gateway.get("/audit").text.contains("\"73519\""));
}

#[test]
fn a_deadline_ends_reads_and_lets_writes_go_on() {
    let site = site();
    site.python("wait", "readonly: true", "gate()");
    site.manifest("reads", "pipeline: [{skill_id: wait}]");
    site.manifest("writes", "pipeline: [{skill_id: pay}, {skill_id: wait}, {skill_id: pay}]");
    site.manifest("bounded", "timeout: 300ms\npipeline: [{skill_id: wait}, {skill_id: pay}]");
    let gateway = site.start();
    gateway.post("/invoke", json!({"skill": "reads", "timeout_ms": 300})).fails(504, "timeout");
    has!(gateway.key("b").run("bounded")["error"], {"code": "timeout", "details": {"may_have_run": null}});
    let reply = gateway.key("k").post("/invoke", json!({"skill": "writes", "timeout_ms": 2000}));
    reply.fails(409, "in_progress");
    site.open_gate();
    has!(gateway.ended(reply.id()), {"status": "success"});
    assert_eq!(site.effects(), keys_of(&gateway, &["1", "3"]));
}

#[test]
fn no_error_branch_makes_up_for_a_write_that_is_running_or_was_made() {
    let site = site();
    site.python("refund", "parameters: [{name: id}]\nidempotency: {by: [id]}", "effect(); gate()");
    site.python("garble", "output: {type: object}", "effect(); return 1");
    for step in ["refund", "garble"] {
        site.manifest(
            &format!("try_{step}"),
            &format!("pipeline: [{{skill_id: {step}, error_branch: [{{skill_id: pay}}]}}]"),
        );
    }
    let gateway = site.set(json!({"calls": {"key_wait": "50ms"}})).start();
    gateway.start("refund", json!({"id": 1}));
    gateway.key("a").call("try_refund", json!({"id": 1})).fails(409, "in_progress");
    says!(gateway.key("b").run("try_garble").fails(502, "invalid_output"), "Already done");
    assert_eq!(site.await_effects(2), ["ran", "ran"]);
}

#[test]
fn only_a_declared_argument_may_be_absent() {
    let site = site();
    let parameters = "parameters: [{name: order, type: object, properties: {amount: {type: number}}}]";
    for (name, field) in [("right", "amount"), ("slip", "amuont")] {
        site.manifest(name, &format!("{parameters}\npipeline: [{{skill_id: echo, when: params.order.{field} > 0}}]"));
    }
    let gateway = site.start();
    assert_eq!(gateway.call("right", json!({"order": {}})).data(), Value::Null);
    says!(gateway.call("slip", json!({"order": {"amount": 1}})).fails(200, "skill_error"), "not defined");
}

#[test]
fn a_step_with_no_template_gets_only_the_arguments_that_it_declares() {
    let site = site();
    let steps = [
        ("short", "[{name: user}]", json!({"user": "ada"})),
        ("none", "[]", json!({})),
        ("open", "{type: object, properties: {sku: {}}}", json!({"sku": "A-1"})),
        ("closed", "{properties: {sku: {}}, additionalProperties: false}", json!({"sku": "A-1"})),
        (
            "union",
            "{anyOf: [{properties: {sku: {}}}, {patternProperties: {'^u': {}}}]}",
            json!({"user": "ada", "sku": "A-1"}),
        ),
        ("map", "{properties: {sku: {}}, additionalProperties: true}", json!({"user": "ada", "sku": "A-1", "n": 2})),
        ("unstated", "null", json!({"user": "ada", "sku": "A-1", "n": 2})),
    ];
    for (name, parameters, _) in &steps {
        site.echo(name, &format!("parameters: {parameters}"));
        site.manifest(
            &format!("to_{name}"),
            &format!("parameters: {{user: str, sku: str, n: int}}\npipeline: [{{skill_id: {name}}}]"),
        );
    }
    let gateway = site.start();
    for (name, _, expected) in steps {
        let reply = gateway.call(&format!("to_{name}"), json!({"user": "ada", "sku": "A-1", "n": 2}));
        assert_eq!(reply.data(), expected, "{name}");
    }
}
