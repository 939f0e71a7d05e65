//! Each way in which a model fails is an error of its own, for a prompt skill and for code.

use super::*;

const ASKS: &str = "return context.complete('Hi')";
const CATCHES: &str = "
    try:
        context.complete('Hi')
    except context.ModelError as error:
        return [error.code, error.reason, error.retryable, str(error)]";

fn too_many(seconds: u32) -> Says {
    Says::Raw(429, ("retry-after", seconds.to_string()), "Slow down.".into())
}

#[test]
fn each_failure_has_its_own_error_as_a_result_and_as_an_exception() {
    for provider in PROVIDERS {
        let (site, model) = site_with(json!({"provider": provider}));
        site.set(json!({"calls": {"retries": 0}}));
        site.python("asks", "readonly: true", ASKS).python("catches", "readonly: true", CATCHES);
        let gateway = say(&site, "say", "").start();
        let too_long = match provider {
            "anthropic" => "prompt is too long: 210000 tokens > 200000 maximum",
            _ => "This model's maximum context length is 8192 tokens.",
        };
        let no_credit = Says::body(429, json!({"error": {"code": "insufficient_quota"}}));
        for (says, status, code, reason, retryable, words) in [
            (too_many(7), 429, "rate_limited", "rate_limited", true, "Try again in 7 s"),
            (no_credit, 503, "skill_unavailable", "no_credit", false, "no credit left"),
            (Says::Refusal("I cannot."), 200, "skill_error", "refused", false, "refused to answer: \"I cannot.\""),
            (Says::CutOff("Half an ans"), 502, "invalid_output", "cut_off", false, "`max_tokens`"),
            (Says::Text("<think>Hm"), 502, "invalid_output", "invalid_answer", false, "empty answer"),
            (Says::error(400, too_long), 413, "too_large", "prompt_too_long", false, too_long),
            (
                Says::error(401, "Wrong key"),
                503,
                "skill_unavailable",
                "bad_key",
                false,
                "does not accept the gateway's key",
            ),
            (Says::error(404, "No model m-1"), 503, "skill_unavailable", "rejected", false, "No model m-1"),
            (Says::error(529, "Overloaded"), 503, "skill_unavailable", "server_error", true, "Overloaded"),
            (Says::body(200, "<html>"), 503, "skill_unavailable", "server_error", true, "not a reply"),
            (Says::body(200, " ".repeat(5 << 20)), 502, "invalid_output", "reply_too_large", false, "4.0 MiB"),
        ] {
            model.will(vec![says; 3]);
            for skill in ["say", "asks"] {
                let reply = gateway.run(skill);
                says!(reply.fails(status, code), "The model `small`", words);
                has!(reply, {"error": {"retryable": retryable, "details": {"reason": reason, "model": "small"}}});
                assert!(status != 429 || reply.header("retry-after") == Some("7"));
            }
            let caught = gateway.run("catches").data();
            assert_eq!(items(&caught)[..3], [json!(code), json!(reason), json!(retryable)]);
            says!(text(&caught[3]), words);
        }
        assert_eq!(model.count(), 33);
    }
}

