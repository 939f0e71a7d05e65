//! What a gateway finds in a store that has moved.

use super::*;
use crate::{
    approvals::{ask, decide},
    events::{feed, shop},
    rules::budgets::with_budget,
    stored::{check_stored_answers, restore},
    webhooks::{Receiver, with_webhook},
};

/// Fills a store with something of each kind, moves it through the targets, and expects all of it to hold at the end.
pub fn everything_holds_after_moving(site: &Site, targets: &[String]) {
    site.python("pay", "readonly: false", "effect('pay'); return {'z': params, 'a': 'x' * 100_000}");
    site.python("refund", "confirmation_required: true", "effect('refund'); return 'refunded'");
    site.python("ship", "readonly: false", "effect('ship'); os._exit(1)").echo("echo", "");
    site.python("greet", "readonly: true", "return 'pinned'");
    let gateway = with_budget(site, json!({"skills": "pay", "max": 10})).closed().start();
    let key = site.create_key("bot", "--role agent");
    let bot = gateway.bearer(&key);
    let paid = bot.key("paid").call("pay", json!({"amount": 7}));
    let awkward = parse(r#"{"z": "a\u0000b\\\n😀", "a": [1.50, 18446744073709551617, 1e400]}"#);
    let echoed = bot.call("echo", awkward);
    let (doubt, approval) = (bot.key("lost").run("ship"), ask(&bot, 81));
    let content = Vec::from_iter((0..1_200_000u32).map(|number| (number % 251) as u8));
    let file = bot.upload("scan.bin", content.clone());
    let key_field = format!("key={key}");
    let cookie = bot.post_raw("/ui/login", key_field).header("set-cookie").unwrap().to_owned();
    for note in ["Slow", "Wrong"] {
        bot.post(&format!("/invocations/{}/feedback", paid.id()), json!({"rating": "bad", "note": note})).ok();
    }
    gateway.post("/skills/echo/disable", json!({"reason": "Noisy"})).ok();
    gateway.post("/skills/greet/pin", json!({})).ok();
    let records = [&paid, &echoed, &doubt].map(|reply| gateway.record(reply));
    let history = gateway.skill("pay")["history"].take();
    gateway.stop();
    site.code("greet", "return 'edited'");

    for target in targets {
        let report = move_to(site, target);
        says!(report, "invocations", "the two match");
        assert!(!report.contains("not copied"), "{report}");
    }

    // This replica has a new state directory, so all that it knows comes from the store.
    let gateway = site.replica("elsewhere");
    let bot = gateway.bearer(&key);
    assert_eq!(each(&gateway.get("/feedback").ok()["items"], "/note"), json!(["Wrong", "Slow"]));
    has!(gateway.skill("echo"), {"status": "disabled"});
    assert_eq!(bot.run("greet").data(), "pinned");
    assert_eq!([&paid, &echoed, &doubt].map(|reply| gateway.record(reply)), records);
    assert_eq!(gateway.record(&echoed)["arguments"].to_string(), records[1]["arguments"].to_string());
    has!(bot.key("paid").call("pay", json!({"amount": 7})), {"data": (paid.data()), "meta": {"replayed": true}});
    bot.key("more").call("pay", json!({"amount": 4})).fails(429, "budget_exceeded");
    has!(bot.key("lost").run("ship")["error"], {"details": {"may_have_run": true}});
    decide(&gateway, &approval, "approve").ok();
    assert_eq!(bot.call("refund", json!({"order": 81})).data(), "refunded");
    assert_eq!(site.effects(), ["pay", "ship", "refund"]);
    assert!(bot.download(&file).bytes == content);
    assert_eq!(gateway.skill("pay")["history"], history);
    let browser = gateway.without("authorization").with("cookie", cookie.split(';').next().unwrap());
    assert_eq!(browser.get("/ui/skills").status, 200);
}

#[test]
fn keys_approvals_budgets_files_switches_feedback_and_doubt_hold_after_a_move() {
    let site = Site::new();
    everything_holds_after_moving(&site, &[new_database(&site)]);
}

#[test]
fn a_store_of_the_first_release_moves_whole_and_is_not_upgraded_itself() {
    let (site, expected) = restore(&Path::new(ROOT).join("tests/stored/1"));
    let versions = || site.sql("SELECT CAST(version AS text) FROM _sqlx_migrations ORDER BY 1");
    let (before, target) = (versions(), new_database(&site));
    site.cli(&["migrate", "--keep-source", "--to", &target]).unwrap();
    assert_eq!(versions(), before);
    check_stored_answers(site.set(json!({"database_url": target})), &expected);
}

/// Before each move, there are events that neither a reader nor the webhook has had. After it, both get each of them once.
pub fn the_feed_goes_on_after_moving(site: &Site, targets: &[String]) {
    let receiver = Receiver::start(|_| 200);
    site.set(json!({"approvals": {"webhook_events": ["call.*", "approval.*"]}}));
    let mut gateway = with_webhook(&shop(site.clone()), &receiver).start();
    let end_of = |gateway: &Gateway, path: &str| text(&gateway.get(path).ok()["next_cursor"]).to_owned();
    let ids_after = |gateway: &Gateway, cursor: &str| {
        each(&gateway.get(&format!("/events?type=call.*,approval.*&after={cursor}")).ok()["items"], "/id")
    };
    let (first_cursor, mut all) = (end_of(&gateway, "/events?after=now"), json!([]));
    for (order, target) in (0..).zip(targets) {
        gateway.run("echo").data();
        receiver.await_accepted(items(&ids_after(&gateway, &first_cursor)).len());
        receiver.set_down(true);
        let (cursor, audit_cursor) = (end_of(&gateway, "/events?after=now"), end_of(&gateway, "/audit?follow=now"));
        ask(&gateway, order);
        let (before, mut unread) = (feed(&gateway, ""), ids_after(&gateway, &cursor));
        gateway.stop();

        let is_between_postgres = [&site.database_url(), target].iter().all(|url| url.starts_with("postgres"));
        move_to(site, target);
        receiver.set_down(false);
        gateway = site.start();
        assert_eq!(feed(&gateway, ""), before);
        unread.as_array_mut().unwrap().push(gateway.run("echo").id().into());
        assert_eq!((items(&unread).len(), ids_after(&gateway, &cursor)), (3, unread));
        if !is_between_postgres {
            assert_eq!(each(&gateway.audit(&format!("follow={audit_cursor}")), "/skill"), json!(["refund", "echo"]));
        }
        all = ids_after(&gateway, &first_cursor);
    }
    assert_eq!(items(&all).len(), 4 * targets.len());
    assert_eq!(each(&receiver.await_accepted(4 * targets.len()), "/id"), all);
}

#[test]
fn a_reader_of_the_feed_and_the_webhook_miss_nothing_and_get_nothing_twice() {
    let site = Site::new();
    the_feed_goes_on_after_moving(&site, &[new_database(&site)]);
}

/// One erasure is finished before the move. Another has only begun, so the triggers would empty its rows on their way in.
pub fn erasures_hold_after_moving(site: &Site, target: &str) {
    let gateway = site.python("pay", "readonly: false", "effect(); return 'private'").start();
    let pay = |gateway: &Gateway, user: &str| gateway.with("x-on-behalf-of", user).key(user).run("pay");
    let [ann, bob, eve] = ["ann", "bob", "eve"].map(|user| pay(&gateway, user));
    gateway.post("/erase", json!({"on_behalf_of": "ann"})).ok();
    gateway.stop();
    site.sql(
        "INSERT INTO erasures (before_ms, project, on_behalf_of, before_id, erased_by, counts, callers, is_finished, worked_at_ms)
         SELECT before_ms + 1, project, 'bob', before_id, erased_by, counts, callers, FALSE, 0 FROM erasures",
    );
    move_to(site, target);

    let gateway = site.start();
    let erased = || each(&feed(&gateway, "type=user.erased"), "/details/on_behalf_of");
    eventually("the second erasure is finished", || erased() == json!(["ann", "bob"]));
    assert_eq!(
        [&ann, &bob, &eve].map(|reply| gateway.record(reply).to_string().contains("private")),
        [false, false, true]
    );
    has!(pay(&gateway, "ann")["meta"], {"replayed": true});
    assert_eq!(site.effects().len(), 3);
}

#[test]
fn what_was_erased_stays_so_and_an_interrupted_erasure_is_finished() {
    let site = Site::new();
    erasures_hold_after_moving(&site, &new_database(&site));
}
