//! Leases: a running record stays its gateway's only while the gateway renews it, on the database's clock.

use std::time::Duration;

use super::{Closing, Ending, Record, Result, Store, claims::close, dialect::Dialect, millis, write::write_alone};
use crate::envelope::Failure;

impl Store {
    /// False if the lease has ended.
    pub async fn renew(&self, id: &str, lease: Duration) -> Result<bool> {
        with_pool!(self, write, |pool| {
            let sql = concat!(
                "UPDATE invocations SET lease_ends_ms = $2 + ",
                now_ms!(),
                " WHERE id = $1 AND status = 'running' AND lease_ends_ms > ",
                now_ms!()
            );
            Ok(sqlx::query(sql).bind(id).bind(millis(lease)).execute(pool).await?.rows_affected() == 1)
        })
    }

    /// Ends the leases that nobody renewed, and returns their records. A possible write keeps its key.
    pub async fn end_lapsed_leases(&self) -> Result<Vec<Record>> {
        let lapsed: Vec<(String, bool)> = with_pool!(self, lookup, |pool| {
            // The first condition is the partial index's.
            let sql = concat!(
                "SELECT id, possible_write FROM invocations
                 WHERE status <> 'success' AND status = 'running' AND lease_ends_ms <= ",
                now_ms!()
            );
            sqlx::query_as(sql).fetch_all(&mut *pool.planning_afresh().await?).await
        })?;
        let mut ended = Vec::new();
        for (id, possible_write) in lapsed {
            let mut record = self.find(&id).await?.unwrap_or_default();
            record.in_doubt = possible_write;
            record.duration_ms = Some((chrono::Utc::now() - record.started_at).num_milliseconds().max(0) as f64);
            record.conclude(Err(Failure::interrupted("Its gateway stopped answering.", &id, possible_write)));
            let closing =
                Closing::new(&record, Vec::new(), if possible_write { Ending::InDoubt } else { Ending::Freed });
            let was_running = with_pool!(self, write, |pool| {
                let mut transaction = pool.transaction().await?;
                let take = concat!(
                    "UPDATE invocations SET status = status WHERE id = $1 AND status = 'running' AND lease_ends_ms <= ",
                    now_ms!()
                );
                let is_ours = sqlx::query(take).bind(&id).execute(&mut *transaction).await?.rows_affected() == 1;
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
