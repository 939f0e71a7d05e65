//! Probes the database in the background, so that calls fail at once during an outage and work again once it is over.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use sqlx::{AssertSqlSafe, Connection, PgConnection, SqliteConnection};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, timeout},
};

use super::{
    Error, Result, Store,
    pools::{EnginePool, Pools},
    postgres::Servers,
    sqlite_files,
};
use crate::config::Database;

const PROBE_EVERY: Duration = Duration::from_millis(500);
/// The shortest pause between two probes, however often one is asked for.
const MIN_PROBE_PAUSE: Duration = Duration::from_millis(20);
/// How often SQLite's header is marked. A restored copy is noticed if it is older than the last mark.
const MARK_EVERY: Duration = Duration::from_secs(5);

/// A full disk still takes a small write for a while, so the probe's is larger than most records.
const PROBE_CHARS: usize = 64 * 1024;
const PROBE: &str = "INSERT INTO shared_values (name, value) VALUES ('probe', $1)
                     ON CONFLICT (name) DO UPDATE SET value = excluded.value";
const CLEAR_PROBE: &str = "DELETE FROM shared_values WHERE name = 'probe'";
/// Postgres's code for a table that does not exist.
const UNDEFINED_TABLE: &str = "42P01";

#[derive(Default)]
pub struct DatabaseHealth {
    /// The cause of the present outage, or `None` while the database works.
    outage: watch::Sender<Option<Error>>,
    /// When the last finished probe began.
    probed: watch::Sender<Option<Instant>>,
    probe_wanted: Notify,
    /// Whether an operation has failed since the last probe, which makes the next one try a write too.
    suspected: AtomicBool,
    /// Whether a server has refused a write as read-only since the last probe, which makes the next one reconnect.
    met_read_only: AtomicBool,
}

/// The probe has a connection of its own, so that a busy pool is not taken for an outage.
pub enum Probe {
    Postgres {
        servers: Servers,
        connection: Option<PgConnection>,
        settings: Database,
    },
    /// While this connection is open, SQLite does not delete its log.
    Sqlite {
        connection: SqliteConnection,
        marked: Instant,
    },
}

impl DatabaseHealth {
    /// Notes a failed operation. It may only have been slow, so the next probe decides whether there is an outage.
    pub fn suspect(&self, error: &Error) {
        tracing::warn!(%error, "a database operation failed");
        self.suspected.store(true, Relaxed);
        self.met_read_only.fetch_or(error.is_read_only, Relaxed);
    }

    pub fn declare_outage(&self, error: &Error) {
        if self.outage.send_replace(Some(error.clone())).is_none_or(|known| known.message != error.message) {
            tracing::error!(%error, "the database is unavailable; refusing calls");
        }
    }

