//! The event feed.

use std::{
    collections::BTreeSet,
    io::{BufRead, BufReader},
    process::Stdio,
    sync::atomic::{AtomicBool, Ordering},
};

use rustix::process::Signal;

use crate::{
    approvals::{ask, decide},
    support::*,
};

/// A site with a read, and a write that needs approval.
pub fn shop(site: Site) -> Site {
    let keys = "confirmation_required: true\nparameters: [{name: order, type: integer}]";
    site.echo("echo", "").python("refund", keys, "effect(); return 'paid'").clone()
}

/// Follows the feed to its end, and moves the cursor there. An empty cursor is the start.
fn read_on(client: &Client, cursor: &mut String, options: &str) -> Vec<Value> {
    let mut events = Vec::new();
    loop {
        let page = client.get(&format!("/events?after={cursor}&{options}")).ok();
        events.extend_from_slice(items(&page["items"]));
        *cursor = text(&page["next_cursor"]).into();
        if page["has_more"] == false {
            return events;
        }
    }
}

pub fn feed(client: &Client, options: &str) -> Value {
    read_on(client, &mut String::new(), options).into()
}

fn now(client: &Client) -> String {
    text(&client.get("/events?after=now").ok()["next_cursor"]).into()
}

#[test]
fn a_follower_sees_each_event_once_while_two_replicas_commit() {
    let site = shop(Site::new());
    site.python("pay", "readonly: false\nconcurrency: 8", "return 1").with_shared_database();
    let (replicas, is_done) = ([site.replica("a"), site.replica("b")], AtomicBool::new(false));
    let (mut expected, seen) = thread::scope(|scope| {
        let follower = scope.spawn(|| {
            let (mut seen, mut cursor) = (Vec::new(), String::new());
            for turn in 0.. {
                let is_last = is_done.load(Ordering::SeqCst);
                seen.extend(read_on(&replicas[turn % 2], &mut cursor, "limit=7&type=call.*,approval.*"));
                if is_last {
                    break;
                }
            }
            seen
        });
        let made = together(8, |n| {
            let (here, there, mut ids) = (&replicas[n % 2], &replicas[1 - n % 2], Vec::new());
            for round in 0..5 {
                let asked = here.call("refund", json!({"order": n * 100 + round}));
                let approval = text(&asked["error"]["details"]["approval_id"]);
                decide(there, &format!("/approvals/{approval}"), "deny").ok();
                ids.extend(["pending", "denied"].map(|status| format!("{approval}.{status}")));
                ids.extend([&asked, &here.run("echo"), &there.run("pay")].map(|reply| reply.id().to_owned()));
            }
            ids
        });
        is_done.store(true, Ordering::SeqCst);
        (made.concat(), follower.join().unwrap())
    });
    let mut ids: Vec<_> = seen.iter().map(|event| text(&event["id"]).to_owned()).collect();
    for (at, denied) in ids.iter().enumerate().filter(|(_, id)| id.ends_with(".denied")) {
        assert!(ids[..at].contains(&denied.replace("denied", "pending")), "{denied} came before its request");
    }
    ids.sort();
    expected.sort();
    assert_eq!(ids, expected);
}

