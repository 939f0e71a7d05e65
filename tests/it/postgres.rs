//! What is particular to Postgres.

mod faults;
mod replicas;
mod urls;

use crate::support::*;

#[test]
#[ignore = "needs Postgres; run with `cargo test-postgres`"]
fn the_default_run_passes_on_postgres() {
    // These never open the database that a site is given.
    Postgres::start().run_tests("--skip check:: --skip eval:: --skip layers:: --skip lost_state::");
}

#[test]
#[ignore = "needs Postgres; run with `cargo test-postgres`"]
fn the_records_are_pleasant_to_query_with_sql() {
    let server = Postgres::start();
    let site = server.site();
    site.echo("refund", "").start().call("refund", json!({"order": 81, "note": "a\0b"})).data();
    let sql = "SELECT result ->> 'note' FROM invocations
               WHERE arguments @> '{\"order\": 81}' AND started_at > now() - interval '1 hour' AND executed";
    assert_eq!(site.sql(sql), ["a\u{FFFD}b"]);
}

#[test]
#[ignore = "needs Postgres; run with `cargo test-postgres`"]
fn a_frozen_gateway_cannot_hold_the_rows_of_keys_revisions_or_switches_for_good() {
    let server = Postgres::start();
    let site = server.site();
    let gateway = site.closed().start();
    site.sql(
        "CREATE TABLE seen (line text);
         CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN
           INSERT INTO seen VALUES (TG_TABLE_NAME || ' ' || current_setting('idle_in_transaction_session_timeout'));
           RETURN NULL;
         END$$",
    );
    let tables = ["api_keys", "archives", "disabled_skills", "last_good_revisions"];
    for table in tables {
        site.sql(&format!("CREATE TRIGGER note AFTER INSERT ON {table} FOR EACH ROW EXECUTE FUNCTION note()"));
    }
    site.echo("echo", "").create_key("bot", "--role agent");
    gateway.reload();
    gateway.post("/skills/echo/disable", json!({})).ok();
    let seen = || site.sql("SELECT DISTINCT line FROM seen ORDER BY line");
    eventually("each table is written", || seen().len() >= tables.len());
    assert_eq!(seen(), tables.map(|table| format!("{table} 5s")));
}

#[test]
#[ignore = "needs Postgres and openssl; run with `cargo test-postgres`"]
fn tls_is_verified() {
    let (server, openssl) = (Postgres::start(), programs::require("openssl"));
    let new_key = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
    for certificate in [
        "-subj /CN=authority -keyout ca.key -out ca.crt",
        "-subj /CN=db -CA ca.crt -CAkey ca.key -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE \
         -keyout data/server.key -out data/server.crt",
    ] {
        programs::run(server.command(openssl.clone()).args(new_key.split(' ')).args(certificate.split_whitespace()));
    }
    server.crash();
    server.resume("-c ssl=on");
    let site = Site::new();
    let url = format!("{}?sslmode=verify-full", server.url());
    says!(site.set(json!({"database_url": url})).cli(&["serve"]).unwrap_err(), "certificate");
    let url = format!("{url}&sslrootcert={}", server.dir.path().join("ca.crt").display());
    let gateway = site.set(json!({"database_url": url})).echo("echo", "").start();
    gateway.run("echo").data();
    assert_eq!(site.sql("SELECT DISTINCT ssl::text FROM pg_stat_ssl"), ["true"]);
}

#[test]
#[ignore = "needs Postgres and PgBouncer; run with `cargo test-postgres`"]
fn replicas_work_behind_a_transaction_mode_pgbouncer() {
    let server = Postgres::start();
    let pgbouncer = programs::require("pgbouncer");
    let (site, port) = (server.site(), free_port());
    let settings = format!(
        "[databases]\n* = host=127.0.0.1 port={} user=postgres\n[pgbouncer]\nlisten_addr = 127.0.0.1\n\
         listen_port = {port}\nunix_socket_dir =\nauth_type = any\npool_mode = transaction\ndefault_pool_size = 2\n\
         max_prepared_statements = 200\n",
        server.port
    );
    fs::write(server.dir.path().join("pgbouncer.ini"), settings).unwrap();
    let _pooler = programs::Background(server.command(pgbouncer).args(["-q", "pgbouncer.ini"]).spawn().unwrap());
    eventually("PgBouncer listens", || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());

    site.set(
        json!({"database_url": database::through(&site.setting("database_url"), port), "calls": {"key_wait": 80}}),
    );
    site.python("refund", "readonly: false", "effect(params['n'])").echo("echo", "");
    let replicas = together(2, |n| site.replica(&format!("r{n}")));
    together(12, |n| {
        replicas[n % 2].key(&format!("k{}", n / 2)).call("refund", json!({"n": n / 2})).data();
        replicas[n % 2].run("echo").data();
    });
    assert_eq!((site.effects().len(), items(&replicas[0].audit("")).len()), (6, 24));
}

#[test]
#[ignore = "needs Postgres; run with `cargo test-postgres`"]
fn an_outage_refuses_calls_and_ends_by_itself() {
    let server = Postgres::start();
    let site = server.site();
    site.python("refund", "readonly: false", "effect()").echo("echo", "").set(json!({"database": {"timeout": "3s"}}));
    let gateway = site.start();
    server.crash();
    eventually("it is not ready", || gateway.get("/readyz").code() == "store_unavailable");
    for reply in [gateway.run("echo"), gateway.key("k").run("refund"), gateway.get("/audit")] {
        reply.fails(503, "store_unavailable");
        has!(reply["error"], {"retryable": true});
    }
    assert_eq!((gateway.get("/healthz").status, gateway.get("/tools").status, site.effects().len()), (200, 200, 0));
    server.resume("");
    let gateway = gateway.ready();
    has!(gateway.key("k").run("refund"), {"success": true, "meta": {"replayed": false}});
}

#[test]
#[ignore = "needs Postgres; run with `cargo test-postgres`"]
fn a_result_that_cannot_be_recorded_is_in_doubt_until_it_can() {
    let server = Postgres::start();
    let site = server.site();
    site.python("refund", "readonly: false", "effect(); gate(); return 'paid'")
        .set(json!({"database": {"timeout": "3s"}}));
    let gateway = site.start();
    let reply = thread::scope(|scope| {
        let call = scope.spawn(|| gateway.key("k").run("refund"));
        site.await_effects(1);
        server.crash();
        site.open_gate();
        call.join().unwrap()
    });
    reply.fails(409, "outcome_unknown");
    has!(reply["error"], {"retryable": false, "details": {"may_have_run": true}});
    server.resume("");
    eventually("the late result settles it", || gateway.key("k").run("refund")["data"] == "paid");
    assert_eq!(site.effects().len(), 1);
}

#[test]
#[ignore = "needs Postgres; run with `cargo test-postgres`"]
fn a_gateway_that_cannot_renew_its_lease_kills_the_skill() {
    let server = Postgres::start();
    let (site, network) = (server.site(), Proxy::to(server.port));
    site.python("refund", "readonly: false", "effect(os.getpid()); gate()").set(json!({"calls": {"lease": "3s"}}));
    let witness = site.replica("witness");
    let gateway =
        site.set(json!({"database_url": database::through(&site.setting("database_url"), network.port)})).start();
    let id = gateway.key("k").start("refund", json!({}));
    let pid = site.await_effects(1).remove(0);
    network.set_down(true);
    has!(witness.ended(&id), {"status": "outcome_unknown", "in_doubt": true});
    eventually("the skill is killed", || !is_running(&pid));
    witness.key("k").run("refund").fails(409, "outcome_unknown");
}
