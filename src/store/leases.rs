//! Leases: a running call stays its gateway's only while that gateway renews the lease in the call's record.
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
    /// Extends a running call's lease. Returns false if the call is not running, as when another replica has ended it.
    pub async fn renew_lease(&self, id: &str, lease: Duration) -> Result<bool> {
        with_pool!(self, write, |pool| {
            // Other replicas recognize a renewal by a new value, so it has to grow even while the clock is behind it.
            let sql = concat!(
                "UPDATE invocations SET lease_ends_ms = CASE WHEN lease_ends_ms < $2 + ",
                now_ms!(),
                " THEN $2 + ",
                now_ms!(),
                " ELSE lease_ends_ms + 1 END WHERE id = $1 AND status = 'running'"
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
                       WHERE status <> 'success' AND status = 'running' AND lease_ends_ms IS NOT NULL";
            sqlx::query_as(sql).bind(millis(default_length)).fetch_all(&mut *pool.search_transaction().await?).await
        })?;
        let mut ended = Vec::new();
        // The time is taken after the query, so that a slow answer cannot make a lease look older than it is.
        for lease in seen.observe(running, Instant::now()) {
            ended.extend(self.end_lease(lease).await?);
        }
        Ok(ended)
    }

    /// Records the call as interrupted. Returns `None` if it has been renewed or has ended since its lease was read.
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
                sqlx::query("DELETE FROM locks WHERE invocation_id = $1").bind(&id).execute(&mut *transaction).await?;
            }
            transaction.commit().await.map(|()| has_lapsed)
        })?;
        Ok(has_lapsed.then_some(record))
    }
}
