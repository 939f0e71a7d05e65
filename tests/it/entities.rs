//! `concurrency: {by: [...]}`: one call at a time for each value, and different values side by side.

use crate::{
    shared_workers::{self, Style},
    support::*,
};

const BY_ACCOUNT: &str = "readonly: false\nconcurrency: {by: [account]}
parameters: {type: object, properties: {account: {type: [integer, string]}, name: {}, steps: {}}}";

/// The arguments of the fixture in `shared_workers`.
fn on(account: impl Into<Value>, name: &str, steps: &[&str]) -> Value {
    json!({"account": account.into(), "name": name, "steps": steps})
}

/// Calls under a key that is the call's name.
fn write(client: &Client, arguments: Value) -> Reply {
    client.key(text(&arguments["name"])).call("s", arguments)
}

fn start(client: &Client, arguments: Value) -> String {
    client.key(text(&arguments["name"])).start("s", arguments)
}

/// Asserts that a call for this account cannot start.
#[track_caller]
fn assert_must_wait(client: &Client, account: impl Into<Value>) {
    let call = json!({"skill": "s", "arguments": on(account, "too soon", &["effect"]), "timeout_ms": 300});
    says!(client.key("too soon").post("/invoke", call).fails(504, "timeout"), "did not run");
}

/// Returns once a call under this name is queued, which a duplicate of it then learns.
fn await_queued(client: &Client, name: &str) {
    // This request is refused at once, unless another call has its key.
    let duplicate = json!({"skill": "unknown", "timeout_ms": 20});
    eventually("the call is queued", || client.key(name).post("/invoke", duplicate.clone()).code() == "in_progress");
}

#[test]
fn calls_for_one_value_run_in_order_of_arrival_and_hold_back_no_other_value() {
    let site = shared_workers::site(Style::Threads, &format!("{BY_ACCOUNT}\ncalls_per_worker: 1"));
    let gateway = site.set(json!({"workers": {"per_skill": 2}})).start();
    start(&gateway, on(1, "first", &["effect", "gate"]));
    site.await_effects(1);
    thread::scope(|scope| {
        // More calls wait for the account than the skill has slots.
        for name in ["a", "b", "c", "d"] {
            let gateway = &gateway;
            scope.spawn(move || write(gateway, on("1", name, &["effect"])).data());
            await_queued(gateway, name);
        }
        write(&gateway, on(2, "other", &["effect"])).data();
        site.open_gate();
    });
    assert_eq!(site.effects(), ["first", "other", "a", "b", "c", "d"]);
}

#[test]
fn a_retry_is_replayed_without_waiting_for_its_entity() {
    let site = shared_workers::site(Style::Async, BY_ACCOUNT);
    let gateway = site.set(json!({"calls": {"queue_timeout": "1s"}})).start();
    let first = write(&gateway, on(1, "first", &["effect"]));
    has!(write(&gateway, on(1, "first", &["effect"])), {"meta": {"replayed": true}});
    start(&gateway, on(1, "second", &["effect", "gate"]));
    has!(write(&gateway, on(1, "first", &["effect"])), {"meta": {"replayed": true, "invocation_id": first.id()}});
    says!(write(&gateway, on(1, "third", &["effect"])).fails(503, "overloaded"), "`concurrency.by`");
    assert_eq!(site.await_effects(2), ["first", "second"]);
}

#[test]
fn reads_and_calls_without_the_argument_are_ordered_too() {
    let site = shared_workers::site(Style::Async, &BY_ACCOUNT.replace("false", "true"));
    let gateway = site.start();
    gateway.start("s", shared_workers::steps("first", &["gate"]));
    let call = json!({"skill": "s", "arguments": shared_workers::steps("second", &[]), "timeout_ms": 300});
    says!(gateway.post("/invoke", call).fails(504, "timeout"), "did not run");
    gateway.call("s", on(1, "other", &[])).data();
}

/// Times out a write for account 1 whose code runs on, beside a call that keeps their worker alive for four seconds
/// more.
fn leave_a_write_running(gateway: &Gateway, steps: &[&str]) {
    let stuck = start(gateway, on(1, "stuck", steps));
    gateway.site.await_effects(1);
    // The second call must still have time left when the first has none.
    thread::sleep(Duration::from_secs(4));
    start(gateway, on(2, "other", &["gate"]));
    has!(gateway.ended(&stuck), {"status": "timeout", "in_doubt": true});
}

fn a_write_that_timed_out_keeps_its_place(style: Style, steps: &[&str], release: &str) {
    let site = shared_workers::site(style, &format!("{BY_ACCOUNT}\ntimeout: 6s"));
    let gateway = site.start();
    leave_a_write_running(&gateway, steps);
    assert_must_wait(&gateway, 1);
    site.write(&format!("out/{release}"), "");
    write(&gateway, on(1, "next", &["effect"])).data();
    let effects = site.effects();
    match release {
        "unblock" => assert_eq!(effects[1..], ["stuck went on", "next"]),
        _ => assert!(effects[1..] == ["next"] && !is_running(&effects[0]), "{effects:?}"),
    }
}

#[test]
fn a_write_that_timed_out_keeps_its_place_until_its_code_ends_or_its_worker_is_killed() {
    let cases = [
        (Style::Threads, &["block"][..], "unblock"),
        (Style::Threads, &["block"], "gate"),
        (Style::Async, &["block"], "unblock"),
        (Style::Async, &["hand over", "wait"], "unblock"),
    ];
    together(cases.len(), |n| a_write_that_timed_out_keeps_its_place(cases[n].0, cases[n].1, cases[n].2));
}

