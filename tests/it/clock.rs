//! A step of the wall clock ends no live lease and reorders no log.

use std::{path::PathBuf, process::Command};

use chrono::{DateTime, Utc};

use crate::{audit::Follower, support::*};

const HOUR: i64 = 3600;

/// The wall clock of the processes that start with its variables. Their monotonic clocks stay real.
struct WallClock {
    library: PathBuf,
    file: PathBuf,
}

impl WallClock {
    fn in_dir(dir: &Path) -> Self {
        let places = fs::read_dir("/usr/lib").unwrap().flatten().map(|entry| entry.path()).chain(["/usr/lib".into()]);
        let library = places.map(|dir| dir.join("faketime/libfaketimeMT.so.1")).find(|file| file.exists());
        let clock = Self { library: library.expect("libfaketime is not installed"), file: dir.join("clock") };
        clock.set(0);
        clock
    }

    /// Steps it to so many seconds from the real time.
    fn set(&self, seconds: i64) {
        let next = self.file.with_extension("next");
        fs::write(&next, format!("{seconds:+}\n")).unwrap();
        fs::rename(next, &self.file).unwrap();
    }

    fn variables(&self) -> [(&str, String); 4] {
        [
            ("LD_PRELOAD", self.library.display().to_string()),
            ("FAKETIME_TIMESTAMP_FILE", self.file.display().to_string()),
            ("FAKETIME_NO_CACHE", "1".into()),
            ("FAKETIME_DONT_FAKE_MONOTONIC", "1".into()),
        ]
    }

    fn command(&self, mut command: Command) -> Command {
        command.envs(self.variables());
        command
    }

    fn gateway(&self, site: &Site, state_dir: &str) -> Gateway {
        Gateway::launch(site, &mut self.command(site.serve(state_dir))).ready()
    }
}

/// How many seconds the time of a new record is ahead of the real time.
fn lead(gateway: &Gateway) -> i64 {
    let record = gateway.record(&gateway.run("echo"));
    (text(&record["started_at"]).parse::<DateTime<Utc>>().unwrap() - Utc::now()).num_seconds()
}

fn a_write_outlives_steps(site: &Site, clock: &WallClock, start: impl Fn() -> Gateway) {
    site.python("refund", "readonly: false", "effect(); gate(); return 'paid'").set(json!({"calls": {"lease": "4s"}}));
    let gateway = start();
    let id = gateway.key("k").start("refund", json!({}));
    site.await_effects(1);
    let lease = || site.sql("SELECT status || ' ' || lease_ends_ms FROM invocations").concat();
    for seconds in [HOUR, -HOUR, 2 * HOUR] {
        clock.set(seconds);
        for _ in 0..2 {
            let before = lease();
            assert!(before.starts_with("running"), "{before}");
            eventually("the lease is renewed or ended", || lease() != before);
        }
    }
    site.open_gate();
    has!(gateway.ended(&id), {"status": "success", "result": "paid"});
    assert_eq!(site.effects().len(), 1);
}

#[test]
fn a_lease_that_the_last_release_wrote_ends() {
    let site = Site::new();
    let store = if site.setting("database_url").is_null() { "sqlite" } else { "postgres" };
    site.write(".skillgate/skillgate.db", "");
    site.sql(&fs::read_to_string(format!("{ROOT}/tests/stored/1/{store}.sql")).unwrap());
    let id = site.sql("SELECT id FROM invocations WHERE in_doubt").remove(0);
    site.sql("UPDATE invocations SET status = 'running', in_doubt = FALSE, error = NULL WHERE in_doubt");
    let _gateway = site.set(json!({"calls": {"lease": "1s"}})).start();
    eventually("it is in doubt", || site.sql("SELECT id FROM invocations WHERE in_doubt") == [id.as_str()]);
}

#[test]
fn a_replica_with_a_short_lease_leaves_a_longer_one_alone() {
    let site = Site::new();
    site.python("slow", "", "time.sleep(4); return 1");
    let holder = site.set(json!({"calls": {"lease": "60s"}})).start();
    let witness = site.set(json!({"calls": {"lease": "1s"}})).start();
    let id = holder.start("slow", json!({}));
    has!(witness.ended(&id), {"status": "success"});
}

fn a_key_outlives_a_step(site: &Site, clock: &WallClock, start: impl Fn() -> Gateway) {
    site.python("refund", "readonly: false", "effect()").echo("echo", "");
    site.set(json!({"retention": {"interval": "50ms"}}));
    let gateway = start();
    gateway.key("k").run("refund").data();
    clock.set(48 * HOUR);
    has!(gateway.key("k").run("refund"), {"meta": {"replayed": true}});
    eventually("the log has the new time", || lead(&gateway) > 47 * HOUR);
    has!(gateway.key("k").run("refund"), {"meta": {"replayed": true}});
    gateway.stop();

    site.set(json!({"retention": {"keys": "300ms"}}));
    let gateway = start();
    has!(gateway.key("k").run("refund"), {"meta": {"replayed": true}});
    assert_eq!(site.effects().len(), 1);
    gateway.key("later").run("refund").data();
    eventually("a later key expires as usual", || gateway.key("later").run("refund")["meta"]["replayed"] == false);
}

mod system {
    use super::*;

    #[test]
    #[ignore = "needs faketime; run with `cargo test-system`"]
    fn a_step_on_the_gateway_ends_no_live_lease() {
        let site = Site::new();
        let clock = WallClock::in_dir(&site.path(""));
        a_write_outlives_steps(&site, &clock, || clock.gateway(&site, ".skillgate"));
    }

