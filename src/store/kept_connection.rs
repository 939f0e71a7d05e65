//! Passes a connection to Postgres from one group's write to the next.
//!
//! sqlx pings a connection that returns to its pool, which costs a second round trip for every statement.

use std::{
    sync::Mutex,
    time::{Duration, Instant},
};

use sqlx::{PgPool, Postgres, pool::PoolConnection};

/// After this long the connection goes back all the same, so that a small pool serves others too, and so that a pool
/// which a failover has replaced is let go.
const MAX_KEPT_TIME: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct KeptConnection(Mutex<Option<BorrowedConnection>>);

pub struct BorrowedConnection {
    pub connection: PoolConnection<Postgres>,
    since: Instant,
}

impl KeptConnection {
    pub async fn take_or_acquire(&self, pool: &PgPool) -> sqlx::Result<BorrowedConnection> {
        let kept = self.0.lock().unwrap().take().filter(|kept| kept.since.elapsed() < MAX_KEPT_TIME);
        match kept {
            Some(kept) => Ok(kept),
            None => Ok(BorrowedConnection { connection: pool.acquire().await?, since: Instant::now() }),
        }
    }

    pub fn keep(&self, connection: BorrowedConnection) {
        *self.0.lock().unwrap() = Some(connection);
    }

    pub fn return_to_pool(&self) {
        self.0.lock().unwrap().take();
    }
}
