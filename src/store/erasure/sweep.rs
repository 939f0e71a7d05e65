//! Finds what is stored of a user and removes it, in short statements with pauses, so that calls go on meanwhile.

use std::collections::{BTreeSet, HashSet};

use sqlx::QueryBuilder;
use tokio::time::{Instant, sleep};

use super::{Counts, EndUser, Erasure, Survey};
use crate::store::{Result, Store, batches::in_batches, dialect::Dialect};

const ROWS_PER_BATCH: i64 = 200;
/// A batch of records ends early once they are this large.
const BYTES_PER_BATCH: i64 = 4 << 20;
/// Attachments and approvals go in small batches, because each can be many megabytes.
const LARGE_ROWS_PER_BATCH: i64 = 8;

#[derive(sqlx::FromRow)]
struct UsersRecord {
    id: String,
    asked_at_ms: Option<i64>,
    caller: String,
    erased: bool,
    in_doubt: bool,
    bytes: i64,
}

/// SQL for the questions that name no user, in the conversations of the records in the table `batch`. Agents often
/// leave the user out when they route. The `CROSS JOIN` keeps SQLite from reading every question for each batch.
const QUESTIONS_IN_CONVERSATIONS: &str = "SELECT q.id
     FROM (SELECT DISTINCT conversation_id, caller, project FROM invocations WHERE id IN (SELECT wanted FROM batch)) c
     CROSS JOIN questions q
     WHERE q.conversation_id = c.conversation_id AND q.caller = c.caller AND q.project = c.project
       AND q.on_behalf_of IS NULL";

/// Starts a statement that has the table `batch`, whose column `wanted` holds these ids.
macro_rules! with_batch {
    ($pool:ident, $ids:expr, $sql:expr) => {{
        let mut query = QueryBuilder::new("WITH batch AS ");
        $pool.push_list_table(&mut query, "wanted", $ids);
        query.push(" ").push($sql);
        query
    }};
}

impl Store {
    /// Counts what an erasure of this user would remove now.
    pub async fn survey(&self, user: &EndUser) -> Result<Survey> {
        self.flush_questions().await;
        let sql = "SELECT (SELECT count(*) FROM approvals WHERE project = $1 AND on_behalf_of = $2 AND NOT erased),
                          (SELECT count(*) FROM questions WHERE project = $1 AND on_behalf_of = $2),
                          (SELECT count(*) FROM files WHERE project = $1 AND on_behalf_of = $2 AND is_complete)";
        // A key stands for the calls whose records retention has deleted.
        let with_keys = "SELECT caller FROM api_keys WHERE project = $1 AND coalesce(end_user, $2) = $2";
        let ((approvals, questions, files), callers): (_, Vec<String>) = with_pool!(self, read, |pool| {
            let counts = sqlx::query_as(sql).bind(&user.project).bind(&user.on_behalf_of).fetch_one(pool).await?;
            let callers = sqlx::query_scalar(with_keys).bind(&user.project).bind(&user.on_behalf_of);
            Ok((counts, callers.fetch_all(pool).await?))
        })?;
        let mut counts = Counts { approvals, questions, files, ..Counts::default() };
        let (mut callers, mut unnamed_questions) = (BTreeSet::from_iter(callers), HashSet::<String>::new());
        let mut after = String::new();
        while let Some(records) = self.next_records(user, &mut after).await? {
            let ids = Vec::from_iter(records.iter().map(|record| &record.id));
            unnamed_questions.extend(with_pool!(self, read, |pool| {
                let mut query = with_batch!(pool, &ids, QUESTIONS_IN_CONVERSATIONS);
                query.build_query_scalar::<String>().fetch_all(pool).await
            })?);
            for record in records {
                counts.records += i64::from(!record.erased);
                counts.in_doubt += i64::from(!record.erased && record.in_doubt);
                callers.insert(record.caller);
            }
        }
        counts.questions += unnamed_questions.len() as i64;
        Ok(Survey { counts, callers: Vec::from_iter(callers) })
    }

