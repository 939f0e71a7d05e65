//! Writes a record: in a group if it is small, or else in a transaction of its own.

use std::sync::Arc;

use super::{
    Result, Store,
    dialect::Dialect,
    group_write::{CallWrite, WriteKind},
    groups::GroupOutcome,
    record::Record,
    row::EncodedRecord,
};
use crate::task::compute;

/// Writes a record and its attachments inside a transaction. It gives false, and changes nothing, if an admin has
/// resolved the call.
macro_rules! write_record {
    ($pool:ident, $transaction:ident, $id:expr, $row:expr, $attachments:expr) => {{
        use $crate::store::{dialect::IfRecorded, row::Attachment, values::storable};
        let attachments: &[Attachment] = $attachments;
        let mut query = sqlx::QueryBuilder::new("");
        $pool.push_records(&mut query, &[$row], "TRUE", IfRecorded::UpdateOutcome);
        let written = query.build().execute(&mut *$transaction).await?.rows_affected() == 1;
        for Attachment { name, content } in attachments.iter().filter(|_| written) {
            // What a possible write produced cannot be computed again, so it stays as long as its record.
            let sql = "INSERT INTO attachments (invocation_id, name, content, expires)
                       SELECT id, $2, $3, NOT coalesce(possible_write, FALSE) FROM invocations WHERE id = $1
                       ON CONFLICT DO NOTHING";
            sqlx::query(sql).bind($id).bind(storable(name)).bind(&content[..]).execute(&mut *$transaction).await?;
        }
        written
    }};
}
pub(super) use write_record;

impl Store {
    /// Records a call that holds no claim, and returns once the record is committed. `in_progress` counts this
    /// replica's calls, which tells a group how many members to wait for.
    pub async fn record(&self, record: &Record, in_progress: usize) -> Result<()> {
        self.check()?;
        let mut attachments = Vec::new();
        let row = Arc::new(compute(record.result.size(), || EncodedRecord::new(record, &mut attachments)).await);
        if attachments.is_empty() {
            let (id, row) = (record.id.clone(), row.clone());
            let write = CallWrite { id, row, kind: WriteKind::Record, key: None, turn: None, lock: None };
            if let GroupOutcome::Committed(_) = self.write_in_group(write, Some(in_progress)).await? {
                return Ok(());
            }
        }
        Box::pin(async {
            let _turn = self.turn_to_write(row.bytes_with(&attachments)).await;
            with_pool!(self, write, |pool| {
                let mut transaction = pool.transaction().await?;
                write_record!(pool, transaction, &record.id, &row, &attachments);
                transaction.commit().await
            })
        })
        .await
    }
}