#[test]
fn each_caller_sees_the_events_of_what_it_may_read_and_none_holds_content() {
    let site = shop(Site::new());
    let budget = json!({"name": "daily", "skills": ["echo"], "max": 1, "every": "1h"});
    let gateway = site.closed().set(json!({"budgets": [budget]})).start();
    let rights = [
        ("bot", "--role agent --project shop"),
        ("peer", "--role agent --project shop"),
        ("boss", "--role approver --project shop"),
        ("auditor", "--role auditor --project shop"),
        ("narrow", "--role auditor,approver --project shop --allow other"),
        ("stranger", "--role agent,auditor,approver --project bank"),
    ];
    let callers = together(rights.len(), |n| gateway.caller(rights[n].0, rights[n].1));
    eventually("both skills are recorded", || items(&feed(&gateway, "type=skill.revised")).len() == 2);
    let start = now(&gateway);
    callers[0].call("echo", json!({"card": "private"})).data();
    callers[2].post(&format!("{}/deny", ask(&callers[0], 81)), json!({"note": "private"})).ok();
    site.cli(&["keys", "rotate", "peer", "--grace", "1h"]).unwrap();

    let types = |client| {
        let events = read_on(client, &mut start.clone(), "limit=1");
        Vec::from_iter(events.iter().map(|event| text(&event["type"]))).join(" ")
    };
    let all = "budget.warning call.finished approval.pending call.finished approval.denied key.rotated";
    assert_eq!(types(&gateway), all);
    assert_eq!(
        Vec::from_iter(callers.iter().map(types)),
        [
            "call.finished approval.pending call.finished approval.denied",
            "",
            "approval.pending approval.denied",
            "budget.warning call.finished call.finished key.rotated",
            "key.rotated",
            "",
        ]
    );
    has!(callers[5].get("/events?last=9&type=key.*").ok()["items"], [{"type": "key.created", "details": {"name": "stranger"}}]);
    has!(feed(&gateway, "type=approval.denied"), [{"by": "boss", "caller": "bot", "project": "shop", "skill": "refund"}]);
    let page = gateway.get("/ui/events").text;
    let words =
        Vec::from_iter(page.split('<').flat_map(|it| it.split_once('>')).flat_map(|it| it.1.split_whitespace()));
    says!(words.join(" "), "spent 1 left 0 max 1", "allow other");
    assert!(!words.contains(&"false"));
    assert!(!feed(&gateway, "").to_string().contains("private"));
    gateway.without("authorization").get("/events").fails(401, "unauthenticated");

    let waiting = format!("/events?after={}&wait=90", now(&gateway));
    thread::scope(|scope| {
        let revoked = scope.spawn(|| callers[3].get(&format!("{waiting}&type=call.finished")));
        site.cli(&["keys", "revoke", "auditor"]).unwrap();
        callers[0].run("echo");
        revoked.join().unwrap().fails(401, "unauthenticated");
    });
    let revocation = gateway.get(&waiting).ok()["items"][0].take();
    has!(revocation, {"project": "shop", "details": {"name": "auditor"}});
    assert!(text(&revocation["by"]).starts_with("cli:"));
}

#[test]
fn what_admins_do_reaches_admins_and_the_auditors_whom_it_concerns() {
    let site = Site::new();
    let find = json!({"get": {"operationId": "find", "summary": "Finds a contact.", "responses": {}}});
    let document = json!({"openapi": "3.0.3", "info": {"title": "CRM", "version": "1"}, "paths": {"/find": find}});
    site.file("crm/api.json", &document.to_string()).echo("echo", "");
    site.file("crm/skill.yaml", "from: {openapi: api.json, url: 'http://127.0.0.1:9'}\nexpose: [find]");
    let gateway = site.closed().start();
    let rights = ["--role auditor", "--role auditor --project bank --allow crm:*", "--role agent,approver"];
    let readers = together(3, |n| gateway.caller(&format!("reader{n}"), rights[n]));
    eventually("both skills are recorded", || items(&feed(&gateway, "type=skill.revised")).len() == 2);
    let (start, revision) = (now(&gateway), gateway.get("/skills/echo").ok()["revision"].take());
    let await_event = |kind: &str| gateway.get(&format!("/events?after={start}&type={kind}&wait=90")).ok();
    site.code("echo", "return 2");
    gateway.post("/skills/reload", Value::Null).ok();
    await_event("skill.revised");
    gateway.post("/skills/echo/pin", json!({"revision": revision})).ok();
    for action in ["echo/unpin", "crm/disable", "crm/enable"] {
        gateway.post(&format!("/skills/{action}"), Value::Null).ok();
    }
    gateway.post("/erase", json!({"on_behalf_of": "ann"})).ok();
    site.reconfigure(json!({"calls": {"retries": 1}}));
    gateway.post("/config/reload", Value::Null).ok();
    site.reconfigure(json!({"calls": {"retries": "some"}}));
    _ = ["config.reloaded", "config.refused"].map(await_event);

    let types = |client| {
        let events = read_on(client, &mut start.clone(), "");
        let types = BTreeSet::from_iter(events.iter().map(|event| text(&event["type"])));
        Vec::from_iter(types).join(" ")
    };
    let of_skills = "skill.disabled skill.enabled skill.pinned skill.revised skill.unpinned";
    assert_eq!(types(&gateway), format!("config.refused config.reloaded {of_skills} skills.reloaded user.erased"));
    let expected = [&*format!("{of_skills} user.erased"), "skill.disabled skill.enabled", ""].map(String::from);
    assert_eq!(Vec::from_iter(readers.iter().map(types)), expected);
    has!(feed(&gateway, "type=skill.pinned"), [{"by": "admin", "skill": "echo", "details": {"revision": revision}}]);
}

