//! Keeps the target's triggers from firing during the copy.
//!
//! The rows have been through the source's triggers already. To run them again would change what is copied, as for an
//! erasure that is half done, and on Postgres it would take a lock for each end user until the server has none left.

use anyhow::Result;

use super::database::{Database, Engine, with_connection};

/// The statements that bring the triggers back, which must run before the transaction commits.
#[must_use]
pub struct SuspendedTriggers(Vec<String>);

impl SuspendedTriggers {
    pub async fn suspend(database: &mut Database) -> Result<Self> {
        let sql = match database.engine {
            // Foreign keys are internal triggers, and stay in force. So does one that someone has enabled `ALWAYS`.
            Engine::Postgres(_) => {
                "SELECT format('ALTER TABLE %I DISABLE TRIGGER %I', relname, tgname),
                        format('ALTER TABLE %I ENABLE TRIGGER %I', relname, tgname)
                 FROM pg_trigger JOIN pg_class c ON c.oid = tgrelid JOIN pg_namespace n ON n.oid = relnamespace
                 WHERE nspname = current_schema() AND NOT tgisinternal AND tgenabled = 'O'"
            }
            // SQLite cannot disable a trigger. The order in which they were made decides that in which they fire.
            Engine::Sqlite(_) => {
                "SELECT printf('DROP TRIGGER \"%w\"', name), sql FROM sqlite_schema WHERE type = 'trigger' ORDER BY rowid"
            }
        };
        let statements: Vec<(String, String)> =
            with_connection!(database, |connection| sqlx::query_as(sql).fetch_all(connection).await)?;
        for (suspend, _) in &statements {
            database.execute(suspend).await?;
        }
        Ok(Self(statements.into_iter().map(|(_, resume)| resume).collect()))
    }

    pub async fn resume(self, database: &mut Database) -> Result<()> {
        for statement in self.0 {
            database.execute(&statement).await?;
        }
        Ok(())
    }
}
