//! Throwaway Postgres servers, and SQL from outside the gateway.

use std::{
    os::unix::{fs::chown, process::CommandExt},
    path::PathBuf,
    process::Command,
};

use sqlx::{AssertSqlSafe, Connection, PgConnection, Row, SqliteConnection};

use super::{programs::run, *};

/// Postgres and PgBouncer refuse to run as root.
const NOBODY: u32 = 65534;

/// Dropping it stops the server.
pub struct Postgres {
    pub programs: PathBuf,
    pub dir: tempfile::TempDir,
    pub port: u16,
}

impl Postgres {
    pub fn start() -> Self {
        let debian = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
        let debian = debian.map(|version| version.path().join("bin/initdb")).filter(|file| file.exists()).max();
        let initdb = programs::find("initdb").or(debian).expect("Postgres is not installed");
        let programs = initdb.canonicalize().unwrap().parent().unwrap().to_owned();
        let server = Self { programs, dir: tempfile::tempdir().unwrap(), port: free_port() };
        server.own(server.dir.path());
        let flags = "-D data -U postgres -A trust -E UTF8 --no-locale --no-sync";
        run(server.command(server.programs.join("initdb")).args(flags.split(' ')));
        server.resume("");
        server
    }

    /// Starts it again, with more settings.
    pub fn resume(&self, settings: &str) {
        self.resume_with(settings, &[]);
    }

    /// Starts it again, with more settings and with these variables.
    pub fn resume_with(&self, settings: &str, variables: &[(&str, String)]) {
        // A killed server loses nothing that the kernel has, so the tests need not wait for the disk.
        let options = format!("-h 127.0.0.1 -p {} -k '' -c fsync=off -c max_connections=300 {settings}", self.port);
        run(self.control().args(["-o", &options, "start"]).envs(variables.iter().cloned()));
    }

    /// A running standby of this server.
    pub fn standby(&self) -> Self {
        let standby = Self { programs: self.programs.clone(), dir: tempfile::tempdir().unwrap(), port: free_port() };
        standby.own(standby.dir.path());
        let flags = ["-D", "data", "--write-recovery-conf", "--no-sync", "--checkpoint=fast", "-d", &self.url()];
        run(standby.command(self.programs.join("pg_basebackup")).args(flags));
        standby.resume("");
        standby
    }

    pub fn promote(&self) {
        run(self.control().arg("promote"));
    }

    /// Ends it with no checkpoint, so that its next start is a recovery.
    pub fn crash(&self) {
        run(self.control().args(["-m", "immediate", "stop"]));
    }

    pub fn url(&self) -> String {
        format!("postgres://postgres@127.0.0.1:{}/postgres", self.port)
    }

    /// A site on a fresh database of this server.
    pub fn site(&self) -> Site {
        Site::new().set(json!({"database_url": create_database(&self.url())})).clone()
    }

    /// Dumps the site's database, and restores that into the one at `url`.
    pub fn dump_and_restore(&self, site: &Site, url: &str, restore_flags: &[&str]) {
        let (dump, program) = (site.path("dump"), |name| Command::new(self.programs.join(name)));
        run(program("pg_dump").args(["-Fc", text(&site.setting("database_url")), "-f"]).arg(&dump));
        run(program("pg_restore").args(restore_flags).args(["-d", url]).arg(&dump));
    }

    /// Runs the tests of this binary that `selection` picks, with their sites on this server.
    pub fn run_tests(&self, selection: &str) {
        let mut tests = Command::new(std::env::current_exe().unwrap());
        let report = run(tests.arg("--test-threads=2").args(selection.split(' ')).env("TEST_DATABASE_URL", self.url()));
        assert!(report.contains("test result: ok") && !report.contains("ok. 0 passed"), "{report}");
        let left = sql(&self.url(), "SELECT datname::text FROM pg_database WHERE datname LIKE 'test%'");
        assert!(left.is_empty(), "the tests left databases behind: {left:?}");
    }

    /// Gives a file to the server's user.
    pub fn own(&self, path: &Path) {
        if rustix::process::geteuid().is_root() {
            chown(path, Some(NOBODY), Some(NOBODY)).unwrap();
        }
    }

    /// A program that runs as the server's user, in its directory.
    pub fn command(&self, program: PathBuf) -> Command {
        let mut command = Command::new(program);
        if rustix::process::geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command.current_dir(self.dir.path());
        command
    }

    fn control(&self) -> Command {
        let mut command = self.command(self.programs.join("pg_ctl"));
        command.args(["-D", "data", "-l", "log", "-w"]);
        command
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        _ = self.control().args(["-m", "immediate", "stop"]).output();
        if thread::panicking() {
            // Clients of a server that has crashed see only that it is recovering. The cause is in its log alone.
            let log = fs::read(self.dir.path().join("log")).unwrap_or_default();
            let is_cause = |line: &&str| ["PANIC", "terminated by", "No space"].iter().any(|word| line.contains(word));
            String::from_utf8_lossy(&log).lines().filter(is_cause).take(10).for_each(|line| eprintln!("{line}"));
        }
    }
}

/// A database on the server that `TEST_DATABASE_URL` names.
///
/// Dropping it removes the database. An empty one takes 9 MB, so a run that kept them all could fill the disk.
pub struct TestDatabase {
    server: String,
    pub url: String,
}

impl TestDatabase {
    /// Returns nothing in a run on SQLite.
    pub fn create() -> Option<Self> {
        let server = std::env::var("TEST_DATABASE_URL").ok()?;
        Some(Self { url: create_database(&server), server })
    }
}

impl Drop for TestDatabase {
    fn drop(&mut self) {
        let url = url::Url::parse(&self.url).unwrap();
        let statement = format!("DROP DATABASE {} WITH (FORCE)", url.path().trim_start_matches('/'));
        // On its own thread, a failure cannot abort the whole run by panicking while a failed test unwinds.
        _ = thread::scope(|scope| scope.spawn(|| sql(&self.server, &statement)).join());
    }
}

/// The URL of a new, empty database on the same server.
pub fn create_database(server: &str) -> String {
    let name = format!("test_{}", uuid::Uuid::now_v7().simple());
    sql(server, &format!("CREATE DATABASE {name}"));
    let mut url = url::Url::parse(server).unwrap();
    url.set_path(&name);
    url.into()
}

/// The same database, reached through another port.
pub fn through(url: &Value, port: u16) -> String {
    let mut url = url::Url::parse(text(url)).unwrap();
    url.set_port(Some(port)).unwrap();
    url.into()
}

pub fn sql(url: &str, statement: &str) -> Vec<String> {
    let query = sqlx::raw_sql(AssertSqlSafe(statement));
    block_on(async {
        if url.starts_with("sqlite:") {
            let rows = query.fetch_all(&mut SqliteConnection::connect(url).await.unwrap()).await.unwrap();
            rows.iter().map(|row| row.get(0)).collect()
        } else {
            let rows = query.fetch_all(&mut PgConnection::connect(url).await.unwrap()).await.unwrap();
            rows.iter().map(|row| row.get(0)).collect()
        }
    })
}

/// Runs `work` while no other process holds SQLite's one lock for writing. Postgres has no such lock.
pub fn between_writes(url: &str, work: impl FnOnce()) {
    if !url.starts_with("sqlite:") {
        return work();
    }
    block_on(async {
        let mut connection = SqliteConnection::connect(url).await.unwrap();
        let transaction = connection.begin_with("BEGIN IMMEDIATE").await.unwrap();
        work();
        transaction.rollback().await.unwrap();
    });
}

fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(work)
}
