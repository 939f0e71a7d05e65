//! Writes a record: in a group if it is small, or else in a transaction of its own.

use std::sync::Arc;

use super::{Record, Result, Store, dialect::Dialect, row::Encoded};

/// Writes a record and its attachments inside a transaction. False if it had been resolved, and so was left alone.
macro_rules! write_alone {
    ($pool:ident, $transaction:ident, $id:expr, $row:expr, $attachments:expr) => {{
        let mut query = sqlx::QueryBuilder::new("");
        $pool.push_records(&mut query, &[$row], $crate::store::dialect::Existing::Updated);
        let written = query.build().execute(&mut *$transaction).await?.rows_affected() == 1;
        for $crate::store::Attachment { name, content } in $attachments.iter().filter(|_| written) {
            // What a possible write produced cannot be computed again, so it stays as long as its record.
            let sql = "INSERT INTO attachments (invocation_id, name, content, expires)
                       SELECT id, $2, $3, NOT coalesce(possible_write, FALSE) FROM invocations WHERE id = $1
                       ON CONFLICT DO NOTHING";
            let insert = sqlx::query(sql).bind($id).bind($crate::store::storable(name)).bind(content);
            insert.execute(&mut *$transaction).await?;
        }
        written
    }};
}
pub(super) use write_alone;

impl Store {
    /// For a call that holds no claim. Returns once the record is committed. `in_progress` counts this replica's calls.
    pub async fn record(&self, record: &Record, in_progress: usize) -> Result<()> {
        self.check()?;
        let mut attachments = Vec::new();
        let row = Arc::new(Encoded::new(record, &mut attachments));
        if attachments.is_empty() && self.record_in_group(&row, in_progress).await? {
            return Ok(());
        }
        Box::pin(async {
            with_pool!(self, write, |pool| {
                let mut transaction = pool.transaction().await?;
                write_alone!(pool, transaction, &record.id, &row, attachments);
                transaction.commit().await
            })
        })
        .await
    }
}
