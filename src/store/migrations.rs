//! Brings a database's schema up to date, and says why a database may not be opened.

use anyhow::{Result, anyhow, ensure};
use sqlx::{PgConnection, SqliteConnection, migrate::MigrateError};

/// `skillgate migrate` closes a database with a row under one of these versions in the table of applied migrations.
/// Every release refuses a version that it does not know, so such a mark also stops a gateway that is older than marks.
pub const MOVED_AWAY: i64 = 999_999;
pub const UNFINISHED_COPY: i64 = 999_998;

/// The lock belongs to the transaction. sqlx's own belongs to a session, which a pooler in transaction mode does not
/// keep.
pub const LOCK_POSTGRES_SCHEMA: &str = "SELECT pg_advisory_xact_lock(hashtext('skillgate migrations'))";

/// Runs the migrations that a database lacks, inside the connection's transaction.
macro_rules! upgrade {
    ($directory:literal, $connection:ident) => {
        match sqlx::migrate!($directory).set_locking(false).run_direct(None, &mut *$connection, false).await {
            Err(MigrateError::VersionMissing(version)) => {
                let sql = "SELECT description FROM _sqlx_migrations WHERE version = $1";
                let description: String = sqlx::query_scalar(sql).bind(version).fetch_one($connection).await?;
                Err(refusal(version, &description))
            }
            outcome => Ok(outcome?),
        }
    };
}

pub async fn upgrade_postgres(connection: &mut PgConnection) -> Result<()> {
    let encoding: String =
        sqlx::query_scalar("SELECT current_setting('server_encoding')").fetch_one(&mut *connection).await?;
    ensure!(encoding == "UTF8", "its encoding is {encoding}; create it with ENCODING 'UTF8'");
    upgrade!("migrations/postgres", connection)
}

pub async fn upgrade_sqlite(connection: &mut SqliteConnection) -> Result<()> {
    upgrade!("migrations/sqlite", connection)
}

/// The error for a database that has this unknown migration. A mark's description names the other database of its move.
pub fn refusal(version: i64, description: &str) -> anyhow::Error {
    match version {
        MOVED_AWAY => anyhow!(
            "it has been moved to {description}, and a write that ran there could run again here. Set `database_url` \
             to that database. If no gateway has used it, `skillgate migrate --reopen` opens this one again"
        ),
        UNFINISHED_COPY => anyhow!(
            "it is the target of an unfinished copy of {description}, and lacks its records and keys. Run \
             `skillgate migrate` again"
        ),
        _ => anyhow!("a newer version of Skillgate has upgraded it (migration {version}); use that version"),
    }
}
