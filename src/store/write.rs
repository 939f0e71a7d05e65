//! Writes a record: in a group if it is small, or else in a transaction of its own.

use std::{sync::Arc, time::Duration};

use super::{
    Result, Store,
    dialect::{Dialect, IfRecorded},
    group_write::{CallWrite, WriteKind},
    groups::GroupOutcome,
    record::{Progress, Record},
    row::{Attachment, Cell, EncodedRecord, LEASE_COLUMN},
    values::millis,
};
use crate::{json::JsonText, task::compute};

/// Writes a record and its attachments inside a transaction. It gives false, and changes nothing, if an admin has
/// resolved the call, or if `$if_recorded` keeps the stored record for another reason.
macro_rules! write_record {
    ($pool:ident, $transaction:ident, $id:expr, $row:expr, $attachments:expr, $if_recorded:expr) => {{
        use $crate::store::{row::Attachment, values::storable};
        let attachments: &[Attachment] = $attachments;
        let mut query = sqlx::QueryBuilder::new("");
        $pool.push_records(&mut query, &[$row], "TRUE", $if_recorded);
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
            let write =
                CallWrite { id, row, kind: WriteKind::Record, key: None, turn: None, lock: None, spends: Vec::new() };
            if let GroupOutcome::Committed(_) = self.write_in_group(write, Some(in_progress)).await? {
                return Ok(());
            }
        }
        Box::pin(self.record_alone(&record.id, &row, &attachments, IfRecorded::UpdateOutcome)).await
    }

    /// Records a call that is waiting, as `running` and not executed. It holds nothing but a lease.
    pub async fn record_waiting(&self, record: &Record, lease: Duration) -> Result<()> {
        let mut row = EncodedRecord::new(record, &mut Vec::new());
        row.set("approval", Cell::Json(None));
        row.set("possible_write", Cell::flag(false));
        row.set(LEASE_COLUMN, Cell::Integer(Some(millis(lease))));
        self.record_alone(&record.id, &row, &[], IfRecorded::Fail).await
    }

    /// Replaces such a record with the outcome of a call that never got its claim.
    pub async fn record_after_waiting(&self, record: &Record) -> Result<()> {
        let mut attachments = Vec::new();
        let row = compute(record.result.size(), || EncodedRecord::new(record, &mut attachments)).await;
        self.record_alone(&record.id, &row, &attachments, IfRecorded::EndWaiting).await
    }

    /// Changes the progress in the record of a call that is running.
    pub async fn record_progress(&self, id: &str, progress: &Progress) -> Result<()> {
        let (sql, progress) =
            ("UPDATE invocations SET progress = $2 WHERE id = $1 AND status = 'running'", JsonText::of(progress));
        with_pool!(self, write, |pool| sqlx::query(sql).bind(id).bind(progress.json()).execute(pool).await.map(drop))
    }

    async fn record_alone(
        &self,
        id: &str,
        row: &EncodedRecord,
        attachments: &[Attachment],
        if_recorded: IfRecorded,
    ) -> Result<()> {
        let _turn = self.turn_to_write(row.bytes_with(attachments)).await;
        with_pool!(self, write, |pool| {
            let mut transaction = pool.transaction().await?;
            write_record!(pool, transaction, id, row, attachments, if_recorded);
            transaction.commit().await
        })
    }
}
