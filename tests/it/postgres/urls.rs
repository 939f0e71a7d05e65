//! A Postgres URL means what it means to libpq, or is refused with the reason.

use std::{os::unix::fs::PermissionsExt, process::Command};

use crate::support::*;

/// It has the characters that a URL's reader could take for something else.
const PASSWORD: &str = "hunter+2?#:";

/// A server with TLS from its own authority, a socket, and roles for each way to sign in.
struct Lab {
    server: Postgres,
    site: Site,
}

impl Lab {
    fn start() -> Self {
        let (server, openssl) = (Postgres::start(), programs::require("openssl"));
        let new_key = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
        let signed = "-CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE";
        for words in [
            format!("{new_key} -subj /CN=authority -keyout ca.key -out ca.crt"),
            format!("{new_key} -subj /CN=stranger -keyout other.key -out other.crt"),
            format!("{new_key} {signed} -subj /CN=db -addext subjectAltName=DNS:localhost -keyout db.key -out db.crt"),
            format!("{new_key} {signed} -subj /CN=certified -keyout client.key -out client.crt"),
            "pkey -in client.key -aes256 -passout pass:hunter2 -out locked.key".into(),
        ] {
            programs::run(server.command(openssl.clone()).args(words.split(' ')));
        }
        let roles = ["certified", "guarded", "plain", "secure", &programs::run(Command::new("id").arg("-un"))]
            .map(|role| format!("CREATE ROLE \"{role}\" SUPERUSER LOGIN PASSWORD '{PASSWORD}';"));
        database::sql(&server.url(), &roles.concat().replace("CREATE ROLE \"postgres\"", "ALTER ROLE postgres"));
        database::sql(&server.url(), "CREATE DATABASE guarded");
        let lab = Self { server, site: Site::new() };
        let rules = "local all guarded scram-sha-256\nlocal all all trust\nhostssl all certified all cert\n\
                     host all guarded all scram-sha-256\nhostssl all plain all reject\n\
                     hostnossl all secure all reject\nhost all all all trust\n";
        for (file, content) in [
            ("data/pg_hba.conf", rules),
            ("passwords", &lab.fill("hunter2\nother:*:*:*:wrong\n127.0.0.1:$PORT:guarded:guarded:hunter+2?#\\:\n")),
            ("home/.pgpass", "*:*:*:guarded:hunter+2?#\\::a comment\r\n"),
            ("home/.postgresql/root.crt", &fs::read_to_string(lab.fill("$DIR/other.crt")).unwrap()),
        ] {
            let file = lab.server.dir.path().join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(&file, content).unwrap();
            fs::set_permissions(file, fs::Permissions::from_mode(0o600)).unwrap();
        }
        // libpq wants a key to belong to whoever uses it.
        fs::copy(lab.fill("$DIR/client.key"), lab.fill("$DIR/own.key")).unwrap();
        lab.server.crash();
        lab.resume();
        lab
    }

    fn resume(&self) {
        self.server.resume(&self.fill(
            "-k $DIR -c ssl=on -c ssl_cert_file=../db.crt -c ssl_key_file=../db.key -c ssl_ca_file=../ca.crt \
             -c log_connections=on -c log_line_prefix=%h:",
        ));
    }

    fn fill(&self, text: &str) -> String {
        let dir = self.server.dir.path().to_str().unwrap();
        let text = text.replace("$AT", "127.0.0.1:$PORT").replace("$PORT", &self.server.port.to_string());
        let text = text.replace("$CLOSED", &free_port().to_string());
        text.replace("$DIR", dir).replace("$ENCODED_DIR", &dir.replace('/', "%2F")).replace("$PASSWORD", PASSWORD)
    }

    /// A case is variables and a URL, separated by spaces. Returns the URL.
    fn prepare(&self, command: &mut Command, case: &str) -> String {
        std::env::vars().filter(|(name, _)| name.starts_with("PG")).for_each(|(name, _)| _ = command.env_remove(name));
        let case = self.fill(case);
        let (variables, url) = case.rsplit_once(' ').unwrap_or(("", &case));
        command.env("HOME", self.site.path("")).env("PGAPPNAME", "lab");
        // A URL that is misread must not fall back on a server that the developer runs.
        command.env("PGHOST", self.site.path(""));
        command.envs(variables.split(' ').filter_map(|pair| pair.split_once('=')));
        url.into()
    }

