//! Deletes what has expired, in small batches with pauses, so that calls never wait long for the database.

use sqlx::AssertSqlSafe;

use super::{
    Result, Store,
    batches::in_batches,
    clock::{self, first_id_at},
    dialect::Dialect,
    feed::{delete_from_feed, is_finished_call},
    values::millis,
};
use crate::config::Retention;

const ROWS_PER_BATCH: i64 = 500;
/// Attachments go in small batches, because each can be many megabytes.
const ATTACHMENTS_PER_BATCH: i64 = 8;

/// SQL for whether no key needs a record for a replay. A record that a key can replay stays for `retention.keys`,
/// given as `$3`, whatever its age. A derived key can last far longer, and then outlives its record.
#[rustfmt::skip]
macro_rules! no_key_replays {
    ($record:literal, $now:expr) => {
        concat!(
            "NOT EXISTS (SELECT 1 FROM idempotency_keys k WHERE k.id IN (", $record, ".key_id, ", $record, ".business_key_id)
               AND k.invocation_id = ", $record, ".id AND (k.ended_at_ms IS NULL OR k.ended_at_ms + $3 > ", $now, "))"
        )
    };
}

/// SQL for whether no cache hit that is younger than `$1`, or that a key can replay, needs the result of the record `i`.
macro_rules! no_hit_needs {
    ($now:expr) => {
        concat!(
            "NOT EXISTS (SELECT 1 FROM invocations hit WHERE hit.result_of = i.id AND (hit.id >= $1 OR NOT ",
            no_key_replays!("hit", $now),
            "))"
        )
    };
}

/// Deletes in batches. The statement gets the first id that is young enough as `$1`, and the batch's size as `$2`.
macro_rules! delete_older {
    ($store:ident, $age:expr, $batch:expr, $sql:expr $(, $more:expr)?) => {{
        let bound = first_id_at(clock::now() - $age);
        in_batches($batch, || async {
            with_pool!($store, write, |pool| {
                let query = sqlx::query($sql).bind(&bound).bind($batch)$(.bind($more))?;
                Ok(query.execute(pool).await?.rows_affected())
            })
        })
        .await?
    }};
}

impl Store {
    /// Deletes the keys, spends, attachments, questions, records, events, approvals and files that `retention` says
    /// are too old.
    pub async fn purge(&self, retention: &Retention) -> Result<()> {
        in_batches(ROWS_PER_BATCH, || async {
            with_pool!(self, write, |pool| {
                // The outer condition spares a key that was claimed again while this statement waited for it.
                let sql = concat!(
                    "DELETE FROM idempotency_keys WHERE expires_at_ms <= ",
                    now_ms!(),
                    " AND id IN (SELECT id FROM idempotency_keys k WHERE ",
                    key_expired!(now_ms!()),
                    " LIMIT $1)"
                );
                Ok(sqlx::query(sql).bind(ROWS_PER_BATCH).execute(pool).await?.rows_affected())
            })
        })
        .await?;

        in_batches(ROWS_PER_BATCH, || async {
            with_pool!(self, write, |pool| {
                let sql = concat!(
                    "DELETE FROM unspent_forwarded_keys WHERE expires_at_ms <= ",
                    now_ms!(),
                    " AND key_id IN (SELECT key_id FROM unspent_forwarded_keys WHERE expires_at_ms <= ",
                    now_ms!(),
                    " LIMIT $1)"
                );
                Ok(sqlx::query(sql).bind(ROWS_PER_BATCH).execute(pool).await?.rows_affected())
            })
        })
        .await?;

        self.purge_spends().await?;

        let keys = millis(retention.keys);
        macro_rules! attachments {
            ($condition:literal) => {
                concat!(
                    "DELETE FROM attachments WHERE (invocation_id, name) IN
                     (SELECT a.invocation_id, a.name FROM attachments a JOIN invocations i ON i.id = a.invocation_id
                      WHERE a.invocation_id < $1 AND ",
                    $condition,
                    " AND ",
                    no_key_replays!("i", now_ms!()),
                    " AND ",
                    no_hit_needs!(now_ms!()),
                    " LIMIT $2)"
                )
            };
        }
        delete_older!(self, retention.results, ATTACHMENTS_PER_BATCH, attachments!("a.expires"), keys);

        let sql = "DELETE FROM questions WHERE id IN (SELECT id FROM questions WHERE id < $1 ORDER BY id LIMIT $2)";
        delete_older!(self, retention.within_records(retention.questions), ROWS_PER_BATCH, sql);
        if let Some(records) = retention.records {
            // Attachments go first. Deleting a batch of records would take hundreds of them along in one statement.
            delete_older!(self, records, ATTACHMENTS_PER_BATCH, attachments!("NOT i.in_doubt"), keys);
            let bound = first_id_at(clock::now() - records);
            in_batches(ROWS_PER_BATCH, || async {
                with_pool!(self, write, |pool| {
                    let sql = concat!(
                        "DELETE FROM invocations WHERE id IN (SELECT id FROM invocations i
                         WHERE id < $1 AND status <> 'running' AND NOT in_doubt AND ",
                        no_key_replays!("i", now_ms!()),
                        " AND ",
                        no_hit_needs!(now_ms!()),
                        " ORDER BY id LIMIT $2)"
                    );
                    let sql = format!("{sql} RETURNING CASE WHEN {} THEN write_number END", is_finished_call(pool));
                    let delete = sqlx::query_scalar(AssertSqlSafe(sql)).bind(&bound).bind(ROWS_PER_BATCH).bind(keys);
                    delete_from_feed!(pool, delete)
                })
            })
            .await?;
            in_batches(ROWS_PER_BATCH, || self.purge_events(records, ROWS_PER_BATCH)).await?;
            in_batches(ROWS_PER_BATCH, || self.purge_approvals(records, ROWS_PER_BATCH as _)).await?;
            self.release_files_of_deleted_records(&first_id_at(clock::now() - records)).await?;
        }
        self.purge_files().await
    }
}
