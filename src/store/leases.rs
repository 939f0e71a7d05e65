//! Leases: a running record stays its gateway's only while the gateway renews it.
//!
//! No wall clock decides when one ends, since that can step. A renewal changes the lease's value, and a replica ends a
//! lease once it has seen the same value for the lease's length, on its own monotonic clock.

use std::{collections::HashMap, time::Duration};

use tokio::time::Instant;

use super::{Closing, Ending, Record, Result, Store, claims::close, dialect::Dialect, millis, write::write_alone};
use crate::envelope::Failure;

/// When this replica first saw each running call's lease with its present value.
#[derive(Default)]
pub struct SeenLeases(HashMap<(String, i64), Instant>);

#[derive(sqlx::FromRow)]
struct RunningLease {
    id: String,
    possible_write: bool,
    lease_ends_ms: i64,
    lease_ms: i64,
}

impl SeenLeases {
    /// Takes in the leases that are running now, and returns those that have lapsed.
    fn lapsed(&mut self, mut running: Vec<RunningLease>) -> Vec<RunningLease> {
        let (before, now) = (std::mem::take(&mut self.0), Instant::now());
        running.retain(|lease| {
            let value = (lease.id.clone(), lease.lease_ends_ms);
            let first_seen = before.get(&value).copied().unwrap_or(now);
            self.0.insert(value, first_seen);
            millis(now - first_seen) >= lease.lease_ms
        });
        running
    }
}

impl Store {
    /// False if the lease has ended.
    pub async fn renew(&self, id: &str, lease: Duration) -> Result<bool> {
        with_pool!(self, write, |pool| {
            // The value grows even while the clock is behind it.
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

    /// Ends the leases that nobody renewed, and returns their records. A possible write keeps its key. `usual_length`
    /// is for a lease that does not state its own.
    pub async fn end_lapsed_leases(&self, seen: &mut SeenLeases, usual_length: Duration) -> Result<Vec<Record>> {
        let running = with_pool!(self, lookup, |pool| {
            // The first condition is the partial index's.
            let sql = "SELECT id, possible_write, lease_ends_ms, coalesce(lease_ms, $1) AS lease_ms FROM invocations
                       WHERE status <> 'success' AND status = 'running' AND lease_ends_ms IS NOT NULL";
            sqlx::query_as(sql).bind(millis(usual_length)).fetch_all(&mut *pool.planning_afresh().await?).await
        })?;
        let mut ended = Vec::new();
        for RunningLease { id, possible_write, lease_ends_ms, .. } in seen.lapsed(running) {
            let mut record = self.find(&id).await?.unwrap_or_default();
            record.in_doubt = possible_write;
            record.duration_ms = Some((super::now() - record.started_at).num_milliseconds().max(0) as f64);
            record.conclude(Err(Failure::interrupted("Its gateway stopped answering.", &id, possible_write)));
            let closing =
                Closing::new(&record, Vec::new(), if possible_write { Ending::InDoubt } else { Ending::Freed });
            let was_running = with_pool!(self, write, |pool| {
                let mut transaction = pool.transaction().await?;
                let sql = "UPDATE invocations SET status = status WHERE id = $1 AND status = 'running' AND lease_ends_ms = $2";
                let take = sqlx::query(sql).bind(&id).bind(lease_ends_ms);
                let is_ours = take.execute(&mut *transaction).await?.rows_affected() == 1;
                if is_ours {
                    close!(self, pool, transaction, closing);
                    sqlx::query("DELETE FROM locks WHERE invocation_id = $1")
                        .bind(&id)
                        .execute(&mut *transaction)
                        .await?;
                }
                transaction.commit().await.map(|()| is_ours)
            })?;
            ended.extend(was_running.then_some(record));
        }
        Ok(ended)
    }
}
