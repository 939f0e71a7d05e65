//! Calls that share a trip to a worker, or a statement, keep their own outcomes.

use std::collections::{HashMap, HashSet};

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
    return {**params, "pid": os.getpid()}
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

/// How many times a process has asked the kernel to read.
fn read_calls(pid: u64) -> u64 {
    let counters = fs::read_to_string(format!("/proc/{pid}/io")).unwrap_or_default();
    counters.lines().find_map(|line| line.strip_prefix("syscr: ")).map_or(0, |count| count.parse().unwrap())
}

/// Sends bursts until the gateway groups them. A worker reads once for each trip, so it then has fewer reads than calls.
fn until_grouped(gateway: &Gateway) {
    let mut reads_before = HashMap::new();
    eventually("calls are grouped", || {
        let results = burst(gateway, 0, "plain");
        let workers: HashSet<_> = results.iter().map(|result| result["data"]["pid"].as_u64().unwrap()).collect();
        let mut trips = Some(0);
        for pid in workers {
            let reads = read_calls(pid);
            assert!(reads > 0 || !is_running(pid), "this test needs the counters of /proc/PID/io");
            // A worker that is new, or has ended, has nothing to compare with.
            let own_trips = reads_before.insert(pid, reads).and_then(|before| reads.checked_sub(before));
            trips = trips.zip(own_trips).map(|(others, own)| others + own);
        }
        trips.is_some_and(|trips| trips <= 20)
    });
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs /proc")]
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
#[cfg_attr(not(target_os = "linux"), ignore = "needs /proc")]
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
fn a_quick_read_that_turns_slow_leaves_room_at_its_upstream() {
    let site = Site::new();
    site.set(json!({"workers": {"per_skill": 2}, "upstreams": [{"name": "depot", "concurrency": 8}]}));
    site.python("quick", "readonly: true\ndepends_on: [depot]", SKILL).echo("other", "depends_on: [depot]");
    let gateway = site.start();
    (0..10).for_each(|_| drop(burst(&gateway, 0, "plain")));
    let stuck = Vec::from_iter((0..20).map(|number| ("quick", json!({"kind": "stuck", "number": number}))));
    thread::scope(|scope| {
        scope.spawn(|| gateway.turn(&stuck));
        eventually("one is stuck", || !site.effects().is_empty());
        let other = gateway.post("/invoke", json!({"skill": "other", "timeout_ms": 60_000}));
        site.open_gate();
        other.data();
    });
}

mod postgres {
    use std::sync::atomic::{AtomicBool, Ordering};

    use super::*;

    /// A gateway on `server` where `action` runs before each write to `invocations` that `when` selects.
    fn with_trigger(server: &Postgres, when: &str, action: &str) -> Gateway {
        let site = server.site();
        site.python("pay", "readonly: false\nconcurrency: 8", "effect(context.idempotency_key); gate()");
        let gateway = site.python("read", "readonly: true", "effect()").echo("echo", "").start();
        site.sql(&format!(
            "CREATE TABLE go (); CREATE SEQUENCE fired;
             CREATE FUNCTION act() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN
               PERFORM nextval('fired'); {action}; RETURN NEW;
             END$$;
             CREATE TRIGGER act BEFORE INSERT ON invocations {when} EXECUTE FUNCTION act()"
        ));
        gateway
    }

    const STALL: &str = "WHILE NOT EXISTS (SELECT FROM go) LOOP PERFORM pg_sleep(0.01); END LOOP";

    fn fired(site: &Site) -> usize {
        site.sql("SELECT (last_value * is_called::int)::text FROM fired")[0].parse().unwrap()
    }

    #[test]
    #[ignore = "needs Postgres; run with `cargo test-postgres`"]
    fn a_claim_that_is_stuck_in_the_database_holds_back_no_other() {
        let server = Postgres::start();
        let gateway = with_trigger(&server, "FOR EACH ROW WHEN (NEW.idempotency_key = 'stuck')", STALL);
        let (site, has_ended) = (&gateway.site, AtomicBool::new(false));
        site.open_gate();
        thread::scope(|scope| {
            scope.spawn(|| has_ended.store(gateway.key("stuck").run("pay").data().is_null(), Ordering::SeqCst));
            eventually("it is stuck", || fired(site) == 1);
            gateway.key("free").run("pay").data();
            assert!(!has_ended.load(Ordering::SeqCst));
            site.sql("INSERT INTO go DEFAULT VALUES");
        });
        let forwarded =
            |key| site.sql(&format!("SELECT forwarded_key FROM invocations WHERE idempotency_key = '{key}'"));
        assert_eq!(site.effects(), ["free", "stuck"].map(forwarded).concat());
    }

    #[test]
    #[ignore = "needs Postgres; run with `cargo test-postgres`"]
    fn behind_a_slow_database_groups_grow_and_do_not_pile_up() {
        let server = Postgres::start();
        let gateway = with_trigger(&server, "FOR EACH STATEMENT", STALL);
        thread::scope(|scope| {
            for number in 1..=5 {
                scope.spawn(|| gateway.run("read").data());
                gateway.site.await_effects(number);
                eventually("the first two groups are stuck", || fired(&gateway.site) >= number.min(2));
                // A stuck group holds back the next for 100 ms. Only after that could a third one start.
                thread::sleep(Duration::from_millis(150));
            }
            let waiting = fired(&gateway.site);
            gateway.site.sql("INSERT INTO go DEFAULT VALUES");
            assert_eq!(waiting, 2);
        });
    }

    #[test]
    #[ignore = "needs Postgres; run with `cargo test-postgres`"]
    fn a_record_that_the_database_refuses_fails_no_other() {
        let when = "FOR EACH ROW WHEN (NEW.arguments ->> 'nth' = '3' AND NEW.status = 'success')";
        let server = Postgres::start();
        let gateway = with_trigger(&server, when, "RAISE EXCEPTION 'refused'");
        let expected = Vec::from_iter((0..8).map(|nth| nth != 3));
        let reads = gateway.turn(&Vec::from_iter((0..8).map(|nth| ("echo", json!({"nth": nth})))));
        assert_eq!(each(&reads["results"], "/success"), json!(expected));

        let writes = thread::scope(|scope| {
            scope.spawn(|| {
                gateway.site.await_effects(8);
                gateway.site.open_gate();
            });
            together(8, |nth| gateway.key(&nth.to_string()).call("pay", json!({"nth": nth}))["success"] == true)
        });
        assert_eq!(writes, expected);
    }
}