    /// How the server saw the connection: from where, as whom, to which database, and whether with TLS.
    fn session(&self, command: &mut Command) -> Result<String, String> {
        let output = command.output().unwrap();
        if !output.status.success() {
            return Err(String::from_utf8_lossy(&output.stderr).into());
        }
        let log = fs::read_to_string(self.server.dir.path().join("log")).unwrap();
        let line = log.lines().rfind(|line| line.contains("connection authorized")).unwrap();
        Ok(line.split(" (protocol").next().unwrap().into())
    }

    fn psql(&self, case: &str) -> Result<String, String> {
        let mut command = Command::new(self.server.programs.join("psql"));
        let url = self.prepare(&mut command, case);
        self.session(command.args(["-X", "-w", "-c", "CREATE TEMP TABLE t ()", &url]))
    }

    fn skillgate(&self, case: &str) -> Result<String, String> {
        let mut command = self.site.command();
        let url = self.prepare(&mut command, case);
        self.session(command.args(["keys", "list", "--database-url", &url]))
    }

    fn compare(&self, connects: bool, cases: &[&str]) {
        let outcomes = cases.iter().map(|case| (case, self.psql(case), self.skillgate(case)));
        let differing: Vec<_> = outcomes
            .filter(|(_, psql, ours)| psql.is_ok() != connects || psql.as_ref().ok() != ours.as_ref().ok())
            .collect();
        assert!(differing.is_empty(), "{differing:#?}");
    }
}

#[test]
#[ignore = "needs Postgres and openssl; run with `cargo test-postgres`"]
fn a_url_connects_as_psql_does() {
    let lab = Lab::start();
    lab.compare(
        true,
        &[
            "postgres://postgres@$AT/postgres",
            "postgresql://$AT/postgres",
            "postgres://postgres@$AT?sslmode=disable&application_name=a+b%20c",
            "postgres://nobody@127.0.0.1:$CLOSED/none?port=$PORT&user=postgres&dbname=guarded",
            "PGHOST=127.0.0.1 PGPORT=$PORT PGUSER=postgres PGDATABASE=guarded PGSSLMODE=disable postgres://",
            "PGSSLMODE=disable PGPORT=$CLOSED postgres://postgres@$AT?sslmode=require",
            // Passwords.
            "postgres://guarded:$PASSWORD@$AT",
            "postgres://guarded:hunter%2B2%3F%23%3A@$AT",
            "postgres://$AT/?user=guarded&password=$PASSWORD",
            "PGPASSWORD=$PASSWORD postgres://guarded@$AT",
            "PGPASSFILE=$DIR/passwords postgres://guarded@$AT",
            "postgres://guarded@$AT?passfile=$DIR/passwords",
            "HOME=$DIR/home PGPASSWORD= postgres://guarded@$AT?sslmode=disable",
            // Sockets.
            "postgres://postgres@/postgres?host=$DIR&port=$PORT",
            "postgres://postgres@$ENCODED_DIR:$PORT/postgres",
            "postgres://postgres@:$PORT?host=$DIR&sslmode=verify-full",
            "PGHOST=$DIR PGPORT=$PORT PGPASSWORD=$PASSWORD postgres://guarded@",
            "postgres://postgres@$ENCODED_DIR:$PORT?host=127.0.0.1",
            // Several hosts.
            "postgres://postgres@127.0.0.1:$CLOSED,$AT/postgres?target_session_attrs=read-write&connect_timeout=30",
            "postgres://postgres@?host=$DIR/none,localhost&port=$PORT",
            "postgres://postgres@[::1]:$CLOSED,$ENCODED_DIR:$PORT",
            // TLS.
            "postgres://postgres@$AT?ssl=true",
            "postgres://postgres@$AT?sslmode=allow",
            "postgres://secure@$AT/postgres?sslmode=allow",
            "postgres://plain@$AT/postgres",
            "postgres://postgres@$AT?sslrootcert=$DIR/other.crt",
            "postgres://postgres@$AT?sslmode=require&sslrootcert=$DIR/ca.crt",
            "postgres://postgres@$AT?sslmode=verify-ca&sslrootcert=$DIR/ca.crt",
            "postgres://postgres@localhost:$PORT?sslmode=verify-full&sslrootcert=$DIR/ca.crt&hostaddr=127.0.0.1",
            "postgres://certified@$AT/postgres?sslcert=$DIR/client.crt&sslkey=$DIR/own.key&sslpassword=unused",
            "postgres://certified@$AT/postgres?sslcert=$DIR/client.crt&sslkey=$DIR/own.key&sslrootcert=$DIR/ca.crt",
            "postgres://plain@$AT/postgres?sslrootcert=$DIR/ca.crt",
            "postgres://guarded:$PASSWORD@localhost:$PORT?sslmode=verify-full&sslrootcert=$DIR/ca.crt",
            "postgres://postgres@$AT?gssencmode=disable&channel_binding=prefer&keepalives=1&client_encoding=utf-8",
        ],
    );
}

