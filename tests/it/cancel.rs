//! Cancelling a call, over REST and over MCP, on its own replica and from another.

use crate::support::{
    mcp_client::{McpClient, error_code},
    *,
};

const GATED: &str = "effect(params.get('n')); gate(); effect('ended'); return params";

/// `write` runs one call at a time, and `read` too.
fn site() -> Site {
    let site = Site::new();
    site.python("write", "readonly: false\nidempotency: optional", GATED).python(
        "read",
        "readonly: true\nconcurrency: 1",
        GATED,
    );
    site.with_shared_database().clone()
}

fn cancel(client: &Client, id: &str) -> Reply {
    client.post(&format!("/invocations/{id}/cancel"), Value::Null)
}

fn await_calls_in_progress(gateway: &Gateway, count: usize) {
    let line = format!("skillgate_calls_in_progress {count}\n");
    eventually(&format!("{count} calls are in progress"), || gateway.get("/metrics").text.contains(&line));
}

#[test]
fn a_waiting_write_is_cancelled_from_any_replica_and_a_started_one_runs_on() {
    let site = site();
    let (one, two) = (site.replica("one"), site.replica("two"));
    let started = one.start("write", json!({"n": 0}));
    site.await_effects(1);
    // The first waits for its skill's slot, and the second for the lock that the other replica holds.
    for (n, (caller, canceller)) in [(&one, &one), (&one, &two), (&two, &one), (&two, &two)].into_iter().enumerate() {
        let waiting = caller.key(&format!("key-{n}")).start("write", json!({"n": "waiting"}));
        has!(canceller.get(&format!("/invocations/{waiting}")).ok(), {"status": "running", "executed": false});
        for _ in 0..2 {
            has!(cancel(canceller, &waiting).ok(), {"id": waiting, "status": "cancelled", "executed": false, "in_doubt": false});
        }
        caller.get(&format!("/invocations/{waiting}/result")).fails(409, "cancelled");
        says!(cancel(canceller, &started).fails(409, "in_progress"), "has started");
    }
    site.open_gate();
    has!(two.ended(&started), {"status": "success"});
    says!(cancel(&two, &started).fails(400, "invalid_request"), "already ended");
    // A cancelled call has not used up its key.
    has!(one.key("key-0").call("write", json!({"n": "waiting"})).ok(), {"meta": {"replayed": false}});
    assert_eq!(site.effects(), ["0", "ended", "waiting", "ended"]);
}

#[test]
fn a_write_that_waits_for_a_worker_has_not_started() {
    let site = Site::new();
    let gateway = site.python("note", "", GATED).set(json!({"workers": {"per_skill": 1}})).start();
    let started = gateway.start("note", json!({"n": 0}));
    site.await_effects(1);
    let waiting = gateway.start("note", json!({"n": 1}));
    has!(cancel(&gateway, &waiting).ok(), {"status": "cancelled", "executed": false, "in_doubt": false});
    site.open_gate();
    has!(gateway.ended(&started), {"status": "success"});
    gateway.call("note", json!({"n": 2})).ok();
    assert_eq!(site.effects(), ["0", "ended", "2", "ended"]);
}

#[test]
fn a_call_that_got_its_id_while_it_waited_runs_once_under_that_id() {
    let site = site();
    let (one, two) = (site.replica("one"), site.replica("two"));
    one.start("write", json!({"n": 0}));
    site.await_effects(1);
    let ids = [&one, &two].map(|replica| replica.key("k").start("write", json!({"n": 1})));
    site.open_gate();
    let mut records = ids.map(|id| one.ended(&id));
    records.sort_by_key(|record| record["executed"] == false);
    has!(records[0], {"status": "success", "executed": true, "result": {"n": 1}});
    has!(records[1], {"executed": false, "replay_of": records[0]["id"]});
    has!(two.key("k").call("write", json!({"n": 1})).ok(), {"meta": {"replayed": true, "invocation_id": records[0]["id"]}});
    assert_eq!(site.effects(), ["0", "ended", "1", "ended"]);
}

#[test]
fn a_waiting_write_whose_gateway_dies_is_not_in_doubt() {
    let site = site();
    site.set(json!({"calls": {"lease": "3s"}}));
    let (one, two) = (site.replica("one"), site.replica("two"));
    two.start("write", json!({"n": 0}));
    site.await_effects(1);
    let waiting = one.start("write", json!({"n": 1}));
    drop(one);
    has!(two.ended(&waiting), {"status": "internal_error", "executed": false, "in_doubt": false, "error": {"retryable": true}});
}

