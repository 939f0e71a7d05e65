//! Lets concurrent calls share one statement and one commit, to look up keys, or to write records, claims or
//! completions.
//!
//! A group's write handles only the common case. When one member turns out to be special, for example because another
//! replica took its key first, each member tries again in a transaction of its own. Those transactions are in
//! `write.rs`, `claims.rs` and `completions.rs`, and they decide every case.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use sqlx::QueryBuilder;

use super::{
    Result, Store, StoreInner,
    dialect::{Dialect, IfRecorded},
    group_queue::GroupQueue,
    keys::{KeyRow, StoredKey},
    pools::EnginePool,
    row::EncodedRecord,
    sent_keys::{IfPresent, SentKeys},
    values::millis,
};
use crate::text::is_in;

/// A larger record is written alone, so that small calls do not wait behind it.
const MAX_GROUPED_ROW_BYTES: usize = 32 << 10;

/// One queue for each kind of statement that calls share.
pub struct Groups {
    records: GroupQueue<Arc<EncodedRecord>, GroupOutcome>,
    key_lookups: GroupQueue<String, Arc<HashMap<String, KeyRow>>>,
    claims: GroupQueue<KeyedRow, GroupOutcome>,
    completions: GroupQueue<KeyedRow, GroupOutcome>,
}

/// What became of a write that was offered to a group.
#[derive(Clone, Copy, PartialEq)]
pub enum GroupOutcome {
    Committed,
    /// The call has to make the write in a transaction of its own.
    WriteAlone,
}

/// A call's id and record, and the key that was sent with the call.
pub struct KeyedRow {
    pub id: String,
    pub row: Arc<EncodedRecord>,
    pub key: Option<StoredKey>,
}

impl Groups {
    pub fn start(store: &Weak<StoreInner>, pool: &EnginePool) -> Self {
        // One hung connection must not stall every call. SQLite has one writer, so a second group could not overtake.
        let at_once = if matches!(pool, EnginePool::Sqlite(_)) { 1 } else { 2 };
        Self {
            records: GroupQueue::start(store, at_once, Store::write_records),
            key_lookups: GroupQueue::start(store, at_once, Store::look_up_keys),
            claims: GroupQueue::start(store, at_once, Store::write_claims),
            completions: GroupQueue::start(store, at_once, Store::write_completions),
        }
    }
}

impl Store {
    /// Who holds the key. Returns `None` if it is free or has expired.
    pub async fn key_row(&self, key: &StoredKey) -> Result<Option<KeyRow>> {
        Ok(self.0.groups.key_lookups.join(key.id.clone(), None).await?.get(&key.id).cloned())
    }

    /// Writes the record of a call that holds no claim. `in_progress` counts this replica's calls.
    pub(super) async fn record_in_group(&self, row: &Arc<EncodedRecord>, in_progress: usize) -> Result<GroupOutcome> {
        if row.bytes() > MAX_GROUPED_ROW_BYTES {
            return Ok(GroupOutcome::WriteAlone);
        }
        self.0.groups.records.join(row.clone(), Some(in_progress)).await
    }

    /// Writes a call's `running` record, and takes its sent key if it has one.
    pub(super) async fn claim_in_group(&self, claim: KeyedRow) -> Result<GroupOutcome> {
        if claim.row.bytes() > MAX_GROUPED_ROW_BYTES {
            return Ok(GroupOutcome::WriteAlone);
        }
        self.0.groups.claims.join(claim, None).await
    }

    /// Writes a call's final record, and keeps its sent key if it has one.
    pub(super) async fn finish_in_group(&self, completion: KeyedRow) -> Result<GroupOutcome> {
        if completion.row.bytes() > MAX_GROUPED_ROW_BYTES {
            return Ok(GroupOutcome::WriteAlone);
        }
        self.0.groups.completions.join(completion, None).await
    }

