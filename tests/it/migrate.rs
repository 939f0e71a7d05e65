//! `skillgate migrate`. The ordinary tests move a store between two databases of the engine that the run uses.

use std::{
    io::{self, PipeReader, Write},
    process::Stdio,
};

use rustix::io::{ioctl_fionbio, ioctl_fionread};

use crate::{
    approvals::{ask, decide},
    rules::budgets::with_budget,
    stored::{check_stored_answers, restore},
    support::{programs::Background, *},
};

fn new_sqlite(site: &Site) -> String {
    format!("sqlite:{}", site.path(&format!("{}/new.db", uuid::Uuid::now_v7())).display())
}

/// The URL of an empty database of the run's engine.
fn new_database(site: &Site) -> String {
    std::env::var("TEST_DATABASE_URL").map_or_else(|_| new_sqlite(site), |server| database::create_database(&server))
}

fn migrate(site: &Site, target: &str) -> Result<String, String> {
    site.cli(&["migrate", "--to", target])
}

/// Moves the store, and points the site at its new place.
#[track_caller]
fn move_to(site: &Site, target: &str) -> String {
    let report = migrate(site, target).unwrap();
    site.set(json!({"database_url": target}));
    report
}

/// Why no gateway can start on this database.
#[track_caller]
fn refusal_to_start(site: &Site, url: &str) -> String {
    // `keys` opens the store as `serve` does, and it ends even if the store does open.
    site.cli(&["keys", "list", "--database-url", url]).unwrap_err()
}

/// A stopped gateway that has paid once under the key `k`.
fn site_that_has_paid() -> Site {
    let site = Site::new();
    let gateway = site.python("pay", "readonly: false", "effect(); return 'paid'").start();
    gateway.key("k").run("pay").data();
    gateway.stop();
    site
}

#[track_caller]
fn expect_a_replay(site: &Site) {
    let gateway = site.start();
    has!(gateway.key("k").run("pay"), {"data": "paid", "meta": {"replayed": true}});
    assert_eq!(site.effects().len(), 1);
    gateway.stop();
}

/// Starts a move that halts with one table copied, until the pipe is read. The pipe is its standard error, and has
/// room for only the first word of its progress.
fn migrate_halfway(site: &Site, target: &str) -> (Background, PipeReader) {
    let (_unread, mut gauge) = io::pipe().unwrap();
    ioctl_fionbio(&gauge, true).unwrap();
    let capacity = gauge.write(&vec![b' '; 1 << 24]).unwrap();
    let (reader, mut writer) = io::pipe().unwrap();
    writer.write_all(&vec![b' '; capacity - "Copying".len()]).unwrap();
    let process = site.command().args(["migrate", "--to", target]).stdout(Stdio::null()).stderr(writer).spawn();
    let process = Background(process.unwrap());
    eventually("the copy is under way", || ioctl_fionread(&reader).unwrap() == capacity as u64);
    (process, reader)
}

