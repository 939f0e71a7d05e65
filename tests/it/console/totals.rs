//! Totals over a whole search, and counts that lead to the calls that they count.

use crate::support::*;

#[test]
fn totals_cover_the_whole_search_and_keep_outcomes_apart() {
    let site = Site::new();
    let body = "
        if params.get('end') == 'crash': os._exit(1)
        if params.get('end') == 'late': gate()
        return {'success': params.get('end') != 'fail'}";
    site.python(
        "refund",
        "parameters: [{name: order, type: integer}, {name: end, enum: [well, fail, crash, late]}]",
        body,
    );
    let gateway = site.echo("hidden", "").closed().start();
    let refund = |key: &str, end: &str| gateway.key(key).call("refund", json!({"order": 81, "end": end}));
    for (key, end) in [("a", "well"), ("a", "well"), ("b", "well"), ("c", "fail")] {
        refund(key, end);
    }
    let doubts = ["d", "e"].map(|key| refund(key, "crash"));
    refund("f", "never").fails(422, "invalid_arguments");
    gateway.call("refund", json!({"order": 82})).data();
    gateway.call("hidden", json!({"order": 81})).data();
    let running = gateway.start("refund", json!({"order": 81, "end": "late"}));

    let auditor = gateway.caller("ada", "--role auditor --allow refund");
    let expected = json!({"calls": 8, "succeeded": 2, "failed": 1, "in_doubt": 2, "running": 1, "not_run": 2});
    has!(auditor.get("/audit/totals?arg.order=81").ok(), (expected));
    let first = auditor.get("/ui/audit?argument=order%3D81&limit=3");
    let second = auditor.get(&format!("/ui/audit{}", first.link("Older records")));
    for page in [&first, &second] {
        says!(page.words(), "Found: 8, of which 2 succeeded, 1 failed, 2 in doubt, 1 running, 2 did not run.");
    }
    says!(auditor.get(&second.link("2 in doubt")).words(), "Found: 2, of which 0 succeeded, 0 failed, 2 in doubt");
    for outcome in ["succeeded", "failed", "in_doubt", "running", "not_run"] {
        assert_eq!(items(&auditor.audit(&format!("arg.order=81&outcome={outcome}"))).len(), expected[outcome]);
    }
    has!(gateway.caller("other", "--role auditor --project other").get("/audit/totals").ok(), {"calls": 0});
    has!(gateway.caller("bot", "--role agent").get("/audit/totals").ok(), {"calls": 0});
    says!(auditor.get("/audit/totals?outcome=ran").fails(400, "invalid_request"), "succeeded, failed");

    site.open_gate();
    gateway.ended(&running);
    for (doubt, outcome) in doubts.iter().zip(["applied", "not_applied"]) {
        gateway.post(&format!("/invocations/{}/resolve", doubt.id()), json!({"outcome": outcome, "note": "seen"})).ok();
    }
    site.env("SKILLGATE_URL", &gateway.url).env("SKILLGATE_KEY", text(&site.setting("admin_key")));
    let printed = site.cli(&["audit", "--totals", "--skill", "refund", "--arg", "order=81", "--json"]).unwrap();
    has!(parse(&printed), {"calls": 8, "succeeded": 4, "failed": 2, "in_doubt": 0, "running": 0, "truncated": false});
}

#[test]
fn every_count_and_bar_of_the_overview_leads_to_as_many_calls() {
    let site = Site::new();
    site.echo("typed", "cache: 1h\nparameters: [{name: n/m, type: integer, required: true}]");
    site.python("flaky", "readonly: true", "return {'success': context.attempt > 1, 'retryable': True}");
    let gateway = site.closed().start();
    let bot = gateway.caller("bot", "--role agent").with("x-conversation-id", "a&b=c");
    for arguments in [json!({"n/m": "1"}), json!({"n/m": 1}), json!({"n/m": "x"}), json!({}), json!([])] {
        bot.call("typed", arguments);
    }
    gateway.run("flaky").data();
    gateway.run("later").fails(404, "unknown_skill");
    site.python("later", "readonly: true", "return {'success': False}");
    gateway.reload();
    gateway.run("later");

    let overview = gateway.get("/ui");
    // A later call is in none of the counts, and so must be behind none of the links.
    bot.run("typed");
    let mut followed = Vec::new();
    for (words, address) in overview.links().into_iter().filter(|(_, address)| address.starts_with("/ui/audit?")) {
        let count = words.trim_start_matches("Calls: ").trim_start_matches("Errors: ").split([' ', ',']).next();
        if let Ok(count) = count.unwrap().parse::<u32>() {
            let found = gateway.get(&address).words();
            assert!(found.contains(&format!("Found: {count},")), "{words} at {address}: {found}");
            followed.push(format!("{words} {address}"));
        }
    }
    let followed = followed.join("\n");
    says!(followed, "Calls: ", "Errors: ", "error=true", "skill=later", "caller=bot", "retried=true", "cached=true");
    says!(followed, "invalid_argument=n", "repaired_argument=n", "repeats_of=");
}
