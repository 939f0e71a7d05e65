//! Writes whose outcome nobody knows.

mod exceptions;

use rustix::process::Signal;

use crate::support::*;

fn resolve(client: &Client, id: &str, verdict: Value) -> Reply {
    client.post(&format!("/invocations/{id}/resolve"), verdict)
}

#[test]
fn a_write_that_timed_out_stays_in_doubt_until_it_is_resolved() {
    let site = Site::new();
    let gateway = site.python("refund", "readonly: false\ntimeout: 1s", "effect(); gate(); return 'paid'").start();
    let [applied, not_applied] = ["a", "n"].map(|key| gateway.key(key).run("refund"));
    says!(applied.fails(504, "timeout"), "Do not call it again");
    site.open_gate();
    has!(gateway.key("a").run("refund"), {"error": {"retryable": false, "details": {"may_have_run": true}}});
    assert_eq!(items(&gateway.audit("in_doubt=true")).len(), 2);

    let found =
        resolve(&gateway, applied.id(), json!({"outcome": "applied", "note": "in the ledger", "data": "by hand"}));
    has!(found.ok(), {"status": "success", "in_doubt": false, "resolution": {"resolved_by": "local", "note": "in the ledger"}});
    has!(gateway.key("a").run("refund"), {"data": "by hand", "meta": {"replayed": true}});
    resolve(&gateway, applied.id(), json!({"outcome": "not_applied", "note": "oops"})).fails(400, "invalid_request");

    resolve(&gateway, not_applied.id(), json!({"outcome": "not_applied", "note": "not there"})).ok();
    let again = gateway.key("n").run("refund");
    has!(again, {"data": "paid", "meta": {"replayed": false}});
    resolve(&gateway, again.id(), json!({"outcome": "not_applied", "note": "no"})).fails(400, "invalid_request");
    assert_eq!(site.effects().len(), 3);
}

#[test]
fn a_killed_gateway_takes_its_skills_along_and_leaves_doubt() {
    let site = Site::new();
    let body = "
        import subprocess
        if params: effect(os.getpid()); effect(*subprocess.Popen(['sleep', f'300.{os.getpid()}']).args[1:]); gate()
        return 'paid'";
    let gateway = site.python("refund", "readonly: false", body).set(json!({"calls": {"lease": "2s"}})).start();
    let id = gateway.key("k").start("refund", json!({"hang": true}));
    let pids = site.await_effects(2);
    drop(gateway);
    eventually("the worker and its child are gone", || !pids.iter().any(is_running));

    let gateway = site.start();
    has!(gateway.ended(&id), {"status": "outcome_unknown", "in_doubt": true});
    let repeat = gateway.key("k").call("refund", json!({"hang": true}));
    repeat.fails(409, "outcome_unknown");
    has!(repeat["error"], {"retryable": false, "details": {"may_have_run": true}});
    assert_eq!(gateway.key("another").run("refund").data(), "paid");
    assert_eq!(site.effects(), pids);
}

#[test]
fn a_lease_is_renewed_for_as_long_as_the_write_runs() {
    let site = Site::new();
    let gateway = site.python("slow", "", "time.sleep(4); return 1").set(json!({"calls": {"lease": "3s"}})).start();
    assert_eq!(gateway.run("slow").data(), 1);
}

#[test]
fn a_frozen_gateways_late_result_settles_only_what_nobody_resolved() {
    let site = Site::new();
    site.python("refund", "readonly: false\nconcurrency: 2", "effect(); gate(); effect(); return 'paid'");
    // Two processes on one database, as replicas are.
    let (frozen, witness) = (site.set(json!({"calls": {"lease": "3s"}})).start(), site.start());
    let ids = ["late", "resolved"].map(|key| frozen.key(key).start("refund", json!({})));
    site.await_effects(2);
    frozen.freeze();
    site.open_gate();
    site.await_effects(4);
    ids.iter().for_each(|id| has!(witness.ended(id), {"status": "outcome_unknown"}));
    resolve(&witness, &ids[1], json!({"outcome": "applied", "note": "seen", "data": "by hand"})).ok();
    frozen.signal(Signal::CONT);
    eventually("the late result is recorded", || witness.key("late").run("refund")["data"] == "paid");
    frozen.stop();
    assert_eq!(witness.key("resolved").run("refund").data(), "by hand");
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_refuses_calls_and_the_gateway_recovers() {
    use std::os::unix::process::CommandExt;

    use rustix::process::{Pid, Resource, Rlimit, prlimit};

    let site = Site::new();
    site.python("refund", "readonly: false", "effect()").set(json!({"database_url": null}));
    let mut command = site.serve(".skillgate");
    // SAFETY: one system call. With the signal ignored, a write past the limit fails as it does on a full disk.
    unsafe { command.pre_exec(|| Ok(_ = libc::signal(libc::SIGXFSZ, libc::SIG_IGN))) };
    let gateway = Gateway::launch(&site, &mut command).ready();
    let limit =
        |current| prlimit(Pid::from_raw(gateway.pid() as i32), Resource::Fsize, Rlimit { current, maximum: None });
    limit(Some(1)).unwrap();
    gateway.key("k").run("refund").fails(503, "store_unavailable");
    eventually("it is not ready", || gateway.get("/readyz").status == 503);
    assert!(site.effects().is_empty());
    limit(None).unwrap();
    eventually("the same key works", || gateway.key("k").run("refund").status == 200);
    assert_eq!(site.effects().len(), 1);
}

#[test]
fn a_skill_can_say_that_it_may_have_run() {
    let (site, said) = (Site::new(), json!({"success": false, "error": "No answer.", "may_have_run": true}));
    site.python("worker", "readonly: false", "effect(); return params");
    site.manifest("command", "run: {command: [cat]}").manifest("failing", "run: {command: [sh, -c, 'cat; exit 3']}");
    let gateway = site.python("read", "readonly: true", "return params | {'retryable': True}").start();
    for skill in ["worker", "command", "failing"] {
        let reply = gateway.key(skill).call(skill, said.clone());
        says!(reply.fails(200, "skill_error"), "No answer.", "Do not call it again");
        has!(reply["error"], {"retryable": false, "details": {"may_have_run": true, "extra": null}});
        has!(gateway.record(&reply), {"in_doubt": true});
    }
    has!(gateway.key("worker").call("worker", said.clone())["meta"], {"replayed": true});
    assert_eq!(site.effects().len(), 1);
    let as_status = json!({"status": "error", "error": "No answer.", "may_have_run": true});
    has!(gateway.call("command", as_status)["error"]["details"], {"may_have_run": true});

    let read = gateway.call("read", said);
    has!(read, {"error": {"code": "skill_error", "message": "No answer.", "retryable": true}, "meta": {"attempts": 3}});
    assert!(!read.text.contains("may_have_run"), "{}", read.text);
}