#[test]
#[ignore = "needs Postgres and openssl; run with `cargo test-postgres`"]
fn a_url_that_psql_refuses_does_not_connect() {
    let lab = Lab::start();
    lab.compare(
        false,
        &[
            "postgres://postgres@$AT?sslmode=require&sslrootcert=$DIR/other.crt",
            "PGSSLMODE=require PGSSLROOTCERT=$DIR/other.crt postgres://postgres@$AT",
            "HOME=$DIR/home postgres://postgres@$AT?sslmode=require",
            "postgres://postgres@$AT?sslmode=verify-full&sslrootcert=$DIR/ca.crt",
            "postgres://postgres@$AT?sslmode=verify-ca",
            "postgres://plain@$AT/postgres?ssl=true",
            "postgres://plain@$AT/postgres?requiressl=1",
            "PGREQUIRESSL=1 postgres://plain@$AT/postgres",
            "PGSSLMODE=verify_full postgres://postgres@$AT",
            "PGPORT=soon postgres://postgres@$ENCODED_DIR",
            "postgres://postgres@$AT?sslmod=verify-full",
            "postgres://postgres@$AT?sslmode",
            "postgres://postgres@$AT?application_name=%zz",
            "postgres://postgres@$AT?channel_binding=require",
            "postgres://postgres@$AT?gssencmode=require",
            "postgres://postgres@$AT?target_session_attrs=standby",
            "postgres://postgres@$AT?service=none",
            "postgres://postgres@?host=127.0.0.1,127.0.0.1,127.0.0.1&port=$PORT,$PORT",
            "postgres://postgres@$AT?options=-c%20default_transaction_read_only%3Don",
            "PGOPTIONS=-cdefault_transaction_read_only=on postgres://postgres@$AT",
            "postgres://guarded:wrong@$AT",
            "HOME=$DIR/home PGPASSFILE=$DIR/none postgres://guarded@$AT?sslmode=disable",
        ],
    );
}

#[test]
#[ignore = "needs Postgres and openssl; run with `cargo test-postgres`"]
fn the_systems_authorities_are_trusted_on_request_and_the_host_is_checked() {
    let lab = Lab::start();
    let trusted = "SSL_CERT_FILE=$DIR/ca.crt postgres://postgres@localhost:$PORT?sslrootcert=system";
    says!(lab.skillgate(trusted).unwrap(), "SSL enabled");
    says!(lab.skillgate(&trusted.replace("sslrootcert=system", "sslmode=verify-full")).unwrap(), "SSL enabled");
    let refused = [
        "SSL_CERT_FILE=$DIR/other.crt postgres://postgres@localhost:$PORT?sslrootcert=system",
        "SSL_CERT_FILE=$DIR/ca.crt postgres://postgres@$AT?sslrootcert=system",
        "SSL_CERT_FILE=$DIR/ca.crt postgres://postgres@$AT?sslmode=verify-ca&sslrootcert=$DIR/other.crt",
    ];
    refused.iter().for_each(|case| says!(lab.skillgate(case).unwrap_err(), "certificate"));
    let weak = "postgres://postgres@$AT?sslrootcert=system&sslmode=require";
    says!(lab.skillgate(trusted.split_once(' ').unwrap().1).unwrap_err(), "UnknownIssuer");
    says!(lab.skillgate(weak).unwrap_err(), "verify-full");
    // libpq knows `system` from version 16 on.
    if database::sql(&lab.server.url(), "SHOW server_version_num")[0].parse::<u32>().unwrap() >= 160_000 {
        lab.compare(true, &[trusted]);
        lab.compare(false, &[&refused[..], &[weak]].concat());
    }
}

