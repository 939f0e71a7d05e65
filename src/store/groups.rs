//! The statements that busy calls share: records, looks at keys, and the usual claims and their endings.
//!
//! When anything in a group is unusual after all, such as a key that another replica took first, each of its calls goes
//! on alone, in `write.rs` or `claims.rs`, which decide every case.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use serde_json::{Value, json};
use sqlx::QueryBuilder;

use super::{
    Key, KeyRow, Result, Shared, Store,
    connect::Pool,
    dialect::{Dialect, Existing},
    millis,
    queue::Queue,
    row::Encoded,
};
use crate::text::is_in;

/// A larger record goes alone, so that small calls do not wait behind it.
const ROW_BYTES: usize = 32 << 10;

pub struct Groups {
    records: Queue<Arc<Encoded>, bool>,
    looks: Queue<String, Arc<HashMap<String, KeyRow>>>,
    claims: Queue<Keyed, bool>,
    endings: Queue<Keyed, bool>,
}

/// A record, and the key that was sent with its call.
pub struct Keyed {
    pub id: String,
    pub row: Arc<Encoded>,
    pub key: Option<Key>,
}

impl Encoded {
    fn fits_a_group(&self) -> bool {
        self.bytes() <= ROW_BYTES
    }
}

impl Groups {
    pub fn start(store: &Weak<Shared>, pool: &Pool) -> Self {
        // One hung connection must not stall every call. SQLite has one writer, so nothing could overtake there.
        let at_once = if matches!(pool, Pool::Sqlite(_)) { 1 } else { 2 };
        Self {
            records: Queue::start(store, at_once, Store::write_records),
            looks: Queue::start(store, at_once, Store::look_at_keys),
            claims: Queue::start(store, at_once, Store::write_claims),
            endings: Queue::start(store, at_once, Store::write_endings),
        }
    }
}

impl Store {
    /// False if the record has to be written alone.
    pub(super) async fn record_in_group(&self, row: &Arc<Encoded>, in_progress: usize) -> Result<bool> {
        Ok(row.fits_a_group() && self.0.groups.records.join(row.clone(), Some(in_progress)).await?)
    }

    pub async fn key_row(&self, key: &Key) -> Result<Option<KeyRow>> {
        Ok(self.0.groups.looks.join(key.id.clone(), None).await?.get(&key.id).cloned())
    }

    /// False if the claim has to be made alone.
    pub(super) async fn claim_in_group(&self, claim: Keyed) -> Result<bool> {
        Ok(claim.row.fits_a_group() && self.0.groups.claims.join(claim, None).await?)
    }

    /// For a call whose key, if it has one, is kept. False if it has to be finished alone.
    pub(super) async fn finish_in_group(&self, ending: Keyed) -> Result<bool> {
        Ok(ending.row.fits_a_group() && self.0.groups.endings.join(ending, None).await?)
    }

    async fn write_records(self, rows: Vec<Arc<Encoded>>) -> Result<bool> {
        with_pool!(self, write, |pool| {
            let mut query = QueryBuilder::new("");
            pool.push_records(&mut query, &Vec::from_iter(rows.iter().map(Arc::as_ref)), Existing::Refused);
            query.build().execute(pool).await.map(|_| true).or_else(go_alone)
        })
    }

    async fn look_at_keys(self, ids: Vec<String>) -> Result<Arc<HashMap<String, KeyRow>>> {
        let found: Vec<(String, String)> = with_pool!(self, lookup, |pool| {
            // A subquery with a limit, so that each key is one look into the index.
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
            // After the clock was set back, the age is negative.
            let ended_ago = next().map(|millis| Duration::from_millis(millis.parse().unwrap_or_default()));
            (id, KeyRow { fingerprint, invocation_id, principal, ended_ago })
        };
        Ok(Arc::new(found.into_iter().map(decode).collect()))
    }

    /// A record that exists fails the group, so a claim that arrives after its own ending takes nothing.
    async fn write_claims(self, claims: Vec<Keyed>) -> Result<bool> {
        let (rows, keys) = rows_and_keys(&claims);
        with_pool!(self, write, |pool| {
            let take = |query: &mut QueryBuilder<_>, condition: &str| {
                query.push(
                    "INSERT INTO idempotency_keys (id, fingerprint, invocation_id)
                     SELECT value ->> 0, value ->> 1, value ->> 2 FROM ",
                );
                pool.push_table(query, &keys);
                query.push(format_args!(" WHERE {condition}"));
            };
            pool.write_with_keys(&rows, Existing::Refused, &take).await.or_else(go_alone)
        })
    }

    async fn write_endings(self, endings: Vec<Keyed>) -> Result<bool> {
        let ((rows, keys), lifetime) = (rows_and_keys(&endings), millis(self.0.key_lifetime));
        with_pool!(self, write, |pool| {
            // Unlike an `UPDATE`, this uses the index whatever size the table had when it was planned.
            let keep = |query: &mut QueryBuilder<_>, condition: &str| {
                query.push(format_args!(
                    "INSERT INTO idempotency_keys AS k (id, fingerprint, invocation_id, expires_at_ms)
                     SELECT value ->> 0, value ->> 1, value ->> 2, {} + {lifetime} FROM ",
                    now_ms!()
                ));
                pool.push_table(query, &keys);
                query.push(format_args!(
                    " WHERE {condition} ON CONFLICT (id)
                     DO UPDATE SET expires_at_ms = excluded.expires_at_ms WHERE k.invocation_id = excluded.invocation_id"
                ));
            };
            // Whatever went wrong, an ending is safe to write again.
            Ok(pool.write_with_keys(&rows, Existing::Updated, &keep).await.unwrap_or(false))
        })
    }
}

/// Replicas that take keys in one order cannot deadlock.
fn rows_and_keys(group: &[Keyed]) -> (Vec<&Encoded>, Value) {
    let mut keys: Vec<_> = group.iter().filter_map(|Keyed { id, key, .. }| Some((key.as_ref()?, id))).collect();
    keys.sort_unstable_by_key(|(key, _)| &key.id);
    let keys = keys.into_iter().map(|(key, id)| json!([key.id, key.fingerprint, id]));
    (group.iter().map(|member| &*member.row).collect(), keys.collect())
}

/// After these errors nothing was committed, and one member may be the cause. After any other, neither is known.
fn go_alone(error: sqlx::Error) -> sqlx::Result<bool> {
    // Postgres's classes for bad data, a constraint, a deadlock, a limit, a lock timeout and a trigger's refusal.
    let is_refusal =
        |code: &str| code.len() == 5 && code.get(..2).is_some_and(|class| is_in("22 23 40 54 55 P0", class));
    match error.as_database_error() {
        Some(refusal) if refusal.is_unique_violation() || refusal.code().is_some_and(|code| is_refusal(&code)) => {
            Ok(false)
        }
        _ => Err(error),
    }
}
