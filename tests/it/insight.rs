//! Statistics, timelines, feedback and replays.

use crate::support::*;

#[test]
fn statistics_count_by_skill_version_and_caller_and_name_what_goes_wrong() {
    let site = Site::new();
    let typed = "version: 1\ncache: 1h\nparameters: [{name: n, type: integer, required: true}, {name: m, default: 1}]";
    site.echo("typed", typed).echo("idle", "").echo("hidden", "");
    site.python(
        "flaky",
        "readonly: true",
        "time.sleep(0.2); return {'success': context.attempt > 1, 'retryable': True}",
    );
    let gateway = site.closed().start();
    let bot = gateway.caller("bot", "--role agent").with("x-conversation-id", "c");
    for arguments in [json!({"n": "1"}), json!({"n": "1"}), json!({"n": "x"}), json!({})] {
        bot.call("typed", arguments);
    }
    gateway.run("flaky").data();
    gateway.run("hidden").data();
    for query in ["Tell me a joke", "tell me a JOKE", "typed"] {
        bot.post("/route", json!({"query": query})).ok();
    }

    let stats = gateway.with("x-allow-skills", "typed, idle, flaky").get("/audit/stats?since=1h&interval=10m").ok();
    has!(stats, {
        "calls": 5, "errors": 2, "retries": 1, "cache_hits": 1, "truncated": false,
        "statuses": {"success": 3, "invalid_arguments": 2},
        "by_skill": [{"skill": "typed", "calls": 4, "errors": 2}, {"skill": "flaky", "retries": 1}],
        "by_version": [{"skill": "typed", "version": "1"}, {"skill": "flaky"}],
        "by_caller": [{"caller": "bot", "calls": 4}, {"caller": "admin", "calls": 1}],
        "never_called": ["idle"],
        "mistakes": [{"skill": "typed", "argument": "n", "invalid": 2, "repaired": 2}],
        "repeats": [{"conversation_id": "c", "skill": "typed", "calls": 2, "executed": 1}],
        "unknown_requests": [{"count": 2}],
    });
    assert_eq!(items(&stats["series"]).iter().map(|period| period["calls"].as_u64().unwrap()).sum::<u64>(), 5);
    let recorded = gateway.audit("skill=flaky")[0]["duration_ms"].as_f64().unwrap();
    assert!((stats["by_skill"][1]["p50_ms"].as_f64().unwrap() / recorded - 1.0).abs() < 0.06);

    has!(bot.get("/audit/stats").ok(), {"calls": 4, "never_called": ["flaky", "hidden", "idle"]});
    has!(gateway.caller("other", "--role auditor --project other").get("/audit/stats").ok(), {"calls": 0, "unknown_requests": []});
    has!(gateway.get("/audit/stats?until=1h").ok(), {"calls": 0, "never_called": ["idle"]});
    gateway.get("/audit/stats?since=30d&interval=1s").fails(400, "invalid_request");
}

#[test]
fn questions_their_calls_and_feedback_become_cases() {
    let site = Site::new();
    let gateway =
        site.echo("stock", "description: Stock of an item").echo("price", "description: Price of an item").start();
    let chat = gateway.with("x-conversation-id", "a/b");
    let ask = |query: &str, skill: &str| {
        chat.post("/route", json!({"query": query})).ok();
        chat.call(skill, json!({"sku": "A"}))
    };
    let rate = |reply: &Reply, opinion: Value| gateway.post(&format!("/invocations/{}/feedback", reply.id()), opinion);
    let (right, wrong) = (ask("Is it in stock?", "stock"), ask("What is the stock worth?", "stock"));
    chat.post("/route", json!({"query": "Never mind"})).ok();
    ask("Any item left?", "stock");
    rate(&right, json!({"rating": "bad"})).ok();
    rate(&right, json!({"rating": "good", "note": "Quick"})).ok();
    has!(rate(&wrong, json!({"expected_skill": "price"})).ok(), {"rating": "bad", "given_by": "local"});
    says!(rate(&wrong, json!({"expected_skill": "prize"})).fails(404, "unknown_skill"), "`price`");
    rate(&wrong, json!({"note": "Hm"})).fails(400, "invalid_request");
    has!(gateway.record(&right), {"question": {"query": "Is it in stock?"}, "feedback": [{"rating": "good", "note": "Quick"}]});

    let events = gateway.get("/conversations/a%2Fb").ok()["events"].take();
    has!(each(&events, "/type"), ["question", "call", "question", "call", "question", "question", "call"]);
    has!(gateway.get("/audit/cases").ok(), {
        "cases": [
            {"question": "What is the stock worth?", "expect_skill": "price", "reject_skill": "stock"},
            {"question": "Is it in stock?", "expect_skill": "stock", "expect_arguments": {"sku": "A"}},
            {"question": "Any item left?", "expect_skill": "stock", "expect_arguments": null},
        ],
        "suggestions": {
            "price": {"applicable_scenes": ["What is the stock worth?"]},
            "stock": {"negative_examples": ["What is the stock worth?"]},
        },
    });
    site.env("SKILLGATE_URL", &gateway.url).write("learnt.yaml", site.cli(&["audit", "--cases"]).unwrap());
    says!(site.cli(&["eval", "--cases", "learnt.yaml"]).unwrap_err(), "learnt.yaml:2: What is the stock worth?");
    says!(site.cli(&["audit", "--conversation-id", "a/b"]).unwrap(), "Never mind", right.id());
}