#[test]
#[cfg(target_os = "linux")]
#[ignore = "needs Postgres and openssl; run with `cargo test-postgres`"]
fn a_verified_connection_carries_large_rows_outlasts_a_crash_and_serves_only_the_gateway() {
    use std::{
        io::{Read, Write},
        os::{
            linux::net::SocketAddrExt,
            unix::net::{SocketAddr, UnixStream},
        },
    };

    let lab = Lab::start();
    let url = "postgres://certified@localhost:$PORT/postgres?sslmode=verify-full&sslrootcert=$DIR/ca.crt\
               &sslcert=$DIR/client.crt&sslkey=$DIR/own.key&hostaddr=127.0.0.1";
    let gateway = lab.site.set(json!({"database_url": lab.fill(url)})).python("keep", "", "return params").start();
    let arguments = json!({"text": "0123456789".repeat(200_000)});
    assert_eq!(gateway.key("k").call("keep", arguments.clone()).data(), arguments);

    lab.server.crash();
    eventually("it is not ready", || gateway.get("/readyz").code() == "store_unavailable");
    lab.resume();
    let gateway = gateway.ready();
    has!(gateway.key("k").call("keep", arguments.clone()), {"data": arguments, "meta": {"replayed": true}});

    let sockets = fs::read_to_string("/proc/net/unix").unwrap();
    let prefix = format!("@skillgate-postgres-{}-", gateway.pid());
    let name = sockets.split_whitespace().find(|word| word.starts_with(&prefix)).unwrap();
    let mut stranger = UnixStream::connect_addr(&SocketAddr::from_abstract_name(&name[1..]).unwrap()).unwrap();
    // Postgres would answer this start-up message, and ask for no password.
    _ = stranger.write_all(b"\0\0\0\x2a\0\x03\0\0user\0certified\0database\0postgres\0\0");
    assert_eq!(stranger.read(&mut [0]).unwrap_or(0), 0);
}

#[test]
#[ignore = "needs Postgres and openssl; run with `cargo test-postgres`"]
fn a_certificate_that_turns_bad_under_a_running_gateway_is_refused_and_logged() {
    let lab = Lab::start();
    let url = lab.fill("postgres://postgres@$AT/postgres?sslmode=verify-ca&sslrootcert=$DIR/ca.crt");
    let gateway = lab.site.set(json!({"database_url": url})).echo("echo", "").start();
    gateway.run("echo").data();
    for suffix in ["crt", "key"] {
        fs::copy(lab.fill(&format!("$DIR/other.{suffix}")), lab.fill(&format!("$DIR/db.{suffix}"))).unwrap();
    }
    database::sql(&lab.server.url(), "SELECT pg_reload_conf()::text");
    // The probe's connection, which is the oldest, stays. Only the pools meet the new certificate.
    let end_pools =
        "SELECT pg_terminate_backend(pid)::text FROM (SELECT pid FROM pg_stat_activity WHERE client_port > 0
                     AND pid <> pg_backend_pid() ORDER BY backend_start OFFSET 1) pools";
    eventually("the log has the cause", || {
        database::sql(&lab.server.url(), end_pools);
        gateway.run("echo").status == 503 && gateway.log().contains("invalid peer certificate")
    });
    says!(gateway.log(), "cannot open a new connection to Postgres");
}

#[test]
#[ignore = "needs Postgres and openssl; run with `cargo test-postgres`"]
fn what_the_gateway_cannot_honour_is_refused_by_name() {
    let lab = Lab::start();
    for (case, reason) in [
        ("postgres://postgres@$AT?sslcert=$DIR/client.crt&sslkey=$DIR/locked.key&sslpassword=hunter2", "encrypted"),
        ("postgres://postgres@$AT?sslmode=require&sslrootcert=$DIR/none.crt", "none.crt"),
        ("postgres://postgres@$AT?sslmode=require&sslcrl=$DIR/list", "`sslcrl`"),
        ("postgres://postgres@$AT?ssl_min_protocol_version=TLSv1.3", "`ssl_min_protocol_version`"),
        ("postgres://postgres@$AT?require_auth=scram-sha-256", "`require_auth`"),
        ("postgres://postgres@$AT?tcp_user_timeout=1000", "`tcp_user_timeout`"),
        ("postgres://postgres@$AT?ssl-mode=require", "did you mean `sslmode`"),
        ("PGCHANNELBINDING=require postgres://postgres@$AT", "PGCHANNELBINDING"),
        ("PGSERVICE=main postgres://postgres@$AT", "PGSERVICE"),
        ("PGOPTIONS=-cjit=off postgres://postgres@$AT?options=-cgeqo%3Doff", "PGOPTIONS"),
        ("postgres://postgres@$AT?options=-cdefault_transaction_read_only%3Don", "read-only"),
    ] {
        says!(lab.skillgate(case).unwrap_err(), reason);
    }
}

