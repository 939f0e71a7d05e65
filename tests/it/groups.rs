//! Calls that share a trip to a worker, or a statement, keep their own outcomes.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::support::*;

const SKILL: &str = r#"
    kind, number = params["kind"], params["number"]
    if kind != "plain":
        effect(number)
    if kind == "print":
        print(f"<{number}>")
    elif kind == "raise":
        raise ValueError(f"<{number}>")
    elif kind == "slow":
        time.sleep(0.015)
    elif kind == "nested":
        return context.call("echo", params).data
    elif kind == "large":
        return {**params, "padding": "x" * 300_000}
    elif kind == "crash" and context.attempt == 1:
        os._exit(3)
    elif kind == "stuck":
        gate()
    # The worker's own frame tells whether the call came in a group.
    return {**params, "grouped": sys._getframe(2).f_code.co_name == "answer_group"}
"#;

fn gateway() -> Gateway {
    let site = Site::new();
    site.set(json!({"workers": {"per_skill": 2}, "limits": {"result_chars": 1_000_000}}));
    site.python("quick", "readonly: true", SKILL).echo("echo", "").start()
}

/// One turn of reads, with `odd` in its middle.
fn burst(gateway: &Gateway, first: usize, odd: &str) -> Vec<Value> {
    let call = |nth| ("quick", json!({"kind": if nth == 20 { odd } else { "plain" }, "number": first + nth}));
    items(&gateway.turn(&(0..40).map(call).collect::<Vec<_>>()).ok()["results"]).to_vec()
}

fn until_grouped(gateway: &Gateway) {
    eventually("calls are grouped", || burst(gateway, 0, "plain")[20]["data"]["grouped"] == true);
}

#[test]
fn an_odd_call_in_a_group_runs_once_and_touches_no_other() {
    let (gateway, mut expected) = (gateway(), Vec::new());
    for (round, odd) in ["print", "raise", "slow", "nested", "large", "crash"].repeat(2).into_iter().enumerate() {
        until_grouped(&gateway);
        let first = 100 * (round + 1);
        for (nth, result) in burst(&gateway, first, odd).iter().enumerate() {
            let (kind, number) = (if nth == 20 { odd } else { "plain" }, first + nth);
            let record = gateway.ended(text(&result["meta"]["invocation_id"]));
            has!(record, {"attempts": if kind == "crash" { 2 } else { 1 }});
            match kind {
                "raise" => has!(result["error"], {"message": format!("<{number}>")}),
                _ => has!(result["data"], {"number": number}),
            }
            match kind {
                "print" | "raise" => says!(record["logs"], format!("<{number}>")),
                _ => has!(record, {"logs": null}),
            }
        }
        expected.extend(vec![(first + 20).to_string(); if odd == "crash" { 2 } else { 1 }]);
    }
    assert_eq!(gateway.site.effects(), expected);
}

#[test]
fn a_call_that_hangs_in_a_group_holds_back_none_of_it() {
    let gateway = gateway();
    until_grouped(&gateway);
    thread::scope(|scope| {
        let turn = scope.spawn(|| burst(&gateway, 1000, "stuck"));
        let has_ended = |record: &&Value| record["arguments"]["number"].as_u64() >= Some(1000);
        eventually("the others end", || items(&gateway.audit("limit=100")).iter().filter(has_ended).count() == 39);
        gateway.site.open_gate();
        assert!(turn.join().unwrap().iter().all(|it| it["success"] == true && it["meta"]["attempts"] == 1));
    });
    assert_eq!(gateway.site.effects(), ["1020"]);
}

#[test]
fn a_claim_that_is_stuck_in_the_database_holds_back_no_other() {
    let site = Site::new();
    if site.setting("database_url").is_null() {
        return;
    }
    let gateway = site.python("pay", "readonly: false\nconcurrency: 8", "effect(context.idempotency_key)").start();
    site.sql(
        "CREATE TABLE go (); CREATE SEQUENCE stuck;
         CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN
           PERFORM nextval('stuck');
           WHILE NOT EXISTS (SELECT FROM go) LOOP PERFORM pg_sleep(0.01); END LOOP;
           RETURN NEW;
         END$$;
         CREATE TRIGGER stall BEFORE INSERT ON invocations FOR EACH ROW WHEN (NEW.idempotency_key = 'stuck')
           EXECUTE FUNCTION stall()",
    );
    let has_ended = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| has_ended.store(gateway.key("stuck").run("pay").data().is_null(), Ordering::SeqCst));
        eventually("it is stuck", || site.sql("SELECT is_called::text FROM stuck") == ["true"]);
        gateway.key("free").run("pay").data();
        assert!(!has_ended.load(Ordering::SeqCst));
        site.sql("INSERT INTO go DEFAULT VALUES");
    });
    assert_eq!(site.effects(), ["free", "stuck"]);
}
