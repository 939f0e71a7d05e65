//! Passes a connection to Postgres from one group's write to the next, and keeps its plans fresh.
//!
//! sqlx pings a connection that returns to its pool, which costs a second round trip for every statement.

use std::{
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, Instant},
};

use sqlx::{PgPool, Postgres, pool::PoolConnection};

/// After this long the connection goes back all the same, so that a small pool serves others too, and so that a pool
/// which a failover has replaced is let go.
const MAX_KEPT_TIME: Duration = Duration::from_millis(20);
/// Postgres keeps a statement's plan until the next vacuum. One that was made while `locks` was small scans that table,
/// which has a dead row for every write since. So after this many keys and locks, the connection in use plans anew.
const WRITES_BETWEEN_PLANS: usize = 2048;

#[derive(Default)]
pub struct KeptConnection {
    kept: Mutex<Option<BorrowedConnection>>,
    writes: AtomicUsize,
}

pub struct BorrowedConnection {
    pub connection: PoolConnection<Postgres>,
    since: Instant,
}

impl KeptConnection {
    /// `writes` counts the calls that are about to write a key or a lock.
    pub async fn take_or_acquire(&self, pool: &PgPool, writes: usize) -> sqlx::Result<BorrowedConnection> {
        let kept = self.kept.lock().unwrap().take().filter(|kept| kept.since.elapsed() < MAX_KEPT_TIME);
        let mut borrowed = match kept {
            Some(kept) => kept,
            None => BorrowedConnection { connection: pool.acquire().await?, since: Instant::now() },
        };
        if self.writes.fetch_add(writes, Ordering::Relaxed) % WRITES_BETWEEN_PLANS + writes >= WRITES_BETWEEN_PLANS {
            sqlx::raw_sql("DISCARD PLANS").execute(&mut *borrowed.connection).await?;
        }
        Ok(borrowed)
    }

    pub fn keep(&self, connection: BorrowedConnection) {
        *self.kept.lock().unwrap() = Some(connection);
    }

    pub fn return_to_pool(&self) {
        self.kept.lock().unwrap().take();
    }
}
