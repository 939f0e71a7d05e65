//! `context.call`.

use crate::support::*;

const RELAY: &str = "return context.call(params['to'], params.get('with'))";

#[test]
fn a_nested_call_passes_every_guard_and_some_of_its_own() {
    let site = Site::new();
    let code = "return context.call(params['to'], params.get('with')).error";
    site.python("read", "readonly: true", code).python("any", "", code).python("back", "", RELAY);
    site.python("pay", "readonly: false", "effect()").echo("ask", "confirmation_required: true");
    site.echo("typed", "parameters: [{name: n, type: integer, required: true}]");
    let gateway = site.start();
    let error =
        |client: &Client, from: &str, to: &str| client.call(from, json!({"to": to, "with": {"to": "any"}})).data();
    says!(error(&gateway, "read", "pay"), "forbidden", "only reads");
    says!(error(&gateway, "any", "ask"), "forbidden", "approval");
    says!(error(&gateway, "any", "any"), "forbidden", "itself");
    says!(error(&gateway, "any", "back"), "already running above");
    says!(error(&gateway, "any", "typed"), "invalid_arguments");
    says!(error(&gateway.with("x-allow-skills", "any"), "any", "pay"), "forbidden");
    says!(error(&gateway, "any", "pay"), "idempotency_key_required");
    assert!(site.effects().is_empty());
    assert_eq!((error(&gateway.key("k"), "any", "pay"), site.effects().len()), (Value::Null, 1));
}

#[test]
fn a_step_that_fails_after_a_nested_write_is_not_reported_as_done() {
    let site = Site::new();
    site.python("pay", "readonly: false", "effect()").manifest("checkout", "pipeline: [{skill_id: order}]");
    let gateway = site.python("order", "readonly: false", "context.call('pay'); raise ValueError('no stock')").start();
    let message = gateway.key("k").run("checkout").fails(200, "skill_error");
    assert!(message.contains("1 write, by `pay`. Do not call `checkout` again"), "{message}");
    assert_eq!(site.effects().len(), 1);
}

#[test]
fn depth_and_number_are_bounded() {
    let site = Site::new();
    site.python("a", "readonly: true", RELAY).python("b", "readonly: true", RELAY).echo("c", "");
    site.python("many", "readonly: true", "return [context.call(name).success for name in 'cxcc']");
    let gateway = site.set(json!({"limits": {"call_depth": 2, "child_calls": 3}})).start();
    says!(gateway.call("a", json!({"to": "b", "with": {"to": "c"}})).fails(200, "skill_error"), "limits.call_depth");
    has!(gateway.run("many").data(), [true, false, true, false]);
}

#[test]
fn no_setting_lets_parents_starve_their_children() {
    let site = Site::new();
    let keys = "readonly: true\nconcurrency: 1\ndepends_on: [shop]";
    site.python("a", keys, RELAY).python("b", keys, RELAY).echo("c", "concurrency: 1\ndepends_on: [shop]");
    let one = json!({"calls": {"max_running": 1}, "workers": {"max": 1, "per_skill": 1}, "upstreams": {"name": "shop", "concurrency": 1}});
    let gateway = site.set(one).start();
    together(
        6,
        |n| has!(gateway.call("a", json!({"to": "b", "with": {"to": "c", "with": {"n": n}}})).data(), {"n": n}),
    );
}

#[test]
fn of_two_skills_that_wait_for_each_other_one_gives_way() {
    let site = Site::new();
    let code = "
        if 'to' not in params:
            return 'leaf'
        effect(); gate()
        answer = context.call(params['to'])
        return answer.data or answer.error['code']";
    site.python("a", "readonly: true\nconcurrency: 1", code).python("b", "readonly: true\nconcurrency: 1", code);
    let gateway = site.start();
    let ids = [("a", "b"), ("b", "a")].map(|(from, to)| gateway.start(from, json!({"to": to})));
    site.await_effects(2);
    site.open_gate();
    let mut results = ids.map(|id| text(&gateway.ended(&id)["result"]).to_owned());
    results.sort();
    assert_eq!(results, ["leaf", "overloaded"]);
}

#[test]
fn a_parent_that_fails_after_a_write_does_not_ask_for_a_retry() {
    let site = Site::new();
    site.python("pay", "readonly: false", "effect()");
    site.python("order", "", "context.call('pay'); return {'success': False, 'error': 'Busy.', 'retryable': True}");
    let reply = site.start().key("k").run("order");
    has!(reply["error"], {"retryable": false, "details": {"writes": [{"skill": "pay", "status": "success"}]}});
}

#[test]
fn doubt_that_code_ignores_still_reaches_the_caller_and_stops_later_writes() {
    let site = Site::new();
    site.python("crash", "", "os._exit(1)").python("pay", "", "effect()");
    let reply =
        site.python("order", "", "context.call('crash'); context.call('pay'); return 'fine'").start().run("order");
    says!(reply.fails(409, "outcome_unknown"), "`crash`");
    assert!(reply["error"]["details"]["may_have_run"] == true && site.effects().is_empty());
}

#[test]
fn retries_do_not_multiply() {
    let site = Site::new();
    site.python("leaf", "readonly: true", "effect(); return {'success': False, 'error': 'Busy.', 'retryable': True}");
    let gateway = site.python("a", "readonly: true", RELAY).python("b", "readonly: true", RELAY).start();
    gateway.call("a", json!({"to": "b", "with": {"to": "leaf"}})).fails(200, "skill_error");
    assert_eq!(site.effects().len(), 3);
}

mod system {
    use super::*;

    #[test]
    #[ignore = "needs Node; run with `cargo test-system`"]
    fn python_and_node_call_other_skills_as_the_roots_caller() {
        programs::require("node");
        let site = Site::new();
        site.python("who", "readonly: true", "return [context.caller, params['n']]");
        let python = "
            import asyncio
            async def run(params, context):
                first = await context.call('who', {'n': 1})
                return [first.data] + [it['data'] for it in await asyncio.gather(context.call('who', {'n': 2}))]";
        site.manifest("python", "readonly: true").file("python/run.py", python);
        let node = "exports.run = async (params, context) =>
            (await Promise.all(Array.from({length: 70}, (_, n) => context.call('who', {n: n + 1})))).map((it) => it.data);";
        let gateway = site.manifest("node", "readonly: true").file("node/run.js", node).closed().start();
        let bot = gateway.caller("bot", "--role agent");
        let reply = bot.run("python");
        assert_eq!(reply.data(), json!([["bot", 1], ["bot", 2]]));
        has!(each(&bot.audit(&format!("parent_id={}", reply.id())), "/skill"), ["who", "who"]);
        assert_eq!(bot.run("node").data(), (1..=70).map(|n| json!(["bot", n])).collect::<Value>());
    }
}
