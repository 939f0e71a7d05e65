//! Searching the records, and how long they are kept.

use std::{
    io::{BufRead, BufReader},
    process::{Command, Stdio},
    sync::mpsc,
};

use rustix::process::Signal;

use crate::support::*;

#[test]
fn every_filter_narrows_the_records() {
    let gateway = Site::new().echo("a", "name: shop:a").python("b", "", "return {'success': False}").start();
    let first = gateway.with("x-conversation-id", "it's; --").call("shop:a", json!({"order": 81, "paid": true}));
    thread::sleep(Duration::from_millis(5));
    let second = gateway.key("k").with("x-on-behalf-of", "u").call("b", json!({"order": "81", "a.b\"'": 1}));
    let third = gateway.call("nobody", json!({"order": 810}));
    let (time, [first, second, third]) =
        (gateway.record(&second)["started_at"].take(), [&first, &second, &third].map(Reply::id));
    for (filters, expected) in [
        ("", &[third, second, first][..]),
        ("skill=shop:a", &[first]),
        ("skill=shop__a", &[first]),
        ("status=skill_error", &[second]),
        ("caller=local&project=default&limit=2", &[third, second]),
        ("caller=other", &[]),
        ("conversation_id=it's; --", &[first]),
        ("on_behalf_of=u", &[second]),
        ("idempotency_key=k", &[second]),
        ("executed=false", &[third]),
        ("arg.order=81", &[second, first]),
        ("arg.order=81&arg.paid=true", &[first]),
        ("arg.a.b\"'=1", &[second]),
        ("parent_id=none", &[]),
        (&format!("since={}", text(&time)), &[third, second]),
        (&format!("until={}", text(&time)), &[first]),
        ("since=1h&until=2999-01-01", &[third, second, first]),
        ("until=1h", &[]),
    ] {
        assert_eq!(each(&gateway.audit(filters), "/id"), json!(expected), "{filters}");
    }
}

#[test]
fn the_cursor_visits_each_record_once_while_calls_arrive() {
    let gateway = Site::new().echo("echo", "").start();
    let mut expected: Vec<_> = (0..7).map(|_| json!(gateway.run("echo").id())).collect();
    expected.reverse();
    let (mut seen, mut cursor) = (Vec::new(), json!(""));
    while let Some(next) = cursor.as_str() {
        let page = gateway.get(&format!("/audit?limit=3&cursor={next}")).ok();
        seen.extend_from_slice(items(&each(&page["items"], "/id")));
        cursor = page["next_cursor"].clone();
        gateway.run("echo");
    }
    assert_eq!(seen, expected);
}

#[test]
fn retention_frees_keys_and_results_but_keeps_records_until_told() {
    let site = Site::new();
    site.python("big", "readonly: true", "effect(); return 'x' * 100_000").python("crash", "", "os._exit(1)");
    let gateway = site.set(json!({"retention": {"keys": "300ms", "results": "300ms", "interval": "50ms"}})).start();
    let (doubt, big) = (gateway.key("d").run("crash"), gateway.key("k").run("big"));
    let result = format!("/invocations/{}/result", big.id());
    eventually("the result is gone", || gateway.get(&result).code() == "not_found");
    has!(gateway.record(&big), {"status": "success", "result_is_digest": true});
    has!(gateway.key("k").run("big"), {"meta": {"replayed": false}});

    site.set(json!({"retention": {"records": "300ms"}}));
    let gateway = gateway.restart();
    eventually("only the doubt is left", || each(&gateway.audit(""), "/id") == json!([doubt.id()]));
    has!(gateway.key("d").run("crash"), {"meta": {"replayed": true}});
}