#[test]
fn a_call_that_is_resolved_or_ends_late_keeps_its_first_event_and_gets_another() {
    let site = Site::new();
    site.python("refund", "readonly: false\nconcurrency: 2", "effect(); gate(); effect(); return 'paid'");
    let (frozen, witness) = (site.set(json!({"calls": {"lease": "3s"}})).start(), site.start());
    let [late, resolved] = ["late", "resolved"].map(|key| frozen.key(key).start("refund", json!({})));
    site.await_effects(2);
    frozen.freeze();
    site.open_gate();
    site.await_effects(4);
    for id in [&late, &resolved] {
        has!(witness.ended(id), {"in_doubt": true});
    }
    let mut cursor = String::new();
    let mut seen = read_on(&witness, &mut cursor, "type=call.*");
    let in_doubt = json!({"type": "call.finished", "details": {"status": "outcome_unknown", "in_doubt": true}});
    has!(json!(seen), [in_doubt, in_doubt]);

    witness.post(&format!("/invocations/{resolved}/resolve"), json!({"outcome": "applied", "note": "seen"})).ok();
    frozen.signal(Signal::CONT);
    frozen.stop();
    seen.extend(read_on(&witness, &mut cursor, "type=call.*"));
    has!(json!(seen[2..]), [
        {"type": "call.resolved", "by": "local", "details": {"invocation_id": resolved, "outcome": "applied"}},
        {"type": "call.settled", "details": {"invocation_id": late, "status": "success", "in_doubt": false}},
    ]);
    assert_eq!(feed(&witness, "type=call.*"), json!(seen), "a reader who comes later is told the same");
}

#[test]
fn an_expiry_and_an_admins_cancellation_are_each_told_once() {
    let site = shop(Site::new());
    site.python("slow", "readonly: true", "effect(); gate()").with_shared_database();
    site.set(json!({"approvals": {"expires_after": "300ms"}}));
    let replicas = [site.replica("a"), site.replica("b")];
    let approval = ask(&replicas[0], 81).replace("/approvals/", "");
    let id = replicas[0].start("slow", json!({}));
    together(2, |n| replicas[n].post(&format!("/invocations/{id}/cancel"), Value::Null).ok());
    replicas[1].get("/events?type=approval.expired&wait=90").ok();
    has!(feed(&replicas[0], "type=approval.expired"), [{"by": null, "details": {"approval_id": approval}}]);
    has!(feed(&replicas[0], "type=call.cancel_requested"), [{"by": "local", "details": {"invocation_id": id}}]);
}

#[test]
fn a_cursor_that_retention_has_passed_or_that_is_anothers_says_so() {
    let site = shop(Site::new());
    let gateway = site.set(json!({"retention": {"records": "1s", "interval": "50ms"}})).start();
    let before_call = now(&gateway);
    gateway.run("echo").data();
    let before_key = now(&gateway);
    let admin = gateway.caller("root", "--role admin");
    let (mut up_to_date, page) = (now(&admin), |cursor: &str| admin.get(&format!("/events?after={cursor}")));
    eventually("retention has deleted both", || {
        site.sql("SELECT id FROM events UNION SELECT id FROM invocations").is_empty()
    });
    for cursor in [&before_call, &before_key] {
        says!(page(cursor).fails(404, "not_found"), "retention.records");
        has!(page(cursor)["error"], {"details": {"reason": "cursor_expired"}});
    }
    assert_eq!(feed(&admin, ""), json!([]));
    assert!(read_on(&admin, &mut up_to_date, "").is_empty());
    site.reconfigure(json!({"retention": {"records": "1h"}}));
    admin.post("/config/reload", Value::Null).ok();
    let id = admin.run("echo").id().to_owned();
    has!(json!(read_on(&admin, &mut up_to_date, "type=call.*")), [{"id": id}]);

    has!(page(&now(&Site::new().start()))["error"], {"details": {"reason": "cursor_unknown"}});
    for query in ["after=x", "limit=0", "wait=-1", "type=approval.aproved", "last=1&after=now", "cursor=x"] {
        admin.get(&format!("/events?{query}")).fails(400, "invalid_request");
    }
}

