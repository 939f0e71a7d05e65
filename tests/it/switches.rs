//! Disabling a skill, pinning a revision, and giving the newest to a few callers first.

use crate::{
    console::{signed_in, token},
    support::{mcp_server::*, *},
};

fn switch(client: &Client, name: &str, action: &str, body: Value) -> Reply {
    client.post(&format!("/skills/{name}/{action}"), body)
}

/// Puts a revision of `price` that returns `value` on the mount, and returns its id once the gateway has stored it.
fn release(gateway: &Gateway, value: u32) -> Value {
    gateway.site.python("price", &format!("readonly: true\nversion: v{value}"), &format!("return {value}"));
    gateway.reload();
    let newest = || gateway.skill("price")["history"][0].clone();
    eventually("it is stored", || includes(&newest(), &json!({"version": format!("v{value}"), "can_pin": true})));
    newest()["revision"].take()
}

#[test]
fn a_disabled_skill_runs_on_no_way_in_and_no_replica_until_it_is_enabled() {
    let site = Site::new();
    site.python("pay", "readonly: false", "effect()").manifest("both", "pipeline: [{skill: pay}]");
    site.python("nest", "", "return context.call('pay', {})['success'] or 1 / 0").closed().with_shared_database();
    let (one, two) = (site.replica("one"), site.replica("two"));
    let (ada, agent) = (one.caller("ada", "--role admin"), one.caller("agent", "--role agent"));
    agent.key("first").run("pay").ok();
    switch(&agent, "pay", "disable", json!({})).fails(403, "forbidden");
    switch(&ada, "pey", "disable", json!({})).fails(404, "unknown_skill");

    has!(switch(&ada, "pay", "disable", json!({"reason": "pays twice"})), {
        "skills": [{"name": "pay", "status": "disabled"}, {"name": "both", "status": "unavailable"}],
    });
    has!(two.until("pay", "disabled")["switches"], {"disabled": {"by": "ada", "reason": "pays twice"}});
    assert!(!agent.get("/skills/pay").text.contains("pays twice"));
    for client in [&agent, &*two] {
        assert!(!items(&client.tool_names("")).contains(&json!("pay")));
        says!(client.key("second").run("pay").fails(503, "skill_unavailable"), "switched off");
        says!(client.tool("pay", json!({})), "switched off");
        for parent in ["both", "nest"] {
            assert_ne!(client.key(parent).run(parent).code(), "");
        }
    }
    has!(agent.key("first").run("pay").ok(), {"meta": {"replayed": true}});
    two.stop();
    let two = site.replica("two");
    assert_eq!((&two.skill("pay")["status"], site.effects().len()), (&json!("disabled"), 1));

    switch(&two, "pay", "enable", json!({})).ok();
    one.until("pay", "ready");
    agent.key("second").run("pay").ok();
    let events = one.get("/events?type=skill.disabled,skill.enabled").ok();
    assert_eq!(each(&events["items"], "/by"), json!(["ada", "admin"]));
}

#[test]
fn a_call_that_waits_for_its_slot_does_not_start_once_its_skill_is_disabled() {
    let site = Site::new();
    let gateway = site.python("pay", "readonly: false", "effect(); gate()").start();
    let running = gateway.key("a").start("pay", json!({}));
    site.await_effects(1);
    let waiting = gateway.key("b").start("pay", json!({}));
    switch(&gateway, "pay", "disable", json!({})).ok();
    site.open_gate();
    assert_eq!([running, waiting].map(|id| gateway.ended(&id)["status"].take()), ["success", "skill_unavailable"]);
    assert_eq!(site.effects().len(), 1);
    switch(&gateway, "pay", "enable", json!({})).ok();
    gateway.key("b").run("pay").ok();
}

#[test]
fn a_call_that_waits_for_a_worker_does_not_start_once_its_skill_is_disabled() {
    let site = Site::new();
    site.set(json!({"workers": {"max": 1}})).python("pay", "readonly: false", "effect('paid')");
    let gateway = site.python("hog", "readonly: true", "effect(); gate()").start();
    gateway.start("hog", json!({}));
    site.await_effects(1);
    let waiting = gateway.key("k").start("pay", json!({}));
    eventually("it is claimed", || gateway.get(&format!("/invocations/{waiting}"))["status"] == "running");
    switch(&gateway, "pay", "disable", json!({})).ok();
    site.open_gate();
    has!(gateway.ended(&waiting), {"status": "skill_unavailable", "error": {"details": {"disabled": true}}});
    assert_eq!(site.effects(), ["ran"]);
}