#[test]
fn an_export_streams_every_record_and_is_safe_in_a_spreadsheet() {
    let site = Site::new();
    site.python("many", "readonly: true", "[context.call('echo') for _ in range(1100)]").echo("echo", "");
    let gateway = site.start();
    gateway.run("many").data();
    let note = "=1+1,\"库存\"\n-2";
    gateway.post("/invoke", json!({"skill": "echo", "reason": note, "arguments": {"a": -1}})).data();

    let lines = gateway.get("/audit?format=jsonl&order=oldest").text;
    let ids: Vec<_> = lines.lines().map(|line| text(&parse(line)["id"]).to_owned()).collect();
    assert!(ids.len() == 1102 && ids.is_sorted_by(|a, b| a < b));
    assert_eq!(gateway.get("/audit?format=jsonl&limit=1001").text.lines().count(), 1001);
    gateway.get("/audit?format=csv&status=fine").fails(400, "invalid_request");

    site.write("audit.csv", site.env("SKILLGATE_URL", &gateway.url).cli(&["audit", "--format", "csv"]).unwrap());
    let read = "import csv, json; rows = list(csv.DictReader(open('audit.csv', encoding='utf-8-sig', newline='')))\n\
                print(json.dumps([len(rows), rows[0]]))";
    let rows = parse(&programs::run(Command::new(programs::python()).args(["-c", read]).current_dir(site.path(""))));
    has!(rows, [1102, {"reason": format!("'{note}"), "arguments": "{\"a\":-1}"}]);
}

#[test]
fn times_are_read_as_people_type_them() {
    let gateway = Site::new().echo("echo", "").start();
    gateway.run("echo").data();
    for since in ["2h", "90 minutes ago", "Yesterday", "2020-03-01", "2020-03-01 09:00", "2020-03-01T09:00:00+08:00"] {
        let count = |side: &str| items(&gateway.audit(&format!("{side}={since}"))).len();
        assert_eq!([count("since"), count("until")], [1, 0], "{since}");
    }
}

/// A running `skillgate audit --follow`.
pub struct Follower {
    _process: programs::Background,
    records: mpsc::Receiver<Value>,
}

impl Follower {
    pub fn start(command: &mut Command, gateway: &Gateway, flags: &[&str]) -> Self {
        command.args(["audit", "--follow", "--json", "--url", &gateway.url]).args(flags);
        let mut process = programs::Background(command.stdout(Stdio::piped()).spawn().unwrap());
        let (lines, (sender, records)) = (BufReader::new(process.0.stdout.take().unwrap()).lines(), mpsc::channel());
        // The tests' own parser would stumble over a reserved key.
        let record = |line: String| parse(&line.replace("$serde_json", "serde_json"));
        thread::spawn(move || lines.map_while(Result::ok).try_for_each(|line| sender.send(record(line))));
        Self { _process: process, records }
    }

    #[track_caller]
    pub fn next(&self) -> Value {
        self.records.recv_timeout(Duration::from_secs(60)).expect("another record is printed")
    }

    /// The ids of the next `count` records, sorted.
    fn ids(&self, count: usize) -> Vec<String> {
        let mut ids: Vec<String> = (0..count).map(|_| text(&self.next()["id"]).into()).collect();
        ids.sort();
        ids
    }
}

#[test]
fn following_prints_a_slow_read_that_ends_after_a_later_call() {
    let site = Site::new();
    let gateway = site.python("slow", "readonly: true", "effect(); gate()").echo("echo", "").start();
    gateway.call("echo", json!({"n": 1})).data();
    let follower = Follower::start(&mut site.command(), &gateway, &[]);
    has!(follower.next(), {"arguments": {"n": 1}});
    thread::scope(|scope| {
        scope.spawn(|| gateway.run("slow"));
        site.await_effects(1);
        gateway.call("echo", json!({"n": 2})).data();
        has!(follower.next(), {"arguments": {"n": 2}});
        site.open_gate();
    });
    has!(follower.next(), {"skill": "slow"});
}

