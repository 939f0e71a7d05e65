//! The database, on SQLite or Postgres. No other module knows SQL, and no transaction spans a running skill.

/// SQL for an engine's time, in Unix milliseconds.
macro_rules! clock {
    (Postgres) => {
        "CAST(extract(epoch FROM statement_timestamp()) * 1000 AS bigint)"
    };
    (Sqlite) => {
        "CAST(unixepoch('subsec') * 1000 AS integer)"
    };
}

/// SQL for what tells this database from any other, and from itself after it was emptied. On Postgres, the table's
/// object id also tells it from a restored dump.
macro_rules! database_id {
    (Postgres) => {
        "(SELECT value || ' ' || CAST(tableoid AS text) FROM shared_values WHERE name = 'database_id')"
    };
    (Sqlite) => {
        "(SELECT value FROM shared_values WHERE name = 'database_id')"
    };
}

/// SQL for the latest time at which a gateway saw that the database's clock had made no step beyond `clock_steps`.
macro_rules! clock_vouched_ms {
    () => {
        "(SELECT CAST(value AS bigint) FROM shared_values WHERE name = 'clock_vouched_ms')"
    };
}

/// Compiles `$body` once per engine, and runs it within `database.timeout`. The body is an async block's: it uses `?`
/// and ends in `Ok(..)`. In it `$pool` is the pool, and `now_ms!()` is SQL for the database's clock.
///
/// `read` is for searches, and `lookup` for the quick reads that calls wait on. `write` gives SQLite's single writer,
/// so it must not wait for another `write` inside.
macro_rules! with_pool {
    ($store:expr, $mode:ident, |$pool:ident| $body:expr) => {
        $store
            .bounded(async {
                match &$store.pools().$mode {
                    $crate::store::Pool::Postgres($pool) => {
                        #[allow(unused_macros)]
                        macro_rules! now_ms {
                            () => {
                                clock!(Postgres)
                            };
                        }
                        $body
                    }
                    $crate::store::Pool::Sqlite($pool) => {
                        #[allow(unused_macros)]
                        macro_rules! now_ms {
                            () => {
                                clock!(Sqlite)
                            };
                        }
                        $body
                    }
                }
            })
            .await
    };
}

/// SQL for the time by which the idempotency key in the row `$key` ages. Time that the clock skipped does not count:
/// neither the steps forwards since the key's call, nor one that no gateway has noticed yet.
#[rustfmt::skip]
macro_rules! key_now {
    ($key:literal, $now:expr) => {
        concat!(
            "(CASE WHEN ", $now, " > ", clock_vouched_ms!(), " + 10000 THEN ", clock_vouched_ms!(), " ELSE ", $now, " END
              - (SELECT CAST(coalesce(sum(size_ms), 0) AS bigint) FROM clock_steps
                 WHERE size_ms > 0 AND first_id > ", $key, ".invocation_id))"
        )
    };
}

/// SQL for whether the time of the key in the row `$key` is up. The plain comparison spares a live key the subqueries.
#[rustfmt::skip]
macro_rules! key_time_is_up {
    ($key:literal, $now:expr) => {
        concat!(
            "(", $key, ".expires_at_ms IS NOT NULL AND ", $key, ".expires_at_ms <= ", $now,
            " AND ", $key, ".expires_at_ms <= ", key_now!($key, $now), ")"
        )
    };
}

/// SQL for whether the idempotency key `k` has expired. A turn's keys go together, or posting the turn again after a
/// long doubt would repeat the writes before it.
macro_rules! key_expired {
    ($now:expr) => {
        concat!(
            "(",
            key_time_is_up!("k", $now),
            " AND NOT EXISTS (SELECT 1 FROM idempotency_keys s WHERE s.turn_id = k.turn_id AND NOT ",
            key_time_is_up!("s", $now),
            "))"
        )
    };
}

pub mod api_keys;
pub mod approvals;
mod audit;
mod claims;
mod clock;
mod connect;
mod dialect;
pub mod feedback;
mod follow;
mod groups;
mod health;
mod key;
mod key_endings;
mod leases;
mod postgres;
pub mod questions;
mod queue;
mod record;
mod redact;
mod retention;
pub mod revisions;
mod row;
mod sessions;
mod sqlite_files;
pub mod tallies;
mod write;

use std::{sync::Arc, time::Duration};

use arc_swap::ArcSwap;
pub use audit::Filter;
pub use claims::{Claim, Claimed, Closing, Ending};
pub use clock::now;
use connect::{Opened, Pool, Pools};
pub use follow::FollowCursor;
pub use key::{DerivedKey, FOR_GOOD, Key, KeyRow, PlainKey, TurnKey};
pub use leases::SeenLeases;
pub use record::*;
pub use row::Attachment;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    config::Config,
    envelope::{Code, Failure},
};

/// Postgres's code for a write to a server that only reads, as a demoted primary does.
const READ_ONLY: &str = "25006";

/// What tells the database that the store opened from any other. Records are written to no other.
struct Identity {
    id: Arc<str>,
    /// On SQLite, the latest mark that this process has made.
    mark: i32,
}

tokio::task_local! {
    /// Set within `with_pool!`.
    static IDENTITY: Identity;
}

