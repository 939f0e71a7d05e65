//! One call: its envelope, its time limits, its retries and its record.

use rustix::process::Signal;

use crate::support::*;

#[test]
fn a_dropped_directory_is_listed_called_and_recorded() {
    let site = Site::new();
    let gateway = site.start();
    let keys = "version: 1.2.0\nreadonly: true\nparameters: [{name: a, type: integer, required: true}]";
    site.python("double", keys, "return {'twice': params['a'] * 2}");
    let revision = gateway.until("double", "ready")["revision"].clone();
    has!(gateway.tool_names("builtins=false"), ["double"]);

    let client = gateway.with("x-conversation-id", "chat-1").with("x-on-behalf-of", "user-7");
    let reply = client.post("/invoke", json!({"skill": "double", "arguments": {"a": 21}, "reason": "asked"}));
    has!(reply, {"success": true, "data": {"twice": 42}, "error": null});
    has!(reply["meta"], {"skill": "double", "skill_version": "1.2.0", "attempts": 1, "replayed": false, "cached": false});
    has!(gateway.audit(""), [{
        "id": reply.id(), "skill": "double", "version": "1.2.0", "revision": revision, "caller": "local",
        "conversation_id": "chat-1", "on_behalf_of": "user-7", "reason": "asked", "arguments": {"a": 21},
        "result": {"twice": 42}, "status": "success", "executed": true, "request_id": reply.header("x-request-id"),
    }]);
    eventually("the request is logged", || gateway.log().contains(reply.id()));
    let line = gateway.events().into_iter().find(|event| event["invocation_id"] == reply.id()).unwrap();
    has!(line, {"request_id": reply.header("x-request-id"), "status": 200, "path": "/invoke"});
}

#[test]
fn a_skill_is_called_by_either_name_and_its_version_can_be_asserted() {
    let gateway = Site::new().echo("stock", "name: inventory:query:stock\nversion: 1.10").start();
    for name in ["inventory:query:stock", "inventory__query__stock", "inventory:query:stock@1.10"] {
        has!(gateway.run(name), {"success": true, "meta": {"skill": "inventory:query:stock"}});
    }
    says!(gateway.run("inventory:query:stock@2").fails(404, "unknown_skill"), "is at version 1.10");
    says!(gateway.run("inventory:stock").fails(404, "unknown_skill"), "Did you mean `inventory:query:stock`?");
}

#[test]
fn a_skill_reports_data_or_a_failure_in_any_of_its_forms() {
    let gateway = Site::new().python("say", "readonly: true", "return params['it']").start();
    let say = |it: Value| gateway.call("say", json!({"it": it}));
    assert_eq!(say(json!([1, null])).data(), json!([1, null]));
    assert_eq!(say(json!({"success": true, "left": 3})).data(), json!({"left": 3}));
    assert_eq!(say(json!({"status": "error", "job": 7})).data(), json!({"status": "error", "job": 7}));
    has!(say(json!({"success": true, "data": 1, "page": 2})), {"data": 1, "meta": {"extra": {"page": 2}}});
    let failed = say(json!({"status": "error", "code": "gone", "error": "No such order."}));
    assert_eq!(failed.fails(200, "skill_error"), "No such order.");
    has!(failed, {"error": {"retryable": false, "details": {"skill_code": "gone"}}, "meta": {"attempts": 1}});
}

#[test]
fn an_exception_gives_the_model_its_message_and_the_record_its_traceback() {
    let gateway = Site::new().python("boom", "", "raise ValueError('no such store')").start();
    let reply = gateway.run("boom");
    assert_eq!(reply.fails(200, "skill_error"), "no such store");
    says!(gateway.record(&reply)["logs"], "Traceback", "run.py");
}

#[test]
fn only_reads_are_retried() {
    let site = Site::new();
    let body = "
        effect(params['who'])
        if context['attempt'] == 1: os._exit(9)
        if context['attempt'] == 2: return {'success': False, 'error': 'busy', 'retryable': True}
        return 'third'";
    site.python("read", "readonly: true", body).python("once", "readonly: true\nretries: 0", body);
    let gateway = site.python("write", "readonly: false\nretries: 3", body).python("unstated", "", body).start();
    let call = |skill| gateway.key(skill).call(skill, json!({"who": skill}));
    has!(call("read"), {"data": "third", "meta": {"attempts": 3}});
    has!(call("once"), {"error": {"code": "skill_crashed", "retryable": true}});
    for skill in ["write", "unstated"] {
        has!(call(skill), {"error": {"code": "skill_crashed", "retryable": false, "details": {"may_have_run": true}}});
    }
    assert_eq!(site.effects(), ["read", "read", "read", "once", "write", "unstated"]);
    has!(gateway.skill("write"), {"diagnostics": [{"severity": "warning", "rule": "no-effect"}]});
}

#[test]
fn a_read_that_times_out_is_retried_and_then_says_so() {
    let gateway = Site::new().python("hang", "readonly: true\ntimeout: 200ms", "gate()").start();
    let reply = gateway.run("hang");
    says!(reply.fails(504, "timeout"), "200ms");
    has!(reply, {"error": {"retryable": true}, "meta": {"attempts": 3}});
    has!(gateway.record(&reply), {"status": "timeout", "executed": true, "in_doubt": false});
}

