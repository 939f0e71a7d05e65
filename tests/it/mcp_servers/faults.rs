//! What a call is told when its server crashes, hangs, forgets its session or cannot be reached.

use std::net::TcpListener;

use super::with_each_server;
use crate::support::{mcp_server::*, *};

#[track_caller]
fn assert_doubt(reply: &Reply) {
    has!(reply, {"error": {"retryable": false, "details": {"may_have_run": true}}});
}

#[test]
fn a_write_that_times_out_is_in_doubt_and_is_never_sent_again() {
    with_each_server("", "expose: {echo: {}, wait: {timeout: 1s}}", |gateway| {
        let first = gateway.key("k").run("up:wait");
        assert_eq!(first.code(), "timeout");
        assert_doubt(&first);
        gateway.site.open_gate();
        assert_doubt(&gateway.key("k").run("up:wait"));
        assert_eq!(gateway.site.await_effects(2), ["wait", "waited"]);
        gateway.run("up:echo").ok();
    });
}

#[test]
fn a_write_whose_server_dies_is_in_doubt() {
    with_each_server("", "", |gateway| {
        let first = gateway.key("k").run("up:crash");
        assert_eq!(first.code(), "skill_crashed");
        assert_doubt(&first);
        assert_doubt(&gateway.key("k").run("up:crash"));
        assert_eq!(gateway.site.effects(), ["crash"]);
    });
}

#[test]
fn a_write_is_not_sent_again_after_a_broken_connection_or_an_expired_session_and_a_read_is() {
    let site = Site::new();
    let _server = remote(&site, "legacy", "", "retries: 0");
    let gateway = site.start();
    gateway.until("up:write", "ready");
    for (count, how) in [(1, "expire"), (2, "drop")] {
        let write = || gateway.key(how).call("up:write", json!({"http": how}));
        [write(), write()].iter().for_each(assert_doubt);
        assert_eq!(site.effects().len(), count);
    }
    let first = gateway.run("up:pid").data();
    site.write("out/forget", "");
    assert_ne!(gateway.run("up:pid").data(), first);

    // A session that has been idle is tried first, so a server's restart puts no write in doubt.
    site.write("out/forget", "");
    thread::sleep(Duration::from_millis(1100));
    gateway.key("idle").run("up:write").ok();
    assert_eq!(gateway.key("resumed").call("up:write", json!({"http": "resume"})).data(), json!({"http": "resume"}));
    assert_eq!(site.effects().len(), 4);
}

