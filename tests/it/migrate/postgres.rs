//! Moves between the two engines, and faults on the way to Postgres.

use super::{contents::*, *};
use crate::stored::{check_stored_answers, restore};

#[test]
#[ignore = "needs Postgres; run with `cargo test-postgres`"]
fn a_store_moves_from_sqlite_to_postgres_and_back() {
    let (server, site) = (Postgres::start(), Site::new());
    let postgres = || database::create_database(&server.url());
    everything_holds_after_moving(&site, &[postgres(), new_sqlite(&site), postgres()]);

    let site = Site::new();
    the_feed_goes_on_after_moving(&site, &[postgres(), postgres(), new_sqlite(&site), postgres()]);
    erasures_hold_after_moving(&Site::new(), &postgres());

    let (site, expected) = restore(&Path::new(ROOT).join("tests/stored/1"));
    move_to(&site, &postgres());
    move_to(&site, &new_sqlite(&site));
    check_stored_answers(&site, &expected);
}

#[test]
#[ignore = "needs Postgres; run with `cargo test-postgres`"]
fn what_only_sqlite_holds_is_mended_and_reported_or_else_named() {
    let (server, site) = (Postgres::start(), site_that_has_paid());
    site.sql(
        "UPDATE invocations SET logs = 'a' || char(0) || CAST(X'ff' AS text), extra = '{broken', attempts = 'one';
         CREATE TABLE my_notes (note text);
         PRAGMA foreign_keys = OFF;
         INSERT INTO attachments (invocation_id, name, content) VALUES ('deleted', '', X'00')",
    );
    let id = site.sql("SELECT id FROM invocations").remove(0);
    says!(migrate(&site, &server.url()).unwrap_err(), "damaged `attempts`", id, "the source is as it was");
    site.sql("UPDATE invocations SET attempts = 1");
    let source = site.database_url();
    says!(move_to(&site, &server.url()), "`my_notes` is not the gateway's", "deleted ones", "in their place (2)");
    assert_eq!(site.sql("SELECT logs || (extra #>> '{}') FROM invocations"), ["a\u{FFFD}\u{FFFD}{broken"]);
    assert_eq!(database::sql(&source, "SELECT invocation_id FROM attachments"), ["deleted"]);
    expect_a_replay(&site);
}

#[test]
#[ignore = "needs Postgres; run with `cargo test-postgres`"]
fn a_lost_connection_a_wrong_copy_or_a_failed_last_commit_never_leaves_two_open_stores() {
    let (server, site) = (Postgres::start(), site_that_has_paid());
    let (network, target) = (Proxy::to(server.port), server.url());
    let (mut moving, mut progress) = migrate_halfway(&site, &database::through(&json!(target), network.port));
    network.cut();
    says!(io::read_to_string(&mut progress).unwrap().trim(), "the source is as it was");
    assert!(!moving.0.wait().unwrap().success());

    let spoil = |table: &str, trigger: &str, body: &str| {
        let sql = format!(
            "CREATE FUNCTION spoil() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN {body}; END';
             CREATE {trigger} FOR EACH ROW EXECUTE FUNCTION spoil(); ALTER TABLE {table} ENABLE ALWAYS TRIGGER spoil"
        );
        database::sql(&target, &sql);
        let error = migrate(&site, &target).unwrap_err();
        database::sql(&target, "DROP FUNCTION spoil CASCADE");
        says!(refusal_to_start(&site, &target), "unfinished copy");
        error
    };
    let before_insert = "TRIGGER spoil BEFORE INSERT ON idempotency_keys";
    says!(spoil("idempotency_keys", before_insert, "RETURN NULL"), "`idempotency_keys` is wrong", "the target has 0");
    says!(
        spoil("idempotency_keys", before_insert, "NEW.expires_at_ms = 1; RETURN NEW"),
        "`idempotency_keys` is wrong",
        "differ"
    );
    expect_a_replay(&site);

    let at_commit = "CONSTRAINT TRIGGER spoil AFTER INSERT ON shared_values INITIALLY DEFERRED";
    says!(spoil("shared_values", at_commit, "RAISE disk_full"), "run the same command again");
    says!(refusal_to_start(&site, &site.database_url()), "has been moved");
    move_to(&site, &target);
    expect_a_replay(&site);
}

#[test]
#[ignore = "needs Postgres; run with `cargo test-postgres`"]
fn a_gateway_that_was_cut_off_during_the_move_runs_no_write_afterwards() {
    let server = Postgres::start();
    let (site, network) = (server.site(), Proxy::to(server.port));
    let source = site.setting("database_url");
    site.python("pay", "readonly: false", "effect()");
    let gateway = site.set(json!({"database_url": database::through(&source, network.port)})).start();
    network.set_down(true);
    site.set(json!({"database_url": source}));
    eventually("its connections are gone", || migrate(&site, &new_sqlite(&site)).is_ok());
    network.set_down(false);
    eventually("it has reconnected", || gateway.log().contains("emptied, restored or replaced"));
    gateway.key("k").run("pay").fails(503, "store_unavailable");
    assert!(site.effects().is_empty());
}