    #[test]
    #[ignore = "needs faketime; run with `cargo test-system`"]
    fn a_dead_gateways_lease_ends_although_the_clock_went_back() {
        let site = Site::new();
        let clock = WallClock::in_dir(&site.path(""));
        let gateway = site.python("refund", "", "effect(); gate()").set(json!({"calls": {"lease": "3s"}})).start();
        let id = gateway.key("k").start("refund", json!({}));
        site.await_effects(1);
        drop(gateway);
        clock.set(-HOUR);
        has!(clock.gateway(&site, ".skillgate").ended(&id), {"status": "outcome_unknown", "in_doubt": true});
    }

    #[test]
    #[ignore = "needs faketime; run with `cargo test-system`"]
    fn the_log_keeps_its_order_through_a_step_back_and_a_restart() {
        let site = Site::new();
        let clock = WallClock::in_dir(&site.path(""));
        let gateway = clock.gateway(site.echo("echo", ""), ".skillgate");
        let call = |gateway: &Gateway| gateway.run("echo").id().to_owned();
        let mut ids = vec![call(&gateway)];
        clock.set(-HOUR);
        ids.push(call(&gateway));
        gateway.stop();
        clock.set(-2 * HOUR);
        let gateway = clock.gateway(&site, ".skillgate");
        ids.push(call(&gateway));
        assert_eq!(each(&gateway.audit("order=oldest&since=10m"), "/id"), json!(ids));
        has!(gateway.audit("until=10m"), []);

        let chat = gateway.with("x-conversation-id", "chat");
        chat.run("echo").data();
        chat.post("/route", json!({"query": "echo"})).ok();
        chat.run("echo").data();
        has!(each(&gateway.get("/conversations/chat").ok()["events"], "/type"), ["call", "question", "call"]);
    }

    #[test]
    #[ignore = "needs faketime; run with `cargo test-system`"]
    fn a_step_forwards_drops_no_live_key_on_sqlite() {
        let site = Site::new();
        let clock = WallClock::in_dir(&site.path(""));
        a_key_outlives_a_step(site.set(json!({"database_url": null})), &clock, || clock.gateway(&site, ".skillgate"));
    }

    #[test]
    #[ignore = "needs faketime; run with `cargo test-system`"]
    fn following_misses_nothing_when_clocks_differ_or_step() {
        let (site, client) = (Site::new(), tempfile::tempdir().unwrap());
        let clock = WallClock::in_dir(&site.path(""));
        let client_clock = WallClock::in_dir(client.path());
        let gateway = clock.gateway(site.echo("echo", ""), ".skillgate");
        let first = gateway.run("echo");
        client_clock.set(5 * HOUR);
        let follower = Follower::start(&mut client_clock.command(site.command()), &gateway, &["--since", "10m"]);
        assert_eq!(follower.next()["id"], first.id());
        for seconds in [HOUR, -HOUR] {
            let before = gateway.run("echo");
            clock.set(seconds);
            let after = gateway.run("echo");
            assert_eq!([follower.next()["id"].take(), follower.next()["id"].take()], [before.id(), after.id()]);
        }
    }
}

mod postgres {
    use super::*;

    /// A Postgres server with a wall clock of its own.
    fn server_with_clock() -> (Postgres, WallClock) {
        let server = Postgres::start();
        let clock = WallClock::in_dir(server.dir.path());
        server.crash();
        server.resume_with("", &clock.variables());
        (server, clock)
    }

    #[test]
    #[ignore = "needs Postgres and faketime; run with `cargo test-postgres`"]
    fn a_step_on_postgres_ends_no_live_lease() {
        let (server, clock) = server_with_clock();
        let site = server.site();
        a_write_outlives_steps(&site, &clock, || site.start());
    }

    #[test]
    #[ignore = "needs Postgres and faketime; run with `cargo test-postgres`"]
    fn replicas_keep_one_order_through_steps_on_postgres_and_on_a_gateway() {
        let (server, database_clock) = server_with_clock();
        let site = server.site();
        let own_clock = WallClock::in_dir(&site.path(""));
        let mut replicas = vec![own_clock.gateway(site.echo("echo", ""), "stepped"), site.replica("steady")];
        let mut ids = Vec::new();
        let mut take_turns = |replicas: &[Gateway]| {
            for replica in replicas.iter().cycle().take(12) {
                ids.push(replica.run("echo").id().to_owned());
                // Replicas agree on the time only to within a round trip to the database.
                thread::sleep(Duration::from_millis(100));
            }
        };
        for seconds in [HOUR, -HOUR] {
            own_clock.set(seconds);
            take_turns(&replicas);
        }
        database_clock.set(HOUR);
        eventually("the log has the new time", || {
            take_turns(&replicas);
            replicas.iter().all(|replica| lead(replica) > HOUR - 60)
        });
        database_clock.set(-HOUR);
        take_turns(&replicas);
        replicas.push(site.replica("new"));
        take_turns(&replicas);
        assert!(ids.is_sorted(), "{ids:#?}");
    }

    #[test]
    #[ignore = "needs Postgres and faketime; run with `cargo test-postgres`"]
    fn a_step_forwards_drops_no_live_key_on_postgres() {
        let (server, clock) = server_with_clock();
        let site = server.site();
        a_key_outlives_a_step(&site, &clock, || site.start());
    }
}
