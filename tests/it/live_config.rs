//! Edits of the configuration file, taken up while the gateway runs.

use std::sync::atomic::{AtomicBool, Ordering};

use rustix::process::Signal;

use crate::{
    console::{signed_in, token},
    support::*,
};

fn setting(shown: &Value, name: &str) -> Value {
    items(&shown["settings"]).iter().find(|it| it["name"] == name).unwrap().clone()
}

/// Writes the settings, and returns once they are in effect.
fn apply(gateway: &Gateway, settings: Value) -> Value {
    gateway.site.reconfigure(settings);
    gateway.post_raw("/config/reload", "").ok()
}

#[test]
fn a_secret_is_granted_and_withdrawn_by_an_edit_alone() {
    let site = Site::new();
    let gateway = site.python("pay", "secrets: [TOKEN]", "return context['secrets']['TOKEN'][::-1]").start();
    says!(gateway.until("pay", "unavailable"), "secret-not-granted");
    site.write("token", "sesame")
        .reconfigure(json!({"secrets": [{"name": "TOKEN", "file": "token", "skills": "pay"}]}));
    gateway.until("pay", "ready");
    assert_eq!(gateway.run("pay").data(), "emases");
    site.reconfigure(json!({"secrets": []}));
    gateway.until("pay", "unavailable");
    gateway.run("pay").fails(503, "skill_unavailable");
    let changes = gateway.get("/events?type=config.*").ok();
    assert_eq!(each(&changes["items"], "/details/changed"), json!([["secrets"], ["secrets"]]));
}

#[test]
fn summaries_and_the_diagnostics_of_policies_follow_an_edit() {
    let site = Site::new();
    let policy = json!({"name": "cap", "skills": "echo", "when": "settings.most < 1", "then": "deny"});
    let gateway = site.set(json!({"policies": [policy]})).echo("echo", "").start();
    let warns = || gateway.get("/policies").ok().to_string().contains("rule-unknown-setting");
    assert!(warns());
    apply(&gateway, json!({"settings": [{"skills": "echo", "values": {"most": 5}}], "retention": {"records": "30d"}}));
    assert!(!warns());
    gateway.with("x-conversation-id", "c").run("echo").ok();
    assert!(gateway.get("/conversations/c/summary").text.contains("older than 30days"));
}

#[test]
fn a_bad_or_empty_file_is_reported_and_leaves_the_last_good_settings() {
    let site = Site::new();
    site.set(json!({"policies": [{"name": "never", "skills": "echo", "when": "true", "then": "deny"}]}));
    let gateway = site.echo("echo", "").start();
    let good = fs::read_to_string(site.path("skillgate.yaml")).unwrap();
    for (content, cause) in [
        ("polices: []", "polices"),
        ("policies: [{name: p, skills: echo, when: '1 +', then: deny}]", "`p`"),
        ("listen: nowhere", "listen"),
        ("http: {public_url: nonsense}", "http.public_url"),
        ("http: {cors_origins: [no pe]}", "http.cors_origins"),
        ("database_url: mysql://db/skillgate", "database_url"),
        ("", "has become empty"),
    ] {
        site.write("skillgate.yaml", content);
        says!(gateway.post_raw("/config/reload", "").fails(400, "invalid_request"), cause);
        says!(gateway.get("/config")["error"], cause);
        says!(gateway.get("/skills")["problems"], "last good content");
        gateway.run("echo").fails(403, "policy_denied");
    }
    says!(gateway.get("/metrics").text, "skillgate_config_refused 1");
    site.write("skillgate.yaml", good);
    gateway.signal(Signal::HUP);
    eventually("the error is gone", || gateway.get("/config")["error"].is_null());
    gateway.run("echo").fails(403, "policy_denied");
}

#[test]
fn a_call_and_its_children_keep_the_settings_with_which_it_began() {
    let site = Site::new();
    site.set(json!({"settings": [{"values": {"n": 1}}]}));
    site.python("inner", "readonly: true", "return context['settings']['n']");
    let body = "effect(); gate(); return [context['settings']['n'], context.call('inner', {})['data']]";
    let gateway = site.python("outer", "readonly: true", body).start();
    let id = gateway.start("outer", json!({}));
    site.await_effects(1);
    apply(&gateway, json!({"settings": [{"values": {"n": 2}}]}));
    assert_eq!(gateway.run("inner").data(), 2);
    site.open_gate();
    assert_eq!(gateway.ended(&id)["result"], json!([1, 1]));
}

