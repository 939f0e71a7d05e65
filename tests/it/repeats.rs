//! A write with no key, over MCP, does not run again by accident.

use std::process::Command;

use crate::support::*;

const ORDER: &str = "readonly: false\nparameters: [{name: order, type: integer}]";

/// The id that a `repeated_call` gives for running the write again.
#[track_caller]
fn repeated(shown: &Value) -> String {
    has!(shown["error"], {"code": "repeated_call", "retryable": false});
    says!(shown["error"]["message"], "repeat_of", text(&shown["error"]["invocation_id"]));
    text(&shown["error"]["invocation_id"]).into()
}

#[test]
fn a_repeat_is_an_error_with_the_first_result_and_runs_only_with_repeat_of() {
    let site = Site::new();
    let gateway = site.python("refund", ORDER, "effect(context['idempotency_key']); return params").start();
    let refund = |repeat_of: Value| gateway.tool("refund", json!({"order": 81, "repeat_of": repeat_of}));
    assert_eq!(gateway.tool("refund", json!({"order": 81})), json!({"order": 81}));

    let gateway_says = gateway.tool("refund", json!({"order": "81"}));
    has!(gateway_says["error"], {"first_result": {"order": 81}});
    let first = repeated(&gateway_says);
    for no_id in [json!(null), json!(""), json!("made up"), json!(7)] {
        assert_eq!(repeated(&refund(no_id)), first);
    }
    assert_eq!(site.effects().len(), 1);

    assert_eq!(refund(json!(first)), json!({"order": 81}));
    let second = repeated(&refund(json!(first)));
    assert_ne!(second, first);
    assert_eq!(repeated(&refund(json!(null))), second);
    assert_eq!(refund(json!(second)), json!({"order": 81}));
    let keys = site.effects();
    assert!(keys.len() == 3 && keys[0] != keys[1] && keys[1] != keys[2] && keys[0] != keys[2], "{keys:?}");
    has!(gateway.audit("status=repeated_call")[0], {"executed": false, "error": {"details": {"invocation_id": second}}});

    repeated(&gateway.restart().tool("refund", json!({"order": 81})));
    assert_eq!(site.effects().len(), 3);
}

#[test]
fn only_the_same_principal_conversation_skill_and_arguments_make_a_repeat() {
    let site = Site::new();
    let gateway = site.python("a", "", "effect()").python("b", "", "effect()").echo("read", "").closed().start();
    let others = [
        gateway.with("x-on-behalf-of", "ada"),
        gateway.with("x-conversation-id", "chat"),
        gateway.caller("bot", "--role agent"),
    ];
    let calls = others.iter().map(|client| (client, "a", 1)).chain([
        (&*gateway, "a", 1),
        (&gateway, "a", 2),
        (&gateway, "b", 1),
    ]);
    for (client, skill, n) in calls {
        assert_eq!(client.tool(skill, json!({"n": n})), Value::Null);
        repeated(&client.tool(skill, json!({"n": n})));
    }
    assert_eq!(site.effects().len(), 6);
    for _ in 0..2 {
        assert_eq!(gateway.tool("read", json!({"n": 1})), json!({"n": 1}));
        gateway.call("a", json!({"n": 1})).data();
    }
    assert_eq!(site.effects().len(), 8);
}

#[test]
fn a_write_runs_again_after_the_window_as_a_new_write() {
    let site = Site::new();
    site.set(json!({"calls": {"repeat_window": "200ms"}}));
    let gateway = site.python("refund", ORDER, "effect(context['idempotency_key'])").start();
    gateway.tool("refund", json!({}));
    eventually("the window has passed", || gateway.tool("refund", json!({})).is_null());
    let keys = site.effects();
    assert!(keys.len() == 2 && keys[0] != keys[1], "{keys:?}");
}

