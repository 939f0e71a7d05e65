//! Tokens are in the record, and in all that is made from records.

use super::*;

#[test]
fn tokens_are_in_the_record_the_view_the_exports_the_console_the_statistics_and_the_metrics() {
    let (site, _model) = site();
    site.manifest("outer", "pipeline: [{skill_id: say}]");
    site.python("pays", "readonly: false", "context.complete('One'); return context.complete('Two')");
    let gateway = say(&site, "say", "").start();
    has!(gateway.record(&gateway.run("outer")), {"status": "success", "usage": null});
    let write = gateway.key("k").run("pays");
    let usage = json!({
        "input_tokens": 14, "output_tokens": 6, "total_tokens": 20, "estimated_tokens": 0, "requests": 2, "models": ["small"],
    });
    assert_eq!(gateway.record(&write)["usage"], usage);

    let sql =
        "SELECT skill || ' ' || input_tokens || ' ' || output_tokens FROM audit_log WHERE usage IS NOT NULL ORDER BY 1";
    assert_eq!(site.sql(sql), ["pays 14 6", "say 7 3"]);
    says!(gateway.get("/audit?format=csv").text, ",usage,forwarded_key\r\n", r#"""total_tokens"":20"#);
    says!(gateway.get(&format!("/ui/invocations/{}", write.id())).text, "14 in, 6 out", "2 requests to small");
    says!(gateway.get("/ui").text, "<dt>Tokens</dt><dd>30</dd>");
    let stats = gateway.get("/audit/stats").ok();
    has!(stats, {"input_tokens": 21, "output_tokens": 9, "by_caller": [{"input_tokens": 21}]});
    has!(gateway.get("/audit/stats?skill=say").ok(), {"by_skill": [{"skill": "say", "input_tokens": 7, "output_tokens": 3}]});
    says!(
        gateway.get("/metrics").text,
        "skillgate_model_tokens_total{skill=\"pays\",model=\"small\",kind=\"input\"} 14\n",
        "skillgate_model_tokens_total{skill=\"say\",model=\"small\",kind=\"output\"} 3\n",
    );

    gateway.stop();
    let target = format!("sqlite:{}", site.path("moved.db").display());
    site.cli(&["migrate", "--to", &target]).unwrap();
    assert_eq!(site.set(json!({"database_url": target})).start().record(&write)["usage"], usage);
}

#[test]
fn a_call_that_fails_crashes_or_times_out_keeps_what_it_had_spent() {
    let (site, _model) = site();
    budgets::with_budget(&site, "hangs", 100);
    for (name, end) in [("raises", "1 / 0"), ("crashes", "os._exit(1)"), ("hangs", "gate()")] {
        site.python(name, "timeout: 3s", &format!("context.complete('Hi'); {end}"));
    }
    let gateway = site.start();
    for (skill, status) in [("raises", "skill_error"), ("crashes", "skill_crashed"), ("hangs", "timeout")] {
        has!(gateway.record(&gateway.run(skill)), {"status": status, "usage": {"total_tokens": 10}});
    }
    let doubt = &gateway.audit("skill=hangs")[0];
    let resolution = json!({"outcome": "not_applied", "note": "Checked."});
    gateway.post(&format!("/invocations/{}/resolve", text(&doubt["id"])), resolution).ok();
    has!(gateway.audit("skill=hangs"), [{"in_doubt": false, "budgets": ["tokens"], "usage": {"total_tokens": 10}}]);
}

#[test]
fn a_request_with_no_count_is_estimated_apart_from_what_was_reported() {
    let (site, model) = site_with(json!({"timeout": "2s"}));
    let gateway = say(say(&site, "say", ""), "city", CITY).start();
    model.will([Says::body(200, json!({"choices": [{"message": {"content": "Ten bytes."}}]}))]);
    has!(gateway.record(&gateway.run("say")), {"usage": {"total_tokens": 0, "estimated_tokens": 2 + 3, "requests": 1}});
    says!(gateway.get("/metrics").text, "model=\"small\",kind=\"estimated\"} 5\n");

    model.will([Says::Text("Oslo"), Says::Nothing]);
    let record = gateway.record(&gateway.run("city"));
    has!(record, {"status": "timeout", "usage": {"total_tokens": 10, "requests": 2}});
    assert!(record["usage"]["estimated_tokens"].as_u64() > Some(0), "{record}");
}
