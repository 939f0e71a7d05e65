//! Seeing what a rule does, before and after it is turned on.

use super::{budgets::with_budget, *};

#[test]
fn a_dry_run_says_which_policies_match_and_asks_nobody() {
    let policy = |name, above, then| json!({"name": name, "skills": "refund", "when": format!("params.amount > {above}"), "then": then});
    let policies = [policy("large", 200, "require_approval"), policy("huge", 5000, "deny")];
    let gateway = refunds("").set(json!({"policies": policies})).start();
    let dry_run = |amount| dry_run(&gateway, "refund", json!({"amount": amount}));
    has!(dry_run("5")["meta"], {"dry_run": true, "policies": null, "needs_approval": null});
    let large = dry_run("201");
    has!(large, {"data": {"amount": 201}, "meta": {"dry_run": true, "policies": ["large"], "needs_approval": true}});
    has!(gateway.record(&large), {"policies": ["large"]});
    has!(dry_run("5001")["error"], {"code": "policy_denied", "details": {"policies": ["large", "huge"]}});
    assert_eq!((gateway.get("/approvals").ok()["items"].take(), gateway.site.effects().len()), (json!([]), 0));
    has!(
        gateway.get("/policies").ok()["items"],
        policies.map(|it| json!({"name": it["name"], "when": it["when"], "then": it["then"]}))
    );
    says!(gateway.get(&format!("/ui/invocations/{}", large.id())).text, "/ui/audit?policy=large");
}

#[test]
fn a_rule_that_does_not_fit_the_skills_is_reported_at_load_and_fails_the_check() {
    let site = refunds("");
    site.echo("ping", "").set(json!({"policies": [
        {"name": "typo", "skills": "refund", "when": "params.forse", "then": "deny"},
        {"name": "lost", "skills": ["ping", "refunds"], "when": "false", "then": "deny"},
        {"name": "never", "skills": "*", "when": "params.amuont is defined", "then": "deny"},
        {"name": "own", "skills": ["skillgate_search", "skillgate_serach"], "when": "params.qeury == settings.word", "then": "deny"},
        {"name": "fine", "skills": "*", "when": "params.amount | default(0) > 200", "then": "deny"},
    ]}));
    let report = with_budget(&site, json!({"sum": "params.total"})).cli(&["check", "--json"]).unwrap_err();
    let diagnostics = parse(&report)["diagnostics"].take();
    let errors = Vec::from_iter(items(&diagnostics).iter().filter(|it| it["severity"] == "error"));
    assert_eq!(errors.len(), 7, "{diagnostics}");
    says!(
        json!(errors),
        "`typo` reads `params.forse`",
        "`daily` reads `params.total`",
        "did you mean `refund`?",
        "`never` reads"
    );

    says!(json!(errors), "did you mean `skillgate_search`?", "`params.qeury`", "`settings.word`");

    let gateway = site.start();
    says!(gateway.skill("refund")["diagnostics"], "rule-unknown-parameter", "`params.forse`", "`params.total`");
    says!(gateway.get("/policies").ok(), "rule-matches-nothing");
    eventually("all are logged", || gateway.log().matches("a rule does not fit the skills").count() == 7);
    says!(refund(&gateway, 1).fails(403, "policy_denied"), "`params.forse` is not a parameter");
    gateway.run("ping").data();
}

#[test]
fn a_rule_that_cannot_be_read_stops_the_start_and_the_check() {
    let policy = |more: Value| {
        let mut policy = json!({"name": "p", "skills": "refund", "then": "deny"});
        policy.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        policy
    };
    for (policies, budget, message) in [
        (json!([policy(json!({"when": "amount > 5"}))]), json!({}), "the `policies` entry `p` is wrong"),
        (json!([policy(json!({"when": null}))]), json!({}), "`policies[0].when`"),
        (json!([policy(json!({"then": "allow"}))]), json!({}), "`deny` or `require_approval`"),
        (json!([policy(json!({"if": "false"}))]), json!({}), "unknown field `if`"),
        (json!([policy(json!({})), policy(json!({}))]), json!({}), "more than one policy is named `p`"),
        (json!([]), json!({"max": "1,000"}), "`1,000` is not an amount"),
        (json!([]), json!({"every": "0s"}), "`every` must be more than zero"),
        (json!([]), json!({"every": 24}), "`24` needs a unit"),
        (json!([]), json!({"skills": []}), "would cover no call"),
        (json!([]), json!({"callers": "a, b"}), "write its `callers` as a list"),
        (json!([]), json!({"warn_at": 0.8}), "write one like 80%"),
        (json!([]), json!({"sum": "params.amount | abz"}), "there is no filter `abz`"),
    ] {
        let site = refunds("");
        with_budget(site.set(json!({"policies": policies})), budget);
        ["serve", "check"].into_iter().for_each(|command| says!(site.cli(&[command]).unwrap_err(), message));
    }
}

#[test]
fn a_new_policy_can_be_tried_on_past_records() {
    let site = refunds("");
    site.echo("ping", "").echo("card", "parameters: {properties: {pin: {type: integer, x-sensitive: true}}}");
    let gateway = site.closed().start();
    let large = refund(&for_user(&gateway, "ann").key("k"), "300");
    for _ in 0..2 {
        refund(&for_user(&gateway, "ann").key("k"), "300").data();
        refund(&gateway, 20).data();
    }
    gateway.run("refund").data();
    gateway.run("ping").data();
    gateway.call("card", json!({"pin": 1234})).data();
    refund(&gateway, "many").fails(422, "invalid_arguments");
    dry_run(&gateway, "refund", json!({"amount": 900})).data();
    let records = items(&gateway.audit("")).len();

    let trial = |query: &str, skills: &str, when: &str| {
        gateway.post(
            &format!("/policies/try{query}"),
            json!({"name": "new", "skills": [skills], "when": when, "then": "deny"}),
        )
    };
    let matched = json!([{"problem": "`params.amount` is missing"}, {"id": large.id(), "arguments": {"amount": 300}}]);
    has!(trial("", "refund", "params.amount > 200").ok(), {"examined": 4, "matched": 2, "failed": 1, "undecided": 0, "items": matched});
    has!(trial("?on_behalf_of=ann", "refund", "params.amount > 200").ok(), {"examined": 1, "matched": 1});
    has!(trial("?limit=1", "*", "context.on_behalf_of is none").ok(), {"examined": 6, "matched": 5, "items": [{}]});
    has!(trial("", "card", "params.pin == 1234").ok(), {"examined": 1, "matched": 0, "undecided": 1});
    has!(trial("", "ping", "context.claims.sub == 'x'").ok(), {"undecided": 1});
    says!(
        trial("", "refund", "params.amuont > 1").ok()["diagnostics"],
        "refund: the policy `new` reads `params.amuont`"
    );
    says!(trial("", "refund", "amount > 1").fails(400, "invalid_request"), "`params.amount`");
    let auditor = gateway.caller("auditor", "--role auditor");
    auditor.post("/policies/try", json!({"skills": ["*"]})).fails(403, "forbidden");

    let key = site.create_key("operator", "--role admin");
    let words = [
        "policies",
        "try",
        "--skills",
        "refund",
        "--when",
        "params.amount > 200",
        "--url",
        &gateway.url,
        "--key",
        &key,
    ];
    says!(site.cli(&words).unwrap(), large.id(), "applied to 2 of 4 calls", "For 1 of those");
    assert_eq!((items(&gateway.audit("")).len(), site.effects().len()), (records, 4));
}