#[test]
fn following_prints_a_write_once_even_if_its_gateway_dies() {
    let site = Site::new();
    site.set(json!({"calls": {"lease": "5s"}})).python("pay", "", "effect(); gate()").echo("echo", "");
    site.with_shared_database();
    let (watched, doomed) = (site.start(), site.replica("doomed"));
    watched.run("echo").data();
    let follower = Follower::start(&mut site.command(), &watched, &[]);
    has!(follower.next(), {"skill": "echo"});
    doomed.with("prefer", "respond-async, wait=0").run("pay");
    site.await_effects(1);
    doomed.signal(Signal::KILL);
    has!(follower.next(), {"skill": "pay", "status": "outcome_unknown"});
}

#[test]
fn following_since_a_time_prints_every_record_once_however_many_pages_they_fill() {
    let site = Site::new();
    site.python("many", "readonly: true", "[context.call('echo') for _ in range(1100)]").echo("echo", "");
    let gateway = site.start();
    gateway.run("many").data();
    let follower = Follower::start(&mut site.command(), &gateway, &["--since", "1h"]);
    // These arrive while the earlier records are being printed.
    together(2, |_| gateway.run("many").data());
    let (printed, mut stored) = (follower.ids(3303), site.sql("SELECT id FROM invocations"));
    stored.sort();
    assert!(printed == stored);
    let last = gateway.run("echo");
    assert_eq!(follower.next()["id"], last.id());
}

#[test]
fn following_goes_on_past_a_key_that_the_json_library_reserves() {
    let site = Site::new();
    let gateway = site.python("quiet", "", "pass").start();
    let first = gateway.run("quiet");
    let follower = Follower::start(&mut site.command(), &gateway, &["--since", "1h"]);
    assert_eq!(follower.next()["id"], first.id());
    let odd = gateway.call("quiet", json!({"x": {"$serde_json::private::RawValue": "not JSON"}}));
    assert_eq!(follower.next()["id"], odd.id());
}

#[test]
fn following_prints_the_end_of_a_call_that_started_long_ago() {
    let site = Site::new();
    let gateway = site.python("crash", "", "os._exit(1)").echo("echo", "").start();
    let (doubt, old) = (gateway.run("crash"), "016f0000-0000-7000-8000-000000000000");
    site.sql(&format!(
        "UPDATE invocations SET id = '{old}', started_at = '2019-12-13T16:05:00Z' WHERE id = '{}'",
        doubt.id()
    ));
    let follower = Follower::start(&mut site.command(), &gateway, &["--since", "1h"]);
    gateway.run("echo").data();
    has!(follower.next(), {"skill": "echo"});
    gateway.post(&format!("/invocations/{old}/resolve"), json!({"outcome": "applied", "note": "seen"})).ok();
    has!(follower.next(), {"id": old, "status": "success"});
}

#[test]
fn following_over_http_pages_under_the_callers_rights() {
    let gateway = Site::new().echo("echo", "").closed().start();
    let (bot, other) = (gateway.caller("bot", "--role agent"), gateway.caller("other", "--role agent"));
    let before = bot.run("echo");
    let start = bot.get("/audit?follow=now").ok();
    has!(start, {"items": [], "has_more": false});
    let own = [(); 3].map(|()| (other.run("echo"), bot.run("echo")).1);
    let (mut cursor, mut seen) = (start["next_cursor"].clone(), Vec::new());
    eventually("the three are listed", || {
        let page = bot.get(&format!("/audit?limit=2&follow={}", text(&cursor))).ok();
        seen.extend_from_slice(items(&each(&page["items"], "/id")));
        cursor = page["next_cursor"].clone();
        page["has_more"] == false
    });
    assert_eq!(seen, own.each_ref().map(Reply::id));
    assert_eq!(each(&bot.audit(&format!("as_of={}", text(&start["next_cursor"]))), "/id"), json!([before.id()]));
    for wrong in ["follow=soon", "as_of=e30", "follow=now&format=csv", "follow=now&order=oldest"] {
        bot.get(&format!("/audit?{wrong}")).fails(400, "invalid_request");
    }
}