#[test]
fn the_callers_timeout_ends_a_read_but_not_a_write() {
    let site = Site::new();
    let gateway = site.python("read", "readonly: true", "gate()").python("write", "", "gate(); return 'done'").start();
    gateway.post("/invoke", json!({"skill": "read", "timeout_ms": 100})).fails(504, "timeout");
    let reply = gateway.post("/invoke", json!({"skill": "write", "timeout_ms": 2000}));
    reply.fails(409, "in_progress");
    has!(gateway.record(&reply), {"status": "running"});
    site.open_gate();
    has!(gateway.ended(reply.id()), {"status": "success", "result": "done"});
}

#[test]
fn a_long_call_is_accepted_and_polled() {
    let site = Site::new();
    let gateway = site.python("slow", "readonly: true", "gate(); return 7").start();
    let reply = gateway.with("prefer", "respond-async").run("slow");
    reply.fails(202, "in_progress");
    let location = reply.header("location").unwrap();
    has!(gateway.get(&format!("{location}?wait=0.1")), {"status": "running"});
    gateway.get(&format!("{location}/result")).fails(409, "in_progress");
    site.open_gate();
    has!(gateway.get(&format!("{location}?wait=90")), {"status": "success"});
    assert_eq!(gateway.get(&format!("{location}/result")).data(), 7);
    assert_eq!(gateway.with("prefer", "respond-async, wait=90").run("slow").data(), 7);
}

#[test]
fn a_write_is_recorded_before_it_starts_and_outlives_its_client() {
    use std::io::Write;
    let site = Site::new();
    let gateway = site.python("refund", "readonly: false", "effect(); gate(); return 'paid'").start();
    let mut client = std::net::TcpStream::connect(gateway.address()).unwrap();
    let body = r#"{"skill": "refund", "idempotency_key": "k"}"#;
    write!(client, "POST /invoke HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
    site.await_effects(1);
    assert_eq!(site.sql("SELECT status FROM invocations"), ["running"]);
    drop(client);
    site.open_gate();
    has!(gateway.ended(text(&gateway.audit("")[0]["id"])), {"status": "success"});
    has!(gateway.key("k").run("refund"), {"data": "paid", "meta": {"replayed": true}});
    assert_eq!(site.effects().len(), 1);
}

#[test]
fn every_reply_has_its_record_even_if_the_gateway_dies_at_once() {
    let site = Site::new();
    let gateway = site.echo("echo", "").start();
    let mut ids = together(24, |_| gateway.run("echo").id().to_owned());
    drop(gateway);
    ids.sort();
    assert_eq!(site.sql("SELECT id FROM invocations ORDER BY id"), ids);
}

/// `fsync` would also wait for the file's times, which makes each commit slower.
#[cfg(target_os = "linux")]
#[test]
fn sqlite_commits_with_fdatasync_and_not_fsync() {
    let site = Site::new();
    site.python("pay", "readonly: false", "effect()").set(json!({"database_url": null}));
    let mut serve = site.serve(".skillgate");
    let gateway = Gateway::launch(&site, programs::without_system_call(&mut serve, libc::SYS_fsync)).ready();
    gateway.key("k").run("pay").data();
    gateway.stop();

    // The commits do wait for the disk.
    let mut create_key = site.command();
    create_key.args(["keys", "create", "bot", "--role", "agent"]);
    let refused = programs::without_system_call(&mut create_key, libc::SYS_fdatasync).output().unwrap();
    says!(String::from_utf8_lossy(&refused.stderr), "disk I/O error");
}

#[test]
fn sigterm_lets_running_calls_finish() {
    let site = Site::new();
    site.python("refund", "", "effect(); gate(); return 'paid'").set(json!({"http": {"shutdown_delay": "3s"}}));
    let gateway = site.start();
    thread::scope(|scope| {
        let call = scope.spawn(|| gateway.run("refund"));
        site.await_effects(1);
        gateway.signal(Signal::TERM);
        eventually("it is not ready", || gateway.get("/readyz").status == 503);
        eventually("it takes no connection", || std::net::TcpStream::connect(gateway.address()).is_err());
        site.open_gate();
        assert_eq!(call.join().unwrap().data(), "paid");
    });
    assert!(gateway.wait().success());
    assert_eq!(site.sql("SELECT status FROM invocations"), ["success"]);
}

#[test]
fn a_write_that_outlasts_the_drain_is_recorded_as_in_doubt() {
    let site = Site::new();
    let gateway =
        site.python("refund", "", "effect(); gate()").set(json!({"http": {"drain_timeout": "100ms"}})).start();
    let id = gateway.start("refund", json!({}));
    site.await_effects(1);
    has!(gateway.restart().ended(&id), {"status": "outcome_unknown", "in_doubt": true});
}

#[test]
fn the_api_describes_itself_with_no_outside_assets() {
    let gateway = Site::new().start();
    let api = gateway.get("/openapi.json");
    for reference in api.text.split("\"#/components/schemas/").skip(1) {
        let name = reference.split('"').next().unwrap();
        assert!(api["components"]["schemas"][name].is_object(), "{name} is not defined");
    }
    for path in api["paths"].as_object().unwrap().keys() {
        assert!(!path.contains('*'), "{path}");
    }
    let page = gateway.get("/docs/");
    assert!(page.status == 200 && page.text.contains("swagger-ui") && !page.text.contains("http"), "{}", page.text);
}