    /// The next batch of the user's records, erased or not. It moves `after` to the last of them.
    async fn next_records(&self, user: &EndUser, after: &mut String) -> Result<Option<Vec<UsersRecord>>> {
        let mut records: Vec<UsersRecord> = with_pool!(self, read, |pool| {
            let mut query = QueryBuilder::new("SELECT id, asked_at_ms, caller, erased, in_doubt, ");
            query.push(pool.record_bytes()).push(" AS bytes FROM invocations WHERE on_behalf_of = ");
            query.push_bind(&user.on_behalf_of).push(" AND project = ").push_bind(&user.project);
            query.push(" AND id > ").push_bind(&*after).push(format_args!(" ORDER BY id LIMIT {ROWS_PER_BATCH}"));
            query.build_query_as().fetch_all(&mut *pool.search_transaction().await?).await
        })?;
        let mut bytes = 0;
        records.retain(|record| {
            bytes += record.bytes;
            bytes - record.bytes < BYTES_PER_BATCH
        });
        let Some(last) = records.last() else { return Ok(None) };
        after.clone_from(&last.id);
        Ok(Some(records))
    }

    pub(super) async fn sweep(&self, erasure: &Erasure) -> Result<()> {
        let EndUser { project, on_behalf_of } = &erasure.user;
        self.flush_questions().await;
        // Approvals go first, so that an open one is open no longer.
        let approvals = "UPDATE approvals SET erased = TRUE WHERE id IN
                         (SELECT id FROM approvals WHERE project = $1 AND on_behalf_of = $2 AND NOT erased LIMIT $3)";
        let questions = "DELETE FROM questions WHERE id IN
                         (SELECT id FROM questions WHERE project = $1 AND on_behalf_of = $2 LIMIT $3)";
        let shares = "DELETE FROM file_shares WHERE (file_id, caller, on_behalf_of) IN
                      (SELECT s.file_id, s.caller, s.on_behalf_of FROM file_shares s JOIN files f ON f.id = s.file_id
                       WHERE f.project = $1 AND s.on_behalf_of = $2 LIMIT $3)";
        for (sql, batch) in [(approvals, LARGE_ROWS_PER_BATCH), (questions, ROWS_PER_BATCH), (shares, ROWS_PER_BATCH)] {
            in_batches(batch, || async {
                with_pool!(self, write, |pool| {
                    let query = sqlx::query(sql).bind(project).bind(on_behalf_of).bind(batch);
                    Ok(query.execute(pool).await?.rows_affected())
                })
            })
            .await?;
        }
        self.delete_files_of(&erasure.user).await?;

        let is_covered = |record: &UsersRecord| {
            record.id < erasure.before_id || record.asked_at_ms.is_some_and(|at| at < erasure.before_ms)
        };
        let mut after = String::new();
        while let Some(records) = self.next_records(&erasure.user, &mut after).await? {
            let started = Instant::now();
            let ids = Vec::from_iter(records.into_iter().filter(is_covered).map(|record| record.id));
            self.erase_records(&ids).await?;
            self.note_work_on(erasure).await?;
            // Calls get the database at least half of the time.
            sleep(started.elapsed()).await;
        }
        Ok(())
    }

    async fn erase_records(&self, ids: &[String]) -> Result<()> {
        with_pool!(self, write, |pool| {
            let mut transaction = pool.transaction().await?;
            for sql in [
                "UPDATE invocations SET erased = TRUE WHERE id IN (SELECT wanted FROM batch) AND NOT erased",
                "UPDATE feedback SET note = NULL WHERE invocation_id IN (SELECT wanted FROM batch)",
                &format!("DELETE FROM questions WHERE id IN ({QUESTIONS_IN_CONVERSATIONS})"),
            ] {
                with_batch!(pool, ids, sql).build().execute(&mut *transaction).await?;
            }
            transaction.commit().await
        })?;
        // A business key replays a result to other users too, and their records have a copy of it.
        let replays = "UPDATE invocations SET erased = TRUE WHERE id IN
                       (SELECT id FROM invocations WHERE replay_of IN (SELECT wanted FROM batch) AND NOT erased";
        let attachments = "DELETE FROM attachments WHERE (invocation_id, name) IN
                           (SELECT invocation_id, name FROM attachments WHERE invocation_id IN (SELECT wanted FROM batch)";
        for (sql, batch) in [(replays, ROWS_PER_BATCH), (attachments, LARGE_ROWS_PER_BATCH)] {
            in_batches(batch, || async {
                with_pool!(self, write, |pool| {
                    let mut query = with_batch!(pool, ids, format_args!("{sql} LIMIT {batch})"));
                    Ok(query.build().execute(pool).await?.rows_affected())
                })
            })
            .await?;
        }
        Ok(())
    }
}
