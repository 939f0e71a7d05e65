//! Turns: a model's whole reply in, tool results out.

use crate::support::*;

fn codes(turn: &Reply) -> Value {
    each(&turn["results"], "/error/code")
}

#[test]
fn each_provider_gets_its_own_messages() {
    let gateway = Site::new().echo("echo", "").python("fail", "readonly: true", "raise ValueError('no')").start();
    let (arguments, shown) = (json!({"q": "库存"}), r#"{"q":"库存"}"#);
    let error = json!({"error": {"code": "skill_error", "message": "no", "retryable": false}});
    let check = |provider: &str, output: Value, expected: Value| {
        let turn = gateway.post(&format!("/invoke?provider={provider}"), output).ok();
        assert_eq!(turn["messages"], expected, "{provider}");
        has!(turn, {"results": [{"data": arguments}, {"success": false}], "pending_approvals": []});
    };
    check(
        "openai",
        json!({"choices": [{"message": turn_of(&[("echo", arguments.clone()), ("fail", json!({}))])}]}),
        json!([
            {"role": "tool", "tool_call_id": "call_0", "content": shown},
            {"role": "tool", "tool_call_id": "call_1", "content": error.to_string()},
        ]),
    );
    check(
        "openai-responses",
        json!({"output": [
            {"type": "reasoning"},
            {"type": "function_call", "id": "fc_1", "call_id": "a", "name": "echo", "arguments": shown},
            {"type": "function_call", "id": "fc_2", "call_id": "b", "name": "fail", "arguments": ""},
        ]}),
        json!([
            {"type": "function_call_output", "call_id": "a", "output": shown},
            {"type": "function_call_output", "call_id": "b", "output": error.to_string()},
        ]),
    );
    check(
        "anthropic",
        json!({"role": "assistant", "content": [
            {"type": "text", "text": "One moment."},
            {"type": "tool_use", "id": "a", "name": "echo", "input": arguments},
            {"type": "tool_use", "id": "b", "name": "fail", "input": {}},
        ]}),
        json!([{"role": "user", "content": [
            {"type": "tool_result", "tool_use_id": "a", "content": shown},
            {"type": "tool_result", "tool_use_id": "b", "content": error.to_string(), "is_error": true},
        ]}]),
    );
    check(
        "gemini",
        json!({"candidates": [{"content": {"role": "model", "parts": [
            {"functionCall": {"id": "a", "name": "echo", "args": arguments}},
            {"function_call": {"id": null, "name": "fail"}, "text": null},
        ]}}]}),
        json!([{"role": "user", "parts": [
            {"functionResponse": {"id": "a", "name": "echo", "response": {"output": arguments}}},
            {"functionResponse": {"name": "fail", "response": error}},
        ]}]),
    );
    check(
        "gemini-interactions",
        json!({"status": "requires_action", "steps": [
            {"type": "thought", "signature": "c2ln"},
            {"type": "function_call", "id": "a", "name": "echo", "arguments": arguments},
            {"type": "function_call", "id": "b", "name": "fail", "arguments": {}},
        ]}),
        json!([
            {"type": "function_result", "call_id": "a", "name": "echo", "result": shown},
            {"type": "function_result", "call_id": "b", "name": "fail", "result": error.to_string(), "is_error": true},
        ]),
    );
    check(
        "bedrock",
        json!({"output": {"message": {"role": "assistant", "content": [
            {"toolUse": {"toolUseId": "a", "name": "echo", "input": arguments}},
            {"toolUse": {"toolUseId": "b", "name": "fail", "input": {}}},
        ]}}}),
        json!([{"role": "user", "content": [
            {"toolResult": {"toolUseId": "a", "content": [{"json": arguments}]}},
            {"toolResult": {"toolUseId": "b", "content": [{"text": error.to_string()}], "status": "error"}},
        ]}]),
    );
    let mcp = gateway.post("/invoke?provider=mcp", json!([{"name": "echo", "arguments": arguments}, {"name": "fail"}]));
    has!(mcp["messages"], [{"structuredContent": arguments, "isError": false}, {"isError": true}]);
}

#[test]
fn every_call_gets_a_result_whatever_is_wrong_with_it() {
    let gateway = Site::new().echo("echo", "").start();
    let call =
        |id: Value, name: &str, arguments: Value| json!({"id": id, "function": {"name": name, "arguments": arguments}});
    let calls = json!([
        call("x".into(), "echo", r#"{"n": 1}"#.into()),
        call("x".into(), "echo", json!({"n": 2})),
        call(Value::Null, "ecoh", "{}".into()),
        call("y".into(), "echo", r#"{"ids": [1, 2"#.into()),
        call("z".into(), "echo", "{}".into()),
    ]);
    let cut_off = json!({"choices": [{"finish_reason": "length", "message": {"tool_calls": calls}}]});
    let turn = gateway.post("/invoke?provider=openai", cut_off);
    has!(codes(&turn), [null, null, "unknown_skill", "invalid_arguments", "invalid_arguments"]);
    has!(each(&turn["messages"], "/tool_call_id"), ["x", "x", "call_2", "y", "z"]);
    assert_eq!(turn["messages"][1]["content"], r#"{"n":2}"#);
    says!(turn["messages"][2]["content"], "Did you mean `echo`?");
    assert_eq!(items(&gateway.audit("")).len(), 5);
}

#[test]
fn a_body_that_is_no_turn_is_refused_whole() {
    let gateway = Site::new().echo("echo", "").start();
    let post = |provider: &str, body| gateway.post(&format!("/invoke?provider={provider}"), body);
    has!(post("openai", json!({"role": "assistant", "content": "Hello"})), {"messages": [], "results": []});
    says!(post("gemini", turn_of(&[("echo", json!({}))])).fails(400, "invalid_request"), "provider=openai");
    let step = json!({"type": "function_call", "id": "a", "name": "echo", "arguments": {}});
    let item = json!({"type": "function_call", "id": "fc", "call_id": "a", "name": "echo", "arguments": "{}"});
    for body in [json!([step]), json!({"status": "requires_action", "steps": [step]})] {
        says!(post("openai-responses", body).fails(400, "invalid_request"), "provider=gemini-interactions");
    }
    for body in [json!([item]), json!({"status": "completed", "output": [item]})] {
        says!(post("gemini-interactions", body).fails(400, "invalid_request"), "provider=openai-responses");
    }
    post("gemini-interactions", json!({"status": "requires_action", "outputs": [step]})).fails(400, "invalid_request");
    post("openai", json!({"skill": "echo"})).fails(400, "invalid_request");
    says!(gateway.turn(&vec![("echo", json!({})); 129]).fails(413, "too_large"), "limits.turn_calls");
}

#[test]
fn an_interaction_that_has_its_history_runs_only_the_calls_that_are_open() {
    let gateway = Site::new().python("pay", "", "effect(params['n'])").start();
    let call = |n: u32| json!({"type": "function_call", "id": n.to_string(), "name": "pay", "arguments": {"n": n}});
    let steps = json!([{"type": "user_input"}, call(1), {"type": "function_result", "call_id": "1"}, call(2)]);
    let turn =
        gateway.post("/invoke?provider=gemini-interactions", json!({"status": "requires_action", "steps": steps}));
    has!(turn["messages"], [{"call_id": "2"}]);
    let half_answered =
        json!({"status": "requires_action", "steps": [call(3), call(4), {"type": "function_result", "call_id": "3"}]});
    says!(
        gateway.post("/invoke?provider=gemini-interactions", half_answered).fails(400, "invalid_request"),
        "only some"
    );
    assert_eq!(gateway.site.effects(), ["2"]);
}

#[test]
fn a_call_in_a_namespace_or_a_toolset_reaches_its_own_skill_and_its_result_names_the_group() {
    let site = Site::new();
    site.echo("find", "").echo("crm", "name: crm:find").echo("open", "").echo("zoom", "name: browser:zoom");
    let gateway = site.echo("merge", "name: crm:merge").start();
    let call = |namespace, name| json!({"type": "function_call", "call_id": "a", "namespace": namespace, "name": name});
    let calls = json!([call("crm", "find"), call("crm", "merge"), call("crm", "crm__find"), call("find", "find")]);
    let turn = gateway.post("/invoke?provider=openai-responses", calls);
    has!(each(&turn["results"], "/meta/skill"), ["find", "crm:merge", "crm:find", "find"]);
    has!(turn["messages"][0], {"namespace": "crm", "name": "find", "output": "{}"});
    // A skill that the caller may not use counts for nothing.
    let narrowed = gateway.with("x-allow-skills", "crm:find");
    let turn = narrowed.post("/invoke?provider=openai-responses", json!([call("crm", "find"), call("crm", "merge")]));
    has!(turn["results"], [{"meta": {"skill": "crm:find"}}, {"error": {"code": "unknown_skill"}}]);

    let call = |toolset: Value, name| json!({"type": "tool_use", "id": "a", "toolset_name": toolset, "name": name});
    let calls = json!([call("browser".into(), "zoom"), call("browser".into(), "open"), call(Value::Null, "open")]);
    let turn = gateway.post("/invoke?provider=anthropic", calls);
    has!(codes(&turn), [null, "unknown_skill", null]);
    has!(each(&turn["messages"][0]["content"], "/toolset_name"), ["browser", "browser", null]);
    assert_eq!(items(&gateway.audit("skill=open")).len(), 1);
}

#[test]
fn a_models_program_gets_whole_results_while_there_is_room_and_its_caller_back() {
    let gateway = Site::new().python("rows", "readonly: true", "return ['x' * 1000] * params['n']").start();
    let (program, direct) = (json!({"type": "program", "caller_id": "p"}), json!({"type": "direct"}));
    let call = |caller: &Value, n: u32| json!({"type": "function_call", "call_id": "a", "name": "rows", "arguments": {"n": n}, "caller": caller});
    let calls = json!([call(&direct, 100), call(&program, 3000), call(&program, 3000), call(&program, 100)]);
    let messages = gateway.post("/invoke?provider=openai-responses", calls).ok()["messages"].take();
    assert_eq!(each(&messages, "/caller"), json!([null, program, program, program]));
    let rows =
        |message: &Value| serde_json::from_str::<Vec<String>>(text(&message["output"])).ok().map(|rows| rows.len());
    assert_eq!(Vec::from_iter(items(&messages).iter().map(rows)), [None, Some(3000), None, Some(100)]);
}

#[test]
fn reads_run_together_and_writes_in_order() {
    let site = Site::new();
    let meet = "
        open(f\"{OUT}/{params['me']}\", 'w').close()
        gate(params['other']); time.sleep(0.05); effect('read')";
    site.python("read", "readonly: true", meet).python("write", "", "time.sleep(0.05); effect(params['n'])");
    let read = |me, other| ("read", json!({"me": me, "other": other}));
    let calls =
        [read("a", "b"), read("b", "a"), ("write", json!({"n": 1})), ("write", json!({"n": 2})), read("c", "c")];
    has!(codes(&site.start().turn(&calls)), [null, null, null, null, null]);
    assert_eq!(site.effects(), ["read", "read", "1", "2", "read"]);
}

#[test]
fn one_key_binds_the_whole_turn() {
    let site = Site::new();
    let gateway = site
        .python("pay", "readonly: false", "effect(params['n'])")
        .python("read", "readonly: true", "effect()")
        .start();
    let pay = |n: u32| ("pay", json!({"n": n, "idempotency_key": "from the model"}));
    has!(gateway.turn(&[("read", json!({})), pay(1)]), {"error": {"code": "idempotency_key_required"}, "meta": {"skill": "pay"}});
    assert!(site.effects().is_empty());

    let first = gateway.key("k").turn(&[pay(1), pay(1)]);
    let renumbered = turn_of(&[pay(1), pay(1)]).to_string().replace("call_", "other_");
    let again = gateway.key("k").post_raw("/invoke?provider=openai", renumbered);
    assert_eq!((first.header("idempotent-replayed"), again.header("idempotent-replayed")), (None, Some("true")));
    has!(each(&again["messages"], "/tool_call_id"), ["other_0", "other_1"]);
    gateway.key("k").turn(&[pay(1)]).fails(422, "idempotency_key_reused");
    gateway.key("k").turn(&[pay(1), pay(2)]).fails(422, "idempotency_key_reused");
    // The same call ids in a later turn are no repeat.
    gateway.key("next").turn(&[pay(1)]).ok();
    assert_eq!(site.effects(), ["1", "1", "1"]);
}

#[test]
fn writes_after_an_unsettled_call_are_skipped_until_it_is_settled() {
    let site = Site::new();
    site.python("crash", "", "os._exit(1)").python("pay", "readonly: false", "effect()");
    let gateway = site.echo("echo", "").start();
    let play = || gateway.key("k").turn(&["crash", "pay", "echo"].map(|name| (name, json!({}))));
    let turn = play();
    has!(codes(&turn), ["skill_crashed", "skipped", null]);
    says!(turn["messages"][0]["content"], "may_have_run");
    has!(codes(&play()), ["skill_crashed", "skipped", null]);
    let id = text(&turn["results"][0]["meta"]["invocation_id"]);
    gateway.post(&format!("/invocations/{id}/resolve"), json!({"outcome": "applied", "note": "seen"})).ok();
    has!(each(&play()["results"], "/meta/replayed"), [true, false, true]);
    assert_eq!(site.effects().len(), 1);
}

#[test]
fn a_repost_that_is_turned_away_early_still_holds_back_later_writes() {
    let site = Site::new();
    site.set(json!({"rate_limits": {"per": "skill", "skills": "crash", "calls": 1, "every": "1h"}}));
    let gateway = site.python("crash", "", "os._exit(1)").python("pay", "", "effect()").start();
    let play = |client: &Client| codes(&client.key("k").turn(&["crash", "pay"].map(|name| (name, json!({})))));
    has!(play(&gateway), ["skill_crashed", "skipped"]);
    has!(play(&gateway), ["rate_limited", "skipped"]);
    has!(play(&gateway.with("x-allow-skills", "pay")), ["forbidden", "skipped"]);
    assert!(site.effects().is_empty());
}

#[test]
fn a_turns_keys_stay_while_one_of_its_calls_is_in_doubt() {
    let site = Site::new();
    site.set(json!({"retention": {"interval": "20ms"}})).python("pay", "", "effect()");
    let gateway = site.python("crash", "", "os.path.exists(OUT + '/gate') or os._exit(1)").start();
    let play = || gateway.key("k").turn(&["pay", "crash"].map(|name| (name, json!({}))));
    let age_keys = || site.sql("UPDATE idempotency_keys SET expires_at_ms = 1 WHERE expires_at_ms IS NOT NULL");
    let id = text(&play()["results"][1]["meta"]["invocation_id"]).to_owned();
    gateway.key("other").run("pay").data();
    age_keys();
    eventually("only the other key is purged", || site.sql("SELECT id FROM idempotency_keys").len() == 3);
    has!(each(&play()["results"], "/meta/replayed"), [true, true]);
    gateway.post(&format!("/invocations/{id}/resolve"), json!({"outcome": "not_applied", "note": "seen"})).ok();
    site.open_gate();
    has!(each(&play()["results"], "/meta/replayed"), [true, false]);
    age_keys();
    has!(each(&play()["results"], "/meta/replayed"), [false, false]);
}

#[test]
fn the_last_call_of_a_reply_that_was_cut_off_does_not_run() {
    let gateway = Site::new().echo("echo", "").start();
    let parts = json!([{"functionCall": {"name": "echo", "args": {}}}]);
    let gemini = json!({"candidates": [{"finishReason": "MAX_TOKENS", "content": {"role": "model", "parts": parts}}]});
    let call = json!({"type": "function_call", "call_id": "a", "name": "echo", "arguments": "{}"});
    let interaction = json!({"status": "incomplete", "steps": [{"type": "function_call", "id": "a", "name": "echo"}]});
    for (provider, reply) in [
        ("gemini", gemini),
        ("gemini-interactions", interaction),
        ("openai-responses", json!({"status": "incomplete", "output": [call]})),
    ] {
        has!(codes(&gateway.post(&format!("/invoke?provider={provider}"), reply)), ["invalid_arguments"]);
    }
}

#[test]
fn any_write_that_did_not_take_effect_holds_back_the_later_ones() {
    let upstream = Server::start(|_, before| respond(if before == 0 { 429 } else { 200 }, &[], "{}"));
    let site = Site::new();
    site.manifest("busy", &format!("run: {}", json!({"http": {"method": "POST", "url": upstream.url}})));
    site.python("refused", "", "return {'success': False}").python("broken", "", "return (");
    site.python("strict", "parameters: [{name: n, required: true}]", "pass").echo("echo", "");
    site.python("garbled", "output: {type: object}", "return 1").python("read", "readonly: true", "raise ValueError");
    let gateway = site.python("pay", "", "effect()").start();
    let play = |first: &str| gateway.key(first).turn(&[first, "echo", "pay"].map(|name| (name, json!({}))));
    for (first, code, may_run_later) in [
        ("busy", "skill_unavailable", true),
        ("broken", "skill_unavailable", false),
        ("refused", "skill_error", false),
        ("strict", "invalid_arguments", false),
        ("misspelt", "unknown_skill", false),
    ] {
        let turn = play(first);
        has!(codes(&turn), [code, null, "skipped"]);
        has!(turn["results"][2], {"error": {"retryable": may_run_later}});
    }
    assert!(site.effects().is_empty());
    has!(codes(&play("busy")), [null, null, null]);
    has!(codes(&play("garbled")), ["invalid_output", null, null]);
    has!(codes(&play("read")), ["skill_error", null, null]);
    assert_eq!(site.effects().len(), 3);
}
