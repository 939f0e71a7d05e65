//! The marks that keep gateways from a store that has moved away, and from a copy that is unfinished.

use anyhow::Result;

use super::database::{Database, with_connection};
use crate::store::migrations::{self, MOVED_AWAY};

pub struct Mark {
    /// `MOVED_AWAY` or `UNFINISHED_COPY`.
    pub version: i64,
    /// The name of the move's other database.
    pub other: String,
    /// The two marks of one move have the same id.
    pub move_id: Vec<u8>,
}

impl Mark {
    /// Removes the database's mark under this version, and returns it.
    pub async fn take(database: &mut Database, version: i64) -> Result<Option<Self>> {
        if !database.has_store().await? {
            return Ok(None);
        }
        let sql = "DELETE FROM _sqlx_migrations WHERE version = $1 RETURNING description, checksum";
        let mut taken: Vec<_> =
            with_connection!(database, |connection| sqlx::query_as(sql).bind(version).fetch_all(connection).await)?;
        if version == MOVED_AWAY && !taken.is_empty() {
            database.execute("UPDATE shared_values SET name = 'database_id' WHERE name = 'moved_database_id'").await?;
        }
        Ok(taken.pop().map(|(other, move_id)| Self { version, other, move_id }))
    }

    pub async fn put(&self, database: &mut Database) -> Result<()> {
        let sql = "INSERT INTO _sqlx_migrations (version, description, success, checksum, execution_time)
                   VALUES ($1, $2, TRUE, $3, 0) ON CONFLICT DO NOTHING";
        with_connection!(database, |connection| {
            sqlx::query(sql)
                .bind(self.version)
                .bind(&self.other)
                .bind(&self.move_id)
                .execute(connection)
                .await
                .map(drop)
        })?;
        if self.version == MOVED_AWAY {
            // A gateway that was cut off from the database may still be running. Without the id, it can record no
            // call, and so start no write. The id is kept aside, since under a new one the feed would start anew.
            database.execute("UPDATE shared_values SET name = 'moved_database_id' WHERE name = 'database_id'").await?;
        }
        Ok(())
    }

    pub fn refusal(&self) -> anyhow::Error {
        migrations::refusal(self.version, &self.other)
    }
}
