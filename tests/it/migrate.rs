//! `skillgate migrate`. The ordinary tests move a store between two databases of the engine that the run uses.

mod contents;
mod postgres;

use std::{
    io::{self, PipeReader, Write},
    process::Stdio,
};

use rustix::io::{ioctl_fionbio, ioctl_fionread};

use crate::support::{programs::Background, *};

fn new_sqlite(site: &Site) -> String {
    format!("sqlite:{}", site.path(&format!("{}/new.db", uuid::Uuid::now_v7())).display())
}

/// The URL of an empty database of the run's engine.
fn new_database(site: &Site) -> String {
    site.new_postgres_database().unwrap_or_else(|| new_sqlite(site))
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

#[test]
fn no_gateway_starts_on_a_store_that_has_moved_until_it_is_reopened() {
    let site = site_that_has_paid();
    let target = new_database(&site);
    let feed_id = || site.sql("SELECT value FROM shared_values WHERE name = 'feed_id'");
    let feed_before = feed_id();
    migrate(&site, &target).unwrap();
    says!(refusal_to_start(&site, &site.database_url()), "has been moved to", "--reopen");
    says!(migrate(&site, &target).unwrap_err(), "has been moved to");
    says!(migrate(&site, &new_database(&site)).unwrap_err(), "has been moved to");
    site.cli(&["migrate", "--reopen"]).unwrap();
    expect_a_replay(&site);
    assert_eq!(feed_id(), feed_before);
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
