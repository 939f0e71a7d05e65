//! The bytes that SQLite leaves behind in its file.

use std::{
    io::{BufRead, BufReader},
    process::{Command, Stdio},
};

use super::{ANNS, USER, erase, schema::*};
use crate::support::*;

/// Records of many sizes that grow and go, as those of a gateway do, in a file that has had no `secure_delete`. Every
/// third is Ann's.
const CHURN: &str = "
    PRAGMA synchronous = OFF;
    CREATE TEMP TABLE made AS
    WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 900)
    SELECT printf('00000000-%04d', i) AS id, i, iif(i % 3 = 0, 'ann', 'bob') AS user,
           replace(hex(zeroblob(1 + i * 7919 % iif(i % 5 < 2, 1500, 60))), '00', iif(i % 3 = 0, 'of-ann-x', 'of-bob-x')) AS words
    FROM n;
    INSERT INTO invocations (id, started_at, caller, project, on_behalf_of, replica, status, executed, cached, in_doubt,
                             attempts, result_is_digest, arguments)
    SELECT id, '2026-01-01T00:00:00Z', 'local', 'default', user, 'r', 'success', TRUE, FALSE, FALSE, 1, FALSE, json_quote(words)
    FROM made;
    UPDATE invocations SET result = arguments WHERE id IN (SELECT id FROM made WHERE i % 2 = 0);
    DELETE FROM invocations WHERE id IN (SELECT id FROM made WHERE i % 7 = 0);
    UPDATE invocations SET logs = arguments WHERE id IN (SELECT id FROM made WHERE i % 4 = 1);
    DELETE FROM invocations WHERE id IN (SELECT id FROM made WHERE i % 11 = 0);";

#[test]
fn no_byte_of_the_user_stays_in_sqlites_file_and_no_other_is_harmed() {
    let site = Site::new();
    site.set(json!({"database_url": null})).echo("echo", "").start().stop();
    site.sql(CHURN);
    let bobs = "SELECT arguments || coalesce(result, '') || coalesce(logs, '') FROM invocations
                    WHERE on_behalf_of = 'bob' ORDER BY id";
    let (before, gateway) = (site.sql(bobs), site.start());
    let skipped = site.cli(&["erase", "ann", "--no-compact", "--url", &gateway.url]).unwrap();
    says!(skipped, "Erased the data", "was not compacted", "--compact");
    assert!(columns_with(&site, "of-ann").is_empty() && !files_with(&site, "of-ann").is_empty());
    says!(gateway.get("/ui/erase?on_behalf_of=ann").text, "was not compacted");
    thread::scope(|scope| {
        let erasing = scope.spawn(|| erase(&gateway, "ann"));
        while !erasing.is_finished() {
            gateway.call("echo", json!({"text": "x".repeat(9000)})).data();
            thread::sleep(Duration::from_millis(20));
        }
        has!(erasing.join().unwrap(), {"needs_compaction": false});
    });
    assert_gone(&site, "of-ann");
    assert!(before.len() > 400 && site.sql(bobs) == before);
    assert_eq!(site.sql("PRAGMA integrity_check"), ["ok"]);
}

#[test]
fn an_erasure_that_a_long_read_keeps_from_the_file_says_so() {
    let site = Site::new();
    let gateway = site.set(json!({"database_url": null, "database": {"timeout": "1s"}})).echo("echo", "").start();
    gateway.with(USER, "ann").call("echo", json!({"text": ANNS})).data();
    let read = "import sqlite3, sys; c = sqlite3.connect(sys.argv[1]); c.execute('BEGIN')
print(c.execute('SELECT count(*) FROM invocations').fetchone(), flush=True); sys.stdin.read()";
    let mut python = Command::new("python3");
    python.args(["-c", read]).arg(site.path(".skillgate/skillgate.db"));
    let mut backup = python.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    BufReader::new(backup.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();

    has!(erase(&gateway, "ann"), {"records": 1, "needs_compaction": true});
    assert!(columns_with(&site, ANNS).is_empty() && !files_with(&site, ANNS).is_empty());
    eventually("the log says why", || gateway.log().contains("a long read"));
    backup.wait().unwrap();
    has!(erase(&gateway, "ann"), {"records": 0, "needs_compaction": false});
    assert_gone(&site, ANNS);
}

#[test]
fn a_large_call_that_ends_after_its_erasure_leaves_nothing_in_the_log() {
    let site = Site::new();
    let gateway = site.set(json!({"database_url": null})).python("read", "readonly: true", "effect(); gate()").start();
    thread::scope(|scope| {
        let late = scope.spawn(|| gateway.with(USER, "ann").call("read", json!({"text": ANNS.repeat(200_000)})));
        site.await_effects(1);
        erase(&gateway, "ann");
        site.open_gate();
        late.join().unwrap().data();
    });
    // The record has passed through the log, which only now and then keeps a page of it.
    let log = site.path(".skillgate/skillgate.db-wal");
    eventually("the log is emptied", || fs::metadata(&log).unwrap().len() < 1 << 20);
    assert_gone(&site, ANNS);
}
