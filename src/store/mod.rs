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

/// SQL for whether the idempotency key `k` has expired. A turn's keys go together, or posting the turn again after a
/// long doubt would repeat the writes before it.
macro_rules! key_expired {
    ($now:expr) => {
        concat!(
            "(k.expires_at_ms IS NOT NULL AND k.expires_at_ms <= ",
            $now,
            " AND NOT EXISTS (SELECT 1 FROM idempotency_keys s
              WHERE s.turn_id = k.turn_id AND (s.expires_at_ms IS NULL OR s.expires_at_ms > ",
            $now,
            ")))"
        )
    };
}

pub mod api_keys;
pub mod approvals;
mod audit;
mod claims;
mod connect;
mod dialect;
pub mod feedback;
mod groups;
mod health;
mod key;
mod key_endings;
mod leases;
pub mod questions;
mod queue;
mod record;
mod redact;
mod retention;
pub mod revisions;
mod row;
mod sessions;
pub mod tallies;
mod write;

use std::{sync::Arc, time::Duration};

use arc_swap::ArcSwap;
pub use audit::Filter;
pub use claims::{Claim, Claimed, Closing, Ending};
use connect::{Pool, Pools};
pub use key::{DerivedKey, FOR_GOOD, Key, KeyRow, TurnKey};
pub use record::*;
pub use row::Attachment;

use crate::{
    config::Config,
    envelope::{Code, Failure},
};

#[derive(Debug, Clone, thiserror::Error)]
#[error("{0}")]
pub struct Error(Arc<str>);

pub type Result<T> = std::result::Result<T, Error>;

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        Self(error.to_string().into())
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
    timeout: Duration,
    key_lifetime: Duration,
    health: health::Health,
    groups: groups::Groups,
    questions: questions::Backlog,
}

impl Store {
    /// Connects and migrates.
    pub async fn open(config: &Config) -> anyhow::Result<Self> {
        let (pools, (questions, asked)) = (Pools::open(config).await?, questions::queue(&config.retention));
        let store = Self(Arc::new_cyclic(|shared| Shared {
            questions,
            groups: groups::Groups::start(shared, &pools.write),
            pools: ArcSwap::from_pointee(pools),
            timeout: config.database.timeout,
            key_lifetime: config.retention.keys,
            health: health::Health::default(),
        }));
        tokio::spawn(store.clone().write_questions(asked));
        tokio::spawn(store.clone().watch_health(config.database.clone()));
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
        _ = tokio::time::timeout(self.0.timeout, self.pools().close()).await;
    }

    fn pools(&self) -> Arc<Pools> {
        self.0.pools.load_full()
    }

    async fn bounded<T>(&self, operation: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
        self.check()?;
        let result = tokio::select! {
            biased;
            result = self.timed(operation) => result,
            error = self.0.health.goes_down() => return Err(error),
        };
        result.inspect_err(|error| self.0.health.suspect(error))
    }

    async fn timed<T>(&self, operation: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
        match tokio::time::timeout(self.0.timeout, operation).await {
            Ok(result) => Ok(result?),
            Err(_) => Err(Error("no answer within `database.timeout`".into())),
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