#[test]
fn no_call_sees_one_edits_policy_with_another_edits_settings() {
    let only = |n: u32| {
        let policy = json!({"name": "only", "skills": "show", "when": format!("params.n != {n}"), "then": "deny"});
        json!({"policies": [policy], "settings": [{"values": {"n": n}}]})
    };
    let site = Site::new();
    let gateway = site.set(only(0)).python("show", "readonly: true", "return context['settings']['n']").start();
    let is_done = AtomicBool::new(false);
    let passed = together(5, |worker| {
        if worker == 0 {
            (1..=12).for_each(|round| _ = apply(&gateway, only(round % 2)));
            is_done.store(true, Ordering::Relaxed);
        }
        let (n, mut passed) = (worker % 2, 0);
        while !is_done.load(Ordering::Relaxed) {
            let reply = gateway.call("show", json!({"n": n}));
            if reply.code() != "policy_denied" {
                assert_eq!(reply.data(), n);
                passed += 1;
            }
        }
        passed
    });
    assert!(passed.iter().sum::<u32>() > 0);
}

#[test]
fn a_withdrawn_path_is_closed_to_a_worker_that_had_it() {
    let site = Site::new();
    site.write("shared/note", "hello");
    let (out, shared) = (site.path("out"), site.path("shared"));
    let grants = |projects: &str| {
        let shared = json!({"path": shared, "skills": "peek", "projects": projects});
        json!({"sandbox": {"paths": [{"path": out, "write": true, "skills": "*"}, shared]}})
    };
    let keys = format!("readonly: true\npermissions: {}", json!({"read": [shared]}));
    let body = format!("return open({:?}).read()", shared.join("note"));
    let gateway = site.set(grants("*")).python("peek", &keys, &body).start();
    assert_eq!(gateway.run("peek").data(), "hello");
    apply(&gateway, grants("another"));
    let refused = gateway.run("peek");
    assert!(!refused.code().is_empty() && !refused.text.contains("hello"), "{}", refused.text);
}

#[test]
fn a_rate_limit_keeps_its_count_and_an_admin_key_is_replaced_or_removed_without_opening_the_gateway() {
    let site = Site::new();
    site.closed().set(json!({"rate_limits": [{"per": "caller", "calls": 1, "every": "1h"}]}));
    let gateway = site.echo("echo", "").start();
    gateway.run("echo").ok();
    site.reconfigure(json!({"admin_key": "another-key-for-the-admin"}));
    eventually("the old key is refused", || gateway.get("/skills").status == 401);
    let admin = gateway.bearer("another-key-for-the-admin");
    admin.run("echo").fails(429, "rate_limited");
    site.reconfigure(json!({"admin_key": null}));
    eventually("the new key is refused", || admin.get("/skills").status == 401);
    gateway.without("authorization").get("/skills").fails(401, "unauthenticated");
}

#[test]
fn the_api_the_command_and_the_console_show_each_setting_with_its_source_and_no_secret() {
    let site = Site::new();
    let hook = json!({"webhook_url": format!("http://127.0.0.1:{}/hunter2", free_port()), "webhook_secret": "hunter2"});
    let gateway = site.closed().set(json!({"approvals": hook})).env("SKILLGATE_CALLS_RETRIES", "4").start();
    let key = site.setting("admin_key");
    let shown = apply(&gateway, json!({"limits": {"nesting": 20}, "calls": {"timeout": "70s", "retries": 1}}));
    assert_eq!(shown["needs_restart"], json!(["limits.nesting"]));
    has!(setting(&shown, "limits.nesting"), {"source": "default", "is_live": false, "after_restart": 20});
    has!(setting(&shown, "calls.timeout"), {"value": "70s", "source": "file", "needs_restart": false});
    has!(setting(&shown, "calls.retries"), {"value": 4, "source": "variable", "variable": "SKILLGATE_CALLS_RETRIES"});
    has!(setting(&shown, "state_dir"), {"source": "flag"});
    eventually("the log says so", || gateway.log().contains("need a restart"));
    says!(gateway.log(), "limits.nesting");

    let running = site.cli(&["config", "--changed", "--url", &gateway.url, "--key", text(&key)]).unwrap();
    says!(running, "SKILLGATE_CALLS_RETRIES", "70s", "after a restart: 20");
    let local = site.cli(&["config"]).unwrap();
    let console = signed_in(&gateway, text(&key));
    let page = console.get("/ui/config").text;
    says!(page, "until a restart: limits.nesting", "SKILLGATE_CALLS_RETRIES");
    for printed in [shown.to_string(), running, local, page] {
        says!(printed, "approvals.webhook_secret");
        assert!(!printed.contains("hunter2") && !printed.contains(text(&key)), "{printed}");
    }
    let auditor = site.create_key("eve", "--role auditor");
    gateway.bearer(&auditor).get("/config").fails(403, "forbidden");
    assert_eq!(signed_in(&gateway, &auditor).get("/ui/config").status, 403);
    site.write("skillgate.yaml", "polices: []");
    says!(console.post_raw("/ui/config", format!("token={}", token(&console))).text, "as they were", "polices");
}
