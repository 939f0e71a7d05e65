//! Opens the database that the settings name, and runs its migrations.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sqlx::{
    ConnectOptions, Connection,
    sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous},
};
use tokio::time::Instant;

use super::{
    health::Probe,
    migrations,
    pools::{EnginePool, Pools},
    postgres::Servers,
    sqlite_files::{self, SqliteFiles},
};
use crate::config::{Config, Database, check_database_url};

pub struct OpenedDatabase {
    pub pools: Pools,
    pub probe: Probe,
    pub database_id: String,
    pub sqlite_files: Option<SqliteFiles>,
}

/// Where a database is.
pub enum Location<'a> {
    /// The URL, which may hold a password.
    Postgres(&'a str),
    Sqlite(Box<SqliteConnectOptions>),
}

impl<'a> Location<'a> {
    /// `setting` names the URL's origin in an error, which must not quote the URL.
    pub fn parse(url: &'a str, setting: &str) -> Result<Self> {
        check_database_url(url, setting)?;
        let url = url.trim();
        Ok(if url.starts_with("sqlite:") { Self::Sqlite(Box::new(url.parse()?)) } else { Self::Postgres(url) })
    }

    pub fn of(config: &'a Config) -> Result<Self> {
        match &config.database_url {
            Some(url) => Self::parse(url.expose(), "database_url"),
            None => {
                Ok(Self::Sqlite(SqliteConnectOptions::new().filename(config.state_dir.join("skillgate.db")).into()))
            }
        }
    }
}

pub async fn open(config: &Config) -> Result<OpenedDatabase> {
    if config.database_url.is_none() {
        config.create_state_dir()?;
    }
    match Location::of(config)? {
        Location::Postgres(url) => {
            open_postgres(url, &config.database).await.context("cannot open the Postgres database")
        }
        Location::Sqlite(options) => {
            let failed = format!("cannot open the database {}", options.get_filename().display());
            open_sqlite(*options, &config.database).await.context(failed)
        }
    }
}

/// Gives the database an id unless it has one, and returns that id.
macro_rules! ensure_database_id {
    ($engine:ident, $transaction:ident) => {{
        let values: i64 =
            sqlx::query_scalar("SELECT count(*) FROM shared_values").fetch_one(&mut *$transaction).await?;
        if values == 0 {
            tracing::warn!("created a new, empty database: it has no records, idempotency keys or API keys");
        }
        let sql = "INSERT INTO shared_values (name, value) VALUES ('database_id', $1) ON CONFLICT DO NOTHING";
        sqlx::query(sql).bind(uuid::Uuid::now_v7().to_string()).execute(&mut *$transaction).await?;
        let id: String =
            sqlx::query_scalar(concat!("SELECT ", database_id!($engine))).fetch_one(&mut *$transaction).await?;
        // The id becomes a literal in statements, so it must not be able to carry SQL.
        ensure!(id.chars().all(|c| c.is_ascii_hexdigit() || "- ".contains(c)), "its `database_id` has been edited");
        id
    }};
}

async fn open_postgres(url: &str, settings: &Database) -> Result<OpenedDatabase> {
    let servers = Servers::from_url(url, settings.timeout)?;
    let (mut connection, options) = servers.connect().await?;
    let mut transaction = connection.begin().await?;
    sqlx::raw_sql(migrations::LOCK_POSTGRES_SCHEMA).execute(&mut *transaction).await?;
    migrations::upgrade_postgres(&mut transaction).await?;
    let database_id = ensure_database_id!(Postgres, transaction);
    transaction.commit().await?;
    let probe = Probe::Postgres { servers, connection: Some(connection), settings: settings.clone() };
    Ok(OpenedDatabase { pools: Pools::postgres(&options, settings), probe, database_id, sqlite_files: None })
}

async fn open_sqlite(options: SqliteConnectOptions, settings: &Database) -> Result<OpenedDatabase> {
    disable_memory_statistics();
    sqlite_files::refuse_orphaned_log(options.get_filename())?;
    let options = options
        .create_if_missing(true)
        .journal_mode(SqliteJournalMode::Wal)
        .synchronous(SqliteSynchronous::Full)
        // The log is folded in at 4,000 pages. The same few change in every commit, so a long log copies them less
        // often.
        .pragma("wal_autocheckpoint", "4000")
        // A log that has grown past twice that gives its room back, or it could keep the disk full for good.
        .pragma("journal_size_limit", "33554432")
        // What is deleted is overwritten, so that erased data does not stay in the file.
        .pragma("secure_delete", "ON")
        // A row can have many megabytes, so few are read ahead.
        .row_buffer_size(1)
        .busy_timeout(settings.timeout)
        .disable_statement_logging();
    // Two processes that turn a new file to WAL at once do not wait for each other: one fails as busy.
    let started = Instant::now();
    let mut connection = loop {
        match options.connect().await {
            Err(error) if is_busy(&error) && started.elapsed() < settings.timeout => {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
            connected => break connected?,
        }
    };
    let mode: String = sqlx::query_scalar("PRAGMA journal_mode").fetch_one(&mut connection).await?;
    ensure!(mode == "wal", "it must be a file on a local disk, or the records would not last");

    let mut transaction = connection.begin_with("BEGIN IMMEDIATE").await?;
    migrations::upgrade_sqlite(&mut transaction).await?;
    let database_id = ensure_database_id!(Sqlite, transaction);
    transaction.commit().await?;
    let mark = sqlite_files::mark(&mut connection).await?;
    sqlx::raw_sql("PRAGMA wal_checkpoint(PASSIVE)").execute(&mut connection).await?;
    let sqlite_files = Some(SqliteFiles::watch(options.get_filename(), mark)?);

    // Only the first connection may create the file. If it is missing later, the data has been lost.
    let options = options.create_if_missing(false);
    let pool = |size| {
        let pool = SqlitePoolOptions::new().max_connections(size).acquire_timeout(settings.timeout);
        EnginePool::Sqlite(pool.test_before_acquire(false).connect_lazy_with(options.clone()))
    };
    let readers = settings.connections.get();
    let pools = Pools { read: pool(readers), lookup: pool(readers), write: pool(1) };
    Ok(OpenedDatabase { pools, probe: Probe::Sqlite { connection, marked: Instant::now() }, database_id, sqlite_files })
}

/// SQLite keeps these statistics under one lock, which every allocation on every connection would take.
pub fn disable_memory_statistics() {
    static DISABLED: std::sync::Once = std::sync::Once::new();
    // SAFETY: the option takes one `int`. No other thread is inside SQLite yet, as every use of it starts with this
    // call.
    DISABLED.call_once(|| _ = unsafe { libsqlite3_sys::sqlite3_config(libsqlite3_sys::SQLITE_CONFIG_MEMSTATUS, 0) });
}

pub fn is_busy(error: &sqlx::Error) -> bool {
    error.as_database_error().and_then(|error| error.code()).is_some_and(|code| code == "5")
}
