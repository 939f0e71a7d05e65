//! Lets concurrent calls share their trips to the database: one queue for the claims that spend from budgets, one for
//! counting upstreams' writes, one for all else that they write, and one each for looking up keys, locks and counts.
//!
//! A group's write (`group_write.rs`) handles only the common cases. A call that it cannot serve tries again in a
//! transaction of its own. Those transactions are in `write.rs`, `claims.rs` and `completions.rs`, and they decide
//! every case.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Weak},
    time::Duration,
};

use sqlx::{QueryBuilder, error::ErrorKind};

use super::{
    Result, Store, StoreInner,
    dialect::Dialect,
    group_queue::GroupQueue,
    group_write::{CallWrite, GroupReport, WriteGroup},
    kept_connection::KeptConnection,
    keys::{KeyRow, StoredKey},
    pools::EnginePool,
    upstream_writes::UpstreamWrites,
    values::{millis, storable},
};
use crate::text::is_in;

/// A larger record is written alone, so that small calls do not wait behind it.
const MAX_GROUPED_ROW_BYTES: usize = 32 << 10;

pub struct Groups {
    writes: GroupQueue<CallWrite, GroupOutcome>,
    write_connection: KeptConnection,
    /// These wait for their accounts, which must not hold up other calls.
    spending_claims: GroupQueue<CallWrite, GroupOutcome>,
    key_lookups: GroupQueue<String, Arc<HashMap<String, KeyRow>>>,
    lock_lookups: GroupQueue<String, Arc<HashSet<String>>>,
    pub(super) write_counts: GroupQueue<Vec<String>, ()>,
    pub(super) write_count_lookups: GroupQueue<(), UpstreamWrites>,
}

/// What became of a group's write.
#[derive(Clone)]
pub enum GroupOutcome {
    Committed(Arc<GroupReport>),
    /// The call has to make the write in a transaction of its own.
    WriteAlone,
}

impl GroupOutcome {
    pub fn of(written: sqlx::Result<GroupReport>) -> sqlx::Result<Self> {
        written.map(|report| Self::Committed(report.into())).or_else(write_alone_if_refused)
    }
}

impl Groups {
    pub fn start(store: &Weak<StoreInner>, pool: &EnginePool) -> Self {
        // One hung connection must not stall every call. SQLite has one writer, so a second group could not overtake.
        let at_once = if matches!(pool, EnginePool::Sqlite(_)) { 1 } else { 2 };
        Self {
            writes: GroupQueue::start(store, at_once, Store::write_calls),
            write_connection: KeptConnection::default(),
            spending_claims: GroupQueue::start(store, at_once, Store::write_spending_claims),
            key_lookups: GroupQueue::start(store, at_once, Store::look_up_keys),
            lock_lookups: GroupQueue::start(store, at_once, Store::look_up_locks),
            write_counts: GroupQueue::start(store, at_once, Store::count_writes),
            write_count_lookups: GroupQueue::start(store, at_once, Store::look_up_write_counts),
        }
    }
}

impl Store {
    /// Who holds the key. Returns `None` if it is free or has expired.
    pub async fn key_row(&self, key: &StoredKey) -> Result<Option<KeyRow>> {
        Ok(self.0.groups.key_lookups.join(key.id.clone(), None).await?.get(&key.id).cloned())
    }

    /// Whether a lock is held. If it is, this marks it as wanted, which its holder learns when it frees it.
    pub async fn is_locked(&self, lock: &str) -> Result<bool> {
        let lock = storable(lock);
        Ok(self.0.groups.lock_lookups.join(lock.clone(), None).await?.contains(&lock))
    }

    /// With `in_progress`, which counts this replica's calls, the group waits a moment for more of them.
    pub(super) async fn write_in_group(&self, write: CallWrite, in_progress: Option<usize>) -> Result<GroupOutcome> {
        if write.row.bytes() > MAX_GROUPED_ROW_BYTES {
            return Ok(GroupOutcome::WriteAlone);
        }
        let Groups { writes, spending_claims, .. } = &self.0.groups;
        if write.spends.is_empty() { writes } else { spending_claims }.join(write, in_progress).await
    }

