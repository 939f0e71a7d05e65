//! The database, on SQLite or Postgres. No other module knows SQL, and no transaction spans a running skill.

/// Compiles `$body` once per engine, with `$pool` as the pool and `now_ms!()` as SQL for the database's clock, and
/// runs it within `database.timeout`. The body is an async block's: it uses `?` and ends in `Ok(..)`.
///
/// `read` may only read. `write` gives SQLite's single writer, so it must not wait for another `write` inside.
macro_rules! with_pool {
    ($store:expr, $mode:ident, |$pool:ident| $body:expr) => {
        $store
            .bounded(async {
                match &$store.pools().$mode {
                    $crate::store::Pool::Postgres($pool) => {
                        #[allow(unused_macros)]
                        macro_rules! now_ms {
                            () => {
                                "CAST(extract(epoch FROM statement_timestamp()) * 1000 AS bigint)"
                            };
                        }
                        $body
                    }
                    $crate::store::Pool::Sqlite($pool) => {
                        #[allow(unused_macros)]
                        macro_rules! now_ms {
                            () => {
                                "CAST(unixepoch('subsec') * 1000 AS integer)"
                            };
                        }
                        $body
                    }
                }
            })
            .await
    };
}

pub mod api_keys;
pub mod approvals;
mod connect;
pub mod revisions;

use std::{sync::Arc, time::Duration};

use chrono::{DateTime, Utc};
use connect::{Pool, Pools};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    config::Config,
    envelope::{Code, Failure},
};

/// Who decided an approval, and when.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Decision {
    /// The approval's id.
    pub id: String,
    pub decided_by: String,
    pub decided_at: DateTime<Utc>,
    pub note: Option<String>,
}

#[derive(Debug, Clone, thiserror::Error)]
#[error("{0}")]
pub struct Error(Arc<str>);

pub type Result<T> = std::result::Result<T, Error>;

impl From<Error> for Failure {
    fn from(_: Error) -> Self {
        Failure::new(Code::StoreUnavailable, "The gateway's database is not answering. Try again in a few seconds.")
            .with_retry_after(Duration::from_secs(1))
    }
}

/// Cheap to clone.
#[derive(Clone)]
pub struct Store {
    pools: Arc<Pools>,
    timeout: Duration,
}

impl Store {
    /// Connects and migrates.
    pub async fn open(config: &Config) -> anyhow::Result<Self> {
        Ok(Self { pools: Arc::new(Pools::open(config).await?), timeout: config.database.timeout })
    }

    pub fn is_sqlite(&self) -> bool {
        matches!(self.pools.write, Pool::Sqlite(_))
    }

    fn pools(&self) -> &Pools {
        &self.pools
    }

    async fn bounded<T>(&self, operation: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
        match tokio::time::timeout(self.timeout, operation).await {
            Ok(result) => result.map_err(|error| Error(error.to_string().into())),
            Err(_) => Err(Error("no answer within `database.timeout`".into())),
        }
    }
}

/// Postgres refuses NUL in text, so both engines store U+FFFD for it.
fn storable(text: &str) -> String {
    text.replace('\0', "\u{FFFD}")
}