#[test]
fn a_write_that_was_cancelled_cleanly_frees_its_entity_and_keeps_its_worker() {
    let site = shared_workers::site(Style::Async, &format!("{BY_ACCOUNT}\ntimeout: 1s"));
    let gateway = site.start();
    write(&gateway, on(1, "slow", &["print", "hang"])).fails(504, "timeout");
    let next = write(&gateway, on(1, "next", &["effect"])).data();
    assert_eq!(site.effects(), [&next["pid"].to_string(), "cleaned up", "next"]);
}

#[test]
fn a_write_that_timed_out_keeps_its_place_while_its_nested_write_runs_on() {
    let site = Site::new();
    site.python("s", &format!("{BY_ACCOUNT}\ntimeout: 2s"), "context.call('inner', params)");
    let gateway = site.python("inner", "", "effect(params['name']); gate(); effect('done')").start();
    write(&gateway, on(1, "first", &[])).fails(504, "timeout");
    site.await_effects(1);
    assert_must_wait(&gateway, 1);
    site.open_gate();
    write(&gateway, on(1, "next", &[])).data();
    assert_eq!(site.effects(), ["first", "done", "next", "done"]);
}

#[test]
fn by_must_name_parameters() {
    let site = Site::new();
    site.python("a", "concurrency: {by: [acount]}\nparameters: [{name: account}]", "pass");
    says!(site.cli(&["check"]).unwrap_err(), "`concurrency.by` names `acount`");
}

mod system {
    use super::*;

    #[test]
    #[ignore = "needs Node; run with `cargo test-system`"]
    fn a_node_write_that_timed_out_keeps_its_place_until_its_worker_is_killed() {
        a_write_that_timed_out_keeps_its_place(Style::Node, &["block"], "gate");
    }
}

mod postgres {
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

    use super::*;

    fn replicas(server: &Postgres, keys: &str, settings: Value) -> (Site, Vec<Gateway>) {
        let site = shared_workers::with_skill(server.site(), Style::Threads, &format!("{BY_ACCOUNT}\n{keys}"));
        site.set(settings);
        let replicas = together(2, |n| site.replica(&format!("r{n}")));
        (site, replicas)
    }

    #[test]
    #[ignore = "needs Postgres; run with `cargo test-postgres`"]
    fn a_value_that_is_busy_on_another_replica_holds_back_only_its_own_calls() {
        let server = Postgres::start();
        let (site, replicas) = replicas(&server, "calls_per_worker: 1", json!({"workers": {"per_skill": 2}}));
        for account in [1, 2] {
            start(&replicas[0], on(account, &format!("first {account}"), &["effect", "gate"]));
        }
        site.await_effects(2);
        thread::scope(|scope| {
            let second = &replicas[1];
            for account in [1, 2] {
                scope.spawn(move || write(second, on(account, &format!("waiting {account}"), &["effect"])).data());
            }
            eventually("both locks are wanted", || site.sql("SELECT skill FROM locks WHERE wanted").len() == 2);
            write(second, on(3, "other", &["effect"])).data();
            assert_eq!(site.effects()[2..], ["other"]);
            site.open_gate();
        });
        assert!(site.effects().len() == 5 && site.sql("SELECT skill FROM locks").is_empty());
    }

    #[test]
    #[ignore = "needs Postgres; run with `cargo test-postgres`"]
    fn replicas_never_overlap_on_a_value_and_a_busy_one_lets_the_other_in() {
        let server = Postgres::start();
        let (site, replicas) = replicas(&server, "", json!({}));
        site.code("s", "effect(f\"{params['account']} in\"); time.sleep(0.005); effect(f\"{params['account']} out\")");
        replicas.iter().for_each(|replica| replica.reload());
        let is_done = AtomicBool::new(false);
        // Six clients never let the first replica's queue for either account run empty.
        together(7, |client| {
            for n in (0..).take_while(|_| !is_done.load(SeqCst)) {
                write(&replicas[client / 6], on((client + n * (client / 6)) % 2, &format!("{client} {n}"), &[])).data();
                is_done.fetch_or(client == 6 && n == 20, SeqCst);
            }
        });
        for account in ["0 ", "1 "] {
            let effects = site.effects();
            let own: Vec<_> = effects.iter().filter_map(|line| line.strip_prefix(account)).collect();
            assert!(own.len() >= 20 && own.chunks(2).all(|pair| pair == ["in", "out"]), "{own:?}");
        }
    }

    #[test]
    #[ignore = "needs Postgres; run with `cargo test-postgres`"]
    fn a_write_that_timed_out_holds_its_lock_past_a_lease_but_not_past_its_gateway() {
        let server = Postgres::start();
        let (site, mut replicas) = replicas(&server, "timeout: 6s", json!({"calls": {"lease": "1500ms"}}));
        leave_a_write_running(&replicas[0], &["block"]);
        thread::sleep(Duration::from_millis(2200));
        assert_must_wait(&replicas[1], 1);
        drop(replicas.remove(0));
        write(&replicas[0], on(1, "next", &["effect"])).data();
        assert_eq!(site.effects()[1..], ["next"]);
        assert_eq!(site.sql("SELECT status FROM invocations WHERE idempotency_key = 'stuck'"), ["timeout"]);
    }
}