#[test]
fn the_command_and_the_console_show_the_latest_events() {
    let site = shop(Site::new());
    let gateway = site.start();
    let ids = Vec::from_iter((0..60).map(|_| gateway.run("echo").id().to_owned()));
    let list =
        |flags: &[&str]| site.cli(&[&["events", "--url", &gateway.url, "--type", "call.*"], flags].concat()).unwrap();
    assert_eq!(each(&parse(&list(&["--json", "--limit", "2"]))["items"], "/id"), json!(ids[58..]));
    assert_eq!(each(&parse(&list(&["--json", "--all"]))["items"], "/id"), json!(ids));

    let mut command = site.command();
    command.args(["events", "--follow", "--limit", "1", "--type", "call.*", "--url", &gateway.url]);
    let mut follower = programs::Background(command.stdout(Stdio::piped()).spawn().unwrap());
    let mut lines = BufReader::new(follower.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    says!(lines.next().unwrap(), "call.finished", ids[59], "status=success");
    gateway.with("x-on-behalf-of", "<b>ann status=x").run("echo").data();
    says!(lines.next().unwrap(), r#"on_behalf_of="<b>ann status=x""#);

    let first = gateway.get("/ui/events?type=call.*").text;
    says!(first, "&lt;b&gt;ann");
    let older = first.split_once(r#"rel="next" href=""#).unwrap().1.split_once('"').unwrap().0;
    let second = gateway.get(&format!("/ui/events{}", older.replace("&amp;", "&"))).text;
    let on_page = |page: &str| BTreeSet::from_iter(ids.iter().filter(|id| page.contains(*id)));
    assert_eq!((on_page(&first), on_page(&second)), (ids[11..].iter().collect(), ids[..11].iter().collect()));
}

mod postgres {
    use super::*;
    use crate::webhooks::{Receiver, with_webhook};

    #[test]
    #[ignore = "needs Postgres; run with `cargo test-postgres`"]
    fn an_event_that_commits_after_later_ones_is_not_skipped() {
        let server = Postgres::start();
        let site = shop(server.site());
        let gateway = site.start();
        // The trigger holds the approval's transaction open, after its event has got its number.
        site.sql(
            "CREATE TABLE gate (); CREATE FUNCTION wait() RETURNS trigger LANGUAGE plpgsql AS
             'BEGIN WHILE NOT EXISTS (TABLE gate) LOOP PERFORM pg_sleep(0.01); END LOOP; RETURN NULL; END';
             CREATE TRIGGER slow AFTER INSERT ON events FOR EACH ROW WHEN (new.type = 'approval.pending') EXECUTE FUNCTION wait()",
        );
        let mut cursor = now(&gateway);
        thread::scope(|scope| {
            scope.spawn(|| ask(&gateway, 81));
            eventually("it waits", || {
                !site.sql("SELECT '' FROM pg_stat_activity WHERE wait_event = 'PgSleep'").is_empty()
            });
            (0..3).for_each(|_| _ = gateway.run("echo").data());
            let seen = read_on(&gateway, &mut cursor, "limit=2&type=call.*,approval.*");
            site.sql("INSERT INTO gate DEFAULT VALUES");
            has!(json!(seen), [{"skill": "echo"}, {"skill": "echo"}, {"skill": "echo"}]);
        });
        let seen = read_on(&gateway, &mut cursor, "limit=1&type=call.*,approval.*");
        has!(json!(seen), [{"type": "approval.pending"}, {"type": "call.finished", "skill": "refund"}]);
    }

    #[test]
    #[ignore = "needs Postgres; run with `cargo test-postgres`"]
    fn a_cursor_skips_nothing_when_a_crash_has_postgres_give_out_numbers_again() {
        let server = Postgres::start();
        let site = shop(server.site());
        let gateway = site.start();
        gateway.run("echo").data();
        // These rollbacks are still in the server's memory when it crashes.
        site.sql("ALTER SYSTEM SET wal_writer_delay = '10s'");
        site.sql("SELECT CAST(pg_reload_conf() AS text)");
        site.sql("DO 'BEGIN FOR n IN 1..50 LOOP PERFORM txid_current(); ROLLBACK; END LOOP; END'");
        let mut cursor = now(&gateway);
        server.crash();
        drop(gateway);
        server.resume("");

        let gateway = site.start();
        let id = gateway.run("echo").id().to_owned();
        site.sql("DO 'BEGIN FOR n IN 1..50 LOOP PERFORM txid_current(); COMMIT; END LOOP; END'");
        has!(json!(read_on(&gateway, &mut cursor, "type=call.*")), [{"id": id}]);
    }

    #[test]
    #[ignore = "needs Postgres; run with `cargo test-postgres`"]
    fn a_reader_and_the_webhook_go_on_after_a_move_from_sqlite() {
        let (server, receiver, site) = (Postgres::start(), Receiver::start(|_| 200), shop(Site::new()));
        let gateway = with_webhook(&site, &receiver).set(json!({"database_url": null})).start();
        ask(&gateway, 1);
        receiver.await_accepted(1);
        receiver.set_down(true);
        let mut cursor = now(&gateway);
        ask(&gateway, 2);
        gateway.stop();

        site.cli(&["migrate", "--to", &server.url()]).unwrap();
        receiver.set_down(false);
        let gateway = site.set(json!({"database_url": server.url()})).start();
        ask(&gateway, 3);
        assert_eq!(each(&receiver.await_accepted(3), "/approval/arguments/order"), json!([1, 2, 3]));
        let (asked, finished) = (json!({"type": "approval.pending"}), json!({"type": "call.finished"}));
        has!(
            json!(read_on(&gateway, &mut cursor, "limit=1&type=call.*,approval.*")),
            [asked, finished, asked, finished]
        );
    }

    #[test]
    #[ignore = "needs Postgres; run with `cargo test-postgres`"]
    fn after_each_restore_on_another_server_the_webhook_goes_on_and_a_reader_is_told_to_start_again() {
        let (mut server, receiver) = (Postgres::start(), Receiver::start(|_| 200));
        let site = shop(server.site());
        let mut gateway = with_webhook(&site, &receiver).start();
        // The second restore gives the tables the same object ids as the first.
        for first in [1, 4] {
            // The old server's numbers are far ahead of the new one's.
            site.sql("DO 'BEGIN FOR n IN 1..3000 LOOP PERFORM txid_current(); COMMIT; END LOOP; END'");
            ask(&gateway, first);
            receiver.await_accepted(first as usize);
            receiver.set_down(true);
            ask(&gateway, first + 1);
            let cursor = now(&gateway);
            gateway.stop();

            let new = Postgres::start();
            let url = database::create_database(&new.url());
            server.dump_and_restore(&site, &url, &[]);
            (server, gateway) = (new, site.set(json!({"database_url": url})).start());
            receiver.set_down(false);
            ask(&gateway, first + 2);
            let orders = Vec::from_iter(1..=first + 2);
            assert_eq!(each(&receiver.await_accepted(orders.len()), "/approval/arguments/order"), json!(orders));
            has!(gateway.get(&format!("/events?after={cursor}"))["error"], {"details": {"reason": "cursor_unknown"}});
            let types = [vec!["approval.pending"; orders.len()], vec!["call.finished"]].concat();
            assert_eq!(each(&feed(&gateway, "type=call.*,approval.*"), "/type"), json!(types));
        }
    }
}