    async fn write_calls(self, writes: Vec<CallWrite>) -> Result<GroupOutcome> {
        let (group, key_lifetime_ms) = (Vec::from_iter(&writes), millis(self.0.key_lifetime));
        let Groups { writes: queue, write_connection, .. } = &self.0.groups;
        let outcome = with_pool!(self, write, |pool| {
            GroupOutcome::of(pool.write_group(&group, key_lifetime_ms, write_connection).await)
        });
        if queue.is_empty() || outcome.is_err() {
            write_connection.return_to_pool();
        }
        outcome
    }

    async fn look_up_keys(self, ids: Vec<String>) -> Result<Arc<HashMap<String, KeyRow>>> {
        let found: Vec<(String, String)> = with_pool!(self, lookup, |pool| {
            // Most keys are new, and the rules of expiry make a statement slow to start, so those are sifted out first.
            let mut stored = QueryBuilder::new("SELECT id FROM ");
            pool.push_list_table(&mut stored, "id", &ids);
            stored.push(" asked WHERE (SELECT TRUE FROM idempotency_keys k WHERE k.id = asked.id)");
            let ids: Vec<String> = stored.build_query_scalar().fetch_all(pool).await?;
            if ids.is_empty() {
                return Ok(Vec::new());
            }
            // A subquery with a limit makes each key a single lookup in the index. It can return only one column, so
            // the fields are joined with spaces, which none of them contains.
            let mut query = QueryBuilder::new(concat!(
                "WITH looks AS MATERIALIZED (SELECT id,
                   (SELECT fingerprint || ' ' || coalesce(invocation_id, '') || ' ' || coalesce(principal, '') || ' '
                      || CASE WHEN expires_at_ms IS NULL OR ended_at_ms IS NULL THEN '' ELSE CAST(",
                key_now!("k", now_ms!()),
                " - ended_at_ms AS text) END FROM idempotency_keys k
                    WHERE k.id = asked.id AND NOT ",
                key_expired!(now_ms!()),
                " LIMIT 1) AS holder FROM "
            ));
            pool.push_list_table(&mut query, "id", &ids);
            query.push(" asked) SELECT id, holder FROM looks WHERE holder IS NOT NULL");
            query.build_query_as().fetch_all(pool).await
        })?;
        let decode = |(id, holder): (String, String)| {
            let mut fields = holder.split(' ').map(|field| (!field.is_empty()).then(|| field.to_owned()));
            let mut next = || fields.next().flatten();
            let (fingerprint, invocation_id, principal) = (next().unwrap_or_default(), next(), next());
            // After the clock was set back, the age is negative and counts as zero.
            let ended_ago = next().map(|millis| Duration::from_millis(millis.parse().unwrap_or_default()));
            (id, KeyRow { fingerprint, invocation_id, principal, ended_ago })
        };
        Ok(Arc::new(found.into_iter().map(decode).collect()))
    }

    /// Returns those of the locks that are held.
    async fn look_up_locks(self, names: Vec<String>) -> Result<Arc<HashSet<String>>> {
        let held: Vec<(String, bool)> = with_pool!(self, lookup, |pool| {
            let mut query = QueryBuilder::new("SELECT skill, wanted FROM locks WHERE skill IN (SELECT name FROM ");
            pool.push_list_table(&mut query, "name", &names);
            query.push(" asked)").build_query_as().fetch_all(pool).await
        })?;
        // One lock is marked at a time, so that this never holds one row while it waits for another.
        for (name, _) in held.iter().filter(|(_, is_wanted)| !is_wanted) {
            let sql = "UPDATE locks SET wanted = TRUE WHERE skill = $1";
            with_pool!(self, write, |pool| sqlx::query(sql).bind(name).execute(pool).await.map(drop))?;
        }
        Ok(Arc::new(held.into_iter().map(|(name, _)| name).collect()))
    }
}

/// When the database has refused a group's write, nothing was committed and one member may be the cause, so each tries
/// alone. After any other error the commit may have happened, and every member gets the error.
fn write_alone_if_refused(error: sqlx::Error) -> sqlx::Result<GroupOutcome> {
    // These are Postgres's classes for a row that is written twice, bad data, a constraint, a deadlock, a limit, a lock
    // timeout and a trigger's refusal.
    let is_refusal =
        |code: &str| code.len() == 5 && code.get(..2).is_some_and(|class| is_in("21 22 23 40 54 55 P0", class));
    match error.as_database_error() {
        Some(refusal) if refusal.kind() != ErrorKind::Other || refusal.code().is_some_and(|code| is_refusal(&code)) => {
            Ok(GroupOutcome::WriteAlone)
        }
        _ => Err(error),
    }
}