#[test]
fn the_sql_recipes_run() {
    let site = Site::new();
    let gateway = site.python("refund", "name: orders:refund\nconfirmation_required: true", "return 1").start();
    let approval = gateway.call("orders:refund", json!({"order": 81}))["error"]["details"]["approval_id"].clone();
    gateway.post(&format!("/approvals/{}/approve", text(&approval)), Value::Null).ok();
    gateway.call("orders:refund", json!({"order": 81})).data();
    let page = fs::read_to_string(format!("{ROOT}/docs/reference/operations/audit.md")).unwrap();
    let recipes =
        page.split("```sql").skip(1).flat_map(|block| block.split("```").next().unwrap().split_terminator(";\n"));
    let (recipes, is_sqlite): (Vec<_>, _) = (recipes.collect(), site.setting("database_url").is_null());
    assert_eq!(recipes.len(), 5);
    for recipe in recipes.iter().filter(|recipe| !(is_sqlite && recipe.contains("Postgres only"))) {
        site.sql(&format!("SELECT CAST(count(*) AS text) FROM ({recipe}) r"));
    }
    let first = format!("SELECT status || ' ' || approval_decided_by FROM ({}) r", recipes[0]);
    assert_eq!(site.sql(&first), ["success local"]);
}

mod postgres {
    use super::*;

    #[test]
    #[ignore = "needs Postgres; run with `cargo test-postgres`"]
    fn following_prints_a_record_that_commits_after_later_ones_on_postgres() {
        let server = Postgres::start();
        let site = server.site();
        let gateway = site.echo("late", "").echo("echo", "").start();
        site.sql(
            "CREATE TABLE go (); CREATE SEQUENCE stalled;
             CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN
               PERFORM nextval('stalled');
               WHILE NOT EXISTS (SELECT FROM go) LOOP PERFORM pg_sleep(0.01); END LOOP;
               RETURN NEW;
             END$$;
             CREATE TRIGGER stall AFTER INSERT ON invocations FOR EACH ROW WHEN (NEW.skill = 'late') EXECUTE FUNCTION stall()",
        );
        gateway.run("echo").data();
        let follower = Follower::start(&mut site.command(), &gateway, &[]);
        has!(follower.next(), {"skill": "echo"});
        thread::scope(|scope| {
            scope.spawn(|| gateway.run("late").data());
            eventually("its commit stalls", || site.sql("SELECT is_called::text FROM stalled") == ["true"]);
            // The follower looks twice a second, so the commit is some five seconds late.
            for _ in 0..10 {
                gateway.run("echo").data();
                has!(follower.next(), {"skill": "echo"});
            }
            site.sql("INSERT INTO go DEFAULT VALUES");
        });
        has!(follower.next(), {"skill": "late"});
    }

    #[test]
    #[ignore = "needs Postgres; run with `cargo test-postgres`"]
    fn following_does_not_print_restored_records_again_on_postgres() {
        let (old, new) = (Postgres::start(), Postgres::start());
        let site = old.site();
        // Each server numbers its transactions by itself, and the old one is ahead.
        site.sql("DO $$BEGIN FOR n IN 1..100 LOOP PERFORM txid_current(); COMMIT; END LOOP; END$$");
        let restored = site.echo("echo", "").start().run("echo");
        let url = database::create_database(&new.url());
        old.dump_and_restore(&site, &url, &["--no-owner", "--single-transaction"]);

        let gateway = site.set(json!({"database_url": url})).start();
        let follower = Follower::start(&mut site.command(), &gateway, &[]);
        assert_eq!(follower.next()["id"], restored.id());
        let later: Vec<_> = (0..200).map(|_| gateway.run("echo").id().to_owned()).collect();
        assert_eq!(follower.ids(200), later);
    }
}
