//! Leases: a running call stays its gateway's only while that gateway renews the lease in the call's record.
//!
//! A call that has timed out keeps its lease after its record has ended, for as long as its code runs on and so holds
//! its lock.
//!
//! This file has the statements that renew a lease and end one. `seen_leases.rs` decides when a lease has lapsed.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    Result, Store, clock,
    completions::{Completion, KeyDisposition, write_completion},
    dialect::Dialect,
    record::Record,
    seen_leases::{RunningLease, SeenLeases},
    values::millis,
};
use crate::envelope::Failure;

impl Store {
    /// Extends a call's lease. Returns false if the call holds nothing any more, as when another replica has ended it.
    pub async fn renew_lease(&self, id: &str, lease: Duration) -> Result<bool> {
        with_pool!(self, write, |pool| {
            // Other replicas recognize a renewal by a new value, so it has to grow even while the clock is behind it.
            let sql = concat!(
                "UPDATE invocations SET lease_ends_ms = CASE WHEN lease_ends_ms < $2 + ",
                now_ms!(),
                " THEN $2 + ",
                now_ms!(),
                " ELSE lease_ends_ms + 1 END
                  WHERE id = $1 AND (status = 'running' OR EXISTS (SELECT 1 FROM locks WHERE invocation_id = $1))"
            );
            Ok(sqlx::query(sql).bind(id).bind(millis(lease)).execute(pool).await?.rows_affected() == 1)
        })
    }

    /// Ends the calls whose leases nobody renewed, and returns their records. A possible write is put in doubt and
    /// keeps its keys. `default_length` is used for a lease that does not state its own length.
    pub async fn end_lapsed_leases(&self, seen: &mut SeenLeases, default_length: Duration) -> Result<Vec<Record>> {
        let running = with_pool!(self, lookup, |pool| {
            // The first condition is redundant, but lets the planner use the partial index on `status`.
            let sql = "SELECT id, possible_write, lease_ends_ms, coalesce(lease_ms, $1) AS lease_ms FROM invocations
                       WHERE status <> 'success' AND status = 'running' AND lease_ends_ms IS NOT NULL
                       UNION ALL
                       SELECT l.invocation_id, TRUE, coalesce(i.lease_ends_ms, 0), coalesce(i.lease_ms, $1)
                       FROM locks l LEFT JOIN invocations i ON i.id = l.invocation_id
                       WHERE coalesce(i.status, '') <> 'running'";
            sqlx::query_as(sql).bind(millis(default_length)).fetch_all(&mut *pool.search_transaction().await?).await
        })?;
        let mut ended = Vec::new();
        // The time is taken after the query, so that a slow answer cannot make a lease look older than it is.
        for lease in seen.observe(running, Instant::now()) {
            ended.extend(self.end_lease(lease).await?);
        }
        Ok(ended)
    }

    /// Frees the call's lock, and records the call as interrupted. Returns `None` if its lease has been renewed since
    /// it was read, or if its record has an outcome.
    async fn end_lease(&self, lease: RunningLease) -> Result<Option<Record>> {
        let RunningLease { id, possible_write, lease_ends_ms, .. } = lease;
        let mut record = self.find(&id).await?.unwrap_or_default();
        record.in_doubt = possible_write;
        record.duration_ms = Some((clock::now() - record.started_at).num_milliseconds().max(0) as f64);
        record.conclude(Err(Failure::interrupted("Its gateway stopped answering.", &id, possible_write)));
        let disposition = if possible_write { KeyDisposition::InDoubt } else { KeyDisposition::Free };
        let completion = Completion::new(&record, Vec::new(), disposition);
        let has_lapsed = with_pool!(self, write, |pool| {
            let mut transaction = pool.transaction().await?;
            // The update changes nothing. It locks the record, provided that the lease still has the value that lapsed.
            let sql =
                "UPDATE invocations SET status = status WHERE id = $1 AND status = 'running' AND lease_ends_ms = $2";
            let lock_record = sqlx::query(sql).bind(&id).bind(lease_ends_ms);
            let has_lapsed = lock_record.execute(&mut *transaction).await?.rows_affected() == 1;
            if has_lapsed {
                write_completion!(self, pool, transaction, completion, None);
            }
            let sql = "DELETE FROM locks WHERE invocation_id = $1
                       AND NOT EXISTS (SELECT 1 FROM invocations WHERE id = $1 AND lease_ends_ms <> $2)";
            sqlx::query(sql).bind(&id).bind(lease_ends_ms).execute(&mut *transaction).await?;
            transaction.commit().await.map(|()| has_lapsed)
        })?;
        Ok(has_lapsed.then_some(record))
    }
}