#[test]
fn a_write_with_no_effect_runs_again_and_one_that_failed_afterwards_does_not() {
    let site = Site::new();
    let body = "effect(context['idempotency_key']); return {'success': False, 'retryable': params['retryable']}";
    site.python("declined", "", body).python("garbled", "output: {type: object}", "effect(); return 1");
    site.python("pay", "", "effect()").python("fail", "readonly: true", "raise ValueError('no')");
    let gateway = site.manifest("half", "pipeline: [{skill_id: pay}, {skill_id: fail}]").start();
    for retryable in [true, true, false, false] {
        has!(gateway.tool("declined", json!({"retryable": retryable})), {"error": {"code": "skill_error"}});
    }
    // An upstream keeps a final refusal under its key, so only a retry of a retryable failure may carry the same one.
    let keys = site.effects();
    assert!(keys.len() == 4 && keys[0] == keys[1] && keys[2] != keys[3], "{keys:?}");
    for (skill, code) in [("garbled", "invalid_output"), ("half", "skill_error")] {
        has!(gateway.tool(skill, json!({})), {"error": {"code": code}});
        has!(gateway.tool(skill, json!({})), {"error": {"code": "repeated_call", "first_error": {"code": code}}});
    }
    assert_eq!(site.effects().len(), 6);
}

#[test]
fn a_deliberate_repeat_that_has_no_effect_leaves_the_first_write_guarded() {
    let site = Site::new();
    let gateway = site.python("pay", "", "effect(); return {'success': not os.path.exists(OUT + '/gate')}").start();
    gateway.tool("pay", json!({}));
    let first = repeated(&gateway.tool("pay", json!({})));
    site.open_gate();
    has!(gateway.tool("pay", json!({"repeat_of": first})), {"error": {"code": "skill_error"}});
    assert_eq!(repeated(&gateway.tool("pay", json!({}))), first);
    assert_eq!(site.effects().len(), 2);
}

#[test]
fn a_repeat_gets_the_doubt_until_it_is_resolved() {
    let site = Site::new();
    site.set(json!({"calls": {"repeat_window": "1ms"}}));
    let gateway = site.python("pay", "", "effect(context['idempotency_key']); os._exit(1)").start();
    let doubt = gateway.tool("pay", json!({}));
    has!(doubt["error"], {"may_have_run": true});
    let id = text(&doubt["error"]["invocation_id"]);
    assert_eq!(gateway.tool("pay", json!({})), doubt);
    assert_eq!(gateway.tool("pay", json!({"repeat_of": id})), doubt);
    assert_eq!(site.effects(), [text(&gateway.ended(id)["forwarded_key"])]);

    gateway.post(&format!("/invocations/{id}/resolve"), json!({"outcome": "not_applied", "note": "seen"})).ok();
    let again = gateway.tool("pay", json!({}));
    let keys = site.effects();
    assert!(keys.len() == 2 && keys[0] == keys[1], "{keys:?}");

    site.set(json!({"calls": {"repeat_window": "1h"}})).python("ship", "", "os._exit(1)");
    let gateway = gateway.restart();
    assert_eq!(gateway.tool("pay", json!({})), again);
    let id = gateway.tool("ship", json!({}))["error"]["invocation_id"].take();
    let verdict = json!({"outcome": "applied", "note": "seen", "data": 17});
    gateway.post(&format!("/invocations/{}/resolve", text(&id)), verdict).ok();
    has!(gateway.tool("ship", json!({})), {"error": {"code": "repeated_call", "first_result": 17}});
}

