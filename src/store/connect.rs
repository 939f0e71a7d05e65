//! Opening and migrating either engine.

use std::{fs::DirBuilder, os::unix::fs::DirBuilderExt, str::FromStr};

use anyhow::{Context, Result, bail};
use sqlx::{
    ConnectOptions, Connection, PgPool, SqlitePool,
    postgres::{PgConnectOptions, PgPoolOptions},
    sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous},
};

use crate::config::{Config, Database};

#[derive(Clone)]
pub enum Pool {
    Postgres(PgPool),
    Sqlite(SqlitePool),
}

/// Separate, so that slow audit queries cannot take the connections that calls need.
pub struct Pools {
    pub read: Pool,
    pub write: Pool,
}

impl Pools {
    pub async fn open(config: &Config) -> Result<Self> {
        match config.database_url.as_ref().map(|url| url.expose()) {
            Some(url) if url.starts_with("postgres://") || url.starts_with("postgresql://") => {
                postgres(url, &config.database).await.context("cannot open the Postgres database")
            }
            Some(url) if url.starts_with("sqlite:") => sqlite(SqliteConnectOptions::from_str(url)?, config).await,
            Some(_) => bail!("`database_url` must start with postgres:// or sqlite:"),
            None => {
                let dir = &config.state_dir;
                let created = DirBuilder::new().recursive(true).mode(0o700).create(dir);
                created.with_context(|| format!("cannot create the state directory {}", dir.display()))?;
                sqlite(SqliteConnectOptions::new().filename(dir.join("skillgate.db")), config).await
            }
        }
    }
}

async fn postgres(url: &str, settings: &Database) -> Result<Pools> {
    // PgBouncer refuses the `extra_float_digits` that sqlx would send.
    let options = PgConnectOptions::from_str(url)?.extra_float_digits(None).disable_statement_logging();
    let connecting = tokio::time::timeout(settings.timeout, options.connect());
    let mut connection = connecting.await.context("no answer within `database.timeout`")??;

    // sqlx's own lock belongs to a session, which a transaction-mode pooler does not keep.
    let mut transaction = connection.begin().await?;
    sqlx::raw_sql("SELECT pg_advisory_xact_lock(hashtext('skillgate migrations'))").execute(&mut *transaction).await?;
    sqlx::migrate!("migrations/postgres").set_locking(false).run_direct(None, &mut *transaction, false).await?;
    transaction.commit().await?;
    connection.close().await?;

    let pool = || {
        let pool = PgPoolOptions::new().max_connections(settings.connections.get()).acquire_timeout(settings.timeout);
        Pool::Postgres(pool.connect_lazy_with(options.clone()))
    };
    Ok(Pools { read: pool(), write: pool() })
}

async fn sqlite(options: SqliteConnectOptions, config: &Config) -> Result<Pools> {
    let settings = &config.database;
    let options = options
        .create_if_missing(true)
        .journal_mode(SqliteJournalMode::Wal)
        .synchronous(SqliteSynchronous::Full)
        .busy_timeout(settings.timeout)
        .disable_statement_logging();
    let pool = |size| {
        let pool = SqlitePoolOptions::new().max_connections(size).acquire_timeout(settings.timeout);
        pool.test_before_acquire(false).connect_lazy_with(options.clone())
    };
    let write = pool(1);
    let migrated = async {
        let mut transaction = write.begin_with("BEGIN IMMEDIATE").await?;
        sqlx::migrate!("migrations/sqlite").run_direct(None, &mut *transaction, false).await?;
        anyhow::Ok(transaction.commit().await?)
    };
    migrated.await.with_context(|| format!("cannot open the database {}", options.get_filename().display()))?;
    Ok(Pools { read: Pool::Sqlite(pool(settings.connections.get())), write: Pool::Sqlite(write) })
}
