//! Budgets: what is spent, what is given back, and what a refusal says.

use super::*;

/// Gives the site the budget `daily`, of 1,000 a day. `more` has keys that replace or add to its own.
pub fn with_budget(site: &Site, more: Value) -> &Site {
    let mut budget = json!({"name": "daily", "skills": "refund", "sum": "params.amount", "max": 1000, "every": "24h"});
    budget.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    site.set(json!({"budgets": [budget]}))
}

fn spent(client: &Client) -> Value {
    each(&client.get("/budgets").ok()["items"][0]["accounts"], "/spent")
}

#[test]
fn thirty_calls_that_race_on_two_replicas_spend_exactly_the_budget_and_a_restart_forgets_nothing() {
    let site = refunds("");
    let budgets = [("daily", json!("params.amount"), json!(0.7)), ("calls", json!(1), json!(25))]
        .map(|(name, sum, max)| json!({"name": name, "skills": "refund", "sum": sum, "max": max, "every": "24h"}));
    site.with_shared_database().set(json!({"budgets": budgets}));
    let replicas = ["a", "b"].map(|name| site.replica(name));
    let replies = together(30, |n| refund(&replicas[n % 2].key(&n.to_string()), 0.1));
    assert_eq!(replies.iter().filter(|reply| reply.status == 200).count(), 7);
    replies.iter().filter(|reply| reply.status != 200).for_each(|reply| _ = reply.fails(429, "budget_exceeded"));
    replicas.into_iter().for_each(Gateway::stop);

    let gateway = site.start();
    has!(refund(&gateway, parse("0.000000000000000000001"))["error"]["details"], {"left": 0, "spent": 0.7});
    has!(gateway.get("/budgets").ok()["items"], [{"accounts": [{"spent": 0.7}]}, {"accounts": [{"spent": 7}]}]);
    assert_eq!(site.effects().len(), 7);
}

#[test]
fn a_refusal_says_what_is_left_and_when_more_is_free() {
    let gateway = with_budget(&refunds(""), json!({})).start();
    let starts = [300, 600].map(|amount| {
        let time = text(&gateway.record(&refund(&gateway, amount))["started_at"]).to_owned();
        time.parse::<chrono::DateTime<chrono::Utc>>().unwrap()
    });
    let refused = refund(&gateway, 500.5);
    says!(refused.fails(429, "budget_exceeded"), "needs 500.5 of the budget `daily`", "100 left of 1000 in 24h");
    let details = &refused["error"]["details"];
    has!(refused["error"], {"retryable": true, "details": {"budget": "daily", "left": 100, "spent": 900, "max": 1000}});
    let [more, fits] = ["more_free_at", "fits_at"].map(|name| {
        text(&details[name]).parse::<chrono::DateTime<chrono::Utc>>().unwrap() - chrono::TimeDelta::hours(24)
    });
    assert!(starts[0] - chrono::TimeDelta::seconds(1) < more && more < fits && fits < chrono::Utc::now(), "{details}");
    assert!((86_000..=86_401).contains(&refused.header("retry-after").unwrap().parse::<u32>().unwrap()));

    let too_large = refund(&gateway, 1001);
    says!(too_large.fails(429, "budget_exceeded"), "waiting will not help");
    assert!(too_large["error"]["retryable"] == false && too_large.header("retry-after").is_none());
    has!(gateway.record(&refund(&gateway, 100)), {"status": "success", "budgets": ["daily"]});
    has!(gateway.record(&refused), {"executed": false, "budgets": []});
    assert_eq!(items(&gateway.audit("budget=daily")).len(), 3);
}

#[test]
fn the_window_rolls_and_what_has_left_it_is_deleted() {
    let site = refunds("");
    let gateway = with_budget(&site, json!({"every": "1s"})).start();
    refund(&gateway, 1000).data();
    eventually("the amount leaves the window", || spent(&gateway) == json!([]));
    refund(&gateway.key("k"), 1000).data();
    site.set(json!({"retention": {"interval": "50ms"}}));
    let _gateway = gateway.restart();
    eventually("nothing is kept", || {
        site.sql("SELECT id FROM budget_accounts UNION SELECT amount FROM budget_spends").is_empty()
    });
}

