//! The connection pools, on either engine.

use sqlx::{
    Connection, PgPool, SqlitePool,
    postgres::{PgConnectOptions, PgPoolOptions},
};

use crate::config::Database;

/// A pool of connections to whichever engine is in use.
pub enum EnginePool {
    Postgres(PgPool),
    Sqlite(SqlitePool),
}

/// The pools are separate, so that slow searches cannot take the connections that calls need.
pub struct Pools {
    /// Serves searches, and other reads that may be slow.
    pub read: EnginePool,
    /// Serves the quick reads that calls wait on. On Postgres it is the same pool as `write`.
    pub lookup: EnginePool,
    /// Serves every write. On SQLite it has one connection.
    pub write: EnginePool,
}

impl Pools {
    pub fn postgres(options: &PgConnectOptions, settings: &Database) -> Self {
        let pool = || {
            PgPoolOptions::new()
                .max_connections(settings.connections.get())
                .acquire_timeout(settings.timeout)
                // A connection that was just used needs no round trip to prove itself.
                .test_before_acquire(false)
                .before_acquire(|connection, state| {
                    Box::pin(async move { Ok(state.idle_for.as_millis() < 100 || connection.ping().await.is_ok()) })
                })
                // A connection would keep the buffers of the largest row that it has ever carried.
                .after_release(|connection, _| {
                    connection.shrink_buffers();
                    Box::pin(async { Ok(true) })
                })
                .connect_lazy_with(options.clone())
        };
        let calls = pool();
        Self {
            read: EnginePool::Postgres(pool()),
            lookup: EnginePool::Postgres(calls.clone()),
            write: EnginePool::Postgres(calls),
        }
    }

    pub async fn close(&self) {
        for pool in [&self.read, &self.lookup, &self.write] {
            match pool {
                EnginePool::Postgres(pool) => pool.close().await,
                EnginePool::Sqlite(pool) => pool.close().await,
            }
        }
    }
}
