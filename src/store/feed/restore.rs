//! Gives the feed its id, and starts it anew in a database that was restored from a Postgres dump.
//!
//! The write numbers in a dump were another server's, and this one may give out the same again. The events are few, so
//! their numbers are lowered to come before all new ones. The records are many, so the calls in the dump leave the feed.

use sqlx::AssertSqlSafe;

use super::{cursor::FeedCursor, webhook_position::WebhookPosition};
use crate::store::{Result, Store, cursor::RENUMBERED_BY, dialect::Dialect};

const SET_VALUE: &str =
    "INSERT INTO shared_values (name, value) VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET value = excluded.value";

impl Store {
    /// This must come before the store writes anything that has a write number.
    pub(in crate::store) async fn open_feed(&self) -> Result<()> {
        let new_id = format!("{:016x}", fastrand::u64(..));
        self.shared_value("feed_id", &new_id).await?;
        let (bounds, position) = (self.feed_bounds().await?, self.webhook_position().await?);
        let prefix = format!("{} ", self.0.database_id);
        with_pool!(self, write, |pool| {
            let Some([this_transaction, its_writer]) = pool.transaction_names() else { return Ok(()) };
            // The row `feed_origin` names the database and the transaction that wrote it, which no copy of it does. The
            // database's id would not do alone, since a dump that is restored on two new servers gets the same on both.
            let origin = format!("$1 || {this_transaction}");
            let mark = format!(
                "INSERT INTO shared_values (name, value) VALUES ('feed_origin', {origin}) ON CONFLICT DO NOTHING"
            );
            let mark_copy = format!(
                "UPDATE shared_values SET value = {origin} WHERE name = 'feed_origin' AND value <> $1 || {its_writer}"
            );
            let [mark, mark_copy] = [mark, mark_copy].map(|sql| sqlx::query(AssertSqlSafe(sql)).bind(&prefix));
            let mut transaction = pool.transaction().await?;
            mark.execute(&mut *transaction).await?;
            if mark_copy.execute(&mut *transaction).await?.rows_affected() == 0 {
                return transaction.commit().await;
            }
            let lower = sqlx::query("UPDATE events SET write_number = write_number - $1").bind(RENUMBERED_BY);
            lower.execute(&mut *transaction).await?;
            let number: i64 =
                sqlx::query_scalar(concat!("SELECT ", write_number!())).fetch_one(&mut *transaction).await?;
            let mut values = vec![
                ("feed_id", new_id.clone()),
                ("feed_first_call_number", number.to_string()),
                ("feed_purged_number", (bounds.purged_number - RENUMBERED_BY).to_string()),
            ];
            if let Some(position) = &position {
                let cursor = position.cursor.after_moves_to(&bounds.feed_id).unwrap_or_else(|| position.cursor.clone());
                let lowered = cursor.position.renumbered(|it| it - RENUMBERED_BY);
                let position = WebhookPosition::at(FeedCursor { feed: new_id.clone(), position: lowered });
                values.push(("webhook_delivery", position.to_json()));
            }
            for (name, value) in values {
                sqlx::query(SET_VALUE).bind(name).bind(value).execute(&mut *transaction).await?;
            }
            tracing::warn!("the database has been restored from a dump, so readers of the event feed must start again");
            transaction.commit().await
        })
    }
}
