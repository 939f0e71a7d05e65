//! Writes the records of calls that hold no claim, many to a commit.
//!
//! Each commit takes whatever queued during the one before. Under load it also waits, for a millisecond at most, until
//! it has half of the calls in progress: the other half then run while it commits, and commits are few.

use std::time::Duration;

use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, timeout_at},
};

use super::{Attachment, Error, Record, Result, Store, dialect::Dialect, row::Encoded};

const QUEUED_ROWS: usize = 8192;
const BATCH_BYTES: usize = 1 << 20;
const GATHER: Duration = Duration::from_millis(1);

pub struct Queued {
    row: String,
    in_progress: usize,
    committed: oneshot::Sender<Result<()>>,
}

pub type Queue = mpsc::Sender<Queued>;

pub fn queue() -> (Queue, mpsc::Receiver<Queued>) {
    mpsc::channel(QUEUED_ROWS)
}

/// Writes an `Encoded` record inside a transaction. False if it had been resolved, and so was left alone.
macro_rules! write_record {
    ($pool:ident, $transaction:ident, $id:expr, $encoded:expr) => {{
        let write = sqlx::query($pool.write_records()).bind($encoded.as_batch());
        let written = write.execute(&mut *$transaction).await?.rows_affected() == 1;
        for attachment in $encoded.attachments.iter().filter(|_| written) {
            sqlx::query(
                "INSERT INTO attachments (invocation_id, name, content) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING",
            )
            .bind($id)
            .bind($crate::store::storable(&attachment.name))
            .bind(&attachment.content)
            .execute(&mut *$transaction)
            .await?;
        }
        written
    }};
}
pub(super) use write_record;

impl Store {
    /// Returns once the record is committed. `in_progress` counts this replica's calls.
    pub async fn record(&self, record: &Record, in_progress: usize) -> Result<()> {
        self.check()?;
        let encoded = self.encode(record, Vec::new());
        if !encoded.attachments.is_empty() || encoded.row.len() > BATCH_BYTES {
            // On its own, so that small calls do not wait behind it in a batch.
            return Box::pin(async {
                with_pool!(self, write, |pool| {
                    let mut transaction = pool.transaction().await?;
                    write_record!(pool, transaction, &record.id, encoded);
                    transaction.commit().await
                })
            })
            .await;
        }
        let (committed, outcome) = oneshot::channel();
        let full = || Error("too many records are waiting for the database".into());
        self.0.queue.try_send(Queued { row: encoded.row, in_progress, committed }).map_err(|_| full())?;
        outcome.await.map_err(|_| full())?
    }

    pub(super) fn encode(&self, record: &Record, attachments: Vec<Attachment>) -> Encoded {
        Encoded::new(record, attachments, !self.is_sqlite())
    }

    pub(super) async fn write_batches(self, mut queue: mpsc::Receiver<Queued>) {
        let mut waiting = Vec::new();
        while let Some(first) = queue.recv().await {
            let mut batch = format!("[{}", first.row);
            waiting.push(first.committed);
            let until = Instant::now() + GATHER;
            while batch.len() < BATCH_BYTES {
                let next = match queue.try_recv() {
                    Err(_) if waiting.len() < first.in_progress / 2 => {
                        timeout_at(until, queue.recv()).await.ok().flatten()
                    }
                    next => next.ok(),
                };
                let Some(next) = next else { break };
                batch.extend([",", &next.row]);
                waiting.push(next.committed);
            }
            batch.push(']');
            let outcome = with_pool!(self, write, |pool| sqlx::query(pool.write_records())
                .bind(&batch)
                .execute(pool)
                .await
                .map(drop));
            for committed in waiting.drain(..) {
                _ = committed.send(outcome.clone());
            }
        }
    }
}
