//! The key that an upstream sees is the same for a retry of one write, and differs between any two writes.

use std::collections::HashSet;

use crate::support::*;

const REPORT: &str = "effect(context['idempotency_key'])";

#[track_caller]
fn assert_distinct(keys: &[String], count: usize) {
    assert_eq!((keys.len(), keys.iter().collect::<HashSet<_>>().len()), (count, count), "{keys:?}");
}

#[test]
fn two_callers_who_choose_one_key_are_two_writes_to_the_upstream() {
    let upstream = Server::start(|_, before| respond(if before == 0 { 429 } else { 200 }, &[], "{}"));
    let site = Site::new();
    let run = json!({"http": {"method": "POST", "url": upstream.url}});
    let gateway = site.manifest("pay", &format!("readonly: false\nrun: {run}")).closed().start();
    let [ada, bob] = ["ada", "bob"].map(|name| gateway.caller(name, "--role agent").key("order-1"));
    ada.run("pay").fails(503, "skill_unavailable");
    let paid = ada.run("pay");
    bob.run("pay").data();
    let keys: Vec<_> =
        upstream.requests().iter().map(|it| it.headers["idempotency-key"].to_str().unwrap().to_owned()).collect();
    assert!(keys[0] == keys[1] && keys[1] != keys[2] && !keys.concat().contains("order-1"), "{keys:?}");
    has!(ada.record(&paid), {"idempotency_key": "order-1", "forwarded_key": keys[0]});
}

#[test]
fn every_position_step_item_and_nested_call_has_its_own_key() {
    let site = Site::new();
    site.python("pay", "", REPORT).python("twice", "", "context.call('pay'); context.call('pay')");
    let gateway = site.manifest("steps", "pipeline: [{skill_id: pay}, {skill_id: pay, for_each: [1, 2]}]").start();
    gateway.key("k").turn(&["pay", "pay", "steps", "twice"].map(|skill| (skill, json!({})))).ok();
    for imitation in ["k#0", "k#2#1"] {
        gateway.key(imitation).run("pay").data();
    }
    assert_distinct(&site.effects(), 9);
}

#[test]
fn a_key_that_has_expired_is_another_one_for_another_skill_or_user() {
    let site = Site::new();
    let gateway = site.python("pay", "", REPORT).python("ship", "", REPORT).start();
    for (user, skill, n) in [("ada", "pay", 1), ("ada", "pay", 2), ("ada", "ship", 1), ("bob", "pay", 1)] {
        gateway.with("x-on-behalf-of", user).key("k").call(skill, json!({"n": n})).data();
        site.sql("UPDATE idempotency_keys SET expires_at_ms = 1");
    }
    assert_distinct(&site.effects(), 4);
}

#[test]
fn a_business_key_that_has_run_its_time_is_a_new_write() {
    let site = Site::new();
    let keys = "idempotency: {by: [order], for: 200ms}\nparameters: [{name: order}]";
    let body = format!("{REPORT}; return {{'success': os.path.exists(OUT + '/gate'), 'retryable': True}}");
    let gateway = site.python("pay", keys, &body).closed().start();
    let pay = |client: &Client| client.call("pay", json!({"order": "81"}));
    pay(&gateway).fails(200, "skill_error");
    site.open_gate();
    pay(&gateway.caller("colleague", "--role agent")).data();
    eventually("the key has expired", || pay(&gateway)["meta"]["replayed"] == false);
    let keys = site.effects();
    assert!(keys.len() == 3 && keys[0] == keys[1] && keys[1] != keys[2], "{keys:?}");
}

#[test]
fn a_write_that_raised_is_retried_under_the_same_key() {
    let site = Site::new();
    let body = format!("{REPORT}; raise KeyError('receipt')");
    site.python("pay", "", &body).manifest("exits", "run: {command: [sh, -c, 'exit 3']}");
    site.python("nested", "", "return context.call('pay')");
    let keys = "idempotency: {by: [order], for: 200ms}\nparameters: [{name: order}]";
    let gateway = site.python("once", keys, &body).start();
    for skill in ["pay", "pay", "nested", "nested", "exits", "exits"] {
        has!(gateway.tool(skill, json!({})), {"error": {"code": "skill_error"}});
    }
    let exits = gateway.audit("skill=exits");
    assert_eq!(text(&exits[0]["forwarded_key"]), text(&exits[1]["forwarded_key"]));
    gateway.call("once", json!({"order": "81"})).fails(200, "skill_error");
    eventually("the key has expired", || gateway.call("once", json!({"order": "81"}))["meta"]["replayed"] == false);
    let keys = site.effects();
    assert!(keys.len() == 6 && keys.chunks(2).all(|pair| pair[0] == pair[1]), "{keys:?}");
}