    async fn look_up_keys(self, ids: Vec<String>) -> Result<Arc<HashMap<String, KeyRow>>> {
        let found: Vec<(String, String)> = with_pool!(self, lookup, |pool| {
            // A subquery with a limit makes each key a single lookup in the index. It can return only one column, so
            // the fields are joined with spaces, which none of them contains.
            let mut query = QueryBuilder::new(concat!(
                "WITH looks AS MATERIALIZED (SELECT value ->> 0 AS id,
                   (SELECT fingerprint || ' ' || coalesce(invocation_id, '') || ' ' || coalesce(principal, '') || ' '
                      || CASE WHEN expires_at_ms IS NULL OR ended_at_ms IS NULL THEN '' ELSE CAST(",
                key_now!("k", now_ms!()),
                " - ended_at_ms AS text) END FROM idempotency_keys k
                    WHERE k.id = value ->> 0 AND NOT ",
                key_expired!(now_ms!()),
                " LIMIT 1) AS holder FROM "
            ));
            pool.push_table(&mut query, &ids.iter().map(|id| vec![id.as_str()]).collect());
            query.push(") SELECT id, holder FROM looks WHERE holder IS NOT NULL").build_query_as().fetch_all(pool).await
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

    async fn write_records(self, rows: Vec<Arc<EncodedRecord>>) -> Result<GroupOutcome> {
        with_pool!(self, write, |pool| {
            let mut query = QueryBuilder::new("");
            pool.push_records(&mut query, &Vec::from_iter(rows.iter().map(Arc::as_ref)), IfRecorded::Fail);
            query.build().execute(pool).await.map(|_| GroupOutcome::Committed).or_else(write_alone_if_refused)
        })
    }

    /// A record that exists already fails the group, so a claim that arrives after its own completion takes nothing.
    async fn write_claims(self, claims: Vec<KeyedRow>) -> Result<GroupOutcome> {
        let (rows, keys) = rows_and_keys(&claims);
        with_pool!(self, write, |pool| {
            let take =
                |query: &mut QueryBuilder<_>, condition: &str| keys.push_take(pool, query, condition, IfPresent::Fail);
            match pool.write_with_keys(&rows, IfRecorded::Fail, &take).await {
                Ok(true) => Ok(GroupOutcome::Committed),
                Ok(false) => Ok(GroupOutcome::WriteAlone),
                Err(error) => write_alone_if_refused(error),
            }
        })
    }

    async fn write_completions(self, completions: Vec<KeyedRow>) -> Result<GroupOutcome> {
        let ((rows, keys), lifetime_ms) = (rows_and_keys(&completions), millis(self.0.key_lifetime));
        with_pool!(self, write, |pool| {
            let keep = |query: &mut QueryBuilder<_>, condition: &str| {
                keys.push_keep(pool, query, condition, lifetime_ms);
            };
            match pool.write_with_keys(&rows, IfRecorded::UpdateOutcome, &keep).await {
                Ok(true) => Ok(GroupOutcome::Committed),
                // Whatever went wrong, a completion is safe to write again.
                Ok(false) | Err(_) => Ok(GroupOutcome::WriteAlone),
            }
        })
    }
}

fn rows_and_keys(group: &[KeyedRow]) -> (Vec<&EncodedRecord>, SentKeys<'_>) {
    let keys = group.iter().filter_map(|KeyedRow { id, key, .. }| Some((key.as_ref()?, id.as_str())));
    (group.iter().map(|member| &*member.row).collect(), SentKeys::of_group(keys))
}

/// When the database has refused a group's statement, nothing was committed and one member may be the cause, so each
/// tries alone. After any other error the commit may have happened, and every member gets the error.
fn write_alone_if_refused(error: sqlx::Error) -> sqlx::Result<GroupOutcome> {
    // These are Postgres's classes for bad data, a constraint, a deadlock, a limit, a lock timeout and a trigger's
    // refusal.
    let is_refusal =
        |code: &str| code.len() == 5 && code.get(..2).is_some_and(|class| is_in("22 23 40 54 55 P0", class));
    match error.as_database_error() {
        Some(refusal) if refusal.is_unique_violation() || refusal.code().is_some_and(|code| is_refusal(&code)) => {
            Ok(GroupOutcome::WriteAlone)
        }
        _ => Err(error),
    }
}