    /// Waits until there is an outage, and returns its cause.
    pub async fn next_outage(&self) -> Error {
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

    /// Asks for a new probe, waits a moment for its result, and then fails if there is an outage.
    pub async fn check_afresh(&self) -> Result<()> {
        self.check()?;
        let (health, asked) = (&self.0.health, Some(Instant::now()));
        health.probe_wanted.notify_one();
        _ = timeout(PROBE_EVERY, health.probed.subscribe().wait_for(|began| *began >= asked)).await;
        self.check()
    }

    /// Probes the database again and again, until the store is closed.
    pub(super) async fn watch_health(self, mut probe: Probe) {
        let health = &self.0.health;
        let probing = async {
            loop {
                sleep(MIN_PROBE_PAUSE).await;
                _ = timeout(PROBE_EVERY - MIN_PROBE_PAUSE, health.probe_wanted.notified()).await;
                let (began, was_down) = (Instant::now(), self.check().is_err());
                match self.probe(&mut probe, was_down).await {
                    Err(error) => health.declare_outage(&error),
                    Ok(()) if was_down => {
                        tracing::info!("the database is back");
                        health.outage.send_replace(None);
                    }
                    Ok(()) => {}
                }
                health.probed.send_replace(Some(began));
            }
        };
        self.0.closing.run_until_cancelled(probing).await;
        _ = match probe {
            Probe::Postgres { connection: None, .. } => Ok(()),
            Probe::Postgres { connection: Some(connection), .. } => connection.close().await,
            Probe::Sqlite { connection, .. } => connection.close().await,
        };
    }

    async fn probe(&self, probe: &mut Probe, was_down: bool) -> Result<()> {
        let health = &self.0.health;
        let write = health.suspected.swap(false, Relaxed) || was_down;
        match probe {
            Probe::Postgres { servers, connection: kept, settings } => {
                // After a failover, the calls' connections can lead to the old primary while the probe's does not.
                let is_trusted = !health.met_read_only.swap(false, Relaxed) && !was_down;
                if let Some(mut connection) = kept.take().filter(|_| is_trusted)
                    && self.with_timeout(async { Ok(connection.ping().await.is_ok()) }).await?
                {
                    self.probe_postgres(&mut connection, write).await?;
                    *kept = Some(connection);
                    return Ok(());
                }
                let connecting = async { servers.connect().await.map_err(|error| Error::new(format!("{error:#}"))) };
                // Trying several hosts can take long, and calls are refused meanwhile rather than kept waiting.
                let (mut connection, options) = if was_down {
                    connecting.await?
                } else {
                    self.with_timeout(async { Ok(connecting.await) }).await??
                };
                self.probe_postgres(&mut connection, write).await?;
                // Connections that were cut in silence would hold their places until TCP gives up.
                self.0.pools.store(Arc::new(Pools::postgres(&options, settings)));
                *kept = Some(connection);
                Ok(())
            }
            Probe::Sqlite { connection, marked } => {
                self.check_files()?;
                let sql = AssertSqlSafe(format!("SELECT {}", sqlite_files::database_id_since(self.last_mark())));
                let find = sqlx::query_scalar(sql).fetch_one(&mut *connection);
                self.check_id(self.with_timeout(find).await?)?;
                let EnginePool::Sqlite(writer) = &self.pools().write else { return Ok(()) };
                let writing = async {
                    if write {
                        // A log that could not grow is reused only once it has been folded in.
                        _ = sqlx::raw_sql("PRAGMA wal_checkpoint(PASSIVE)").execute(writer).await;
                        sqlx::query(PROBE).bind(filler()).execute(writer).await?;
                        sqlx::query(CLEAR_PROBE).execute(writer).await?;
                    }
                    if marked.elapsed() >= MARK_EVERY {
                        let mark = sqlite_files::mark(&mut *writer.acquire().await?).await?;
                        self.0.sqlite_files.iter().for_each(|files| files.note_mark(mark));
                        *marked = Instant::now();
                    }
                    Ok(())
                };
                self.with_timeout(writing).await
            }
        }
    }

    /// Checks the database's id, and with `write` that it takes a write. A ping would not do, because a pooler answers
    /// one by itself even when its server is gone.
    async fn probe_postgres(&self, connection: &mut PgConnection, write: bool) -> Result<()> {
        let find = async {
            match sqlx::query_scalar(concat!("SELECT ", database_id!(Postgres))).fetch_one(&mut *connection).await {
                Err(sqlx::Error::Database(error)) if error.code().as_deref() == Some(UNDEFINED_TABLE) => Ok(None),
                found => found,
            }
        };
        self.check_id(self.with_timeout(find).await?)?;
        if write {
            self.with_timeout(sqlx::query(PROBE).bind(filler()).execute(&mut *connection)).await?;
            self.with_timeout(sqlx::query(CLEAR_PROBE).execute(connection)).await?;
        }
        Ok(())
    }

    fn check_id(&self, found: Option<String>) -> Result<()> {
        let is_same = found.as_deref() == Some(&*self.0.database_id);
        if is_same { Ok(()) } else { Err(Error::lost("the database was emptied, restored or replaced")) }
    }
}

/// The text that a probe writes. It is random, so that compression cannot shrink it.
fn filler() -> String {
    std::iter::repeat_with(fastrand::alphanumeric).take(PROBE_CHARS).collect()
}
