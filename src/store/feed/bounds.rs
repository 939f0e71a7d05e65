//! Where the feed begins. Retention moves that on as it deletes, which lets a reader who has fallen behind be told so.

use std::time::Duration;

use sqlx::QueryBuilder;

use crate::store::{Result, Store, dialect::Dialect, values::millis};

/// It is below every write number, however often those have been lowered.
const NOTHING_PURGED: i64 = i64::MIN / 2;

pub(super) struct FeedBounds {
    pub feed_id: String,
    /// The highest write number of an event that retention has deleted.
    pub purged_number: i64,
}

/// Runs `$delete`, which returns the write number of each row that stood for an event and null for any other, and moves
/// the feed's start past those in the same transaction. Gives the number of rows.
macro_rules! delete_from_feed {
    ($pool:ident, $delete:expr) => {{
        let mut transaction = $pool.transaction().await?;
        let numbers: Vec<Option<i64>> = $delete.fetch_all(&mut *transaction).await?;
        // A record from before writes had numbers counts as 0, which is above the numbers of a store that was moved.
        if let Some(highest) = numbers.iter().flatten().copied().filter(|number| *number != 0).max() {
            // The update changes nothing, but locks the row and returns it.
            let sql = "INSERT INTO shared_values (name, value) VALUES ('feed_purged_number', $1)
                       ON CONFLICT (name) DO UPDATE SET value = shared_values.value RETURNING CAST(value AS bigint)";
            let stored: i64 = sqlx::query_scalar(sql).bind(highest.to_string()).fetch_one(&mut *transaction).await?;
            let update = sqlx::query("UPDATE shared_values SET value = $1 WHERE name = 'feed_purged_number'");
            update.bind(highest.max(stored).to_string()).execute(&mut *transaction).await?;
        }
        transaction.commit().await.map(|()| numbers.len() as u64)
    }};
}
pub(in crate::store) use delete_from_feed;

impl Store {
    pub(super) async fn feed_bounds(&self) -> Result<FeedBounds> {
        let sql = concat!(
            "SELECT (SELECT value FROM shared_values WHERE name = 'feed_id'), ",
            shared_number!("feed_purged_number")
        );
        let (feed_id, purged): (Option<String>, Option<i64>) =
            with_pool!(self, read, |pool| sqlx::query_as(sql).fetch_one(pool).await)?;
        Ok(FeedBounds { feed_id: feed_id.unwrap_or_default(), purged_number: purged.unwrap_or(NOTHING_PURGED) })
    }

    /// Deletes up to `batch` events that are older than `age`, and says how many.
    pub(in crate::store) async fn purge_events(&self, age: Duration, batch: i64) -> Result<u64> {
        with_pool!(self, write, |pool| {
            // The copy of a call's event stays as long as the record, which would otherwise stand for it again.
            let mut delete = QueryBuilder::new(concat!(
                "DELETE FROM events WHERE id IN (SELECT id FROM events e
                 WHERE NOT EXISTS (SELECT 1 FROM invocations WHERE id = e.id) AND at_ms < ",
                now_ms!(),
                " - "
            ));
            delete.push_bind(millis(age)).push(" ORDER BY at_ms LIMIT ").push_bind(batch);
            delete.push(format_args!(") RETURNING CASE WHEN {} THEN write_number END", pool.is_numbered_here()));
            delete_from_feed!(pool, delete.build_query_scalar())
        })
    }
}
