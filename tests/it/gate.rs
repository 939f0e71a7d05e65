//! The gate on new revisions.

use crate::support::*;

const CASES: &str = "cases:\n  - {arguments: {n: 1}, expect_data: 2}\n  - {arguments: {n: 2}, expect_data: 4.0}";

fn rules(skill: &Value) -> Value {
    each(&skill["diagnostics"], "/rule")
}

#[test]
fn a_read_whose_cases_fail_does_not_replace_the_one_that_serves() {
    let site = Site::new();
    let gateway =
        site.python("double", "readonly: true", "return 2 * params['n']").file("double/evals.yaml", CASES).start();
    assert_eq!(gateway.audit(""), json!([]));
    site.code("double", "return 1 + params['n']");
    let held = gateway.until("double", "stale");
    has!(held["diagnostics"], [{"rule": "cases-failed"}, {"rule": "case-failed", "file": "evals.yaml", "line": 3}]);
    says!(held["diagnostics"], "1 of its 2", "data is 3; expected 4.0");
    has!(each(&gateway.audit(""), "/caller"), ["skillgate-gate", "skillgate-gate"]);

    let gateway = gateway.restart();
    gateway.until("double", "stale");
    assert_eq!(gateway.call("double", json!({"n": 5})).data(), 10);
    site.code("double", "return params['n'] + params['n'] + (params['n'] == 5)");
    gateway.reload();
    assert_eq!(gateway.call("double", json!({"n": 5})).data(), 11);
}

#[test]
fn the_cases_of_a_possible_write_never_run() {
    let site = Site::new();
    let gateway = site.python("pay", "", "effect()").file("pay/evals.yaml", CASES).start();
    site.code("pay", "effect('new')");
    gateway.reload();
    assert_eq!((gateway.skill("pay")["status"].take(), site.effects().len()), (json!("ready"), 0));
}

#[test]
fn breaking_changes_and_stolen_questions_warn_or_hold() {
    for (holds, status) in [(false, "ready"), (true, "stale")] {
        let site = Site::new();
        site.set(json!({"gate": {"hold_breaking": holds, "hold_regressions": holds}}));
        site.echo("stock", "description: Items in the warehouse")
            .file("stock/evals.yaml", "- question: Any red items left?");
        let gateway = site.echo("paint", "description: Colors\nparameters: [{name: hue}]").start();
        site.echo("paint", "description: Colors\ntrigger_keywords: [red]");
        gateway.reload();
        let skill = gateway.skill("paint");
        assert_eq!(
            (&skill["status"], rules(&skill)),
            (&json!(status), json!(["breaking-change", "routing-regression"]))
        );
        says!(skill["diagnostics"], "`hue` was removed", "Any red items left?");
    }
}