#[test]
fn repeat_of_is_listed_over_mcp_for_the_writes_that_need_it() {
    let site = Site::new();
    site.python("pay", "", "effect(); return params").echo("read", "");
    site.python("own", "parameters: [{name: repeat_of}]", "effect(); return params");
    let gateway = site.python("once", &format!("{ORDER}\nidempotency: {{by: [order]}}"), "effect()").start();
    let tools = gateway.mcp("tools/list", json!({}))["result"]["tools"].clone();
    let names = |tool: &Value| Vec::from_iter(tool["inputSchema"]["properties"].as_object().unwrap().keys().cloned());
    let listed: Vec<_> = items(&tools)[..4].iter().map(|tool| json!([tool["name"], names(tool)])).collect();
    let own = ["repeat_of", "skillgate_repeat_of"];
    has!(json!(listed), [["once", ["order"]], ["own", own], ["pay", ["repeat_of"]], ["read", []]]);
    assert!(!gateway.get("/tools?provider=mcp&names=pay").text.contains("repeat_of"));

    assert_eq!(gateway.tool("own", json!({"repeat_of": "mine"})), json!({"repeat_of": "mine"}));
    let first = repeated(&gateway.tool("own", json!({"repeat_of": "mine"})));
    let again = gateway.tool("own", json!({"repeat_of": "mine", "skillgate_repeat_of": first}));
    assert_eq!(again, json!({"repeat_of": "mine"}));

    assert_eq!(gateway.tool("pay", json!({})), json!({}));
    let first = repeated(&gateway.tool("skillgate_call", json!({"skill": "pay"})));
    assert_eq!(gateway.tool("skillgate_call", json!({"skill": "pay", "repeat_of": first})), json!({}));
    let second = repeated(&gateway.tool("pay", json!({})));
    assert_eq!(gateway.tool("skillgate_call", json!({"skill": "pay", "arguments": {"repeat_of": second}})), json!({}));
    assert_eq!(site.effects().len(), 5);
}

mod postgres {
    use super::*;

    #[test]
    #[ignore = "needs Postgres; run with `cargo test-postgres`"]
    fn repeats_on_any_replica_wait_for_the_first_call_to_end() {
        let server = Postgres::start();
        let site = server.site();
        site.set(json!({"calls": {"key_wait": "1ms"}})).python(
            "pay",
            "",
            "effect(); time.sleep(0.5); return 'x' * 100_000",
        );
        let replicas = together(2, |n| site.replica(&format!("r{n}")));
        let race = |arguments: Value| {
            let answers = together(8, |n| replicas[n % 2].tool("pay", arguments.clone()));
            let refusals: Vec<_> = answers.iter().filter(|shown| shown.is_object()).collect();
            assert_eq!(refusals.len(), 7);
            says!(refusals[0]["error"]["first_result"], "Large result", "skillgate_read_result");
            let ids: Vec<_> = refusals.into_iter().map(repeated).collect();
            assert!(ids.iter().all(|id| *id == ids[0]));
            ids[0].clone()
        };
        let first = race(json!({}));
        assert_eq!(site.effects().len(), 1);
        race(json!({"repeat_of": first}));
        assert_eq!(site.effects().len(), 2);
    }
}

mod sdks {
    use super::*;

    fn a_framework_that_retries_writes_once(framework: &str) {
        let python = programs::python_with_clients();
        let site = Site::new();
        // The framework gives up on a request after four seconds.
        let gateway = site.python("refund", ORDER, "effect(); time.sleep(6); return {'refund': 'R-17'}").start();
        let mut agent = Command::new(python);
        agent.arg(format!("{ROOT}/tests/sdks/retrying_agents.py")).args([framework, &gateway.url]);
        let answer = programs::run(agent.env("NO_PROXY", "127.0.0.1").env("PYTHONDONTWRITEBYTECODE", "1"));
        assert_eq!(site.effects().len(), 1);
        says!(answer, "repeated_call", "R-17");
    }

    #[test]
    #[ignore = "needs clients from PyPI; run with `cargo test-sdks`"]
    fn the_openai_agents_sdk_retries_a_slow_write_and_it_runs_once() {
        a_framework_that_retries_writes_once("openai-agents");
    }

    #[test]
    #[ignore = "needs clients from PyPI; run with `cargo test-sdks`"]
    fn langchain_retries_a_slow_write_and_it_runs_once() {
        a_framework_that_retries_writes_once("langchain");
    }
}