#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    message: Arc<str>,
    is_read_only: bool,
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    fn new(message: impl Into<Arc<str>>) -> Self {
        Self { message: message.into(), is_read_only: false }
    }

    /// The database no longer holds what was committed to it.
    fn lost(cause: &str) -> Self {
        Self::new(format!(
            "{cause}, so records and idempotency keys may be gone. Restore a backup if you need them, and restart the \
             gateway"
        ))
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        let code = error.as_database_error().and_then(|error| error.code());
        Self { is_read_only: code.as_deref() == Some(READ_ONLY), ..Self::new(error.to_string()) }
    }
}

impl From<Error> for Failure {
    fn from(_: Error) -> Self {
        Failure::new(Code::StoreUnavailable, "The gateway's database is not answering. Try again in a few seconds.")
            .with_retry_after(Duration::from_secs(1))
    }
}

/// Cheap to clone.
#[derive(Clone)]
pub struct Store(Arc<Shared>);

struct Shared {
    pools: ArcSwap<Pools>,
    database_id: Arc<str>,
    sqlite_files: Option<sqlite_files::SqliteFiles>,
    /// Cancelled to end the tasks in `watchers`.
    closing: CancellationToken,
    watchers: TaskTracker,
    timeout: Duration,
    key_lifetime: Duration,
    health: health::Health,
    groups: groups::Groups,
    questions: questions::Backlog,
}

impl Store {
    /// Connects and migrates.
    pub async fn open(config: &Config) -> anyhow::Result<Self> {
        let Opened { pools, probe, database_id, sqlite_files } = connect::open(config).await?;
        let (questions, asked) = questions::queue(&config.retention);
        let store = Self(Arc::new_cyclic(|shared| Shared {
            questions,
            database_id: database_id.into(),
            sqlite_files,
            closing: CancellationToken::new(),
            watchers: TaskTracker::new(),
            groups: groups::Groups::start(shared, &pools.write),
            pools: ArcSwap::from_pointee(pools),
            timeout: config.database.timeout,
            key_lifetime: config.retention.keys,
            health: health::Health::default(),
        }));
        tokio::spawn(store.clone().write_questions(asked));
        store.0.watchers.spawn(store.clone().watch_health(probe));
        let keeping_time = store.clone().keep_time(store.start_clock().await?);
        store.0.watchers.spawn(store.0.closing.clone().run_until_cancelled_owned(keeping_time));
        Ok(store)
    }

    pub fn is_sqlite(&self) -> bool {
        matches!(self.0.pools.load().write, Pool::Sqlite(_))
    }

    /// The value that every replica shares under `name`: `first`, unless one is there already.
    pub async fn shared_value(&self, name: &str, first: &str) -> Result<String> {
        let sql = "INSERT INTO shared_values (name, value) VALUES ($1, $2)
                   ON CONFLICT (name) DO UPDATE SET value = shared_values.value RETURNING value";
        // `fetch_all`, because SQLite commits only once the statement has run to its end.
        let values: Vec<String> =
            with_pool!(self, write, |pool| sqlx::query_scalar(sql).bind(name).bind(first).fetch_all(pool).await)?;
        Ok(values.concat())
    }

    /// Closes the connections, which folds SQLite's log into its main file.
    pub async fn close(&self) {
        self.flush_questions().await;
        self.0.closing.cancel();
        self.0.watchers.close();
        let closed = async {
            self.0.watchers.wait().await;
            self.pools().close().await;
        };
        _ = tokio::time::timeout(self.0.timeout, closed).await;
    }

    fn pools(&self) -> Arc<Pools> {
        self.0.pools.load_full()
    }

    async fn bounded<T>(&self, operation: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
        self.check()?;
        self.check_files()?;
        let result = tokio::select! {
            biased;
            result = self.timed(IDENTITY.scope(Identity { id: self.0.database_id.clone(), mark: self.last_mark() }, operation)) => result,
            error = self.0.health.goes_down() => return Err(error),
        };
        // A commit counts only if it went to the files that the next start will open.
        self.check_files()?;
        result.inspect_err(|error| self.0.health.suspect(error))
    }

    fn last_mark(&self) -> i32 {
        self.0.sqlite_files.as_ref().map_or(0, sqlite_files::SqliteFiles::last_mark)
    }

    fn check_files(&self) -> Result<()> {
        let checked = self.0.sqlite_files.as_ref().map_or(Ok(()), sqlite_files::SqliteFiles::check);
        // SQLite itself deletes its log when the store closes.
        checked.inspect_err(|error| {
            if !self.0.closing.is_cancelled() {
                self.0.health.declare_outage(error);
            }
        })
    }

    async fn timed<T>(&self, operation: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
        match tokio::time::timeout(self.0.timeout, operation).await {
            Ok(result) => Ok(result?),
            Err(_) => Err(Error::new("no answer within `database.timeout`")),
        }
    }
}

/// Postgres refuses NUL in text, so both engines store U+FFFD for it.
fn storable(text: &str) -> String {
    text.replace('\0', "\u{FFFD}")
}

fn millis(duration: Duration) -> i64 {
    i64::try_from(duration.as_millis()).unwrap_or(i64::MAX)
}

fn time(millis: i64) -> chrono::DateTime<chrono::Utc> {
    chrono::DateTime::from_timestamp_millis(millis).unwrap_or_default()
}
