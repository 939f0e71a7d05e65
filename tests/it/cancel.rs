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
fn a_call_that_got_its_id_while_it_waited_runs_once_and_its_duplicate_ends_with_the_same_result() {
    let site = site();
    let body = "effect(params['n']); gate(params['n']); context.call('charge', params); return 'paid'";
    site.python("pay", "readonly: false\nconcurrency: 2\nidempotency: optional", body);
    site.echo("charge", "parameters: {properties: {n: {type: string}, card: {type: string, x-sensitive: true}}}");
    site.set(json!({"calls": {"key_wait": "0s"}}));
    let (one, two) = (site.replica("one"), site.replica("two"));
    (0..2).for_each(|_| _ = one.start("pay", json!({"n": "busy"})));
    site.await_effects(2);
    let arguments = json!({"n": "keyed", "card": "card-number"});
    let waiting = one.key("k").start("pay", arguments.clone());
    assert_eq!(one.key("k").start("pay", arguments.clone()), waiting, "a retry finds the call that waits");
    one.key("k").with("prefer", "respond-async").call("pay", json!({"n": "other"})).fails(409, "in_progress");
    let running = two.key("k").start("pay", arguments);
    site.await_effects(3);
    // The call that waited now finds its key taken, by one that is still running.
    site.write("out/busy", "");
    one.await_calls_in_progress(1);
    site.write("out/keyed", "");
    has!(one.ended(&waiting), {"status": "success", "executed": false, "replay_of": running, "result": "paid"});
    assert!(!crate::secrets::kept(&one).contains("card-number"));
    assert_eq!(site.effects(), ["busy", "busy", "keyed"]);
}

#[test]
fn a_call_that_waited_takes_its_key_when_its_turn_comes() {
    let site = site();
    let gateway = site.start();
    gateway.start("write", json!({"n": 0}));
    site.await_effects(1);
    let id = gateway.key("k").start("write", json!({"n": 1}));
    site.open_gate();
    has!(gateway.ended(&id), {"status": "success", "executed": true, "result": {"n": 1}});
    has!(gateway.key("k").call("write", json!({"n": 1})).ok(), {"meta": {"replayed": true, "invocation_id": id}});
    assert_eq!(site.effects(), ["0", "ended", "1", "ended"]);
}

#[test]
fn a_pipeline_is_cancelled_until_one_of_its_writes_has_started() {
    let site = site();
    let gateway = site.echo("echo", "").manifest("steps", "pipeline: [{skill_id: echo}, {skill_id: write}]").start();
    let started = gateway.key("first").start("steps", json!({}));
    site.await_effects(1);
    cancel(&gateway, &started).fails(409, "in_progress");
    site.manifest("other", "pipeline: [{skill_id: echo}, {skill_id: write}]");
    gateway.reload();
    let queued = gateway.key("second").start("other", json!({}));
    eventually("its read has run", || items(&gateway.audit("skill=echo")).len() == 2);
    has!(cancel(&gateway, &queued).ok(), {"status": "cancelled", "in_doubt": false});
    site.open_gate();
    gateway.await_calls_in_progress(0);
    assert_eq!(site.effects().len(), 2);
    has!(gateway.key("second").run("other").ok(), {"meta": {"replayed": false}});
}

#[test]
fn a_cancelled_read_keeps_its_logs_and_its_place_and_counts_against_nothing() {
    let site = Site::new();
    let body = "print('began', flush=True); effect(params['id']); gate(params['id']); effect('ended')";
    let keys = "readonly: true\ncalls_per_worker: 4\nconcurrency: {by: [account]}\nparameters: {properties: {account: {}, id: {}}}";
    site.python("report", keys, body).shell("command", "", "echo began >&2; echo command >>$OUT/effects; sleep 300");
    let gateway = site.set(json!({"workers": {"per_skill": 1}})).start();
    let start = |account: u8, id: &str| gateway.start("report", json!({"account": account, "id": id}));
    // Another account's call keeps the worker, and so the thread of the cancelled call, alive.
    let (cancelled, _) = (start(1, "first"), start(2, "other"));
    site.await_effects(2);
    has!(cancel(&gateway, &cancelled).ok(), {"logs": "began\n"});
    let next = start(1, "next");
    has!(gateway.get(&format!("/invocations/{next}")).ok(), {"status": "running", "executed": false});

    let command = gateway.start("command", json!({}));
    site.await_effects(3);
    has!(cancel(&gateway, &command).ok(), {"logs": "began\n"});
    has!(gateway.get("/audit/stats").ok(), {"errors": 0});
}

#[test]
fn a_call_that_waited_for_the_same_cached_read_runs_it_when_that_is_cancelled() {
    let site = Site::new();
    let gateway = site.python("rates", "readonly: true\ncache: 1m", "effect(); gate(); return 'rates'").start();
    let leader = gateway.start("rates", json!({}));
    site.await_effects(1);
    let follower = gateway.start("rates", json!({}));
    cancel(&gateway, &leader).ok();
    site.open_gate();
    has!(gateway.ended(&follower), {"status": "success", "result": "rates"});
}

#[test]
fn a_cancelled_trial_leaves_the_breaker_to_the_next_call() {
    let site = Site::new();
    let body = "if params.get('fails'): raise ConnectionError()\nif params.get('waits'): effect(); gate()";
    site.python("ask", "readonly: true\nretries: 0\ndepends_on: [erp]", body);
    let gateway = site.set(json!({"upstreams": [{"name": "erp", "failures": 1, "pause": "2s"}]})).start();
    gateway.call("ask", json!({"fails": true}));
    let mut trial = String::new();
    eventually("the pause is over", || {
        let reply = gateway.with("prefer", "respond-async").call("ask", json!({"waits": true}));
        trial = reply.id().into();
        reply.status == 202
    });
    site.await_effects(1);
    cancel(&gateway, &trial).ok();
    gateway.run("ask").ok();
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
    one.await_calls_in_progress(3);
    drop(left);
    // All three use the same request id, each in its own session.
    stranger.cancel();
    leaving.with("x-on-behalf-of", "another").cancel();
    cancelling.at(&two).cancel();
    assert_eq!(error_code(&cancelled.next_message()["result"]), "cancelled");
    site.open_gate();
    one.await_calls_in_progress(0);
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
    gateway.await_calls_in_progress(5);
    drop((started, waiting));
    gateway.await_calls_in_progress(2);
    drop(running);
    gateway.await_calls_in_progress(1);
    site.open_gate();
    gateway.await_calls_in_progress(0);
    assert_eq!(site.effects(), ["started", "running", "ended"]);
    assert_eq!(items(&gateway.audit("status=cancelled")).len(), 4);
    assert_eq!(error_code(&client.call("write", json!({"n": "started"}))), "repeated_call");
}