#[test]
fn an_edit_of_a_pipeline_waits_while_its_step_is_pinned_to_what_it_does_not_fit_or_is_disabled() {
    let site = Site::new();
    let gateway = site.start();
    release(&gateway, 1);
    site.manifest("quote", "pipeline: [{skill: price@v1}]");
    gateway.until("quote", "ready");
    switch(&gateway, "price", "pin", json!({"except": ["canary"]})).ok();
    site.manifest("quote", "pipeline: [{skill: price@v2}]");
    release(&gateway, 2);
    assert_eq!((gateway.run("quote").data(), &gateway.skill("quote")["status"]), (json!(1), &json!("stale")));
    switch(&gateway, "price", "unpin", json!({})).ok();
    gateway.until("quote", "ready");
    assert_eq!(gateway.run("quote").data(), 2);

    switch(&gateway, "price", "disable", json!({})).ok();
    site.file("quote/evals.yaml", "cases: [{arguments: {}, expect_data: 3}]");
    gateway.reload();
    switch(&gateway, "price", "enable", json!({})).ok();
    says!(gateway.until("quote", "stale"), "cases-failed");
}

#[test]
fn a_manifest_disables_its_skill_against_admins_pins_and_typos_and_keeps_the_way_back() {
    let site = Site::new();
    let gateway = site.set(json!({"scan": {"keep_unused": "200ms"}})).start();
    let (first, _) = (release(&gateway, 1), release(&gateway, 2));
    site.sql("UPDATE archives SET used_ms = 1");
    site.manifest("price", "enabled: false");
    gateway.until("price", "disabled");
    says!(switch(&gateway, "price", "enable", json!({})).fails(400, "invalid_request"), "enabled: false");
    site.cli(&["check"]).unwrap();
    site.cli(&["eval", "--min-cases", "0"]).unwrap();
    has!(gateway.get("/events?type=skill.disabled,skill.removed&wait=60"), {"items": [{"type": "skill.disabled"}]});

    let gateway = gateway.restart();
    switch(&gateway, "price", "pin", json!({"revision": first})).ok();
    site.manifest("price", "enabled: false\ntags: [unclosed");
    gateway.reload();
    gateway.run("price").fails(503, "skill_unavailable");
    site.manifest("price", "enabled: true");
    gateway.until("price", "pinned");
    assert_eq!(gateway.run("price").data(), 1);
}

#[test]
fn a_pin_outlasts_edits_clean_up_and_its_files_and_serves_on_a_replica_that_never_saw_them() {
    let site = Site::new();
    site.set(json!({"retention": {"revisions": 2}, "scan": {"keep_unused": "200ms"}}));
    let one = site.closed().with_shared_database().replica("one");
    let (first, second) = (release(&one, 1), release(&one, 2));
    switch(&one, "price", "pin", json!({"revision": "0123"})).fails(404, "not_found");
    has!(switch(&one, "price", "pin", json!({"revision": first})), {"skills": [{"status": "pinned", "revision": first}]});
    release(&one, 3);
    site.sql("UPDATE archives SET used_ms = 1");
    release(&one, 4);
    eventually("the second revision's files are gone", || {
        each(&one.skill("price")["history"], "/can_pin") == json!([true, true, false, true])
    });
    switch(&one, "price", "pin", json!({"revision": second})).fails(404, "not_found");
    assert_eq!(one.run("price").data(), 1);

    one.stop();
    fs::remove_dir_all(site.path("skills/price")).unwrap();
    let fresh = site.replica("fresh");
    assert_eq!(fresh.run("price").data(), 1);
    says!(fresh.skill("price"), "pinned");
    site.python("price", "readonly: true", "return 5");
    fresh.reload();
    assert_eq!(fresh.run("price").data(), 1);
    switch(&fresh, "price", "unpin", json!({})).ok();
    assert_eq!(fresh.run("price").data(), 5);
}

