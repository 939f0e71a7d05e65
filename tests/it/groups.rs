//! Calls that share a statement keep their own outcomes.

use crate::support::*;

mod postgres {
    use std::sync::atomic::{AtomicBool, Ordering};

    use super::*;

    /// A gateway on `server` where `action` runs before each write to `invocations` that `when` selects.
    fn with_trigger(server: &Postgres, when: &str, action: &str) -> Gateway {
        let site = server.site();
        site.python("pay", "readonly: false\nconcurrency: 8", "effect(context.idempotency_key); gate()");
        let gateway = site.python("read", "readonly: true", "effect()").echo("echo", "").start();
        site.sql(&format!(
            "CREATE TABLE go (); CREATE SEQUENCE fired;
             CREATE FUNCTION act() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN
               PERFORM nextval('fired'); {action}; RETURN NEW;
             END$$;
             CREATE TRIGGER act BEFORE INSERT ON invocations {when} EXECUTE FUNCTION act()"
        ));
        gateway
    }

    const STALL: &str = "WHILE NOT EXISTS (SELECT FROM go) LOOP PERFORM pg_sleep(0.01); END LOOP";

    fn fired(site: &Site) -> usize {
        site.sql("SELECT (last_value * is_called::int)::text FROM fired")[0].parse().unwrap()
    }

    #[test]
    #[ignore = "needs Postgres; run with `cargo test-postgres`"]
    fn a_claim_that_is_stuck_in_the_database_holds_back_no_other() {
        let server = Postgres::start();
        let gateway = with_trigger(&server, "FOR EACH ROW WHEN (NEW.idempotency_key = 'stuck')", STALL);
        let (site, has_ended) = (&gateway.site, AtomicBool::new(false));
        site.open_gate();
        thread::scope(|scope| {
            scope.spawn(|| has_ended.store(gateway.key("stuck").run("pay").data().is_null(), Ordering::SeqCst));
            eventually("it is stuck", || fired(site) == 1);
            gateway.key("free").run("pay").data();
            assert!(!has_ended.load(Ordering::SeqCst));
            site.sql("INSERT INTO go DEFAULT VALUES");
        });
        let forwarded =
            |key| site.sql(&format!("SELECT forwarded_key FROM invocations WHERE idempotency_key = '{key}'"));
        assert_eq!(site.effects(), ["free", "stuck"].map(forwarded).concat());
    }

    #[test]
    #[ignore = "needs Postgres; run with `cargo test-postgres`"]
    fn behind_a_slow_database_groups_grow_and_do_not_pile_up() {
        let server = Postgres::start();
        let gateway = with_trigger(&server, "FOR EACH STATEMENT", STALL);
        thread::scope(|scope| {
            for number in 1..=5 {
                scope.spawn(|| gateway.run("read").data());
                gateway.site.await_effects(number);
                eventually("the first two groups are stuck", || fired(&gateway.site) >= number.min(2));
                // A stuck group holds back the next for 100 ms. Only after that could a third one start.
                thread::sleep(Duration::from_millis(150));
            }
            let waiting = fired(&gateway.site);
            gateway.site.sql("INSERT INTO go DEFAULT VALUES");
            assert_eq!(waiting, 2);
        });
    }

    #[test]
    #[ignore = "needs Postgres; run with `cargo test-postgres`"]
    fn a_record_that_the_database_refuses_fails_no_other() {
        let when = "FOR EACH ROW WHEN (NEW.arguments ->> 'nth' = '3' AND NEW.status = 'success')";
        let server = Postgres::start();
        let gateway = with_trigger(&server, when, "RAISE EXCEPTION 'refused'");
        let expected = Vec::from_iter((0..8).map(|nth| nth != 3));
        let reads = gateway.turn(&Vec::from_iter((0..8).map(|nth| ("echo", json!({"nth": nth})))));
        assert_eq!(each(&reads["results"], "/success"), json!(expected));

        let writes = thread::scope(|scope| {
            scope.spawn(|| {
                gateway.site.await_effects(8);
                gateway.site.open_gate();
            });
            together(8, |nth| gateway.key(&nth.to_string()).call("pay", json!({"nth": nth}))["success"] == true)
        });
        assert_eq!(writes, expected);
    }
}
