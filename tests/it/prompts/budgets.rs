//! A budget whose `sum` reads `usage` bounds tokens.

use super::*;

pub fn with_budget<'a>(site: &'a Site, skills: &str, max: u32) -> &'a Site {
    site.set(json!({"budgets": [{"name": "tokens", "skills": skills, "sum": "usage.total_tokens", "max": max, "every": "1h"}]}))
}

fn spent(gateway: &Gateway) -> Value {
    gateway.get("/budgets").ok()["items"][0]["accounts"][0]["spent"].take()
}

#[test]
fn a_spent_budget_refuses_further_calls_on_every_replica() {
    let (site, model) = site();
    with_budget(site.with_shared_database(), "*", 15).echo("echo", "");
    site.python("pays", "readonly: false", "effect()")
        .manifest("both", "pipeline: [{skill_id: pays}, {skill_id: say}]");
    say(say(&site, "say", ""), "cached", "cache: 1h");
    let (one, other) = (site.replica("one"), site.replica("other"));
    has!(one.record(&one.run("cached")), {"status": "success", "budgets": ["tokens"]});
    other.key("k").run("say").data();
    assert_eq!(spent(&one), 20);

    let refused = one.run("say");
    says!(refused.fails(429, "budget_exceeded"), "`tokens` is spent: 20 of 15 in 1h", "free again at");
    assert!(refused.header("retry-after").is_some());
    has!(one.record(&refused), {"executed": false, "error": {"details": {"budget": "tokens", "left": 0}}});
    other.post("/invoke", json!({"skill": "say", "dry_run": true})).fails(429, "budget_exceeded");
    other.key("p").run("both").fails(429, "budget_exceeded");
    assert_eq!((model.count(), site.effects().len()), (2, 0));

    // What costs no tokens goes on.
    one.run("echo").data();
    has!(one.run("cached"), {"meta": {"cached": true}});
    has!(one.key("k").run("say"), {"meta": {"replayed": true}});
    let events = one.get("/events").ok();
    assert_eq!(items(&events["items"]).iter().filter(|event| event["type"] == "budget.warning").count(), 1, "{events}");
}

#[test]
fn neither_a_loop_nor_a_gather_runs_more_than_one_completion_past_the_budget() {
    let gathers = "
        import asyncio
        async def run(params, context):
            await asyncio.gather(*(context.complete('Hi') for _ in range(100)))";
    let loops = "def run(params, context):\n    while True: context.complete('Hi')";
    for (code, max, requests) in [(loops, 30, 3), (gathers, 25, 3), (gathers, 505, 51)] {
        let (site, model) = site();
        with_budget(&site, "*", max).file("many/run.py", code).manifest("many", "readonly: true\ncalls_per_worker: 8");
        let gateway = site.start();
        let reply = gateway.run("many");
        reply.fails(429, "budget_exceeded");
        has!(gateway.record(&reply), {"usage": {"total_tokens": 10 * requests}});
        assert_eq!((model.count(), spent(&gateway)), (requests, json!(10 * requests)));
    }
}

#[test]
fn completions_run_side_by_side_while_the_budget_has_room() {
    let (site, model) = site();
    let body = "
        from concurrent.futures import ThreadPoolExecutor
        return list(ThreadPoolExecutor(8).map(context.complete, 'abcdefgh'))";
    let gateway = with_budget(&site, "*", 1000).python("many", "readonly: true", body).start();
    model.will([Says::EchoAfter(0), Says::EchoAfter(8)]);
    gateway.run("many").data();
    assert_eq!(spent(&gateway), 80);
}

#[test]
fn a_budget_on_a_parent_counts_its_childrens_tokens_once() {
    for skills in ["outer", "*"] {
        let (site, model) = site();
        with_budget(&site, skills, 15).manifest("outer", "pipeline: [{skill_id: say}]");
        let gateway = say(&site, "say", "").start();
        assert_eq!([(); 3].map(|()| gateway.run("outer").status), [200, 200, 429]);
        assert_eq!((model.count(), spent(&gateway)), (2, json!(20)));
        assert_eq!(gateway.run("say").status, if skills == "*" { 429 } else { 200 });
    }
}

#[test]
fn tokens_are_never_given_back_and_a_named_write_does_not_start_without_any() {
    let (site, _model) = site();
    let body = "effect(); context.complete('Hi'); return {'success': False}";
    let gateway = with_budget(&site, "pays", 10).python("pays", "readonly: false", body).start();
    has!(gateway.record(&gateway.key("a").run("pays")), {"status": "skill_error", "budgets": ["tokens"]});
    gateway.key("b").run("pays").fails(429, "budget_exceeded");
    assert_eq!((site.effects().len(), spent(&gateway)), (1, json!(10)));
}

#[test]
fn a_caller_that_cuts_its_calls_short_is_charged_their_estimates() {
    let (site, model) = site();
    let gateway = say(with_budget(&site, "say", 100), "say", "").start();
    model.will([Says::Nothing]);
    let id = gateway.start("say", json!({"text": "A word. ".repeat(100)}));
    eventually("the model is asked", || model.count() == 1);
    gateway.post(&format!("/invocations/{id}/cancel"), json!({})).ok();
    assert_eq!(gateway.ended(&id)["usage"]["estimated_tokens"], spent(&gateway));
    gateway.run("say").fails(429, "budget_exceeded");
}

#[test]
fn a_sum_may_price_tokens_for_each_user() {
    let (site, _model) = site();
    let sum = "usage.input_tokens * 0.001 + usage.output_tokens * 0.004";
    site.set(
        json!({"budgets": [{"name": "cost", "skills": "say", "sum": sum, "max": 0.019, "every": "1h", "per": "user"}]}),
    );
    let gateway = say(&site, "say", "").start();
    let statuses = ["ann", "ann", "bob"].map(|user| gateway.with("x-on-behalf-of", user).run("say").status);
    assert_eq!((statuses, spent(&gateway).to_string()), ([200, 429, 200], "0.019".into()));
}

#[test]
fn an_expression_that_could_not_count_tokens_stops_the_start() {
    let (site, right) = (Site::new(), "write `sum: usage.total_tokens`");
    for (key, value) in [("tokens", "5"), ("max_tokens", "5"), ("unit", "tokens"), ("max", "5 tokens")] {
        site.set(json!({"budgets": [{"name": "b", "skills": "*", "max": 1, "every": "1h", key: value}]}));
        says!(site.cli(&["serve"]).unwrap_err(), right);
    }
    for (sum, message) in [
        ("tokens", right),
        ("total_tokens", right),
        ("input_tokens + output_tokens", right),
        ("usage.tokens", right),
        ("context.usage.total_tokens", right),
        ("result.usage", right),
        ("usage.total_tokens * params.price", "can read nothing else"),
        ("usage.input_tokens - usage.output_tokens", "negative"),
    ] {
        site.set(json!({"budgets": [{"name": "b", "skills": "*", "sum": sum, "max": 1, "every": "1h"}]}));
        says!(site.cli(&["serve"]).unwrap_err(), message);
    }
    site.set(json!({"budgets": [], "policies": [{"name": "p", "skills": "*", "when": "usage.total_tokens > 1", "then": "deny"}]}));
    says!(site.cli(&["serve"]).unwrap_err(), "`usage` is not defined");
}