#[test]
fn a_negative_or_missing_amount_is_refused() {
    let site = Site::new();
    let gateway =
        with_budget(site.python("refund", "parameters: {properties: {amount: {}}}", "effect()"), json!({})).start();
    for arguments in [
        "{}",
        r#"{"amount": -1}"#,
        r#"{"amount": null}"#,
        r#"{"amount": true}"#,
        r#"{"amount": "1,5"}"#,
        r#"{"amount": 1e300}"#,
    ] {
        says!(gateway.call("refund", parse(arguments)).fails(422, "invalid_arguments"), "The budget `daily`");
    }
    assert!(site.effects().is_empty());
    [json!(0), json!("12.50")].into_iter().for_each(|amount| _ = refund(&gateway, amount).data());
    assert_eq!(spent(&gateway), json!([12.5]));
}

#[test]
fn replays_cache_hits_and_dry_runs_spend_nothing() {
    let site = refunds("");
    site.echo("quote", &format!("cache: 1h\n{PARAMETERS}"));
    let gateway = with_budget(&site, json!({"skills": "*"})).start();
    for _ in 0..3 {
        refund(&gateway.key("k"), 900).data();
        gateway.call("quote", json!({"amount": 50})).data();
        dry_run(&gateway, "refund", json!({"amount": 50})).data();
    }
    assert_eq!(spent(&gateway), json!([950]));
    dry_run(&gateway, "refund", json!({"amount": 51})).fails(429, "budget_exceeded");
    refund(&gateway.key("other"), 51).fails(429, "budget_exceeded");
    // The refusal has not used up its key.
    refund(&gateway.key("other"), 50).data();
    has!(gateway.call("quote", json!({"amount": 50})), {"meta": {"cached": true}});
    assert_eq!(site.effects(), ["900", "50"]);
}

#[test]
fn only_a_call_that_did_nothing_gives_its_amount_back() {
    let site = refunds("");
    site.python("quote", &format!("readonly: true\n{PARAMETERS}"), "raise ValueError('no rate')");
    let unreachable =
        format!("run: {{http: {{method: POST, url: 'http://127.0.0.1:{}/'}}}}\n{PARAMETERS}", free_port());
    let gateway = with_budget(site.manifest("wire", &unreachable), json!({"skills": "*"})).start();
    let call = |skill, user, amount| gateway.call(skill, json!({"user": user, "amount": amount}));
    for nothing in [call("refund", "declined", 1000), call("wire", "", 1000)] {
        assert!(nothing["success"] == false && nothing.code() != "budget_exceeded", "{}", nothing.text);
        has!(gateway.record(&nothing), {"budgets": []});
    }
    assert_eq!(spent(&gateway), json!([]));
    call("quote", "", 1).fails(200, "skill_error");
    let doubts = [call("refund", "lost", 20), call("refund", "lost", 300)];
    assert_eq!(spent(&gateway), json!([321]));
    let resolve = |doubt: &Reply, outcome| {
        gateway
            .post(&format!("/invocations/{}/resolve", doubt.id()), json!({"outcome": outcome, "note": "checked"}))
            .ok()
    };
    has!(resolve(&doubts[0], "applied"), {"budgets": ["daily"]});
    has!(resolve(&doubts[1], "not_applied"), {"budgets": []});
    assert_eq!(spent(&gateway), json!([21]));
}

#[test]
fn a_write_that_a_bug_ended_stays_spent_and_one_that_declines_by_raising_does_not() {
    let site = Site::new();
    let body = "
        import json
        if params['user'] == 'declined': raise ValueError('no such order')
        effect('paid')
        return json.loads('<html>') if params['user'] == 'library' else {}['receipt']";
    let gateway = with_budget(site.python("refund", PARAMETERS, body), json!({})).start();
    for (user, amount) in [("declined", 900), ("bug", 600), ("library", 300)] {
        gateway.call("refund", json!({"user": user, "amount": amount})).fails(200, "skill_error");
    }
    gateway.call("refund", json!({"user": "bug", "amount": 600})).fails(429, "budget_exceeded");
    assert_eq!((spent(&gateway), site.effects().len()), (json!([900]), 2));

    site.python("outer", PARAMETERS, "return context.call('refund', params)");
    let gateway = with_budget(&site, json!({"name": "outer", "skills": "outer"})).start();
    for (user, amount) in [("declined", 900), ("bug", 600)] {
        gateway.call("outer", json!({"user": user, "amount": amount})).fails(200, "skill_error");
    }
    assert_eq!(spent(&gateway), json!([600]));
}

