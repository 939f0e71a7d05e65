//! Opening and migrating either engine.

use std::{
    str::FromStr,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use sqlx::{
    ConnectOptions, Connection, PgPool, SqlitePool,
    postgres::{PgConnectOptions, PgPoolOptions},
    sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous},
};

use crate::config::{Config, Database};

pub enum Pool {
    Postgres(PgPool),
    Sqlite(SqlitePool),
}

/// Separate, so that slow searches cannot take the connections that calls need.
pub struct Pools {
    pub read: Pool,
    pub lookup: Pool,
    pub write: Pool,
}

impl Pools {
    pub async fn open(config: &Config) -> Result<Self> {
        match config.database_url.as_ref().map(|url| url.expose()) {
            Some(url) if url.starts_with("postgres://") || url.starts_with("postgresql://") => {
                open_postgres(url, &config.database).await.context("cannot open the Postgres database")
            }
            Some(url) if url.starts_with("sqlite:") => open_sqlite(url.parse()?, &config.database).await,
            Some(_) => bail!("`database_url` must start with postgres:// or sqlite:"),
            None => {
                let dir = config.create_state_dir()?;
                open_sqlite(SqliteConnectOptions::new().filename(dir.join("skillgate.db")), &config.database).await
            }
        }
    }

    pub fn postgres(options: &PgConnectOptions, settings: &Database) -> Self {
        let pool = || {
            PgPoolOptions::new()
                .max_connections(settings.connections.get())
                .acquire_timeout(settings.timeout)
                // A connection that was just used needs no round trip to prove itself.
                .test_before_acquire(false)
                .before_acquire(|connection, state| {
                    Box::pin(async move { Ok(state.idle_for.as_millis() < 100 || connection.ping().await.is_ok()) })
                })
                .connect_lazy_with(options.clone())
        };
        let calls = pool();
        Self { read: Pool::Postgres(pool()), lookup: Pool::Postgres(calls.clone()), write: Pool::Postgres(calls) }
    }

    pub async fn close(&self) {
        for pool in [&self.read, &self.lookup, &self.write] {
            match pool {
                Pool::Postgres(pool) => pool.close().await,
                Pool::Sqlite(pool) => pool.close().await,
            }
        }
    }
}

async fn open_postgres(url: &str, settings: &Database) -> Result<Pools> {
    // PgBouncer refuses the `extra_float_digits` that sqlx would send.
    let options = PgConnectOptions::from_str(url)?.extra_float_digits(None).disable_statement_logging();
    let connecting = tokio::time::timeout(settings.timeout, options.connect());
    let mut connection = connecting.await.context("no answer within `database.timeout`")??;

    // sqlx's own lock belongs to a session, which a transaction-mode pooler does not keep.
    let mut transaction = connection.begin().await?;
    let encoding: String =
        sqlx::query_scalar("SELECT current_setting('server_encoding')").fetch_one(&mut *transaction).await?;
    ensure!(encoding == "UTF8", "its encoding is {encoding}; create it with ENCODING 'UTF8'");
    sqlx::raw_sql("SELECT pg_advisory_xact_lock(hashtext('skillgate migrations'))").execute(&mut *transaction).await?;
    sqlx::migrate!("migrations/postgres").set_locking(false).run_direct(None, &mut *transaction, false).await?;
    transaction.commit().await?;
    connection.close().await?;
    Ok(Pools::postgres(&options, settings))
}

async fn open_sqlite(options: SqliteConnectOptions, settings: &Database) -> Result<Pools> {
    let options = options
        .create_if_missing(true)
        .journal_mode(SqliteJournalMode::Wal)
        .synchronous(SqliteSynchronous::Full)
        // Pages. The same few change in every commit, and a longer log copies them less often.
        .pragma("wal_autocheckpoint", "4000")
        .busy_timeout(settings.timeout)
        .disable_statement_logging();
    let pool = |size| {
        let pool = SqlitePoolOptions::new().max_connections(size).acquire_timeout(settings.timeout);
        pool.test_before_acquire(false).connect_lazy_with(options.clone())
    };
    let write = pool(1);
    let migrated = async {
        // Two processes that turn a new file to WAL at once do not wait for each other: one fails as busy.
        let started = Instant::now();
        let mut transaction = loop {
            match write.begin_with("BEGIN IMMEDIATE").await {
                Err(error) if is_busy(&error) && started.elapsed() < settings.timeout => {
                    tokio::time::sleep(Duration::from_millis(20)).await;
                }
                begun => break begun?,
            }
        };
        sqlx::migrate!("migrations/sqlite").run_direct(None, &mut *transaction, false).await?;
        anyhow::Ok(transaction.commit().await?)
    };
    migrated.await.with_context(|| format!("cannot open the database {}", options.get_filename().display()))?;
    let readers = || Pool::Sqlite(pool(settings.connections.get()));
    Ok(Pools { read: readers(), lookup: readers(), write: Pool::Sqlite(write) })
}

fn is_busy(error: &sqlx::Error) -> bool {
    error.as_database_error().and_then(|error| error.code()).is_some_and(|code| code == "5")
}
