//! Carries the order of writes over to the target, so that the feed's cursors and the webhook's position hold there.
//!
//! The target's own writes must sort after all that are copied. SQLite's do, since its numbers come from the clock.
//! Postgres's start near zero, so a copy to it lowers every number, and marks the feed's id to say so.

use anyhow::Result;

use super::database::Database;
use crate::store::{cursor::RENUMBERED_BY, dialect::IS_NUMBERED_BY_THIS_POSTGRES, feed::RENUMBERED_MARK};

/// SQL that reads a table's `write_number` from the source, as the target is to have it.
pub fn select(source: &Database, target: &Database, table: &str) -> String {
    let number = format!("write_number - {}", if target.is_postgres() { RENUMBERED_BY } else { 0 });
    if source.is_postgres() && table == "invocations" {
        // A record from a restored dump has left the feed, and its number would bring it back in the wrong place.
        return format!("CASE WHEN {IS_NUMBERED_BY_THIS_POSTGRES} THEN {number} END");
    }
    number
}

/// Gives the source's shared values what the target is to have, until the source's savepoint is rolled back.
pub async fn adapt_shared_values(source: &mut Database, target: &Database) -> Result<()> {
    // With the source's origin, a gateway would take the target for a restored dump and start its feed anew.
    source.execute("DELETE FROM shared_values WHERE name = 'feed_origin'").await?;
    if target.is_postgres() {
        let sql = format!(
            "UPDATE shared_values SET value = value || '{RENUMBERED_MARK}' WHERE name = 'feed_id';
             UPDATE shared_values SET value = CAST(CAST(value AS bigint) - {RENUMBERED_BY} AS text)
             WHERE name IN ('feed_purged_number', 'feed_first_call_number')"
        );
        source.execute(&sql).await?;
    }
    Ok(())
}
