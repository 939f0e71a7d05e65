//! The latest erasures, as this replica knows them, so that a cache hit need not ask the database about them.

use std::{collections::HashMap, sync::RwLock, time::Duration};

use chrono::{DateTime, Utc};
use tokio::time::Instant;

use crate::store::{
    self,
    erasure::{EndUser, Erasure},
};

/// What was read of the erasures is trusted for this long. An erasure waits as long, so that by its end no replica
/// serves a result from before it.
pub const TRUSTED_FOR: Duration = Duration::from_millis(600);
/// An erasure is remembered for this long, which is longer than any call from before it runs.
const REMEMBERED_FOR: Duration = Duration::from_hours(24);

#[derive(Default)]
pub struct ErasedUsers(RwLock<Known>);

#[derive(Default)]
struct Known {
    /// Each user's latest `before_ms`.
    users: HashMap<EndUser, i64>,
    /// Every erasure that was committed before this moment is known.
    read_at: Option<Instant>,
}

impl ErasedUsers {
    /// Adds what a query has found. `read_at` is when it began, unless it has left some erasures out.
    pub fn add(&self, erasures: &[Erasure], read_at: Option<Instant>) {
        let mut known = self.0.write().unwrap();
        if !erasures.is_empty() {
            let oldest_ms = (store::now() - REMEMBERED_FOR).timestamp_millis();
            known.users.retain(|_, before_ms| *before_ms > oldest_ms);
            known.users.extend(erasures.iter().map(|erasure| (erasure.user.clone(), erasure.before_ms)));
        }
        known.read_at = read_at.or(known.read_at);
    }

    pub fn is_current(&self) -> bool {
        self.0.read().unwrap().read_at.is_some_and(|read_at| read_at.elapsed() < TRUSTED_FOR)
    }

    /// Whether a known erasure covers a request that arrived at `asked_at`.
    pub fn covers(&self, user: &EndUser, asked_at: DateTime<Utc>) -> bool {
        self.0.read().unwrap().users.get(user).is_some_and(|before_ms| asked_at.timestamp_millis() < *before_ms)
    }
}