#[test]
fn excepted_callers_get_the_newest_revision_in_lists_calls_steps_and_the_cache() {
    let site = Site::new();
    let keys = |description: &str| format!("readonly: true\ncache: 1h\ndescription: {description}");
    site.python("price", &keys("The old price."), "return 1").manifest("quote", "pipeline: [{skill: price}]");
    let (one, two) = (site.closed().with_shared_database().replica("one"), site.replica("two"));
    let [canary, other] = ["canary", "other"].map(|name| site.create_key(name, "--role agent"));
    switch(&one, "price", "pin", json!({"except": ["canary"]})).ok();
    two.until("price", "pinned");
    site.python("price", &keys("The new price."), "return 2");
    for gateway in [&one, &two] {
        gateway.reload();
        for (key, value, description) in [(&other, 1, "old price"), (&canary, 2, "new price"), (&other, 1, "old price")]
        {
            let client = gateway.bearer(key);
            assert_eq!([client.run("price").data(), client.run("quote").data()], [value, value]);
            says!(client.get("/tools").text, description);
            says!(client.mcp("tools/list", json!({})).text, description);
        }
    }
    switch(&two, "price", "unpin", json!({})).ok();
    eventually("everyone gets the newest", || one.bearer(&other).run("price").data() == 2);
}

#[test]
fn a_collection_is_disabled_and_pinned_as_a_whole() {
    let site = Site::new();
    let gateway = local(&site, "legacy", "", "version: v1").start();
    let first = gateway.skill("up:echo")["revision"].clone();
    eventually("it is stored", || gateway.skill("up:echo")["history"][0]["can_pin"] == true);
    switch(&gateway, "up", "disable", json!({})).ok();
    gateway.run("up:echo").fails(503, "skill_unavailable");
    says!(switch(&gateway, "up:echo", "enable", json!({})).fails(400, "invalid_request"), "Enable `up`");
    switch(&gateway, "up", "enable", json!({})).ok();

    local(&site, "legacy", "", "version: v2");
    eventually("the edit serves", || gateway.skill("up:echo")["version"] == "v2");
    let pinned = switch(&gateway, "up", "pin", json!({"revision": first})).ok();
    assert!(items(&pinned["skills"]).iter().all(|it| includes(it, &json!({"status": "pinned", "version": "v1"}))));
    let gateway = gateway.restart();
    assert_eq!(gateway.record(&gateway.run("up:echo"))["revision"], first);
    local(&site, "legacy", "", "enabled: false");
    gateway.until("up:echo", "disabled");
    gateway.restart().run("up:echo").fails(503, "skill_unavailable");
}

#[test]
fn the_commands_and_the_console_set_the_same_switches() {
    let site = Site::new();
    let gateway = site.closed().start();
    let (first, _) = (release(&gateway, 1), release(&gateway, 2));
    let key = site.create_key("ada", "--role admin");
    let cli = |words: &[&str]| site.cli(&[words, &["--url", &gateway.url, "--key", &key]].concat()).unwrap();
    says!(cli(&["pin", "price", text(&first), "--except", "canary", "--reason", "<b>wrong</b>"]), "pinned");
    says!(cli(&["revisions", "price"]), "serves, pinned", "newest", "canary");

    let console = signed_in(&gateway, &key);
    let page = console.get("/ui/skills/price").text;
    says!(page, "Pinned to", ">ada<", "&lt;b&gt;wrong", "canary");
    let send = |action: &str, fields: &str| {
        console.post_raw(&format!("/ui/skills/price/switch/{action}"), format!("token={}&{fields}", token(&console)))
    };
    says!(send("pin", "revision=gone&reason=typed+text").text, "has no revision", "typed text");
    assert_eq!(send("pin", &format!("revision={}&except=a%0D%0Ab", text(&first))).status, 303);
    assert_eq!(gateway.skill("price")["switches"]["pinned"]["except"], json!(["a", "b"]));
    assert_eq!([send("unpin", "").status, send("disable", "reason=broken").status], [303; 2]);
    says!(console.get("/ui/skills/price").text, "Disabled by", "broken");
    says!(send("disable", "reason=second+thoughts").text, "has disabled it already", "second thoughts");
    says!(cli(&["enable", "price"]), "ready");
    assert_eq!(gateway.run("price").data(), 2);
}