#[test]
#[ignore = "needs Postgres and openssl; run with `cargo test-postgres`"]
fn a_certificate_that_only_libpq_accepts_is_refused() {
    let lab = Lab::start();
    let new_key = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -keyout db.key -out db.crt";
    for (extensions, authority) in [
        ("-addext subjectAltName=DNS:localhost -addext basicConstraints=CA:TRUE", "db.crt"),
        ("-CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE", "ca.crt"),
    ] {
        let words = format!("{new_key} -subj /CN=localhost {extensions}");
        programs::run(lab.server.command(programs::require("openssl")).args(words.split(' ')));
        lab.server.crash();
        lab.server.resume("-c ssl=on -c ssl_cert_file=../db.crt -c ssl_key_file=../db.key -c log_connections=on");
        let case = format!("postgres://postgres@localhost:$PORT?sslmode=verify-full&sslrootcert=$DIR/{authority}");
        lab.psql(&case).unwrap();
        says!(lab.skillgate(&case).unwrap_err(), "invalid peer certificate");
    }
}

#[test]
#[ignore = "needs Postgres and openssl; run with `cargo test-postgres`"]
fn no_password_reaches_the_log_or_an_error() {
    let lab = Lab::start();
    lab.site.set(json!({"log": {"level": "trace"}, "database": {"timeout": "5s"}}));
    for case in [
        "postgres://postgres@$AT/none?sslpassword=hunter2",
        "postgres://postgres@$AT/none?pasword=hunter2",
        "postgres://postgres@$AT/none?password=a&hunter2=b",
        "postgres://postgres@$AT/none?password=a&hunter2",
        "postgres://postgres:hunter2%zz@$AT/none",
        "postgres://127.0.0.1:hunter2/x@$AT/none",
        "postgres://127.0.0.1:$PORT/hunter2@$AT",
        "postgres://$AT?password=hunter2@$AT/none&dbname=none",
        "postgres://postgres@$AT/none?oauth_client_secret=hunter2",
        "PGPASSFILE=$DIR/passwords postgres://postgres@$AT/none",
        "postgres://guarded:hunter2@$AT",
    ] {
        let mut command = lab.site.serve(".skillgate");
        let url = lab.prepare(&mut command, case);
        let printed = lab.session(command.env("SKILLGATE_DATABASE_URL", url)).unwrap_err();
        assert!(printed.contains("cannot open the Postgres") && !printed.contains("hunter2"), "{case}: {printed}");
    }
}

#[test]
#[ignore = "needs Postgres; run with `cargo test-postgres`"]
fn a_failover_among_several_hosts_keeps_the_keys() {
    let primary = Postgres::start();
    let (standby, site) = (primary.standby(), Site::new());
    let url = format!("postgres://postgres@127.0.0.1:{},127.0.0.1:{}/postgres", standby.port, primary.port);
    let gateway = site.set(json!({"database_url": url})).python("refund", "readonly: false", "effect()").start();
    gateway.key("k").run("refund").data();
    let written = database::sql(&primary.url(), "SELECT pg_current_wal_lsn()::text").concat();
    let has_it = format!("SELECT (pg_last_wal_replay_lsn() >= '{written}')::text");
    eventually("the standby has the key", || database::sql(&standby.url(), &has_it) == ["true"]);
    primary.crash();
    standby.promote();
    eventually("the key replays", || gateway.key("k").run("refund")["meta"]["replayed"] == true);
    assert_eq!(site.effects().len(), 1);
}

#[test]
#[ignore = "needs Postgres; run with `cargo test-postgres`"]
fn connections_that_became_read_only_are_replaced() {
    let server = Postgres::start();
    let site = server.site();
    let gateway = site.set(json!({"database": {"connections": 1}})).echo("echo", "").start();
    gateway.run("echo").data();
    // As after a failover behind one address: the calls' connection can only read, while a new one can write.
    site.sql(
        "CREATE SEQUENCE demotions;
         CREATE FUNCTION demote() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN
           IF nextval('demotions') = 1 THEN PERFORM set_config('default_transaction_read_only', 'on', FALSE); END IF;
           RETURN NULL;
         END$$;
         CREATE TRIGGER demote AFTER INSERT ON invocations EXECUTE FUNCTION demote()",
    );
    gateway.run("echo").data();
    eventually("a write is refused", || gateway.run("echo").status == 503 || gateway.log().contains("read-only"));
    eventually("calls work again", || gateway.run("echo").status == 200);
    says!(gateway.log(), "read-only transaction");
}