mod system {
    use super::*;

    #[test]
    #[ignore = "needs Node; run with `cargo test-system`"]
    fn only_an_error_that_node_code_throws_itself_gives_its_amount_back() {
        let site = Site::new();
        let code = "exports.run = async ({user}) => { if (user === 'declined') throw new Error('no:\\n  at least one'); if (user === 'object') return Promise.reject({status: 500});
                    return user === 'bug' ? user.a.b : require('fs').readFileSync('/nowhere'); };";
        let gateway = with_budget(site.manifest("refund", PARAMETERS).file("refund/run.js", code), json!({})).start();
        for (user, amount) in [("declined", 900), ("bug", 600), ("library", 200), ("object", 100)] {
            gateway.call("refund", json!({"user": user, "amount": amount})).fails(200, "skill_error");
        }
        assert_eq!(spent(&gateway), json!([900]));
    }
}

#[test]
fn accounts_stay_equal_to_their_rows_while_two_replicas_spend_give_back_and_purge() {
    let site = refunds("");
    site.with_shared_database().set(json!({"retention": {"interval": "10ms"}}));
    let budgets = [("brief", "50ms", "project"), ("daily", "24h", "user")]
        .map(|(name, every, per)| json!({"name": name, "skills": "refund", "sum": "params.amount", "max": 40, "every": every, "per": per}));
    let replicas = ["a", "b"].map(|name| site.set(json!({"budgets": budgets})).replica(name));
    let paid = together(8, |thread| {
        let mut random = fastrand::Rng::with_seed(thread as u64);
        let call = |n: usize| {
            // Both replicas get each key, so many claims find theirs taken.
            let (key, user) = (format!("{}-{n}", thread / 2), ["ann", "declined", "bob"][n % 3]);
            let client = for_user(&replicas[thread % 2], user).key(&key);
            thread::sleep(Duration::from_millis(random.u64(..30)));
            let reply = client.call("refund", json!({"user": user, "amount": 0.5}));
            reply["success"] == true && reply["meta"]["replayed"] == false
        };
        (0..45).map(call).filter(|has_paid| *has_paid).count()
    });
    assert_eq!((paid.iter().sum::<usize>(), site.effects().len()), (120, 120));
    has!(replicas[0].get("/budgets?name=daily").ok()["items"], [{"accounts": [{"spent": 30}, {"spent": 30}]}]);
    eventually("only those two accounts are left", || site.sql("SELECT spent FROM budget_accounts") == ["30", "30"]);
    assert_eq!(site.sql("SELECT amount FROM budget_spends").len(), 120);
}

#[test]
fn a_write_stays_spent_when_its_gateway_is_killed() {
    let site = Site::new();
    site.python("refund", PARAMETERS, "effect(); gate()").set(json!({"calls": {"lease": "2s"}}));
    let gateway = with_budget(&site, json!({})).start();
    let id = gateway.start("refund", json!({"amount": 1000}));
    site.await_effects(1);
    drop(gateway);
    let gateway = site.start();
    has!(gateway.ended(&id), {"in_doubt": true, "budgets": ["daily"]});
    refund(&gateway, 1).fails(429, "budget_exceeded");
}

#[test]
fn a_budget_refuses_before_anyone_is_asked_and_leaves_an_approval_unspent() {
    let gateway = with_budget(&refunds("confirmation_required: params.amount > 200"), json!({"max": 400})).start();
    let approval = approve(&gateway, &refund(&gateway, 300));
    assert_eq!(spent(&gateway), json!([]));
    refund(&gateway, 150).data();
    [300, 301].into_iter().for_each(|amount| _ = refund(&gateway, amount).fails(429, "budget_exceeded"));
    has!(gateway.get("/approvals").ok()["items"], [{"id": approval["id"], "status": "approved"}]);
}