/// Fills a store with something of each kind, moves it through the targets, and expects all of it to hold at the end.
fn everything_holds_after_moving(site: &Site, targets: &[String]) {
    site.python("pay", "readonly: false", "effect('pay'); return {'z': params, 'a': 'x' * 100_000}");
    site.python("refund", "confirmation_required: true", "effect('refund'); return 'refunded'");
    site.python("ship", "readonly: false", "effect('ship'); os._exit(1)").echo("echo", "");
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
    let records = [&paid, &echoed, &doubt].map(|reply| gateway.record(reply));
    let history = gateway.skill("pay")["history"].take();
    gateway.stop();

    for target in targets {
        let report = move_to(site, target);
        says!(report, "invocations", "the two match");
        assert!(!report.contains("not copied"), "{report}");
    }

    let gateway = site.start();
    let bot = gateway.bearer(&key);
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
fn keys_approvals_budgets_files_and_doubt_hold_after_a_move() {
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

#[test]
fn no_gateway_starts_on_a_store_that_has_moved_until_it_is_reopened() {
    let site = site_that_has_paid();
    let target = new_database(&site);
    migrate(&site, &target).unwrap();
    says!(refusal_to_start(&site, &site.database_url()), "has been moved to", "--reopen");
    says!(migrate(&site, &target).unwrap_err(), "has been moved to");
    says!(migrate(&site, &new_database(&site)).unwrap_err(), "has been moved to");
    site.cli(&["migrate", "--reopen"]).unwrap();
    expect_a_replay(&site);
    says!(migrate(&site, &target).unwrap_err(), "not empty");
}

#[test]
fn a_database_that_is_in_use_newer_missing_or_the_source_itself_is_refused() {
    let (site, other) = (site_that_has_paid(), Site::new());
    let (source, target) = (site.database_url(), other.database_url());
    let start = |site: &Site| {
        let gateway = site.start();
        eventually("the replica is listed", || !site.sql("SELECT name FROM replicas").is_empty());
        gateway
    };
    let gateway = start(&site);
    says!(migrate(&site, &target).unwrap_err(), "the source", "is using it");
    has!(gateway.key("k").run("pay"), {"meta": {"replayed": true}});
    drop(gateway);
    let gateway = start(other.echo("echo", ""));
    says!(migrate(&site, &target).unwrap_err(), "the target", "is using it");
    gateway.stop();

    let respelled = source.replace("postgres://", "postgresql://").replace("/skillgate.db", "/./skillgate.db");
    says!(migrate(&site, &respelled).unwrap_err(), "the source itself");
    says!(migrate(&site, "sqlite::memory:").unwrap_err(), "must be a file");
    says!(migrate(&Site::new(), &target).unwrap_err(), "the gateway's own settings");
    for url in ["mysql://me:S3CRT@127.0.0.1/db".into(), format!("postgres://me:S3CRT@127.0.0.1:{}/db", free_port())] {
        assert!(!migrate(&site, &url).unwrap_err().contains("S3CRT"));
    }
    for newer in [&site, &other] {
        newer.sql("INSERT INTO _sqlx_migrations SELECT 900, description, installed_on, success, checksum, 0 FROM _sqlx_migrations LIMIT 1");
        says!(migrate(&site, &target).unwrap_err(), "a newer version");
        newer.sql("DELETE FROM _sqlx_migrations WHERE version = 900");
    }

    // A gateway has started on the target and made a secret of its own, but it has served no call.
    move_to(&site, &target);
    expect_a_replay(&site);
}

#[test]
fn a_killed_move_leaves_the_source_working_and_the_target_closed_and_can_be_run_again() {
    let site = site_that_has_paid();
    let target = new_database(&site);
    let halted = migrate_halfway(&site, &target);
    says!(migrate(&site, &new_database(&site)).unwrap_err(), "is using it");
    drop(halted);
    says!(refusal_to_start(&site, &target), "unfinished copy");
    expect_a_replay(&site);
    move_to(&site, &target);
    expect_a_replay(&site);
}

#[test]
fn a_gateway_that_starts_during_the_move_never_gets_the_source() {
    let site = site_that_has_paid();
    let (mut moving, mut progress) = migrate_halfway(&site, &new_database(&site));
    let mut starting =
        site.command().args(["keys", "list"]).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    thread::sleep(Duration::from_millis(300));
    io::copy(&mut progress, &mut io::sink()).unwrap();
    assert!(moving.0.wait().unwrap().success() && !starting.wait().unwrap().success());
}

mod postgres {
    use super::*;

    #[test]
    #[ignore = "needs Postgres; run with `cargo test-postgres`"]
    fn a_store_moves_from_sqlite_to_postgres_and_back() {
        let (server, site) = (Postgres::start(), Site::new());
        let postgres = || database::create_database(&server.url());
        everything_holds_after_moving(&site, &[postgres(), new_sqlite(&site), postgres()]);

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

        let spoil = |trigger: &str, body: &str| {
            let function = format!("CREATE FUNCTION spoil() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN {body}; END'");
            database::sql(&target, &format!("{function}; CREATE {trigger} FOR EACH ROW EXECUTE FUNCTION spoil()"));
            let error = migrate(&site, &target).unwrap_err();
            database::sql(&target, "DROP FUNCTION spoil CASCADE");
            says!(refusal_to_start(&site, &target), "unfinished copy");
            error
        };
        let before_insert = "TRIGGER spoil BEFORE INSERT ON idempotency_keys";
        says!(spoil(before_insert, "RETURN NULL"), "`idempotency_keys` is wrong", "the target has 0");
        says!(spoil(before_insert, "NEW.expires_at_ms = 1; RETURN NEW"), "`idempotency_keys` is wrong", "differ");
        expect_a_replay(&site);

        let at_commit = "CONSTRAINT TRIGGER spoil AFTER INSERT ON invocations INITIALLY DEFERRED";
        says!(spoil(at_commit, "RAISE disk_full"), "run the same command again");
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
}
