//! Knows whether the database works, so that an outage costs a call no waiting and ends by itself.

use std::{sync::Arc, time::Duration};

use sqlx::{ConnectOptions, Connection, PgConnection, postgres::PgConnectOptions};
use tokio::sync::{Notify, watch};

use super::{Error, Pool, Pools, Result, Store};
use crate::config::Database;

const PAUSE: Duration = Duration::from_millis(500);

/// A full disk still takes a small write for a while, so the probe's is larger than most records.
const PROBE_CHARS: usize = 64 * 1024;
const PROBE: &str = "INSERT INTO shared_values (name, value) VALUES ('probe', $1)
                     ON CONFLICT (name) DO UPDATE SET value = excluded.value";
const CLEAR_PROBE: &str = "DELETE FROM shared_values WHERE name = 'probe'";

#[derive(Default)]
pub struct Health {
    outage: watch::Sender<Option<Error>>,
    suspected: Notify,
}

impl Health {
    /// One failed operation proves little, as it may only have been slow. The probe decides.
    pub fn suspect(&self, error: &Error) {
        tracing::warn!(%error, "a database operation failed");
        self.suspected.notify_one();
    }

    pub async fn goes_down(&self) -> Error {
        let mut outage = self.outage.subscribe();
        let error = outage.wait_for(Option::is_some).await.ok().and_then(|error| error.clone());
        error.expect("`self` holds the sender")
    }
}

impl Store {
    /// Fails at once during an outage.
    pub fn check(&self) -> Result<()> {
        self.0.health.outage.borrow().clone().map_or(Ok(()), Err)
    }

    pub(super) async fn watch_health(self, settings: Database) {
        let health = &self.0.health;
        let mut connection = None;
        loop {
            tokio::time::sleep(PAUSE).await;
            let was_down = self.check().is_err();
            let suspected = futures_util::FutureExt::now_or_never(health.suspected.notified()).is_some();
            let write = was_down || suspected;
            let probed = match &self.pools().write {
                Pool::Postgres(pool) => {
                    let options = pool.connect_options();
                    let probed = self.timed(probe_postgres(&mut connection, &options, write)).await;
                    if was_down && probed.is_ok() {
                        // Connections that were cut in silence would hold their places until TCP gives up.
                        self.0.pools.store(Arc::new(Pools::postgres(&options, &settings)));
                    }
                    probed
                }
                Pool::Sqlite(pool) if write => {
                    let probe = async {
                        // A log that could not grow is reused only once it has been folded in.
                        _ = sqlx::raw_sql("PRAGMA wal_checkpoint(PASSIVE)").execute(pool).await;
                        sqlx::query(PROBE).bind(filler()).execute(pool).await?;
                        sqlx::query(CLEAR_PROBE).execute(pool).await.map(drop)
                    };
                    self.timed(probe).await
                }
                Pool::Sqlite(_) => Ok(()),
            };
            match &probed {
                Ok(()) if was_down => tracing::info!("the database is back"),
                Err(error) if !was_down => tracing::error!(%error, "the database is unavailable; refusing calls"),
                _ => continue,
            }
            health.outage.send_replace(probed.err());
        }
    }
}

/// Has a connection of its own, so that a busy pool is not taken for an outage.
async fn probe_postgres(kept: &mut Option<PgConnection>, options: &PgConnectOptions, write: bool) -> sqlx::Result<()> {
    let alive = match kept.take() {
        Some(mut connection) => connection.ping().await.map(|()| connection).ok(),
        None => None,
    };
    let mut connection = match alive {
        Some(connection) => connection,
        None => options.connect().await?,
    };
    if write {
        sqlx::query(PROBE).bind(filler()).execute(&mut connection).await?;
        sqlx::query(CLEAR_PROBE).execute(&mut connection).await?;
    } else {
        // A pooler answers a ping by itself, even when its server is gone.
        sqlx::raw_sql("SELECT 1").execute(&mut connection).await?;
    }
    *kept = Some(connection);
    Ok(())
}

/// Random, so that compression cannot shrink it.
fn filler() -> String {
    std::iter::repeat_with(fastrand::alphanumeric).take(PROBE_CHARS).collect()
}
