//! The database, on SQLite or Postgres. No other module knows SQL, and no transaction spans a running skill.
//!
//! Each statement is written once, inside `with_pool!` (`macros.rs`), and `dialect/` holds the few that differ
//! between the engines. A write's way through the store is `claims.rs`, `leases.rs` while it runs, and then
//! `completions.rs`.

#[macro_use]
mod macros;

pub mod api_keys;
pub mod approvals;
mod audit;
mod batches;
pub mod budgets;
mod cancel_requests;
mod claims;
mod clock;
mod completions;
mod connect;
pub mod conversation;
pub mod copy;
mod cursor;
mod dialect;
pub mod erasure;
mod error;
pub mod event_types;
pub mod events;
pub mod feed;
pub mod feedback;
pub mod files;
mod filter;
mod follow;
mod group_queue;
mod group_spends;
mod group_write;
mod groups;
mod health;
mod kept_connection;
mod keys;
pub mod learning;
mod leases;
mod migrations;
pub mod pins;
mod pools;
pub mod postgres;
pub mod questions;
mod record;
mod redact;
pub mod replicas;
mod retention;
pub mod revisions;
mod row;
mod seen_leases;
mod sessions;
mod sizes;
mod sqlite_files;
pub mod switches;
pub mod tallies;
pub mod upstream_writes;
mod values;
mod write;

use std::{sync::Arc, time::Duration};

use arc_swap::ArcSwap;
pub use claims::{Claim, ClaimResult};
pub use clock::now;
pub use completions::{Completion, KeyDisposition};
use connect::OpenedDatabase;
pub use cursor::FollowCursor;
pub use error::{Error, Result};
pub use filter::{CallOutcome, RecordFilter};
pub use keys::{FOREVER, KeyRow, PlainlyForwardedKey, StoredDerivedKey, StoredKey, TurnKey};
use pools::{EnginePool, Pools};
pub use record::{DEFAULT_PROJECT, Decision, Finding, Progress, RUNNING, Record, Resolution, SUCCESS};
pub use row::{Attachment, INTERNAL_PREFIX};
pub use seen_leases::SeenLeases;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{config::Config, memory::Memory};

/// Tells the database that the store opened from any other, and from an older copy of itself. Every statement that
/// writes a record checks it, so that no record goes to a database that has been replaced.
struct DatabaseIdentity {
    id: Arc<str>,
    /// On SQLite, the latest version that this process has written to the file's header with [`sqlite_files::mark`].
    mark: i32,
}

tokio::task_local! {
    /// `with_pool!` sets this while its body runs, so that the statements in `dialect/` can read it.
    static DATABASE_IDENTITY: DatabaseIdentity;
}

/// A handle to the database. It is cheap to clone.
#[derive(Clone)]
pub struct Store(Arc<StoreInner>);

struct StoreInner {
    /// On Postgres, the health probe replaces the pools whenever it has had to reconnect.
    pools: ArcSwap<Pools>,
    database_id: Arc<str>,
    sqlite_files: Option<sqlite_files::SqliteFiles>,
    /// Cancelling this ends the tasks in `watchers`: the health probe and the sampling of the clock.
    closing: CancellationToken,
    watchers: TaskTracker,
    /// The setting `database.timeout`.
    timeout: Duration,
    /// The setting `retention.keys`: how long a key replays its outcome.
    key_lifetime: Duration,
    memory: Memory,
    /// The setting `limits.request_body`, which is about the size of the largest arguments that are stored.
    max_argument_bytes: usize,
    large_writes: sizes::LargeWrites,
    /// Erasures compact SQLite's file one at a time.
    turn_to_wipe: tokio::sync::Mutex<()>,
    account_turns: budgets::AccountTurns,
    health: health::DatabaseHealth,
    groups: groups::Groups,
    questions: questions::QuestionQueue,
}

impl Store {
    /// Connects, runs the migrations, and starts the store's background tasks.
    pub async fn open(config: &Config, memory: Memory) -> anyhow::Result<Self> {
        let OpenedDatabase { pools, probe, database_id, sqlite_files } = connect::open(config).await?;
        let (questions, queued_questions) = questions::queue(&config.retention);
        let store = Self(Arc::new_cyclic(|inner| StoreInner {
            questions,
            database_id: database_id.into(),
            sqlite_files,
            closing: CancellationToken::new(),
            watchers: TaskTracker::new(),
            groups: groups::Groups::start(inner, &pools.write),
            pools: ArcSwap::from_pointee(pools),
            timeout: config.database.timeout,
            key_lifetime: config.retention.keys,
            memory,
            max_argument_bytes: config.limits.request_body.as_u64() as usize,
            large_writes: Default::default(),
            turn_to_wipe: Default::default(),
            account_turns: Default::default(),
            health: health::DatabaseHealth::default(),
        }));
        store.open_feed().await?;
        tokio::spawn(store.clone().write_questions(queued_questions));
        store.0.watchers.spawn(store.clone().watch_health(probe));
        let following_clock = store.clone().follow_clock(store.start_clock().await?);
        store.0.watchers.spawn(store.0.closing.clone().run_until_cancelled_owned(following_clock));
        Ok(store)
    }

    pub fn is_sqlite(&self) -> bool {
        matches!(self.0.pools.load().write, EnginePool::Sqlite(_))
    }

    /// The value that every replica shares under `name`: `first`, unless one is there already.
    pub async fn shared_value(&self, name: &str, first: &str) -> Result<String> {
        let sql = "INSERT INTO shared_values (name, value) VALUES ($1, $2)
                   ON CONFLICT (name) DO UPDATE SET value = shared_values.value RETURNING value";
        // Every row is fetched, because SQLite commits only once the statement has run to its end.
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

    /// Runs the body of a `with_pool!`. It fails at once during an outage, and as soon as one begins or
    /// `database.timeout` passes.
    async fn run_operation<T>(&self, operation: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
        self.check()?;
        self.check_files()?;
        let identity = DatabaseIdentity { id: self.0.database_id.clone(), mark: self.last_mark() };
        let result = tokio::select! {
            biased;
            result = self.with_timeout(DATABASE_IDENTITY.scope(identity, operation)) => result,
            error = self.0.health.next_outage() => return Err(error),
        };
        // A commit counts only if it went to the files that the next start will open.
        self.check_files()?;
        result.inspect_err(|error| self.0.health.suspect(error))
    }

    fn last_mark(&self) -> i32 {
        self.0.sqlite_files.as_ref().map_or(0, sqlite_files::SqliteFiles::last_mark)
    }

    /// On SQLite, declares an outage if the database's files have been deleted, replaced or truncated.
    fn check_files(&self) -> Result<()> {
        let checked = self.0.sqlite_files.as_ref().map_or(Ok(()), sqlite_files::SqliteFiles::check);
        // SQLite itself deletes its log when the store closes, which is no outage.
        checked.inspect_err(|error| {
            if !self.0.closing.is_cancelled() {
                self.0.health.declare_outage(error);
            }
        })
    }

    async fn with_timeout<T>(&self, operation: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
        match tokio::time::timeout(self.0.timeout, operation).await {
            Ok(result) => Ok(result?),
            Err(_) => Err(Error::new("no answer within `database.timeout`")),
        }
    }
}