#[test]
fn a_running_read_is_stopped_with_its_children_and_is_not_retried() {
    let site = site();
    site.python("slow", "readonly: true", "effect(os.getpid()); gate()");
    site.python("outer", "readonly: true", "return context.call('slow', {})");
    site.manifest("steps", "pipeline: [{skill_id: slow}]");
    let (one, two) = (site.replica("one"), site.replica("two"));
    for (count, skill) in ["slow", "outer", "steps"].into_iter().enumerate() {
        let id = one.start(skill, json!({}));
        let worker = site.await_effects(count + 1).pop().unwrap();
        has!(cancel(&two, &id).ok(), {"status": "cancelled", "executed": true, "attempts": 1, "error": {"retryable": false}});
        eventually("the skill has stopped", || !is_running(&worker));
    }
    eventually("the children are recorded", || {
        each(&one.audit("skill=slow"), "/status") == json!(["cancelled", "cancelled", "cancelled"])
    });
    assert_eq!(site.effects().len(), 3);
}

#[test]
fn a_cancelled_call_does_not_spend_its_approval() {
    let site = Site::new();
    let gateway = site.python("refund", "confirmation_required: true\nconcurrency: 1", GATED).start();
    let approved = |n: u8| {
        let id = gateway.call("refund", json!({"n": n})).body["error"]["details"]["approval_id"].clone();
        gateway.post(&format!("/approvals/{}/approve", text(&id)), Value::Null).ok();
        gateway.start("refund", json!({"n": n}))
    };
    approved(0);
    site.await_effects(1);
    has!(cancel(&gateway, &approved(1)).ok(), {"status": "cancelled", "approval": null});
    site.open_gate();
    gateway.call("refund", json!({"n": 1})).ok();
}

#[test]
fn only_its_own_caller_or_an_admin_cancels_a_call() {
    let site = site();
    let gateway = site.closed().start();
    let agent = gateway.caller("agent", "--role agent");
    let id = agent.with("x-on-behalf-of", "ann").start("read", json!({}));
    cancel(&gateway.caller("other", "--role agent"), &id).fails(404, "not_found");
    cancel(&gateway.caller("auditor", "--role agent --role auditor"), &id).fails(403, "forbidden");
    cancel(&agent.with("x-on-behalf-of", "bob"), &id).fails(403, "forbidden");
    has!(agent.get(&format!("/invocations/{id}")).ok(), {"status": "running"});
    cancel(&agent.with("x-on-behalf-of", "ann"), &id).ok();
    cancel(&gateway, &agent.start("read", json!({}))).ok();
}

#[test]
fn a_legacy_client_cancels_with_a_notification_and_not_by_closing_its_stream() {
    let site = site();
    let (one, two) = (site.replica("one"), site.replica("two"));
    one.start("write", json!({"n": 0}));
    site.await_effects(1);
    let call = |n| json!({"name": "write", "arguments": {"n": n}});
    let [cancelling, leaving, stranger] = [(); 3].map(|()| McpClient::legacy(&one, json!({})));
    let (mut cancelled, left) = (cancelling.open_call(call("cancelled")), leaving.open_call(call("left")));
    await_calls_in_progress(&one, 3);
    drop(left);
    // All three use the same request id, each in its own session.
    stranger.cancel();
    leaving.with("x-on-behalf-of", "another").cancel();
    cancelling.at(&two).cancel();
    assert_eq!(error_code(&cancelled.next_message()["result"]), "cancelled");
    site.open_gate();
    await_calls_in_progress(&one, 0);
    assert_eq!(site.effects(), ["0", "ended", "left", "ended"]);
}

#[test]
fn a_modern_client_cancels_by_closing_its_stream_and_a_started_write_runs_on() {
    let site = site();
    let gateway = site.start();
    let client = McpClient::modern(&gateway, json!({}));
    let call = |name, n| client.open_call(json!({"name": name, "arguments": {"n": n}}));
    let started = call("write", "started");
    site.await_effects(1);
    let running = call("read", "running");
    site.await_effects(2);
    // The last is a repeat, which waits for the first call to end.
    let waiting = [call("write", "waiting"), call("read", "waiting"), call("write", "started")];
    await_calls_in_progress(&gateway, 5);
    drop((started, waiting));
    await_calls_in_progress(&gateway, 2);
    drop(running);
    await_calls_in_progress(&gateway, 1);
    site.open_gate();
    await_calls_in_progress(&gateway, 0);
    assert_eq!(site.effects(), ["started", "running", "ended"]);
    assert_eq!(items(&gateway.audit("status=cancelled")).len(), 4);
    assert_eq!(error_code(&client.call("write", json!({"n": "started"}))), "repeated_call");
}
