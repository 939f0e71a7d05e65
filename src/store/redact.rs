//! Takes a value out of what is stored already, once a later call has shown that it is sensitive.

use sqlx::QueryBuilder;

use super::{
    Result, Store,
    dialect::{Dialect, IfRecorded},
    filter::RecordFilter,
    questions::Asker,
    record::Record,
    row::{self, DecodedRecord, EncodedRecord, WHOLE_RESULT},
    sizes::WhenFull,
    values::storable,
};
use crate::{json::JsonText, memory::Reservation};

/// `redact_latest` reads records of up to this size together, with no reservation.
const BRIEF_RECORD_BYTES: usize = 8 * 1024;

/// Changes a record, and returns whether it has changed anything.
type RecordMask<'a> = &'a (dyn Fn(&mut Record) -> bool + Sync);

impl Store {
    /// Lets `mask` change the latest records that fit a filter, as `redact_record` does.
    pub async fn redact_latest(
        &self,
        filter: &RecordFilter,
        limit: usize,
        mask: RecordMask<'_>,
        memory: &mut Reservation,
    ) -> Result<()> {
        let (mut ids, brief) = with_pool!(self, read, |pool| {
            let mut connection = pool.search_transaction().await?;
            let mut query = QueryBuilder::new("SELECT id FROM invocations WHERE ");
            filter.push(pool, &mut query);
            query.push(format_args!(" ORDER BY id DESC LIMIT {limit}"));
            let ids: Vec<String> = query.build_query_scalar().fetch_all(&mut *connection).await?;
            let mut query = pool.select_records();
            query.push(format_args!("{} <= {BRIEF_RECORD_BYTES} AND id IN (NULL", pool.record_bytes()));
            ids.iter().for_each(|id| _ = query.push(", ").push_bind(id.clone()));
            let brief: Vec<DecodedRecord> = query.push(")").build_query_as().fetch_all(&mut *connection).await?;
            Ok((ids, brief))
        })?;
        for DecodedRecord(mut record) in brief {
            if !mask(&mut record) {
                ids.retain(|id| *id != record.id);
            }
        }
        for id in ids {
            self.redact_record(&id, mask, memory).await?;
        }
        Ok(())
    }

    /// Lets `mask` change a record's arguments, reason and outcome. If the call ends between the read and the write,
    /// the record is read and masked again.
    ///
    /// A value must not stay in a record for lack of memory, so `memory` grows by what the record takes, for a while.
    /// It must be the reservation of any result that the caller has, or the two could wait for each other.
    pub async fn redact_record(&self, id: &str, mask: RecordMask<'_>, memory: &mut Reservation) -> Result<()> {
        let reserved = memory.bytes();
        let redacted = self.mask_and_write(id, mask, memory).await;
        memory.shrink_to(reserved);
        redacted
    }

    async fn mask_and_write(&self, id: &str, mask: RecordMask<'_>, memory: &mut Reservation) -> Result<()> {
        while let Some(mut record) = self.find_with(id, memory, WhenFull::Wait).await? {
            self.restore_with(&mut record, memory, WhenFull::Wait).await?;
            let (result, extra) = (record.result.clone(), record.extra.clone());
            if !mask(&mut record) {
                break;
            }
            // A result that another record holds stays there as it is, and this record gets a masked one of its own.
            let has_changed = record.result != result || record.extra != extra;
            let was_shared = record.result_of.take_if(|_| has_changed).is_some();
            let mut attachments = Vec::new();
            let row = EncodedRecord::new(&record, &mut attachments);
            let _turn = self.turn_to_write(row.bytes_with(&attachments)).await;
            let is_written = with_pool!(self, write, |pool| {
                let (mut transaction, mut query) = (pool.transaction().await?, QueryBuilder::new(""));
                pool.push_records(&mut query, &[&row], "TRUE", IfRecorded::UpdateContent);
                let is_written = query.build().execute(&mut *transaction).await?.rows_affected() == 1;
                if is_written && has_changed {
                    // A result that masking has made small is in the record now. Its attachment gets it too, for the
                    // cache hits that name this record.
                    let whole = record.result.json().as_bytes();
                    let sql = match was_shared {
                        true => {
                            "INSERT INTO attachments (invocation_id, name, content, expires) VALUES ($1, $2, $3, TRUE)
                                 ON CONFLICT DO NOTHING"
                        }
                        false => "UPDATE attachments SET content = $3 WHERE invocation_id = $1 AND name = $2",
                    };
                    sqlx::query(sql).bind(id).bind(WHOLE_RESULT).bind(whole).execute(&mut *transaction).await?;
                }
                transaction.commit().await.map(|()| is_written)
            })?;
            if is_written {
                break;
            }
        }
        Ok(())
    }

    /// Lets `mask` change the arguments and the reason of an approval.
    pub async fn redact_approval(&self, id: &str, mask: &(dyn Fn(&mut JsonText) -> bool + Sync)) -> Result<()> {
        with_pool!(self, write, |pool| {
            let find = sqlx::query_as("SELECT arguments, reason FROM approvals WHERE id = $1").bind(id);
            let Some((arguments, reason)): Option<(String, Option<String>)> = find.fetch_optional(pool).await? else {
                return Ok(());
            };
            let (mut arguments, mut reason) = (row::read_value(&arguments), JsonText::of(&reason));
            [&mut arguments, &mut reason].into_iter().for_each(|json| _ = mask(json));
            let update = sqlx::query("UPDATE approvals SET arguments = $2, reason = $3 WHERE id = $1").bind(id);
            update.bind(arguments.json()).bind(reason.view().as_text().as_deref()).execute(pool).await.map(drop)
        })
    }

    /// Lets `mask` change an asker's latest questions, and those of its conversation. Returns whether any has changed.
    pub async fn redact_questions(&self, asker: &Asker, mask: &(dyn Fn(&mut String) + Sync)) -> Result<bool> {
        self.flush_questions().await;
        // The inner limits bound the work, however many questions other callers have asked.
        let sql = "SELECT id, query, project, on_behalf_of, conversation_id FROM (
                       SELECT * FROM (SELECT * FROM questions WHERE conversation_id = $2 ORDER BY id DESC LIMIT 100) own
                       UNION SELECT * FROM (SELECT * FROM questions ORDER BY id DESC LIMIT 200) latest
                   ) recent WHERE caller = $1";
        let questions: Vec<(String, String, String, _, _)> = with_pool!(self, lookup, |pool| {
            let find = sqlx::query_as(sql).bind(storable(&asker.caller));
            find.bind(asker.conversation_id.as_deref().map(storable)).fetch_all(pool).await
        })?;
        let mut has_changed = false;
        for (id, query, project, on_behalf_of, conversation_id) in questions {
            let mut masked = query.clone();
            mask(&mut masked);
            if masked != query && asker.may_have_asked(&project, &on_behalf_of, &conversation_id) {
                with_pool!(self, write, |pool| {
                    let mut transaction = pool.transaction().await?;
                    let update = sqlx::query("UPDATE questions SET query = $2 WHERE id = $1").bind(&id).bind(&masked);
                    update.execute(&mut *transaction).await?;
                    // Its embedding, and every replica's copy of it, were made from the text that had the value.
                    let unlearn = sqlx::query("DELETE FROM learned_examples WHERE question_id = $1").bind(&id);
                    unlearn.execute(&mut *transaction).await?;
                    transaction.commit().await
                })?;
                has_changed = true;
            }
        }
        Ok(has_changed)
    }
}