#[test]
fn questions_are_kept_only_as_long_as_the_setting_says() {
    for lifetime in ["0", "200ms"] {
        let gateway = Site::new().set(json!({"retention": {"questions": lifetime, "interval": "100ms"}})).start();
        gateway.post("/route", json!({"query": "A secret wish"})).ok();
        eventually("it is gone", || !gateway.get("/audit/stats").text.contains("secret wish"));
    }
}

#[test]
fn a_read_is_replayed_on_the_live_revision_and_nothing_else_is() {
    let site = Site::new();
    site.python("read", "readonly: true\ncache: 1h", "effect(); return {'a': [1, 2], 'b': params['b']}");
    site.python("pay", "", "effect('paid')").echo("login", "parameters: [{name: pin, sensitive: true}]");
    let gateway = site.start();
    let replay = |reply: &Reply| gateway.post(&format!("/invocations/{}/replay", reply.id()), Value::Null);
    let read = gateway.call("read", json!({"b": 1}));
    has!(replay(&read).ok(), {"same": true, "differences": [], "live": {"meta": {"cached": false}}});
    site.code("read", "return {'a': [1], 'b': 2, 'c': None}");
    gateway.reload();
    assert_eq!(
        replay(&read).ok()["differences"],
        json!([{"path": "/data/a/1", "recorded": 2}, {"path": "/data/b", "recorded": 1, "live": 2}, {"path": "/data/c", "live": null}])
    );
    says!(replay(&gateway.run("pay")).fails(400, "invalid_request"), "possible write");
    says!(replay(&gateway.call("login", json!({"pin": "1234"}))).fails(400, "invalid_request"), "masked");
    assert_eq!(site.effects(), ["ran", "ran", "paid"]);
}

#[test]
fn repairs_hide_a_call_neither_from_a_search_nor_from_the_repeats() {
    let site = Site::new();
    let order = "parameters: [{name: order, type: integer}, {name: to}, {name: pin, sensitive: true}]";
    let gateway = site.echo("refund", order).closed().start();
    let chat = gateway.with("x-conversation-id", "c");
    for sent in [r#"{"order": 81, "to": "a"}"#, r#"{"to": "a", "order": 81.0}"#, r#"{"order": " 81", "to": "a"}"#] {
        chat.call("refund", parse(sent)).data();
    }
    assert_eq!(items(&gateway.audit("arg.order=81")).len(), 3);
    let same = json!({"order": 81, "to": "a"});
    gateway.caller("other", "--role agent").with("x-conversation-id", "c").call("refund", same.clone()).data();
    let dry_run = chat.post("/invoke", json!({"skill": "refund", "arguments": same, "dry_run": true}));
    for pin in ["pin-1111", "pin-2222"] {
        let reply = chat.call("refund", json!({"order": "7", "pin": pin}));
        has!(gateway.record(&reply), {"normalized": {"order": 7, "pin": "***"}});
    }
    chat.run("invented").fails(404, "unknown_skill");
    has!(gateway.get("/audit/stats").ok(), {"repeats": [{"calls": 3}], "by_skill": [{"skill": "refund"}]});
    has!(gateway.get("/audit/stats?until=-262143-01-01").ok(), {"calls": 0});
    says!(
        gateway.post(&format!("/invocations/{}/replay", dry_run.id()), Value::Null).fails(400, "invalid_request"),
        "dry run"
    );
}

#[test]
fn a_question_belongs_to_the_corrected_call_and_hides_what_an_allow_list_does() {
    let site = Site::new();
    let gateway = site.echo("stock", "parameters: [{name: n, type: integer}]").echo("price", "").start();
    let chat = gateway.with("x-conversation-id", "c");
    chat.post("/route", json!({"query": "How much? \u{FFFF}"})).ok();
    chat.call("stock", json!({"n": "x"})).fails(422, "invalid_arguments");
    let record = format!("/invocations/{}", chat.call("stock", json!({"n": 1})).id());
    gateway.post(&format!("{record}/feedback"), json!({"expected_skill": "price"})).ok();
    site.env("SKILLGATE_URL", &gateway.url).write("learnt.yaml", site.cli(&["audit", "--cases"]).unwrap());
    says!(site.cli(&["eval", "--cases", "learnt.yaml"]).unwrap_err(), "learnt.yaml:2: How much?");
    let narrowed = gateway.with("x-allow-skills", "stock");
    has!(narrowed.get(&record).ok(), {"feedback": [{"rating": "bad", "expected_skill": null}]});
    narrowed.get("/metrics").fails(403, "forbidden");
}