#[test]
fn only_an_error_that_refuses_a_call_rules_out_its_effect() {
    let site = Site::new();
    let gateway = local(&site, "legacy", "", "expose: {echo: {}, result: {}}").start();
    let failure = |tool, arguments| gateway.call(tool, arguments)["error"].clone();
    let rpc = |code| failure("up:echo", json!({"error": {"code": code, "message": "No such page"}}));
    has!(rpc(-32602), {"code": "skill_error", "message": "No such page", "details": {"skill_code": -32602, "may_have_run": null}});
    has!(rpc(-32603), {"code": "skill_error", "details": {"may_have_run": true}});
    let reported = |text| failure("up:result", json!({"isError": true, "content": [{"type": "text", "text": text}]}));
    has!(reported("Sold out"), {"code": "skill_error", "message": "Sold out", "details": {"may_have_run": null}});
    has!(reported("Error executing tool: ReadTimeout"), {"details": {"may_have_run": true}});
    has!(reported("Error executing tool pay: 1 validation error for payOutput"), {"code": "invalid_output"});
    has!(reported(""), {"details": {"may_have_run": true}});
    has!(reported("MCP error -32602: Output validation error: n"), {"code": "invalid_output"});
    has!(reported(r#"{"success": false, "may_have_run": true}"#), {"details": {"may_have_run": true}});
}

#[test]
fn an_ordered_write_that_has_timed_out_is_stopped_before_the_next_one_starts() {
    let site = Site::new();
    let gateway = local(&site, "legacy", "", "expose: {wait: {readonly: false, timeout: 1s}}").start();
    assert_doubt(&gateway.key("first").run("up:wait"));
    thread::scope(|scope| {
        let second = scope.spawn(|| gateway.key("second").run("up:wait"));
        site.await_effects(2);
        site.open_gate();
        second.join().unwrap();
    });
    assert_eq!(site.await_effects(3), ["wait", "wait", "waited"]);
    assert_eq!(noted(&site, "starts").len(), 3);
}

#[test]
fn a_crashed_server_restarts_and_one_that_keeps_failing_is_paused() {
    let site = Site::new();
    let gateway = local(&site, "legacy", "", "retries: 0").start();
    let first = gateway.run("up:pid").data();
    gateway.run("up:crash");
    assert_ne!(gateway.run("up:pid").data(), first);

    let codes: Vec<_> = (0..7).map(|_| gateway.run("up:crash").code().to_owned()).collect();
    assert_eq!(codes[..6], ["skill_crashed"; 6]);
    // The pause is short, so on a slow machine a later one is the first to be seen.
    eventually("it is paused", || gateway.run("up:crash")["error"]["message"].to_string().contains("keeps crashing"));
    gateway.run("up:echo").ok();

    site.write("out/broken", "");
    let other = gateway.with("X-On-Behalf-Of", "ann");
    says!(other.key("k").run("up:write").fails(503, "skill_unavailable"), "KeyError: no such setting");
    eventually("its starts are paused", || other.run("up:echo")["error"]["details"]["retry_after_ms"].is_number());
    fs::remove_file(site.path("out/broken")).unwrap();
    eventually("it starts again", || other.key("k").run("up:write").status == 200);
}

#[test]
fn a_result_that_is_too_large_fails_its_own_call_alone() {
    together(2, |number| {
        let site = Site::new();
        site.set(json!({"limits": {"result": "64 KiB"}}));
        let _remote = either(&site, number == 0, "legacy", "", "");
        let gateway = site.start();
        gateway.until("up:pid", "ready");
        let session = gateway.run("up:pid").data();
        says!(gateway.call("up:big", json!({"bytes": 300_000})).fails(502, "invalid_output"), "limits.result");
        assert_eq!(text(&gateway.call("up:big", json!({"bytes": 60_000})).data()).len(), 60_000);
        assert_eq!(gateway.run("up:pid").data(), session);
    });
}

#[test]
fn a_server_that_never_answers_delays_neither_the_start_nor_other_skills() {
    let (site, silent) = (Site::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    site.set(json!({"workers": {"start_timeout": "1h"}, "scan": {"ready_timeout": "1h"}})).echo("own", "");
    site.file(
        "silent.yaml",
        &format!("from: {{mcp: {{url: 'http://{}/mcp'}}}}\nexpose: ['*']", silent.local_addr().unwrap()),
    );
    let mut server = remote(&site, "legacy", "", "");
    server.stop();
    let gateway = site.start();
    gateway.run("own").ok();
    assert_eq!(gateway.skill("silent")["status"], "preparing");
    says!(gateway.until("up", "unavailable")["diagnostics"], "cannot be reached");
    server.start();
    gateway.until("up:echo", "ready");
}

#[test]
fn tools_and_new_guards_serve_from_the_pins_while_the_server_is_away() {
    let site = Site::new();
    let mut server = remote(&site, "legacy", "", "");
    let gateway = site.start();
    gateway.until("up:echo", "ready");
    server.stop();
    eventually("it is noticed", || gateway.skill("up:echo")["diagnostics"].to_string().contains("source-unreachable"));

    let manifest = fs::read_to_string(site.path("skills/up.yaml")).unwrap();
    site.write("skills/up.yaml", manifest.replace("write: {", "pid: {confirmation_required: true}, write: {"));
    let gateway = gateway.restart();
    assert_eq!(gateway.until("up:write", "ready")["description"], "Does write.");
    gateway.run("up:pid").fails(428, "confirmation_required");
    has!(gateway.key("k").run("up:write"), {"error": {"code": "skill_unavailable", "details": {"may_have_run": null}}});
    server.start();
    gateway.key("k").run("up:write").data();

    // An edit of the address may be a typo, so the last good revision serves until the new one answers.
    site.write("skills/up.yaml", manifest.replace(&server.url(), &format!("http://127.0.0.1:{}/mcp", free_port())));
    gateway.until("up:echo", "stale");
    gateway.restart().run("up:echo").data();
}

#[test]
fn a_tool_that_was_withdrawn_does_not_come_back_while_its_server_is_away() {
    let site = Site::new();
    let mut server = remote(&site, "legacy", "", "");
    let gateway = site.start();
    gateway.until("up:write", "ready");
    set_tools(&site, json!({"write": null}));
    gateway.reload();
    eventually("it is gone", || gateway.get("/skills/up:write").status == 404);
    server.stop();
    let gateway = gateway.restart();
    gateway.until("up:echo", "ready");
    gateway.get("/skills/up:write").fails(404, "unknown_skill");
}

#[test]
fn a_call_waits_no_longer_than_its_timeout_for_a_session_with_a_silent_server() {
    let site = Site::new();
    site.set(json!({"workers": {"start_timeout": "1h"}}));
    let mut server = remote(&site, "legacy", "", "timeout: 200ms");
    let gateway = site.start();
    gateway.until("up:write", "ready");
    server.stop();
    let _silent = TcpListener::bind(server.url().trim_start_matches("http://").trim_end_matches("/mcp")).unwrap();
    says!(gateway.key("k").run("up:write").fails(503, "skill_unavailable"), "was not sent");
}