#[test]
fn steps_nested_calls_turns_and_mcp_spend_from_the_same_budget() {
    let site = refunds("");
    site.manifest("flow", "idempotency: optional\npipeline: [{skill_id: refund, for_each: [100, 200], input_template: {amount: '{{ item }}'}}]");
    let gateway = with_budget(with_nested_calls(&site), json!({"max": 700})).start();
    gateway.run("flow").data();
    has!(call_nested(&gateway, "refund", json!({"amount": 100})), {"data": "paid"});
    gateway.tool("refund", json!({"amount": 150}));
    let halfway = gateway.run("flow");
    has!(halfway["error"]["details"], {"step": {"code": "budget_exceeded"}, "writes": [{"skill": "refund"}]});
    let turn = gateway.key("t").turn(&[("refund", json!({"amount": 60})), ("refund", json!({"amount": 1}))]).ok();
    says!(turn, "budget_exceeded", "skipped");
    assert_eq!((spent(&gateway), site.effects().len()), (json!([650]), 5));
}

#[test]
fn each_project_caller_or_user_has_an_account_of_its_own() {
    for (per, runs) in [
        ("project", [true, false, false, false, false, true]),
        ("caller", [true, false, true, false, false, true]),
        ("user", [true, true, false, true, false, true]),
    ] {
        let site = refunds("");
        let gateway = with_budget(site.closed(), json!({"per": per})).start();
        let [a, b] = ["a", "b"].map(|name| gateway.caller(name, "--role agent"));
        let other = gateway.caller("c", "--role agent --project other");
        let clients = [for_user(&a, "ann"), for_user(&a, "bob"), for_user(&b, "ann"), a, b, for_user(&other, "ann")];
        assert_eq!(clients.map(|client| refund(&client, 600).status == 200), runs, "{per}");
    }
}

#[test]
fn operators_see_the_spending_and_are_warned_once_before_it_runs_out() {
    let (site, chat) = (refunds(""), Server::start(|_, _| respond(200, &[], "")));
    site.closed().set(json!({"approvals": {"webhook_url": chat.url, "webhook_secret": "shared"}}));
    let gateway = with_budget(&site, json!({"per": "user", "warn_at": "75%", "notify": true})).start();
    let ann = for_user(&gateway, "<b>ann");
    refund(&for_user(&gateway, "bob"), 5).data();
    refund(&ann, 749.99).data();
    says!(gateway.get("/metrics").text, "skillgate_budget_nearly_spent{budget=\"daily\"} 0.0\n");
    assert!(!gateway.get("/ui").text.contains("nearly spent"));
    let crossing = refund(&ann, 0.01);
    refund(&ann, 50).data();

    eventually("the warning is sent", || !chat.requests().is_empty());
    let warning =
        json!({"name": "daily", "holder": "<b>ann", "spent": 750, "left": 250, "invocation_id": crossing.id()});
    has!(parse(&chat.requests()[0].body), {"type": "budget.warning", "budget": warning});
    assert_eq!(gateway.log().matches("a budget is nearly spent").count(), 1);
    let fullest = json!({"project": "default", "holder": "<b>ann", "spent": 800, "left": 200, "is_nearly_spent": true});
    has!(gateway.get("/budgets").ok()["items"], [{"name": "daily", "max": 1000, "every": "24h", "accounts": [fullest, {"spent": 5}]}]);
    has!(gateway.get("/budgets?limit=1").ok()["items"], [{"accounts": [fullest], "has_more": true}]);
    has!(gateway.get("/budgets?name=daily&holder=bob").ok()["items"], [{"accounts": [{"spent": 5}]}]);
    gateway.get("/budgets?name=weekly").fails(404, "not_found");
    says!(
        gateway.get("/metrics").text,
        "skillgate_budget_spent{budget=\"daily\"} 800.0\n",
        "skillgate_budget_max{budget=\"daily\"} 1000.0\n",
        "skillgate_budget_nearly_spent{budget=\"daily\"} 1.0\n"
    );
    says!(gateway.get("/ui").text, "The budget daily is nearly spent.");
    says!(gateway.get("/ui/rules").text, "&lt;b&gt;ann", "nearly spent", "800");
    let key = site.create_key("auditor", "--role auditor");
    says!(site.cli(&["budgets", "--url", &gateway.url, "--key", &key]).unwrap(), "daily  1000  24h", "800    200");

    let elsewhere = gateway.caller("elsewhere", "--role auditor --project other");
    for query in ["", "?project=default"] {
        has!(elsewhere.get(&format!("/budgets{query}")).ok()["items"], [{"accounts": []}]);
    }
    has!(gateway.caller("narrow", "--role auditor --allow other").get("/budgets").ok(), {"items": []});
    gateway.caller("agent", "--role agent").get("/budgets").fails(403, "forbidden");
}
