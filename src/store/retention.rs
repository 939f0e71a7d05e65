//! Deletes what has expired, in small batches with pauses, so that calls never wait long for the database.

use std::time::Duration;

use chrono::Utc;

use super::{Result, Store, record::first_id_at};
use crate::config::Retention;

const ROWS: i64 = 500;
/// An attachment can be many megabytes.
const ATTACHMENTS: i64 = 8;

/// What a key can still replay stays, whatever its age.
macro_rules! unkeyed {
    () => {
        "NOT EXISTS (SELECT 1 FROM idempotency_keys k WHERE k.id IN (i.key_id, i.business_key_id) AND k.invocation_id = i.id)"
    };
}

impl Store {
    pub async fn purge(&self, retention: &Retention) -> Result<()> {
        in_batches(ROWS, || async {
            with_pool!(self, write, |pool| {
                // The outer condition spares a key that was claimed again while this statement waited for it.
                let sql = concat!(
                    "DELETE FROM idempotency_keys WHERE expires_at_ms <= ",
                    now_ms!(),
                    " AND id IN (SELECT id FROM idempotency_keys k WHERE ",
                    key_expired!(now_ms!()),
                    " LIMIT $1)"
                );
                Ok(sqlx::query(sql).bind(ROWS).execute(pool).await?.rows_affected())
            })
        })
        .await?;

        let sql = concat!(
            "DELETE FROM attachments WHERE (invocation_id, name) IN
             (SELECT a.invocation_id, a.name FROM attachments a JOIN invocations i ON i.id = a.invocation_id
              WHERE a.invocation_id < $1 AND ",
            unkeyed!(),
            " LIMIT $2)"
        );
        let results = retention.records.map_or(retention.results, |records| records.min(retention.results));
        self.delete_older(sql, results, ATTACHMENTS).await?;

        let sql = "DELETE FROM questions WHERE id IN (SELECT id FROM questions WHERE id < $1 ORDER BY id LIMIT $2)";
        self.delete_older(sql, retention.records.map_or(retention.questions, |it| it.min(retention.questions)), ROWS)
            .await?;
        if let Some(records) = retention.records {
            let sql = concat!(
                "DELETE FROM invocations WHERE id IN (SELECT id FROM invocations i
                 WHERE id < $1 AND status <> 'running' AND NOT in_doubt AND ",
                unkeyed!(),
                " ORDER BY id LIMIT $2)"
            );
            self.delete_older(sql, records, ROWS).await?;
            in_batches(ROWS, || self.purge_approvals(records, ROWS as _)).await?;
        }
        Ok(())
    }

    async fn delete_older(&self, sql: &'static str, age: Duration, batch: i64) -> Result<()> {
        let bound = first_id_at(Utc::now() - age);
        in_batches(batch, || async {
            with_pool!(self, write, |pool| Ok(sqlx::query(sql)
                .bind(&bound)
                .bind(batch)
                .execute(pool)
                .await?
                .rows_affected()))
        })
        .await
    }
}

async fn in_batches<F: Future<Output = Result<u64>>>(batch: i64, delete: impl Fn() -> F) -> Result<()> {
    loop {
        let started = tokio::time::Instant::now();
        if delete().await? < batch as u64 {
            return Ok(());
        }
        // Calls get the database at least three quarters of the time.
        tokio::time::sleep(started.elapsed() * 3).await;
    }
}
