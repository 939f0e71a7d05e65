//! Whose calls share a server's state, and how many sessions there are.

use crate::support::{mcp_server::*, *};

#[test]
fn no_principal_sees_the_state_of_another_unless_the_session_is_shared() {
    let cases = [
        ("", false),
        ("", true),
        ("session: conversation", true),
        ("session: shared", true),
        ("session: shared", false),
    ];
    together(cases.len(), |number| {
        let (site, (scope, is_local)) = (Site::new(), cases[number]);
        let _remote = either(&site, !is_local, "legacy", scope, "");
        let gateway = site.closed().start();
        gateway.until("up:recall", "ready");
        let (caller, user, conversation) =
            (gateway.caller("a", "--role agent --project p"), "X-On-Behalf-Of", "X-Conversation-Id");
        let ann = caller.with(user, "ann");
        ann.with(conversation, "one").call("up:remember", json!({"pin": 7})).ok();
        let knows = |client: &Client, place: &str| client.run("up:recall").data()[place]["pin"] == 7;
        assert!(knows(&ann.with(conversation, "one"), "memory"));
        for later in [ann.with(conversation, "two"), ann.clone()] {
            assert_eq!((knows(&later, "memory"), knows(&later, "disk")), (!scope.contains("conversation"), is_local));
        }
        for other in [
            caller.with(user, "bob"),
            caller.clone(),
            gateway.caller("b", "--role agent --project p").with(user, "ann"),
        ] {
            let other = other.with(conversation, "one");
            assert_eq!(knows(&other, "memory") || knows(&other, "disk"), scope.contains("shared"), "{scope}");
        }
        let stranger = gateway.caller("c", "--role agent --project q").with(user, "ann");
        assert!(!knows(&stranger, "memory") && !knows(&stranger, "disk"));
    });
}

#[test]
fn a_cached_read_stays_within_its_conversations_session() {
    let site = Site::new();
    let gateway = local(&site, "legacy", "session: conversation", "expose: {pid: {readonly: true, cache: 1h}}").start();
    let [first, other, again] = ["a", "b", "a"].map(|id| gateway.with("X-Conversation-Id", id).run("up:pid"));
    assert_ne!(other.data(), first.data());
    has!(again, {"data": first.data(), "meta": {"cached": true}});
}

#[test]
fn when_sessions_run_out_the_caller_with_the_most_loses_its_oldest_and_busy_ones_stay() {
    let site = Site::new();
    site.closed().set(json!({"workers": {"max": 3}, "calls": {"queue_timeout": "3s"}}));
    let gateway = local(&site, "legacy", "", "retries: 0").start();
    let (quiet, many) =
        (gateway.caller("quiet", "--role agent --project p"), gateway.caller("many", "--role agent --project p"));
    let (kept, user) = (quiet.run("up:pid").data(), |number: usize| many.with("X-On-Behalf-Of", &number.to_string()));
    let sessions: Vec<_> = (0..5).map(|number| user(number).run("up:pid").data()).collect();
    assert_eq!((quiet.run("up:pid").data(), user(4).run("up:pid").data()), (kept, sessions[4].clone()));
    assert_ne!(user(0).run("up:pid").data(), sessions[0]);
    eventually("three are left", || noted(&site, "starts").len() - noted(&site, "exits").len() == 3);

    let waiting =
        [quiet.start("up:wait", json!({})), user(0).start("up:wait", json!({})), user(4).start("up:wait", json!({}))];
    site.await_effects(3);
    user(9).run("up:pid").fails(503, "overloaded");
    site.open_gate();
    waiting.iter().for_each(|id| assert_eq!(gateway.ended(id)["status"], "success"));
}

#[test]
fn an_idle_session_expires_and_none_outlives_its_gateway() {
    together(2, |number| {
        let site = Site::new();
        site.set(json!({"workers": {"idle_timeout": if number == 0 { "500ms" } else { "1h" }}}));
        let _remote = either(&site, number == 0, "legacy", ["", "idle_timeout: 500ms"][number], "");
        let gateway = site.start();
        gateway.until("up:pid", "ready");
        let first = gateway.run("up:pid").data();
        // A local server has also exited once it had been listed.
        eventually("the session has ended", || noted(&site, "exits").len() > number);
        assert_ne!(gateway.run("up:pid").data(), first);
        gateway.stop();
        assert!(noted(&site, "exits").len() >= 3, "{:?}", noted(&site, "exits"));
    });
}
