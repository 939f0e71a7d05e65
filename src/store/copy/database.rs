//! One side of a copy: a single connection that has its database to itself.

use std::{
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{self, Path},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use sqlx::{
    AssertSqlSafe, ConnectOptions, Connection, PgConnection, SqlStr, SqliteConnection,
    postgres::PgTransactionManager,
    sqlite::{SqliteConnectOptions, SqliteLockingMode, SqliteSynchronous, SqliteTransactionManager},
};
use sqlx_core::transaction::TransactionManager;

use crate::store::{
    connect::{self, Location},
    migrations,
    postgres::Servers,
    replicas::MAX_SILENCE_MS,
    sqlite_files,
};

const IN_USE: &str = "a gateway or another program is using it. Stop that first";
/// A gateway's new connections wait behind the request for the file's lock, so that request must be brief.
const SQLITE_LOCK_WAIT: Duration = Duration::from_millis(500);
/// Postgres's code for a lock that was not granted in time.
const LOCK_NOT_AVAILABLE: &str = "55P03";

/// A copy is one long transaction, so the server's time limits are lifted. With the keepalives, the server frees the
/// locks within a minute if this machine vanishes. The join leaves out the settings that an older server lacks.
const BEGIN_ON_POSTGRES: &str = "BEGIN ISOLATION LEVEL READ COMMITTED;
    SELECT set_config(name, wanted, true) FROM pg_settings JOIN (VALUES
        ('lock_timeout', '3s'), ('statement_timeout', '0'), ('transaction_timeout', '0'),
        ('idle_in_transaction_session_timeout', '0'), ('synchronous_commit', 'on'),
        ('tcp_keepalives_idle', '20'), ('tcp_keepalives_interval', '10'), ('tcp_keepalives_count', '3')
    ) AS changes (name, wanted) USING (name)";

pub struct Database {
    pub engine: Engine,
    /// Says where the database is, with no password.
    pub name: String,
    /// The same for two connections to one database, however their URLs are spelled.
    pub identity: String,
}

pub enum Engine {
    Postgres(PgConnection),
    Sqlite(SqliteConnection),
}

/// Compiles `$body` once per engine. `$manager` is the engine's `TransactionManager`.
macro_rules! with_connection {
    ($database:expr, |$connection:ident $(, $manager:ident)?| $body:expr) => {
        match &mut $database.engine {
            $crate::store::copy::database::Engine::Postgres($connection) => {
                $(type $manager = PgTransactionManager;)?
                $body
            }
            $crate::store::copy::database::Engine::Sqlite($connection) => {
                $(type $manager = SqliteTransactionManager;)?
                $body
            }
        }
    };
}
pub(super) use with_connection;

impl Database {
    /// With `may_create`, a SQLite file that does not exist is made.
    pub async fn connect(location: Location<'_>, may_create: bool, timeout: Duration) -> Result<Self> {
        match location {
            Location::Postgres(url) => Self::connect_to_postgres(url, timeout).await,
            Location::Sqlite(options) => Self::open_sqlite(*options, may_create).await,
        }
    }

    async fn connect_to_postgres(url: &str, timeout: Duration) -> Result<Self> {
        let (mut connection, options) = Servers::from_url(url, timeout)?.connect().await?;
        let sql = "SELECT concat_ws(' ', extract(epoch FROM pg_postmaster_start_time()), current_database(), current_schema())";
        let identity = sqlx::query_scalar(sql).fetch_one(&mut connection).await?;
        let (host, port, database) =
            (options.get_host(), options.get_port(), options.get_database().unwrap_or_default());
        let name = format!("the Postgres database `{database}` at {host}:{port}");
        Ok(Self { engine: Engine::Postgres(connection), name, identity })
    }

    async fn open_sqlite(options: SqliteConnectOptions, may_create: bool) -> Result<Self> {
        connect::disable_memory_statistics();
        let file = path::absolute(options.get_filename()).context("the URL names no file")?;
        sqlite_files::refuse_orphaned_log(&file)?;
        let is_new = !file.try_exists()?;
        ensure!(may_create || !is_new, "{} does not exist. Give the gateway's own settings", file.display());
        if let Some(directory) = file.parent().filter(|_| is_new) {
            crate::disk::create_private_dir(directory)?;
        }
        let options = options
            .create_if_missing(may_create)
            // An open connection to a file in WAL mode holds a shared lock, even when it is idle. So this mode fails
            // while a gateway runs, and then keeps every other process out until the connection closes.
            .locking_mode(SqliteLockingMode::Exclusive)
            .busy_timeout(SQLITE_LOCK_WAIT)
            .synchronous(SqliteSynchronous::Full)
            .pragma("cache_size", "-16000")
            // A row can have many megabytes, so few are read ahead.
            .row_buffer_size(2)
            .disable_statement_logging();
        let connection = options.connect().await.map_err(explain_lock)?;
        let identity = file_identity(&file).context("it must be a file on a local disk")?;
        if is_new {
            fs::set_permissions(&file, fs::Permissions::from_mode(0o600))?;
        }
        Ok(Self { engine: Engine::Sqlite(connection), name: file.display().to_string(), identity })
    }

    pub fn is_postgres(&self) -> bool {
        matches!(self.engine, Engine::Postgres(_))
    }

    /// Begins a transaction during which no gateway can start or write, and fails if one is running. With
    /// `locks_schema`, that also holds for a Postgres database that has no tables yet.
    pub async fn begin_alone(&mut self, locks_schema: bool) -> Result<()> {
        let begin = SqlStr::from_static(if self.is_postgres() { BEGIN_ON_POSTGRES } else { "BEGIN EXCLUSIVE" });
        with_connection!(self, |connection, Manager| Manager::begin(connection, Some(begin)).await)
            .map_err(explain_lock)?;
        if !self.is_postgres() {
            let modes = self.texts("PRAGMA journal_mode").await?;
            ensure!(modes != ["memory"], "it must be a file on a local disk");
            return Ok(());
        }
        if locks_schema {
            self.execute(migrations::LOCK_POSTGRES_SCHEMA).await?;
        }
        let tables = self.table_names().await?;
        if !self.has_store().await? {
            return Ok(());
        }
        // The first look spares a running gateway the locks, and the second finds one that was starting.
        self.refuse_running_replicas().await?;
        // A gateway that starts reads this table first, so it waits here and then sees the outcome's mark.
        self.execute("LOCK TABLE _sqlx_migrations IN ACCESS EXCLUSIVE MODE").await?;
        let tables = tables.iter().map(|table| quote(table)).collect::<Vec<_>>().join(", ");
        self.execute(&format!("LOCK TABLE {tables} IN EXCLUSIVE MODE")).await?;
        self.refuse_running_replicas().await
    }

    /// A gateway that was killed stays listed for a while, but its connections are gone.
    async fn refuse_running_replicas(&mut self) -> Result<()> {
        let sql = format!(
            "SELECT name FROM replicas WHERE seen_ms >= {} - {MAX_SILENCE_MS} AND EXISTS
             (SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()) ORDER BY name",
            wall_clock_ms!(Postgres)
        );
        // Postgres would otherwise show the same sessions for the whole transaction.
        self.execute("SELECT pg_stat_clear_snapshot()").await?;
        let replicas = self.texts(&sql).await?;
        ensure!(
            replicas.is_empty(),
            "a gateway is using it ({}). Stop every replica first. One that was killed may count for {} seconds more",
            replicas.join(", "),
            MAX_SILENCE_MS / 1000
        );
        Ok(())
    }

    pub async fn begin_savepoint(&mut self) -> Result<()> {
        Ok(with_connection!(self, |connection, Manager| Manager::begin(connection, None).await)?)
    }

    /// Undoes all since the savepoint. The transaction and its locks remain.
    pub async fn roll_back_savepoint(&mut self) -> Result<()> {
        Ok(with_connection!(self, |connection, Manager| Manager::rollback(connection).await)?)
    }

    pub async fn commit(&mut self) -> Result<()> {
        Ok(with_connection!(self, |connection, Manager| Manager::commit(connection).await)?)
    }

    /// Undoes whatever has not been committed.
    pub async fn close(self) {
        _ = match self.engine {
            Engine::Postgres(connection) => connection.close().await,
            Engine::Sqlite(connection) => connection.close().await,
        };
    }

    pub async fn upgrade(&mut self) -> Result<()> {
        match &mut self.engine {
            Engine::Postgres(connection) => migrations::upgrade_postgres(connection).await,
            Engine::Sqlite(connection) => migrations::upgrade_sqlite(connection).await,
        }
    }

    /// Whether a gateway has ever made its tables here.
    pub async fn has_store(&mut self) -> Result<bool> {
        let tables = self.table_names().await?;
        Ok(["_sqlx_migrations", "replicas"].iter().all(|name| tables.iter().any(|table| table == name)))
    }

    /// Every table but those of the engine and its extensions.
    pub async fn table_names(&mut self) -> Result<Vec<String>> {
        let sql = match self.engine {
            Engine::Postgres(_) => {
                "SELECT CAST(relname AS text) FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
                 WHERE nspname = current_schema() AND relkind IN ('r', 'p') AND NOT relispartition
                   AND NOT EXISTS (SELECT 1 FROM pg_depend WHERE classid = c.tableoid AND objid = c.oid AND deptype = 'e')
                 ORDER BY 1"
            }
            Engine::Sqlite(_) => {
                "SELECT name FROM sqlite_schema WHERE type = 'table' AND substr(name, 1, 7) <> 'sqlite_' ORDER BY 1"
            }
        };
        self.texts(sql).await
    }

    /// Runs statements that have no parameters, and returns how many rows they changed.
    pub async fn execute(&mut self, sql: &str) -> Result<u64> {
        with_connection!(self, |connection| {
            Ok(sqlx::raw_sql(AssertSqlSafe(sql)).execute(connection).await.map_err(explain_lock)?.rows_affected())
        })
    }

    pub async fn texts(&mut self, sql: &str) -> Result<Vec<String>> {
        with_connection!(self, |connection| {
            sqlx::query_scalar(AssertSqlSafe(sql)).fetch_all(connection).await.map_err(explain_lock)
        })
    }

    pub async fn count(&mut self, table: &str) -> Result<u64> {
        let sql = AssertSqlSafe(format!("SELECT count(*) FROM {}", quote(table)));
        let count: i64 = with_connection!(self, |connection| sqlx::query_scalar(sql).fetch_one(connection).await)?;
        Ok(count.unsigned_abs())
    }
}

/// The identity of the SQLite database in this file, if the file exists.
pub fn file_identity(file: &Path) -> Option<String> {
    fs::metadata(file).ok().map(|found| format!("{} {}", found.dev(), found.ino()))
}

/// The name of a table or a column, as SQL.
pub fn quote(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

fn explain_lock(error: sqlx::Error) -> anyhow::Error {
    let code = error.as_database_error().and_then(|error| error.code());
    if connect::is_busy(&error) || code.as_deref() == Some(LOCK_NOT_AVAILABLE) { anyhow!(IN_USE) } else { error.into() }
}