#[test]
fn a_cut_off_answer_is_discarded_even_if_it_fits_the_schema() {
    let (site, model) = site();
    let gateway = say(&site, "city", CITY).start();
    model.will([Says::CutOff(r#"{"city": "Oslo"}"#)]);
    let reply = gateway.run("city");
    has!(gateway.record(&reply), {"error": {"details": {"reason": "cut_off"}}, "usage": {"requests": 1, "total_tokens": 10}});
}

#[test]
fn a_response_that_has_used_all_its_tokens_is_cut_off_whatever_its_status() {
    let (site, _model) = site_with(json!({"provider": "openai-responses", "max_tokens": 3}));
    has!(say(&site, "say", "").start().run("say"), {"error": {"details": {"reason": "cut_off"}}});
}

#[test]
fn a_server_that_cannot_be_reached_has_not_run_the_call() {
    let (site, _model) = site_with(json!({"url": format!("http://127.0.0.1:{}/v1", free_port())}));
    let gateway = say(site.python("catches", "readonly: true", CATCHES), "say", "").start();
    let reply = gateway.run("say");
    says!(reply.fails(503, "skill_unavailable"), "cannot be reached");
    has!(gateway.record(&reply), {"usage": null, "attempts": 3, "error": {"retryable": true, "details": {"reason": "unreachable"}}});
    assert_eq!(gateway.run("catches").data()[1], "unreachable");
}

#[test]
fn a_timeout_says_whose_limit_it_was_and_code_can_catch_it() {
    let (site, model) = site_with(json!({"timeout": "1s"}));
    site.python("catches", "readonly: true", CATCHES);
    let gateway = say(say(&site, "say", ""), "hasty", "timeout: 500ms").start();
    model.will(vec![Says::Nothing; 4]);
    for (skill, words) in [("say", "within 1s"), ("hasty", "within the skill's `timeout`")] {
        let reply = gateway.run(skill);
        says!(reply.fails(504, "timeout"), words);
        has!(reply, {"error": {"retryable": true, "details": {"reason": "model_timeout"}}, "meta": {"attempts": 1}});
    }
    assert_eq!(gateway.run("catches").data()[1], "model_timeout");
    says!(gateway.post("/invoke", json!({"skill": "say", "timeout_ms": 500})).fails(504, "timeout"), "`timeout_ms`");
}

#[test]
fn a_timeout_or_a_servers_failure_that_escapes_a_write_leaves_doubt_so_it_is_not_repeated() {
    let (site, model) = site_with(json!({"timeout": "1s"}));
    site.set(json!({"budgets": [{"name": "payments", "skills": "pay", "max": 9, "every": "1h"}]}));
    let wraps = "
        effect()
        try:
            context.complete('Hi')
        except context.ModelError as error:
            raise RuntimeError('There is no note.') from error";
    let gateway = site.python("wraps", "", wraps).python("pay", "", &format!("effect(); {ASKS}")).start();
    for (order, says) in [Says::Nothing, Says::error(503, "")].into_iter().enumerate() {
        for skill in ["pay", "wraps"] {
            model.will([says.clone()]);
            for _ in 0..2 {
                let reply = gateway.mcp("tools/call", json!({"name": skill, "arguments": {"order": order}}));
                says!(reply.text, "Do not call it again");
            }
        }
    }
    assert_eq!((site.effects().len(), model.count()), (4, 4));

    model.will([Says::Nothing]);
    let reply = gateway.key("k").run("pay");
    says!(reply.fails(200, "skill_error"), "stopped halfway", "did not answer");
    has!(reply, {"error": {"retryable": false, "details": {"reason": "model_timeout", "may_have_run": true}}});
    has!(gateway.record(&reply), {"executed": true, "in_doubt": true, "budgets": ["payments"]});
}

#[test]
fn a_models_failure_in_code_does_not_open_the_breaker_of_the_skills_own_service() {
    let (site, model) = site();
    site.set(json!({"calls": {"retries": 0}, "upstreams": [{"name": "crm", "failures": 1}]}));
    site.python("asks", "readonly: true\ndepends_on: [crm]", ASKS);
    let gateway = super::budgets::with_budget(&site, "*", 10).echo("finds", "depends_on: [crm]").start();
    model.will([too_many(1), Says::error(503, "")]);
    for status in ["rate_limited", "skill_unavailable", "success", "budget_exceeded"] {
        has!(gateway.record(&gateway.run("asks")), {"status": status, "executed": true});
        gateway.run("finds").data();
    }
}

#[test]
fn a_401_that_the_models_endpoint_tells_of_is_not_taken_for_a_refused_token_of_the_skill() {
    let ((site, model), issuer) = (site(), Server::start(|_, _| respond(200, &[], json!({"access_token": "t-9f2c"}))));
    let oauth = json!({"token_url": issuer.url, "client_id": "gate", "client_secret_env": "ERP_SECRET"});
    site.env("ERP_SECRET", "s3cret").set(json!({"secrets": [{"name": "TOKEN", "oauth": oauth, "skills": "*"}]}));
    let keys = format!("{TEXT}\nreadonly: false\nsecrets: [TOKEN]\nidempotency: {{by: [text]}}");
    let gateway = site.python("pay", &keys, &format!("effect(); {ASKS}")).start();
    model.will([Says::error(400, "The provider returned 401")]);
    for key in ["a", "b"] {
        has!(gateway.key(key).run("pay"), {"error": {"retryable": false, "details": {"reason": "rejected"}}});
    }
    assert_eq!(site.effects().len(), 1);
}

#[test]
fn a_models_failure_hides_no_doubt_and_never_says_that_a_write_did_not_run() {
    let (site, model) = site();
    site.python("pay", "readonly: false", &format!("effect(); {ASKS}"));
    let after_timeout = "
        try:
            raise TimeoutError('the bank')
        except TimeoutError:
            context.complete('Explain it')";
    let gateway = site.python("wire", "readonly: false", after_timeout).start();
    model.will([too_many(1), too_many(1)]);
    let reply = gateway.key("a").run("pay");
    says!(reply.fails(200, "skill_error"), "stopped halfway", "not undone");
    has!(reply, {"error": {"retryable": false, "details": {"reason": "rate_limited", "retry_after_ms": null}}});
    has!(gateway.record(&reply), {"in_doubt": false});
    has!(gateway.record(&gateway.key("b").run("wire")), {"in_doubt": true});
}

#[test]
fn only_a_failure_that_cost_nothing_is_retried_unless_the_manifest_asks() {
    let (site, model) = site();
    let twice = format!("context.complete('First'); {ASKS}");
    site.python("twice", "readonly: true", &twice).python("insists", "readonly: true\nretries: 1", &twice);
    site.python("flaky", "readonly: true\nretries: 0", "return {'success': False, 'retryable': True}");
    site.python("outer", "readonly: true", "context.call('say'); return context.call('flaky')");
    let gateway = say(&site, "say", "").start();
    let record_after = |replies: Vec<Says>, skill| {
        model.will(replies);
        gateway.record(&gateway.run(skill))
    };
    has!(record_after(vec![too_many(0), Says::error(503, "")], "say"), {"status": "success", "attempts": 3, "usage": {"requests": 1}});
    has!(record_after(vec![Says::error(504, "")], "say"), {"attempts": 1, "usage": {"estimated_tokens": 2}});
    has!(record_after(vec![too_many(100)], "say"), {"status": "rate_limited", "attempts": 1});
    has!(record_after(vec![Says::Text("A"), too_many(0)], "twice"), {"status": "rate_limited", "attempts": 1});
    has!(record_after(vec![Says::Text("A"), too_many(0)], "insists"), {"status": "success", "usage": {"total_tokens": 30}});
    has!(record_after(vec![], "outer"), {"status": "skill_error", "attempts": 1, "error": {"retryable": true}});
}
